// The two warps that copy the caches into the stages, one cache each.

constexpr int STEP_SPANS = BLOCK_N / FRAGMENT_TOKENS;
constexpr int EARLY_TURNS = 2;  // that L2 fetches while the kernel before this one ends

// Where a turn's tokens lie in the caches.
struct Spans {
  Turn turn;
  int blocks[CHUNK / FRAGMENT_TOKENS];

  static Spans of(const Job& job, int index) {
    Spans spans = {Turn(job, index)};
#pragma unroll
    for (int span = 0; span < CHUNK / FRAGMENT_TOKENS; ++span)
      if (int step = index * TURN_STEPS + span / STEP_SPANS; step < job.steps)
        spans.blocks[span] = __ldg(job.words(step) + KV_TILE_BLOCKS + span % STEP_SPANS);
    return spans;
  }

  Spans of_thread(int thread) const {
    Spans theirs = {turn.of_thread(thread)};
#pragma unroll
    for (int span = 0; span < CHUNK / FRAGMENT_TOKENS; ++span)
      theirs.blocks[span] = __shfl_sync(ALL_THREADS, blocks[span], thread);
    return theirs;
  }

  // Calls `use` with each box, and its place in the chunks. Block -1 reads as zeros.
  template <int CHUNKS, class Use>
  void for_each_box(Use use) const {
#pragma unroll
    for (int row = 0; row < CHUNK; row += FRAGMENT_TOKENS) {
      Step step = turn.steps[row / BLOCK_N];
      int token = row % BLOCK_N, offset = u32(step.position + token) % BLOCK_SIZE;
      bool live = step.skip() < token + FRAGMENT_TOKENS && token < step.tokens();
      Box box = {0, offset, kv_head(), live ? blocks[row / FRAGMENT_TOKENS] : -1};
#pragma unroll
      for (int chunk = 0; chunk < CHUNKS; chunk += BOX_CHUNKS, box.column += BOX_CHUNKS * CHUNK)
        use(box, landing_chunk(chunk, CHUNKS) * CHUNK_BYTES + row * ROW_BYTES);
    }
  }
};

// Most keys are read once, and should not push the queries, the plan and the code out of L2. But
// if all of a large band sees them, other bands are likely to.
inline u64 eviction(const Job& job, Step step) {
  bool large = job.stop > 1 && job.stop * HEADS_PER_PROGRAM > BLOCK_M / 2;
  return large && step.first() == 0 && step.last() >= job.stop ? EVICT_IN_TURN : EVICT_FIRST;
}

// Each thread looks up a turn of its own, so the warp waits for the plan once in 32 turns.
template <int FIRST, int CHUNKS>
inline void produce_cache(const Arguments& a, const TensorMap& map) {
  Stage stage;
  bool started = false;
  prefetch(map);
  for_each_job(a, [&](const Job& job) {
    for (int first = 0; first < job.turns() || !started; first += 32) {
      Spans all = Spans::of(job, first + threadIdx.x % 32);
      int count = min(job.turns() - first, 32);
      if (!started) {
#pragma unroll 1
        for (int turn = 0; turn < min(count, EARLY_TURNS); ++turn)
          if (Spans spans = all.of_thread(turn); elected())
            spans.for_each_box<CHUNKS>([&](Box box, int) { prefetch(map, box); });
        await_inputs();
        meet(QUERIES_FIRST, GROUP_THREADS);
        started = true;
      }
#pragma unroll 1
      for (int turn = 0; turn < count; ++turn, stage.advance()) {
        Spans spans = all.of_thread(turn);
        u64 policy = eviction(job, spans.turn.steps[0]);
        stage.await_empty();
        if (!elected()) continue;
        stage.landed().arrive_expecting((CHUNKS + BOX_CHUNKS - 1) / BOX_CHUNKS * CHUNK_BYTES);
        spans.for_each_box<CHUNKS>([&](Box box, int place) {
          start_copy(stage.chunk(FIRST) + place, map, box, policy, stage.landed());
        });
      }
    }
    return false;
  });
}
