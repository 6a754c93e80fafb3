// wgmma, of 64 x 16 by 16 x 64 or 128: an asynchronous MMA, which a warpgroup issues and later
// waits for.
//
// In shared memory, operands lie in chunks of 64 x 64 with TMA's 128-byte swizzle: the eight
// 16-byte vectors of a row are permuted by the row's number, so that reads have no bank conflicts.

constexpr int CHUNK = 64;
constexpr int ROW_BYTES = 2 * CHUNK;
constexpr int CHUNK_BYTES = CHUNK * ROW_BYTES;

// The byte offset of a row's 16-byte vector, in chunks that stand side by side.
inline u32 swizzle(int row, int vec) {
  return vec / 8 * CHUNK_BYTES + row * ROW_BYTES + (vec % 8 ^ row % 8) * 16;
}

// A thread's part of a 64 x 64 accumulator: two rows, eight apart, and two columns in every eight.
struct Acc {
  float values[32];

  float& at(int row, int index) { return values[index / 2 * 4 + row * 2 + index % 2]; }

  static u32 m(int row) {
    u32 thread = thread_index();
    return thread % 128 / 32 * 16 + thread % 32 / 4 + 8 * row;
  }

  static int first_column() { return threadIdx.x % 4 * 2; }

  static constexpr int column(int index) { return index / 2 * 8 + index % 2; }  // from that one

  // Keeps the compiler from moving a use of these across a wgmma's issue or wait.
  void fence() {
#pragma unroll
    for (int i = 0; i < 32; ++i) asm volatile("" : "+f"(values[i])::"memory");
  }
};

// Reductions over the four lanes that share a row.
inline float quad_max(float x) {
  x = fmaxf(x, __shfl_xor_sync(FULL_MASK, x, 1));
  return fmaxf(x, __shfl_xor_sync(FULL_MASK, x, 2));
}

inline float quad_sum(float x) {
  x += __shfl_xor_sync(FULL_MASK, x, 1);
  return x + __shfl_xor_sync(FULL_MASK, x, 2);
}

// wgmma's descriptor of an operand in shared memory.
struct SmemDescriptor {
  u32 start;  // in units of 16 bytes

  explicit SmemDescriptor(u32 at) : start(at / 16) {}

  u64 plus(int bytes) const {
    constexpr u64 SWIZZLE_128B = 1ull << 62, STRIDE_OFFSET = u64(8 * ROW_BYTES / 16) << 32;
    constexpr u32 LEADING_OFFSET = CHUNK_BYTES / 16 << 16;  // to a second chunk
    return SWIZZLE_128B | STRIDE_OFFSET | start + (LEADING_OFFSET + bytes / 16);
  }
};

// clang-format off
#define EIGHT(v, i) \
  "+f"(v[i]), "+f"(v[i + 1]), "+f"(v[i + 2]), "+f"(v[i + 3]), \
  "+f"(v[i + 4]), "+f"(v[i + 5]), "+f"(v[i + 6]), "+f"(v[i + 7])
#define ACC_OPERANDS(v) EIGHT(v, 0), EIGHT(v, 8), EIGHT(v, 16), EIGHT(v, 24)
#define WGMMA(N) \
  "wgmma.mma_async.sync.aligned.m64n" #N "k16.f32." ELEMENT "." ELEMENT " {" \
  "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, " \
  "%16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define SECOND_ACC \
  ", %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47" \
  ", %48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
// clang-format on

// acc = a @ b.T, plus what it held if `accumulate`.
inline void wgmma(Acc& acc, u64 a, u64 b, bool accumulate) {
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %34, 0; " WGMMA(64) "}, %32, %33, p, 1, 1, 0, 0; }"
               : ACC_OPERANDS(acc.values)
               : "l"(a), "l"(b), "r"(u32(accumulate)));
}

// The same with `a` in registers. With TRANS_B it is a @ b.
template <bool TRANS_B = false>
inline void wgmma(Acc& acc, uint4 a, u64 b, bool accumulate) {
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %37, 0; " WGMMA(
                   64) "}, {%32, %33, %34, %35}, %36, p, 1, 1, %38; }"
               : ACC_OPERANDS(acc.values)
               : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "l"(b), "r"(u32(accumulate)),
                 "n"(int(TRANS_B)));
}

// Adds a @ b to two accumulators, where b is two chunks side by side.
inline void wgmma(Acc& low, Acc& high, uint4 a, u64 b) {
  asm volatile(WGMMA(128) SECOND_ACC "}, {%64, %65, %66, %67}, %68, 1, 1, 1, 1;"
               : ACC_OPERANDS(low.values), ACC_OPERANDS(high.values)
               : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "l"(b));
}

inline void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

inline void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

// Until at most the last PENDING commits are still running.
template <int PENDING>
inline void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}
