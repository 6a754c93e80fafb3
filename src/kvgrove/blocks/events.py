"""What a pool tells cache-aware routers, with the names and fields of vLLM's events."""

from dataclasses import dataclass


@dataclass(frozen=True)
class BlockStored:
    """Blocks became findable. `token_ids` covers the whole range, skipped blocks included."""

    block_hashes: list[int]
    parent_block_hash: int | None
    token_ids: list[int]
    block_size: int
    lora_id: int | None
    medium: str | None
    lora_name: str | None
    group_idx: int
    session_id: str | None
    lookahead_token_ids: list[list[int]] | None


@dataclass(frozen=True)
class BlockRemoved:
    """A block lost its hash. Another block with the same hash may remain."""

    block_hashes: list[int]
    medium: str | None
    group_idx: int


@dataclass(frozen=True)
class AllBlocksCleared:
    """The prefix cache was reset."""


Event = BlockStored | BlockRemoved | AllBlocksCleared


def short_hash(block_hash: bytes) -> int:
    """A hash as events carry it: its low 64 bits."""
    return int.from_bytes(block_hash[-8:], "big")
