"""Configs and plans, without a run."""

from helpers import TESTS

from trainer.config.compose import Composer
from trainer.config.resolve import resolve
from trainer.plan.origin import Origin
from trainer.plan.run import plan_batch, plan_run

COMPOSER = Composer(str(TESTS / "conf"))


def config(*overrides):
    return resolve(COMPOSER.request(overrides))[0]


def plan(*overrides, ranks=1):
    resolved = config(*overrides)
    return plan_run(resolved, plan_batch(resolved, ranks), 1000, None, Origin())
