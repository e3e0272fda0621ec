// What the decoder's kernels share: 16-bit values of type T, asynchronous copies, and tensor-core tiles.

constexpr u32 NONE = 0xffffffffu;

// One token of a step. A padding row has no slot.
struct TokenRow {
    u32 token, slot, position;
};

// N values that load and store as one.
template <class Value, int N> struct alignas(N * sizeof(Value)) Vector {
    Value at[N];
};

DEVICE float2 widen(u32 pair) { return make_float2(T{u16(pair)}.to_f32(), T{u16(pair >> 16)}.to_f32()); }
DEVICE T narrow(f32 value) { return T{u16(T::pair(value, 0.f))}; }
DEVICE uint2 narrow(float4 v) { return make_uint2(T::pair(v.x, v.y), T::pair(v.z, v.w)); }

// A value that is the same across the warp, in a form that lets the compiler know.
DEVICE u32 uniform(u32 value) { return __shfl_sync(ALL_LANES, value, 0); }

// Starts copying 16 bytes to shared memory, or writing zeros if `wanted` is false.
DEVICE void copy_async(u32 to, const void* from, bool wanted) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(from), "r"(wanted ? 16 : 0) : "memory");
}

// The same for what is read once, which is to be the first to leave the L2 cache.
DEVICE void stream_async(u32 to, const void* from, bool wanted) {
    u64 policy;
    asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
    asm volatile("cp.async.cg.shared.global.L2::cache_hint [%0], [%1], 16, %2, %3;"
                 ::"r"(to), "l"(from), "r"(wanted ? 16 : 0), "l"(policy) : "memory");
}

DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits for all but this thread's last PENDING groups of copies.
template <int PENDING> DEVICE void await_copies() { asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory"); }

// Loads four 8 x 8 tiles; lanes 8i to 8i + 7 give the addresses of the rows of tile i.
DEVICE void load_tiles(u32 (&tiles)[4], u32 row) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(tiles[0]), "=r"(tiles[1]), "=r"(tiles[2]), "=r"(tiles[3]) : "r"(row) : "memory");
}

DEVICE void load_tiles_transposed(u32 (&tiles)[4], u32 row) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(tiles[0]), "=r"(tiles[1]), "=r"(tiles[2]), "=r"(tiles[3]) : "r"(row) : "memory");
}

// c (16 x 8) += a (16 x 16) b (16 x 8). Lane l holds columns 2 (l % 4) and the next, of rows l / 4 and l / 4 + 8.
DEVICE void multiply_add(f32 (&c)[4], const u32 (&a)[4], u32 b0, u32 b1) {
    asm("mma.sync.aligned.m16n8k16.row.col.f32." T_NAME "." T_NAME ".f32"
        " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}
