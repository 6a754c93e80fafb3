"""A request's tokens and blocks, as a prefix cache tracks them."""

from array import array
from dataclasses import dataclass, field

from kvgrove.blocks.keys import Chain


@dataclass(eq=False, slots=True, repr=False)
class CachedSequence:
    """A handle on one sequence. Read it here; change it through its cache.

    Its full committed blocks are published, and may be shared. Every later block is its own,
    except for one that `truncate` cut into while it was published or in an open batch. That one is
    borrowed, and is copied before the next write.
    """

    _chain: Chain
    _tokens: "array[int]"
    _blocks: "array[int]"  # int32, as in a block table
    _keys: list[bytes]  # at least those of the published blocks
    _num_prompt_tokens: int
    _num_cached: int
    _num_committed: int
    _borrows_last_block: bool = field(default=False, init=False)
    _truncations: int = field(default=0, init=False)

    def __len__(self) -> int:
        return len(self._tokens)

    @property
    def tokens(self) -> list[int]:
        return self._tokens.tolist()

    @property
    def block_ids(self) -> list[int]:
        """Its blocks now. An append or a commit may exchange some of them."""
        return self._blocks.tolist()

    @property
    def num_cached(self) -> int:
        """Prompt tokens that were found in the cache when it was admitted."""
        return self._num_cached

    @property
    def num_committed(self) -> int:
        """Tokens whose KV is written."""
        return self._num_committed

    @property
    def num_pending(self) -> int:
        """Tokens that are still to be computed."""
        return len(self._tokens) - self._num_committed

    def __repr__(self) -> str:
        return f"CachedSequence({len(self)} tokens, {self._num_committed} committed)"


Span = tuple[CachedSequence, int, int]  # and where the tokens that a step computes start and stop


def fill_in_last_token(sequence: CachedSequence, token: int) -> None:
    """Give its value to a token that was appended before it was known, and is not committed yet."""
    sequence._tokens[-1] = token


@dataclass(frozen=True, eq=False)
class Pin:
    """Keeps a prefix on the device until it is given to `unpin`."""

    num_tokens: int
