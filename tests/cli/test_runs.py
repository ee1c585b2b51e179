"""`trainer-runs`."""

import json
import subprocess
import sys
from pathlib import Path

from forked import launch
from helpers import ENV, command, fit, wait_for

from trainer.cli.runs import main


def listed(capsys, *folders):
    capsys.readouterr()
    assert main([*folders, "--json"]) == 0
    return {Path(run["folder"]).name: run for run in json.loads(capsys.readouterr().out)}


def test_it_tells_a_killed_run_from_a_running_one_and_names_what_differs(capsys):
    done = fit("runs/done", "task=scripted", "optimizer.lr=0.01")
    command("hydra.run.dir=runs/failed", "task=scripted", "task.at=3", "task.action=raise", "optimizer.lr=0.01")
    process = launch("hydra.run.dir=runs/hangs", "task=scripted", "task.at=7", "task.action=hang", "optimizer=sgd")
    wait_for(lambda: Path("runs/hangs/checkpoints/step_00000004.pt").exists())
    runs = listed(capsys, "runs")
    assert [runs[name]["status"] for name in ("done", "failed", "hangs")] == ["finished", "failed", "running"]
    assert (runs["done"]["step"], runs["done"]["best"]) == (12, done["best"]["val/loss"])
    assert runs["hangs"]["keys"]["optimizer"] == "sgd" and "seed" not in runs["hangs"]["keys"]
    process.kill()
    process.wait()
    assert listed(capsys)["hangs"]["status"] == "interrupted"
    assert main([]) == 0 and "interrupted" in capsys.readouterr().out


def test_a_damaged_run_does_not_hide_the_others_and_torch_is_not_imported():
    fit("good"), fit("bad")
    Path("bad/summary.json").write_text('{"status": "fini')
    Path("bad/config.yaml").write_text("[")
    code = "import sys, trainer.cli.runs as r; r.main([]); assert not {'torch', 'hydra'} & sys.modules.keys()"
    shown = subprocess.run([sys.executable, "-c", code], env=ENV, check=True, capture_output=True, text=True).stdout
    assert "finished" in shown and "unknown" in shown
