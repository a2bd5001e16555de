"""Every run has the code that was meant: snapshots, rerun, and clean."""

import json
import os
import re
import subprocess
import sys
import textwrap
from datetime import datetime, timedelta, timezone

import pytest
from support import require_program
from support.scripts import DIRECT, REPORT, lines_of, ready, reports

from sshlaunch.cli.rerun import _with_secrets
from sshlaunch.inputs.secrets import HIDDEN, stored_arguments
from sshlaunch.runs.origin import _stored

LATE = """
import os, time
print("ready", os.getpid())
while not os.path.exists(os.environ["GO"]):
    time.sleep(0.02)
import late
"""


@pytest.fixture
def here(launch, project):
    """Runs a command in the project."""
    return lambda *words, **options: launch(*words, cwd=project.path, **options)


def test_on_a_shared_disk_edits_reach_neither_late_imports_nor_restarts(here, cluster, project, tmp_path):
    late = "import os, sys\nprint('one', open('data/x').read(), open('up').read())\n"
    late += "open('out/saved', 'w'); sys.exit(os.environ['TORCHELASTIC_RESTART_COUNT'] == '0')"
    project.write(
        {"train.py": LATE, "late.py": late, ".gitignore": "data/\nout/", "data/x": "big", "out/old": ""}
    )
    (tmp_path / "outside").write_text("far")
    (project / "up").symlink_to("../outside")
    run = here(
        *DIRECT, "--snapshot", "--max-restarts", 1, "--env", f"GO={tmp_path}/go", "train.py", on=cluster
    )
    ready(run, 3)
    project.write({"late.py": "print('two')", "train.py": "print('two')"})
    (tmp_path / "go").touch()
    assert run.wait().returncode == 0 and "two" not in run.out and lines_of(run, 2)[-1] == "one big far"
    assert (
        "is this run's snapshot\n" in run.err and "sent" not in run.err and (project / "out/saved").exists()
    )


def test_an_unchanged_file_is_not_sent_again_and_a_deleted_one_does_not_come_back(sync, project, copy):
    project.write(
        {
            "big": "x" * 10**6,
            "gone.py": "",
            "old/gone.py": "",
            "train.py": "import os; print(sorted(os.listdir()))",
        }
    )
    sync().wait()
    copy.write({"checkpoints/last": ""})
    for path in ("gone.py", "old/gone.py"):
        (project / path).unlink()
    (project / "old").rmdir()
    first = sync("--snapshot").wait()
    assert "sent" not in first.err and lines_of(first, 0) == [
        "['.sshlaunch-sync', 'big', 'checkpoints', 'train.py']"
    ]
    project.write({"new": "1"})
    assert (
        "sent 1 file (1 B)" in sync("--snapshot").wait().err and "sent" not in sync("--snapshot").wait().err
    )


def test_each_trial_of_a_loop_gets_the_files_as_they_were_at_its_call(here, cluster, project, copy):
    loop = f"""
import sshlaunch
jobs = []
for trial in range(3):
    open("cfg.json", "w").write(str(trial))
    jobs.append(sshlaunch.start("train.py", hostfile={str(cluster.hostfile)!r}, ssh_config={str(cluster.ssh_config)!r},
                                launcher="direct", sync=True, workdir={str(copy.path)!r}, name=f"trial{{trial}}"))
open("cfg.json", "w").write("later")
[job.wait() for job in jobs]
"""
    project.write({"loop.py": loop, "train.py": "print(open('cfg.json').read())"})
    run = here("loop.py", program=[sys.executable]).wait()
    assert sorted(re.findall(r"\[trial(\d) \w+:\d\] (\w+)", run.out)) == [(n, n) for n in "000111222"]


@pytest.mark.parametrize("is_our_python", [True, False])
def test_pythonpath_and_a_src_layout_point_into_the_copy(sync, project, copy, python38, is_our_python):
    project.write(
        {
            "src/mypkg/__init__.py": "",
            "src/mypkg/train.py": "import helper\nprint(__file__, helper.__file__)",
            "lib/helper.py": "",
        }
    )
    options = ["-m", "--python", sys.executable if is_our_python else python38]
    run = sync(*options, script="mypkg.train", env={"PYTHONPATH": project / "lib"}).wait()
    assert lines_of(run, 0) == [f"{copy.path}/src/mypkg/train.py {copy.path}/lib/helper.py"]


def test_a_copy_that_lacks_an_edit_is_warned_of(sync, project):
    sync().wait()
    assert "warning" not in sync("--no-sync").wait().err
    project.write({"train.py": "print('version 2')\n"})
    assert "lacks your edits to train.py. Add --sync" in sync("--no-sync").wait().err


def test_a_file_that_was_not_shipped_is_named_with_the_cure(network, here, project, copy, tmp_path):
    network.add_host("box", private_dirs=[tmp_path / "mnt"])
    (tmp_path / "mnt/x").touch()
    (project / "linked").symlink_to(tmp_path / "mnt")
    project.write({"train.py": "import sys; open(sys.argv[1])", ".gitignore": "data/", "data/x": ""})

    def run(path):
        return here(*DIRECT, "--sync", "train.py", path, on=network).wait()

    assert "hint" not in run("nowhere").err
    for path in ("data/x", "linked/x"):
        [cure] = re.findall(r"hint: .*not shipped.* `sshlaunch (push [^`]*)`", run(path).err)
        assert here(cure.split()[0], "--sync", *cure.split()[1:], on=network).wait().returncode == 0
        assert run(path).returncode == 0


def test_a_dry_run_lists_the_files_their_destination_and_what_is_left_out(sync, project, copy):
    project.write({".gitignore": "data/\n*.pt", "data/x": "", "lib/a.py": "", "lib/m.pt": ""})
    listing = sync("--dry-run").wait().out.partition("ships ")[2]
    assert (
        listing == f"3 files (29 B) to {copy.path} on zeta:\n"
        "  .gitignore\n  train.py\n  lib/a.py\nleaves out:\n  data/\n  lib/m.pt\n"
    )
    assert copy.read() == {}


def test_rerun_repeats_options_and_arguments_from_anywhere_and_asks_for_secrets(
    here, launch, cluster, project
):
    project.write(
        {
            "train.py": textwrap.dedent(REPORT),
            "h.json": '{"lr": 1}',
            "sshlaunch.toml": "env = { WANDB_API_KEY = 'in-file' }",
        }
    )
    git = [require_program("git"), "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for words in (["init", "-q"], ["add", "."], ["commit", "-qm", "test"]):
        subprocess.run([*git, *words], cwd=project.path, check=True)
    options = ["--name", "base", "--hparams", "h.json", "--env", "SEED=7", "--env", "HF_TOKEN=s3cret"]
    first = here(*DIRECT, *options, "train.py", "--api-key", "s3cret", "--n", 1, on=cluster).wait()
    assert first.out.startswith("[base ") and "sshlaunch: base: starting" in first.err
    commit = subprocess.run(
        [*git, "rev-parse", "HEAD"], cwd=project.path, capture_output=True, text=True
    ).stdout.strip()
    assert first.record["git"] == {"commit": commit, "dirty": False}
    assert not re.search("s3cret|in-file", (first.folder / "run.json").read_text())

    refused = launch.run("rerun", "base")
    assert refused.returncode == 2 and refused.err.endswith(
        "again: --env HF_TOKEN[=VALUE] -- --api-key VALUE\n"
    )
    project.write({"h.json": '{"lr": 2}'})
    again = launch(
        "rerun",
        "--no-name",
        "--num-nodes",
        1,
        "--env",
        "HF_TOKEN",
        "--",
        "--api-key",
        "k",
        env={"HF_TOKEN": "t"},
    )
    rank, _ = reports(again)
    assert rank["argv"][1:] == ["--lr", "1", "--api-key", "k", "--n", "1"] and rank["cwd"] == str(
        project.path
    )
    assert [rank["env"][name] for name in ("SEED", "HF_TOKEN", "WANDB_API_KEY")] == ["7", "t", "in-file"]
    assert again.record["git"] == {"commit": commit, "dirty": True}
    assert launch.run("logs", "base").out.count("s3cret") == 6 and " base " in launch.run("ps").out


def test_rerun_runs_a_snapshots_code_again_unless_told_otherwise(sync, launch, project):
    run_id = sync("--snapshot").wait().record["run_id"]
    project.write({"train.py": "print('version 2')\n"})
    found = [lines_of(launch.run("rerun", *words), 0) for words in ([], [], [run_id, "--snapshot"])]
    assert found == [["version 1"], ["version 1"], ["version 2"]]


def test_rerun_of_a_handed_run_finds_its_snapshot(sync, launch, project):
    assert sync("--snapshot", "--supervisor", "first").wait().returncode == 0
    project.write({"train.py": "print('version 2')\n"})
    assert lines_of(launch.run("rerun"), 0) == ["version 1"]


@pytest.mark.parametrize(
    ("first", "given", "result"),
    [
        ("--api-key S data.csv --lr 1", "--api-key T", "needs --api-key VALUE VALUE"),
        ("--api-key S data.csv --lr 1", "--n 2 --api-key T more.csv", "--api-key T more.csv --lr 1 --n 2"),
        ("--db sql://u:S@h/db --lr 1", "", "needs --db sql://VALUE@h/db"),
        ("--db sql://u:S@h/db --lr 1", "--db=sql://u:T@h/db", "--db=sql://u:T@h/db --lr 1"),
        ("--token=S a=1", "--token T", "--token T a=1"),
        ("a=1 hf_token=S b=2", "c=3 hf_token=T", "a=1 hf_token=T b=2 c=3"),
        (f"data hf_{'a' * 20}", "--verbose", "needs VALUE"),
    ],
)
def test_a_secret_argument_goes_back_to_its_place(first, given, result):
    more = given.split()
    words, lacking = _with_secrets(stored_arguments(first.split()), more)
    assert " ".join(["needs", *lacking] if lacking else words + more) == result


def test_rerun_keeps_the_hparams_files_on_record_and_warns_when_one_has_changed(sync, launch, project):
    project.write({"train.py": "import sys; print(*sys.argv[1:])", "h.yaml": "lr: 1"})
    sync("--hparams", "h.yaml").wait()
    project.write({"h.yaml": "lr: 2"})
    assert lines_of(launch.run("rerun"), 0) == ["--lr 1"]
    project.write({"h.yaml": "lr: 3"})
    anew = launch.run("rerun", "--hparams-style", "hydra")
    assert lines_of(anew, 0) == ["lr=3"] and "h.yaml has changed since" in anew.err


def test_rerun_never_drops_hyperparameters_that_came_from_a_table(sync, launch, project):
    project.write({"train.py": "import sys; print(*sys.argv[1:])", "h.yaml": "lr: 1"})
    project.write({"sshlaunch.toml": "hparams = ['h.yaml', { depth = 2, api_key = 's3cret' }]"})
    assert "s3cret" not in json.dumps(sync().wait().record)
    assert lines_of(launch.run("rerun", "--", "--api_key", "new"), 0) == ["--lr 1 --depth 2 --api_key new"]
    refused = launch.run("rerun", "--hparams-style", "hydra")
    assert refused.returncode == 2 and "Give them again with --hparams FILE" in refused.err


@pytest.mark.parametrize(
    ("text", "is_kept"),
    [
        ("docker run -i --mount type=bind,src=/data,dst=/data --ulimit stack=67108864 image", True),
        ("pip install torch==2.4.1 PIL==1.1.7", True),
        ('export SCRATCH=/scratch/$USER PATH="$HOME/bin:$PATH"', True),
        ("export DB=hunter2xyz", False),
        ("export  db=hunter2xyz", False),
        ("export A=1 DB='$hunter2xyz'", False),
        ("cd /x && db=hunter2xyz ./login", False),
        ("docker run -eDB=hunter2xyz image", False),
        ("docker run -e 'db=hunter2xyz' image", False),
        ("docker run --env=db=hunter2xyz image", False),
    ],
)
def test_shell_text_is_stored_unless_a_variable_in_it_may_be_a_secret(text, is_kept):
    assert _stored("setup", text) == _stored("wrap", text) == (text if is_kept else HIDDEN)


def test_pull_and_clean_say_when_they_lack_a_runs_setup(sync, launch):
    run_id = sync("--snapshot", "--setup", "export DB=hunter2xyz").wait().record["run_id"]
    pull = ("pull", "--run", run_id, "train.py", "got")
    for words in (pull, ("clean", "--older-than", 0)):
        assert "did not store its --setup" in launch.run(*words).err
    given = launch.run("pull", "--setup", "true", *pull[1:])
    assert given.returncode == 0 and "did not store" not in given.err


@pytest.mark.parametrize("path", ["**/*.pt", "."])
def test_pull_finds_what_a_snapshot_run_wrote_through_its_links(sync, launch, project, copy, tmp_path, path):
    written = {"out/deep/new.pt": "1", "last.pt": "1", "own.pt": "1"}
    project.write({"train.py": f"[open(name, 'w').write('1') for name in {list(written)}]"})
    copy.write({"out/deep/old.txt": "", "last.pt": "0"})
    run_id = sync("--snapshot").wait().record["run_id"]
    assert launch.run("pull", "--run", run_id, "--merge", path, "got").returncode == 0
    assert type(copy)(tmp_path / "got").read().items() >= written.items()


def age(run, days):
    record = run.record | {"ended": (datetime.now(timezone.utc) - timedelta(days)).isoformat()}
    (run.folder / "run.json").write_text(json.dumps(record))


def test_clean_asks_and_leaves_live_runs_recent_ones_and_whatever_a_job_wrote(
    sync, launch, project, copy, tmp_path
):
    writes = "import late\nopen('result', 'w').write('mine')\nopen('notes', 'a').write(' changed')"
    project.write({"late.py": "", "writes.py": writes, "notes": "shipped", "waits.py": LATE})
    copy.write({"data/x": "big"})
    tidy, messy, recent = (
        sync("--snapshot", script=name).wait() for name in ("train.py", "writes.py", "train.py")
    )
    live = sync("--snapshot", "--env", f"GO={tmp_path}/go", script="waits.py")
    ready(live, 1)
    folders = {run: run.folder for run in (tidy, messy, recent, live)}
    (folders[messy] / "plot.png").touch()
    for run in (tidy, messy):
        age(run, 31)
    before = copy.read()

    unasked = launch.run("clean")
    assert unasked.returncode == 1 and "--yes" in unasked.err and copy.read() == before
    assert len(unasked.out.splitlines()) == 4 and "but for 2 files of the job's" in unasked.out
    asked = launch.terminal("clean")
    asked.wait_for("[y/N]")
    asked.type("y\n")
    assert (
        asked.wait().returncode == 0
        and os.listdir(folders[messy]) == ["plot.png"]
        and not folders[tidy].exists()
    )
    parent = type(copy)(copy / ".sshlaunch-sync-snapshots")
    assert type(copy)(parent / folders[messy].name).read() == {"result": "mine", "notes": "shipped changed"}
    assert (
        not (parent / folders[tidy].name).exists() and (parent / folders[recent].name / "train.py").exists()
    )

    assert launch.run("clean", "--older-than", 0, "--yes").returncode == 0 and not folders[recent].exists()
    (tmp_path / "go").touch()
    assert live.wait().returncode == 0 and (copy / "data/x").read_text() == "big"


def test_clean_keeps_the_runs_of_a_host_that_is_away(make_cluster, here, launch):
    hosts = make_cluster(1)
    folder = here(*DIRECT, "--snapshot", "train.py", on=hosts).wait().folder
    hosts["node1"].stop()
    words = ["clean", "--older-than", 0, "--yes"]
    assert launch.run(*words).returncode == 255 and folder.exists()
    assert launch.run(*words, "--only-here").returncode == 0 and not folder.exists()
