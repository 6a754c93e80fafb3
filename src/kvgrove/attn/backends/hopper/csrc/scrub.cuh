// Masking makes a token's P zero, but 0 x NaN is NaN. These keep such values of V out of P V.

// Zeroes the tokens outside each KV tile's skip:tokens, in a warpgroup's own columns of V.
// Each warpgroup does so before its wgmmas. The other's zeros then change nothing.
inline void zero_unused_v(const Iteration& iteration, u32 chunks) {
  int thread = threadIdx.x % WARPGROUP_THREADS, token = thread / 2;  // two threads to a token
  KvTile tile = iteration.tiles[0];
#pragma unroll
  for (int t = 1; t < ITERATION_TILES; ++t)
    if (token >= BLOCK_N) tile = iteration.tiles[t], token -= BLOCK_N;
  u32 half_row = chunks + thread * ROW_BYTES / 2;
#pragma unroll
  for (int i = 0; i < 4 * ACC_CHUNKS; ++i)
    if (token < tile.skip() || token >= tile.tokens())
      st_shared_v4(half_row + i / 4 * CHUNK_BYTES + (i + token) % 4 * 16, {});
}

// Zeroes what is not finite in V, and puts a NaN in that token's K instead. There the mask keeps
// it from the queries that do not see it. Both warpgroups take part, with four threads to a token.
inline void move_nonfinite_to_k(Stage stage) {
  constexpr u32 EXPONENTS = MMA_BFLOAT16 ? 0x7f807f80 : 0x7c007c00;
  auto carries = [](u32 two) { return (two & EXPONENTS) + (0x80008000 - EXPONENTS); };
  int thread = threadIdx.x % CONSUMER_THREADS, token = thread / 4;
  bool found = false;
#pragma unroll 4
  for (int vec = thread % 4; vec < 8 * V_CHUNKS; vec += 4) {
    u32 at = stage.chunk(V_CHUNKS_AT) + swizzle(token, vec);
    auto [x, y, z, w] = ld_shared_v4(at);
    if ((carries(x) | carries(y) | carries(z) | carries(w)) & 0x80008000)
      st_shared_v4(at, {}), found = true;
  }
  if (quad_max(found) && thread % 4 == 0)
    st_shared_v4(stage.chunk(LATENT ? FIRST_CHUNKS : 0) + swizzle(token, 0), {0x7fff});
}
