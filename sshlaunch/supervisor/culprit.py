"""Telling the rank that failed from the ranks that only lost it.

Neither the order of exits nor any clock will do: a rank that cleans up in a `finally` exits after its
victims. So it goes by elimination. A victim's error is that its peer went away, and the culprit's is not.
"""

from __future__ import annotations

import re
from collections.abc import Sequence

from ..events import RankExited
from ..tracebacks import last_traceback, root_error

_PEER_GONE = re.compile(
    r"(gloo|pair\.cc|NCCL|TCPStore|c10d|Dist(Network|Store|Backend)Error).*"
    r"(Connection (was )?(likely )?(closed|reset|refused)|Broken pipe|Socket closed|[Ff]ailed to recv|Read error)"
    r"|Connection (closed|reset) by peer \["
    r"|ncclRemoteError|remote process exited|Connection closed by remote peer"
    r"|Timed out waiting \d+ms for (recv|send)|Watchdog caught collective operation timeout",
    re.DOTALL,
)


def is_victim(ended: RankExited) -> bool:
    """By the first error of the last chain: clean-up after an error of its own also finds the peers gone."""
    traceback = last_traceback(ended.err)
    if traceback and _PEER_GONE.search(root_error(traceback)[:2000]):
        return True
    # A thread of the C++ library aborts the process with no traceback.
    aborted = not traceback and ended.returncode != 0
    return aborted and any(_PEER_GONE.search(line[:2000]) for line in ended.err.splitlines()[-60:])


def is_cause(ended: RankExited) -> bool:
    """Whether this exit settles the question, so that there is no need to wait for more evidence."""
    return ended.returncode != 0 and not ended.signalled and not is_victim(ended)


def find_culprit(exits: Sequence[RankExited]) -> RankExited:
    """`exits` are in the order heard, and at least one is a failure."""
    others = [ended for ended in exits if not is_victim(ended)]
    suspects = (
        [ended for ended in others if is_cause(ended)],
        # Still shutting down when we stopped it, or it caught its own error.
        [
            ended
            for ended in others
            if last_traceback(ended.err) and "KeyboardInterrupt" not in ended.err[-200:]
        ],
        # It left early, and the others were still talking to it.
        [ended for ended in others if not ended.signalled],
        # The only one that never noticed anything: stuck, while its peers timed out.
        others if len(others) == 1 and len(exits) > 2 else [],
        [ended for ended in exits if ended.returncode != 0],
    )
    return next(group[0] for group in suspects if group)


def exit_status(ended: RankExited) -> int:
    """As a shell would give it."""
    return 128 - ended.returncode if ended.returncode < 0 else ended.returncode
