"""A Hydra application of your own that trains with `trainer.fit`. In this folder:

python main.py
python main.py -m signal=sine,square hardware=ddp_cpu
python main.py resume=RUN_FOLDER train.max_steps=800
"""

import logging

import hydra
import torch
from omegaconf import DictConfig

import trainer

log = logging.getLogger(__name__)


@hydra.main(config_path="conf", config_name="config", version_base="1.3")
def main(cfg: DictConfig) -> float | None:
    summary = trainer.fit(cfg)
    if summary["status"] != "finished":
        return None
    model = trainer.load(summary["folder"])
    with torch.no_grad():
        log.info("At t = 0.125 the model gives %.3f", model(torch.tensor([[0.125]])).item())
    return summary["val/loss"]  # the objective of a search


if __name__ == "__main__":
    main()
