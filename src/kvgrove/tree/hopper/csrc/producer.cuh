// The producer warp walks the tree as the Triton kernels do, and one lane loads what it finds.

// The BLOCK tokens of a CTA, and its head of Q or its part of dK.
struct Block {
  int first, head;
};

struct Producer {
  const Arguments& a;
  Block block;
  Stage stage;

  void load(u32 to, const TensorMap& map, int token, int head, MBarrier done) const {
#pragma unroll
    for (int chunk = 0; chunk < CHUNKS; ++chunk)
      tma_load(to + chunk * CHUNK_BYTES, map, {chunk * CHUNK, token, head, 0}, EVICT_NORMAL, done);
  }

  void load_own(int operand, const TensorMap& map, int head) const {
    for (int half = 0; half < 2; ++half)
      load(smem::own(operand, half), map, block.first + half * CHUNK, head, smem::own_full());
  }

  // The least and the largest of one link, over the block's tokens. For the whole warp.
  int2 range_of(int row, int beyond) const {
    int least = 1 << 30, largest = 0;
#pragma unroll
    for (int token = threadIdx.x; token < BLOCK; token += 32) {
      int found = a.link(row, block.first + token, beyond);
      least = min(least, found), largest = max(largest, found);
    }
    return {__reduce_min_sync(FULL_MASK, least), __reduce_max_sync(FULL_MASK, largest)};
  }

  // A block's keys are its own tokens and the ancestors of its first, which lie in a few chains.
  // Ancestors above its shallowest token belong to all of its queries.
  void send_keys(bool is_backward) {
    if (threadIdx.x == 0) {
      smem::own_full().arrive_expect_tx((is_backward ? 6 : 2) * TILE_BYTES);
      load_own(0, a.q, block.head);
      if (is_backward) load_own(1, a.d_out, block.head), load_own(2, a.out, block.head);
    }
    int shallowest = range_of(POSITIONS, 1 << 30).x, kv_head = block.head / a.group;
    if (threadIdx.x) return;
    for (int last = block.first, stop = min(last + BLOCK, a.tokens); last >= 0; stop = last + 1) {
      int start = a.link(CHAIN_STARTS, last);
      int common = min(start + shallowest - a.link(POSITIONS, start), stop);
      last = a.link(PARENTS, start);
      for (int key = start; key < stop; key += CHUNK, ++stage.count) {
        stage.begin({key, key + CHUNK <= common ? 0 : stop}, 2 * TILE_BYTES);
        load(stage.operand(0), a.k, key, kv_head, stage.full());
        load(stage.operand(1), a.v, key, kv_head, stage.full());
      }
    }
    stage.begin({-1}, 0);
  }

  // A block's queries are one stretch. Those after it and in all of its subtrees see every key.
  void send_queries() {
    int heads = a.heads / a.parts, first_head = block.head * heads;
    if (threadIdx.x == 0) {
      smem::own_full().arrive_expect_tx(4 * TILE_BYTES);
      load_own(0, a.k, first_head / a.group), load_own(1, a.v, first_head / a.group);
    }
    auto [common, stop] = range_of(ENDS, 0);
    if (threadIdx.x) return;
    for (int query = block.first; query < stop; query += CHUNK)
      for (int head = first_head; head < first_head + heads; ++head, ++stage.count) {
        bool sees_all = query >= block.first + BLOCK && query + CHUNK <= common;
        stage.begin({query, sees_all ? 0 : stop}, 2 * (TILE_BYTES + smem::STATS_BYTES));
        load(stage.operand(0), a.q, query, head, stage.full());
        load(stage.operand(1), a.d_out, query, head, stage.full());
        i64 offset = head * a.lse_stride + query;
        bulk_load(stage.stats(0), a.lse + offset, smem::STATS_BYTES, stage.full());
        bulk_load(stage.stats(1), a.delta + offset, smem::STATS_BYTES, stage.full());
      }
    stage.begin({-1}, 0);
  }
};
