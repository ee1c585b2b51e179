"""Held-out data is never trained on, by another source of a mixture or by a run that the weights come from."""

from collections.abc import Mapping
from typing import Any

from trainer.engine.state import TrainState
from trainer.errors import UsageError
from trainer.loading.content import Sketch, sketch_of

_MOST_SKETCHES = 32  # that a checkpoint keeps, of its own data and its parents'


def check_held_out(state: TrainState, parent: Mapping[str, Any] | None, is_same_run: bool) -> None:
    """`parent` is the checkpoint that the weights come from. Afterwards the run knows what it has been trained on."""
    outcome: Any = None
    if state.ranks.rank == 0:  # the others need not read the data
        try:
            outcome = _compare(state, parent or {}, is_same_run)
        except UsageError as error:
            outcome = error
    if isinstance(outcome := state.ranks.broadcast(outcome), UsageError):
        raise outcome
    state.trained_on, notes = outcome
    state.notes += notes


def _compare(state: TrainState, parent: Mapping[str, Any], is_same_run: bool) -> tuple[list[Any], list[str]]:
    splits, config, notes = state.data.splits, state.config, []
    trained = _sketches({name: part.train for name, part in splits.sources.items()} or {"": splits.train})
    held, inherited = _sketches(state.data.held_out_sets), [*map(Sketch.read, parent.get("trained_on", ()))]
    for key, sketch in held.items():
        # What the set's own corpus repeats is no leak between runs or sources.
        source = key.removeprefix("data.val_sets.")
        own = [trained[source]] if source in trained else list(trained.values())
        if share := min(1, sum(map(sketch.share_in, own))):
            notes.append(f"{share:.1%} of {key} also occurs in the training data")
        others = [(f"data.sources.{name} trains", other) for name, other in trained.items() if source in trained]
        others += [("the weights were trained", other) for other in inherited]
        share, who = max(((sketch.share_in(other, own), who) for who, other in others), default=(0, ""))
        if share > config.eval.max_overlap and not is_same_run:
            raise UsageError(
                f"{key} is held out, but {who} on {share:.0%} of it, so its score would be too good. Hold out "
                "other data, or keep the split that the weights had. To accept it, raise eval.max_overlap."
            )
        if share and not is_same_run:
            notes.append(f"{who} on {share:.1%} of {key}")
    if inherited and is_same_run:
        return list(parent["trained_on"]), notes
    if parent.get("progress") and not (inherited or is_same_run):
        _check_by_config(state, parent)
    for sketch in held.values():
        trained = {name: each.without(sketch) for name, each in trained.items()}
    distinct = {sketch.keys.tobytes(): sketch for sketch in (*inherited, *trained.values())}
    return [sketch.stored() for sketch in list(distinct.values())[-_MOST_SKETCHES:]], notes


def _sketches(sets: Mapping[str, Any]) -> dict[str, Sketch]:
    return {key: sketch for key, dataset in sets.items() if (sketch := sketch_of(dataset)) is not None}


def _check_by_config(state: TrainState, parent: Mapping[str, Any]) -> None:
    """For a checkpoint that has no sketch of its data. It has been split in the same way only if nothing differs."""
    saved, now = parent["config"]["data"], state.config.data
    is_same_source = "_target_" in now and all(saved.get(key) == now.get(key) for key in ("_target_", "path"))
    share, before = _share_held_out(now), _share_held_out(saved)
    if not (is_same_source and share and "val_fraction" in saved) or state.config.eval.max_overlap == 1:
        return
    has_same_draw = not before or saved.get("split_seed") == now.get("split_seed")
    is_same_set = not parent["fingerprints"] or state.data.has_training_set_of(parent["fingerprints"])
    if not has_same_draw or share > before or (share == before and not is_same_set):
        raise UsageError(
            "The weights were trained on this data when it had another split or other samples, and so perhaps on what "
            "is now held out. Restore those, give new samples as data.val_path, or set eval.max_overlap=1."
        )


def _share_held_out(node: Mapping[str, Any]) -> float:
    """Of the data at `path`. Where `val_fraction` is null, it is a tenth."""
    fraction = node.get("val_fraction")
    return 0 if node.get("val_path") else 0.1 if fraction is None else fraction
