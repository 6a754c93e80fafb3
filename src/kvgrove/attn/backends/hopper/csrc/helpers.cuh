// The two warps that copy each job's queries, and that widen FP8.

constexpr int HELPER_THREADS = 64;

// One part of the queries. Each thread finds a few lanes' vectors, and eight threads copy each.
template <int FIRST, int CHUNKS, int DIM>
struct QueryPart {
  const short* vectors[BLOCK_M / HELPER_THREADS];  // or null

  QueryPart(const Arguments& a, const Vectors& q, const Job& job) {
#pragma unroll
    for (int i = 0; i < BLOCK_M / HELPER_THREADS; ++i) {
      Lane lane = job.lane(i * HELPER_THREADS + threadIdx.x % HELPER_THREADS);
      bool sees_any = lane.used && job.field(lane.query, QUERY_STOP) > 0;  // padding may be NaN
      int token = sees_any ? job.field(lane.query, QUERY_TOKEN) : a.tokens;
      vectors[i] = token < a.tokens ? q.at(token, lane.head) : nullptr;
#pragma unroll
      for (int column = 0; column < DIM; column += CHUNK)
        if (vectors[i]) prefetch(vectors[i] + column);
    }
  }

  void start_copies(const Vectors& q) const {
    int piece = threadIdx.x % 8, first_row = threadIdx.x % HELPER_THREADS - piece;
#pragma unroll
    for (int i = 0; i < BLOCK_M / HELPER_THREADS; ++i)
#pragma unroll 4
      for (int row = 0; row < 8; ++row) {
        auto vector = (const short*)__shfl_sync(ALL_THREADS, u64(vectors[i]), row, 8);
        u32 to = shared::queries(i * HELPER_THREADS) + first_row * ROW_BYTES + piece_at(row, piece);
#pragma unroll
        for (int chunk = 0; chunk < CHUNKS; ++chunk) {
          bool real = vector && (DIM == CHUNKS * CHUNK || 8 * piece < DIM - chunk * CHUNK);
          const short* from = real ? vector + 8 * piece + chunk * CHUNK : q.first;
          start_copy(to + (FIRST + chunk) * CHUNK_BYTES, from, real);
        }
      }
  }
};

// Sixteen threads widen a row of a box, in the place where it has landed.
template <int CHUNKS>
inline void widen_cache(u32 chunks) {
  constexpr int ROWS = HELPER_THREADS / 16, AT_ONCE = 8;
  int first_row = threadIdx.x % HELPER_THREADS / 16, piece = threadIdx.x % 16;
  auto place = [&](int i, int piece) {
    return piece_at(first_row + i % 2 * ROWS, piece) + i / 2 * 2 * ROWS * ROW_BYTES;
  };
#pragma unroll
  for (int chunk = 0; chunk < CHUNKS; chunk += BOX_CHUNKS)
#pragma unroll
    for (int first = 0; first < CHUNK / ROWS; first += AT_ONCE) {
      u32 from = chunks + landing_chunk(chunk, CHUNKS) * CHUNK_BYTES + piece % 2 * 8;
      uint2 stored[AT_ONCE];
#pragma unroll
      for (int i = 0; i < AT_ONCE; ++i)
        stored[i] = load_half_piece(from + place(first + i, piece / 2));
      __syncwarp();
#pragma unroll
      for (int i = 0; i < AT_ONCE; ++i)
        if (auto [x, y] = stored[i]; chunk + 1 < CHUNKS || piece < 8)
          store_piece(chunks + chunk * CHUNK_BYTES + place(first + i, piece),
                      {widen(x), widen(x >> 16), widen(y), widen(y >> 16)});
    }
}

inline void help(const Arguments& a) {
  QueryBuffer buffer;
  Stage stage;
  bool started = false;
  for_each_job(a, [&](const Job& job) {
    QueryPart<0, FIRST_CHUNKS, K_DIM> main(a, a.q(), job);
    QueryPart<FIRST_CHUNKS, SECOND_CHUNKS, PE_DIM> rotary(a, a.q_pe(), job);
    await_inputs();
    let_next_kernel_start();
    buffer.await_empty();
    main.start_copies(a.q());
    if constexpr (LATENT) rotary.start_copies(a.q_pe());
    if (!started) look_in(QUERIES_FIRST, GROUP_THREADS);  // or they would queue behind the keys
    started = true;
    finish_copies();
    publish_shared();
    buffer.full().arrive();
    buffer.advance();

    for (int turn = 0; FP8 && turn < job.turns(); ++turn, stage.advance()) {
      stage.await_empty();  // which landing implies, but racecheck cannot follow the copy engine
      stage.landed().wait(stage.lap);
      widen_cache<FIRST_CHUNKS>(stage.chunk(0));
      widen_cache<SECOND_CHUNKS>(stage.chunk(FIRST_CHUNKS));
      publish_shared();
      stage.full().arrive();
    }
    return false;
  });
}
