// The kernels' one argument. Python reads its layout from here.

struct Arguments {
  TensorMap q, k, v, out, d_out;  // [T, heads, DIM]
  const int* links;               // [4, T], as in `layout.py`
  const float* sinks;             // [heads], or null
  float* lse;                     // [heads, lse_stride]
  float* delta;                   // like lse: `tree_dq` writes it, and `tree_dkv` reads it
  short* result;                  // [T, heads, DIM]: the output, or dQ
  float* dk;                      // [T, parts, DIM], as is dv
  float* dv;
  i64 lse_stride;
  int tokens, heads, group, parts;
  float scale;

  int link(int row, int token, int beyond = 0) const {
    return token < tokens ? __ldg(links + i64(row) * tokens + token) : beyond;
  }
};
static_assert(sizeof(Arguments) == ARGUMENT_BYTES);
