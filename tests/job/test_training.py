"""The main job, with real torch."""

import re
import sys
from pathlib import Path

import pytest
from support.scripts import QUICK_TORCH

from sshlaunch import cmd_load_hyperparam

EXAMPLES = Path(__file__).parents[2] / "examples"
# Runs the example as one process, and then says how far its weights are from those of the job.
ALONE = """
import runpy, sys, torch
del sys.argv[0]
runpy.run_path(sys.argv[0], run_name="__main__")
one, other = (torch.load(path + "/checkpoint.pt")["model"] for path in ("together", "alone"))
assert one.keys() == other.keys() and len(one) > 1
print(max((one[name] - other[name]).abs().max().item() for name in one))
"""


@pytest.mark.timeout(300)
def test_uneven_hosts_train_to_the_weights_of_one_process(network, launch):
    network.add_host("zeta", slots=2)
    network.add_host("alpha", slots=1)
    train = [EXAMPLES / "train.py", "--epochs", "3", "--checkpoint-dir"]
    run = launch.run("--hparams", EXAMPLES / "hparams.json", *train, "together", on=network, timeout=200)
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
    alone = launch.run(
        "-c", ALONE, train[0], *hparams, *train[1:], "alone", program=[sys.executable], env=QUICK_TORCH
    )
    assert alone.returncode == 0
    assert float(alone.out.splitlines()[-1]) < 1e-4


def test_dataloader_workers_run_with_fork_and_spawn_under_torchrun(cluster, launch, script):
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
    run = launch.run("-w", "alpha:1", path, on=cluster, env=QUICK_TORCH)
    assert run.returncode == 0
    assert run.out == "[alpha:0] fork [0, 1, 4, 9]\n[alpha:0] spawn [0, 1, 4, 9]\n"
