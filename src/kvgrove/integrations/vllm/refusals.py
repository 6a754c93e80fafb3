"""What the backends cannot do, and the flag of vLLM's that gets round each."""

OTHER_BACKEND = "--attention-backend auto"
OTHER_CACHE_DTYPE = "--kv-cache-dtype auto or fp8"
OTHER_DRAFT_BACKEND = 'another "attention_backend" in --speculative-config'

# By how vLLM's reasons begin. For any other, the model needs another backend.
_WAYS_ROUND = {
    "MLA ": "--attention-backend KVGROVE_MLA",
    "non-MLA ": "--attention-backend KVGROVE",
    "dtype ": "--dtype bfloat16",
    "kv_cache_dtype ": OTHER_CACHE_DTYPE,
    "block_size ": "a --block-size that is a multiple of 16",
    "DCP ": "--decode-context-parallel-size 1",
    "PCP ": "--prefill-context-parallel-size 1",
    "attention type ": f'"backend_per_kind" in --attention-config, or {OTHER_BACKEND}',
}


def with_way_round(reason: str) -> str:
    ways = (way for start, way in _WAYS_ROUND.items() if reason.startswith(start))
    return f"{reason}; use {next(ways, OTHER_BACKEND)}"


def unsupported(feature: str, way_round: str = OTHER_BACKEND) -> ValueError:
    return ValueError(f"kvgrove does not support {feature}; use {way_round}")
