// Attention for Hopper. One program follows a chain of items for one KV head, as in `attend.py`.
//
// Its warps have different jobs, and meet only at barriers in shared memory:
//
//     2 producers --- keys and values ---> a ring of stages ---> 2 x 4 consumers ---> results
//     2 helpers ----- queries -----------> a buffer ----------->
//
// So copies run ahead of the arithmetic, into the next item if need be.

#include "constants.cuh"  // from `launch.py`

// Each of these builds on those before it.
#include "ptx.cuh"
#include "products.cuh"
#include "program.cuh"
#include "jobs.cuh"
#include "producers.cuh"
#include "helpers.cuh"
#include "softmax.cuh"
#include "sight.cuh"
#include "results.cuh"
#include "relay.cuh"
#include "consumers.cuh"
#include "merge.cuh"

// The first four warps give the consumers registers, and more where sums are wide or held twice.
constexpr int COPYING_REGISTERS = SUM_CHUNKS <= 2 && !DETERMINISTIC ? 56 : 40;
constexpr int CONSUMER_REGISTERS = (3 * REGISTERS - COPYING_REGISTERS) / 2 / 8 * 8;

extern "C" __global__ void __launch_bounds__(THREADS, 1)
    attend_items(const __grid_constant__ Arguments a) {
  if (threadIdx.x == 0) {
    for (Stage stage; stage.lap == 0; stage.advance()) {
      if (FP8) stage.full().init(HELPER_THREADS);
      stage.landed().init(2);
      stage.empty().init(CONSUMER_THREADS);
    }
    QueryBuffer().full().init(HELPER_THREADS);
    QueryBuffer().empty().init(CONSUMER_THREADS);
    publish_shared();
  }
  __syncthreads();

  int warp = __shfl_sync(ALL_THREADS, threadIdx.x / 32, 0);
  if (warp < 4) {
    give_up_registers<COPYING_REGISTERS>();
    if (warp == 0) produce_cache<0, FIRST_CHUNKS>(a, a.caches[0]);
    else if (warp == 1) produce_cache<FIRST_CHUNKS, SECOND_CHUNKS>(a, a.caches[1]);
    else help(a);
  } else {
    take_registers<CONSUMER_REGISTERS>();
    if (LATENT && warp >= 8) consume<!LATENT>(a, 1);
    else consume<true>(a, warp / 4 - 1);
  }
  await_inputs();  // even if idle, since the next kernel waits only for this one
}

extern "C" __global__ void __launch_bounds__(MERGE_THREADS)
    merge_short(const __grid_constant__ Arguments a) {
  merge<4>(a);
}

extern "C" __global__ void __launch_bounds__(MERGE_THREADS)
    merge_long(const __grid_constant__ Arguments a) {
  merge<16>(a);
}
