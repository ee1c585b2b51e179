"""The names of the floating-point types, and which of them a device multiplies fastest."""

import sys

import torch

from trainer.torch_internals import cpu_has_bf16

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def native_bf16(device: torch.device) -> bool:
    """Whether the device states that it multiplies bf16 matrices in hardware."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device)[0] >= 8
    return device.type == "cpu" and sys.platform != "darwin" and torch.backends.mkldnn.is_available() and cpu_has_bf16()


def fastest_dtype(device: torch.device) -> str:
    """What `ns_dtype="auto"` means on this device. It is never timed, so that runs can be repeated."""
    if device.type == "cuda":
        # Tensor cores are as fast in fp16 as in bf16, and fp16 needs one restart fewer.
        return "fp16" if torch.cuda.get_device_capability(device)[0] >= 7 else "fp32"
    return "bf16" if native_bf16(device) else "fp32"
