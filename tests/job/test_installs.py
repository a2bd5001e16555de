"""Each way to install gives a command that runs the main job, away from the checkout."""

import shutil
import site
import subprocess
import sys
from pathlib import Path

from support import require_program
from support.scripts import DIRECT

ROOT = Path(__file__).parents[2]
PIP = ["-m", "pip", "install", "--quiet", "--no-compile", "--no-deps", "--no-index", "--no-build-isolation"]


def run(*command, cwd):
    done = subprocess.run(command, cwd=cwd, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def install(package, venv):
    """Returns the content of each file of the installed package."""
    # The dependencies come from this environment, where a plain path does not bring the editable install.
    run(sys.executable, "-m", "venv", "--without-pip", venv, cwd=venv.parent)
    [packages] = venv.glob("lib/python*/site-packages")
    (packages / "dependencies.pth").write_text("\n".join(site.getsitepackages()))
    run(venv / "bin/python", *PIP, "--ignore-installed", package, cwd=venv.parent)
    files = filter(Path.is_file, (packages / "sshlaunch").rglob("*"))
    installed = {str(file.relative_to(packages)): file.read_bytes() for file in files}
    where = run(venv / "bin/python", "-c", "import sshlaunch; print(sshlaunch.__file__)", cwd=venv.parent)
    assert Path(where.strip()).parent == packages / "sshlaunch"
    return installed


def test_wheel_sdist_and_git_install_the_same_files_and_those_train_over_ssh(
    cluster, launch, script, tmp_path
):
    installed = {}
    for form in ("wheel", "sdist", "git"):
        source = tmp_path / "source"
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
        installed[form] = install(package, tmp_path / form)
        shutil.rmtree(source)
    assert installed["wheel"] == installed["sdist"] == installed["git"]
    assert "sshlaunch/py.typed" in installed["wheel"]

    def start(form, *words):
        program = [tmp_path / form / "bin/sshlaunch"]
        return launch.run("-w", "zeta:1,alpha:1", *words, on=cluster, program=program)

    shutil.copy(ROOT / "examples/train.py", tmp_path)
    job = start("wheel", "train.py", "--epochs", 1)
    assert job.returncode == 0
    assert "[alpha:1] rank 1 of 2" in job.out and (tmp_path / "checkpoints/checkpoint.pt").exists()
    # The same bytes would train the same way. Each has a command of its own, though.
    for form in ("sdist", "git"):
        job = start(form, *DIRECT, script("print('hello')", "hello.py"))
        assert job.returncode == 0 and "[alpha:1] hello" in job.out
