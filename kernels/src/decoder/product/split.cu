// Products of up to 128 tokens on Hopper, where reading the matrix still costs as much as multiplying.
//
// A cluster owns 128 matrix rows. Its blocks divide the columns, so that even a small matrix keeps
// every multiprocessor reading, and then divide the tokens to add up their sums through distributed shared memory.
// The ring is filled with weights before the kernel waits for its input.

constexpr int MOST_STAGES = 8, MOST_SPLITS = 8;
constexpr int SUMS_PITCH = BOX_ROWS + 4;

struct SplitProduct {
    TensorMap weights, input;
    Product product;
};

template <int TOKENS> DEVICE void split_product(const SplitProduct& all) {
    constexpr u32 STAGE_BYTES = BOX_BYTES + TOKENS * ROW_BYTES;
    __shared__ Ring<MOST_STAGES> ring;
    const Product& p = all.product;
    let_next_kernel_start();
    if (threadIdx.x == 0) ring.init(p.stages, MULTIPLIERS / 32);
    __syncthreads();

    const u32 split = blockIdx.x, splits = gridDim.x, first_row = blockIdx.y * BOX_ROWS;
    const u32 chunks = (p.columns + BOX_COLUMNS - 1) / BOX_COLUMNS;
    const u32 first = split * chunks / splits, end = (split + 1) * chunks / splits;
    const u32 warp = threadIdx.x / 32, lane = threadIdx.x % 32, group = warpgroup();
    const auto stage_at = [&](u32 stage) { return shared_address(aligned_boxes()) + stage * STAGE_BYTES; };
    f32* shared_sums = reinterpret_cast<f32*>(aligned_boxes());  // [token][SUMS_PITCH], once the ring is drained

    // A warp finishes a token at a time.
    const Finisher<4, 32> finisher(p, first_row);
    const u32 stride = splits * (MULTIPLIERS / 32);
    u32 token = warp * splits + split;
    Finisher<4, 32>::Inputs inputs;

    Turn turn;
    if (threadIdx.x == MULTIPLIERS) {
        const auto load_weights = [&](u32 stage, u32 chunk) {
            ring.full[stage].arrive_expecting(STAGE_BYTES);
            load_box(stage_at(stage), all.weights, chunk * BOX_COLUMNS, first_row, ring.full[stage]);
        };
        asm volatile("prefetch.tensormap [%0];" ::"l"(&all.input));
        for (u32 stage = 0; stage < min(p.stages, end - first); stage++) load_weights(stage, first + stage);
        wait_for_inputs();
        for (u32 chunk = first; chunk < end; chunk++, turn.advance(p.stages)) {
            if (chunk >= first + p.stages) ring.empty[turn.stage].wait(turn.parity ^ 1), load_weights(turn.stage, chunk);
            load_box(stage_at(turn.stage) + BOX_BYTES, all.input, chunk * BOX_COLUMNS, 0, ring.full[turn.stage]);
        }
    }
    if (group < 2) {
        wait_for_inputs();
        inputs = finisher.load(token);
        f32 sums[TOKENS / 8][4] = {};
        for (u32 chunk = first; chunk < end; chunk++, turn.advance(p.stages)) {
            ring.full[turn.stage].wait(turn.parity);
            multiply_boxes(sums, stage_at(turn.stage) + group * 64 * ROW_BYTES, stage_at(turn.stage) + BOX_BYTES, true);
            await_products<0>(sums);
            if (lane == 0) ring.empty[turn.stage].arrive();
        }
        sync_named(1, MULTIPLIERS);
#pragma unroll
        for (int i = 0; i < TOKENS / 2; i++)
            shared_sums[(i / 4 * 8 + lane % 4 * 2 + i % 2) * SUMS_PITCH + 16 * warp + i % 4 / 2 * 8 + lane / 4] = sums[i / 4][i % 4];
    }
    __syncwarp();
    cluster_arrive();
    cluster_wait();

    for (; group < 2 && token < p.tokens; token += stride) {
        const auto next = finisher.load(token + stride);
        float4 parts[MOST_SPLITS] = {};
#pragma unroll
        for (int other = 0; other < MOST_SPLITS; other++)
            if (other < splits)
                asm volatile("ld.shared::cluster.v4.f32 {%0, %1, %2, %3}, [%4];"
                             : "=f"(parts[other].x), "=f"(parts[other].y), "=f"(parts[other].z), "=f"(parts[other].w)
                             : "r"(cluster_address(shared_sums + token * SUMS_PITCH + 4 * lane, other)) : "memory");
        Vector<f32, 4> total = {};
#pragma unroll
        for (const float4 part : parts) total.at[0] += part.x, total.at[1] += part.y, total.at[2] += part.z, total.at[3] += part.w;
        finisher.store(token, total, inputs);
        inputs = next;
    }
    // No block leaves while another reads its sums.
    cluster_arrive_relaxed();
    cluster_wait();
}

KERNEL __launch_bounds__(BOX_THREADS, 2) split_32(const __grid_constant__ SplitProduct p) { split_product<32>(p); }
KERNEL __launch_bounds__(BOX_THREADS, 2) split_64(const __grid_constant__ SplitProduct p) { split_product<64>(p); }
KERNEL __launch_bounds__(BOX_THREADS, 2) split_128(const __grid_constant__ SplitProduct p) { split_product<128>(p); }
