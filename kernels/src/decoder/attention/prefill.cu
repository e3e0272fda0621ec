// Prefill attention for any GPU and head size. Four warps divide the tile, and keep queries and outputs in registers.

KERNEL __launch_bounds__(THREADS) prefill(const __grid_constant__ Attention p) {
    constexpr int PER_WARP = TILE_TOKENS / 4, SETS = PER_WARP / 16, KEYS = D <= 64 ? 64 : 32;
    extern __shared__ __align__(128) u8 buffers[];
    let_next_kernel_start();

    const Prefill job(p);
    if (job.is_skipped()) return;
    const u32 skipped = threadIdx.x / 32 * PER_WARP;
    PageStream stream = {p, reinterpret_cast<T*>(buffers), job.tile.slot, p.kv_head_of[job.head],
                         p.first_visible(job.tile.first_position) / PAGE, (job.end() + PAGE - 1) / PAGE, job.end()};
    wait_for_inputs();
    stream.start();
    Queries queries[SETS];
#pragma unroll
    for (int set = 0; set < SETS; set++) job.load(queries[set], skipped + 16 * set);

    stream.for_each([&](u32 page, T* keys) {
#pragma unroll 1
        for (u32 offset = 0; offset < PAGE; offset += KEYS) {
            const u32 start = page * PAGE + offset;
            if (skipped >= job.tile.rows || start >= job.tile.first_position + skipped + PER_WARP) break;
            absorb<KEYS>(queries, keys + place_of(offset), p.score_scale, job.is_masked(skipped, PER_WARP, start, KEYS),
                         [&](u32 query, u32 key) { return job.sees(skipped + query, start + key); });
        }
    });
#pragma unroll
    for (int set = 0; set < SETS; set++) job.store(queries[set], skipped + 16 * set);
}
