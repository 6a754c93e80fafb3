// Masking: which queries see which keys.

// The positions of the keys that a query sees.
struct KeyRange {
  int start = 0, stop = 0;

  static KeyRange of(const WorkItem& item, int query) {
    int start = WINDOWED ? item.query_field(query, QUERY_START) : 0;
    return {start, item.query_field(query, QUERY_STOP)};
  }

  // The keys that every query of the item sees, if its row has them. The warp finds them together.
  static KeyRange common_to(const WorkItem& item) {
    KeyRange all = {0, 0x7fffffff};
#pragma unroll
    for (int first = 0; first < BLOCK_M / HEADS_PER_CTA; first += 32) {
      KeyRange own = of(item, min(item.start + first + int(threadIdx.x % 32), item.stop - 1));
      all.start = max(all.start, own.start), all.stop = min(all.stop, own.stop);
    }
    all.start = WINDOWED ? __reduce_max_sync(FULL_MASK, all.start) : 0;
    all.stop = __reduce_min_sync(FULL_MASK, all.stop);
    return all;
  }

  // For `common_to`: whether every query sees every token of the iteration.
  bool covers(const WorkItem& item, const Iteration& iteration) const {
    bool all = true;
#pragma unroll
    for (KvTile tile : iteration.tiles)
      all &= tile.first() <= item.start && item.stop <= tile.last() && start <= tile.position &&
             tile.position + BLOCK_N <= stop;
    return all;
  }

  // The range, counted from a KV tile's first token. It may reach past the tile, or be empty.
  int2 in_tile(KvTile tile, int query) const {
    bool has_tile = tile.first() <= query && query < tile.last();
    return {WINDOWED ? start - tile.position : 0, has_tile ? stop - tile.position : 0};
  }
};

// What a thread's two rows see of an iteration. Mostly that is all or nothing.
struct TileMask {
  int2 ranges[2][ITERATION_TILES];
  bool sees_any[2] = {};
  bool has_edge;  // whether any row in the warp needs single tokens masked

  TileMask() : ranges{}, sees_any{true, true}, has_edge(false) {}

  TileMask(const KeyRange (&keys)[2], int first_m, const Iteration& iteration, bool scrubbed)
      : has_edge(scrubbed) {
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      bool sees_all = true;
      int query = (first_m + Acc::m(row)) / HEADS_PER_CTA;
#pragma unroll
      for (int t = 0; t < ITERATION_TILES; ++t) {
        int2 seen = ranges[row][t] = keys[row].in_tile(iteration.tiles[t], query);
        sees_any[row] |= seen.y > 0;
        sees_all &= seen.x <= 0 && seen.y >= BLOCK_N;
      }
      has_edge |= sees_any[row] && !sees_all;
    }
    has_edge = __any_sync(FULL_MASK, has_edge);
  }

  void apply(Acc& scores) const {
#pragma unroll
    for (int i = 0; i < 32; ++i) {
      int row = i / 16, index = i % 16, column = Acc::column(index), first = Acc::first_column();
      int2 seen = ranges[row][column / BLOCK_N];
      if (column % BLOCK_N >= seen.y - first || (WINDOWED && column % BLOCK_N < seen.x - first))
        scores.at(row, index) = -INF;
    }
  }
};
