"""How much there can be of everything, and the error for when there are too few blocks."""

# Far above real use, and low enough that a mistake is refused before it fills the host's memory.
MAX_BLOCKS = 2**26
MAX_TOKENS = 2**26  # in a sequence, and so in a block
MAX_FORKS = 2**18  # made by one call
MAX_FORKED_TOKENS = 2**30  # that one call copies


class OutOfBlocksError(ValueError):
    """More blocks were asked for than are free. Nothing was changed."""

    @classmethod
    def of(cls, asker: str, needed: int, free: int) -> "OutOfBlocksError":
        return cls(f"not enough free blocks: {asker} needs {needed:,}, and the pool has {free:,}")
