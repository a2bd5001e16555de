"""Telling the rank that failed from the ranks that only lost it.

Neither the order of exits nor any clock will do: a rank that cleans up in a `finally` exits after its
victims. So it goes by elimination. A victim's error is that its peer went away, and the culprit's is not.
"""

from __future__ import annotations

import re
import signal
from collections.abc import Sequence

from ..runs.events import RankExited
from .tracebacks import lines_after, own_traceback, root_error

_PEER_GONE = re.compile(
    r"(gloo|pair\.cc|NCCL|TCPStore|c10d|Dist(Network|Store|Backend)Error).*"
    r"(Connection (was )?(likely )?(closed|reset|refused)|Broken pipe|Socket closed|[Ff]ailed to recv|Read error)"
    r"|Connection (closed|reset) by peer \["
    r"|ncclRemoteError|remote process exited|Connection closed by remote peer"
    r"|Timed out waiting \d+ms for (recv|send)|Watchdog caught collective operation timeout",
    re.DOTALL,
)
_WARNING = re.compile(r"\[W\d* ")


def is_victim(ended: RankExited) -> bool:
    """By the first error of the last chain: clean-up after an error of its own also finds the peers gone."""
    if ended.returncode < 0 and ended.returncode != -signal.SIGABRT and not ended.signalled:
        return False  # No lost peer makes a process crash or be killed, whatever it has survived before.
    _, traceback = own_traceback(ended.out, ended.err)
    if traceback and _PEER_GONE.search(root_error(traceback)[:2000]):
        return True
    # A thread of the C++ library aborts the process with no traceback.
    lines = [line[:2000] for line in ended.err.splitlines()[-60:] if not _WARNING.search(line[:30])]
    aborted = ended.returncode == -signal.SIGABRT or (ended.returncode != 0 and not traceback)
    return aborted and not _just_raised(ended) and any(map(_PEER_GONE.search, lines))


def _just_raised(ended: RankExited) -> bool:
    _, traceback = own_traceback(ended.out, ended.err)
    interrupted = "KeyboardInterrupt" in traceback[-3:]
    return bool(traceback) and lines_after(traceback) < 15 and not interrupted


def is_cause(ended: RankExited) -> bool:
    """Whether this exit settles the question, so that there is no need to wait for more evidence."""
    return ended.returncode != 0 and not ended.signalled and not is_victim(ended)


def find_culprit(exits: Sequence[RankExited]) -> RankExited:
    """`exits` are in the order heard, and at least one is a failure."""
    others = [ended for ended in exits if not is_victim(ended)]
    suspects = (
        [ended for ended in others if is_cause(ended)],
        # It left early, perhaps having caught its own error, while the others were still talking to it.
        sorted((ended for ended in others if not ended.signalled), key=_just_raised, reverse=True),
        # Still shutting down when we stopped it.
        [ended for ended in others if _just_raised(ended)],
        # The only one that never noticed anything: stuck, while its peers timed out.
        others if len(others) == 1 and len(exits) > 2 else [],
        [ended for ended in exits if ended.returncode != 0],
    )
    return next(group[0] for group in suspects if group)


def exit_status(ended: RankExited) -> int:
    """As a shell would give it."""
    return 128 - ended.returncode if ended.returncode < 0 else ended.returncode
