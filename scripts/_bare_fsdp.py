"""A plain loop over `fully_shard` on two CPU ranks, with the default run's GPT, batch, optimizer and clipping."""

import os
import subprocess
import sys
import time

RANKS, BATCH, LENGTH, VOCABULARY = 2, 32, 64, 256


def seconds_per_update(width: int, steps: int, warmup: int) -> float:
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", f"--nproc-per-node={RANKS}"]
    threads = {"OMP_NUM_THREADS": str(max(1, len(os.sched_getaffinity(0)) // RANKS))}
    words = [*torchrun, __file__, *map(str, (width, steps, warmup))]
    return float(subprocess.check_output(words, env=os.environ | threads, stderr=subprocess.DEVNULL))


def train(width: int, steps: int, warmup: int) -> None:
    import torch
    import torch.distributed as dist
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    from trainer.models.gpt import GPT
    from trainer.parallel.allocator import keep_freed_memory

    keep_freed_memory()  # as our own ranks do
    dist.init_process_group("gloo")
    model, mesh = GPT(VOCABULARY, n_embd=width), init_device_mesh("cpu", (RANKS,))
    for unit in (*model.blocks, model):
        fully_shard(unit, mesh=mesh).set_force_sum_reduction_for_comms(True)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3, fused=True)
    for step, tokens in enumerate(torch.randint(VOCABULARY, (steps, BATCH // RANKS, LENGTH + 1)), 1):
        torch.nn.functional.cross_entropy(model(tokens[:, :-1]).flatten(0, 1), tokens[:, 1:].flatten()).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        if step == warmup:
            start = time.perf_counter()
    if dist.get_rank() == 0:
        print((time.perf_counter() - start) / (steps - warmup))
    dist.destroy_process_group()


if __name__ == "__main__":
    train(*map(int, sys.argv[1:]))
