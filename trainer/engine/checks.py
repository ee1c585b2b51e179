"""What is wrong, or worth a note, only in the light of several parts of a built run."""

from collections.abc import Iterator, Sequence

from trainer.config.plan import Plan
from trainer.config.schema import Config
from trainer.data.inspect import own_generators
from trainer.engine.data import Data
from trainer.engine.evaluate import Evaluator
from trainer.engine.hooks import Hooks
from trainer.engine.phase import MAIN, Phase
from trainer.engine.probe import Probe
from trainer.errors import UsageError, suggest

GLOBAL_NOISE = (
    "the task or the model draws from a global random generator, so the numbers depend on how the batch is split "
    "over ranks and micro-batches. Give the task a third parameter, context, and draw with context.randn"
)


def check_batch(config: Config, plan: Plan, data: Data) -> None:
    batch, sharded = plan.batch, getattr(data.train, "sharded", False)
    if sharded and batch.effective < batch.ranks:
        raise UsageError(f"train.effective_batch_size={batch.effective} leaves a rank's stream unread. Raise it.")
    if config.hardware.sync_batchnorm and batch.ranks > 1:
        last = 0 if config.train.drop_last else 1 if data.samples is None else data.samples % batch.effective
        if sharded or any(size < batch.ranks * batch.passes_for(size) for size in (last, batch.effective)):
            raise UsageError(
                "hardware.sync_batchnorm needs samples on every rank in every pass, and this run may have a pass "
                "without. Set train.drop_last=true or raise the batch; a stream must not be sharded by rank."
            )


def check_objective(config: Config, data: Data, evaluator: Evaluator, hooks: Hooks, phases: Sequence[Phase]) -> None:
    goal = config.eval
    if not data.validations:
        needs: dict[str, object] = {"eval.only": goal.only and not data.tests, "eval.patience": goal.patience}
        needs |= {
            "eval.metrics": goal.metrics and not data.tests,
            "eval.predictions": goal.predictions and not data.tests,
        }
        for phase in phases:
            key = f"scheduler={config.choices['scheduler']}" if phase.name == MAIN else f"phases.{phase.name}.scheduler"
            needs[key] = phase.schedule.follows_metric
        for key in filter(needs.get, needs):
            raise UsageError(f"{key} needs validation data, and this data has none. Add a validation set.")
    emas = (False,) if config.train.ema_decay is None else (False, True)
    prefixes = [held_out.prefix(ema) for ema in emas for held_out in data.validations]
    known = ["train/loss", *(prefix + name for prefix in prefixes for name in evaluator.names)]
    # These names are known only after the first evaluation, which checks them.
    later = [f"{prefix}{name}/" for prefix in prefixes for name in goal.metrics]
    later += prefixes if evaluator.finalizes_rows else []
    later += ["val/"] if hooks.listen_to("after_evaluation") else []
    if goal.metric not in known and not goal.metric.startswith(tuple(later)):
        raise UsageError(unknown_objective(goal.metric, known))


def unknown_objective(metric: str, known: Sequence[str]) -> str:
    return f"eval.metric={metric} is not a metric of this run.{suggest(metric, known)} It has {', '.join(known[:40])}."


def cautions(config: Config, plan: Plan, data: Data, seen: Probe) -> Iterator[str]:
    if plan.batch.depends_on_ranks:
        yield "the run now depends on the number of ranks; set train.effective_batch_size so that it does not"
    if data.splits.val_is_test:
        yield "validation uses the data set's test split"
    if seen.draws_globally:
        yield GLOBAL_NOISE
    for key, dataset in (("data.train", data.splits.train), ("data.val", data.splits.val)):
        if generators := own_generators(dataset):
            yield (
                f"warning: {key} has a random generator of its own ({', '.join(generators)}). Loader workers and ranks "
                "each get a copy and repeat its draws, and a resumed run starts it anew. Draw from the global "
                "generator of torch, NumPy or random, which is seeded for each sample"
            )
    for name, phase in config.phases.items():
        if phase.start_step >= plan.max_steps:
            yield f"phases.{name} never runs: its start_step is {phase.start_step}, and the run ends before"
