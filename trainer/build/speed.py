"""Chooses whether a run compiles its blocks and replays a CUDA graph."""

from trainer.engine.capturable import undeclared_part
from trainer.engine.state import TrainState
from trainer.parallel.device import planned_flops
from trainer.plan.speed import UpdateTime


def graph_obstacle(state: TrainState) -> str | None:
    """Why no update of this run can be one CUDA graph, whatever its model does."""
    config, is_accumulated = state.config, state.plan.batch.grad_accum > 1
    obstacles = {
        "it does not train on a CUDA GPU": not state.strategy.is_on_cuda,
        "it has several ranks": state.strategy.world_size > 1,
        "it has several phases": config.phases,
        "an update may have several micro-batches": is_accumulated or config.train.batch_size == "auto",
        "it uses activation checkpointing": config.hardware.recompute,
        "it packs rows of many lengths": state.learner.packs_rows,
    }
    return next(filter(obstacles.get, obstacles), None)


def choose_graph(state: TrainState) -> bool:
    """Whether to replay the updates as a CUDA graph."""
    setting, notes = state.config.hardware.cuda_graph, state.notes
    if setting is False or state.config.eval.only:
        return False
    if obstacle := graph_obstacle(state):
        if setting is True:
            notes.append(f"hardware.cuda_graph has no effect on this run, since {obstacle}")
        return False
    if setting == "auto" and (part := undeclared_part(state.learner)):
        if _update_time(state).is_bound_by_launches:
            notes.append(f"a CUDA graph may be much faster: set hardware.cuda_graph=true, as {part} is not capturable")
        return False
    return True


def choose_compiling(state: TrainState) -> None:
    """Settles `hardware.compile=auto`, which has to wait for the model's FLOPs."""
    if state.config.hardware.compile == "auto":
        is_worthwhile = state.strategy.is_on_cuda and _update_time(state).repays_compiling(state.plan.max_steps)
        state.config = state.config.with_values({"hardware.compile": is_worthwhile})
        state.progress.compile_chosen_on = state.strategy.device.torch.type


def _update_time(state: TrainState) -> UpdateTime:
    batch, tensors = state.plan.batch, sum(1 for _ in state.learner.parameters())
    flops = state.trial.flops_per_sample * batch.effective / batch.ranks
    return UpdateTime.of(flops, planned_flops(state.config.hardware), batch.grad_accum, tensors)
