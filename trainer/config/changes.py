"""How the config of a resumed run differs from the saved one."""

from collections.abc import Mapping, Sequence
from typing import Any

from trainer.config import secrets
from trainer.config.environment import changed_variables
from trainer.config.instantiate import locate
from trainer.config.layers import flatten
from trainer.config.lora_base import with_base
from trainer.config.roles import role_of
from trainer.config.schema import Config, Role
from trainer.config.secrets import redact
from trainer.errors import UsageError

START_ANEW = "start a new run from its weights with train.init_from."
_HOW_IT_STARTS = ("train.init_from", "eval.only")


class Changes:
    """The keys in which a config differs from a saved one. `values` has the old and the new value of each."""

    def __init__(self, saved: Mapping[str, Any], config: Config) -> None:
        self._saved, self._config = with_base(saved, config.model.get("name")), config
        old, new = (
            {key: value for key, value in flatten(redact(values)) if value != {}}
            for values in (self._saved, config.model_dump())
        )
        pairs = {key: (old.get(key), new.get(key)) for key in old | new}
        compared = (key for key in pairs if role_of(key) is not Role.COMMAND and key not in _HOW_IT_STARTS)
        self.values = {key: pairs[key] for key in compared if secrets.differ(*pairs[key])}
        self._has_moved = self._saved["model"] != saved["model"]
        for name in config.from_env.keys() & changed_variables(saved["from_env"]):
            self.values |= dict.fromkeys(saved["from_env"][name]["keys"], (f"${name} as it was", "as it is now"))

    def of(self, *roles: Role) -> list[str]:
        """The changed keys that have one of these roles."""
        return [key for key in self.values if role_of(key) in roles]

    def refuse(self, keys: Sequence[str], reason: str = "this setting cannot change on resume") -> None:
        """Raises for the first of `keys`, if there is one."""
        if keys:
            raise UsageError(
                f"Cannot resume with a changed {self._show(keys[0])}: {reason}. Leave it as it was, or {START_ANEW}"
            )

    def refuse_for(self, in_place: bool) -> None:
        """Raises for a key that a resume cannot change, or one in place."""
        self.refuse(self.of(Role.FIXED))
        reason = "this setting cannot change on resume, but in a branch from a checkpoint"
        self.refuse(self.of(Role.BRANCH) if in_place else [], reason)

    def of_objective(self) -> list[str]:
        """The changed keys after which a new score cannot be compared with the best so far."""
        goal, hooks = self._config.eval, self._config.hooks
        names = goal.metric.split("/")[1:]
        prefixes = [f"{table}.{name}." for table in ("eval.metrics", "data.val_sets") for name in names]
        if "loss" not in names and not goal.metrics.keys() & names:  # it may be what a hook returns
            kept = {f"hooks.{name}": hooks[name] for name in hooks if name in self._saved["hooks"]}
            prefixes += [
                f"{key}."
                for key, node in kept.items()
                if "given" in node or hasattr(locate(node, key), "after_evaluation")
            ]
        if 1 in self.values.get("task.class_axis", ()):  # the loss may have been over the last axis
            prefixes.append("task.class_axis.")
        prefixes += ["eval.metric.", "eval.mode.", "eval.max_samples."]
        return [key for key in self.values if f"{key}.".startswith(tuple(prefixes))]

    def describe(self) -> list[str]:
        """A line for each change."""
        hidden = tuple(f"{group}." for group in ("scheduler", "data") if f"choices.{group}" in self.values)
        moved = [f"the base is now at {self._config.model['name']}"] if self._has_moved else []
        return moved + [f"changed {self._show(key)}" for key in self.values if not key.startswith(hidden)]

    def _show(self, key: str) -> str:
        old, new = ("null" if value is None else value for value in self.values[key])
        return f"{key.removeprefix('choices.')}: {old} → {new}"
