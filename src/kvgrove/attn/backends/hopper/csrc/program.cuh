// What all the warps of a program agree on: its arguments and its shared memory.

struct Vectors {  // [tokens, q_heads, dim] of 16-bit values
  short* first;
  i64 token_stride, head_stride;

  short* at(int token, int head) const { return first + token * token_stride + head * head_stride; }
};

struct Arguments {      // `launch.py` packs these
  TensorMap caches[2];  // K and V, or MLA's latent and rotary parts
  short *q_at, *q_pe_at, *out_at;
  float* lse;                     // [tokens, q_heads], or null
  float* partial;                 // [slots, PARTIAL_WIDTH]
  const void* sinks;              // [q_heads]
  const float* scale_tensors[2];  // of FP8 caches
  const int* plan;

  i64 strides[3][2];     // of q, q_pe and out: from token to token, and from head to head
  int scale_strides[2];  // from one head's to the next, or -1 if there is just a number
  float scale_numbers[2];
  int queries_at, merges_at, sources_at, kv_tiles_at, merges, tokens;
  float scale, softcap;

  Vectors q() const { return {q_at, strides[0][0], strides[0][1]}; }
  Vectors q_pe() const { return {q_pe_at, strides[1][0], strides[1][1]}; }
  Vectors out() const { return {out_at, strides[2][0], strides[2][1]}; }

  // What the contents of the first or the second cache are multiplied by.
  float cache_scale(int cache, int head) const {
    if (!FP8) return 1;
    int stride = scale_strides[cache];
    return stride < 0 ? scale_numbers[cache] : scale_tensors[cache][head * stride];
  }
};
static_assert(sizeof(Arguments) == ARGUMENT_BYTES);

constexpr int GROUP_THREADS = 128;
constexpr int CONSUMER_THREADS = 2 * GROUP_THREADS;
static_assert(THREADS == CONSUMER_THREADS + GROUP_THREADS);
constexpr int TURN_STEPS = CHUNK / BLOCK_N;  // a turn is the tokens of one chunk

// A stage holds one turn: the chunks of the first cache, then those of the second.
constexpr int STAGE_CHUNKS = FIRST_CHUNKS + SECOND_CHUNKS;
constexpr int KEY_CHUNKS = LATENT ? STAGE_CHUNKS : FIRST_CHUNKS;
constexpr int SUM_CHUNKS = LATENT ? FIRST_CHUNKS / 2 : SECOND_CHUNKS;  // of one consumer

// Meetings. The last two have one number for each group of consumers.
constexpr int EVERYONE = 0, BOTH_GROUPS = 1, QUERIES_FIRST = 2, OWN_GROUP = 3, TENSOR_CORES = 5;

namespace shared {

constexpr int QUERIES_AT = STAGES * STAGE_CHUNKS * CHUNK_BYTES;
constexpr int RELAY_AT = QUERIES_AT + BLOCK_M / CHUNK * KEY_CHUNKS * CHUNK_BYTES;
constexpr int BARRIERS_AT = RELAY_AT + (LATENT ? 5 * 16 * GROUP_THREADS : 0);
static_assert(BARRIERS_AT + 32 * (STAGES + 1) <= SHARED_BYTES);

extern __shared__ __align__(1024) char bytes[];

inline u32 at(int offset) { return __cvta_generic_to_shared(bytes) + offset; }

inline u32 queries(int lane) { return at(QUERIES_AT) + lane / CHUNK * KEY_CHUNKS * CHUNK_BYTES; }

}  // namespace shared

// A place in a ring of buffers, which producers fill and consumers empty. Each keeps its own.
template <int FIRST, int COUNT>
struct Ring {
  int index = 0;
  u32 lap = 0;

  Barrier full() const { return {shared::at(shared::BARRIERS_AT + 32 * FIRST) + 32 * index}; }

  Barrier empty() const { return {full().at + 8}; }

  // What the copy engine tells. FP8 has yet to be widened then.
  Barrier landed() const { return {full().at + (FP8 ? 16 : 0)}; }

  void await_full() const { full().wait(lap); }

  void await_empty() const { empty().wait(lap ^ 1); }

  void advance() {
    if (++index == COUNT) index = 0, lap ^= 1;
  }
};

struct QueryBuffer : Ring<STAGES, 1> {
  // Each thread has read queries of its own.
  void release() const { empty().arrive(); }
};

struct Stage : Ring<0, STAGES> {
  u32 chunk(int number) const { return shared::at((index * STAGE_CHUNKS + number) * CHUNK_BYTES); }

  // One thread speaks for its warp, unless each has written where the helpers will.
  void release(bool written) const {
    if (FP8 && written) empty().arrive();
    else if (threadIdx.x % 32 == 0) empty().arrive(32);
  }
};

// A box of FP8 is as wide as two chunks. It lands in the last of them, and is widened in place.
constexpr int BOX_CHUNKS = FP8 ? 2 : 1;

constexpr int landing_chunk(int first, int chunks) {
  return (first + BOX_CHUNKS < chunks ? first + BOX_CHUNKS : chunks) - 1;
}
