"""Runs in the tests' fork server: each of their many ranks and commands would spend seconds on these imports."""

import gc
import os

# If an import asked CUDA itself whether there is a GPU, no forked process could use one.
os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"

import forked  # noqa: F401
import torch._dynamo
import torch.distributed.checkpoint  # noqa: F401
import torchmetrics  # noqa: F401
import torchvision  # noqa: F401

import trainer.launch.rank
import trainer.parallel.fsdp.strategy  # noqa: F401
from trainer.config.schema import Config

Config.model_rebuild()  # pydantic would build it in each rank, when it is first used
gc.freeze()  # a collection in a rank would copy every page that holds one of their objects
