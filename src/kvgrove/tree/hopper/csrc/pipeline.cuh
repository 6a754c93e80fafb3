// The CTA's shared memory, and the barriers that hand it from the producer to the consumers.

constexpr int CONSUMER_THREADS = 256;
constexpr int CHUNKS = DIM / CHUNK, TILE_BYTES = CHUNKS * CHUNK_BYTES;  // of 64 tokens
static_assert(BLOCK == 2 * CHUNK && THREADS == CONSUMER_THREADS + 128);

namespace smem {

constexpr int RING_AT = 6 * TILE_BYTES;
constexpr int STATS_AT = RING_AT + 2 * STAGES * TILE_BYTES, STATS_BYTES = 4 * CHUNK;
constexpr int CONTROL_AT = STATS_AT + 2 * STAGES * STATS_BYTES;
static_assert(CONTROL_AT + 32 * STAGES + 8 <= SHARED_BYTES);

extern __shared__ __align__(1024) char bytes[];

inline u32 at(int offset) { return __cvta_generic_to_shared(bytes) + offset; }

// A warpgroup's own tokens: of Q, dO and O, or of K and V.
inline u32 own(int operand, int warpgroup) { return at((2 * operand + warpgroup) * TILE_BYTES); }

inline MBarrier own_full() { return {at(CONTROL_AT + 32 * STAGES)}; }

}  // namespace smem

// What a stage holds: 64 tokens from `first` on, or nothing more if that is negative.
struct Tile {
  int first;
  int stop;  // 0 if all pairs are visible. Else they need a mask, which ends here.
};

struct Stage {
  u32 count = 0;  // of the stages before this one

  u32 index() const { return count % STAGES; }
  u32 phase() const { return count / STAGES % 2; }

  // K and V, or Q and dO. The latter come with their LSE and delta.
  u32 operand(int which) const {
    return smem::at(smem::RING_AT + (2 * index() + which) * TILE_BYTES);
  }
  u32 stats(int which) const {
    return smem::at(smem::STATS_AT + (2 * index() + which) * smem::STATS_BYTES);
  }

  u32 header() const { return smem::at(smem::CONTROL_AT + 32 * index()); }
  MBarrier full() const { return {header() + 16}; }
  MBarrier empty() const { return {header() + 24}; }

  // For the producer: once the stage is free, announces a tile of so many bytes.
  void begin(Tile tile, int bytes) const {
    empty().wait(phase() ^ 1);
    st_shared_v4(header(), {u32(tile.first), u32(tile.stop)});
    full().arrive_expect_tx(bytes);
  }

  Tile wait() const {
    full().wait(phase());
    uint2 read = ld_shared_v2(header());
    return {__shfl_sync(FULL_MASK, int(read.x), 0), __shfl_sync(FULL_MASK, int(read.y), 0)};
  }

  void release() const { __syncwarp(), empty().arrive_as_warp(); }
};
