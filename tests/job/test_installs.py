"""Each way to install gives a command that runs the main job, away from the checkout."""

import shutil
import site
import subprocess
import sys
from pathlib import Path

import pytest
from support import require_program

ROOT = Path(__file__).parents[2]
PIP = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--no-index", "--no-build-isolation"]


def run(*command, cwd):
    done = subprocess.run(command, cwd=cwd, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.parametrize("form", ["wheel", "sdist", "git"])
def test_an_installed_copy_trains_over_ssh(cluster, launch, tmp_path, form):
    source, venv = tmp_path / "source", tmp_path / "venv"
    shutil.copytree(
        ROOT, source, ignore=shutil.ignore_patterns(".*", "*.egg-info", "__pycache__", "build", "dist")
    )
    if form == "git":
        git = [require_program("git"), "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
        for words in (["init", "-q"], ["add", "."], ["commit", "-qm", "test"]):
            run(*git, *words, cwd=source)
        package = f"git+file://{source}"
    else:
        run(sys.executable, "-m", "build", f"--{form}", "--no-isolation", cwd=source)
        [package] = (source / "dist").iterdir()
    # The dependencies come from this environment, where a plain path does not bring the editable install.
    run(sys.executable, "-m", "venv", "--without-pip", venv, cwd=tmp_path)
    [packages] = venv.glob("lib/python*/site-packages")
    (packages / "dependencies.pth").write_text("\n".join(site.getsitepackages()))
    run(venv / "bin/python", *PIP[1:], "--ignore-installed", package, cwd=tmp_path)
    shutil.copy(source / "examples/train.py", tmp_path)
    shutil.rmtree(source)

    where = run(venv / "bin/python", "-c", "import sshlaunch; print(sshlaunch.__file__)", cwd=tmp_path)
    assert Path(where.strip()).parent == packages / "sshlaunch"
    assert (packages / "sshlaunch/py.typed").exists()
    job = launch.run(
        "-w", "zeta:1,alpha:1", "train.py", "--epochs", 1, on=cluster, program=[venv / "bin/sshlaunch"]
    )
    assert job.returncode == 0
    assert "[alpha:1] rank 1 of 2" in job.out and (tmp_path / "checkpoints/checkpoint.pt").exists()
