"""The folder that Hydra's config names for a run or a sweep: finding it, and claiming it."""

import contextlib
import tempfile
from collections.abc import Iterator
from pathlib import Path

from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from trainer.errors import UsageError
from trainer.files import local_path, make_unique
from trainer.launch.job import is_rank_zero


def configured_folder(config: DictConfig, key: str) -> tuple[Path, bool]:
    """The folder at `key`, such as hydra.run.dir, and whether the user has named it."""
    try:
        folder = local_path(OmegaConf.select(config, key, throw_on_missing=True), key)
    except OmegaConfBaseException as error:
        raise UsageError(f"{key}: {str(error).splitlines()[0]}") from None
    return folder.absolute(), is_named(folder, config)


def is_named(folder: Path, config: DictConfig) -> bool:
    """Whether the same command gives the same folder again, which one with ${now:...} in it does not."""
    return not any(time in str(folder) for time in OmegaConf.get_cache(config).get("now", {}).values())


@contextlib.contextmanager
def claimed(folder: Path, named: bool, key: str) -> Iterator[Path]:
    """Makes the folder, with a number if it is not `named` and is taken. What is new and stays empty is removed.

    Under a launcher only the first rank can know that number, so the others get a temporary folder.
    """
    if not named and not is_rank_zero():
        with tempfile.TemporaryDirectory() as scratch:
            yield Path(scratch)
        return
    new = [parent for parent in folder.parents if not parent.exists()]
    try:
        if not named:
            new.insert(0, folder := make_unique(folder))
        elif not folder.is_dir():
            folder.mkdir(parents=True, exist_ok=True)
            new.insert(0, folder)
    except OSError as error:
        raise UsageError(f"Cannot write to the run folder {folder}: {error.strerror}. Set {key}.") from None
    try:
        yield folder
    finally:
        for empty in new:
            with contextlib.suppress(OSError):
                empty.rmdir()
