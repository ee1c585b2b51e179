"""Judges what the config in a checkpoint would call."""

import contextlib
import os
import sys
from pathlib import Path
from typing import Any

from trainer.config.instantiate import locate
from trainer.config.layers import leaves
from trainer.errors import UsageError

# Beside Python's own library: what is there to run the text or the file that it is given.
_RUNS_CODE = (
    *("hydra.", "omegaconf.", "yaml.", "cloudpickle.", "joblib.", "pip.", "numpy.lib.", "trainer.config."),
    *("torch.hub.", "torch.serialization.", "torch.utils.collect_env.", "torch.utils.cpp_extension."),
)
_HARMLESS = (Path, tuple, list, dict, range, slice)
_LOOKS_UP = tuple(f"hydra.utils.get_{kind}" for kind in ("class", "method", "static_method", "object"))


def unsafe_targets(config: Any) -> list[str]:
    """What a config would call that builds no model, data set or the like, such as `os.system` by any of its names.

    A checkpoint may have come from anyone. This is no sandbox: any other function that is installed can be named.
    """
    if os.fspath(Path.cwd()) not in sys.path:  # names must resolve here as they will in the run
        sys.path.append(os.fspath(Path.cwd()))
    values = dict(leaves(config))
    names = []
    for key, name in values.items():
        if isinstance(name, str) and key.rpartition(".")[2] in ("_target_", "collate"):
            names.append(str(values.get(key.removesuffix("_target_") + "path", name)) if name in _LOOKS_UP else name)
    return [name for name in names if _is_unsafe(name)]


def _is_unsafe(name: str) -> bool:
    parts = name.split(".")
    # Told by the spelling where even an import could do something.
    if any(part.startswith("__") for part in parts[1:]):
        return True
    if parts[0] in sys.stdlib_module_names and parts[0] not in ("pathlib", "builtins"):
        return True
    found = []  # the target, and each class or function that it is an attribute of
    for length in range(2, len(parts) + 1):
        with contextlib.suppress(UsageError):  # a module; or nothing, which cannot be called either
            found.append(locate({"_target_": ".".join(parts[:length])}, "the stored config"))
    if found and any(found[-1] is harmless for harmless in _HARMLESS):
        return False
    for part in found:
        module = getattr(part, "__module__", None) or type(part).__module__
        if module.partition(".")[0] in sys.stdlib_module_names or f"{module}.".startswith(_RUNS_CODE):
            return True
    return False
