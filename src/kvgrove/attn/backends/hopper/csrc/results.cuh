// Writes a lane's result: to its slot, or to the output if it is final.

inline float load_sink(const Arguments& a, int head) {
  if constexpr (SINK_BITS == 32) return static_cast<const float*>(a.sinks)[head];
  u32 bits = static_cast<const unsigned short*>(a.sinks)[head];
  return SINKS_ARE_FLOAT16 ? from_float16(bits) : __uint_as_float(bits << 16);
}

// Returns what the sums are to be multiplied by. With no keys, the LSE is -inf or the sink.
inline float conclude(const Arguments& a, int token, int head, float peak, float total,
                      bool writes_lse) {
  float gain = a.cache_scale(1, head / GROUP);
  if constexpr (SINK_BITS > 0) {
    float sink = load_sink(a, head) * LOG2_E, top = fmaxf(peak, sink),
          decay = exp2_fast(peak - top);
    peak = top, total = fmaf(total, decay, exp2_fast(sink - top)), gain *= decay;
  }
  if (a.lse && writes_lse)
    a.lse[i64(token) * Q_HEADS + head] = total == 0 ? -INFINITE : (peak + log2f(total)) * LN_2;
  return total == 0 ? gain : divide(gain, total);
}

// A slot holds all heads' sums, then their peaks, then their totals.
struct Slot {
  float* at;

  Slot(const Arguments& a, int number) : at(a.partial + i64(number) * PARTIAL_WIDTH) {}

  float* sums(int head) const { return at + head * V_DIM; }
  float& peak(int head) const { return at[Q_HEADS * V_DIM + head]; }
  float& total(int head) const { return at[Q_HEADS * (V_DIM + 1) + head]; }
};

struct Target {
  int place = -1;  // a slot if the item has them, or else a token
  int head = 0;

  static Target of(const Job& job, Lane lane) {
    int slot = job.first_slot + lane.query;
    return {job.is_final ? job.field(lane.query, QUERY_TOKEN) : slot, lane.head};
  }

  bool is_used() const { return place >= 0; }
};

// Four threads that hold a 4 x 4 matrix by rows come to hold it by columns.
inline uint4 transpose(uint4 v) {
  auto trade = [](u32& low, u32& high, int distance) {
    bool upper = threadIdx.x & distance;
    u32 got = __shfl_xor_sync(ALL_THREADS, upper ? low : high, distance);
    low = upper ? got : low, high = upper ? high : got;
  };
  trade(v.x, v.y, 1), trade(v.z, v.w, 1), trade(v.x, v.z, 2), trade(v.y, v.w, 2);
  return v;
}

// The row's total must be that of all its columns.
template <int FIRST_COLUMN>
__forceinline__ void store_row(const Arguments& a, const Job& job, Target target, Softmax& state,
                               int row) {
  auto [place, head] = target;
  bool leads = FIRST_COLUMN == 0 && threadIdx.x % 4 == 0;
  auto sum = [&](int index) { return state.sums[index / 16].at(row, index % 16); };

  if (!job.is_final) {
    if (!target.is_used()) return;
    Slot slot(a, place);
    float* sums = slot.sums(head) + Sums::first_column();
#pragma unroll
    for (int i = 0; i < 16 * SUM_CHUNKS; i += 2)
      if (int column = FIRST_COLUMN + Sums::column(i); column < V_DIM)
        *reinterpret_cast<float2*>(sums + column) = {sum(i), sum(i + 1)};
    if (leads) slot.peak(head) = state.peak[row], slot.total(head) = state.total[row];
    return;
  }

  // A plan that only the GPU has seen may name tokens that q lacks.
  bool wanted = target.is_used() && place < a.tokens;
  if (!__any_sync(ALL_THREADS, wanted)) return;
  float gain = conclude(a, place, head, state.peak[row], state.total[row], leads && wanted);
  auto pair = [&](int i) { return pack(sum(i) * gain, sum(i + 1) * gain); };
  int mine = threadIdx.x % 4 * 8;
  short* out = a.out().at(place, head) + mine;
#pragma unroll
  for (int i = 0; i < 16 * SUM_CHUNKS; i += 8) {
    uint4 eight = transpose({pair(i), pair(i + 2), pair(i + 4), pair(i + 6)});
    if (int column = FIRST_COLUMN + Sums::column(i); wanted && mine < V_DIM - column)
      *reinterpret_cast<uint4*>(out + column) = eight;
  }
}
