"""The system's ssh as a transport, for everything that paramiko lacks or gets wrong."""

from __future__ import annotations

import math
import os
import re
import shutil
import subprocess
from collections.abc import Callable, Sequence

from ..spec import ClusterSpec, as_tuple
from . import bootstrap
from .askpass import Askpass
from .known_hosts import KnownHosts
from .process import ProcessStream
from .prompts import Prompter
from .settings import Settings
from .stream import Dropped, UnknownKey, Unreachable, refused

_ONLY_OPENSSH = (
    "proxyjump", "proxycommand", "certificatefile", "pkcs11provider", "forwardagent", "setenv", "bindaddress",
    "bindinterface", "knownhostscommand", "revokedhostkeys", "verifyhostkeydns", "checkhostip",
    "nohostauthenticationforlocalhost", "hostbasedauthentication", "gssapikeyexchange",
)  # fmt: skip
_HUNG_UP = re.compile(r"(kex|ssh)_exchange_identification|Connection (closed|reset) by .* port \d+")
# These come with the words above when a jump host could not get through, which no new try will change.
_FINAL = re.compile(
    r"open failed|forwarding failed|Could not resolve|connect to host|Permission denied|verification failed"
    r"|timed out|not found|No such file|Too many authentication|Unable to negotiate"
)


def needed_for(settings: Settings, known: KnownHosts) -> str | None:
    """Why Fabric cannot serve this host, as far as that shows before connecting."""
    for key in _ONLY_OPENSSH:
        if settings.has(key):
            return f"ssh_config sets {key}"
    if settings.get("identityagent") not in ("", "none", "SSH_AUTH_SOCK", os.environ.get("SSH_AUTH_SOCK")):
        return "ssh_config sets identityagent"
    if settings.has("controlpath") and os.path.exists(settings.expand(settings.get("controlpath"))):
        return "a ControlMaster is running"
    if any(os.path.exists(path + "-cert.pub") for path in settings.identity_files):
        return "a key has a certificate"
    if any(entry.marker == "@cert-authority" for entry in known.entries(settings)):
        return "known_hosts names a certificate authority"
    return None


def usable_methods(offered: Sequence[str], settings: Settings, prompter: Prompter) -> list[str]:
    """Of the ways to log in without a key that a server offers, those that ssh could complete."""
    asks = prompter.can_ask_secrets and not settings.has("batchmode")
    wanted = (
        settings.get("preferredauthentications").split(",")
        if settings.has("preferredauthentications")
        else offered
    )
    usable: dict[str, Callable[[], bool]] = {
        "password": lambda: asks and settings.has("passwordauthentication"),
        "keyboard-interactive": lambda: asks and settings.has("kbdinteractiveauthentication"),
        "gssapi-with-mic": lambda: settings.has("gssapiauthentication") and _has_ticket(),
        "none": lambda: True,
    }
    return [method for method in offered if method in wanted and method in usable and usable[method]()]


class Login:
    """One run of ssh, and the answers to its questions."""

    def __init__(self, settings: Settings, spec: ClusterSpec, known: KnownHosts, prompter: Prompter) -> None:
        self._settings = settings
        self._spec = spec
        self._known = known
        self._prompter = prompter
        self._given: dict[str, str | None] = {}
        self._problem: Unreachable | None = None
        self._stream: ProcessStream | None = None

    def open_shell(self, askpass: Askpass, methods: Sequence[str] = ()) -> ProcessStream:
        spec = self._spec
        # ssh takes the first value of a setting, so these override the user's.
        ours = [
            f"ConnectTimeout={math.ceil(spec.connect_timeout)}",
            # Later than our own heartbeats, but a client whose supervisor was killed still ends.
            f"ServerAliveInterval={math.ceil((spec.lost_timeout + spec.grace) / 2)}",
            "ServerAliveCountMax=3",
            "RemoteCommand=none",
            "ClearAllForwardings=yes",
            "ForwardX11=no",
            "ControlMaster=no",  # A running master is used, but none is left behind.
            "UpdateHostKeys=no",  # It would rewrite known_hosts.
            "FingerprintHash=sha256",
            "LogLevel=INFO",
            *([f"PreferredAuthentications={','.join(methods)}"] if methods else []),
        ]
        options = [word for entry in ours for word in ("-o", entry)]
        command = [
            "ssh",
            "-T",
            *options,
            *self._settings.arguments,
            "--",
            self._settings.alias,
            bootstrap.COMMAND,
        ]
        self._stream = ProcessStream(command, askpass.environment(self._answer), is_client=True)
        return self._stream

    def explain(self, errors: str) -> Unreachable:
        """Why ssh ended before a shell answered."""
        said = bootstrap.last_lines(errors, 3)
        denied = re.search(r"(\S+)@(\S+): Permission denied", errors)
        if self._problem is not None:
            return self._problem
        if "IDENTIFICATION HAS CHANGED" in errors and "verification failed" in errors:
            cure = re.search(r"ssh-keygen -f .*", errors)
            what = re.search(r"Host key for \S+ has changed", errors)
            return Unreachable(
                f"its host key has changed ({bootstrap.last_lines(what[0]) if what else said}).\n"
                f"If the host was reinstalled, run: {bootstrap.last_lines(cure[0]) if cure else 'ssh-keygen -R'}"
            )
        if "REVOKED HOST KEY" in errors:
            return Unreachable("its host key is revoked in known_hosts. Ask its administrator")
        if "Host key verification failed" in errors:
            return Unreachable(f"{UnknownKey('', '')}\n{said}")
        if denied and denied[2].lower() == self._settings.hostname.lower():
            agent = os.environ.get("SSH_AUTH_SOCK") and not self._settings.has("identitiesonly")
            keys = self._settings.identity_files + (["the agent's"] if agent else [])
            return Unreachable(refused(self._settings.where, keys))
        kind = Dropped if _HUNG_UP.search(errors) and not _FINAL.search(errors) else Unreachable
        return kind(f"no shell at {self._settings.where}. Try `ssh {self._settings.alias}`\n{said}".strip())

    def _answer(self, prompt: str, kind: str) -> str | None:
        if kind == "none":
            self._prompter.tell(prompt)
            return None
        if "continue connecting" in prompt:
            return self._decide_on_key(prompt)
        if kind == "confirm":
            return "yes" if self._prompter.confirm(prompt) else None
        # A prompt that comes again means that the last answer was wrong.
        answer = self._given[prompt] = self._prompter.secret(prompt, wrong=self._given.get(prompt))
        if answer is None and "passphrase for key" not in prompt:
            # Cancelling would make ssh send an empty password, and count as a failed login.
            self._problem = Unreachable(
                f"{self._settings.where} asks {prompt.strip()!r}, and there is nobody to answer.\n"
                "Run in a terminal, or install your key with ssh-copy-id"
            )
            assert self._stream is not None
            self._stream.end_group()
        return answer

    def _decide_on_key(self, prompt: str) -> str:
        name = re.search(r"authenticity of host '([^' ]+)", prompt)
        mark = re.search(r"SHA256:[\w+/]+", prompt)
        # ssh does not hand -o options on to its jump hosts, so their questions still come.
        told = re.compile(r"StrictHostKeyChecking\W+(accept-new|no|off)$", re.IGNORECASE)
        if (mark and mark[0] in self._known.approved) or any(
            map(told.match, as_tuple(self._spec.ssh_option))
        ):
            return "yes"
        self._problem = UnknownKey(name[1] if name else self._settings.alias, mark[0] if mark else "")
        return "no"


def _has_ticket() -> bool:
    if shutil.which("klist") is None:
        return "KRB5CCNAME" in os.environ or os.path.exists(f"/tmp/krb5cc_{os.getuid()}")
    return subprocess.run(["klist", "-s"], stdin=subprocess.DEVNULL, capture_output=True).returncode == 0
