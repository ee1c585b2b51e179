"""The HTML page, opened from disk in headless Chromium."""

import html
import json
import os
import re
import shutil
import subprocess

import pytest
from report_runs import run_report, write_run, write_seeds

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
pytestmark = pytest.mark.skipif(not CHROMIUM, reason="needs chromium on PATH")

WATCH = """<script>
const faults = [];
addEventListener("error", (event) => faults.push(event.message));
addEventListener("unhandledrejection", (event) => faults.push(String(event.reason)));
addEventListener("securitypolicyviolation", (event) => faults.push(event.blockedURI));
const all = (selector) => [...document.querySelectorAll(selector)];
const texts = (selector) => all(selector).map((node) => node.textContent);
</script>"""


def in_browser(root, script):
    """What the body of an async function returns on the page, which must raise and fetch nothing."""
    probe = f"""<script>addEventListener("load", async () => {{
        const result = await (async () => {{ {script} }})().catch((error) => faults.push(String(error)));
        document.documentElement.dataset.probe = JSON.stringify({{ result, faults }});
    }});</script>"""
    page = (root / "report.html").read_text("utf-8").replace("</head>", WATCH + "</head>", 1)
    (root / "probed.html").write_text(page + probe, "utf-8")
    command = [CHROMIUM, "--headless", "--disable-gpu", "--no-first-run", "--window-size=1280,900"]
    command += [f"--disable-{name}" for name in ("quic", "background-networking", "component-update", "sync")]
    command += [f"--user-data-dir={root / '.profile'}", "--virtual-time-budget=5000", "--dump-dom"]
    command += ["--no-sandbox"] if os.geteuid() == 0 else []
    done = subprocess.run([*command, (root / "probed.html").as_uri()], capture_output=True, timeout=180)
    probed = re.search(r'<html[^>]* data-probe="([^"]*)"', done.stdout.decode())
    assert probed, done.stderr.decode()
    seen = json.loads(html.unescape(probed[1]))
    assert seen["faults"] == []
    return seen["result"]


def test_charts_show_the_runs_and_follow_the_controls(tmp_path, capsys):
    for lr, loss in [(0.001, 2.0), (0.01, 1.0), (0.1, 3.0)]:
        write_seeds(tmp_path, [loss, loss + 0.02], lr=lr, optimizer="gmuon")
        write_seeds(tmp_path, [loss + 0.5, loss + 0.52 if lr < 0.1 else None], lr=lr)
    run_report(tmp_path, capsys)
    seen = in_browser(
        tmp_path,
        """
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
        """,
    )
    assert seen == {
        "headline": "gmuon lr=0.01 wins, by more than seed noise.",
        "drawn": [
            "ranking-chart",
            "rate-chart",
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


def test_odd_names_stay_text(tmp_path, capsys):
    odd = '</script><!--<a href="x">a</a><b>%{x}&lt;{{7*7}}'
    write_run(tmp_path / "<img src=x>", 1.0, config={"choices.optimizer": odd, "model.<i>": "<u>"})
    write_run(tmp_path / "b", 2.0, config={"choices.optimizer": odd}, lr=0.1)
    write_run(tmp_path / "c", 2.0, lr=0.5, status="failed", summary={"error": odd})
    run_report(tmp_path, capsys)
    seen = in_browser(
        tmp_path,
        """
        const curveNumber = all("#metric-steps")[0].data.length - 1;
        Plotly.Fx.hover("metric-steps", [{ curveNumber, pointNumber: 3 }]);
        const places = ["h1", ".cautions", "#ranking", "#runs", "#key", ".legendtext", ".hovertext"];
        await new Promise((resolve) => setTimeout(resolve, 200));
        return {
            markup: all("main :is(a, b, i, u, img, script):not(.modebar *)").length,
            verbatim: places.map((place) => texts(place)[0]),
            tick: texts("#ranking-chart .ytick")[0],
        };
        """,
    )
    assert seen["markup"] == 0 and seen["tick"].startswith(odd[:30])
    assert [text for text in seen["verbatim"] if odd[:39] not in text] == []
    assert odd in seen["verbatim"][-2] and "run <img src=x>" in seen["verbatim"][-1]


def test_a_page_with_nothing_to_draw(tmp_path, capsys):
    (tmp_path / "summary.json").write_text('{"status": "failed", "error": "No such data"}')
    run_report(tmp_path, capsys)
    headline, runs = in_browser(tmp_path, 'return texts("h1, #runs");')
    assert headline == "No winner: every run failed." and "No such data" in runs
