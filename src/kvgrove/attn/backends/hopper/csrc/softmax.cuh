// Online softmax in base 2, as in `softmax.py`, over a thread's two rows.

constexpr float LN_2 = 0.6931471805599453f;
constexpr float LOG2_E = 1.4426950408889634f;
constexpr float LOWEST = -3.4028234663852886e38f;
#define INFINITE __int_as_float(0x7f800000)

// Four threads share a row.
inline float row_max(float x) {
  x = fmaxf(x, __shfl_xor_sync(ALL_THREADS, x, 1));
  return fmaxf(x, __shfl_xor_sync(ALL_THREADS, x, 2));
}

inline float row_sum(float x) {
  x += __shfl_xor_sync(ALL_THREADS, x, 1);
  return x + __shfl_xor_sync(ALL_THREADS, x, 2);
}

// Good to a few float32 roundings, which the GPU's own instruction is not.
__forceinline__ float tanh_exact(float x) {
  float square = x * x;
  float series = fmaf(square, 62.f / 2835, -17.f / 315);
  series = fmaf(fmaf(series, square, 2.f / 15), square, -1.f / 3);
  float far = fmaf(__fdividef(1.f, exp2_fast(x * (2 * LOG2_E)) + 1), -2.f, 1.f);
  return square < 0.0625f ? fmaf(series, square * x, x) : far;
}

struct Softmax {
  float peak[2] = {LOWEST, LOWEST};
  float total[2] = {};  // of this thread's columns
  float decay[2];       // that the sums have yet to be multiplied by
  Sums sums[SUM_CHUNKS] = {};

  // Turns scores into weights. A row that does not see them gets zeros, and keeps every bit.
  void weigh(Sums& scores, const bool (&sees)[2], float scale) {
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      float top[2] = {scores.at(row, 0), scores.at(row, 1)};
#pragma unroll
      for (int i = 2; i < 16; ++i) top[i % 2] = fmaxf(top[i % 2], scores.at(row, i));
      float new_peak = fmaxf(peak[row], row_max(fmaxf(top[0], top[1])) * scale);
      if (!sees[row]) new_peak = peak[row];
      decay[row] = exp2_fast(peak[row] - new_peak);
      peak[row] = new_peak;
    }
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      float bias = sees[row] ? -peak[row] : -INFINITE, sum = total[row] * decay[row];
#pragma unroll
      for (int i = 0; i < 16; ++i) {
        scores.at(row, i) = exp2_fast(fmaf(scores.at(row, i), scale, bias));
        sum += scores.at(row, i);
      }
      total[row] = sum;
    }
  }

  // Late in a walk, most turns raise no peak in the whole warp.
  bool has_decayed() const { return __any_sync(ALL_THREADS, decay[0] != 1 || decay[1] != 1); }

  void apply_decay() {
#pragma unroll
    for (Sums& chunk : sums)
#pragma unroll
      for (int i = 0; i < 32; ++i) chunk.at(i / 16, i % 16) *= decay[i / 16];
  }

  // Takes in a row of another state, whose total is that of all its columns, and empties it.
  void absorb(Softmax& other, int row) {
    float top = fmaxf(peak[row], other.peak[row]);
    float mine = exp2_fast(peak[row] - top), theirs = exp2_fast(other.peak[row] - top);
    peak[row] = top, total[row] = fmaf(other.total[row], theirs, total[row] * mine);
    other.peak[row] = LOWEST, other.total[row] = 0;
#pragma unroll
    for (int i = 0; i < 16 * SUM_CHUNKS; ++i) {
      float &sum = sums[i / 16].at(row, i % 16), &more = other.sums[i / 16].at(row, i % 16);
      sum = fmaf(more, theirs, sum * mine), more = 0;
    }
  }

  void pin() {
#pragma unroll
    for (Sums& chunk : sums) chunk.pin();
  }

  bool is_finite(int row) {
    float zeros[4] = {};
#pragma unroll
    for (Sums& chunk : sums)
#pragma unroll
      for (int i = 0; i < 16; ++i) zeros[i % 4] = fmaf(chunk.at(row, i), 0.f, zeros[i % 4]);
    return zeros[0] + zeros[1] + zeros[2] + zeros[3] == 0;
  }
};

// A turn's weights, as the left operand of the product with its values.
struct Weights {
  uint4 parts[4];

  void round(const Sums& exact) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float* v = exact.values + 8 * i;
      parts[i] = {pack(v[0], v[1]), pack(v[2], v[3]), pack(v[4], v[5]), pack(v[6], v[7])};
    }
  }
};
