"""Where the ranks are, with those in the same place shown once."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping

from ..hosts import name_ranks
from ..runs.events import Stack

_LIBRARY = re.compile(r"[/\\](site|dist)-packages[/\\]|[/\\]lib[/\\]python\d|^<")
# Decorators' frames, which stand between a call and the function that was called.
_PLUMBING = re.compile(r"_?(wrapper|wrapped|inner|decorate_context|_call_impl|_wrapped_call_impl|__call__)")
_GROUPS, _FRAMES = 4, 8


def describe(stacks: Mapping[int, Stack]) -> list[str]:
    """A summary line, then the frames of each group, the largest first."""
    groups: dict[Stack, list[int]] = {}
    for rank, stack in stacks.items():
        # Hosts may keep the same files in different folders.
        same = next((seen for seen in groups if _key(seen) == _key(stack)), stack)
        groups.setdefault(same, []).append(rank)
    ordered = sorted(groups.items(), key=lambda group: -len(group[1]))
    places: dict[str, list[int]] = {}
    for stack, ranks in ordered:
        places.setdefault(_place(stack), []).extend(ranks)
    lines = ["; ".join(f"{name_ranks(ranks)} {place}" for place, ranks in places.items())]
    # The odd ones out are the interesting ones.
    for stack, ranks in [group for group in ordered[:1] + ordered[1:][1 - _GROUPS :] if group[0]]:
        lines += ["", f"{name_ranks(ranks)} (most recent call last):"]
        lines += ["  ..."] if len(stack) > _FRAMES else []
        lines += [f"  {file}:{line} in {function}" for file, line, function in reversed(stack[:_FRAMES])]
    return lines


def _key(stack: Stack) -> list[tuple[str, int, str]]:
    return [(os.path.basename(file), line, function) for file, line, function in stack]


def _place(stack: Stack) -> str:
    """The user's innermost line, and what it is calling."""
    if not stack:
        return "gave no stack"
    own = next((index for index, frame in enumerate(stack) if not _LIBRARY.search(frame[0])), 0)
    called = [function for _, _, function in stack[:own] if not _PLUMBING.fullmatch(function)]
    file, line, function = stack[own]
    return f"in {called[-1] if called else function} at {os.path.basename(file)}:{line}"
