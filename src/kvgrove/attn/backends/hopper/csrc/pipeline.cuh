// The CTA's shared memory, and the barriers that hand it from one warp to another.

constexpr int WARPGROUP_THREADS = 128;
constexpr int CONSUMER_THREADS = 2 * WARPGROUP_THREADS;
static_assert(THREADS == CONSUMER_THREADS + WARPGROUP_THREADS);
constexpr int ITERATION_TILES = CHUNK / BLOCK_N;  // the KV tiles in one iteration of the mainloop

// A stage holds one iteration's tokens: the chunks of the first cache, then those of the second.
constexpr int STAGE_CHUNKS = FIRST_CHUNKS + SECOND_CHUNKS;
constexpr int QK_CHUNKS = LATENT ? STAGE_CHUNKS : FIRST_CHUNKS;
constexpr int V_CHUNKS_AT = LATENT ? 0 : FIRST_CHUNKS;
constexpr int V_CHUNKS = LATENT ? FIRST_CHUNKS : SECOND_CHUNKS;
constexpr int ACC_CHUNKS = WIDE ? V_CHUNKS / 2 : V_CHUNKS;  // of one warpgroup

constexpr int K = 0, V = 1;  // the caches: for MLA, the latent and the rotary part

// FP8 becomes float16 in one instruction and bfloat16 in four, so with it Q is converted instead.
constexpr bool MMA_BFLOAT16 = BFLOAT16 && !FP8;

// The first row of Q that a consumer warpgroup has.
inline int first_m(int warpgroup) { return WIDE ? 0 : warpgroup * CHUNK; }

// Named barriers. The last has an id for each consumer warpgroup.
constexpr int BAR_CTA = 0, BAR_CONSUMERS = 1, BAR_Q_FIRST = 2, BAR_WARPGROUP = 3;

namespace smem {

constexpr int Q_AT = STAGES * STAGE_CHUNKS * CHUNK_BYTES;
constexpr int EXCHANGE_AT = Q_AT + BLOCK_M / CHUNK * QK_CHUNKS * CHUNK_BYTES;
constexpr int BARRIERS_AT = EXCHANGE_AT + (WIDE ? 5 * 16 * WARPGROUP_THREADS : 0);
static_assert(BARRIERS_AT + 64 * STAGES + 16 <= SHARED_BYTES);

extern __shared__ __align__(1024) char bytes[];

inline u32 at(int offset) { return __cvta_generic_to_shared(bytes) + offset; }

inline u32 q_chunks(int m) { return at(Q_AT) + m / CHUNK * QK_CHUNKS * CHUNK_BYTES; }

}  // namespace smem

// Each thread keeps its own place in this buffer, and in the ring of stages.
struct QBuffer {
  u32 phase = 0;

  static MBarrier full() { return {smem::at(smem::BARRIERS_AT + 64 * STAGES)}; }
  static MBarrier empty() { return {full().at + 8}; }

  void wait_full() const { full().wait(phase); }
  void wait_empty() const { empty().wait(phase ^ 1); }
  void release() const { empty().arrive(); }  // every thread, since each has read its own part
  void advance() { phase ^= 1; }
};

// K and V have barriers of their own, so that K is refilled while V is still in use.
struct Stage {
  u32 count = 0;  // of the stages before this one, modulo two rounds or a multiple

  u32 index() const { return count % STAGES; }
  u32 phase() const { return count / STAGES % 2; }

  u32 chunk(int number) const { return smem::at((index() * STAGE_CHUNKS + number) * CHUNK_BYTES); }

  MBarrier full(int cache) const {
    return {smem::at(smem::BARRIERS_AT + 32 * cache) + 64 * index()};
  }
  MBarrier empty(int cache) const { return {full(cache).at + 8}; }

  // What TMA signals. It is `full` itself, unless FP8 has yet to be upcast.
  MBarrier tma_done(int cache) const { return {full(cache).at + (FP8 ? 16 : 0)}; }

  bool is_full(int cache) const { return full(cache).has_ended(phase()); }
  void wait_full(int cache) const { full(cache).wait(phase()); }
  void wait_full(int cache, bool known) const { full(cache).wait(phase(), known); }
  void wait_landed(int cache) const { tma_done(cache).wait(phase()); }
  void wait_empty(int cache) const { empty(cache).wait(phase() ^ 1); }

  // One lane arrives for its warp, unless each has written where the loaders will write next.
  // No lane may still be waiting for this phase then, or it could miss it.
  void release(int cache, bool written = false) const {
    __syncwarp();
    if (FP8 && written) empty(cache).arrive();
    else empty(cache).arrive_as_warp();
  }

  Stage plus(int stages) const {
    constexpr bool WRAPS_ITSELF = (STAGES & STAGES - 1) == 0;
    return {WRAPS_ITSELF ? count + stages : (count + 2 * STAGES + stages) % (2 * STAGES)};
  }

  void advance() { *this = plus(1); }
};

// A TMA box of FP8 covers two chunks' columns. It lands in the second, and is upcast in place.
constexpr int BOX_CHUNKS = FP8 ? 2 : 1;

constexpr int landing_chunk(int first, int chunks) {
  return (first + BOX_CHUNKS < chunks ? first + BOX_CHUNKS : chunks) - 1;
}
