// A consumer warpgroup's rows of Q, from where the loaders left them to the A operand of Q K^T.

// With Q in registers, Q K^T reads half as much shared memory.
constexpr bool Q_IN_REGS = QK_CHUNKS + 2 * ACC_CHUNKS * (DETERMINISTIC ? 2 : 1) <= 6;

struct Queries {
  uint4 regs[Q_IN_REGS ? 4 * QK_CHUNKS : 1];
  float scales[2];  // that make logits of the thread's two rows of S

  __forceinline__ void load(const Arguments& a, int warpgroup) {
    u32 chunks = smem::q_chunks(first_m(warpgroup));
    scales[0] = scales[1] = a.scale * a.cache_scale(K, kv_head());
    if constexpr (BFLOAT16 && !MMA_BFLOAT16) {
#pragma unroll
      for (int row = 0; row < 2; ++row) {
        scales[row] *= to_float16(chunks, Acc::m(row));
        if (scales[row] < LEAST_NORMAL) scales[row] = LEAST_NORMAL;  // 0 would undo the mask
      }
      fence_proxy_async();
      bar_sync(BAR_WARPGROUP + warpgroup, WARPGROUP_THREADS);
    }
    int row = threadIdx.x % WARPGROUP_THREADS / 32 * 16 + threadIdx.x % 16;
    int half = threadIdx.x % 32 / 16;
#pragma unroll
    for (int k = 0; Q_IN_REGS && k < 4 * QK_CHUNKS; ++k)
      regs[k] = ldmatrix_x4(chunks + swizzle(row, 2 * k + half));
  }

  // Four threads rewrite a row of bfloat16 as float16, and return the power of two that they took
  // out. Its largest value lands in [2^14, 2^15), so all down to 2^-31 of that stay exact.
  static float to_float16(u32 chunks, int row) {
    auto at = [&](int i) { return chunks + swizzle(row, 4 * i + threadIdx.x % 4); };
    float largest = 0;
#pragma unroll
    for (int i = 0; i < 2 * QK_CHUNKS; ++i) {
      auto [x, y, z, w] = ld_shared_v4(at(i));
      u32 most = __vmaxu2(__vmaxu2(x & 0x7fff7fff, y & 0x7fff7fff),
                          __vmaxu2(z & 0x7fff7fff, w & 0x7fff7fff));
      largest = fmaxf(largest, fmaxf(from_bfloat16(most), from_bfloat16(most >> 16)));
    }
    int excess = min(max(__float_as_int(quad_max(largest)) >> 23, 15), 254) - 127 - 14;
    float factor = __int_as_float(127 - excess << 23);
    auto scaled = [&](u32 two) {
      return pack<false>(from_bfloat16(two) * factor, from_bfloat16(two >> 16) * factor);
    };
#pragma unroll
    for (int i = 0; i < 2 * QK_CHUNKS; ++i) {
      auto [x, y, z, w] = ld_shared_v4(at(i));
      st_shared_v4(at(i), {scaled(x), scaled(y), scaled(z), scaled(w)});
    }
    return __int_as_float(127 + excess << 23);
  }
};
