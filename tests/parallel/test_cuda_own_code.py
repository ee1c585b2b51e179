"""Users' code that works on a CPU, and only a GPU can trip."""

import collections
import dataclasses
from types import MappingProxyType, SimpleNamespace
from typing import ClassVar, NamedTuple

import pytest
import torch
import torch.nn.functional as F
from features import CHAT, GPT
from helpers import POINTS, assert_close_runs, assert_same_run, column, command, fit, hook, lines
from torch import nn

import trainer
from trainer.parallel.device import move
from trainer.parallel.ranks import Ranks
from trainer.tasks import LanguageModel

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
IMAGES = ["data=masks", "model=pixelwise", "task=segmentation"]


class Tally:
    """Gains tensors on the device, and has one that must stay on the host."""

    def __init__(self):
        self.state = {"recent": collections.deque(maxlen=2), "host": torch.zeros(2)}

    def after_update(self, run):
        bias = next(p for p in run.model.parameters() if p.ndim == 1)
        self.state["recent"].append(bias.clone())
        self.state["host"] += torch.ones(2)
        run.log({"recent": torch.stack([*self.state["recent"]]).sum() + self.state["host"].numpy().sum()})

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


class OnTheHost(nn.Module):
    """Its count and a metric are tensors of the host, and its extra state is on the device."""

    def __init__(self):
        super().__init__()
        self.shift, self.offsets = nn.Parameter(torch.zeros(3)), None

    def forward(self, model, batch):
        self.offsets = torch.ones_like(self.shift) if self.offsets is None else self.offsets
        loss = F.cross_entropy(model(batch[0]) + self.shift * self.offsets, batch[1], reduction="sum")
        return loss, torch.tensor(len(batch[1])), {"sizes": torch.tensor([1, 2]) * len(batch[1])}

    def get_extra_state(self):
        return {"offsets": self.offsets}

    def set_extra_state(self, state):
        self.offsets = state["offsets"]


@pytest.mark.parametrize("resumed_on", ["gpu", "cpu"])
def test_tensors_of_a_hook_and_a_task_come_back_where_they_were(resumed_on, monkeypatch):
    gathered, gather = [], Ranks.gather
    monkeypatch.setattr(Ranks, "gather", lambda self, value: gathered.append(value) or gather(self, value))
    common = [*POINTS, "task=denoising", f"task._target_={__name__}.OnTheHost", "model.outputs=3", "log.every=3"]
    common += ["hardware=gpu", f"hooks.tally._target_={__name__}.Tally"]
    fit("unbroken", *common)
    command("hydra.run.dir=broken", *common, hook("stop", "At", step=4, action="SIGTERM"))
    trainer.fit(["resume=broken", f"hardware={resumed_on}"])
    assert "tally" in repr(gathered) and "cuda" not in repr(gathered)
    (assert_same_run if resumed_on == "gpu" else assert_close_losses)("unbroken", "broken")


def assert_close_losses(one, other):
    torch.testing.assert_close(lines(one), lines(other), rtol=1e-4, atol=1e-5)


class Attributes(dict):
    __getattr__ = dict.__getitem__


class Mirrored(dict):
    def __init__(self, **parts):
        super().__init__(parts)
        self.__dict__ = self


class Plain:
    def __init__(self, x):
        self.x, self.itself, self.library = x, self, torch


@dataclasses.dataclass(frozen=True, slots=True)
class Slotted:
    x: torch.Tensor


class Row(NamedTuple):
    x: torch.Tensor


@pytest.mark.parametrize("kind", [Attributes, Mirrored, SimpleNamespace, Plain, Slotted, Row])
def test_a_batch_keeps_its_class(kind):
    x = torch.ones(2)
    batch = [kind(x=x), MappingProxyType({"x": x}), collections.defaultdict(list, x=x)]
    moved = move(batch, torch.device("cuda", 0))
    assert list(map(type, moved)) == list(map(type, batch)) and batch[0].x.is_cpu and batch[2]["x"].is_cpu
    assert moved[0].x.is_cuda and moved[1]["x"].is_cuda and moved[2]["x"].is_cuda


class Watching(LanguageModel):
    seen: ClassVar = collections.defaultdict(set)

    def __call__(self, model, batch, context):
        if context.step:
            self.seen[batch[0].device.type].add(batch[0].shape[1])
        return super().__call__(model, batch, context)


@pytest.mark.parametrize(("block_size", "length"), [(256, 64), (48, 48)])
def test_chat_rows_are_padded_to_few_lengths_within_the_block(block_size, length):
    Watching.seen.clear()
    common = [*GPT, "data=chat", f"data.path={CHAT}", f"data.block_size={block_size}", "train.batch_size=2"]
    for hardware in ("cpu", "gpu"):
        fit(hardware, *common, f"hardware={hardware}", f"task._target_={__name__}.Watching", "model.vocab_size=4096")
    assert len(Watching.seen["cpu"]) > 2 and Watching.seen["cuda"] == {length}
    assert_close_runs("cpu", "gpu")


class Benchmarks:
    def after_update(self, run):
        run.log({"benchmark": torch.backends.cudnn.benchmark})


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [(IMAGES, True), ([*IMAGES, "hardware.deterministic=true"], False), ([], False)],
)
def test_cudnn_times_its_kernels_for_images_of_one_size(overrides, expected):
    fit("run", *overrides, "hardware=gpu", f"hooks.b._target_={__name__}.Benchmarks", "train.max_steps=1")
    assert column("run", "benchmark") == [expected] and not torch.backends.cudnn.benchmark
