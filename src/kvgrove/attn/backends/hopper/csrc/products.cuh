// Matrix products of 64 x 16 by 16 x 64, which a group of four warps starts and later waits for.
//
// In shared memory, operands lie in chunks of 64 x 64. The eight 16-byte pieces of each row are
// permuted by the row's number, as the copy engine writes them, so that no two reads share a bank.

constexpr int CHUNK = 64;
constexpr int ROW_BYTES = 2 * CHUNK;
constexpr int CHUNK_BYTES = CHUNK * ROW_BYTES;

// Where a piece of a row lies, in chunks that stand side by side.
inline u32 piece_at(int row, int piece) {
  return piece / 8 * CHUNK_BYTES + row * ROW_BYTES + (piece % 8 ^ row % 8) * 16;
}

// A thread's part of a 64 x 64 result: two rows, eight apart, and two columns in every eight.
struct Sums {
  float values[32];

  float& at(int row, int index) { return values[index / 2 * 4 + row * 2 + index % 2]; }

  static int lane(int row) { return threadIdx.x % 128 / 32 * 16 + threadIdx.x % 32 / 4 + 8 * row; }

  static int first_column() { return threadIdx.x % 4 * 2; }

  static constexpr int column(int index) { return index / 2 * 8 + index % 2; }  // from that one

  // Keeps the compiler from moving a use of these across the start or the end of a product.
  void pin() {
#pragma unroll
    for (float& value : values) asm volatile("" : "+f"(value)::"memory");
  }
};

// A place in a chunk, as the tensor cores take it.
struct Operand {
  u32 sixteenths;

  explicit Operand(u32 at) : sixteenths(at / 16) {}

  u64 plus(int bytes) const {
    constexpr u64 PERMUTED = 1ull << 62, NEXT_ROWS = u64(8 * ROW_BYTES / 16) << 32;
    return PERMUTED | NEXT_ROWS | sixteenths + bytes / 16;
  }
};

// clang-format off
#define EIGHT(v, i) \
  "+f"(v[i]), "+f"(v[i + 1]), "+f"(v[i + 2]), "+f"(v[i + 3]), \
  "+f"(v[i + 4]), "+f"(v[i + 5]), "+f"(v[i + 6]), "+f"(v[i + 7])
#define SUMS(v) EIGHT(v, 0), EIGHT(v, 8), EIGHT(v, 16), EIGHT(v, 24)
#define PRODUCT \
  "wgmma.mma_async.sync.aligned.m64n64k16.f32." ELEMENT "." ELEMENT " {" \
  "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, " \
  "%16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31}, "
// clang-format on

// sums = a @ b.T, added to what they were if `add`.
inline void multiply(Sums& sums, u64 a, u64 b, bool add) {
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %34, 0; " PRODUCT "%32, %33, p, 1, 1, 0, 0; }"
               : SUMS(sums.values)
               : "l"(a), "l"(b), "r"(u32(add)));
}

// The same with `a` in registers. With UPRIGHT it is a @ b.
template <bool UPRIGHT = false>
inline void multiply(Sums& sums, uint4 a, u64 b, bool add) {
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %37, 0; " PRODUCT
               "{%32, %33, %34, %35}, %36, p, 1, 1, %38; }"
               : SUMS(sums.values)
               : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "l"(b), "r"(u32(add)), "n"(int(UPRIGHT)));
}

inline void begin_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

inline void end_products() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

// Until no more than the last so many batches of products are running.
template <int RUNNING>
inline void await_products() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(RUNNING) : "memory");
}
