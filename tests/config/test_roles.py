import yaml

from trainer.config import CONF
from trainer.config.layers import flatten
from trainer.config.roles import is_users_own


def test_no_shipped_key_is_taken_for_a_users_own():
    keys = {key for key, _ in flatten(yaml.safe_load((CONF / "trainer_defaults.yaml").read_text("utf-8")))}
    keys |= {f"choices.{path.name}" for path in CONF.iterdir() if path.is_dir()}
    own = set(filter(is_users_own, keys))
    assert {key.removeprefix("choices.").partition(".")[0] for key in own} == {"defaults", "hydra"}
