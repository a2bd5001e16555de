"""Hugging Face's Trainer and Lightning, unmodified, on two hosts.

Misconfigured, either trains alone on each rank and exits 0. So these look at the framework's own world size, and
at the number of steps, which falls only if the data was shared out.
"""

import pytest

pytestmark = pytest.mark.integration


@pytest.fixture
def hosts(network):
    for name in ("zeta", "alpha"):
        network.add_host(name, private_dirs=["/dev/shm"])
    return network


def test_trainer_trains_as_one_job_from_a_json_file(hosts, launch, needs, examples, check_training):
    needs("transformers")
    hparams = ["--hparams", examples / "train_huggingface.json", "--hparams-style", "file"]
    check_training(launch(*hparams, examples / "train_huggingface.py", on=hosts), size=2, steps=12)


def test_lightning_trains_as_one_job(hosts, launch, needs, examples, check_training):
    needs("lightning")
    check_training(launch("-w", "zeta:2,alpha:2", examples / "train_lightning.py", on=hosts), size=4, steps=6)


def test_lightning_with_the_wrong_layout_gets_the_cure(hosts, launch, script, needs, examples):
    needs("lightning")
    path = script("import os, runpy, sys\ndel os.environ['NUM_NODES']\nrunpy.run_path(sys.argv[1])")
    run = launch.run("--launcher", "direct", path, examples / "train_lightning.py", on=hosts, timeout=170)
    assert run.returncode == 1
    assert "does not match the world size" in run.err and "Lightning must be told the layout" in run.err
