// The kernels' one argument. Python reads its layout from here, and `launch.py` fills it by name.

struct Vectors {  // [tokens, q_heads, dim] of 16-bit values
  short* first;
  i64 token_stride, head_stride;

  short* at(int token, int head) const { return first + token * token_stride + head * head_stride; }
};

struct TensorMaps {
  TensorMap first, second;  // of K and V, or of MLA's latent and rotary parts
};

struct Arguments {
  TensorMaps maps;
  short* q_at;
  short* q_pe_at;
  short* out_at;
  float* lse;             // [tokens, q_heads], or null
  float* partials;        // [partials, PARTIAL_WIDTH]
  const void* sinks;      // [q_heads]
  const float* k_scales;  // of FP8 caches
  const float* v_scales;
  const int* plan;

  i64 q_token_stride, q_head_stride;
  i64 q_pe_token_stride, q_pe_head_stride;
  i64 out_token_stride, out_head_stride;
  int k_scale_stride, v_scale_stride;  // from head to head, or -1 if there is just a number
  float k_scale, v_scale;
  int queries_at, merges_at, sources_at, kv_tiles_at, merges, tokens;
  float scale, softcap;

  Vectors q() const { return {q_at, q_token_stride, q_head_stride}; }
  Vectors q_pe() const { return {q_pe_at, q_pe_token_stride, q_pe_head_stride}; }
  Vectors out() const { return {out_at, out_token_stride, out_head_stride}; }

  // What the contents of the first or the second cache are multiplied by.
  float cache_scale(int cache, int head) const {
    if (!FP8) return 1;
    if (cache == 0) return k_scale_stride < 0 ? k_scale : k_scales[head * k_scale_stride];
    return v_scale_stride < 0 ? v_scale : v_scales[head * v_scale_stride];
  }
};
static_assert(sizeof(Arguments) == ARGUMENT_BYTES);
