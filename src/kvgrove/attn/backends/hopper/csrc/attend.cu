// Attention for Hopper. A persistent CTA runs one work list for one KV head, as in `attend.py`.
//
// Its warps are specialised, and synchronise only at barriers in shared memory:
//
//     2 producer warps --- K and V, by TMA ---> a ring of stages ---> 2 consumer warpgroups
//     2 loader warps ----- Q, by cp.async ----> one buffer --------->
//
// So loads run ahead of the arithmetic, into the next work item if need be.

#include "constants.cuh"  // from `compile.py`

// Each of these builds on those before it. The first two are in `runtime/csrc/`.
#include "ptx.cuh"
#include "wgmma.cuh"
#include "arguments.cuh"
#include "pipeline.cuh"
#include "work.cuh"
#include "producers.cuh"
#include "loaders.cuh"
#include "softmax.cuh"
#include "mask.cuh"
#include "scrub.cuh"
#include "queries.cuh"
#include "epilogue.cuh"
#include "exchange.cuh"
#include "mainloop.cuh"
#include "consumers.cuh"
#include "merge.cuh"

// The first warpgroup gives the consumers registers: more if they have much to hold.
constexpr bool CONSUMERS_ARE_SHORT = DETERMINISTIC || (!WIDE && ACC_CHUNKS > (FP8 ? 2 : 1));
constexpr int PRODUCER_REGISTERS = CONSUMERS_ARE_SHORT ? 40 : 56;
constexpr int CONSUMER_REGISTERS = (3 * REGISTERS - PRODUCER_REGISTERS) / 2 / 8 * 8;

extern "C" __global__ void __launch_bounds__(THREADS, 1)
    attend_items(const __grid_constant__ Arguments a) {
  if (threadIdx.x == 0) {
    for (Stage stage; stage.phase() == 0; stage.advance())
      for (int cache = K; cache <= V; ++cache) {
        if (FP8) stage.full(cache).init(LOADER_THREADS);
        stage.tma_done(cache).init(1);
        stage.empty(cache).init(CONSUMER_THREADS);
      }
    QBuffer::full().init(LOADER_THREADS);
    QBuffer::empty().init(CONSUMER_THREADS);
    fence_proxy_async();
  }
  __syncthreads();

  int warp = __shfl_sync(FULL_MASK, threadIdx.x / 32, 0);
  if (warp < 4) {
    warpgroup_reg_dealloc<PRODUCER_REGISTERS>();
    if (warp == 0) run_producer<K, 0, FIRST_CHUNKS>(a, a.maps.first);
    else if (warp == 1) run_producer<V, FIRST_CHUNKS, SECOND_CHUNKS>(a, a.maps.second);
    else run_loader(a);
  } else {
    warpgroup_reg_alloc<CONSUMER_REGISTERS>();
    if (WIDE && warp >= 8) run_consumer<!WIDE>(a, 1);
    else run_consumer<true>(a, warp / 4 - 1);
  }
  griddep_wait();  // even if idle, since the next kernel waits only for this one
}

extern "C" __global__ void __launch_bounds__(MERGE_THREADS)
    merge_short(const __grid_constant__ Arguments a) {
  merge<4>(a);
}

extern "C" __global__ void __launch_bounds__(MERGE_THREADS)
    merge_long(const __grid_constant__ Arguments a) {
  merge<16>(a);
}
