"""Images that the loader of data=image_folder delivers for each second of a core, its worker's and its own together.

    python scripts/benchmark_loader.py [--beside CHECKOUT]

The files are JPEGs of 500 × 375 pixels and about 110 kB, as ImageNet's are, with the default crop and flip
to 224 pixels, in batches of 256. Each batch is copied once more, as pinning it for a GPU does.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

from _bench import ROOT, add_beside, in_turn, report, write_jpegs

BATCH, BATCHES = 256, 8


def images_per_core_second(folder: str, kind: str) -> float:
    import psutil
    import torch
    from torchvision.transforms import v2

    from trainer.data.image_folder import image_folder
    from trainer.loading import loader
    from trainer.loading.order import Order
    from trainer.plan.batch import BatchSplit

    def seconds() -> float:
        return sum(sum(one.cpu_times()[:2]) for one in (psutil.Process(), *psutil.Process().children()))

    torch.set_num_threads(1)
    transforms = [v2.RandomResizedCrop(224, (0.35, 1.0)), v2.RandomHorizontalFlip()]
    reader = loader.Reader(image_folder(folder, 224, transforms, [v2.CenterCrop(224)]).train, None)
    reader = reader.in_bytes() if kind == "bytes" else reader
    order = Order(len(reader.dataset), BATCH, True, 0)
    batches = loader.training_batches(reader, order, 0, BatchSplit(BATCH, 1, 1), 0, workers=1, pin=False)
    pinned, started = next(batches)[0].data[0].clone(), seconds()
    for _ in range(BATCHES):
        pinned.copy_(next(batches)[0].data[0])
    return BATCHES * BATCH / (seconds() - started)


def measure(checkout: Path, folder: str, kind: str) -> float:
    words = [sys.executable, __file__, "--measure", folder, kind]
    return float(subprocess.check_output(words, env=os.environ | {"PYTHONPATH": str(checkout)}))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--measure", nargs=2, help=argparse.SUPPRESS)
    add_beside(parser)
    options = parser.parse_args()
    if options.measure:
        return print(images_per_core_second(*options.measure))
    with tempfile.TemporaryDirectory() as folder:
        write_jpegs(Path(folder), 600)
        baseline = f"floats ({options.beside.name})" if options.beside else "floats"
        contenders = {baseline: partial(measure, options.beside or ROOT, folder, "floats")}
        contenders["bytes"] = partial(measure, ROOT, folder, "bytes")
        report("JPEGs to batches", "images per core-second", in_turn(contenders, options.rounds), baseline)


if __name__ == "__main__":
    main()
