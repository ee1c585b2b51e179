"""Dropout, BatchNorm, collectives of the model's own and losses over the whole batch, beside plain loops."""

import copy
import functools

import numpy as np
import pytest
import research
import torch
import torch.distributed as dist
import torch.nn.functional as F
import toys
from features import MATCHING, RESNET
from helpers import POINTS, assert_close_runs, checkpoint, column, fit, summary
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.distributed.fsdp import FSDPModule

from trainer import UsageError
from trainer.errors import RunError
from trainer.loading.order import Order
from trainer.loading.seeding import derive
from trainer.plan.batch import split_batch
from trainer.tasks import WholeBatch

THREE = ["hardware=ddp_cpu", "hardware.processes=3"]
SHARDS = ["hardware=fsdp_cpu", "hardware.processes=3"]
PLAIN = ["optimizer=sgd", "optimizer.lr=0.05", "optimizer.momentum=0", "optimizer.weight_decay=0", "scheduler=noop"]
PLAIN += ["train.clip_grad_norm=null", "train.max_steps=4", "train.effective_batch_size=11"]
DATA = toys.Points(44)


def batches(steps=4, size=11):
    order = Order(len(DATA), size, True, 0)
    return [(DATA.x[rows], DATA.y[rows]) for rows in (order.batch(step)[0] for step in range(steps))]


def descend(module, loss):
    for p, gradient in zip(module.parameters(), torch.autograd.grad(loss, list(module.parameters())), strict=True):
        p.data -= 0.05 * gradient


def over_micro_batches(model, step, call, parts):
    """Calls the model on each part from the same statistics, with the engine's seeds, and averages the statistics."""
    start, mean, results = copy.deepcopy(dict(model.named_buffers())), {}, []
    for number, part in enumerate(parts):
        torch.manual_seed((derive("noise", 0, number) + step) % 2**64)
        buffers = copy.deepcopy(start)
        results.append(call(lambda *x, buffers=buffers: torch.func.functional_call(model, buffers, x), part))
        for name, value in buffers.items():
            mean[name] = mean.get(name, 0) + value.double() * len(part) / sum(map(len, parts))
    for name, buffer in model.named_buffers():
        buffer.data = (mean[name] if buffer.is_floating_point() else mean[name].round()).to(buffer.dtype)
    return torch.cat(results)


class Activated(nn.BatchNorm1d):
    """As timm's layers, which have their activation in their own forward."""

    def forward(self, x):
        return super().forward(x).tanh()


def normed(dropout=0.0, norm=Activated):
    torch.manual_seed(0)
    layers = [nn.Linear(5, 6, bias=False), norm(6), nn.Dropout(dropout), nn.Linear(6, 6, bias=False)]
    return nn.Sequential(*layers, nn.BatchNorm1d(6, momentum=None), nn.Linear(6, 3))


@settings(derandomize=True, max_examples=150, deadline=None)
@given(st.integers(1, 40), st.integers(1, 40), st.integers(1, 6), st.integers(1, 40))
def test_the_ranks_take_the_micro_batches_of_one_process_in_as_many_passes_each(effective, size, ranks, samples):
    samples, split = min(samples, effective), split_batch(effective, size, None, ranks)
    passes = [split.passes(samples, rank) for rank in range(ranks)]
    parts = [rows for turn in zip(*passes, strict=True) for rows in turn if rows]
    assert [row for rows in parts for row in rows] == list(range(samples)) and max(map(len, parts)) <= size
    if -(-effective // size) >= ranks:
        assert [list(rows) for rows in parts] == [list(p) for p in np.array_split(range(samples), -(-samples // size))]


@pytest.mark.parametrize("hardware", [[], THREE], ids=["one", "three"])
def test_micro_batches_have_their_own_noise_and_move_the_statistics_once_by_their_mean(hardware):
    model, expected = normed(0.3), normed(0.3)
    fit("run", *PLAIN, "train.batch_size=3", *hardware, model=model, train_data=DATA, task=toys.plain_task)
    for step, (x, y) in enumerate(batches()):
        logits = over_micro_batches(expected, step, lambda call, part: call(part), x.tensor_split(4))
        descend(expected, F.cross_entropy(logits, y))
    torch.testing.assert_close(model.state_dict(), expected.state_dict(), rtol=0, atol=1e-5)
    assert model[1].num_batches_tracked == 4


def skipping_blanks(model, batch):
    losses = F.cross_entropy(model(batch[0]), batch[1], reduction="none")
    return losses[batch[1] != 2].sum(), int((batch[1] != 2).sum()), {}


@pytest.mark.parametrize(
    "hardware", [THREE, [*SHARDS, "hardware.shard_modules='[0-9]'", "hardware.recompute=true"]], ids=["ddp", "fsdp"]
)
@pytest.mark.parametrize("size", [2, 4])
@pytest.mark.slow
def test_synchronised_batchnorm_is_one_process_also_where_a_rank_has_no_samples_or_no_targets(hardware, size):
    model, expected = normed(), normed()
    steps = ["train.max_steps=6", f"train.effective_batch_size={size}", "optimizer.lr=0.05"]
    model[1].eps = model[4].eps = expected[1].eps = expected[4].eps = 0.1  # two samples would magnify rounding
    fit("run", *PLAIN, *steps, *hardware, model=model, train_data=DATA, task=skipping_blanks)
    for x, y in [batch for batch in batches(11, size) if (batch[1] != 2).any()][:6]:
        loss, count, _ = skipping_blanks(expected, (x, y))
        descend(expected, loss / count)
    torch.testing.assert_close(model.state_dict(), expected.state_dict(), rtol=0, atol=1e-5)


class _SumOverRanks(torch.autograd.Function):
    """Calls a collective in both directions, and changes nothing."""

    @staticmethod
    def forward(context, x):
        if dist.is_initialized():
            dist.all_reduce(torch.ones(7))
        return x.clone()

    @staticmethod
    def backward(context, gradient):
        return _SumOverRanks.forward(context, gradient)


def with_collectives(model, batch):
    return toys.plain_task(lambda x: model[2](_SumOverRanks.apply(model[:2](x))), batch)


@pytest.mark.parametrize("hardware", [THREE, SHARDS], ids=["ddp", "fsdp"])
def test_a_model_may_call_collectives_although_the_ranks_have_unequal_shares(hardware):
    keys = [*POINTS, "train.batch_size=2", "train.drop_last=false", "data.train.size=17", "hardware.timeout=30"]
    fit("one", *keys, task=with_collectives)
    fit("three", *keys, *hardware, task=with_collectives)
    assert_close_runs("one", "three")


def test_micro_batches_are_cut_finer_only_where_that_keeps_the_run():
    with pytest.raises(
        UsageError, match=r"BatchNorm's statistics. Use at most 2 rank\(s\), or lower train.batch_size to 2"
    ):
        fit("run", *RESNET, "train.batch_size=4", *THREE)
    fit("one", "train.batch_size=4")
    fit("three", "train.batch_size=4", *THREE)
    assert_close_runs("one", "three")


class Counting(nn.Linear):
    def __init__(self):
        super().__init__(5, 3)
        self.register_buffer("mask", torch.ones(3))
        self.register_buffer("counts", torch.zeros(5))

    def forward(self, x):
        self.counts += self.training * x.sum(0)
        return super().forward(x) * self.mask


@pytest.mark.parametrize(
    ("make", "keys", "line"),
    [
        (normed, [], None),
        (normed, ["train.batch_size=4"], "on train.batch_size=4 (BatchNorm)"),
        (
            normed,
            ["train.grad_accum=2", "train.effective_batch_size=8"],
            "on train.grad_accum (synchronised BatchNorm)",
        ),
        (
            lambda: normed(0.1),
            [],
            "on the ranks and their micro-batches (dropout), unless train.batch_size is a number",
        ),
        (Counting, [], "on the ranks and their micro-batches (counts changes in each pass, and rank 0's is kept)"),
    ],
)
def test_the_plan_says_what_the_run_depends_on(make, keys, line, capsys):
    before = copy.deepcopy((model := make()).state_dict())
    fit("run", *keys, "dry_run=true", model=model, train_data=DATA, task=toys.plain_task)
    said = [text.split(maxsplit=1)[1] for text in capsys.readouterr().out.splitlines() if text.startswith("depends")]
    assert said == [line] * bool(line)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


# A loss over the whole batch


class Contrast(WholeBatch):
    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.tensor(0.3))
        self.register_buffer("centre", torch.zeros(3))

    def encode(self, model, batch, context):
        return {"z": model(batch[0]) - self.centre, "x": batch[0][:, :3]}

    def loss(self, model, rows, context):
        if context.training:
            self.centre = self.centre.lerp(rows["z"].detach().float().mean(0), 0.5)
        logits = self.scale.exp() * rows["z"] @ rows["x"].T
        return F.cross_entropy(logits, torch.arange(len(logits)), reduction="sum"), len(logits), {}


@pytest.mark.parametrize("hardware", [[], THREE, SHARDS], ids=["one", "ddp", "fsdp"])
def test_the_gradient_is_that_of_one_graph_over_the_whole_batch(hardware):
    model, task, expected, own = normed(0.3), Contrast(), normed(0.3), Contrast()
    held_out = toys.Points(25, seed=1)
    objects = {"model": model, "task": task, "train_data": DATA, "val_data": held_out}
    result = fit("run", *PLAIN, "train.batch_size=3", *hardware, **objects)
    for step, (x, _) in enumerate(batches()):
        z = over_micro_batches(expected, step, lambda call, part: call(part), x.tensor_split(4)) - own.centre
        loss, count, _ = own.loss(None, {"z": z, "x": x[:, :3]}, expected)
        descend(nn.ModuleList([expected, own]), loss / count)
    torch.testing.assert_close(
        (model.state_dict(), task.state_dict()), (expected.state_dict(), own.state_dict()), rtol=0, atol=1e-5
    )
    groups = [own(expected.eval(), [x], expected)[0].item() for x in held_out.x.split(11)]
    assert result["val/loss"] == pytest.approx(sum(groups) / 25, abs=1e-5) and result["eval_group_size"] == 11


@pytest.mark.parametrize(("keys", "passes"), [([], [11]), (["train.batch_size=4"], [4, 4, 3, 4, 4])])
def test_only_the_earlier_micro_batches_are_encoded_twice(keys, passes):
    sizes, model = [], research.mlp(5, 3)
    model.register_forward_pre_hook(lambda m, x: sizes.append(len(x[0])) if toys.is_training(m) else None)
    fit("run", *PLAIN, *keys, "train.max_steps=1", model=model, task=Contrast(), train_data=DATA)
    assert sizes == [2, *passes]  # the first is a trial before the run


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_16_bits_keep_the_gradient_and_its_scale(precision):
    keys = [*MATCHING, "train.batch_size=3", "model.dropout=0.2", "train.max_steps=3"]
    fit("full", *keys)
    fit("half", *keys, f"hardware.precision={precision}", *["hardware.loss_scale=64"] * (precision == "fp16"))
    assert column("half", "grad_norm") == pytest.approx(column("full", "grad_norm"), rel=0.03)


@pytest.mark.parametrize("hardware", [[], ["hardware=ddp_cpu"], ["hardware=fsdp_cpu"]], ids=["one", "ddp", "fsdp"])
@pytest.mark.slow
def test_a_batch_that_finds_its_size_keeps_the_loss(hardware):
    if "hardware=fsdp_cpu" in hardware and not hasattr(FSDPModule, "reset_iter_state"):
        pytest.skip("this torch cannot take up a sharded update again")
    fit("whole", *MATCHING)
    fit("auto", *MATCHING, "task.room=3", "train.batch_size=auto", *hardware)
    assert summary("auto")["micro_batch_size"] in (2, 3)
    assert_close_runs("whole", "auto")
    torch.testing.assert_close(checkpoint("auto")["task"], checkpoint("whole")["task"], rtol=0, atol=1e-5)


@pytest.mark.slow
def test_compiling_keeps_the_run_and_repeats_dropout():
    keys = ["train.batch_size=4", "train.max_steps=4", "train.effective_batch_size=8"]
    for folder, dropout, more in (
        ("eager", 0, []),
        ("compiled", 0, ["hardware.compile=true"]),
        ("noisy", 0.3, ["hardware.compile=true"]),
    ):
        fit(folder, *keys, *more, model=normed(dropout), task=Contrast(), train_data=DATA, val_data=DATA)
    assert_close_runs("eager", "compiled")
    assert summary("noisy")["status"] == "finished"  # the engine compares the two passes


def with_encode(encode):
    return type("Task", (Contrast,), {"encode": encode})()


@pytest.mark.parametrize(
    ("encode", "error", "message"),
    [
        (lambda _, model, batch, context: model(batch[0]), UsageError, "Return a dict"),
        (lambda _, model, batch, context: {"z": model(batch[0]).mean(0)}, UsageError, "one row for each of the 2"),
        (
            lambda _, model, batch, context: {
                "z": model(batch[0]),
                "x": batch[0][:, :3],
                "own": torch.zeros(len(batch[0]), len(batch[0])),
            },
            UsageError,
            "Pool or pad",
        ),
        (
            lambda _, model, batch, context, own=torch.Generator(): {  # noqa: B008
                "z": model(batch[0]) * torch.rand(3, generator=own),
                "x": batch[0][:, :3],
            },
            RunError,
            "other rows for z the second time",
        ),
    ],
)
def test_rows_that_cannot_give_the_right_gradient_are_refused(encode, error, message):
    with pytest.raises(error, match=message):
        fit("run", *PLAIN, "train.batch_size=4", model=research.mlp(5, 3), task=with_encode(encode), train_data=DATA)


def test_an_undeclared_coupling_is_pointed_to_the_class():
    inner = Contrast().requires_grad_(False)
    task = functools.partial(lambda inner, model, batch, context: inner(model, batch, context), inner)
    with pytest.raises(UsageError, match=r"trainer\.tasks\.WholeBatch"):
        fit("run", "train.batch_size=4", model=research.mlp(5, 3), train_data=DATA, task=task)


def choosing(model, batch):
    return toys.plain_task(model[toys.rank() if model.training else 0], batch)


def skipping(model, batch):
    return toys.plain_task(model[0][0] if model.training and toys.rank() else model[0], batch)


@pytest.mark.parametrize("task", [choosing, skipping])
def test_ranks_that_run_different_synchronised_layers_are_stopped(task):
    model = nn.ModuleList(nn.Sequential(nn.Linear(5, 3), nn.BatchNorm1d(3)) for _ in range(2))
    with pytest.raises(RunError, match=r"different BatchNorm layers.* Set train\.batch_size"):
        fit("run", "hardware=ddp_cpu", model=model, task=task, train_data=DATA)


class Langevin(torch.optim.SGD):
    def step(self, closure=None):
        for group in self.param_groups:
            for p in group["params"]:
                p.grad += torch.randn_like(p)
        return super().step(closure)


def test_an_optimizers_noise_is_the_same_on_all_ranks():
    keys = [
        "optimizer=sgd",
        "optimizer.lr=0.01",
        f"optimizer._target_={__name__}.Langevin",
        "~optimizer.momentum_dtype",
    ]
    fit("one", *keys)
    fit("three", *keys, *THREE)
    assert_close_runs("one", "three")


class Codebook(nn.Linear):
    """Keeps a moving average in a frozen parameter, as some VQ-VAEs do."""

    def __init__(self):
        super().__init__(5, 3)
        self.codes = nn.Parameter(torch.zeros(5), requires_grad=False)

    def forward(self, x):
        if self.training:
            self.codes.data.lerp_(x.mean(0), 0.5)
        return super().forward(x - self.codes)


def test_a_frozen_parameter_that_a_pass_changes_is_treated_as_a_buffer(capfd):
    result = fit(
        "run", "hardware=ddp_cpu", model=(model := Codebook()), task=toys.plain_task, train_data=DATA, val_data=DATA
    )
    assert "(codes changes in each pass" in " ".join(capfd.readouterr().out.split())
    assert result["val/loss"] == pytest.approx(F.cross_entropy(model.eval()(DATA.x), DATA.y).item())
    with pytest.raises(UsageError, match="encode changes codes"):
        fit("other", "train.batch_size=4", model=Codebook(), task=Contrast(), train_data=DATA)


class Collective(Contrast):
    def encode(self, model, batch, context):
        _SumOverRanks.apply(batch[0])
        return super().encode(model, batch, context)

    def loss(self, model, rows, context):
        if dist.is_initialized():
            dist.all_reduce(torch.ones(2))
        return super().loss(model, rows, context)


def test_both_stages_may_call_collectives_in_evaluation():
    for folder, hardware in (("one", []), ("three", THREE)):
        objects = {"model": normed(), "task": Collective(), "train_data": DATA, "val_data": toys.Points(35)}
        fit(folder, "train.batch_size=3", "train.effective_batch_size=9", "hardware.timeout=30", *hardware, **objects)
    assert_close_runs("one", "three")
