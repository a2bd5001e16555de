"""What is known of a host's GPUs, whoever made them. nvidia.py and amd.py find it out."""

from __future__ import annotations

from typing import Literal, NamedTuple, TypedDict


class Census(NamedTuple):
    """With a `fault`, the host may have more GPUs than the `number` that answered."""

    number: int = 0
    vendor: Literal["nvidia", "amd", None] = None
    fault: str | None = None


class User(TypedDict):
    pid: int
    user: str
    program: str


class Gpu(TypedDict):
    name: str
    used_mib: int
    total_mib: int
    driver: str
    processes: list[User]
