"""Check this machine's GPUs: run the CUDA tests and the GPU benchmarks, and print a table for a bug report.

    python scripts/check_gpu.py    # needs the dev extra, and no network

It takes under twenty minutes: a stage that overruns its share is stopped and counts as failed. The exit status is 1 if
a stage failed; a slow benchmark is no failure. --device cpu tries the script itself, on small benchmarks and with a
few CPU tests beside the skipped CUDA ones.
"""

import argparse
import collections
import contextlib
import json
import os
import platform
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple
from xml.etree import ElementTree

import torch
from _bench import RESULTS_FILE, processor

ROOT = Path(__file__).resolve().parents[1]
GRACE_SECONDS = 5  # in which an interrupted pytest writes its results

# The files to collect, and pytest's -k.
GPU_TESTS = ["test_cuda*.py", "test_optim_*.py", "test_packing.py"], "test_cuda or on_a_gpu or cuda"
CPU_TESTS = [*GPU_TESTS[0], "test_context.py", "test_ranks.py"], f"{GPU_TESTS[1]} or noise or travel_in_16_bits"
JOBS = ["scripts/benchmark_gpu.py", "--no-peers"]
LAUNCHES = ["scripts/benchmark_launches.py"]
BENCHMARKS = {
    "cuda": {"launches": LAUNCHES, "jobs": JOBS},
    "cpu": {"jobs": [*JOBS, "gpt", "convnet"]},
}
TIME_SHARES = {"tests": 8, "launches": 1, "jobs": 10}  # what a stage leaves goes to the later ones


class Row(NamedTuple):
    check: str
    result: str
    detail: str = ""


def describe_machine(device: str) -> list[Row]:
    commit = subprocess.getoutput("git describe --always --dirty 2>/dev/null") or "no commit known"
    rows = [
        Row("hydra-trainer", commit, f"--device {device}"),
        Row("Python", platform.python_version(), platform.platform()),
        Row("torch", torch.__version__, f"CUDA {torch.version.cuda}, cuDNN {torch.backends.cudnn.version()}"),
        Row("processor", processor()),
    ]
    if device == "cuda":
        driver = subprocess.getoutput("nvidia-smi --query-gpu=driver_version --format=csv,noheader --id=0 2>/dev/null")
        nccl = ".".join(map(str, torch.cuda.nccl.version())) if torch.distributed.is_nccl_available() else "absent"
        rows.append(Row("driver", driver, f"NCCL {nccl}"))
        gpus = map(torch.cuda.get_device_properties, range(torch.cuda.device_count()))
        kinds = collections.Counter((gpu.name, gpu.total_memory, gpu.major, gpu.minor) for gpu in gpus)
        for (name, memory, major, minor), count in kinds.items():
            rows.append(Row("GPU", f"{count} × {name}", f"{memory / 2**30:.0f} GiB, capability {major}.{minor}"))
    return rows


def run_stage(name: str, words: list[str], seconds: float, folder: Path, read: Callable[[], list[Row]]) -> list[Row]:
    """Runs Python with `words`. Returns the rows that `read` finds afterwards, and one for the stage as a whole."""
    log, started, problem = folder / f"{name}.log", time.monotonic(), None
    print(f"{name}: at most {seconds:.0f} s, logged to {log}", file=sys.stderr, flush=True)
    paths = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    environment = os.environ | {"PYTHONPATH": paths, RESULTS_FILE: str(folder / f"{name}.jsonl")}
    with log.open("w") as output:
        process = subprocess.Popen(
            [sys.executable, *words], env=environment, stdout=output, stderr=output, start_new_session=True
        )
    try:
        process.wait(seconds - GRACE_SECONDS)
    except subprocess.TimeoutExpired:
        problem = "ran out of time; raise --minutes"
        process.send_signal(signal.SIGINT)
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(GRACE_SECONDS)
    finally:
        with contextlib.suppress(ProcessLookupError):  # its ranks too, or they would keep the GPU
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
    rows = read()
    if problem is None and (process.returncode or not rows):
        last_line = log.read_text(errors="replace").strip().rpartition("\n")[2]
        problem = f"exit status {process.returncode}: {last_line}"
    took = f"{time.monotonic() - started:.0f} s"
    return [*rows, Row(f"**{name}**", f"FAILED after {took}" if problem else f"done in {took}", problem or "")]


def run_tests(device: str, jobs: int, seconds: float, folder: Path) -> list[Row]:
    patterns, expression = GPU_TESTS if device == "cuda" else CPU_TESTS
    files = [str(path) for pattern in patterns for path in sorted(Path("tests").rglob(pattern))]
    results = folder / "tests.xml"
    words = ["-m", "pytest", *files, "-k", expression, "-n", str(jobs), f"--junit-xml={results}"]
    words += ["-p", "no:cacheprovider", "--continue-on-collection-errors", "--durations=10", "-m", ""]
    return run_stage("tests", words, seconds, folder, lambda: list(read_tests(results)))


def read_tests(results: Path) -> Iterator[Row]:
    """One row for a test's cases that passed or were skipped, and one for each case that failed."""
    tallies: dict[str, collections.Counter[str]] = collections.defaultdict(collections.Counter)
    reasons, failures = {}, []
    for case in ElementTree.parse(results).iter("testcase") if results.exists() else []:
        name = case.get("name", "").removeprefix("test_")
        test = name.partition("[")[0]
        if faults := [*case.iter("failure"), *case.iter("error")]:
            failures.append(Row(name, "FAILED", faults[0].get("message", "")))
        elif (skipped := case.find("skipped")) is not None:
            tallies[test]["skipped"] += 1
            reasons[test] = skipped.get("message", "")
        elif name:  # the case that was interrupted has none
            tallies[test]["passed"] += 1
    for test, tally in sorted(tallies.items()):
        yield Row(test, ", ".join(f"{count} {outcome}" for outcome, count in tally.items()), reasons.get(test, ""))
    yield from failures


def run_benchmark(name: str, device: str, seconds: float, folder: Path) -> list[Row]:
    words = [*BENCHMARKS[device][name], "--device", device]
    return run_stage(name, words, seconds, folder, lambda: list(read_benchmarks(folder / f"{name}.jsonl")))


def read_benchmarks(results: Path) -> Iterator[Row]:
    for report in map(json.loads, results.read_text().splitlines() if results.exists() else []):
        medians = {name: statistics.median(values) for name, values in report["results"].items()}
        for name, median in medians.items():
            baseline = medians[report["baseline"]]
            ratio = f"{median / baseline:.3f} × {report['baseline']}" if baseline else ""
            yield Row(f"{report['title']}: {name}", f"{median:.4g} {report['unit']}", ratio)


def markdown(rows: list[Row]) -> str:
    cells = [[" ".join(cell.split())[:160].replace("|", r"\|") for cell in row] for row in [Row._fields, *rows]]
    widths = [max(len(row[column]) for row in cells) for column in (0, 1)]
    cells.insert(1, ["-" * width for width in (*widths, 6)])
    return "\n".join(f"| {a:{widths[0]}} | {b:{widths[1]}} | {c} |" for a, b, c in cells)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", choices=list(BENCHMARKS), default="cuda")
    parser.add_argument("--only", nargs="+", choices=list(TIME_SHARES), default=list(TIME_SHARES), help="stages")
    parser.add_argument("--minutes", type=float, default=19.5, help="for all stages together")
    parser.add_argument("--jobs", type=int, default=min(4, (os.cpu_count() or 1) // 4), help="test processes")
    parser.add_argument("--logs", type=Path, help="where to make the folder of logs (default: a temporary place)")
    options = parser.parse_args()
    if options.device == "cuda" and not torch.cuda.is_available():
        parser.error("torch sees no CUDA GPU. Check the driver and torch's build, or try the script with --device cpu")
    if options.logs:
        options.logs.mkdir(parents=True, exist_ok=True)
    folder = Path(tempfile.mkdtemp(prefix="check_gpu_", dir=options.logs)).resolve()
    deadline = time.monotonic() + 60 * options.minutes
    os.chdir(ROOT)

    rows = describe_machine(options.device)
    stages = [stage for stage in ("tests", *BENCHMARKS[options.device]) if stage in options.only]
    for index, stage in enumerate(stages):
        seconds = (deadline - time.monotonic()) * TIME_SHARES[stage] / sum(map(TIME_SHARES.__getitem__, stages[index:]))
        if stage == "tests":
            rows += run_tests(options.device, options.jobs, seconds, folder)
        else:
            rows += run_benchmark(stage, options.device, seconds, folder)
    print(markdown(rows))
    return int(any(row.result.startswith("FAILED") for row in rows))


if __name__ == "__main__":
    sys.exit(main())
