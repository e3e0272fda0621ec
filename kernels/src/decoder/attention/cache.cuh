// The paged KV cache, and heads on their way into it.
//
// Four lanes hold a head, as D / 8 pairs each. Attention does not care about the order of a head's columns, so the
// order is the one in which a lane's pairs are both whole vectors in memory and its fragments of a product.
//
// A layer's cache is [page][KV head][keys, then values][token / 8][pair][token % 8][lane]. A head's page is one run
// of memory, made of the 8 x 8 tiles that tensor cores read, so it is copied to shared memory as it is.
//
// Outside the cache a head has HEAD_WIDTH columns. Only an ENCODER's may be fewer than D, and are padded with zeros.

constexpr int D = HEAD_DIM;
constexpr int PAIRS = D / 8;
constexpr int WIDE = D % 64 == 0 ? 4 : D % 32 == 0 ? 2 : 1;  // pairs in a vector; half a head is whole vectors
constexpr int HALF_PAGE = PAGE * D;                          // the keys, or the values

// The column of this lane's pair i.
DEVICE int column_of(int i) { return (i / WIDE * 4 + threadIdx.x % 4) * 2 * WIDE + i % WIDE * 2; }

// Where a token's first pair lies in its half of a page. Its next pairs are TILE values apart.
constexpr int TILE = 64;
DEVICE int place_of(u32 token) { return token / 8 * 8 * D + token % 8 * 8; }

struct Head {
    u32 pairs[PAIRS] = {};

    DEVICE void load(const T* from) {
#pragma unroll
        for (int i = 0; i < PAIRS; i += WIDE) {
            if (HEAD_WIDTH < D && column_of(i) >= HEAD_WIDTH) continue;
            const auto vector = *reinterpret_cast<const Vector<u32, WIDE>*>(from + column_of(i));
#pragma unroll
            for (int j = 0; j < WIDE; j++) pairs[i + j] = vector.at[j];
        }
    }

    DEVICE void store(T* to) const {
#pragma unroll
        for (int i = 0; i < PAIRS; i += WIDE) {
            if (HEAD_WIDTH < D && column_of(i) >= HEAD_WIDTH) continue;
            Vector<u32, WIDE> vector;
#pragma unroll
            for (int j = 0; j < WIDE; j++) vector.at[j] = pairs[i + j];
            *reinterpret_cast<Vector<u32, WIDE>*>(to + column_of(i)) = vector;
        }
    }

    // Stores the pairs in fragment order, `stride` values apart.
    DEVICE void scatter(T* to, int stride) const {
#pragma unroll
        for (int i = 0; i < PAIRS; i++) reinterpret_cast<u32*>(to + i * stride)[threadIdx.x % 4] = pairs[i];
    }
};

// Up to 16 query heads that read one KV head.
struct HeadGroup {
    u32 kv_head, first_query, queries, stores;
};

// One block's share of a sequence that is fed one token.
struct DecodePart {
    u32 row, slot, position;
    u16 part, parts;
};

// Consecutive tokens of one sequence. After the last tile of a feed, `padding` positions fill up its page.
struct QueryTile {
    u32 first_row, rows, slot, first_position;
    u16 is_last, padding;
};

struct Attention {
    const DecodePart* parts;
    const QueryTile* tiles;
    const u32* page_tables;   // [slots][table_len]
    const float2* rotations;  // [tokens][D / 2]
    const T* qkv;             // [tokens][query heads, key heads, value heads][D]
    T* output;                // [tokens][query heads][D]
    T* cache;
    const f32* query_norm;    // [D], or null
    const f32* key_norm;
    const HeadGroup* groups;
    const u32* kv_head_of;    // by query head
    f32* partials;
    u32* arrivals;
    f32 norm_epsilon, score_scale;  // the scale includes log2(e)
    u32 window, table_len, query_heads, kv_heads, only_last_tiles;

    DEVICE const T* head(u32 row, u32 index) const { return qkv + (u64(row) * (query_heads + 2 * kv_heads) + index) * HEAD_WIDTH; }
    DEVICE u32 kv_index(u32 kv_head, u32 kind) const { return query_heads + kind * kv_heads + kv_head; }
    DEVICE T* result(u32 row, u32 query) const { return output + (u64(row) * query_heads + query) * HEAD_WIDTH; }
    DEVICE u32 first_visible(u32 position) const { return position < window ? 0 : position - window + 1; }
    DEVICE u32 page_id(u32 slot, u32 page) const { return page_tables[slot * table_len + page]; }
    DEVICE T* page(u32 id, u32 kv_head) const { return cache + (u64(id) * kv_heads + kv_head) * (2 * HALF_PAGE); }

    // Where a position's key belongs. Its value is HALF_PAGE further on.
    DEVICE T* cached(u32 slot, u32 position, u32 kv_head) const {
        return page(page_id(slot, position / PAGE), kv_head) + place_of(position % PAGE);
    }
};

#if ENCODER
// An encoder's heads are neither normed nor turned.
struct Rotation {
    DEVICE Rotation(const Attention&, u32, const f32*) {}
    DEVICE Head operator()(const Head& head) const { return head; }
};
#else
// The norm and the rope of one query or key head. It can be loaded before the kernel's inputs are ready.
struct Rotation {
    float4 turns[PAIRS / 2];
    float2 weights[PAIRS];
    f32 epsilon;
    bool norms;

    DEVICE Rotation(const Attention& p, u32 row, const f32* norm) : epsilon(p.norm_epsilon), norms(norm) {
#pragma unroll
        for (int i = 0; i < PAIRS / 2; i++) turns[i] = *reinterpret_cast<const float4*>(p.rotations + row * (D / 2) + column_of(i));
#pragma unroll
        for (int i = 0; i < PAIRS; i++) weights[i] = norm ? *reinterpret_cast<const float2*>(norm + column_of(i)) : float2{1, 1};
    }

    // The whole warp calls.
    DEVICE Head operator()(const Head& head) const {
        f32 squares[2] = {};
#pragma unroll
        for (int i = 0; i < PAIRS; i++) {
            const float2 x = widen(head.pairs[i]);
            squares[0] += x.x * x.x, squares[1] += x.y * x.y;
        }
        const f32 mean = warp_sum<4>(squares[0] + squares[1]) / D, scale = norms ? rsqrtf(mean + epsilon) : 1.f;
        const auto normed = [&](int i) {
            const float2 x = widen(head.pairs[i]);
            return float2{x.x * weights[i].x * scale, x.y * weights[i].y * scale};
        };
        Head turned;
#pragma unroll
        for (int i = 0; i < PAIRS / 2; i++) {
            const float2 a = normed(i), b = normed(i + PAIRS / 2);
            const float4 t = turns[i];
            turned.pairs[i] = T::pair(a.x * t.x - b.x * t.y, a.y * t.z - b.y * t.w);
            turned.pairs[i + PAIRS / 2] = T::pair(b.x * t.x + a.x * t.y, b.y * t.z + a.y * t.w);
        }
        return turned;
    }
};
#endif
