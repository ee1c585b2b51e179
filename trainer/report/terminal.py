"""The verdict, the ranked table and the cautions, in the terminal."""

from rich import box
from rich.console import Console, Group, RenderableType
from rich.table import Column, Table
from rich.text import Text

from trainer.report.cautions import Caution
from trainer.report.cells import cells, legend
from trainer.report.ranking import Comparison, Standing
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
    parts.append(_table(comparison, top, wide=console.width >= 110))
    if len(comparison.rows) > top:
        rest = counted(len(comparison.rows) - top, "more setting")
        parts.append(Text(f"… and {rest}: see the page or the CSV, or raise --top."))
    parts += ["", Text(f"{census(comparison)}. {legend(comparison)}", "dim")]
    console.print(Group(*parts))
    if console.is_terminal and len(console.render_lines(Group(*parts))) + 2 > console.height:
        console.print(headline)  # It has scrolled out of sight.


def _table(comparison: Comparison, top: int, wide: bool) -> Table:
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
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 1 if wide else 0, 0, 0))
    for key, header in headers.items():
        wraps = key in ("label", "test", "note")
        justify = "left" if wraps or key == "mean" else "right"
        table.add_column(Text(header), justify=justify, no_wrap=not wraps, overflow="fold")  # type: ignore[arg-type]
    for row, text in zip(rows, texts, strict=True):
        table.add_row(*(Text(text[key]) for key in headers), style=_STYLES.get(row.standing))
    return table
