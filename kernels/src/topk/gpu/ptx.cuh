// The instructions of the top-k kernels that C++ has no words for.

#if SCORE_F32
#define WORD_TYPE ".f32"
#elif SCORE_F16
#define WORD_TYPE ".f16x2"
#else
#define WORD_TYPE ".bf16x2"
#endif

// The larger or the smaller of each score in two words. A NaN loses.
DEVICE u32 max_of_words(u32 a, u32 b) {
    asm("max" WORD_TYPE " %0, %0, %1;" : "+r"(a) : "r"(b));
    return a;
}

DEVICE u32 min_of_words(u32 a, u32 b) {
    asm("min" WORD_TYPE " %0, %0, %1;" : "+r"(a) : "r"(b));
    return a;
}

#if !SCORE_F32
// All ones in each half of `pair` that is at least that half of `bars`.
DEVICE u32 halves_at_least(u32 pair, u32 bars) {
    u32 passed;
#if SCORE_F16 || __CUDA_ARCH__ >= 900
    asm("set.ge.u32" WORD_TYPE " %0, %1, %2;" : "=r"(passed) : "r"(pair), "r"(bars));
#else
    const f32 bar = __uint_as_float(bars << 16);
    passed = (__uint_as_float(pair << 16) >= bar ? 0xffffu : 0) |
             (__uint_as_float(pair & 0xffff0000u) >= bar ? 0xffff0000u : 0);
#endif
    return passed;
}
#endif

DEVICE u32 highest_bit(u32 word) {
    u32 bit;
    asm("bfind.u32 %0, %1;" : "=r"(bit) : "r"(word));
    return bit;
}

// The sum of `value` over this lane and those before it.
DEVICE u32 warp_prefix_sum(u32 value) {
#pragma unroll
    for (u32 step = 1; step < 32; step *= 2)
        asm volatile("{ .reg .pred p; .reg .u32 t; shfl.sync.up.b32 t|p, %0, %1, 0, -1; @p add.u32 %0, %0, t; }"
                     : "+r"(value) : "r"(step));
    return value;
}

// The block's shared memory. Passing the address through a reduction makes the assembler keep it in a register, where
// it would otherwise derive it from a slow special register at each use.
extern __shared__ __align__(16) u8 shared_bytes[];
DEVICE void* shared_base() {
    return __cvta_shared_to_generic(__reduce_or_sync(ALL_LANES, shared_address(shared_bytes)));
}

// Keeps a pointer to global memory whole in registers, so that indexing it is one instruction.
template <class T> DEVICE T* pinned(T* pointer) {
    asm("" : "+l"(pointer));
    __builtin_assume(__isGlobal(pointer));
    return pointer;
}

// Leaves `words` as they are unless `wanted`.
DEVICE void load_vector_if(bool wanted, const uint4* vector, u32* words) {
    asm volatile("{ .reg .pred p; setp.ne.u32 p, %5, 0; @p ld.global.v4.u32 {%0, %1, %2, %3}, [%4]; }"
                 : "+r"(words[0]), "+r"(words[1]), "+r"(words[2]), "+r"(words[3]) : "l"(vector), "r"(u32(wanted)));
}

DEVICE void prefetch_l2(const void* address) { asm volatile("prefetch.global.L2 [%0];" ::"l"(address)); }

// One instruction each, without the handling of denormals.
#define APPROXIMATE(name, instruction) \
    DEVICE f32 name(f32 x) { \
        asm(instruction ".approx.ftz.f32 %0, %0;" : "+f"(x)); \
        return x; \
    }
APPROXIMATE(rough_inverse, "rcp")
APPROXIMATE(rough_sqrt, "sqrt")
APPROXIMATE(rough_log2, "lg2")
APPROXIMATE(rough_exp2, "ex2")

DEVICE u32 load_acquire(const u32* word) {
    u32 value;
    asm volatile("ld.acquire.gpu.u32 %0, [%1];" : "=r"(value) : "l"(word) : "memory");
    return value;
}

#if TEAM_CLUSTER
// Counts the bytes that other blocks send to this one, so that neither side needs a fence.
struct Mailbox : Barrier {
    // Each sender says, once for each delivery, how much it sends to block `rank`.
    DEVICE void announce(u32 rank, u32 bytes) {
        asm volatile("mbarrier.arrive.expect_tx.shared::cluster.b64 _, [%0], %1;" ::"r"(cluster_address(this, rank)), "r"(bytes)
                     : "memory");
    }

    DEVICE void send(u32 rank, void* place, uint4 data) { send_async(cluster_address(place, rank), data, cluster_address(this, rank)); }

    DEVICE void send(u32 rank, void* place, u64 data) {
        asm volatile("st.async.shared::cluster.mbarrier::complete_tx::bytes.b64 [%0], %1, [%2];"
                     ::"r"(cluster_address(place, rank)), "l"(data), "r"(cluster_address(this, rank)) : "memory");
    }

    DEVICE void add(u32 rank, u32* place, u32 amount) {
        asm volatile("red.async.relaxed.cluster.shared::cluster.mbarrier::complete_tx::bytes.add.u32 [%0], %1, [%2];"
                     ::"r"(cluster_address(place, rank)), "r"(amount), "r"(cluster_address(this, rank)) : "memory");
    }

    // Waits until it has filled once more than `deliveries` times.
    DEVICE void wait(u32 deliveries) { Barrier::wait<true>(deliveries % 2); }
};
#endif
