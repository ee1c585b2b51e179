"""`lr_scaling.base` and the default learning rates, beside the rules worked out by hand."""

import math

import pytest
import torch
import torch.nn.functional as F
import toys
from helpers import GAN, POINTS, ROOT, checkpoint, fit, lines, options, summary
from safetensors.torch import load_file
from torch import nn

import trainer
from trainer import UsageError
from trainer.cli.export import main as export
from trainer.models.gpt import GPT

WIDE = ["model=gpt", "model.n_layer=3", "model.n_embd=64", "model.n_head=2", "log.sample_tokens=0"]
BASE = ["lr_scaling.base.model.n_embd=16", "lr_scaling.base.model.n_layer=2"]
LLAMA = ["--config-dir", str(ROOT / "scripts" / "conf"), "model=llama", "optimizer.lr=0.004", "wandb.mode=disabled"]


def groups_by_name(folder, phase=None):
    state = checkpoint(folder)
    groups = (state["phases"][phase] if phase else state)["optimizer"]["param_groups"]
    return {name: group for group in groups for name in group["param_names"]}


@pytest.mark.parametrize("optimizer", options("optimizer"))
def test_a_default_rate_moves_with_the_batch_by_its_optimizers_rule_and_a_blr_as_ever(optimizer):
    def lr(size, *keys):
        return fit("run", f"optimizer={optimizer}", f"train.effective_batch_size={size}", "dry_run=true", *keys)["lr"]

    assert lr(32) / lr(2) == pytest.approx(16 if optimizer == "sgd" else 4)
    assert lr(2, "optimizer.blr=0.5") == 0.5 * 2 / 256 and lr(2, "lr_scaling.rule=none") == lr(32)


@pytest.mark.parametrize(
    ("optimizer", "hidden"),
    [
        ("adamw", 1 / 4),
        ("schedule_free", 1 / 4),
        ("gmuon", 1 / 2),
        ("normuon", 1 / 2),
        ("gmuon optimizer.adjust_lr=spectral_norm", 1),
        ("muon", 1),
    ],
)
def test_rates_decay_and_eps_follow_the_width_the_batch_and_the_length(optimizer, hidden):
    keys = [*f"optimizer={optimizer}".split(), "optimizer.lr=0.01", "optimizer.weight_decay=0.1", "optimizer.eps=1e-6"]
    keys += ["lr_scaling.base.train.effective_batch_size=2", "lr_scaling.base.train.max_tokens=36", "train.max_steps=6"]
    rule = "param_groups.rules=[{match:'blocks.2.up.*',lr:0.03,weight_decay:0.2}]"
    result, common = fit("run", *WIDE, *BASE, *keys, rule), math.sqrt(8 / 2) * (48 / 6) ** -0.3
    assert result["lr"] == pytest.approx(0.01 * common) and (result["samples"], result["tokens"]) == (48, 288)
    found = groups_by_name("run")
    for name, lr, decay, factor, eps in [
        ("embedding.weight", 0.01, 0.1, 1, 1 / 4),
        ("norm.weight", 0.01, 0, 1, 1 / 4),
        ("blocks.2.down.weight", 0.01, 0.1, hidden, 1 / 4 if hidden == 1 / 4 else 1),
        ("blocks.2.up.weight", 0.03, 0.2, hidden, 1 / 4 if hidden == 1 / 4 else 1),
        ("head.weight", 0.01, 0.1, 1 / 4, 1),
    ]:
        group = found[name]
        assert (group["initial_lr"], group["eps"]) == pytest.approx((lr * common * factor, 1e-6 * eps))
        assert group["initial_lr"] * group["weight_decay"] * 6 == pytest.approx(lr * decay * 3)


def oriented(width, depth=1):
    from transformers.pytorch_utils import Conv1D

    hidden = [layer for _ in range(depth) for layer in (Conv1D(3 * width, width), nn.Linear(3 * width, width))]
    return nn.Sequential(nn.Linear(5, width), *hidden, nn.Linear(width, 3))


def test_first_weights_have_the_bases_spread_times_their_factor_whatever_the_initialiser():
    model = [f"model._target_={__name__}.oriented", "~model.inputs", "~model.outputs", "+model.depth=2", "+width=256"]
    keys = ["+model.width=${width}", "lr_scaling.base.width=16", "lr_scaling.base.model.depth=1", "optimizer.lr=1e-12"]
    fit("run", *POINTS, "task=classification", *model, *keys, "train.max_steps=1")
    torch.manual_seed(0)
    base, weights = oriented(16).state_dict(), checkpoint("run")["model"]
    for name, partner, factor in [
        ("0", "0", 1),
        ("1", "1", 1 / 4),
        ("3", "1", 1 / 4),
        ("4", "2", 1 / 4),
        ("5", "3", 1 / 16),
    ]:
        expected = factor * base[f"{partner}.weight"].std(correction=0)
        assert weights[f"{name}.weight"].std(correction=0).item() == pytest.approx(expected.item(), rel=1e-4)


def test_a_tied_gpt_scales_its_logits_and_scores_and_its_weights_carry_that():
    fit("run", *WIDE, *BASE, "model.tie_embeddings=true", "optimizer.lr=0.03")
    assert export(["run", "weights.safetensors"]) == 0
    weights, data = load_file("weights.safetensors"), toys.Tokens(21, seed=1)
    (bare := GPT(11, 3, 2, 64, tie_embeddings=True)).load_state_dict(weights)
    # The same function, with both factors folded into the weights.
    folded = {name: value.clone() for name, value in weights.items() if name != "multipliers"}
    folded["norm.weight"] /= 4
    for block in range(3):
        folded[f"blocks.{block}.attention.qkv.weight"][:64] /= 2
    (plain := GPT(11, 3, 2, 64, tie_embeddings=True)).load_state_dict(folded)
    for model in (bare, plain, trainer.load("run")):
        loss = F.cross_entropy(model(data.inputs).flatten(0, 1), data.targets.flatten())
        assert loss.item() == pytest.approx(summary("run")["val/loss"], abs=1e-5)


def test_the_gpts_default_rate_is_carried_in_width_and_leaves_a_given_decay_alone():
    keys = [*WIDE, "model.n_embd=256", "model.n_head=8", "optimizer.weight_decay=0.1", "train.max_steps=1"]
    lr = fit("default", *keys)["lr"]
    trainer.fit(["resume=default", "train.max_steps=2", f"optimizer.lr={2 * lr}"])
    group = groups_by_name("default")["blocks.0.up.weight"]
    assert (group["initial_lr"], group["weight_decay"]) == pytest.approx((lr, 0.1))
    fit("given", *keys, "optimizer.lr=0.001")
    assert {group["initial_lr"] for group in groups_by_name("given").values()} == {0.001}


def test_each_phase_follows_its_own_optimizers_rule():
    keys = ["optimizer=sgd", "optimizer.lr=0.01", "phases.critic.optimizer.lr=0.01"]
    fit("run", *GAN, *keys, "lr_scaling.base.train.effective_batch_size=2")
    assert {group["initial_lr"] for group in groups_by_name("run").values()} == {0.04}
    assert {group["initial_lr"] for group in groups_by_name("run", "critic").values()} == {0.02}


def test_a_ramp_keeps_each_groups_factor():
    fit("run", *WIDE, *BASE, "optimizer.lr=0.01", "ramps.a={key:optimizer.weight_decay,to:0.2}")
    found = groups_by_name("run")
    assert [found[name]["weight_decay"] for name in ("embedding.weight", "head.weight")] == pytest.approx([0.2, 0.8])
    assert lines("run", "ramp/a")[0]["ramp/a"] == pytest.approx(0.01)


def test_flops_are_counted_alike_in_any_precision_and_without_allocating(monkeypatch):
    per_token = 3 * 12 * 64**2 + 64 * 11 + 3 * 2 * 6 * 64  # the blocks, the head, and attention over 6 tokens
    expected = pytest.approx(6 * per_token * 6 * 8 * 12)
    assert fit("run", *WIDE)["flops"] == expected == fit("a", *WIDE, "hardware.precision=bf16", "dry_run=true")["flops"]
    monkeypatch.setattr("trainer.launch.unallocated._DRY_RUN_BYTES", 10_000)
    assert fit("a", *WIDE, "dry_run=true")["flops"] == expected


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ([*WIDE, *BASE, "optimizer=sgd"], "no rule for the width under trainer.optim.SGD"),
        ([*WIDE, *BASE, "optimizer=soap"], "no rule for the width under pytorch_optimizer.SOAP"),
        ([*WIDE, *BASE, "optimizer._target_=torch.optim.Adamax"], "no rules for torch.optim.Adamax"),
        (["model.tied=true", "lr_scaling.base.model.width=6"], "the head is tied to embedding.weight"),
        (["lr_scaling.base.model.widht=6"], "cannot be built. Unknown key model.widht"),
        (["lr_scaling.base.optimizer.lr=1"], "no rule transfers settings over that key"),
        (["lr_scaling.base.train={max_steps:3,max_tokens:9}"], "two lengths"),
        (["lr_scaling.length_exponent=0.5"], "has no effect"),
        ([*POINTS, "task=classification", "train.max_tokens=100"], "attribute block_size"),
    ],
)
def test_what_has_no_rule_is_refused_by_name(keys, message):
    with pytest.raises(UsageError, match=message):
        fit("run", *keys)


def test_attention_heads_of_another_size_are_refused_in_a_model_without_the_factor():
    with pytest.raises(UsageError, match=r"heads of model\.layers\.0\.self_attn differ in size"):
        trainer.fit([*LLAMA, "lr_scaling.base.model.config.hidden_size=16", "dry_run=true"])


class Bare(nn.Module):
    """Its head is a bare matrix in no matrix product, which the rules take for a table."""

    def __init__(self, width, is_bare):
        super().__init__()
        self.body = nn.Sequential(nn.Embedding(11, width), nn.Linear(width, width), nn.ReLU())
        self.head = nn.Linear(width, 11, bias=False)
        self.head = nn.ParameterList([self.head.weight]) if is_bare else self.head

    def forward(self, tokens):
        x = self.body(tokens)
        return (x[..., None, :] * self.head[0]).sum(-1) if isinstance(self.head, nn.ParameterList) else self.head(x)


@pytest.mark.parametrize(
    ("keys", "finding"),
    [
        (["+model.is_bare=false"], "passed"),
        (["+model.is_bare=true"], "activations grow with width in the model's output"),
    ],
)
def test_the_coordinate_check_catches_a_model_for_which_the_rules_fail(keys, finding, capsys):
    model = ["model=small", f"model._target_={__name__}.Bare", "~model.inputs", "~model.outputs", "+model.width=512"]
    fit(
        "run",
        *model,
        *keys,
        "lr_scaling.base.model.width=32",
        "optimizer.lr=0.01",
        "optimizer.eps=1e-8",
        "dry_run=true",
    )
    assert finding in capsys.readouterr().out


def test_the_coordinate_check_names_updates_that_vanish(capsys):
    sizes = ["lr_scaling.base.model.n_embd=16", "lr_scaling.base.model.n_head=1"]
    fit("run", *WIDE, *sizes, "optimizer.eps=1e-8", "dry_run=true")
    assert "passed" in capsys.readouterr().out
    fit(
        "run",
        "model=small",
        f"model._target_={__name__}.Damped",
        "~model.inputs",
        "~model.outputs",
        "+model.width=64",
        "lr_scaling.base.model.width=16",
        "optimizer.eps=1e-8",
        "dry_run=true",
    )
    assert "updates vanish with width in the model's output (as width^-1" in capsys.readouterr().out


class Damped(Bare):
    """Already divides its logits by its width, so the rules do that a second time."""

    def __init__(self, width):
        super().__init__(width, False)

    def forward(self, tokens):
        return super().forward(tokens) / self.head.in_features


def test_beside_a_default_rate_those_that_are_given_stay():
    rule = "param_groups.rules=[{match:'*.up.*',lr:0.01}]"
    fit("run", *WIDE, "optimizer=gmuon", "optimizer.adamw_lr=0.001", rule, "scheduler=noop", "train.max_steps=1")
    rates = {name: group["lr"] for name, group in groups_by_name("run").items()}
    assert (rates["blocks.0.up.weight"], rates["head.weight"]) == (0.01, 0.001)
    assert rates["blocks.0.down.weight"] == pytest.approx(0.012 * math.sqrt(8 / 32) * math.sqrt(128 / 64))


def test_a_rate_of_a_torch_scheduler_is_not_mixed_with_carried_ones():
    keys = [*WIDE, "scheduler=onecycle", "scheduler.max_lr=0.01"]
    fit("run", *keys)
    assert len(checkpoint("run")["optimizer"]["param_groups"]) == 2
    with pytest.raises(UsageError, match="its max_lr would override"):
        fit("other", *keys, *BASE)


def test_depth_alone_changes_no_rate_where_blocks_alternate():
    keys = ["model.attention_every=2", "model.n_layer=6", "lr_scaling.base.model.n_layer=2", "optimizer.lr=0.01"]
    fit("run", *WIDE, *keys, "scheduler=noop", "train.max_steps=1")
    assert {group["lr"] for group in groups_by_name("run").values()} == {0.01}


@pytest.mark.parametrize(
    "keys", ["optimizer=schedule_free", "phases.h={match:'head.*',optimizer:{_target_:torch.optim.AdamW,lr:0.01}}"]
)
def test_the_coordinate_check_trains_with_every_optimizer(keys, capsys):
    sizes = ["model.n_layer=1", "lr_scaling.base.model.n_embd=32", "lr_scaling.base.model.n_head=1"]
    fit("run", *WIDE, *sizes, "optimizer.lr=0.01", keys, "dry_run=true")
    assert "passed" in capsys.readouterr().out


class Routed(nn.Module):
    """A router that is a bare matrix, and a transposed convolution whose groups keep their size."""

    def __init__(self, width):
        super().__init__()
        self.embedding, self.router = nn.Embedding(11, width), nn.Parameter(torch.randn(11, width) / width**0.5)
        self.spread = nn.ConvTranspose1d(width, width, 1, groups=width // 4)

    def forward(self, tokens):
        return F.linear(self.spread(self.embedding(tokens).mT).mT, self.router)


def test_the_fan_in_is_what_a_layer_sums_over():
    model = ["model=small", f"model._target_={__name__}.Routed", "~model.inputs", "~model.outputs", "+model.width=64"]
    fit("run", *model, "lr_scaling.base.model.width=8", "optimizer.lr=0.01", "scheduler=noop", "train.max_steps=1")
    groups = groups_by_name("run")
    assert (groups["router"]["lr"], groups["spread.weight"]["lr"]) == pytest.approx((0.01 / 8, 0.01))
