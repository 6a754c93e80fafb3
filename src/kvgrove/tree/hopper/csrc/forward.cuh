// The forward pass: S = Q K^T, P = softmax(S), O += P V. A tile's softmax overlaps the last P V.

struct Forward : Consumer {
  // A row's maximum stays until a logit is this far above it, so that O is seldom rescaled.
  static constexpr float SLACK = 6;

  Vectors q;
  Weights probs;
  Acc scores, acc[CHUNKS] = {};
  float max[2] = {LOWEST, LOWEST}, sum[2] = {};  // in base 2; over the thread's own columns
  float rescale[2];

  __forceinline__ void run() {
    smem::own_full().wait(0);
    read(q, 0);

    Stage stage;
    Tile tile = stage.wait();
    take_turn();
    issue_product(scores, q, stage.operand(0));
    pass_turn();
    softmax<0>(tile);
    narrow(probs, scores);
    while (true) {
      Stage last = stage;
      ++stage.count;
      tile = stage.wait();
      take_turn();
      if (tile.first < 0) break;
      issue_product(scores, q, stage.operand(0));
      issue_sum(acc, probs, last.operand(1)), wgmma_commit();
      pass_turn();
      bool moved = softmax<1>(tile);
      // Never true, but without a branch ptxas would move the wait above the exponentials.
      if (__any_sync(FULL_MASK, sum[0] + sum[1] < 0)) __nanosleep(0);
      wgmma_wait<0>(), fence(acc);
      last.release();
      if (moved) {
#pragma unroll
        for (int i = 0; i < 32 * CHUNKS; ++i) acc[i / 32].values[i % 32] *= rescale[i / 2 % 2];
      }
      narrow(probs, scores);
    }
    issue_sum(acc, probs, Stage{stage.count - 1}.operand(1)), wgmma_commit();
    if (warpgroup == 0) pass_turn();
    float2 scales{finish(0), finish(1)};
    wgmma_wait<0>(), fence(acc);
    store_result(acc, scales);
  }

  // Turns S into P, once only so many commits are PENDING. Returns whether a maximum has moved.
  template <int PENDING>
  __forceinline__ bool softmax(Tile tile) {
    u32 visible = tile.stop ? mask_of_keys(tile) : 0;
    wgmma_wait<PENDING>(), scores.fence();
    if (tile.stop) hide(scores, visible, -INF);
    float scale = a.scale * LOG2_E, found[2];
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      float halves[2] = {scores.at(row, 0), scores.at(row, 1)};
#pragma unroll
      for (int i = 2; i < 16; ++i) halves[i % 2] = fmaxf(halves[i % 2], scores.at(row, i));
      found[row] = fmaxf(halves[0], halves[1]) * scale;
    }
    bool moved = __any_sync(FULL_MASK, found[0] > max[0] + SLACK | found[1] > max[1] + SLACK);
    if (moved) {
#pragma unroll
      for (int row = 0; row < 2; ++row) {
        float new_max = fmaxf(max[row], quad_max(found[row]));
        rescale[row] = exp2_fast(max[row] - new_max);
        max[row] = new_max, sum[row] *= rescale[row];
      }
    }
#pragma unroll
    for (int i = 0; i < 32; ++i) {
      int row = i / 2 % 2;
      sum[row] += scores.values[i] = exp2_fast(fmaf(scores.values[i], scale, -max[row]));
    }
    return moved;
  }

  // Writes a row's LSE, and returns what its O is to be multiplied by.
  __forceinline__ float finish(int row) const {
    float sink = a.sinks ? a.sinks[block.head] * LOG2_E : LOWEST, top = fmaxf(max[row], sink);
    float share = exp2_fast(max[row] - top);
    float total = fmaf(quad_sum(sum[row]), share, exp2_fast(sink - top));
    if (threadIdx.x % 4 == 0 && token(row) < a.tokens)
      a.lse[block.head * a.lse_stride + token(row)] = (top + __log2f(total)) * LN_2;
    return divide(share, total);
  }
};
