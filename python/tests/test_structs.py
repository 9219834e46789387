"""What Python assumes of ferry.h, against what a C compiler makes of it."""

import ctypes
import re
import subprocess
from pathlib import Path

import pytest

from ferry import _library, _shape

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
    struct = f"struct ferry_{kind.__name__.lower()}"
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


def test_a_packed_shape_lands_in_the_routes_members():
    shape = _shape.Shape(*range(101, 101 + len(_shape.Shape._fields)))
    route = _shape.route_of(shape)
    filled = {name: getattr(route, name) for name, _ in route._fields_ if getattr(route, name)}
    assert filled == {"size": ctypes.sizeof(route), **shape._asdict()}
