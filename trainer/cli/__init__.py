"""`trainer-train`, and what all commands share. It imports no torch, so help and most mistakes are answered at once."""

import argparse
import functools
import os
import shlex
import signal
import sys
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from trainer.config.secrets import redact
from trainer.errors import RunError, UsageError
from trainer.parallel.allocator import keep_freed_memory
from trainer.parallel.launcher import launcher_rank
from trainer.tracking.console import say

if TYPE_CHECKING:
    from trainer.config.compose import Composer


def command(function: Callable[[list[str]], int]) -> Callable[..., int]:
    """Makes a command of a function from words to an exit status. Our errors become one line."""

    @functools.wraps(function)
    def run(argv: Sequence[str] | None = None) -> int:
        try:
            return function(list(sys.argv[1:] if argv is None else argv))
        except (UsageError, RunError) as error:
            rank_info = launcher_rank()
            if rank_info is None or rank_info.local_rank == 0:  # every rank finds the same mistake
                say(f"Error: {redact(str(error))}", error=True)
            return 2 if isinstance(error, UsageError) else 1
        except KeyboardInterrupt:
            return 128 + signal.SIGINT
        finally:
            _flush_output()

    del run.__wrapped__  # the signature is its own
    return run


def _flush_output() -> None:
    """Text that a closed pipe will not take would make Python complain as it exits."""
    try:
        sys.stdout.flush()
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except (OSError, ValueError, AttributeError):  # a terminal that has hung up, or no stdout at all
        pass


@command
def train(words: list[str]) -> int:
    """`trainer-train` and `python train.py`: one run, a sweep, or an answer to one of Hydra's flags."""
    from hydra.types import RunMode

    from trainer.config.hydra_bridge import use_basic_launcher
    from trainer.config.overrides import parse_words
    from trainer.launch.job import Caller, program
    from trainer.start.repeat import composer_for

    keep_freed_memory()
    flags = parse_words(words)
    composer = composer_for(flags)
    if flags.help or flags.hydra_help or flags.cfg or flags.info or flags.shell_completion:
        say(_answer(composer, flags))
        return 0
    config, request = composer.load(flags.overrides)
    is_sweep = flags.multirun or config.hydra.mode == RunMode.MULTIRUN
    if config.get("dry_run") is True and "submitit" in config.hydra.launcher._target_:  # a plan is made here
        is_sweep = flags.multirun or any(override.is_sweep_override() for override in composer.parse(flags.overrides))
        if is_sweep:
            use_basic_launcher(config)
    if is_sweep:
        from trainer.launch.sweep import sweep_for

        locations = {
            "--config-path": flags.config_path,
            "--config-dir": flags.config_dir,
            "--config-name": flags.config_name,
        }
        start = [program(), *(f"{flag} {shlex.quote(value)}" for flag, value in locations.items() if value)]
        return sweep_for(composer, config, flags.overrides, " ".join(start)).run()

    from trainer.launch.one_run import run_one
    from trainer.launch.processes import show_error

    composer.refuse_sweeps(flags.overrides)
    outcome = run_one(composer, config, request, Caller(program()))
    show_error(outcome)
    return outcome.exit_status


def _answer(composer: "Composer", flags: argparse.Namespace) -> str:
    from hydra.core.hydra_config import HydraConfig

    from trainer.config.help import config_text, help_text
    from trainer.config.hydra_bridge import as_hydra_config
    from trainer.launch.job import program
    from trainer.start.decide import preview

    if flags.shell_completion:
        return composer.answer(flags)
    config, request = composer.load(flags.overrides)
    for note in request.notes:
        say(f"Note: {note}", error=True)
    if flags.cfg and not flags.help:
        with as_hydra_config(config, stand_in=True):
            job = {} if flags.cfg == "hydra" else preview(request, composer.request).model_dump()
            return config_text(job, None if flags.cfg == "job" else HydraConfig.get(), flags.package, flags.resolve)
    if flags.help and not composer.has_own_help(config):
        return help_text(composer, request, program())
    return composer.answer(flags)
