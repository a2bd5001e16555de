"""One run in this process: a supervisor on its own thread, wired to a console and a run folder."""

from __future__ import annotations

import atexit
import contextlib
import functools
import signal
import threading
import time
from collections.abc import Callable, Mapping
from typing import Any

from ..diagnosis import explain as diagnosis
from ..errors import SshlaunchError
from ..inputs.request import Request
from ..inputs.spec import ClusterSpec
from ..report.console import Console, Style
from ..report.reporter import Reporter
from ..runs import control
from ..runs.events import Notice, Outcome
from ..runs.folder import RunFolder
from ..runs.results import RankResult, RunResult
from ..supervisor.supervisor import Supervisor, Work
from . import signals


class Run:
    """Starts at once. `about` goes into run.json; with None, the run leaves no folder."""

    def __init__(
        self,
        request: Request[ClusterSpec],
        work: Work,
        about: Mapping[str, Any] | None,
        style: Style | None = None,
        on_up: Callable[[str], None] | None = None,
    ) -> None:
        spec = request.spec
        self.folder = RunFolder.new(spec.log_dir)
        self._stored = None if about is None else self.folder
        self._console = Console(style or Style(), quiet=spec.quiet, verbose=spec.verbose)
        self._held = contextlib.ExitStack()
        try:
            # Before the record appears, or the run would be seen with no sign of life.
            listening = control.listening(self.folder.control)
            self._control = self._held.enter_context(listening) if self._stored else None
            announce = on_up and functools.partial(on_up, self.folder.run_id)
            self._reporter = Reporter(self._console, self._stored, about or {}, announce)
        except BaseException:
            self._held.close()
            self._console.close(lambda: None)
            raise
        for level, text in request.notes:
            self._reporter.emit(Notice(level, text))
        log_dir = str(self._stored.path) if self._stored else None
        emit, hush = self._reporter.emit, self._console.hush
        self._supervisor = Supervisor(request, self.folder.run_id, log_dir, work, emit, hush)
        self._supervisor.on_stop_order = functools.partial(self.deliver, signal.SIGTERM)
        self._outcome: Outcome
        self._error: BaseException | None = None
        self.summary = ""
        self._over = threading.Event()
        self._thread = threading.Thread(target=self._conduct, name="sshlaunch-supervisor", daemon=True)
        # The agents would clean up without us, but the program should not end before they have.
        atexit.register(self._stop_at_exit)
        self._thread.start()

    @property
    def over(self) -> bool:
        return self._over.is_set()

    def deliver(self, number: signal.Signals) -> None:
        if number == signal.SIGTSTP:
            text = "Ctrl-Z is declined: the hosts would take a suspended supervisor for a dead one"
            self._reporter.emit(Notice("warning", text))
            return
        self._console.impatient |= number in signals.STOPPING
        self._supervisor.deliver(number)

    def wait(self, timeout: float | None = None) -> list[signal.Signals]:
        """Pass signals on until the run is over or the time is up. Returns those that stopped it."""
        deadline = time.monotonic() + (float("inf") if timeout is None else timeout)
        with signals.forwarded(self.deliver) as received:
            # In slices: a signal that lands on another thread does not wake this one.
            while not self._over.wait(
                max(0, min(0.1, float("inf") if received else deadline - time.monotonic()))
            ):
                if time.monotonic() >= deadline and not received:
                    return []
            self._thread.join()
        return received

    @property
    def outcome(self) -> Outcome:
        """Of a run that is over. Raises what kept the supervisor from finishing, such as bad SSH options."""
        if self._error is not None:
            raise self._error
        return self._outcome

    def result(self) -> RunResult:
        outcome = self.outcome
        last = outcome.attempts[-1] if outcome.attempts else outcome
        plan, codes = last.plan, {ended.rank: ended.returncode for ended in last.exits}
        log = functools.partial(self.folder.log, plan.attempt if plan else 0)
        ranks = tuple(
            RankResult(rank, host, codes.get(rank), log(rank, "out"), log(rank, "err"))
            for rank, host in (plan.hosts.items() if plan else ())
        )
        return RunResult(
            run_id=self.folder.run_id,
            returncode=outcome.returncode,
            reason=outcome.reason,
            log_dir=self.folder.path,
            ranks=ranks,
            culprit=next(
                (rank for rank in ranks if outcome.culprit and rank.rank == outcome.culprit.rank), None
            ),
            attempts=len(outcome.attempts),
        )

    def _conduct(self) -> None:
        try:
            self._outcome = self._supervisor.run(self._control)
            report = diagnosis.explain(self._outcome, self._stored)
            self.summary = report.summary
        except BaseException as error:
            self._error = error
            self._outcome = Outcome("unfit", 2 if isinstance(error, SshlaunchError) else 1)
            report = diagnosis.Report(str(error), str(error))
        finally:
            try:
                # An error is the caller's to show.
                self._reporter.close(self._outcome, report, show=self._error is None)
            finally:
                self._held.close()
                atexit.unregister(self._stop_at_exit)
                self._over.set()

    def _stop_at_exit(self) -> None:
        # Not in a forked child, which has this hook but not the thread.
        if self._thread.is_alive():
            self.deliver(signal.SIGTERM)
            self.wait()
