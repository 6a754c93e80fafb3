// The two consumer warpgroups, which run the mainloop: S = Q K^T, P = softmax(S), O += P V.
//
// Each has 64 rows of Q, and skips the iterations that none of them sees. MLA's O is too wide for
// that. There both have the same rows and half of O's columns, and only one COMPUTES_P.

// With Q in registers, Q K^T reads half as much shared memory.
constexpr bool Q_IN_REGS = !DETERMINISTIC && QK_CHUNKS + 2 * ACC_CHUNKS <= 6;
// Overlapping one iteration's softmax with the last one's P V holds two stages, as a third fills.
constexpr bool INTRA_WG_OVERLAP = STAGES >= 3 && !LATENT;
// Left to themselves, both warpgroups would use the tensor cores at once, and then both idle them.
constexpr bool PINGPONG = !LATENT;

// One warpgroup's state for one work item.
template <bool COMPUTES_P>
struct Consumer {
  const Arguments& a;
  const WorkItem& item;
  int warpgroup;
  KeyRange keys[2];  // for each of the thread's two rows
  OutputRow outputs[2];
  float scale;
  uint4 q_regs[Q_IN_REGS ? 4 * QK_CHUNKS : 1];
  Acc scores;
  Probs probs;
  Softmax state;
  Softmax folded;  // if deterministic, the segments that have ended

  static int first_m(int warpgroup) { return LATENT ? 0 : warpgroup * CHUNK; }

  static constexpr int FIRST_COLUMN = COMPUTES_P ? 0 : ACC_CHUNKS * CHUNK;
  static constexpr int FIRST_V_CHUNK = LATENT ? FIRST_COLUMN / CHUNK : FIRST_CHUNKS;

  __forceinline__ void run(Stage& stage, QBuffer& q_buffer) {
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      QRow q = item.q_row(first_m(warpgroup) + Acc::m(row));
      if (q.valid) keys[row] = KeyRange::of(item, q.query), outputs[row] = OutputRow::of(item, q);
    }
    Iteration per_lane(item, threadIdx.x % 32);
    q_buffer.wait_full();
    scale = a.scale * a.cache_scale(0, kv_head());
    if constexpr (Q_IN_REGS) load_q(), q_buffer.release();

    for (int first = 0; first < item.iterations(); first += 32) {
      Iteration next(item, first + 32 + threadIdx.x % 32);
      mainloop(stage, per_lane, min(item.iterations() - first, 32));
      per_lane = next;
    }

    if constexpr (!Q_IN_REGS) q_buffer.release();
    q_buffer.advance();
    if constexpr (DETERMINISTIC) fold({true, true}), state = folded;
    else state.reduce_row_sums();
    if constexpr (LATENT) exchange_row_stats<COMPUTES_P>(state);
  }

  // Runs up to 32 iterations. Each lane holds one, so a ballot gives a bit for each.
  __forceinline__ void mainloop(Stage& stage, const Iteration& per_lane, int count) {
    u32 seen = __ballot_sync(FULL_MASK, is_seen(per_lane, warpgroup));
    u32 contended = PINGPONG ? __ballot_sync(FULL_MASK, is_seen(per_lane, warpgroup ^ 1)) : 0;
    u32 ragged = __ballot_sync(FULL_MASK, item.is_retry || per_lane.is_ragged());
    u32 new_segment = DETERMINISTIC ? __ballot_sync(FULL_MASK, per_lane.starts_segment()) : 0;
    u32 overlapped = INTRA_WG_OVERLAP ? seen & ~ragged & ~new_segment : 0;

    for (int i = 0; i < count; stage.release(ragged >> i & 1), ++i, stage.advance()) {
      stage.wait_full();
      if (!(seen >> i & 1)) continue;
      if (ragged >> i & 1) zero_masked_v(per_lane.from_lane(i), stage);
      if constexpr (COMPUTES_P) {
        pingpong(contended >> i & 1, [&] { issue_qk(stage); });
        TileMask mask(keys, per_lane.from_lane(i), ragged >> i & 1);
        wgmma_wait<0>();
        if (new_segment >> i & 1) fold(mask.sees_any);
        softmax(mask);
        probs.convert(scores);
      }
      if constexpr (LATENT) exchange_probs<COMPUTES_P>(probs, state);
      if (state.needs_rescale()) state.rescale_acc();

      // While the next iteration allows it, its softmax overlaps the P V of the one before.
      while (overlapped >> i & 2) {
        Stage previous = stage;
        ++i, stage.advance();
        stage.wait_full();
        pingpong(contended >> i & 1, [&] { issue_qk(stage), issue_pv(previous); });
        TileMask mask(keys, per_lane.from_lane(i), false);
        wgmma_wait<1>();
        softmax(mask);
        // The branch also keeps ptxas from hoisting the second wait above the softmax.
        if (state.needs_rescale()) wait_pv(), state.rescale_acc();
        wait_pv();
        previous.release(ragged >> (i - 1) & 1);
        probs.convert(scores);
      }
      issue_pv(stage);
      wait_pv();
    }
  }

  bool is_seen(const Iteration& iteration, int warpgroup) const {
    int start = first_m(warpgroup) / HEADS_PER_CTA;
    int stop = (first_m(warpgroup) + CHUNK - 1) / HEADS_PER_CTA + 1;
    return iteration.is_seen(max(item.start, start), min(item.stop, stop));
  }

  template <class Issue>
  void pingpong(bool contended, Issue issue) const {
    if (contended) bar_sync(BAR_PINGPONG + warpgroup, CONSUMER_THREADS);
    issue();
    if (contended) bar_arrive(BAR_PINGPONG + (warpgroup ^ 1), CONSUMER_THREADS);
  }

  void load_q() {
    int row = threadIdx.x % WARPGROUP_THREADS / 32 * 16 + threadIdx.x % 16;
    int half = threadIdx.x % 32 / 16;
#pragma unroll
    for (int k = 0; k < 4 * QK_CHUNKS; ++k)
      q_regs[k] = ldmatrix_x4(smem::q_chunks(first_m(warpgroup)) + swizzle(row, 2 * k + half));
  }

  void issue_qk(Stage stage) {
    SmemDescriptor q_desc(smem::q_chunks(first_m(warpgroup))), k_desc(stage.chunk(0));
    wgmma_fence();
#pragma unroll
    for (int k = 0; k < 4 * QK_CHUNKS; ++k) {
      int bytes = k / 4 * CHUNK_BYTES + k % 4 * 32;
      if constexpr (Q_IN_REGS) wgmma(scores, q_regs[k], k_desc.plus(bytes), k > 0);
      else wgmma(scores, q_desc.plus(bytes), k_desc.plus(bytes), k > 0);
    }
    wgmma_commit();
  }

  __forceinline__ void softmax(const TileMask& mask) {
    scores.fence();
    if constexpr (CAPPED) {
      float inner_scale = divide(scale, a.softcap);
#pragma unroll
      for (int i = 0; i < 32; ++i) scores.values[i] = tanh_exact(scores.values[i] * inner_scale);
    }
    if (mask.has_edge) mask.apply(scores);
    state.update(scores, mask.sees_any, (CAPPED ? a.softcap : scale) * LOG2_E);
    scores.fence();
  }

  void issue_pv(Stage stage) {
    SmemDescriptor v_desc(stage.chunk(FIRST_V_CHUNK));
    state.fence();
    wgmma_fence();
#pragma unroll
    for (int k = 0; k < 4; ++k)
#pragma unroll
      for (int chunk = 0; chunk < ACC_CHUNKS; ++chunk) {
        u64 b = v_desc.plus(chunk * CHUNK_BYTES + k * 16 * ROW_BYTES);
        wgmma<true>(state.acc[chunk], probs.regs[k], b, true);
      }
    wgmma_commit();
  }

  void wait_pv() {
    wgmma_wait<0>();
    state.fence();
  }

  // Ends a segment for these rows.
  __forceinline__ void fold(const bool (&rows)[2]) {
#pragma unroll
    for (int row = 0; row < 2; ++row)
      if (float sum = quad_sum(state.row_sum[row]); rows[row])
        state.row_sum[row] = sum, folded.merge_from(state, row);
    __syncwarp();
  }

  // Zeroes V, which may be NaN, outside skip:tokens, or on a retry outside the query's keys.
  // Each warpgroup does so before its own wgmmas. The other's zeros then change nothing.
  void zero_masked_v(const Iteration& iteration, Stage stage) const {
    int thread = threadIdx.x % WARPGROUP_THREADS, token = thread / 2;  // two threads to a token
    KvTile tile = iteration.tiles[0];
#pragma unroll
    for (int t = 1; t < ITERATION_TILES; ++t)
      if (token >= BLOCK_N) tile = iteration.tiles[t], token -= BLOCK_N;
    int2 kept = item.is_retry ? KeyRange::of(item, item.start).in_tile(tile)
                              : int2{tile.skip(), tile.tokens()};
    u32 half_row = stage.chunk(FIRST_V_CHUNK) + thread * ROW_BYTES / 2;
#pragma unroll
    for (int i = 0; i < 4 * ACC_CHUNKS; ++i)
      if (token < kept.x || token >= kept.y)
        st_shared_v4(half_row + i / 4 * CHUNK_BYTES + (i + token) % 4 * 16, {});
    fence_proxy_async();
    if constexpr (LATENT) bar_sync(BAR_CONSUMERS, CONSUMER_THREADS);
    else bar_sync(BAR_WARPGROUP + warpgroup, WARPGROUP_THREADS);
  }

  bool any_nonfinite() {
    bool any = false;
#pragma unroll
    for (int row = 0; row < 2; ++row) any |= outputs[row].is_valid() && !state.is_finite(row);
    if constexpr (LATENT) return bar_sync_or(BAR_CONSUMERS, CONSUMER_THREADS, any);
    else return __any_sync(FULL_MASK, any);
  }

  __forceinline__ void store() {
#pragma unroll
    for (int row = 0; row < 2; ++row) store_row<FIRST_COLUMN>(a, item, outputs[row], state, row);
  }
};

// The output may be q itself, so a warp writes its results just once: when they are right.
template <bool COMPUTES_P>
__forceinline__ void run_consumer(const Arguments& a, int warpgroup) {
  Stage stage;
  QBuffer q_buffer;
  if (PINGPONG && warpgroup == 1) bar_arrive(BAR_PINGPONG, CONSUMER_THREADS);
  for_each_item(a, [&](const WorkItem& item) {
    Consumer<COMPUTES_P> consumer = {a, item, warpgroup};
    consumer.run(stage, q_buffer);
    bool nonfinite = !item.is_retry && consumer.any_nonfinite();
    if (item.is_retry ? item.was_nonfinite : !nonfinite) consumer.store();
    return nonfinite;
  });
  if (PINGPONG && warpgroup == 0) bar_sync(BAR_PINGPONG, CONSUMER_THREADS);
}
