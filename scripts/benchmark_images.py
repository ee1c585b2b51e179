"""Images per second on Fashion-MNIST, against Lightning with torchvision's per-image transforms.

    python scripts/benchmark_images.py [--data FOLDER]    # needs the peers extra

Both sides train the same three-block CNN in channels_last and fp32, with fused AdamW, batch 128, crop and
flip. Start-up and the first updates are not timed. Each measurement has a fresh process: ours is the command.
"""

import argparse
import functools
import json
import logging
import multiprocessing
import statistics
import time
import warnings
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any

from _bench import TRAIN, in_turn, report, seconds_per_update, train_quietly

BATCH = 128
CHANNELS = [16, 32, 64]
CROP_PADDING = 2
RATE = 1e-3


def ours(options: argparse.Namespace) -> float:
    last = options.warmup + options.steps
    settings = {
        "data": "fashion_mnist",
        "data.path": json.dumps(options.data, ensure_ascii=False),
        "data.crop_padding": CROP_PADDING,
        "model": "convnet",
        "model.channels": CHANNELS,
        "optimizer": "adamw",
        "optimizer.lr": RATE,
        "train.effective_batch_size": BATCH,
        "train.max_steps": last,
        "train.clip_grad_norm": "null",
        "hardware.device": "cpu",
        "hardware.precision": "fp32",
        "hardware.threads": options.threads,
        "log.every": options.warmup,
        "eval.every": last,
        "eval.max_samples": BATCH,
        "checkpoint.every": last,
    }
    lines = train_quietly([*TRAIN, *(f"{key}={value}" for key, value in settings.items())])
    return BATCH / seconds_per_update(lines, options.warmup)


def lightning(options: argparse.Namespace, workers: int, threads: int) -> float:
    import lightning as L
    import torch
    from PIL import Image
    from torchvision import transforms  # quicker than v2 on small PIL images

    from trainer.data.image_sets import fashion_mnist
    from trainer.models.convnet import ConvNet

    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    torch.set_num_threads(threads)
    splits = fashion_mnist(options.data)
    images, labels = splits.train.images[..., 0], splits.train.labels.tolist()
    transform = transforms.Compose(
        [
            transforms.RandomCrop(28, padding=CROP_PADDING),
            transforms.RandomHorizontalFlip(),
            transforms.ToTensor(),
            transforms.Normalize([0.286], [0.353], inplace=True),
        ]
    )
    clock = {}

    class Images(torch.utils.data.Dataset):
        """What torchvision's FashionMNIST does for a sample, without needing its folder layout."""

        def __len__(self) -> int:
            return len(labels)

        def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
            return transform(Image.fromarray(images[index])), labels[index]

    class Classifier(L.LightningModule):
        def __init__(self) -> None:
            super().__init__()
            self.model = ConvNet(**splits.sizes, channels=CHANNELS)

        def training_step(self, batch: list[torch.Tensor]) -> torch.Tensor:
            return torch.nn.functional.cross_entropy(self.model(batch[0]), batch[1])

        def on_train_batch_end(self, *_: Any) -> None:
            if self.global_step in (options.warmup, options.warmup + options.steps):
                clock[self.global_step] = time.perf_counter()

        def configure_optimizers(self) -> torch.optim.Optimizer:
            return torch.optim.AdamW(self.parameters(), RATE, fused=True)

    loader = torch.utils.data.DataLoader(
        Images(),
        BATCH,
        shuffle=True,
        drop_last=True,
        num_workers=workers,
        persistent_workers=workers > 0,
        multiprocessing_context="fork" if workers else None,
    )
    last = options.warmup + options.steps
    # barebones: no logger, progress bar, checkpoints or summary.
    L.Trainer(accelerator="cpu", devices=1, max_steps=last, barebones=True).fit(Classifier(), loader)
    return options.steps * BATCH / (clock[last] - clock[options.warmup])


def in_fresh_process(measure: Callable[..., float], *arguments: Any) -> float:
    """So that neither side inherits the other's thread pools or allocator settings."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(measure, *arguments).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--data", help="a folder of Fashion-MNIST's files (default: download them)")
    parser.add_argument("--threads", type=int, default=2, help="the most CPU threads for the model")
    parser.add_argument("--workers", type=int, nargs="+", default=[0, 1, 2], help="Lightning's, each tried")
    parser.add_argument("--warmup", type=int, default=30, help="updates before the clock starts")
    parser.add_argument("--steps", type=int, default=300, help="timed updates")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()

    contenders = {"hydra-trainer": functools.partial(ours, options)}
    for workers in options.workers:
        # Workers compete with the model's threads, so Lightning also gets to leave them their cores.
        for threads in sorted({options.threads, max(options.threads - workers, 1)}):
            name = f"Lightning, workers={workers}, threads={threads}"
            contenders[name] = functools.partial(in_fresh_process, lightning, options, workers, threads)
    results = in_turn(contenders, options.rounds)
    best_peer = max(list(results)[1:], key=lambda name: statistics.median(results[name]))
    report(f"Fashion-MNIST, CNN {CHANNELS}, batch {BATCH}", "images/s", results, best_peer)


if __name__ == "__main__":
    main()
