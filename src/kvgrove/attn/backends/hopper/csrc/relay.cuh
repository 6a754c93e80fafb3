// For MLA, each thread of the group that scores passes what it finds to its like in the other.

// The first meeting is for the receivers to have read the last words.
template <bool SENDS, class... Words>
inline void relay(Words&... words) {
  u32 at = shared::at(shared::RELAY_AT) + threadIdx.x % GROUP_THREADS * 16;
  meet(BOTH_GROUPS, CONSUMER_THREADS);
  if constexpr (SENDS) ((store_piece(at, words), at += 16 * GROUP_THREADS), ...);
  meet(BOTH_GROUPS, CONSUMER_THREADS);
  if constexpr (!SENDS) ((words = load_piece(at), at += 16 * GROUP_THREADS), ...);
}

inline void to_words(const float (&pair)[2], u32& first, u32& second) {
  first = __float_as_uint(pair[0]), second = __float_as_uint(pair[1]);
}

inline void from_words(float (&pair)[2], u32 first, u32 second) {
  pair[0] = __uint_as_float(first), pair[1] = __uint_as_float(second);
}

template <bool SENDS>
inline void relay_weights(Weights& weights, Softmax& state) {
  uint4 decay = {};
  to_words(state.decay, decay.x, decay.y);
  relay<SENDS>(weights.parts[0], weights.parts[1], weights.parts[2], weights.parts[3], decay);
  from_words(state.decay, decay.x, decay.y);
}

template <bool SENDS>
inline void relay_totals(Softmax& state) {
  uint4 words;
  to_words(state.peak, words.x, words.y), to_words(state.total, words.z, words.w);
  relay<SENDS>(words);
  from_words(state.peak, words.x, words.y), from_words(state.total, words.z, words.w);
}
