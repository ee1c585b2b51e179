"""The typed schema: each key with its type and its role. The defaults are in conf/trainer_defaults.yaml."""

import enum
import functools
import operator
import re
from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from trainer.errors import UsageError, suggest


class Role(enum.Enum):
    """What a key is to a run. Resuming, the report and the sweeper all go by it. Untagged, a key has its section's."""

    # Part of the run: two runs that differ in it are two settings.
    FIXED = enum.auto()  # cannot change on resume
    BRANCH = enum.auto()  # can change only where a run branches from a checkpoint
    SCHEDULE = enum.auto()  # learning rate, length and schedule: can change under a schedule that keeps no state
    TRAINING = enum.auto()  # can change, and takes effect in further updates or evaluations
    EXECUTION = enum.auto()  # how and where it is computed: can change, and may move rounding, dropout or BatchNorm
    # Bookkeeping: it makes no other setting.
    RECORDING = enum.auto()  # what is recorded, where and how often
    COMMAND = enum.auto()  # belongs to one command, and a resume does not inherit it

    @property
    def is_bookkeeping(self) -> bool:
        return self in (Role.RECORDING, Role.COMMAND)


class Arguments:
    """The roles of an option's arguments, by glob. The first match counts."""

    def __init__(self, roles: Mapping[str, Role]) -> None:
        self.roles = {**roles, "cache_dir": Role.EXECUTION, "*.cache_dir": Role.EXECUTION}


def _not_bool(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("should be a number")
    return value


def _has_target(node: dict[str, Any]) -> dict[str, Any]:
    if "_target_" not in node and node.keys() != {"given"}:  # an object given to trainer.fit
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
Decay = Annotated[float, Field(ge=0, lt=1), _Number]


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


class DefaultRate(_Section):
    """An optimizer's learning rate where nobody gives one."""

    lr: Positive
    batch_size: Count
    rule: Literal["linear", "sqrt", "none"]
    model: Annotated[dict[str, Any] | None, Role.FIXED] = None  # the sizes that it is carried from; the run fills it in


class ScalingRule(_Section):
    """How an optimizer's best learning rate moves with the batch, and with m, the growth of a layer's fan-in."""

    batch: Literal["linear", "sqrt"] = "sqrt"
    hidden: NonNegative | None = None  # it falls as m^-hidden for a hidden matrix. None: no rule for the width
    head: NonNegative = 1
    eps: bool = False  # whether eps falls as 1/m, as Adam's does


class Optimizer(_Option):
    lr: Annotated[NonNegative | None, Role.SCHEDULE]
    blr: Annotated[Positive | None, Role.SCHEDULE]
    weight_decay: Annotated[NonNegative | None, Role.TRAINING]
    default_lr: Annotated[DefaultRate | None, Role.SCHEDULE] = None
    scaling_rule: ScalingRule | None = None  # for a target that does not state its own

    @property
    def uses_default_lr(self) -> bool:
        return not self.lr and self.blr is None


class Scheduler(_Option):
    interval: Literal["step", "epoch"]


_OPTIMIZER = Arguments({"adamw_lr": Role.SCHEDULE} | dict.fromkeys(("betas", "eps", "momentum"), Role.TRAINING))
# The fingerprint judges data that has moved.
_DATA = Arguments(
    dict.fromkeys(("*all_files", "*max_left_out"), Role.RECORDING)  # they say what is refused, and change no data
    | {"pack": Role.EXECUTION, "test.*": Role.TRAINING, "test_path": Role.TRAINING, "val_sets.*": Role.TRAINING}
    | dict.fromkeys(("*path", "*root", "*dir", "*folder", "*chat_template"), Role.EXECUTION)
)


class PhaseSettings(_Section):
    """An extra optimizer, for the parameters that `match` names."""

    match: str | list[str]
    optimizer: Annotated[Optimizer, _OPTIMIZER]
    scheduler: Annotated[Scheduler | None, Role.SCHEDULE] = None
    start_step: Whole = 0
    every: Count = 1


class RampSettings(_Section):
    """Moves the number at `key` from its value in the config to `to`."""

    key: Annotated[str, Role.FIXED]
    to: Annotated[float, Field(allow_inf_nan=False), _Number]
    curve: Literal["linear", "cosine"] = "linear"
    start_step: Whole = 0
    end_step: Count | None = None


class Rollout(_Section):
    samples: Count | None
    batch_size: Annotated[Count | None, Role.EXECUTION]
    updates: Count


class Train(_Section):
    max_steps: Annotated[Count | None, Role.SCHEDULE]
    max_epochs: Annotated[Positive | None, Role.SCHEDULE]
    max_tokens: Annotated[Count | None, Role.SCHEDULE]
    effective_batch_size: Annotated[Count | None, Role.BRANCH]
    batch_size: Annotated[Count | Literal["auto"] | None, Role.EXECUTION]
    grad_accum: Annotated[Count | None, Role.EXECUTION]
    drop_last: bool
    clip_grad_norm: Annotated[Positive | None, Role.TRAINING]
    ema_decay: Annotated[Decay | None, Role.TRAINING]
    skip_spikes: Annotated[Positive | None, Role.TRAINING]
    weights_dtype: Literal["fp32", "given"]
    time_limit: Annotated[Positive | None, Role.COMMAND]
    init_from: Annotated[str | None, Role.EXECUTION]
    max_samples: Count | None
    debug: Literal["fast", "overfit"] | None
    rollout: Rollout


class BaseTrain(_Section):
    effective_batch_size: Count | None = None
    max_steps: Count | None = None
    max_epochs: Positive | None = None
    max_tokens: Count | None = None

    @property
    def names_a_length(self) -> bool:
        return bool(self.max_steps or self.max_epochs or self.max_tokens)


class BaseRun(_Section):
    """The run at which the optimizer's values are right, as the keys in which it differs."""

    model: dict[str, Any] = {}
    task: dict[str, Any] = {}
    train: BaseTrain = BaseTrain()


class LrScaling(_Section):
    rule: Literal["linear", "sqrt", "none"]
    reference_batch_size: Count
    base: Annotated[BaseRun | None, Role.FIXED]
    length_exponent: NonNegative


class Rule(_Section):
    name: str | None = None
    match: str
    lr: NonNegative | None = None
    lr_scale: NonNegative | None = None
    weight_decay: NonNegative | None = None
    frozen: bool = False
    algorithm: Literal["muon", "adam"] | None = None
    optional: bool = False
    start_step: Whole = 0


class ParamGroups(_Section):
    no_decay: bool
    rules: list[Rule]


class Hardware(_Section):
    device: Literal["auto", "cpu", "cuda", "mps"]
    processes: Annotated[Count, Field(le=65536)] | Literal["auto"]
    needs_launcher: bool
    precision: Literal["auto", "fp32", "bf16", "fp16"]
    compile: bool | Literal["auto"]
    cuda_graph: Annotated[bool | Literal["auto"], Role.RECORDING]  # it changes no bit of the result
    float8: Annotated[bool, Role.TRAINING]
    deterministic: bool
    threads: Annotated[Count, Field(le=1024)] | None
    workers: Annotated[Whole, Field(le=256)] | Literal["auto"]
    loss_scale: Positive | Literal["dynamic"]
    sync_batchnorm: bool | Literal["auto"]
    find_unused_parameters: bool
    grad_dtype: Literal["fp32", "bf16", "fp16"] | None
    timeout: Positive
    collective_timeout: Annotated[Positive, Role.RECORDING]
    shard_size: Count | Literal["all"] | None
    shard_modules: str | list[str] | None
    recompute: bool
    trust_optimizer: bool
    planned_gpu: Annotated[str, Role.RECORDING]
    planned_mfu: Annotated[float, Field(gt=0, le=1), _Number, Role.RECORDING]


class Eval(_Section):
    every: Annotated[Count | Literal["epoch"] | None, Role.EXECUTION]
    metric: str
    mode: Literal["min", "max"]
    batch_size: Annotated[Count | None, Role.EXECUTION]
    max_samples: Count | None
    only: Annotated[bool, Role.EXECUTION]
    metrics: Annotated[dict[str, Node], _Named]
    patience: Count | None
    max_overlap: Annotated[float, Field(ge=0, le=1), _Number, Role.RECORDING]  # it says what is refused
    predictions: Annotated[bool, Role.RECORDING]
    at_start: Annotated[bool | Literal["auto"], Role.RECORDING]


class Log(_Section):
    every: Count | None
    diagnostics: bool
    sample_tokens: Whole


class Checkpoint(_Section):
    every: Count | Literal["epoch"] | None
    keep: Count | None
    keep_every: Count | None
    mirror: str | None
    exact_stream: bool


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
    upload_samples: bool


class Config(_Section):
    """The checked and resolved config of one run. Keys of the user's own are in `model_extra`."""

    model_config = ConfigDict(extra="allow")

    choices: Annotated[dict[str, str | None], Role.EXECUTION]
    from_env: Annotated[dict[str, dict[str, Any]], Role.EXECUTION]  # see environment.py
    seed: Annotated[Whole, Field(lt=2**63), Role.FIXED]
    resume: Annotated[str | None, Role.COMMAND]
    dry_run: Annotated[bool, Role.COMMAND]
    optimizer: Annotated[Optimizer, Role.FIXED, _OPTIMIZER]
    scheduler: Annotated[Scheduler, Role.SCHEDULE]
    model: Annotated[dict[str, Any], Role.FIXED, Arguments({})]
    data: Annotated[dict[str, Any], Role.BRANCH, _DATA]
    task: Annotated[dict[str, Any], Role.FIXED, Arguments(dict.fromkeys(("class_axis", "z_loss"), Role.TRAINING))]
    hardware: Annotated[Hardware, Role.EXECUTION]
    train: Annotated[Train, Role.FIXED]
    lr_scaling: Annotated[LrScaling, Role.SCHEDULE]
    param_groups: Annotated[ParamGroups, Role.FIXED]
    eval: Annotated[Eval, Role.TRAINING]
    log: Annotated[Log, Role.RECORDING]
    checkpoint: Annotated[Checkpoint, Role.RECORDING]
    sweep: Annotated[Sweep, Role.COMMAND]
    wandb: Annotated[Wandb, Role.RECORDING]
    hooks: Annotated[dict[str, Node], _Named, Role.TRAINING, Arguments({})]
    phases: Annotated[dict[str, PhaseSettings], _Named, Role.FIXED]
    ramps: Annotated[dict[str, RampSettings], _Named, Role.TRAINING]
    tracker: Annotated[Node | None, Role.RECORDING] = None
    profile: Annotated[bool, Role.COMMAND]

    def with_values(self, values: Mapping[str, Any]) -> "Config":
        """A new config, with `values` at their dotted keys."""
        plain = self.model_dump()
        for key, value in values.items():
            *sections, last = key.split(".")
            functools.reduce(operator.getitem, sections, plain)[last] = value
        return validate(plain)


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
        named = {
            "param_groups": Rule if "rules" in path else ParamGroups,
            "phases": PhaseSettings,
            "ramps": RampSettings,
        }
        section: Any = {"default_lr": DefaultRate, "scaling_rule": ScalingRule, "rollout": Rollout}.get(
            path[-2]
        ) or named.get(path[0])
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
