"""Which values may be shown and stored. Where one could be a secret, only its name is."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence

HIDDEN = "<hidden>"

_SECRET_NAME = re.compile(
    r"(^|[-_.])((api|access|secret|private|auth)?[-_]?(key|token)|secret|passw(or)?d|pass|credentials?|auth)"
    r"([-_.]|$)",
    re.IGNORECASE,
)
_SECRET_OPTION = re.compile(
    r"--?([\w.-]*[-_.])?((api|access|secret)[-_]?key|token|secret|passw(or)?d)(=|$)", re.IGNORECASE
)
_HARMLESS_NAME = re.compile(
    r"(NCCL|GLOO|TORCH|PYTORCH|TORCHELASTIC|FI|UCX|OMP|CUDA|MASTER|LOCAL|GROUP|ROLE|CROSS)_\w+"
    r"|(PYTHON)?PATH|RANK|WORLD_SIZE|NODE_RANK|NUM_NODES|GPUS_PER_NODE|SSHLAUNCH_RUN_ID"
)
_HARMLESS_VALUE = re.compile(r"\d{0,3}|true|false|yes|no|on|off", re.IGNORECASE)


def is_secret_name(name: str) -> bool:
    return _SECRET_NAME.search(name) is not None


def shown_environment(env: Mapping[str, str]) -> dict[str, str]:
    def harmless(name: str, value: str) -> bool:
        if is_secret_name(name) or "://" in value:
            return False
        return bool(_HARMLESS_NAME.fullmatch(name) or _HARMLESS_VALUE.fullmatch(value))

    return {name: value if harmless(name, value) else HIDDEN for name, value in env.items()}


def stored_arguments(words: Sequence[str]) -> list[str]:
    """The script's arguments without the values of options such as --hub-token."""
    stored = []
    hide = False
    for word in words:
        match = _SECRET_OPTION.match(word)
        joined = match is not None and match[0].endswith("=")
        stored.append(HIDDEN if hide else match[0] + HIDDEN if match and joined else word)
        hide = match is not None and not joined
    return stored
