"""The versions and the commit that a run was made with."""

import contextlib
import platform
import subprocess
from importlib import metadata
from typing import Any


def provenance() -> dict[str, Any]:
    versions = {"python": platform.python_version()}
    for package in ("hydra-trainer", "torch", "hydra-core"):
        with contextlib.suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    commit = None
    with contextlib.suppress(OSError, subprocess.SubprocessError):
        command = ["git", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
        commit = subprocess.run(command, capture_output=True, text=True, timeout=5).stdout.strip() or None
    return {"versions": versions, "git_commit": commit}
