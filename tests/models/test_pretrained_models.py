"""Today's models of transformers: mixtures of experts, 16-bit bases, bases that move, teachers, and their export."""

import json
import shutil
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
import toys
from helpers import assert_same_run, checkpoint, fit, summary
from language_parts import ROWS, answer_loss, save_model, save_tokenizer
from test_fine_tuning import exported_loss, tune
from torch import nn
from torch.nn.utils.rnn import pad_sequence

import trainer
from trainer import UsageError
from trainer.cli.export import main as export
from trainer.cli.generate import main as generate
from trainer.models.hf import hf_causal_lm
from trainer.parallel.fsdp.sharded_init import ShardedInit

transformers, peft = pytest.importorskip("transformers"), pytest.importorskip("peft")
LORA = ["model.lora_rank=2", "optimizer.lr=0.02"]
SGD = ["optimizer=sgd", "optimizer.lr=0.5", "scheduler=noop", "train.clip_grad_norm=null", "train.max_steps=1"]


@pytest.mark.parametrize("kind", ["mixtral", "qwen3_moe"])
def test_an_update_of_a_mixture_of_experts_is_that_of_transformers_own_loss(kind):
    base = save_model("base", kind, output_router_logits=True, router_aux_loss_coef=0.7)
    result = tune("run", base, *SGD, "train.effective_batch_size=19")
    model, tokenizer = transformers.AutoModelForCausalLM.from_pretrained(base), save_tokenizer("tokenizer")
    rows = [[*tokenizer([row["prompt"], row["completion"]])["input_ids"]] for row in ROWS]
    inputs = [torch.tensor(prompt + answer) for prompt, answer in rows]
    targets = [torch.tensor([-100] * (len(prompt) - 1) + answer + [0]) for prompt, answer in rows]
    mask, targets = pad_sequence(list(map(torch.ones_like, inputs)), True), pad_sequence(targets, True, -100)
    loss = model(pad_sequence(inputs, True), attention_mask=mask, labels=targets, shift_labels=targets).loss
    loss.backward()
    torch.optim.SGD(model.parameters(), 0.5).step()
    assert result["train/loss"] == pytest.approx(loss.item())
    torch.testing.assert_close(checkpoint("run")["model"], model.state_dict(), rtol=0, atol=1e-5)


@pytest.mark.parametrize("kind", ["mixtral", "qwen3_moe"])
def test_lora_on_a_mixture_of_experts_is_exported(kind):
    result = tune("run", save_model("base", kind), *LORA)
    assert abs(result["val/loss"] - result["at_start"]["val/loss"]) > 0.01
    for flag in ("--hf", "--adapter"):
        assert exported_loss("run", flag[2:], flag).item() == pytest.approx(result["val/loss"], abs=1e-4)


def test_a_generation_config_that_transformers_would_not_save_is_exported_as_it_is():
    (save_model("base") / "generation_config.json").write_text(json.dumps({"temperature": 0.6, "eos_token_id": 0}))
    tune("run", "base", *LORA)
    assert export(["run", "out", "--hf"]) == 0
    generation = transformers.GenerationConfig.from_pretrained("out")
    assert (generation.temperature, bool(generation.do_sample)) == (0.6, False)


def with_own_peft(name):
    return peft.get_peft_model(transformers.AutoModelForCausalLM.from_pretrained(name), peft.LoraConfig(r=2))


def test_a_model_of_peft_that_the_user_builds_is_exported_with_its_tokenizer():
    data = {"train_data": (rows := [(torch.arange(5) + n, torch.arange(1, 6) + n) for n in range(8)]), "val_data": rows}
    own = [f"model={{_target_:{__name__}.with_own_peft,name:{save_model('base')}}}", "optimizer.lr=0.02"]
    own += [f"~model.{key}" for key in ("width", "dropout", "batchnorm", "tied", "spare", "fail_on_rank")]
    result = fit("run", *own, **data)
    for flag in ("--hf", "--adapter"):
        assert export(["run", flag[2:], flag]) == 0 and len(transformers.AutoTokenizer.from_pretrained(flag[2:])) == 280
        inputs, targets = map(torch.stack, zip(*rows, strict=True))
        logits = transformers.AutoModelForCausalLM.from_pretrained(flag[2:])(inputs).logits
        assert F.cross_entropy(logits.mT, targets).item() == pytest.approx(result["val/loss"], abs=1e-5)


def test_a_lora_run_follows_its_base_to_another_path_and_to_no_other_base(capsys):
    tune("unbroken", save_model("base"), *LORA)
    tune("run", "base", *LORA, "train.time_limit=1e-6")
    shutil.copy(max(Path("run/checkpoints").glob("step_*.pt")), "early.pt")
    Path("base").rename("moved")
    with pytest.raises(UsageError, match="is not the base that these adapters"):
        trainer.fit(["resume=run", f"model.name={save_model('other', seed=1)}"])
    trainer.fit(["resume=run", "model.name=moved"])
    assert f"the base is now at {Path('moved').absolute()}" in capsys.readouterr().out
    assert_same_run("unbroken", "run")
    loss = pytest.approx(summary("run")["val/loss"], abs=1e-5)
    assert (
        exported_loss("run", "a", "--hf").item()
        == exported_loss("unbroken", "b", "--adapter", "--base=moved").item()
        == loss
    )
    assert trainer.load("early.pt", base="moved") and trainer.load("unbroken", base="moved")
    assert generate(["unbroken", "Spell", "--base=moved", "--length=1"]) == 0


def test_a_tokenizer_with_an_added_token_fits_the_spare_rows_of_the_embedding():
    base, tokenizer = save_model("base", vocab_size=320), save_tokenizer("more")
    tokenizer.add_tokens(["<new>"]), tokenizer.save_pretrained("more")
    result = tune("run", base, *LORA, "data.tokenizer=more")
    model = transformers.AutoModelForCausalLM.from_pretrained(base)
    assert result["at_start"]["val/loss"] == pytest.approx(answer_loss(model, tokenizer, ROWS).item())
    with pytest.raises(UsageError, match="vocabulary of 281 tokens"):
        tune("small", save_model("small"), *LORA, "data.tokenizer=more")


@pytest.mark.parametrize(("kind", "hardware"), [("llama", "cpu"), ("mixtral", "cpu"), ("llama", "fsdp_cpu")])
@pytest.mark.slow
def test_a_frozen_base_takes_two_bytes_a_parameter_under_16_bits(kind, hardware, capfd):
    base = save_model("base", kind)
    hook = f"hooks.a._target_={__name__}.Sizes"
    result = tune("run", base, *LORA, "hardware.precision=bf16", f"hardware={hardware}", hook)
    plain = transformers.AutoModelForCausalLM.from_pretrained(base)
    assert (result["val/frozen"], result["val/trained"]) == (
        2 * plain.num_parameters(),
        4 * (result["parameters"] - plain.num_parameters()),
    )
    size = (result["val/frozen"] + result["val/trained"]) / (1000 if hardware == "cpu" else 2000)
    tune("plan", base, *LORA, "hardware.precision=bf16", f"hardware={hardware}", "dry_run=true")
    assert f"{size:.3g} kB weights" in capfd.readouterr().out
    assert exported_loss("run", "out", "--hf").item() == pytest.approx(result["val/loss"], abs=0.05)
    assert (
        trainer.fit(["resume=run", "train.max_steps=5", "hardware.precision=fp32", "hardware=cpu"])["val/frozen"]
        == 4 * plain.num_parameters()
    )


class Sizes:
    def after_evaluation(self, run):
        sizes = [(p.requires_grad, p.numel() * p.element_size()) for p in run.model.parameters()]
        return {
            "frozen": sum(size for flag, size in sizes if not flag),
            "trained": sum(size for flag, size in sizes if flag),
        }


def test_a_rank_builds_only_its_rows_of_a_16_bit_base():
    base = str(save_model("base"))
    with (rows := ShardedInit(0, 2)).building():
        embedding = hf_causal_lm(base, lora_rank=2, frozen_dtype=torch.bfloat16).get_input_embeddings().weight
    assert not rows.was_read and embedding[:140].any() and not embedding[140:].any()


def test_the_keys_of_transformers_reach_it_and_no_kernel_is_fetched():
    model = hf_causal_lm(str(save_model("base")), dtype="bfloat16", attn_implementation="eager")
    assert (model.dtype, model.config._attn_implementation, model.use_kernels) == (torch.bfloat16, "eager", False)
    assert hf_causal_lm("base", pretrained=False, dtype="bf16").dtype == torch.bfloat16
    for keys in ({"attn_implementation": "kernels-community/flash-attn"}, {"dtype": "float16"}, {"dtype": "half"}):
        with pytest.raises(UsageError, match=f"model.{next(iter(keys))}"):
            hf_causal_lm("base", **keys)


def test_a_run_records_its_revision_and_libraries_and_keeps_to_that_revision(monkeypatch):
    """In the layout of the Hub's cache, offline."""
    repository = Path("hub/models--me--tiny").absolute()
    first, second = "a" * 40, "b" * 40
    for seed, commit in enumerate((first, second)):
        save_model(repository / "snapshots" / commit, seed=seed)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(first)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(repository.parent))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    result = tune("run", "me/tiny", *LORA)
    assert checkpoint("run")["config"]["model"]["revision"] == first
    assert (result["versions"]["transformers"], result["versions"]["peft"]) == (
        transformers.__version__,
        peft.__version__,
    )
    (repository / "refs" / "main").write_text(second)
    assert trainer.fit(["resume=run", "train.max_steps=5"])["status"] == "finished"
    assert tune("again", "me/tiny", *LORA, f"model.revision={first}")["val/loss"] == result["val/loss"]
    assert tune("newer", "me/tiny", *LORA)["val/loss"] != result["val/loss"]


class Distilling(nn.Module):
    def __init__(self, name, momentum=0.0):
        super().__init__()
        self.teacher = transformers.AutoModelForCausalLM.from_pretrained(name).requires_grad_(False)
        self.scale, self.momentum = nn.Parameter(torch.ones(())), momentum

    def forward(self, model, batch):
        target = self.teacher(batch[0]).logits[..., : toys.VOCAB]
        return (self.scale * model(batch[0]) - target).square().sum(), target.numel(), {}


class Drifting:
    def after_update(self, run):
        if run.step >= 6:
            run.task.teacher.model.norm.weight.data.mul_(0.9)


@pytest.mark.parametrize("hardware", ["cpu", "fsdp_cpu"])
@pytest.mark.slow
def test_a_frozen_teacher_is_in_no_checkpoint_until_code_changes_it(hardware):
    task = ["task=denoising", f"task._target_={__name__}.Distilling", f"+task.name={save_model('teacher')}"]
    task += ["train.ema_decay=0.5", f"hardware={hardware}", f"hooks.a._target_={__name__}.Drifting"]
    fit("unbroken", *task)
    early = checkpoint("unbroken", "step_00000004*")
    assert list(early["task"]) == list(early["task_ema"]) == ["scale"] and len(checkpoint("unbroken")["task"]) > 10
    for step in (4, 8):
        saved = next(Path("unbroken/checkpoints").glob(f"step_*0{step}*"))
        assert trainer.fit([f"resume={saved}", f"hydra.run.dir={step}"])["val/loss"] == summary("unbroken")["val/loss"]
    if hardware == "cpu":
        shutil.rmtree("teacher"), save_model("teacher", seed=1)
        with pytest.raises(UsageError, match=r"task\.teacher does not have the frozen pretrained weights"):
            trainer.fit(["resume=unbroken/checkpoints/step_00000004.pt"])
