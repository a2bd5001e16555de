"""Logging in with the user's keys, in the order in which ssh would try them."""

from __future__ import annotations

import base64
import contextlib
import os
import threading
from collections.abc import Iterator

import paramiko

from .prompts import Prompter
from .settings import Settings
from .stream import NeedsOpenSsh, Unreachable, refused


class Keyring:
    """The key files of one run. Each is loaded once, as unlocking one is slow and needs the user."""

    def __init__(self, prompter: Prompter) -> None:
        self._prompter = prompter
        self._lock = threading.Lock()
        self._loaded: dict[str, paramiko.PKey | None] = {}

    def load(self, path: str) -> paramiko.PKey | None:
        """None for a key that stays locked."""
        with self._lock:
            if path not in self._loaded:
                self._loaded[path] = self._unlock(path)
            return self._loaded[path]

    def _unlock(self, path: str) -> paramiko.PKey | None:
        try:
            return paramiko.PKey.from_path(path)
        except (TypeError, paramiko.PasswordRequiredException):
            pass
        except Exception:
            raise NeedsOpenSsh(f"paramiko cannot read the key {path}") from None
        passphrase = None
        for _ in range(3):
            # In ssh's words, so that the answer also serves hosts that go through the system's client.
            passphrase = self._prompter.secret(f"Enter passphrase for key '{path}': ", wrong=passphrase)
            if not passphrase:
                break
            try:
                return paramiko.PKey.from_path(path, os.fsencode(passphrase))  # type: ignore[arg-type]
            except ValueError:
                continue
            except Exception:
                raise NeedsOpenSsh(f"paramiko cannot read the key {path}") from None
        return None


def log_in(transport: paramiko.Transport, settings: Settings, keyring: Keyring) -> None:
    tried = []
    # An agent has one socket and no lock, so each connection gets its own.
    with _agent() as agent_keys:
        for name, key in _candidates(settings, agent_keys, keyring):
            if key is None:
                tried.append(f"{name} (locked by a passphrase: add it to ssh-agent)")
                continue
            tried.append(name)
            try:
                further = transport.auth_publickey(settings.user, key)
            except paramiko.SSHException:
                if not transport.is_active():
                    raise Unreachable(refused(settings.where, tried)) from None
                continue
            if further:
                raise NeedsOpenSsh("the host asks for a second factor")
            return
    raise Refused(refused(settings.where, tried), _other_methods(transport, settings))


class Refused(Unreachable):
    """No key was accepted. `methods` are the other ways to log in that the server offers."""

    def __init__(self, message: str, methods: list[str]) -> None:
        super().__init__(message)
        self.methods = methods


def _other_methods(transport: paramiko.Transport, settings: Settings) -> list[str]:
    try:
        transport.auth_none(settings.user)
    except paramiko.BadAuthenticationType as error:
        return [method for method in error.allowed_types if method != "publickey"]
    except paramiko.SSHException:
        return []
    return ["none"]


@contextlib.contextmanager
def _agent() -> Iterator[tuple[paramiko.AgentKey, ...]]:
    try:
        agent = paramiko.Agent()
    except paramiko.SSHException:
        raise NeedsOpenSsh("paramiko cannot talk to the SSH agent") from None
    try:
        yield agent.get_keys()
    finally:
        agent.close()


def _candidates(
    settings: Settings, agent_keys: tuple[paramiko.AgentKey, ...], keyring: Keyring
) -> Iterator[tuple[str, paramiko.PKey | None]]:
    """Configured keys that the agent holds, the agent's other keys, and then the files."""
    if settings.get("pubkeyauthentication") in ("no", "false"):
        return
    held = {} if settings.get("identityagent") == "none" else {key.blob: key for key in agent_keys}
    if any(key.name.startswith("sk-") or "-cert-" in key.name for key in held.values()):
        raise NeedsOpenSsh("the SSH agent holds a certificate or a hardware key")
    files = []
    for path in settings.identity_files:
        key = held.pop(_public_half(path), None)
        if key is not None:
            yield path, key
        elif os.path.isfile(path) and not path.endswith(".pub"):
            files.append(path)
    if not settings.has("identitiesonly"):
        yield from ((f"the agent's {key.fingerprint}", key) for key in held.values())
    yield from ((path, keyring.load(path)) for path in files)


def _public_half(path: str) -> bytes:
    """From the .pub file, or from the part of an OpenSSH private key that no passphrase covers."""
    for candidate in (path + ".pub", path):
        with contextlib.suppress(OSError, ValueError, IndexError), open(candidate, encoding="ascii") as file:
            text = file.read(65536)
            if "BEGIN OPENSSH PRIVATE KEY" not in text:
                return base64.b64decode(text.split()[1], validate=True)
            fields = paramiko.Message(base64.b64decode(text.split("-----")[2]).partition(b"\0")[2])
            for _cipher_and_kdf in range(3):
                fields.get_binary()
            fields.get_int()
            return fields.get_binary()
    return b""
