"""Sorts messages by topic with DistilBERT, and labels a file of new ones. The rows are made up and model-labelled.

python classify.py hydra.run.dir=runs/topics
"""

import csv
import sys
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from transformers import AutoModelForSequenceClassification, AutoTokenizer

import trainer
from trainer.loading import Splits


def read(path: str) -> list[dict[str, Any]]:
    with Path(path).open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def messages(path: str, unlabelled_path: str) -> Splits:
    """Every fifth row of `path` is held out. The file without labels is the test set."""
    rows = read(path)
    names = sorted({row["label"] for row in rows})
    samples = [(row["text"], names.index(row["label"])) for row in rows]
    return Splits(
        train=[sample for number, sample in enumerate(samples) if number % 5],
        val=samples[::5],
        test=[(row["text"], None) for row in read(unlabelled_path)],
        class_names=names,
        sizes={"num_classes": len(names)},
    )


class Collate:
    def __init__(self, name: str) -> None:
        self.tokenizer = AutoTokenizer.from_pretrained(name)

    def __call__(self, samples: list[tuple[str, int | None]]) -> dict[str, torch.Tensor]:
        texts, labels = zip(*samples, strict=True)
        batch = self.tokenizer(
            list(texts), padding=True, truncation=True, return_token_type_ids=False, return_tensors="pt"
        )
        return {**batch, **({} if None in labels else {"labels": torch.tensor(labels)})}


def classifier(name: str, num_classes: int) -> torch.nn.Module:
    return AutoModelForSequenceClassification.from_pretrained(name, num_labels=num_classes, use_kernels=False)


if __name__ == "__main__":
    summary = trainer.fit(["--config-dir", "conf", "experiment=topics", *sys.argv[1:]])
    if summary["status"] == "finished":
        chances = load_file(Path(summary["folder"], "predictions", "test.safetensors"))["preds"]  # (rows, classes)
        with (out := Path(summary["folder"], "labels.csv")).open("w", encoding="utf-8", newline="") as file:
            names = [
                f"'{name}" if name.startswith(tuple("=+-@")) else name for name in summary["class_names"]
            ]  # no formulas
            guesses = ([number, names[row.argmax()], f"{row.max():.3f}"] for number, row in enumerate(chances, 1))
            csv.writer(file).writerows([["row", "label", "probability"], *guesses])
        print(f"Wrote {out}")
