"""The binaries that a GPU would run, compiled without one."""

import re

import pytest

from tests.cache.calls import OPS, typical_call
from tests.offline import compile_launches


def launch_each_op(capability):
    for op in OPS:
        for tokens in (1, 16, 37):
            typical_call(op, "cpu", tokens=tokens)[0]()


@pytest.mark.parametrize("capability", [80, 90])
def test_wide_accesses_no_spills_and_one_binary_for_any_token_count(capability):
    binaries = compile_launches(launch_each_op, capability)
    assert len(binaries) == 3 * len(OPS)
    for index, op in enumerate(OPS):
        binary, *others = binaries[3 * index : 3 * index + 3]
        assert binary.stack == 0, op
        assert all(other.ptx == binary.ptx for other in others), op
        assert "ld.global.v4.b32" in binary.ptx, op
        assert "st.global.v4.b32" in binary.ptx, op
        if "packed" not in op:  # whose V has no two channels side by side
            assert not re.search(r"(ld|st)\.global\.(v\d\.)?b(8|16)", binary.ptx), op
