"""Hydra picks the options and parses the overrides; the layers are kept apart for `layers.merge`."""

import copy
import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import hydra.version
import yaml
from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.utils import create_config_search_path
from hydra.core.config_search_path import SearchPathQuery
from hydra.core.default_element import GroupDefault
from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override
from hydra.core.utils import setup_globals
from hydra.errors import HydraException, MissingConfigException, OverrideParseException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf, open_dict
from omegaconf.errors import OmegaConfBaseException

from trainer.config.layers import OPTION_GROUPS, Layer, Request, Typed, merge
from trainer.errors import UsageError, suggest

_PACKAGE = Path(__file__).resolve().parents[1]
CONF = _PACKAGE / "conf" if (_PACKAGE / "conf").is_dir() else _PACKAGE.parent / "conf"
LAYER_GROUPS = ("recipe", "experiment")
GROUPS = (*OPTION_GROUPS, "hardware", *LAYER_GROUPS)
_EXTRAS = {"submitit": "slurm", "joblib": "joblib", "optuna": "optuna"}
_Composition = tuple[DictConfig, dict[str, Any], list[Layer]]
# By search path and overrides: the files that a composition read, and its result.
_COMPOSED: dict[tuple[str, ...], tuple[dict[Path, bytes | None], _Composition]] = {}


class Composer(ConfigLoaderImpl):
    """Hydra's config loader, with our rules for layers. Launchers and sweepers compose through it."""

    def __init__(self, config_dir: str | None = None) -> None:
        hydra.version.setbase("1.3")
        setup_globals()
        search_path = create_config_search_path(str(CONF))
        if config_dir is not None:
            if not Path(config_dir).is_dir():
                raise UsageError(f"--config-dir {config_dir} is not a folder. Give the one that holds your YAML.")
            # Before ours, so that a user's model/mlp.yaml is not silently passed over; but never in place of
            # our config.yaml.
            before = SearchPathQuery("schema" if (Path(config_dir) / "config.yaml").exists() else "main")
            search_path.prepend("command-line", f"file://{Path(config_dir).resolve()}", before)
        super().__init__(search_path)
        self._files: list[Path] = []
        self._layers: list[Layer] = []
        self.sweep_dir: str | None = None  # once a sweep has claimed its folder

    def parse(self, lines: Sequence[str]) -> list[Override]:
        parser = OverridesParser.create(self)
        try:
            return parser.parse_overrides([_quote_if_needed(parser, line) for line in lines])
        except OverrideParseException as error:
            raise UsageError(
                f"Cannot read the override {error.override!r}: {str(error).splitlines()[0]}. Write key=value, "
                "and quote a value that has special characters: \"key='a (b)'\"."
            ) from None

    def refuse_sweeps(self, lines: Sequence[str]) -> None:
        for override in self.parse(lines):
            if override.is_sweep_override():
                raise UsageError(
                    f"{override.input_line} gives several values. Add -m to sweep over them; "
                    "for a list write [a,b], and quote a text that has commas."
                )

    @staticmethod
    def stand_in_for_job(config: DictConfig) -> None:
        """Lets `${hydra:...}` resolve in the checks that come before any job has started."""
        stand_in = copy.deepcopy(config)
        stand_in.hydra.job.id, stand_in.hydra.job.num = "0", 0
        stand_in.hydra.runtime.output_dir = stand_in.hydra.runtime.cwd
        HydraConfig.instance().set_config(stand_in)

    def request(self, lines: Sequence[str]) -> Request:
        """The layers of one run. Swept overrides are left out: a sweep's jobs each have their own value."""
        return self._compose(lines)[1]

    def load_configuration(
        self,
        config_name: str | None,
        overrides: list[str],
        run_mode: RunMode,
        from_shell: bool = True,
        validate_sweep_overrides: bool = True,
    ) -> DictConfig:
        """The config for Hydra's own use, as in `hydra.run.dir=runs/${seed}`. It is not validated."""
        composed, request = self._compose(overrides)
        config = OmegaConf.create(merge(request, strict=False).values)
        config.hydra = composed.hydra
        parsed = self.parse(overrides)
        with open_dict(config.hydra):
            config.hydra.overrides.task = [o.input_line for o in parsed if not o.is_hydra_override()]
            config.hydra.runtime.cwd = os.fspath(Path.cwd())
            if self.sweep_dir is not None:
                config.hydra.sweep.dir = self.sweep_dir
            naming = config.hydra.job.config.override_dirname
            config.hydra.job.override_dirname = naming.item_sep.join(
                sorted(
                    str(o.input_line).replace("=", naming.kv_sep, 1)
                    for o in parsed
                    if not o.is_hydra_override() and o.key_or_group not in (*naming.exclude_keys, "resume")
                )
            )
        return config

    def _compose(self, lines: Sequence[str]) -> tuple[DictConfig, Request]:
        for_hydra, typed, picked, task_lines = [], [], set(), []
        for override in self.parse(lines):
            key, line = override.key_or_group, str(override.input_line)
            if override.is_hydra_override():
                for_hydra.append(line)
                continue
            task_lines.append(line)
            if override.is_sweep_override():
                continue
            if override.package is not None and key in GROUPS and not override.is_delete():
                for_hydra.append(line)
            elif key in GROUPS and not isinstance(override.value(), dict):
                for_hydra.append(self._pick(override))
                picked.add(key)
            elif self.repository.group_exists(key) and not isinstance(override.value(), dict):
                for_hydra.append(line)
            else:
                adds = override.is_add() or override.is_force_add()
                typed.append(Typed(key, override.value(), line, adds, override.is_delete()))
        # The jobs of a sweep differ mostly in values, so they share one composition.
        cache_key = (*(source.path for source in self.get_sources()), *for_hydra)
        read, composition = _COMPOSED.get(cache_key, ({}, None))
        if composition is None or read != _contents(read):
            composition = self._compose_groups(for_hydra)
            _COMPOSED[cache_key] = _contents(self._files), composition
        composed, base, layers = composition
        choices = {group: composed.hydra.runtime.choices.get(group) for group in GROUPS}
        return composed, Request(copy.deepcopy(base), layers, typed, choices, picked, task_lines)

    def _pick(self, override: Override) -> str:
        group = override.key_or_group
        if override.is_delete() or override.value() is None or override.value() == "null":
            if group in (*LAYER_GROUPS, "tracker"):
                return f"{group}=[]" if self.repository.group_exists(group) else f"{group}=null"
            raise UsageError(f"{override.input_line}: a run needs a {group}. Pick one with {group}=NAME.")
        name, options = str(override.value()).removesuffix(".yaml"), self.repository.get_group_options(group)
        if name not in options and not self.repository.config_exists(f"{group}/{name}"):
            spellings = {option.lower(): option for option in options}
            if name.lower() not in spellings:
                raise UsageError(
                    f"Unknown option {group}={name}.{suggest(name.lower(), options)} The options are "
                    f"{', '.join(options)}; add your own with --config-dir."
                )
            name = spellings[name.lower()]
        return f"{group}='{name}'"

    def _compose_groups(self, lines: list[str]) -> tuple[DictConfig, dict[str, Any], list[Layer]]:
        try:
            composed = super().load_configuration("config", lines, RunMode.RUN)
        except MissingConfigException as error:
            for plugin, extra in _EXTRAS.items():
                if plugin in str(error.missing_cfg_file):
                    raise UsageError(
                        f"{error.missing_cfg_file} needs the {extra} extra: pip install '.[{extra}]' in a checkout."
                    ) from None
            raise UsageError(str(error).split("Config search path")[0].strip()) from None
        except (HydraException, yaml.YAMLError, ValueError, OSError) as error:
            for line in lines:  # a group at a new package needs no `+`
                if "@" in line and f"use +{line}" in str(error):
                    return self._compose_groups([f"+{other}" if other == line else other for other in lines])
            raise UsageError(f"Cannot compose the config: {str(error) or error.__cause__}") from None
        if composed.hydra.job.chdir:
            raise UsageError("hydra.job.chdir=true is not supported: paths stay relative to where you start.")
        return composed, _plain(composed), self._layers

    def _compose_config_from_defaults_list(self, defaults: list[Any], repo: Any) -> DictConfig:
        files = [default for default in defaults if default.config_path.split("/")[0] in LAYER_GROUPS]
        config = super()._compose_config_from_defaults_list([d for d in defaults if d not in files], repo)
        folders = [Path(source.path) for source in repo.get_sources() if source.scheme() == "file"]
        self._files = [folder / f"{default.config_path}.yaml" for folder in folders for default in defaults]
        owners = self._picks_of(repo, "config")
        self._layers = []
        for file in files:
            group, name = file.config_path.split("/", 1)
            loaded = self._load_single_config(default=file, repo=repo).config
            assert isinstance(loaded, DictConfig)
            if file.package == group:  # written without "# @package _global_"
                loaded = loaded[group]
            if "hydra" in loaded:
                config.hydra.merge_with(loaded.hydra)
            owners = owners | self._picks_of(repo, file.config_path)
            self._layers.append(Layer(f"{group}={name}", _plain(loaded), owners))
        return config

    @staticmethod
    def _picks_of(repo: Any, path: str) -> dict[str, str]:
        """The options that a file's defaults list picks, with the task that its data picks."""
        picks = {
            default.group.lstrip("/"): default.value
            for default in repo.load_config(path).defaults_list
            if isinstance(default, GroupDefault) and default.group and isinstance(default.value, str)
            if default.package in (None, "_global_.task")
        }
        if "data" in picks and repo.config_exists(f"data/{picks['data']}"):
            return Composer._picks_of(repo, f"data/{picks['data']}") | picks
        return picks


def hydra_folder(config: DictConfig, key: str) -> tuple[Path, bool]:
    """The folder `hydra.<key>`, and whether the user named it: one with the time in it is another each time."""
    section, name = key.split(".")
    written: Any = OmegaConf.to_container(config.hydra[section])
    try:
        return Path(str(config.hydra[section][name])).expanduser().absolute(), "${now:" not in str(written[name])
    except OmegaConfBaseException as error:
        raise UsageError(f"hydra.{key}: {str(error).splitlines()[0]}") from None


def _contents(files: Iterable[Path]) -> dict[Path, bytes | None]:
    return {file: file.read_bytes() if file.is_file() else None for file in files}


def _plain(config: DictConfig) -> dict[str, Any]:
    values: Any = OmegaConf.to_container(OmegaConf.masked_copy(config, [str(k) for k in config if k != "hydra"]))
    return dict(values)


def quote(value: str) -> str:
    """`value` as a literal string in Hydra's override grammar."""
    return "'" + value.replace("${", "\\${").replace("'", "\\'") + "'"


def _quote_if_needed(parser: OverridesParser, line: str) -> str:
    """Lets a path or a name have accents, brackets or '=' without a second pair of quotes."""
    key, equals, value = line.partition("=")
    if not equals or not key.endswith(("path", "dir", "resume", "init_from", "name", "group", "project")):
        return line
    try:
        parser.parse_override(line)
    except Exception:
        return f"{key}={quote(value)}"
    return line
