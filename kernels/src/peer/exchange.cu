// One-shot collectives: every rank sends its whole message to every other. Blocks wait for the peers' blocks, so a
// grid is never larger than what is resident at once, and all ranks launch the same one.

constexpr u32 QUADS = HIDDEN / 4;
constexpr u32 PARTS = (QUADS + THREADS - 1) / THREADS;

struct Sum {
    Link link;
    float4* values;        // [rows][QUADS]: this rank's terms, and then the sums
    const float4* weight;  // [QUADS], or null for no norm
    uint2* normed;         // [rows][QUADS]
    f32 epsilon;
    u32 rows;
    u32 overlaps;          // whether the next kernel may start early
};

// The sum of `value` over a row's threads, with the same bits in each. Its blocks send theirs through the rank's own slot.
DEVICE f32 row_sum(Exchange& exchange, u32 row, f32 value) {
    __shared__ f32 by_warp[THREADS / 32];
    const u32 lane = threadIdx.x % 32, rank = exchange.link.rank;
    value = warp_sum(value);
    if (lane == 0) by_warp[threadIdx.x / 32] = value;
    __syncthreads();
    value = warp_sum(lane < THREADS / 32 ? by_warp[lane] : 0.f);
    if (PARTS > 1) {
        if (threadIdx.x == 0) exchange.send(rank, row * PARTS + blockIdx.x % PARTS, __float_as_uint(value));
        u32 part = 0;
        if (lane < PARTS) exchange.await([&] { return exchange.peek(rank, row * PARTS + lane, part) ? RANKS : rank; });
        value = warp_sum(__uint_as_float(part));
    }
    __syncthreads();
    return value;
}

// Sums rows over the ranks, in rank order, and norms them. A thread has four values, and PARTS blocks have a row, so
// that no one multiprocessor carries all of its traffic.
KERNEL __launch_bounds__(THREADS) sum_and_norm(const __grid_constant__ Sum p) {
    if (p.overlaps) let_next_kernel_start();
    const u32 quad = blockIdx.x % PARTS * THREADS + threadIdx.x, stride = gridDim.x / PARTS;
    const bool active = quad < QUADS;
    const float4 weight = active && p.weight ? p.weight[quad] : float4{};
    const auto load = [&](u32 row) { return active && row < p.rows ? p.values[row * QUADS + quad] : float4{}; };

    wait_for_inputs();
    float4 next = load(blockIdx.x / PARTS);
    Exchange exchange(p.link);
    for (u32 row = blockIdx.x / PARTS; row < p.rows; row += stride) {
        const float4 mine = next;
        next = load(row + stride);
        float4 sum = {};
        if (active) {
            // A row's first pairs come before its second pairs, so that a warp's stores are contiguous.
            const u32 low = row * HIDDEN + 2 * quad, high = low + HIDDEN / 2;
#pragma unroll
            for (u32 ahead = 1; ahead < RANKS; ahead++) {
                exchange.send((p.link.rank + ahead) % RANKS, low, mine.x, mine.y);
                exchange.send((p.link.rank + ahead) % RANKS, high, mine.z, mine.w);
            }
            float4 theirs[RANKS - 1];
            exchange.await_peers([&](u32 other, u32 peer) {
                return exchange.peek(peer, low, theirs[other].x, theirs[other].y) & exchange.peek(peer, high, theirs[other].z, theirs[other].w);
            });
#pragma unroll
            for (int rank = 0; rank < RANKS; rank++) {
                const float4 before = theirs[rank < RANKS - 1 ? rank : 0], after = theirs[rank > 0 ? rank - 1 : 0];
                const float4 term = rank < p.link.rank ? before : rank > p.link.rank ? after : mine;
                sum = rank == 0 ? term : make_float4(sum.x + term.x, sum.y + term.y, sum.z + term.z, sum.w + term.w);
            }
            p.values[row * QUADS + quad] = sum;
        }
        if (!p.weight) continue;
        const f32 squares = row_sum(exchange, row, sum.x * sum.x + sum.y * sum.y + sum.z * sum.z + sum.w * sum.w);
        const f32 scale = rsqrtf(squares / HIDDEN + p.epsilon);
        if (active)
            p.normed[row * QUADS + quad] = make_uint2(T::pair(sum.x * scale * weight.x, sum.y * scale * weight.y),
                                                      T::pair(sum.z * scale * weight.z, sum.w * scale * weight.w));
    }
    exchange.end(p.rows * HIDDEN, p.weight && PARTS > 1 ? p.rows * PARTS : 0);
}

struct Gather {
    Link link;
    u32* all;  // [RANKS][stride], with this rank's words in place
    u64 stride;
    u32 words;
};

KERNEL __launch_bounds__(THREADS) gather(const __grid_constant__ Gather p) {
    Exchange exchange(p.link);
    for (u32 at = blockIdx.x * THREADS + threadIdx.x; at < p.words; at += gridDim.x * THREADS) {
        const u32 mine = p.all[p.link.rank * p.stride + at];
#pragma unroll
        for (u32 ahead = 1; ahead < RANKS; ahead++) exchange.send((p.link.rank + ahead) % RANKS, at, mine);
        u32 theirs[RANKS - 1];
        exchange.await_peers([&](u32 other, u32 peer) { return exchange.peek(peer, at, theirs[other]); });
        // Later kernels index by what is gathered, so a rank that has halted repeats its own words, which are well formed.
#pragma unroll
        for (u32 other = 0; other < RANKS - 1; other++) p.all[exchange.peer(other) * p.stride + at] = exchange.halted ? mine : theirs[other];
    }
    exchange.end(p.words, 0);
}
