"""The loops that benchmark_gpu.py compares with. Each returns the samples that it trains on in a second."""

import itertools
import logging
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

RATE = 1e-4


@dataclass
class Clock:
    """Times the updates after the first `warmup`."""

    device: str
    warmup: int
    updates: int
    batch: int  # the samples of an update
    micro: int  # and of one pass
    _times: list[float] = field(default_factory=list)

    @property
    def last(self) -> int:
        return self.warmup + self.updates

    def after_update(self, done: int) -> None:
        if done in (self.warmup, self.last):
            if self.device == "cuda":
                torch.cuda.synchronize()
            self._times.append(time.perf_counter())

    def speed(self) -> float:
        return self.updates * self.batch / (self._times[-1] - self._times[0])


def loader(data: Dataset[Any], clock: Clock, workers: int) -> DataLoader[Any]:
    draws = torch.utils.data.RandomSampler(data, True, clock.last * clock.batch)  # type: ignore[arg-type]
    options = {"multiprocessing_context": "fork"} if workers else {}
    return DataLoader(
        data, clock.micro, sampler=draws, num_workers=workers, pin_memory=clock.device == "cuda", **options
    )


def mean_loss(model: Callable[[Tensor], Tensor], inputs: Tensor, targets: Tensor) -> Tensor:
    return F.cross_entropy(model(inputs).flatten(0, -2), targets.flatten())


def bare(clock: Clock, model: nn.Module, data: Dataset[Any], workers: int = 0, compiled: bool = False) -> float:
    """An expert's loop: bf16, TF32, fused AdamW, clipping, and no wait of the host."""
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.benchmark = True
    optimizer = torch.optim.AdamW(model.to(clock.device).parameters(), RATE, fused=True)
    batches, passes = iter(loader(data, clock, workers)), clock.batch // clock.micro
    loss_of = torch.compile(mean_loss) if compiled else mean_loss
    for done in range(1, clock.last + 1):
        for batch in itertools.islice(batches, passes):
            with torch.autocast(clock.device, torch.bfloat16):
                loss = loss_of(model, *(part.to(clock.device, non_blocking=True) for part in batch))
            (loss / passes).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        clock.after_update(done)
    return clock.speed()


def lightning(clock: Clock, model: nn.Module, data: Dataset[Any], workers: int = 0) -> float:
    """Without a logger, a progress bar or checkpoints."""
    import lightning as L

    class Module(L.LightningModule):
        def __init__(self) -> None:
            super().__init__()
            self.model = model

        def training_step(self, batch: list[Tensor]) -> Tensor:
            return mean_loss(self.model, *batch)

        def on_train_batch_end(self, *_: Any) -> None:
            clock.after_update(self.global_step)

        def configure_optimizers(self) -> torch.optim.Optimizer:
            return torch.optim.AdamW(self.parameters(), RATE)  # it cannot clip for a fused one under autocast

    logging.disable(logging.WARNING)
    settings: dict[str, Any] = {"precision": "bf16-mixed", "gradient_clip_val": 1.0, "benchmark": True}
    job = L.Trainer(accelerator=clock.device, devices=1, max_steps=clock.last, barebones=True, **settings)
    job.fit(Module(), loader(data, clock, workers))
    return clock.speed()


def transformers_trainer(clock: Clock, sizes: dict[str, int], tokens: Tensor) -> float:
    """With its own GPT-2, without dropout."""
    import transformers

    config = transformers.GPT2Config(**sizes, resid_pdrop=0, embd_pdrop=0, attn_pdrop=0, use_cache=False)
    rows = [{"input_ids": row, "labels": row} for row in tokens]
    arguments = transformers.TrainingArguments(**_arguments(clock))
    return _timed(transformers.Trainer(transformers.GPT2LMHeadModel(config), arguments, train_dataset=rows), clock)


def trl(clock: Clock, base: str, rows: list[dict[str, str]], rank: int, **settings: Any) -> float:
    import datasets
    import peft
    import trl

    config = trl.SFTConfig(**_arguments(clock), model_init_kwargs={"dtype": "bfloat16"}, **settings)
    lora = peft.LoraConfig(task_type="CAUSAL_LM", r=rank, lora_alpha=2 * rank, target_modules="all-linear")
    return _timed(trl.SFTTrainer(base, config, train_dataset=datasets.Dataset.from_list(rows), peft_config=lora), clock)


def _arguments(clock: Clock) -> dict[str, Any]:
    return {
        "output_dir": tempfile.mkdtemp(),
        "use_cpu": clock.device == "cpu",
        "bf16": True,
        "per_device_train_batch_size": clock.micro,
        "gradient_accumulation_steps": clock.batch // clock.micro,
        "max_steps": clock.last,
        "learning_rate": RATE,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
    }


def _timed(job: Any, clock: Clock) -> float:
    import transformers

    class Timer(transformers.TrainerCallback):
        def on_step_end(self, _: Any, state: Any, *__: Any, **___: Any) -> None:
            clock.after_update(state.global_step)

    job.add_callback(Timer())
    job.train()
    return clock.speed()
