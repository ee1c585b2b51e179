"""The examples of preference tuning and of a text classifier, on tiny models."""

import csv
import json
import runpy
import shutil
import sys
from pathlib import Path

import pytest
import torch
from helpers import ROOT, lines, summary
from language_parts import save_model, save_tokenizer

import trainer
from trainer.cli.export import main as export
from trainer.cli.generate import main as generate

transformers = pytest.importorskip("transformers")
QUIET = ["hardware=cpu", "hardware.precision=fp32", "wandb.mode=disabled", "hydra.run.dir=run"]


@pytest.fixture(autouse=True)
def _own_path(monkeypatch):
    monkeypatch.setattr(sys, "path", [*sys.path])


def test_dpo_has_trls_loss_on_the_same_rows():
    trl, peft, datasets = map(pytest.importorskip, ("trl", "peft", "datasets"))
    shutil.copytree(ROOT / "examples" / "preference", ".", dirs_exist_ok=True)
    base = save_model("base")
    result = trainer.fit(
        ["--config-dir", "conf", "experiment=brief", f"model.name={base}", "optimizer.lr=3e-3", *QUIET]
    )
    assert result["at_start"]["val/loss"] == pytest.approx(torch.tensor(2.0).log().item()) and result["val/loss"] < 0.6
    assert export(["run", "adapter", "--adapter"]) == generate(["run", "Why?", "--length=1"]) == 0

    roles = {"prompt": "user", "chosen": "assistant", "rejected": "assistant"}
    rows = map(json.loads, Path("val.jsonl").read_text().splitlines())
    rows = datasets.Dataset.from_list([{k: [{"role": roles[k], "content": row[k]}] for k in roles} for row in rows])
    load = transformers.AutoModelForCausalLM.from_pretrained
    (tokenizer := save_tokenizer("tokenizer")).pad_token = "<|end|>"
    tuned = peft.PeftModel.from_pretrained(load(base), "adapter").merge_and_unload().requires_grad_()
    settings = trl.DPOConfig("trl", beta=0.1, use_cpu=True, bf16=False, report_to=[], per_device_eval_batch_size=8)
    peer = trl.DPOTrainer(
        tuned, load(base), settings, train_dataset=rows, eval_dataset=rows, processing_class=tokenizer
    )
    assert result["val/loss"] == pytest.approx(peer.evaluate()["eval_loss"], abs=1e-4)


def test_the_classifier_falls_in_rate_by_layer_and_labels_a_file_in_its_order_as_its_export_does(monkeypatch):
    shutil.copytree(ROOT / "examples" / "text_classifier", ".", dirs_exist_ok=True)
    (tokenizer := save_tokenizer("base")).pad_token = "<|end|>"
    tokenizer.save_pretrained("base")
    config = transformers.DistilBertConfig(vocab_size=280, dim=8, n_heads=1, hidden_dim=8, initializer_range=0.5)
    transformers.DistilBertModel(config).save_pretrained("base")
    monkeypatch.setattr(sys, "argv", ["classify.py", "model.name=base", "train.max_epochs=2", *QUIET])
    runpy.run_path("classify.py", run_name="__main__")
    line = lines("run", "lr")[0]
    rates = [next(line[key] for key in line if key.startswith(f"lr/layer_{n}")) / line["lr"] for n in range(6)]
    assert rates == pytest.approx([0.8 ** (6 - n) for n in range(6)], abs=1e-3)

    assert export(["run", "out", "--hf"]) == 0 and summary("run")["test/predictions"] == 6
    texts, written = (
        list(csv.DictReader(Path(f).read_text().splitlines())) for f in ("new_messages.csv", "run/labels.csv")
    )
    expected = [transformers.pipeline("text-classification", "out")(row["text"])[0] for row in texts]
    assert [row["label"] for row in written] == [one["label"] for one in expected]
    assert [float(row["probability"]) for row in written] == pytest.approx([one["score"] for one in expected], abs=1e-3)
