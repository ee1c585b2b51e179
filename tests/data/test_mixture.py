"""data=mixture: the shares, each source's own epochs, and what the run says of them."""

import math

import numpy as np
import pytest
import torch
from helpers import column, fit
from hypothesis import given, settings
from hypothesis import strategies as st
from toys import Stream, Tokens

from trainer.data.mixture import mixture
from trainer.data.text import text
from trainer.errors import UsageError
from trainer.loading.mixture_order import MixtureOrder, Share

SHARES = [Share("a", 5, 0, 70), Share("b", 2, 70, 7), Share("c", 0.5, 77, 100_000)]


def taken(shares, samples, batch=100, seed=0):
    order = MixtureOrder(shares, batch, seed)
    return np.concatenate([order.batch(position)[0] for position in range(math.ceil(samples / batch))])[:samples]


@settings(derandomize=True, max_examples=25, deadline=None, database=None)
@given(st.lists(st.floats(1e-3, 1e3), min_size=1, max_size=9))
def test_the_shares_hold_in_every_stretch(weights):
    owners = taken([Share(str(i), weight, 999 * i, 999) for i, weight in enumerate(weights)], 10_000) // 999
    for i, weight in enumerate(weights):
        surplus = np.cumsum([0, *((owners == i) - weight / sum(weights))])
        assert surplus.max() - surplus.min() <= math.ceil(math.log2(len(weights))) + 1e-6  # of the worst stretch


def test_each_source_goes_through_its_own_shuffled_epochs_whatever_the_others_are():
    indices = taken(SHARES, 21_000)
    epochs = indices[indices < 70].reshape(-1, 70)
    assert (np.sort(epochs) == np.arange(70)).all() and len(np.unique(epochs, axis=0)) == len(epochs) == 200
    assert len(set(large := indices[indices >= 77])) == len(large) == 1400
    assert (taken(SHARES[:1], 14_000) == epochs.ravel()).all()
    assert (taken(SHARES, 21_000, batch=7) == indices).all() and (taken(SHARES, 21_000, seed=1) != indices).any()


def source(folder, letter, count, **keys):
    (folder / f"{letter}.txt").write_text(letter * count)
    return text(folder / f"{letter}.txt", **{"block_size": 4, "val_fraction": 0.2} | keys)


def test_a_batch_has_each_sources_own_rows_padded_to_the_longest(tmp_path):
    own = torch.utils.data.TensorDataset(torch.full((3, 2), 7), torch.full((3, 2), 8))
    datasets = {"a": source(tmp_path, "a", 102), "b": source(tmp_path, "b", 100, block_size=3), "c": own}
    splits = mixture({name: {"weight": 1, "dataset": dataset} for name, dataset in datasets.items()})
    inputs, targets = splits.train.batch(np.array([48, 0, 20, 19]), np.zeros(4, np.uint64))
    assert inputs.tolist() == [[7, 7, 0, 0], [97] * 4, [98, 98, 98, 0], [97] * 4]
    assert targets.tolist() == [[8, 8, -100, -100], [97] * 4, [98, 98, 98, -100], [97] * 4]
    assert splits.sizes == {"vocab_size": 256, "block_size": 4}


def test_a_run_says_how_often_it_sees_each_source_and_validates_in_the_shares(tmp_path, capsys):
    run = ["data=mixture", "model=mlp", "model.width=4", "train.max_steps=10", "resume=auto"]
    for letter, weight, count in (("a", 3, 205), ("b", 1, 805), ("c", 0, 105)):
        (tmp_path / letter).write_text(letter * count)
        keys = f"_target_:trainer.data.text.text,path:{tmp_path / letter},block_size:4,val_fraction:0.2"
        run.append(f"data.sources.{letter}={{weight:{weight},dataset:{{{keys}}}}}")
    fit("run", *run)
    plan = capsys.readouterr().out
    assert "a: 75%, its 40 samples seen 1.5 times" in plan and "b: 25%, its 160 samples seen 0.125 times" in plan
    whole, a, b, _ = (column("run", f"val/{name}loss")[-1] for name in ("", "a/", "b/", "c/"))
    assert whole == pytest.approx((10 * a + 3 * b) / 13)  # all ten held-out samples of a, and a third as many of b
    with pytest.raises(UsageError, match=r"changed data\.sources\.a\.weight"):
        fit("run", *run, "data.sources.a.weight=1", "train.max_steps=12")
    (tmp_path / "b").write_text("B" * 805)
    with pytest.raises(UsageError, match="has changed"):
        fit("run", *run, "train.max_steps=12")


@pytest.mark.parametrize(
    ("sources", "message"),
    [
        ({}, "needs a source"),
        ({"a": {"weight": 0, "dataset": Tokens()}}, "needs a source with a weight above 0"),
        ({"a": {"weight": -1, "dataset": Tokens()}}, "a.weight=-1"),
        ({"a": {"wieght": 1, "dataset": Tokens()}}, "Did you mean weight"),
        ({"a": {"weight": 1, "dataset": {"path": "a.txt"}}}, "with a _target_"),
        ({"a": {"weight": 1, "dataset": Stream()}}, "no stream"),
        ({"a": {"weight": 1, "dataset": Tokens(0)}}, "length above 0"),
    ],
)
def test_a_bad_source_is_named(sources, message):
    with pytest.raises(UsageError, match=message):
        mixture(sources)


def test_sources_whose_tokens_mean_different_things_are_refused(tmp_path):
    sources = {letter: {"weight": 1, "dataset": source(tmp_path, letter, 99, tokenizer="chars")} for letter in "ab"}
    with pytest.raises(UsageError, match=r"sources\.a and data\.sources\.b differ in alphabet"):
        mixture(sources)
