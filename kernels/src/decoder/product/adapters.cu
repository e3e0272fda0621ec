// Low-rank deltas, with another adapter for each row: `reduce` multiplies the input by the down matrices, and `expand`
// multiplies that by the up matrices, adds it to the product and applies the activation.
//
// Both work on tiles of 16 token rows that share an adapter. A product may sum in any order, so each lane loads whole
// vectors straight into its fragments, from weights that it fetches before it waits for its input.

constexpr int THREADS = 256, WARPS = THREADS / 32;

// Rows past the last are NONE. So is the adapter of rows that have none.
struct AdapterTile {
    u32 adapter, rows[16];
};

// Where one adapter's matrices start among the weights. Its rank is a multiple of 16, and 0 if it has no delta here.
struct Factors {
    u64 down;  // [parts][rank][columns]
    u64 up;    // [rows, part after part][rank], scaled
    u64 rank;
};

struct Adapted {
    const AdapterTile* tiles;
    const Factors* factors;    // [adapters]
    const T* weights;
    const T* input;            // [tokens][columns]
    const f32* input_squares;  // [tokens][4 SQUARE_QUADS] if the input still lacks its norm's scale, or null
    f32* reduced;              // [tile][split][16][width]: the splits' sums add up to input x down
    const T* product;          // [tokens][rows], for VALUES and GATED
    void* output;
    f32 input_epsilon;
    u32 adapters, rows, columns, splits, width, parts, part_ends[MOST_PARTS];
    Output kind;
    Order order;  // of `reduce`

    DEVICE Factors of(const AdapterTile& tile) const { return tile.adapter < adapters ? factors[tile.adapter] : Factors{}; }
    DEVICE f32* sums(u32 tile, u32 split, u32 token) const { return reduced + (u64(tile * splits + split) * 16 + token) * width; }
};

template <class Value, class From> DEVICE Value load_if(bool wanted, const From* from) {
    return wanted ? *reinterpret_cast<const Value*>(from) : Value{};
}

// Grid: splits of the columns x 16 rows of the down matrices x tiles.
KERNEL __launch_bounds__(THREADS) reduce(const __grid_constant__ Adapted p) {
    constexpr int STEPS = SPLIT_COLUMNS / WARPS / 32;
    __shared__ f32 by_warp[WARPS][16][16];
    announce_start(p.order);
    const AdapterTile& tile = p.tiles[blockIdx.z];
    const Factors factors = p.of(tile);
    if (16 * blockIdx.y >= p.parts * factors.rank) return wait_for_inputs();

    const u32 warp = threadIdx.x / 32, lane = threadIdx.x % 32;
    const u32 rows[2] = {tile.rows[lane / 4], tile.rows[lane / 4 + 8]}, finished = tile.rows[threadIdx.x / 16];
    const u32 own = warp * 32 * STEPS + lane % 4 * 8;
    uint4 weights[2][STEPS], inputs[2][STEPS];
    const auto fetch = [&](uint4 (&to)[STEPS], const T* matrix, u32 row, u32 start) {
#pragma unroll
        for (int step = 0; step < STEPS; step++) {
            const u32 column = start + own + 32 * step;
            to[step] = load_if<uint4>(row != NONE && column < p.columns, matrix + u64(row) * p.columns + column);
        }
    };
    const auto fetch_weights = [&](u32 start) {
#pragma unroll
        for (int half = 0; half < 2; half++) fetch(weights[half], p.weights + factors.down, 16 * blockIdx.y + 8 * half + lane / 4, start);
    };
    fetch_weights(blockIdx.x * SPLIT_COLUMNS);

    await_input(p.order);
    f32 squares = 0.f, sums[2][4] = {};
    for (u32 start = blockIdx.x * SPLIT_COLUMNS; start < p.columns; start += p.splits * SPLIT_COLUMNS) {
#pragma unroll
        for (int half = 0; half < 2; half++) fetch(inputs[half], p.input, rows[half], start);
        if (p.input_squares && finished != NONE && start == blockIdx.x * SPLIT_COLUMNS) squares = load_squares<16>(p.input_squares, finished);
#pragma unroll
        for (int step = 0; step < STEPS; step++)
#pragma unroll
            for (int half = 0; half < 2; half++) {
                const uint4 low = inputs[0][step], high = inputs[1][step], w = weights[half][step];
                multiply_add(sums[half], {low.x, high.x, low.y, high.y}, w.x, w.y);
                multiply_add(sums[half], {low.z, high.z, low.w, high.w}, w.z, w.w);
            }
        fetch_weights(start + p.splits * SPLIT_COLUMNS);
    }
#pragma unroll
    for (int i = 0; i < 8; i++) by_warp[warp][lane / 4 + i % 4 / 2 * 8][i / 4 * 8 + lane % 4 * 2 + i % 2] = sums[i / 4][i % 4];
    __syncthreads();

    f32 sum = 0.f;
#pragma unroll
    for (int other = 0; other < WARPS; other++) sum += by_warp[other][threadIdx.x / 16][threadIdx.x % 16];
    if (p.input_squares) sum *= norm_scale<16>(squares, p.input_epsilon);
    if (finished != NONE) p.sums(blockIdx.z, blockIdx.x, threadIdx.x / 16)[16 * blockIdx.y + threadIdx.x % 16] = sum;
    // One block is enough to keep the kernel from ending before the one that it follows.
    if (blockIdx.x + blockIdx.y + blockIdx.z == 0) wait_for_inputs();
}

// Eight consecutive results of one token: columns 2j and 2j + 1 are in the accumulator `sums[j]`, from `at`.
DEVICE void load_eight(const Adapted& p, u64 index, f32 (*sums)[4], int at) {
    if (p.kind == ADDED_SUMS) {
        const auto* from = reinterpret_cast<const Vector<float2, 2>*>(static_cast<const f32*>(p.output) + index);
        const Vector<float2, 2> quads[2] = {from[0], from[1]};
#pragma unroll
        for (int j = 0; j < 4; j++) sums[j][at] = quads[j / 2].at[j % 2].x, sums[j][at + 1] = quads[j / 2].at[j % 2].y;
    } else if (p.kind != SUMS) {
        const auto pairs = *reinterpret_cast<const Vector<u32, 4>*>(p.product + index);
#pragma unroll
        for (int j = 0; j < 4; j++) sums[j][at] = widen(pairs.at[j]).x, sums[j][at + 1] = widen(pairs.at[j]).y;
    }
}

// When gated, these are the gates, and the next four accumulators hold the ups.
DEVICE void store_eight(const Adapted& p, u64 index, const f32 (*sums)[4], int at, bool is_gated) {
    if (p.kind == SUMS || p.kind == ADDED_SUMS) {
        auto* to = reinterpret_cast<float4*>(static_cast<f32*>(p.output) + index);
#pragma unroll
        for (int j = 0; j < 4; j += 2) to[j / 2] = {sums[j][at], sums[j][at + 1], sums[j + 1][at], sums[j + 1][at + 1]};
        return;
    }
    const auto value = [&](int j, int i) { return is_gated ? gated_silu(sums[j][at + i], sums[j + 4][at + i]) : sums[j][at + i]; };
    Vector<u32, 4> pairs;
#pragma unroll
    for (int j = 0; j < 4; j++) pairs.at[j] = T::pair(value(j, 0), value(j, 1));
    *reinterpret_cast<Vector<u32, 4>*>(static_cast<T*>(p.output) + (is_gated ? index / 2 : index)) = pairs;
}

// Grid: EXPANDED_ROWS rows of the matrix x tiles. A warp takes 64 rows, in an order that leaves each lane with 16
// consecutive results of two tokens: when gated, 8 gates and their ups.
KERNEL __launch_bounds__(THREADS) expand(const __grid_constant__ Adapted p) {
    static_assert(EXPANDED_ROWS == 64 * WARPS);
    constexpr u32 CHUNK = 64;  // of the rank
    __shared__ __align__(16) T reduced[MOST_PARTS][16][CHUNK + 16];
    let_next_kernel_start();
    const AdapterTile& tile = p.tiles[blockIdx.y];
    const Factors factors = p.of(tile);
    const u32 rank = factors.rank, lane = threadIdx.x % 32, first = blockIdx.x * EXPANDED_ROWS + threadIdx.x / 32 * 64;
    if (tile.rows[0] == NONE || (rank == 0 && (p.kind == VALUES || p.kind == ADDED_SUMS))) return wait_for_inputs();

    // The row of `up` that this lane gives to accumulator j, or NONE.
    const auto up_row = [&](int j) {
        const u32 row = first + lane / 8 * 16 + 2 * j + lane / 4 % 2;
        return row >= p.rows ? NONE : p.kind == GATED ? row / 8 % 2 * (p.rows / 2) + row / 16 * 8 + row % 8 : row;
    };
    // Those rows, and four bits for the part of each.
    u32 up_rows[8], up_parts = 0;
#pragma unroll
    for (int j = 0; j < 8; j++) {
        up_rows[j] = up_row(j);
#pragma unroll
        for (int part = 0; part < MOST_PARTS; part++) up_parts += u32(up_rows[j] >= p.part_ends[part]) << 4 * j;
    }
    uint2 up[8];
    const auto fetch_up = [&](u32 start) {
#pragma unroll
        for (int j = 0; j < 8; j++)
            up[j] = load_if<uint2>(up_rows[j] != NONE, p.weights + factors.up + u64(up_rows[j]) * rank + start + lane % 4 * 4);
    };
    if (rank > 0) fetch_up(0);
    const u32 rows[2] = {tile.rows[lane / 4], tile.rows[lane / 4 + 8]}, own = first + lane % 4 * 16;
    const bool stages = tile.rows[threadIdx.x / 16] != NONE;

    wait_for_inputs();
    f32 sums[8][4] = {};
#pragma unroll
    for (int i = 0; i < 4; i++)
        if (rows[i / 2] != NONE && own + i % 2 * 8 < p.rows) load_eight(p, u64(rows[i / 2]) * p.rows + own + i % 2 * 8, sums + i % 2 * 4, i / 2 * 2);

    for (u32 start = 0; start < rank; start += CHUNK) {
        // Sixteen threads add up the splits of each token.
        const u32 quads = min(CHUNK, rank - start) / 4;
        for (u32 i = threadIdx.x % 16; i < p.parts * quads; i += 16) {
            float4 sum = {};
#pragma unroll 16
            for (u32 split = 0; split < (stages ? p.splits : 0); split++) {
                const float4 add = reinterpret_cast<const float4*>(p.sums(blockIdx.y, split, threadIdx.x / 16) + i / quads * rank + start)[i % quads];
                sum = {sum.x + add.x, sum.y + add.y, sum.z + add.z, sum.w + add.w};
            }
            reinterpret_cast<uint2*>(reduced[i / quads][threadIdx.x / 16])[i % quads] = narrow(sum);
        }
        __syncthreads();
        for (u32 step = 0; step < quads; step += 4) {
            // A row takes part only in the product of its own part.
            for (u32 part = 0; part < p.parts; part++) {
                const uint2 low = reinterpret_cast<const uint2*>(reduced[part][lane / 4])[step + lane % 4];
                const uint2 high = reinterpret_cast<const uint2*>(reduced[part][lane / 4 + 8])[step + lane % 4];
#pragma unroll
                for (int j = 0; j < 8; j++) {
                    const uint2 w = (up_parts >> 4 * j & 15) == part ? up[j] : uint2{};
                    multiply_add(sums[j], {low.x, high.x, low.y, high.y}, w.x, w.y);
                }
            }
            if (start + 4 * step + 16 < rank) fetch_up(start + 4 * step + 16);
        }
        __syncthreads();
    }

#pragma unroll
    for (int half = 0; half < 2; half++) {
        if (rows[half] == NONE || own >= p.rows) continue;
        const u64 index = u64(rows[half]) * p.rows + own;
        store_eight(p, index, sums, 2 * half, p.kind == GATED);
        if (p.kind != GATED && own + 8 < p.rows) store_eight(p, index + 8, sums + 4, 2 * half, false);
    }
}
