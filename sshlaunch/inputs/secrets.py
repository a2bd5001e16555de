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
_URL_PASSWORD = re.compile(r"(://[^/:@\s]{0,200}:)[^@\s]{1,500}@")
# NAME=, as Hydra and shells have it, and "NAME": inside JSON.
_NAMED = re.compile(r"""(?<![\w.-])([\w.-]{1,200})(=|["']\s{0,9}:)""")
_HARMLESS_NAME = re.compile(
    r"(NCCL|GLOO|TORCH|PYTORCH|TORCHELASTIC|FI|UCX|OMP|CUDA|MASTER|LOCAL|GROUP|ROLE|CROSS)_\w+"
    r"|(PYTHON)?PATH|RANK|WORLD_SIZE|NODE_RANK|NUM_NODES|GPUS_PER_NODE|SSHLAUNCH_RUN_ID"
)
_HARMLESS_VALUE = re.compile(r"\d{0,3}|true|false|yes|no|on|off", re.IGNORECASE)


def is_secret_name(name: str) -> bool:
    return _SECRET_NAME.search(re.sub("(?<=[a-z])(?=[A-Z])", "_", name)) is not None


def shown_environment(env: Mapping[str, str]) -> dict[str, str]:
    def harmless(name: str, value: str) -> bool:
        if is_secret_name(name) or "://" in value:
            return False
        return bool(_HARMLESS_NAME.fullmatch(name) or _HARMLESS_VALUE.fullmatch(value))

    return {name: value if harmless(name, value) else HIDDEN for name, value in env.items()}


def stored_arguments(words: Sequence[str]) -> list[str]:
    """The script's arguments without the values of options such as --hub-token."""

    def is_secret_option(word: str) -> bool:
        return word.startswith("-") and "=" not in word and is_secret_name(word)

    def shown(word: str) -> str:
        named = next((match for match in _NAMED.finditer(word) if is_secret_name(match[1])), None)
        return _URL_PASSWORD.sub(rf"\1{HIDDEN}@", word[: named.end()] + HIDDEN if named else word)

    pairs = zip(["", *words], words, strict=False)
    return [
        HIDDEN if is_secret_option(before) and not word.startswith("--") else shown(word)
        for before, word in pairs
    ]
