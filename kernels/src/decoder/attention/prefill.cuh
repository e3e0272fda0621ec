// Attention for sequences that are fed several tokens: one kernel fills the cache, and the next reads only that.

// A block stores one KV head of 32 positions. Padding gets zeros, so that whole pages can be read without NaN.
KERNEL __launch_bounds__(128) store_keys(const __grid_constant__ Attention p) {
    let_next_kernel_start();
    const QueryTile tile = p.tiles[blockIdx.x];
    const u32 kv_head = blockIdx.y, at = blockIdx.z * 32 + threadIdx.x / 4, row = tile.first_row + min(at, tile.rows - 1);
    if (blockIdx.z * 32 >= tile.rows + tile.padding) return;
    const Rotation rotate(p, row, p.key_norm);
    T* cached = at < tile.rows + tile.padding ? p.cached(tile.slot, tile.first_position + at, kv_head) : nullptr;

    wait_for_inputs();
    Head key, value;
    if (at < tile.rows) key.load(p.head(row, p.kv_index(kv_head, 0))), value.load(p.head(row, p.kv_index(kv_head, 1)));
    key = rotate(key);
    if (cached) key.scatter(cached, TILE), value.scatter(cached + HALF_PAGE, TILE);
}

// A block of the attention kernel takes one query head and one tile of tokens. An ENCODER's tile has as its first
// position the number of keys, and its queries see all of those.
struct Prefill {
    const Attention& p;
    u32 head;
    QueryTile tile;

    DEVICE explicit Prefill(const Attention& p) : p(p), head(blockIdx.x % p.query_heads), tile(p.tiles[blockIdx.x / p.query_heads]) {}
    DEVICE bool is_skipped() const { return p.only_last_tiles && !tile.is_last; }
    DEVICE u32 end() const { return ENCODER ? tile.first_position : tile.first_position + tile.rows; }
    DEVICE static u32 token(u32 skipped, int half) { return skipped + 8 * half + threadIdx.x % 32 / 4; }

    // Loads, norms and rotates the 16 queries after `skipped`. Those past the tile repeat its last.
    DEVICE void load(Queries& queries, u32 skipped) const {
        const auto row = [&](int half) { return tile.first_row + min(token(skipped, half), tile.rows - 1); };
        Head heads[2];
#pragma unroll
        for (int half = 0; half < 2; half++) heads[half].load(p.head(row(half), head));
#pragma unroll
        for (int half = 0; half < 2; half++) queries.set(half, Rotation(p, row(half), p.query_norm)(heads[half]));
    }

    // Whether any of `count` queries after `skipped` fails to see one of `keys` keys from `start`.
    DEVICE bool is_masked(u32 skipped, u32 count, u32 start, u32 keys) const {
        if (ENCODER) return start + keys > end();
        const u32 lowest = tile.first_position + skipped;
        return start + keys - 1 > lowest || start < p.first_visible(lowest + count - 1);
    }

    // A key after the query makes the difference wrap, past any window.
    DEVICE bool sees(u32 token, u32 key) const { return ENCODER ? key < end() : tile.first_position + token - key < p.window; }

    DEVICE void store(const Queries& queries, u32 skipped) const {
#pragma unroll
        for (int half = 0; half < 2; half++) {
            const f32 scale = __fdividef(1.f, warp_sum<4>(queries.total[half]));
            Head result;
#pragma unroll
            for (int i = 0; i < PAIRS; i++)
                result.pairs[i] = T::pair(queries.output[i][2 * half] * scale, queries.output[i][2 * half + 1] * scale);
            if (token(skipped, half) < tile.rows) result.store(p.result(tile.first_row + token(skipped, half), head));
        }
    }
};
