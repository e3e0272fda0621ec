// Precedes every source, in place of the toolkit's headers: number formats, warp reductions, dependent launch.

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
