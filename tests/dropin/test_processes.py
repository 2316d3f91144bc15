"""DataLoader workers and DistributedDataParallel."""

import gc
import multiprocessing
import os
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("torch")

import torch
from torch.nn import functional as F
from torch.testing import assert_close

import slidewin.torch
from dropin.on_and_off import TRAINING, Block, images, ran

pytestmark = pytest.mark.slow


def shrink(batch):
    slidewin.torch.enable(force=True)  # a forked worker has it on already; this starts its own report
    return F.max_pool2d(torch.stack(batch), 3, 2, 1), sorted(ran())


@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="needs fork")
def test_data_loader_workers_forked_after_use():
    data = torch.randn(4, 16, 64, 64)
    expected = F.max_pool2d(data, 3, 2, 1)
    assert_close(shrink(list(data))[0], expected)
    loader = torch.utils.data.DataLoader(
        list(data), 2, num_workers=2, collate_fn=shrink, multiprocessing_context="fork", timeout=120
    )
    batches, operators = zip(*loader, strict=True)
    assert_close(torch.cat(batches), expected)
    assert operators == (["max_pool2d"],) * 2


def train_one_rank(rank, store):
    """The averaged gradients of two halves of a batch are those of the whole, computed without the drop-in."""
    torch.manual_seed(0)
    model, x = Block(), images(4)
    expected = torch.autograd.grad(model(x).square().mean(), list(model.parameters()))
    torch.distributed.init_process_group("gloo", init_method=store, rank=rank, world_size=2)
    slidewin.torch.enable(force=True)
    parallel = torch.nn.parallel.DistributedDataParallel(model)
    for _ in range(2):  # the second step runs on rebuilt buckets
        parallel.zero_grad()
        parallel(x.chunk(2)[rank]).square().mean().backward()
        assert_close([parameter.grad for parameter in model.parameters()], list(expected))
    assert ran() == TRAINING
    del parallel
    gc.collect()  # or the group's threads would outlive the interpreter, and may abort it as it exits
    torch.distributed.barrier()
    torch.distributed.destroy_process_group()


@pytest.mark.skipif(not torch.distributed.is_available(), reason="needs torch.distributed")
def test_distributed_data_parallel_on_loopback(tmp_path):
    path = os.pathsep.join([str(Path(__file__).parents[1]), *filter(None, [os.environ.get("PYTHONPATH")])])
    loopback = "lo" if sys.platform == "linux" else "lo0"
    environment = {**os.environ, "PYTHONPATH": path, "GLOO_SOCKET_IFNAME": loopback, "OMP_NUM_THREADS": "1"}
    program = "from dropin.test_processes import train_one_rank; train_one_rank({}, {!r})"
    commands = [[sys.executable, "-c", program.format(rank, (tmp_path / "store").as_uri())] for rank in range(2)]
    ranks = [subprocess.Popen(command, env=environment) for command in commands]
    try:
        assert [rank.wait(240) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
