"""The grammar of one hostfile line. Errors say what is wrong; the caller adds where."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass

from sshlaunch.errors import InputError
from sshlaunch.hosts.pool import MAX_SLOTS, Host, check_name, is_ipv6, with_port
from sshlaunch.hosts.ranges import expand, list_numbers, split_list
from sshlaunch.textfile import check_word, quoted

KEYS = ("slots", "max_slots", "port", "user", "devices", "addr", "interface", "python", "workdir")

# Open MPI's other names for our keys.
_SYNONYMS = {"cpu": "slots", "count": "slots", "username": "user", "user_name": "user"} | {
    name: "max_slots" for word in ("slots", "cpu", "count") for name in (f"{word}_max", f"max_{word}")
}
_MAX_PORT = 65_535
# In `name:N`, SSH's own port and anything above this could as well be a port as slots.
_MAX_SHORT_SLOTS = 256

_HOST_LIST = re.compile(r"\s*((?:,\s*(?![\w.-]+\s*=)|[^\s#])*)")
_BARE_SLOTS = re.compile(r"\s+([+-]?[0-9][0-9.]*)(?![^\s#])")
# After the slots, Grid Engine writes a queue and the processors that the job is bound to.
_QUEUE = re.compile(r"\s+[\w.-]+(?:@[\w.-]+|(?=\s+(?:UNDEFINED|<NULL>)))(?:\s+[\w<>,:-]+)?(?=\s*(?:#|$))")
_END = re.compile(r"\s*(?:#|$)")
# `slots = 4` and `slots= 4` are 4, but in `env.A= slots=4` the variable is empty.
_KEY = re.compile(r"\s+([A-Za-z_][\w.-]{0,255})(?:\s+=|=(?!\s+[\w.-]+\s*=)|(=))", re.ASCII)
_GAP = re.compile(r"\s+(?=[^\s#])")
_QUOTED = r"""'([^']*)'|"((?:[^"\\]|\\.)*)\""""
# A `#` inside a path or a variable's value is part of it. After a number or a name it starts a comment.
_TEXT_VALUE = re.compile(rf"""(?:[^\s'"]+|{_QUOTED})*""")
_PLAIN_VALUE = re.compile(rf"""(?:,\s+(?=[0-9])|[^\s'"#]|{_QUOTED})*""")
_ENV_NAME = re.compile(r"[A-Za-z_]\w*", re.ASCII)
_SECRET = re.compile(r"env\.\w*(?=[^\s=]{0,64}\s{0,8}=)|(?<=\s)env\.\w*", re.IGNORECASE)
_BRACKETED = re.compile(r"\[([^\]]*)\](?::(.*))?")
_DEVICE_ID = re.compile(r"(?:GPU|MIG)-[\w/-]{1,100}", re.ASCII)
_INTERFACE = re.compile(r"[\^=]{0,2}\w[\w.:,-]{0,255}", re.ASCII)


@dataclass(frozen=True)
class Line:
    """A line without its comment and quotes. Keys are lower case, but for the names after `env.`."""

    host_list: str
    settings: dict[str, str]
    # Whether it is Grid Engine's, which lists a host once for each of its queues.
    has_queue: bool = False

    @property
    def unknown_keys(self) -> list[str]:
        return [key for key in self.settings if key not in KEYS and not key.startswith("env.")]


def split_line(text: str) -> Line | None:
    """Split a line into its hosts and its settings, or return None if it is blank or a comment."""
    if _END.match(text):
        return None
    # Every kind of space counts as one between words, but is kept as it is between quotes.
    spaced = re.sub(r"\s", " ", text)
    head = _match(_HOST_LIST, spaced, 0)
    if "=" in head[1]:
        raise InputError("the line must start with a host, and a space must come before each setting")
    position = head.end()
    settings = {}
    if bare := _BARE_SLOTS.match(spaced, position):
        settings["slots"], position = bare[1], bare.end()
        if _QUEUE.match(spaced, position):
            return Line(head[1], settings, has_queue=True)
    while not _END.match(spaced, position):
        key, value, position = _next_setting(text, spaced, position)
        if key in settings:
            raise InputError(f"{key} is given twice")
        settings[key] = value
    for key in [key for key in settings if key in _SYNONYMS]:
        if _is_synonym(key, head[1], settings):
            settings[_SYNONYMS[key]] = settings.pop(key)
    return Line(head[1], settings)


def _is_synonym(key: str, host_list: str, settings: dict[str, str]) -> bool:
    """In `a slots=8 cpu=64`, `a:8 cpu=64` and `a cpu=xeon`, which Open MPI refuses, it is another tool's key."""
    if _SYNONYMS[key] in settings:
        return False
    if _SYNONYMS[key] == "user":
        return "@" not in host_list
    has_suffix = any(
        ":" in item and not is_ipv6(item.rpartition("@")[2].strip("[]")) for item in split_list(host_list)
    )
    return not (has_suffix or "devices" in settings or re.search("[A-Za-z]", settings[key]))


def _next_setting(text: str, spaced: str, position: int) -> tuple[str, str, int]:
    match = _KEY.match(spaced, position)
    if not match:
        raise InputError(
            f"the word at column {_match(_GAP, spaced, position).end() + 1} is not key=value; "
            "put commas between hosts, and quotes around a value with spaces"
        )
    is_env = match[1].lower().startswith("env.")
    key = "env." + match[1][4:] if is_env else match[1].lower().replace("-", "_")
    position = match.end()
    if match[2]:
        return key, "", position
    if gap := _GAP.match(spaced, position):
        position = gap.end()
    is_text = is_env or key in ("python", "workdir")
    value = _match(_TEXT_VALUE if is_text else _PLAIN_VALUE, text, position)
    if text.startswith(("'", '"'), value.end()):
        raise InputError(f"a quote in the value of {key} is never closed")
    if not is_text and _SECRET.search(value[0]):
        raise InputError("a space must come before each setting")
    if value[0].startswith(("“", "‘")):
        raise InputError(f"the value of {key} starts with a curly quote; use \" or '")
    return key, re.sub(_QUOTED, _unquote, value[0]), value.end()


def _match(pattern: re.Pattern[str], text: str, position: int) -> re.Match[str]:
    match = pattern.match(text, position)
    assert match is not None
    return match


def _unquote(match: re.Match[str]) -> str:
    return match[1] if match[2] is None else re.sub(r'\\(["\\])', r"\1", match[2])


def hide_secrets(text: str) -> str:
    """Cut a line short at its first variable: on a faulty line, there is no telling where a value ends."""
    match = _SECRET.search(text)
    return text[: match.end()] + "=..." if match else text


def hosts_of(line: Line) -> Iterator[Host]:
    """The hosts that a line describes, each labelled with its name."""
    settings = line.settings
    for key in KEYS:
        if settings.get(key) == "":
            raise InputError(f"{key}= has no value")
    slots = _slots(settings)
    port = _number("port", settings["port"], _MAX_PORT) if "port" in settings else None
    devices = _devices(settings["devices"]) if "devices" in settings else None
    env = tuple(_variable(key[4:], value) for key, value in settings.items() if key.startswith("env."))
    _check_text_settings(settings)

    items = split_list(line.host_list)
    if not items:
        raise InputError("the line names no host")
    for item in items:
        user, names, suffix = _split_item(item)
        if user is not None and settings.get("user", user) != user:
            raise InputError("the user is given twice, as user@ and as user=")
        own_slots, own_port = _read_suffix(names[0], suffix, slots, port)
        for name in names:
            yield Host(
                name,
                label=name,
                slots=own_slots,
                user=settings.get("user", user),
                port=own_port,
                devices=devices,
                addr=settings.get("addr"),
                interface=settings.get("interface"),
                python=settings.get("python"),
                workdir=settings.get("workdir"),
                env=env,
            )


def _split_item(item: str) -> tuple[str | None, list[str], str | None]:
    """Split `ann@node[1-2]:4` into its user, its names and what follows the colon."""
    before, at, address = item.rpartition("@")
    user = before if at else None
    if is_ipv6(address):
        return user, [address], None
    if (match := _BRACKETED.fullmatch(address)) and is_ipv6(match[1]):
        return user, [match[1]], match[2]
    pattern, colon, suffix = address.partition(":")
    if not pattern or ":" in suffix:
        raise InputError(f"{quoted(item)} is not name, name:slots or an IPv6 address")
    # `a,4` is a slip, and SSH would dial the 4 as 0.0.0.4. Longer numbers can be container ids.
    if re.fullmatch("[0-9]{1,5}", pattern):
        raise InputError(f"{pattern} is a number, not a host; give slots as slots={pattern}")
    return user, expand(pattern), suffix if colon else None


def _read_suffix(
    name: str, suffix: str | None, slots: int | None, port: int | None
) -> tuple[int | None, int | None]:
    """The slots and port of `name:N`, where N is the port only if the slots are given apart."""
    if suffix is None:
        return slots, port
    number = _number("the number after the colon", suffix, _MAX_PORT)
    if slots is not None:
        if port not in (None, number):
            raise InputError("the port is given twice, after the colon and as port=")
        return slots, number
    if number == 22 or number > _MAX_SHORT_SLOTS:
        check_name(name)
        raise InputError(
            f"is the {number} in {with_port(name, number)} slots or a port? "
            f"Write '{name} slots={number}' or '{name} port={number}'"
        )
    return number, port


def _number(what: str, text: str, highest: int) -> int:
    if not re.fullmatch("[0-9]{1,18}", text) or not 1 <= int(text) <= highest:
        raise InputError(f"{what} must be a whole number from 1 to {highest}")
    return int(text)


def _slots(settings: dict[str, str]) -> int | None:
    slots, most = (
        _number(key, settings[key], MAX_SLOTS) if key in settings else None for key in ("slots", "max_slots")
    )
    if slots and most and slots > most:
        raise InputError(f"slots={slots} is more than max_slots={most}")
    # As in Open MPI, max_slots alone also sets the slots.
    return slots or most


def _devices(text: str) -> tuple[str, ...]:
    devices: list[str] = []
    for part in text.split(","):
        if _DEVICE_ID.fullmatch(part.strip()):
            devices.append(part.strip())
        elif re.fullmatch(r"[0-9]+(-[0-9]+)?", part.strip()):
            devices += map(str, list_numbers(part, MAX_SLOTS))
        else:
            raise InputError("devices must list numbers or GPU UUIDs, as in devices=0,2 or devices=4-7")
        if len(devices) > MAX_SLOTS:
            raise InputError(f"devices lists more than the limit of {MAX_SLOTS}")
    if len(set(devices)) < len(devices):
        raise InputError("devices lists a device twice")
    return tuple(devices)


def _variable(name: str, value: str) -> tuple[str, str]:
    if not _ENV_NAME.fullmatch(name):
        raise InputError(f"{quoted(name)} is not a variable's name: use letters, digits and _")
    check_word(f"{name}={value}", f"env.{name}")
    return name, value


def _check_text_settings(settings: dict[str, str]) -> None:
    if "addr" in settings:
        check_name(settings["addr"])
    if "interface" in settings and not _INTERFACE.fullmatch(settings["interface"]):
        raise InputError("interface must name a network interface, as in interface=eth0")
    for key in ("python", "workdir"):
        check_word(settings.get(key, ""), key)
