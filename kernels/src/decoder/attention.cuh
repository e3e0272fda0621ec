// What decode and prefill attention share: the paged cache, the rotation of a head, and the online softmax.
//
// A layer's cache is [page][KV head][keys, then values][PAGE tokens][D], so one head's page is one run of memory.
// Pages stream through STAGES buffers in shared memory, whose rows are padded to spread them over the banks.

constexpr int D = HEAD_DIM;
constexpr int THREADS = 128;
constexpr int PITCH = D + 8;
constexpr int STAGE = 2 * PAGE * PITCH;  // values in one buffer
constexpr f32 NO_SCORE = -1e30f;         // finite, so that a query that has seen no key yet computes no NaN

// Up to 16 query heads that read one KV head.
struct HeadGroup {
    u32 kv_head, first_query, queries, stores;
};

// Consecutive tokens of one sequence.
struct QueryTile {
    u32 first_row, rows, slot, first_position;
};

struct Attention {
    const TokenRow* rows;     // sequences fed one token come first
    const QueryTile* tiles;   // the other rows
    const u32* page_tables;   // [slots][table_len]
    const float2* rotations;  // [tokens][D / 2]
    T* qkv;                   // [tokens][query heads, key heads, value heads][D]
    T* output;                // [tokens][query heads][D]
    T* cache;
    const f32* query_norm;    // [D], or null
    const f32* key_norm;
    const HeadGroup* groups;
    const u32* kv_head_of;    // by query head
    f32* partials;
    u32* arrivals;
    f32 norm_epsilon, score_scale;  // the scale includes log2(e)
    u32 window, table_len, query_heads, kv_heads, decodes, unsplit_pages, least_pages;

    DEVICE T* head(u32 row, u32 index) const { return qkv + (u64(row) * (query_heads + 2 * kv_heads) + index) * D; }
    DEVICE u32 first_visible(u32 position) const { return position < window ? 0 : position - window + 1; }
    DEVICE u32 page_id(u32 slot, u32 page) const { return page_tables[slot * table_len + page]; }
    DEVICE T* page(u32 id, u32 kv_head) const { return cache + (u64(id) * kv_heads + kv_head) * (2 * PAGE * D); }

    // Where a token's key (kind 0) or value (kind 1) belongs.
    DEVICE T* cached(TokenRow row, u32 kv_head, u32 kind) const {
        return page(page_id(row.slot, row.position / PAGE), kv_head) + (kind * PAGE + row.position % PAGE) * D;
    }
};

// Eight lanes norm and rotate head `index` of a row of qkv (a value is only copied), and store it at `to` and at
// `also_to` unless they are null. The whole warp calls. It waits for the kernel's inputs once it holds all else.
DEVICE void prepare_head(const Attention& p, u32 row, u32 index, T* to, T* also_to) {
    constexpr int EACH = (D / 2 + 15) / 16;
    const bool rotates = index < p.query_heads + p.kv_heads;
    const f32* norm = !rotates ? nullptr : index < p.query_heads ? p.query_norm : p.key_norm;
    const auto column = [](int i) { return i * 16 + int(threadIdx.x % 8) * 2; };
    const auto mine = [&](int i) { return to && column(i) < D / 2; };

    float4 turns[EACH];
    float2 weights[EACH][2], x[EACH][2];
#pragma unroll
    for (int i = 0; i < EACH; i++) {
        turns[i] = mine(i) && rotates ? *reinterpret_cast<const float4*>(p.rotations + row * (D / 2) + column(i)) : float4{1, 0, 1, 0};
#pragma unroll
        for (int half = 0; half < 2; half++)
            weights[i][half] = mine(i) && norm ? *reinterpret_cast<const float2*>(norm + half * D / 2 + column(i)) : float2{1, 1};
    }

    wait_for_inputs();
    f32 squares = 0.f;
#pragma unroll
    for (int i = 0; i < EACH; i++)
#pragma unroll
        for (int half = 0; half < 2; half++) {
            x[i][half] = widen(mine(i) ? *reinterpret_cast<const u32*>(p.head(row, index) + half * D / 2 + column(i)) : 0);
            squares += x[i][half].x * x[i][half].x + x[i][half].y * x[i][half].y;
        }
    squares = warp_sum<8>(squares);
    const f32 scale = norm ? rsqrtf(squares / D + p.norm_epsilon) : 1.f;

#pragma unroll
    for (int i = 0; i < EACH; i++) {
        if (!mine(i)) continue;
        const float4 t = turns[i];
        const float2 a = {x[i][0].x * scale * weights[i][0].x, x[i][0].y * scale * weights[i][0].y};
        const float2 b = {x[i][1].x * scale * weights[i][1].x, x[i][1].y * scale * weights[i][1].y};
        const u32 halves[2] = {T::pair(a.x * t.x - b.x * t.y, a.y * t.z - b.y * t.w),
                               T::pair(b.x * t.x + a.x * t.y, b.y * t.z + a.y * t.w)};
#pragma unroll
        for (int half = 0; half < 2; half++) {
            *reinterpret_cast<u32*>(to + half * D / 2 + column(i)) = halves[half];
            if (also_to) *reinterpret_cast<u32*>(also_to + half * D / 2 + column(i)) = halves[half];
        }
    }
}

// Streams pages [first, end) of one sequence and KV head through shared memory. Positions from `stored` on read as
// zero, since a page's old contents may be NaN.
struct PageStream {
    const Attention& p;
    T* buffers;
    u32 slot, kv_head, first, end, stored;
    u32 next_id;  // read a page ahead, so that no copy waits for the page table

    DEVICE T* buffer(u32 page) const { return buffers + (page - first) % STAGES * STAGE; }
    DEVICE u32 id(u32 page) const { return page < end ? p.page_id(slot, page) : 0; }

    DEVICE void fetch(u32 page, u32 page_id) const {
        if (page < end) {
            const T* from = p.page(page_id, kv_head);
            const u32 to = shared_address(buffer(page));
            const int filled = int(stored - page * PAGE);
#pragma unroll
            for (int i = 0; i < 2 * PAGE * D / 8; i += THREADS) {
                const u32 piece = i + threadIdx.x, line = piece / (D / 8);
                copy_async(to + (piece + line) * 16, from + piece * 8, int(line % PAGE) < filled);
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

DEVICE f32 power_of_two(f32 exponent) {
    f32 result;
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(exponent));
    return result;
}

// One warp's attention for 16 x TILES queries. A lane holds parts of queries 16 tile + 8 half + lane / 4.
template <int TILES> struct Queries {
    u32 q[TILES][D / 16][4];
    f32 output[TILES][D / 8][4] = {};
    f32 highest[TILES][2], total[TILES][2] = {};  // `total` is this lane's share until `finish`

    // `row(i)` is the address of query i.
    template <class Row> DEVICE explicit Queries(Row row) {
        const int lane = threadIdx.x % 32;
#pragma unroll
        for (int tile = 0; tile < TILES; tile++)
#pragma unroll
            for (int half = 0; half < 2; half++) {
                highest[tile][half] = NO_SCORE;
                const u32* pairs = reinterpret_cast<const u32*>(row(16 * tile + 8 * half + lane / 4)) + lane % 4;
#pragma unroll
                for (int i = 0; i < D / 8; i++) q[tile][i / 2][i % 2 * 2 + half] = pairs[4 * i];
            }
    }

    // Takes in KEYS keys of a buffer, and their values. If `masked`, only those that pass `sees(query, key)` count.
    template <int KEYS, class Sees> DEVICE void absorb(const T* keys, f32 scale, bool masked, Sees sees) {
        const int lane = threadIdx.x % 32;
        f32 scores[TILES][KEYS / 8][4] = {};
        const u32 key_row = shared_address(keys + (lane % 8 + lane / 16 * 8) * PITCH + lane / 8 % 2 * 8);
#pragma unroll
        for (int step = 0; step < D / 16; step++)
#pragma unroll
            for (int k = 0; k < KEYS / 16; k++) {
                u32 b[4];
                load_tiles(b, key_row + (16 * k * PITCH + 16 * step) * sizeof(T));
#pragma unroll
                for (int tile = 0; tile < TILES; tile++) {
                    multiply_add(scores[tile][2 * k], q[tile][step], b[0], b[1]);
                    multiply_add(scores[tile][2 * k + 1], q[tile][step], b[2], b[3]);
                }
            }

        if (masked) {
#pragma unroll
            for (int i = 0; i < TILES * KEYS / 2; i++) {
                const int tile = i / (KEYS / 2), k = i / 4 % (KEYS / 8), part = i % 4;
                if (!sees(16 * tile + part / 2 * 8 + lane / 4, 8 * k + lane % 4 * 2 + part % 2)) scores[tile][k][part] = negative_infinity();
            }
        }

        u32 weights[TILES][KEYS / 16][4];
#pragma unroll
        for (int tile = 0; tile < TILES; tile++)
#pragma unroll
            for (int half = 0; half < 2; half++) {
                f32 best = negative_infinity();
#pragma unroll
                for (int k = 0; k < KEYS / 8; k++) best = max(best, max(scores[tile][k][2 * half], scores[tile][k][2 * half + 1]));
                best = max(warp_max<4>(best) * scale, highest[tile][half]);
                if (__any_sync(ALL_LANES, best > highest[tile][half])) {
                    const f32 fade = power_of_two(highest[tile][half] - best);
                    highest[tile][half] = best;
                    total[tile][half] *= fade;
#pragma unroll
                    for (int i = 0; i < D / 4; i++) output[tile][i / 2][2 * half + i % 2] *= fade;
                }
#pragma unroll
                for (int k = 0; k < KEYS / 8; k++) {
                    const f32 first = power_of_two(scores[tile][k][2 * half] * scale - best);
                    const f32 second = power_of_two(scores[tile][k][2 * half + 1] * scale - best);
                    total[tile][half] += first + second;
                    weights[tile][k / 2][k % 2 * 2 + half] = T::pair(first, second);
                }
            }

        const u32 value_row = shared_address(keys + (PAGE + lane % 16) * PITCH + lane / 16 * 8);
#pragma unroll
        for (int k = 0; k < KEYS / 16; k++)
#pragma unroll
            for (int step = 0; step < D / 16; step++) {
                u32 b[4];
                load_tiles_transposed(b, value_row + (16 * k * PITCH + 16 * step) * sizeof(T));
#pragma unroll
                for (int tile = 0; tile < TILES; tile++) {
                    multiply_add(output[tile][2 * step], weights[tile][k], b[0], b[1]);
                    multiply_add(output[tile][2 * step + 1], weights[tile][k], b[2], b[3]);
                }
            }
    }

    // Calls `store(query, column, two unnormalized outputs, highest score, total weight)` for the first `count` queries.
    template <class Store> DEVICE void finish(int count, Store store) {
        const int lane = threadIdx.x % 32;
#pragma unroll
        for (int tile = 0; tile < TILES; tile++)
#pragma unroll
            for (int half = 0; half < 2; half++) {
                const f32 weight = warp_sum<4>(total[tile][half]);
                const int query = 16 * tile + 8 * half + lane / 4;
                if (query >= count) continue;
#pragma unroll
                for (int i = 0; i < D / 8; i++)
                    store(query, 8 * i + lane % 4 * 2, float2{output[tile][i][2 * half], output[tile][i][2 * half + 1]}, highest[tile][half], weight);
            }
    }
};
