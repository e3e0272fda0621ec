// Attention for sequences that are fed several tokens: one kernel fills the cache, and the next reads only that.

// Rotates the queries in place, and stores the keys and values. A block takes one token and 16 heads.
KERNEL __launch_bounds__(THREADS) store_keys(const __grid_constant__ Attention p) {
    let_next_kernel_start();
    const u32 token = p.decodes + blockIdx.x, index = blockIdx.y * (THREADS / 8) + threadIdx.x / 8;
    const u32 kv = index - p.query_heads;
    T* to = index < p.query_heads ? p.head(token, index)
            : kv < 2 * p.kv_heads ? p.cached(p.rows[token], kv % p.kv_heads, kv / p.kv_heads)
                                  : nullptr;
    prepare_head(p, token, index, to, nullptr);
}

// A block takes one query head and one tile of tokens, which its four warps divide. A warp keeps its queries and
// outputs in registers, and uses each fragment of keys or values that it loads for all of them.
KERNEL __launch_bounds__(THREADS) prefill(const __grid_constant__ Attention p) {
    constexpr int PER_WARP = TILE_TOKENS / 4, KEYS = D <= 64 ? 64 : 32;
    extern __shared__ __align__(16) u8 buffers[];
    let_next_kernel_start();

    const u32 head = blockIdx.x % p.query_heads, skipped = threadIdx.x / 32 * PER_WARP;
    const QueryTile tile = p.tiles[blockIdx.x / p.query_heads];
    const u32 end = tile.first_position + tile.rows, lowest = tile.first_position + skipped;
    const int count = int(tile.rows - skipped);
    PageStream stream = {p, reinterpret_cast<T*>(buffers), tile.slot, p.kv_head_of[head],
                         p.first_visible(tile.first_position) / PAGE, (end + PAGE - 1) / PAGE, end};

    wait_for_inputs();
    stream.start();
    Queries<PER_WARP / 16> queries([&](u32 query) { return p.head(tile.first_row + min(skipped + query, tile.rows - 1), head); });
    stream.for_each([&](u32 page, T* keys) {
#pragma unroll 1
        for (u32 offset = 0; offset < PAGE; offset += KEYS) {
            const u32 start = page * PAGE + offset;
            if (count <= 0 || start >= lowest + PER_WARP) break;
            const bool masked = start + KEYS - 1 > lowest || start < p.first_visible(lowest + PER_WARP - 1);
            // A key after the query makes the difference wrap, past any window.
            queries.absorb<KEYS>(keys + offset * PITCH, p.score_scale, masked,
                                 [&](u32 query, u32 key) { return lowest + query - (start + key) < p.window; });
        }
    });
    queries.finish(count, [&](int query, int column, float2 output, f32, f32 total) {
        const f32 scale = __frcp_rn(total);
        *reinterpret_cast<u32*>(p.output + (u64(tile.first_row + skipped + query) * p.query_heads + head) * D + column) =
            T::pair(output.x * scale, output.y * scale);
    });
}
