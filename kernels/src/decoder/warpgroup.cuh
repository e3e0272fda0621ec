// Hopper's asynchronous units: bulk copies into a ring of stages, and products issued by a warpgroup of 128 threads.

// A ring of stages that one thread fills and whole warps drain. Each side keeps its own `Turn`.
template <int MOST> struct Ring {
    Barrier full[MOST], empty[MOST];

    // One thread calls for each stage, and a barrier follows.
    DEVICE void init_stage(u32 stage, u32 draining_warps) { full[stage].init(1), empty[stage].init(draining_warps); }
};

struct Turn {
    u32 stage = 0, parity = 0;

    DEVICE void advance(u32 stages) {
        if (++stage == stages) stage = 0, parity ^= 1;
    }
};

// Copies contiguous bytes, and counts them on `done`.
DEVICE void copy_bulk(u32 to, const void* from, u32 bytes, Barrier& done) {
    asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];"
                 ::"r"(to), "l"(from), "r"(bytes), "r"(shared_address(&done)) : "memory");
}

// A barrier among some of a block's warps. Barrier 0 is that of __syncthreads.
DEVICE void sync_named(u32 barrier, u32 threads) { asm volatile("bar.sync %0, %1;" ::"r"(barrier), "r"(threads) : "memory"); }

DEVICE u32 warpgroup() { return uniform(threadIdx.x / 128); }

// True in one lane, and in a way that lets the compiler know. The whole warp calls.
DEVICE bool is_elected() {
    u32 elected;
    asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p; }" : "=r"(elected));
    return elected;
}

// Describes an operand in shared memory by the bytes between its 8 x 8 tiles along the two directions.
DEVICE u64 operand(u32 address, u32 along_sum, u32 across) {
    return (address & 0x3ffff) >> 4 | (along_sum >> 4) << 16 | u64(across >> 4) << 32;
}

DEVICE void begin_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
DEVICE void commit_products() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

// Waits for all but the last PENDING groups of products, among them the one that writes `c`.
template <int PENDING, int N> DEVICE void await_products(f32 (&c)[N][4]) {
    asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
#pragma unroll
    for (int i = 0; i < 4 * N; i++) asm volatile("" : "+f"(c[i / 4][i % 4])::"memory");
}

#define REGISTERS_16 "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15"
#define REGISTERS_32 REGISTERS_16 \
    ", " "%16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define REGISTERS_64 REGISTERS_32 \
    ", " "%32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47" \
    ", " "%48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define REGISTERS_112 REGISTERS_64 \
    ", " "%64, %65, %66, %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79" \
    ", " "%80, %81, %82, %83, %84, %85, %86, %87, %88, %89, %90, %91, %92, %93, %94, %95" \
    ", " "%96, %97, %98, %99, %100, %101, %102, %103, %104, %105, %106, %107, %108, %109, %110, %111"
#define REGISTERS_128 REGISTERS_112 \
    ", " "%112, %113, %114, %115, %116, %117, %118, %119, %120, %121, %122, %123, %124, %125, %126, %127"
#define SUMS_4(i) "+f"(c[i][0]), "+f"(c[i][1]), "+f"(c[i][2]), "+f"(c[i][3])
#define SUMS_16(i) SUMS_4(i), SUMS_4(i + 1), SUMS_4(i + 2), SUMS_4(i + 3)
#define SUMS_32(i) SUMS_16(i), SUMS_16(i + 4)
#define SUMS_64(i) SUMS_32(i), SUMS_32(i + 8)
#define SUMS_112(i) SUMS_64(i), SUMS_32(i + 16), SUMS_16(i + 24)
#define SUMS_128(i) SUMS_112(i), SUMS_16(i + 28)
#define WGMMA(N, SUMS, KEEP) \
    "{ .reg .pred keep; setp.ne.u32 keep, " KEEP ", 0; " \
    "wgmma.mma_async.sync.aligned.m64n" #N "k16.f32." T_NAME "." T_NAME " {" REGISTERS_##SUMS "}, "

// c (64 x N) = a (64 x 16) b (16 x N), plus c if `keep`. Each warp has 16 rows, laid out as for `multiply_add`.
// Here both operands are in shared memory, with the summed index contiguous.
#define FROM_SHARED(N, SUMS, KEEP, A_B) \
    DEVICE void start_product(f32 (&c)[N / 8][4], u64 a, u64 b, bool keep) { \
        asm volatile(WGMMA(N, SUMS, KEEP) A_B ", keep, 1, 1, 0, 0; }" : SUMS_##SUMS(0) : "r"(u32(keep)), "l"(a), "l"(b)); \
    }
FROM_SHARED(32, 16, "%16", "%17, %18")
FROM_SHARED(64, 32, "%32", "%33, %34")
FROM_SHARED(128, 64, "%64", "%65, %66")
FROM_SHARED(224, 112, "%112", "%113, %114")
FROM_SHARED(256, 128, "%128", "%129, %130")

// Here a is in registers, and b has its other index contiguous if TRANSPOSED.
#define FROM_REGISTERS(N, SUMS, KEEP, A_B, FLAG) \
    template <int TRANSPOSED> DEVICE void start_product(f32 (&c)[N / 8][4], const u32 (&a)[4], u64 b, bool keep) { \
        asm volatile(WGMMA(N, SUMS, KEEP) A_B ", keep, 1, 1, " FLAG "; }" \
                     : SUMS_##SUMS(0) : "r"(u32(keep)), "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "n"(TRANSPOSED)); \
    }
FROM_REGISTERS(64, 32, "%32", "{%33, %34, %35, %36}, %37", "%38")
FROM_REGISTERS(128, 64, "%64", "{%65, %66, %67, %68}, %69", "%70")
