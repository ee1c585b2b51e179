"""The tests behind a verdict, against SciPy and by simulation, and the question that the report reads from a grid."""

import math
import re
from pathlib import Path

import numpy as np
import pytest
from report_runs import run_report, write_run, write_seeds
from scipy import stats

from trainer.report import intervals
from trainer.report.candidates import hold_contest
from trainer.report.criterion import Criterion
from trainer.report.forecast import is_steepening
from trainer.report.ranking import Comparison
from trainer.report.rows import RankedSetting, Standing
from trainer.report.runs import Run
from trainer.report.settings import Setting
from trainer.report.speedup import Point, from_lengths
from trainer.report.text import with_range
from trainer.report.verdict import judge


def by_seed(values, first=0):
    return {str(seed): float(value) for seed, value in enumerate(values, first)}


@pytest.mark.parametrize("count", [2, 3, 5, 30, 1000])
def test_gaps_agree_with_scipy(count):
    a, b = np.random.default_rng(count).normal([[0.3], [0]], [[1], [3]], (2, count))
    paired, apart = intervals.gap(by_seed(a), by_seed(b)), intervals.gap(by_seed(a), by_seed(b, count))
    for ours, theirs in ((paired, stats.ttest_rel(a, b)), (apart, stats.ttest_ind(a, b, equal_var=False))):
        assert ours.interval == pytest.approx(tuple(theirs.confidence_interval()), rel=1e-4)
        assert ours.p_value == pytest.approx(theirs.pvalue, abs=1e-5)
    assert (paired.pairs, apart.pairs) == (count, 0)


def test_holm_steps_down_and_stops_at_the_first_miss():
    assert intervals.holm([0.04, 0.016, 0.024]) == [True, True, True]
    assert intervals.holm([0.03, 0.01, 0.026]) == [False, True, False]
    assert intervals.holm([math.nan, 0.02]) == [False, True]


def simulated(losses):
    """The verdict on a grid whose final losses are given by candidate, rate and seed."""
    rows = []
    for candidate, rate in np.ndindex(losses.shape[:2]):
        config = {"choices.optimizer": f"o{candidate}", "optimizer.lr": rate + 1}
        values = enumerate(losses[candidate, rate].tolist())
        runs = [Run(Path(), {"seed": seed}, {}, {}, [], value=value, status="finished") for seed, value in values]
        rows.append(RankedSetting(Setting(config, runs, shown=config), Standing.BEHIND))
    runs, keys, objective = [run for row in rows for run in row.setting.runs], list(config), Criterion("loss", "min")
    rows.sort(key=lambda row: row.setting.mean)
    for rank, row in enumerate(rows, 1):
        row.rank = rank
    return judge(Comparison(objective, runs, keys, rows, hold_contest(rows, runs, keys, objective, None), None))


def noise(random, *shape):
    """Most of it comes from the seed, and is shared by all settings."""
    return random.normal(0, 1, shape) + random.normal(0, 10, shape[-1])


@pytest.mark.parametrize(
    ("candidates", "rates", "seeds", "trials", "least"), [(2, 1, 3, 2000, 0.035), (2, 3, 3, 600, 0), (5, 1, 4, 400, 0)]
)
def test_between_equal_candidates_a_winner_is_named_one_time_in_twenty(candidates, rates, seeds, trials, least):
    random = np.random.default_rng(0)
    named = sum(simulated(noise(random, candidates, rates, seeds)).winner is not None for _ in range(trials))
    # Two candidates of one setting each are at exactly 5%, so the count has room for its own noise.
    assert least * trials <= named <= (stats.binom.ppf(0.99, trials, 0.05) if least else 0.05 * trials)


def test_a_gap_smaller_than_the_spread_of_seeds_is_found():
    random = np.random.default_rng(0)
    winners = [simulated(noise(random, 2, 1, 3) + np.array([8, 0])[:, None, None]).winner for _ in range(100)]
    assert sum(winner is not None and winner.name == "o1" for winner in winners) > 90


@pytest.mark.parametrize("seeds", [2, 3, 8])
def test_intervals_cover_as_they_claim(seeds):
    draws = np.random.default_rng(seeds).normal(size=(3, 3000, seeds))
    first, second = 10 * draws[0] + draws[1] + 0.7, 10 * draws[0] + 3 * draws[2]
    gaps = [intervals.gap(by_seed(a), by_seed(b)).interval for a, b in zip(first, second, strict=True)]
    assert np.mean([low < 0.7 < high for low, high in gaps]) == pytest.approx(0.95, abs=0.012)
    covered = [abs(np.mean(values) - 0.7) < intervals.margin(values) for values in first.tolist()]
    assert np.mean(covered) == pytest.approx(0.95, abs=0.012)


@pytest.mark.parametrize(
    ("mean", "margin", "text"),
    [
        (0.11, 0.02, "0.11 (0.09 to 0.13)"),
        (0.11, 0.1096, "0.1100 (0.0004 to 0.2196)"),
        (420, 30, "420 (390 to 450)"),
        (0, 0, "0 (0 to 0)"),
        (2e-9, 1e-9, "2e-09 (1e-09 to 3e-09)"),
    ],
)
def test_a_gap_shows_the_digits_that_matter(mean, margin, text):
    assert with_range(intervals.Gap(mean, margin)) == text


@pytest.mark.parametrize(
    ("factor", "expected", "bound"),
    [(1.5, 1.5, None), (3, 3, None), (0.3, 0.3, None), (5, 4, "more than"), (0.1, 0.25, "less than")],
)
def test_a_known_speed_up_is_found_and_never_extrapolated(factor, expected, bound):
    baseline = [Point(n, n / 10, 9 - math.log(n)) for n in (100, 200, 400)]
    own = [Point(n, n / 5, 9 - math.log(factor * n)) for n in (100, 200, 400)]
    found = from_lengths(baseline, own, own[1].cost)
    assert (found.updates, found.seconds, found.bound) == (pytest.approx(expected), pytest.approx(expected / 2), bound)


def test_a_baseline_that_overfits_is_timed_to_where_it_first_got_there():
    baseline = [Point(100, 1, 3.0), Point(400, 4, 1.0), Point(1600, 16, 2.0)]
    assert from_lengths(baseline, [Point(100, 1, 2.0)], 2.0).updates == pytest.approx(2)


def test_two_rates_that_tie_do_not_hide_which_optimizer_won(tmp_path, capsys):
    seeds = np.array([0.0, 0.3, 0.6])
    for optimizer, lr, losses in [
        ("adamw", 0.01, [2.102, 2.11, 2.118]),
        ("adamw", 0.02, [2.5, 2.5, 2.5]),
        ("gmuon", 0.01, [2.01, 1.99, 2.003]),
        ("gmuon", 0.02, [2.0, 2.0, 2.0]),
    ]:
        write_seeds(tmp_path, (seeds + losses).tolist(), optimizer=optimizer, lr=lr)
    report = run_report(tmp_path, capsys)
    assert report.text.startswith("gmuon beats adamw by 0.11 (0.09 to 0.13). At lr=0.02 it ends at val/loss 2.3000")
    assert "come from the seeds that chose the values" in report.text and "speed-up over adamw is rough" in report.text
    assert [row["standing"] for row in report.rows] == ["best", "within noise", "behind", "behind"]


@pytest.mark.parametrize(
    ("key", "optimizers", "headline"),
    [
        ("model.depth", ["adamw"], "depth=2 beats depth=1 by"),
        ("optimizer.weight_decay", ["adamw"], "weight_decay=2 beats weight_decay=1 by"),
        ("optimizer.weight_decay", ["gmuon", "adamw"], "gmuon beats adamw by"),
        ("model.depth", ["gmuon", "adamw"], "gmuon depth=2 beats adamw depth=2 by 0.1"),
    ],
)
def test_which_keys_of_a_grid_are_the_candidates(tmp_path, capsys, key, optimizers, headline):
    for index, value, lr in np.ndindex(len(optimizers), 2, 2):
        loss = 3 + index / 10 - value + lr / 1000
        write_seeds(tmp_path, [loss, loss + 1], optimizer=optimizers[index], lr=lr + 1, config={key: value + 1})
    assert run_report(tmp_path, capsys).text.startswith(headline)


def test_candidates_meet_at_their_longest_common_length(tmp_path, capsys):
    for steps, loss in [(100, 3.0), (200, 2.0), (400, 1.0)]:
        write_seeds(tmp_path, [loss, loss + 0.2], steps=steps)
    write_seeds(tmp_path, [2.5, 2.7], steps=100, optimizer="gmuon")
    text = run_report(tmp_path, capsys).text
    assert text.startswith("gmuon beats adamw by 0.500")
    assert re.search(r"is 1.41× \(.*\) in updates and 1.41× in s", text)
    assert "!" not in text and "seeds that chose" not in text


def test_holm_decides_between_several_rivals(tmp_path, capsys):
    write_seeds(tmp_path, [1.0, 1.0, 1.0])
    for depth in (1, 2):
        write_seeds(tmp_path, [1.065, 1.1, 1.135], config={"model.depth": depth})  # p = 0.038
    report = run_report(tmp_path, capsys)
    assert report.text.startswith("No clear winner") and "Holm" in report.text
    assert [row["standing"] for row in report.rows] == ["best", "within noise", "within noise"]


def test_a_higher_metric_and_seeds_that_are_not_shared(tmp_path, capsys):
    for seed, loss in enumerate([1.0, 1.1, 1.2, 3.0, 3.1, 3.2]):
        write_run(tmp_path / str(seed), loss, seed=seed, optimizer="adamw" if seed < 3 else "gmuon")
    text = run_report(tmp_path, capsys, "--mode", "max").text
    assert text.startswith("gmuon beats adamw by 2.0 (1.8 to 2.2).") and "too few seeds with adamw" in text


def test_rungs_that_bend_down_fix_no_law():
    flops, target = [3e8, 1.3e9, 3.4e9], 1e11
    assert is_steepening(flops, [2.198, 1.918, 1.624], target, lowest=1.17)  # the first rung is near chance
    on_a_law = [1 + 50 * size**-0.2 for size in flops]
    assert not is_steepening(flops, on_a_law, target, lowest=1.17)
