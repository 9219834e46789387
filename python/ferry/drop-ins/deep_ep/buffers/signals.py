"""SGLang's single-batch overlap: a combine that reads each row once the GEMM has signalled it."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ferry import _checks
from ferry._forms import plain

#: What SGLang leaves to the combine on Blackwell, where it does not say so.
BLACKWELL_SMS = 32


@plain
class Gate(NamedTuple):
    """An expert's rows are ready once their word has `value`. With no `rows`, it has one word."""

    name: str = ""
    rows: int = 0
    value: int = 0
    sms: int = 0

    def words_check(self, words: Any, device: torch.device, experts: int, stride: int) -> None:
        (has,) = _checks.tensor(self.name, words, device, (torch.int32, torch.uint32), (None,))
        needs = experts * (-(-stride // self.rows) if self.rows else 1)
        if has < needs:
            raise ValueError(f"{self.name} has {has} words, but these rows need {needs}")


OPEN = Gate()


def gate_of(
    overlap: bool = False,
    packed_recv_count: Any = None,
    comp_signal: Tensor | None = None,
    block_m: int = 64,
    threshold: int = 0,
    num_sms: int = 3,
    src_signals: Tensor | None = None,
    src_signal_expect_value: int = 0,
) -> tuple[Gate, Tensor | None]:
    """The route knows the counts. Without `overlap` the rows are ready, and the rest is unused."""
    if not overlap:
        return OPEN, None
    if (comp_signal is None) == (src_signals is None):
        raise ValueError("overlap=True needs either comp_signal or src_signals")
    if src_signals is not None:
        value = _checks.whole("src_signal_expect_value", src_signal_expect_value, 1)
        return Gate("src_signals", 0, value, BLACKWELL_SMS), src_signals
    rows, value = _checks.whole("block_m", block_m, 1), _checks.whole("threshold", threshold, 1)
    return Gate("comp_signal", rows, value, _checks.whole("num_sms", num_sms, 1)), comp_signal
