// The groups of warps that do the arithmetic.
//
// Each has 64 lanes of its own, and skips the turns that none of their queries sees. MLA's sums are
// too wide for that. There both have the same lanes and half of the columns, and only one SCORES.

// With queries in registers, the scores' product reads half as much shared memory.
constexpr bool HOLDS_QUERIES = !DETERMINISTIC && KEY_CHUNKS + 2 * SUM_CHUNKS <= 6;
// Overlapping two turns holds two stages, so a third must be filling.
constexpr bool OVERLAPS = STAGES >= 3 && !LATENT;
// Left to themselves, both groups would multiply at once, and then both weigh.
constexpr bool ALTERNATES = !LATENT;

// One group at one job.
template <bool SCORES>
struct Consumer {
  const Arguments& a;
  const Job& job;
  int group;
  View views[2];
  Target targets[2];
  float scale;
  uint4 queries[HOLDS_QUERIES ? 4 * KEY_CHUNKS : 1];
  Sums scores;
  Weights weights;
  Softmax state;
  Softmax folded;  // if deterministic, the segments that have ended

  static int first_lane(int group) { return LATENT ? 0 : group * CHUNK; }

  static constexpr int FIRST_COLUMN = SCORES ? 0 : SUM_CHUNKS * CHUNK;
  static constexpr int FIRST_VALUES = LATENT ? FIRST_COLUMN / CHUNK : FIRST_CHUNKS;  // a chunk

  __forceinline__ void run(Stage& stage, QueryBuffer& buffer) {
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      Lane lane = job.lane(first_lane(group) + Sums::lane(row));
      if (lane.used) views[row] = View::of(job, lane.query), targets[row] = Target::of(job, lane);
    }
    Turn turns(job, threadIdx.x % 32);
    buffer.await_full();
    scale = a.scale * a.cache_scale(0, kv_head());
    if constexpr (HOLDS_QUERIES) load_queries(), buffer.release();

    for (int first = 0; first < job.turns(); first += 32) {
      Turn later(job, first + 32 + threadIdx.x % 32);
      walk(stage, turns, min(job.turns() - first, 32));
      turns = later;
    }

    if constexpr (!HOLDS_QUERIES) buffer.release();
    buffer.advance();
    if constexpr (DETERMINISTIC) fold({true, true}), state = folded;
    else state.total[0] = row_sum(state.total[0]), state.total[1] = row_sum(state.total[1]);
    if constexpr (LATENT) relay_totals<SCORES>(state);
  }

  // Each thread of a warp holds one of `turns`, so that one vote classes them all.
  __forceinline__ void walk(Stage& stage, const Turn& turns, int count) {
    u32 mine = __ballot_sync(ALL_THREADS, concerns(turns, group));
    u32 contended = ALTERNATES ? __ballot_sync(ALL_THREADS, concerns(turns, group ^ 1)) : 0;
    u32 ragged = __ballot_sync(ALL_THREADS, job.alone || turns.is_ragged());
    u32 fresh = DETERMINISTIC ? __ballot_sync(ALL_THREADS, turns.starts_segment()) : 0;
    u32 overlapped = OVERLAPS ? mine & ~ragged & ~fresh : 0;

    for (int i = 0; i < count; stage.release(ragged >> i & 1), ++i, stage.advance()) {
      stage.await_full();
      if (!(mine >> i & 1)) continue;
      if (ragged >> i & 1) hide_other_values(turns.of_thread(i), stage);
      if constexpr (SCORES) {
        in_order(contended >> i & 1, [&] { start_scores(stage); });
        Sight sight(views, turns.of_thread(i), ragged >> i & 1);
        await_products<0>();
        if (fresh >> i & 1) fold(sight.any);
        weigh(sight);
        weights.round(scores);
      }
      if constexpr (LATENT) relay_weights<SCORES>(weights, state);
      if (state.has_decayed()) state.apply_decay();

      // Through a run of turns, the last one's sums are made while this one is weighed.
      while (overlapped >> i & 2) {
        Stage last = stage;
        ++i, stage.advance();
        stage.await_full();
        in_order(contended >> i & 1, [&] { start_scores(stage), start_sums(last); });
        Sight sight(views, turns.of_thread(i), false);
        await_products<1>();
        weigh(sight);
        // The branch also keeps the assembler from moving the second wait up, before the weighing.
        if (state.has_decayed()) await_sums(), state.apply_decay();
        await_sums();
        last.release(ragged >> (i - 1) & 1);
        weights.round(scores);
      }
      start_sums(stage);
      await_sums();
    }
  }

  bool concerns(const Turn& turn, int group) const {
    int start = first_lane(group) / HEADS_PER_PROGRAM;
    int stop = (first_lane(group) + CHUNK - 1) / HEADS_PER_PROGRAM + 1;
    return turn.concerns(max(job.start, start), min(job.stop, stop));
  }

  template <class Start>
  void in_order(bool contended, Start start) const {
    if (contended) meet(TENSOR_CORES + group, CONSUMER_THREADS);
    start();
    if (contended) look_in(TENSOR_CORES + (group ^ 1), CONSUMER_THREADS);
  }

  void load_queries() {
    int row = threadIdx.x % GROUP_THREADS / 32 * 16 + threadIdx.x % 16,
        half = threadIdx.x % 32 / 16;
#pragma unroll
    for (int k = 0; k < 4 * KEY_CHUNKS; ++k)
      queries[k] = load_operand(shared::queries(first_lane(group)) + piece_at(row, 2 * k + half));
  }

  void start_scores(Stage stage) {
    Operand q(shared::queries(first_lane(group))), keys(stage.chunk(0));
    begin_products();
#pragma unroll
    for (int k = 0; k < 4 * KEY_CHUNKS; ++k) {
      int bytes = k / 4 * CHUNK_BYTES + k % 4 * 32;
      if constexpr (HOLDS_QUERIES) multiply(scores, queries[k], keys.plus(bytes), k > 0);
      else multiply(scores, q.plus(bytes), keys.plus(bytes), k > 0);
    }
    end_products();
  }

  __forceinline__ void weigh(const Sight& sight) {
    scores.pin();
    if constexpr (CAPPED) {
      float inner_scale = divide(scale, a.softcap);
#pragma unroll
      for (int i = 0; i < 32; ++i) scores.values[i] = tanh_exact(scores.values[i] * inner_scale);
    }
    if (sight.has_edge) sight.mask(scores);
    state.weigh(scores, sight.any, (CAPPED ? a.softcap : scale) * LOG2_E);
    scores.pin();
  }

  void start_sums(Stage stage) {
    Operand values(stage.chunk(FIRST_VALUES));
    state.pin();
    begin_products();
#pragma unroll
    for (int k = 0; k < 4; ++k)
#pragma unroll
      for (int chunk = 0; chunk < SUM_CHUNKS; ++chunk) {
        u64 b = values.plus(chunk * CHUNK_BYTES + k * 16 * ROW_BYTES);
        multiply<true>(state.sums[chunk], weights.parts[k], b, true);
      }
    end_products();
  }

  void await_sums() {
    await_products<0>();
    state.pin();
  }

  __forceinline__ void fold(const bool (&rows)[2]) {
#pragma unroll
    for (int row = 0; row < 2; ++row)
      if (float total = row_sum(state.total[row]); rows[row])
        state.total[row] = total, folded.absorb(state, row);
    __syncwarp();
  }

  // Zeroes the values that are not the turn's, or that a query that is alone does not see.
  // Each group does so before its own products. The other's zeros then change nothing.
  void hide_other_values(const Turn& turn, Stage stage) const {
    int me = threadIdx.x % GROUP_THREADS, token = me / 2;  // and half of its row
    Step step = turn.steps[0];
#pragma unroll
    for (int part = 1; part < TURN_STEPS; ++part)
      if (token >= BLOCK_N) step = turn.steps[part], token -= BLOCK_N;
    int2 kept =
        job.alone ? View::of(job, job.start).tokens(step) : int2{step.skip(), step.tokens()};
    u32 half_row = stage.chunk(FIRST_VALUES) + me * ROW_BYTES / 2;
#pragma unroll
    for (int i = 0; i < 4 * SUM_CHUNKS; ++i)
      if (token < kept.x || token >= kept.y)
        store_piece(half_row + i / 4 * CHUNK_BYTES + (i + token) % 4 * 16, {});
    publish_shared();
    if constexpr (LATENT) meet(BOTH_GROUPS, CONSUMER_THREADS);
    else meet(OWN_GROUP + group, GROUP_THREADS);
  }

  bool is_unfit() {
    bool unfit = false;
#pragma unroll
    for (int row = 0; row < 2; ++row) unfit |= targets[row].is_used() && !state.is_finite(row);
    if constexpr (LATENT) return meet_and_ask(BOTH_GROUPS, CONSUMER_THREADS, unfit);
    else return __any_sync(ALL_THREADS, unfit);
  }

  __forceinline__ void store() {
#pragma unroll
    for (int row = 0; row < 2; ++row) store_row<FIRST_COLUMN>(a, job, targets[row], state, row);
  }
};

// The output may be q itself, so a warp writes its results just once: when they are right.
template <bool SCORES>
__forceinline__ void consume(const Arguments& a, int group) {
  Stage stage;
  QueryBuffer buffer;
  if (ALTERNATES && group == 1) look_in(TENSOR_CORES, CONSUMER_THREADS);
  for_each_job(a, [&](const Job& job) {
    Consumer<SCORES> consumer = {a, job, group};
    consumer.run(stage, buffer);
    bool unfit = !job.alone && consumer.is_unfit();
    if (job.alone ? job.was_unfit : !unfit) consumer.store();
    return unfit;
  });
  if (ALTERNATES && group == 0) meet(TENSOR_CORES, CONSUMER_THREADS);
}
