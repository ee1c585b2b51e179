import subprocess
import sys
from pathlib import Path

import pytest
import torch
import yaml
from helpers import ENV, ROOT, checkpoint, column, command, fit, options
from plans import COMPOSER, config

from trainer.cli import train
from trainer.config.compose import Composer
from trainer.config.layers import flatten
from trainer.config.resolve import resolve


@pytest.mark.parametrize("file", sorted((ROOT / "conf").glob("*/**/*.yaml")), ids=lambda f: f"{f.parent.name}={f.stem}")
def test_every_file_composes(file):
    group = file.parent.relative_to(ROOT / "conf").as_posix()
    resolved = config(f"{group}={file.stem}")
    assert group.startswith("hydra/") or resolved.choices[group] == file.stem


def test_data_picks_its_task_unless_one_is_typed():
    assert config("data=cifar10").choices["task"] == "classification"
    assert config("data=cifar10", "task=regression").choices["task"] == "regression"
    assert config("experiment=fashion_mnist").task["label_smoothing"] == 0.1


def test_an_optional_group_can_be_switched_off_or_added_with_a_plus():
    assert config("recipe=null") == config() != config("+recipe=lcm") == config("recipe=lcm")


def test_option_names_ignore_case():
    assert config("optimizer=AdamW").choices["optimizer"] == "adamw"
    assert config("optimizer=SGD").choices["optimizer"] == "sgd"


def test_a_layer_clears_the_alternatives_below_it():
    tuned = config("experiment=tuned")
    assert (tuned.train.max_steps, tuned.train.max_epochs, tuned.optimizer.blr) == (None, 2, None)
    assert (tuned.scheduler.node["warmup_steps"], tuned.scheduler.node["warmup_ratio"]) == (3, None)
    typed = config("experiment=tuned", "train.max_steps=7", "scheduler.warmup_epochs=1", "optimizer.lr=null")
    assert (typed.train.max_steps, typed.train.max_epochs, typed.scheduler.node["warmup_steps"]) == (
        7,
        None,
        None,
    )
    assert typed.optimizer.blr == config("optimizer=gmuon").optimizer.blr


def test_values_stay_with_the_option_that_they_were_written_for():
    resolved, notes = resolve(COMPOSER.request(["experiment=tuned", "optimizer=sgd", "scheduler=noop"]))
    assert resolved.optimizer == config("optimizer=sgd").optimizer
    assert "dropped optimizer.lr, betas: written for optimizer=gmuon, not sgd" in notes[0]
    assert config("experiment=shakespeare", "model=mlp").model == config("model=mlp").model


@pytest.mark.parametrize("recipe", options("recipe"))
def test_a_recipe_leaks_nothing_into_other_optimizers_and_schedulers(recipe):
    written = yaml.safe_load((ROOT / "conf" / "recipe" / f"{recipe}.yaml").read_text())
    for group in ("optimizer", "scheduler"):
        own = {config(f"recipe={recipe}").choices[group], *written.get("per_option", {}).get(group, ())}
        for option in set(options(group)) - own:
            swapped = config(f"recipe={recipe}", f"{group}={option}")
            assert getattr(swapped, group) == getattr(config(f"{group}={option}"), group)


@pytest.mark.parametrize("recipe", options("recipe"))
def test_a_recipe_trains_the_default_model_and_a_users_own(recipe):
    small = ["model=gpt", "model.n_layer=1", "model.n_embd=16"]
    for name, overrides in (("ours", small), ("own", ["task=tempered"])):
        assert fit(name, f"recipe={recipe}", "train.max_steps=8", *overrides)["status"] == "finished"
        assert column(name, "val/loss")[1] < column(name, "val/loss")[0]
    if recipe == "dcp":
        assert column("own", "lr/task")[0] == 1e-3 != column("own", "lr")[0]


def test_the_objectives_direction_follows_its_name():
    assert config("eval.metric=val/accuracy").eval.mode == "max"
    assert config("experiment=fashion_mnist", "eval.metric=val/loss").eval.mode == "min"
    assert config("eval.metric=val/accuracy", "eval.mode=min").eval.mode == "min"


MISTAKES = [
    ("optimizer=adamv", "Did you mean adamw?"),
    ("optimiser=adamw", "Did you mean optimizer?"),
    ("train.max_step=3", "Did you mean train.max_steps?"),
    ("+train.max_step=3", "Did you mean max_steps?"),
    ("lr=0.1", "Did you mean optimizer.lr?"),
    ("optimizer.beta=[0.9,0.9]", "Did you mean optimizer.betas?"),
    ("+optimizer.beta=[0.9,0.9]", "Did you mean betas?"),
    ("+scheduler.gama=1", "gama"),
    ("scheduler=constant scheduler.final_lr=0.1", "Unknown key scheduler.final_lr"),
    ("optimizer.lr=-1", "optimizer.lr=-1"),
    ("optimizer.lr=fast", "optimizer.lr=fast"),
    ("optimizer.lr=nan", "optimizer.lr=nan"),
    ("optimizer.lr=true", "optimizer.lr=True"),
    ("optimizer.lr=0.1 optimizer.blr=0.1", "alternatives"),
    ("optimizer.lr=0.1 lr_scaling.rule=sqrt", "lr_scaling.rule has no effect"),
    ("optimizer.lr=0.1,0.2", "Add -m"),
    ("optimizer.betas=[2,3]", "betas"),
    ("--lr 3", "without dashes"),
    ("seed", "key=value"),
    ("seed=${nothing}", "nothing"),
    ("train=3", "train=3"),
    ("train.batch_size=0", "train.batch_size=0"),
    ("train.max_steps=5 train.max_epochs=1", "alternatives"),
    ("train.effective_batch_size=8 train.batch_size=4 train.grad_accum=4", "Leave out train.grad_accum"),
    ("train.effective_batch_size=41", "40 samples, fewer than one batch of 41"),
    ("scheduler.warmup_steps=13", "longer than the run's 12"),
    ("scheduler.final_lr=5", "scheduler.final_lr=5 is above the peak"),
    ("scheduler.interval=epoch", "scheduler.interval"),
    ("hardware.precision=fp8", "hardware.precision=fp8"),
    ("hardware.processes=0", "hardware.processes=0"),
    ("hardware.processes=1000", "a machine may have up to 256"),
    ("hardware.workers=100000", "less than or equal to 256"),
    ("hardware.threads=1e9", "less than or equal to 1024"),
    ("hooks.a.every=3", "hooks.a needs a _target_"),
    ("hooks={a+b:{_target_:toys.Net}}", "a name is made of"),
    ("phases.a.match=x phases.a.optimizer._target_=torch.optim.SGD", "phase a has no learning rate"),
    ("phases.main.match=x optimizer@phases.main.optimizer=sgd", "Choose another name"),
    ("phases.a.match=x optimizer@phases.a.optimizer=sgd phases.a.start=1", "Did you mean start_step?"),
    ("hardware.loss_scale=8", "no effect"),
    ("hardware=multinode", "torchrun"),
    ("eval.metric=val/acuracy", "Did you mean val/accuracy?"),
    ("eval.only=true", "needs weights"),
    ("resume=nowhere", "nowhere does not exist"),
    ("resume=auto", "hydra.run.dir"),
    ("train.init_from=nowhere", "nowhere does not exist"),
    ("data=text data.path=nowhere.txt", "nowhere.txt"),
    ("data=text", "data.path"),
    ("data=stream train.max_epochs=1", "train.max_steps"),
    ("data=stream data.train.by_worker=false hardware.workers=2", "every worker yields the same"),
    ("data=points model=gpt", "does not fit"),
    ("model=convnet", "does not fit"),
    ("model=gpt model.vocab_size=5", "does not fit"),
    ("model=gpt model.n_head=3", "model.n_head=3"),
    ("model=mlp data=points model.out_features=1", "does not fit"),
    ("model=mlp data=points data.train.regression=true", "task=regression"),
    ("model._target_=nowhere.Net", "No module named 'nowhere'"),
    ("model._target_=toys.Nett", "Did you mean Net?"),
    ("optimizer=rmsprop optimizer._target_=torch.optim.LBFGS", "torch.optim.LBFGS needs a closure"),
    ("optimizer=rmsprop optimizer._target_=torch.optim.Muon", "Use optimizer=gmuon"),
    ("optimizer=rmsprop optimizer._target_=torch.optim.Rprop optimizer.weight_decay=0.1", "no effect"),
    ("param_groups.rules=[{match:nothing,lr:1}]", "nothing"),
    ("param_groups.rules=[{match:head.*,froze:true}]", "Did you mean frozen?"),
    ("-m seed=0,1 optimizer.lr=0.1,-1", "optimizer.lr=-1"),
    ("-m seed=range(0,1e9)", "1,000,000,000 jobs, and the limit is 10,000"),
    ("-m seed=shuffle(range(0,1000000000))", "the limit is 10,000"),
    ("-m seed=range(0,200) log.every=range(1,200)", "39,800 jobs"),
    ("-m seed=range(0,1,0)", "the limit is 10,000"),
    ("-m seed=range(3,1)", "no job"),
    ("-m hydra/sweeper=lr_search hydra.sweeper.n_trials=1000000", "the limit is 10,000"),
    ("-m optimizer.lr=interval(0,1)", "needs a search"),
    ("-m optimizer=adamw,adamv", "Did you mean adamw?"),
]
if not torch.cuda.is_available():
    MISTAKES += [("hardware=gpu", "no such GPU"), ("hardware=ddp", "no such GPU")]


@pytest.mark.parametrize(("words", "message"), MISTAKES)
def test_a_mistake_gets_one_message_and_leaves_nothing(words, message, capsys):
    assert command(*words.split()) == 2
    shown = capsys.readouterr().err
    assert message in shown and shown.count("Error:") == 1 and "Traceback" not in shown
    assert not list(Path().iterdir())


def test_a_broken_option_file_is_named(tmp_path, capsys):
    (tmp_path / "model").mkdir()
    for content, message in (
        ("_target_: [", "mine.yaml"),
        ("width: 3", "needs a _target_"),
        ("- 1", "model"),
    ):
        (tmp_path / "model" / "mine.yaml").write_text(content)
        assert train(["--config-dir", str(tmp_path), "model=mine"]) == 2
        assert message in capsys.readouterr().err


def test_an_exception_in_the_users_code_keeps_its_traceback(capsys):
    assert command("model.fail_on_rank=0") == 1
    shown = capsys.readouterr().err
    assert "Traceback" in shown and "toys.py" in shown and "my model is broken" in shown
    assert not list(Path().iterdir())


def test_a_dry_run_draws_the_schedule_and_leaves_nothing(capsys):
    assert (
        command(
            "dry_run=true", "optimizer=gmuon", "train.batch_size=4", "scheduler=onecycle", "~train.effective_batch_size"
        )
        == 0
    )
    shown = capsys.readouterr().out
    assert all(text in shown for text in ("█", "up.weight, down.weight", "depends on the number of ranks", "× √(4/32)"))
    assert not list(Path().iterdir())


def test_paths_need_no_second_pair_of_quotes():
    Path("café (1).txt").write_text("hello " * 300)
    fit(
        "résultats [1]",
        "data=text",
        "data.path=café (1).txt",
        "data.block_size=8",
        "model=mlp",
        "train.max_steps=1",
    )
    assert checkpoint("résultats [1]")["config"]["data"]["path"] == str(Path("café (1).txt").absolute())


def test_help_and_most_mistakes_need_no_torch():
    script = (
        "import sys; from trainer.cli import train\n"
        "print(train(['--help']), train(['optimizer.lr=-1']), train(['--cfg', 'job']), 'torch' in sys.modules)"
    )
    shown = subprocess.run([sys.executable, "-c", script], env=ENV, capture_output=True, text=True).stdout
    assert shown.endswith("0 2 0 False\n")
    assert all(option in shown for group in ("optimizer", "recipe", "hardware") for option in options(group))


def test_a_changed_file_is_read_again(tmp_path):
    (tmp_path / "model").mkdir()
    for width in (1, 2):
        (tmp_path / "model" / "mlp.yaml").write_text(f"_target_: a.b\nwidth: {width}")
        assert resolve(Composer(str(tmp_path)).request(["model=mlp"]))[0].model["width"] == width


def test_named_entries_need_no_plus_and_can_be_switched_off():
    for table in ("hooks", "eval.metrics", "data.val_sets"):
        entry = [f"{table}.a-1._target_=toys.Net", f"{table}.a-1.width=3"]
        assert dict(flatten(config(*entry).model_dump()))[f"{table}.a-1.width"] == 3
        assert config(*entry, f"{table}.a-1=null") == config(*entry, f"~{table}.a-1") == config()
    assert config("data.test={_target_:a.b}").data["test"] == {"_target_": "a.b"}
    assert not {"test", "val_sets"} & config("data.test=null").data.keys()
    assert config("tracker._target_=a.b", "tracker.c=1").tracker == {"_target_": "a.b", "c": 1}
    assert config("tracker=null") == config()


def test_a_phase_takes_options_and_has_the_rules_of_the_main_optimizer():
    phase = ["phases.critic.match=head.*", "optimizer@phases.critic.optimizer=sgd"]
    critic = config(*phase).phases["critic"]
    assert (critic.optimizer, critic.scheduler, critic.every) == (config("optimizer=sgd").optimizer, None, 1)
    both = config(
        *phase,
        "scheduler@phases.critic.scheduler=cosine",
        "phases.critic.optimizer.lr=0.5",
        "phases.critic.scheduler.warmup_steps=2",
    )
    alone = config("optimizer=sgd", "optimizer.lr=0.5", "scheduler.warmup_steps=2")
    assert (both.phases["critic"].optimizer, both.phases["critic"].scheduler) == (alone.optimizer, alone.scheduler)
    assert (both.optimizer, both.choices["optimizer"]) == (config().optimizer, "adamw")
