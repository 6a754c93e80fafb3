// The backward pass. Its two kernels differ in which tokens are the rows:
//
//                rows     columns   S        dP        summed
//     dQ         queries  keys      Q K^T    dO V^T    dS K
//     dK and dV  keys     queries   K Q^T    V dO^T    dS Q, and P dO

template <bool OWNS_KEYS>
struct Backward : Consumer {
  Acc scores, d_probs, acc[CHUNKS] = {}, dv[CHUNKS] = {};
  Weights d_scores, probs;  // of the last tile
  int ends[2];              // of the thread's two rows, if they are keys
  float lse[2], delta[2];   // and if they are queries; the LSE is in base 2
  Vectors own[2];           // Q and dO. For K and V the registers have no room.

  __forceinline__ void run() {
    if constexpr (OWNS_KEYS) read_keys();
    else read_queries();

    Stage stage;
    Tile tile = stage.wait();
    take_turn();
    multiply(scores, 0, stage), multiply(d_probs, 1, stage);
    pass_turn();
    differentiate(stage, tile);
    while (true) {
      Stage last = stage;
      ++stage.count;
      tile = stage.wait();
      take_turn();
      if (tile.first < 0) break;
      add_gradients(last);
      multiply(scores, 0, stage);
      wgmma_wait<1>();  // which frees the registers of the last tile
      multiply(d_probs, 1, stage);
      pass_turn();
      last.release();
      differentiate(stage, tile);
    }
    add_gradients({stage.count - 1});
    if (warpgroup == 0) pass_turn();
    wgmma_wait<0>(), fence(acc);
    if constexpr (OWNS_KEYS) fence(dv), store_part(a.dk, acc, a.scale), store_part(a.dv, dv, 1);
    else store_result(acc, {a.scale, a.scale});
  }

  __forceinline__ void read_keys() {
    ends[0] = a.link(ENDS, token(0)), ends[1] = a.link(ENDS, token(1));
    smem::own_full().wait(0);
  }

  // Also finds delta, which is O dot dO.
  __forceinline__ void read_queries() {
    i64 offset = block.head * a.lse_stride;
    lse[0] = a.lse[offset + token(0)] * LOG2_E, lse[1] = a.lse[offset + token(1)] * LOG2_E;
    smem::own_full().wait(0);
    Vectors out;
    read(own[0], 0), read(own[1], 1), read(out, 2);
    float sums[2] = {};
    auto widen = [](u32 bits) { return BFLOAT16 ? from_bfloat16(bits) : from_float16(bits); };
    auto add = [&](int row, u32 x, u32 y) {
      sums[row] = fmaf(widen(x), widen(y), fmaf(widen(x >> 16), widen(y >> 16), sums[row]));
    };
#pragma unroll
    for (int k = 0; k < 4 * CHUNKS; ++k) {
      uint4 o = out[k], d_o = own[1][k];
      add(0, o.x, d_o.x), add(1, o.y, d_o.y), add(0, o.z, d_o.z), add(1, o.w, d_o.w);
    }
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      delta[row] = quad_sum(sums[row]);
      if (threadIdx.x % 4 == 0) a.delta[offset + token(row)] = delta[row];
    }
  }

  __forceinline__ void multiply(Acc& result, int operand, Stage from) {
    u32 columns = from.operand(operand);
    if constexpr (OWNS_KEYS) issue_product(result, smem::own(operand, warpgroup), columns);
    else issue_product(result, own[operand], columns);
  }

  __forceinline__ void add_gradients(Stage from) {
    issue_sum(acc, d_scores, from.operand(0));
    if constexpr (OWNS_KEYS) issue_sum(dv, probs, from.operand(1));
    wgmma_commit();
  }

  // P, while dP is still running, and then dS = P (dP - delta).
  __forceinline__ void differentiate(Stage stage, Tile tile) {
    auto is_seen = [&](int row, int key, int query) { return key <= query & query < ends[row]; };
    u32 visible = !tile.stop ? 0 : OWNS_KEYS ? mask(tile, is_seen) : mask_of_keys(tile);
    wgmma_wait<1>(), scores.fence();
    float scale = a.scale * LOG2_E;
    for_each(stage.stats(0), [&](int row, int index, float of_column) {
      float base = OWNS_KEYS ? of_column * LOG2_E : lse[row];
      scores.at(row, index) = exp2_fast(fmaf(scores.at(row, index), scale, -base));
    });
    if (tile.stop) hide(scores, visible, 0);
    wgmma_wait<0>(), d_probs.fence();
    for_each(stage.stats(1), [&](int row, int index, float of_column) {
      float& value = d_probs.at(row, index);
      value = (value - (OWNS_KEYS ? of_column : delta[row])) * scores.at(row, index);
    });
    narrow(d_scores, d_probs);
    if constexpr (OWNS_KEYS) narrow(probs, scores);
  }

  // Visits the thread's values. If the columns are queries, each comes with one of their `stats`.
  template <class Visit>
  __forceinline__ static void for_each(u32 stats, Visit visit) {
#pragma unroll
    for (int index = 0; index < 16; index += 2) {
      u32 at = stats + 4 * (Acc::first_column() + Acc::column(index));
      uint2 both = OWNS_KEYS ? ld_shared_v2(at) : uint2{};
#pragma unroll
      for (int row = 0; row < 2; ++row)
        visit(row, index, __uint_as_float(both.x)), visit(row, index + 1, __uint_as_float(both.y));
    }
  }

  __forceinline__ void store_part(float* to, Acc (&from)[CHUNKS], float scale) const {
    store(from, a.parts, {scale, scale},
          [&](i64 at, float x, float y) { *(float2*)(to + at) = {x, y}; });
  }
};
