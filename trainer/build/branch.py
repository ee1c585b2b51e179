"""Where a resumed run goes on in its data. A branch may have another effective batch, or other data."""

from dataclasses import replace

from trainer.build.pretrained import check_same_meaning, check_same_split
from trainer.config.schema import Config, Role
from trainer.loading.data import Data
from trainer.plan.origin import Origin
from trainer.storage.reopen import Resumption


def resumed_origin(config: Config, data: Data, batch_size: int, resumed: Resumption) -> tuple[Origin, bool]:
    """Returns the origin from here on, and whether the training data is other than it was."""
    saved, changes = resumed.state, resumed.changes
    old, before = Origin(**saved["progress"].get("origin", {})), saved["config"]["train"]["effective_batch_size"]
    keys = [] if resumed.in_place else [key for key in changes.of(Role.BRANCH, Role.FREE) if key.startswith("data.")]
    # With generators of its own, a data set's fingerprint depends on how they are seeded. The hashes cover it.
    changed_sets = data.changed_sets(saved["fingerprints"])
    is_other = not resumed.has_fingerprint(data.fingerprint, data.has_own_generators) or "data.train" in changed_sets
    if not keys:
        resumed.check_data(data.fingerprint, data.has_own_generators, changed_sets, config.choices["data"])
    elif is_other:
        meaning = saved["inference"] | ({"class_names": saved["class_names"]} if saved["class_names"] else {})
        own = data.splits.inference | ({"class_names": data.splits.class_names} if data.splits.class_names else {})
        check_same_meaning(meaning, own, "the checkpoint", ("alphabet", "class_names", "tokenizer"))
        is_other = not data.has_training_set_of(saved["fingerprints"])
        if is_other:
            check_same_split(saved["config"]["data"], config.data, "the checkpoint")
    is_mixed_anew = any(key.startswith("data.sources.") for key in keys)
    if before == batch_size and not (is_other or is_mixed_anew):
        return old, False

    step, position = saved["step"], saved["progress"]["position"]
    each = saved["inference"].get("block_size") if is_other else data.tokens_per_sample
    new = replace(old, step=step, position=position, samples=old.first_sample(position, before))
    new = replace(new, tokens=old.tokens + (step - old.step) * before * (each or data.tokens_per_sample or 0))
    if is_other or is_mixed_anew:
        new = replace(new, mixed_from=new.samples, drawn=saved["drawn"])
    if is_other or data.samples is None:
        return replace(new, epoch=0, offset=0, epochs=0), is_other
    epoch, offset = old.place(position, before, data.samples, config.train.drop_last)
    return replace(new, epoch=epoch, offset=offset, epochs=epoch + offset / data.samples), False
