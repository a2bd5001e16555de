"""Hyperparameters from YAML, TOML and dicts, and as Hydra's overrides."""

import json
from pathlib import Path

import pytest
from support.scripts import DIRECT, lines_of

from sshlaunch import SshlaunchError, cmd_load_hyperparam
from sshlaunch.inputs.hparams import load_hparams, to_json
from sshlaunch.inputs.request import read_job
from sshlaunch.inputs.spec import JobSpec

SAME = {
    "a.json": '{"lr": 1e-4, "country": "no", "seed": "010", "python": 3.10, "amp": true,'
    ' "sizes": [1, 2], "o": {"b": 1}}',
    "a.yaml": "lr: 1e-4\ncountry: no\nseed: 010  # an id\npython: 3.10\namp: true\nsizes: [1, 2]\no:\n  b: 1\n",
    "a.toml": 'lr = 1e-4\ncountry = "no"\nseed = "010"\npython = 3.10\namp = true\nsizes = [1, 2]\n[o]\nb = 1\n',
}


@pytest.mark.parametrize("name", SAME)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_values_stay_as_typed(tmp_path, name, encoding):
    (tmp_path / name).write_text(SAME[name], encoding, newline="\r\n")
    words = '--lr 1e-4 --country no --seed 010 --python 3.10 --amp True --sizes 1 2 --o {"b": 1}'
    assert " ".join(cmd_load_hyperparam(tmp_path / name, style="value")) == words
    assert json.loads(to_json(load_hparams([tmp_path / name]))) == json.loads(SAME["a.json"])


def test_other_spellings_of_numbers_stay_numbers_and_an_empty_file_is_fine(script):
    path = script("a: 1.e-4\nb: 10_000\nc: 2.\nd: 2024_01", "a.yaml")
    assert cmd_load_hyperparam(path, style="hydra") == ["a=1.0e-4", "b=10000", "c=2.0", "d='2024_01'"]
    assert cmd_load_hyperparam(script("# nothing yet", "b.yaml")) == []


def test_anchors_merges_quotes_and_plain_tags(script):
    text = """
        base: &base {a: 1, b: .5}
        more: {<<: *base, b: "2", on: ~, 7: !!str 8, day: 2026-01-02, time: 12:30}
    """
    found = json.loads(to_json(load_hparams([script(text, "a.yml")])))
    assert found["base"] == {"a": 1, "b": 0.5}
    assert found["more"] == {"a": 1, "b": "2", "on": None, "7": "8", "day": "2026-01-02", "time": "12:30"}


BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 9}]\n" for n in range(40))


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.yaml", BOMB, r"line \d: with its aliases written out"),
        ("a.yaml", "a: &a [*a]", "nothing before this is called 'a'"),
        ("a.yaml", "a: " + "[" * 100_000, "line 1: .*nest"),
        ("a.yaml", "a: !!python/object/apply:os.getcwd []", "is not plain data"),
        ("a.yaml", "a: 1\nb: 2\na: 3", "'a' is given twice, again on line 3"),
        ("a.yaml", "a: 1\n b: 2", "a.yaml, line 2"),
        ("a.yaml", "- 1", "not one mapping"),
        ("a.yaml", "a: 1\n---\nb: 1", "not one mapping"),
        ("a.yaml", "[a]: 1", "a key has to be plain text"),
        ("a.toml", "a = 010", "a.toml: .*line 1"),
        ("a.toml", "a = " + "[" * 100_000, "nested"),
    ],
    ids=range(11),
)
def test_bad_files_are_refused(script, name, text, message):
    with pytest.raises(SshlaunchError, match=message):
        load_hparams([script(text, name)])


def test_the_library_takes_dicts_beside_files(script):
    hparams = [script("lr: 1\nb: 2", "a.yaml"), {"lr": 1e-4, "data": Path("/d"), "sizes": (1, 2)}]
    request = read_job(JobSpec("train.py", hosts="a", hparams=hparams))
    assert " ".join(request.args) == "--lr 0.0001 --b 2 --data /d --sizes 1 2"
    with pytest.raises(SshlaunchError, match="a dict of strings"):
        JobSpec("train.py", hparams={"a": object()})


def test_real_hydra_gets_every_value(launch, script):
    texts = [
        "no",
        "010",
        "3.10",
        "true",
        "null",
        "",
        "a b",
        "it's",
        'say "x"',
        "a,b=c",
        "back\\",
        "\\'",
        "[1]",
        "é",
        "/a/b.c",
    ]
    values = {
        "lr": 1e-4,
        "n": -3,
        "on": False,
        "none": None,
        "texts": texts,
        "optim": {"name": "adam", "betas": [0.9, 1]},
    }
    values |= {f"text{number}": text for number, text in enumerate(texts)} | {"items": [{"a": 1}]}
    script(
        json.dumps(dict.fromkeys(values, 0) | {"optim": {"name": 0, "betas": 0, "kept": 1}}), "config.yaml"
    )
    program = """
        import hydra, json, omegaconf
        @hydra.main(".", "config", version_base=None)
        def main(config):
            print(json.dumps(omegaconf.OmegaConf.to_container(config)))
        main()
    """
    hparams = script(json.dumps(values | {"+new": {"a": 1}}), "h.json")
    run = launch.run(*DIRECT, "--hparams", hparams, "--hparams-style", "hydra", script(program))
    values["optim"]["kept"] = 1
    assert json.loads(lines_of(run, 0)[0]) == values | {"new": {"a": 1}}


@pytest.mark.parametrize("how", [DIRECT, ("--preload", "json")], ids=["direct", "preload"])
def test_restart_args_come_only_with_restarts(launch, script, how):
    path = script("import sys\nprint(sys.argv[1:])\nsys.exit(len(sys.argv) == 2)")
    run = launch.run(*how, "--max-restarts", 1, "--restart-args", "--resume 'last one'", path, "own")
    assert lines_of(run, 0) == ["['own']", "['own', '--resume', 'last one']"]


@pytest.mark.parametrize(
    ("options", "hint"),
    [
        ([], "the hyperparameter report_to is an empty list"),
        (["--hparams-style", "file"], "only if it is their sole argument"),
    ],
)
def test_a_usage_error_that_the_style_has_caused_gets_a_hint(launch, script, options, hint):
    program = "import argparse\np = argparse.ArgumentParser()\np.add_argument('--report_to')\np.parse_args()"
    run = launch.run(
        *DIRECT, "--hparams", script('{"report_to": []}', "h.json"), *options, script(program), "--x"
    )
    assert run.returncode == 2 and hint in run.err.rpartition("hint: ")[2]
