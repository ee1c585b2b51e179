"""`trainer.fit`."""

from collections.abc import Sequence
from typing import Any

from hydra.types import RunMode

from trainer.checkpoint.store import has_checkpoint
from trainer.cli import parse_arguments
from trainer.config.compose import Composer
from trainer.errors import RunError, UsageError
from trainer.launch.ranks import show_error
from trainer.launch.single import run_one
from trainer.stop import QUIET


def fit(overrides: Sequence[str], model: Any, train_data: Any, val_data: Any) -> dict[str, Any]:
    if isinstance(overrides, str) or not all(isinstance(line, str) for line in overrides):
        raise UsageError('trainer.fit takes a list of overrides, as in ["optimizer=gmuon", "seed=1"].')
    if val_data is not None and train_data is None:
        raise UsageError("trainer.fit was given val_data without train_data. Give both.")
    arguments = parse_arguments(list(overrides))
    composer = Composer(arguments.config_dir)
    config = composer.load_configuration("config", arguments.overrides, RunMode.RUN)
    if arguments.multirun or config.hydra.mode == RunMode.MULTIRUN:
        raise UsageError("trainer.fit makes one run, here. Call it in a loop, or use the command line.")
    composer.refuse_sweeps(arguments.overrides)
    given = {
        key: value for key, value in (("model", model), ("train", train_data), ("val", val_data)) if value is not None
    }
    outcome = run_one(
        composer,
        config,
        arguments.overrides,
        "trainer-train" if not given else "the same call, adding",
        given,
    )
    if outcome.exception is not None:
        raise outcome.exception
    if outcome.status == "refused":
        raise UsageError(outcome.error)
    if outcome.status == "failed":
        show_error(outcome)
        raise RunError(outcome.error)
    if model is not None and outcome.folder is not None and not outcome.trained_here:
        from trainer.checkpoint.weights import load_weights, read_weights

        if has_checkpoint(outcome.folder):
            path, state = read_weights(outcome.folder)
            load_weights(getattr(model, "_orig_mod", model), state["model"], str(path))
    if outcome.status != "finished" and outcome.stop > QUIET:
        # The run is saved; a script's loop over runs must not carry on as if nothing had been asked.
        raise KeyboardInterrupt if outcome.stop == 130 else SystemExit(outcome.stop)
    return outcome.summary
