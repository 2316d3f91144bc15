"""A peer that allocates its results meets warm pages, as we do."""

import platform

import pytest

import fresh
from slidewin._bench import peers, suites
from slidewin._bench.job import Request

pytestmark = pytest.mark.slow


def page_faults_of_pytorch(suite):
    import resource

    peers.prepare_environment()
    suites.jobs(Request(suite, "cpu", 1))
    import torch

    x = torch.ones(10 << 20)  # glibc would map anything above 32 MiB anew
    faults = []
    for _ in range(30):
        before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
        x.clone()
        faults.append(resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before)
    return min(faults)


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="only glibc's allocator is set")
@pytest.mark.skipif(platform.machine() != "x86_64", reason="on Arm, PyTorch brings an allocator of its own")
@pytest.mark.parametrize(("suite", "is_kept"), [("shuffle", True), ("streams", False)])
def test_freed_memory_is_kept_unless_allocating_is_what_is_measured(suite, is_kept):
    assert (fresh.run(page_faults_of_pytorch, suite) == 0) == is_kept
