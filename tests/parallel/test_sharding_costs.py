"""What the ranks of a sharded run keep and send, counted on real ranks."""

import pytest
import torch
from audits import HIDDEN, WIDTH, Stack, take_audit
from helpers import assert_close_runs, checkpoint, column, command, fit, summary

pytestmark = pytest.mark.slow
AUDITED = ["model=stack", "task=classification", "task._target_=audits.Audited", "optimizer=sgd", "optimizer.lr=0.05"]
IN_BF16 = [*AUDITED, "hardware.precision=bf16", "train.batch_size=4"]


@pytest.mark.parametrize("recompute", [False, True])
def test_blocks_are_gathered_in_bf16_and_no_copy_of_them_outlasts_its_forward_pass(recompute):
    fit("one", *IN_BF16)
    assert {line["kept"] for line in take_audit() if line["step"] == 10} == {2 * 2 * WIDTH * HIDDEN * 2}
    fit("two", *IN_BF16, "hardware=fsdp_cpu", f"hardware.recompute={recompute}")
    audit = take_audit()
    assert {line["kept"] for line in audit} == {0}
    assert {kind for line in audit for kind in line["sent"] if "of True" in kind} == {"torch.bfloat16 of True"}


@pytest.mark.parametrize("batchnorm", [False, True])
def test_in_bf16_shards_round_nothing_that_one_process_does_not(batchnorm):
    """Neither the weights themselves, nor a norm, a gain or a router that the block uses in fp32."""
    common = [*IN_BF16, f"++model.batchnorm={batchnorm}", "train.max_steps=1", "hooks.h._target_=audits.InFp32"]
    fit("one", *common)
    fit("two", *common, "hardware=fsdp_cpu")
    torch.testing.assert_close(checkpoint("two")["model"], checkpoint("one")["model"], rtol=0, atol=2e-7)
    assert column("two", "train/loss") == pytest.approx(column("one", "train/loss"), abs=1e-6)
    (model := Stack(batchnorm=batchnorm)).load_state_dict(checkpoint("two")["model"])
    logit = model.eval()(torch.arange(6).view(2, 3)).square().mean().item()
    assert summary("two")["val/logit"] == pytest.approx(logit, rel=1e-6)  # a hook runs outside autocast


@pytest.mark.parametrize(
    "split",
    [
        ["hardware=fsdp_cpu"],
        ["hardware=fsdp_cpu", "++model.batchnorm=true"],
        ["hardware=ddp_cpu", "++model.batchnorm=true"],
    ],
    ids=["shards", "shards and BatchNorm", "BatchNorm"],
)
def test_a_steady_update_and_an_evaluation_make_as_few_agreements_at_any_depth(split):
    def agreements(depth):
        fit(f"run{depth}", *AUDITED, *split, f"++model.depth={depth}", "eval.batch_size=1", "eval.every=6")
        audit = take_audit()
        steady = next(line for line in audit if line["training"] and line["step"] == 10)
        return steady["sent"]["agreement"], audit[-1]["sent"].get("agreement", 0)

    assert agreements(2) == agreements(7) <= (4, 2)


@pytest.mark.parametrize("split", [["hardware=fsdp_cpu"], ["hardware=ddp_cpu", "++model.batchnorm=true"]])
def test_ranks_that_part_ways_late_are_caught_before_the_step(split, capfd):
    words = [*AUDITED, *split, "++model.departs_at=6", "hardware.collective_timeout=6", "hydra.run.dir=run"]
    assert command(*words) == 1
    assert "after step 6: One rank is about to" in capfd.readouterr().err


def test_ranks_that_change_their_order_together_go_on():
    fit("one", *AUDITED, "++model.changes_at=6")
    fit("two", *AUDITED, "++model.changes_at=6", "hardware=fsdp_cpu")
    assert_close_runs("one", "two")


def test_replicas_exchange_gradients_in_the_last_micro_batch_alone():
    common = [*AUDITED, "train.batch_size=1", "train.effective_batch_size=12", "train.max_steps=3"]
    fit("one", *common)
    take_audit()
    fit("four", *common, "hardware=fsdp_cpu", "hardware.processes=4", "hardware.shard_size=2")
    last_update = [line["sent"].get("large", 0) for line in take_audit() if line["training"]][-3:]
    assert last_update == [2, 0, 0]  # each line has what came before its pass: one all-reduce a block
    assert_close_runs("one", "four")
