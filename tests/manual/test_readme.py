"""The README's commands, at a small size, and the manual's links and keys."""

import os
import re
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml
from helpers import ROOT, summary

from trainer.cli import train
from trainer.cli.export import main as export
from trainer.cli.generate import main as generate
from trainer.cli.report import main as report
from trainer.cli.runs import main as runs
from trainer.config.layers import flatten
from trainer.data.text import python_source

FASHION_MNIST = Path("/usr/share/datasets/fashion-mnist")
SMALL = ["eval.max_samples=8", "log.sample_tokens=4", "wandb.mode=disabled"]
COMMANDS = {"trainer-export": export, "trainer-report": report, "trainer-generate": generate, "trainer-runs": runs}
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


@pytest.mark.slow
def test_the_readmes_commands_run():
    shutil.copy(ROOT / "README.md", ".")
    blocks = "".join(re.findall(r"```bash\n(.*?)```", Path("README.md").read_text(), re.DOTALL))
    blocks = re.sub(r"(max_tokens=[\d.]+e)(\d)", lambda m: f"{m[1]}{int(m[2]) - 2}", blocks.replace("\\\n", ""))
    commands = [shlex.split(part, comments=True) for line in blocks.splitlines() for part in line.split("&&")]
    ran = 0
    for program, *words in commands:
        if words[:1] == ["train.py"]:
            words = [word for word in words[1:] if not word.startswith(("train.max_epochs", "train.time_limit"))]
            if "experiment=fashion_mnist" in words:
                if not FASHION_MNIST.exists():
                    continue
                words.append(f"data.path={FASHION_MNIST}")
            if "hydra/sweeper=compare" in words:
                words += ["hydra.sweeper.max_runs=10", "hydra.sweeper.seeds=2"]
            steps = 40 if "dry_run=true" in words else 2 if "resume=runs/two" in words else 1
            length = [] if "max_tokens" in str(words) else [f"train.max_steps={steps}"]
            assert train([*words, *SMALL, *length]) == 0, words
        elif program.startswith("trainer-"):
            assert COMMANDS[program](words) == 0, words
        else:
            continue
        ran += 1
    assert ran >= 10 and summary("runs/two")["step"] == 2
    assert {"weights.safetensors", "report.html"} <= set(os.listdir())  # noqa: PTH208


@pytest.mark.slow
def test_the_default_command_soon_beats_a_bigram_model(capsys):
    data = python_source(block_size=64, val_fraction=0.03)
    batches = (split.batch(np.arange(len(split)), np.zeros(len(split), np.uint64)) for split in (data.train, data.val))
    train_pairs, val_pairs = ([part[batch[1] != -100] for part in batch] for batch in batches)
    counts = torch.bincount(train_pairs[0] * 256 + train_pairs[1], minlength=256**2).view(256, 256) + 0.1
    bigram = torch.nn.functional.nll_loss((counts / counts.sum(1, keepdim=True)).log()[val_pairs[0]], val_pairs[1])
    short = ["train.max_steps=80", "eval.max_samples=512", "wandb.mode=disabled", "hydra.run.dir=run"]
    assert train(["optimizer=gmuon", "scheduler=cosine", *short]) == 0
    assert summary("run")["val/loss"] < bigram - 0.2
    shown = capsys.readouterr().out
    assert all(text in shown for text in ("Sample", "val/loss", f"Run folder: {Path('run').absolute()}"))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, _, anchor in re.findall(r"\]\((?!http)([^)#]*)(#([^)]*))?\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings]


def test_every_page_is_in_the_index_and_on_the_site():
    names, texts = (
        [page.name for page in PAGES[1:]],
        [(ROOT / name).read_text() for name in ("docs/index.md", "mkdocs.yml")],
    )
    assert [name for name in names for text in texts if name not in text] == ["index.md"]


def test_the_reference_and_the_help_give_each_key_its_default_and_meaning(monkeypatch, capsys):
    monkeypatch.syspath_prepend(ROOT / "scripts")
    from write_reference import reference

    page = (ROOT / "docs/config.md").read_text()
    assert page == reference(), "run scripts/write_reference.py"
    assert train(["--help"]) == 0
    shown = dict(re.findall(r"^  ([\w.]+)=(.*)", capsys.readouterr().out, re.MULTILINE))
    for key, default in flatten(yaml.safe_load((ROOT / "conf" / "trainer_defaults.yaml").read_text())):
        if not key.startswith(("hydra.", "defaults")):
            value, meaning = shown[key].split(maxsplit=1)
            assert yaml.safe_load(value) == default and f"| `{key}` | `{value}` | {meaning[:20]}" in page
