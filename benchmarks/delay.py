"""A rig whose launching machine is far from its hosts, which stay close to each other.

    launcher ─ bridge ─ tap ─ vde_switch ─ wirefilter ─ tap ─ the hosts' bridge

The delay is added in user space, as not every kernel has netem.
"""

import subprocess
import sys

from support.network import _configure
from support.waiting import poll

from benchmarks.rig import Rig
from benchmarks.running import BadRun

# The median of several, as the first connection also waits for ARP.
_TIME_CONNECTS = """
import socket, statistics, sys, time
def connect():
    start = time.monotonic()
    with socket.create_connection((sys.argv[1], 22), 10):
        return time.monotonic() - start
print(statistics.median(connect() for _ in range(5)))
"""


class DistantRig(Rig):
    """Each packet to or from the launching machine takes `delay_ms` longer."""

    def __init__(self, count: int, delay_ms: int) -> None:
        self._relays: list[subprocess.Popen[bytes]] = []
        super().__init__(count)
        try:
            self._reroute(delay_ms)
        except BaseException:
            self.close()
            raise

    def round_trip(self) -> float:
        """The seconds that a TCP handshake with the first host takes."""
        with self.run([sys.executable, "-c", _TIME_CONNECTS, self[self.names[0]].address]) as run:
            run.finish()
            return float(run.stdout.read_text())

    def close(self) -> None:
        for relay in reversed(self._relays):
            with relay:
                relay.kill()
        super().close()

    def _reroute(self, delay_ms: int) -> None:
        _configure(
            self._switch.pid,
            "ip",
            "link add name outside up type bridge mcast_snooping 0",
            "tuntap add dev near mode tap",
            "tuntap add dev far mode tap",
            "link set port1 master outside",
            "link set near master outside up",
            "link set far master switch up",
        )
        hub = self.folder / "hub"
        self._relay("vde_switch", "--hub", "--tap", "near", "--sock", str(hub))
        if not poll((hub / "ctl").exists, timeout=10):
            raise BadRun("vde_switch did not start")
        self._relay("wirefilter", "-v", f"{hub}:tap://far", "-d", str(delay_ms))

    def _relay(self, *argv: str) -> None:
        # Both programs end with their input, so not even a killed benchmark leaves them behind.
        self._relays.append(
            subprocess.Popen(
                ["nsenter", f"--target={self._switch.pid}", "--net", *argv],
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                start_new_session=True,
            )
        )
