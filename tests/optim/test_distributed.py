import datetime
from unittest.mock import Mock

import pytest
import torch
import torch.distributed as dist
from forked import results_of_ranks
from torch import nn

from trainer.optim import GMuon, Muon, NorMuon, _composite, _stacks
from trainer.optim.groups import param_groups

RANKS = 3
STEPS = 3
# (target, settings, elements between exchanges, blocks)
CASES = {
    "gmuon": (GMuon, {"ns_dtype": "fp32"}, 2**27, 3),
    "muon": (Muon, {}, 2**27, 3),
    "normuon": (NorMuon, {"ns_dtype": "fp32", "cautious_decay": True}, 2**27, 3),
    "bf16": (GMuon, {"ns_dtype": "bf16", "split_qkv": True, "momentum_dtype": "bf16"}, 2**27, 3),
    "small_exchanges": (GMuon, {"ns_dtype": "fp32"}, 1, 3),
    "idle_rank": (GMuon, {"ns_dtype": "fp32"}, 2**27, 1),
}


def run(case, distribute):
    target, settings, exchange_elements, blocks = CASES[case]
    torch.manual_seed(0)
    model = nn.Sequential(*(nn.MultiheadAttention(20, 2) for _ in range(blocks)), nn.Linear(20, 5))
    rules = [{"name": "first", "match": "0.*weight", "lr_scale": 0.5}]
    optimizer = target(param_groups(model, lr=0.02, weight_decay=0.1, rules=rules, matrices="hidden"), **settings)
    optimizer.measure_orthogonality = True
    shapes, collectives = [], []
    compute, gather = _composite.newton_schulz, dist.all_gather
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(_stacks, "_EXCHANGE_ELEMENTS", exchange_elements)
        patch.setattr(_composite, "newton_schulz", lambda x, *a: shapes.extend(map(torch.numel, x)) or compute(x, *a))
        patch.setattr(dist, "all_gather", lambda *a, **k: collectives.append(gather(*a, **k)))
        if distribute:
            optimizer.distribute()
        for step in range(STEPS):
            shapes.clear()
            collectives.clear()
            for p in model.parameters():
                p.grad = torch.randn_like(p)
            if step == 1:
                model[0].in_proj_weight.grad = None
            optimizer.step()
    return {
        "weights": model.state_dict(),
        "state": optimizer.state_dict()["state"],
        "orthogonality": optimizer.orthogonality,
        "orthogonalised": sorted(shapes),
        "collectives": len(collectives),
    }


def rank_main(rank, folder):
    timeout = datetime.timedelta(seconds=120)
    dist.init_process_group("gloo", f"file://{folder}/store", timeout, RANKS, rank)
    torch.save({case: run(case, distribute=True) for case in CASES}, folder / f"{rank}.pt")
    dist.destroy_process_group()


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    return results_of_ranks(rank_main, RANKS, tmp_path_factory.mktemp("ranks"))


@pytest.mark.parametrize("case", CASES)
def test_ranks_share_the_work_and_end_like_one_process(ranks, case):
    alone, shared = run(case, distribute=False), [rank[case] for rank in ranks]
    atol = 1e-2 if case == "bf16" else 1e-5
    assert sorted(size for rank in shared for size in rank["orthogonalised"]) == alone["orthogonalised"]
    for rank in shared:
        torch.testing.assert_close(rank["weights"], shared[0]["weights"], atol=0, rtol=0)
        torch.testing.assert_close(rank["state"], alone["state"], atol=1e-7 if case == "normuon" else 0, rtol=0)
        torch.testing.assert_close(rank["weights"], alone["weights"], atol=atol / 10, rtol=0)
        torch.testing.assert_close(rank["orthogonality"], alone["orthogonality"], atol=atol, rtol=0)
        assert rank["collectives"] == (2 if case == "small_exchanges" else 1)
        if case == "gmuon":
            assert rank["orthogonalised"] == [20 * 20, 60 * 20]


def test_the_shares_are_balanced_by_cost_not_by_count():
    params = [nn.Parameter(torch.zeros(side, side)) for side in [10] * 8 + [20]]
    optimizer = GMuon(params, matrices="all_2d")
    optimizer._process_group = Mock(size=lambda: 2)
    (wave,) = _stacks.waves(optimizer._all_matrices())
    assert [sum(map(len, share)) for share in wave] == [1, 8]


def test_distribute_needs_a_process_group():
    with pytest.raises(ValueError, match="init_process_group"):
        GMuon(nn.Linear(2, 2)).distribute()
