"""The main job, with real torch."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
from support.scripts import LAUNCHERS

from sshlaunch import cmd_load_hyperparam

EXAMPLES = Path(__file__).parents[2] / "examples"
# In a child, so that the test process never imports torch and its threads.
COMPARE = """
import sys, torch
one, other = (torch.load(path + "/checkpoint.pt")["model"] for path in sys.argv[1:])
assert one.keys() == other.keys() and len(one) > 1
print(max((one[name] - other[name]).abs().max().item() for name in one))
"""


def test_uneven_hosts_train_to_the_weights_of_one_process(network, launch, tmp_path):
    network.add_host("zeta", slots=2)
    network.add_host("alpha", slots=1)
    train = [EXAMPLES / "train.py", "--epochs", "3", "--checkpoint-dir"]
    run = launch.run("--hparams", EXAMPLES / "hparams.json", *train, "together", on=network)
    assert run.returncode == 0
    places = re.findall(r"\[(\w+):(\d)\] rank (\d) of 3 on (\w+)", run.out)
    assert sorted(places, key=lambda place: place[1]) == [
        ("zeta", "0", "0", "zeta"),
        ("zeta", "1", "1", "zeta"),
        ("alpha", "2", "2", "alpha"),
    ]
    losses = [float(loss) for loss in re.findall(r"loss ([\d.]+)", run.out)]
    assert len(losses) == 3 and losses[-1] < losses[0] - 0.1
    hparams = cmd_load_hyperparam(EXAMPLES / "hparams.json")
    alone = launch.run(train[0], *hparams, *train[1:], "alone", program=[sys.executable])
    assert alone.returncode == 0
    command = [sys.executable, "-c", COMPARE, tmp_path / "together", tmp_path / "alone"]
    assert float(subprocess.run(command, capture_output=True, check=True).stdout) < 1e-4


@pytest.mark.parametrize("launcher", LAUNCHERS)
def test_dataloader_workers_run_with_fork_and_spawn(cluster, launch, script, launcher):
    path = script("""
        import torch

        class Squares(torch.utils.data.Dataset):
            def __len__(self):
                return 4

            def __getitem__(self, index):
                return index * index

        if __name__ == "__main__":
            for method in ("fork", "spawn"):
                loader = torch.utils.data.DataLoader(Squares(), num_workers=1, multiprocessing_context=method)
                print(method, [int(item) for item in loader])
    """)
    run = launch.run("--launcher", launcher, "-w", "alpha:1", path, on=cluster)
    assert run.returncode == 0
    assert run.out == "[alpha:0] fork [0, 1, 4, 9]\n[alpha:0] spawn [0, 1, 4, 9]\n"
