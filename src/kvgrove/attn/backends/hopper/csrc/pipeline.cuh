// The CTA's shared memory, and the barriers that hand it from one warp to another.

constexpr int WARPGROUP_THREADS = 128;
constexpr int CONSUMER_THREADS = 2 * WARPGROUP_THREADS;
static_assert(THREADS == CONSUMER_THREADS + WARPGROUP_THREADS);
constexpr int ITERATION_TILES = CHUNK / BLOCK_N;  // the KV tiles in one iteration of the mainloop

// A stage holds one iteration's tokens: the chunks of the first cache, then those of the second.
constexpr int STAGE_CHUNKS = FIRST_CHUNKS + SECOND_CHUNKS;
constexpr int QK_CHUNKS = LATENT ? STAGE_CHUNKS : FIRST_CHUNKS;
constexpr int ACC_CHUNKS = LATENT ? FIRST_CHUNKS / 2 : SECOND_CHUNKS;  // of one warpgroup

// Named barriers. The last two have an id for each consumer warpgroup.
constexpr int BAR_CTA = 0, BAR_CONSUMERS = 1, BAR_Q_FIRST = 2, BAR_WARPGROUP = 3, BAR_PINGPONG = 5;

namespace smem {

constexpr int Q_AT = STAGES * STAGE_CHUNKS * CHUNK_BYTES;
constexpr int EXCHANGE_AT = Q_AT + BLOCK_M / CHUNK * QK_CHUNKS * CHUNK_BYTES;
constexpr int BARRIERS_AT = EXCHANGE_AT + (LATENT ? 5 * 16 * WARPGROUP_THREADS : 0);
static_assert(BARRIERS_AT + 32 * (STAGES + 1) <= SHARED_BYTES);

extern __shared__ __align__(1024) char bytes[];

inline u32 at(int offset) { return __cvta_generic_to_shared(bytes) + offset; }

inline u32 q_chunks(int m) { return at(Q_AT) + m / CHUNK * QK_CHUNKS * CHUNK_BYTES; }

}  // namespace smem

// A position in a ring of COUNT buffers with full and empty barriers. Each thread keeps its own.
template <int FIRST, int COUNT>
struct PipelineState {
  int index = 0;
  u32 phase = 0;

  MBarrier full() const { return {smem::at(smem::BARRIERS_AT + 32 * FIRST) + 32 * index}; }

  MBarrier empty() const { return {full().at + 8}; }

  // What TMA signals. It is `full` itself, unless FP8 has yet to be upcast.
  MBarrier tma_done() const { return {full().at + (FP8 ? 16 : 0)}; }

  void wait_full() const { full().wait(phase); }

  void wait_empty() const { empty().wait(phase ^ 1); }

  void advance() {
    if (++index == COUNT) index = 0, phase ^= 1;
  }
};

struct QBuffer : PipelineState<STAGES, 1> {
  // Every thread arrives, since each has read its own part of Q.
  void release() const { empty().arrive(); }
};

struct Stage : PipelineState<0, STAGES> {
  u32 chunk(int number) const { return smem::at((index * STAGE_CHUNKS + number) * CHUNK_BYTES); }

  // One lane arrives for its warp, unless each has written where the loaders will write next.
  void release(bool written) const {
    if (FP8 && written) empty().arrive();
    else if (threadIdx.x % 32 == 0) empty().arrive(32);
  }
};

// A TMA box of FP8 covers two chunks' columns. It lands in the second, and is upcast in place.
constexpr int BOX_CHUNKS = FP8 ? 2 : 1;

constexpr int landing_chunk(int first, int chunks) {
  return (first + BOX_CHUNKS < chunks ? first + BOX_CHUNKS : chunks) - 1;
}
