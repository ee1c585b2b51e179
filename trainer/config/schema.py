"""The typed schema. Defaults live in conf/trainer_defaults.yaml; an option's own keys are its target's business."""

import functools
import operator
import re
from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from trainer.errors import UsageError, suggest


def _not_bool(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("should be a number")
    return value


def _has_target(node: dict[str, Any]) -> dict[str, Any]:
    if "_target_" not in node:
        raise ValueError("needs a _target_ such as my_code.Thing")
    return node


def switched_on(entries: Any) -> Any:
    """The entries of a table of names, less those that are set to null."""
    if not isinstance(entries, Mapping):
        return {} if entries is None else entries
    for name in entries:
        if not re.fullmatch("[A-Za-z0-9_-]+", str(name)):
            raise ValueError(f"has the name {name!r}, and a name is made of letters, digits, _ and -")
    return {str(name): entry for name, entry in entries.items() if entry is not None}


Node = Annotated[dict[str, Any], AfterValidator(_has_target)]
_Named = BeforeValidator(switched_on)
_Number = BeforeValidator(_not_bool)
Count = Annotated[int, Field(gt=0), _Number]
Whole = Annotated[int, Field(ge=0), _Number]
Positive = Annotated[float, Field(gt=0, allow_inf_nan=False), _Number]
NonNegative = Annotated[float, Field(ge=0, allow_inf_nan=False), _Number]


class _Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, coerce_numbers_to_str=True, defer_build=True)


class _Option(BaseModel):
    """The engine's own keys. Any other key is an argument of the option's `_target_`."""

    model_config = ConfigDict(extra="allow", frozen=True, defer_build=True)

    @property
    def node(self) -> dict[str, Any]:
        """The target and its arguments."""
        assert self.model_extra is not None
        return self.model_extra


class Optimizer(_Option):
    lr: NonNegative | None
    blr: Positive | None
    weight_decay: NonNegative | None


class Scheduler(_Option):
    interval: Literal["step", "epoch"]


class Phase(_Section):
    """A further optimizer, for the parameters that `match` names."""

    match: str | list[str]
    optimizer: Optimizer
    scheduler: Scheduler | None = None
    start_step: Whole = 0
    every: Count = 1


class Train(_Section):
    max_steps: Count | None
    max_epochs: Positive | None
    effective_batch_size: Count | None
    batch_size: Count | Literal["auto"] | None
    grad_accum: Count | None
    drop_last: bool
    clip_grad_norm: Positive | None
    ema_decay: Annotated[float, Field(ge=0, lt=1), _Number] | None
    time_limit: Positive | None
    init_from: str | None


class LrScaling(_Section):
    rule: Literal["linear", "sqrt", "none"]
    reference_batch_size: Count


class Rule(_Section):
    name: str | None = None
    match: str
    lr: NonNegative | None = None
    lr_scale: NonNegative | None = None
    weight_decay: NonNegative | None = None
    frozen: bool = False
    algorithm: Literal["muon", "adam"] | None = None
    optional: bool = False


class ParamGroups(_Section):
    no_decay: bool
    rules: list[Rule]


class Hardware(_Section):
    device: Literal["auto", "cpu", "cuda", "mps"]
    processes: Annotated[Count, Field(le=256)] | Literal["auto"]
    needs_launcher: bool
    precision: Literal["auto", "fp32", "bf16", "fp16"]
    compile: bool
    deterministic: bool
    threads: Annotated[Count, Field(le=1024)] | None
    workers: Annotated[Whole, Field(le=256)]
    loss_scale: Positive | Literal["dynamic"]
    sync_batchnorm: bool
    find_unused_parameters: bool
    grad_dtype: Literal["fp32", "bf16", "fp16"] | None
    timeout: Positive = 7200.0
    shard_size: Count | Literal["all"] | None = None
    shard_modules: str | list[str] | None = None
    recompute: bool = False
    trust_optimizer: bool = False


class Eval(_Section):
    every: Count | None
    metric: str
    mode: Literal["min", "max"]
    batch_size: Count | None
    max_samples: Count | None
    only: bool
    metrics: Annotated[dict[str, Node], _Named] = {}
    patience: Count | None = None
    predictions: bool = False


class Log(_Section):
    every: Count | None
    diagnostics: bool
    sample_tokens: Whole


class Checkpoint(_Section):
    every: Count | None
    keep: Count | None


class Sweep(_Section):
    fail_fast: bool


class Wandb(_Section):
    mode: Literal["auto", "online", "offline", "disabled"]
    project: str | None
    entity: str | None
    group: str | None
    name: str | None
    tags: list[str]
    upload_best: bool


class Config(_Section):
    """The checked and resolved config of one run. Keys of the user's own are in `model_extra`."""

    model_config = ConfigDict(extra="allow")

    choices: dict[str, str | None]
    seed: Annotated[Whole, Field(lt=2**63)]
    resume: str | None
    dry_run: bool
    optimizer: Optimizer
    scheduler: Scheduler
    model: dict[str, Any]
    data: dict[str, Any]
    task: dict[str, Any]
    hardware: Hardware
    train: Train
    lr_scaling: LrScaling
    param_groups: ParamGroups
    eval: Eval
    log: Log
    checkpoint: Checkpoint
    sweep: Sweep
    wandb: Wandb
    hooks: Annotated[dict[str, Node], _Named] = {}
    phases: Annotated[dict[str, Phase], _Named] = {}
    tracker: Node | None = None
    profile: bool = False

    def with_values(self, values: Mapping[str, Any]) -> "Config":
        """A new config, with `values` at their dotted keys."""
        plain = self.model_dump()
        for key, value in values.items():
            *sections, last = key.split(".")
            functools.reduce(operator.getitem, sections, plain)[last] = value
        return validate(plain)


def with_defaults(stored: Mapping[str, Any]) -> dict[str, Any]:
    """A config that an earlier version stored, with the keys that have been added since."""
    values = _defaults(Config) | dict(stored)
    for name, field in Config.model_fields.items():
        if isinstance(field.annotation, type) and issubclass(field.annotation, _Section) and name in values:
            values[name] = _defaults(field.annotation) | values[name]
    values["choices"] = {"tracker": None} | values.get("choices", {})
    return values


def _defaults(section: type[BaseModel]) -> dict[str, Any]:
    return {name: field.get_default() for name, field in section.model_fields.items() if not field.is_required()}


def validate(values: Mapping[str, Any]) -> Config:
    try:
        return Config.model_validate(values)
    except ValidationError as error:
        raise UsageError(_explain(error.errors())) from None


def _explain(errors: list[Any]) -> str:
    first = errors[0]
    # A union reports once per member, with the member's type as the last part of the location.
    path = [str(part) for part in first["loc"] if "[" not in str(part) and part != "str"]
    key = ".".join(path)
    if first["type"] == "extra_forbidden":
        section: Any = {"param_groups": Rule if "rules" in path else ParamGroups, "phases": Phase}.get(path[0])
        section = section or Config.model_fields[path[0]].annotation
        return f"Unknown key {key}.{suggest(path[-1], section.model_fields)}"
    if first["type"] == "value_error" and isinstance(first["input"], Mapping):
        return f"{key} {first['ctx']['error']}."
    if first["type"] == "missing":
        return f"{key} is missing. Set it."
    wanted = [
        error["msg"].removeprefix("Value error, ").removeprefix("Input ").split(", unable")[0]
        for error in errors
        if error["loc"][: len(path)] == first["loc"][: len(path)]
    ]
    value = "null" if first["input"] is None else first["input"]
    return f"{key}={value} is not valid: it {' or '.join(wanted).replace(' or should be', ' or')}."
