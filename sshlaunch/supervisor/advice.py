"""Hints that need more than a rank's own words: what was asked for, and what the launching machine has."""

from __future__ import annotations

import os
import re
import shlex

from ..files.ignore import IGNORE_FILE
from ..inputs.request import JobRequest
from ..runs.events import Outcome
from ..textfile import excerpt, printable


def for_failure(request: JobRequest, outcome: Outcome, *, is_local: bool) -> str | None:
    if outcome.culprit is None or outcome.plan is None:
        return None
    last = "\n".join(outcome.culprit.err.strip().splitlines()[-3:])[-2000:]
    for key in request.bare_options:
        if re.search(rf"argument \S*{re.escape(key)}\b\S*: expected", last):
            return (
                f"the hyperparameter {excerpt(key)} is an empty list, which leaves its option without a value. "
                'Remove the key, or give the word that the script takes for none, such as "none"'
            )
    if (
        request.hparams_file
        and request.args
        and re.search(r": error: |not used by the HfArgumentParser", last)
    ):
        return (
            "many scripts read a JSON file only if it is their sole argument. "
            "Put the other arguments in a second --hparams file, or drop --hparams-style file"
        )
    missing = re.search(r"No such file or directory: '([^']+)'", last)
    if missing is None or not request.spec.ships or not is_local:
        return None
    [folder] = [node.folder for node in outcome.plan.nodes if node.host.label == outcome.culprit.host]
    return _why_missing(os.path.normpath(missing[1].removeprefix(f"{folder}/")), request.folder)


def _why_missing(path: str, project: str) -> str | None:
    if path.startswith(("/", "..")) or not os.path.exists(os.path.join(project, path)):
        return None
    parts = path.split("/")
    for inner in ("/".join(parts[:count]) for count in range(1, len(parts) + 1)):
        target = os.path.realpath(os.path.join(project, inner))
        if not f"{target}/".startswith(f"{os.path.realpath(project)}/"):
            return (
                f"{excerpt(inner)} is a link to {excerpt(target)}, which was not shipped. "
                f"Send it with `sshlaunch push {printable(shlex.join([target, os.path.dirname(target)]))}`"
            )
    return (
        f"{excerpt(path)} is here, but was not shipped, as it is ignored. Send it once with "
        f"`sshlaunch push {printable(shlex.quote(parts[0]))}`, or add !{excerpt(parts[0])} to {IGNORE_FILE}"
    )
