"""The FSDP policies. torch is imported inside tests, so that collecting them costs nothing."""

from pathlib import Path

import pytest

from sshlaunch.errors import SshlaunchError


@pytest.fixture
def fsdp():
    from sshlaunch.distrib import fsdp

    return fsdp


@pytest.fixture
def language_model():
    """A model laid out as Hugging Face's are, inside a module of the user's."""
    from torch import nn

    class Embeddings(nn.Embedding): ...

    class Block(nn.Linear): ...

    class Body(nn.Module): ...

    class Pretrained(nn.Module):
        _no_split_modules = ("Embeddings", "Block")

    model = Pretrained()
    model.body, model.head = Body(), nn.Linear(2, 3)
    model.body.embed, model.body.blocks = Embeddings(3, 2), nn.ModuleList([Block(2, 2), Block(2, 2)])
    return nn.ModuleDict({"lm": model})


def wrapped(fsdp, model, *args, **options):
    policy, ignored = fsdp.get_fsdp_wrap_policy(model, *args, **options)
    assert ignored is None
    return [name for name, module in model.named_modules() if policy(module, False, 0)]


def test_layers_and_stacks_are_found_by_hugging_faces_convention(fsdp, language_model):
    assert wrapped(fsdp, language_model) == ["lm.body.embed", "lm.body.blocks.0", "lm.body.blocks.1"]
    assert wrapped(fsdp, language_model, "stack") == ["lm.body"]
    assert fsdp.get_fsdp_wrap_policy(language_model, "model") == (None, None)


def test_given_classes_replace_the_default_ones(fsdp, language_model):
    assert wrapped(fsdp, language_model, classes=[type(language_model.lm.body.embed)]) == ["lm.body.embed"]


def test_tied_weights_are_never_parted(fsdp, language_model):
    language_model.lm.head.weight = language_model.lm.body.embed.weight
    assert wrapped(fsdp, language_model) == ["lm.body.blocks.0", "lm.body.blocks.1"]
    with pytest.raises(SshlaunchError, match="shares a parameter"):
        fsdp.get_fsdp_wrap_policy(language_model, "stack")


def test_a_model_without_known_layers_is_not_left_whole_in_silence(fsdp, language_model):
    with pytest.raises(SshlaunchError, match=r"no layer to wrap in Body.*classes="):
        fsdp.get_fsdp_wrap_policy(language_model.lm.body)


def test_an_unknown_name_gets_the_choices(fsdp, language_model):
    with pytest.raises(SshlaunchError, match="'layer', 'stack' or 'model'"):
        fsdp.get_fsdp_wrap_policy(language_model, "block")
    with pytest.raises(SshlaunchError, match="'standard', 'low' or 'very_low'"):
        fsdp.get_fsdp_memory_policy("tiny")


def test_memory_policies_give_up_prefetching_and_then_the_gpu(fsdp):
    from torch.distributed.fsdp import BackwardPrefetch, CPUOffload

    policies = [fsdp.get_fsdp_memory_policy(*name) for name in ([], ["low"], ["very_low"])]
    assert [(policy.backward_prefetch, policy.cpu_offload) for policy in policies] == [
        (BackwardPrefetch.BACKWARD_PRE, None),
        (BackwardPrefetch.BACKWARD_POST, None),
        (None, CPUOffload(offload_params=True)),
    ]
    assert all(policy.limit_all_gathers for policy in policies)


@pytest.mark.integration
def test_two_hosts_learn_the_weights_that_one_process_does(network, launch, reports):
    network.add_host("zeta")
    network.add_host("alpha")
    run = launch.run(Path(__file__).with_name("scripts") / "train_fsdp.py", on=network)
    assert run.returncode == 0
    found = reports(run.out)
    assert [report["rank"] for report in found] == [0, 1]
    units = {
        "layer": ["TransformerEncoderLayer"] * 2 + ["TransformerDecoderLayer"] * 2,
        "stack": ["TransformerEncoder", "TransformerDecoder"],
        "model": [],
    }
    for report in found:
        for granularity, inner in units.items():
            result = report[granularity]
            assert result["units"] == ["Copier", *inner]
            assert result["share"] == pytest.approx(0.5, abs=0.01)
            assert result["losses"][-1] < 0.7 * result["losses"][0]
            assert result["error"] < 1e-4
