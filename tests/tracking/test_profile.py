"""`profile=true`: its table and its trace."""

import json
import re
import time
from pathlib import Path

import pytest
import torch
from helpers import POINTS, assert_same_run, command, fit, hook
from torch.optim.optimizer import register_optimizer_step_pre_hook

import trainer

PAUSE = 0.1


def table(shown):
    return {part: float(ms) for part, ms in re.findall(r"^  (\w+) +([\d.]+) ms", shown, re.MULTILINE)}


def spans(trace, name):
    events = json.loads(Path(trace).read_text())["traceEvents"]
    return [event for event in events if event.get("name") == name and event["ph"] == "X"]


@pytest.mark.parametrize("slow", ["data", "forward", "backward", "optimizer"])
def test_a_pause_shows_in_its_own_part(slow, capsys, monkeypatch):
    clock = [0.0]  # moves only when it is told to, so the table is exact
    monkeypatch.setattr(time, "perf_counter", lambda: clock[0])

    def pause(part):
        clock[0] += PAUSE * (part == slow)

    class Samples(torch.utils.data.Dataset):
        def __len__(self):
            return 64

        def __getitem__(self, index):
            pause("data")
            return torch.ones(5), index % 3

    class Model(torch.nn.Linear):
        def forward(self, x):
            pause("forward")
            if (logits := super().forward(x)).requires_grad:
                logits.register_hook(lambda _: pause("backward"))
            return logits

    with register_optimizer_step_pre_hook(lambda *_: pause("optimizer")):
        keys = ["profile=true", "train.effective_batch_size=8", "train.batch_size=4"]
        fit("run", *keys, "train.max_steps=12", model=Model(5, 3), train_data=Samples())
    pauses = {"data": 8, "forward": 2, "backward": 2, "optimizer": 1}[slow]
    expected = dict.fromkeys(["data", "forward", "backward", "exchange", "optimizer"], 0.0)
    assert table(capsys.readouterr().out) == expected | dict.fromkeys([slow, "update"], 1000 * PAUSE * pauses)
    assert len(spans("run/profile/rank_0.json", "update")) == 5
    assert len(spans("run/profile/rank_0.json", "forward")) == 10
    assert spans("run/profile/rank_0.json", "aten::linear")


@pytest.mark.parametrize("hardware", ["ddp_cpu", "fsdp_cpu"])
def test_ranks_write_a_trace_each_and_train_as_without_a_profile(hardware, capfd):
    keys = [*POINTS, f"hardware={hardware}", "optimizer=gmuon", "train.max_steps=4"]
    fit("plain", *keys)
    fit("profiled", *keys, "profile=true")
    assert_same_run("plain", "profiled")
    assert not Path("plain/profile").exists()
    assert [len(spans(f"profiled/profile/rank_{rank}.json", "exchange")) for rank in (0, 1)] == [2, 2]
    assert table(capfd.readouterr().out)["exchange"] > 0


def test_a_profile_belongs_to_one_command(capsys):
    stop = hook("stop", "At", step=6, action="SIGTERM")
    assert command("hydra.run.dir=run", "train.max_steps=12", "profile=true", stop) == 143
    trainer.fit(["resume=run"])
    assert not Path("run/profile").exists()
    trainer.fit(["resume=run", "train.max_steps=13", "profile=true"])
    assert "Profile of 1 update\n" in capsys.readouterr().out
