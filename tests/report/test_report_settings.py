"""What makes two runs seeds of one setting, and how the report reads test sets, hooks and early ends."""

import pytest
import torch
from released_code import Points
from report_runs import run_report, write_run, write_seeds

import trainer


def settings(report):
    return [(row["setting"], row["seeds"]) for row in report.rows]


def given(model="Sequential", **summary):
    stored = {"choices.model": "given", "model.given": model}
    return {"stored": stored, "summary": {"parameters": 1234, **summary}}


def test_two_given_models_of_one_class_and_size_are_two_settings(tmp_path, capsys):
    relu, tanh = (f"Sequential, 1,234 parameters, {structure}" for structure in ("5f2c", "a90e"))
    write_seeds(tmp_path, [1.0, 1.1], **given(given={"model": relu}))
    write_seeds(tmp_path, [2.0, 2.1], **given(given={"model": tanh}))
    report = run_report(tmp_path, capsys)
    assert settings(report) == [(relu, "2"), (tanh, "2")] and "!" not in report.text


def test_models_that_were_really_given_to_fit(tmp_path, capsys):
    overrides = ["task=classification", "hardware=cpu", "wandb.mode=disabled", "train.max_steps=2"]
    for name, seed in [("ReLU", 0), ("ReLU", 1), ("Tanh", 2)]:
        model = torch.nn.Sequential(torch.nn.Linear(5, 4), getattr(torch.nn, name)(), torch.nn.Linear(4, 3))
        place = [f"seed={seed}", f"hydra.run.dir={tmp_path / name}{seed}"]
        trainer.fit([*overrides, *place], model=model, train_data=Points(32, 0), val_data=Points(8, 1))
    assert sorted(row["runs"] for row in run_report(tmp_path, capsys).rows) == ["ReLU0 | ReLU1", "Tanh2"]


def test_a_given_model_is_named_where_the_learning_rate_differs_too(tmp_path, capsys):
    write_seeds(tmp_path, [1.0], lr=0.1, **given(given={"model": "Net, 5 parameters, 5f2c"}))
    write_seeds(tmp_path, [2.0], lr=0.2, **given(given={"model": "Net, 5 parameters, a90e"}))
    assert run_report(tmp_path, capsys).rows[0]["setting"] == "Net, 5 parameters, 5f2c lr=0.1"


def test_older_runs_tell_given_models_apart_by_class_and_size(tmp_path, capsys):
    write_seeds(tmp_path, [1.0, 1.1], **given())
    write_seeds(tmp_path, [2.0], **given(parameters=99))
    write_seeds(tmp_path, [3.0], **given("Net"))
    report = run_report(tmp_path, capsys)
    labels = ["Sequential, 1,234 parameters", "Sequential, 99 parameters", "Net, 1,234 parameters"]
    assert settings(report) == list(zip(labels, "211", strict=True))
    assert "The runs of Sequential, 1,234 parameters recorded only the class and size" in report.text


def test_given_data_is_the_same_in_older_runs_and_differs_by_class(tmp_path, capsys):
    stored = {"choices.data": "given", "data.given": "Pairs"}
    write_run(tmp_path / "older", 1.0, stored=stored)
    write_run(tmp_path / "newer", 1.1, seed=1, stored=stored, summary={"given": {"data": "Pairs, abc"}})
    write_run(tmp_path / "other", 2.0, seed=2, stored=stored, summary={"given": {"data": "Flipped, abc"}})
    assert settings(run_report(tmp_path, capsys)) == [("given=Pairs, abc", "2"), ("given=Flipped, abc", "1")]


GPT = {"choices.model": "gpt", "model._target_": "trainer.models.gpt.GPT"}


@pytest.mark.parametrize(
    ("newer", "is_same"),
    [
        ({"choices.tracker": "tensorboard", "tracker._target_": "my.Tracker"}, True),
        ({"choices.paths": "cluster", "paths.root": "/scratch"}, True),
        ({"eval.patience": None, "eval.predictions": True, "data.val_sets": {}}, True),
        ({"hardware.timeout": 7200, "hardware.recompute": False, "model.activation": "gelu"}, True),  # the defaults
        ({"hardware.recompute": True}, False),
        ({"model.activation": "relu2"}, False),
        ({"train.drop_last": False}, False),
        ({"model.n_layer": 2}, False),
        ({"model.bias": False}, False),
        ({"eval.patience": 3}, False),
        ({"phases.critic": {"match": "task.*", "every": 2}}, False),
        ({"hooks.prune": {"_target_": "my.Prune"}}, False),
    ],
)
def test_keys_that_an_older_run_lacks(tmp_path, capsys, newer, is_same):
    write_run(tmp_path / "older", 1.0, stored=GPT)
    write_run(tmp_path / "newer", 1.1, seed=1, stored=GPT | newer)
    assert [row["seeds"] for row in run_report(tmp_path, capsys).rows] == (["2"] if is_same else ["1", "1"])


def test_a_removed_key_does_not_have_its_default(tmp_path, capsys):
    write_run(tmp_path / "kept", 1.0, stored=GPT | {"model.n_layer": 4})
    (write_run(tmp_path / "removed", 1.1, seed=1, stored=GPT) / "overrides.yaml").write_text("- ~model.n_layer\n")
    assert len(run_report(tmp_path, capsys).rows) == 2


def test_a_users_own_key_counts_beside_given_objects_unless_it_is_the_runs_folder(tmp_path, capsys):
    for seed, flip in enumerate([True, True, False]):
        options = given(folder=f"/runs/{seed}", given={"model": "Net"})
        options["stored"] |= {"paths.out": f"/runs/{seed}/plots", "augment.flip": flip}
        write_run(tmp_path / str(seed), 1.0 + seed, seed=seed, **options)
    assert settings(run_report(tmp_path, capsys)) == [("flip=true", "2"), ("flip=false", "1")]


def test_the_test_score_is_shown_and_never_ranked_by(tmp_path, capsys):
    for lr, seed, val, test in [(0.1, 0, 1.0, 7.0), (0.1, 1, 1.02, 7.2), (0.2, 0, 2.0, 0.5), (0.2, 1, 2.02, 0.7)]:
        last = {"step": 100, "test/loss": test, "test/accuracy": 0.5}
        write_run(tmp_path / f"{lr} {seed}", val, lr=lr, seed=seed, summary=last, lines=[last])
    write_run(tmp_path / "one seed with", 3.0, lr=0.3, summary={"test/loss": 0.1})
    write_run(tmp_path / "one without", 3.02, lr=0.3, seed=1)
    report = run_report(tmp_path, capsys)
    assert [(row["setting"], row["test_mean"]) for row in report.rows] == [
        ("lr=0.1", "7.1"),
        ("lr=0.2", "0.6"),
        ("lr=0.3", ""),
    ]
    assert float(report.rows[0]["test_ci95"]) == pytest.approx(1.27062, abs=1e-4)
    assert "over 2 seeds (test/loss 7.1000 ± 1.2706)." in report.text and "Damaged" not in report.text
    assert "0.6000" in report.text and "0.6000 ± 1.2706" in (tmp_path / "report.html").read_text("utf-8")


@pytest.mark.parametrize(
    ("metric", "winner"),
    [("val/accuracy_set/loss", "a"), ("val/hard/f1", "b"), ("train/critic/loss", "a"), ("val/rouge/rougeL", "b")],
)
def test_metrics_of_further_sets_and_phases(tmp_path, capsys, metric, winner):
    write_run(tmp_path / "a", 2.0, lines=[{"step": 100, metric: 0.1}])
    write_run(tmp_path / "b", 1.0, lr=0.1, lines=[{"step": 100, metric: 0.2}])
    assert run_report(tmp_path, capsys, "--metric", metric).rows[0]["runs"] == winner


def test_lines_of_a_users_own_numbers_change_nothing(tmp_path, capsys):
    write_run(tmp_path / "plain" / "run", 1.0)
    write_run(tmp_path / "hooked" / "run", 1.0, lines=[{"step": step, "sparsity": 0.5} for step in (3, 50, 100)])
    hooked = run_report(tmp_path / "hooked", capsys)
    assert hooked.rows == run_report(tmp_path / "plain", capsys).rows and "!" not in hooked.text
    assert run_report(tmp_path / "hooked", capsys, "--metric", "sparsity", "--mode", "max").rows[0]["mean"] == "0.5"


@pytest.mark.parametrize("cause", ["eval.patience", "hooks.enough"])
def test_a_run_that_ended_early_is_finished_and_had_the_same_budget(tmp_path, capsys, cause):
    early = {"max_steps": 100, "ended_by": cause}
    write_run(tmp_path / "early", 1.0, steps=40, stored={"train.max_steps": 100}, summary=early)
    write_run(tmp_path / "whole", 1.2, seed=1)
    report = run_report(tmp_path, capsys)
    [row] = report.rows
    assert (row["rank"], row["seeds"], row["unfinished_runs"], row["updates"]) == ("1", "2", "0", "70.0")
    assert report.text.count("!") == 1 and f"Ended early. {cause} ended run early" in report.text
