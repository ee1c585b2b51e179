"""The optimizers on parameters that `fully_shard` has split over four gloo ranks, against one process."""

import copy
import datetime
import importlib.util
from functools import partial

import pytest
import torch
import torch.distributed as dist
from forked import results_of_ranks
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from trainer.optim import SGD, AdamW, GMuon, Muon, NorMuon, _composite, _stacks, is_right_on_shards, local, shards
from trainer.optim.groups import param_groups

RANKS = 4
MESHES = {"fsdp": (4,), "hsdp": (2, 2)}
OURS = {
    "adamw": partial(AdamW, amsgrad=True),
    "adamw_bf16": partial(AdamW, momentum_dtype="bf16"),
    "sgd": partial(SGD, momentum=0.9, momentum_dtype="bf16"),
    "gmuon": partial(GMuon, ns_dtype="fp32"),
    "gmuon_bf16": partial(GMuon, ns_dtype="bf16", split_qkv=True, momentum_dtype="bf16"),
    "muon": partial(Muon, split_qkv=True),
    "normuon": partial(NorMuon, ns_dtype="fp32", split_qkv=True, cautious_decay=True),
    "small_waves": partial(NorMuon, ns_dtype="fp32"),
}
FOREIGN = {
    f"{package}.{name}": (package, name)
    for package, names in shards._RIGHT_ON_SHARDS.items()
    for name in names.split()
    if package != "trainer.optim" and importlib.util.find_spec(package)
}
CASES = [*((mesh, name) for mesh in MESHES for name in OURS), *(("fsdp", name) for name in FOREIGN)]


class Conv1D(nn.Module):
    """Stores its weight as (in, out), as Hugging Face's does."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(18, 54))


class Network(nn.Module):
    """On four ranks, 18 and 5 rows give uneven shards, and 5 rows and 1 row empty ones."""

    def __init__(self, small):
        super().__init__()
        self.scale, self.narrow = nn.Parameter(torch.ones(())), nn.Linear(7, 5)
        if not small:
            self.attention = nn.ModuleList(nn.MultiheadAttention(18, 2) for _ in range(3))
            self.c_attn, self.conv, self.one_row = Conv1D(), nn.Conv2d(5, 21, 3), nn.Linear(9, 1)
            self.whole, self.head = nn.Linear(6, 6), nn.Linear(18, 3)


class DTensorOperations(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.count += any(kind.__name__ == "DTensor" for kind in types)
        return function(*args, **kwargs or {})


def build(name, model):
    target = OURS.get(name) or getattr(importlib.import_module(FOREIGN[name][0]), FOREIGN[name][1])
    matrices = "hidden" if hasattr(getattr(target, "func", None), "distribute") else None
    optimizer = target(param_groups(model, lr=0.02, weight_decay=0.1, matrices=matrices))
    optimizer.measure_orthogonality = True
    getattr(optimizer, "train", lambda: None)()
    assert is_right_on_shards(optimizer)
    return optimizer


def whole(tree):
    if isinstance(tree, dict):
        return {key: whole(value) for key, value in tree.items()}
    return tree.full_tensor() if shards.is_sharded(tree) else tree


def run(name, mesh=None):
    torch.manual_seed(0)
    model = Network(small=name in FOREIGN)
    if mesh:
        from torch.distributed.fsdp import fully_shard

        fully_shard(model, mesh=mesh, ignored_params={model.scale, *getattr(model, "whole", nn.Module()).parameters()})
    optimizer, stacks, compute = build(name, model), [], _composite.newton_schulz
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(_composite, "newton_schulz", lambda x, *a: stacks.append(x.shape) or compute(x, *a))
        if name == "small_waves":
            patch.setattr(_stacks, "_CPU_STACK_ELEMENTS", 1)
        for step in range(3):
            generator = torch.Generator().manual_seed(step)
            for p in model.parameters():
                grad = torch.randn(p.shape, generator=generator)
                p.grad = shards.sharded_like(p, grad) if shards.is_sharded(p) else grad
            if step == 0:
                model.narrow.weight.grad = None
            if step == 2 and name in OURS:  # resume, from shards or from whole tensors
                saved, optimizer = copy.deepcopy(optimizer.state_dict()), build(name, model)
                optimizer.load_state_dict(whole(saved) if name == "muon" else saved)
            stacks.clear()
            with DTensorOperations() if step == 2 and name in OURS else torch.no_grad() as operations:
                optimizer.step()
    assert operations is None or operations.count == 0
    for p, state in optimizer.state.items():
        for value in state.values():
            assert not shards.is_sharded(value) or value.placements == p.placements
    return {
        "weights": whole(model.state_dict()),
        "state": whole(optimizer.state_dict()["state"]),
        "orthogonality": getattr(optimizer, "orthogonality", {}),
        "matrices": [tuple(shape[1:]) for shape in stacks for _ in range(shape[0]) if shape[1] != 6],
    }


def rank_main(rank, folder):
    from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh

    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{folder}/store", datetime.timedelta(seconds=120), RANKS, rank)
    meshes = {
        name: init_device_mesh("cpu", shape, mesh_dim_names=("replicas", "shards")[-len(shape) :])
        for name, shape in MESHES.items()
    }
    torch.save({(mesh, name): run(name, meshes[mesh]) for mesh, name in CASES}, folder / f"{rank}.pt")
    by_columns = nn.Parameter(distribute_tensor(torch.ones(4, 4), meshes["fsdp"], [Shard(1)]))
    assert local(by_columns).shape == (4, 1)
    with pytest.raises(ValueError, match=r"sharded by rows.* but w is placed as"):
        GMuon([("w", by_columns)], matrices="all_2d")
    dist.destroy_process_group()


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    return results_of_ranks(rank_main, RANKS, tmp_path_factory.mktemp("ranks"))


@pytest.mark.slow
@pytest.mark.parametrize(("mesh", "name"), CASES)
def test_shards_end_like_one_process(ranks, mesh, name):
    alone, sharded = run(name), [rank[mesh, name] for rank in ranks]
    assert sorted(shape for rank in sharded for shape in rank["matrices"]) == sorted(alone["matrices"])  # each once
    for rank in sharded:
        assert bool(rank["matrices"]) == bool(alone["matrices"])
        for key in ("weights", "state", "orthogonality"):
            torch.testing.assert_close(rank[key], sharded[0][key], atol=0, rtol=0)
            torch.testing.assert_close(rank[key], alone[key], atol=1e-3 if "bf16" in name else 2e-6, rtol=1e-5)


def test_only_exact_classes_are_known_to_be_right_on_shards():
    class Adam(torch.optim.Adam):
        pass

    weights = [nn.Parameter(torch.ones(2, 2))]
    assert not any(is_right_on_shards(kind(weights)) for kind in (Adam, torch.optim.Adafactor, torch.optim.Muon))
    assert local(weights[0]) is weights[0]
