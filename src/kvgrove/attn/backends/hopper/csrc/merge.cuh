// Combines the slots of each split query, in their order, as `merge_partials` does.

constexpr int MERGE_WARPS = MERGE_THREADS / 32;
constexpr int HEAD_WARPS = (V_DIM + MERGE_COLUMNS - 1) / MERGE_COLUMNS;
constexpr int QUERY_WARPS = Q_HEADS * HEAD_WARPS;
static_assert(MERGE_COLUMNS == 4 * 32);

// A thread's four columns of one head of one query.
struct Merger {
  int head, column;
  float peak = LOWEST, total = 0;
  float4 sums = {};

  explicit Merger(u32 warp)
      : head(warp % QUERY_WARPS / HEAD_WARPS),
        column(warp % HEAD_WARPS * MERGE_COLUMNS + threadIdx.x % 32 * 4) {}

  // Each of the first threads brings one slot or -1, and works out its weight for all.
  template <int COUNT>
  void absorb(const Arguments& a, int slot) {
    float4 more[COUNT];
#pragma unroll
    for (int i = 0; i < COUNT; ++i) {
      int each = __shfl_sync(ALL_THREADS, slot, i);
      const float* at = Slot(a, each).sums(head) + column;
      more[i] = each >= 0 && column < V_DIM ? *reinterpret_cast<const float4*>(at) : float4{};
    }
    float its_peak = slot >= 0 ? Slot(a, slot).peak(head) : -INFINITE;
    float its_total = slot >= 0 ? Slot(a, slot).total(head) : 0;

    float top = fmaxf(peak, its_peak);  // up to and with this thread's slot
#pragma unroll
    for (int far = 1; far < COUNT; far *= 2)
      top = fmaxf(top, __shfl_up_sync(ALL_THREADS, top, far));
    float before = __shfl_up_sync(ALL_THREADS, top, 1);
    float its_decay = exp2_fast((threadIdx.x % 32 ? before : peak) - top);
    float its_weight = exp2_fast(its_peak - top);
    peak = __shfl_sync(ALL_THREADS, top, COUNT - 1);
#pragma unroll
    for (int i = 0; i < COUNT; ++i) {
      float decay = __shfl_sync(ALL_THREADS, its_decay, i);
      float weight = __shfl_sync(ALL_THREADS, its_weight, i);
      auto add = [&](float& sum, float term) { sum = fmaf(term, weight, sum * decay); };
      add(total, __shfl_sync(ALL_THREADS, its_total, i));
      add(sums.x, more[i].x), add(sums.y, more[i].y), add(sums.z, more[i].z),
          add(sums.w, more[i].w);
    }
  }

  void finish(const Arguments& a, int token) const {
    if (token >= a.tokens || column >= V_DIM) return;
    float gain = conclude(a, token, head, peak, total, column == 0);
    *reinterpret_cast<uint2*>(a.out().at(token, head) + column) = {
        pack(sums.x * gain, sums.y * gain), pack(sums.z * gain, sums.w * gain)};
  }
};

// Also clears the outputs of tokens that q has and the batch has not.
template <int AT_ONCE>
inline void merge(const Arguments& a) {
  let_next_kernel_start();
  u32 first = blockIdx.x * MERGE_WARPS + threadIdx.x / 32, warps = gridDim.x * MERGE_WARPS;
  int me = threadIdx.x % 32, batch_tokens = __ldg(a.plan + HEADER_TOKENS);

  for (u32 warp = first; warp / QUERY_WARPS < a.merges; warp += warps) {
    const int* entry = a.plan + a.merges_at + warp / QUERY_WARPS * MERGE_WIDTH;
    int token = __ldg(entry + MERGE_TOKEN), count = __ldg(entry + MERGE_COUNT);
    const int* sources = a.plan + a.sources_at + __ldg(entry + MERGE_FIRST);
    if (token < 0) break;
    Merger merger(warp);
    auto source = [&](int index) {
      return me < AT_ONCE && index < count ? __ldg(sources + index) : -1;
    };
    int slot = source(me);
    await_inputs();
    for (int done = 0; done < count; done += AT_ONCE) {
      int next = source(done + AT_ONCE + me);
      merger.absorb<AT_ONCE>(a, slot);
      slot = next;
    }
    merger.finish(a, token);
  }
  await_inputs();
  for (i64 warp = first; batch_tokens + warp / QUERY_WARPS < a.tokens; warp += warps)
    Merger(warp % QUERY_WARPS).finish(a, batch_tokens + warp / QUERY_WARPS);
}
