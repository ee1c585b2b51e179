from pathlib import Path

import pytest
import torch
import toys
from helpers import POINTS, column, fit

import trainer
from trainer import UsageError

CLASSES = [*POINTS, "task=classification"]


class Flipped(toys.Points):
    def __init__(self, path, **keys):
        super().__init__(**keys)
        if Path(path).read_text() == "flipped":  # but not the four samples that are evenly spaced
            self.y[1:-1:3] = (self.y[1:-1:3] + 1) % 3


class FlippedStream(torch.utils.data.IterableDataset):
    def __init__(self, **keys):
        self.points = Flipped(**keys)

    def __iter__(self):
        return (self.points[i] for i in range(len(self.points)))


@pytest.mark.parametrize(("key", "kind"), [("train", "Flipped"), ("val", "Flipped"), ("train", "FlippedStream")])
def test_a_resume_follows_data_that_has_moved_and_refuses_data_that_has_changed(key, kind):
    for name, content in (("first", "plain"), ("moved", "plain"), ("other", "flipped")):
        Path(name).write_text(content)
    node = f"data.{key}={{_target_:{__name__}.{kind},path:first,size:2998,regression:false,as_dict:false}}"
    own = [node, "train.time_limit=1e-6"]
    fit("run", *CLASSES, *own)
    with pytest.raises(UsageError, match=rf"the samples of data\.{key} have changed"):
        trainer.fit(["resume=run", f"data.{key}.path=other"])
    assert trainer.fit(["resume=run", f"data.{key}.path=moved", own[1]])["step"] == 2


def test_a_stream_is_replayed_for_another_reader_and_refused_where_that_gives_another_order():
    fit("unbroken", "data=stream")
    fit("run", "data=stream", "hooks.a={_target_:research.At,step:6,action:stop}")
    with pytest.raises(UsageError, match=r"Keep hardware\.workers=0"):
        trainer.fit(["resume=run", "hardware.workers=2"])
    trainer.fit(["resume=run", "hardware.workers=1", "hooks.a=null"])
    assert column("run", "train/loss") == column("unbroken", "train/loss")
