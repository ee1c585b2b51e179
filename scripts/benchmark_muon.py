"""Time one optimizer step on a GPT's hidden matrices: GMuon, textbook Muon, and the libraries' Muons.

    python scripts/benchmark_muon.py [--sizes 128x4 384x6] [--rounds 5] [--device cuda]

The libraries hard-code 16 bits, which most CPUs only emulate. So on a CPU they are switched to our dtype.
They come with `pip install -e '.[peers]'`, and the CUDA kernels with the `kernels` extra.
"""

import argparse
import importlib.util
import inspect
import re
import sys
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from _bench import in_turn, report
from torch import nn

from trainer.optim import GMuon
from trainer.optim.dtypes import DTYPES, fastest_dtype

Build = Callable[[list[nn.Parameter]], torch.optim.Optimizer]
Size = tuple[int, int]  # (width, layers)

SIZES = {"cpu": [(128, 4), (256, 4), (384, 4), (512, 2), (768, 2)], "cuda": [(768, 12), (1024, 24)]}
# Everyone does the same job: five iterations on Nesterov momentum, and weight decay.
COMMON = {"lr": 1e-3, "weight_decay": 0.1, "momentum": 0.95, "nesterov": True}
SECONDS_PER_MEASUREMENT = 0.3


class TextbookMuon(torch.optim.Optimizer):
    """A loop over the matrices with five Newton-Schulz steps by `addmm`, as in torch.optim.Muon, but in any dtype."""

    def __init__(self, params: list[nn.Parameter], dtype: torch.dtype) -> None:
        super().__init__(params, COMMON)
        self.dtype = dtype
        self.momenta = {p: torch.zeros_like(p) for p in params}

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        lr, decay, beta = COMMON["lr"], COMMON["weight_decay"], COMMON["momentum"]
        for p, momentum in self.momenta.items():
            assert p.grad is not None
            momentum.lerp_(p.grad, 1 - beta)
            tall = p.shape[0] > p.shape[1]
            x = p.grad.lerp(momentum, beta).to(self.dtype)
            x = x.T if tall else x
            x.div_(x.norm() + 1e-7)
            for _ in range(5):
                gram = x @ x.T
                x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=-4.7750, alpha=2.0315), x, beta=3.4445)
            p.mul_(1 - lr * decay).add_(x.T if tall else x, alpha=-lr * 0.2 * max(p.shape) ** 0.5)


def ours(target: type[GMuon], params: list[nn.Parameter], compiled: bool = False, **keys: object) -> GMuon:
    optimizer = target(params, matrices="all_2d", **COMMON, **keys)
    if compiled:
        optimizer.compile()
    return optimizer


def own_contenders(device: torch.device, ns_dtype: str) -> dict[str, Build]:
    cuda = device.type == "cuda"  # where training compiles Newton-Schulz
    builds: dict[str, Build] = {
        "gmuon": partial(ours, GMuon, compiled=cuda, ns_dtype=ns_dtype),
        "textbook": partial(TextbookMuon, dtype=DTYPES[ns_dtype]),
    }
    if cuda:
        builds["gmuon, not compiled"] = partial(ours, GMuon, ns_dtype=ns_dtype)
    if has_kernels(device):
        builds["gmuon, ns_use_kernels"] = partial(ours, GMuon, ns_use_kernels=True)
    return builds


def peers(device: torch.device) -> dict[str, Build]:
    """Each installed peer, in each of its settings that matter for speed."""
    found: dict[str, Build] = {"torch.optim.Muon": partial(torch.optim.Muon, **COMMON)}
    if installed("timm"):
        import timm.optim

        found["timm"] = partial(timm.optim.Muon, **COMMON)
    if installed("pytorch_optimizer"):
        import pytorch_optimizer

        def build(params: list[nn.Parameter], **keys: object) -> torch.optim.Optimizer:
            return pytorch_optimizer.Muon([{"params": params, "use_muon": True}], **COMMON, **keys)

        stacked = partial(build, foreach=True, use_adjusted_lr=True)  # which lets it stack tall matrices with wide ones
        found["pytorch_optimizer, one by one"] = partial(build, foreach=False)
        found["pytorch_optimizer, stacked"] = stacked
        found["pytorch_optimizer, Gram"] = partial(stacked, ns_method="gram_newton_schulz")
    if has_kernels(device):
        import gram_newton_schulz

        kernels = partial(gram_newton_schulz.Muon, gram_newton_schulz_restart_iterations=[2], **COMMON)
        found["gram-newton-schulz"] = kernels
    return found


def switch_dtype(builds: dict[str, Build], dtype: torch.dtype) -> None:
    """Makes the peers compute in `dtype` for the rest of this process, and checks that they do."""
    torch.Tensor.bfloat16 = lambda tensor: tensor.to(dtype)  # type: ignore[method-assign, assignment]
    for module in ("timm.optim.muon", "pytorch_optimizer.optimizer.utils.matrix"):
        for name, function in getattr(sys.modules.get(module), "__dict__", {}).items():
            if name.startswith(("zeropower_via", "zero_power_via")):
                function = inspect.unwrap(function)
                function.__defaults__ = tuple(dtype if isinstance(v, torch.dtype) else v for v in function.__defaults__)
    for name, build in builds.items():
        weight = nn.Parameter(torch.ones(8, 32))
        weight.grad = torch.ones(8, 32)
        with ProductDtypes() as used:
            build([weight]).step()
        if used.dtypes != {dtype}:
            sys.exit(f"{name} still computes in {used.dtypes}. Leave it out with --peers, or pass --as-shipped.")


class ProductDtypes(torch.overrides.TorchFunctionMode):
    """Records the dtypes in which matrices are multiplied."""

    def __init__(self) -> None:
        self.dtypes: set[torch.dtype] = set()

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **kwargs or {})
        if function.__name__.strip("_").endswith(("mm", "matmul")):
            self.dtypes.add(result.dtype)
        return result


def installed(package: str) -> bool:
    if importlib.util.find_spec(package):
        return True
    print(f"Left out: {package} is not installed.")
    return False


def has_kernels(device: torch.device) -> bool:
    suits = device.type == "cuda" and torch.cuda.get_device_capability(device)[0] in (9, 10)
    return suits and installed("gram_newton_schulz")


def timer(build: Build, size: Size, device: torch.device) -> Callable[[], float]:
    """Build and warm up an optimizer, and return what measures its milliseconds per step."""
    width, layers = size
    shapes = [(3 * width, width), (width, width), (4 * width, width), (width, 4 * width)] * layers
    torch.manual_seed(0)
    params = [nn.Parameter(0.02 * torch.randn(shape, device=device)) for shape in shapes]
    gradients = [torch.randn_like(p) for p in params]
    optimizer = build(params)

    def now() -> float:
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        return time.perf_counter()

    def step() -> float:
        for p, gradient in zip(params, gradients, strict=True):
            p.grad = gradient.clone()  # some peers overwrite it
        start = now()
        optimizer.step()
        return now() - start

    def measure() -> float:
        seconds = [step()]
        while sum(seconds) < SECONDS_PER_MEASUREMENT:
            seconds.append(step())
        return 1000 * sum(seconds) / len(seconds)

    for _ in range(3 if device.type == "cuda" else 1):
        step()
    return measure


def parse_size(text: str) -> Size:
    if not (match := re.fullmatch(r"([1-9]\d*)x([1-9]\d*)", text)):
        raise argparse.ArgumentTypeError(f"{text} is not WIDTHxLAYERS, such as 384x6")
    return int(match[1]), int(match[2])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--device", choices=list(SIZES), default="cpu")
    parser.add_argument("--sizes", nargs="+", type=parse_size, metavar="WIDTHxLAYERS")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--ns-dtype", choices=["fp32", "bf16", "fp16"], help="ours; default: as auto picks")
    parser.add_argument("--peers", nargs="*", metavar="WORD", help="only those with one of these in their name")
    parser.add_argument("--as-shipped", action="store_true", help="leave the peers their own dtypes, as on a GPU")
    args = parser.parse_args()
    if args.rounds < 1:
        parser.error("--rounds must be at least 1")
    if args.device == "cuda" and not torch.cuda.is_available():
        parser.error("--device cuda needs a GPU, and torch sees none")

    device = torch.device(args.device)
    sizes = args.sizes or SIZES[device.type]
    ns_dtype = args.ns_dtype or fastest_dtype(device)
    builds = own_contenders(device, ns_dtype)
    is_alike = args.device == "cpu" and not args.as_shipped
    if args.peers != []:
        chosen = {name: b for name, b in peers(device).items() if any(word in name for word in args.peers or [""])}
        if is_alike:
            switch_dtype(chosen, DTYPES[ns_dtype])
        builds |= chosen
    where = torch.cuda.get_device_name(device) if args.device == "cuda" else f"{torch.get_num_threads()} threads"
    for width, layers in sizes:
        results = in_turn({name: timer(b, (width, layers), device) for name, b in builds.items()}, args.rounds)
        title = f"One step, width {width} × {layers} layers, {'all' if is_alike else 'ours'} in {ns_dtype}, {where}"
        report(title, "ms", results, baseline="gmuon")


if __name__ == "__main__":
    main()
