"""What is wrong, or worth a note, only in the light of several parts of a built run."""

from collections.abc import Iterator

from trainer.build.preflight import Preflight
from trainer.config.schema import Config
from trainer.engine.context import GLOBAL_NOISE
from trainer.errors import UsageError
from trainer.loading.data import Data
from trainer.loading.generators import own_generators
from trainer.plan.run import Plan


def check_batch(config: Config, plan: Plan, data: Data) -> None:
    batch, is_split_by_rank = plan.batch, getattr(data.train, "is_split_by_rank", False)
    if is_split_by_rank and batch.effective < batch.ranks:
        raise UsageError(f"train.effective_batch_size={batch.effective} leaves a rank's stream unread. Raise it.")
    if config.hardware.sync_batchnorm and batch.ranks > 1:
        last = 0 if config.train.drop_last else 1 if data.samples is None else data.samples % batch.effective
        if is_split_by_rank or any(size < batch.ranks * batch.grad_accum_for(size) for size in (last, batch.effective)):
            raise UsageError(
                "hardware.sync_batchnorm needs samples on every rank in every accumulation step, and this run may have "
                "one without. Set train.drop_last=true or raise the batch; a stream must not be sharded by rank."
            )


def cautions(config: Config, plan: Plan, data: Data, preflight: Preflight) -> Iterator[str]:
    if plan.batch.depends_on_ranks:
        yield "the run now depends on the number of ranks; set train.effective_batch_size so that it does not"
    if data.splits.val_is_test:
        yield "validation uses the data set's test split"
    if preflight.draws_globally:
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
