"""`checkpoint.mirror`, through s3fs against an S3 server."""

import asyncio
import collections
import json
import multiprocessing
import os
import shutil
import signal
import sys
import time
from pathlib import Path

import filelock
import pytest
import torch
from forked import Forked, launch
from helpers import (
    LOOPBACK,
    TORCHRUN,
    TOY,
    assert_same_run,
    checkpoint,
    command,
    fit,
    free_port,
    hook,
    summary,
    wait_for,
)

import trainer
from trainer.errors import UsageError
from trainer.storage.mirror import Mirror
from trainer.storage.run_folder import RunFolder
from trainer.storage.uploader import Uploader

RUN = ["task=scripted", "train.ema_decay=0.9", "checkpoint.keep=2"]


def listed(store):
    """The checkpoints that count."""
    marker = f"{store.url}/mirror.json"
    return sorted(json.loads(store.files.cat_file(marker))["checkpoints"]) if store.files.exists(marker) else []


@pytest.mark.parametrize("hardware", ["cpu", "fsdp_cpu"])
def test_a_run_comes_back_from_its_mirror_bit_for_bit(store, hardware):
    words = [*RUN, f"hardware={hardware}"]
    fit("unbroken", *words)
    stop = hook("stop", "At", step=6, action="SIGTERM")
    assert command(*words, stop, f"checkpoint.mirror={store.url}", "hydra.run.dir=lost") == 128 + signal.SIGTERM
    shutil.rmtree("lost")
    trainer.fit([f"resume={store.url}", "hydra.run.dir=found"])
    assert_same_run("unbroken", "found")
    names = sorted(path.name for path in Path("found/checkpoints").iterdir())
    assert listed(store) == names == sorted(Path(path).name for path in store.files.ls(f"{store.url}/checkpoints"))
    assert json.loads(store.files.cat_file(f"{store.url}/summary.json")) == summary("found")
    torch.testing.assert_close(trainer.load(store.url).state_dict(), checkpoint("found")["model"], rtol=0, atol=0)


@pytest.mark.parametrize("hardware", ["cpu", pytest.param("fsdp_cpu", marks=pytest.mark.slow)])
def test_a_kill_in_mid_upload_leaves_the_checkpoint_before_and_a_hanging_store_stops_no_training(store, hardware):
    words = [*RUN, f"hardware={hardware}"]
    fit("unbroken", *words)
    words += [f"checkpoint.mirror={store.url}", "hydra.run.dir=run", "resume=auto"]
    command(*words, hook("stop", "At", step=4, action="SIGTERM"))
    store.holds = "step_" if hardware == "cpu" else "__1_0.distcp"
    process = launch(*words, hook("stop", "At", step=4, action="SIGTERM"))
    wait_for(lambda: store.is_holding.is_set() and summary("run")["status"] == "finished")
    os.killpg(process.pid, signal.SIGKILL)
    process.wait()
    assert [Path(name).stem for name in listed(store) if name.startswith("step_")] == ["step_00000004"]
    shutil.rmtree("run")
    store.holds = None
    assert command(*words, hook("stop", "At", step=4, action="SIGTERM")) == 0
    assert_same_run("unbroken", "run")


@pytest.mark.slow
def test_a_server_that_dies_in_mid_run_is_caught_up_with(store):
    words = [*RUN, f"checkpoint.mirror={store.url}", "hydra.run.dir=run", "train.max_steps=100000", "log.every=50"]
    process = launch(*words, "checkpoint.every=20", "eval.every=null", env={"TOY_PAUSE": "0.01"})
    wait_for(lambda: listed(store))
    store.kill()
    wait_for(lambda: "Training goes on" in process.shown())
    step = summary("run")["step"]
    wait_for(lambda: summary("run")["step"] > step + 40)
    store.start()
    wait_for(lambda: "The mirror has caught up" in process.shown())
    assert listed(store)[-1] > f"step_{step:08d}.pt"
    process.terminate()
    assert process.wait(60) == 128 + signal.SIGTERM and listed(store)[-1] == f"step_{summary('run')['step']:08d}.pt"


@pytest.mark.slow
def test_the_end_says_what_an_absent_store_lacks_and_a_resume_uploads_it(store, capsys):
    store.kill()
    words = [*RUN, f"checkpoint.mirror={store.url}", "hydra.run.dir=run"]
    assert command(*words, "resume=auto") == 2 and "It may hold this run" in capsys.readouterr().err
    assert command(*words) == 0 and "the mirror lacks step 12" in capsys.readouterr().out
    store.start()
    assert trainer.fit(["resume=run"])["status"] == "finished" and "step_00000012.pt" in listed(store)


def test_a_mirror_that_holds_another_run_is_refused_and_left_alone(store):
    fit("first", f"checkpoint.mirror={store.url}")
    before = store.files.cat(store.files.find(store.url))
    fit("other", "seed=1")
    for words in (["hydra.run.dir=second"], ["resume=other", "train.max_steps=20"]):
        with pytest.raises(UsageError, match="holds another run"):
            trainer.fit([*(TOY if "resume=other" not in words else ()), *words, f"checkpoint.mirror={store.url}"])
    with pytest.raises(UsageError, match="holds no run"):
        trainer.fit([f"resume={store.url}-slip"])
    assert store.files.cat(store.files.find(store.url)) == before


def test_a_branch_and_the_jobs_of_a_sweep_do_not_write_into_one_mirror(store):
    assert command("-m", "seed=0,1", f"checkpoint.mirror={store.url}", "hydra.sweep.dir=sweep") == 0
    jobs = sorted(store.files.ls(store.url))
    before = store.files.cat(store.files.find(store.url))
    trainer.fit([f"resume=s3://{jobs[1]}/checkpoints/step_00000008.pt", "hydra.run.dir=branch"])
    torch.testing.assert_close(checkpoint("branch")["model"], checkpoint(f"sweep/{Path(jobs[1]).name}")["model"])
    assert len(jobs) == 2 and store.files.cat(store.files.find(store.url)) == before


def damage(path):
    content = bytearray(Path(path).read_bytes())
    content[len(content) // 2 :] = bytes(len(content) - len(content) // 2)
    Path(path).write_bytes(content)


@pytest.mark.parametrize(("damaged", "step"), [("copy", 4), ("run", 6)])
def test_a_damaged_checkpoint_gives_way_to_the_mirrors_newest_whole_one(damaged, step, capsys):
    fit("unbroken", *RUN)
    command(*RUN, hook("stop", "At", step=5, action="SIGTERM"), "checkpoint.mirror=copy", "hydra.run.dir=run")
    damage(f"{damaged}/checkpoints/step_00000006.pt")
    if damaged == "copy":
        shutil.rmtree("run")
    trainer.fit([f"resume=file://{Path('copy').absolute()}", "hydra.run.dir=run", "hooks.stop=null"])
    assert f"step_0000000{step}.pt at step {step}" in capsys.readouterr().out
    torch.testing.assert_close(checkpoint("run")["model"], checkpoint("unbroken")["model"], rtol=0, atol=0)


def test_a_mirror_inside_the_run_folder_is_refused():
    with pytest.raises(UsageError, match="lies in the run folder"):
        fit("run", "checkpoint.mirror=run/copy")


def test_weights_come_from_a_url():
    trained = fit("run", "checkpoint.mirror=copy")
    scored = fit("again", f"train.init_from=file://{Path('copy').absolute()}", "eval.only=true")
    assert scored["val/loss"] == trained["val/loss"]


def test_a_branch_from_a_url_starts_again_on_a_machine_without_its_download(monkeypatch):
    monkeypatch.setenv("TRAINER_CACHE", str(Path("cache").absolute()))
    fit("run", "checkpoint.mirror=copy", "checkpoint.keep_every=4")
    words = [f"resume=file://{Path('copy').absolute()}/checkpoints/step_00000004.pt", "scheduler=linear"]
    trainer.fit([*words, "hydra.run.dir=unbroken"])
    process = launch(*words, "hydra.run.dir=branch", hook("stop", "At", step=5, action="SIGKILL"))
    process.wait()
    assert not list(Path("branch").glob("checkpoints/step_*"))
    shutil.rmtree("cache")
    trainer.fit(["resume=branch", "hooks.stop=null"])
    torch.testing.assert_close(checkpoint("branch")["model"], checkpoint("unbroken")["model"], rtol=0, atol=0)


def test_a_run_that_was_thought_dead_leaves_the_mirror_to_its_successor():
    fit("old", "train.max_steps=4", "checkpoint.mirror=copy")
    said, url = [], f"file://{Path('copy').absolute()}"
    uploader = Uploader(Mirror(url), RunFolder(Path("old")), said.append)
    before = Path("copy/mirror.json").read_text()
    uploader.offer()
    wait_for(lambda: not list(Path("old/checkpoints").glob(".mirror.*")))
    assert Path("copy/mirror.json").read_text() != before
    trainer.fit([f"resume={url}", "hydra.run.dir=new", "train.max_steps=8", "optimizer.lr=0.1"])
    trainer.fit(["resume=old", "train.max_steps=8", "checkpoint.mirror=null"])
    uploader.finish(hurry=False)
    assert "taken" in said[-1]
    torch.testing.assert_close(trainer.load(url).state_dict(), checkpoint("new")["model"], rtol=0, atol=0)


def test_expired_credentials_are_read_again_and_each_missed_checkpoint_is_told(store, monkeypatch):
    monkeypatch.setattr("trainer.storage.uploader._LONGEST_PAUSE", 0.1)
    monkeypatch.setattr("trainer.storage.uploader._FIRST_PAUSE", 0.1)
    store.refuses = lambda request: "Credential=test/" in request["HTTP_AUTHORIZATION"]
    fit("run", "train.max_steps=4")
    uploader = Uploader(Mirror(store.url), RunFolder(Path("run")), (said := []).append)
    uploader.offer()
    wait_for(lambda: len(said) == 1)
    shutil.copy("run/checkpoints/step_00000004.pt", "run/checkpoints/step_00000008.pt")
    uploader.offer()
    wait_for(lambda: len(said) == 2)
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "renewed")
    wait_for(lambda: said[-1] == "The mirror has caught up.")
    uploader.finish(hurry=False)
    store.refuses = None
    assert "step_00000008.pt" in listed(store)


@pytest.mark.slow
def test_only_the_file_that_failed_is_sent_again(store):
    fit("run", "train.max_steps=4", "hardware=fsdp_cpu")
    sent = collections.Counter()

    def fails_once(request):
        sent[path := request["PATH_INFO"]] += request["REQUEST_METHOD"] == "PUT"
        return path.endswith("step_00000004/__1_0.distcp") and sent[path] == 1

    store.refuses = fails_once
    Uploader(Mirror(store.url), RunFolder(Path("run")), print).finish(hurry=False)
    assert sorted(count for path, count in sent.items() if "/checkpoints/" in path and count) == [1] * 7 + [2]
    assert listed(store) == ["best", "step_00000004"]


@pytest.mark.parametrize("is_silent", [False, True])
def test_a_store_that_deletes_nothing_is_told_of_and_gets_the_new_checkpoints(store, is_silent, monkeypatch, capsys):
    words = [f"checkpoint.mirror={store.url}", "checkpoint.keep=1"]
    fit("run", "train.max_steps=4", *words)
    store.refuses = lambda request: request["REQUEST_METHOD"] == "DELETE"
    if is_silent:  # as s3fs is about the keys of a folder
        monkeypatch.setattr("s3fs.S3FileSystem._rm_file", lambda *_, **__: asyncio.sleep(0))
    trainer.fit(["resume=run", "train.max_steps=8"])
    assert "Allow deleting there" in capsys.readouterr().out and listed(store)[-1] == "step_00000008.pt"


@pytest.fixture
def ftp_url(tmp_path):
    pytest.importorskip("pyftpdlib")
    from pyftpdlib import authorizers, handlers, servers

    (home := tmp_path / "ftp").mkdir()
    (users := authorizers.DummyAuthorizer()).add_user("ada", "secret", str(home), "elradfmwMT")
    server = servers.FTPServer(("127.0.0.1", 0), type("Handler", (handlers.FTPHandler,), {"authorizer": users}))
    (process := multiprocessing.get_context("fork").Process(target=server.serve_forever)).start()  # it changes folder
    yield f"ftp://ada:secret@127.0.0.1:{server.address[1]}/run", home / "run"
    process.kill()
    server.close_all()


def test_a_store_that_cannot_copy_gets_each_new_best(ftp_url, capsys):
    url, there = ftp_url
    for steps in (4, 8, 12):
        again = ["resume=auto", f"train.max_steps={steps}", "scheduler=constant", f"checkpoint.mirror={url}"]
        assert fit("run", *again)["best"]["step"] == steps
        assert (there / "checkpoints/best.pt").read_bytes() == Path("run/checkpoints/best.pt").read_bytes()
    assert "Warning" not in capsys.readouterr().out and not list(there.glob("checkpoints/*.next"))
    torch.testing.assert_close(trainer.load(url).state_dict(), checkpoint("run")["model"], rtol=0, atol=0)


def resume_without_locks(url):
    filelock.FileLock = lambda *_, **__: filelock.SoftFileLock(f"lock{os.getpid()}.{time.monotonic()}")
    trainer.fit([f"resume={url}", "hydra.run.dir=found", "train.max_steps=8"])


@pytest.mark.slow
def test_a_launchers_ranks_download_a_run_once_where_no_lock_reaches_the_others(store):
    fit("lost", "train.max_steps=4", f"checkpoint.mirror={store.url}")
    fetched = []
    store.refuses = lambda request: request["REQUEST_METHOD"] == "GET" and fetched.append(request["PATH_INFO"])
    launcher = [*TORCHRUN, "--nproc-per-node=3", "--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    code = f"import runpy; runpy.run_path({__file__!r})['resume_without_locks']({store.url!r})"
    process = Forked([*launcher, "--no-python", sys.executable, "-c", code], LOOPBACK | store.env)
    assert process.wait(timeout=200) == 0, process.shown()
    assert summary("found")["step"] == 8 and sum(path.endswith("step_00000004.pt") for path in fetched) == 1
