"""What trainer-report concludes from run folders whose results are known."""

import os
import re
import subprocess
import sys

import pytest
from report_runs import run_report, write_run, write_seeds

from trainer.cli.report import main


def column(report, name):
    return [row[name] for row in report.rows]


def test_a_clear_winner_with_its_interval_and_cost(tmp_path, capsys):
    write_seeds(tmp_path, [1.54, 1.55, 1.56])
    write_seeds(tmp_path, [1.0, 1.02, 1.01], optimizer="gmuon")
    report = run_report(tmp_path, capsys)
    assert report.text.startswith("gmuon beats adamw by 0.54 (0.52 to 0.56).")
    assert "!" not in report.text
    best, second = report.rows
    assert (best["setting"], best["seeds"], second["standing"]) == ("gmuon", "3", "behind")
    assert float(best["mean"]) == pytest.approx(1.01)
    assert float(best["ci95_high"]) == pytest.approx(1.01 + 4.30265 * 0.01 / 3**0.5)
    assert float(second["gap_ci95"]) == pytest.approx(4.30265 * 0.01 / 3**0.5, rel=1e-5)
    assert float(best["target"]) == 1.56
    assert [float(best["updates_to_target"]), float(best["seconds_to_target"])] == pytest.approx([50, 25])
    assert float(second["updates_to_target"]) == pytest.approx(100)
    assert list(best)[-2:] == ["flops", "optimizer"]  # not betas, momentum, or each option's own decay


def test_a_target_that_some_seeds_miss_gets_no_mean(tmp_path, capsys):
    write_seeds(tmp_path, [1.0, 1.3])
    report = run_report(tmp_path, capsys, "--target", "1.1")
    assert (column(report, "seeds_at_target"), column(report, "updates_to_target")) == (["1"], [""])
    assert "1 of 2" in report.text


@pytest.mark.parametrize(
    ("first", "second", "words", "standing"),
    [
        ([1.0, 1.1, 1.2], [1.15, 1.05, 1.25], "adamw leads gmuon by 0.050 (-0.198 to 0.298), within", "within noise"),
        ([1.0, 1.0], [1.0, 1.0], "No clear winner", "within noise"),
        ([1.0], [2.0], "one seed cannot tell", "needs seeds"),
        ([1.0, 1.01, 1.02], [2.0], "Only one seed finished for gmuon", "needs seeds"),
    ],
)
def test_an_unsure_lead_is_no_win(tmp_path, capsys, first, second, words, standing):
    write_seeds(tmp_path, first)
    write_seeds(tmp_path, second, optimizer="gmuon")
    report = run_report(tmp_path, capsys)
    assert words in report.text and "beats" not in report.text
    assert column(report, "standing") == ["best", standing]


def test_copies_and_bookkeeping_make_neither_seeds_nor_settings(tmp_path, capsys):
    write_run(tmp_path / "a", 1.0)
    write_run(tmp_path / "b", 1.0, config={"train.time_limit": 60, "checkpoint.every": 5})
    write_run(tmp_path / "c", 1.0, config={"data.path": "copy.txt"})
    write_run(tmp_path / "d", 2.0, seed=1)
    report = run_report(tmp_path, capsys)
    assert (column(report, "seeds"), column(report, "mean")) == (["2"], ["1.5"])
    assert "Repeated seeds" in report.text


def test_a_key_that_follows_the_seed_is_the_seed(tmp_path, capsys):
    for seed in range(3):
        write_run(tmp_path / str(seed), 1.0 + seed, seed=seed, config={"model.init_seed": seed})
    assert column(run_report(tmp_path, capsys), "seeds") == ["3"]


@pytest.mark.parametrize("fate", ["failed", "not finite", "before training"])
def test_no_setting_wins_by_losing_a_seed(tmp_path, capsys, fate):
    write_seeds(tmp_path, [2.0, 2.01, 2.02])
    write_seeds(tmp_path, [1.0, 1.01], lr=0.1)
    status = "finished" if fate == "not finite" else "failed"
    lost = write_run(tmp_path / "lost", None, seed=2, lr=0.1, status=status, summary={"error": "Boom"})
    if fate == "before training":
        (lost / "config.yaml").unlink()
        (lost / "metrics.jsonl").unlink()
        (lost / "summary.json").write_text('{"status": "failed", "error": "Boom"}')
    report = run_report(tmp_path, capsys)
    assert [(row["rank"], row["setting"], row["failed_runs"]) for row in report.rows] == [
        ("1", "lr=0.001", "0"),
        ("", "lr=0.1", "1"),
    ]
    assert "Better but unreliable" in report.text
    assert ("not finite" if fate == "not finite" else "Boom") in report.text


def test_a_failed_seed_that_was_run_again_counts(tmp_path, capsys):
    write_seeds(tmp_path, [1.0, 1.1])
    write_run(tmp_path / "first try", 9.0, seed=1, status="failed")
    report = run_report(tmp_path, capsys)
    assert (column(report, "rank"), column(report, "mean")) == (["1"], ["1.05"])
    assert "1 run failed" in report.text


@pytest.mark.parametrize("status", ["running", "stopped", None])
def test_an_unfinished_run_is_shown_and_not_ranked(tmp_path, capsys, status):
    write_seeds(tmp_path, [2.0, 2.01])
    write_seeds(tmp_path, [3.0, 3.01], lr=0.01)
    write_run(tmp_path / "early", 0.5, lr=0.1, status=status, summary={"val/loss": 7.0})
    write_run(tmp_path / "third seed", 0.5, seed=2, status=status)
    report = run_report(tmp_path, capsys)
    assert column(report, "standing") == ["best", "behind", "unfinished"]
    assert list(map(float, column(report, "mean"))) == pytest.approx([2.005, 3.005, 0.5])
    assert "So far lr=0.001 leads" in report.text and "2 runs unfinished" in report.text


@pytest.mark.parametrize(("status", "words"), [("running", "No winner yet"), ("failed", "every run failed")])
def test_no_winner(tmp_path, capsys, status, words):
    write_seeds(tmp_path, [1.0, None], status=status)
    assert words in run_report(tmp_path, capsys).text


@pytest.mark.parametrize(
    ("losses", "expected"),
    [
        ([3, 2, 1], "0.1, the highest"),
        ([1, 2, 3], "0.001, the lowest"),
        ([2, 1, 3], None),
        ([2, 1, None], None),
    ],
)
@pytest.mark.parametrize("offset", [0, 10], ids=["winner", "loser"])
def test_the_edge_of_each_optimizers_grid(tmp_path, capsys, losses, expected, offset):
    for lr, loss, other in zip([0.001, 0.01, 0.1], losses, [6, 5, 6], strict=True):
        write_seeds(tmp_path, [loss and loss + offset], lr=lr)
        write_seeds(tmp_path, [other], lr=lr * 3, optimizer="gmuon")
    text = run_report(tmp_path, capsys).text
    assert text.count("Edge of the grid") == bool(expected)
    assert not expected or f"adamw did best at optimizer.lr={expected}" in text


@pytest.mark.parametrize(("losses", "warned"), [([2, 1], True), ([1, 2], False)])
def test_the_edge_of_another_key_but_not_at_zero(tmp_path, capsys, losses, warned):
    for decay, loss in zip([0.0, 0.1], losses, strict=True):
        write_seeds(tmp_path, [loss], config={"optimizer.weight_decay": decay})
    assert ("Edge of the grid" in run_report(tmp_path, capsys).text) == warned


def test_the_edge_of_a_random_search(tmp_path, capsys):
    for lr, decay, loss in [(0.0123456, 0.2, 1), (0.0123451, 0.1, 2), (0.002, 0.3, 3)]:
        write_seeds(tmp_path, [loss], lr=lr, config={"optimizer.weight_decay": decay})
    text = run_report(tmp_path, capsys).text
    assert text.count("Edge of the grid") == 1 and "optimizer.lr=0.01235, the highest" in text


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"steps": 200}, "Unequal data"),
        ({"summary": {"effective_batch_size": 64}}, "100 updates of 64 samples"),
        ({"config": {"lr_scaling.rule": "sqrt"}}, "Other scaling rules"),
        ({"config": {"lr_scaling.reference_batch_size": 64}}, "Other scaling rules"),
        ({"config": {"task.label_smoothing": 0.1}}, "May not be comparable"),
        ({"summary": {"world_size": 2}, "lr": 0.1}, "Other hardware"),
    ],
)
def test_unequal_comparisons_are_named(tmp_path, capsys, change, words):
    write_run(tmp_path / "a", 1.0, summary={"world_size": 1})
    write_run(tmp_path / "b", 2.0, **change)
    report = run_report(tmp_path, capsys)
    assert words in report.text and column(report, "rank") == ["1", "2"]


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"summary": {"data_fingerprint": "xyz"}}, "other data"),
        ({"summary": {"data_fingerprint": None}, "config": {"data.path": "other.txt"}}, "other data"),
        ({"config": {"eval.metric": "train/loss"}}, "another objective"),
        ({"config": {"eval.mode": "max"}}, "another objective"),
        ({"config": {"choices.task": "regression"}}, "another task"),
    ],
)
def test_other_data_or_objectives_cannot_win(tmp_path, capsys, change, words):
    write_run(tmp_path / "0", 0.1, **change)
    write_seeds(tmp_path, [1.0, 1.1])
    report = run_report(tmp_path, capsys)
    assert column(report, "standing") == ["best", "not comparable"] and report.rows[0]["mean"] == "1.05"
    assert f"used {words}" in report.text


@pytest.mark.parametrize(
    ("config", "options", "winner"),
    [
        ({}, [], "adamw"),
        ({}, ["--mode", "max"], "gmuon"),
        ({}, ["--metric", "val/accuracy"], "gmuon"),
        ({}, ["--metric", "train/loss"], "adamw"),
        ({}, ["--metric", "train_seconds"], "adamw"),
        ({"eval.metric": "val/accuracy", "eval.mode": "max"}, [], "gmuon"),
        ({"eval.metric": "val/accuracy", "eval.mode": "max"}, ["--metric", "val/loss"], "adamw"),
    ],
)
def test_the_objective(tmp_path, capsys, config, options, winner):
    write_run(tmp_path / "a", 1.0, config=config)
    write_run(tmp_path / "b", 2.0, config=config, optimizer="gmuon", summary={"best": {"val/loss": 0.1}})
    assert run_report(tmp_path, capsys, *options).rows[0]["setting"] == winner


def test_close_rates_keep_distinct_names(tmp_path, capsys):
    write_seeds(tmp_path, [1.0], lr=0.0012341)
    write_seeds(tmp_path, [2.0], lr=0.0012342)
    assert column(run_report(tmp_path, capsys), "setting") == ["lr=0.0012341", "lr=0.0012342"]


def test_a_branch_does_not_delay_its_parents_target(tmp_path, capsys):
    write_run(tmp_path / "parent", 1.0)
    log = write_run(tmp_path / "branch", 1.0) / "metrics.jsonl"
    log.write_text("".join(log.read_text().splitlines(keepends=True)[-4:]))
    report = run_report(tmp_path, capsys, "--target", "1.55")
    assert column(report, "updates_to_target") == ["50.0"] and "run branch starts late" in report.text


def test_enormous_values(tmp_path, capsys):
    write_seeds(tmp_path, [1e308, 1e200])
    write_seeds(tmp_path, [1.0, 1.1], lr=0.1)
    assert column(run_report(tmp_path, capsys), "setting") == ["lr=0.1", "lr=0.001"]


@pytest.mark.parametrize("huge", [1.2345e130, 12345 * 10**126])
def test_a_huge_perplexity_gets_an_exponent(tmp_path, capsys, huge):
    for n, lr in enumerate([0.1, 0.1, 0.2, 0.2]):
        values = {"val/perplexity": huge * (n + 1), "test/perplexity": huge}
        write_run(tmp_path / str(n), 1.0, seed=n, lr=lr, summary=values, lines=[{"step": 100, **values}])
    report = run_report(tmp_path, capsys, "--metric", "val/perplexity")
    for text in (report.raw, (tmp_path / "report.csv").read_text(), (tmp_path / "report.html").read_text()):
        assert "e+130" in text and not re.search(r"\d{25}|(,\d{3}){8}", text)


def test_odd_names_stay_text_in_the_terminal_and_csv(tmp_path, capsys):
    write_run(tmp_path / "=cmd()", 1.0, config={"model.name": "[bold]x[/red]"})
    error = "@SUM(1)\x1b[2J\r\nsecond line"
    write_run(tmp_path / "-\udcff", 2.0, config={"model.name": "+1+1"}, status="failed", summary={"error": error})
    report = run_report(tmp_path, capsys)
    assert "name=[bold]x[/red]" in report.text and "\x1b" not in report.raw
    assert column(report, "runs") == ["'=cmd()", "'-\\udcff"]
    assert column(report, "model.name") == ["[bold]x[/red]", "'+1+1"]
    assert report.rows[1]["errors"] == "'@SUM(1)\\x1b[2J second line"


@pytest.mark.parametrize("width", [80, 120])
def test_the_table_fits_and_cuts_no_number(tmp_path, capsys, monkeypatch, width):
    monkeypatch.setenv("COLUMNS", str(width))
    for n in range(3):
        write_seeds(tmp_path, [1.0 + n, 1.2 + n], config={"model.name": f"{n}" * 90, "model.depth": n})
    report = run_report(tmp_path, capsys, "--top", "2")
    assert max(map(len, report.raw.splitlines()[:-1])) <= width
    assert "2.1000 ± 1.2706" in report.raw and "3.1000" not in report.raw and "1 more setting" in report.raw


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ([], "FOLDER"),
        (["nowhere"], "nowhere does not exist"),
        (["run/config.yaml"], "is a file"),
        (["conf"], "No run in conf"),
        (["run", "--metric", "val/los"], "Did you mean val/loss?"),
        (["run", "--metric", "lr"], "--mode min or --mode max"),
        (["run", "--metric", "test/loss"], "Give --metric val/loss"),
        (["run", "--mode", "best"], "--mode"),
        (["run", "--target", "nan"], "--target nan"),
        (["run", "--top", "0"], "--top 0"),
        (["run", "--out", "run"], "is a folder"),
        (["run", "--out", "x.csv"], "would both be"),
        (["run", "--out", "mine.html"], "mine.csv exists"),
        (["run", "--csv", "run/metrics.jsonl"], "a run's own file"),
        (["run", "--out", "mine.csv/x.html"], "Cannot write"),
        (["run", "--out", "x" * 300], "too long"),
    ],
)
def test_a_mistake_gets_one_line(tmp_path, capsys, monkeypatch, arguments, words):
    monkeypatch.chdir(tmp_path)
    write_run(tmp_path / "run", 1.0)
    (tmp_path / "conf").mkdir()
    (tmp_path / "conf/config.yaml").write_text("defaults: [_self_]\n")
    (tmp_path / "mine.csv").write_text("my,data\n")
    assert main(arguments) == 2
    out, err = capsys.readouterr()
    assert not out and len(err.splitlines()) == 1 and words in err
    assert sorted(path.name for path in tmp_path.iterdir()) == ["conf", "mine.csv", "run"]


def test_the_module_runs_again_in_place_without_torch_or_hydra(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_seeds(tmp_path, [1.0, 1.1])
    assert main(["."]) == 0
    command = [sys.executable, "-X", "importtime", "-m", "trainer.report", "."]
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(sys.path))
    monkeypatch.setenv("PYTHONIOENCODING", "ascii")
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.split("|")[-1].strip() for line in done.stderr.splitlines()}
    assert "numpy" in imported and not imported & {"torch", "hydra", "omegaconf", "wandb"}
    assert "Wrote report.html and report.csv" in done.stdout


@pytest.mark.parametrize("argument", [".", "--help"])
def test_a_reader_that_has_gone_is_no_error(tmp_path, monkeypatch, argument):
    write_seeds(tmp_path, [1.0, 1.1])
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(sys.path))
    monkeypatch.delenv("PYTHONUNBUFFERED", raising=False)
    reader, writer = os.pipe()
    os.close(reader)
    command = [sys.executable, "-m", "trainer.report", argument]
    done = subprocess.run(command, cwd=tmp_path, stdout=writer, stderr=subprocess.PIPE, text=True)
    os.close(writer)
    assert (done.returncode, done.stderr) == (0, "")
    assert (tmp_path / "report.csv").exists() == (argument == ".")


def test_only_the_exception_names_a_mostly_shared_key(tmp_path, capsys):
    for n in range(1, 7):
        write_seeds(tmp_path, [n], lr=n / 10, steps=200 if n == 6 else 100)
    report = run_report(tmp_path, capsys)
    assert column(report, "setting")[-2:] == ["lr=0.5", "lr=0.6 max_steps=200"]
    assert column(report, "train.max_steps")[-2:] == ["100", "200"]
