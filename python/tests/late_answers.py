"""Stands in for a GEMM that signals its rows, in the two forms of SGLang's single-batch overlap."""

import contextlib
import threading
import time

import torch

from ranks import ON_GPU

THRESHOLD = 3


def signal_words(experts, stride, block_m):
    """SGLang sizes them for blocks of 64 rows, whatever the GEMM then chooses."""
    if block_m is None:
        return torch.zeros(experts, dtype=torch.int32).view(torch.uint32)
    return torch.zeros(experts * -(-stride // 64), dtype=torch.int32)


def _write(x, answers, counts, words, block_m):
    """Blocks without a row get no signal."""
    rows = block_m or x.shape[1]
    for expert, count in reversed(list(enumerate(counts))):
        for block in range(-(-count // rows)):
            word = words.view(torch.int32)[expert * -(-x.shape[1] // rows) + block]
            part = slice(block * rows, (block + 1) * rows)
            word += THRESHOLD - 1
            torch.cuda._sleep(10**7) if ON_GPU else time.sleep(0.005)
            x[expert, part] = answers[expert, part]
            word += 1


@contextlib.contextmanager
def late(answers, counts, words, block_m):
    """Gives rows that are NaN until their signals, which come beside the block's work."""
    x, counts = torch.full_like(answers, torch.nan), counts.tolist()
    work = x, answers, counts, words, block_m
    if ON_GPU:
        # Loading a kernel at its first launch could wait for the combine.
        _write(x.clone(), answers, counts, words.clone(), block_m)
        gemm = torch.cuda.Stream()
        gemm.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(gemm):
            _write(*work)
        yield x
        gemm.synchronize()
        return
    write = torch.inference_mode(x.is_inference())(_write)
    thread = threading.Thread(target=write, args=work)
    thread.start()
    yield x
    thread.join()
