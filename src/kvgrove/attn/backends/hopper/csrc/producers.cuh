// The two producer warps. Each issues the TMA loads of one cache into the stages.

constexpr int TILE_FRAGMENTS = BLOCK_N / FRAGMENT_TOKENS;
// With more than 64 KB in flight from memory, some multiprocessors get ahead, and others end late.
constexpr int IN_FLIGHT =
    STAGE_CHUNKS < 4 * BOX_CHUNKS ? 8 * BOX_CHUNKS / STAGE_CHUNKS : 2;  // stages
constexpr int PREFETCH_ITERATIONS = 2;  // fetched into L2 while the previous kernel ends

// An iteration's page fragments: where its tokens lie in the caches.
struct PageFragments {
  Iteration iteration;
  int blocks[CHUNK / FRAGMENT_TOKENS];

  static PageFragments of(const WorkItem& item, int index) {
    PageFragments pages = {Iteration(item, index)};
#pragma unroll
    for (int f = 0; f < CHUNK / FRAGMENT_TOKENS; ++f)
      if (int tile = index * ITERATION_TILES + f / TILE_FRAGMENTS; tile < item.kv_tiles)
        pages.blocks[f] = __ldg(item.kv_entry(tile) + KV_TILE_BLOCKS + f % TILE_FRAGMENTS);
    return pages;
  }

  PageFragments from_lane(int lane) const {
    PageFragments theirs = {iteration.from_lane(lane)};
#pragma unroll
    for (int f = 0; f < CHUNK / FRAGMENT_TOKENS; ++f)
      theirs.blocks[f] = __shfl_sync(FULL_MASK, blocks[f], lane);
    return theirs;
  }

  // Calls `use` with each TMA box and its byte offset in the chunks. Block -1 reads as zeros.
  template <int CHUNKS, class Use>
  void for_each_box(Use use) const {
#pragma unroll
    for (int n = 0; n < CHUNK; n += FRAGMENT_TOKENS) {
      KvTile tile = iteration.tiles[n / BLOCK_N];
      int token = n % BLOCK_N, offset = u32(tile.position + token) % BLOCK_SIZE;
      bool live = tile.skip() < token + FRAGMENT_TOKENS && token < tile.tokens();
      TmaBox box = {0, offset, kv_head(), live ? blocks[n / FRAGMENT_TOKENS] : -1};
#pragma unroll
      for (int chunk = 0; chunk < CHUNKS; chunk += BOX_CHUNKS, box.column += BOX_CHUNKS * CHUNK)
        use(box, landing_chunk(chunk, CHUNKS) * CHUNK_BYTES + n * ROW_BYTES);
    }
  }
};

// Most keys are read once, and should not push Q, the plan and the code out of L2. But if all of a
// large query tile sees them, later work items are likely to.
inline bool is_read_again(const WorkItem& item, KvTile tile) {
  bool large = item.stop > 1 && item.stop * HEADS_PER_CTA > BLOCK_M / 2;
  return large && tile.first() == 0 && tile.last() >= item.stop;
}

// Each lane looks up one iteration, so the warp waits for the plan once in 32 iterations.
template <int CACHE, int FIRST, int CHUNKS>
inline void run_producer(const Arguments& a, const TensorMap& map) {
  Stage stage;
  bool started = false;
  bool streams = has_one_item(a);  // no later item will read a key again
  prefetch_tensormap(map);
  for_each_item(a, [&](const WorkItem& item) {
    for (int first = 0; first < item.iterations() || !started; first += 32) {
      PageFragments per_lane = PageFragments::of(item, first + threadIdx.x % 32);
      int count = min(item.iterations() - first, 32);
      if (!started) {
#pragma unroll 1
        for (int i = 0; i < min(count, PREFETCH_ITERATIONS); ++i)
          if (PageFragments pages = per_lane.from_lane(i); elect_one())
            pages.for_each_box<CHUNKS>([&](TmaBox box, int) { tma_prefetch(map, box); });
        griddep_wait();
        bar_sync(BAR_Q_FIRST, WARPGROUP_THREADS);
        started = true;
      }
#pragma unroll 1
      for (int i = 0; i < count; ++i, stage.advance()) {
        PageFragments pages = per_lane.from_lane(i);
        bool keep = !streams && is_read_again(item, pages.iteration.tiles[0]);
        u64 hint = keep ? EVICT_NORMAL : EVICT_FIRST;
        stage.wait_empty(CACHE);
        if (IN_FLIGHT < STAGES && !keep) stage.plus(-IN_FLIGHT).wait_landed(CACHE);
        if (!elect_one()) continue;
        stage.tma_done(CACHE).arrive_expect_tx((CHUNKS + BOX_CHUNKS - 1) / BOX_CHUNKS *
                                               CHUNK_BYTES);
        pages.for_each_box<CHUNKS>([&](TmaBox box, int offset) {
          tma_load(stage.chunk(FIRST) + offset, map, box, hint, stage.tma_done(CACHE));
        });
      }
    }
    return false;
  });
}
