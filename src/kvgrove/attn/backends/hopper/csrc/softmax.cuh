// Online softmax in base 2, over a thread's two rows.

// Good to a few float32 roundings, which `tanh.approx` is not.
__forceinline__ float tanh_exact(float x) {
  float square = x * x;
  float series = fmaf(square, 62.f / 2835, -17.f / 315);
  series = fmaf(fmaf(series, square, 2.f / 15), square, -1.f / 3);
  float far = fmaf(__fdividef(1.f, exp2_fast(x * (2 * LOG2_E)) + 1), -2.f, 1.f);
  return square < 0.0625f ? fmaf(series, square * x, x) : far;
}

// An iteration's P in 16 bits, laid out as the A operand of P V.
struct Probs {
  uint4 regs[4];
};

// An iteration's S, and for each of the thread's rows what makes it logits in base 2.
struct Logits {
  Acc& scores;
  float scales[2];
  bool sees_any[2];
};

// A row's `max` is set to lie RAISED below its largest logit, and stays until one is CEILING above
// it. So it seldom moves, and P keeps to the top of float16's range, where small weights survive.
constexpr int RAISED = 3, CEILING = 15;

struct RowStats {
  float max[2] = {LOWEST, LOWEST};
  float sum[2] = {};  // over this thread's columns, until it is reduced

  RowStats reduced() const { return {{max[0], max[1]}, {quad_sum(sum[0]), quad_sum(sum[1])}}; }
};

// Since the maximum seldom moves, P is first computed without looking for it. Only if the sums show
// that it may have to move is that done, and P computed again. Either way the bits are the same.
struct Softmax {
  RowStats stats;
  float pending[2];  // the sums of the P that is yet to be accepted
  float rescale[2];  // what `acc` was last multiplied by
  Acc acc[ACC_CHUNKS] = {};

  __forceinline__ void update(Probs& probs, const Logits& logits, bool raises) {
    if (raises) raise_max(logits);
    exponentiate(probs, logits);
    if (!raises && overshot()) raise_max(logits), exponentiate(probs, logits);
    accept();
  }

  __forceinline__ void raise_max(const Logits& logits) {
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      float maxima[2] = {logits.scores.at(row, 0), logits.scores.at(row, 1)};
#pragma unroll
      for (int i = 2; i < 16; ++i) maxima[i % 2] = fmaxf(maxima[i % 2], logits.scores.at(row, i));
      float found = quad_max(fmaxf(maxima[0], maxima[1])), scale = logits.scales[row];
      bool rises = logits.sees_any[row] && fmaf(found, scale, -stats.max[row]) > CEILING;
      float new_max = rises ? fmaf(found, scale, -RAISED) : stats.max[row];
      rescale[row] = exp2_fast(stats.max[row] - new_max);
      stats.max[row] = new_max, stats.sum[row] *= rescale[row];
    }
    rescale_acc();
  }

  // A row that sees nothing gets zeros, and so keeps every bit.
  __forceinline__ void exponentiate(Probs& probs, const Logits& logits) {
    auto two = [&](int row, int index) {
      float bias = logits.sees_any[row] ? -stats.max[row] : -INF;
      float x = exp2_fast(fmaf(logits.scores.at(row, index), logits.scales[row], bias));
      float y = exp2_fast(fmaf(logits.scores.at(row, index + 1), logits.scales[row], bias));
      pending[row] = index ? pending[row] + x + y : x + y;
      return pack<MMA_BFLOAT16>(x, y);
    };
#pragma unroll
    for (int i = 0; i < 16; i += 4)
      probs.regs[i / 4] = {two(0, i), two(1, i), two(0, i + 2), two(1, i + 2)};
  }

  bool overshot() const {
    return __any_sync(FULL_MASK, fmaxf(pending[0], pending[1]) > (1 << CEILING) / 2);
  }

  void accept() { stats.sum[0] += pending[0], stats.sum[1] += pending[1]; }

  __forceinline__ void rescale_acc() {
    if (WIDE && !__any_sync(FULL_MASK, rescale[0] != 1 || rescale[1] != 1)) return;
#pragma unroll
    for (int i = 0; i < 32 * ACC_CHUNKS; ++i) acc[i / 32].values[i % 32] *= rescale[i / 2 % 2];
  }

  __forceinline__ void fence() {
#pragma unroll
    for (int chunk = 0; chunk < ACC_CHUNKS; ++chunk) acc[chunk].fence();
  }

  bool is_finite(int row) {
    float zeros[4] = {};
#pragma unroll
    for (Acc& chunk : acc)
#pragma unroll
      for (int i = 0; i < 16; ++i) zeros[i % 4] = fmaf(chunk.at(row, i), 0.f, zeros[i % 4]);
    return zeros[0] + zeros[1] + zeros[2] + zeros[3] == 0;
  }
};

// In deterministic mode, the segments that have ended, merged as `merge.cuh` would merge them.
struct Folded {
  using Values = float4[2 * 4 * ACC_CHUNKS];
  Values& values;  // of a row that has any
  RowStats stats;
  bool has_any[2] = {};

  // A wide one has no room in registers. An index that the compiler cannot know, though it is 0,
  // keeps it in local memory, where only the rows that fold touch it.
  float4& at(int row, int i) {
    return values[(ACC_CHUNKS > 2 ? threadIdx.y : 0) + row * 4 * ACC_CHUNKS + i];
  }

  // Merges in a row of `state`, whose reduced stats are `ended`, and resets that row.
  __forceinline__ void take(Softmax& state, const RowStats& ended, int row) {
    float new_max = fmaxf(stats.max[row], ended.max[row]);
    float mine = exp2_fast(stats.max[row] - new_max), theirs = exp2_fast(ended.max[row] - new_max);
    auto add = [&](float sum, float term) { return fmaf(term, theirs, sum * mine); };
    stats.max[row] = new_max, stats.sum[row] = add(stats.sum[row], ended.sum[row]);
    state.stats.max[row] = LOWEST, state.stats.sum[row] = 0;
#pragma unroll
    for (int i = 0; i < 4 * ACC_CHUNKS; ++i) {
      float4 old = has_any[row] ? at(row, i) : float4{};
      auto next = [&](float sum, int j) {
        float &term = state.acc[i / 4].at(row, i % 4 * 4 + j), result = add(sum, term);
        return term = 0, result;
      };
      at(row, i) = {next(old.x, 0), next(old.y, 1), next(old.z, 2), next(old.w, 3)};
    }
    has_any[row] = true;
  }

  __forceinline__ void move_to(Softmax& state) {
    state.stats = stats;
#pragma unroll
    for (int i = 0; i < 8 * ACC_CHUNKS; ++i) {
      int row = i % 2, first = i / 2 % 4 * 4;
      auto [x, y, z, w] = has_any[row] ? at(row, i / 2) : float4{};
      Acc& to = state.acc[i / 8];
      to.at(row, first) = x, to.at(row, first + 1) = y;
      to.at(row, first + 2) = z, to.at(row, first + 3) = w;
    }
  }
};
