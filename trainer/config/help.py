"""The answers to --help and --cfg."""

import sys
from pathlib import Path
from typing import Any

import yaml
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from trainer.config import DEFAULTS
from trainer.config.compose import Composer
from trainer.config.layers import GROUPS, OPTION_GROUPS, Request, flatten, merge
from trainer.config.reference import described_keys
from trainer.config.schema import Config
from trainer.config.secrets import redact
from trainer.errors import UsageError, suggest

_EXAMPLES = """\
  {0} optimizer=gmuon scheduler=cosine
  {0} data=text data.path=FILE model.n_layer=6 train.max_steps=2000
  {0} data=fashion_mnist model=convnet hardware=ddp_cpu
  {0} recipe=lcm scheduler=wsd dry_run=true
  {0} resume=RUN_FOLDER
  {0} -m optimizer=adamw,gmuon optimizer.lr=1e-3,3e-3,1e-2 seed=0,1,2"""
_FLAGS = """\
  -m, --multirun        sweep over the comma-separated values
  --config-dir DIR      also take options from DIR/GROUP/NAME.yaml, and your primary config from DIR/config.yaml
  --config-name NAME    another primary config, which starts with defaults: [trainer_defaults, _self_]
  --cfg job|hydra|all   print the config and stop; with --package KEY, one part of it
  --hydra-help          Hydra's other flags, such as --info and shell completion"""


def help_text(composer: Composer, request: Request, command: str) -> str:
    """The groups, options and keys that this command has, the user's own among them."""
    lines = [f"usage: {command} [-m] [--config-dir DIR] [GROUP=OPTION ...] [KEY=VALUE ...]", "", "Examples"]
    lines += [_EXAMPLES.format(command), "", "Groups and options (* is chosen)"]
    folders = [Path(source.path) for source in composer.get_sources() if source.scheme() == "file"]
    for group in dict.fromkeys([*GROUPS, *composer.list_groups("")]):
        if group != "hydra" and (options := composer.options(group, [])):
            lines.append(f"  {group}")
            for option in options:
                name = f"{option}*" if option == request.choices.get(group) else option
                lines.append(f"    {name:<17} {_summary([f / group / f'{option}.yaml' for f in folders])}".rstrip())
    files = {"": f"{DEFAULTS}.yaml"} | {f"{g}.": f"{g}/{request.choices.get(g)}.yaml" for g in OPTION_GROUPS}
    for prefix, name in files.items():
        for file in [folder / name for folder in folders if (folder / name).is_file()][:1]:
            lines += [
                "",
                f"Keys of {name.removesuffix('.yaml').replace('/', '=')}" if prefix else "Keys, with their defaults",
            ]
            keys = described_keys(file, prefix)
            lines += [f"  {redact(f'{key}={default}'):<40} {meaning}".rstrip() for key, default, meaning in keys]
    values = merge(request, strict=False).values
    if own := [key for key, _ in flatten({key: values[key] for key in values if key not in Config.model_fields})]:
        lines += ["", f"Your own keys: {' '.join(own)}"]
    return "\n".join([*lines, "", "Flags", _FLAGS])


def _summary(files: list[Path]) -> str:
    """The first comment of an option's file."""
    for file in filter(Path.is_file, files):
        head = file.read_text(encoding="utf-8-sig", errors="replace").splitlines()[:2]
        return next((line.lstrip("# ") for line in head if line.startswith("#") and "@package" not in line), "")
    return ""


def config_text(job: dict[str, Any], hydra: Any, package: str | None, resolve: bool) -> str:
    """The job's values and those of Hydra's node (or None) as YAML, or the part of them at `package`."""
    shown: Any = dict(job)
    if hydra is not None:
        shown["hydra"] = OmegaConf.to_container(hydra, enum_to_str=True)
        if not job:
            shown["hydra"] = {key: value for key, value in shown["hydra"].items() if not key.endswith("help")}
        try:
            if resolve:
                resolved: Any = OmegaConf.to_container(hydra, resolve=True, enum_to_str=True)
                shown["hydra"] = {key: resolved[key] for key in shown["hydra"]}
        except OmegaConfBaseException as error:
            raise UsageError(f"{error.full_key}: {str(error).splitlines()[0]}") from None
    shown = redact(shown)
    for part in package.split(".") if package and package != "_global_" else ():
        if not isinstance(shown, dict) or part not in shown:
            known = map(str, shown) if isinstance(shown, dict) else ()
            raise UsageError(f"--package {package} is not in the config.{suggest(part, known)}")
        shown = shown[part]
    can_print = "utf" in str(getattr(sys.stdout, "encoding", "")).lower()  # else YAML's escapes keep the text whole
    return yaml.dump(shown, sort_keys=False, allow_unicode=can_print).removesuffix("...\n").rstrip()
