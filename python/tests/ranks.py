"""Runs a test on four processes in two nodes: CPU ranks, or on one GPU if TEST_DEVICE=gpu."""

import datetime
import importlib
import itertools
import multiprocessing
import os
import tempfile
import traceback
from multiprocessing.connection import wait

import pytest
import torch
import torch.distributed as dist

RANKS = 4
ON_GPU = os.environ.get("TEST_DEVICE") == "gpu"
needs_gpu = pytest.mark.skipif(not ON_GPU, reason="needs TEST_DEVICE=gpu")
_pool = []
_stores = itertools.count()


def _serve(rank, store, pipe, variables):
    os.environ.update(variables)
    torch.set_num_threads(1)
    timeout = datetime.timedelta(seconds=120)
    dist.init_process_group("gloo", f"file://{store}", timeout, RANKS, rank)
    torch.set_default_device("cuda" if ON_GPU else "cpu")
    while task := pipe.recv():
        module, name, arguments = task
        try:
            getattr(importlib.import_module(module), name).body(rank, **arguments)
            pipe.send(None)
        except BaseException:
            pipe.send(f"rank {rank}: {traceback.format_exc()}")


def _start(**variables):
    context, store = multiprocessing.get_context("spawn"), tempfile.mktemp()
    for rank in range(RANKS):
        ours, theirs = context.Pipe()
        process = context.Process(target=_serve, args=(rank, store, theirs, variables), daemon=True)
        process.start()
        theirs.close()
        _pool.append((process, ours))


def stop(gently=True):
    for _, pipe in _pool if gently else []:
        pipe.send(None)
    for process, _ in _pool:
        process.join(30 if gently else 0)
        process.kill()
    _pool.clear()


def _run(task):
    if not _pool:
        _start()
    pipes = [pipe for _, pipe in _pool]
    for pipe in pipes:
        pipe.send(task)
    while pipes:
        ready = wait(pipes, 300)
        try:
            failure = ready[0].recv() if ready else "the ranks did not finish"
        except EOFError:
            failure = "a rank died"
        if failure:
            # The others may be in a kernel, and killing one there would spoil MPS.
            for pipe in pipes[:] if ON_GPU else []:
                pipe is ready[0] or pipe.poll(25)
            stop(gently=False)
            pytest.fail(failure, pytrace=False)
        pipes.remove(ready[0])


def _run_trapping(task):
    """A trap ends a process's use of the GPU, and would spoil MPS for the others."""
    kept, _pool[:] = _pool[:], []
    try:
        _start(CUDA_MPS_PIPE_DIRECTORY="/nonexistent")
        _run(task)
        stop(gently=False)
    finally:
        _pool[:] = kept


def shared_store():
    """Collective: one that has no keys yet."""
    return dist.PrefixStore(f"test-{next(_stores)}", dist.group.WORLD.get_group_store())


def _name_of(case):
    return str({key: getattr(value, "__name__", value) for key, value in case.items()} or "all")


def on_ranks(*cases, traps=False):
    """Turns body(rank, **case) into a test, once for each case."""

    def decorate(body):
        @pytest.mark.parametrize("case", cases or [{}], ids=_name_of)
        def test(case):
            run = _run_trapping if traps and ON_GPU else _run
            run((body.__module__, body.__name__, case))

        test.body = body
        return test

    return decorate
