"""The device, its precision and its threads."""

import contextlib
import copy
import functools
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from trainer.config.schema import Hardware
from trainer.errors import UsageError
from trainer.nested import map_tensors
from trainer.optim.dtypes import DTYPES, native_bf16
from trainer.parallel.launcher import RankInfo, own_cores, slurm_gave_gpus

# Dense bf16 TFLOP/s from NVIDIA's data sheets. The first name that matches wins.
PEAK_TFLOPS = {
    "H100 PCIe": 756,
    "H100 NVL": 835,
    "H200 NVL": 835,
    "H100": 989,
    "H200": 989,
    "GH200": 989,
    "B200": 2250,
    "GB200": 2500,
    "A100": 312,
}


@dataclass(frozen=True)
class Device:
    """What one rank computes on: a torch device, the precision of its autocast, and its number of CPU threads."""

    torch: torch.device
    precision: str
    threads: int

    def autocast(self) -> contextlib.AbstractContextManager[Any]:
        if self.precision == "fp32":
            return contextlib.nullcontext()
        return torch.autocast(self.torch.type, DTYPES[self.precision])

    def put(self, batch: Any) -> Any:
        """Returns the batch on this device. A copy to a CUDA GPU does not make the host wait."""
        return batch if self.torch.type == "cpu" else move(batch, self.torch)

    def describe(self) -> str:
        if self.torch.type == "cuda":
            return f"{torch.cuda.get_device_name(self.torch)}, {self.precision}"
        threads = "1 thread" if self.threads == 1 else f"{self.threads} threads"
        return f"{self.torch.type}, {threads}, {self.precision}"

    def peak_flops(self) -> float | None:
        """Returns the most 16-bit operations that this GPU can do in a second, if that is known."""
        if self.torch.type != "cuda" or self.precision == "fp32":
            return None
        return peak_flops_of(torch.cuda.get_device_name(self.torch))


def peak_flops_of(gpu: str) -> float | None:
    """A MIG slice such as 3g.40gb has three of its card's seven parts."""
    tflops = next((tflops for name, tflops in PEAK_TFLOPS.items() if re.search(rf"(?i)\b{name}\b", gpu)), None)
    mig = re.search(r"MIG (?:(\d)c\.)?(\d)g\.", gpu)
    return tflops and tflops * 1e12 * (int(mig[1] or mig[2]) / 7 if mig else 1)


def planned_flops(hardware: Hardware) -> float:
    """The operations that a rank is taken to do in a second, in all estimates of time."""
    if (peak := peak_flops_of(hardware.planned_gpu)) is None:
        raise UsageError(f"hardware.planned_gpu={hardware.planned_gpu} is not known. Choose {', '.join(PEAK_TFLOPS)}.")
    return peak * hardware.planned_mfu


def pinned(tensor: Tensor) -> Tensor:
    """Returns the tensor in page-locked memory. Unlike `Tensor.pin_memory`, it accepts an expanded tensor."""
    if tensor.device.type != "cpu" or tensor.layout != torch.strided or tensor.is_pinned():
        return tensor
    return torch.empty_like(tensor, pin_memory=True).copy_(tensor)


def move(batch: Any, device: torch.device) -> Any:
    """Returns a batch of any structure with its tensors on `device`."""

    def moved(part: Any) -> Any:
        if not isinstance(part, Tensor):  # it knows best, as a PackedSequence does
            return copy.copy(part).to(device)
        if device.type == "cuda":
            return pinned(part).to(device, non_blocking=True)
        return (part.float() if device.type == "mps" and part.dtype == torch.float64 else part).to(device)

    return map_tensors(batch, moved, is_leaf=lambda part: hasattr(type(part), "to"))


def _choose(hardware: Hardware, rank_info: RankInfo) -> torch.device:
    has_cuda = hardware.device != "cpu" and torch.cuda.is_available()
    has_mps = torch.backends.mps.is_available()
    kind: str = hardware.device
    if kind == "auto":
        if not has_cuda and slurm_gave_gpus():
            raise UsageError(
                f"This Slurm job asked for GPUs, but torch finds none on {os.uname().nodename}. "
                "Check the driver and torch's CUDA build, or set hardware.device=cpu."
            )
        kind = "cuda" if has_cuda else "mps" if has_mps and rank_info.world_size == 1 else "cpu"
    if not {"cuda": has_cuda, "mps": has_mps, "cpu": True}[kind]:
        raise UsageError(f"hardware.device={kind}, but torch finds no such GPU here. Use hardware=cpu or ddp_cpu.")
    if kind == "mps" and rank_info.world_size > 1:
        raise UsageError("An Apple GPU takes one rank only. Set hardware.processes=1, or use hardware=ddp_cpu.")
    if kind != "cuda":
        return torch.device(kind)
    gpus = torch.cuda.device_count()
    if gpus == 1 and rank_info.store_file is None:
        return torch.device("cuda", 0)  # a launcher may show each rank only its own; `Ranks.join` checks that it does
    if rank_info.local_rank >= gpus:
        raise UsageError(
            f"{rank_info.local_world_size} ranks need a GPU each, and there are {gpus}. Lower hardware.processes."
        )
    return torch.device("cuda", rank_info.local_rank)


def _threads(rank_info: RankInfo) -> int:
    if rank_info.store_file is None and "OMP_NUM_THREADS" in os.environ:
        return torch.get_num_threads()  # the launcher has shared the cores out
    return own_cores(rank_info, torch.get_num_threads())


@contextlib.contextmanager
def using_tf32(allowed: bool) -> Iterator[None]:
    """Lets a GPU's fp32 products use TF32, or not, whichever way the user had set torch's switches.

    torch has an old switch for matrix products, one for cuDNN, and a new one for each operation. Reading an old one
    raises while the new ones contradict it, and torch.compile reads both kinds, so both are set and put back.
    """
    backends: Any = torch.backends
    on_gpus = [backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn]
    operations = [*on_gpus, backends.mkldnn.matmul, backends.mkldnn.conv, backends.mkldnn.rnn]
    precisions = [operation.fp32_precision for operation in operations]
    for operation in operations:
        operation.fp32_precision = "ieee"
    old_matmul = torch.get_float32_matmul_precision()
    try:
        old_cudnn = backends.cudnn.allow_tf32
    except RuntimeError:  # it contradicts "ieee"
        old_cudnn = True
    try:
        backends.cuda.matmul.allow_tf32 = backends.cudnn.allow_tf32 = allowed
        for operation in on_gpus:
            operation.fp32_precision = "tf32" if allowed else "ieee"
        yield
    finally:
        torch.set_float32_matmul_precision(old_matmul)
        backends.cudnn.allow_tf32 = old_cudnn
        for operation, precision in zip(operations, precisions, strict=True):
            operation.fp32_precision = "none"  # follow `torch.backends.fp32_precision` again, if that gives the same
            if operation.fp32_precision != precision:
                operation.fp32_precision = precision


@contextlib.contextmanager
def timing_convolutions(has_fixed_images: bool, device: Device, hardware: Hardware) -> Iterator[None]:
    """Lets cuDNN time its kernels once for each shape. Its choice may differ from run to run."""
    before = torch.backends.cudnn.benchmark
    is_worthwhile = before or (has_fixed_images and device.torch.type == "cuda")
    torch.backends.cudnn.benchmark = is_worthwhile and not hardware.deterministic
    try:
        yield
    finally:
        torch.backends.cudnn.benchmark = before


@contextlib.contextmanager
def _on_side_stream() -> Iterator[None]:
    """A CUDA graph cannot be captured on the default stream, nor of a model that autograd has tied to another."""
    before, side = torch.cuda.current_stream(), _side_stream(torch.cuda.current_device())
    side.wait_stream(before)
    try:
        with torch.cuda.stream(side):
            yield
    finally:
        before.wait_stream(side)


@functools.cache
def _side_stream(gpu: int) -> torch.cuda.Stream:
    """One for all runs of a process, as the allocator keeps each stream's memory apart."""
    return torch.cuda.Stream(gpu)


@contextlib.contextmanager
def use_device(hardware: Hardware, rank_info: RankInfo) -> Iterator[Device]:
    """Chooses this rank's device and sets torch's global switches for one run, then puts them back."""
    device = _choose(hardware, rank_info)
    precision: str = hardware.precision
    if precision == "auto":
        has_fp16 = device.type == "cuda" and torch.cuda.get_device_capability(device) >= (7, 0)
        precision = "bf16" if native_bf16(device) else "fp16" if has_fp16 else "fp32"
    with contextlib.ExitStack() as restore:
        threads = hardware.threads or _threads(rank_info)
        restore.callback(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(threads)
        if device.type == "cuda":
            torch.cuda.set_device(device)
            torch.cuda.reset_peak_memory_stats(device)
        restore.enter_context(using_tf32(hardware.precision != "fp32"))
        if hardware.deterministic:
            os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
            was_on = torch.are_deterministic_algorithms_enabled()
            only_warned = torch.is_deterministic_algorithms_warn_only_enabled()
            restore.callback(torch.use_deterministic_algorithms, was_on, warn_only=only_warned)
            torch.use_deterministic_algorithms(True)
        if device.type == "cuda" and hardware.cuda_graph and rank_info.world_size == 1:
            restore.enter_context(_on_side_stream())
        yield Device(device, precision, threads)
