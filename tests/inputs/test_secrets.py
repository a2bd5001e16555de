import pytest

from sshlaunch.inputs.secrets import shown_environment, stored_arguments


@pytest.mark.parametrize(
    "words",
    [
        ["--hub-token", "hunter2"],
        ["--wandb_key=hunter2"],
        ["--hfToken", "hunter2"],
        ["wandb.api_key=hunter2"],
        ["HF_TOKEN=hunter2"],
        ["--hub", '{"repo": "x", "token": "hunter2"}'],
        ["--db", "postgres://ann:hunter2@db/runs"],
    ],
)
def test_secrets_are_left_out_of_stored_arguments(words):
    stored = stored_arguments([*words, "--lr", "0.1"])
    assert "hunter2" not in str(stored) and stored[-2:] == ["--lr", "0.1"] and len(stored) == len(words) + 2


def test_other_arguments_are_stored_as_they_are():
    words = [
        "--tokenizer",
        "gpt2",
        "--max-tokens=9",
        "--use-auth",
        "--data",
        "https://host/a:b",
        "lr=0.1",
        "",
    ]
    assert stored_arguments(words) == words


def test_a_value_is_shown_only_where_it_cannot_be_a_secret():
    env = {
        "NCCL_DEBUG": "info",
        "MINE": "hunter2",
        "FLAG": "1",
        "TORCH_TOKEN": "1",
        "TORCH_HUB": "https://a:b@c",
    }
    assert list(shown_environment(env).values()) == ["info", "<hidden>", "1", "<hidden>", "<hidden>"]
