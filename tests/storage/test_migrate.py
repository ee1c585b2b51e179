"""Whatever an earlier version stored has today's keys once it is opened."""

import copy

import pytest
from helpers import TESTS, fit

from trainer.config.schema import validate
from trainer.storage import checkpoint, migrate
from trainer.storage.run_folder import RunFolder

STORED = sorted(path.parent for path in (TESTS / "fixtures").rglob("overrides.yaml"))


@pytest.fixture(scope="module")
def todays_keys(tmp_path_factory):
    fit(folder := tmp_path_factory.mktemp("run"), "train.max_steps=1")
    return checkpoint.load(RunFolder(folder).step_checkpoints()[-1]).keys()


@pytest.mark.parametrize("path", STORED, ids=lambda path: "/".join(path.parts[-3:]))
def test_a_stored_run_opens_with_all_of_todays_keys_and_a_second_migration_changes_nothing(path, todays_keys):
    config = RunFolder(path).config()
    assert validate(config).choices == config["choices"]
    assert migrate.config(copy.deepcopy(config)) == config
    state = checkpoint.load_run_state(RunFolder(path).step_checkpoints()[-1])
    assert todays_keys <= state.keys() and state["config"] == config
