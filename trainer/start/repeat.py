"""`--config-path RUN --config-name config`: a stored run's config as the start of a new one."""

import argparse
from pathlib import Path

from trainer.config.compose import DEFAULTS, Composer
from trainer.config.layers import leaves
from trainer.config.secrets import map_texts, what_is_withheld
from trainer.config.stored import restored
from trainer.errors import UsageError
from trainer.storage.run_folder import RunFolder, is_checkpoint


def composer_for(flags: argparse.Namespace) -> Composer:
    """May add to `flags.overrides`."""
    name = (flags.config_name or "config").removesuffix(".yaml")
    folder = RunFolder(Path(flags.config_path or ""))
    if not (flags.config_path and f"{name}.yaml" == folder.CONFIG and (stored := folder.config())):
        return Composer.for_flags(flags)
    composer, first = Composer(flags.config_dir, DEFAULTS), folder.overrides() or []
    if any(line.startswith("resume=") and is_checkpoint(Path(line.partition("=")[2])) for line in first):
        flags.overrides = [*first, "checkpoint.mirror=null", *flags.overrides]  # a branch starts from its checkpoint
        return composer
    values, typed = restored(stored), {line.lstrip("+~").partition("=")[0] for line in flags.overrides}
    for key, value in leaves(values):
        if key not in typed and not key.startswith("wandb.") and (lack := what_is_withheld(value)):
            raise UsageError(f"In {folder.path / folder.CONFIG}, {key} {lack}, or set the key to null.")
    if values["checkpoint"]["mirror"] and "checkpoint.mirror" not in typed:
        composer.notes.append("checkpoint.mirror holds the stored run, so this one has none unless you name another")
    values |= {"resume": None, "dry_run": False, "profile": False}
    values["checkpoint"]["mirror"] = values["train"]["time_limit"] = None
    composer.stored = map_texts(lambda _, text: text.replace("${", "\\${"), values)  # it is resolved already
    return composer
