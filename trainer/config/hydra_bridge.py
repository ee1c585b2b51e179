"""The only file that touches Hydra's insides. tests/config/test_hydra.py fails when one of them moves.

| private use                          | why                                                                    |
|--------------------------------------|------------------------------------------------------------------------|
| `get_args_parser`                    | `@hydra.main` reads only sys.argv, and exits by itself                 |
| `Hydra`                              | it answers --info, --hydra-help, a user's --help and shell completion  |
| `create_config_search_path`          | `hydra.initialize` is global, and a user's application may hold it     |
| `ConfigLoaderImpl`, two of its steps | `hydra.compose` gives the merged config; layers need the single files  |
| `ConfigRepository`, `FileConfigSource` | the scheme file:// cannot be given another reader                    |
| `Callbacks`                          | a run's folder is known only once `resume` is decided, so we start it  |
| `BasicSweeper.split_arguments`       | every job of a grid is checked before the sweep has a folder           |
| a sweeper's `launcher`               | no callback can check a batch of jobs, or turn their results to scores |
"""

import argparse
import contextlib
import copy
import io
import logging
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import Any, TypeVar

import hydra.utils
import hydra.version
from hydra._internal.callbacks import Callbacks
from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.config_repository import ConfigRepository
from hydra._internal.core_plugins.basic_sweeper import BasicSweeper
from hydra._internal.core_plugins.file_config_source import FileConfigSource
from hydra._internal.hydra import Hydra
from hydra._internal.utils import create_config_search_path, get_args_parser
from hydra.core.config_search_path import ConfigSearchPath, SearchPathQuery
from hydra.core.default_element import GroupDefault
from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.types import Override
from hydra.core.plugins import Plugins
from hydra.core.utils import JobReturn, JobRuntime, JobStatus, configure_log, env_override, setup_globals
from hydra.errors import InstantiationException
from hydra.plugins.config_source import ConfigResult
from hydra.types import HydraContext, RunMode
from omegaconf import DictConfig, OmegaConf, open_dict

from trainer.config import CONF, DEFAULTS
from trainer.config.layers import LAYER_GROUPS, nested
from trainer.config.secrets import keyed_texts, redact
from trainer.config.yaml_files import read_yaml
from trainer.errors import UsageError
from trainer.files import read_file

T = TypeVar("T")
Launch = Callable[[Sequence[Sequence[str]], int], Sequence[JobReturn]]


def flags_parser() -> argparse.ArgumentParser:
    """The parser of any Hydra application."""
    return get_args_parser()


def search_path(folders: Sequence[tuple[str, str]]) -> ConfigSearchPath:
    """Hydra's own configs, then `folders` (provider and path), then plug-ins and the shipped configs."""
    # A user's application has set these already, and keeps them.
    if type(hydra.version.getbase()) is object:
        hydra.version.setbase("1.3")
    if not HydraConfig.initialized():
        JobRuntime().set("name", "train")
    setup_globals()
    path = create_config_search_path(None)
    entries = path.get_path()
    entries[:] = [entry for entry in entries if entry.provider != "trainer"]  # the plug-in may be another checkout's
    for provider, folder in reversed(folders):
        path.append(provider, folder, SearchPathQuery("hydra"))
    path.prepend("trainer", f"file://{CONF}", SearchPathQuery("schema"))
    return path


@dataclass(frozen=True)
class File:
    """One file of a composition."""

    lineage: tuple[str, ...]  # its path, that of the file that included it, and so on up to the primary config
    package: str
    values: dict[str, Any]  # placed in their package
    picks: dict[str, str]  # the options that its defaults list picks, by group
    is_shipped: bool


@dataclass(frozen=True)
class Composition:
    """What Hydra composed, and from which files."""

    merged: DictConfig
    files: list[File]
    read: dict[Path, bytes | None] | None  # all that it depends on, or None if that is more than files

    def config(self) -> DictConfig:
        """A new copy of the merged config."""
        return copy.deepcopy(self.merged)

    def is_current(self) -> bool:
        """Whether composing again is sure to give the same."""
        return self.read is not None and all(_content(path) == content for path, content in self.read.items())


class _Folder(FileConfigSource):
    """A folder of configs that is read by `read_yaml`, and remembers which files it was asked for."""

    def __init__(self, provider: str, path: str) -> None:
        super().__init__(provider, path)
        self.read: dict[Path, bytes | None] = {}

    def _file(self, config_path: str) -> Path:
        return Path(self.path, config_path.removesuffix(".yaml") + ".yaml")

    def is_config(self, config_path: str) -> bool:
        file = self._file(config_path)
        self.read[file] = _content(file)
        if self.read[file] is None and file.with_suffix(".yml").is_file():
            raise UsageError(f"Hydra does not read {file.with_suffix('.yml')}. Rename it to {file.name}.")
        return self.read[file] is not None

    def load_config(self, config_path: str) -> ConfigResult:
        file = self._file(config_path)
        config, package = read_yaml(file, self.read[file] or b"")
        if config_path.partition("/")[0] in LAYER_GROUPS:
            package = package or "_global_"
        return ConfigResult(self.provider, self.full_path(), config, {"package": package})

    def list(self, config_path: str, results_filter: Any) -> list[str]:
        return FileConfigSource(self.provider, self.path).list(config_path, results_filter)


class _Repository(ConfigRepository):
    def __init__(self, path: ConfigSearchPath, primary: str) -> None:
        super().__init__(path)
        self._primary = primary

    def load_config(self, config_path: str) -> ConfigResult | None:
        """A group may stand in the defaults only once, so our `experiment` gives way to the primary config's."""
        result = super().load_config(config_path)
        if result and config_path == DEFAULTS != self._primary and result.defaults_list:
            primary = super().load_config(self._primary)
            if any(map(_adds_experiment, (primary and primary.defaults_list) or ())):
                result.defaults_list = [entry for entry in result.defaults_list if not _adds_experiment(entry)]
        return result

    def initialize_sources(self, config_search_path: ConfigSearchPath) -> None:
        super().initialize_sources(config_search_path)
        self.sources = [_Folder(s.provider, s.path) if s.scheme() == "file" else s for s in self.sources]
        self._path = config_search_path

    def __deepcopy__(self, memo: Any) -> "_Repository":
        return _Repository(self._path, self._primary)  # a true copy would hold the whole ConfigStore


def _adds_experiment(entry: Any) -> bool:
    return isinstance(entry, GroupDefault) and entry.group in ("experiment", "/experiment") and not entry.override


class _Application(Hydra):
    def compose_config(self, config_name: str | None, overrides: list[str], *_: Any, **__: Any) -> DictConfig:
        """Goes through `load_configuration`, which Hydra 1.4 would pass by."""
        return self.config_loader.load_configuration(config_name, overrides, RunMode.RUN)

    def _print_aliases(self, config_name: str | None, overrides: list[str], *_: Any, **__: Any) -> None:
        """Hydra 1.4 lists the overrides in this section of --info."""
        super()._print_aliases(config_name, redact(overrides))  # type: ignore[misc]


class Loader(ConfigLoaderImpl):
    """Hydra's config loader, which also hands out the single files of what it composes."""

    def __init__(self, path: ConfigSearchPath, config_name: str) -> None:
        super().__init__(path)
        self.repository = _Repository(path, config_name)
        self.config_name = config_name
        self.identity = (*(source.path for source in self.get_sources()), config_name, JobRuntime().get("name"))

    def compose(self, lines: Sequence[str], arrange: Callable[[list[File]], list[File]] = list) -> Composition:
        """Merges the files in the order that `arrange` gives them. A group that is still ??? is passed over."""
        self._arrange = arrange
        try:
            config = super().load_configuration(self.config_name, list(lines), RunMode.MULTIRUN)
        except RecursionError:
            own = [folder for folder in self._folders if folder.provider != "trainer"]
            files = [str(file) for folder in own for file, text in folder.read.items() if b"defaults" in (text or b"")]
            raise UsageError(f"A defaults list includes its own file. Look in {', '.join(files)}.") from None
        finally:
            del self._arrange
        read = {file: text for folder in self._folders for file, text in folder.read.items()}
        is_static = self._is_static and not config.hydra.searchpath and not config.hydra.job.env_copy
        return Composition(config, self._files, read if is_static else None)

    def options(self, group: str, lines: Sequence[str]) -> list[str] | None:
        """A group's options, also those that `hydra.searchpath` adds, or None if there is no such group."""
        repository = self._parse_overrides_and_create_caching_repo(self.config_name, list(lines))[1]
        return repository.get_group_options(group) if repository.group_exists(group) else None

    def _parse_overrides_and_create_caching_repo(self, *args: Any, **kwargs: Any) -> Any:
        parsed, repository = super()._parse_overrides_and_create_caching_repo(*args, **kwargs)
        self._folders = [source for source in repository.get_sources() if isinstance(source, _Folder)]
        return parsed, repository

    def _compose_config_from_defaults_list(self, defaults: list[Any], repo: Any) -> DictConfig:
        parents = {default.config_path: default.parent for default in defaults}
        self._is_static, self._files, by_file = True, [], {}
        for default in defaults:
            loaded = repo.load_config(default.config_path)
            lineage = [default.config_path, default.parent]
            while lineage[-1] in parents:
                lineage.append(parents[lineage[-1]])
            groups = [entry for entry in loaded.defaults_list if isinstance(entry, GroupDefault)]
            picks = {
                str(group.group).lstrip("/"): group.value
                for group in groups
                if isinstance(group.value, str) and group.package in (None, "_global_.task", "_global_.scheduler")
            }
            is_hydras = default.package.partition(".")[0] == "hydra"
            values: Any = {} if is_hydras else OmegaConf.to_container(loaded.config, enum_to_str=True)
            if not default.package and not isinstance(values, dict):
                raise UsageError(f"{default.config_path}.yaml must hold keys with their values, and holds a list.")
            is_shipped = loaded.path == f"file://{CONF}"
            file = File(tuple(lineage[:-1]), default.package, nested(default.package, values), picks, is_shipped)
            by_file[id(file)] = default
            self._files.append(file)
            is_file = loaded.path.startswith("file://")
            self._is_static &= (is_file or is_hydras) and "${" not in repr(loaded.defaults_list)
        self._files = self._arrange(self._files)
        return super()._compose_config_from_defaults_list([by_file[id(file)] for file in self._files], repo)

    def answer(self, flags: argparse.Namespace) -> str:
        """What Hydra prints for --info, --shell-completion, --hydra-help or --help."""
        application, root = _Application(JobRuntime().get("name"), self), logging.getLogger()
        handlers, level = root.handlers[:], root.level
        root.handlers.clear()
        with contextlib.redirect_stdout(io.StringIO()) as text, as_hydra_config(None):
            try:
                if flags.info:
                    application.show_info(flags.info, self.config_name, flags.overrides)
                elif flags.shell_completion:
                    application.shell_completion(self.config_name, flags.overrides)
                else:
                    show = application.hydra_help if flags.hydra_help else application.app_help
                    show(self.config_name, flags_parser(), flags)
            except ValueError as error:
                raise UsageError(str(error)) from None
            finally:
                root.handlers[:] = handlers
                root.setLevel(level)
        return text.getvalue().rstrip("\n")

    def has_own_help(self, config: DictConfig) -> bool:
        """Whether the user has changed `hydra.help`."""
        return self.read("hydra/help/default") != OmegaConf.to_container(config.hydra.help)

    def read(self, path: str) -> Any:
        """The values in one file."""
        return OmegaConf.to_container(self.repository.load_config(path).config)  # type: ignore[union-attr]


def compose_plainly(loader: Loader, lines: list[str]) -> DictConfig:
    """What Hydra alone makes of the same files and overrides."""
    return ConfigLoaderImpl(loader.get_search_path()).load_configuration(loader.config_name, lines, RunMode.RUN)


def _content(file: Path) -> bytes | None:
    try:
        return file.read_bytes() if file.is_file() else None
    except OSError as error:
        raise UsageError(f"Cannot read {file}: {error.strerror}.") from None


@contextlib.contextmanager
def as_hydra_config(config: DictConfig | None, stand_in: bool = False) -> Iterator[None]:
    """Makes `config` the one behind `HydraConfig.get()` and `${hydra:...}`, and then puts back the one before.

    A `stand_in` is for checks that come before any job has a number or a folder.
    """
    if config is not None and stand_in:
        config = copy.deepcopy(config)
        config.hydra.job.id, config.hydra.job.num, config.hydra.runtime.output_dir = "0", 0, config.hydra.runtime.cwd
    holder = HydraConfig.instance()
    before = holder.cfg
    try:
        if config is not None:
            holder.cfg = config  # type: ignore[assignment]  # unlike set_config, this follows changes and copies nothing
        yield
    finally:
        holder.cfg = before


@dataclass(frozen=True)
class HydraJob:
    """What a Hydra job sets up in its process, for a rank that is started in another."""

    config: Any
    logs: bool

    @classmethod
    def current(cls, logs: bool) -> "HydraJob":
        """That of this process."""
        return cls(HydraConfig.instance().cfg, logs)

    def enter(self) -> None:
        """Makes `HydraConfig.get()`, `get_original_cwd()` and the job's logging work in this process."""
        if self.config is not None:
            setup_globals()
            HydraConfig.instance().cfg = self.config
            if self.logs:
                _configure_log(self.config.hydra)


class HydraRun(contextlib.ExitStack):
    """What Hydra does around a single run. Its own `run_job` would make the folder before we could refuse it."""

    def __init__(self, config: DictConfig) -> None:
        super().__init__()
        self._config = config
        self._result = JobReturn(plain_list(config.hydra.overrides.task), config, config, None, config.hydra.job.name)
        self._result.status, self._result.return_value = JobStatus.FAILED, UsageError("The run did not start.")

    def __enter__(self) -> "HydraRun":
        config, name = self._config, self._config.hydra.job.config_name
        self._callbacks = _callbacks(config)
        self.enter_context(as_hydra_config(config))
        self.enter_context(env_override(config.hydra.job.env_set))
        self._callbacks.on_run_start(config=config, config_name=name)
        self.callback(self._callbacks.on_run_end, config=config, config_name=name, job_return=self._result)
        return self

    @contextlib.contextmanager
    def job(self, folder: Path, logs: bool) -> Iterator[None]:
        """Sets up the working directory, logging and the .hydra folder, and calls the job's callbacks."""
        node = self._config.hydra
        node.runtime.output_dir = literal(folder)
        with contextlib.chdir(folder) if node.job.chdir else contextlib.nullcontext():
            self._result.working_dir = os.fspath(Path.cwd())
            if logs:
                _configure_log(node)
            if node.output_subdir is not None:
                values: Any = OmegaConf.to_container(self._config, enum_to_str=True)
                saved = {"hydra": {"hydra": values.pop("hydra")}, "config": values, "overrides": self._result.overrides}
                (folder / node.output_subdir).mkdir(parents=True, exist_ok=True)
                for name, content in saved.items():
                    OmegaConf.save(redact(content), folder / node.output_subdir / f"{name}.yaml")
            self._callbacks.on_job_start(config=self._config, task_function=None)
            try:
                yield
            finally:
                self._callbacks.on_job_end(config=self._config, job_return=self._result)

    def report(self, outcome: T) -> T:
        """Makes `outcome` the job's return value for the callbacks, and returns it."""
        self._result.status, self._result.return_value = JobStatus.COMPLETED, outcome
        return outcome


def _callbacks(config: DictConfig) -> Any:
    if config.hydra.runtime.cwd not in sys.path:  # they are the user's own code
        sys.path.append(config.hydra.runtime.cwd)
    try:
        with as_hydra_config(config), _trusting(config.hydra.callbacks):
            return Callbacks(config)
    except InstantiationException as error:
        raise UsageError(f"hydra.callbacks: {' '.join(str(error).split())}") from None


def _configure_log(node: DictConfig) -> None:
    with _trusting(node.job_logging):
        configure_log(node.job_logging, node.verbose)


def _trusting(node: Any) -> contextlib.AbstractContextManager[Any]:
    """Hydra 1.4 wants a whitelist of what it calls. This node is from the user's files, never from a stored run."""
    if node is None or not (whitelist := getattr(hydra.utils, "execution_whitelist", None)):
        return contextlib.nullcontext()
    texts = keyed_texts(OmegaConf.to_container(node))
    names = [name for key, name in texts if key.endswith(("_target_", ".class", ".()")) or name.startswith("ext://")]
    return whitelist([name.removeprefix("ext://") for name in names])


def redact_file(file: Path) -> None:
    """Takes the credentials out of one of Hydra's own records, if it exists."""
    if (content := read_file(file)) is not None and (clean := redact(content)) != content:
        OmegaConf.save(clean, file)


def grid(overrides: list[Override]) -> list[list[str]]:
    """The overrides of each job, as Hydra's basic sweeper will make them."""
    return BasicSweeper.split_arguments(overrides, None)[0]


def run_sweeper(loader: Loader, config: DictConfig, task: Any, around: Callable[..., Sequence[JobReturn]]) -> None:
    """Runs the configured sweeper, whose batches of jobs go through `around(launch, jobs, first_number)`."""
    callbacks = _callbacks(config)
    callbacks.on_multirun_start(config=config, config_name=loader.config_name)
    try:
        context = HydraContext(loader, callbacks)
        sweeper: Any = Plugins.instance().instantiate_sweeper(config=config, hydra_context=context, task_function=task)
        inner = getattr(sweeper, "sweeper", sweeper)  # Hydra's plug-ins wrap the one that does the work
        launcher = inner.launcher
        inner.launcher = SimpleNamespace(
            launch=lambda jobs, initial_job_idx: around(launcher.launch, jobs, initial_job_idx)
        )
        # A launcher would list the overrides, credentials and all. Each job prints a heading of its own.
        logging.getLogger(type(launcher).__module__.rpartition(".")[0]).setLevel(logging.WARNING)
        sweeper.sweep(arguments=plain_list(config.hydra.overrides.task))
    finally:
        callbacks.on_multirun_end(config=config, config_name=loader.config_name)


def plain_list(lines: Any) -> list[str]:
    """A list of overrides in Hydra's config, with the interpolations left in."""
    return list(OmegaConf.to_container(lines))  # type: ignore[arg-type]


def literal(text: object) -> str:
    """`text` as a config value in which nothing is interpolated."""
    return str(text).replace("${", "\\${")


def use_basic_launcher(config: DictConfig) -> None:
    """A sweep's jobs then run in this process. Their own configs keep the launcher that was chosen."""
    with open_dict(config.hydra):
        del config.hydra["launcher"]
        config.hydra.launcher = {"_target_": "hydra._internal.core_plugins.basic_launcher.BasicLauncher"}
