"""The `rerun` command."""

from __future__ import annotations

import contextlib
import dataclasses
import datetime
import itertools
import os
import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from ..errors import InputError
from ..inputs.request import Note, read_job
from ..inputs.secrets import HIDDEN
from ..inputs.settings import from_folder, put, with_settings
from ..inputs.spec import JobSpec, as_tuple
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
    kept = None
    has_table = "hparams" not in given and {} in (options.get("hparams") or ())
    if has_table and ("hparams_style" in given or options.get("hparams_style") == "file"):
        raise InputError(
            f"run {record['run_id']} took hyperparameters from a dict or a table of the settings, which was not "
            "stored. Give them again with --hparams FILE"
        )
    if given.keys() & {"hparams", "hparams_style"} or (
        options.get("hparams") and is_hidden(expanded) and not has_table
    ):
        expanded = []
    elif options.get("hparams_style") != "file":
        # As they were, whatever has become of their files.
        kept, options["hparams"] = options.get("hparams"), None
    (expanded, lacking), (own, lacking_too) = _with_secrets(expanded, more), _with_secrets(own, more)
    needs += ["--", *lacking, *lacking_too] if lacking or lacking_too else []
    if needs:
        raise InputError(
            f"run {record['run_id']} had values that were not stored, as they may be secrets. "
            f"Give them again: {printable(' '.join(needs))}"
        )
    request = read_job(JobSpec(record["program"], [*own, *more], training_paras=expanded, **options))
    notes: list[Note] = [("warning", text) for text in _changed_files(request.spec, record, given)]
    # The files stay on record, for a later rerun in another style.
    spec = request.spec.replace(hparams=kept) if kept else request.spec
    request = dataclasses.replace(request, spec=spec, notes=(*request.notes, *notes))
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
            needs += [f"--env {name}[=VALUE]" for name in names if name not in again and name not in settings]
        else:
            options[key] = from_file.get(key)
            option = JobSpec.options()[key]
            needs += [f"{option.long_flag} {option.metavar}"] if key not in {*given, *from_file} else []
    for key, value in given.items():
        put(options, key, value)
    return options, needs


def _changed_files(spec: JobSpec, record: Mapping[str, Any], given: Mapping[str, Any]) -> Iterator[str]:
    began = datetime.datetime.fromisoformat(record["started"]).timestamp()
    files = {"deps": [spec.deps], "hparams": as_tuple(spec.hparams), "env_file": as_tuple(spec.env_file)}
    for path in (path for key in files if key not in given for path in files[key] if isinstance(path, str)):
        with contextlib.suppress(OSError):
            if os.stat(os.path.expanduser(path)).st_mtime > began:
                yield f"{printable(path)} has changed since run {record['run_id']}, and is read as it is now"


def _with_secrets(stored: Sequence[str], more: list[str]) -> tuple[list[str], list[str]]:
    """The words, with each secret taken out of `more` and put in its place. Also how to give those that it lacks."""
    words: list[str] = []
    lacking: list[str] = []
    for is_secret, group in itertools.groupby(stored, is_hidden):
        hidden = list(group)
        if not is_secret:
            words += hidden
            continue
        # With their option, which tells them from the words that are to be added.
        has_option = bool(words) and words[-1].startswith("-") and not hidden[0].startswith("-")
        wanted = [words.pop(), *hidden] if has_option else hidden
        found = _take(wanted, more)
        words += found or wanted
        lacking += [] if found else [word.replace(HIDDEN, "VALUE") for word in wanted]
    return words, lacking


def _take(wanted: list[str], more: list[str]) -> list[str] | None:
    """`--key=VALUE` and `--key VALUE` stand for each other."""

    def joined(words: list[str]) -> str:
        return re.sub("^(-[^\0=]+)\0", r"\1=", "\0".join(words))

    pattern = "[^\0]*".join(map(re.escape, joined(wanted).split(HIDDEN)))
    # An option is never taken for a secret that stood by itself.
    pattern = f"(?!-){pattern}" if wanted[0].startswith(HIDDEN) else pattern
    for start, length in itertools.product(range(len(more)), (len(wanted), len(wanted) + 1, len(wanted) - 1)):
        found = more[start : start + length]
        if found and re.fullmatch(pattern, joined(found)):
            del more[start : start + length]
            return found
    return None
