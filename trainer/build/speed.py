"""Chooses whether a run compiles its blocks and replays a CUDA graph. If it cannot, that costs only speed."""

from collections.abc import Sequence

from trainer.build.compile_check import start_compiling
from trainer.config.schema import Config
from trainer.engine.capturable import undeclared_part
from trainer.engine.learner import Learner
from trainer.engine.phase import Phase
from trainer.errors import UsageError
from trainer.loading.data import Data
from trainer.parallel.device import planned_flops
from trainer.parallel.strategy import Strategy
from trainer.plan.run import Plan
from trainer.plan.speed import UpdateTime


def update_time(config: Config, plan: Plan, learner: Learner, flops_per_sample: float) -> UpdateTime:
    batch, tensors = plan.batch, sum(1 for _ in learner.parameters())
    flops = flops_per_sample * batch.effective / batch.ranks
    return UpdateTime.of(flops, planned_flops(config.hardware), batch.grad_accum, tensors)


def graph_obstacle(config: Config, plan: Plan, learner: Learner, strategy: Strategy) -> str | None:
    """Why no update of this run can be one CUDA graph, whatever its model does."""
    obstacles = {
        "it does not train on a CUDA GPU": not strategy.is_on_cuda,
        "it has several ranks": strategy.world_size > 1,
        "it has several phases": config.phases,
        "an update may have several micro-batches": plan.batch.grad_accum > 1 or config.train.batch_size == "auto",
        "it recomputes activations": config.hardware.recompute,
        "it packs rows of many lengths": learner.packs_rows,
    }
    return next(filter(obstacles.get, obstacles), None)


def choose_graph(
    config: Config, plan: Plan, learner: Learner, strategy: Strategy, time: UpdateTime, notes: list[str]
) -> bool:
    """Whether to replay the updates as a CUDA graph."""
    setting = config.hardware.cuda_graph
    if setting is False or config.eval.only:
        return False
    if obstacle := graph_obstacle(config, plan, learner, strategy):
        if setting is True:
            notes.append(f"hardware.cuda_graph has no effect on this run, since {obstacle}")
        return False
    if setting == "auto" and (part := undeclared_part(learner)):
        if time.is_bound_by_launches:
            notes.append(f"a CUDA graph may be much faster: set hardware.cuda_graph=true, as {part} is not capturable")
        return False
    return True


def choose_compiling(
    config: Config,
    plan: Plan,
    learner: Learner,
    phases: Sequence[Phase],
    strategy: Strategy,
    data: Data,
    time: UpdateTime,
    step: int,
    is_required: bool,
    notes: list[str],
) -> bool:
    """Whether the blocks are compiled. If so, they have been compared with the plain ones, but for a dry run."""
    setting = config.hardware.compile
    is_worthwhile = strategy.is_on_cuda and time.repays_compiling(plan.max_steps)
    if not (is_worthwhile if setting == "auto" else setting):
        return False
    if config.dry_run or config.eval.only:
        return True
    if (fault := start_compiling(learner, phases, strategy, data, step, config.seed)) is None:
        return True
    if is_required:
        raise UsageError(f"hardware.compile=true cannot be used, since {fault}. Set hardware.compile=false.")
    notes.append(f"the model runs uncompiled, since {fault}")
    return False
