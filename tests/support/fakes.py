"""Stand-ins for what a test machine lacks: GPUs, and other installations of Python and torch."""

import subprocess
import sys
import textwrap

# In the forms that nvidia-smi prints for these queries.
_SMI = """\
{first}
case "$1" in
-L) cat <<'END'
{listing}
END
;;
--query-gpu=*display_active*) cat {folder}/devices ;;
--query-gpu=*utilization*) cat <<'END'
{loads}
END
;;
--query-gpu=*driver_version*) cat <<'END'
{gpus}
END
;;
--query-compute-apps=*) cat {folder}/programs ;;
esac
"""


def gpu_id(index):
    return f"GPU-5d1c2e7a-0b3f-9c41-77aa-00000000000{index}"


def program(folder, name, text):
    """Writes a shell script. Returns a host's `env` option, under which it finds the script."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / name).write_text("#!/bin/sh\n" + textwrap.dedent(text))
    (folder / name).chmod(0o755)
    return {"PATH": f"{folder}:/usr/bin:/bin"}


def nvidia_smi(folder, count, name="NVIDIA H100 80GB HBM3", user_pid=None, first=""):
    """Returns a host's `env` option, under which it has that many GPUs. The shell text `first` runs first.

    What uses the GPUs is in the folder's files `devices` and `programs`, which a test may change.
    """
    ids = list(map(gpu_id, range(count)))
    text = _SMI.format(
        first=textwrap.dedent(first),
        listing="\n".join(f"GPU {index}: {name} (UUID: {uuid})" for index, uuid in enumerate(ids)),
        gpus="\n".join(f"{uuid}, 0, 81559, 550.54.15, {name}" for uuid in ids),
        loads="\n".join(f"{uuid}, {90 + index}, {1000 + index}, 81559" for index, uuid in enumerate(ids)),
        folder=folder,
    )
    env = program(folder, "nvidia-smi", text)
    devices = (f"{uuid}, 0, 1, 81559, Disabled, {name}\n" for uuid in ids)
    (folder / "devices").write_text("".join(devices))
    (folder / "programs").write_text(f"{ids[0]}, {user_pid}, /usr/bin/python3\n" if user_pid else "")
    return env


def environment(folder, torch=None, built_for="cuda"):
    """Returns the interpreter of a new venv, whose torch, if any, has a version and cannot be imported."""
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder], check=True)
    if torch:
        package = next(folder.glob("lib/python*/site-packages")) / "torch"
        package.mkdir()
        (package / "__init__.py").write_text("raise SystemExit('torch was imported')")
        (package / "version.py").write_text(
            f"__version__ = '{torch}'\n{built_for or 'other'}: Optional[str] = '12.1'\n"
        )
    return folder / "bin/python"
