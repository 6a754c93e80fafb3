// For WIDE heads, each thread of the warpgroup that computes the softmax sends its registers to the
// same thread of the other. The first barrier lets the receivers finish the last exchange.

template <bool SENDS, class... Words>
inline void exchange(Words&... words) {
  u32 at = smem::at(smem::EXCHANGE_AT) + threadIdx.x % WARPGROUP_THREADS * 16;
  bar_sync(BAR_CONSUMERS, CONSUMER_THREADS);
  if constexpr (SENDS) ((st_shared_v4(at, words), at += 16 * WARPGROUP_THREADS), ...);
  bar_sync(BAR_CONSUMERS, CONSUMER_THREADS);
  if constexpr (!SENDS) ((words = ld_shared_v4(at), at += 16 * WARPGROUP_THREADS), ...);
}

inline void to_words(const float (&pair)[2], u32& first, u32& second) {
  first = __float_as_uint(pair[0]), second = __float_as_uint(pair[1]);
}

inline void from_words(float (&pair)[2], u32 first, u32 second) {
  pair[0] = __uint_as_float(first), pair[1] = __uint_as_float(second);
}

template <bool SENDS>
inline void exchange_probs(Probs& probs, Softmax& state) {
  uint4 rescale = {};
  to_words(state.rescale, rescale.x, rescale.y);
  exchange<SENDS>(probs.regs[0], probs.regs[1], probs.regs[2], probs.regs[3], rescale);
  from_words(state.rescale, rescale.x, rescale.y);
  if constexpr (!SENDS) state.rescale_acc();
}

template <bool SENDS>
inline void exchange_row_stats(RowStats& stats) {
  uint4 words;
  to_words(stats.max, words.x, words.y), to_words(stats.sum, words.z, words.w);
  exchange<SENDS>(words);
  from_words(stats.max, words.x, words.y), from_words(stats.sum, words.z, words.w);
}
