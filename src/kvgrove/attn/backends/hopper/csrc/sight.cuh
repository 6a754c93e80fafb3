// Which queries see which keys.

// The keys that a query sees.
struct View {
  int query = -1, start = 0, stop = 0;

  static View of(const Job& job, int query) {
    return {query, WINDOWED ? job.field(query, QUERY_START) : 0, job.field(query, QUERY_STOP)};
  }

  // Those of a step, counted from its first. The range may reach past the step, or be empty.
  int2 tokens(Step step) const {
    bool has_it = step.first() <= query && query < step.last();
    return {WINDOWED ? start - step.position : 0, has_it ? stop - step.position : 0};
  }
};

// What a thread's two rows see of a turn. Mostly that is all or nothing.
struct Sight {
  int2 tokens[2][TURN_STEPS];
  bool any[2] = {};
  bool has_edge;  // in the whole warp

  Sight(const View (&views)[2], const Turn& turn, bool ragged) : has_edge(ragged) {
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      bool all = true;
#pragma unroll
      for (int part = 0; part < TURN_STEPS; ++part) {
        int2 seen = tokens[row][part] = views[row].tokens(turn.steps[part]);
        any[row] |= seen.y > 0;
        all &= seen.x <= 0 && seen.y >= BLOCK_N;
      }
      has_edge |= any[row] && !all;
    }
    has_edge = __any_sync(ALL_THREADS, has_edge);
  }

  void mask(Sums& scores) const {
#pragma unroll
    for (int i = 0; i < 32; ++i) {
      int row = i / 16, index = i % 16, column = Sums::column(index), mine = Sums::first_column();
      int2 seen = tokens[row][column / BLOCK_N];
      if (column % BLOCK_N >= seen.y - mine || (WINDOWED && column % BLOCK_N < seen.x - mine))
        scores.at(row, index) = -INFINITE;
    }
  }
};
