"""One run in this process: a supervisor on its own thread, wired to a console and a run folder."""

from __future__ import annotations

import atexit
import signal
import threading
import time
from collections.abc import Mapping
from typing import Any

from . import signals
from .events import Notice, Outcome
from .plan.request import Request
from .report import diagnosis
from .report.console import Console
from .report.folder import RunFolder
from .report.reporter import Reporter
from .results import RankResult, RunResult
from .spec import ClusterSpec
from .supervisor.supervisor import Supervisor, Work


class Run:
    """Starts at once. `about` goes into run.json; with None, the run leaves no folder."""

    def __init__(
        self,
        request: Request[ClusterSpec],
        work: Work,
        about: Mapping[str, Any] | None,
        *,
        shown_ranks: frozenset[int] | None = None,
        by_host: bool = False,
    ) -> None:
        spec = request.spec
        self.folder = RunFolder.new(spec.log_dir)
        self._stored = None if about is None else self.folder
        self._console = Console(
            quiet=spec.quiet, verbose=spec.verbose, shown_ranks=shown_ranks, by_host=by_host
        )
        try:
            self._reporter = Reporter(self._console, self._stored, about or {})
        except BaseException:
            self._console.close(lambda: None)
            raise
        for level, text in request.notes:
            self._reporter.emit(Notice(level, text))
        self._supervisor = Supervisor(
            request, self.folder.run_id, str(self.folder.path), work, self._reporter.emit, self._console.hush
        )
        self._outcome = Outcome("unfit", 255)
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

    def result(self) -> RunResult:
        """Of a run that is over. Raises what kept the supervisor from finishing, such as bad SSH options."""
        if self._error is not None:
            raise self._error
        outcome, plan = self._outcome, self._outcome.plan
        codes = {ended.rank: ended.returncode for ended in outcome.exits}
        ranks = () if plan is None else tuple(
            RankResult(rank, host, codes.get(rank), *(self.folder.log(plan.attempt, rank, s) for s in ("out", "err")))
            for rank, host in plan.hosts.items()
        )  # fmt: skip
        return RunResult(
            run_id=self.folder.run_id,
            returncode=outcome.returncode,
            reason=outcome.reason,
            log_dir=self.folder.path,
            ranks=ranks,
            culprit=next(
                (rank for rank in ranks if outcome.culprit and rank.rank == outcome.culprit.rank), None
            ),
            attempts=0 if plan is None else plan.attempt + 1,
        )

    def _conduct(self) -> None:
        report = diagnosis.Report("", "")
        try:
            self._outcome = self._supervisor.run()
            report = diagnosis.explain(self._outcome, self._stored)
            self.summary = report.summary
        except BaseException as error:
            self._error = error
        finally:
            try:
                self._reporter.close(self._outcome, report)
            finally:
                atexit.unregister(self._stop_at_exit)
                self._over.set()

    def _stop_at_exit(self) -> None:
        # Not in a forked child, which has this hook but not the thread.
        if self._thread.is_alive():
            self.deliver(signal.SIGTERM)
            self.wait()
