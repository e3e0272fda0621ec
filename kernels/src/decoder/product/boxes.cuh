// Products of boxes that Hopper's copy engine brings to shared memory: rows of 64 columns, in its 128-byte swizzle.

constexpr u32 BOX_COLUMNS = 64, ROW_BYTES = BOX_COLUMNS * sizeof(T);
constexpr u32 BOX_ROWS = 128, BOX_BYTES = BOX_ROWS * ROW_BYTES;
// Two warpgroups multiply, and one more warp copies.
constexpr u32 MULTIPLIERS = 256, BOX_THREADS = MULTIPLIERS + 32;

struct alignas(64) TensorMap {
    u64 opaque[16];
};

// The block's dynamic shared memory, from the first address at which the swizzle starts over.
DEVICE u8* aligned_boxes() {
    extern __shared__ u8 boxes[];
    return boxes + (-shared_address(boxes) & 1023);
}

// Copies a box, and counts its bytes on `done`. What lies outside the array reads as zero.
DEVICE void load_box(u32 to, const TensorMap& array, u32 column, u32 row, Barrier& done) {
    asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%2, %3}], [%4];"
                 ::"r"(to), "l"(&array), "r"(column), "r"(row), "r"(shared_address(&done)) : "memory");
}

// A warpgroup starts sums (+)= a bᵀ, for 64 rows of box a and 8 N rows of box b.
template <u32 COLUMNS = BOX_COLUMNS, int N> DEVICE void multiply_boxes(f32 (&sums)[N][4], u32 a, u32 b, bool keep) {
    const auto swizzled = [](u32 address) { return operand(address, 16, 8 * ROW_BYTES) | 1ull << 62; };
    begin_products();
#pragma unroll
    for (int step = 0; step < COLUMNS / 16; step++) start_product(sums, swizzled(a) + 2 * step, swizzled(b) + 2 * step, keep || step > 0);
    commit_products();
}
