"""The versions and the commit that a run was made with."""

import contextlib
import platform
import subprocess
import sys
from collections.abc import Iterable
from importlib import metadata
from typing import Any


def provenance(modules: Iterable[str]) -> dict[str, Any]:
    """`modules` are the dotted names of what the run is built from."""
    versions = {"python": platform.python_version()}
    for package in ("hydra-trainer", "torch", "hydra-core"):
        with contextlib.suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    for package in sorted({name.partition(".")[0] for name in modules} - {"trainer", *sys.stdlib_module_names}):
        try:
            versions[package] = metadata.version(package)
        except (metadata.PackageNotFoundError, ValueError):  # it is installed under another name, or is the user's own
            if version := getattr(sys.modules.get(package), "__version__", None):
                versions[package] = str(version)
    commit = None
    with contextlib.suppress(OSError, subprocess.SubprocessError):
        command = ["git", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
        commit = subprocess.run(command, capture_output=True, text=True, timeout=5).stdout.strip() or None
    return {"versions": versions, "git_commit": commit}


def add_stretch(stretches: list[dict[str, Any]], step: int, code: dict[str, Any]) -> str | None:
    """Records that `code` trains from `step` on. Returns a note if other code has trained before."""
    stretches[:] = [stretch for stretch in stretches if stretch["from_step"] < step]
    last = stretches[-1] if stretches else code
    before, now = ({"git_commit": one.get("git_commit"), **one.get("versions", {})} for one in (last, code))
    changes = [f"{name} {before[name]} → {now[name]}" for name in now if before.get(name, now[name]) != now[name]]
    if changes or not stretches:
        stretches.append({"from_step": step, **code})
    return f"the code has changed: {', '.join(changes)}" if changes else None
