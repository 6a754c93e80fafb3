import pytest

from tests.blocks.test_docs import examples


@pytest.mark.parametrize("page", ["cache-ops.md", "rope.md"])
def test_the_examples_run(page):
    programs = examples(page, "python")
    assert programs
    exec("\n".join(programs), {})
