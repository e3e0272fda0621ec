// Reading a block's share of a row, and listing the entries that pass a bar.
//
// The aligned body of a row is cut into pieces of one 16-byte vector per lane, dealt to the team's blocks in turn, so
// that each block sees all of the row's trends. Each warp takes a run of its block's pieces, a tile at a time. Scores
// are compared in registers, as they are, into one bit each; only those that pass are read again and given a key.

#ifndef TILE_PIECES
#define TILE_PIECES 8
#endif
#ifndef PREFETCH
#define PREFETCH 1
#endif
#ifndef DENSE
#define DENSE 2
#endif
// A mask covers 4 pieces: bit w is the first score of a lane's word w, and bit 16 + w the second.
constexpr u32 MASKS = TILE_PIECES / 4;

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

template <class Visit> DEVICE void for_each_bit(u32 mask, Visit visit) {
    while (mask) {
        const u32 bit = highest_bit(mask);
        mask ^= 1u << bit;
        visit(bit);
    }
}

struct Reader {
    const Bits* scores;
    u32 length;
    // Scores before the body, and vectors in it.
    u32 head, vectors;
    // Pieces in each block, and vectors from one of them to the next.
    u32 pieces, step;
    // The warp's run, in vectors.
    u32 begin, end;

    DEVICE Reader(const Bits* row, u32 length, u32 rank, u32 team_log2) : scores(pinned(row)), length(length) {
        head = min(length, -u32(u64(row)) % 16 / u32(sizeof(Bits)));
        vectors = (length - head) / PER_VECTOR;
        step = 32 << team_log2;
        pieces = (vectors + step - 1) >> (5 + team_log2);
        begin = warp() * pieces / WARPS * step + 32 * rank;
        end = min(vectors, (warp() + 1) * pieces / WARPS * step);
    }

    DEVICE u64 entry(u32 key, u32 index) const {
        return join(SPARE_BITS ? key << SPARE_BITS | index >> bit_length(length >> SPARE_BITS) : key, index);
    }

    DEVICE u64 entry(u32 index) const { return entry(key_of(scores[index]), index); }

    // What lies past the run reads as NaN.
    DEVICE Tile load(u32 at) const {
        const uint4* body = pinned(reinterpret_cast<const uint4*>(scores + head));
        Tile tile;
#pragma unroll
        for (u32 piece = 0; piece < TILE_PIECES; piece++) {
            const u32 mine = at + lane() + piece * step;
            uint4 vector = make_uint4(~0u, ~0u, ~0u, ~0u);
            if (mine < end) vector = body[mine];
            u32* words = &tile.words[piece / 4][piece % 4 * 4];
            words[0] = vector.x, words[1] = vector.y, words[2] = vector.z, words[3] = vector.w;
        }
        return tile;
    }

    // Starts the tile after the one `at` on its way to L2, one line for each lane.
    DEVICE void prefetch_after(u32 at) const {
        const u32 mine = at + (TILE_PIECES + lane() / 4) * step + lane() % 4 * 8;
        if (mine < end) prefetch_l2(scores + head + mine * PER_VECTOR);
    }

    // The index of this lane's first score under mask `m` of the tile `at`, and the distance from there to a bit's.
    DEVICE u32 origin(u32 at, u32 m) const { return head + (at + 4 * m * step + lane()) * PER_VECTOR; }
    DEVICE u32 offset(u32 bit) const {
        const u32 word = PER_WORD == 2 ? bit % 16 : bit;
        return word / 4 * ((step - 1) * PER_VECTOR) + word * PER_WORD + (PER_WORD == 2 ? bit / 16 : 0);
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
                mask = compare(tile.words[m], key_in(bar));
                continue;
            }
            // Scores that tie with the bar pass up to some index, so all but one of a row's masks take all or none.
            const u32 first = min(origin(at, m), length - 1), last = min(first + offset(16 * PER_WORD - 1), length - 1);
            const bool some_ties = entry(key_in(bar), first) <= bar, all_ties = entry(key_in(bar), last) <= bar;
            const u32 key = key_in(bar) - !some_ties;
            if (key < NAN_KEY) {
                mask = compare(tile.words[m], key);
            } else {
                for (u32 piece = 0; piece < 4 && from + lane() + piece * step < end; piece++)
                    mask |= (PER_WORD == 2 ? 0xf000fu : 0xfu) << 4 * piece;
            }
            if (some_ties && !all_ties)
                for_each_bit(mask, [&](u32 bit) { mask ^= u32(entry(first + offset(bit)) > bar) << bit; });
        }
        return masks;
    }

    // Walks the run from its first tile until `visit(masks, at)` returns false. `visit_edge(entry)` gets the entries
    // up to `bar` that lie outside the body.
    template <bool WHOLE_KEYS, class Visit, class VisitEdge>
    DEVICE void scan(Tile tile, u64 bar, Visit visit, VisitEdge visit_edge) const {
        for (u32 at = begin; visit(mark<WHOLE_KEYS>(tile, at, bar), at) && (at += TILE_PIECES * step) < end;) {
            tile = load(at);
            if (PREFETCH == 2) prefetch_after(at);
        }
        // The first warp of the leader is the one whose thread and run both begin at zero.
        if (vectors * PER_VECTOR != length && begin + warp() == 0) {
            const u32 index = lane() < head ? lane() : lane() + vectors * PER_VECTOR;
            if (index < length && entry(index) <= bar) visit_edge(entry(index));
        }
    }

    template <class Visit> DEVICE void for_each_entry(u64 bar, Visit visit) const {
        const auto visit_masks = [&](const Masks& masks, u32 at) {
#pragma unroll
            for (u32 m = 0; m < MASKS; m++)
                for_each_bit(masks.bits[m], [&](u32 bit) { visit(entry(origin(at, m) + offset(bit))); });
            return true;
        };
        scan<false>(load(begin), bar, visit_masks, visit);
    }

    // Lists the entries up to `bar`, and gives up once they are more than `room`. Ends with a barrier.
    template <bool WHOLE_KEYS> DEVICE void collect(const Tile& first_tile, u64 bar, u32 room) const {
        u32 best = ~0u;
        const auto append = [&](const Masks& masks, u32 at) {
            u32 mine = 0, start = 0;
#pragma unroll
            for (u32 m = 0; m < MASKS; m++) mine += __popc(masks.bits[m]);
            const u32 through_mine = warp_prefix_sum(mine), total = __reduce_add_sync(ALL_LANES, mine);
            if (lane() == 0) start = atomicAdd(&shared().count, total);
            start = __shfl_sync(ALL_LANES, start, 0);
            if (start + total > room) return false;

            // The divergent loop only notes where the scores are. All lanes then share the work of making entries.
            u64* slot = list() + start + through_mine - mine;
#pragma unroll
            for (u32 m = 0; m < MASKS; m++) {
                const u32 first = origin(at, m);
                for_each_bit(masks.bits[m], [&](u32 bit) { *slot++ = join(first, bit); });
            }
            __syncwarp();
#pragma unroll 1
            for (u32 i = start + lane(); i < start + total; i += 32 * DENSE) {
                u32 slots[DENSE], indices[DENSE], bits[DENSE];
#pragma unroll
                for (u32 d = 0; d < DENSE; d++) {
                    slots[d] = i + 32 * d < start + total ? i + 32 * d : i;
                    indices[d] = prefix_of(list()[slots[d]]) + offset(u32(list()[slots[d]]));
                    bits[d] = scores[indices[d]];
                }
#pragma unroll
                for (u32 d = 0; d < DENSE; d++) {
                    const u64 made = entry(WHOLE_KEYS ? flip(bits[d]) : key_of(bits[d]), indices[d]);
                    list()[slots[d]] = made;
                    best = min(best, prefix_of(made));
                }
            }
            return true;
        };
        scan<WHOLE_KEYS>(first_tile, bar, append, [&](u64 entry) {
            const u32 slot = atomicAdd(&shared().count, 1);
            if (slot < room) list()[slot] = entry;
            best = min(best, prefix_of(entry));
        });
        best = __reduce_min_sync(ALL_LANES, best);
        if (lane() == 0) atomicMin(&shared().best, best);
        __syncthreads();
    }
};
