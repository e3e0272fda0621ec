// Prefill attention on Hopper, for heads of 64 or 128.
//
// One thread streams pairs of pages into a ring, and each of two other warpgroups takes 64 queries. A warpgroup
// starts the scores of one stage together with the values of the last, and computes the softmax while those run.

constexpr int GROUPS = TILE_TOKENS / 64;
constexpr int KEYS = 2 * PAGE;
constexpr u32 HALF_PAGE_BYTES = HALF_PAGE * sizeof(T);  // a stage is two pages' keys, then their values
constexpr u32 NEXT_KEYS = 8 * D * sizeof(T), NEXT_COLUMNS = TILE * sizeof(T);

KERNEL __launch_bounds__(128 * (GROUPS + 1), 1) prefill(const __grid_constant__ Attention p) {
    extern __shared__ __align__(128) u8 buffers[];
    __shared__ Ring<RING_STAGES> ring;
    let_next_kernel_start();
    const Prefill job(p);
    if (job.is_skipped()) return;
    if (threadIdx.x < RING_STAGES) ring.init_stage(threadIdx.x, 4 * GROUPS);
    const u32 first = p.first_visible(job.tile.first_position) / KEYS * KEYS, group = warpgroup();
    const auto keys_in = [&](Turn turn) { return shared_address(buffers) + turn.stage * 4 * HALF_PAGE_BYTES; };
    __syncthreads();
    wait_for_inputs();

    Turn turn;
    if (group == GROUPS) {
        asm volatile("setmaxnreg.dec.sync.aligned.u32 24;");
        if (threadIdx.x % 128 != 0) return;
        const u32 kv_head = p.kv_head_of[job.head], last_page = (job.end() - 1) / PAGE;
        for (u32 start = first; start < job.end(); start += KEYS, turn.advance(RING_STAGES)) {
            // A lone last page is read twice; the mask hides the copy.
            const u32 ids[2] = {p.page_id(job.tile.slot, start / PAGE), p.page_id(job.tile.slot, min(start / PAGE + 1, last_page))};
            ring.empty[turn.stage].wait(turn.parity ^ 1);
            ring.full[turn.stage].arrive_expecting(4 * HALF_PAGE_BYTES);
#pragma unroll
            for (int i = 0; i < 4; i++)
                copy_bulk(keys_in(turn) + i * HALF_PAGE_BYTES, p.page(ids[i % 2], kv_head) + i / 2 * HALF_PAGE, HALF_PAGE_BYTES,
                          ring.full[turn.stage]);
        }
    } else {
        asm volatile("setmaxnreg.inc.sync.aligned.u32 240;");
        const u32 skipped = threadIdx.x / 32 * 16;
        Queries queries;
        job.load(queries, skipped);
        f32 scores[KEYS / 8][4];
        u32 weights[KEYS / 16][4];

        const auto start_scores = [&] {
            const u64 keys = operand(keys_in(turn), NEXT_COLUMNS, NEXT_KEYS);
            begin_products();
#pragma unroll
            for (int step = 0; step < D / 16; step++) start_product<0>(scores, queries.q[step], keys + step * (2 * NEXT_COLUMNS >> 4), step > 0);
            commit_products();
        };
        const auto start_values = [&](Turn of) {
            const u64 values = operand(keys_in(of) + 2 * HALF_PAGE_BYTES, NEXT_KEYS, NEXT_COLUMNS);
            begin_products();
#pragma unroll
            for (int step = 0; step < KEYS / 16; step++) start_product<1>(queries.output, weights[step], values + step * (2 * NEXT_KEYS >> 4), true);
            commit_products();
        };
        const auto weigh = [&](u32 start) {
            if (job.is_masked(skipped, 16, start, KEYS))
                mask(scores, [&](u32 query, u32 key) { return job.sees(skipped + query, start + key); });
            queries.weigh(scores, p.score_scale);
        };

        ring.full[0].wait(0);
        start_scores();
        await_products<0>(scores);
        weigh(first);
        to_fragments(scores, weights);
        for (u32 start = first + KEYS; start < job.end(); start += KEYS) {
            const Turn last = turn;
            turn.advance(RING_STAGES);
            ring.full[turn.stage].wait(turn.parity);
            start_scores();
            start_values(last);
            await_products<1>(scores);
            weigh(start);
            await_products<0>(queries.output);
            if (threadIdx.x % 32 == 0) ring.empty[last.stage].arrive();
            queries.fade_outputs();
            to_fragments(scores, weights);
        }
        start_values(turn);
        await_products<0>(queries.output);
        job.store(queries, skipped);
    }
}
