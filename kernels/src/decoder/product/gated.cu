// The gate and up product of many tokens on Hopper. Its activation happens in registers, which saves writing and
// rereading an array twice the size of the result.
//
// Pairs of blocks stay resident and work through tiles of 256 tokens by 2 HALF matrix rows. Each block takes half of
// the tokens, and loads HALF of the rows into both. Results leave through the copy engine while the next tile starts.

constexpr u32 GATED_STAGES = 4, GATED_STAGE_BYTES = 3 * BOX_BYTES;
// Tiles are visited in bands of this many along the tokens, whose inputs stay in the L2 cache.
constexpr u32 BAND = 8;

struct GatedProduct {
    TensorMap weights, input, output;  // the output's boxes have 64 rows
    u32 token_tiles, row_tiles, chunks;
};

template <u32 HALF> DEVICE void gated_product(const GatedProduct& p) {
    constexpr u32 PIECES = HALF / 8;
    __shared__ Ring<GATED_STAGES> ring;
    let_next_kernel_start();
    if (threadIdx.x < GATED_STAGES) ring.init_stage(threadIdx.x, 2 * MULTIPLIERS / 32);
    __syncwarp();
    cluster_arrive();
    cluster_wait();
    wait_for_inputs();

    const u32 rank = cluster_rank(), lane = threadIdx.x % 32, group = warpgroup();
    const u32 boxes = uniform(shared_address(aligned_boxes()));
    const auto stage_at = [&](u32 stage) { return boxes + stage * GATED_STAGE_BYTES; };
    // This block's first token, and the tile's first row.
    const auto corner = [&](u32 tile) {
        const u32 band = tile / (BAND * p.row_tiles), inside = tile % (BAND * p.row_tiles);
        const u32 width = min(BAND, p.token_tiles - band * BAND);
        return uint2{(2 * (band * BAND + inside % width) + rank) * BOX_ROWS, inside / width * 2 * HALF};
    };
    const u32 tiles = p.token_tiles * p.row_tiles;

    if (group == 2 && is_elected()) {
        Turn turn;
        for (u32 tile = blockIdx.x / 2; tile < tiles; tile += gridDim.x / 2) {
            const uint2 at = corner(tile);
            for (u32 chunk = 0; chunk < p.chunks; chunk++, turn.advance(GATED_STAGES)) {
                Barrier& full = ring.full[turn.stage];
                ring.empty[turn.stage].wait(turn.parity ^ 1);
                full.arrive_expecting(BOX_BYTES + 2 * HALF * ROW_BYTES);
                load_box(stage_at(turn.stage), p.input, chunk * BOX_COLUMNS, at.x, full);
                asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
                             " [%0], [%1, {%2, %3}], [%4], %5;"
                             ::"r"(stage_at(turn.stage) + BOX_BYTES + rank * HALF * ROW_BYTES), "l"(&p.weights), "r"(chunk * BOX_COLUMNS),
                             "r"(at.y + rank * HALF), "r"(shared_address(&full)), "h"(u16(0b11)) : "memory");
            }
        }
    }
    if (group < 2) {
        Turn turn;
        u8* results = aligned_boxes() + GATED_STAGES * GATED_STAGE_BYTES + group * BOX_BYTES;  // two boxes of 64 rows
        const bool stores = threadIdx.x % 128 == 0;
        const auto release = [&](u32 stage) {
            if (lane < 2) ring.empty[stage].arrive_in(lane);
        };
        f32 sums[2 * PIECES][4] = {};
        for (u32 tile = blockIdx.x / 2; tile < tiles; tile += gridDim.x / 2) {
            u32 last = 0;
            for (u32 chunk = 0; chunk < p.chunks; chunk++, last = turn.stage, turn.advance(GATED_STAGES)) {
                ring.full[turn.stage].wait(turn.parity);
                multiply_boxes(sums, stage_at(turn.stage) + group * 64 * ROW_BYTES, stage_at(turn.stage) + BOX_BYTES, chunk > 0);
                asm volatile("wgmma.wait_group.sync.aligned 1;" ::: "memory");
                if (chunk > 0) release(last);
            }
            if (stores) asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory");
            sync_named(1 + group, 128);
            await_products<0>(sums);
            release(last);

#pragma unroll
            for (int piece = 0; piece < PIECES; piece++)
#pragma unroll
                for (int half = 0; half < 2; half++) {
                    const f32 *gate = sums[2 * piece] + 2 * half, *up = sums[2 * piece + 1] + 2 * half;
                    const u32 pair = T::pair(gated_silu(gate[0], up[0]), gated_silu(gate[1], up[1]));
                    // The second box ends with the tile, so it may repeat pieces of the first.
#pragma unroll
                    for (int box = 0; box < 2; box++) {
                        const u32 place = piece - box * (PIECES - 8), row = box * 64 + threadIdx.x % 128 / 32 * 16 + 8 * half + lane / 4;
                        if (place < 8) reinterpret_cast<u32*>(results + row * ROW_BYTES + (place ^ lane / 4) * 16)[lane % 4] = pair;
                    }
                }
            asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
            sync_named(1 + group, 128);
            if (stores) {
                const uint2 at = corner(tile);
                for (u32 box = 0; box < 2; box++)
                    asm volatile("cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [%0, {%1, %2}], [%3];"
                                 ::"l"(&p.output), "r"(at.y / 2 + box * (HALF - BOX_COLUMNS)), "r"(at.x + 64 * group),
                                 "r"(shared_address(results) + box * 64 * ROW_BYTES) : "memory");
                asm volatile("cp.async.bulk.commit_group;" ::: "memory");
            }
        }
        if (stores) asm volatile("cp.async.bulk.wait_group 0;" ::: "memory");
    }
    // No block leaves while its partner may still signal it.
    __syncwarp();
    cluster_arrive();
    cluster_wait();
}

KERNEL __launch_bounds__(BOX_THREADS, 1) gated_224(const __grid_constant__ GatedProduct p) { gated_product<112>(p); }
KERNEL __launch_bounds__(BOX_THREADS, 1) gated_256(const __grid_constant__ GatedProduct p) { gated_product<128>(p); }
