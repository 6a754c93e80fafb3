"""Numba's cache on disk."""

import sys
from importlib import import_module

from kvgrove.runtime import numba_jit

ENTRY = """
from kvgrove.runtime.numba_jit import numba_entry
from loops.steps.inner import inner

@numba_entry
def entry():
    return inner()
"""
INNER = """
from kvgrove.runtime.numba_jit import numba_jit
from loops.formats import constants

@numba_jit
def inner():
    return constants.ANSWER
"""


def test_the_cache_serves_until_a_file_that_an_entry_draws_on_changes(tmp_path, monkeypatch):
    package = tmp_path / "loops"
    for folder in (package, package / "steps", package / "formats"):
        folder.mkdir()
        (folder / "__init__.py").touch()
    (package / "entry.py").write_text(ENTRY)
    (package / "steps/inner.py").write_text(INNER)
    monkeypatch.syspath_prepend(tmp_path)

    def run_afresh(answer):
        (package / "formats/constants.py").write_text(f"ANSWER = {answer}")
        try:
            entry = import_module("loops.entry").entry
            return entry(), bool(entry.stats.cache_hits)
        finally:
            numba_jit._read.cache_clear()
            for name in [name for name in sys.modules if name.partition(".")[0] == "loops"]:
                del sys.modules[name]

    assert [run_afresh(answer) for answer in (1, 1, 22)] == [(1, False), (1, True), (22, False)]
