"""Hypothesis strategies for our own types, made from their annotations."""

import dataclasses
import types
import typing
from collections.abc import Mapping

from hypothesis import settings
from hypothesis import strategies as st

from sshlaunch.hosts import Host
from sshlaunch.plan.facts import Unknown

seeded = settings(derandomize=True, database=None, deadline=None)

# Lone surrogates stand for the undecodable bytes of paths and arguments.
_TEXT = st.text('aé\n"\\\0\udcff😀', max_size=4)
_PLAIN = {
    str: _TEXT,
    int: st.integers(),
    float: st.floats(allow_nan=False),
    bool: st.booleans(),
    bytes: st.binary(max_size=300),
    type(None): st.none(),
    typing.Any: st.none() | _TEXT | st.lists(st.integers(), max_size=2),
    Host: st.builds(
        Host, st.just("a"), _TEXT, st.none() | st.just(2), devices=st.none() | st.just(("0", "1"))
    ),
    # Only a dry run has these, and it has no events.
    Unknown: st.nothing(),
}


def instances(hint, within=()):
    """Any value of a type. A record that can contain its own kind does so one level deep."""
    if hint in _PLAIN:
        return _PLAIN[hint]
    kind, inner = typing.get_origin(hint) or hint, typing.get_args(hint)
    if kind is typing.Literal:
        return st.sampled_from(inner)
    if within.count(hint) > 1:
        return st.nothing()
    parts = [instances(part, within) for part in inner if part is not ...]
    if kind in (typing.Union, types.UnionType):
        return st.one_of(parts)
    if kind in (dict, Mapping):
        return st.dictionaries(*parts, max_size=2)
    if kind is tuple and ... not in inner:
        return st.tuples(*parts)
    if kind in (tuple, list, frozenset):
        return st.just(kind()) if parts[0].is_empty else st.lists(parts[0], max_size=2).map(kind)
    assert dataclasses.is_dataclass(kind) or issubclass(kind, tuple | dict), kind
    fields = {name: instances(part, (*within, hint)) for name, part in typing.get_type_hints(kind).items()}
    return st.fixed_dictionaries(fields).map(lambda values: kind(**values))
