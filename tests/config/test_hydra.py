"""Hydra's flags and idioms, a user's own primary config, and a user's own script."""

import ast
import contextlib
import inspect
import logging
import os
import shutil
import subprocess
import sys
from pathlib import Path

import hydra
import pytest
import toys
import yaml
from forked import launch
from helpers import ENV, ROOT, TESTS, TOY, assert_same_run, command, fit, summary
from hydra.core.config_store import ConfigStore
from hydra.core.hydra_config import HydraConfig
from hydra_parts import Primary, Server, seen
from omegaconf import OmegaConf

import trainer
from trainer.cli import train
from trainer.config.compose import Composer
from trainer.config.overrides import quote
from trainer.config.resolve import resolve

PRIMARY = """
defaults:
  - trainer_defaults
  - paths: local
  - optional local: default
  - override model: net
  - override data: toy_tokens
  - override hardware: cpu
  - override optimizer: sgd
  - _self_
size: 6
model: {width: "${size}"}
optimizer: {lr: 0.1, momentum: 0.5}
train: {max_epochs: 0.5, effective_batch_size: 10}
wandb: {mode: disabled}
hydra: {run: {dir: "${paths.root}/${hydra:job.name}_${seed}"}}
"""
OWN = ["--config-dir", "conf"]


def write(**files):
    """Writes conf/GROUP/NAME.yaml for each GROUP__NAME."""
    for name, text in files.items():
        path = Path("conf", *name.split("__")).with_suffix(".yaml")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(text if isinstance(text, bytes) else text.encode())


@pytest.fixture
def project():
    shutil.copytree(TESTS / "conf", "conf")
    write(config=PRIMARY, paths__local="root: runs\nlogs: ${.root}/logs", paths__cluster="root: far\nlogs: x")


def config(*overrides):
    return resolve(Composer("conf").request(overrides))[0].model_dump()


def saved(folder):
    return yaml.safe_load(Path(folder, "config.yaml").read_text())


@pytest.fixture
def shown(capsys):
    def run(*words):
        assert train(words) == 0, capsys.readouterr().err
        return capsys.readouterr().out

    return run


@pytest.fixture
def refusal(capsys):
    def run(*words):
        assert train(words) == 2
        [line] = capsys.readouterr().err.splitlines()
        return line

    return run


def test_only_the_bridge_imports_hydras_insides_and_its_hooks_are_still_there():
    from hydra._internal.config_loader_impl import ConfigLoaderImpl
    from hydra._internal.config_repository import ConfigRepository
    from hydra.plugins.sweeper import Sweeper

    users = {
        file.name
        for file in (ROOT / "trainer").rglob("*.py")
        for node in ast.walk(ast.parse(file.read_bytes()))
        if isinstance(node, ast.ImportFrom) and str(node.module).startswith(("hydra._", "omegaconf._"))
    }
    assert users == {"hydra_bridge.py"}
    # An import fails by itself when it moves, but a method that we override would just no longer be called.
    composing = inspect.getsource(ConfigLoaderImpl._load_configuration_impl)
    assert "self._parse_overrides_and_create_caching_repo(" in composing
    assert "self._compose_config_from_defaults_list(" in composing
    assert "self.initialize_sources(" in inspect.getsource(ConfigRepository.__init__)
    assert hasattr(Sweeper, "validate_batch_is_legal")


def test_a_primary_config_keeps_its_keys_and_groups_and_resumes_without_its_files(project):
    assert train([*OWN, "size=5", "+note.by=me"]) == 0
    values = saved("runs/train_0")
    assert (values["paths"], values["note"]) == ({"root": "runs", "logs": "runs/logs"}, {"by": "me"})
    assert (values["model"]["width"], values["choices"]["paths"], summary("runs/train_0")["step"]) == (5, "local", 2)
    assert train([*OWN, "seed=1", "paths=cluster"]) == 0 and saved("far/train_1")["paths"]["logs"] == "x"
    assert train([*OWN, "resume=far/train_1", "train.max_steps=3"]) == 0  # in place, whatever hydra.run.dir says
    shutil.rmtree("conf")
    assert trainer.fit(["resume=runs/train_0", "train.max_steps=3"])["step"] == summary("far/train_1")["step"] == 3
    assert saved("runs/train_0")["paths"] == values["paths"] and not Path("outputs").exists()


def test_a_primary_config_is_a_layer_under_a_typed_experiment_and_over_a_recipe(project):
    assert config()["train"]["max_steps"] is config()["optimizer"]["blr"] is None
    assert config("optimizer=adamw")["optimizer"]["lr"] is None
    assert config("recipe=dcp")["optimizer"]["lr"] == 0.1 and config("recipe=dcp")["choices"]["scheduler"] != "cosine"
    write(experiment__big="defaults: [{override /optimizer: gmuon}]\nsize: 9\ntrain: {max_steps: 7}")
    for word in ("experiment=big", "+experiment=big"):
        big = config(word)
        assert (big["choices"]["optimizer"], big["model"]["width"], big["train"]["max_steps"]) == ("gmuon", 9, 7)
    assert config("experiment=big", "optimizer=adamw")["choices"]["optimizer"] == "adamw"
    write(config=PRIMARY.replace("  - _self_", "  - override experiment: big\n  - _self_"))
    assert config()["size"] == 6  # what the primary config includes, it extends


def test_idioms_of_the_defaults_list(project):
    write(
        debug__short="# @package _global_\ntrain: {max_steps: 1}\nmodel: {dropout: 0.5}",
        site__a="a: 1",
        site__b="defaults: [a]\nb: 2",
        site__c="c: 3",
        model_data__net_points="# @package _global_\nmodel: {width: 77}",
        hooks__spy="# @package hooks.spy\n_target_: hydra_parts.Spy",
    )
    for word in ("+debug=short", "debug=short"):
        values = config(word, "model=mlp")
        assert (values["train"]["max_steps"], values["train"]["max_epochs"], values["model"]["dropout"]) == (
            1,
            None,
            0.5,
        )
    assert config("+site=b")["site"] == {"a": 1, "b": 2}  # extending
    assert config("+site=[a,c]")["site"] == {"a": 1, "c": 3}  # selecting several
    assert config("+site@backup=c")["backup"] == {"c": 3}
    assert list(config("hooks=spy")["hooks"]) == ["spy"]
    assert "paths" not in config("~paths") and "paths" not in config("paths=null")
    assert config("~paths.logs", "++paths.root=a", "++paths.new=b")["paths"] == {"root": "a", "new": "b"}
    write(local__default="# @package _global_\nseed: 4")  # an optional file that has come since
    assert config()["seed"] == 4
    write(special="defaults: [config, {optional model_data: '${model}_${data}'}, _self_]")
    for data, width in (("points", 77), ("stream", 6)):
        assert resolve(Composer("conf", "special").request([f"data={data}"]))[0].model["width"] == width


def test_a_phase_takes_its_options_from_an_experiments_defaults_list(project):
    write(
        experiment__gan="defaults: [{/optimizer@phases.critic.optimizer: adamw}]\n"
        "phases: {critic: {match: head.*, optimizer: {lr: 0.3}}}"
    )
    values = config("experiment=gan")
    critic = values["phases"]["critic"]["optimizer"]
    assert (critic["lr"], critic["blr"], critic["_target_"]) == (0.3, None, "trainer.optim.AdamW")
    assert values["optimizer"] == config()["optimizer"]
    other = config("experiment=gan", "optimizer@phases.critic.optimizer=gmuon")["phases"]["critic"]["optimizer"]
    assert other["_target_"] == "trainer.optim.GMuon"


def test_the_search_path_and_structured_configs(project, refusal):
    Path("more/site").mkdir(parents=True)
    Path("more/site/a.yaml").write_text("a: 1")
    assert config("hydra.searchpath=[file://more]", "+site=a")["site"] == {"a": 1}
    write(config=PRIMARY.replace("hydra: {", "hydra: {searchpath: [more], "))
    assert config("site=a")["site"] == {"a": 1}
    ConfigStore.instance().store(group="trainer_test_server", name="plain", node=Server, package="server")
    assert config("+trainer_test_server=plain", "server.port=81")["server"] == {"port": 81, "root": "/srv"}
    assert "server.port" in refusal(*OWN, "+trainer_test_server=plain", "server.port=high")
    ConfigStore.instance().store(name="trainer_test_primary", node=Primary)
    values = resolve(Composer("conf", "trainer_test_primary").load(["seed=2", "server.port=82"])[1])[0].model_dump()
    assert (values["seed"], values["server"]["port"], values["train"]["max_steps"]) == (2, 82, 5)
    assert "read-only" in refusal(*OWN, "-cn", "trainer_test_primary", "locked.level=2")


@pytest.mark.skipif(not hydra.__version__.startswith("1.3"), reason="Hydra 1.4 has no resolvers in a defaults list")
def test_a_pick_that_depends_on_the_environment_is_not_remembered(project, monkeypatch):
    write(config=PRIMARY.replace("paths: local", "paths: ${oc.env:SITE}"))
    for site, root in (("local", "runs"), ("cluster", "far")):
        monkeypatch.setenv("SITE", site)
        assert config()["paths"]["root"] == root


@pytest.mark.parametrize(
    ("words", "files", "message"),
    [
        ("paths.rot=x", {}, "Did you mean paths.root?"),
        ("path=cluster", {}, "Unknown key path."),
        ("paths=clustre", {}, "Did you mean cluster?"),
        ("+trian.max_steps=3", {}, "Did you mean train?"),
        ("+sed=3", {}, "Did you mean seed?"),
        ("~size=7", {}, "size is 6"),
        ("optimizer@phase.critic.optimizer=sgd", {}, "Could not override"),
        ("experiment=x", {"experiment__x": "optimiser: {lr: 1}"}, "Did you mean optimizer?"),
        ("experiment=x", {"experiment__x": "train: {max_step: 1}"}, "Did you mean max_steps?"),
        ("experiment=x", {"experiment__x": "model: mlp"}, "defaults list"),
        ("experiment=x", {"experiment__x": "- 1"}, "x.yaml"),
        ("experiment=x", {"experiment__x": "seed: 1\nseed: 2"}, "x.yaml, line 2"),
        ("experiment=x", {"experiment__x": "# café".encode("latin-1")}, "x.yaml is not UTF-8"),
        ("experiment=x", {"experiment__x": "seed: 1".encode("utf-16")}, "x.yaml is not UTF-8"),
        ("model=x", {"model__x": "defaults: [x]"}, "x.yaml"),
        ("model=x", {"model__x": "a: &loop [*loop]"}, "x.yaml: the anchor &loop contains itself"),
        ("model=x", {"model__x": "a: " + "[" * 500 + "]" * 500}, "32 levels"),
        (
            "model=x",
            {"model__x": "a0: &a0 [1]\n" + "".join(f"a{i + 1}: &a{i + 1} [{f'*a{i},' * 9}]\n" for i in range(12))},
            "100,000 values",
        ),
        ("+a=" + "[" * 5000 + "]" * 5000, {}, "32 levels"),
        ("+" + "a." * 5000 + "a=1", {}, "32 levels"),
        ("+a.b=${a}", {}, "a.b: Interpolation"),
        ("+a.b=${c} +c.d=${a}", {}, "nterpolation"),
        ("", {"config": PRIMARY.replace("paths: local", "paths: ???").replace("${paths.root}", "x")}, "paths=NAME"),
        ("--config-name bare", {"bare": "seed: 1"}, "defaults: [trainer_defaults, _self_]"),
        ("--config-name absent", {}, "Cannot find primary config 'absent'"),
        ("hydra.run.dri=x", {}, "hydra.run.dri"),
        ("hydra.run.dir=${nothing}", {}, "hydra.run.dir"),
        ("+hydra.callbacks.a._target_=nowhere.Thing", {}, "nowhere.Thing"),
        ("--experimental-rerun config.pickle", {}, "resume="),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else "",
)
def test_a_mistake_is_one_line(project, refusal, words, files, message):
    write(**files)
    assert message in refusal(*OWN, *words.split())
    assert os.listdir() == ["conf"]  # noqa: PTH208


def test_a_yml_file_is_not_passed_over(project, refusal):
    for name in ("mine", "mlp"):
        Path(f"conf/model/{name}.yml").write_text("_target_: toys.Net")
        assert f"Rename it to {name}.yaml" in refusal(*OWN, f"model={name}")


def test_a_working_directory_that_looks_like_an_interpolation(refusal, monkeypatch):
    Path("${y}").mkdir()
    monkeypatch.chdir("${y}")
    assert "The working directory" in refusal(*TOY)


@pytest.mark.parametrize(
    "start",
    [
        "---\n# @package _global_\n",
        "\ufeff# @package _global_\n",
        "# Mine\n# @package _global_\n",
        "",
        "%YAML 1.1\n---\n",
    ],
)
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_files_as_editors_save_them(start, newline):
    text = f"{start}defaults:\n  - override /optimizer: gmuon\nseed: 3\n"
    write(experiment__mine=text.replace("\n", newline), site__mine=f"{start}seed: 4".replace("\n", newline))
    assert (config("experiment=mine")["choices"]["optimizer"], config("experiment=mine")["seed"]) == ("gmuon", 3)
    assert config("site=mine")["seed"] == (4 if "@package" in start else 0)


def test_what_is_found_and_not_used_gets_a_note(project, shown):
    assert "lr is a key of your own" in shown(*OWN, "+lr=0.5", "dry_run=true")
    write(config="seed: 5")
    assert "config.yaml is not used" in " ".join(shown(*OWN, "experiment=toy", "dry_run=true").split())
    assert config()["seed"] == 0


def test_the_flags(project, shown, monkeypatch):
    write(other="defaults: [config, _self_]\nsize: 8")
    for place in (["-cp", "conf"], ["--config-path", str(Path("conf").absolute())], ["-cd", "conf"]):
        assert shown(*place, "--cfg", "job", "-p", "model.width") == "6\n"
        assert shown(*place, "-cn", "other.yaml", "--cfg", "job", "--package", "model.width") == "8\n"
    assert yaml.safe_load(shown(*OWN, "--cfg", "hydra"))["hydra"]["run"]["dir"].startswith("${paths.root}")
    assert shown(*OWN, "--cfg", "hydra", "--resolve", "-p", "hydra.run.dir") == "runs/train_0\n"
    assert {"hydra", "paths"} < yaml.safe_load(shown(*OWN, "--cfg", "all", "-p", "_global_")).keys()
    assert "paths/local" in shown(*OWN, "--info", "defaults") and "paths: local" in shown(*OWN, "-i", "defaults-tree")
    assert str(Path("conf").resolve()) in shown(*OWN, "--info", "searchpath")
    assert "BasicSweeper" in shown(*OWN, "--info", "plugins") and "max_epochs: 0.5" in shown(*OWN, "--info")
    assert "optimizer/adamw" in shown(*OWN, "optimizer=AdamW", "optimizer@phases.a.optimizer=sgd", "--info", "defaults")
    assert "hydra/launcher" in shown("--hydra-help")
    assert all(text in shown(*OWN, "--help") for text in ("local*", "cluster", "paths.root paths.logs"))
    assert shown(*OWN, "--help", "hydra.help.template=mine") == "mine\n"
    assert "complete" in shown("-sc", "install=bash")
    for typed, offered in (("optimizer=gm", "optimizer=gmuon"), ("paths.ro", "paths.root=")):
        monkeypatch.setenv("COMP_LINE", f"trainer-train {typed}")
        assert shown(*OWN, "-sc", "query=bash").split() == [offered]


def test_what_hydra_prints_and_saves_has_no_credential(shown):
    secret = "+service.api_key=s3cr3t-0123456789"
    texts = [shown(*TOY, secret, *flags) for flags in (["--info"], ["-c", "all"], ["-c", "hydra", "--resolve"])]
    run = [*TOY, secret, "train.max_steps=1", "hydra.output_subdir=.hydra"]
    texts += [shown(*run), shown("-m", *run, "hydra.sweep.subdir=${hydra.job.override_dirname}")]
    files = list(Path().rglob("*.yaml"))
    assert [file.name for file in files].count("hydra.yaml") == 2 and "multirun.yaml" in [file.name for file in files]
    assert not any("s3cr3t" in text for text in [*texts, *map(str, files), *map(Path.read_text, files)])


@pytest.mark.parametrize(
    ("words", "folders"),
    [([], ["out"]), (["hardware=ddp_cpu"], ["out"]), (["-m", "seed=0,1"], ["out/0", "out/1"])],
    ids=["one rank", "two ranks", "sweep"],
)
def test_chdir_logging_callbacks_and_the_hydra_folder(words, folders):
    Path("text.txt").write_text("hello " * 300)
    module = f"local_{Path.cwd().name}"
    Path(f"{module}.py").write_text("from hydra_parts import Spy")
    settings = ["hydra.job.chdir=true", "hydra/job_logging=default", "hydra.output_subdir=.hydra"]
    settings += ["+hydra.job.env_set.TOY_MOOD=good", "+hydra.callbacks.a._target_=hydra_parts.Events"]
    settings += [f"hooks.spy._target_={module}.Spy", "+out=${hydra:runtime.output_dir}", "train.max_steps=1"]
    text = ["data=text", "data.path=text.txt", "data.block_size=8", "model=mlp", "log.sample_tokens=0"]
    here = Path.cwd()
    seen.clear()
    with contextlib.ExitStack() as cleanup:
        cleanup.callback(logging.basicConfig, handlers=[], force=True)
        assert command(*words, *settings, *text, "hydra.run.dir=out", "hydra.sweep.dir=out") == 0
        ends = ["multirun"] if "-m" in words else ["run"]
        assert seen == [f"{ends[0]} start", *["job start", "finished"] * len(folders), f"{ends[0]} end"]
        assert Path.cwd() == here and not HydraConfig.initialized()
        for folder in map(here.joinpath, folders):
            assert saved(folder)["out"] == str(folder) and (folder / ".hydra" / "overrides.yaml").exists()
            said = f"in {folder} from {here} for {folder}, good"
            assert (folder / "train.log").read_text().count(said) == (2 if "hardware=ddp_cpu" in words else 1)
        assert train([f"resume={folders[0]}", "train.max_steps=2", *settings[:2]]) == 0
        assert summary(folders[0])["step"] == 2
        assert command(*text, "hydra.job.chdir=true", f"train.init_from={folders[0]}", "eval.only=true") == 0


def test_the_output_folder_is_the_runs_own_when_its_name_was_taken():
    for _ in range(2):
        folder = fit("out/${now:%Y}", "train.max_steps=1", "+at=${hydra:runtime.output_dir}", "+t=${now:%f}")["folder"]
        assert saved(folder)["at"] == folder
    assert folder.endswith("_2")
    folder = fit("${now:%S.%f}", "train.max_steps=1", "+t=at ${now:%S.%f}")["folder"]
    assert saved(folder)["t"] == f"at {Path(folder).name}"


def test_a_closed_pipe_is_no_error():
    reader, writer = os.pipe()
    os.close(reader)
    try:
        for words in (["--help"], ["--info"], ["-m", "seed=0,1", "train.max_steps=1"]):
            process = launch(*words, stdout=writer)
            assert process.communicate(timeout=60)[0] == "" and process.returncode == 0
    finally:
        os.close(writer)


def test_a_wandb_agents_values_are_in_pythons_spelling(monkeypatch, shown):
    monkeypatch.setenv("WANDB_SWEEP_ID", "abc")
    words = ["--train.clip_grad_norm=None", "--optimizer={'lr': 0.1, 'betas': (0.5, 0.6)}", "--dry_run=True"]
    words += ["--wandb.tags=['a b', \"it's\"]", "--param_groups.rules=[{'match': 'head.*', 'lr': None}]"]
    values = yaml.safe_load(shown(*words, "--cfg=job"))
    assert (values["train"]["clip_grad_norm"], values["dry_run"], values["wandb"]["tags"]) == (
        None,
        True,
        ["a b", "it's"],
    )
    assert (values["optimizer"]["lr"], values["optimizer"]["betas"]) == (0.1, [0.5, 0.6])
    assert values["param_groups"]["rules"][0]["match"] == "head.*"


@pytest.mark.parametrize("text", ["a'b", "a\\", "a\\'b", "${x}", "a\\b", "é = (1)"])
def test_quoted_text_arrives_as_it_is(text):
    assert resolve(Composer().request([f"+text={quote(text)}"]))[0].model_dump()["text"] == text


@pytest.fixture
def script(project, monkeypatch):
    """Runs a function under a real `@hydra.main`, and returns what it returned in each job."""

    def run(function, *words):
        results = []
        monkeypatch.setenv("HYDRA_FULL_ERROR", "1")
        monkeypatch.setattr(
            sys, "argv", ["main.py", *words, *([] if "hydra.job.name=other" in words else ["hydra.job.name=main"])]
        )
        hydra.main(str(Path("conf").absolute()), "config", version_base="1.3")(lambda c: results.append(function(c)))()
        return results

    return run


def test_a_scripts_run_is_that_of_the_command(script):
    words = ["optimizer=adamw", "optimizer.lr=0.05", "train.max_steps=3", "size=4"]
    [result] = script(trainer.fit, *words)
    assert result["folder"] == str(Path("runs/main_0").absolute())
    assert train([*OWN, *words]) == 0
    assert_same_run("runs/main_0", "runs/train_0")
    assert saved("runs/main_0") == saved("runs/train_0")
    [resumed] = script(
        trainer.fit, "resume=runs/main_0", "train.max_steps=4", "hydra.job.name=other", "hydra.job.chdir=true"
    )
    assert (resumed["folder"], resumed["step"]) == (result["folder"], 4)
    with pytest.raises(trainer.UsageError, match="already holds a run"):
        script(trainer.fit)


def test_what_a_script_changes_counts_as_typed(script):
    def main(cfg):
        OmegaConf.resolve(cfg)
        cfg.train.max_steps, cfg.paths.root = 3, "changed"
        return [trainer.fit(cfg), trainer.fit(cfg, model=toys.Net(cfg.model.width))]

    [(first, second)] = script(main, "hydra.run.dir=${now:%Y}", "size=5")
    assert first["step"] == 3 and second["folder"] == first["folder"] + "_2"
    assert yaml.safe_load(Path(first["folder"], "overrides.yaml").read_text()) == [
        "size=5",
        "++train.max_steps=3",
        "++paths.root='changed'",
    ]
    assert (saved(second["folder"])["model"]["width"], saved(second["folder"])["choices"]["model"]) == (5, "given")


def test_a_script_is_told_where_the_layers_differ_from_its_config(script, capsys):
    assert script(trainer.fit, "experiment=toy")[0]["effective_batch_size"] == 8
    assert "script's cfg: train.effective_batch_size=8" in " ".join(capsys.readouterr().out.split())


def test_a_scripts_sweep_continues_with_resume_auto(script):
    words = ["-m", "size=4,5", "hydra.sweep.dir=sweep"]
    assert [result["status"] for result in script(trainer.fit, *words, "train.time_limit=1e-6")] == ["stopped"] * 2
    assert [result["status"] for result in script(trainer.fit, *words, "resume=auto")] == ["finished"] * 2
    assert [saved(f"sweep/{job}")["model"]["width"] for job in "01"] == [4, 5]


def test_a_config_from_compose_or_by_hand_as_in_a_notebook(project):
    with hydra.initialize_config_dir(str(Path("conf").absolute()), version_base="1.3"):
        plain, whole = (hydra.compose("config", ["size=4"], return_hydra_config=flag) for flag in (False, True))
        first = trainer.fit(plain)["folder"]
    whole.hydra.run.dir = "whole"
    assert trainer.fit(whole)["step"] == 2 and saved("whole")["choices"]["paths"] == "local"
    assert_same_run(first, "whole")
    assert saved(first)["choices"]["optimizer"] == "sgd" and saved(first)["paths"]["logs"] == "runs/logs"
    by_hand = {key: saved(first)[key] for key in ("model", "data", "wandb")}
    assert trainer.fit(OmegaConf.create({**by_hand, "train": {"max_steps": 1}}))["step"] == 1
    with pytest.raises(trainer.UsageError, match="Did you mean max_steps"):
        trainer.fit(OmegaConf.create({**by_hand, "train": {"max_step": 1}}))


def test_another_hydra_application_does_not_get_our_groups():
    write(config="model: small", ours="defaults: [trainer_defaults, _self_]")
    Path("conf/ours.yaml").rename("ours.yaml")
    code = (
        "import hydra, os\n"
        "for folder, name, word in (('conf', 'config', 'model=big'), ('.', 'ours', 'model=mlp')):\n"
        "    with hydra.initialize_config_dir(os.path.abspath(folder), version_base='1.3'):\n"
        "        print(str(hydra.compose(name, [word]).model)[:29])"
    )
    assert subprocess.check_output([sys.executable, "-c", code], env=ENV, text=True) == (
        "big\n{'_target_': 'trainer.models.\n"
    )


@pytest.mark.slow
def test_the_example_project_runs_on_the_installed_package(tmp_path):
    pytest.importorskip("hatchling")
    site = tmp_path / "site"
    subprocess.run([sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path], cwd=ROOT, check=True)
    shutil.unpack_archive(next(tmp_path.glob("*.whl")), site, "zip")
    shutil.copytree(ROOT / "examples" / "own_project", ".", dirs_exist_ok=True)

    def main(*words):
        env = os.environ | {"PYTHONPATH": str(site), "WANDB_MODE": "disabled"}
        done = subprocess.run([sys.executable, "main.py", *words], env=env, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout

    main("paths.root=here", "train.max_steps=20", "hydra.output_subdir=.hydra")
    [run] = Path("here/runs/sine").iterdir()
    assert f"{site}/trainer/conf" in (run / ".hydra" / "hydra.yaml").read_text()
    main("-m", "signal=sine,square", "hardware=ddp_cpu", "train.max_steps=20")
    sine, square = sorted(Path("runs/sweeps").glob("*/[01]"))
    assert summary(sine)["world_size"] == 2 and saved(square)["data"]["train"]["sharpness"] == 8
    assert summary(sine)["val/loss"] == pytest.approx(summary(run)["val/loss"], rel=1e-3)
    loaded_models_value = main(f"resume={run}", "train.max_steps=600", "log.every=100").split()[-1]
    assert summary(run)["step"] == 600 and float(loaded_models_value) == pytest.approx(1, abs=0.25)  # sin(π/2)


TEMPLATE = {
    "conf/config.yaml": "defaults:\n- trainer_defaults\n- _self_\n- experiment: null\ntrain: {max_steps: 5}\n",
    "conf/experiment/short.yaml": "# @package _global_\ndefaults: [{override /model: mlp}]\ntrain: {max_steps: 3}\n",
}


@pytest.mark.parametrize(("words", "expected"), [([], (5, "gpt")), (["experiment=short"], (3, "mlp"))])
def test_a_primary_config_may_place_the_experiment_itself(script, words, expected):
    for name, text in TEMPLATE.items():
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_text(text)
    ours = resolve(Composer("conf").request(words))[0]
    [theirs] = script(lambda cfg: (cfg.train.max_steps, HydraConfig.get().runtime.choices["model"]), *words)
    assert (ours.train.max_steps, ours.choices["model"]) == theirs == expected


def test_a_model_built_from_a_cfg_that_lacks_the_experiments_choice_is_refused(script):
    for name, text in TEMPLATE.items():
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_text(text.replace("experiment: null", "override model: convnet"))
    with pytest.raises(trainer.UsageError, match="Add model=mlp to the command"):
        script(lambda cfg: trainer.fit(cfg, model=toys.Net()), "experiment=short")
