"""The HTML page, opened from disk in headless Chromium. One browser opens all the pages, each in a frame."""

import html
import json
import os
import re
import shutil
import subprocess

import pytest
from report_runs import write_run, write_seeds

from trainer.cli.report import main

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
pytestmark = [pytest.mark.slow, pytest.mark.skipif(not CHROMIUM, reason="needs chromium on PATH")]

WATCH = """<script>
const faults = [];
addEventListener("error", (event) => faults.push(event.message));
addEventListener("unhandledrejection", (event) => faults.push(String(event.reason)));
addEventListener("securitypolicyviolation", (event) => faults.push(event.blockedURI));
const all = (selector) => [...document.querySelectorAll(selector)];
const texts = (selector) => all(selector).map((node) => node.textContent);
</script>"""
COLLECT = """<!doctype html><script>
const seen = {};
addEventListener("message", ({ data }) => {
  document.documentElement.dataset.probe = JSON.stringify(Object.assign(seen, JSON.parse(data)));
});
</script>"""
ODD = '</script><!--<a href="x">a</a><b>%{x}&lt;{{7*7}}'


def probed(root, script):
    """The page of the runs in `root`, which sends its parent what the body of an async function returns."""
    assert main([str(root), "--out", str(root / "report.html")]) == 0
    probe = f"""<script>addEventListener("load", async () => {{
        const result = await (async () => {{ {script} }})().catch((error) => faults.push(String(error)));
        parent.postMessage(JSON.stringify({{ {root.name}: {{ result, faults }} }}), "*");
    }});</script>"""
    page = (root / "report.html").read_text("utf-8").replace("</head>", WATCH + "</head>", 1)
    (root / "probed.html").write_text(page + probe, "utf-8")
    return f'<iframe src="{root.name}/probed.html" width="1280" height="290"></iframe>'


@pytest.fixture(scope="module")
def pages(tmp_path_factory):
    root = tmp_path_factory.mktemp("pages")
    frames = [probed(root / make.__name__, make(root / make.__name__)) for make in (sweep, lengths, odd_names, nothing)]
    (root / "frames.html").write_text(COLLECT + "".join(frames))
    command = [CHROMIUM, "--headless", "--disable-gpu", "--no-first-run", "--window-size=1280,900"]
    command += [f"--disable-{name}" for name in ("quic", "background-networking", "component-update", "sync")]
    command += [f"--user-data-dir={root / '.profile'}", "--virtual-time-budget=5000", "--dump-dom"]
    command += ["--no-sandbox"] if os.geteuid() == 0 else []
    done = subprocess.run([*command, (root / "frames.html").as_uri()], capture_output=True, timeout=180)
    found = re.search(r'<html[^>]* data-probe="([^"]*)"', done.stdout.decode())
    assert found, done.stderr.decode()
    return json.loads(html.unescape(found[1]))


def result(page):
    """No page may raise or fetch anything."""
    assert page["faults"] == []
    return page["result"]


def sweep(root):
    for lr, loss in [(0.001, 2.0), (0.01, 1.0), (0.1, 3.0)]:
        write_seeds(root, [loss, loss + 0.02], lr=lr, optimizer="gmuon")
        write_seeds(root, [loss + 0.5, loss + 0.52 if lr < 0.1 else None], lr=lr)
    return """
        const chart = (id) => document.getElementById(id);
        const lines = () => all("#metric-steps .js-line").length;
        const seen = {
            headline: texts("h1")[0],
            drawn: all(".chart:has(.point, .js-line)").map((node) => node.id),
            rates: chart("rate-chart").data.filter((trace) => trace.name).map((t) => [t.name, t.x, t.y]),
            failedAt: chart("rate-chart").data.filter((trace) => trace.yaxis).flatMap((trace) => trace.x),
            lines: [lines()],
        };
        chart("all").click();
        seen.lines.push(lines());
        all("input[data-setting]")[0].click();
        seen.lines.push(lines());
        chart("late").click();
        chart("log").click();
        const timed = chart("metric-seconds");
        seen.late = [timed.data.at(-1).x, timed.data.at(-1).y, timed.layout.yaxis.type];
        all("#ranking th button").find((button) => button.textContent === "optimizer.lr").click();
        seen.sorted = texts("#ranking td:nth-child(4)");
        return seen;
        """


def test_charts_show_the_runs_and_follow_the_controls(pages):
    assert result(pages["sweep"]) == {
        "headline": "gmuon beats adamw by 0.500 (0.500 to 0.500).",
        "drawn": [
            "ranking-chart",
            "rate-chart",
            "speedup-chart",
            "metric-steps",
            "metric-seconds",
            "loss-steps",
            "loss-seconds",
            "lr-steps",
        ],
        "rates": [
            ["gmuon", [0.001, 0.01, 0.1], pytest.approx([2.01, 1.01, 3.01])],
            ["adamw", [0.001, 0.01], pytest.approx([2.51, 1.51])],
        ],
        "failedAt": [0.1],
        "lines": [11, 0, 2],
        "late": [[25, 30, 35, 40, 45, 50], [1.5, 1.4, 1.3, 1.2, 1.1, 1.0], "log"],
        "sorted": ["0.001", "0.001", "0.01", "0.01", "0.1", "0.1"],
    }


def lengths(root):
    for steps, loss in [(100, 3.0), (200, 2.0), (400, 1.0)]:
        write_seeds(root, [loss, loss], steps=steps)
        write_seeds(root, [loss - 1, loss - 1], steps=steps, optimizer="gmuon")
    return """
        const traces = (id) => document.getElementById(id).data.map((trace) => [trace.name, trace.x]);
        const cells = texts("#candidates td").slice(0, 7);
        return { bars: traces("speedup-chart"), lines: traces("length-chart"), cells };
        """


def test_the_speed_up_is_drawn_with_the_runs_that_it_comes_from(pages):
    assert result(pages["lengths"]) == {
        "bars": [["in updates", [2, 1]], ["in seconds", [2, 1]]],
        "lines": [["gmuon", [100, 200, 400]], ["adamw", [100, 200, 400]]],
        "cells": ["gmuon", "train.max_steps=400", "0.0000 ± 0.0000", "", "2.00× (2.00 to 2.00)", "2.00×", "best"],
    }


def odd_names(root):
    write_run(root / "<img src=x>", 1.0, config={"choices.optimizer": ODD, "optimizer.<i>": "<u>"})
    write_run(root / "b", 2.0, config={"choices.optimizer": ODD}, lr=0.1)
    write_run(root / "d", 3.0)
    write_run(root / "c", 2.0, lr=0.5, status="failed", summary={"error": ODD})
    return """
        const curveNumber = all("#metric-steps")[0].data.length - 1;
        Plotly.Fx.hover("metric-steps", [{ curveNumber, pointNumber: 3 }]);
        const places = ["h1", ".cautions", "#candidates", "#speedup-chart .ytick", "#ranking", "#runs", "#key"];
        places.push("#rate-chart .legendtext", ".hovertext");
        await new Promise((resolve) => setTimeout(resolve, 200));
        return {
            markup: all("main :is(a, b, i, u, img, script):not(.modebar *)").length,
            verbatim: places.map((place) => texts(place)[0]),
            tick: texts("#ranking-chart .ytick")[0],
        };
        """


def test_odd_names_stay_text(pages):
    seen = result(pages["odd_names"])
    assert seen["markup"] == 0 and seen["tick"].startswith(ODD[:30])
    assert [text for text in seen["verbatim"] if ODD[:37] not in text] == []
    assert ODD in seen["verbatim"][1] and "run <img src=x>" in seen["verbatim"][-1]


def nothing(root):
    root.mkdir()
    (root / "summary.json").write_text('{"status": "failed", "error": "No such data"}')
    return 'return texts("h1, #runs");'


def test_a_page_with_nothing_to_draw(pages):
    headline, runs = result(pages["nothing"])
    assert headline == "No winner: every run failed." and "No such data" in runs
