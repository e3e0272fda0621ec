// Products of up to 128 tokens on Hopper, where reading the matrix still costs as much as multiplying.
//
// A cluster owns up to 128 matrix rows. Its blocks divide the columns, so that even a small matrix keeps every
// multiprocessor reading. A block's two warpgroups take 64 rows each, or else divide the columns further. So several
// warps, the parts, have sums for the same strip of 16 rows. They take turns at the tiles of 8 tokens: each is sent
// all the sums of its tiles, and finishes them.
//
// The ring is filled with weights before the kernel waits for its input.

constexpr int MOST_STAGES = 12;
// One more warp works out the norm's scales.
constexpr u32 SPLIT_THREADS = BOX_THREADS + 32, MULTIPLYING_WARPS = MULTIPLIERS / 32;

struct SplitProduct {
    TensorMap weights, input;
    Product product;
    u32 cluster_rows;
};

// One block's share of a product. A short stream's time is the latency of its loops' instructions, and there are far
// fewer where the compiler knows the addresses to be uniform.
template <int TILES> struct SplitBlock {
    struct Shared {
        Ring<MOST_STAGES> ring;
        Barrier received[MULTIPLYING_WARPS];
        f32 scales[8 * TILES];
    };

    const SplitProduct& all;
    Shared& shared;
    const Product& p = all.product;
    const u32 warp = uniform(threadIdx.x / 32), lane = threadIdx.x % 32;
    const u32 split = blockIdx.x, splits = gridDim.x, first_row = blockIdx.y * all.cluster_rows;
    const u32 chunks = (p.columns + BOX_COLUMNS - 1) / BOX_COLUMNS;
    const u32 first = uniform(split * chunks / splits), end = uniform((split + 1) * chunks / splits);
    // The products reach past the rows and tokens of a stage, and those sums are dropped.
    const u32 tiles = (p.tokens + 7) / 8, weight_bytes = uniform(all.cluster_rows * ROW_BYTES);
    const u32 stages = uniform(p.stages), stage_bytes = uniform(weight_bytes + 8 * tiles * ROW_BYTES);
    const u32 boxes = uniform(shared_address(aligned_boxes()));
    // 1 if each warpgroup is a part of its own.
    const u32 halved = all.cluster_rows <= 64, parts = splits << halved, first_part = split << halved;

    DEVICE void copy() const {
        Ring<MOST_STAGES>& ring = shared.ring;
        const auto load_weights = [&](u32 stage, u32 chunk) {
            ring.full[stage].arrive_expecting(stage_bytes);
            load_box(boxes + stage * stage_bytes, all.weights, chunk * BOX_COLUMNS, first_row, ring.full[stage]);
        };
        asm volatile("prefetch.tensormap [%0];" ::"l"(&all.input));
        for (u32 stage = 0; stage < min(stages, end - first); stage++) load_weights(stage, first + stage);
        await_input(p.order);
        Turn turn;
        for (u32 chunk = first; chunk < end; chunk++, turn.advance(stages)) {
            if (chunk >= first + stages) ring.empty[turn.stage].wait(turn.parity ^ 1), load_weights(turn.stage, chunk);
            load_box(boxes + turn.stage * stage_bytes + weight_bytes, all.input, chunk * BOX_COLUMNS, 0, ring.full[turn.stage]);
        }
    }

    DEVICE void note_scales() const {
        await_input(p.order);
        for (u32 round = first_part; round < tiles; round += parts)
            for (u32 tile = round; tile <= min(round + halved, tiles - 1); tile++) note_scale<4>(p, 8 * tile + lane / 4, shared.scales);
        sync_named(1, MULTIPLIERS + 32);
    }

    // A warpgroup multiplies COLUMNS of each stage, from these offsets in its weights and input.
    template <u32 COLUMNS> DEVICE void multiply(f32 (&sums)[TILES][4], u32 weights, u32 input) const {
        Turn turn;
        for (u32 chunk = first; chunk < end; chunk++, turn.advance(stages)) {
            const u32 stage = boxes + turn.stage * stage_bytes;
            shared.ring.full[turn.stage].wait(turn.parity);
            multiply_boxes<COLUMNS>(sums, stage + weights, stage + weight_bytes + input, true);
            await_products<0>(sums);
            if (lane == 0) shared.ring.empty[turn.stage].arrive();
        }
    }

    // [own tile][sending part][warp][lane]. It takes the place of the ring.
    DEVICE static TileSums* inbox() { return reinterpret_cast<TileSums*>(aligned_boxes()); }

    // Where a part's sums of a tile go: lane i knows for tile i.
    struct Route {
        u32 slot, address, barrier;
    };

    DEVICE Route route(u32 part, u32 strip) const {
        const u32 tile = lane % TILES, owner = tile % parts, their_warp = strip + 4 * (owner & halved);
        const u32 slot = (tile - owner + part) * MULTIPLIERS + 32 * their_warp;
        return {slot, cluster_address(inbox() + slot, owner >> halved), cluster_address(shared.received + their_warp, owner >> halved)};
    }

    // Waits for all the rings to be drained, and for the scales. Then starts the first `count` tiles on their way.
    DEVICE void deal(const f32 (&sums)[TILES][4], u32 count, Route route) const {
        if (splits > 1) cluster_arrive_relaxed();
        sync_named(1, MULTIPLIERS + 32);
        if (splits == 1) {
#pragma unroll
            for (int tile = 0; tile < TILES; tile++) {
                const u32 slot = __shfl_sync(ALL_LANES, route.slot, tile) + lane;
                if (tile < count) inbox()[slot] = tile_sums(sums[tile]);
            }
            return sync_named(2, MULTIPLIERS);
        }
        cluster_wait();
#pragma unroll
        for (int four = 0; four < TILES; four += 4) {
            u32 to[4], done[4];
#pragma unroll
            for (int i = 0; i < 4; i++) {
                to[i] = __shfl_sync(ALL_LANES, route.address, four + i) + lane * sizeof(TileSums);
                done[i] = __shfl_sync(ALL_LANES, route.barrier, four + i);
            }
#pragma unroll
            for (int i = 0; i < 4; i++) {
                const auto bits = [&](int at) { return __float_as_uint(sums[four + i][at]); };
                if (four + i < count) send_async(to[i], {bits(0), bits(1), bits(2), bits(3)}, done[i]);
            }
        }
    }

    DEVICE void multiply_and_finish() const {
        const u32 group = warp / 4, part = first_part + (group & halved), strip = halved ? warp % 4 : warp;
        const u32 own_tiles = (tiles + parts - 1 - part) / parts;
        const bool has_rows = 16 * strip < all.cluster_rows;
        const Finisher finisher(p, first_row + 16 * strip);
        const Route to = route(part, strip);
        if (lane == 0) shared.received[warp].arrive_expecting(own_tiles * parts * 32 * sizeof(TileSums));

        // Those of the next four tiles to finish.
        TileSums residuals[4];
        const auto load_residuals = [&] {
            wait_for_inputs();
#pragma unroll
            for (TileSums& residual : residuals) residual = {};
            if (p.kind != ADDED_SUMS) return;
            residuals[0] = finisher.residual(part), residuals[1] = finisher.residual(part + parts);
            if (own_tiles > 2) residuals[2] = finisher.residual(part + 2 * parts), residuals[3] = finisher.residual(part + 3 * parts);
        };
        // More tiles leave no registers for them.
        const bool loads_early = TILES <= 8 && p.order != FOLLOWS;
        if (loads_early) load_residuals();

        f32 sums[TILES][4] = {};
        if (halved) multiply<BOX_COLUMNS / 2>(sums, group * ROW_BYTES / 2, group * ROW_BYTES / 2);
        else multiply<BOX_COLUMNS>(sums, group * 64 * ROW_BYTES, 0);
        deal(sums, has_rows ? tiles : 0, to);
        if (!loads_early) load_residuals();
        if (!has_rows) return;
        if (splits > 1) shared.received[warp].template wait<true>(0);

        // Two tiles at a time, whose instructions overlap. A tile past the last stores nothing.
        finisher.by_kind([&](auto kind) {
#pragma unroll 1
            for (u32 own = 0; own < own_tiles; own += 2) {
                const u32 both[2] = {own, min(own + 1, own_tiles - 1)};
                TileSums totals[2] = {};
#pragma unroll 2
                for (u32 sender = 0; sender < parts; sender++)
#pragma unroll
                    for (int i = 0; i < 2; i++) add_to(totals[i], inbox()[(both[i] * parts + sender) * MULTIPLIERS + threadIdx.x]);
#pragma unroll
                for (int i = 0; i < 2; i++)
                    finisher.store(kind, (own + i) * parts + part, totals[i], shared.scales + 8 * (both[i] * parts + part), residuals[i]);
                if (p.kind != ADDED_SUMS || own + 2 >= own_tiles) continue;
#pragma unroll
                for (int i = 0; i < 2; i++) residuals[i] = residuals[i + 2], residuals[i + 2] = finisher.residual((own + i + 4) * parts + part);
            }
        });
    }
};

template <int TILES> DEVICE void split_product(const SplitProduct& all) {
    __shared__ typename SplitBlock<TILES>::Shared shared;
    announce_start(all.product.order);
    if (threadIdx.x < all.product.stages) shared.ring.init_stage(threadIdx.x, MULTIPLYING_WARPS);
    if (threadIdx.x < MULTIPLYING_WARPS) shared.received[threadIdx.x].init(1);
    __syncthreads();

    const SplitBlock<TILES> block = {all, shared};
    if (block.warp < MULTIPLYING_WARPS) block.multiply_and_finish();
    else if (block.warp > MULTIPLYING_WARPS) block.note_scales();
    else if (is_elected()) block.copy();
}

KERNEL __launch_bounds__(SPLIT_THREADS, 2) split_32(const __grid_constant__ SplitProduct p) { split_product<4>(p); }
KERNEL __launch_bounds__(SPLIT_THREADS, 2) split_64(const __grid_constant__ SplitProduct p) { split_product<8>(p); }
KERNEL __launch_bounds__(SPLIT_THREADS, 2) split_128(const __grid_constant__ SplitProduct p) { split_product<16>(p); }
