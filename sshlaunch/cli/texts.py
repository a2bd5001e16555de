"""The prose of `--help`."""

RUN_USAGE = """sshlaunch [run] [OPTIONS] SCRIPT [ARGS...]"""

RUN = """Run a PyTorch script on every host of a pool, over SSH. With no hosts, on this machine.
Everything after SCRIPT belongs to the script. Long options take - or _."""

RUN_EXAMPLES = """examples:
  sshlaunch -H hostfile train.py --epochs 3
  sshlaunch -w 'node[1-4]:8' --hparams base.json --hparams big.json train.py
  sshlaunch -H hostfile --setup 'conda activate train' --env 'WANDB_*' -m package.train
  sshlaunch --nproc-per-node 2 train.py
  sshlaunch -H hostfile --dry-run train.py"""
