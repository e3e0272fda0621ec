// Attention over pages with the instructions of every supported GPU, for a block of four warps.

constexpr int THREADS = 128;

// Streams pages [first, end) of one sequence and KV head through a few buffers in shared memory. Positions from
// `stored` on read as zero, since a page's old contents may be NaN.
struct PageStream {
    const Attention& p;
    T* buffers;
    u32 slot, kv_head, first, end, stored;
    u32 next_id;  // read a page ahead, so that no copy waits for the page table

    DEVICE T* buffer(u32 page) const { return buffers + (page - first) % STAGES * 2 * HALF_PAGE; }
    DEVICE u32 id(u32 page) const { return page < end ? p.page_id(slot, page) : 0; }

    DEVICE void fetch(u32 page, u32 page_id) const {
        if (page < end) {
            const T* from = p.page(page_id, kv_head);
            const u32 to = shared_address(buffer(page));
            const int filled = int(stored - page * PAGE);
#pragma unroll
            for (int i = 0; i < 2 * HALF_PAGE / 8; i += THREADS) {
                const u32 piece = i + threadIdx.x, token = piece / D % (PAGE / 8) * 8 + piece % 8;
                copy_async(to + piece * 16, from + piece * 8, int(token) < filled);
            }
        }
        commit_copies();
    }

    DEVICE void start() {
        u32 ids[STAGES];
#pragma unroll
        for (int stage = 0; stage < STAGES; stage++) ids[stage] = id(first + stage);
        next_id = id(first + STAGES);
#pragma unroll
        for (int stage = 0; stage < STAGES; stage++) fetch(first + stage, ids[stage]);
    }

    template <class Visit> DEVICE void for_each(Visit visit) {
        for (u32 page = first; page < end; page++) {
            await_copies<STAGES - 1>();
            __syncthreads();
            visit(page, buffer(page));
            __syncthreads();
            fetch(page + STAGES, next_id);
            next_id = id(page + STAGES + 1);
        }
    }
};

// One warp takes in KEYS keys of a buffer, and their values, using each fragment that it loads for all its queries.
// If `masked`, only the keys that pass `sees(query, key)` count.
template <int KEYS, int SETS, class Sees> DEVICE void absorb(Queries (&sets)[SETS], const T* keys, f32 scale, bool masked, Sees sees) {
    const int lane = threadIdx.x % 32;
    f32 scores[SETS][KEYS / 8][4] = {};
    const u32 key_row = shared_address(keys + place_of(lane % 8 + lane / 16 * 8) + lane / 8 % 2 * TILE);
#pragma unroll
    for (int step = 0; step < D / 16; step++)
#pragma unroll
        for (int k = 0; k < KEYS / 16; k++) {
            u32 b[4];
            load_tiles(b, key_row + (place_of(16 * k) + 2 * step * TILE) * sizeof(T));
#pragma unroll
            for (int set = 0; set < SETS; set++) {
                multiply_add(scores[set][2 * k], sets[set].q[step], b[0], b[1]);
                multiply_add(scores[set][2 * k + 1], sets[set].q[step], b[2], b[3]);
            }
        }

    u32 weights[SETS][KEYS / 16][4];
#pragma unroll
    for (int set = 0; set < SETS; set++) {
        if (masked) mask(scores[set], [&](u32 query, u32 key) { return sees(16 * set + query, key); });
        sets[set].weigh(scores[set], scale);
        sets[set].fade_outputs();
        to_fragments(scores[set], weights[set]);
    }

    const u32 value_row = shared_address(keys + HALF_PAGE + place_of(lane % 16) + lane / 16 * TILE);
#pragma unroll
    for (int k = 0; k < KEYS / 16; k++)
#pragma unroll
        for (int step = 0; step < D / 16; step++) {
            u32 b[4];
            load_tiles_transposed(b, value_row + (place_of(16 * k) + 2 * step * TILE) * sizeof(T));
#pragma unroll
            for (int set = 0; set < SETS; set++) {
                multiply_add(sets[set].output[2 * step], weights[set][k], b[0], b[1]);
                multiply_add(sets[set].output[2 * step + 1], weights[set][k], b[2], b[3]);
            }
        }
}
