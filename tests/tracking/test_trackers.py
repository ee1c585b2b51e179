"""TensorBoard, read back by its own readers, and the MLflow example."""

import html
import importlib.util
import io
import math
import re
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
from helpers import ROOT, TESTS, fit, lines
from PIL import Image
from wandb_standin import run_info

import trainer
from trainer.errors import UsageError
from trainer.tracking.tensorboard import TensorBoard

PIXELS = np.arange(4 * 5 * 4, dtype=np.uint8).reshape(4, 5, 4)


def attempt(**facts):
    """A tracker on the folder `run`, whose earlier event files are made a second older, to spare it the wait."""
    pytest.importorskip("tensorboard")
    age_event_files()
    tracker = TensorBoard()
    tracker.start(run_info(Path("run"), **facts))
    return tracker


def age_event_files():
    for file in sorted(Path("run/tensorboard").glob("events.*")):
        file.rename(file.with_name(re.sub(r"\d+", lambda second: str(int(second[0]) - 1), file.name, count=1)))


def shown():
    """What the `tensorboard` command's reader holds: {tag: [(step, value)]}."""
    from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator
    from tensorboard.util.tensor_util import make_ndarray

    reader = EventAccumulator("run/tensorboard").Reload()
    events = {tag: reader.Tensors(tag) for tag in reader.Tags()["tensors"]}
    return {tag: [(e.step, make_ndarray(e.tensor_proto).tolist()) for e in each] for tag, each in events.items()}


def page(name):
    from tensorboard.plugin_util import markdown_to_safe_html

    ((_, (source,)),) = shown()[f"{name}/text_summary"]
    return markdown_to_safe_html(source)


def picture(name):
    ((_, (_, _, png)),) = shown()[name]
    return np.asarray(Image.open(io.BytesIO(png)))


def test_tensorboard_shows_scalars_images_text_and_tables():
    text = "# *no* heading | <b>é</b> &amp; [a](b)\n\n```\n  `code`\n````\n</pre>"
    tracker = attempt(config={"seed": 7})
    tracker.log(1, {"train/loss": 0.5, "train_seconds": 1.0})
    tracker.log(1, {"val/loss": math.nan, "train_seconds": 2.0})
    tracker.log_text(1, "text", text)
    tracker.log_text(1, "broken", "half a pair: \ud83d")
    for channels in (1, 3, 4):
        tracker.log_image(1, f"image {channels}", PIXELS[..., :channels])
    tracker.log_table(1, "table", ["input", "<i>", "p"], [[PIXELS, text, 0.25]])
    tracker.flush()

    assert shown()["train/loss"] == [(1, 0.5)] and shown()["train_seconds"] == [(1, 1.0)]
    assert math.isnan(shown()["val/loss"][0][1]) and "seed: 7" in page("config") and "pair: ?" in page("broken")
    assert html.unescape(re.fullmatch("<pre><code>([^<]*)\n</code></pre>", page("text"))[1]) == text
    assert (picture("image 1") == PIXELS[..., :1]).all() and (picture("image 3") == PIXELS[..., :3]).all()
    assert (picture("image 4") == PIXELS).all() and (picture("table/input/0") == PIXELS).all()
    cells = re.findall("<t[hd]>((?:[^<]|<br>)*)</t[hd]>", page("table"))
    cells = [html.unescape(cell.replace("<br>", "\n")) for cell in cells]
    assert cells == ["input", "<i>", "p", "table/input/0", text, "0.25"]
    tracker.finish({}, None, hurry=False)


def test_tensorboard_shows_each_step_once_with_its_latest_value():
    def run(number, trains, evaluates, **facts):
        tracker = attempt(resumed=number > 1, **facts)
        for step in sorted({*trains, *evaluates}):
            if step in trains:
                tracker.log(step, {"train/loss": number})
            if step in evaluates:
                tracker.log(step, {"val/loss": number})
                tracker.log_text(step, "hook", str(number))
        tracker.finish({}, None, hurry=False)
        return shown()["train/loss"], shown()["val/loss"]

    run(1, [1, 2, 3, 4, 5], [2, 4])
    assert run(2, [3], [], step=2, evaluated_step=2) == ([(1, 1), (2, 1), (3, 2)], [(2, 1)])
    # The evaluation is due at the checkpoint's own step, and is done by an attempt that dies before it saves.
    run(3, [4], [3], step=3, evaluated_step=2)
    assert run(4, [4], [3], step=3, evaluated_step=2) == ([(1, 1), (2, 1), (3, 2), (4, 4)], [(2, 1), (3, 4)])
    assert [step for step, _ in shown()["hook/text_summary"]] == [2, 3]
    assert run(5, [1], [], step=0) == ([(1, 5)], []) and len(shown()["config/text_summary"]) == 1


def test_tensorboard_names_its_extra_when_it_is_missing(monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorboard", None)
    with pytest.raises(UsageError, match=re.escape(".[tensorboard]")):
        TensorBoard()


class Draws:
    def after_evaluation(self, run):
        run.log_image("drawn", PIXELS[..., 0])
        run.log_text("said", f"step {run.step}")


def fail_and_resume(*overrides, between=lambda: None):
    """Fails in update 7, and resumes from the checkpoint of step 4."""
    fails_once = ["task=scripted", "task.at=7", "task.action=raise", f"task.once={Path.cwd()}/failed"]
    with pytest.raises(Exception, match="my task is broken"):
        fit("run", "train.max_steps=8", "+hooks.draws._target_=test_trackers.Draws", *fails_once, *overrides)
    between()
    trainer.fit(["resume=run"])


def curve(name):
    return [(line["step"], pytest.approx(line[name], rel=1e-6)) for line in lines("run", name)]


def test_tensorboard_has_a_resumed_runs_metrics(capsys):
    pytest.importorskip("tensorboard")
    fail_and_resume("tracker=tensorboard", between=age_event_files)
    fit("other", "resume=run", "eval.only=true")
    assert "Training goes on without" not in capsys.readouterr().out
    for name in ("train/loss", "lr", "val/loss"):
        assert shown()[name] == curve(name)
    steps = {tag: [step for step, _ in points] for tag, points in shown().items()}
    assert steps["train/loss"] == steps["train_seconds"] == [1, 2, 3, 4, 5, 6, 7, 8]
    assert steps["drawn"] == steps["said/text_summary"] == [4, 8]


def test_the_mlflow_example_continues_one_run(monkeypatch, capsys):
    if importlib.util.find_spec("mlflow") is None:
        pytest.skip("needs mlflow-skinny")
    example = ROOT / "examples/own_tracker"
    monkeypatch.syspath_prepend(example)
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    for conf in (TESTS / "conf", example / "conf"):
        shutil.copytree(conf, "conf", dirs_exist_ok=True)
    monkeypatch.setattr("helpers.TOY", ["--config-dir", "conf", "experiment=toy"])
    fail_and_resume("tracker=mlflow")
    assert "Training goes on without" not in capsys.readouterr().out

    client = importlib.import_module("mlflow").MlflowClient("sqlite:///mlflow.db")
    (run,) = client.search_runs([client.get_experiment_by_name("hydra-trainer").experiment_id])
    assert run.info.status == "FINISHED" and run.data.params["effective_batch_size"] == "8"
    for name in ("train/loss", "val/loss"):
        assert [(point.step, point.value) for point in client.get_metric_history(run.info.run_id, name)] == curve(name)
    images = [file.path for file in client.list_artifacts(run.info.run_id, "drawn")]
    assert images == ["drawn/00000004.png", "drawn/00000008.png"]
