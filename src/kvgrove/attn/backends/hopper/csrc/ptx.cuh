// Hopper's instructions, under plain names. Addresses in shared memory are 32-bit numbers.

using u32 = unsigned;
using i64 = long long;
using u64 = unsigned long long;

constexpr u32 ALL_THREADS = 0xffffffff;  // of a warp

struct alignas(64) TensorMap {
  u64 opaque[16];
};

// Overlap with the kernels before and after. Until `await_inputs`, only the plan may be read.

inline void await_inputs() { asm volatile("griddepcontrol.wait;" ::: "memory"); }

inline void let_next_kernel_start() { asm volatile("griddepcontrol.launch_dependents;"); }

// Registers move from one group of warps to another.

template <int COUNT>
inline void give_up_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(COUNT));
}

template <int COUNT>
inline void take_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(COUNT));
}

// True in one thread of the warp.
inline bool elected() {
  u32 chosen;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p; }"
               : "=r"(chosen));
  return chosen;
}

// Waits until so many threads have come to the meeting `id`.
inline void meet(int id, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(id), "r"(threads) : "memory");
}

// The same. Did any of them say yes?
inline bool meet_and_ask(int id, int threads, bool yes) {
  u32 any;
  asm volatile(
      "{ .reg .pred p; setp.ne.u32 p, %3, 0; bar.red.or.pred p, %1, %2, p; selp.u32 %0, 1, 0, p; }"
      : "=r"(any)
      : "r"(id), "r"(threads), "r"(u32(yes))
      : "memory");
  return __any_sync(ALL_THREADS, any);  // which shows the compiler that the warp stays together
}

// Counts as having come, and goes on.
inline void look_in(int id, int threads) {
  asm volatile("bar.arrive %0, %1;" ::"r"(id), "r"(threads) : "memory");
}

// A barrier in shared memory. A phase ends with its last arrival and its last expected byte.
struct Barrier {
  u32 at;

  void init(int arrivals) const {
    asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(at), "r"(arrivals) : "memory");
  }

  void arrive(int count = 1) const {
    asm volatile("mbarrier.arrive.shared.b64 _, [%0], %1;" ::"r"(at), "r"(count) : "memory");
  }

  void arrive_expecting(int bytes) const {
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
};

// Ordinary writes to shared memory need this before the tensor cores or the copy engine use it.
inline void publish_shared() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

inline void store_piece(u32 at, uint4 v) {
  asm volatile("st.shared.v4.b32 [%0], {%1, %2, %3, %4};" ::"r"(at), "r"(v.x), "r"(v.y), "r"(v.z),
               "r"(v.w)
               : "memory");
}

inline uint4 load_piece(u32 at) {
  uint4 v;
  asm volatile("ld.shared.v4.b32 {%0, %1, %2, %3}, [%4];"
               : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
               : "r"(at)
               : "memory");
  return v;
}

inline uint2 load_half_piece(u32 at) {
  uint2 v;
  asm volatile("ld.shared.v2.b32 {%0, %1}, [%2];" : "=r"(v.x), "=r"(v.y) : "r"(at) : "memory");
  return v;
}

// A warp's 16 x 16 piece of a left operand. Each thread names half a row.
inline uint4 load_operand(u32 at) {
  uint4 v;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
               : "r"(at)
               : "memory");
  return v;
}

// Starts to copy 16 bytes, or to write 16 zeros.
inline void start_copy(u32 to, const void* from, bool real) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(from),
               "r"(real ? 16 : 0)
               : "memory");
}

inline void finish_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

// The copy engine moves boxes of a cache. What lies outside it reads as zero.
struct Box {
  int column, token, head, block;
};

// Policies for L2, as `createpolicy` would make them.
constexpr u64 EVICT_IN_TURN = 0x1000000000000000, EVICT_FIRST = 0x12f0000000000000;

inline void start_copy(u32 to, const TensorMap& map, Box box, u64 policy, Barrier done) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
      " [%0], [%1, {%3, %4, %5, %6}], [%2], %7;" ::"r"(to),
      "l"(&map), "r"(done.at), "r"(box.column), "r"(box.token), "r"(box.head), "r"(box.block),
      "l"(policy)
      : "memory");
}

// Into L2, which every write goes through. So this is safe before `await_inputs`.
inline void prefetch(const TensorMap& map, Box box) {
  asm volatile(
      "cp.async.bulk.prefetch.tensor.4d.L2.global.L2::cache_hint [%0, {%1, %2, %3, %4}], %5;" ::"l"(
          &map),
      "r"(box.column), "r"(box.token), "r"(box.head), "r"(box.block), "l"(EVICT_FIRST));
}

inline void prefetch(const short* line) { asm volatile("prefetch.global.L2 [%0];" ::"l"(line)); }

inline void prefetch(const TensorMap& map) { asm volatile("prefetch.tensormap [%0];" ::"l"(&map)); }

inline float exp2_fast(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// As Triton does.
inline float divide(float x, float y) {
  asm("div.full.f32 %0, %0, %1;" : "+f"(x) : "f"(y));
  return x;
}

// Two floats, rounded to the queries' type.
inline u32 pack(float low, float high) {
  u32 both;
  asm("cvt.rn." ELEMENT "x2.f32 %0, %1, %2;" : "=r"(both) : "f"(high), "f"(low));
  return both;
}

inline float from_float16(u32 bits) {
  float x;
  asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"((unsigned short)bits));
  return x;
}

// The two FP8 values in the low bits, as the queries' type, which holds them exactly.
inline u32 widen(u32 bits) {
  u32 both;
  asm("cvt.rn.f16x2." FP8_FORMAT "x2 %0, %1;" : "=r"(both) : "h"((unsigned short)bits));
  return BFLOAT16 ? pack(from_float16(both), from_float16(both >> 16)) : both;
}
