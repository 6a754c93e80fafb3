import pytest

from kvgrove.models.patches import added_code, is_framework
from tests.tiny import TokenShift, tiny


@pytest.mark.parametrize("family", ["llama", "gemma3_text", "qwen2_vl", "qwen3_5_text"])
def test_only_what_the_caller_adds_is_added_code(family):
    """A stock model would otherwise pay for the further checks at every load."""
    model = tiny(family)
    assert added_code(model) == []
    model.shift = TokenShift()
    assert [home["__name__"] for home in added_code(model)] == ["tests.tiny"]


def test_the_callers_own_kernels_are_no_framework():
    assert not is_framework({"__name__": "kernels", "__file__": "project/kernels.py"})
