"""The check that a task's loss is a sum over samples: it refuses what is wrong, and nothing that is right."""

import pytest
import torch
import torch.nn.functional as F
import toys
from helpers import POINTS, column, fit, summary
from torch import nn
from torch.nn.utils.rnn import pad_sequence

import trainer
from trainer import UsageError
from trainer.cli.report import main as report

SPLIT = ["train.effective_batch_size=8", "train.batch_size=4"]


def task(name):
    return [*POINTS, "task=denoising", f"task._target_={__name__}.{name}"]


def errors(model, x):
    return (model(x) - x).square().sum(1)  # (B,)


def mean(model, batch):
    return errors(model, batch[0]).mean(), len(batch[0]), {}


def noisy_mean(model, batch):
    return errors(model, batch[0] + 0.3 * torch.randn_like(batch[0])).mean(), len(batch[0]), {}


def mean_of_the_critic(model, batch, context):
    losses = errors(model, batch[0])
    return losses.mean() if context.phase == "other" else losses.sum(), len(losses), {}


def mean_metric(model, batch):
    losses = errors(model, batch[0])
    return losses.sum(), len(losses), {"size": batch[0].abs().mean()}


def count_of_one(model, batch):
    return errors(model, batch[0]).mean(), 1, {}


def contrastive(model, batch):
    logits = model(batch[0]) @ batch[0].T
    return F.cross_entropy(logits, torch.arange(len(logits)), reduction="sum"), len(logits), {}


def contrastive_mean(model, batch):
    loss, count, _ = contrastive(model, batch)
    return loss / count, count, {}


def contrastive_of_one(model, batch):
    return contrastive_mean(model, batch)[0], 1, {}


def noisy_contrastive(model, batch):
    return contrastive(model, [batch[0] + 0.1 * torch.randn_like(batch[0])])


def two_noisy_views(model, batch):
    a, b = (F.normalize(model(batch[0] + 0.5 * torch.randn_like(batch[0]))) for _ in range(2))
    return F.cross_entropy(a @ b.T / 0.1, torch.arange(len(a)), reduction="sum"), len(a), {}


def mean_metric_beside_noise(model, batch):
    return *global_noise(model, batch)[:2], {"size": batch[0].abs().mean()}


def hits(model, x):
    return ((model(x) @ x.T).argmax(1) == torch.arange(len(x))).float()  # (B,)


def contrastive_with_mean_accuracy(model, batch):
    return *contrastive(model, batch)[:2], {"accuracy": hits(model, batch[0]).mean()}


def contrastive_with_hits(model, batch):
    forth, back = hits(model, batch[0]), hits(model, -batch[0])
    return *contrastive(model, batch)[:2], {"forth": forth.sum(), "both": (forth + back).sum() / 2}


def nearest_neighbour(model, batch):
    z = F.normalize(model(batch[0]))
    nearest = (z @ z.T).detach().fill_diagonal_(-1).argmax(1)
    return -(F.pairwise_distance(z, z[nearest]) + 1e-8).log().sum(), len(z), {}


def hinge_on_the_hardest(model, batch):
    scores = F.normalize(model(batch[0])) @ F.normalize(batch[0]).T
    hardest = scores.masked_fill(torch.eye(len(scores), dtype=torch.bool), -1).amax(1)
    return (0.2 + hardest - scores.diag()).relu().sum(), len(scores), {}


def metric_per_sample(model, batch):
    return (losses := errors(model, batch[0])).sum(), len(losses), {"each": losses}


def metric_of_text(model, batch):
    return errors(model, batch[0]).sum(), len(batch[0]), {"name": "x"}


def count_per_sample(model, batch):
    return errors(model, batch[0]).sum(), torch.ones(len(batch[0])), {}


def length_of_the_pair(model, batch):
    return noisy_mean(model, batch)[0], len(batch), {}


def rare_hits(model, batch):
    return errors(model, batch[0]).sum(), len(batch[0]), {"hits": (batch[0][:, 0] > 2).float().mean()}


def hardest_negative(model, batch):
    z = model(batch[0])
    return (z @ batch[0].T).amax(1).sum(), len(z), {}


def variance(model, batch):
    return model(batch[0]).var(0, correction=0).sum() * len(batch[0]), len(batch[0]), {}


def rolled_negatives(model, batch):
    z = model(batch[0])
    return F.softplus((z * z.roll(1, 0)).sum(1)).sum(), len(z), {}


def penalty_once_a_batch(model, batch):
    return errors(model, batch[0]).sum() + model[0].weight.square().sum(), len(batch[0]), {}


class WithinEach:
    per_micro_batch = True

    def __call__(self, model, batch):
        return contrastive(model, batch)


def global_noise(model, batch):
    return errors(model, batch[0] + torch.randn_like(batch[0])).sum(), len(batch[0]), {}


def heavy_tails(model, batch):
    return (errors(model, batch[0]) * (3 * torch.randn(len(batch[0]))).exp()).sum(), len(batch[0]), {}


def noise_for_the_batch(model, batch):
    return errors(model, batch[0]).sum() * (3 * torch.randn(())).exp(), len(batch[0]), {}


def rare_noise(model, batch):
    return errors(model, batch[0] * (torch.rand(len(batch[0]), 1) > 0.1)).sum(), len(batch[0]), {}


def noise_of_a_fixed_seed(model, batch):
    noise = torch.randn(batch[0].shape, generator=torch.Generator().manual_seed(0))
    return errors(model, batch[0] + noise).sum(), len(batch[0]), {}


def noise_for_some(model, batch):
    x = batch[0].clone()
    x[x > 0] = torch.randn(int((x > 0).sum()))  # so one sample's noise depends on those before it
    return errors(model, x).sum(), len(x), {}


def noisy_hits(model, batch):
    return *global_noise(model, batch)[:2], {"hits": (torch.rand(len(batch[0])) < 0.15).float().sum()}


def mixing(samples):
    x, y = toys.stack_pairs(samples)
    return (x + x[torch.randperm(len(x))]) / 2, y


def cancelling(model, batch):
    return (model(batch[0]) - model(batch[0] + 1e-4)).sum(), len(batch[0]), {}


def stratified(model, batch):
    times = (torch.rand(()) + torch.arange(len(batch[0]))) / len(batch[0])
    return (errors(model, batch[0]) * times[torch.randperm(len(times))]).sum(), len(times), {}


def only_even_batches(model, batch):
    return errors(model, batch[0].view(-1, 2, 5).flatten(0, 1)).sum(), len(batch[0]), {}


def sees_the_padding(model, batch):
    return errors(model, batch.flatten(0, 1)).view(len(batch), -1).mean(1).sum(), len(batch), {}


def padded(samples):
    return pad_sequence([x.expand(1 + int(x[0].abs() * 5), 5) for x, _ in samples], batch_first=True)


def masking(samples):
    x, y = toys.stack_pairs(samples)
    return x * (torch.rand(x.shape) > 0.15), y


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (task("mean"), "loss is a mean, not a sum"),
        ([*task("mean"), "hardware.precision=bf16"], "loss is a mean"),
        ([*task("mean"), "hardware=fsdp_cpu"], "loss is a mean"),
        ([*task("mean"), "data.train._target_=research.PointStream"], "loss is a mean"),
        (task("noisy_mean"), "loss is a mean"),
        (
            [*task("mean_of_the_critic"), "phases.other={match:'0.*',optimizer:{_target_:torch.optim.SGD,lr:0.1}}"],
            "loss is a mean",
        ),
        (task("contrastive_mean"), "loss is a mean"),
        (task("length_of_the_pair"), "count is 2 for any number of samples"),
        ([*task("rare_hits"), "data.train.size=200"], "metric hits is a mean"),
        ([*task("noisy_contrastive"), *SPLIT], "couples the samples"),
        ([*task("hardest_negative"), *SPLIT], "couples the samples"),
        ([*task("contrastive_of_one"), *SPLIT], "couples the samples"),
        (task("mean_metric"), "metric size is a mean"),
        (task("mean_metric_beside_noise"), "metric size is a mean"),
        (task("contrastive_with_mean_accuracy"), "metric accuracy is a mean"),
        (task("metric_per_sample"), "metric each has one value a sample"),
        (task("metric_of_text"), "metric name is 'x'"),
        (task("count_per_sample"), "count must be one number"),
        *(([*task("two_noisy_views"), *SPLIT, f"seed={seed}"], "couples the samples") for seed in range(3)),
        (task("count_of_one"), "count is 1 for any number of samples"),
        ([*task("contrastive"), "train.batch_size=4"], "couples the samples.*micro-batches of 4.*per_micro_batch"),
        ([*task("contrastive"), "hardware=ddp_cpu"], "couples the samples"),
        ([*task("contrastive"), "train.batch_size=auto"], "couples the samples"),
        ([*task("variance"), *SPLIT], "couples the samples"),
        ([*task("rolled_negatives"), *SPLIT], "couples the samples"),
        ([*task("penalty_once_a_batch"), *SPLIT], "couples the samples"),
    ],
    ids=lambda value: " ".join(value[3:]).rpartition("test_split.")[2] if isinstance(value, list) else "",
)
def test_a_wrong_task_is_refused_before_any_update(overrides, message):
    with pytest.raises(UsageError, match=message):
        fit("run", *overrides)


@pytest.mark.parametrize(
    "overrides",
    [
        *(
            task(f.__name__)
            for f in (global_noise, heavy_tails, noise_for_the_batch, rare_noise, noise_of_a_fixed_seed)
        ),
        task("cancelling"),
        task("noise_for_some"),
        task("noisy_hits"),
        [*task("global_noise"), f"data.collate={__name__}.mixing"],
        task("stratified"),
        task("only_even_batches"),
        [*task("sees_the_padding"), f"data.collate={__name__}.padded"],
        [*POINTS, "task=classification", f"data.collate={__name__}.masking"],
    ],
    ids=lambda overrides: overrides[-1].rpartition(".")[2],
)
def test_a_right_task_is_never_refused(overrides, capsys):
    for seed in range(8):
        fit("run", *overrides, *SPLIT, f"seed={seed}", f"+data.train.seed={seed}", "dry_run=true")
    assert "couples" not in capsys.readouterr().out


@pytest.mark.parametrize("name", ["contrastive_of_one", "noisy_contrastive", "variance", "penalty_once_a_batch"])
def test_a_coupled_loss_is_right_on_a_whole_batch(name):
    assert fit("run", *task(name), "train.max_steps=1")["eval_group_size"] == 8


@pytest.mark.parametrize("name", ["contrastive_with_hits", "nearest_neighbour", "hinge_on_the_hardest"])
def test_a_coupled_sum_is_not_taken_for_a_mean(name, capsys):
    for seed in range(6):
        fit("run", *task(name), f"seed={seed}", f"+data.train.seed={seed}", "dry_run=true")
    assert capsys.readouterr().out.count("8 = 8 per micro-batch") == 6


def test_batchnorm_without_running_statistics_is_not_the_tasks_coupling():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(5, 8), nn.BatchNorm1d(8, track_running_stats=False), nn.Linear(8, 3))
    result, val = fit("run", "data=points", "task=classification", *SPLIT, model=model), toys.Points(21, seed=1)
    groups = zip(val.x.split(8), torch.tensor([y for _, y in val]).split(8), strict=True)
    expected = sum(F.cross_entropy(model(x), y, reduction="sum").item() for x, y in groups) / 21
    assert result["val/loss"] == pytest.approx(expected)


def test_a_model_in_16_bits_is_not_refused_for_its_rounding():
    class Narrow(nn.Sequential):
        def forward(self, x):
            return super().forward(x.bfloat16())

    model = Narrow(nn.Linear(5, 300), nn.GELU(), nn.Linear(300, 3)).bfloat16()
    assert fit("run", "data=points", "task=classification", *SPLIT, model=model)["status"] == "finished"


def test_a_coupled_loss_is_evaluated_in_groups_of_the_effective_batch_however_that_is_split():
    whole = fit("whole", *task("contrastive"))
    model, val = trainer.load("whole"), toys.Points(21, seed=1).x
    assert whole["val/loss"] == pytest.approx(sum(contrastive(model, [x])[0].item() for x in val.split(8)) / 21)
    for name, split in {"small": ["train.batch_size=2"], "ranks": ["hardware=ddp_cpu"]}.items():
        scored = fit(name, *task("WithinEach"), *split, "train.init_from=whole", "optimizer.lr=1e-3")
        assert column(name, "val/loss")[0] == pytest.approx(whole["val/loss"]) and scored["status"] == "finished"


def test_scores_in_groups_of_other_sizes_are_not_compared(capsys):
    for name, size in (("a", 8), ("b", 8), ("c", 2)):
        fit(f"runs/{name}", *task("contrastive"), f"train.effective_batch_size={size}", f"seed={ord(name)}")
    assert report(["runs"]) == 0
    shown = " ".join(capsys.readouterr().out.split())
    assert "evaluation groups of another size" in shown and "beats" not in shown
    trainer.fit(["resume=runs/a", "eval.batch_size=21", "train.max_steps=16"])
    assert summary("runs/a")["best"]["step"] == 16  # although a larger group has the higher loss
