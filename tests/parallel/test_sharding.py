"""Sharded runs and their checkpoints, on real ranks. The same-run test has every other feature on shards."""

import json
import pickle
import shutil
import sys
from pathlib import Path

import pytest
import torch
import torchvision
from deep import Deep, Planted
from forked import Forked
from helpers import (
    LOOPBACK,
    TORCHRUN,
    assert_close_runs,
    assert_same_run,
    checkpoint,
    column,
    command,
    fit,
    free_port,
    lines,
)
from safetensors.torch import load_file
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

import trainer
from trainer.export.safetensors import export
from trainer.models.gpt import GPT
from trainer.models.hf import hf_causal_lm
from trainer.parallel.blocks import find_blocks
from trainer.parallel.fsdp.sharded_init import ShardedInit
from trainer.storage import checkpoint as store
from trainer.storage import shards

pytestmark = pytest.mark.slow
THREE = ["hardware=fsdp_cpu", "hardware.processes=3"]
DEEP = ["model=deep", "optimizer=gmuon", "train.ema_decay=0.8", "train.max_steps=8", "train.clip_grad_norm=0.3"]
DEEP += ["train.effective_batch_size=8", "train.batch_size=2", "log.diagnostics=true"]
DEEP += ["hooks.meddler._target_=deep.Meddler", "data.test={_target_:toys.Tokens,size:9,seed:4}"]


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    root = tmp_path_factory.mktemp("runs")
    fit(root / "one", *DEEP)
    fit(root / "three", *DEEP, *THREE)
    return root


def assert_close(one, other, since=0):
    for part in ("model", "ema"):
        torch.testing.assert_close(checkpoint(one)[part], checkpoint(other)[part], rtol=0, atol=1e-5)
    later = ([line for line in lines(folder) if line["step"] > since] for folder in (one, other))
    torch.testing.assert_close(*later, rtol=1e-4, atol=1e-5)


def test_an_awkward_model_and_a_hook_on_one_rank_give_the_run_of_one_process(runs):
    assert_close(runs / "three", runs / "one")
    assert column(runs / "three", "val/gap") and column(runs / "three", "test_ema/loss")
    states = (checkpoint(runs / name)["optimizer"]["state"] for name in ("three", "one"))
    torch.testing.assert_close(*states, rtol=1e-4, atol=1e-5)  # with each rare layer's own count of steps


def test_every_rank_saves_its_part_and_torch_reads_the_whole(runs):
    folder = runs / "three/checkpoints/step_00000008"
    state = store.load_run_state(folder)
    parts = state["model"], state["ema"], state["optimizer"]["state"][0]
    for tensor in (parts[0]["blocks.1.up.weight"], parts[1]["blocks.1.up.weight"], parts[2]["momentum_buffer"]):
        assert len({piece["file"] for piece in tensor.pieces}) == 3
    dcp_to_torch_save(folder, "whole.pt")
    expected = checkpoint(runs / "one")["model"]["blocks.1.up.weight"]
    torch.testing.assert_close(torch.load("whole.pt")["model.blocks.1.up.weight"], expected, rtol=0, atol=1e-5)


@pytest.mark.parametrize(
    ("source", "hardware"),
    [
        ("three/checkpoints/step_00000004", ["hardware=cpu"]),
        ("three/checkpoints/step_00000004", ["hardware=ddp_cpu"]),
        ("three/checkpoints/step_00000004", ["hardware.processes=4"]),
        ("one/checkpoints/step_00000004.pt", THREE),
    ],
)
def test_a_checkpoint_moves_between_hardware(runs, source, hardware):
    trainer.fit([f"resume={runs / source}", *hardware, "hydra.run.dir=branch"])
    assert_close("branch", runs / "one", since=4)


def test_sharded_weights_are_exported_loaded_and_started_from(runs):
    expected = checkpoint(runs / "three")
    export(runs / "three", Path("ema.safetensors"), ema=True)
    torch.testing.assert_close(load_file("ema.safetensors"), dict(expected["ema"]), rtol=0, atol=0)
    model = trainer.load(runs / "three/checkpoints/step_00000008")
    torch.testing.assert_close(model.state_dict(), expected["model"], rtol=0, atol=0)
    bests = {"shards": runs / "three/checkpoints/best", "file": runs / "one/checkpoints/best.pt"}
    losses = [
        fit(n, "model=deep", "eval.only=true", f"train.init_from={path}")["val/loss"] for n, path in bests.items()
    ]
    assert losses[0] == pytest.approx(losses[1], abs=1e-6)


def test_a_strangers_folder_runs_no_code(runs):
    folder = shutil.copytree(runs / "three/checkpoints/best", Path("stranger"))
    (folder / ".metadata").write_bytes(pickle.dumps(Planted()))
    assert isinstance(trainer.load(folder), Deep)
    piece = store.load_run_state(folder)["model"]["embedding.weight"].pieces[0]
    torch.save(Planted(), "piece.pt")
    planted = Path("piece.pt").read_bytes()
    index = torch.load(folder / "index.pt")
    index["model"]["embedding.weight"]["__pieces__"][0] |= {"start": 0, "length": len(planted), "file": "piece"}
    assert piece["file"] != "piece" and (folder / "piece").write_bytes(planted)
    for content in (index, {"model": Planted()}):
        torch.save(content, folder / "index.pt")
        with pytest.raises(trainer.UsageError, match="stranger"):
            trainer.load(folder)
    assert not Path("planted").exists()


@pytest.mark.parametrize("harm", ["flipped", "missing"])
def test_a_resume_passes_over_damage_and_the_remains_of_a_kill(runs, harm, capfd):
    saved = shutil.copytree(runs / "three", Path("run")) / "checkpoints"
    Path("run/summary.json").write_text(json.dumps({"status": "running", "step": 8}))
    newest = saved / "step_00000008"
    piece = store.load_run_state(newest)["model"]["blocks.1.up.weight"].pieces[1]
    content = bytearray((newest / piece["file"]).read_bytes())
    content[content.index(b"FB", content.index(b"data/0", piece["start"])) + 100] ^= 1
    (newest / piece["file"]).write_bytes(content) if harm == "flipped" else (newest / piece["file"]).unlink()
    shutil.copytree(saved / "best", saved / ".best.9.partial")
    for name in ("best", "step_00000004"):
        (saved / name).rename(saved / f".{name}.replaced")
    trainer.fit(["resume=run", "checkpoint.keep=1"])
    assert_same_run("run", runs / "three")
    assert "step_00000004" in capfd.readouterr().out
    assert sorted(path.name for path in saved.iterdir()) == ["best", "step_00000008", "step_00000008.damaged"]


def test_single_layers_are_sharded_too():
    common = ["model=layers", "task._target_=toys.lazy_task", "train.batch_size=1"]
    common += ["train.effective_batch_size=4", "train.max_steps=4", "task=denoising"]
    fit("one", *common)
    fit("two", *common, "hardware=fsdp_cpu")
    assert_close_runs("one", "two")
    assert checkpoint("two")["model"]["3.bias"].min() > 6


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["model.fault=order"], "One rank is about to gather blocks.1, and another to gather blocks.2"),
        (["model.fault=penalty"], "takes a gradient through the module 'blocks.2"),
        (["model.fault=decay"], "whole only inside that block's own forward"),
        (["model.fault=number"], "one rank's rows alone"),
        (["hooks.w={_target_:deep.Weigher,whole:false}"], "one rank's rows alone"),
        (["optimizer=rmsprop", "optimizer._target_=torch.optim.Adafactor"], "Adafactor is not known to be right"),
        (["hardware.shard_size=3"], "does not divide the 2 rank"),
        (["hardware.shard_modules=blocs.*"], "Did you mean blocks.*"),
    ],
)
def test_what_would_go_wrong_on_shards_is_refused(overrides, message, capfd):
    assert command("model=deep", "hardware=fsdp_cpu", *overrides) in (1, 2)
    assert message in "".join(capfd.readouterr())


def test_what_the_refusals_advise_gives_the_same_run():
    common = ["model=deep", "model.fault=decay", "optimizer=rmsprop", "optimizer._target_=deep.OwnSgd"]
    fit("one", *common)
    fit("two", *common, "hardware=fsdp_cpu", "hardware.shard_modules=[blocks.2]", "hardware.trust_optimizer=true")
    assert_close_runs("one", "two")


def test_a_hook_takes_the_norm_of_a_whole_weight():
    result = fit("run", "model=deep", "train.max_steps=1", "hooks.w={_target_:deep.Weigher,whole:true}", *THREE)
    assert result["val/norm"] == pytest.approx(checkpoint("run")["model"]["blocks.1.up.weight"].norm().item())


def test_a_given_model_is_whole_and_trained_after_a_launchers_ranks_have_sharded_it():
    launcher = [*TORCHRUN, "--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    process = Forked([*launcher, "--no-python", sys.executable, "-c", "import deep; deep.fit_given_model()"], LOOPBACK)
    assert process.wait(timeout=200) == 0, process.shown()
    with pytest.raises(trainer.UsageError, match=r"trainer-export run/checkpoints/step_00000002 weights\.safetensors"):
        trainer.load("run")


@pytest.mark.parametrize(
    ("build", "example", "count"),
    [
        (lambda: GPT(11, n_layer=3, n_embd=16, lookback=2), "blocks.0", 3),
        (torchvision.models.resnet18, "layer1.0", 8),
        (lambda: torchvision.models.SwinTransformer([4, 4], 8, [2, 2], [1, 1], [2, 2]), "features.1.0", 5),
    ],
)
def test_the_repeated_blocks_are_found(build, example, count):
    with torch.device("meta"):
        model = build()
    blocks = find_blocks(dict(model.named_modules()), model, None)
    assert example in blocks and len(blocks) == count


def tiny_llama(pretrained):
    transformers = pytest.importorskip("transformers")
    if not Path("llama").exists():
        sizes = {"hidden_size": 8, "intermediate_size": 14, "num_hidden_layers": 2, "num_attention_heads": 2}
        config = transformers.LlamaConfig(vocab_size=11, pad_token_id=9, tie_word_embeddings=True, **sizes)
        transformers.AutoModelForCausalLM.from_config(config).bfloat16().save_pretrained("llama")
    return hf_causal_lm("llama", pretrained)


@pytest.mark.parametrize(
    "build",
    [lambda: GPT(11, n_layer=2, n_embd=16, tie_embeddings=True), lambda: tiny_llama(False), lambda: tiny_llama(True)],
    ids=["gpt", "untrained", "pretrained"],
)
def test_a_rank_builds_only_its_rows_of_the_weights_of_one_process(build):
    build()
    torch.manual_seed(0)
    whole, after = build().state_dict(), torch.get_rng_state()
    torch.manual_seed(0)
    with (rows := ShardedInit(2, 3)).building():
        model = build()
    assert not rows.was_read and torch.equal(torch.get_rng_state(), after)
    for name, value in model.state_dict().items():
        start = 2 * -(-len(value) // 3) if value.ndim > 1 else 0
        assert torch.equal(value[start:], whole[name][start:]) and not value[:start].any(), name


def test_a_model_that_reads_its_weights_cannot_be_built_by_rows():
    with (rows := ShardedInit(0, 2)).building():
        torch.nn.utils.parametrizations.weight_norm(torch.nn.Linear(4, 4))
    assert rows.was_read


def test_a_dry_run_tells_the_memory_of_a_model_that_it_does_not_allocate(capsys):
    sizes = ["model=gpt", "model.n_layer=32", "model.n_embd=4096", "model.n_head=32", "train.ema_decay=0.9"]
    sizes += ["optimizer.momentum_dtype=bf16"]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("trainer.launch.unallocated._DRY_RUN_BYTES", 2**20)
        assert command(*sizes, "dry_run=true") == 0
    shown = " ".join(capsys.readouterr().out.split())
    # 32 × 12 × 4096² = 6.44e9 parameters, at 4 + 4 + (2 + 4) + 4 bytes.
    assert "116 GB a rank = 25.8 GB weights + 25.8 GB gradients + 38.7 GB optimizer state + 25.8 GB EMA" in shown
    assert "8 ranks 14.5 GB" in shown


def test_a_backward_hook_cannot_read_a_number_from_a_shard_either(capfd):
    assert command("model=deep", "hardware=fsdp_cpu", "++model.fault='number in backward'") == 1
    assert "one rank's rows alone" in capfd.readouterr().err


@pytest.mark.parametrize(("shape", "pieces"), [((), [((), ())]), ((3, 4), [((0, 0), (3, 1)), ((0, 1), (3, 3))])])
def test_pieces_of_a_scalar_and_of_columns_are_read(shape, pieces):
    whole, notes = torch.rand(shape), []
    for number, (offsets, sizes) in enumerate(pieces):
        torch.save(whole[tuple(slice(o, o + s) for o, s in zip(offsets, sizes, strict=True))].clone(), f"{number}")
        length = Path(f"{number}").stat().st_size
        notes.append({"offsets": offsets, "sizes": sizes, "file": f"{number}", "start": 0, "length": length})
    assert torch.equal(shards.materialize(shards.StoredTensor(Path(), whole.shape, whole.dtype, notes)), whole)
