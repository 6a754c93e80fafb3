// Wrappers of PTX instructions. Addresses in shared memory are 32-bit numbers.

using u32 = unsigned;
using i64 = long long;
using u64 = unsigned long long;

constexpr u32 FULL_MASK = 0xffffffff;  // every lane of a warp

constexpr float LN_2 = 0.6931471805599453f;
constexpr float LOG2_E = 1.4426950408889634f;
constexpr float LOWEST = -3.4028234663852886e38f;
constexpr float LEAST_NORMAL = 1.1754943508222875e-38f;
#define INF __int_as_float(0x7f800000)

struct alignas(64) TensorMap {
  u64 opaque[16];
};

// Programmatic dependent launch. Until `griddep_wait`, nothing recent may be read.

inline void griddep_wait() { asm volatile("griddepcontrol.wait;" ::: "memory"); }

inline void griddep_launch_dependents() { asm volatile("griddepcontrol.launch_dependents;"); }

// These move registers from one warpgroup to another.

template <int COUNT>
inline void warpgroup_reg_dealloc() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(COUNT));
}

template <int COUNT>
inline void warpgroup_reg_alloc() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(COUNT));
}

// `threadIdx.x`, read anew. What follows from it is then computed where it is used, and not kept
// in registers that the mainloop needs.
inline u32 thread_index() {
  u32 index;
  asm volatile("mov.u32 %0, %%tid.x;" : "=r"(index));
  return index;
}

// True in one lane of the warp.
inline bool elect_one() {
  u32 chosen;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p; }"
               : "=r"(chosen));
  return chosen;
}

// Waits until so many threads have arrived at the named barrier `id`. Unlike `bar.sync`, this form
// lets them arrive from different places in the code.
inline void bar_sync(int id, int threads) {
  asm volatile("barrier.sync %0, %1;" ::"r"(id), "r"(threads) : "memory");
}

// The same, and returns whether any of their predicates was true.
inline bool bar_sync_or(int id, int threads, bool predicate) {
  u32 any;
  asm volatile(
      "{ .reg .pred p; setp.ne.u32 p, %3, 0; barrier.red.or.pred p, %1, %2, p; selp.u32 %0, 1, 0, "
      "p; }"
      : "=r"(any)
      : "r"(id), "r"(threads), "r"(u32(predicate))
      : "memory");
  return __any_sync(FULL_MASK, any);  // which shows the compiler that the warp is converged
}

// Arrives without waiting.
inline void bar_arrive(int id, int threads) {
  asm volatile("barrier.arrive %0, %1;" ::"r"(id), "r"(threads) : "memory");
}

// An mbarrier in shared memory. A phase ends with its last arrival and its last expected byte.
struct MBarrier {
  u32 at;

  void init(int arrivals) const {
    asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(at), "r"(arrivals) : "memory");
  }

  void arrive() const { asm volatile("mbarrier.arrive.shared.b64 _, [%0];" ::"r"(at) : "memory"); }

  // One lane arrives for all 32. Written as a branch, that would make the warp seem to diverge.
  void arrive_as_warp() const {
    asm volatile(
        "{ .reg .pred p; setp.eq.u32 p, %1, 0; @p mbarrier.arrive.shared.b64 _, [%0], 32; }"
        :
        : "r"(at), "r"(threadIdx.x % 32)
        : "memory");
  }

  void arrive_expect_tx(int bytes) const {
    asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(at), "r"(bytes)
                 : "memory");
  }

  // Until the phase of this parity has ended. A new barrier has just ended an odd one.
  void wait(u32 parity) const {
    asm volatile(
        "{ .reg .pred p; again: mbarrier.try_wait.parity.shared.b64 p, [%0], %1; @!p bra again; }"
        :
        : "r"(at), "r"(parity)
        : "memory");
  }

  // The same, unless that is `known` already.
  void wait(u32 parity, bool known) const {
    asm volatile(
        "{ .reg .pred p; setp.ne.u32 p, %2, 0; @p bra done;"
        "  again: mbarrier.try_wait.parity.shared.b64 p, [%0], %1; @!p bra again; done: }"
        :
        : "r"(at), "r"(parity), "r"(u32(known))
        : "memory");
  }

  bool has_ended(u32 parity) const {
    u32 ended;
    asm volatile(
        "{ .reg .pred p; mbarrier.test_wait.parity.shared.b64 p, [%1], %2; selp.u32 %0, 1, 0, p; }"
        : "=r"(ended)
        : "r"(at), "r"(parity)
        : "memory");
    return ended;
  }
};

// Ordinary writes to shared memory need this before wgmma or TMA uses it.
inline void fence_proxy_async() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

inline void st_shared_v4(u32 at, uint4 v) {
  asm volatile("st.shared.v4.b32 [%0], {%1, %2, %3, %4};" ::"r"(at), "r"(v.x), "r"(v.y), "r"(v.z),
               "r"(v.w)
               : "memory");
}

inline uint4 ld_shared_v4(u32 at) {
  uint4 v;
  asm volatile("ld.shared.v4.b32 {%0, %1, %2, %3}, [%4];"
               : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
               : "r"(at)
               : "memory");
  return v;
}

inline uint2 ld_shared_v2(u32 at) {
  uint2 v;
  asm volatile("ld.shared.v2.b32 {%0, %1}, [%2];" : "=r"(v.x), "=r"(v.y) : "r"(at) : "memory");
  return v;
}

// A warp's 16 x 16 part of an A operand. Each lane gives the address of half a row.
inline uint4 ldmatrix_x4(u32 at) {
  uint4 v;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
               : "r"(at)
               : "memory");
  return v;
}

// Starts to copy 16 bytes, or to write zeros if they are not `valid`.
inline void cp_async(u32 to, const void* from, bool valid) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(from),
               "r"(valid ? 16 : 0)
               : "memory");
}

inline void cp_async_wait_all() { asm volatile("cp.async.wait_all;" ::: "memory"); }

// The coordinates of a TMA box in a cache. What is out of bounds reads as zero.
struct TmaBox {
  int column, token, head, block;
};

// L2 cache hints, as `createpolicy` would make them.
constexpr u64 EVICT_NORMAL = 0x1000000000000000, EVICT_FIRST = 0x12f0000000000000;

inline void tma_load(u32 to, const TensorMap& map, TmaBox box, u64 hint, MBarrier done) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
      " [%0], [%1, {%3, %4, %5, %6}], [%2], %7;" ::"r"(to),
      "l"(&map), "r"(done.at), "r"(box.column), "r"(box.token), "r"(box.head), "r"(box.block),
      "l"(hint)
      : "memory");
}

// Both addresses and the size are multiples of 16.
inline void bulk_load(u32 to, const void* from, int bytes, MBarrier done) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];"
      :
      : "r"(to), "l"(from), "r"(bytes), "r"(done.at)
      : "memory");
}

// Into L2, which every write goes through. So this is safe before `griddep_wait`.
inline void tma_prefetch(const TensorMap& map, TmaBox box) {
  asm volatile(
      "cp.async.bulk.prefetch.tensor.4d.L2.global.L2::cache_hint [%0, {%1, %2, %3, %4}], %5;" ::"l"(
          &map),
      "r"(box.column), "r"(box.token), "r"(box.head), "r"(box.block), "l"(EVICT_FIRST));
}

inline void prefetch_l2(const short* at) { asm volatile("prefetch.global.L2 [%0];" ::"l"(at)); }

inline void prefetch_tensormap(const TensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map));
}

inline float exp2_fast(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// With the rounding of Triton's division.
inline float divide(float x, float y) {
  asm("div.full.f32 %0, %0, %1;" : "+f"(x) : "f"(y));
  return x;
}

// Two floats, rounded to bfloat16 or float16.
template <bool TO_BFLOAT16>
inline u32 pack(float low, float high) {
  u32 both;
  if (TO_BFLOAT16) asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(both) : "f"(high), "f"(low));
  else asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(both) : "f"(high), "f"(low));
  return both;
}

inline float from_bfloat16(u32 bits) { return __uint_as_float(bits << 16); }

inline float from_float16(u32 bits) {
  float x;
  asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"((unsigned short)bits));
  return x;
}
