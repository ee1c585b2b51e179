"""A pretrained model from its own tokenizer through LoRA to a folder that transformers loads."""

import re
import runpy
import shlex
import shutil
import sys
from pathlib import Path

import pytest
import torch
from helpers import ROOT, checkpoint, column, fit, options, summary
from language_parts import CHAT, ROWS, answer_loss, save_model, save_tokenizer, write_rows

import trainer
from trainer.cli import train
from trainer.cli.export import main as export
from trainer.cli.generate import main as generate
from trainer.errors import UsageError
from trainer.models.hf import hf_causal_lm
from trainer.parallel.fsdp.sharded_init import ShardedInit

transformers, peft = pytest.importorskip("transformers"), pytest.importorskip("peft")

LORA = ["model.lora_rank=2", "train.ema_decay=0.5"]


@pytest.fixture(scope="module")
def bases(tmp_path_factory):
    return {kind: save_model(tmp_path_factory.mktemp(kind), kind) for kind in ("llama", "gpt2")}


def tune(folder, base, *overrides):
    data = ["data=chat", f"data.path={CHAT}", f"data.val_path={CHAT}", "log.sample_tokens=2"]
    run = ["model=hf_causal_lm", f"model.name={base}", "train.max_steps=4", "eval.every=2", "checkpoint.every=2"]
    run += ["optimizer.lr=2e-3"]
    return fit(folder, *data, *run, *overrides)


def exported_loss(run, folder, *flags):
    assert export([run, folder, *flags]) == 0
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    return answer_loss(model, transformers.AutoTokenizer.from_pretrained(folder), ROWS)


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_lora_trains_as_a_plain_loop_over_pefts_model_does(bases, kind):
    sgd = ["optimizer=sgd", "optimizer.lr=0.1", "optimizer.momentum=0.9", "optimizer.nesterov=false"]
    sgd += ["optimizer.weight_decay=0", "scheduler=noop", "train.clip_grad_norm=null"]
    tune("run", bases[kind], *LORA, *sgd, "model.lora_alpha=6", "train.effective_batch_size=19", "train.batch_size=4")

    torch.manual_seed(0)
    config = peft.LoraConfig(r=2, lora_alpha=6, target_modules="all-linear", fan_in_fan_out=kind == "gpt2")
    model = peft.get_peft_model(transformers.AutoModelForCausalLM.from_pretrained(bases[kind]), config).base_model.model
    trained = {name: p for name, p in model.named_parameters() if p.requires_grad}
    tokenizer, optimizer = (
        transformers.AutoTokenizer.from_pretrained(bases[kind]),
        torch.optim.SGD(trained.values(), 0.1, 0.9),
    )
    for _ in range(4):
        optimizer.zero_grad()
        answer_loss(model, tokenizer, ROWS).backward()
        optimizer.step()
    saved = checkpoint("run")["model"]
    assert len(saved.pop("base_fingerprint")) == 32
    torch.testing.assert_close(dict(saved), trained, rtol=0, atol=1e-5)

    result = summary("run")
    assert exported_loss("run", "merged", "--hf").item() == pytest.approx(result["val/loss"], abs=1e-5)
    assert exported_loss("run", "adapter", "--adapter").item() == pytest.approx(result["val/loss"], abs=1e-5)
    assert exported_loss("run", "ema", "--hf", "--ema").item() == pytest.approx(result["val_ema/loss"], abs=1e-5)
    assert answer_loss(trainer.load("run"), tokenizer, ROWS).item() == pytest.approx(result["val/loss"], abs=1e-5)
    assert not Path("merged/adapter_config.json").exists() and not Path("adapter/model.safetensors").exists()


@pytest.mark.parametrize("optimizer", options("optimizer"))
def test_lora_learns_and_resumes_under_every_optimizer(bases, optimizer):
    tune("run", bases["llama"], *LORA, f"optimizer={optimizer}", "optimizer.lr=0.02", "train.max_steps=3")
    first, _, last = column("run", "val/loss")
    trainer.fit(["resume=run/checkpoints/step_00000002.pt", "hydra.run.dir=branch"])
    assert last < first
    torch.testing.assert_close(checkpoint("branch")["model"], checkpoint("run")["model"], rtol=0, atol=0)


@pytest.mark.slow
def test_lora_on_shards_is_the_same_run_and_moves_to_other_hardware(bases):
    run = [*LORA, "optimizer=gmuon", "hardware.recompute=true", "checkpoint.every=1"]
    tune("one", bases["gpt2"], *run)
    trainer.fit(["resume=one/checkpoints/step_00000001.pt", "hardware=fsdp_cpu", "hydra.run.dir=shards"])
    torch.testing.assert_close(checkpoint("shards")["model"], checkpoint("one")["model"], rtol=0, atol=1e-5)
    assert exported_loss("shards", "merged", "--hf").item() == pytest.approx(summary("one")["val/loss"], abs=1e-5)
    trainer.fit(["resume=shards/checkpoints/step_00000002", "hardware=cpu", "hydra.run.dir=moved"])
    torch.testing.assert_close(checkpoint("moved")["ema"], checkpoint("one")["ema"], rtol=0, atol=1e-5)


def test_a_rank_builds_only_its_rows_of_the_base(bases):
    def build():
        torch.manual_seed(0)
        return hf_causal_lm(str(bases["llama"]), lora_rank=2)

    with (rows := ShardedInit(0, 2)).building():
        part = build()
    assert not rows.was_read
    for own, whole in zip(part.parameters(), build().parameters(), strict=True):
        half = len(own) // 2 if own.ndim > 1 else len(own)
        assert own[:half].equal(whole[:half]) and not own[half:].any()


def test_a_base_with_other_weights_is_refused(bases):
    shutil.copytree(bases["llama"], "base")
    tune("run", "base", *LORA)
    assert checkpoint("run")["config"]["model"]["name"] == str(Path("base").absolute())
    save_model("base", seed=1)
    for use in (lambda: trainer.fit(["resume=run", "train.max_steps=6"]), lambda: trainer.load("run")):
        with pytest.raises(UsageError, match="is not the base that these adapters were trained on"):
            use()
    shutil.copy(bases["llama"] / "model.safetensors", "base")
    assert trainer.fit(["resume=run", "train.max_steps=6"])["step"] == 6


def test_a_tuned_chat_model_answers_and_stops_here_and_in_transformers(bases, capsys):
    talk = [{"role": "user", "content": "Spell 7"}, {"role": "assistant", "content": "seven"}]
    path = write_rows("talk.jsonl", [{"messages": talk}] * 8)
    long = ["train.max_steps=25", "eval.every=null", "checkpoint.every=null", "log.sample_tokens=20"]
    tune("run", bases["llama"], f"data.path={path}", f"data.val_path={path}", "optimizer.lr=0.05", *long)
    assert "<|user|>Spell 7<|stop|><|assistant|>seven\n" in capsys.readouterr().out.partition("Sample")[2]
    assert generate(["run", "Spell 7", "--temperature", "0"]) == 0 and capsys.readouterr().out == "seven\n"
    assert export(["run", "tuned", "--hf"]) == 0
    assert transformers.pipeline("text-generation", "tuned")(talk[:1], do_sample=False)[0]["generated_text"] == talk
    assert export(["run", "tuned", "--hf"]) == export(["run", "other", "--adapter"]) == 2
    errors = capsys.readouterr().err
    assert "exists already" in errors and "needs a run with model.lora_rank" in errors


def test_the_examples_three_commands_end_in_the_answer(bases, monkeypatch, capsys):
    shutil.copytree(ROOT / "examples" / "fine_tune", ".", dirs_exist_ok=True)
    commands = re.findall(r"^(?:trainer-|python ).*", Path("ask.py").read_text(), re.MULTILINE)
    assert all(command in (ROOT / "docs" / "fine-tuning.md").read_text() for command in commands)
    (_, *training), (_, *exporting), (_, *asking) = map(shlex.split, commands)
    write_rows("dates.jsonl", [{"prompt": asking[-1], "completion": " 1989"}] * 10)
    tiny = [f"model.name={bases['llama']}", "train.max_epochs=30", "train.effective_batch_size=9", "optimizer.lr=0.03"]
    assert train([*training, *tiny, "hardware=cpu", "wandb.mode=disabled"]) == export(exporting) == 0
    capsys.readouterr()
    monkeypatch.setattr(sys, "argv", asking)
    runpy.run_path(asking[0], run_name="__main__")
    assert capsys.readouterr().out == "1989\n"


def test_the_tokenizer_is_the_models_own_and_another_is_noticed(bases):
    text = ["model=hf_causal_lm", f"model.name={bases['llama']}", "data=text", f"data.path={CHAT}"]
    text += ["data.text_field=completion", "data.block_size=4", "train.max_steps=1", "log.sample_tokens=0"]
    fit("run", *text, "optimizer.lr=1e-3")
    assert trainer.load_info("run")["tokenizer"] == str(bases["llama"])
    other = save_tokenizer("other", texts=[(row["prompt"] + row["completion"]).upper() for row in ROWS])
    assert len(other) == trainer.load_info("run")["vocab_size"]
    with pytest.raises(UsageError, match="is not the tokenizer of"):
        fit("same size", *text, "data.tokenizer=other")
    with pytest.raises(UsageError, match="vocabulary of 256 tokens"):
        fit("bytes", *text, "data.tokenizer=bytes")


def test_a_dry_run_of_a_large_model_needs_no_weights(capsys):
    save_tokenizer("large")
    transformers.LlamaConfig(vocab_size=280, hidden_size=4096, num_hidden_layers=3).save_pretrained("large")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("trainer.launch.unallocated._DRY_RUN_BYTES", 2**20)
        tune("run", "large", "model.lora_rank=4", "model.lora_target_modules=[q_proj]", "dry_run=true")
    assert "98,304" in capsys.readouterr().out  # 3 layers × 2 × 4 × 4,096


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"lora_rank": 0}, "lora_rank=0"),
        ({"lora_alpha": 8}, "no effect without model.lora_rank"),
        ({"lora_rank": 2, "pretrained": False}, "would freeze random weights"),
        ({"lora_rank": 2, "lora_dropout": 1.5}, "lora_dropout=1.5"),
        ({"lora_rank": 2, "lora_target_modules": ["q_proj", "vproj"]}, "Did you mean v_proj"),
        ({"lora_rank": 2, "lora_target_modules": ["lm_head"]}, "no linear layer with weights of its own"),
    ],
)
def test_a_bad_key_is_named(bases, keys, message):
    with pytest.raises(UsageError, match=message):
        hf_causal_lm(str(bases["llama"]), **keys)


def test_generating_with_a_models_own_cache_gives_its_own_tokens_and_reads_each_once():
    from trainer.tasks.generate import generate as sample

    model, read = hf_causal_lm(str(save_model("base"))).eval(), []
    expected = model.generate(torch.tensor([[5, 6, 7]]), max_new_tokens=9, min_new_tokens=9, do_sample=False)[
        0
    ].tolist()
    model.register_forward_pre_hook(lambda _, inputs: read.append(inputs[0].shape[1]))
    sizes = {"vocab_size": model.config.vocab_size, "temperature": 0}
    assert sample(model, [5, 6, 7], 9, block_size=64, **sizes) == expected and read == [3] + [1] * 8
    assert sample(model, [5, 6, 7], 9, block_size=6, **sizes)[:7] == expected[:7] and read[-1] == 6


def test_an_encoder_decoder_has_its_own_loss():
    import transformers

    sizes = {"vocab_size": 20, "d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 2}
    model = transformers.T5ForConditionalGeneration(transformers.T5Config(**sizes, decoder_start_token_id=0))
    inputs, labels = torch.randint(1, 20, (16, 5)), torch.randint(1, 20, (16, 3))
    rows = [{"input_ids": x, "labels": y} for x, y in zip(inputs, labels, strict=True)]
    result = fit("run", "optimizer.lr=1e-3", model=model, train_data=rows, val_data=rows)
    assert result["val/loss"] == pytest.approx(model.eval()(inputs, labels=labels).loss.item())
