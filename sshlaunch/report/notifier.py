"""`--notify`: handing messages to scripts/notify.py, without ever waiting for it."""

from __future__ import annotations

import contextlib
import json
import os
import pkgutil
import subprocess
import sys
from collections.abc import Iterable, Sequence

from ..inputs.secrets import HIDDEN, stored_arguments
from ..runs.folder import RunFolder

_LONGEST = 3000


class Notifier:
    def __init__(self, urls: Sequence[str], title: str, folder: RunFolder, secrets: Iterable[str]) -> None:
        self._secrets = sorted(filter(None, secrets), key=len, reverse=True)
        source = (pkgutil.get_data("sshlaunch.scripts", "notify.py") or b"").decode()
        read, self._fd = os.pipe()
        with open(read, "rb") as theirs:
            self._starter = subprocess.Popen(
                [sys.executable, "-c", source],
                stdin=theirs,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                cwd="/",
                start_new_session=True,
            )
        os.set_blocking(self._fd, False)
        self._write([urls, title, str(folder.events)])

    @staticmethod
    def works() -> bool:
        return (
            subprocess.run([sys.executable, "-c", "import apprise"], capture_output=True, cwd="/").returncode
            == 0
        )

    def send(self, text: str) -> None:
        """A report may quote a rank, and goes to somebody else's servers."""
        for secret in self._secrets:
            text = text.replace(secret, HIDDEN)
        self._write("\n".join(stored_arguments([line])[0] for line in text[:_LONGEST].split("\n")))

    def close(self) -> None:
        self._write("")
        os.close(self._fd)
        self._starter.wait()

    def _write(self, value: object) -> None:
        with contextlib.suppress(OSError):
            os.write(self._fd, json.dumps(value).encode() + b"\n")
