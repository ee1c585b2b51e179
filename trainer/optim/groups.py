"""Sort a model's parameters into named optimizer groups."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import Any

from torch import Tensor, nn

from trainer.optim import _roles
from trainer.optim._settings import check, checked
from trainer.optim.checks import did_you_mean

_RULE_KEYS = ("name", "match", "lr", "lr_scale", "weight_decay", "frozen", "algorithm")
# (algorithm, exempt from decay), in the order of the groups
_KINDS = {
    (None, False): "decay",
    (None, True): "no_decay",
    ("muon", False): "muon",
    ("muon", True): "muon_no_decay",
    ("adam", False): "adam",
    ("adam", True): "adam_no_decay",
}


@dataclass
class _Rule:
    label: str = ""
    name: str = ""
    match: str = "*"
    lr: float | None = None
    lr_scale: float | None = None
    weight_decay: float | None = None
    frozen: bool = False
    algorithm: str | None = None
    params: list[Tensor] = field(default_factory=list)


def param_groups(
    model: nn.Module,
    task: nn.Module | None = None,
    *,
    lr: float,
    weight_decay: float | None,
    no_decay: bool = True,
    rules: Sequence[Mapping[str, Any]] = (),
    matrices: str | None = None,
    adamw_lr: float | None = None,
) -> list[dict[str, Any]]:
    """Groups for any optimizer, each with a `name`, `params`, `param_names` and its own peak `lr`.

    Each parameter goes to the first rule that matches it, if any. What a rule takes, and the rest, are split
    by decay exemption and, if `matrices` is given, by `algorithm`. A frozen rule clears `requires_grad`.
    """
    adamw_lr = checked(matrices=matrices, adamw_lr=adamw_lr)["adamw_lr"]
    model = _roles.unwrap(model)
    names = _names(model, task)
    both = nn.ModuleList([model] if task is None else [model, task])
    exempt = _roles.exempt_from_decay(both) if no_decay else set()
    layouts = _roles.layouts(both)
    if matrices == "hidden":
        for_muon = layouts.keys() - _roles.embeddings(both) - _roles.head(model)
    else:
        for_muon = {p for p in names if p.ndim == 2}

    parsed = [_parse(index, rule, matrices) for index, rule in enumerate(rules)]
    rest = _assign(parsed, names)
    groups = []
    for rule in (rest, *(rule for rule in parsed if not rule.frozen)):
        kinds = _split(rule, exempt, for_muon if matrices else None)
        for (algorithm, is_exempt), params in kinds.items():
            kind = _KINDS[algorithm, is_exempt]
            peak = adamw_lr if algorithm == "adam" and adamw_lr is not None else lr
            if rule.lr_scale is not None:
                peak = peak * rule.lr_scale
            decay = weight_decay if rule.weight_decay is None else rule.weight_decay
            group = {
                "name": kind if rule is rest else rule.name if len(kinds) == 1 else f"{rule.name}_{kind}",
                "params": params,
                "param_names": [names[p][0] for p in params],
                "lr": peak if rule.lr is None else rule.lr,
                "weight_decay": 0.0 if is_exempt else decay,
                "algorithm": algorithm,
                "layouts": [layouts.get(p, _roles.UNKNOWN) for p in params] if algorithm == "muon" else None,
            }
            groups.append({key: value for key, value in group.items() if value is not None})

    _check_groups(groups)
    for rule in parsed:
        if rule.frozen:
            for p in rule.params:
                p.requires_grad_(False)
    return groups


def _names(model: nn.Module, task: nn.Module | None) -> dict[Tensor, list[str]]:
    """Every parameter once, with all the names that it is tied under."""
    named = list(model.named_parameters(remove_duplicate=False))
    if task is not None:
        named += task.named_parameters("task", remove_duplicate=False)
    names: dict[Tensor, list[str]] = {}
    for name, p in named:
        if nn.parameter.is_lazy(p):
            raise ValueError(f"{name} has no shape yet. Give its lazy layer a size, or call the model once.")
        names.setdefault(p, []).append(name)
    return names


def _parse(index: int, given: Mapping[str, Any], matrices: str | None) -> _Rule:
    label = f"param_groups.rules[{index}]"
    if not isinstance(given, Mapping) or not isinstance(given.get("match"), str):
        raise ValueError(f"{label} is {given!r}, but needs a pattern, as in {{match: 'head.*', lr: 0.01}}.")
    for key in given:
        if key not in _RULE_KEYS:
            hint = did_you_mean(str(key), _RULE_KEYS) or f" The keys are {', '.join(_RULE_KEYS)}."
            raise ValueError(f"{label} has the unknown key {key}.{hint}")
    values = {key: value for key, value in given.items() if value is not None}
    for key in values.keys() & {"lr", "lr_scale", "weight_decay"}:
        values[key] = check.number(f"{label}.{key}", values[key])
    rule = _Rule(label=label, **{**values, "name": str(values.get("name") or f"rule_{index}")})

    check.choice(f"{label}.algorithm", rule.algorithm, ["muon", "adam", None])
    unused = sorted(values.keys() - {"name", "match", "frozen"})
    if check.flag(f"{label}.frozen", rule.frozen) and unused:
        raise ValueError(f"{label} is frozen, so its {unused[0]} would have no effect. Remove one of the two.")
    if rule.lr is not None and rule.lr_scale is not None:
        raise ValueError(f"{label} has both lr={rule.lr} and lr_scale={rule.lr_scale}. Keep one of them.")
    if rule.algorithm and matrices is None:
        raise ValueError(
            f"{label} has algorithm={rule.algorithm}, but this optimizer has only one. "
            "Remove the key, or use optimizer=gmuon or optimizer=muon."
        )
    return rule


def _assign(rules: list[_Rule], names: dict[Tensor, list[str]]) -> _Rule:
    """Give each rule its parameters, and return a rule without settings that holds the rest."""
    free = {p: aliases for p, aliases in names.items() if p.requires_grad}
    for rule in rules:
        matched = [p for p, aliases in names.items() if any(fnmatchcase(n, rule.match) for n in aliases)]
        rule.params = [p for p in matched if free.pop(p, None)]
        start = f"{rule.label} has match={rule.match!r}"
        if not matched:
            hint = _suggest_pattern(rule.match, [name for aliases in names.values() for name in aliases])
            raise ValueError(f"{start}, which matches no parameter.{hint}")
        trainable = [p for p in matched if p.requires_grad]
        if trainable and not rule.params:
            earlier = next(other for other in rules if trainable[0] in set(other.params))
            raise ValueError(
                f"{start}, but earlier rules take all that it matches, and the first match wins. "
                f"Move it before the rule with match={earlier.match!r}."
            )
        if not trainable and not rule.frozen:
            raise ValueError(f"{start}, but the model has frozen all that it matches. Remove the rule.")
    return _Rule(params=list(free))


def _split(
    rule: _Rule, exempt: set[Tensor], for_muon: set[Tensor] | None
) -> dict[tuple[str | None, bool], list[Tensor]]:
    if rule.algorithm == "muon" and not any(map(_roles.is_matrix, rule.params)):
        raise ValueError(f"{rule.label} has algorithm=muon, but matches no matrix. Use algorithm=adam.")
    # A rule's own decay leaves the exemptions in force, unless it would then apply to nothing.
    if rule.weight_decay == 0 or (rule.weight_decay and exempt.issuperset(rule.params)):
        exempt = set()
    kinds: dict[tuple[str | None, bool], list[Tensor]] = {kind: [] for kind in _KINDS}
    for p in rule.params:
        algorithm = None
        if for_muon is not None:
            wanted = rule.algorithm == "muon" if rule.algorithm else p in for_muon
            algorithm = "muon" if wanted and _roles.is_matrix(p) else "adam"
        kinds[algorithm, p in exempt].append(p)
    return {kind: params for kind, params in kinds.items() if params}


def _check_groups(groups: list[dict[str, Any]]) -> None:
    if not groups:
        raise ValueError("There is nothing to train: the model has no parameters, or all of them are frozen.")
    names = [group["name"] for group in groups]
    for name in names:
        if names.count(name) > 1:
            raise ValueError(f"Two groups are named {name}. Give the one in param_groups.rules another name.")


def _suggest_pattern(pattern: str, names: list[str]) -> str:
    for wider in (f"{pattern}.*", f"*.{pattern}", f"*{pattern}*"):
        if any(fnmatchcase(name, wider) for name in names):
            return f" Did you mean {wider}?"
    modules = {f"{name[:end]}.*" for name in names for end, letter in enumerate(name) if letter == "."}
    return did_you_mean(pattern, [*names, *modules]) or f" The names begin: {', '.join(names[:5])}."
