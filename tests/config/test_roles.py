"""The tag that says what a key is to a run."""

import pytest
import yaml

from trainer.config import CONF
from trainer.config.layers import flatten
from trainer.config.roles import role_of
from trainer.config.schema import Role


def test_no_shipped_key_is_taken_for_a_users_own():
    keys = {key for key, _ in flatten(yaml.safe_load((CONF / "trainer_defaults.yaml").read_text("utf-8")))}
    keys |= {f"choices.{path.name}" for path in CONF.iterdir() if path.is_dir()}
    own = {key for key in keys if role_of(key) is Role.OWN}
    assert {key.removeprefix("choices.").partition(".")[0] for key in own} == {"defaults", "hydra"}


@pytest.mark.parametrize(
    ("role", "keys"),
    [
        (Role.FIXED, "seed model.n_layer optimizer.nesterov train.drop_last phases.d.every"),
        (Role.BRANCH, "data.block_size train.effective_batch_size"),
        (Role.SCHEDULE, "optimizer.lr phases.d.optimizer.adamw_lr phases.d.scheduler.power choices.scheduler"),
        (Role.TRAINING, "optimizer.betas phases.d.optimizer.weight_decay data.val_sets.a.path hooks.h.count"),
        (Role.TEST, "data.test.path"),
        (Role.FREE, "hardware.precision train.batch_size data.train.root model.cache_dir choices.hardware"),
        (Role.OWN, "paths.root choices.paths"),
        (Role.RECORDING, "wandb.tags tracker.metric choices.tracker checkpoint.keep"),
        (Role.COMMAND, "resume train.time_limit sweep.fail_fast"),
    ],
)
def test_a_key_has_its_own_tag_or_else_its_sections(role, keys):
    assert {key: role_of(key) for key in keys.split()} == dict.fromkeys(keys.split(), role)
