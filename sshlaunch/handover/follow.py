"""What goes on in the background while a command follows a run that lives on a host."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterator

from ..errors import SshlaunchError
from ..hosts import fold
from .copy import Copy
from .send import Rejoiner
from .visit import Visit

_LOOK_INTERVAL = 10.0


@contextlib.contextmanager
def following(
    visit: Visit, copy: Copy, say: Callable[[str], None], trouble: Exception | None = None
) -> Iterator[None]:
    """Keep the copy up to date, and give new agents to hosts that lack one. The visit ends with the block."""
    rejoiner, over = Rejoiner(visit, copy), threading.Event()

    def look_for_hosts() -> None:
        pause = 1.0
        while visit.access.hosts and not over.wait(pause):
            pause = _LOOK_INTERVAL
            with contextlib.suppress(SshlaunchError, OSError):
                if back := rejoiner.look():
                    say(f"logged in to {fold(back)} again, for the supervisor")

    visit.group.logins.prompter.mute()
    copy.keep_up(say, trouble)
    thread = visit.background.thread("rejoin", look_for_hosts)
    try:
        yield
    finally:
        over.set()
        copy.close()
        while thread.is_alive():
            rejoiner.interrupt()
            thread.join(0.1)
    if visit.background.bug.done():
        raise RuntimeError(visit.background.bug.result().traceback)
