"""The sizes beyond which a batch is refused."""

MAX_ROWS = 2**18
MAX_ROW_TOKENS = 2**24
MAX_BLOCK_ID = 2**31 - 1
MAX_HEADS = 1024
MAX_HEAD_DIM = 256
MAX_COPIED_ENTRIES = 2**28  # of a block table that cannot be read where it lies
MAX_PLAN_WORDS = 2**29
