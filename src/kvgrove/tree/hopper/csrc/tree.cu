// Tree attention for Hopper: the three kernels of `kernels/`, with their warps specialised. A CTA
// keeps a block of tokens, and what they meet in the tree streams past:
//
//     1 producer warp --- tiles, by TMA ---> a ring of stages ---> 2 consumer warpgroups

#include "constants.cuh"  // from `launch.py`

// Each of these builds on those before it. The first two are in `runtime/csrc/`.
#include "ptx.cuh"
#include "wgmma.cuh"
#include "arguments.cuh"
#include "pipeline.cuh"
#include "producer.cuh"
#include "consumer.cuh"
#include "forward.cuh"
#include "backward.cuh"

template <class Pass, class Produce>
__forceinline__ void run_block(const Arguments& a, Block block, Produce produce) {
  if (threadIdx.x == 0) {
    for (Stage stage; stage.count < STAGES; ++stage.count)
      stage.full().init(1), stage.empty().init(CONSUMER_THREADS);
    smem::own_full().init(1);
    fence_proxy_async();
  }
  __syncthreads();
  griddep_wait();

  int warp = __shfl_sync(FULL_MASK, threadIdx.x / 32, 0);
  if (warp < 4) {
    warpgroup_reg_dealloc<24>();
    if (warp == 0) produce(Producer{a, block});
  } else {
    warpgroup_reg_alloc<240>();
    Pass pass{{a, block, warp / 4 - 1}};
    if (pass.warpgroup == 1) pass.pass_turn();
    pass.run();
  }
}

// Late queries see the most keys, and early keys the most queries. Those blocks start first.

inline Block block_of_queries(const Arguments& a) {
  int index = gridDim.x - 1 - blockIdx.x;
  return {index / a.heads * BLOCK, index % a.heads};
}

inline Block block_of_keys(const Arguments& a) {
  int index = blockIdx.x;
  return {index / a.parts * BLOCK, index % a.parts};
}

extern "C" __global__ void __launch_bounds__(THREADS, 1)
    tree_forward(const __grid_constant__ Arguments a) {
  run_block<Forward>(a, block_of_queries(a), [](Producer own) { own.send_keys(false); });
}

extern "C" __global__ void __launch_bounds__(THREADS, 1)
    tree_dq(const __grid_constant__ Arguments a) {
  run_block<Backward<false>>(a, block_of_queries(a), [](Producer own) { own.send_keys(true); });
}

extern "C" __global__ void __launch_bounds__(THREADS, 1)
    tree_dkv(const __grid_constant__ Arguments a) {
  run_block<Backward<true>>(a, block_of_keys(a), [](Producer own) { own.send_queries(); });
}
