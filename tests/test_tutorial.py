"""The commands of docs/tutorial.md, on two hosts that share no disk with the project and whose Python has no torch."""

import re
import shutil
import site
import sys
import zipfile
from pathlib import Path

import pytest
import uv
from support import fakes
from support.wheels import write_wheel

ROOT = Path(__file__).parents[1]


@pytest.mark.integration
def test_the_tutorial(network, launch, tmp_path):
    # Tests reach no index, so these two wheels only lead to the real packages.
    for name in ("numpy", "torch"):
        write_wheel(tmp_path / "wheels", name, "9", module=False)
        with zipfile.ZipFile(tmp_path / f"wheels/{name}-9-py3-none-any.whl", "a") as wheel:
            wheel.writestr(f"{name}.pth", "\n".join(site.getsitepackages()))
    laptop = tmp_path / "laptop"
    env = fakes.program(tmp_path / "bin", "uv", f'exec {uv.find_uv_bin()} "$@"')
    (tmp_path / "bin/python3").symlink_to(Path(sys.executable).resolve())
    env |= {"PIP_NO_INDEX": "1", "PIP_FIND_LINKS": tmp_path / "wheels", "UV_OFFLINE": "1"}
    for name in ("node1", "node2"):
        network.add_host(name, env=env, private_dirs=[laptop])
    project = laptop / "project"
    project.mkdir()
    (laptop / "venv").symlink_to(sys.prefix)
    fakes.program(laptop, "sshlaunch", f'exec {laptop}/venv/bin/python -m sshlaunch "$@"')
    fakes.program(laptop, "ssh", f'exec /usr/bin/ssh -F {network.ssh_config} "$@"')
    shutil.copy(ROOT / "examples/train.py", project)

    text = (ROOT / "docs/tutorial.md").read_text()
    for name, content in re.findall(r"`([\w.]+)`[^`]*\n```(?:text|toml)\n(.*?)```", text, re.DOTALL):
        (project / name).write_text(content)
    commands = "".join(re.findall(r"```sh\n(.*?)```", text, re.DOTALL))
    options = {"program": ["sh"], "prefix": network.prefix, "cwd": project, "timeout": 170}
    run = launch.run("-ec", commands, env={"PATH": f"{laptop}:/usr/bin:/bin"}, **options)
    assert run.returncode == 0 and run.out.count("rank 1 of 2 on node2") == 2 and run.err.count("built") == 2
    pulled = sorted(str(path.relative_to(project)) for path in project.rglob("*.pt"))
    assert pulled == re.findall(r"`(results/\S+)`", text)
