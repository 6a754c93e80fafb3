"""What an engine does with a cache, without the model."""


def compute(cache, *sequences):
    """Commit all that is pending, and return the transfers that came first."""
    transfers = [(kind, pairs.tolist()) for kind, pairs in cache.take_transfers()]
    cache.commit(cache.batch(sequences))
    return transfers


def start(cache, tokens, **fields):
    sequence = cache.admit(tokens, **fields)
    compute(cache, sequence)
    return sequence


def serve(cache, tokens, **fields):
    cache.release(start(cache, tokens, **fields))
