"""Numba's cache on disk."""

import sys
from importlib import import_module

from kvgrove.attn import native

ENTRY = """
from kvgrove.attn.native import native_entry
from loops.inner import inner

@native_entry
def entry():
    return inner()
"""
INNER = """
from kvgrove.attn.native import native
from loops.constants import ANSWER

@native
def inner():
    return ANSWER
"""


def test_the_cache_serves_until_a_file_that_an_entry_draws_on_changes(tmp_path, monkeypatch):
    package = tmp_path / "loops"
    package.mkdir()
    (package / "entry.py").write_text(ENTRY)
    (package / "inner.py").write_text(INNER)
    monkeypatch.syspath_prepend(tmp_path)

    def run_afresh(answer):
        (package / "constants.py").write_text(f"ANSWER = {answer}")
        try:
            entry = import_module("loops.entry").entry
            return entry(), bool(entry.stats.cache_hits)
        finally:
            native._digest.cache_clear()
            for name in ("loops", "loops.entry", "loops.inner", "loops.constants"):
                del sys.modules[name]

    assert [run_afresh(answer) for answer in (1, 1, 22)] == [(1, False), (1, True), (22, False)]
