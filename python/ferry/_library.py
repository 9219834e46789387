"""ferry.h, through ctypes, which releases the GIL during every call."""

import ctypes
from ctypes import (
    POINTER,
    c_char_p,
    c_int,
    c_int32,
    c_int64,
    c_size_t,
    c_uint32,
    c_uint64,
    c_void_p,
)
from pathlib import Path
from typing import Any

DEVICE_CPU = -1
PER_RANK, PER_EXPERT = 0, 1
DROP = 1
BF16, BYTES, FP8, FP8_POW2, FP8_UE8M0, FP16, FP32, MXFP8, NVFP4 = range(9)
NEW_ROUTE, ZERO_PAD, WEIGHTED, GRADS, NEW_WEIGHTS, SUM_GRADS, NO_NODE_SUM, SUM_AT_HOME = (
    1 << bit for bit in range(8)
)
ROW_WEIGHTS, FP8_SUMS, TILED_SCALES = 1 << 10, 1 << 11, 1 << 12
MAX_TOPK, MAX_TOKENS, MAX_EXPERTS = 32, 1 << 22, 1 << 14
MAX_SIGNALS, NO_SIGNAL = 256, 2**32 - 1
OPERATIONS, SIZE_RANGES = ("barrier", "route", "dispatch", "combine"), 48

AllGather = ctypes.CFUNCTYPE(c_int, c_void_p, c_void_p, c_size_t, c_void_p)
Poll = ctypes.CFUNCTYPE(c_int, c_void_p)
StoreSet = ctypes.CFUNCTYPE(c_int, c_char_p, c_void_p, c_size_t, c_void_p)
StoreGet = ctypes.CFUNCTYPE(c_int64, c_char_p, c_void_p, c_size_t, c_void_p)


class Error(RuntimeError):
    """A failure that the library reports, in its own words. `errno` is its code."""

    def __init__(self, message: str, errno: int = 0) -> None:
        super().__init__(message)
        self.errno = errno


def _fields(*runs: tuple[Any, str]) -> list[tuple[str, Any]]:
    return [(name, kind) for kind, names in runs for name in names.split()]


class Opts(ctypes.Structure):
    _fields_ = _fields(
        (c_uint32, "size rank ranks"),
        (c_int32, "device"),
        (AllGather, "allgather"),
        (c_void_p, "context"),
        (c_char_p, "provider"),
        (c_uint64, "window_bytes"),
        (c_uint32, "timeout_ms ranks_per_node node sms max_tokens hidden experts topk"),
        (c_uint32, "masks profile traps job_rank"),
        (Poll, "poll"),
        (c_void_p, "poll_context"),
        (c_uint32, "signals capacity"),
        (c_char_p, "secret"),
    )


class Store(ctypes.Structure):
    _fields_ = _fields(
        (c_uint32, "size timeout_ms"), (StoreSet, "set"), (StoreGet, "get"), (c_void_p, "context")
    )


class Stats(ctypes.Structure):
    _fields_ = _fields(
        (c_uint32, "size"),
        (c_int32, "device"),
        (c_uint32, "node nodes sms lost_calls"),
        (c_char_p, "provider"),
        (c_uint64, "window_bytes wire_bytes writes"),
        (c_char_p, "nics signal"),
        (c_uint32, "gpudirect flush"),
        (c_int32, "culprit"),
        (c_uint32, "lapses"),
    )


class Route(ctypes.Structure):
    _fields_ = _fields(
        (c_uint32, "size tokens max_tokens experts topk id_bytes layout align stride rows"),
        (c_void_p, "send_part recv_part rank_tokens expert_rows source_rows starts"),
        (c_uint32, "flags extent_bytes"),
        (c_void_p, "section_firsts section_sizes rows_needed"),
        (c_uint32, "own_topk reserved rank_period expert_align"),
        (c_void_p, "rank_sums expert_ends expert_totals ids_copy"),
    )


class Counts(ctypes.Structure):
    _fields_ = _fields(
        (c_uint32, "size rows"), (c_void_p, "rank_tokens expert_rows"), (c_char_p, "dispatch")
    )


class FormatInfo(ctypes.Structure):
    _fields_ = _fields((c_char_p, "name"), (c_uint32, "given_bits bits block scale_bits combines"))


class Dispatch(ctypes.Structure):
    _fields_ = _fields(
        (c_uint32, "size flags format hidden scale_count scale_bytes sms out_id_bytes"),
        (c_void_p, "ids weights x scales"),
        (c_uint64, "x_stride_bytes scale_row scale_column scale_section"),
        (c_void_p, "out out_scales"),
        (c_uint64, "out_stride_bytes out_scale_row out_scale_column out_scale_section"),
        (c_void_p, "out_ids out_weights out_sources out_places wait_ns"),
        (c_uint32, "dtype scale_dtype send_all vote"),
        (c_void_p, "out_vote global_scale out_ready"),
    )


class Combine(ctypes.Structure):
    _fields_ = _fields(
        (c_uint32, "size flags hidden sms"),
        (c_void_p, "x"),
        (c_uint64, "x_stride_bytes"),
        (c_void_p, "bias_0 bias_1 grads weights out"),
        (c_uint64, "out_stride_bytes"),
        (c_void_p, "out_grads wait_ns"),
        (c_uint32, "send_all vote"),
        (c_void_p, "out_vote ids"),
        (c_uint32, "missing_rows format"),
        (c_void_p, "ready"),
        (c_uint32, "ready_rows ready_value"),
        (c_void_p, "out_lost"),
    )


class Weigh(ctypes.Structure):
    _fields_ = _fields(
        (c_uint32, "size format rows hidden"), (c_void_p, "x weights grads weight_grads")
    )


class Profile(ctypes.Structure):
    _fields_ = _fields(
        (c_uint32, "size nics"),
        (c_uint64, "elapsed_ns"),
        (c_uint64 * 4 * 4, "nic"),
        (c_void_p, "operations peer_rows peer_bytes expert_rows"),
    )


def failure(result: int) -> Error:
    """For a call that has just returned `result`, not 0, on this thread."""
    return Error(lib.ferry_last_error().decode(errors="replace"), -result)


def _load() -> ctypes.CDLL:
    """A wheel has the library with it. A checkout finds it on the library path."""
    bundled = Path(__file__).with_name("lib") / "libferry.so.0"
    try:
        library = ctypes.CDLL(str(bundled) if bundled.exists() else "libferry.so.0")
    except OSError as problem:
        raise ImportError(f"cannot load libferry: {problem}") from None
    # Conversions take time, so ferry_dispatch and ferry_combine have none: give them no bare int.
    group, stream, route = c_void_p, c_void_p, c_char_p
    signatures: dict[str, list[Any]] = {
        "group_create": [POINTER(Opts), POINTER(c_void_p)],
        "group_join": [POINTER(Opts), POINTER(Store), POINTER(c_void_p)],
        "group_admit": [group, POINTER(Store), POINTER(c_uint32), c_uint32],
        "group_nodes": [group, POINTER(c_uint32)],
        "group_error": [group],
        "group_abort": [group],
        "group_stats": [group, POINTER(Stats)],
        "group_profile": [group, POINTER(Profile)],
        "window_bytes": [c_uint32, POINTER(c_uint64)],
        "route_bytes": [group, route, POINTER(c_size_t), POINTER(c_size_t)],
        "route": [group, route, c_void_p, POINTER(Counts), stream],
        "tally": [group, route, c_void_p, c_void_p, c_void_p, stream],
        "weigh": [group, POINTER(Weigh), stream],
        "complete": [group, c_uint32, stream],
        "barrier": [group, stream],
        "array_alloc": [group, c_size_t, POINTER(c_void_p)],
        "array_free": [group, c_void_p],
        "put": [group, c_uint32, *(c_void_p, c_uint64) * 2, c_uint64, c_uint32, stream],
        "wait": [group, c_uint32, c_uint32, c_uint32, stream],
        "mask_query": [group, c_void_p, c_void_p, stream],
        "mask_set": [group, c_uint32, stream],
        "mask_clear": [group, stream],
        "mask_reset": [group, stream],
    }
    for name, arguments in signatures.items():
        getattr(library, f"ferry_{name}").argtypes = arguments
    library.ferry_group_destroy.argtypes, library.ferry_group_destroy.restype = [group], None
    library.ferry_version.restype = library.ferry_last_error.restype = c_char_p
    library.ferry_format_info.restype = POINTER(FormatInfo)
    return library


lib = _load()
