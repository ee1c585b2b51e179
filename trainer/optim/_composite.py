"""One optimizer for a whole model: orthogonalised momentum for its matrices, Adam for the rest."""

import contextlib
import inspect
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any, ClassVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim.optimizer import ParamsT

from trainer.optim import _exchange, _roles, _stacks, shards
from trainer.optim._base import BaseOptimizer, Group, buckets, gradient, uniform_batches
from trainer.optim._orthogonality import Orthogonality
from trainer.optim._settings import checked
from trainer.optim._stacks import Matrix, Stack, Wave
from trainer.optim._stages import decay_cautiously
from trainer.optim.dtypes import DTYPES, fastest_dtype
from trainer.optim.groups import param_groups
from trainer.optim.newton_schulz import newton_schulz, operations, without_autocast
from trainer.torch_internals import compile_per_shape

_COMPILED_SHAPES = 128  # Newton-Schulz is compiled once per shape of stack


class MuonBase(BaseOptimizer):
    """The common base of GMuon, NorMuon and Muon. Each group has an `algorithm`, "muon" or "adam"."""

    _gram: ClassVar[bool]
    _ns_eps: ClassVar[float]
    _adam_name: ClassVar[str]
    # The layouts that are read as (in, out).
    _transposed: ClassVar[tuple[str, ...]]

    #: While true, a step fills `orthogonality` with each Muon group's RMS of (singular value² − 1).
    measure_orthogonality = False

    # These belong to one process, and a copy starts without them.
    _process_group: dist.ProcessGroup | None = None
    _compiled: Callable[..., Tensor] | None = None
    _plan: tuple[Any, list[Wave]] | None = None

    def __init__(self, params: nn.Module | ParamsT, **settings: Any) -> None:
        defaults = checked(**settings)
        self._adamw_lr, self._matrices = defaults.pop("adamw_lr"), defaults.pop("matrices")
        self.orthogonality: dict[str, Tensor] = {}
        if isinstance(params, nn.Module):
            rates = {"lr": defaults["lr"], "weight_decay": defaults["weight_decay"], "adamw_lr": self._adamw_lr}
            params = param_groups(params, **rates, matrices=self._matrices or "hidden")
        super().__init__(params, defaults)
        if not self.param_groups:
            raise ValueError("There is nothing to train: all parameter groups are empty.")
        if defaults["split_qkv"] and not any(matrix.part for matrix in self._all_matrices()):
            raise ValueError(
                "split_qkv is true, but Muon has no fused QKV weight: none is named like qkv, c_attn or "
                "in_proj_weight and made of three square matrices. Set split_qkv=false."
            )

    def __getstate__(self) -> dict[str, Any]:
        kept = ("_adamw_lr", "_matrices", "measure_orthogonality", "orthogonality")
        return super().__getstate__() | {name: getattr(self, name) for name in kept}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._plan = None

    @property
    def capturable(self) -> bool:
        return not self.defaults.get("ns_use_kernels")

    @staticmethod
    def group_options(node: Mapping[str, Any]) -> dict[str, Any]:
        """For `param_groups`, when the trainer makes the groups."""
        return {"matrices": node.get("matrices") or "hidden", "adamw_lr": node.get("adamw_lr")}

    @classmethod
    def pinned(cls, node: Mapping[str, Any], precision: str, device: torch.device) -> dict[str, Any]:
        """What an `ns_dtype` of `auto` comes to, which a resumed run keeps."""
        if node.get("ns_dtype", inspect.signature(cls).parameters["ns_dtype"].default) != "auto":
            return {}
        return {"ns_dtype": "fp32" if precision == "fp32" else fastest_dtype(device)}

    def moments(self, group: Group) -> tuple[int, int]:
        return 1, group["algorithm"] == "adam"

    @contextlib.contextmanager
    def diagnosing(self) -> Iterator[dict[str, Mapping[str, Any]]]:
        """Around a step. Afterwards, the result has each further measure by group."""
        measures: dict[str, Mapping[str, Any]] = {}
        self.measure_orthogonality = True
        yield measures
        self.measure_orthogonality, measures["orthogonality_error"] = False, self.orthogonality

    def describe(self) -> str:
        """One line on what is updated how."""
        counts = {"muon": 0, "adam": 0}
        for group in self.param_groups:
            counts[group["algorithm"]] += len(group["params"])
        group = next((g for g in self.param_groups if g["algorithm"] == "muon"), self.param_groups[0])
        how = f"{len(group['ns_coefficients'])} {'Gram' if self._gram else 'plain'} Newton-Schulz steps"
        how += f" in {group['ns_dtype']}"
        how += ", CUDA kernels" if self.defaults.get("ns_use_kernels") else ""
        how += ", QKV split" if group["split_qkv"] else ""
        how += ", normalised by neuron" if "normuon_beta" in group else ""
        how += ", cautious decay" if is_cautious(group) else ""
        matrices = "1 matrix" if counts["muon"] == 1 else f"{counts['muon']} matrices"
        others = "1 other" if counts["adam"] == 1 else f"{counts['adam']} others"
        return f"Muon ({how}) for {matrices}, {self._adam_name} for {others}"

    def share_work(self) -> None:
        """The trainer calls this under DDP."""
        self.distribute()

    def distribute(self, process_group: dist.ProcessGroup | None = None) -> None:
        """From now on orthogonalise each matrix on one rank only, and exchange the results.

        All ranks must have the same settings and gradients, as they do under DDP, and step together.
        Sharded matrices need no such call: their mesh names their ranks.
        """
        if not dist.is_initialized():
            raise ValueError("distribute() needs ranks. Call torch.distributed.init_process_group() first.")
        process_group = process_group or dist.group.WORLD
        self._process_group = process_group if dist.get_world_size(process_group) > 1 else None
        self._plan = None

    def compile(self, **options: Any) -> None:
        """From now on run Newton-Schulz through `torch.compile(..., **options)`."""
        self._compiled = compile_per_shape(newton_schulz, _COMPILED_SHAPES, **options)

    def add_param_group(self, param_group: Group) -> None:
        """Add a group. One that names no `algorithm` becomes two: its 2-D parameters, and the rest."""
        given = checked(**param_group)
        named = self._named(given.pop("params"), given.pop("param_names", None))
        if "algorithm" in given:
            halves = {given["algorithm"]: named}
        else:
            self._accept_bare_parameters()
            halves = {"muon": [], "adam": []}
            for name, p in named:
                halves["muon" if p.ndim == 2 and _roles.is_matrix(p) else "adam"].append((name, p))
        halves = {algorithm: half for algorithm, half in halves.items() if half}
        for algorithm, half in halves.items():
            name = given.get("name", algorithm)
            if "name" in given and len(halves) > 1:
                name = f"{name}_{algorithm}"
            if any(group["name"] == name for group in self.param_groups):
                name = f"{name}_{len(self.param_groups)}"
            group = {**given, "name": name, "algorithm": algorithm, "params": half}
            if group.setdefault("ns_dtype", self.defaults["ns_dtype"]) == "auto":
                group["ns_dtype"] = fastest_dtype(half[0][1].device)
            if algorithm == "muon":
                self._check_muon_group(self.defaults | group)
                group.setdefault("layouts", [_roles.OUT_IN] * len(half))
            elif self._adamw_lr is not None:
                group.setdefault("lr", self._adamw_lr)
            super().add_param_group(group)

    def _named(self, params: Any, names: list[str] | None) -> list[tuple[str, Tensor]]:
        """(name, parameter) pairs. torch wants names in all groups or in none, so bare ones get numbers."""
        if isinstance(params, set):
            raise TypeError("A set of parameters has another order in every run. Use a list.")
        params = [params] if isinstance(params, Tensor) else list(params)
        known = sum(len(group["params"]) for group in self.param_groups)
        names = names or [f"parameter_{known + index}" for index in range(len(params))]
        return [p if isinstance(p, tuple) else (name, p) for name, p in zip(names, params, strict=True)]

    def _accept_bare_parameters(self) -> None:
        if self._matrices == "hidden":
            raise ValueError(
                "matrices is 'hidden', but bare parameters do not say which are embeddings or the head. "
                "Pass the module, give each group an algorithm ('muon' or 'adam'), or set matrices='all_2d'."
            )
        if self._matrices is None:
            self._matrices = "all_2d"
            warnings.warn(
                "Muon was given bare parameters, so it takes all 2-D ones, embeddings and the output head "
                "too. Pass the module to leave those to Adam, or matrices='all_2d' to silence this.",
                stacklevel=2,
            )

    def _check_muon_group(self, group: Group) -> None:
        for name, p in group["params"]:
            if not _roles.is_matrix(p):
                raise ValueError(
                    f"Muon takes real matrices, but {name} is {p.dtype} of shape {tuple(p.shape)}. "
                    "Put it in a group with algorithm='adam'."
                )
            self._ranks(name, p)

    def _ranks(self, name: str, p: Tensor) -> shards.MatrixGroups:
        return shards.groups_of(name, p) if shards.is_sharded(p) else shards.MatrixGroups(replicas=self._process_group)

    def _update(self, group: Group, params: list[Tensor]) -> None:
        if group["algorithm"] == "adam":
            self._adam(group, params)
            return
        self._count_step(params)
        rows = [(gradient(p), self._momentum(p, "momentum_buffer", group)) for p in params]
        for _, (grads, buffers) in uniform_batches(rows):
            self._accumulate(buffers, grads, group["momentum"])

    def _update_all(self) -> None:
        super()._update_all()
        meter = Orthogonality() if self.measure_orthogonality else None

        def orthogonalise(stack: Stack, directions: Tensor) -> Tensor:
            with without_autocast(directions.device):
                updates = self._newton_schulz(directions, stack[0])
            if meter:
                meter.add_owned(stack, updates)
            return updates

        for wave in self._waves():  # one at a time, so that temporary memory stays bounded
            results = _exchange.updates(wave, self._fill, orthogonalise)
            if meter:
                meter.add_wave(results)
            for stack, updates in self._finished(results):
                self._apply(stack, updates)
        self.orthogonality = meter.by_group([group["name"] for group in self.param_groups]) if meter else {}

    def _finished(self, results: list[tuple[Stack, Tensor]]) -> Iterator[tuple[Stack, Tensor]]:
        """Turns a wave's orthogonalised stacks into the directions of their steps, in fp32."""
        return ((stack, updates.float()) for stack, updates in results)

    def _apply(self, stack: Stack, updates: Tensor) -> None:
        for alike in buckets(zip(stack, updates.unbind(), strict=True), lambda pair: pair[0].group):
            first = alike[0][0]
            group = self.param_groups[first.group]
            weights = [matrix.of(matrix.param) for matrix, _ in alike]
            steps = [update.view_as(weight) for (_, update), weight in zip(alike, weights, strict=True)]
            if is_cautious(group):
                decay_cautiously(weights, steps, learning_rate(group) * group["weight_decay"])
            else:  # here, so that the step finds the weights in the cache
                self._decay(group, weights)
            factor = -learning_rate(group) * self._scale(group, *first.fans)
            if isinstance(factor, Tensor):  # as `alpha`, it would be read by the host
                steps, factor = list(torch._foreach_mul(steps, factor)), 1.0
            torch._foreach_add_(weights, steps, alpha=factor)

    def _waves(self) -> list[Wave]:
        key = [
            (g["ns_dtype"], g["ns_coefficients"], g["split_qkv"], [id(p) for p in g["params"] if p.grad is not None])
            for g in self.param_groups
            if g["algorithm"] == "muon"
        ]
        if self._plan is None or self._plan[0] != key:
            self._plan = key, _stacks.waves(matrix for matrix in self._all_matrices() if matrix.param.grad is not None)
        return self._plan[1]

    def _all_matrices(self) -> Iterator[Matrix]:
        for index, group in enumerate(self.param_groups):
            if group["algorithm"] != "muon":
                continue
            dtype = DTYPES[group["ns_dtype"]]
            coefficients = tuple(map(tuple, group["ns_coefficients"]))
            for name, p, layout in zip(group["param_names"], group["params"], group["layouts"], strict=True):
                ranks = self._ranks(name, p)
                qkv_dim = _roles.qkv_dim(name, p) if group["split_qkv"] else None
                transposed = layout in self._transposed
                for third, (shape, part, bounds) in enumerate(_stacks.parts(p, qkv_dim, ranks)):
                    cost = operations(*shape, self._gram)
                    yield Matrix(p, index, third, part, ranks, bounds, shape, transposed, cost, dtype, coefficients)

    def _fill(self, stack: Stack, directions: Tensor) -> None:
        pairs = zip(stack, directions.unbind(), strict=True)
        for alike in buckets(pairs, lambda pair: pair[0].group):
            grads = [matrix.of(gradient(matrix.param)) for matrix, _ in alike]
            buffers = [matrix.of(self.state[matrix.param]["momentum_buffer"]) for matrix, _ in alike]
            slots = [slot.view_as(grad) for (_, slot), grad in zip(alike, grads, strict=True)]
            steps = [self.state[matrix.param]["step"] for matrix, _ in alike]
            self._direction(self.param_groups[alike[0][0].group], steps, grads, buffers, slots)

    def _newton_schulz(self, directions: Tensor, like: Matrix) -> Tensor:
        run = self._compiled or newton_schulz
        return run(directions, like.coefficients, like.dtype, self._ns_eps, self._gram)

    def _count_step(self, params: list[Tensor]) -> list[Tensor]:
        torch._foreach_add_(steps := self._steps(params), 1)
        return steps

    @staticmethod
    def _decay(group: Group, params: list[Tensor]) -> None:
        if group["weight_decay"]:
            torch._foreach_mul_([shards.local(p) for p in params], 1 - learning_rate(group) * group["weight_decay"])

    def _accumulate(self, buffers: list[Tensor], grads: list[Tensor], momentum: float) -> None:
        """Add the gradients into the momentum buffers."""
        raise NotImplementedError

    def _direction(
        self, group: Group, steps: list[Tensor], grads: list[Tensor], buffers: list[Tensor], out: list[Tensor]
    ) -> None:
        """Write what is to be orthogonalised into `out`."""
        raise NotImplementedError

    def _scale(self, group: Group, fan_out: int, fan_in: int) -> float:
        """The factor on a matrix's learning rate."""
        raise NotImplementedError

    def _adam(self, group: Group, params: list[Tensor]) -> None:
        raise NotImplementedError


def is_cautious(group: Group) -> bool:
    return bool(group.get("cautious_decay") and group["weight_decay"])


def learning_rate(group: Group) -> Any:
    """A number, or a tensor of no dimensions, which is never read on the host."""
    return group["lr"].squeeze() if isinstance(group["lr"], Tensor) else group["lr"]
