// An encoder's work on whole rows, a warp for each.

constexpr int THREADS = 128;
constexpr int QUADS = HIDDEN / 4;

DEVICE u32 row_of_warp() { return blockIdx.x * (THREADS / 32) + threadIdx.x / 32; }

struct ReadPatches {
    const u8* pixels;         // [rows][bytes]
    const f32* levels;        // [3][256]
    const float4* positions;  // [tile_rows][QUADS]
    T* values;                // [rows][columns], padded with zeros
    float4* residual;         // [rows][QUADS]
    u32 rows, tile_rows, bytes, columns;
};

// Turns pixels into a product's input, and starts the residual stream from the positions.
KERNEL __launch_bounds__(THREADS) read_patches(const ReadPatches p) {
    const u64 row = row_of_warp();
    if (row >= p.rows) return;
    const auto level = [&](u32 i) { return i < p.bytes ? p.levels[i % 3 * 256 + p.pixels[row * p.bytes + i]] : 0.f; };
#pragma unroll 4
    for (u32 i = threadIdx.x % 32 * 2; i < p.columns; i += 64)
        *reinterpret_cast<u32*>(p.values + row * p.columns + i) = T::pair(level(i), level(i + 1));
    for (u32 quad = threadIdx.x % 32; quad < QUADS; quad += 32)
        p.residual[row * QUADS + quad] = p.positions[u32(row) % p.tile_rows * QUADS + quad];
}

struct LayerNorm {
    const float4* residual;  // [rows][QUADS]
    const float4* weight;    // [QUADS]
    const float4* bias;      // [QUADS], or null for an RMS norm
    uint2* normed;           // [rows][QUADS]
    f32 epsilon;
    u32 rows;
};

// The row stays in registers, so it is read once, and the variance is taken about the mean.
KERNEL __launch_bounds__(THREADS) layer_norm(const LayerNorm p) {
    constexpr int EACH = (QUADS + 31) / 32;
    let_next_kernel_start();
    wait_for_inputs();
    const u64 row = row_of_warp();
    if (row >= p.rows) return;
    float4 values[EACH];
    const auto for_each = [&](auto visit) {
#pragma unroll
        for (int i = 0; i < EACH; i++)
            if (32 * i + threadIdx.x % 32 < QUADS) visit(values[i], 32 * i + threadIdx.x % 32);
    };

    f32 sum = 0.f, squares = 0.f;
    for_each([&](float4& v, u32 quad) { v = p.residual[row * QUADS + quad]; });
    for_each([&](float4& v, u32) { sum += v.x + v.y + v.z + v.w; });
    const f32 mean = p.bias ? warp_sum(sum) / HIDDEN : 0.f;
    for_each([&](float4& v, u32) {
        v = {v.x - mean, v.y - mean, v.z - mean, v.w - mean};
        squares += v.x * v.x + v.y * v.y + v.z * v.z + v.w * v.w;
    });
    const f32 scale = rsqrtf(warp_sum(squares) / HIDDEN + p.epsilon);
    for_each([&](float4& v, u32 quad) {
        const float4 w = p.weight[quad], b = p.bias ? p.bias[quad] : float4{};
        p.normed[row * QUADS + quad] =
            narrow(make_float4(v.x * scale * w.x + b.x, v.y * scale * w.y + b.y, v.z * scale * w.z + b.z, v.w * scale * w.w + b.w));
    });
}
