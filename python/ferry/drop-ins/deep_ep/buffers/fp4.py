"""Low-latency mode's NVFP4, as FlashInfer's grouped GEMM takes it."""

import torch
from torch import Tensor

from ferry import _checks
from ferry._blanks import Blank, blank
from ferry._formats import QUANTISED, TILE_ROWS

from .dispatching import Blanks

NVFP4 = QUANTISED["nvfp4"]
#: The columns of a word of scales.
WORD_COLUMNS = 4 * NVFP4.block


def hidden_check(hidden: int) -> None:
    if hidden % WORD_COLUMNS:
        raise ValueError(f"hidden is {hidden}, but NVFP4 needs a multiple of {WORD_COLUMNS}")


def _tiles(experts: int, rows: int, hidden: int, dtype: torch.dtype) -> Blank:
    """[row % 32, row % 128 / 32, row / 128, scale % 4, scale / 4, expert]"""
    tiles, words, step = -(-rows // TILE_ROWS), NVFP4.scale_words(hidden), 4 * TILE_ROWS
    steps = 16, 4, words * step, 1, step, tiles * words * step
    return (32, 4, tiles, 4, words, experts), steps, dtype


def quantised_blanks(experts: int, rows: int, hidden: int) -> Blanks:
    """The experts are the last dimension, though the outermost in memory."""
    columns = NVFP4.columns(hidden)
    codes = (rows, columns, experts), (columns, 1, rows * columns), torch.uint8
    return codes, _tiles(experts, rows, hidden, torch.float8_e4m3fn), None, None


def forwarded_blanks(
    experts: int, rows: int, hidden: int, dtype: torch.dtype, tiled: bool, with_outer: bool
) -> Blanks:
    """Scales that are not tiled arrive as words. A token's own scale comes as its weight."""
    scales = blank(torch.int32, experts, rows, NVFP4.scale_words(hidden))
    return (
        blank(torch.uint8, experts, rows, NVFP4.columns(hidden)),
        _tiles(experts, rows, hidden, dtype) if tiled else scales,
        None,
        blank(torch.float32, experts, rows) if with_outer else None,
    )


def global_scale_check(scale: Tensor, device: torch.device) -> None:
    """Frameworks repeat it for each expert. Only their first call can wait to compare those."""
    sizes = [None] * getattr(scale, "ndim", 0)
    if not _checks.tensor("x_global_scale", scale, device, _checks.FLOAT, sizes, "any").numel():
        raise ValueError("x_global_scale is empty")
    if scale.numel() == 1 or hasattr(scale, "ferry_found_alike"):
        return
    if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
        return
    if scale.min() != scale.max():
        raise ValueError(
            "x_global_scale differs between experts, but a token is quantised once for all: unset "
            "VLLM_DEEPEPLL_NVFP4_DISPATCH or SGLANG_MOE_NVFP4_DISPATCH"
        )
    vars(scale)["ferry_found_alike"] = True
