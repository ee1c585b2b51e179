"""What a CUDA graph would freeze. A replay runs no Python, so the Python of a pass must do the same in every update."""

import contextlib
import functools
import inspect
import operator
import sys
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from trainer.engine.attributes import Attributes
from trainer.engine.context import Contexts
from trainer.engine.learner import Learner
from trainer.loading.seeding import generator_states, seed_all
from trainer.torch_internals import has_backward_hooks, has_forward_hooks

Call = tuple[str, str, list[Any]]  # where a function of torch was called, its name, and the numbers that it was given
_LONGEST_WATCHED = 1000  # items of a list or dict
_GENERATORS = ("torch's generator on the CPU", "Python's random", "NumPy's global generator")


def is_declared(part: Any, *methods: str) -> bool:
    """Whether `part` says `capturable = True`, and no subclass has replaced one of these methods since."""
    if getattr(part, "capturable", False) is not True:
        return False
    if "capturable" in getattr(part, "__dict__", {}):
        return True
    promiser = next((kind for kind in type(part).__mro__ if "capturable" in vars(kind)), None)
    own, promised = ([inspect.unwrap(getattr(kind, name, id)) for name in methods] for kind in (type(part), promiser))
    return own == promised


def is_task_declared(task: Any) -> bool:
    function = task.func if isinstance(task, functools.partial) else task
    return is_declared(function, "forward", "__call__", "encode", "loss")


def undeclared_part(learner: Learner) -> str | None:
    """Names a part that has not promised to be capturable. A module's promise covers the modules inside it."""

    def undeclared(module: nn.Module) -> Iterator[nn.Module]:
        if is_declared(module, "forward"):
            return
        if not type(module).__module__.startswith("torch.nn."):
            yield module
        for child in module.children():
            yield from undeclared(child)

    for module in undeclared(learner.model):
        return type(module).__name__
    if not is_task_declared(learner.task):
        return "the task"
    hooked = (name for name, part in learner.named_parts() if has_forward_hooks(part) or has_backward_hooks(part))
    return next((f"a hook on {name or 'the model'}" for name in hooked), None)


def python_state(learner: Learner) -> Attributes:
    """The attributes of the model and the task, and the variables that their code takes from outside."""
    roots, variables = {"model": learner.model, "task": learner.task}, dict[str, Callable[[], Any]]()
    for function in _own_functions(learner):
        names = (name for name in function.__code__.co_names if name in function.__globals__)
        variables |= {name: functools.partial(function.__globals__.get, name) for name in names}
        cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
        variables |= {name: functools.partial(getattr, cell, "cell_contents") for name, cell in cells}
    outside = {name: read() for name, read in variables.items()}
    state = Attributes(roots | {name: outside[name] for name in outside.keys() - roots}, longest=_LONGEST_WATCHED)
    for name, read in variables.items():
        state.watch(name, read)
    return state


def _own_functions(learner: Learner) -> set[Any]:
    """The code of the task and of the modules, less torch's."""
    task = learner.task.func if isinstance(learner.task, functools.partial) else learner.task
    kinds = {type(task), *map(type, learner.modules())} - {Learner}
    methods = (getattr(kind, name, None) for kind in kinds for name in ("forward", "__call__", "encode", "loss"))
    functions = (inspect.unwrap(function) for function in (task, *methods) if inspect.isfunction(function))
    return {f for f in functions if inspect.isfunction(f) and not str(f.__module__).startswith("torch.")}


class Watch(TorchFunctionMode):
    """Watches the passes of one plain update. `finding` then names what a replay of them would get wrong."""

    def __init__(self, learner: Learner) -> None:
        super().__init__()
        self.finding: str | None = None
        self.calls: list[Call] = []
        self._learner, self._device = learner, learner.device.torch
        self._files = {function.__code__.co_filename for function in _own_functions(learner)}
        self._seedings: list[list[object]] = []  # the generators' states after each

    def seed(self, seed: int, device: torch.device) -> None:
        """Takes the place of `seed_all`, which would hide the draws before it."""
        self._check_draws()
        seed_all(seed, device)
        self._seedings.append(generator_states(device))

    @contextlib.contextmanager
    def watching(self, contexts: Contexts, state: Attributes) -> Iterator[None]:
        with self._noting_waits(), contextlib.nullcontext() if self._learner.compiler.is_on else self:
            yield
        self._check_draws()
        if any(context.was_step_read for context in contexts.made):
            self._find("the task reads context.step")
        if name := state.changed():
            self._find(f"{name} changes in each pass")

    def compare(self, earlier: "Watch") -> None:
        """With an update on a batch of the same shape."""
        for (where, name, numbers), before in zip(self.calls, earlier.calls, strict=False):
            if (where, name) != before[:2]:
                self._find(f"one update calls {name}{where}, and another {before[1]}{before[0]}")
            elif numbers != before[2]:
                self._find(f"Python gives other numbers to {name} in each update{where}")
        if len(self.calls) != len(earlier.calls):
            self._find("the task does more in one update than in another")

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = function(*args, **kwargs or {}), getattr(function, "__name__", "torch")
        values = list(_flat([*args, *(kwargs or {}).values()]))
        if isinstance(result, Tensor) and result.is_cuda:
            on_host = [value for value in values if isinstance(value, Tensor) and value.is_cpu]
            if any(tensor.ndim for tensor in on_host):
                self._find(f"a tensor is copied from the host{self._where()}")
            numbers = [repr(value) for value in values if isinstance(value, int | float)]
            self.calls.append((self._where(), name, numbers + [t.item() for t in on_host if not t.ndim]))
        return result

    def _find(self, finding: str) -> None:
        self.finding = self.finding or finding

    def _check_draws(self) -> None:
        if not self._seedings:
            return
        *on_host, on_device = map(operator.ne, generator_states(self._device), self._seedings[-1])
        for name in (name for name, has_moved in zip(_GENERATORS, on_host, strict=True) if has_moved):
            self._find(f"the model or the task draws from {name}")
        if on_device and self._seedings[1:]:  # a graph cannot seed it again
            self._find("the loss over the whole batch draws from the GPU's generator")

    @contextlib.contextmanager
    def _noting_waits(self) -> Iterator[None]:
        mode, show = torch.cuda.get_sync_debug_mode(), warnings.showwarning

        def note(message: Any, *details: Any, **more: Any) -> None:
            if "synchronizing CUDA operation" in str(message):
                self._find(f"the host waits for the GPU{self._where()}, as for .item(), a mask index or a new tensor")
            else:
                show(message, *details, **more)

        with warnings.catch_warnings():
            warnings.filterwarnings("always", ".*synchronizing CUDA operation")
            warnings.filterwarnings("ignore", "Synchronization debug mode is a prototype")
            warnings.showwarning = note
            torch.cuda.set_sync_debug_mode("warn")
            try:
                yield
            finally:
                torch.cuda.set_sync_debug_mode(mode)

    def _where(self) -> str:
        """The line of the model or the task that is running."""
        frame: Any = sys._getframe()
        while frame and frame.f_code.co_filename not in self._files:
            frame = frame.f_back
        return f" ({frame.f_code.co_filename}, line {frame.f_lineno})" if frame else ""


def _flat(values: Any) -> Iterator[Any]:
    for value in values:
        if isinstance(value, list | tuple | slice):
            yield from _flat((value.start, value.stop, value.step) if isinstance(value, slice) else value)
        else:
            yield value
