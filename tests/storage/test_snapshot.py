from pathlib import Path

import pytest
import toys
from helpers import column, fit, lines

import trainer
from trainer import UsageError


class Remembering(toys.Net):
    def __init__(self, note=Path("a/b"), **keys):
        super().__init__(**keys)
        self.note = object() if note == "an object" else note

    def get_extra_state(self):
        return {"note": self.note}

    def set_extra_state(self, state):
        self.note = state["note"]


class Keeping:
    """From step `spoils_at` on, its state has a part that cannot be saved."""

    def __init__(self, spoils_at=None):
        self.spoils_at, self.state = spoils_at, {"calls": 0, "files": {Path("a"): {Path("b")}}, "handle": None}

    def after_update(self, run):
        self.state["calls"] += 1
        self.state["handle"] = object() if run.step == self.spoils_at else self.state["handle"]
        run.log({"calls": self.state["calls"], "has_files": self.state["files"] == {Path("a"): {Path("b")}}})

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


@pytest.mark.parametrize("spoils_at", ["null", 1])
def test_paths_are_saved_and_what_appears_later_and_cannot_be_costs_nothing_else(spoils_at):
    own = [f"model._target_={__name__}.Remembering", f"hooks.a={{_target_:{__name__}.Keeping,spoils_at:{spoils_at}}}"]
    fit("unbroken", *own)
    fit("run", *own, "train.time_limit=1e-6")
    trainer.fit(["resume=run"])
    assert lines("run") == lines("unbroken") and column("run", "calls")[-1] == 12 and all(column("run", "has_files"))
    assert trainer.load("run").note == Path("a/b")


def test_a_state_that_cannot_be_saved_is_refused_before_the_first_update():
    with pytest.raises(UsageError, match=r"cannot hold model\._extra_state\.note \(a object\)"):
        fit("run", f"model._target_={__name__}.Remembering", "+model.note='an object'")
    assert not Path("run").exists()
