"""Each contender's command line. All use the same hosts, interpreter and ssh_config."""

import shlex
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

from benchmarks.rig import Rig

BIN = Path(sys.executable).parent
SSHLAUNCH = str(BIN / "sshlaunch")

# From a rig, the ranks on each host, and a script with its arguments, to a command line.
Launcher = Callable[[Rig, int, Sequence[str]], list[str]]


def sshlaunch(*options: str) -> Launcher:
    def command(rig: Rig, slots: int, script: Sequence[str]) -> list[str]:
        return [SSHLAUNCH, "-H", rig.write_hostfile(slots), "-F", str(rig.ssh_config), *options, *script]

    return command


def pdsh_torchrun(*options: str) -> Launcher:
    def command(rig: Rig, slots: int, script: Sequence[str]) -> list[str]:
        torchrun = [sys.executable, "-m", "torch.distributed.run", *options]
        layout = [f"--nnodes={len(rig.names)}", f"--nproc-per-node={slots}", "--node-rank=%n"]
        master = [f"--master-addr={rig.names[0]}", f"--master-port={rig.fresh_port()}"]
        return pdsh_exec(rig, shlex.join([*torchrun, *layout, *master, *script]))

    return command


def pdsh(rig: Rig, slots: int, script: Sequence[str]) -> list[str]:
    """The floor for starting ranks with OpenSSH's client: no checks, no rendezvous, no supervision."""
    python = shlex.join([sys.executable, *script])
    ranks = "".join(f"RANK=$((%n * {slots} + {slot})) {python} & " for slot in range(slots))
    return pdsh_exec(rig, f"{ranks}wait")


def mpirun(rig: Rig, slots: int, script: Sequence[str]) -> list[str]:
    settings = {
        "plm_rsh_args": f"-F {rig.ssh_config}",
        # Like the others, it reaches every host from the launching machine, all at once.
        "plm_rsh_no_tree_spawn": "1",
        "plm_rsh_num_concurrent": str(len(rig.names)),
    }
    # What torchrun would set, and a script cannot work out.
    env = [f"MASTER_ADDR={rig.names[0]}", f"MASTER_PORT={rig.fresh_port()}", "OMP_NUM_THREADS=1"]
    return [
        *("mpirun.openmpi", "--allow-run-as-root", "--hostfile", rig.write_hostfile(slots)),
        # The hosts share their cores, so binding would put every host's first rank on the same one.
        *("--oversubscribe", "--bind-to", "none", "-n", str(slots * len(rig.names))),
        *(word for setting in settings.items() for word in ("--mca", *setting)),
        *(word for variable in env for word in ("-x", variable)),
        *(sys.executable, *script),
    ]


def deepspeed(rig: Rig, slots: int, script: Sequence[str]) -> list[str]:
    # Its two preliminary logins cannot be given an ssh_config, so it is spared them.
    master = ["--no_ssh_check", f"--master_addr={rig.names[0]}", f"--master_port={rig.fresh_port()}"]
    return [str(BIN / "deepspeed"), "--hostfile", rig.write_hostfile(slots), *master, *script]


def sshlaunch_exec(rig: Rig, command: str) -> list[str]:
    return [SSHLAUNCH, "exec", "-H", rig.write_hostfile(1), "-F", str(rig.ssh_config), command]


def pdsh_exec(rig: Rig, command: str) -> list[str]:
    return ["pdsh", "-S", "-f", str(len(rig.names)), "-w", ",".join(rig.names), command]


def pdsh_exec_as_paramiko(rig: Rig, command: str) -> list[str]:
    """With the key exchange that sshlaunch's default transport uses, which is cheaper than OpenSSH's own."""
    arguments = f"{rig.env['PDSH_SSH_ARGS_APPEND']} -o KexAlgorithms=curve25519-sha256"
    return ["env", f"PDSH_SSH_ARGS_APPEND={arguments}", *pdsh_exec(rig, command)]


def clush_exec(rig: Rig, command: str) -> list[str]:
    hosts = ["-f", str(len(rig.names)), "-w", ",".join(rig.names)]
    return ["clush", "-S", "--nostdin", f"--options=-F {rig.ssh_config}", *hosts, command]
