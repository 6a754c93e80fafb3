"""The sizes beyond which a batch is refused."""

MAX_ROWS = 2**18
MAX_ROW_TOKENS = 2**24
MAX_QUERY_TOKENS = 2**24
MAX_BLOCK_ID = 2**31 - 1
MAX_HEADS = 1024
MAX_HEAD_DIM = 512
MAX_USUAL_DIM = 256  # wider heads have tiles of their own
MAX_LATENT_DIM = 512
MAX_ROPE_DIM = 64  # beside a latent
MAX_COPIED_ENTRIES = 2**28  # of a block table that cannot be read where it lies
MAX_PLAN_WORDS = 2**29

# When planning on the GPU.
MAX_DEVICE_ROWS = 4096  # every pair of rows is compared
MAX_DEVICE_QUERY_TOKENS = 2**20  # where only the GPU knows how many there are


def widest_values(head_dim: int) -> int:
    """A plan knows only the keys' width, and its tiles must hold the values too."""
    return MAX_USUAL_DIM if head_dim <= MAX_USUAL_DIM else MAX_HEAD_DIM


def check_plan_size(words: int, cause: str) -> None:
    if words > MAX_PLAN_WORDS:
        raise ValueError(
            f"{cause} need a plan of {4 * words:,} bytes; the limit is {4 * MAX_PLAN_WORDS:,}"
        )
