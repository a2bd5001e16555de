"""Launch train.py from Python: on your own hosts, or on two throw-away ones on this machine."""

import argparse
from pathlib import Path

from sshlaunch import launch_dist
from sshlaunch.testing import LocalCluster

HERE = Path(__file__).resolve().parent


def train(hostfile, ssh_config, env=()):
    result = launch_dist(
        HERE / "train.py", hostfile=hostfile, ssh_config=ssh_config, hparams=HERE / "hparams.json", env=env
    )
    print(f"{len(result.ranks)} ranks {result.reason}; their logs are in {result.log_dir}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("hostfile", nargs="?", help="your hosts (default: a LocalCluster)")
    parser.add_argument("-F", "--ssh-config", help="SSH settings for them (default: your usual ones)")
    args = parser.parse_args()
    if args.hostfile:
        train(args.hostfile, args.ssh_config)
    else:
        with LocalCluster(2) as cluster:
            # Both hosts are this machine, and NCCL refuses two ranks on one GPU.
            train(cluster.hostfile, cluster.ssh_config, env={"CUDA_VISIBLE_DEVICES": ""})


if __name__ == "__main__":
    main()
