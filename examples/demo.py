"""Train on two throw-away SSH hosts on this machine, through the real command line."""

import os
import shlex
import signal
import subprocess
import sys
from pathlib import Path

from sshlaunch.testing import LocalCluster

HERE = Path(os.path.relpath(Path(__file__).parent))


def main():
    print("Starting two SSH servers on 127.0.0.1 to stand in for a cluster.")
    with LocalCluster(2) as cluster:
        args = ["-H", str(cluster.hostfile), "-F", str(cluster.ssh_config)]
        # Both hosts are this machine, and NCCL refuses two ranks on one GPU.
        args += ["--env", "CUDA_VISIBLE_DEVICES="]
        args += ["--hparams", str(HERE / "hparams.json"), str(HERE / "train.py")]
        print(f"\n$ cat {shlex.quote(str(cluster.hostfile))}\n{cluster.hostfile.read_text()}")
        print(f"$ sshlaunch {shlex.join(args)}", flush=True)
        # Ctrl-C reaches the command too, and it needs its hosts until it has cleaned up. SIG_IGN would
        # not do here, as the command would inherit it.
        signal.signal(signal.SIGINT, lambda *_: None)
        return subprocess.call([sys.executable, "-m", "sshlaunch", *args])


if __name__ == "__main__":
    sys.exit(main())
