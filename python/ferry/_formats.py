"""The library's table of row formats, in torch's terms."""

import itertools
from typing import NamedTuple

import torch
from torch import Tensor

from . import _library
from ._library import lib

#: The formats that a combine adds up.
SUMMED = {
    torch.bfloat16: _library.BF16,
    torch.float16: _library.FP16,
    torch.float32: _library.FP32,
}
SUM_TYPES = tuple(SUMMED)
#: The rows of a tile of scales.
TILE_ROWS = 128


class Quantised(NamedTuple):
    """A format that a dispatch makes of BF16."""

    number: int
    bits: int
    block: int
    scale_bits: int

    @property
    def dtype(self) -> torch.dtype:
        return torch.float8_e4m3fn if self.bits == 8 else torch.uint8

    @property
    def scale_dtype(self) -> torch.dtype:
        """Scales of one byte go four to a word."""
        return torch.float32 if self.scale_bits == 32 else torch.int32

    def columns(self, hidden: int) -> int:
        return hidden * self.bits // 8

    def scale_words(self, hidden: int) -> int:
        return ((hidden + self.block - 1) // self.block * self.scale_bits + 31) // 32


def _table() -> dict[str, Quantised]:
    infos = (p.contents for p in itertools.takewhile(bool, map(lib.ferry_format_info, range(256))))
    return {
        f.name.decode(): Quantised(number, f.bits, f.block, f.scale_bits)
        for number, f in enumerate(infos)
        if f.block
    }


QUANTISED = _table()


def quantised(name: str, value: object) -> Quantised:
    if not isinstance(value, str) or value not in QUANTISED:
        raise ValueError(f"{name} is {value!r}: expected one of {', '.join(QUANTISED)}")
    return QUANTISED[value]


def _e2m1_values(pairs: Tensor) -> Tensor:
    codes = torch.stack([pairs & 15, pairs >> 4], -1).flatten(-2)
    steps = (codes & 7).float()
    sizes = torch.where(steps < 4, steps / 2, torch.where(steps < 7, steps - 2, 6))
    return torch.where(codes < 8, sizes, -sizes)


def _scale_values(f: Quantised, scales: Tensor) -> Tensor:
    if f.scale_bits == 32:
        return scales
    codes = scales.contiguous().view(torch.uint8)
    if f.number == _library.NVFP4:
        return codes.view(torch.float8_e4m3fn).float()
    # The least power of two is a subnormal float.
    powers = (codes.int() << 23).clamp(min=1 << 22).view(torch.float32)
    return torch.where(codes == 255, torch.nan, powers)


def dequantise(
    x: Tensor, scales: Tensor, format: str, global_scale: Tensor | None = None
) -> Tensor:
    """The float32 values of rows that a dispatch has quantised to `format`, with untiled scales."""
    f = quantised("format", format)
    values = _e2m1_values(x) if f.bits == 4 else x.float()
    factors = _scale_values(f, scales)
    if global_scale is not None:
        factors = factors / global_scale
    return values * factors.repeat_interleave(f.block, -1)[..., : values.shape[-1]]
