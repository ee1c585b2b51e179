import errno
import fcntl
import functools
import itertools
import json
import os
import re
import shutil
import signal
import zipfile
from pathlib import Path

import pytest
import safetensors.torch
import torch
import toys
from helpers import TESTS, TOY, assert_same_run, checkpoint, column, command, fit, lines, options, summary

import trainer
from trainer import UsageError
from trainer.cli.export import main as export
from trainer.errors import RunError

HARD = [
    "model.dropout=0.2",
    "model.batchnorm=true",
    "data.train.noisy=true",
    "train.ema_decay=0.8",
    "log.every=3",
]


def resume(source, *overrides):
    return trainer.fit([f"resume={source}", *overrides])


def interrupt(folder, *overrides, at=6, action="SIGTERM"):
    """The exit status of a run that gets a real signal in its pass number `at`."""
    script = [
        "task=scripted",
        f"task.at={at}",
        f"task.action={action}",
        f"task.once={Path.cwd() / folder}.signalled",
    ]
    return command(f"hydra.run.dir={folder}", *script, *overrides)


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    """`unbroken(*overrides)` is the folder of a finished run, which is trained once and must not be changed."""

    @functools.cache
    def trained(*overrides):
        folder = tmp_path_factory.mktemp("unbroken") / "run"
        fit(folder, "task=scripted", *overrides)
        return folder

    return trained


@pytest.fixture(scope="module")
def stopped(tmp_path_factory):
    """`stopped(*overrides)` makes the folder "run" a copy of a run that a signal stopped, which is trained once."""

    @functools.cache
    def trained(*overrides, at):
        folder = tmp_path_factory.mktemp("stopped") / "run"
        assert interrupt(folder, *overrides, at=at) == 128 + signal.SIGTERM
        assert summary(folder)["status"] == "stopped"
        return folder

    return lambda *overrides, at=6: shutil.copytree(trained(*overrides, at=at), "run")


@pytest.fixture
def assert_resumes_exactly(unbroken, stopped):
    def check(*overrides, at=7):
        stopped(*overrides, at=at)
        assert resume("run")["status"] == "finished"
        assert_same_run(unbroken(*overrides), "run")

    return check


@pytest.mark.parametrize("optimizer", [*options("optimizer"), "rmsprop"])
@pytest.mark.parametrize("at", [5, 7])  # an epoch's end, and mid-epoch
def test_every_optimizer_resumes_bit_for_bit(optimizer, at, assert_resumes_exactly):
    assert_resumes_exactly(f"optimizer={optimizer}", *HARD, at=at)


@pytest.mark.parametrize("scheduler", [*options("scheduler"), "exponential", "sequential"])
def test_every_scheduler_resumes_bit_for_bit(scheduler, assert_resumes_exactly):
    more = ["scheduler.patience=0", "scheduler.threshold=0.9"] if scheduler == "plateau" else []
    assert_resumes_exactly(f"scheduler={scheduler}", *more, at=8)  # where an evaluation is due


@pytest.mark.parametrize(
    "overrides",
    [
        ["hardware.workers=2"],
        ["hardware.precision=fp16", "optimizer.momentum_dtype=bf16"],
        ["train.effective_batch_size=1"],  # with skipped updates
        ["train.effective_batch_size=9", "train.batch_size=5", "train.drop_last=false"],
        ["data=stream", "~data.train.by_worker"],
        ["data=stream", "data.train._target_=toys.StatefulStream"],
        ["data=stream", "data.train._target_=toys.StatefulStream", "hardware.workers=2"],
        ["data=stream", "hardware.workers=2", "train.drop_last=false"],
    ],
    ids=" ".join,
)
def test_resume_is_exact_with(overrides, assert_resumes_exactly):
    assert_resumes_exactly(*(key for key in HARD if "noisy" not in key or "data=stream" not in overrides), *overrides)


@pytest.mark.parametrize("at", [-2, 12])
def test_a_stop_during_an_evaluation_or_the_last_update_leaves_the_evaluation_to_the_resume(at, assert_resumes_exactly):
    assert_resumes_exactly(at=at)


def test_the_evaluation_that_a_resume_makes_up_for_saves_its_own_weights_as_best():
    interrupt("run", at=4)
    Path("run.signalled").unlink()
    assert command("resume=run") == 143  # after another four updates, before the next evaluation
    best = torch.load("run/checkpoints/best.pt")
    assert best["step"] == best["progress"]["best"]["step"] == 4


@pytest.mark.parametrize("name", ["SIGTERM", "SIGUSR1", "SIGINT"])
def test_a_signal_finishes_the_update_saves_and_says_how_to_go_on(name, capsys):
    before = signal.getsignal(getattr(signal, name))
    assert interrupt("my run", at=4, action=name) == 128 + getattr(signal, name)
    assert checkpoint("my run")["step"] == summary("my run")["step"] == 4
    assert not lines("my run", "val/loss")
    assert f"'resume={Path.cwd()}/my run'" in capsys.readouterr().out
    assert signal.getsignal(getattr(signal, name)) is before


def test_a_time_limit_stops_with_status_0_and_is_not_inherited():
    assert command("hydra.run.dir=run", "train.time_limit=1e-6") == 0
    assert (summary("run")["status"], summary("run")["step"]) == ("stopped", 1)
    assert resume("run")["step"] == 12
    assert os.listdir() == ["run"]  # noqa: PTH208


def test_resuming_reads_no_earlier_data(monkeypatch):
    interrupt("run", "train.max_steps=200", "log.every=50", "eval.every=null", "checkpoint.every=null", at=199)
    reads = []
    read = toys.Tokens.__getitem__
    monkeypatch.setattr(toys.Tokens, "__getitem__", lambda self, i: reads.append(i) or read(self, i))
    resume("run")
    assert len(reads) < 8 + 21 + 120  # one update, the validation set, and the fingerprints and checks


def test_a_changed_rate_and_length_take_effect_and_are_shown(capsys):
    interrupt("run", "scheduler=linear", "scheduler.warmup_steps=2", "optimizer.lr=0.01")
    resume("run", "optimizer.lr=0.02", "train.max_steps=22", "optimizer.weight_decay=0.3")
    assert column("run", "lr/decay")[6:] == pytest.approx([0.02 * (1 - (t - 2) / 20) for t in range(6, 22)])
    assert [group["weight_decay"] for group in checkpoint("run")["optimizer"]["param_groups"]] == [0.3, 0]
    assert "optimizer.lr: 0.01 → 0.02" in capsys.readouterr().out


def test_keys_of_the_saved_optimizer_can_be_typed_without_naming_it(stopped):
    stopped("optimizer=sgd")
    resume("run", "optimizer.momentum=0.5")
    assert checkpoint("run")["optimizer"]["param_groups"][0]["momentum"] == 0.5


def snapshot(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    ("first", "then", "named"),
    [
        ([], ["model.width=16"], "model.width"),
        ([], ["model=mlp"], "model=mlp"),
        ([], ["optimizer=sgd"], "optimizer=sgd"),
        ([], ["data.train.size=48"], "data.train.size"),
        ([], ["seed=1"], "seed"),
        ([], ["train.effective_batch_size=4"], "train.effective_batch_size"),
        ([], ["train.max_steps=3"], "train.max_steps"),
        ([], ["train.init_from=run"], "train.init_from"),
        ([], ["hydra.run.dir=elsewhere"], "hydra.run.dir"),
        (["scheduler=step"], ["optimizer.lr=0.1"], "optimizer.lr"),
        (["scheduler=onecycle"], ["train.max_steps=30"], "train.max_steps"),
    ],
)
def test_other_changes_are_refused_by_name_and_touch_nothing(first, then, named, stopped):
    stopped(*first)
    before = snapshot(".")
    with pytest.raises(UsageError, match=named):
        resume("run", *then)
    assert snapshot(".") == before


def test_changed_data_is_refused_and_moved_data_is_not():
    Path("a.txt").write_text("to be or not to be " * 200)
    fit("run", "data=text", "data.path=a.txt", "data.block_size=8", "model=mlp", "train.time_limit=1e-6")
    shutil.copy("a.txt", "b.txt")
    Path("a.txt").write_text("to be or not to go " * 200)
    with pytest.raises(UsageError, match=r"data set \(data=text\) has changed"):
        resume("run")
    assert resume("run", "data.path=b.txt")["status"] == "finished"


def test_a_changed_dataset_object_is_refused():
    fit("run", "train.time_limit=1e-6", train_data=toys.Tokens())
    with pytest.raises(UsageError, match="has changed"):
        trainer.fit(["resume=run"], train_data=toys.Tokens(seed=3))
    assert trainer.fit(["resume=run"], train_data=toys.Tokens())["step"] == 12


def test_a_branch_cools_down_from_its_checkpoint_and_leaves_the_old_run_alone(unbroken):
    shutil.copytree(unbroken("scheduler=constant", "optimizer.lr=0.01"), "base")
    before = snapshot("base")
    resume("base/checkpoints/step_00000008.pt", "scheduler=linear", "train.max_steps=18", "hydra.run.dir=cool")
    assert snapshot("base") == before
    assert [line["step"] for line in lines("cool", "lr")] == list(range(9, 19))
    assert column("cool", "lr") == pytest.approx([0.01 * (1 - i / 10) for i in range(10)])
    assert column("cool", "train/loss")[:2] == column("base", "train/loss")[8:10]
    resume("base/checkpoints/step_00000008.pt", "hydra.run.dir=same")
    torch.testing.assert_close(checkpoint("same")["model"], checkpoint("base")["model"], rtol=0, atol=0)


def test_a_branch_that_died_before_its_first_checkpoint_branches_again(unbroken, monkeypatch):
    shutil.copytree(unbroken("scheduler=constant", "optimizer.lr=0.01"), "base")
    branch = ["base/checkpoints/step_00000008.pt", "scheduler=linear"]
    resume(*branch, "hydra.run.dir=unbroken")
    with monkeypatch.context() as patch, pytest.raises(TypeError):
        patch.setattr(torch, "save", None)
        resume(*branch, "hydra.run.dir=broken")
    resume("broken")
    assert_same_run("unbroken", "broken")


def test_auto_starts_continues_and_then_does_nothing():
    same = [
        "resume=auto",
        "optimizer=gmuon",
        "optimizer.ns_dtype=auto",
        "train.batch_size=4",
        "train.grad_accum=2",
    ]
    assert interrupt("run", *same) == 143
    assert interrupt("run", *same) == 0
    before = snapshot("run")
    assert interrupt("run", *same) == 0
    assert snapshot("run") == before
    fit("unbroken", "task=scripted", *same)
    assert_same_run("unbroken", "run")
    assert interrupt("run", *same, "optimizer.lr=0.1") == 2
    assert interrupt("run", *same, "train.max_steps=14") == 0
    assert summary("run")["step"] == 14


def test_a_folder_that_holds_a_run_is_never_overwritten(unbroken):
    shutil.copytree(unbroken(), "run")
    before = snapshot("run")
    with pytest.raises(UsageError, match="already holds a run"):
        fit("run", "seed=1")
    assert snapshot("run") == before


@pytest.mark.parametrize("damage", ["truncated", "empty", "flipped"])
def test_a_damaged_checkpoint_and_a_broken_line_are_passed_over(damage, unbroken, stopped, capsys):
    stopped("optimizer=adamw", *HARD, at=10)
    newest = Path("run/checkpoints/step_00000010.pt")
    content = newest.read_bytes()
    at = content.index(checkpoint("run")["model"]["up.weight"].numpy().tobytes())
    flipped = content[:at] + bytes([content[at] ^ 1]) + content[at + 1 :]
    newest.write_bytes({"truncated": content[:5000], "empty": b"", "flipped": flipped}[damage])
    with Path("run/metrics.jsonl").open("a") as file:
        file.write('{"step": 11, "train/lo')
    resume("run")
    assert_same_run(unbroken("optimizer=adamw", *HARD), "run")
    shown = capsys.readouterr().out
    assert "step_00000010.pt, which is damaged" in shown and "step_00000008.pt at step 8" in shown


def test_a_run_that_died_before_its_first_checkpoint_starts_again(unbroken):
    assert interrupt("run", at=3, action="raise") == 1
    resume("run")
    assert_same_run(unbroken(), "run")
    assert "error" not in summary("run") and not Path("run/error.txt").exists()


def test_a_full_disk_keeps_the_last_whole_checkpoint(unbroken, monkeypatch):
    save = torch.save

    def until_full(state, file):
        if state["step"] < 8:
            return save(state, file)
        file.write(b"PK")
        raise OSError(errno.ENOSPC, "No space left on device")

    with (
        monkeypatch.context() as patch,
        pytest.raises(RunError, match=r"No space left on device\. Free some disk space"),
    ):
        patch.setattr(torch, "save", until_full)
        fit("run", "task=scripted", "checkpoint.keep=1")
    assert sorted(os.listdir("run/checkpoints")) == ["best.pt", "step_00000004.pt"]  # noqa: PTH208
    resume("run")
    assert_same_run(unbroken(), "run")


def test_a_folder_that_another_process_holds_is_refused(stopped):
    stopped()
    locked, release = os.pipe(), os.pipe()
    if (child := os.fork()) == 0:
        fcntl.flock(os.open("run/.lock", os.O_WRONLY), fcntl.LOCK_EX)
        os.write(locked[1], b"x")
        os.read(release[0], 1)
        os._exit(0)
    os.read(locked[0], 1)
    try:
        with pytest.raises(UsageError, match="in use by another process"):
            resume("run")
    finally:
        os.write(release[1], b"x")
        os.waitpid(child, 0)
    assert resume("run")["status"] == "finished"


class MakesAFile:
    def __reduce__(self):
        return os.mkdir, ("ran",)


def test_newer_and_unsafe_checkpoints_are_refused(stopped):
    stopped()
    state = checkpoint("run")
    torch.save(state | {"format_version": 2}, "run/checkpoints/step_00000006.pt")
    with pytest.raises(UsageError, match="format_version 2"):
        resume("run")
    torch.save(state | {"task": MakesAFile()}, "pickle.pt")
    state["config"]["model"] = {"_target_": "os.mkdir", "_args_": ["ran"]}
    torch.save(state, "config.pt")
    for overrides in (["resume=pickle.pt"], [*TOY, "train.init_from=pickle.pt"], ["resume=config.pt"]):
        with pytest.raises(UsageError, match=r"could run code|would call os\.mkdir"):
            trainer.fit(overrides)
    assert not Path("ran").exists()


def test_export_init_from_and_eval_only_agree_on_the_weights():
    trained = fit("run", "model.tied=true", "train.ema_decay=0.5")
    for flags, part, prefix in (([], "model", "val"), (["--ema"], "ema", "val_ema")):
        assert export(["run", f"{part}.safetensors", *flags]) == 0
        model = toys.Net(tied=True)
        model.load_state_dict(safetensors.torch.load_file(f"{part}.safetensors"), strict=True)
        torch.testing.assert_close(model.state_dict(), checkpoint("run")[part], rtol=0, atol=0)
        evaluated = fit(part, "model.tied=true", f"train.init_from={part}.safetensors", "eval.only=true", "seed=9")
        assert evaluated["val/loss"] == trained[f"{prefix}/loss"]
    before = snapshot("run")
    assert resume("run", "eval.only=true", "hydra.run.dir=again")["val_ema/loss"] == trained["val_ema/loss"]
    assert snapshot("run") == before
    fit("tuned", "model.tied=true", "train.init_from=run", "optimizer.lr=1e-3")
    assert (
        column("tuned", "val/loss")[0] == trained["val/loss"]
        and column("tuned", "train/loss")[0] < column("run", "train/loss")[0]
    )
    with pytest.raises(UsageError, match=r"does not fit the model: embedding\.weight has shape"):
        fit("wider", "model.width=16", "train.init_from=run")
    assert export(["tuned", "no.safetensors", "--ema"]) == 2


def test_the_format_1_fixture_resumes():
    """Never regenerate it: it stands for the runs that users have stored."""
    shutil.copytree(TESTS / "fixtures" / "format_1", "run")
    expected = json.loads(Path("run/expected.json").read_text())
    assert resume("run")["status"] == "finished"
    for key, values in expected.items():
        assert column("run", key) == pytest.approx(values, rel=1e-4)
    branch = resume("run/checkpoints/step_00000006.pt", "hydra.run.dir=branch")
    assert branch["val_ema/loss"] == pytest.approx(expected["val_ema/loss"][-1], rel=1e-4)


def assert_refused(match, *overrides):
    before = snapshot(".")
    with pytest.raises(UsageError, match=match):
        trainer.fit(overrides)
    assert snapshot(".") == before


@pytest.mark.parametrize("status", ["finished", "stopped", "running"])
def test_a_run_whose_checkpoints_were_deleted_is_not_started_again(status, unbroken):
    shutil.copytree(unbroken(), "run", ignore=shutil.ignore_patterns("checkpoints"))
    Path("run/summary.json").write_text(json.dumps(summary("run") | {"status": status}))
    assert_refused("step 12, but has no checkpoint", "resume=run")
    assert_refused("has no checkpoint", *TOY, "task=scripted", "resume=auto", "hydra.run.dir=run", "train.max_steps=20")
    if status == "finished":
        assert fit("run", "task=scripted", "resume=auto")["step"] == 12


@pytest.mark.parametrize("fate", ["damaged", "missing"])
def test_a_lost_best_checkpoint_resets_the_best_score_aloud(fate, stopped, capsys):
    stopped()
    best = Path("run/checkpoints/best.pt")
    weights = torch.load(best)["model"]["up.weight"].numpy().tobytes()
    best.write_bytes(best.read_bytes().replace(weights, bytes(len(weights))))
    if fate == "missing":
        best.unlink()
    assert resume("run", "train.time_limit=1e-6")["best"] is None
    assert re.search(f"best score is reset, as .* is {fate}", capsys.readouterr().out)
    assert not best.exists() and best.with_suffix(".damaged").exists() == (fate == "damaged")


@pytest.mark.parametrize("number", [0, 1])  # of the read: the newest checkpoint, and the best
@pytest.mark.parametrize(
    ("owner", "name", "error"),
    [
        (torch, "load", OSError(errno.ESTALE, "Stale file handle")),
        (torch, "load", RuntimeError("PytorchStreamReader failed reading file data/0: file read failed")),
        (zipfile.ZipFile, "testzip", OSError(errno.EIO, "Input/output error")),
    ],
)
def test_a_passing_read_error_sets_nothing_aside(owner, name, error, number, stopped, monkeypatch):
    stopped()
    real, calls = getattr(owner, name), itertools.count()

    def failing_once(*arguments, **options):
        if next(calls) == number:
            raise error
        return real(*arguments, **options)

    monkeypatch.setattr(owner, name, failing_once)
    assert_refused("(?i)try again", "resume=run")


def test_files_without_a_zip_archive_or_without_checksums_are_not_damaged(stopped):
    stopped()
    state = checkpoint("run")
    torch.save(state["model"], "old.pth", _use_new_zipfile_serialization=False)
    torch.serialization.set_crc32_options(False)
    try:
        torch.save(state["model"], "unchecked.pth")
    finally:
        torch.serialization.set_crc32_options(True)
    for name in ("old", "unchecked"):
        assert export([f"{name}.pth", "out.safetensors"]) == 0
        torch.testing.assert_close(safetensors.torch.load_file("out.safetensors"), dict(state["model"]), rtol=0, atol=0)


def test_a_permission_error_does_not_blame_the_disk_space(stopped, monkeypatch):
    def forbidden(state, file):
        raise PermissionError(errno.EACCES, "Permission denied")

    stopped()
    monkeypatch.setattr(torch, "save", forbidden)
    with pytest.raises(RunError, match=r"Permission denied\. Correct the folder's permissions") as raised:
        resume("run")
    assert "space" not in str(raised.value).replace(str(Path.cwd()), "")


@pytest.mark.parametrize(
    ("key", "target"),
    [
        ("model", "torch.os.mkdir"),
        ("model", "toys.os.mkdir.__call__"),
        ("model", "toys.Path.mkdir"),
        ("model", "in_the_working_directory.make"),
        ("model", "hydra.utils.instantiate"),
        ("model.width", "torch.os.mkdir"),
        ("data.train.blank", "torch.os.mkdir"),
        ("eval.metrics.loss", "torch.os.mkdir"),
        ("hooks.mine", "torch.os.mkdir"),
        ("tracker", "torch.os.mkdir"),
    ],
)
def test_a_checkpoints_targets_are_judged_by_what_they_resolve_to(key, target, stopped):
    stopped()
    Path("in_the_working_directory.py").write_text("from os import mkdir as make")
    state, node = checkpoint("run"), {"_target_": target, "_args_": ["ran"]}
    *sections, last = key.split(".")
    section = functools.reduce(lambda values, name: values.setdefault(name, {}), sections, state["config"])
    section[last] = [node] if last == "blank" else node
    state["config"]["eval"]["mode"] = None  # so that the metric would be asked
    torch.save(state, "run/checkpoints/step_00000006.pt")
    with pytest.raises(UsageError, match=f"would call {target}"):
        resume("run/checkpoints/step_00000006.pt")
    if key.startswith("model"):
        with pytest.raises(UsageError, match=f"would call {target}"):
            trainer.load("run")
    assert not Path("ran").exists()


def test_a_target_that_the_run_folder_shows_may_be_branched_from():
    fit("run", "train.max_steps=1", "+data.cores={own: {_target_: os.cpu_count}}")
    assert resume("run/checkpoints/step_00000001.pt", "train.max_steps=2")["step"] == 2
    assert_refused("would call os.cpu_count", f"resume={shutil.copy('run/checkpoints/best.pt', '.')}")


def test_a_best_score_of_another_objective_is_reset_however_often_the_run_is_stopped(stopped, capsys):
    stopped()
    for overrides in (["eval.max_samples=5"], []):  # one update each, and no evaluation
        assert resume("run", "eval.every=12", "train.time_limit=1e-6", *overrides)["best"] is None
        assert "best score is reset, as eval.max_samples has changed" in capsys.readouterr().out


def test_an_old_pth_file_keeps_its_views_and_dtypes_and_runs_no_code():
    from deep import Planted

    from trainer.storage.checkpoint import load

    table = torch.randn(4, 6)
    state = {"a": table, "view": table[1:, 2:].T, "p": torch.nn.Parameter(table.bfloat16()), "n": torch.tensor(3)}
    state |= {"none": torch.zeros(0), "nested": {"mask": table > 0, "epoch": 7}}
    torch.save(state, "old.pth", _use_new_zipfile_serialization=False)
    torch.testing.assert_close(load(Path("old.pth")), state, rtol=0, atol=0)
    Path("short.pth").write_bytes(Path("old.pth").read_bytes()[:-3])
    torch.save({"none": torch.zeros(0)}, "empty.pth", _use_new_zipfile_serialization=False)
    Path("empty.pth").write_bytes(Path("empty.pth").read_bytes()[:-3])  # within the count, which is 0
    torch.save(state | {"x": Planted()}, "code.pth", _use_new_zipfile_serialization=False)
    for name, message in (("short", "cut short"), ("empty", "cut short"), ("code", "could run code")):
        with pytest.raises(trainer.UsageError, match=message):
            load(Path(f"{name}.pth"))
    assert not Path("planted").exists()
