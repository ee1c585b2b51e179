"""From overrides to a request. Hydra picks the options, and the files are kept apart as layers for `layers.merge`."""

import argparse
import contextlib
import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from hydra.core.override_parser.types import Override
from hydra.errors import HydraException, MissingConfigException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf, open_dict
from omegaconf.errors import OmegaConfBaseException

from trainer.config import DEFAULTS
from trainer.config.hydra_bridge import Composition, File, Loader, literal, plain_list, search_path
from trainer.config.layers import (
    GROUPS,
    LAYER_GROUPS,
    OPEN_KEYS,
    OPTION_GROUPS,
    Layer,
    Request,
    Typed,
    combine,
    flatten,
    merge,
)
from trainer.config.overrides import parse_lines
from trainer.config.schema import Config
from trainer.config.secrets import redact
from trainer.errors import UsageError, suggest

_OURS = {*Config.model_fields, "per_option", "from_scratch"}
_EXTRAS = {"submitit": "slurm", "joblib": "joblib", "optuna": "optuna"}


@dataclass(frozen=True)
class _Options:
    """A composition, and the request that it makes before any value is typed."""

    composition: Composition
    request: Request
    lines: list[str]  # the overrides that Hydra was given
    schemas: list[str]  # the user's keys that have a structured config


# By search path, primary config and picks. A script's runs share an entry for as long as its files stay the same.
_COMPOSED: dict[tuple[str, ...], _Options] = {}


class Composer(Loader):
    """Hydra's config loader with our rules for layers. Launchers and sweepers compose through it.

    `folders` are extra folders to look in, as provider and path. They all come before the shipped configs.
    `cwd` is where the user started, if Hydra has left it since.
    """

    def __init__(
        self,
        config_dir: str | None = None,
        config_name: str | None = None,
        folders: Sequence[tuple[str, str]] = (),
        cwd: str = ".",
    ) -> None:
        self.cwd = _plain_folder(Path(cwd).absolute(), "The working directory")
        self.notes: list[str] = []
        self.stored: dict[str, Any] | None = None  # a run's config, which then stands in for the defaults
        if config_dir is not None:
            folder = _plain_folder(Path(config_dir), "--config-dir")
            if not folders and config_name is None:
                config_name = self._primary_in(folder)
            folders = [*folders, ("command-line", f"file://{folder}")]
        super().__init__(search_path(folders), (config_name or "config").removesuffix(".yaml"))
        self._composed: dict[tuple[str, ...], _Options] = {}  # a sweep's jobs see the files as they were at its start

    @classmethod
    def for_flags(cls, flags: argparse.Namespace) -> "Composer":
        """The composer for --config-path, --config-dir and --config-name."""
        path = flags.config_path
        if path is not None and not path.startswith("pkg://"):
            candidates = (
                Path(path),
                Path(sys.argv[0]).parent / path,
            )  # the second is Hydra's rule, but the script is ours
            path = str(_plain_folder(next(filter(Path.is_dir, candidates), candidates[0]), "--config-path"))
        return cls(flags.config_dir, flags.config_name, [] if path is None else [("main", path)])

    def _primary_in(self, folder: Path) -> str | None:
        """A folder of options may hold the config.yaml of something else."""
        for file in filter(Path.is_file, (folder / "config.yaml", folder / "config.yml")):
            if file.suffix == ".yaml" and DEFAULTS.encode() in file.read_bytes():
                return None
            self.notes.append(f"{file} is not used. That takes a config.yaml with defaults: [{DEFAULTS}, _self_]")
            return DEFAULTS
        return None

    def parse(self, lines: Sequence[str]) -> list[Override]:
        """The overrides in `lines`."""
        return parse_lines(lines, self)

    def refuse_sweeps(self, lines: Sequence[str]) -> None:
        """Refuses several values for one key, as a single run must."""
        for override in self.parse(lines):
            if override.is_sweep_override():
                raise UsageError(
                    f"{override.input_line} gives several values. Add -m to sweep over them; "
                    "for a list write [a,b], and quote a text that has commas."
                )

    def request(self, lines: Sequence[str]) -> Request:
        """The layers of one run. Swept overrides are left out: a sweep's jobs each have their own value."""
        return self._request(self.parse(lines))[1]

    def load(self, lines: Sequence[str]) -> tuple[DictConfig, Request]:
        """The request, and with it an unchecked config for Hydra's own use, as in `hydra.run.dir=runs/${seed}`."""
        overrides = self.parse(lines)
        options, request = self._request(overrides)
        config = options.composition.config()
        hydra = config.hydra
        with _plain_hydra_errors(), open_dict(config):
            for key in [key for key in config if key != "hydra"]:
                del config[key]
            config.update(merge(request, strict=False).values)
            for override in overrides:
                if _is_folder(override):
                    OmegaConf.update(config, override.key_or_group, override.value())
            hydra.overrides.hydra = [o.input_line for o in overrides if o.is_hydra_override()]
            hydra.overrides.task = request.lines
            hydra.runtime.cwd = str(self.cwd)
            hydra.job.override_dirname = _override_dirname(overrides, hydra.job.config.override_dirname)
        return config, request

    def load_configuration(self, config_name: str | None, overrides: list[str], *_: Any, **__: Any) -> DictConfig:
        """For what Hydra prints, such as --info. So it has no credentials."""
        config = self.load(overrides)[0]
        values = {key: value for key, value in OmegaConf.to_container(config).items() if key != "hydra"}  # type: ignore[union-attr]
        config.merge_with(redact(values))
        return config

    def compute_defaults_list(
        self, config_name: str | None, overrides: list[str], run_mode: RunMode, *_: Any, **__: Any
    ) -> Any:
        """For --info."""
        return super().compute_defaults_list(
            config_name, self._request(self.parse(overrides))[0].lines, RunMode.MULTIRUN
        )

    def load_sweep_config(self, master_config: DictConfig, sweep_overrides: list[str]) -> DictConfig:
        """The config of one job, for a launcher."""
        config = self.load([*plain_list(master_config.hydra.overrides.hydra), *sweep_overrides])[0]
        config.hydra.sweep.dir, config.hydra.mode = literal(master_config.hydra.sweep.dir), master_config.hydra.mode
        OmegaConf.copy_cache(master_config, config)  # one ${now:...} for all jobs
        return config

    def _request(self, overrides: list[Override]) -> tuple[_Options, Request]:
        for_hydra = [o for o in overrides if o.is_hydra_override() and not _is_folder(o)]
        for_task = [override for override in overrides if not override.is_hydra_override()]
        settings = [str(override.input_line) for override in for_hydra]
        picks, typed = [], []
        for override in for_task:
            if override.is_sweep_override():
                continue
            if self._is_pick(override, settings):
                picks.append(override)
            else:
                adds, line = override.is_add() or override.is_force_add(), str(override.input_line)
                typed.append(Typed(override.key_or_group, override.value(), line, adds, override.is_delete()))

        key = (*self.identity, *settings, *(str(o.input_line) for o in picks))
        if key not in self._composed:
            if key not in _COMPOSED or not _COMPOSED[key].composition.is_current():
                with _plain_hydra_errors():
                    _COMPOSED[key] = self._compose(settings, picks)
            self._composed[key] = _COMPOSED[key]
        options = self._composed[key]
        for entry in typed:
            if entry.key.partition(".")[0] in options.schemas and not (entry.adds or entry.deletes):
                with _plain_hydra_errors():
                    OmegaConf.update(options.composition.config(), entry.key, entry.value)
        lines = [str(override.input_line) for override in for_task]
        request = replace(options.request, typed=typed, lines=lines, notes=self.notes)
        return options, request if self.stored is None else _over_stored(request, self.stored)

    def _is_pick(self, override: Override, settings: list[str]) -> bool:
        group = override.key_or_group
        if isinstance(override.value(), dict) or group in ("seed", "resume", "dry_run", "profile"):
            return False
        return bool(group in GROUPS or override.package or ("." not in group and self.options(group, settings)))

    def _compose(self, settings: list[str], picks: list[Override]) -> _Options:
        lines = {_pick_key(pick): self._pick_line(pick, settings) for pick in picks}
        picked = set(lines)
        while True:
            try:
                composition = self.compose(
                    [*settings, *lines.values()], _experiment_last if "experiment" in picked else list
                )
            except HydraException as error:
                # A group that no defaults list has needs no `+`, unless its package looks like a slip.
                absent = re.match(r"Could not override '([^'@]+(?:@(.+?))?)'", str(error))
                if not absent or absent[1] not in lines or not f"{absent[2] or 'phases'}.".startswith(OPEN_KEYS):
                    raise
                lines[absent[1]] = f"+{lines[absent[1]]}"
                continue
            files, config = composition.files, composition.config()
            chosen: Any = OmegaConf.to_container(config.hydra.runtime.choices)
            # In Hydra the primary config's picks would beat those of an experiment that is typed.
            wanted = combine(file.picks for file in files if "experiment" in picked and _is_in(file, "experiment"))
            wanted = _picks_without_phases(files) | wanted
            lost = {g: f"{g}='{name}'" for g, name in wanted.items() if chosen.get(g, name) != name and g not in lines}
            if not lost:
                break
            lines |= lost
        if not any(file.lineage[0] == DEFAULTS and not file.package for file in files):
            raise UsageError(f"{self.config_name}.yaml lacks our keys. Start it with defaults: [{DEFAULTS}, _self_].")

        choices = dict.fromkeys(GROUPS) | {g: name for g, name in chosen.items() if name and not g.startswith("hydra/")}
        names = {_pick_key(pick): _names(pick) for pick in picks}
        choices |= {key: choices.get(key) or ",".join(options) or None for key, options in names.items()}
        own = [str(key) for key in config if key not in (*_OURS, "hydra")]
        base = combine(_ours(file.values) for file in files if _is_base(file))
        base |= OmegaConf.to_container(OmegaConf.masked_copy(config, own), enum_to_str=True)  # type: ignore[arg-type]
        stated = {key: _stated(files, key, choices) for key in picked}
        own_base = {key for f in files if _is_base(f) and not f.is_shipped for key, _ in flatten(f.values)}
        request = Request(base, self._layers(files, choices), [], choices, picked, [], stated, own_base)
        schemas = [
            key for key in own if OmegaConf.get_type(config, key) not in (dict, list, str, int, float, bool, None)
        ]
        return _Options(composition, request, [*settings, *lines.values()], schemas)

    def _pick_line(self, pick: Override, settings: list[str]) -> str:
        """A group's override as Hydra wants it."""
        group, key = pick.key_or_group, _pick_key(pick)
        names = _names(pick)
        if not names:
            if key in GROUPS and key not in (*LAYER_GROUPS, "tracker"):
                raise UsageError(f"{pick.input_line}: a run needs a {group}. Pick one with {group}=NAME.")
            return str(pick.input_line) if pick.is_delete() and key not in GROUPS else f"{key}=[]"
        spelled = [f"'{self._spelling(group, name, settings)}'" for name in names]
        value = f"[{','.join(spelled)}]" if isinstance(pick.value(), list) else spelled[0]
        return f"+{key}={value}" if pick.is_add() and key not in GROUPS else f"{key}={value}"

    def _spelling(self, group: str, name: str, settings: list[str]) -> str:
        if self.repository.config_exists(f"{group}/{name}"):
            return name
        options = self.options(group, settings) or []
        spellings = {option.lower(): option for option in options}
        if name in options or ("/" in name and self.options(f"{group}/{name.rpartition('/')[0]}", settings)):
            return name
        if name.lower() not in spellings:
            raise UsageError(
                f"Unknown option {group}={name}.{suggest(name.lower(), options)} The options are "
                f"{', '.join(options) or 'none'}; add your own with --config-dir."
            )
        return spellings[name.lower()]

    def _layers(self, files: list[File], choices: Mapping[str, str | None]) -> list[Layer]:
        """The files that go over the options, each with the options that its values were written for."""
        layers, owners = [], dict[str, str | None]()
        for file in files:
            path = file.lineage[0]
            if _is_base(file):
                owners |= file.picks if path == DEFAULTS else {}
                continue
            picks = file.picks
            if "data" in picks and choices["data"] == picks["data"]:  # with the task that its data picks
                picks = combine(f.picks for f in files if f.lineage[0] == f"data/{picks['data']}") | picks
            is_general = "/" in path and not _is_in(file, *LAYER_GROUPS)  # as debug/short is, for any option
            owners |= picks
            name = "=".join(path.split("/", 1)) if "/" in path else f"{path}.yaml"
            if values := _ours(file.values):
                layers.append(Layer(name, values, {**choices, **picks} if is_general else dict(owners)))
        return layers


def _over_stored(request: Request, stored: Mapping[str, Any]) -> Request:
    """An option that the command picks replaces the stored one. All else is stated, but how a default rate scales."""
    picked = {key: request.choices[key] for key in request.picked if request.choices[key] != stored["choices"].get(key)}
    kept = {key: value for key, value in stored.items() if key != "choices" and key not in picked}
    base, choices = {**request.base, **kept}, {**stored["choices"], **picked}
    stated = {key for key, _ in flatten(kept) if not key.startswith("lr_scaling.")}
    return replace(request, base=base, choices=choices, stated_in_base=stated)


def _plain_folder(folder: Path, name: str) -> Path:
    if not folder.is_dir():
        raise UsageError(f"{name} {folder} is not a folder. Give the one that holds your YAML.")
    if "${" in str(folder.resolve()):
        raise UsageError(f"{name} {folder} has ${{ in its path, which Hydra reads as an interpolation. Use another.")
    return folder.resolve()


def _is_folder(override: Override) -> bool:
    """Whether it only names the output folder, which is set afterwards so that runs can share a composition."""
    keys = ("hydra.run.dir", "hydra.sweep.dir", "hydra.sweep.subdir")
    return override.key_or_group in keys and not override.is_sweep_override()


def _pick_key(pick: Override) -> str:
    return pick.get_key_element().lstrip("+~")


def _names(pick: Override) -> list[str]:
    value = None if pick.is_delete() else pick.value()
    names = value if isinstance(value, list) else [value]
    return [str(name).removesuffix(".yaml").removesuffix(".yml") for name in names if name not in (None, "null")]


def _picks_without_phases(files: list[File]) -> dict[str, str]:
    """Undoes what a phase's option picks for the whole run, as schedule_free does its scheduler."""
    of_phases = [file for file in files if file.package.startswith("phases.")]
    others = combine(file.picks for file in files if file not in of_phases)
    return {group: others[group] for file in of_phases for group in file.picks if group in others}


def _is_in(file: File, *groups: str) -> bool:
    """Whether the file is an option of one of the groups, or was included by one."""
    return any(path.partition("/")[0] in groups and "/" in path for path in file.lineage)


def _is_base(file: File) -> bool:
    return file.lineage[0] == DEFAULTS or _is_in(file, *OPTION_GROUPS, "hardware")


def _ours(values: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in values.items() if key in _OURS}


def _experiment_last(files: list[File]) -> list[File]:
    """Moves the experiment over the primary config, which `[trainer_defaults, _self_]` would put over it."""
    end = 1 + max(index for index, file in enumerate(files) if len(file.lineage) == 1)
    return sorted(files[:end], key=lambda file: _is_in(file, "experiment")) + files[end:]


def _stated(files: list[File], key: str, choices: Mapping[str, str | None]) -> dict[str, Any]:
    """What the files of one pick state themselves."""
    group, _, package = key.partition("@")
    paths = {f"{group}/{name}" for name in (choices[key] or "").split(",")}
    elsewhere = tuple(other.partition("@")[2] for other in choices if other.startswith(f"{group}@") and other != key)
    own = [
        f
        for f in files
        if paths & {*f.lineage} and f.package.startswith(package) and not f.package.startswith(elsewhere)
    ]
    return {key: value for key, value in combine(file.values for file in own).items() if key != "hydra"}


def _override_dirname(overrides: list[Override], naming: DictConfig) -> str:
    """As Hydra's, but the same with `resume=auto`, and without credentials."""
    left_out = (*naming.exclude_keys, "resume")
    lines = [o.input_line for o in overrides if not o.is_hydra_override() and o.key_or_group not in left_out]
    return str(naming.item_sep.join(sorted(line.replace("=", naming.kv_sep, 1) for line in redact(lines))))


@contextlib.contextmanager
def _plain_hydra_errors() -> Iterator[None]:
    try:
        yield
    except MissingConfigException as error:
        for plugin, extra in _EXTRAS.items():
            if plugin in str(error.missing_cfg_file):
                raise UsageError(
                    f"{error.missing_cfg_file} needs the {extra} extra: pip install '.[{extra}]' in a checkout."
                ) from None
        cause = " ".join(str(error).split("Config search path")[0].split())
        raise UsageError(cause.replace("it's in your config search path", "--config-dir gives its folder")) from None
    except (HydraException, OmegaConfBaseException, ValueError, KeyError, OSError) as error:
        reason = error.__cause__ if error.__cause__ and not isinstance(error, OmegaConfBaseException) else ""
        cause = re.sub(r"\n\s+(reference|object)_type=.*", "", f"{error} {reason}")
        raise UsageError(f"Cannot compose the config: {' '.join(cause.split())}") from None
