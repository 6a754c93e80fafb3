"""Block keys: a SHA-256 chain over everything that a block's KV depends on.

A key hashes its parent's key, the block's tokens, and the images that overlap the block. The chain
starts from the block size, the salt and the LoRA weights. Every field of varying size carries a tag
and its length, so different requests never hash the same bytes, and nothing depends on the process.
"""

import sys
from array import array
from collections.abc import Iterable, Sized
from dataclasses import dataclass
from hashlib import sha256
from itertools import islice
from math import prod
from typing import Any, SupportsIndex

from kvgrove.blocks.limits import MAX_TOKENS
from kvgrove.runtime.scalars import check_int

KEY_BYTES = 32

Label = str | bytes | int
Lora = tuple[Label, Label]  # name, version
Image = tuple[Label, int, int]  # digest, first token, number of tokens
Tokens = Iterable[SupportsIndex]


def block_keys(
    tokens: Tokens,
    block_size: int,
    *,
    salt: Label | None = None,
    lora: Lora | None = None,
    images: Iterable[Image] = (),
) -> list[bytes]:
    """The 32-byte key of each full block of `tokens`, equal in every process.

    Args:
        salt: requests share blocks only if their salts are equal; use one for each tenant.
        lora: `(name, version)`. The version must change whenever the adapter's weights do.
        images: `(digest, start, length)` for each stretch of tokens that stands for an image or
            other embeddings. The digest must cover everything that those embeddings depend on.
    """
    ids = as_tokens(tokens)
    block_size = check_int("block_size", block_size, 1, MAX_TOKENS)
    chain = Chain.start(block_size, len(ids), salt, lora, images)
    return chain.extend([], ids, len(ids) // block_size)


def as_tokens(tokens: Any) -> "array[int]":
    """Token ids from a list, an array or a tensor, as unsigned 32-bit integers."""
    if type(tokens) is not list:
        if isinstance(tokens, str | bytes | bytearray):
            raise TypeError(f"tokens must be a sequence of token ids, got {type(tokens).__name__}")
        if hasattr(tokens, "tolist"):
            check_length(prod(getattr(tokens, "shape", ())))
            tokens = tokens.tolist()
        elif isinstance(tokens, Sized):
            check_length(len(tokens))
        elif isinstance(tokens, Iterable):
            tokens = islice(tokens, MAX_TOKENS + 1)
    try:
        ids = array("I", tokens)
    except TypeError:
        raise TypeError(f"tokens must be a flat sequence of integers, got {tokens!r:.60}") from None
    except OverflowError:
        raise ValueError(f"tokens must lie between 0 and 2**32 - 1, got {tokens!r:.60}") from None
    check_length(len(ids))
    return ids


def check_length(num_tokens: int) -> None:
    if num_tokens > MAX_TOKENS:
        raise ValueError(f"a sequence may have at most {MAX_TOKENS:,} tokens, got {num_tokens:,}")


@dataclass(frozen=True)
class Chain:
    """What a request's keys depend on, apart from its tokens."""

    block_size: int
    root: bytes
    images: tuple[tuple[int, int, bytes], ...]  # start, stop, and what goes into the hash

    @classmethod
    def start(
        cls,
        block_size: int,
        num_tokens: int,
        salt: Label | None,
        lora: Lora | None,
        images: Iterable[Image],
    ) -> "Chain":
        root = _field("kvgrove block_size", block_size)
        if salt is not None:
            root += _field("salt", salt)
        if lora is not None:
            if not isinstance(lora, tuple | list) or len(lora) != 2:
                raise TypeError(
                    f"lora must be (name, version), since a name does not identify weights; "
                    f"got {lora!r:.60}"
                )
            root += _field("lora name", lora[0]) + _field("lora version", lora[1])
        if not isinstance(images, Iterable):
            raise TypeError(f"images must be a list of (digest, start, length), got {images!r:.60}")
        spans = sorted(_image(image, num_tokens) for image in images)
        return cls(block_size, sha256(root).digest(), tuple(spans))

    def cut(self, num_tokens: int) -> "Chain":
        """The chain of the first `num_tokens` tokens, and of plain tokens that follow them.

        Later images are gone. An image that is cut short is marked, or what follows would pass for
        the rest of it.
        """
        mark = _field("cut at", num_tokens)
        images = tuple(
            (start, min(stop, num_tokens), fields + mark if stop > num_tokens else fields)
            for start, stop, fields in self.images
            if start < num_tokens
        )
        return Chain(self.block_size, self.root, images)

    def extend(self, keys: list[bytes], tokens: "array[int]", num_blocks: int) -> list[bytes]:
        """Add to `keys` until it covers `num_blocks` blocks of `tokens`, and return it."""
        first, size = len(keys), self.block_size
        fresh = tokens[first * size : num_blocks * size]
        if sys.byteorder == "big":
            fresh.byteswap()
        data, step = fresh.tobytes(), size * fresh.itemsize
        blocks = [data[offset : offset + step] for offset in range(0, len(data), step)]
        for start, stop, fields in self.images:
            for block in range(max(start // size, first), min(-(-stop // size), num_blocks)):
                blocks[block - first] += fields
        key = keys[-1] if keys else self.root
        for content in blocks:
            key = sha256(key + content).digest()
            keys.append(key)
        return keys


def _image(image: Image, num_tokens: int) -> tuple[int, int, bytes]:
    if not isinstance(image, tuple | list) or len(image) != 3:
        raise TypeError(f"images must each be (digest, start, length), got {image!r:.60}")
    start = check_int("an image's start", image[1], 0, num_tokens - 1)
    length = check_int("an image's length", image[2], 1, num_tokens - start)
    fields = _field("image digest", image[0]) + _field("start", start) + _field("length", length)
    return start, start + length, fields


def _field(tag: str, value: Label) -> bytes:
    if isinstance(value, bytes):
        kind, data = "bytes", value
    elif isinstance(value, str):
        kind, data = "str", value.encode(errors="surrogatepass")
    elif isinstance(value, SupportsIndex):
        kind, data = "int", b"%d" % value.__index__()
    else:
        raise TypeError(f"{tag} must be a string, bytes or an integer, got {type(value).__name__}")
    return f"{tag}:{kind}:{len(data)}:".encode() + data
