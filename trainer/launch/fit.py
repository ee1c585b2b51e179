"""`trainer.fit`."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf

from trainer.config.adopt import adopt
from trainer.config.hydra_bridge import plain_list
from trainer.config.overrides import parse_words, quote
from trainer.errors import RunError, UsageError
from trainer.launch.job import Caller, Outcome, prepare, program
from trainer.launch.one_run import gives_way, run_one
from trainer.launch.output_folder import is_named
from trainer.launch.processes import run_ranks, show_error
from trainer.launch.sweep_job import membership
from trainer.parallel.stop import QUIET
from trainer.start.repeat import composer_for
from trainer.storage.run_folder import RunFolder


def fit(overrides: Sequence[str] | DictConfig, objects: Mapping[str, Any]) -> dict[str, Any]:
    """See `trainer.fit`."""
    given = {key: value for key, value in objects.items() if value is not None}
    if "val" in given and "train" not in given:
        raise UsageError("trainer.fit was given val_data without train_data. Give both.")
    if "task" in given and (isinstance(given["task"], type) or not callable(given["task"])):
        raise UsageError(f"trainer.fit was given task={given['task']!r}. Give an object to call as task(model, batch).")
    if not isinstance(hooks := given.get("hooks", {}), Mapping) or any(isinstance(h, type) for h in hooks.values()):
        raise UsageError('trainer.fit takes hooks as objects by name, as in hooks={"sampler": Sampler()}.')
    if not callable(given.get("collate", list)):
        raise UsageError("trainer.fit takes collate_fn as a function of a list of samples.")
    outcome = _fit_config(overrides, given) if isinstance(overrides, DictConfig) else _fit_overrides(overrides, given)
    if outcome.exception is not None:
        raise outcome.exception
    if outcome.status == "refused":
        raise UsageError(outcome.error)
    if outcome.status == "failed":
        show_error(outcome)
        raise RunError(outcome.error)
    if given.keys() & {"model", "task"} and outcome.folder is not None and not outcome.trained_here:
        from trainer.launch.given_model import take_trained_weights

        take_trained_weights(given, outcome.folder)
    if outcome.status != "finished" and outcome.stop > QUIET:
        # The run is saved; a script's loop over runs must not carry on as if nothing had been asked.
        raise KeyboardInterrupt if outcome.stop == 130 else SystemExit(outcome.stop)
    return outcome.summary


def _fit_overrides(words: Sequence[str], given: Mapping[str, Any]) -> Outcome:
    if isinstance(words, str | Mapping) or not all(isinstance(word, str) for word in words):
        raise UsageError('trainer.fit takes a list of overrides, as in ["optimizer=gmuon", "seed=1"], or a DictConfig.')
    flags = parse_words(list(words))
    composer = composer_for(flags)
    config, request = composer.load(flags.overrides)
    if flags.multirun or config.hydra.mode == RunMode.MULTIRUN:
        raise UsageError("trainer.fit makes one run, here. Call it in a loop, or use the command line.")
    composer.refuse_sweeps(flags.overrides)
    caller = Caller("the same call, adding" if given else "trainer-train", given, sets_up_logging=False)
    return run_one(composer, config, request, caller)


def _fit_config(cfg: DictConfig, given: Mapping[str, Any]) -> Outcome:
    hydra: Any = HydraConfig.get() if HydraConfig.initialized() else None
    if hydra is None or OmegaConf.is_missing(hydra.runtime, "output_dir"):  # from hydra.compose, as in a notebook
        hydra = cfg.hydra if OmegaConf.select(cfg, "hydra.runtime.choices") else None
        composer, request = adopt(cfg, hydra)
        lines = [] if hydra is None else [*plain_list(hydra.overrides.hydra), *plain_list(hydra.overrides.task)]
        if (folder := OmegaConf.select(cfg, "hydra.run.dir")) is not None:
            lines.append(f"hydra.run.dir={quote(str(folder))}")
        config = composer.load(lines)[0]
        OmegaConf.copy_cache(cfg, config)
        return run_one(composer, config, request, Caller("the same call, adding", given, True, sets_up_logging=False))

    # Inside the script's own Hydra job, which has its folder already.
    composer, request = adopt(cfg, hydra)
    folder = Path(hydra.runtime.output_dir)
    named = is_named(folder.relative_to(composer.cwd) if folder.is_relative_to(composer.cwd) else folder, cfg)
    sweep = None
    if not OmegaConf.is_missing(hydra.job, "num"):
        sweep = membership(hydra, composer.cwd / hydra.sweep.dir, f"job {hydra.job.num}", ".stop")
    request = replace(request, cache=OmegaConf.get_cache(cfg))
    named = named and (sweep is not None or not gives_way(request, hydra))
    job = prepare(request, composer, folder, named, Caller(program(), given, has_config=True), sweep)
    if isinstance(job, Outcome):
        return job
    if not RunFolder(job.start.folder).holds_run():  # else this is a script's second run, which gets a number
        job = replace(job, start=replace(job.start, folder_is_named=True))
    return run_ranks(job)
