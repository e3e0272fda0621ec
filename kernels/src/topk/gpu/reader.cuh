// Reading a block's share of a row, and listing the entries that pass a bar.
//
// The aligned body of a row is cut into pieces of one 16-byte vector per lane, dealt to the team's blocks in turn, so
// that each block sees all of the row's trends. Each warp takes a run of its block's pieces, a tile at a time. Scores
// are compared in registers, as they are, into one bit each; only those that pass are read again and given a key.

#ifndef TILE_PIECES
#define TILE_PIECES 8
#endif
// A mask covers 4 pieces: bit w is the first score of a lane's word w, and bit 16 + w the second.
constexpr u32 MASKS = TILE_PIECES / 4;

extern __shared__ __align__(16) u64 list[];
// The entries that passed, which is more than were listed if they did not fit, and the best key among them.
__shared__ u32 list_count, list_best;

struct Tile {
    u32 words[MASKS][16];
};

struct Masks {
    u32 bits[MASKS];
};

// Which of 16 words' scores have a key of at most `key`, which is not NaN's.
DEVICE u32 compare(const u32 (&words)[16], u32 key) {
#if SCORE_F32
    // Summed in the mantissa of 2^23, since the multiply-add units are idle and the integer ones are not.
    const f32 bar = __uint_as_float(flip(key));
    f32 mask = 0x1p23f;
#pragma unroll
    for (u32 w = 0; w < 16; w++) mask = fmaf(__uint_as_float(words[w]) >= bar ? 1.0f : 0.0f, f32(1u << w), mask);
    return __float_as_uint(mask) & 0xffffu;
#else
    const u32 bars = flip(key) * 0x10001u;
    u32 mask = 0;
#pragma unroll
    for (u32 w = 0; w < 16; w++) mask |= halves_at_least(words[w], bars) & 0x10001u << w;
    return mask;
#endif
}

struct Reader {
    const Bits* scores;
    u32 length, index_shift;
    // Scores before the body, and vectors in it.
    u32 head, vectors;
    // Pieces in each block, and vectors from one of them to the next.
    u32 pieces, step;
    // The warp's run, in vectors.
    u32 begin, end;
    bool reads_edges;

    DEVICE Reader(const Bits* scores, u32 length, u32 rank, u32 team_log2) : scores(scores), length(length) {
        index_shift = __clz(length);
        head = min(length, u32(-u64(scores) % 16 / sizeof(Bits)));
        vectors = (length - head) / PER_VECTOR;
        step = 32 << team_log2;
        pieces = (vectors + step - 1) >> (5 + team_log2);
        begin = warp() * pieces / WARPS * step + 32 * rank;
        end = min(vectors, (warp() + 1) * pieces / WARPS * step);
        reads_edges = rank == 0 && warp() == 0 && vectors * PER_VECTOR != length;
    }

    DEVICE u64 entry(u32 index) const { return join(key_of(scores[index]), index << index_shift); }
    DEVICE u32 index_of(u64 entry) const { return u32(entry) >> index_shift; }

    // What lies past the run reads as NaN.
    DEVICE Tile load(u32 at) const {
        const uint4* mine = reinterpret_cast<const uint4*>(scores + head) + at + lane();
        Tile tile;
#pragma unroll
        for (u32 piece = 0; piece < TILE_PIECES; piece++) {
            uint4 vector = make_uint4(~0u, ~0u, ~0u, ~0u);
            if (at + lane() + piece * step < end) vector = mine[piece * step];
            u32* words = &tile.words[piece / 4][piece % 4 * 4];
            words[0] = vector.x, words[1] = vector.y, words[2] = vector.z, words[3] = vector.w;
        }
        return tile;
    }

    // A code names one score of a tile.
    DEVICE static u32 code(u32 mask, u32 bit) { return mask << 10 | lane() << 5 | bit; }
    DEVICE u32 decode(u32 at, u32 code) const {
        const u32 piece = (code >> 10) * 4 + (code >> 2 & 3), vector = at + piece * step + (code >> 5 & 31);
        return head + vector * PER_VECTOR + (code & 3) * PER_WORD + (PER_WORD == 2 ? code >> 4 & 1 : 0);
    }

    template <class Visit> DEVICE static void for_each_bit(u32 mask, Visit visit) {
        while (mask) {
            const u32 bit = bit_length(mask) - 1;
            mask ^= 1u << bit;
            visit(bit);
        }
    }

    // Marks the tile's entries up to `bar`. With WHOLE_KEYS the bar is the last entry of a key that is not NaN's.
    template <bool WHOLE_KEYS> DEVICE Masks mark(const Tile& tile, u32 at, u64 bar) const {
        Masks masks;
#pragma unroll
        for (u32 m = 0; m < MASKS; m++) {
            const u32 from = at + 4 * m * step;
            u32& mask = masks.bits[m] = 0;
            if (m > 0 && from >= end) continue;
            if (WHOLE_KEYS) {
                mask = compare(tile.words[m], bar >> 32);
                continue;
            }
            const u32 last_tie = index_of(bar), first_index = head + from * PER_VECTOR;
            const u32 key = u32(bar >> 32) - (first_index > last_tie);
            if (key < NAN_KEY) {
                mask = compare(tile.words[m], key);
            } else {
                for (u32 piece = 0; piece < 4 && from + lane() + piece * step < end; piece++)
                    mask |= (PER_WORD == 2 ? 0xf000fu : 0xfu) << 4 * piece;
            }
            if (last_tie - first_index < 4 * step * PER_VECTOR)
                for_each_bit(mask, [&](u32 bit) { mask ^= u32(entry(decode(at, code(m, bit))) > bar) << bit; });
        }
        return masks;
    }

    // Walks the run from its first tile until `visit(masks, at)` returns false, loading each tile during the visit of
    // the one before. `visit_edge(entry)` gets the entries up to `bar` that lie outside the body.
    template <bool WHOLE_KEYS, class Visit, class VisitEdge>
    DEVICE void scan(Tile tile, u64 bar, Visit visit, VisitEdge visit_edge) const {
        for (u32 at = begin; at < end;) {
            const Masks masks = mark<WHOLE_KEYS>(tile, at, bar);
            const u32 next = at + TILE_PIECES * step;
            if (next < end) tile = load(next);
            if (!visit(masks, at)) break;
            at = next;
        }
        if (reads_edges) {
            const u32 index = lane() < head ? lane() : lane() + vectors * PER_VECTOR;
            if (index < length && entry(index) <= bar) visit_edge(entry(index));
        }
    }

    template <class Visit> DEVICE void for_each_entry(u64 bar, Visit visit) const {
        const auto visit_masks = [&](const Masks& masks, u32 at) {
#pragma unroll
            for (u32 m = 0; m < MASKS; m++)
                for_each_bit(masks.bits[m], [&](u32 bit) { visit(entry(decode(at, code(m, bit)))); });
            return true;
        };
        scan<false>(load(begin), bar, visit_masks, visit);
    }

    // Appends the entries up to `bar` to the list, and gives up once they are more than `room`. Ends with a barrier.
    template <bool WHOLE_KEYS> DEVICE void collect(const Tile& first_tile, u64 bar, u32 room) const {
        u32 best = ~0u;
        const auto append = [&](const Masks& masks, u32 at) {
            u32 mine = 0, start = 0;
#pragma unroll
            for (u32 m = 0; m < MASKS; m++) mine += __popc(masks.bits[m]);
            const u32 total = __reduce_add_sync(ALL_LANES, mine);
            if (total == 0) return true;
            if (lane() == 0) start = fetch_add_shared(&list_count, total);
            const u32 before_mine = warp_prefix_sum(mine) - mine;
            start = __shfl_sync(ALL_LANES, start, 0);
            if (start + total > room) return false;

            // The divergent loop writes only codes. All lanes then share the work of turning them into entries.
            u32* slot = reinterpret_cast<u32*>(list + start + before_mine);
#pragma unroll
            for (u32 m = 0; m < MASKS; m++) for_each_bit(masks.bits[m], [&](u32 bit) { *slot = code(m, bit), slot += 2; });
            __syncwarp();
#pragma unroll 1
            for (u32 i = start + lane(); i < start + total; i += 64) {
                const u32 j = i + 32 < start + total ? i + 32 : i;
                const u64 one = entry(decode(at, u32(list[i]))), other = entry(decode(at, u32(list[j])));
                list[i] = one, list[j] = other;
                best = min(best, min(u32(one >> 32), u32(other >> 32)));
            }
            return true;
        };
        scan<WHOLE_KEYS>(first_tile, bar, append, [&](u64 entry) {
            const u32 slot = atomicAdd(&list_count, 1);
            if (slot < room) list[slot] = entry;
            best = min(best, u32(entry >> 32));
        });
        best = __reduce_min_sync(ALL_LANES, best);
        if (lane() == 0) atomicMin(&list_best, best);
        __syncthreads();
    }
};
