"""`hydra/sweeper=compare`, from its search on made-up losses to whole commands."""

import gc
import json
import math
import shlex
import signal
from pathlib import Path

import pytest
from forked import Forked, launch
from helpers import ROOT, assert_same_run, command, fit, summary, wait_for
from scipy import stats

from trainer.cli import train
from trainer.cli.report import main as report
from trainer.compare.tuning import Tuning

COMPARE = ["-m", "hydra/sweeper=compare", "hydra.sweep.dir=which"]
SHORT = ["train.max_steps=4", "eval.every=null", "checkpoint.every=null", "log.every=4"]
UNTUNED = [*COMPARE, *SHORT, "hydra.sweeper.tune=[]", "hydra.sweeper.seeds=2"]


@pytest.fixture(autouse=True)
def _quick_collections():
    """A sweep collects garbage after each job, which takes longer than a toy run if all modules are searched."""
    gc.freeze()
    yield
    gc.unfreeze()


def verdict():
    return json.loads(Path("which/verdict.json").read_text())


def written():
    return {path.parent.name: path.stat().st_mtime_ns for path in Path("which").glob("*/summary.json")}


def searched(cost, keys=("a",), budget=50):
    tuning = Tuning(list(keys), budget)
    while points := tuning.next_points():
        assert not tuning.costs.keys() & points
        tuning.costs |= {point: cost(*point) for point in points}
    return tuning


@pytest.mark.parametrize(
    ("cost", "best", "tried"),
    [
        (lambda a: a**2, 0, range(-1, 2)),
        (lambda a: (a - 4) ** 2, 4, range(-1, 6)),
        (lambda a: math.inf if a > -4 else -a, -4, range(-5, 2)),
        (lambda a: min(1, abs(a - 3) / 2), 3, range(-4, 5)),  # at chance around the start
    ],
)
def test_the_grid_widens_until_the_best_is_inside(cost, best, tried):
    tuning = searched(cost)
    assert (tuning.best, tuning.edges) == ((best,), []) and {a for (a,) in tuning.costs} <= set(tried)


def test_a_key_is_tuned_again_when_another_has_moved_its_best():
    tuning = searched(lambda a, b: (a - b) ** 2 + 3 * (b - 3) ** 2, keys="ab")
    assert (tuning.best, tuning.edges) == ((3, 3), [])


@pytest.mark.parametrize("budget", [1, 2, 5])
def test_the_budget_ends_a_search_at_the_edge(budget):
    tuning = searched(lambda a: -a, budget=budget)
    assert (len(tuning.costs), tuning.edges) == (budget, ["a"])


def test_a_whole_comparison(capsys):
    words = [*COMPARE, *SHORT, "optimizer=sgd,gmuon", "optimizer.blr=4", "lr_scaling.reference_batch_size=128"]
    words += [
        "model.dropout=0.1",
        "hydra.sweeper.seeds=2",
        "hydra.sweeper.lengths=[0.5,2]",
        "hydra.sweeper.max_runs=21",
    ]
    assert command(*words) == 0
    shown, answer = capsys.readouterr().out, verdict()
    assert shown.startswith("Comparing 2 candidates in at most 20 runs.") and "Confirming on fresh seeds" in shown
    for name, found in answer["candidates"].items():
        option, rate = name.removeprefix("optimizer="), found["tuned"]["optimizer.lr"]
        tuning = {summary(run)["lr"]: summary(run)["val/loss"] for run in Path("which").glob(f"{option}_*seed_0")}
        assert 4 * 8 / 128 in tuning and rate == min(tuning, key=tuning.get) and len(tuning) <= 4
        assert found["at_edge"] == (not {rate / 2, rate * 2} <= tuning.keys())
        assert found["values"] == [summary(f"which/{option}_lr_{rate}_seed_{s}")["val/loss"] for s in found["seeds"]]
        assert found["seeds"] == [1, 2] and found["mean"] == pytest.approx(sum(found["values"]) / 2)
    best, other = sorted(answer["candidates"].values(), key=lambda found: found["mean"])
    test = stats.ttest_rel(other["values"], best["values"])
    assert other["gap_ci95"] == pytest.approx(tuple(test.confidence_interval()), rel=1e-4)
    assert best["gap_ci95"] == [0, 0] and (answer["winner"] is None) == (test.pvalue > 0.05)
    assert answer["candidates"]["optimizer=sgd"]["speedup"] == 1 and found["speedup"] > 0

    fit("alone", *SHORT, "optimizer=gmuon", f"optimizer.lr={rate}", "model.dropout=0.1", "seed=2", "train.max_steps=8")
    assert_same_run("alone", f"which/gmuon_lr_{rate}_length_2.0_seed_2")
    capsys.readouterr()
    assert report(["which"]) == 0 and answer["headline"] in " ".join(capsys.readouterr().out.split())
    assert Path("report.csv").read_text() == Path("which/report.csv").read_text()

    before = written()
    assert command(*words) == 0 and (written(), verdict()) == (before, answer)
    assert command(*words, "model.width=5") == 2 and "in which model.width was" in capsys.readouterr().err
    assert command(*words, "hydra.sweeper.seeds=3", "hydra.sweeper.lengths=[1]", "hydra.sweeper.max_runs=14") == 0
    assert len(written()) == len(before) + 2 and written().items() > before.items()
    assert [(len(c["values"]), c["speedup"]) for c in verdict()["candidates"].values()] == [(3, None)] * 2


def test_diverged_runs_are_bad_values_and_are_not_repeated(capsys):
    words = [*COMPARE, *SHORT, "optimizer=sgd", "optimizer.lr=1e30", "train.clip_grad_norm=null,1e-30"]
    words += ["hydra.sweeper.seeds=1", "hydra.sweeper.max_runs=10"]
    assert command(*words) == 0
    lost, kept = verdict()["candidates"].values()
    assert (lost["mean"], lost["values"], lost["standing"]) == (None, [None], "failed") and kept["mean"] > 0
    assert Path("which/train.clip_grad_norm_null_lr_2.5e+29_seed_0/error.txt").exists()
    assert "diverged" in capsys.readouterr().out and verdict()["winner"] is None
    before = written()
    assert command(*words) == 0 and written() == before
    lost_alone = [word.replace("null,1e-30", "null") for word in words]
    assert command(*lost_alone, "hydra.sweep.dir=none", "hydra.sweeper.max_runs=2") == 1
    assert "No candidate has a result" in capsys.readouterr().err


def test_a_candidate_that_crashes_is_given_up_and_tried_again(capsys):
    words = [*COMPARE, *SHORT, "data=text", "data.block_size=4", "data.path=a.txt,b.txt", "eval.metric=val/accuracy"]
    words += ["model=gpt", "model.n_layer=1", "model.n_embd=8", "hydra.sweeper.seeds=1", "hydra.sweeper.max_runs=6"]
    assert command(*words) == 2 and not Path("which").exists()
    Path("a.txt").write_text("to be or not " * 30)
    assert command(*words) == 1 and "Error: data.path=b.txt failed" in capsys.readouterr().err
    before = written()
    Path("b.txt").write_text("to be or not " * 30)
    assert command(*words) == 0 and len(written().items() & before.items()) == 3
    first, second = verdict()["candidates"].values()
    assert first["values"] == second["values"] and first["at_edge"] and verdict()["mode"] == "max"
    tuning = {summary(run)["lr"]: summary(run)["val/accuracy"] for run in Path("which").glob("*a.txt*seed_0")}
    assert tuning[first["tuned"]["optimizer.lr"]] == max(tuning.values())
    assert "Edge of the grid" in capsys.readouterr().out


def test_values_that_no_run_can_have_bound_the_grid():
    tune = ["hydra.sweeper.tune=[train.ema_decay,scheduler.warmup_steps]", "hydra.sweeper.seeds=1"]
    words = ["train.ema_decay=0.9", "scheduler.warmup_steps=1", "eval.metric=val_ema/loss", "hydra.sweeper.max_runs=4"]
    assert command(*COMPARE, *SHORT, *tune, *words) == 0
    assert verdict()["candidates"][""]["tuned"] == {"train.ema_decay": 0.8, "scheduler.warmup_steps": 1}
    assert len(written()) == 4 and all(summary(f"which/{run}")["status"] == "finished" for run in written())


def test_a_stopped_comparison_continues_by_the_command_that_it_prints(capsys):
    assert command(*UNTUNED, "task=scripted", "task.once=signalled", "task.at=99,2") == 128 + signal.SIGTERM
    words, before = shlex.split(capsys.readouterr().out.splitlines()[-1]), written()
    assert report(["which"]) == 0 and "beats" not in capsys.readouterr().out and len(before) == 2
    assert train(words[words.index("--config-dir") :]) == 0 and len(written().items() & before.items()) == 1
    assert_same_run("which/task.at_99_seed_1", "which/task.at_2_seed_1")
    assert verdict()["winner"] is None and verdict()["candidates"]["task.at=2"]["gap_ci95"] == [0, 0]


@pytest.mark.slow
def test_a_killed_comparison_continues_and_repeats_no_run(capsys):
    words = [*UNTUNED, "task=scripted", "train.effective_batch_size=4,8", "checkpoint.every=1"]
    process = launch(*words, env={"TOY_PAUSE": "0.1"})
    wait_for(lambda: any(Path("which").glob("*_8_seed_1/checkpoints/step_*.pt")))
    process.kill()
    process.wait()
    first = written()["train.effective_batch_size_4_seed_1"]
    assert command(*words) == 0 and "3 runs, with 1 done" in capsys.readouterr().out
    assert written()["train.effective_batch_size_4_seed_1"] == first
    fit("alone", *SHORT, "task=scripted", "train.effective_batch_size=8", "seed=1")
    assert_same_run("alone", "which/train.effective_batch_size_8_seed_1")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("before", "words"),
    [
        ([], ["hydra/launcher=submitit_local"]),
        ([], ["hardware=ddp_cpu"]),
        (["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"], []),
    ],
    ids=["submitit", "own ranks", "torchrun"],
)
def test_other_launchers_and_several_ranks(before, words):
    process = launch(*COMPARE, *SHORT, "hydra.sweeper.seeds=1", "hydra.sweeper.max_runs=3", *words, before=before)
    assert process.wait(timeout=120) == 0 and process.shown().count("Comparing") == 1, process.shown()
    assert verdict()["candidates"][""]["tuned"] == {"optimizer.lr": 0.003}
    assert {summary(f"which/{run}")["world_size"] for run in written()} == {1 if "submitit" in str(words) else 2}


def test_in_a_users_own_hydra_application():
    words = [*COMPARE, "optimizer=sgd,adamw", "hydra.sweeper.seeds=1", "hydra.sweeper.max_runs=4", *SHORT]
    process = Forked([ROOT / "examples/own_project/main.py", *words, "wandb.mode=disabled", "hydra.job.chdir=true"])
    assert process.wait(timeout=90) == 0, process.shown()
    assert all(found["mean"] > 0 for found in verdict()["candidates"].values()) and len(written()) == 4


def test_names_that_no_folder_can_have_and_credentials():
    assert command(*UNTUNED, "hydra.sweeper.seeds=1", "+note='../a b','..:a b'", "+api_key=abcd1234efgh5678") == 0
    assert len(written()) == 2 and [path.name for path in Path().iterdir()] == ["which"]
    assert not [path for path in Path("which").glob("*.*") if path.is_file() and "abcd1234" in path.read_text()]
    assert list(verdict()["candidates"]) == ["+note='../a b'", "+note='..:a b'"]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("seed=0,1", "hydra.sweeper.seeds=COUNT"),
        ("optimizer.blr=0.1,0.2", "both swept and tuned"),
        ("optimizer=sgd,sgd", "given twice"),
        ("optimizer=sgd,adamw hydra.sweeper.max_runs=7", "need at least 8 runs"),
        ("model.width=range(1,100000000)", "the limit is 10,000"),
        ("hydra.sweeper.seeds=0", "hydra.sweeper.seeds=0: input should be greater than 0"),
        ("hydra.sweeper.tune=optimizer.lr", "Write hydra.sweeper.tune=[optimizer.lr]"),
        ("hydra.sweeper.tune=[optimizer.rl]", "Did you mean optimizer.lr?"),
        ("hydra.sweeper.tune=[optimizer.weight_decay] optimizer=adamw,sgd", "it is 0.0 for optimizer=sgd"),
        ("hydra.sweeper.lengths=[1.01,2]", "the same number of updates"),
        ("hydra.sweeper.lengths=[2] scheduler.decay_end_steps=9", "a decay that follows each run's length"),
        ("eval.metric=val/loss,val/accuracy", "Give both one eval.metric"),
        ("model.wdth=3,4", "Did you mean"),
    ],
)
def test_a_mistake_is_one_line_before_any_run(capsys, words, message):
    assert command(*COMPARE, *words.split()) == 2
    [line] = capsys.readouterr().err.splitlines()
    assert message in line and not list(Path().iterdir())


def test_a_dry_run_only_counts_and_another_sweeps_folder_is_refused(capsys):
    assert command(*COMPARE, "optimizer=sgd,adamw,muon", "dry_run=true") == 0 and not list(Path().iterdir())
    assert (
        "Each gets up to 17 runs to tune optimizer.lr on seed 0, then 3 runs on seeds 1, 2 and 3."
        in capsys.readouterr().out
    )
    fit("which/0", *SHORT)
    assert command(*COMPARE) == 2 and "no comparison's" in capsys.readouterr().err


def test_tuning_starts_at_the_default_rate_to_two_digits():
    words = ["train.effective_batch_size=16", "hydra.sweeper.seeds=1", "hydra.sweeper.max_runs=2"]
    assert command(*COMPARE, *SHORT, *words) == 0
    assert {summary(f"which/{run}")["lr"] for run in written()} == {0.0021}  # 0.003 × √(16/32)
