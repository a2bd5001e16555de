"""Stand-ins for what a test machine lacks: GPUs, and other installations of Python and torch."""

import subprocess
import sys
import textwrap

# In the forms that nvidia-smi prints for these four queries.
_SMI = """\
#!/bin/sh
case "$1" in
-L) cat <<'END'
{listing}
END
;;
--query-gpu=*utilization*) cat <<'END'
{loads}
END
;;
--query-gpu=*) cat <<'END'
{gpus}
END
;;
--query-compute-apps=*) echo '{apps}' ;;
esac
"""


def nvidia_smi(folder, count, name="NVIDIA H100 80GB HBM3", user_pid=None):
    """Returns a host's `env` option, under which it has that many GPUs."""
    ids = [f"GPU-5d1c2e7a-0b3f-9c41-77aa-00000000000{index}" for index in range(count)]
    text = _SMI.format(
        listing="\n".join(f"GPU {index}: {name} (UUID: {uuid})" for index, uuid in enumerate(ids)),
        gpus="\n".join(f"{uuid}, 0, 81559, 550.54.15, {name}" for uuid in ids),
        loads="\n".join(f"{uuid}, {90 + index}, {1000 + index}, 81559" for index, uuid in enumerate(ids)),
        apps=f"{ids[0]}, {user_pid}, /usr/bin/python3" if user_pid else "",
    )
    folder.mkdir(parents=True)
    (folder / "nvidia-smi").write_text(textwrap.dedent(text))
    (folder / "nvidia-smi").chmod(0o755)
    return {"PATH": f"{folder}:/usr/bin:/bin"}


def environment(folder, torch=None):
    """Returns the interpreter of a new venv, whose torch, if any, has a version and cannot be imported."""
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder], check=True)
    if torch:
        package = next(folder.glob("lib/python*/site-packages")) / "torch"
        package.mkdir()
        (package / "__init__.py").write_text("raise SystemExit('torch was imported')")
        (package / "version.py").write_text(f"__version__ = '{torch}'\ncuda: Optional[str] = '12.1'\n")
    return folder / "bin/python"
