// Combines the partials of each split query, in their order, as Triton's `merge_partials` does.

constexpr int MERGE_WARPS = MERGE_THREADS / 32;
constexpr int HEAD_WARPS = (V_DIM + MERGE_COLUMNS - 1) / MERGE_COLUMNS;
constexpr int QUERY_WARPS = Q_HEADS * HEAD_WARPS;
static_assert(MERGE_COLUMNS == 4 * 32);

// A thread's four columns of one head of one query.
struct MergeState {
  int head, column;
  float row_max = LOWEST, row_sum = 0;
  float4 acc = {};

  explicit MergeState(u32 warp)
      : head(warp % QUERY_WARPS / HEAD_WARPS),
        column(warp % HEAD_WARPS * MERGE_COLUMNS + threadIdx.x % 32 * 4) {}

  // Each of the first COUNT lanes names a partial or -1, and computes its factors for the warp.
  template <int COUNT>
  void merge_from(const Arguments& a, int partial) {
    float4 terms[COUNT];
#pragma unroll
    for (int i = 0; i < COUNT; ++i) {
      int each = __shfl_sync(FULL_MASK, partial, i);
      const float* at = Partial(a, each).acc(head) + column;
      terms[i] = each >= 0 && column < V_DIM ? *reinterpret_cast<const float4*>(at) : float4{};
    }
    float lane_max = partial >= 0 ? Partial(a, partial).row_max(head) : -INF;
    float lane_sum = partial >= 0 ? Partial(a, partial).row_sum(head) : 0;

    float new_max = fmaxf(row_max, lane_max);  // an inclusive scan over the lanes
#pragma unroll
    for (int delta = 1; delta < COUNT; delta *= 2)
      new_max = fmaxf(new_max, __shfl_up_sync(FULL_MASK, new_max, delta));
    float old_max = __shfl_up_sync(FULL_MASK, new_max, 1);
    float lane_rescale = exp2_fast((threadIdx.x % 32 ? old_max : row_max) - new_max);
    float lane_factor = exp2_fast(lane_max - new_max);
    row_max = __shfl_sync(FULL_MASK, new_max, COUNT - 1);
#pragma unroll
    for (int i = 0; i < COUNT; ++i) {
      float rescale = __shfl_sync(FULL_MASK, lane_rescale, i);
      float factor = __shfl_sync(FULL_MASK, lane_factor, i);
      auto add = [&](float& sum, float term) { sum = fmaf(term, factor, sum * rescale); };
      add(row_sum, __shfl_sync(FULL_MASK, lane_sum, i));
      add(acc.x, terms[i].x), add(acc.y, terms[i].y);
      add(acc.z, terms[i].z), add(acc.w, terms[i].w);
    }
  }

  void store(const Arguments& a, int token) const {
    if (token >= a.tokens || column >= V_DIM) return;
    float norm = finalize(a, token, head, row_max, row_sum, column == 0);
    uint2 four = {pack<BFLOAT16>(acc.x * norm, acc.y * norm),
                  pack<BFLOAT16>(acc.z * norm, acc.w * norm)};
    *reinterpret_cast<uint2*>(a.out().at(token, head) + column) = four;
  }
};

// Loads UNROLL partials at a time. Also clears the outputs of q's tokens beyond the batch.
template <int UNROLL>
inline void merge(const Arguments& a) {
  griddep_launch_dependents();
  u32 first = blockIdx.x * MERGE_WARPS + threadIdx.x / 32, warps = gridDim.x * MERGE_WARPS;
  int lane = threadIdx.x % 32, batch_tokens = __ldg(a.plan + HEADER_TOKENS);

  for (u32 warp = first; warp / QUERY_WARPS < a.merges; warp += warps) {
    const int* entry = a.plan + a.merges_at + warp / QUERY_WARPS * MERGE_WIDTH;
    int token = __ldg(entry + MERGE_TOKEN), count = __ldg(entry + MERGE_COUNT);
    const int* sources = a.plan + a.sources_at + __ldg(entry + MERGE_FIRST);
    if (token < 0) break;
    MergeState state(warp);
    auto source = [&](int i) { return lane < UNROLL && i < count ? __ldg(sources + i) : -1; };
    int partial = source(lane);
    griddep_wait();
    for (int done = 0; done < count; done += UNROLL) {
      int next = source(done + UNROLL + lane);
      state.merge_from<UNROLL>(a, partial);
      partial = next;
    }
    state.store(a, token);
  }
  griddep_wait();
  for (i64 warp = first; batch_tokens + warp / QUERY_WARPS < a.tokens; warp += warps)
    MergeState(warp % QUERY_WARPS).store(a, batch_tokens + warp / QUERY_WARPS);
}
