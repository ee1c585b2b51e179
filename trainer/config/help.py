"""The text of --help, made from the option files."""

import textwrap
from pathlib import Path

import yaml

from trainer.config.compose import CONF, GROUPS, Composer

_EXAMPLES = """\
  {0} optimizer=gmuon scheduler=cosine
  {0} data=text data.path=FILE model.n_layer=6 train.max_steps=2000
  {0} data=fashion_mnist model=convnet hardware=ddp_cpu
  {0} recipe=lcm scheduler=wsd dry_run=true
  {0} resume=RUN_FOLDER
  {0} -m optimizer=adamw,gmuon optimizer.lr=1e-3,3e-3,1e-2 seed=0,1,2"""
_FLAGS = """\
  -m, --multirun        sweep over the comma-separated values
  --config-dir DIR      also take options from DIR/GROUP/NAME.yaml
  --cfg job|hydra|all   print the config and stop; with --package KEY, one part of it"""


def help_text(composer: Composer, command: str, config_dir: str | None) -> str:
    defaults = composer.request([]).choices
    lines = [f"usage: {command} [-m] [--config-dir DIR] [GROUP=OPTION ...] [KEY=VALUE ...]", "", "Examples"]
    lines += [_EXAMPLES.format(command), "", "Groups and options (* is the default)"]
    for group in GROUPS:
        lines.append(f"  {group}")
        for option in composer.get_group_options(group):
            files = [Path(root) / group / f"{option}.yaml" for root in (config_dir, CONF) if root]
            lines.append(f"    {option + '*' * (option == defaults[group]):<18}{_summary(files)}".rstrip())
    lines += ["", "Keys (an option's own: GROUP=OPTION --cfg job --package GROUP)"]
    keys = yaml.safe_load((CONF / "config.yaml").read_text(encoding="utf-8"))
    keys = {"optimizer": dict.fromkeys(("lr", "blr", "weight_decay")), **keys}
    lines.append("  " + " ".join(key for key, value in keys.items() if not isinstance(value, dict | list)))
    for section, values in keys.items():
        if isinstance(values, dict) and section != "hydra":
            lines.append(
                textwrap.fill(
                    " ".join(values), 100, initial_indent=f"  {section + '.':<16}", subsequent_indent=" " * 18
                )
            )
    return "\n".join([*lines, "", "Flags", _FLAGS])


def _summary(files: list[Path]) -> str:
    """The first comment of an option's file."""
    for file in filter(Path.is_file, files):
        head = file.read_text(encoding="utf-8-sig", errors="replace").splitlines()[:2]
        return next((line.lstrip("# ") for line in head if line.startswith("#") and "@package" not in line), "")
    return ""
