// The epilogue: writes a row of O to the output if it is final, or else as a partial.

inline float load_sink(const Arguments& a, int head) {
  if constexpr (SINK_BITS == 32) return static_cast<const float*>(a.sinks)[head];
  u32 bits = static_cast<const unsigned short*>(a.sinks)[head];
  return SINKS_ARE_FLOAT16 ? from_float16(bits) : from_bfloat16(bits);
}

// Stores the LSE, and returns the factor that normalises `acc`. With no keys, the LSE is -inf or
// the sink.
inline float finalize(const Arguments& a, int token, int head, float row_max, float row_sum,
                      bool writes_lse) {
  float norm = a.cache_scale(V, head / GROUP);
  if constexpr (SINK_BITS > 0) {
    float sink = load_sink(a, head) * LOG2_E, new_max = fmaxf(row_max, sink);
    float rescale = exp2_fast(row_max - new_max);
    row_max = new_max, row_sum = fmaf(row_sum, rescale, exp2_fast(sink - new_max)), norm *= rescale;
  }
  if (a.lse && writes_lse)
    a.lse[i64(token) * Q_HEADS + head] = row_sum == 0 ? -INF : (row_max + log2f(row_sum)) * LN_2;
  return row_sum == 0 ? norm : divide(norm, row_sum);
}

// One query's unnormalised result: acc [Q_HEADS, V_DIM], row_max [Q_HEADS], row_sum [Q_HEADS].
struct Partial {
  float* at;

  Partial(const Arguments& a, int index) : at(a.partials + i64(index) * PARTIAL_WIDTH) {}

  float* acc(int head) const { return at + head * V_DIM; }
  float& row_max(int head) const { return at[Q_HEADS * V_DIM + head]; }
  float& row_sum(int head) const { return at[Q_HEADS * (V_DIM + 1) + head]; }
};

// Where a row's result goes: a token if the work item is final, or else a partial. Or -1.
inline int output_index(const WorkItem& item, QRow row) {
  if (!row.valid) return -1;
  return item.is_final ? item.query_field(row.query, QUERY_TOKEN) : item.first_partial + row.query;
}

// Transposes the 4 x 4 words that four lanes hold, so that each can store 16 bytes.
inline uint4 quad_transpose(uint4 v) {
  auto swap = [](u32& low, u32& high, int distance) {
    bool upper = threadIdx.x & distance;
    u32 got = __shfl_xor_sync(FULL_MASK, upper ? low : high, distance);
    low = upper ? got : low, high = upper ? high : got;
  };
  swap(v.x, v.y, 1), swap(v.z, v.w, 1), swap(v.x, v.z, 2), swap(v.y, v.w, 2);
  return v;
}

// The stats must have been reduced.
template <int FIRST_COLUMN>
__forceinline__ void store_row(const Arguments& a, const WorkItem& item, int index, int head,
                               Softmax& state, int row) {
  bool leader = FIRST_COLUMN == 0 && threadIdx.x % 4 == 0;
  auto acc = [&](int i) { return state.acc[i / 16].at(row, i % 16); };

  if (!item.is_final) {
    if (index < 0) return;
    Partial to(a, index);
    float* columns = to.acc(head) + Acc::first_column();
#pragma unroll
    for (int i = 0; i < 16 * ACC_CHUNKS; i += 2)
      if (int column = FIRST_COLUMN + Acc::column(i); column < V_DIM)
        *reinterpret_cast<float2*>(columns + column) = {acc(i), acc(i + 1)};
    if (leader) to.row_max(head) = state.stats.max[row], to.row_sum(head) = state.stats.sum[row];
    return;
  }

  // A plan that only the GPU has seen may name tokens that q lacks.
  bool valid = index >= 0 && index < a.tokens;
  if (!__any_sync(FULL_MASK, valid)) return;
  float norm =
      finalize(a, index, head, state.stats.max[row], state.stats.sum[row], leader && valid);
  auto pair = [&](int i) { return pack<BFLOAT16>(acc(i) * norm, acc(i + 1) * norm); };
  int first = threadIdx.x % 4 * 8;
  short* out = a.out().at(index, head) + first;
#pragma unroll
  for (int i = 0; i < 16 * ACC_CHUNKS; i += 8) {
    uint4 eight = quad_transpose({pair(i), pair(i + 2), pair(i + 4), pair(i + 6)});
    if (int column = FIRST_COLUMN + Acc::column(i); valid && first < V_DIM - column)
      *reinterpret_cast<uint4*>(out + column) = eight;
  }
}
