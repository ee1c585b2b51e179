"""Run folders as they are really found: live, cut short, edited, or linked."""

import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from report_runs import run_report, write_run, write_seeds

from trainer.report.cautions import find_cautions
from trainer.report.curves import History, read_curves
from trainer.report.ranking import compare
from trainer.report.runs import find_runs
from trainer.report.spreadsheet import render_csv
from trainer.report.verdict import judge
from trainer.storage.run_folder import RunFolder


def test_the_walk(tmp_path):
    for name in ("day/2", "day/10", "day/2/branch", "day/2/wandb/x", ".trash/x"):
        write_run(tmp_path / name, 1.0)
    (tmp_path / "day/2/checkpoints/step_00000100").mkdir(parents=True)
    (tmp_path / "day/2/checkpoints/step_00000100/shard").touch()
    (tmp_path / "day/circle").symlink_to(tmp_path)
    (tmp_path / "latest").symlink_to(tmp_path / "day/10")
    assert [run.name for run in find_runs([tmp_path, tmp_path / "day/2"])] == ["2", "2/branch", "10"]


def test_runs_that_a_user_keeps_under_checkpoints_are_found(tmp_path):
    write_run(tmp_path / "checkpoints" / "mine", 1.0)
    assert [run.name for run in find_runs([tmp_path])] == ["mine"]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_saved_on_windows(tmp_path, capsys, encoding):
    edited, _ = write_seeds(tmp_path, [1.0, 1.1])
    clean = run_report(tmp_path, capsys)
    for name in RunFolder.RECORDS:
        text = (edited / name).read_text().replace("lr: 0.001", "lr: 1e-3")
        (edited / name).write_text(text + "\n\n", encoding=encoding, newline="\r\n")
    assert run_report(tmp_path, capsys) == clean


@pytest.mark.parametrize("name", RunFolder.RECORDS)
def test_a_file_cut_anywhere_or_missing(tmp_path, name):
    write_seeds(tmp_path, [1.0, 1.1])
    path = write_run(tmp_path / "cut", 2.0, lr=0.1) / name
    whole = path.read_bytes()
    for length in [*range(0, len(whole), len(whole) // 40 + 1), None]:
        path.unlink() if length is None else path.write_bytes(whole[:length])
        comparison = compare(find_runs([tmp_path]))
        assert comparison.rows[0].setting.mean == pytest.approx(1.05)
        assert comparison.rows[1].setting.mean == 2.0
        assert judge(comparison) and render_csv(comparison)
        titles = [caution.title for caution in find_cautions(comparison)]
        assert name != "summary.json" or {"1 run unfinished", "Damaged files"} <= set(titles)


def test_a_finished_run_is_not_ranked_by_an_early_value(tmp_path, capsys):
    run = write_run(tmp_path / "run", 1.0)
    (run / "summary.json").write_text('{"status": "finished", "step": 500}')
    report = run_report(tmp_path, capsys)
    assert report.rows[0]["standing"] == "no value" and "No winner" in report.text


@pytest.mark.parametrize("junk", [None, True, "x", [1], {"a": 1}, 10**400, float("nan"), -1.5])
def test_values_of_any_type(tmp_path, capsys, junk):
    keys = "status step lr train_seconds effective_batch_size world_size data_fingerprint error val/loss"
    keys += " given parameters folder ended_by max_steps test/loss"
    config = dict.fromkeys(["optimizer.lr", "log.every", "eval.mode", "choices.optimizer", "data.path"], junk)
    write_seeds(tmp_path, [1.0, 1.1])
    write_run(tmp_path / "summary", 3.0, lr=0.1, summary=dict.fromkeys(keys.split(), junk))
    write_run(tmp_path / "config", 3.0, config=config)
    assert run_report(tmp_path, capsys).rows[0]["mean"] == "1.05"


@pytest.mark.parametrize(
    ("tail", "values", "problems"),
    [
        ('{"step": 3, "loss": 0.', [2, 1], []),
        ('{"step": 3, "loss": 0.5}', [2, 1, 0.5], []),
        ('{"step": 3, "loss": null}\n', [2, 1, np.nan], []),
        ('{"step": 3, "loss": -Infinity}\n', [2, 1, np.nan], []),
        ('{"step": 3, "other": "x"}\n', [2, 1], []),
        ('{"step": 2, "loss": 7}\n', [2, 7], []),
        ('\0\0{"step": 3, "loss": 0.5}\n', [2, 1, 0.5], []),
        (
            '{"step": 3, "lo\n[]\n{"step": 4, "loss": 0}\n',
            [2, 1, 0],
            ["metrics.jsonl has 2 unreadable lines"],
        ),
        ('{"loss": 0.5}\n', [2, 1], ["metrics.jsonl has 1 unreadable line"]),
    ],
)
def test_the_end_of_a_metrics_file(tmp_path, tail, values, problems):
    path = tmp_path / "metrics.jsonl"
    path.write_text("".join(json.dumps({"step": step, "loss": 3 - step}) + "\n" for step in (1, 2)) + tail)
    found = []
    np.testing.assert_array_equal(read_curves(path, ["loss"], found)["loss"].values, values)
    assert found == problems


@settings(derandomize=True, deadline=None, max_examples=60, database=None)
@given(st.integers(10, 5000), st.integers(4, 300), st.integers(0, 1000))
def test_thinning_keeps_spikes_holes_and_ends(length, points, seed):
    random = np.random.default_rng(seed)
    values = random.normal(size=length)
    marked = random.choice(length, 3, replace=False)
    values[marked] = [50, -50, np.nan]
    steps = np.arange(length)
    thin = History(steps, steps / 2, values).thinned(points)
    assert {0, length - 1, *marked} <= set(thin.steps) and len(thin.steps) <= points + 3
    assert (np.diff(thin.steps) > 0).all()
    np.testing.assert_array_equal(thin.values, values[thin.steps])


def test_an_edited_summary(tmp_path, capsys):
    write_run(tmp_path / "a", 1.0)
    write_run(tmp_path / "b", 2.0, seed=1, status="Finished ", summary={"effective_batch_size": "32"})
    write_run(tmp_path / "c", 9.0, seed=2, status="done")
    report = run_report(tmp_path, capsys)
    assert [row["mean"] for row in report.rows] == ["1.5"] and "has status done" in report.text
