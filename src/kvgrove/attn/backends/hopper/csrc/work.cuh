// The CTA's work list, which each of its warps reads from the plan. `tables.py` has the format.

struct KvTile {
  u32 mask;
  int position;

  int first() const { return mask & 255; }
  int last() const { return mask >> 8 & 255; }
  int tokens() const { return mask >> 16 & 255; }
  int skip() const { return WINDOWED ? mask >> 24 : 0; }

  // Page fragments are loaded whole. Does one of them hold tokens outside skip:tokens?
  bool is_ragged() const { return (tokens() | skip()) % FRAGMENT_TOKENS != 0; }
};

inline int kv_head() { return blockIdx.x % CTAS_PER_ITEM / CTAS_PER_GROUP; }

// One of the BLOCK_M rows of Q, which packs the heads of a GQA group for each query in the tile.
struct QRow {
  int query, head;
  bool valid;
};

// The queries start:stop of a query tile, over a range of its KV tiles.
struct WorkItem {
  const int *q_tile, *first_kv_tile;
  int kv_tiles, kv_tile_stride, start, stop;
  bool is_retry;       // whether it is being run again, with V scrubbed
  bool was_nonfinite;  // whether this warp's first results were not finite, and so not stored
  bool is_final;
  int first_partial;  // if not final: the partial that query 0 of the tile would have

  WorkItem(const Arguments& a, const int* entry, bool is_retry, bool was_nonfinite)
      : is_retry(is_retry), was_nonfinite(was_nonfinite) {
    q_tile = a.plan + a.queries_at + __ldg(entry + ITEM_QUERY) * QUERY_WIDTH;
    first_kv_tile = a.plan + a.kv_tiles_at + __ldg(entry + ITEM_FIRST_KV_TILE) * KV_TILE_WIDTH;
    kv_tiles = __ldg(entry + ITEM_KV_TILES);
    kv_tile_stride = __ldg(entry + ITEM_DIRECTION) * KV_TILE_WIDTH;
    start = __ldg(entry + ITEM_START), stop = __ldg(entry + ITEM_STOP);
    is_final = __ldg(entry + ITEM_PARTIAL) < 0;
    first_partial = __ldg(entry + ITEM_PARTIAL) - start;
  }

  int iterations() const { return (kv_tiles + ITERATION_TILES - 1) / ITERATION_TILES; }

  const int* kv_entry(int index) const { return first_kv_tile + index * kv_tile_stride; }

  // Past the end, KV tiles have no tokens and no queries.
  KvTile kv_tile(int index) const {
    if (index >= kv_tiles) return {};
    return {u32(__ldg(kv_entry(index) + KV_TILE_MASK)), __ldg(kv_entry(index) + KV_TILE_POSITION)};
  }

  QRow q_row(u32 m) const {
    int member = blockIdx.x % CTAS_PER_GROUP * HEADS_PER_CTA + m % HEADS_PER_CTA;
    int query = m / HEADS_PER_CTA;
    return {query, kv_head() * GROUP + member, start <= query && query < stop && member < GROUP};
  }

  // The range of its queries that have a row in this consumer warpgroup.
  int2 queries_of(int warpgroup) const {
    int m = first_m(warpgroup);
    return {max(start, m / HEADS_PER_CTA), min(stop, (m + CHUNK - 1) / HEADS_PER_CTA + 1)};
  }

  bool has_rows_in(int warpgroup) const {
    return queries_of(warpgroup).x < queries_of(warpgroup).y;
  }

  int query_field(int query, int name) const { return __ldg(q_tile + query * QUERY_WIDTH + name); }
};

// One iteration of the mainloop: the KV tiles whose tokens fill a stage.
struct Iteration {
  KvTile tiles[ITERATION_TILES];

  Iteration(const WorkItem& item, int index) {
#pragma unroll
    for (int t = 0; t < ITERATION_TILES; ++t) tiles[t] = item.kv_tile(index * ITERATION_TILES + t);
  }

  // The one that another lane holds.
  Iteration from_lane(int lane) const {
    Iteration theirs = *this;
#pragma unroll
    for (KvTile& tile : theirs.tiles)
      tile = {__shfl_sync(FULL_MASK, tile.mask, lane), __shfl_sync(FULL_MASK, tile.position, lane)};
    return theirs;
  }

  // By any of a range of queries.
  bool is_seen(int2 queries) const {
    bool any = false;
#pragma unroll
    for (KvTile tile : tiles) any |= max(tile.first(), queries.x) < min(tile.last(), queries.y);
    return any;
  }

  bool is_ragged() const {
    bool any = false;
#pragma unroll
    for (KvTile tile : tiles) any |= tile.is_ragged();
    return any;
  }

  // See `segments.py`.
  bool starts_segment() const {
    int position = tiles[0].position, lowest_bit = position & -position;
    return lowest_bit >= SEGMENT_TOKENS && lowest_bit > position >> SEGMENT_BITS;
  }
};

inline const int* item_entry(const Arguments& a, int index) {
  return a.plan + HEADER_WIDTH + index * ITEM_WIDTH;
}

inline int first_item() { return blockIdx.x / CTAS_PER_ITEM; }

inline bool has_one_item(const Arguments& a) {
  return __ldg(item_entry(a, first_item()) + ITEM_NEXT) < 0;
}

// Calls `run` on each item of the CTA's work list. `run` returns whether a result is not finite.
//
// Queries share an MMA, so one's NaN can reach the others. Such an item is retried as `scrub.cuh`
// says, and a healthy query then gets the bits that it would have had. The warps vote on retries
// only after every 32 items, so that loads can run ahead, and then go back over those.
template <class Run>
__forceinline__ void for_each_item(const Arguments& a, Run run) {
  int index = first_item(), first = index;
  u32 nonfinite = 0;  // a bit for each item
  for (u32 retry = false; index >= 0;) {
    for (u32 bit = 1; bit && index >= 0; bit <<= 1) {
      const int* entry = item_entry(a, index);
      WorkItem item(a, entry, retry, nonfinite & bit);
      bool is_due =
          retry ? bar_sync_or(BAR_CTA, THREADS, item.was_nonfinite) : item.start < item.stop;
      if (is_due && run(item)) nonfinite |= bit;
      index = __ldg(entry + ITEM_NEXT);
    }
    retry = !retry && bar_sync_or(BAR_CTA, THREADS, nonfinite);
    if (retry) index = first;
    else first = index, nonfinite = 0;
  }
}
