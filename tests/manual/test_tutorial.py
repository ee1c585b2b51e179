"""The tutorial, followed in an empty folder: its files are saved, and its commands run."""

import json
import re
import runpy
import shlex
import sys
from pathlib import Path

import pytest
from helpers import ROOT, summary

from trainer.cli import train

SHORTER = {
    "hydra.run.dir=runs/first": ["train.max_steps=2", "eval.max_samples=8", "log.sample_tokens=4"],
    "hydra.sweep.dir=runs/which": ["train.max_steps=20", "hydra.sweeper.max_runs=12", "eval.batch_size=500"],
}


@pytest.mark.slow
def test_the_tutorial_does_what_it_says(monkeypatch, capsys):
    monkeypatch.setenv("WANDB_MODE", "disabled")
    monkeypatch.setattr(sys, "path", [*sys.path])
    monkeypatch.delitem(sys.modules, "spirals", raising=False)  # an example has a module of that name
    for language, block in re.findall(r"```(\w+)\n(.*?)```", (ROOT / "docs/tutorial.md").read_text(), re.DOTALL):
        if language != "bash":
            path = Path(block.split()[1])
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(block)
            continue
        for program, *words in map(shlex.split, block.splitlines()):
            if program == "python":
                runpy.run_path(*words)
            else:
                assert train([*words, *(extra for word in words for extra in SHORTER.get(word, []))]) == 0, words
    del sys.modules["spirals"]

    mine, resumed = summary("runs/mine"), summary("runs/stopped")
    assert mine["val/accuracy"] > 0.9 and (resumed["step"], resumed["world_size"]) == (400, 2)
    assert resumed["val/loss"] == pytest.approx(mine["val/loss"], abs=1e-4)
    assert len(json.loads(Path("runs/which/verdict.json").read_text())["candidates"]) == 2
    assert Path("runs/which/report.html").exists()
    shown = capsys.readouterr().out
    assert "Stopped and saved at step 1." in shown and re.search(r"arm [012]\n$", shown)


def test_the_page_on_reinforcement_learning_does_what_it_says(monkeypatch, capsys):
    monkeypatch.setenv("WANDB_MODE", "disabled")
    monkeypatch.syspath_prepend(Path.cwd())
    for name, code in re.findall(r"```python\n# (\w+\.py)\n(.*?)```", (ROOT / "docs/rl.md").read_text(), re.DOTALL):
        Path(name).write_text(code)
    result = runpy.run_path("main.py")["summary"]
    assert result["world_size"] == 2 and result["val/reward"] > 0.9
