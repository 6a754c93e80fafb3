"""How many blocks there can be, and the error for when there are too few."""

MAX_BLOCKS = 2**31 - 1  # block tables are int32


class OutOfBlocksError(ValueError):
    """More blocks were asked for than are free. Nothing was changed."""

    @classmethod
    def of(cls, asker: str, needed: int, free: int) -> "OutOfBlocksError":
        return cls(f"not enough free blocks: {asker} needs {needed:,}, and the pool has {free:,}")
