"""A group among its process's signals, children and process groups."""

import copy
import datetime
import errno
import os
import signal
import tempfile
import threading
import time

import pytest
import torch
import torch.distributed as dist

import deep_ep
import ferry
from buffers import decode
from layer import EXPERTS, Layer, same
from ranks import RANKS, on_ranks

#: A wait that only its deadline ends outlasts the test.
PATIENT_MS = 600_000


def signal_soon(number):
    threading.Timer(0.3, os.kill, (os.getpid(), number)).start()


@on_ranks()
def test_ctrl_c_ends_a_wait_and_the_group(rank):
    layer = Layer(rank)
    with ferry.Group(timeout_ms=PATIENT_MS) as group:
        if not rank:
            signal.signal(signal.SIGINT, signal.default_int_handler)
            signal_soon(signal.SIGINT)
            with pytest.raises(KeyboardInterrupt):
                ferry.dispatch(group, layer.x, layer.ids, experts=EXPERTS)
            with pytest.raises(ferry.Error, match="aborted the group"):
                group.check()
        dist.barrier()


@on_ranks()
def test_a_handler_runs_during_a_wait_which_then_goes_on(rank):
    layer, seen = Layer(rank), []

    def checkpoint(*_):
        with pytest.raises(ferry.Error, match="inside a call") as raised:
            group.barrier()
        seen.append((raised.value.errno, group.stats().culprit))
        dist.barrier()

    with ferry.Group(timeout_ms=PATIENT_MS) as group:
        before = signal.signal(signal.SIGTERM, checkpoint)
        signal_soon(signal.SIGTERM) if not rank else dist.barrier()
        got = ferry.dispatch(group, layer.x, layer.ids, experts=EXPERTS, per="rank")
        signal.signal(signal.SIGTERM, before)
        same(got.x, layer.all_x[layer.arrivals])
    assert seen == ([] if rank else [(errno.EDEADLK, None)])


@on_ranks()
def test_a_handler_may_destroy_the_group_that_it_interrupted(rank):
    layer, group = Layer(rank), ferry.Group(timeout_ms=PATIENT_MS)
    if not rank:
        before = signal.signal(signal.SIGTERM, lambda *_: group.destroy())
        signal_soon(signal.SIGTERM)
        with pytest.raises(ferry.Error, match="aborted the group"):
            ferry.dispatch(group, layer.x, layer.ids, experts=EXPERTS)
        signal.signal(signal.SIGTERM, before)
    dist.barrier()
    group.destroy()


@on_ranks()
def test_ctrl_c_ends_a_create_that_the_others_never_join(rank):
    aside = dist.new_group(timeout=datetime.timedelta(seconds=600))
    if not rank:
        signal.signal(signal.SIGINT, signal.default_int_handler)
        signal_soon(signal.SIGINT)
        with pytest.raises(KeyboardInterrupt):
            ferry.Group(aside)
    dist.barrier()
    # This ends the all-gather that rank 0 has left behind.
    if rank:
        with torch.device("cpu"):
            ferry._bootstrap.refusals_hear(ferry._bootstrap.peers_of(aside, torch.device("cpu")))


@on_ranks()
def test_a_forked_child_gets_an_error(rank):
    with ferry.Group() as group:
        holder = threading.Thread(target=group.barrier)
        if not rank:
            holder.start()
            time.sleep(0.1)
        if not (child := os.fork()):
            signal.alarm(20)
            refused = 0
            for call in group.stats, group.check, group.abort, group.profile:
                try:
                    call()
                except ferry.Error as error:
                    refused += "forked child" in str(error)
            group.destroy()
            os._exit(refused)
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 4
        dist.barrier()
        holder.join() if not rank else group.barrier()
        group.check()


@on_ranks()
def test_a_process_group_may_be_built_by_hand(rank):
    paths = [tempfile.mktemp()]
    dist.broadcast_object_list(paths)
    store = dist.FileStore(paths[0], RANKS)
    group, gloo = dist.ProcessGroup(store, rank, RANKS), dist.ProcessGroup.BackendType.GLOO
    group._set_default_backend(gloo)
    group._register_backend(torch.device("cpu"), gloo, dist.ProcessGroupGloo(store, rank, RANKS))
    buffer, layer = deep_ep.Buffer(group), Layer(rank)
    same(decode(buffer, layer)[1], layer.result())
    assert copy.deepcopy(buffer.core) is buffer.core
    buffer.destroy()
    deep_ep.ElasticBuffer(group).destroy()
