"""Rules of the code's shape that no single feature's test would notice."""

import ast
import graphlib

import pytest
import torch
from helpers import GAN, POINTS, ROOT, fit
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from trainer.engine.loop import Loop

# Each may import only itself and those in earlier rows.
LAYERS = [
    {"errors", "nested", "torch_internals"},
    {"files", "optim"},
    {"config", "schedules"},
    {"plan", "parallel"},
    {"loading", "storage"},
    {"tracking", "start"},
    {"engine", "report"},
    {"build"},
    {"checks"},
    {"launch"},
    {"data", "tasks"},  # what we ship for users to pick comes after the core, which so cannot import it
    {"models"},
    {"export", "compare"},
    {"cli", ""},  # the commands, and `trainer` itself
]


def imports():
    """For each module of the package, the modules of the package that it imports, anywhere in its code."""
    files = {".".join(path.relative_to(ROOT).with_suffix("").parts): path for path in (ROOT / "trainer").rglob("*.py")}
    del files["trainer.report.__main__"]  # a command
    files = {name.removesuffix(".__init__"): path for name, path in files.items()}
    graph = {name: set() for name in files}
    for name, path in files.items():
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom):
                graph[name] |= {
                    f"{node.module}.{a.name}" if f"{node.module}.{a.name}" in files else node.module for a in node.names
                }
            elif isinstance(node, ast.Import):
                graph[name] |= {alias.name for alias in node.names}
    return {name: targets & files.keys() for name, targets in graph.items()}


def test_no_import_points_back_and_none_goes_round():
    graph = imports()
    graphlib.TopologicalSorter(graph).prepare()
    level = {part: number for number, row in enumerate(LAYERS) for part in row}
    arrows = {(part_of(a), part_of(b)) for a, targets in graph.items() for b in targets}
    assert {(a, b) for a, b in arrows if a != b and level[a] <= level[b]} == set()
    assert {b for a, b in arrows if a in ("optim", "schedules")} <= {"optim", "schedules", "torch_internals"}


def part_of(module):
    return f"{module}.".split(".")[1]


class Reads(TorchFunctionMode):
    """Counts the calls that would make the host wait for a GPU."""

    count = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        self.count += function.__name__ in ("tolist", "cpu", "nonzero", "equal")
        return function(*args, **kwargs or {})


class ScalarReads(TorchDispatchMode):
    """The same for `.item()`, `bool()` and `float()`, also where torch's own code calls them."""

    count = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.count += function is torch.ops.aten._local_scalar_dense.default
        return function(*args, **kwargs or {})


@pytest.mark.parametrize(
    ("overrides", "reads_per_update"),
    [
        (["optimizer=adamw", "train.ema_decay=0.9", "model.batchnorm=true"], 0),
        (["optimizer=gmuon", "train.effective_batch_size=8", "train.batch_size=3"], 0),
        (["optimizer=sgd", "hardware.precision=bf16", "train.clip_grad_norm=null"], 0),
        (["optimizer=muon", *POINTS, "task=denoising"], 0),
        (GAN, 0),
        (["hardware.precision=fp16", "hardware.loss_scale=8"], 1),
        (["task=scripted"], 1),  # only its count can tell whether there are targets
    ],
    ids=lambda value: " ".join(value) if isinstance(value, list) else "",
)
def test_the_host_reads_nothing_back_between_two_log_points(overrides, reads_per_update, monkeypatch):
    counts, log = [], Loop._log

    def counted(loop, line):
        counts.append(reads.count + scalars.count)
        log(loop, line)
        reads.count = scalars.count = 0

    monkeypatch.setattr(Loop, "_log", counted)
    with Reads() as reads, ScalarReads() as scalars:
        fit("run", *overrides, "log.every=5", "train.max_steps=15", "eval.every=null", "checkpoint.every=null")
    assert counts[0] > 0 and counts[2] == 5 * reads_per_update
