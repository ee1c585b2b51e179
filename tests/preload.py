"""Runs in the fork server: each of the tests' many ranks would spend seconds on these imports."""

import gc

import torch.distributed.checkpoint
import torch.distributed.fsdp  # noqa: F401
import torchmetrics  # noqa: F401
import torchvision  # noqa: F401

gc.freeze()  # a collection in a rank would copy every page that holds one of their objects
