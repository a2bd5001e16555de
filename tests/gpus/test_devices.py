"""Which GPUs and which variables the ranks get, by vendor and by the host's torch."""

import pytest
from support import fakes
from support.scripts import DIRECT, REPORT, reports

from sshlaunch.plan.devices import CUDA, HIP, ROCR, assignment, visible


@pytest.mark.parametrize(
    ("environ", "on_amd", "on_nvidia"),
    [
        ({}, None, None),
        ({HIP: "1,2"}, ["1", "2"], None),
        ({CUDA: "3"}, ["3"], ["3"]),
        ({HIP: "1", CUDA: "2,3"}, ["1"], ["2", "3"]),
        ({ROCR: "4,5,6", HIP: "2,0,7,1"}, ["6", "4"], None),
        ({ROCR: "GPU-ab,1"}, ["GPU-ab", "1"], None),
        ({CUDA: "0,-1,2"}, ["0"], ["0"]),
        ({CUDA: ""}, [], []),
    ],
)
def test_the_variables_are_read_as_each_vendors_runtime_reads_them(environ, on_amd, on_nvidia):
    assert (visible(environ, "amd"), visible(environ, "nvidia")) == (on_amd, on_nvidia)


@pytest.mark.parametrize("environ", [{}, {ROCR: "4,5,6"}, {HIP: "4,6"}])
@pytest.mark.parametrize("vendor", ["amd", "nvidia"])
def test_an_assignment_leaves_just_its_devices(environ, vendor):
    assert visible(environ | assignment(["6", "4"], environ, vendor), vendor) == ["6", "4"]


@pytest.mark.parametrize("environ", [{ROCR: "4,5,6"}, {HIP: "4,6"}])
def test_amds_variables_tell_the_vendor_where_no_tool_has(environ):
    assert visible(environ | assignment(["6"], environ, None), "amd") == ["6"]


def test_amds_tools_do_not_stand_in_the_way_of_a_torch_for_cpus(make_cluster, launch, script, tmp_path):
    texts = {"none": "echo 'Driver not initialized' >&2", "inside": """echo '{"card0": {}}'"""}
    hosts = make_cluster(
        {name: {"env": fakes.program(tmp_path / name, "rocm-smi", texts[name])} for name in texts}
    )
    python = fakes.environment(tmp_path / "cpu", torch="2.4.0+cpu", built_for=None)
    run = launch(*DIRECT, "-w", "none,inside:2", "--python", python, script(REPORT), on=hosts)
    assert len(reports(run)) == 3 and "warning" not in run.err


def test_amd_gpus_are_counted_and_assigned(make_cluster, launch, script, tmp_path):
    smi = fakes.program(tmp_path / "smi", "amd-smi", """echo '[{"gpu": 0}, {"gpu": 1}, {"gpu": 2}]'""")
    hosts = make_cluster({"all": {"env": smi}, "chosen": {"env": smi | {ROCR: "1,2"}}})
    script("all\nchosen devices=2", "hostfile")
    python = fakes.environment(tmp_path / "rocm", torch="2.4.0+rocm6.1", built_for="hip")
    options = [*DIRECT, "-H", "hostfile", "--python", python]
    found = reports(launch(*options, script(REPORT), on=hosts))
    assert [[rank["env"].get(name) for name in (ROCR, HIP, CUDA)] for rank in found] == [
        *[[None] * 3] * 3,
        ["1,2", "1", "1"],
    ]
    script("all slots=4\nchosen devices=0", "hostfile")
    refused = launch.run(*options, "train.py", on=hosts)
    assert "4 slots, but only 3 GPUs" in refused.err and f"within the host's {ROCR}=1,2" in refused.err


def test_each_host_gets_the_name_for_error_handling_that_its_torch_reads(cluster, launch, script, tmp_path):
    old, new = (fakes.environment(tmp_path / version, torch=version) for version in ("2.1.2+cu121", "2.10.0"))
    script(f"zeta slots=1 python={old}\nalpha slots=1 python={new}", "hostfile")
    first, second = (
        rank["env"] for rank in reports(launch(*DIRECT, "-H", "hostfile", script(REPORT), on=cluster))
    )
    assert first["NCCL_ASYNC_ERROR_HANDLING"] == second["TORCH_NCCL_ASYNC_ERROR_HANDLING"] == "1"
    assert "NCCL_ASYNC_ERROR_HANDLING" not in second
