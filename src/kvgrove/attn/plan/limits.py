"""The sizes beyond which a batch is refused."""

MAX_ROWS = 2**18
MAX_ROW_TOKENS = 2**24
MAX_QUERY_TOKENS = 2**24
MAX_BLOCK_ID = 2**31 - 1
MAX_HEADS = 1024
MAX_HEAD_DIM = 256
MAX_LATENT_DIM = 512
MAX_ROPE_DIM = 64  # beside a latent
MAX_COPIED_ENTRIES = 2**28  # of a block table that cannot be read where it lies
MAX_PLAN_WORDS = 2**29

# When planning on the GPU.
MAX_DEVICE_ROWS = 4096  # every pair of rows is compared
MAX_DEVICE_QUERY_TOKENS = 2**20  # where only the GPU knows how many there are


def check_plan_size(words: int, cause: str) -> None:
    if words > MAX_PLAN_WORDS:
        raise ValueError(
            f"{cause} need a plan of {4 * words:,} bytes; the limit is {4 * MAX_PLAN_WORDS:,}"
        )
