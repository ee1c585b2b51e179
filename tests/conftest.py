import contextlib
import gc
import os
import sys
import tempfile
import time
from pathlib import Path

import psutil
import pytest

os.environ.setdefault("TRAINER_CACHE", str(Path(tempfile.gettempdir()) / f"trainer-tests-{os.getuid()}"))
os.environ["WANDB_ERROR_REPORTING"] = "false"
os.environ["HF_UPDATE_DOWNLOAD_COUNTS"] = "0"
os.environ.setdefault("HF_DATASETS_CACHE", str(Path(os.environ["TRAINER_CACHE"], "datasets")))
# Two test processes run side by side; spinning OpenMP threads would starve each other.
os.environ.setdefault("OMP_NUM_THREADS", "1")
STARTED_BY = os.environ.setdefault("TRAINER_TESTS_PID", str(os.getpid()))  # every process of these tests inherits it


@pytest.fixture(autouse=True, scope="module")
def _quick_collections():
    gc.collect()
    gc.freeze()  # each full collection would walk through all of torch and transformers


@pytest.hookimpl(trylast=True)
def pytest_sessionfinish(session):
    """Fails if a process has outlived its parent."""
    if STARTED_BY != str(os.getpid()):  # noqa: SIM300
        return
    deadline = time.monotonic() + 20
    while (orphans := list(_orphans())) and time.monotonic() < deadline:
        time.sleep(0.2)
    for process in orphans:
        print(f"\nOutlived the tests: {' '.join(process.cmdline())}")
        process.kill()
        session.exitstatus = pytest.ExitCode.TESTS_FAILED


def _orphans():
    family = {psutil.Process(), *psutil.Process().children(recursive=True)}
    for process in set(psutil.process_iter()) - family:
        with contextlib.suppress(psutil.Error):
            if process.environ().get("TRAINER_TESTS_PID") == STARTED_BY:
                yield process


@pytest.fixture(autouse=True)
def _in_an_empty_directory(tmp_path_factory, monkeypatch):
    monkeypatch.chdir(tmp_path_factory.mktemp("cwd"))
    monkeypatch.setenv("COLUMNS", "2000")  # so that no line of a plan is wrapped


@pytest.fixture(autouse=True, scope="session")
def _ranks_are_forked():
    import forked

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("trainer.launch.spawn.start_rank", forked.ForkedRank)
        yield


@pytest.fixture(autouse=True)
def _no_command_outlives_its_test():
    yield
    running = sys.modules["forked"].RUNNING
    while running:
        running.pop().close()


@pytest.fixture
def store(monkeypatch):
    from helpers import ENV
    from s3 import Store

    s3fs, store = pytest.importorskip("s3fs"), Store()
    for name, value in store.env.items():
        monkeypatch.setenv(name, value)
        monkeypatch.setitem(ENV, name, value)  # for the commands that a test starts
    s3fs.S3FileSystem.clear_instance_cache()
    store.files = s3fs.S3FileSystem(use_listings_cache=False)
    store.files.mkdir(store.bucket)
    yield store
    store.kill()
