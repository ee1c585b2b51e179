import gc
import os
import sys
import tempfile
from pathlib import Path

import pytest

from trainer.launch import fork_server

os.environ.setdefault("TRAINER_CACHE", str(Path(tempfile.gettempdir()) / f"trainer-tests-{os.getuid()}"))
os.environ["WANDB_ERROR_REPORTING"] = "false"
os.environ["HF_UPDATE_DOWNLOAD_COUNTS"] = "0"
os.environ.setdefault("HF_DATASETS_CACHE", str(Path(os.environ["TRAINER_CACHE"], "datasets")))
# Two test processes run side by side; spinning OpenMP threads would starve each other.
os.environ.setdefault("OMP_NUM_THREADS", "1")
fork_server._PRELOAD.append("tests.preload")


def pytest_collection_finish():
    gc.freeze()  # each full collection would walk through all of torch and transformers


@pytest.fixture(autouse=True)
def _in_an_empty_directory(tmp_path_factory, monkeypatch):
    monkeypatch.chdir(tmp_path_factory.mktemp("cwd"))


@pytest.fixture(autouse=True)
def _no_command_outlives_its_test():
    yield
    running = sys.modules["forked"].RUNNING if "forked" in sys.modules else []
    while running:
        running.pop().close()
