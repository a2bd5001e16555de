"""Reading and checking everything that the user gave, before any host is contacted."""

from __future__ import annotations

import contextlib
import os
import shlex
import shutil
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

from .. import hosts, options
from ..errors import InputError
from ..hosts import Host, ResourcePool
from ..spec import ClusterSpec, GroupSpec, JobSpec, as_tuple
from . import environment, hparams
from .launchers import LAUNCHERS

Spec = TypeVar("Spec", bound=ClusterSpec, covariant=True)
_S = TypeVar("_S", bound=ClusterSpec)
_CONFIG_OPTION = "--training_script_config"


@dataclass(frozen=True, repr=False)
class Request(Generic[Spec]):
    spec: Spec
    pool: ResourcePool
    # No hosts were named, so the pool is this machine and ssh_config has no say.
    local: bool
    folder: str
    layers: environment.Layers
    # Each is a level ("info" or "warning") and a line for the user.
    notes: tuple[tuple[str, str], ...]

    def folder_on(self, host: Host) -> str:
        return host.workdir or str(self.spec.workdir or self.folder)

    def python_on(self, host: Host) -> str | None:
        """None stands for this interpreter where the host has it, and otherwise its python3."""
        named = host.python or self.spec.python
        return str(named) if named else "python3" if self.spec.setup or self.spec.wrap else None


@dataclass(frozen=True, repr=False)
class JobRequest(Request[JobSpec]):
    args: tuple[str, ...]
    # The hyperparameters as JSON, in the `file` style.
    hparams_file: str | None
    shown_ranks: frozenset[int] | None


def read_request(spec: _S, more_env_files: tuple[str, ...] = ()) -> Request[_S]:
    local = not (spec.hostfile or spec.hosts)
    if spec.hostfile:
        pool = hosts.read_hostfile(spec.hostfile)
    else:
        pool = hosts.parse_hosts(",".join(as_tuple(spec.hosts)) or "localhost")
    per_node = spec.nproc_per_node if isinstance(spec, GroupSpec) else None
    pool = hosts.select(
        pool, include=spec.include, exclude=spec.exclude, num_nodes=spec.num_nodes, nproc_per_node=per_node
    )
    layers = environment.read_layers(spec, os.environ, more_env_files)
    notes = [("warning", text) for text in pool.warnings]
    notes += [("info", f"reading variables from {path}") for path in more_env_files]
    return Request(spec, pool, local, _current_folder(), layers, tuple(notes))


def read_job(spec: JobSpec) -> JobRequest:
    script = _words([spec.training_script], "the script")[0]
    if not script:
        raise InputError("the script's name is empty. Give the path of your training script")
    if LAUNCHERS[spec.launcher].flagai:
        spec = _without_flagai_defaults(spec)
    base = read_request(spec, _deepspeed_env())
    notes = list(base.notes)
    if base.local and not spec.wrap and not spec.setup:
        _check_local_program(spec, script, base.folder_on(base.pool.hosts[0]))
    left_here = None if base.local else environment.not_forwarded(base.layers, os.environ)
    notes += [("info", left_here)] if left_here else []

    values = hparams.load_hparams(as_tuple(spec.hparams))
    as_file = spec.hparams_style == "file"
    if as_file and not spec.hparams:
        raise InputError("--hparams-style file has no file to pass. Add --hparams FILE")
    args, remarks = ([], []) if as_file else hparams.to_arguments(values, spec.hparams_style)
    notes += [("info", text) for text in remarks]
    args += _with_config_files(_words(spec.training_script_paras, "training_script_paras", split=True))
    args += _words(spec.training_paras, "training_paras", split=True) + _words(spec.args, "args")
    return JobRequest(
        **{**vars(base), "notes": tuple(notes)},
        args=tuple(args),
        hparams_file=hparams.to_json(values) if as_file else None,
        shown_ranks=shown_ranks(as_tuple(spec.show_ranks)),
    )


def shown_ranks(lists: Sequence[str]) -> frozenset[int] | None:
    if not lists or "all" in lists:
        return None
    try:
        return hosts.parse_numbers(",".join(lists))
    except InputError as error:
        raise InputError(f"--show-ranks: {error}") from None


def _words(given: str | Sequence[object] | None, name: str, *, split: bool = False) -> list[str]:
    try:
        if isinstance(given, str):
            if not split:
                raise ValueError("a list of words, such as ['--epochs', '3'], rather than one string")
            given = shlex.split(given)
        return [options.word(word) for word in given or ()]
    except (ValueError, TypeError) as error:
        raise InputError(f"{name}: expected {error if isinstance(error, ValueError) else 'a list'}") from None


def _with_config_files(given: list[str]) -> Iterator[str]:
    """FlagAI's way to name a hyperparameter file among the script's arguments."""
    words = iter(given)
    for word in words:
        name, joined, path = word.partition("=")
        if name != _CONFIG_OPTION:
            yield word
            continue
        path = path if joined else next(words, "")
        if not path:
            raise InputError(f"{_CONFIG_OPTION} needs the path of a JSON file after it")
        yield from hparams.to_arguments(hparams.load_hparams([path]), "flagai")[0]


def _without_flagai_defaults(spec: JobSpec) -> JobSpec:
    """FlagAI's trainers pass these two values when their user chose nothing."""
    changes: dict[str, object] = {}
    if spec.hostfile == "hostfile" and spec.num_nodes == 1 and not os.path.exists("hostfile"):
        changes["hostfile"] = None
    if spec.master_addr == "localhost" and spec.num_nodes != 1:
        changes["master_addr"] = None
    return type(spec)(**{**vars(spec), **changes})


def _deepspeed_env() -> tuple[str, ...]:
    name = os.environ.get("DS_ENV_FILE") or ".deepspeed_env"
    paths = dict.fromkeys(
        os.path.abspath(os.path.join(folder, name)) for folder in (os.path.expanduser("~"), ".")
    )
    found = tuple(path for path in paths if os.path.isfile(path))
    if not found and os.environ.get("DS_ENV_FILE"):
        raise InputError(f"DS_ENV_FILE names {name!r}, which is no file. Correct or unset the variable")
    return found


def _check_local_program(spec: JobSpec, script: str, folder: str) -> None:
    path = os.path.join(os.path.expanduser(folder), script)
    if not (spec.module or spec.no_python or os.path.exists(path)):
        cure = "It is a program: add --no-python" if shutil.which(script) else "Check the path"
        raise InputError(f"the script {script!r} is not in {folder}. {cure}")


def _current_folder() -> str:
    """As the shell names it: /home may be a link here, to a path that hosts do not have."""
    try:
        real = os.getcwd()
    except FileNotFoundError:
        raise InputError("the current folder has been deleted. Change to one that exists") from None
    with contextlib.suppress(OSError, KeyError):
        if os.path.isabs(os.environ["PWD"]) and os.path.samefile(os.environ["PWD"], real):
            return os.environ["PWD"]
    return real
