"""How an option is declared: one field of a spec gives the keyword, the flag, the help and the check.

A spec is a frozen dataclass to a type checker, but not at run time: importing `dataclasses` and `typing` and
making the classes would nearly double the time that `--help` takes.
"""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Mapping

from ..errors import InputError

TYPE_CHECKING = False
if TYPE_CHECKING:
    import inspect
    from typing import Any, TypeVar

    from typing_extensions import Self, dataclass_transform

    _T = TypeVar("_T")
    # Takes a word of the command line or a Python value. Raises ValueError with what it expected.
    Check = Callable[[Any], object]
else:

    def dataclass_transform(**_):
        return lambda cls: cls


_LONGEST_TIME = 366 * 24 * 3600
_REQUIRED = object()


class Field:
    def __init__(self, default: object, *, kw_only: bool = True, same_as: str | None = None) -> None:
        self.default = default
        self.kw_only = kw_only
        self.same_as = same_as


class Option(Field):
    def __init__(
        self, default: object, group: str, check: Check, usage: str, text: str, repeat: bool
    ) -> None:
        super().__init__(default)
        self.group = group
        self.flags, self.metavar = split_usage(usage)
        self.check = each(check, pairs="=" in self.metavar) if repeat else check
        self.long_flag = next(flag for flag in self.flags if flag.startswith("--"))
        self.text = text
        self.repeat = repeat

    def checked(self, value: object, name: str) -> object:
        """None stands for the default."""
        return self.default if value is None or value is self.default else checked(name, self.check, value)


def checked(name: str, check: Check, value: object) -> Any:
    try:
        return check(value)
    except ValueError as error:
        # What is given to these may be a secret.
        got = "" if name.lstrip("-").partition(" ")[0] in ("env", "notify") else f", got {value!r:.200}"
        raise InputError(f"{name}: expected {error}{got}") from None


def option(default: _T, group: str, check: Check, usage: str, text: str, *, repeat: bool = False) -> _T:
    """`usage` holds the flags and then, unless it is a switch, the name of the value."""
    return Option(default, group, check, usage, text, repeat)  # type: ignore[return-value]


def alias(name: str) -> Any:
    """Another keyword for the option `name`."""
    return Field(None, same_as=name)


def field(*, default: object = _REQUIRED, kw_only: bool = True) -> Any:
    """A parameter of the library that the command line has no flag for."""
    return Field(default, kw_only=kw_only)


def split_usage(usage: str) -> tuple[tuple[str, ...], str]:
    flags = tuple(word for word in usage.split() if word.startswith("-"))
    return flags, "".join(word for word in usage.split() if word not in flags)


@dataclass_transform(kw_only_default=True, frozen_default=True, field_specifiers=(field,))
class Spec:
    """Holds each option in its checked form. Subclasses declare the fields, and check how they go together."""

    # By keyword, what messages call each option: of several names, the one that the user chose.
    spelled: Mapping[str, str]
    # The fields that were given, as against those that have their defaults.
    given: Mapping[str, Any]

    def __init__(self, *args: object, spelled: Mapping[str, str] | None = None, **kwargs: object) -> None:
        names = {name: entry.long_flag for name, entry in self.options().items()}
        for name, entry in self.fields().items():
            if entry.same_as is not None and kwargs.get(name) is not None:
                names[entry.same_as] = name
            elif entry.same_as is not None and kwargs.get(entry.same_as) is not None:
                names[entry.same_as] = entry.same_as
        names |= spelled or {}
        bound = self.signature().bind(*args, **kwargs)
        passed = {
            self.fields()[name].same_as or name
            for name, value in bound.arguments.items()
            if value is not None
        }
        bound.apply_defaults()
        values = bound.arguments
        for name, entry in self.fields().items():
            if entry.same_as is not None and values[name] is not None:
                if values[entry.same_as] not in (None, values[name]):
                    raise InputError(
                        f"{name} is another name for {entry.same_as}, and their values differ. Give one"
                    )
                values[entry.same_as], values[name] = values[name], None
        values.update(
            {name: entry.checked(values[name], names[name]) for name, entry in self.options().items()}
        )
        vars(self).update(
            values, spelled=names, given={name: values[name] for name in values if name in passed}
        )
        self._check_together()

    def __setattr__(self, name: str, value: object) -> None:
        raise AttributeError(f"a spec does not change: use replace({name}=...)")

    def _check_together(self) -> None:
        pass

    def replace(self, **changes: Any) -> Self:
        """A field that is changed to None gets its default."""
        values = {**self.given, "spelled": self.spelled, **changes}
        return type(self)(**{name: value for name, value in values.items() if value is not None})

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and vars(other) == vars(self)

    def to_json(self) -> dict[str, Any]:
        return {"type": type(self).__name__, "given": dict(self.given), "spelled": dict(self.spelled)}

    @classmethod
    def fields(cls) -> dict[str, Field]:
        members = (member for base in reversed(cls.__mro__) for member in vars(base).items())
        return {name: value for name, value in members if isinstance(value, Field)}

    @classmethod
    def options(cls) -> dict[str, Option]:
        return {name: entry for name, entry in cls.fields().items() if isinstance(entry, Option)}

    @classmethod
    @functools.cache
    def signature(cls) -> inspect.Signature:
        from inspect import Parameter, Signature, get_annotations

        types = {name: text for base in cls.__mro__ for name, text in get_annotations(base).items()}
        parameters = [
            Parameter(
                name,
                Parameter.KEYWORD_ONLY if entry.kw_only else Parameter.POSITIONAL_OR_KEYWORD,
                default=Parameter.empty if entry.default is _REQUIRED else entry.default,
                annotation=types[name],
            )
            for name, entry in cls.fields().items()
        ]
        return Signature(sorted(parameters, key=lambda parameter: parameter.kind))


def word(value: object) -> str:
    """Anything that can be an argument of a process, the empty string included."""
    if isinstance(value, os.PathLike):
        value = os.fsdecode(value)
    if isinstance(value, int | float):
        value = str(value)
    if not isinstance(value, str):
        raise ValueError(f"strings, numbers or paths, not {type(value).__name__}")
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


def file_or_mapping(value: object) -> object:
    if not isinstance(value, Mapping):
        return text(value)
    from .jsonc import Table

    try:
        return Table.of(value)
    except (TypeError, ValueError, RecursionError):
        raise ValueError("a file, or a dict of strings, numbers, booleans, paths, lists and dicts") from None


def plain_name(value: object) -> str:
    name = word(value)
    if not (
        0 < len(name) <= 64 and name[0].isalnum() and all(char.isalnum() or char in "._-=+," for char in name)
    ):
        raise ValueError("up to 64 letters, digits and . _ - = + , that begin with a letter or a digit")
    return name


def port_pair(value: object) -> str:
    try:
        here, there = map(
            integer(1, 65535), (*str(value).split(":"), value)[: 3 if str(value).count(":") > 1 else 2]
        )
    except ValueError:
        raise ValueError("PORT or PORT:REMOTE_PORT, each from 1 to 65535") from None
    return f"{here}:{there}"


def address(value: object) -> str:
    checked = text(value).strip("[]")
    has_port = checked.count(":") == 1
    if has_port or not all(char.isalnum() or char in ".:-_%" for char in checked):
        raise ValueError("a host's name or address, without a port")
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


def node_count(value: object) -> int | str:
    """A number, or a range of them as MIN:MAX."""
    parts = value if isinstance(value, tuple | list) else str(value).split(":")
    try:
        low, high = map(integer(1, 10**6), parts if len(parts) > 1 else [*parts, *parts])
    except ValueError:
        raise ValueError("a whole number from 1 to 1000000, or two as MIN:MAX") from None
    assert isinstance(low, int) and isinstance(high, int)
    if low > high:
        raise ValueError("MIN:MAX, with the smaller number first")
    return low if low == high else f"{low}:{high}"


def seconds(low: float) -> Check:
    def check(value: object) -> float:
        try:
            number = float(str(value))
        except ValueError:
            number = float("nan")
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


def each(check: Check, *, pairs: bool) -> Check:
    """One value or several. With `pairs`, a mapping stands for its NAME=VALUE pairs."""

    def check_each(value: Any) -> tuple[object, ...]:
        if pairs and isinstance(value, Mapping):
            if any("=" in str(name) for name in value):
                raise ValueError("names without '='")
            value = [name if item is None else f"{name}={word(item)}" for name, item in value.items()]
        return tuple(map(check, value if isinstance(value, list | tuple | range) else [value]))

    return check_each
