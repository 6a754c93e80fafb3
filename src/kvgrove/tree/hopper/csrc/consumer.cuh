// What the consumers of all three kernels share. A warpgroup has 64 of the block's tokens, which
// are the rows of every product. The columns are the tokens of a stage.

// 64 rows of 16-bit values, as wgmma's A operand.
using Weights = uint4[4];           // by a stage's tokens
using Vectors = uint4[4 * CHUNKS];  // by a head's channels

struct Consumer {
  const Arguments& a;
  Block block;
  int warpgroup;

  int token(int row) const { return block.first + warpgroup * CHUNK + Acc::m(row); }

  // The warpgroups issue their MMAs in turn, so that one exponentiates while the other multiplies.
  void take_turn() const { bar_sync(1 + warpgroup, CONSUMER_THREADS); }
  void pass_turn() const { bar_arrive(2 - warpgroup, CONSUMER_THREADS); }

  __forceinline__ void read(Vectors& to, int operand) const {
    int row = threadIdx.x % 128 / 32 * 16 + threadIdx.x % 16, half = threadIdx.x % 32 / 16;
#pragma unroll
    for (int k = 0; k < 4 * CHUNKS; ++k)
      to[k] = ldmatrix_x4(smem::own(operand, warpgroup) + swizzle(row, 2 * k + half));
  }

  // A bit for each of the thread's 16 columns in its first row, and then in its second.
  template <class Sees>
  __forceinline__ u32 mask(Tile tile, Sees sees) const {
    int rows[2] = {token(0), token(1)};
    u32 visible = 0;
#pragma unroll
    for (int i = 0; i < 32; ++i) {
      int column = tile.first + Acc::first_column() + Acc::column(i % 16);
      visible |= u32(sees(i / 16, rows[i / 16], column)) << i;
    }
    return visible;
  }

  __forceinline__ u32 mask_of_keys(Tile tile) const {
    return mask(tile, [&](int, int query, int key) {
      return key <= query & query < (key < tile.stop ? a.link(ENDS, key) : 0);
    });
  }

  // Calls `write` with the place, in a [T, heads, DIM] tensor, of each two neighbouring values.
  template <class Write>
  __forceinline__ void store(Acc (&acc)[CHUNKS], int heads, float2 scales, Write write) const {
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      if (token(row) >= a.tokens) continue;
      i64 first = (i64(token(row)) * heads + block.head) * DIM + Acc::first_column();
      float scale = row ? scales.y : scales.x;
#pragma unroll
      for (int i = 0; i < 16 * CHUNKS; i += 2)
        write(first + i / 16 * CHUNK + Acc::column(i % 16), acc[i / 16].at(row, i % 16) * scale,
              acc[i / 16].at(row, i % 16 + 1) * scale);
    }
  }

  __forceinline__ void store_result(Acc (&acc)[CHUNKS], float2 scales) const {
    store(acc, a.heads, scales,
          [&](i64 at, float x, float y) { *(u32*)(a.result + at) = pack<BFLOAT16>(x, y); });
  }
};

// result = rows @ columns.T, where `rows` are `Vectors` or an address in shared memory.
template <class Rows>
__forceinline__ void issue_product(Acc& result, const Rows& rows, u32 columns) {
  wgmma_fence();
#pragma unroll
  for (int k = 0; k < 4 * CHUNKS; ++k) {
    int bytes = k / 4 * CHUNK_BYTES + k % 4 * 32;
    u64 b = SmemDescriptor(columns).plus(bytes);
    if constexpr (sizeof(Rows) == sizeof(Vectors)) wgmma(result, rows[k], b, k > 0);
    else wgmma(result, SmemDescriptor(rows).plus(bytes), b, k > 0);
  }
  wgmma_commit();
}

__forceinline__ void fence(Acc (&acc)[CHUNKS]) {
#pragma unroll
  for (int chunk = 0; chunk < CHUNKS; ++chunk) acc[chunk].fence();
}

// acc += weights @ vectors. The caller commits it.
__forceinline__ void issue_sum(Acc (&acc)[CHUNKS], const Weights& weights, u32 vectors) {
  fence(acc);
  wgmma_fence();
#pragma unroll
  for (int k = 0; k < 4; ++k) {
    u64 b = SmemDescriptor(vectors).plus(k * 16 * ROW_BYTES);
    if constexpr (CHUNKS == 2) wgmma(acc[0], acc[CHUNKS - 1], weights[k], b);
    else wgmma<true>(acc[0], weights[k], b, true);
  }
}

__forceinline__ void hide(Acc& values, u32 visible, float hidden) {
#pragma unroll
  for (int i = 0; i < 32; ++i)
    if (!(visible >> i & 1)) values.at(i / 16, i % 16) = hidden;
}

__forceinline__ void narrow(Weights& to, Acc& from) {
  auto two = [&](int row, int i) { return pack<BFLOAT16>(from.at(row, i), from.at(row, i + 1)); };
#pragma unroll
  for (int i = 0; i < 16; i += 4) to[i / 4] = {two(0, i), two(1, i), two(0, i + 2), two(1, i + 2)};
}
