// Online softmax in base 2, as in `softmax.py`, over a thread's two rows.

constexpr float LN_2 = 0.6931471805599453f;
constexpr float LOG2_E = 1.4426950408889634f;
constexpr float LOWEST = -3.4028234663852886e38f;
#define INF __int_as_float(0x7f800000)

// Reductions over the four lanes that share a row.
inline float quad_max(float x) {
  x = fmaxf(x, __shfl_xor_sync(FULL_MASK, x, 1));
  return fmaxf(x, __shfl_xor_sync(FULL_MASK, x, 2));
}

inline float quad_sum(float x) {
  x += __shfl_xor_sync(FULL_MASK, x, 1);
  return x + __shfl_xor_sync(FULL_MASK, x, 2);
}

// Good to a few float32 roundings, which `tanh.approx` is not.
__forceinline__ float tanh_exact(float x) {
  float square = x * x;
  float series = fmaf(square, 62.f / 2835, -17.f / 315);
  series = fmaf(fmaf(series, square, 2.f / 15), square, -1.f / 3);
  float far = fmaf(__fdividef(1.f, exp2_fast(x * (2 * LOG2_E)) + 1), -2.f, 1.f);
  return square < 0.0625f ? fmaf(series, square * x, x) : far;
}

struct Softmax {
  float row_max[2] = {LOWEST, LOWEST};
  float row_sum[2] = {};  // over this thread's columns, until it is reduced
  float rescale[2];       // what `acc` has yet to be multiplied by
  Acc acc[ACC_CHUNKS] = {};

  // Makes scores into probs, in place. A row that sees none gets zeros, and keeps every bit.
  void update(Acc& scores, const bool (&sees_any)[2], float scale) {
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      float maxima[2] = {scores.at(row, 0), scores.at(row, 1)};
#pragma unroll
      for (int i = 2; i < 16; ++i) maxima[i % 2] = fmaxf(maxima[i % 2], scores.at(row, i));
      float new_max = fmaxf(row_max[row], quad_max(fmaxf(maxima[0], maxima[1])) * scale);
      if (!sees_any[row]) new_max = row_max[row];
      rescale[row] = exp2_fast(row_max[row] - new_max);
      row_max[row] = new_max;
    }
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      float bias = sees_any[row] ? -row_max[row] : -INF, sum = row_sum[row] * rescale[row];
#pragma unroll
      for (int i = 0; i < 16; ++i) {
        scores.at(row, i) = exp2_fast(fmaf(scores.at(row, i), scale, bias));
        sum += scores.at(row, i);
      }
      row_sum[row] = sum;
    }
  }

  void reduce_row_sums() { row_sum[0] = quad_sum(row_sum[0]), row_sum[1] = quad_sum(row_sum[1]); }

  // Late in a work item, most iterations raise no `row_max` in the whole warp.
  bool needs_rescale() const { return __any_sync(FULL_MASK, rescale[0] != 1 || rescale[1] != 1); }

  void rescale_acc() {
#pragma unroll
    for (Acc& chunk : acc)
#pragma unroll
      for (int i = 0; i < 32; ++i) chunk.at(i / 16, i % 16) *= rescale[i / 16];
  }

  // Merges in a row of another state, whose `row_sum` has been reduced, and resets that row.
  void merge_from(Softmax& other, int row) {
    float new_max = fmaxf(row_max[row], other.row_max[row]);
    float mine = exp2_fast(row_max[row] - new_max);
    float theirs = exp2_fast(other.row_max[row] - new_max);
    row_max[row] = new_max, row_sum[row] = fmaf(other.row_sum[row], theirs, row_sum[row] * mine);
    other.row_max[row] = LOWEST, other.row_sum[row] = 0;
#pragma unroll
    for (int i = 0; i < 16 * ACC_CHUNKS; ++i) {
      float &sum = acc[i / 16].at(row, i % 16), &term = other.acc[i / 16].at(row, i % 16);
      sum = fmaf(term, theirs, sum * mine), term = 0;
    }
  }

  void fence() {
#pragma unroll
    for (Acc& chunk : acc) chunk.fence();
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

// An iteration's P in 16 bits, laid out as the A operand of P V.
struct Probs {
  uint4 regs[4];

  void convert(const Acc& exact) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float* v = exact.values + 8 * i;
      regs[i] = {pack(v[0], v[1]), pack(v[2], v[3]), pack(v[4], v[5]), pack(v[6], v[7])};
    }
  }
};
