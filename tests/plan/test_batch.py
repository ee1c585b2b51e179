from pathlib import Path

import pytest
import research
import toys
from helpers import fit
from research import Backboned

from trainer.config.compose import Composer
from trainer.config.resolve import resolve


@pytest.mark.parametrize("data", [toys.Points(36), research.PointStream(size=36)])
def test_a_short_last_batch_takes_the_fewest_passes(data):
    model, sizes = Backboned(), []
    model.register_forward_pre_hook(
        lambda model, inputs: sizes.append(len(inputs[0])) if toys.is_training(model) else None
    )
    split = ["train.effective_batch_size=32", "train.batch_size=8", "train.drop_last=false", "train.max_steps=2"]
    fit("run", *split, model=model, train_data=data)
    assert sizes == [8, 8, 8, 8, 4]


@pytest.mark.parametrize("typed", ["train.batch_size=3", "train.grad_accum=7"])
@pytest.mark.parametrize("file", ["experiment/mine", "recipe/mine", "data/mine", "config"])
def test_an_effective_batch_that_any_file_states_stays(file, typed):
    start = "defaults: [trainer_defaults, _self_]" if file == "config" else "# @package _global_"
    data = "data: {train: {_target_: toys.Tokens}}" if file == "data/mine" else ""
    (path := Path(f"conf/{file}.yaml")).parent.mkdir(parents=True)
    path.write_text(f"{start}\ntrain: {{effective_batch_size: 21}}\n{data}")
    words = [*([] if file == "config" else [file.replace("/", "=")]), typed]
    composer = Composer("conf")
    assert resolve(composer.request(words))[0].train.effective_batch_size == 21
    assert resolve(Composer().request([typed]))[0].train.effective_batch_size is None
