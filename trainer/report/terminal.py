"""The verdict, the ranked table and the cautions, in the terminal."""

from rich import box
from rich.console import Console, Group, RenderableType
from rich.table import Column, Table
from rich.text import Text

from trainer.report.cautions import Caution
from trainer.report.cells import candidate_cells, candidates_legend, cells, ladder_cells, ladder_headers, legend
from trainer.report.ranking import Comparison
from trainer.report.rows import Standing
from trainer.report.text import counted, printable
from trainer.report.verdict import Verdict, census

_TONES = {"clear": "bold green", "unsure": "bold yellow", "none": "bold red"}
_STYLES = {
    Standing.BEST: "bold",
    Standing.FAILED: "red",
    Standing.UNFINISHED: "yellow",
    Standing.APART: "dim",
}


def show(console: Console, comparison: Comparison, verdict: Verdict, cautions: list[Caution], top: int) -> None:
    # Everything goes in as Text, which rich does not search for markup.
    headline = Text(verdict.headline, _TONES[verdict.tone])
    doubts = Table.grid(Column(style="bold yellow"), Column(overflow="fold"), padding=(0, 1))
    for caution in cautions:
        doubts.add_row("!", Text.assemble((f"{caution.title}. ", "bold"), caution.text))
    parts: list[RenderableType] = [headline, Text(verdict.details), ""]
    parts += [doubts, ""] if cautions else []
    wide, notes = console.width >= 110, [f"{census(comparison)}."]
    if comparison.contest.has_candidates and comparison.contest.ranked:
        parts += [_candidates(comparison, top, wide), ""]
        notes.append(candidates_legend(comparison))
    if ladder := comparison.ladder:
        texts = ladder_cells(ladder)
        standings = [Standing.BEST if text["gap"] == "best" else Standing.BEHIND for text in texts]
        parts += [_table(ladder_headers(comparison), texts, standings, wide, {"size", "name", "mean", "gap"}), ""]
    if not (comparison.trials and comparison.contest.ranked):  # A comparison's extra rows are left to the page.
        parts.append(_settings(comparison, top, wide))
        if len(comparison.rows) > top:
            rest = counted(len(comparison.rows) - top, "more setting")
            parts.append(Text(f"… and {rest}: see the page or the CSV, or raise --top."))
        parts.append("")
        notes.append(legend(comparison))
    parts.append(Text(" ".join(notes), "dim"))
    console.print(Group(*parts))
    if ladder and ladder.leader in ladder.forecasts and ladder.leader:
        console.print(Text(f"\nTo start the forecast run:\n  {ladder.command(ladder.leader)}"), soft_wrap=True)
    if console.is_terminal and len(console.render_lines(Group(*parts))) + 2 > console.height:
        console.print(headline)  # It has scrolled out of sight.


def _candidates(comparison: Comparison, top: int, wide: bool) -> Table:
    candidates = comparison.contest.in_order[:top]
    texts = [candidate_cells(candidate) for candidate in candidates]
    if not wide:  # The gap's interval says more than the mean's.
        texts = [text | {"mean": text["mean"].partition(" ")[0]} for text in texts]
    headers = {"name": "candidate", "tuned": "at", "mean": comparison.objective.name, "gap": "behind the best by"}
    headers |= {"updates": "speed-up:\nupdates", "seconds": "\nseconds", "note": ""}
    headers = {key: header for key, header in headers.items() if any(text[key] for text in texts)}
    return _table(headers, texts, [candidate.standing for candidate in candidates], wide, wrapping=set(headers))


def _settings(comparison: Comparison, top: int, wide: bool) -> Table:
    rows = comparison.rows[:top]
    texts = [cells(row) | {"label": row.setting.label} for row in rows]
    for text in texts:
        text["mean"] = f"{text['mean']} {text['margin']}".strip()
    headers = {"rank": "#", "label": "setting", "mean": comparison.objective.name}
    if comparison.has_test:
        headers["test"] = printable(comparison.objective.test_metric)
    headers["seeds"] = "seeds"
    if wide:
        headers |= {"updates": "updates", "seconds": "time"}
    headers |= {"updates_to_target": "updates\nto target", "seconds_to_target": "time to\ntarget", "note": ""}
    return _table(headers, texts, [row.standing for row in rows], wide, wrapping={"label", "test", "note"})


def _table(
    headers: dict[str, str], texts: list[dict[str, str]], standings: list[Standing], wide: bool, wrapping: set[str]
) -> Table:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 1 if wide else 0, 0, 0))
    for key, header in headers.items():
        justify = "left" if key in wrapping or key == "mean" else "right"
        table.add_column(Text(header), justify=justify, no_wrap=key not in wrapping, overflow="fold")  # type: ignore[arg-type]
    for standing, text in zip(standings, texts, strict=True):
        table.add_row(*(Text(text[key]) for key in headers), style=_STYLES.get(standing))
    return table
