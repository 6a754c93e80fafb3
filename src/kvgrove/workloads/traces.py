"""Readers for public request traces, in the Mooncake and RAGPulse formats."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kvgrove.runtime.lines import input_name, read_objects

MOONCAKE_CHUNK_TOKENS = 512

# The parts of a RAGPulse prompt, in prompt order: its key, its table's file, that table's id key.
_RAGPULSE_PARTS = (
    ("sys_prompt", "1_sys_prompt.jsonl", "sys_prompt_id"),
    ("passages_ids", "2_passages.jsonl", "passage_id"),
    ("history", "3_history.jsonl", "history_id"),
    ("web_search", "5_web_search.jsonl", "web_search_id"),
    ("user_input", "4_user_input.jsonl", "user_input_id"),
)

Chunk = tuple[tuple[str, int], int]  # what the text is, and how many tokens it has


@dataclass(frozen=True)
class Request:
    """One request. Prompts hold the same tokens for as long as their chunks are equal."""

    timestamp: float
    chunks: tuple[Chunk, ...]
    output_tokens: int

    @property
    def prompt_tokens(self) -> int:
        return sum(tokens for _, tokens in self.chunks)


def read_trace(path: Path) -> list[Request]:
    """Read a trace file, or the one in a folder, in time order. The content tells the format."""
    path = _find_trace(path) if path.is_dir() else path
    chunk_tokens: dict[tuple[str, int], int] = {}
    requests = []
    for line in _read_lines(path):
        if isinstance(line.get("hash_ids"), dict):
            chunk_tokens = chunk_tokens or _read_ragpulse_tables(path.parent)
            chunks = _ragpulse_chunks(line, chunk_tokens)
        else:
            chunks = _mooncake_chunks(line)
        requests.append(Request(line.timestamp(), chunks, line.count("output_length")))
    if not requests:
        raise ValueError(f"{input_name(path)} holds no requests")
    return sorted(requests, key=lambda request: request.timestamp)


def trace_files(path: Path | None) -> list[Path]:
    """The files that `read_trace` may read."""
    if path is None:
        return []
    path = _find_trace(path) if path.is_dir() else path
    return [path, *(path.parent / name for _, name, _ in _RAGPULSE_PARTS)]


class BlockNamer:
    """Numbers the full blocks of prompts, so that blocks with the same history get one number."""

    def __init__(self, block_size: int) -> None:
        self.block_size = block_size
        self.num_blocks = 0
        # (the prefix before a chunk, the chunk) -> (the prefix after it, the blocks that end in it)
        self._seen: dict[tuple[int, Chunk], tuple[int, range]] = {}

    def __call__(self, request: Request) -> list[int]:
        blocks: list[int] = []
        prefix, end = -1, 0
        for chunk in request.chunks:
            end += chunk[1]
            if (prefix, chunk) not in self._seen:
                first = self.num_blocks
                self.num_blocks += end // self.block_size - len(blocks)
                self._seen[prefix, chunk] = len(self._seen), range(first, self.num_blocks)
            prefix, ending_here = self._seen[prefix, chunk]
            blocks += ending_here
        return blocks


@dataclass(frozen=True)
class _Line:
    """One JSON object of a file, which knows where it came from when it has to complain."""

    place: str
    fields: dict[str, Any]

    def error(self, problem: str) -> ValueError:
        return ValueError(f"{self.place}: {problem}")

    def get(self, key: str) -> Any:
        if key not in self.fields:
            raise self.error(f"{key!r} is missing")
        return self.fields[key]

    def count(self, key: str) -> int:
        value = self.get(key)
        if not _is_whole(value) or value < 0:
            raise self.error(f"{key!r} must be a whole number, 0 or more, got {value!r}")
        return int(value)

    def ids(self, key: str) -> list[int]:
        values = self.get(key)
        if not isinstance(values, list) or not all(map(_is_whole, values)):
            raise self.error(f"{key!r} must be a list of whole numbers, got {values!r:.60}")
        return list(map(int, values))

    def timestamp(self) -> float:
        value = self.get("timestamp")
        try:
            seconds = float(value)
        except (TypeError, ValueError, OverflowError):
            seconds = math.nan
        if not math.isfinite(seconds):
            raise self.error(f"'timestamp' must be a number, got {value!r}")
        return seconds


def _is_whole(value: object) -> bool:
    return type(value) is int or (type(value) is float and value.is_integer())


def _find_trace(folder: Path) -> Path:
    tables = {name for _, name, _ in _RAGPULSE_PARTS}
    found = sorted(path for path in folder.glob("*.jsonl") if path.name not in tables)
    if len(found) != 1:
        names = ", ".join(path.name for path in found) or "none"
        raise ValueError(f"{folder} must hold exactly one .jsonl trace, found {names}")
    return found[0]


def _read_lines(path: Path) -> Iterator[_Line]:
    return (_Line(place, fields) for place, fields in read_objects(path))


def _mooncake_chunks(line: _Line) -> tuple[Chunk, ...]:
    ids, length = line.ids("hash_ids"), line.count("input_length")
    needed = -(-length // MOONCAKE_CHUNK_TOKENS)
    if len(ids) != needed:
        raise line.error(
            f"an 'input_length' of {length} needs {needed} 'hash_ids', "
            f"one for every {MOONCAKE_CHUNK_TOKENS} tokens, got {len(ids)}"
        )
    return tuple(
        (("prefix", chunk_id), min(MOONCAKE_CHUNK_TOKENS, length - start))
        for chunk_id, start in zip(ids, range(0, length, MOONCAKE_CHUNK_TOKENS), strict=True)
    )


def _read_ragpulse_tables(folder: Path) -> dict[tuple[str, int], int]:
    chunk_tokens = {}
    for part, name, id_key in _RAGPULSE_PARTS:
        if not (folder / name).is_file():
            raise ValueError(f"a RAGPulse trace needs {name} beside it, in {folder}")
        for line in _read_lines(folder / name):
            chunk_tokens[part, line.count(id_key)] = line.count("token_length")
    return chunk_tokens


def _ragpulse_chunks(line: _Line, chunk_tokens: dict[tuple[str, int], int]) -> tuple[Chunk, ...]:
    parts = _Line(line.place, line.get("hash_ids"))
    chunks = []
    for part, name, _ in _RAGPULSE_PARTS:
        for chunk_id in parts.ids(part):
            if (part, chunk_id) not in chunk_tokens:
                raise line.error(f"{part} chunk {chunk_id} is not in {name}")
            chunks.append(((part, chunk_id), chunk_tokens[part, chunk_id]))
    return tuple(chunks)
