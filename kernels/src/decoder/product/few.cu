// Products of a few tokens with a row-major matrix, bound by reading the matrix once.
//
// A block owns 16 matrix rows, and its warps take turns along them, 64 columns at a time. Each warp streams its
// columns through a ring of its own in shared memory, so the main loop has no block barrier. The ring is filled
// with weights before the kernel waits for its input, which keeps memory busy while the kernel before it drains.

constexpr int WARPS = 8;
constexpr int TILE_ROWS = 16;
constexpr int CHUNK = 64;                   // columns in a stage of the ring
constexpr int LINE = CHUNK * sizeof(T);     // a stage is 16 lines of weights, then a line for each token

// The 16-byte pieces of a line are permuted, so that a column of pieces spans all banks.
DEVICE u32 piece_offset(int line, int piece) { return line * LINE + ((piece ^ line) & 7) * 16; }

// The count in `cp.async.wait_group` must be a constant.
template <int MOST = 7> DEVICE void await_all_but(int pending) {
    if constexpr (MOST == 0) await_copies<0>();
    else if (pending >= MOST) await_copies<MOST>();
    else await_all_but<MOST - 1>(pending);
}

template <int TOKEN_TILES> DEVICE void few_token_product(const Product& p) {
    extern __shared__ __align__(128) u8 rings[];
    __shared__ f32 scales[8 * TOKEN_TILES];
    announce_start(p.order);

    const int warp = uniform(threadIdx.x / 32), lane = threadIdx.x % 32;
    const int tokens = p.tokens, stages = p.stages, first_row = blockIdx.x * TILE_ROWS;
    const int stage_bytes = (TILE_ROWS + tokens) * LINE, ring_bytes = stages * stage_bytes;
    const u32 ring = shared_address(rings) + warp * ring_bytes;
    const int chunks = ((int(p.columns) + CHUNK - 1) / CHUNK + WARPS - 1 - warp) / WARPS;

    // Starts copying this warp's chunk of up to 4 x `quads` rows; a lane takes one piece of every fourth.
    const auto fetch = [&](auto copy, u32 to, const T* from, int rows, int quads, int chunk) {
        const u32 column = (chunk * WARPS + warp) * CHUNK + lane % 8 * 8;
        const bool inside = column < p.columns;
#pragma unroll
        for (int quad = 0; quad < quads; quad++) {
            const int line = quad * 4 + lane / 8;
            if (line < rows) copy(to + piece_offset(line, lane), from + (inside ? line * p.columns + column : 0), inside);
        }
    };
    const T* weights = p.weights + u64(first_row) * p.columns;
    const int rows = min(TILE_ROWS, int(p.rows) - first_row);
    const auto fetch_weights = [&](int stage, int chunk) { fetch(stream_async, ring + stage * stage_bytes, weights, rows, 4, chunk); };
    const auto fetch_input = [&](int stage, int chunk) {
        fetch(copy_async, ring + stage * stage_bytes + TILE_ROWS * LINE, p.input, tokens, 2 * TOKEN_TILES, chunk);
    };

    for (int stage = 0; stage < min(stages, chunks); stage++) fetch_weights(stage, stage);
    const Finisher finisher(p, first_row);

    await_input(p.order);
    for (int stage = 0; stage < min(stages, chunks); stage++) fetch_input(stage, stage);
    commit_copies();
    // At the end, each of the first warps finishes a tile of tokens.
    TileSums residual;
    if (p.order != FOLLOWS) residual = finisher.residual(warp);
    if (2 * warp < tokens) note_scale<16>(p, threadIdx.x / 16, scales);
    await_copies<0>();

    f32 sums[TOKEN_TILES][4] = {};
    for (int chunk = 0, stage = 0; chunk < chunks; chunk++, stage = stage + 1 == stages ? 0 : stage + 1) {
        if (chunk >= stages) await_all_but(stages - 1);
        __syncwarp();
        const u32 lines = ring + stage * stage_bytes;
        u32 w[4][4];
#pragma unroll
        for (int step = 0; step < 4; step++) load_tiles(w[step], lines + piece_offset(lane % 16, 2 * step + lane / 16));
#pragma unroll
        for (int tile = 0; tile < TOKEN_TILES; tile++)
#pragma unroll
            for (int half = 0; half < 2; half++) {
                u32 x[4];
                load_tiles(x, lines + TILE_ROWS * LINE + piece_offset(min(tile * 8 + lane % 8, tokens - 1), 4 * half + lane / 8));
                multiply_add(sums[tile], w[2 * half], x[0], x[1]);
                multiply_add(sums[tile], w[2 * half + 1], x[2], x[3]);
            }
        __syncwarp();
        if (chunk + stages < chunks) {
            fetch_weights(stage, chunk + stages);
            fetch_input(stage, chunk + stages);
        }
        commit_copies();
    }
    if (p.order == FOLLOWS) wait_for_inputs(), residual = finisher.residual(warp);

    // The warps leave their sums at the start of their rings.
    const auto sums_of = [&](int warp, int tile) { return reinterpret_cast<TileSums*>(rings + warp * ring_bytes) + 32 * tile + lane; };
#pragma unroll
    for (int tile = 0; tile < TOKEN_TILES; tile++) *sums_of(warp, tile) = tile_sums(sums[tile]);
    __syncthreads();
    if (warp >= TOKEN_TILES) return;

    TileSums total = *sums_of(0, warp);
#pragma unroll
    for (int other = 1; other < WARPS; other++) add_to(total, *sums_of(other, warp));
    finisher.by_kind([&](auto kind) { finisher.store(kind, warp, total, scales + 8 * warp, residual); });
}

KERNEL __launch_bounds__(WARPS * 32, 4) few_8(const Product p) { few_token_product<1>(p); }
KERNEL __launch_bounds__(WARPS * 32, 4) few_16(const Product p) { few_token_product<2>(p); }

// The gated activation after a product that cuBLASLt ran: a thread turns 8 gate and 8 up values into 8 results.
struct Gate {
    const uint4* input;
    uint4* output;
    u64 count;
};

KERNEL gate(const Gate p) {
    let_next_kernel_start();
    wait_for_inputs();
    const u64 at = u64(blockIdx.x) * blockDim.x + threadIdx.x;
    if (at >= p.count) return;
    const auto both = [](u32 gates, u32 ups) {
        const float2 gate = widen(gates), up = widen(ups);
        return T::pair(gated_silu(gate.x, up.x), gated_silu(gate.y, up.y));
    };
    const uint4 gates = p.input[2 * at], ups = p.input[2 * at + 1];
    p.output[at] = make_uint4(both(gates.x, ups.x), both(gates.y, ups.y), both(gates.z, ups.z), both(gates.w, ups.w));
}
