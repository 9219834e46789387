"""What Python assumes of ferry.h, against what a C compiler makes of it."""

import ctypes
import inspect
import re
import subprocess
from pathlib import Path
from unittest import mock

import pytest
import torch

from ferry import _library, _shape, _transfer

INCLUDE = Path(__file__).resolve().parents[2] / "include"
STRUCTS = [
    kind
    for kind in vars(_library).values()
    if isinstance(kind, type) and issubclass(kind, ctypes.Structure)
]


def in_c(expressions, folder):
    lines = "".join(f'printf("%lld\\n", (long long)({e}));\n' for e in expressions)
    source = f"#include <ferry.h>\n#include <stdio.h>\nint main(void) {{\n{lines}}}\n"
    program = folder / "print"
    subprocess.run(
        ["cc", f"-I{INCLUDE}", "-xc", "-", "-o", program], input=source.encode(), check=True
    )
    values = map(int, subprocess.check_output([program]).split())
    return dict(zip(expressions, values, strict=True))


def c_member(name):
    """Python spells out the members of nested structs and arrays."""
    name = re.sub(r"scale_(row|column|section)$", r"scale_strides.\1", name)
    return re.sub(r"_(\d)$", r"[\1]", name)


@pytest.mark.parametrize("kind", STRUCTS, ids=lambda kind: kind.__name__)
def test_a_struct_has_cs_size_and_members(kind, tmp_path):
    struct = "struct ferry" + re.sub("([A-Z])", r"_\1", kind.__name__).lower()
    assumed = {f"sizeof({struct})": ctypes.sizeof(kind)}
    for name, _ in kind._fields_:
        assumed[f"offsetof({struct}, {c_member(name)})"] = getattr(kind, name).offset
        assumed[f"sizeof((({struct} *)0)->{c_member(name)})"] = getattr(kind, name).size
    assert assumed == in_c(assumed, tmp_path)


def test_constants_have_cs_values(tmp_path):
    assumed = {
        f"FERRY_{name}": value
        for name, value in vars(_library).items()
        if name.isupper() and isinstance(value, int)
    }
    assumed |= {f"FERRY_OP_{name.upper()}": i for i, name in enumerate(_library.OPERATIONS)}
    assumed["FERRY_OPERATIONS"] = len(_library.OPERATIONS)
    assert len(assumed) > 20 and len(STRUCTS) > 5
    assert assumed == in_c(assumed, tmp_path)


def members_set(kind, packed):
    assert len(packed) == ctypes.sizeof(kind)
    struct = kind.from_buffer_copy(packed)
    return {name: getattr(struct, name) for name, _ in kind._fields_ if getattr(struct, name)}


def test_a_packed_route_has_each_value_in_its_member():
    shape = _shape.Shape(*range(101, 101 + len(_shape.Shape._fields)))
    routing = _shape.Routing(shape, 7, 9)
    fixed = {"size": ctypes.sizeof(_library.Route), "rank_period": 7, "expert_align": 9}
    fixed["extent_bytes"] = _shape.EXTENT_BYTES
    for pack in routing.new, routing.kept:
        given = {name: 201 + i for i, name in enumerate(inspect.signature(pack).parameters)}
        assert members_set(_library.Route, pack(**given)) == fixed | shape._asdict() | given


def test_packed_transfers_have_each_value_in_its_member():
    group, rows = mock.Mock(), torch.empty(5, 24, dtype=torch.bfloat16)[:, :16]
    names = "scales ids weights out out_ids out_weights wait_ns out_vote bias_0 bias_1 grads"
    t = {name: torch.empty(5, 3) for name in [*names.split(), "out_grads", "global_scale", "ready"]}
    t["out_lost"] = torch.empty(5)
    t |= {"x": rows, "out_scales": torch.empty_strided((2, 5, 3), (15, 1, 5))}

    def addresses(kind):
        return {name: t[name].data_ptr() for name, _ in kind._fields_ if name in t}

    out = t["out"], t["out_scales"], t["out_ids"], t["out_weights"]
    sending = _transfer.Sending(rows, t["scales"], 3, 6, halves=True, vote=True)
    sent = rows, t["scales"], t["ids"], t["weights"]
    sending.dispatch(group, b"", *sent, out, 11, 12, t["wait_ns"], t["out_vote"], t["global_scale"])
    tags = {"dtype": _transfer._tag(rows.dtype), "scale_dtype": _transfer._tag(torch.float32)}
    assert members_set(_library.Dispatch, group.enqueue.call_args.args[1][1]) == {
        **dict(size=ctypes.sizeof(_library.Dispatch), flags=3, format=_library.BYTES, hidden=32),
        **dict(scale_count=3, scale_bytes=4, sms=6, x_stride_bytes=48, scale_row=3, scale_column=1),
        **dict(out_scale_row=1, out_scale_column=5, out_scale_section=15, send_all=1, vote=1),
        **dict(out_sources=11, out_places=12, **tags, **addresses(_library.Dispatch)),
    }

    summing = _transfer.Summing(
        rows.view(torch.float16), rows[::2], 4, 6, 2, True, True, ready_rows=7, ready_value=8
    )
    first = [t[name] for name in ("x", "out", "weights", "ids", "wait_ns")]
    biases = t["bias_0"], t["bias_1"]
    last = [t[name] for name in ("grads", "out_grads", "out_vote", "ready", "out_lost")]
    summing.combine(group, b"", *first, biases, *last)
    assert members_set(_library.Combine, group.enqueue.call_args.args[1][1]) == {
        **dict(size=ctypes.sizeof(_library.Combine), flags=4, hidden=16, sms=6, missing_rows=2),
        **dict(x_stride_bytes=48, out_stride_bytes=96, send_all=1, vote=1, format=_library.FP16),
        **dict(ready_rows=7, ready_value=8, **addresses(_library.Combine)),
    }
