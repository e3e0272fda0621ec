// Precedes every source, in place of the toolkit's headers: number formats, warp reductions, dependent launch,
// clusters and barriers.

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;
using i32 = int;
using i64 = long long;
using f32 = float;

#define DEVICE __device__ __forceinline__
#define KERNEL extern "C" __global__ void

constexpr u32 ALL_LANES = 0xffffffffu;

DEVICE f32 negative_infinity() { return __uint_as_float(0xff800000u); }

// The 16-bit formats. A pair is two values in one register, the first in the low half.
struct bf16 {
    u16 bits;
    DEVICE f32 to_f32() const { return __uint_as_float(u32(bits) << 16); }
    DEVICE static u32 pair(f32 first, f32 second) {
        u32 both;
        asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(both) : "f"(second), "f"(first));
        return both;
    }
};

struct f16 {
    u16 bits;
    DEVICE f32 to_f32() const {
        f32 value;
        asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
        return value;
    }
    DEVICE static u32 pair(f32 first, f32 second) {
        u32 both;
        asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(both) : "f"(second), "f"(first));
        return both;
    }
};

// Reductions over aligned groups of WIDTH lanes. The whole warp calls, and every lane gets its group's result.
template <int WIDTH = 32, class T> DEVICE T warp_sum(T value) {
#pragma unroll
    for (int step = WIDTH / 2; step > 0; step /= 2) value += __shfl_xor_sync(ALL_LANES, value, step);
    return value;
}

template <int WIDTH = 32, class T> DEVICE T warp_max(T value) {
#pragma unroll
    for (int step = WIDTH / 2; step > 0; step /= 2) value = max(value, __shfl_xor_sync(ALL_LANES, value, step));
    return value;
}

// Programmatic dependent launch. Before Hopper kernels do not overlap, and these do nothing.
DEVICE void let_next_kernel_start() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.launch_dependents;");
#endif
}

DEVICE void wait_for_inputs() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

DEVICE u32 shared_address(const void* pointer) { return u32(__cvta_generic_to_shared(pointer)); }

// Hopper's clusters and transaction barriers.
#if __CUDA_ARCH__ >= 900

DEVICE u32 cluster_rank() {
    u32 rank;
    asm("mov.u32 %0, %%cluster_ctarank;" : "=r"(rank));
    return rank;
}

// The two halves of a barrier for all threads of the cluster. The relaxed arrival orders no memory.
DEVICE void cluster_arrive() { asm volatile("barrier.cluster.arrive.aligned;" ::: "memory"); }
DEVICE void cluster_arrive_relaxed() { asm volatile("barrier.cluster.arrive.relaxed.aligned;" ::: "memory"); }
DEVICE void cluster_wait() { asm volatile("barrier.cluster.wait.aligned;" ::: "memory"); }

// The same place as `mine` in the shared memory of block `rank` of the cluster.
DEVICE u32 cluster_address(const void* mine, u32 rank) {
    u32 theirs;
    asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(theirs) : "r"(shared_address(mine)), "r"(rank));
    return theirs;
}

// Stores at an address of the cluster, and counts the bytes on the barrier `done` there.
DEVICE void send_async(u32 to, uint4 data, u32 done) {
    asm volatile("st.async.shared::cluster.mbarrier::complete_tx::bytes.v4.b32 [%0], {%1, %2, %3, %4}, [%5];"
                 ::"r"(to), "r"(data.x), "r"(data.y), "r"(data.z), "r"(data.w), "r"(done) : "memory");
}

// A barrier in shared memory whose phase ends when its arrivals, and the bytes that they announced, are all in.
struct Barrier {
    u64 state;

    DEVICE void init(u32 arrivals) {
        asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(shared_address(this)), "r"(arrivals) : "memory");
        asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
    }
    DEVICE void arrive() { asm volatile("mbarrier.arrive.shared.b64 _, [%0];" ::"r"(shared_address(this)) : "memory"); }
    DEVICE void arrive_in(u32 rank) {
        asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(cluster_address(this, rank)) : "memory");
    }
    DEVICE void arrive_expecting(u32 bytes) {
        asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(shared_address(this)), "r"(bytes) : "memory");
    }

    // Waits for the end of the phase with this parity. On a new barrier, parity 1 has just ended. What other blocks
    // have SENT needs the wider scope.
    template <bool SENT = false> DEVICE void wait(u32 parity) {
#define TRY_WAIT(SCOPE) \
    asm volatile("{ .reg .pred p; mbarrier.try_wait.parity" SCOPE ".shared.b64 p, [%1], %2; selp.u32 %0, 1, 0, p; }" \
                 : "=r"(done) : "r"(shared_address(this)), "r"(parity) : "memory")
        for (u32 done = 0; !done;)
            if constexpr (SENT) TRY_WAIT(".acquire.cluster");
            else TRY_WAIT("");
#undef TRY_WAIT
    }
};

#endif
