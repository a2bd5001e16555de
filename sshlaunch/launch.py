"""Starting each kind of run. The library and the command line both come through here."""

from __future__ import annotations

import functools

from .plan.request import JobRequest
from .plan.secrets import stored_arguments
from .run import Run
from .supervisor.job import run_job


def start_job(request: JobRequest) -> Run:
    spec = request.spec
    about = {
        "kind": "job",
        "program": str(spec.training_script),
        "args": stored_arguments(request.args),
        "launcher": spec.launcher,
        "hosts": list(request.pool),
    }
    return Run(request, functools.partial(run_job, request), about, shown_ranks=request.shown_ranks)
