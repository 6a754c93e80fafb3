// The two consumer warpgroups. Each takes its rows of a work item from Q to the output.

// Returns whether any of the warp's results is not finite. The output may be q itself, so a warp
// writes its results just once: when they are right.
template <bool COMPUTES_P>
__forceinline__ bool consume(const Arguments& a, const WorkItem& item, int warpgroup, Stage& stage,
                             QBuffer& q_buffer) {
  Folded::Values folded;
  Mainloop<COMPUTES_P> loop = {a, item, warpgroup, stage, {}, {}, {}, {folded}};
  // The plan is read well ahead of its use: behind the loads of K and V, that takes microseconds.
  auto q_row = [&](int row) { return item.q_row(first_m(warpgroup) + Acc::m(row)); };
  int outputs[2];
#pragma unroll
  for (int row = 0; row < 2; ++row) {
    QRow q = q_row(row);
    outputs[row] = output_index(item, q);
    if (q.valid) loop.keys[row] = KeyRange::of(item, q.query);
  }
  Iteration own(item, threadIdx.x % 32);
  KeyRange common = KeyRange::common_to(item);
  Lookahead ahead(item, common, own, warpgroup);

  q_buffer.wait_full();
  if constexpr (COMPUTES_P) loop.q.load(a, warpgroup);
  if constexpr (Q_IN_REGS) q_buffer.release();
  for (int first = 0;;) {
    loop.run(min(item.iterations() - first, 32), ahead);
    if ((first += 32) >= item.iterations()) break;
    own = Iteration(item, first + threadIdx.x % 32);  // which the producers have left in L1
    ahead = Lookahead(item, common, own, warpgroup);
  }
  if constexpr (!Q_IN_REGS) q_buffer.release();
  q_buffer.advance();

  Softmax& state = loop.state;
  if constexpr (DETERMINISTIC) loop.fold({true, true}), loop.folded.move_to(state);
  else state.stats = state.stats.reduced();
  if constexpr (WIDE && !DETERMINISTIC) exchange_row_stats<COMPUTES_P>(state.stats);

  bool nonfinite = false;
#pragma unroll
  for (int row = 0; row < 2; ++row) nonfinite |= outputs[row] >= 0 && !state.is_finite(row);
  if constexpr (WIDE) nonfinite = bar_sync_or(BAR_CONSUMERS, CONSUMER_THREADS, nonfinite);
  else nonfinite = __any_sync(FULL_MASK, nonfinite);
  if (item.is_retry ? item.was_nonfinite : !nonfinite) {
#pragma unroll
    for (int row = 0; row < 2; ++row)
      store_row<Mainloop<COMPUTES_P>::FIRST_COLUMN>(a, item, outputs[row], q_row(row).head, state,
                                                    row);
  }
  return nonfinite;
}

template <bool COMPUTES_P>
__forceinline__ void run_consumer(const Arguments& a, int warpgroup) {
  Stage stage;
  QBuffer q_buffer;
  for_each_item(a, [&](const WorkItem& item) {
    return consume<COMPUTES_P>(a, item, warpgroup, stage, q_buffer);
  });
}
