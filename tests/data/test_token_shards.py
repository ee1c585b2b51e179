"""Token shards, and documents that are kept apart."""

import struct
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import assert_same_run, fit
from language_parts import save_model, write_rows
from torch import nn

import trainer
from trainer.data.text import text
from trainer.data.tokens import tokens
from trainer.errors import UsageError
from trainer.models.gpt import GPT
from trainer.tasks import LanguageModel
from trainer.tasks.batches import predict

SMALL = ["model=gpt", "model.n_layer=1", "model.n_embd=8", "model.n_head=2", "log.sample_tokens=0"]
IDS = np.random.default_rng(0).integers(0, 300, 1500).astype(np.uint16)


def write_shard(path, ids):
    """With llm.c's header."""
    Path(path).parent.mkdir(exist_ok=True)
    header = np.zeros(256, np.int32)
    header[:3] = 20240520, 1, len(ids)
    Path(path).write_bytes(header.tobytes() + ids.tobytes())


def everything(dataset):
    return dataset.batch(np.arange(len(dataset)), np.zeros(len(dataset), np.uint64))


@pytest.mark.parametrize("path", ["shards", "'shards/*.bin'"])
def test_shards_give_the_run_of_one_file_and_resume_on_it(path):
    Path("one").mkdir()
    IDS[:1300].tofile("one/train.bin")
    IDS[1300:].tofile("one/val.bin")
    for number, part in enumerate(np.split(IDS[:1300], [3, 5, 100, 333, 400, 512, 700, 801, 1000, 1100, 1299])):
        write_shard(f"shards/web_train_{number}.bin", part)  # 10 comes after 9
    write_shard("shards/web_val_0.bin", IDS[1300:])
    common = [*SMALL, "data=tokens", "data.block_size=16"]
    fit("whole", *common, "data.path=one")
    fit("parts", *common, f"data.path={path}", "train.time_limit=1e-6")
    trainer.fit(["resume=parts", "data.path=one"])
    fit("shards_only", *common, f"data.path={path}", "hardware.workers=1")
    assert_same_run("whole", "parts")
    assert_same_run("whole", "shards_only")


def test_a_second_start_reads_no_shard_and_a_changed_one_is_noticed(monkeypatch):
    for number, part in enumerate(np.split(IDS, 30)):
        write_shard(f"shards/{number}.bin", part)
    first = tokens("shards", block_size=8, val_fraction=0)
    assert everything(first.train)[0].flatten().tolist() == IDS[:1496].tolist()
    with monkeypatch.context() as patch:
        patch.delattr("trainer.data.tokens.locate_ids")
        assert tokens("shards", block_size=8, val_fraction=0).fingerprint == first.fingerprint
    write_shard("shards/7.bin", IDS[:50])
    assert tokens("shards", block_size=8, val_fraction=0).fingerprint != first.fingerprint
    Path("shards/8.bin").write_bytes(Path("shards/8.bin").read_bytes()[:-10])
    with pytest.raises(UsageError, match=r"8\.bin"):
        tokens("shards")


def gpt():
    model = GPT(300, n_layer=2, n_head=4, n_embd=16, n_kv_head=2, lookback=2, token_shift=2)
    for p in model.parameters():
        nn.init.normal_(p, std=0.3)
    return model


def pretrained(kind):
    from trainer.models.hf import hf_causal_lm

    return hf_causal_lm(str(save_model("base", kind)))


@pytest.mark.parametrize("kind", ["gpt", "llama", "gpt2"])
def test_a_documents_logits_are_those_that_it_has_alone(kind):
    torch.manual_seed(0)
    model, ids = (gpt() if kind == "gpt" else pretrained(kind)).eval(), IDS[:33] % 250 + 1
    ids[[5, 6, 20]] = 0
    ids.tofile("ids.bin")
    batch = everything(tokens("ids.bin", block_size=32, val_fraction=0, mask_documents=True, end_token=0).train)
    LanguageModel().check_model(model, batch, None)
    alone = torch.cat([predict(model, part) for part in batch.inputs.tensor_split([5, 6, 20], 1)], 1)
    torch.testing.assert_close(predict(model, batch), alone, rtol=1e-4, atol=1e-4)
    assert not torch.allclose(predict(model, batch.inputs), alone, atol=1e-2)


def test_a_blank_line_within_a_document_of_text_starts_no_other():
    write_rows("rows.jsonl", [{"text": "é\n\nb"}, {"text": "cde"}, {"text": "fghij"}])
    batch = everything(text("rows.jsonl", block_size=14, val_fraction=0, mask_documents=True).train)
    assert bytes(batch.inputs[0].tolist()).decode() == "é\n\nb\n\ncde\n\nfg"
    assert batch.positions[0].tolist() == [0, 1, 2, 3, 4, 5, 0, 1, 2, 3, 4, 0, 1, 2]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["model=mlp", "data.end_token=3"], "takes no position_ids"),
        (SMALL, "data.end_token"),
        ([*SMALL, "data.end_token=3", "model.n_kv_head=3"], "must divide"),
    ],
)
def test_masks_that_cannot_work_are_refused(overrides, message):
    IDS.tofile("ids.bin")
    with pytest.raises(UsageError, match=message):
        fit("run", "data=tokens", "data.path=ids.bin", "data.mask_documents=true", *overrides)


def test_grouped_queries_equal_full_attention_with_repeated_keys_and_values():
    grouped, full = gpt(), GPT(300, n_layer=2, n_head=4, n_embd=16, lookback=2, token_shift=2)
    weights = grouped.state_dict()
    for name in [name for name in weights if "qkv" in name]:
        q, k, v = weights[name].view(8, 4, 16).split([4, 2, 2])  # (heads, D, C)
        weights[name] = torch.cat([q, k.repeat_interleave(2, 0), v.repeat_interleave(2, 0)]).flatten(0, 1)
    full.load_state_dict(weights)
    inputs = torch.randint(300, (3, 9))
    torch.testing.assert_close(grouped(inputs), full(inputs))


@pytest.mark.parametrize("vocabulary", [50, 4096])
def test_z_loss_is_the_squared_log_partition_in_training_only(vocabulary):
    torch.manual_seed(0)
    model, task = GPT(vocabulary, n_layer=1, n_head=2, n_embd=8).double(), LanguageModel(z_loss=0.1)
    inputs, targets = batch = tuple(torch.randint(vocabulary, (2, 3, 11)))
    targets[0, :4] = -100
    task.check_model(model.eval(), batch, vocabulary)
    logits = model(inputs)[targets != -100]
    plain = F.cross_entropy(logits, targets[targets != -100], reduction="sum")
    torch.testing.assert_close(task(model, batch)[0], plain)
    losses = task(model.train(), batch)[0], plain + 0.1 * logits.exp().sum(1).log().square().sum()
    torch.testing.assert_close(*[(loss, torch.autograd.grad(loss, list(model.parameters()))) for loss in losses])


def test_a_file_that_is_named_for_validation_is_not_replaced_by_its_sibling():
    Path("other").mkdir()
    for name, count in (("ids.bin", 900), ("other/train.bin", 500), ("other/val.bin", 70)):
        np.random.default_rng(0).integers(50, size=count, dtype=np.uint16).tofile(name)
    assert "900 + 500 held-out" in tokens("ids.bin", val_path="other/train.bin").description
    assert "900 + 70 held-out" in tokens("ids.bin", val_path="other").description


def write_megatron(stem, ids, code):
    ids.tofile(f"{stem}.bin")
    sizes = np.int32(len(ids)).tobytes() + np.int64([0, 0, 1]).tobytes()
    Path(f"{stem}.idx").write_bytes(b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, code, 1, 2) + sizes)


def write_datatrove(stem, ids, _):
    ids.tofile(f"{stem}.ds")
    np.uint64([len(ids)]).tofile(f"{stem}.ds.index")
    Path(f"{stem}.ds.loss").write_bytes(b"\1" * len(ids))
    Path(f"{stem}.ds.metadata").write_text(f"org/tokenizer|{ids.itemsize}\n{len(ids)}\n1.5 kT")


@pytest.mark.parametrize("path", ["shards", "shards/*"])
@pytest.mark.parametrize(
    ("write", "dtype", "code"),
    [
        (write_megatron, "int32", 4),
        (write_megatron, "uint8", 1),
        (write_datatrove, "uint32", 0),
        (write_datatrove, "uint16", 0),
    ],
)
def test_a_sidecar_gives_the_dtype(write, dtype, code, path):
    ids = (IDS * np.uint32(4093) % min(np.iinfo(dtype).max, 2**20)).astype(dtype)  # wide ones also read well as uint16
    Path("shards").mkdir()
    for number, part in enumerate(np.split(ids, 2)):
        write(f"shards/{number:05d}_shuffled", part, code)
    ids.tofile("plain.bin")
    found, plain = (tokens(*arguments, block_size=10) for arguments in ([path], ["plain.bin", dtype]))
    torch.testing.assert_close(everything(found.train), everything(plain.train))


def test_a_sidecar_that_cannot_be_followed_is_refused():
    write_megatron("floats", IDS, 7)
    write_datatrove("masked", IDS, 0)
    tokens("masked.ds")
    Path("masked.ds.loss").write_bytes(b"\1" * 1499 + b"\0")
    for path, message in (("floats.bin", "no type of whole numbers"), ("masked.ds", "masks tokens")):
        with pytest.raises(UsageError, match=message):
            tokens(path)
