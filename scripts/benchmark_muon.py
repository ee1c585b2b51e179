"""Time one optimizer step on a GPT's hidden matrices: GMuon, plain Newton-Schulz, and other Muons.

    python scripts/benchmark_muon.py [--sizes 128x4 384x6] [--rounds 5] [--device cuda]

The peers come with `pip install -e '.[peers]'`, and the CUDA kernels with the `kernels` extra.
"""

import argparse
import importlib.util
import re
import time
from collections.abc import Callable
from functools import partial

import torch
from _bench import in_turn, report
from torch import nn

from trainer.optim import GMuon
from trainer.optim.dtypes import fastest_dtype

Build = Callable[[list[nn.Parameter]], torch.optim.Optimizer]
Size = tuple[int, int]  # (width, layers)

SIZES = {"cpu": [(128, 4), (384, 6), (768, 2)], "cuda": [(768, 12), (1024, 24)]}
# Everyone does the same job: five iterations on Nesterov momentum, and weight decay.
COMMON = {"lr": 1e-3, "weight_decay": 0.1, "momentum": 0.95, "nesterov": True}
SECONDS_PER_MEASUREMENT = 0.3
# A peer's setting is dropped if another of its settings is this many times as fast on a small problem.
HOPELESS = 3


class PlainMuon(GMuon):
    """GMuon in every respect but the form of the iteration."""

    _gram = False


def ours(target: type[GMuon], params: list[nn.Parameter], compiled: bool = False, **keys: object) -> GMuon:
    optimizer = target(params, matrices="all_2d", **COMMON, **keys)
    if compiled:
        optimizer.compile()
    return optimizer


def own_contenders(device: torch.device, ns_dtype: str) -> dict[str, Build]:
    cuda = device.type == "cuda"  # where training compiles Newton-Schulz
    builds: dict[str, Build] = {
        "gmuon": partial(ours, GMuon, compiled=cuda, ns_dtype=ns_dtype),
        "ours, plain Newton-Schulz": partial(ours, PlainMuon, compiled=cuda, ns_dtype=ns_dtype),
    }
    if cuda:
        builds["gmuon, not compiled"] = partial(ours, GMuon, ns_dtype=ns_dtype)
    if has_kernels(device):
        builds["gmuon, ns_use_kernels"] = partial(ours, GMuon, ns_use_kernels=True)
    return builds


def peers(device: torch.device) -> dict[str, dict[str, Build]]:
    """Each installed peer, with its settings that matter for speed."""
    found: dict[str, dict[str, Build]] = {"torch.optim.Muon": {"": partial(torch.optim.Muon, **COMMON)}}
    if installed("timm"):
        import timm.optim

        found["timm"] = {"": partial(timm.optim.Muon, **COMMON)}
    if installed("pytorch_optimizer"):
        import pytorch_optimizer

        def build(params: list[nn.Parameter], **keys: object) -> torch.optim.Optimizer:
            return pytorch_optimizer.Muon([{"params": params, "use_muon": True}], **COMMON, **keys)

        # use_adjusted_lr lets it stack tall matrices with wide ones.
        found["pytorch_optimizer"] = {
            "one by one": partial(build, foreach=False),
            "stacked": partial(build, foreach=True, use_adjusted_lr=True),
            "Gram": partial(build, foreach=True, use_adjusted_lr=True, ns_method="gram_newton_schulz"),
        }
    if has_kernels(device):
        import gram_newton_schulz

        kernels = partial(gram_newton_schulz.Muon, gram_newton_schulz_restart_iterations=[2], **COMMON)
        found["gram-newton-schulz"] = {"": kernels}
    return found


def installed(package: str) -> bool:
    if importlib.util.find_spec(package):
        return True
    print(f"Left out: {package} is not installed.")
    return False


def has_kernels(device: torch.device) -> bool:
    suits = device.type == "cuda" and torch.cuda.get_device_capability(device)[0] in (9, 10)
    return suits and installed("gram_newton_schulz")


def peer_contenders(device: torch.device, probe: Size) -> dict[str, Build]:
    """The peers' settings, less those that would only make the benchmark take long."""
    builds = {}
    for peer, settings in peers(device).items():
        times = dict.fromkeys(settings, 0.0)
        if len(settings) > 1 and device.type == "cpu":
            times = {label: timer(build, probe, device)() for label, build in settings.items()}
        for label, build in settings.items():
            name = f"{peer}, {label}" if label else peer
            if times[label] > HOPELESS * min(times.values()):
                print(f"Left out: {name} takes {times[label] / min(times.values()):.0f}× its best setting.")
            else:
                builds[name] = build
    return builds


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
    args = parser.parse_args()
    if args.rounds < 1:
        parser.error("--rounds must be at least 1")
    if args.device == "cuda" and not torch.cuda.is_available():
        parser.error("--device cuda needs a GPU, and torch sees none")

    device = torch.device(args.device)
    sizes = args.sizes or SIZES[device.type]
    ns_dtype = args.ns_dtype or fastest_dtype(device)
    builds = own_contenders(device, ns_dtype)
    if args.peers != []:
        found = peer_contenders(device, probe=(min(128, *(width for width, _ in sizes)), 2))
        builds |= {name: build for name, build in found.items() if any(word in name for word in args.peers or [""])}
    where = torch.cuda.get_device_name(device) if args.device == "cuda" else f"{torch.get_num_threads()} threads"
    for width, layers in sizes:
        results = in_turn({name: timer(b, (width, layers), device) for name, b in builds.items()}, args.rounds)
        title = f"One step, width {width} × {layers} layers, ours in {ns_dtype}, {where}"
        report(title, "ms", results, baseline="gmuon")


if __name__ == "__main__":
    main()
