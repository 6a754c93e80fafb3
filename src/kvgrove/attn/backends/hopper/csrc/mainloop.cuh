// A consumer warpgroup's mainloop: S = Q K^T, P = softmax(S), O += P V, for 64 rows of Q.
//
// A WIDE head's O is too much for one warpgroup. There both have the same rows and half of O's
// columns, and only one COMPUTES_P.

// Whether the registers have room for two S and two P, and the ring for the stages of both.
constexpr bool DOUBLE_BUFFERED = Q_IN_REGS && STAGES >= 4 && !DETERMINISTIC;
// Whether V's unused tokens are zeroed just before P V, while the next Q K^T runs. MLA's V is its K
// too, and deterministic mode has no registers to spare.
constexpr bool ZEROES_LATE = !LATENT && !DETERMINISTIC;

// What is to be done in up to 32 iterations, with a bit for each.
struct Lookahead {
  Iteration own;    // the one that this lane looks at
  u32 seen;         // by any of this warpgroup's rows
  u32 dense;        // seen whole by every query of the work item
  u32 paired;       // dense, in a run of pairs that is worth double buffering
  u32 scrubbed;     // may have a NaN in V that some query must not meet
  u32 early;        // scrubbed before their Q K^T
  u32 new_segment;  // if deterministic

  Lookahead(const WorkItem& item, KeyRange common, const Iteration& own, int warpgroup) : own(own) {
    auto ballot = [](bool bit) { return __ballot_sync(FULL_MASK, bit); };
    seen = ballot(own.is_seen(item.queries_of(warpgroup)));
    dense = ballot(common.covers(item, own));
    // With rows for only one warpgroup, memory is the limit.
    bool is_busy = item.has_rows_in(0) && item.has_rows_in(1);
    u32 pairs = DOUBLE_BUFFERED && is_busy ? dense & dense >> 1 & 0x55555555 : 0;
    pairs &= pairs >> 2, pairs &= pairs >> 4;  // where four pairs in a row start
    pairs |= pairs << 2, pairs |= pairs << 4;
    paired = pairs * 3;
    scrubbed = item.is_retry ? ~dense : ballot(own.is_ragged());
    early = ZEROES_LATE && !item.is_retry ? 0 : scrubbed;
    new_segment = DETERMINISTIC ? ballot(own.starts_segment()) : 0;
  }

  // Those whose Q K^T can be issued with the P V before. WIDE heads have too few stages for that.
  u32 chained() const { return WIDE ? 0 : seen & ~paired & ~early & ~new_segment; }
};

inline int trailing_ones(u32 bits) { return __clz(__brev(~bits)); }

template <bool COMPUTES_P>
struct Mainloop {
  const Arguments& a;
  const WorkItem& item;
  int warpgroup;
  Stage& stage;
  KeyRange keys[2];  // for each of the thread's two rows
  Queries q;
  Softmax state;
  Folded folded;

  static constexpr int FIRST_COLUMN = COMPUTES_P ? 0 : ACC_CHUNKS * CHUNK;
  static constexpr int FIRST_V_CHUNK = V_CHUNKS_AT + FIRST_COLUMN / CHUNK;

  // Runs the first so many iterations of `ahead`.
  __forceinline__ void run(int count, const Lookahead& ahead) {
    for (int i = 0, length; i < count; i += length) {
      bool seen = ahead.seen >> i & 1, scrubbed = ahead.early >> i & 1;
      if (scrubbed && (seen || item.is_retry)) {
        stage.wait_full(K), stage.wait_full(V);
        scrub(stage, ahead.own.from_lane(i), item.is_retry);
      }
      if (!seen) {
        stage.wait_full(K), stage.wait_full(V);
        stage.release(K, scrubbed), stage.release(V, scrubbed);
        length = 1;
      } else if (DOUBLE_BUFFERED && ahead.paired >> i & 1) {
        length = trailing_ones(ahead.paired >> i);
        if constexpr (DOUBLE_BUFFERED) run_pairs(length / 2);
      } else {
        length = 1 + trailing_ones(ahead.chained() >> i >> 1);
        run_chain(i, i + length, ahead);
      }
      stage.advance();
    }
  }

  // Any iterations, i:stop of `ahead`. The tensor cores and the softmax take turns.
  __forceinline__ void run_chain(int i, int stop, const Lookahead& ahead) {
    Acc scores;
    Probs probs;
    auto scrubbed = [&](int i) { return ahead.scrubbed >> i & 1; };
    auto wait_for_v = [&](Stage stage, int i) {
      stage.wait_full(V);
      if (ZEROES_LATE && scrubbed(i) && !item.is_retry) scrub(stage, ahead.own.from_lane(i), false);
    };
    auto find_mask = [&] {
      return ahead.dense >> i & 1
                 ? TileMask()
                 : TileMask(keys, first_m(warpgroup), ahead.own.from_lane(i), scrubbed(i));
    };

    TileMask mask = find_mask();
    if (ahead.new_segment >> i & 1) fold(mask.sees_any);
    stage.wait_full(K);
    if constexpr (LATENT) stage.wait_full(V);
    if constexpr (COMPUTES_P) issue_qk(scores, stage), finish(scores);
    if constexpr (!LATENT) stage.release(K, scrubbed(i));
    if constexpr (COMPUTES_P) state.update(probs, logits(scores, mask), true);
    if constexpr (WIDE) exchange_probs<COMPUTES_P>(probs, state);

    while (!WIDE && ++i < stop) {
      Stage before = stage;
      stage.advance();
      stage.wait_full(K);
      issue_qk(scores, stage);
      wait_for_v(before, i - 1);
      issue_pv(probs, before);
      TileMask mask = find_mask();
      finish(scores);
      stage.release(K), before.release(V, scrubbed(i - 1));
      state.update(probs, logits(scores, mask), false);
    }

    if constexpr (!LATENT) wait_for_v(stage, stop - 1);
    issue_pv(probs, stage);
    finish();
    if constexpr (LATENT) stage.release(K, scrubbed(stop - 1));
    stage.release(V, scrubbed(stop - 1));
  }

  // Dense iterations. Each one's softmax overlaps the next one's Q K^T and the last one's P V.
  __forceinline__ void run_pairs(int pairs) {
    Acc scores[2];
    Probs probs[2];
    bool k_is_full = false;  // tested a step early, to hide how long that takes
    auto step = [&](int now, bool has_last, bool has_next) {
      Stage last = stage.plus(-1), next = stage.plus(1);
      if (has_next) next.wait_full(K, k_is_full), issue_qk(scores[!now], next);
      if (has_last) issue_pv(probs[!now], last);
      // Not needed until the next step. But its branch keeps the exponentials behind the MMAs.
      stage.wait_full(V);
      k_is_full = stage.plus(2).is_full(K);
      Logits ready = logits(scores[now], TileMask());
      if (!has_last) state.raise_max(ready);
      state.exponentiate(probs[now], ready);
      bool overshot = state.overshot();
      if (overshot) __nanosleep(0);  // without a branch, ptxas would wait before the exponentials
      has_next ? finish(scores[!now]) : finish();
      if (has_next) next.release(K);
      if (has_last) last.release(V);
      if (has_last && overshot) state.raise_max(ready), state.exponentiate(probs[now], ready);
      state.accept();
      if (has_next) stage = next;
    };

    stage.wait_full(K);
    issue_qk(scores[0], stage);
    finish(scores[0]);
    stage.release(K);
    step(0, false, true);
    while (--pairs) step(1, true, true), step(0, true, true);
    step(1, true, false);
    issue_pv(probs[1], stage);
    finish();
    stage.release(V);
  }

  __forceinline__ void issue_qk(Acc& scores, Stage from) {
    SmemDescriptor q_desc(smem::q_chunks(first_m(warpgroup))), k_desc(from.chunk(0));
    wgmma_fence();
#pragma unroll
    for (int k = 0; k < 4 * QK_CHUNKS; ++k) {
      int bytes = k / 4 * CHUNK_BYTES + k % 4 * 32;
      if constexpr (Q_IN_REGS) wgmma(scores, q.regs[k], k_desc.plus(bytes), k > 0);
      else wgmma(scores, q_desc.plus(bytes), k_desc.plus(bytes), k > 0);
    }
    wgmma_commit();
  }

  __forceinline__ void issue_pv(const Probs& probs, Stage from) {
    SmemDescriptor v_desc(from.chunk(FIRST_V_CHUNK));
    state.fence();
    wgmma_fence();
#pragma unroll
    for (int k = 0; k < 4; ++k)
#pragma unroll
      for (int chunk = 0; chunk < ACC_CHUNKS; chunk += 2) {
        u64 b = v_desc.plus(chunk * CHUNK_BYTES + k * 16 * ROW_BYTES);
        if (chunk + 1 < ACC_CHUNKS) wgmma(state.acc[chunk], state.acc[chunk + 1], probs.regs[k], b);
        else wgmma<true>(state.acc[chunk], probs.regs[k], b, true);
      }
    wgmma_commit();
  }

  // Waits for all that was issued.
  template <class... Scores>
  __forceinline__ void finish(Scores&... scores) {
    wgmma_wait<0>();
    state.fence(), (scores.fence(), ...);
  }

  // Caps and masks S, in place.
  __forceinline__ Logits logits(Acc& scores, const TileMask& mask) const {
    if constexpr (CAPPED) {
      float inner[2] = {divide(q.scales[0], a.softcap), divide(q.scales[1], a.softcap)};
#pragma unroll
      for (int i = 0; i < 32; ++i)
        scores.at(i / 16, i % 16) = tanh_exact(scores.at(i / 16, i % 16) * inner[i / 16]);
    }
    if (mask.has_edge) mask.apply(scores);
    auto scale = [&](int row) { return (CAPPED ? a.softcap : q.scales[row]) * LOG2_E; };
    return {scores, {scale(0), scale(1)}, {mask.sees_any[0], mask.sees_any[1]}};
  }

  // Ends a segment for these rows.
  __forceinline__ void fold(const bool (&rows)[2]) {
    RowStats ended = state.stats.reduced();
    if constexpr (WIDE) exchange_row_stats<COMPUTES_P>(ended);
#pragma unroll
    for (int row = 0; row < 2; ++row)
      if (rows[row] && keys[row].stop > 0) folded.take(state, ended, row);
    __syncwarp();
  }

  __forceinline__ void scrub(Stage stage, const Iteration& iteration, bool is_retry) const {
    if (is_retry) move_nonfinite_to_k(stage);
    else zero_unused_v(iteration, stage.chunk(FIRST_V_CHUNK));
    fence_proxy_async();
    if (LATENT || is_retry) bar_sync(BAR_CONSUMERS, CONSUMER_THREADS);
    else bar_sync(BAR_WARPGROUP + warpgroup, WARPGROUP_THREADS);
  }
};
