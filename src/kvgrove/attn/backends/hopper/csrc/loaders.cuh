// The two loader warps. They gather each work item's Q, and upcast FP8 stages to 16 bits.

constexpr int LOADER_THREADS = 64;

// Four FP8 values as float16, which holds them exactly.
inline uint2 upcast(u32 four) {
  uint2 wide;
  asm("{ .reg .b16 low, high; mov.b32 {low, high}, %2; cvt.rn.f16x2." FP8_FORMAT
      "x2 %0, low; cvt.rn.f16x2." FP8_FORMAT "x2 %1, high; }"
      : "=r"(wide.x), "=r"(wide.y)
      : "r"(four));
  return wide;
}

// Loads q or q_pe. Each thread finds the addresses of a few rows, and eight threads copy each row.
template <int FIRST, int CHUNKS, int DIM>
struct QLoader {
  const short* rows[BLOCK_M / LOADER_THREADS];  // or null, for zeros

  QLoader(const Arguments& a, const Vectors& q, const WorkItem& item) {
#pragma unroll
    for (int i = 0; i < BLOCK_M / LOADER_THREADS; ++i) {
      QRow row = item.q_row(i * LOADER_THREADS + threadIdx.x % LOADER_THREADS);
      bool live = row.valid && item.query_field(row.query, QUERY_STOP) > 0;  // padding may be NaN
      int token = live ? item.query_field(row.query, QUERY_TOKEN) : a.tokens;
      rows[i] = token < a.tokens ? q.at(token, row.head) : nullptr;
#pragma unroll
      for (int column = 0; column < DIM; column += CHUNK)
        if (rows[i]) prefetch_l2(rows[i] + column);
    }
  }

  void issue(const Vectors& q) const {
    int vec = threadIdx.x % 8, first_row = threadIdx.x % LOADER_THREADS - vec;
#pragma unroll
    for (int i = 0; i < BLOCK_M / LOADER_THREADS; ++i)
#pragma unroll 4
      for (int row = 0; row < 8; ++row) {
        auto source = (const short*)__shfl_sync(FULL_MASK, u64(rows[i]), row, 8);
        u32 to = smem::q_chunks(i * LOADER_THREADS) + first_row * ROW_BYTES + swizzle(row, vec);
#pragma unroll
        for (int chunk = 0; chunk < CHUNKS; ++chunk) {
          bool valid = source && (DIM == CHUNKS * CHUNK || 8 * vec < DIM - chunk * CHUNK);
          const short* from = valid ? source + 8 * vec + chunk * CHUNK : q.first;
          cp_async(to + (FIRST + chunk) * CHUNK_BYTES, from, valid);
        }
      }
  }
};

// Upcasts one cache's part of a stage in place. Sixteen threads take each row of a TMA box.
template <int CHUNKS>
inline void upcast_cache(Stage stage, int cache, u32 chunks) {
  stage.wait_empty(cache);  // which the next wait implies, but racecheck cannot follow TMA
  stage.wait_landed(cache);
  constexpr int ROWS = LOADER_THREADS / 16, UNROLL = 8;
  int first_row = threadIdx.x % LOADER_THREADS / 16, vec = threadIdx.x % 16;
  auto offset = [&](int i, int vec) {
    return swizzle(first_row + i % 2 * ROWS, vec) + i / 2 * 2 * ROWS * ROW_BYTES;
  };
#pragma unroll
  for (int chunk = 0; chunk < CHUNKS; chunk += BOX_CHUNKS)
#pragma unroll
    for (int first = 0; first < CHUNK / ROWS; first += UNROLL) {
      u32 from = chunks + landing_chunk(chunk, CHUNKS) * CHUNK_BYTES + vec % 2 * 8;
      uint2 fp8[UNROLL];
#pragma unroll
      for (int i = 0; i < UNROLL; ++i) fp8[i] = ld_shared_v2(from + offset(first + i, vec / 2));
      __syncwarp();
#pragma unroll
      for (int i = 0; i < UNROLL; ++i)
        if (chunk + 1 < CHUNKS || vec < 8) {
          uint2 low = upcast(fp8[i].x), high = upcast(fp8[i].y);
          st_shared_v4(chunks + chunk * CHUNK_BYTES + offset(first + i, vec),
                       {low.x, low.y, high.x, high.y});
        }
    }
  fence_proxy_async();
  stage.full(cache).arrive();
}

inline void run_loader(const Arguments& a) {
  QBuffer q_buffer;
  Stage stage;
  bool started = false;
  for_each_item(a, [&](const WorkItem& item) {
    QLoader<0, FIRST_CHUNKS, K_DIM> q(a, a.q(), item);
    QLoader<FIRST_CHUNKS, SECOND_CHUNKS, PE_DIM> q_pe(a, a.q_pe(), item);
    if (!started) griddep_wait(), griddep_launch_dependents();
    q_buffer.wait_empty();
    q.issue(a.q());
    if constexpr (LATENT) q_pe.issue(a.q_pe());
    if (!started) bar_arrive(BAR_Q_FIRST, WARPGROUP_THREADS);  // or Q would queue behind K and V
    started = true;
    cp_async_wait_all();
    fence_proxy_async();
    q_buffer.full().arrive();
    q_buffer.advance();

    for (int i = 0; FP8 && i < item.iterations(); ++i, stage.advance()) {
      upcast_cache<FIRST_CHUNKS>(stage, K, stage.chunk(0));
      upcast_cache<SECOND_CHUNKS>(stage, V, stage.chunk(FIRST_CHUNKS));
    }
    return false;
  });
}
