import signal

import pytest
import torch
import toys
from helpers import GAN, assert_same_run, checkpoint, command, fit, hook, lines, summary
from toys import plain_task

import trainer

NOISY = ["model=deep", "model.dropout=0.2", "model.batchnorm=true", "train.max_steps=4", "train.ema_decay=0.5"]


CRAMPED = [*NOISY, "task=cramped", "train.effective_batch_size=20"]


@pytest.mark.parametrize(
    ("overrides", "size"),
    [
        (["task.room=6"], 5),  # 20 = 4 × 5; three passes would need 7
        (["task.room=7", "task.backward=true", "data=stream", "data.train.sizes=[45]"], 7),
        (["hardware=ddp_cpu", "task.on_rank=1", "task.backward=true"], 3),
        (["hardware=fsdp_cpu", "task.on_rank=1"], 3),
        (["hardware=fsdp_cpu", "task.backward=true", "task.room=4"], 4),
    ],
)
@pytest.mark.slow
def test_auto_gives_the_run_of_the_largest_size_that_fits(overrides, size):
    if "hardware=fsdp_cpu" in overrides and not hasattr(torch.distributed.fsdp.FSDPModule, "reset_iter_state"):
        pytest.skip("this torch cannot take up a sharded update again")
    common = [*CRAMPED, *overrides, "eval.batch_size=4"]
    assert fit("auto", *common, "train.batch_size=auto")["micro_batch_size"] == size
    fit("fixed", *common, f"train.batch_size={size}")
    assert_same_run("auto", "fixed")


def test_running_out_in_mid_run_keeps_the_run_and_its_resume():
    common = ["model=deep", "task=cramped", "task.since=3", "train.max_steps=6", "train.batch_size=auto"]
    fit("roomy", *common, "task.room=8")
    fit("unbroken", *common)
    assert (summary("roomy")["micro_batch_size"], summary("unbroken")["micro_batch_size"]) == (8, 3)
    torch.testing.assert_close(lines("unbroken"), lines("roomy"), rtol=1e-5, atol=1e-5)
    assert (
        command(*common, "hydra.run.dir=broken", hook("stop", "At", step=4, action="SIGTERM")) == 128 + signal.SIGTERM
    )
    trainer.fit(["resume=broken"])
    assert_same_run("unbroken", "broken")


def cramped_critic(model, batch, context, gan):
    if context.phase == "critic" and len(batch[0]) > 2:
        torch.empty(2**60, dtype=torch.uint8)  # the CPU's own error
    return gan(model, batch, context)


def test_a_later_phase_that_runs_out_is_made_anew_alone(monkeypatch):
    import research

    fit("roomy", *GAN)
    forward = research.Gan.forward
    monkeypatch.setattr(
        research.Gan,
        "forward",
        lambda s, model, batch, context: cramped_critic(model, batch, context, forward.__get__(s)),
    )
    assert fit("cramped", *GAN, "train.batch_size=auto")["micro_batch_size"] == 2
    for part in ("model", "task"):
        torch.testing.assert_close(checkpoint("cramped")[part], checkpoint("roomy")[part], rtol=0, atol=1e-5)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["train.batch_size=4"], "do not change the result: train.effective_batch_size=8 train.batch_size=auto"),
        (["train.batch_size=auto", "task.room=0"], "even with a micro-batch of 1"),
        (["train.batch_size=auto", "train.grad_accum=2"], "no grad_accum"),
    ],
)
def test_the_advice_keeps_the_run(overrides, message, capsys):
    assert command("model=deep", "task=cramped", *overrides) in (1, 2)
    assert message in capsys.readouterr().err


def _with_a_part_for_large_batches(model, batch, context):
    if context.training and len(batch[0]) > 2:
        model.spare.weight.sum().backward()  # stands for a backward pass that runs out of memory half-way
        raise torch.OutOfMemoryError("no room")
    return toys.lazy_task(model, batch)


def test_a_parameter_that_only_a_discarded_pass_used_is_left_alone():
    keys = ["model.spare=true", "hardware=ddp_cpu"]
    fit("auto", *keys, "train.batch_size=auto", task=_with_a_part_for_large_batches)
    torch.manual_seed(0)
    assert torch.equal(checkpoint("auto")["model"]["spare.weight"], toys.Net(spare=True).spare.weight)


@pytest.mark.parametrize(
    "text",
    [
        "CUDA error: out of memory\nCompile with `TORCH_USE_CUDA_DSA` to enable device-side assertions.",
        "CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`",
        "cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED",
    ],
)
def test_auto_knows_the_errors_of_the_driver_and_the_libraries(text):
    def task(model, batch):
        if model.training and len(batch[0]) > 3:
            raise RuntimeError(text)
        return plain_task(model, batch)

    assert fit("run", "data=points", "model=small", "train.batch_size=auto", task=task)["micro_batch_size"] == 3


def test_the_search_leaves_the_run_compiled():
    sizes = []

    def backend(graph, inputs):
        def run(*inputs):
            sizes.append(
                size := next(len(x) for x in inputs if torch.is_tensor(x) and x.ndim == 2 and not x.requires_grad)
            )
            if size > 3:
                raise torch.OutOfMemoryError
            return graph(*inputs)

        return run

    words = ["data=points", "model=small", "data.train.size=300", "train.effective_batch_size=240", "train.max_steps=2"]
    with torch.compiler.set_stance(force_backend=backend):
        done = fit("run", *words, "train.batch_size=auto", "hardware.compile=true", task=plain_task)
    assert done["micro_batch_size"] == 3 and sizes[-160:] == [3] * 160
