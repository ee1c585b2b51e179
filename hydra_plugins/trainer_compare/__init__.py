"""`hydra/sweeper=compare`. Hydra loads this in every application, so our code is imported only once it sweeps."""

from typing import Any

from hydra.core.plugins import Plugins
from hydra.plugins.sweeper import Sweeper
from hydra.types import HydraContext, TaskFunction
from omegaconf import DictConfig


class CompareSweeper(Sweeper):
    """Says which of the swept candidates is better. `trainer.compare` reads the settings from Hydra's config."""

    def __init__(self, **settings: Any) -> None:
        pass

    def setup(self, *, hydra_context: HydraContext, task_function: TaskFunction, config: DictConfig) -> None:
        self.config, self.hydra_context = config, hydra_context
        self.launcher = Plugins.instance().instantiate_launcher(hydra_context, task_function, config)

    def sweep(self, arguments: list[str]) -> None:
        from trainer.compare.plan import plan_comparison
        from trainer.compare.rounds import Rounds

        assert self.config is not None and self.hydra_context is not None and self.launcher is not None
        plan = plan_comparison(self.config, self.hydra_context.config_loader, arguments)
        Rounds(plan, self.config, self.launcher).run()
