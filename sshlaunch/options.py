"""How an option is declared: one dataclass field gives the keyword, the flag, the help and the check."""

from __future__ import annotations

import dataclasses
import math
import os
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from .errors import InputError

_T = TypeVar("_T")
# Takes a word of the command line or a Python value. Raises ValueError with what it expected.
Check = Callable[[Any], object]

_LONGEST_TIME = 366 * 24 * 3600


class Option:
    def __init__(
        self, group: str, check: Check, metavar: str, text: str, flags: tuple[str, ...], repeat: bool
    ) -> None:
        self.group = group
        self.check = check
        self.metavar = metavar
        self.text = text
        self.flags = flags
        self.repeat = repeat


def option(default: _T, group: str, check: Check, usage: str, text: str, *, repeat: bool = False) -> _T:
    """A field. `usage` holds the flags and then, unless it is a switch, the name of the value."""
    flags, metavar = split_usage(usage)
    declared = Option(group, each(check) if repeat else check, metavar, text, flags, repeat)
    return dataclasses.field(default=default, metadata={"option": declared})


def split_usage(usage: str) -> tuple[tuple[str, ...], str]:
    flags = tuple(word for word in usage.split() if word.startswith("-"))
    return flags, "".join(word for word in usage.split() if word not in flags)


def alias(name: str) -> Any:
    """A field that is another keyword for the option `name`."""
    return dataclasses.field(default=None, metadata={"alias": name})


def declared(cls: Any, kind: str = "option") -> dict[str, Any]:
    return {field.name: field.metadata[kind] for field in dataclasses.fields(cls) if kind in field.metadata}


def check_all(spec: Any) -> None:
    """Replace each value by its checked form. None stands for the default."""
    for other, name in declared(spec, "alias").items():
        if getattr(spec, other) is not None:
            if getattr(spec, name) not in (None, getattr(spec, other)):
                raise InputError(
                    f"{other} is another name for {name}, and their values differ. Give only one"
                )
            object.__setattr__(spec, name, getattr(spec, other))
            object.__setattr__(spec, other, None)
    for name, entry in declared(spec).items():
        value, default = getattr(spec, name), getattr(type(spec), name)
        try:
            checked = default if value is None or value is default else entry.check(value)
        except ValueError as error:
            flag = next(flag for flag in entry.flags if flag.startswith("--"))
            # What is given to --env may be a secret.
            got = "" if name == "env" else f", got {value!r:.200}"
            raise InputError(f"{flag}: expected {error}{got}") from None
        object.__setattr__(spec, name, checked)


def word(value: object) -> str:
    """Anything that can be an argument of a process, the empty string included."""
    if isinstance(value, os.PathLike):
        value = os.fsdecode(value)
    if isinstance(value, int | float):
        value = str(value)
    if not isinstance(value, str):
        raise ValueError("a string")
    try:
        encoded = os.fsencode(value)
    except UnicodeError:
        raise ValueError("text that can be encoded") from None
    if b"\0" in encoded or len(encoded) >= 128 * 1024:
        raise ValueError("text of under 128 KiB with no NUL character, as the kernel demands")
    return value


def text(value: object) -> str:
    checked = word(value)
    if not checked.strip():
        raise ValueError("a value")
    return checked


def switch(value: object) -> bool:
    if value not in (True, False):
        raise ValueError("True or False")
    return bool(value)


def integer(low: int, high: int) -> Check:
    def check(value: object) -> int:
        digits = str(value).strip()
        if not (digits.isascii() and digits.isdigit() and len(digits) < 12 and low <= int(digits) <= high):
            raise ValueError(f"a whole number from {low} to {high}")
        return int(digits)

    return check


def seconds(low: float) -> Check:
    def check(value: object) -> float:
        try:
            number = float(str(value))
        except ValueError:
            number = math.nan
        if not low <= number <= _LONGEST_TIME:
            raise ValueError(f"a number of seconds, from {low:g} to a year")
        return number

    return check


def choice(*names: str) -> Check:
    def check(value: object) -> object:
        if value not in names:
            raise ValueError("one of " + ", ".join(names))
        return value

    return check


def each(check: Check) -> Check:
    """One value or several. A mapping stands for its NAME=VALUE pairs."""

    def check_each(value: Any) -> tuple[object, ...]:
        if isinstance(value, Mapping):
            if any("=" in str(name) for name in value):
                raise ValueError("names without '='")
            value = [name if item is None else f"{name}={word(item)}" for name, item in value.items()]
        return tuple(map(check, value if isinstance(value, list | tuple) else [value]))

    return check_each
