"""Looks up a dotted key's role in the schema."""

import functools
import typing
from fnmatch import fnmatchcase
from typing import Any

from pydantic import BaseModel

from trainer.config.layers import GROUPS
from trainer.config.schema import Arguments, Config, Role


@functools.lru_cache(maxsize=4096)
def role_of(key: str) -> Role:
    if key.startswith("choices."):
        return _role_of_choice(key.removeprefix("choices."))
    section: Any = Config
    role, parts = Role.EXECUTION, key.split(".")
    while section is not None and parts and parts[0] in section.model_fields:
        field = section.model_fields[parts.pop(0)]
        for tag in field.metadata:
            if isinstance(tag, Role):
                role = tag
            elif isinstance(tag, Arguments):
                role = next((own for glob, own in tag.roles.items() if fnmatchcase(".".join(parts), glob)), role)
        section = next(filter(_is_section, (field.annotation, *typing.get_args(field.annotation))), None)
        if typing.get_origin(field.annotation) is dict:  # the next part is a name that the user chose
            parts = parts[1:]
    return role


def is_users_own(key: str) -> bool:
    """Such a key acts only through the keys that interpolate it."""
    name = key.removeprefix("choices.")
    return name not in GROUPS if name != key else key.partition(".")[0] not in Config.model_fields


def _role_of_choice(group: str) -> Role:
    """An option's name changes nothing by itself. Its keys are judged one by one."""
    return role_of(group) if group in GROUPS and role_of(group) in (Role.SCHEDULE, Role.RECORDING) else Role.EXECUTION


def _is_section(annotation: Any) -> bool:
    return typing.get_origin(annotation) is None and isinstance(annotation, type) and issubclass(annotation, BaseModel)
