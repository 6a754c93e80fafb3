// A program's work, as every one of its warps reads it from the plan. `tables.py` has the format.

struct Step {
  u32 mask;
  int position;

  int first() const { return mask & 255; }
  int last() const { return mask >> 8 & 255; }
  int tokens() const { return mask >> 16 & 255; }
  int skip() const { return WINDOWED ? mask >> 24 : 0; }

  // Spans are loaded whole. Does one of them hold tokens that are not the step's?
  bool is_ragged() const { return (tokens() | skip()) % FRAGMENT_TOKENS != 0; }
};

inline int kv_head() { return blockIdx.x % PROGRAMS_PER_ITEM / PROGRAMS_PER_GROUP; }

// A row of the program's matrix: one head of one query of the band.
struct Lane {
  int query, head;
  bool used;
};

// The queries start:stop of an item, over its steps.
struct Job {
  const int *band, *first_kv_tile;
  int steps, step_stride, start, stop;
  bool alone;      // whether this is a second try, for one query
  bool was_unfit;  // whether this warp's results from the first were not finite, and so not stored
  bool is_final;
  int first_slot;  // if not, that which the band's first query would have

  Job(const Arguments& a, const int* item, bool alone, bool was_unfit)
      : alone(alone), was_unfit(was_unfit) {
    band = a.plan + a.queries_at + __ldg(item + ITEM_QUERY) * QUERY_WIDTH;
    first_kv_tile = a.plan + a.kv_tiles_at + __ldg(item + ITEM_FIRST_KV_TILE) * KV_TILE_WIDTH;
    steps = __ldg(item + ITEM_KV_TILES);
    step_stride = __ldg(item + ITEM_DIRECTION) * KV_TILE_WIDTH;
    start = stop = __ldg(item + ITEM_START);
    is_final = __ldg(item + ITEM_PARTIAL) < 0;
    first_slot = __ldg(item + ITEM_PARTIAL) - start;
  }

  int turns() const { return (steps + TURN_STEPS - 1) / TURN_STEPS; }

  const int* words(int step) const { return first_kv_tile + step * step_stride; }

  // Past the end, steps have no tokens and no queries.
  Step step(int index) const {
    if (index >= steps) return {};
    return {u32(__ldg(words(index) + KV_TILE_MASK)), __ldg(words(index) + KV_TILE_POSITION)};
  }

  Lane lane(int index) const {
    int member = blockIdx.x % PROGRAMS_PER_GROUP * HEADS_PER_PROGRAM + index % HEADS_PER_PROGRAM;
    int query = index / HEADS_PER_PROGRAM;
    return {query, kv_head() * GROUP + member, start <= query && query < stop && member < GROUP};
  }

  int field(int query, int name) const { return __ldg(band + query * QUERY_WIDTH + name); }
};

// The steps whose tokens fill one chunk.
struct Turn {
  Step steps[TURN_STEPS];

  Turn(const Job& job, int index) {
#pragma unroll
    for (int part = 0; part < TURN_STEPS; ++part) steps[part] = job.step(index * TURN_STEPS + part);
  }

  // The one that another thread of the warp holds.
  Turn of_thread(int thread) const {
    Turn theirs = *this;
#pragma unroll
    for (Step& step : theirs.steps)
      step = {__shfl_sync(ALL_THREADS, step.mask, thread),
              __shfl_sync(ALL_THREADS, step.position, thread)};
    return theirs;
  }

  // Whether any of the queries start:stop sees it.
  bool concerns(int start, int stop) const {
    bool any = false;
#pragma unroll
    for (Step step : steps) any |= max(step.first(), start) < min(step.last(), stop);
    return any;
  }

  bool is_ragged() const {
    bool any = false;
#pragma unroll
    for (Step step : steps) any |= step.is_ragged();
    return any;
  }

  // See `segments.py`.
  bool starts_segment() const {
    int position = steps[0].position, lowest_bit = position & -position;
    return lowest_bit >= SEGMENT_TOKENS && lowest_bit > position >> SEGMENT_BITS;
  }
};

// Calls `work` for each item of the program's chain. `work` says whether a result is not finite.
//
// Queries share a matrix product, and 0 x NaN is NaN. So such an item is run again, each query
// alone with its own keys. A healthy one gets the bits that it would have had. The warps agree on
// that only after every 32 items, so that the copies can run ahead, and then go back over those.
template <class Work>
__forceinline__ void for_each_job(const Arguments& a, Work work) {
  int index = blockIdx.x / PROGRAMS_PER_ITEM, first = index;
  u32 unfit = 0;  // a bit for each item
  for (bool alone = false; index >= 0;) {
    for (u32 bit = 1; bit && index >= 0; bit <<= 1) {
      const int* item = a.plan + HEADER_WIDTH + index * ITEM_WIDTH;
      Job job(a, item, alone, unfit & bit);
      int stop = __ldg(item + ITEM_STOP);
      if (alone && !meet_and_ask(EVERYONE, THREADS, job.was_unfit)) stop = 0;  // it was healthy
      for (; job.start < stop; job.start = job.stop) {
        job.stop = alone ? job.start + 1 : stop;
        if (work(job)) unfit |= bit;
      }
      index = __ldg(item + ITEM_NEXT);
    }
    alone = !alone && meet_and_ask(EVERYONE, THREADS, unfit);
    if (alone) index = first;
    else first = index, unfit = 0;
  }
}
