"""The `rerun` command."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from ..errors import InputError
from ..inputs.request import read_job
from ..inputs.secrets import HIDDEN
from ..inputs.settings import from_folder, put, with_settings
from ..inputs.spec import JobSpec
from ..runs.origin import is_hidden
from ..textfile import printable
from .commands import Modes, launch_job
from .finding import located, run_name


def rerun_command(values: dict[str, Any], words: list[str]) -> int:
    with located({}, run_name(words)) as run:
        record, snapshots = run.record, run.snapshots
    if record.get("own_args") is None:
        why = (
            "it is no script's job"
            if "options" in record
            else "an older sshlaunch has not recorded its options"
        )
        raise InputError(
            f"run {record['run_id']} cannot be repeated, as {why}. `sshlaunch ps` shows its command"
        )
    modes, more = Modes.take(values), values.pop("args", [])
    given = with_settings(JobSpec, values, search=False).values | {
        k: None for k in values if values[k] is None
    }
    given = {key: from_folder(key, value, Path.cwd()) for key, value in given.items()}
    try:
        os.chdir(record["folder"])
    except OSError as error:
        raise InputError(
            f"cannot enter the run's folder, {printable(record['folder'])}: {error.strerror}"
        ) from None
    os.environ["PWD"] = record["folder"]

    options, needs = _options(record["options"], given)
    split = len(record["args"]) - record["own_args"]
    expanded, own = record["args"][:split], record["args"][split:]
    if given.keys() & {"hparams", "hparams_style"} or (options.get("hparams") and is_hidden(expanded)):
        expanded = []
    elif options.get("hparams_style") != "file":
        # As they were, whatever has become of their files.
        options["hparams"] = None
    needs += [f"-- {name} VALUE" for name in _secret_names([*expanded, *own]) if not _is_among(name, more)]
    if needs:
        raise InputError(
            f"run {record['run_id']} had secrets, which were not stored. Give them again: {printable(' '.join(needs))}"
        )
    paras = _without_secrets(expanded)
    request = read_job(
        JobSpec(record["program"], [*_without_secrets(own), *more], training_paras=paras, **options)
    )
    if not given.keys() & {"sync", "snapshot", "workdir"}:
        request = dataclasses.replace(request, snapshots=snapshots)
    if not request.spec.quiet:
        code = "its snapshot" if request.snapshots else "the code as it is now"
        print(f"sshlaunch: repeating run {record['run_id']}, with {code}", file=sys.stderr)
    origins = {
        key: f"run {record['run_id']}" for key in options if options[key] is not None and key not in given
    }
    return launch_job(request, dataclasses.replace(modes, origins=origins))


def _options(recorded: Mapping[str, Any], given: Mapping[str, Any]) -> tuple[dict[str, Any], list[str]]:
    """The run's options with the changes, and the flags for the secrets that are still missing."""
    options, needs, from_file = dict(recorded), [], {}
    if recorded.get("config") and is_hidden(recorded):
        with contextlib.suppress(InputError):
            asked = {key: recorded.get(key) for key in ("config", "profile")}
            from_file = with_settings(JobSpec, asked, search=False).values
    for key in filter(lambda key: is_hidden(recorded[key]), recorded):
        if key == "env":
            again = {entry.partition("=")[0] for entry in given.get("env") or ()}
            settings = {entry.partition("=")[0]: entry for entry in from_file.get("env", ())}
            names = [entry.partition("=")[0] for entry in recorded[key] if is_hidden(entry)]
            options[key] = [entry for entry in recorded[key] if not is_hidden(entry)]
            options[key] += [settings[name] for name in names if name in settings]
            needs += [f"--env {name}" for name in names if name not in again and name not in settings]
        else:
            options[key] = from_file.get(key)
            option = JobSpec.options()[key]
            needs += [f"{option.long_flag} {option.metavar}"] if key not in {*given, *from_file} else []
    for key, value in given.items():
        put(options, key, value)
    return options, needs


def _secret_names(words: Sequence[str]) -> Iterator[str]:
    """What stands before each secret: its option, or the start of its word."""
    for before, word in zip(["", *words], words, strict=False):
        if is_hidden(word) and not (word == before == HIDDEN):
            yield (before if word == HIDDEN else word.partition(HIDDEN)[0]).rstrip("=")


def _is_among(name: str, words: Sequence[str]) -> bool:
    return any(word.startswith(name) for word in words)


def _without_secrets(words: Sequence[str]) -> list[str]:
    following = [*words[1:], ""]
    return [
        word
        for word, after in zip(words, following, strict=False)
        if not is_hidden(word) and not (after == HIDDEN and re.match(r"-+\w", word))
    ]
