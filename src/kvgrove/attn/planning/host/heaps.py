"""Min-heaps in int64 arrays. Numba's `heapq` needs lists, and is slow to compile and to run."""

from kvgrove.runtime.numba_jit import Ints, numba_leaf, unsigned

_INDEX_BITS = 26  # no plan has more items


@numba_leaf
def pack_key(priority: int, index: int) -> int:
    """One key that sorts as the pair does."""
    return priority << _INDEX_BITS | index


@numba_leaf
def unpack_key(key: int) -> tuple[int, int]:
    return key >> _INDEX_BITS, key & (1 << _INDEX_BITS) - 1


@numba_leaf
def heapify(heap: Ints, size: int) -> None:
    for at in range(size // 2 - 1, -1, -1):
        sift_down(heap, size, at, heap[at])


@numba_leaf
def sift_down(heap: Ints, size: int, top: int, key: int) -> None:
    """Put `key` in place of `heap[top]`, and move it down within `heap[:size]`."""
    at = top
    while 2 * at + 1 < size:
        child = 2 * at + 1
        left, right = heap[unsigned(child)], heap[unsigned(min(child + 1, size - 1))]
        if key <= min(left, right):
            break
        heap[unsigned(at)] = min(left, right)
        at = child + (right < left)
    heap[at] = key
