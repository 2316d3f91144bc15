"""The installed package, with its compiler, linker, cache and threads, under Wine and under qemu."""

import numpy as np
import pytest

import geometry
import slidewin
from onnx_models import assert_close, normal, runtime_session, small_network

pytestmark = pytest.mark.emulated

GUESTS = {
    "windows-oldest": ("Windows AMD64", "1.26."),
    "windows-newest": ("Windows AMD64", "2."),
    "arm-newest": ("Linux aarch64", "2."),
}
everywhere = pytest.mark.parametrize("guest", GUESTS, indirect=True)
on_windows = pytest.mark.parametrize("guest", ["windows-oldest", "windows-newest"], indirect=True)


@everywhere
def test_the_guest_is_what_its_name_says(guest):
    facts, (system, numpy) = guest.run("describe"), GUESTS[guest.packages.name]
    assert facts["system"] == system
    assert facts["numpy"].startswith(numpy)
    assert facts["installed"]


@everywhere
@pytest.mark.parametrize("channels_last", [False, True], ids=["first", "last"])
def test_every_function(guest, channels_last):
    checked = guest.run("check_every_function", channels_last)
    settings = {"get_num_threads", "set_num_threads", "get_reuse_limit", "set_reuse_limit", "release_memory"}
    assert {*checked, *settings} == set(slidewin.__all__)


@pytest.mark.parametrize("guest", ["windows-oldest"], indirect=True)
@pytest.mark.parametrize("channels_last", [False, True], ids=["first", "last"])
def test_gradients_where_numpys_default_integer_has_32_bits(guest, channels_last):
    checked = guest.run("check_gradients", channels_last, also=["windows-torch"])
    assert {"depthwise_conv", *geometry.POOL_DTYPES} == set(checked)


@pytest.mark.parametrize("guest", ["windows-newest", "arm-newest"], indirect=True)
def test_an_onnx_session(guest):
    sizes, theirs = [(9, 12), (10, 37)], runtime_session(small_network().SerializeToString())
    results = guest.run("run_session", sizes, also=[guest.packages.name.replace("newest", "onnx")])
    for size, result in zip(sizes, results, strict=True):
        assert_close([np.array(result, np.float32)], theirs.run(None, {"x": normal(1, 3, *size)}))


@everywhere
def test_threads_give_the_same_bits(guest):
    assert guest.run("check_thread_counts", [1, 2, 4]) == [1, 2, 4]


@pytest.mark.parametrize("guest", ["windows-oldest"], indirect=True)
def test_tensors_run_on_pytorchs_own_team(guest):
    assert guest.run("check_pytorchs_team", also=["windows-torch"]) == ["OpenMpTeam", 4, 1]


@pytest.mark.parametrize("guest", ["windows-newest"], indirect=True)
def test_windows_describes_its_caches(guest):
    assert guest.run("describe_machine")["line"] == 64


@pytest.mark.parametrize("guest", ["arm-newest"], indirect=True)
@pytest.mark.parametrize(("cpu", "features"), [("cortex-a72", []), ("neoverse-n1", ["lse"]), ("max", ["lse", "bf16"])])
def test_arm_has_the_features_of_its_cpu(guest, cpu, features):
    guest.command[guest.command.index("-cpu") + 1] = cpu
    facts = guest.run("describe_machine")
    assert facts["features"] == features
    assert ("+lse" in facts["target"]) == bool(features)
    assert guest.run("check_thread_counts", [1, 3]) == [1, 3]


@everywhere
def test_a_second_process_loads_from_the_cache(guest):
    """Whatever is compiled is also written."""

    def written():
        return {file.name: file.stat().st_mtime_ns for file in (guest.folder / "cache").iterdir()}

    guest.run("check_one_kernel")
    first = written()
    guest.run("check_one_kernel")
    assert first and written() == first


@on_windows
def test_a_kernel_that_probes_its_stack_links_and_runs(guest):
    assert guest.run("square_in_a_large_frame", 12) == 144


@on_windows
def test_a_kernel_is_linked_beside_a_huge_array(guest):
    assert guest.run("check_beside_a_huge_array") >= 5 << 30
