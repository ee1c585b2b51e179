"""The commands. Nothing here imports torch, so that help and most mistakes are answered at once."""

import argparse
import os
import shlex
import signal
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NoReturn

from trainer.errors import UsageError
from trainer.hardware.allocator import keep_freed_memory
from trainer.hardware.launcher import given_place
from trainer.secrets import redact
from trainer.tracking.console import say


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}. Overrides are written key=value, without dashes; see --help.")


def parse_arguments(words: list[str]) -> argparse.Namespace:
    if "WANDB_SWEEP_ID" in os.environ:  # `wandb agent` writes --key=value
        words = [w[2:] if w.startswith("--") and "=" in w and not w.startswith("--config-dir") else w for w in words]
    parser = _Parser(add_help=False, allow_abbrev=False)
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--help", "-h", action="store_true")
    parser.add_argument("--multirun", "-m", action="store_true")
    parser.add_argument("--config-dir", "-cd")
    parser.add_argument("--cfg", "-c", choices=["job", "hydra", "all"])
    parser.add_argument("--package", "-p")
    parser.add_argument("--resolve", action="store_true")  # as in Hydra; the job's config is always resolved
    return parser.parse_intermixed_args(words)


def train(argv: Sequence[str] | None = None) -> int:
    return _with_plain_errors(lambda: _train(parse_arguments(list(sys.argv[1:] if argv is None else argv))))


def _train(arguments: argparse.Namespace) -> int:
    from hydra.types import RunMode

    from trainer.config.compose import Composer

    keep_freed_memory()
    composer, lines, program = Composer(arguments.config_dir), arguments.overrides, _program()
    if arguments.help:
        from trainer.config.help import help_text

        say(help_text(composer, program, arguments.config_dir))
        return 0
    config = composer.load_configuration("config", lines, RunMode.RUN)
    if arguments.cfg:
        composer.stand_in_for_job(config)
        say(_show_config(composer, config, arguments))
        return 0
    if arguments.multirun or config.hydra.mode == RunMode.MULTIRUN:
        from trainer.launch.sweep import run_sweep

        folder = f" --config-dir {shlex.quote(arguments.config_dir)}" if arguments.config_dir else ""
        return run_sweep(composer, config, lines, program + folder)

    from trainer.launch.ranks import show_error
    from trainer.launch.single import run_one

    composer.refuse_sweeps(lines)
    outcome = run_one(composer, config, lines, program)
    show_error(outcome)
    return outcome.exit_status


def _show_config(composer: Any, config: Any, arguments: argparse.Namespace) -> str:
    import yaml
    from omegaconf import OmegaConf

    from trainer.config.resolve import resolve

    shown: Any = {} if arguments.cfg == "hydra" else resolve(composer.request(arguments.overrides))[0].model_dump()
    if arguments.cfg != "job":
        shown["hydra"] = OmegaConf.to_container(config.hydra)
    for part in arguments.package.split(".") if arguments.package else ():
        if not isinstance(shown, dict) or part not in shown:
            raise UsageError(f"--package {arguments.package} is not in the config.")
        shown = shown[part]
    return (
        yaml.safe_dump(redact(shown), sort_keys=False, allow_unicode=True)
        if arguments.cfg == "job"
        else OmegaConf.to_yaml(shown)
    )


def _program() -> str:
    script = Path(sys.argv[0])
    if script.suffix != ".py" or script.name == "__main__.py":
        return "trainer-train"
    launcher = "python"
    if "TORCHELASTIC_RUN_ID" in os.environ and (place := given_place()):
        nodes = f" --nnodes {place.size // place.local_size}" * (place.size > place.local_size)
        launcher = f"torchrun{nodes} --nproc-per-node {place.local_size}"
    return f"{launcher} {shlex.quote(sys.argv[0])}"


def export(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser("trainer-export", description="Write a run's weights alone, as safetensors.")
    parser.add_argument("source", type=Path, metavar="RUN_OR_CHECKPOINT")
    parser.add_argument("out", type=Path, metavar="OUT.safetensors")
    parser.add_argument("--ema", action="store_true", help="the EMA weights in place of the raw ones")
    arguments = parser.parse_args(argv)

    def write() -> int:
        from trainer.checkpoint import weights

        say(weights.export(arguments.source, arguments.out, arguments.ema))
        return 0

    return _with_plain_errors(write)


def _with_plain_errors(command: Callable[[], int]) -> int:
    try:
        return command()
    except UsageError as error:
        place = given_place()
        if place is None or place.local_rank == 0:  # every rank finds the same mistake
            say(f"Error: {redact(str(error))}", error=True)
        return 2
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
