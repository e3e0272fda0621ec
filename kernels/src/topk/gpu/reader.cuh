// Reading a block's share of a row, and listing the entries that pass a bar.
//
// The aligned body of a row is cut into pieces of one 16-byte vector per lane, dealt to the team's blocks in turn, so
// that each block sees all of the row's trends. Each warp takes a run of its block's pieces, a tile of 8 at a time.
// Scores are compared in registers, as they are, into one bit each; only those that pass are read again.

constexpr u32 TILE_PIECES = 8;

// A lane's words of 4 pieces.
struct HalfTile {
    u32 words[16];
};

// One bit for each of a lane's scores in a tile. Bit w stands for the first score of word w of a half tile, and bit
// 16 + w for the second. Words of one score leave those bits to the second half tile, and need one mask only.
struct Masks {
    u32 bits[PER_WORD];

    DEVICE Masks(u32 first_half, u32 second_half) {
        bits[PER_WORD - 1] = second_half;
        bits[0] = PER_WORD == 2 ? first_half : first_half | second_half << 16;
    }
};

// The bits of a half tile's first piece.
constexpr u32 PIECE_BITS = PER_WORD == 2 ? 0xf000fu : 0xfu;

// Which scores have a key of at most `key`, which is not NaN's.
DEVICE u32 compare(const HalfTile& half, u32 key) {
    u32 masks[2];
#pragma unroll
    for (u32 m = 0; m < 2; m++) {
#if SCORE_F32
        // Summed in the mantissa of 2^23, since the multiply-add units are idle and the integer ones are not.
        const f32 bar = __uint_as_float(flip(key));
        f32 mask = 0x1p23f;
#pragma unroll
        for (u32 w = m; w < 16; w += 2) mask = fmaf(__uint_as_float(half.words[w]) >= bar ? 1.0f : 0.0f, 1 << w, mask);
        masks[m] = __float_as_uint(mask);
#else
        masks[m] = 0;
#pragma unroll
        for (u32 w = m; w < 16; w += 2)
            masks[m] |= halves_at_least(half.words[w], flip(key) * 0x10001u) & 0x10001u << w;
#endif
    }
    return (masks[0] | masks[1]) & PIECE_BITS * 0x1111u;
}

DEVICE u32 lowest_bit(u32 mask) { return highest_bit(mask & -mask); }

// Which of its block's pieces a warp takes: a run, so that the warps' first tiles sample all of the row, or every 16th,
// so that the warps share the work of a stretch in which every score passes.
enum class Layout { RUNS, INTERLEAVED };

struct Reader {
    const Bits* scores;
    u32 length, warp;
    // Scores before the body, and vectors in it.
    u32 head, vectors;
    // Pieces in each block, and vectors from one of them to the next.
    u32 pieces, step;
    // The warp's run, in vectors.
    u32 begin, end;

    template <class Team>
    DEVICE Reader(const Bits* row, u32 length, const Team& team, Layout layout)
        : scores(pinned(row)), length(length) {
        warp = __shfl_sync(ALL_LANES, threadIdx.x / 32, 0);
        head = min(length, -u32(u64(row)) % 16 / u32(sizeof(Bits)));
        vectors = (length - head) / PER_VECTOR;
        step = 32 * team.size();
        pieces = team.share_of((length / PER_VECTOR + 31) / 32);
        begin = warp * pieces / WARPS * step + 32 * team.rank();
        end = min(vectors, (warp + 1) * pieces / WARPS * step);
        if (layout == Layout::INTERLEAVED) begin = warp * step + 32 * team.rank(), end = vectors, step *= WARPS;
    }

    DEVICE u64 entry(u32 key, u32 index) const {
        return join(SPARE_BITS ? (key << SPARE_BITS) + (index >> bit_length(length >> SPARE_BITS)) : key, index);
    }

    DEVICE u64 entry(u32 index) const { return entry(key_of(scores[index]), index); }

    // What lies past the run reads as NaN.
    DEVICE HalfTile load(u32 at) const {
        const uint4* body = pinned(reinterpret_cast<const uint4*>(scores + head));
        HalfTile half;
#pragma unroll
        for (u32 w = 0; w < 16; w++) half.words[w] = ~0u;
#pragma unroll
        for (u32 piece = 0; piece < 4; piece++) {
            const u32 mine = at + lane() + piece * step;
            load_vector_if(mine < end, body + mine, &half.words[4 * piece]);
        }
        return half;
    }

    DEVICE u32 second_half(u32 at) const { return at + 4 * step; }

    // Starts the second tile on its way to L2, one line for each lane.
    DEVICE void prefetch() const {
        const u32 mine = begin + (TILE_PIECES + lane() / 4) * step + lane() % 4 * 8;
        if (mine < end) prefetch_l2(scores + head + mine * PER_VECTOR);
    }

    // The index of this lane's first score in the piece `at`, and the distance from there to a mask's bit.
    DEVICE u32 origin(u32 at) const { return head + (at + lane()) * PER_VECTOR; }
    DEVICE u32 offset(u32 bit) const {
        const u32 word = PER_WORD == 2 ? bit % 16 : bit;
        return word / 4 * ((step - 1) * PER_VECTOR) + word * PER_WORD + (PER_WORD == 2 ? bit / 16 : 0);
    }

    // Marks the entries up to any `bar`, and at most the rest of the bar's vector besides.
    DEVICE u32 compare_entries(const HalfTile& half, u32 at, u64 bar) const {
        const u32 key = key_in(bar);
        const auto ties_pass = [&](u32 vector) { return entry(key, min(head + vector * PER_VECTOR, length)) <= bar; };
        const bool some = ties_pass(at), all = ties_pass(second_half(at));
        u32 mask = all && key < NAN_KEY ? compare(half, key) : compare(half, key - 1);
        if (some && (!all || key == NAN_KEY)) {
            u32 early = 0;
#pragma unroll
            for (u32 piece = 0; piece < 4; piece++) {
                const u32 mine = at + lane() + piece * step;
                if (mine < end && ties_pass(mine)) early |= PIECE_BITS << 4 * piece;
            }
            mask |= key < NAN_KEY ? early & compare(half, key) : early;
        }
        return mask;
    }

    // Walks the run from its first tile, marking each half by `mark(half, at)`, until `visit(masks, at)` is false.
    template <class Mark, class Visit> DEVICE void scan(HalfTile first, HalfTile second, Mark mark, Visit visit) const {
        for (u32 at = begin;;) {
            const u32 first_mask = mark(first, at);
            if (!visit(Masks(first_mask, second_half(at) < end ? mark(second, second_half(at)) : 0), at)) return;
            if ((at += TILE_PIECES * step) >= end) return;
            first = load(at), second = load(second_half(at));
        }
    }

    // The few entries outside the body go to the first lanes of the team's first warp.
    template <class Visit> DEVICE void for_each_edge(Visit visit) const {
        if (__builtin_expect(vectors * PER_VECTOR == length || begin + warp != 0, true)) return;
        const u32 index = lane() < head ? lane() : lane() + vectors * PER_VECTOR;
        if (index < length) visit(entry(index));
        __syncwarp();
    }

    // Visits the entries up to `bar`, along with some past it and some NO_ENTRY.
    template <class Visit> DEVICE void for_each_entry(u64 bar, Visit visit) const {
        const auto mark = [&](const HalfTile& half, u32 at) { return compare_entries(half, at, bar); };
        scan(load(begin), load(second_half(begin)), mark, [&](const Masks& masks, u32 at) {
#pragma unroll
            for (u32 m = 0; m < PER_WORD; m++) {
                for (u32 mask = masks.bits[m]; __any_sync(ALL_LANES, mask);) {
                    u32 indices[2], bits[2], rest[2];
#pragma unroll
                    for (u32 i = 0; i < 2; i++, mask &= mask - 1) {
                        indices[i] = (rest[i] = mask) ? origin(m ? second_half(at) : at) + offset(lowest_bit(mask)) : 0;
                        bits[i] = scores[indices[i]];
                    }
#pragma unroll
                    for (u32 i = 0; i < 2; i++) visit(rest[i] ? entry(key_of(bits[i]), indices[i]) : NO_ENTRY);
                }
            }
            return true;
        });
        for_each_edge(visit);
    }

    // A warp's marked scores, and the slots that it has claimed for them.
    struct Claim {
        u32 start, total, before_mine;
    };

    DEVICE static Claim claim(Shared& block, u32& counter, const Masks& masks) {
        const u32 mine = __popc(masks.bits[0]) + (PER_WORD == 2 ? __popc(masks.bits[PER_WORD - 1]) : 0);
        const u32 total = __reduce_add_sync(ALL_LANES, mine), old = block.claim(counter, total);
        const u32 before_mine = warp_prefix_sum(mine) - mine;
        return {__reduce_add_sync(ALL_LANES, old), total, before_mine};
    }

    // Each lane writes, for each of its bits, a mask of which that is the lowest. All lanes then share the work of
    // `read_notes`, however unevenly the bits are spread.
    DEVICE void write_notes(u64* notes, const Claim& claim, const Masks& masks, u32 at) const {
#pragma unroll
        for (u32 m = 0; m < PER_WORD; m++) {
            if (m && second_half(at) >= end) break;
            u64* slot = notes + claim.before_mine + (m ? __popc(masks.bits[0]) : 0);
            const u32 from = origin(m ? second_half(at) : at);
            u32 mask = masks.bits[m];
            do {
#pragma unroll
                for (u32 i = 0; i < 4; i++, slot++, mask &= mask - 1)
                    if (mask) *slot = join(from, mask);
            } while (__any_sync(ALL_LANES, mask));
        }
        __syncwarp();
    }

    // The indices of notes `mine`, `mine` + 32 and so on, or 0 for those past `total`.
    template <u32 COUNT> DEVICE void read_notes(const u64* notes, u32 mine, u32 total, u32 (&indices)[COUNT]) const {
        u32 bits[COUNT];
#pragma unroll
        for (u32 i = 0; i < COUNT; i++) {
            const u64 note = mine + 32 * i < total ? notes[mine + 32 * i] : join(0, 1);
            indices[i] = prefix_of(note), bits[i] = lowest_bit(u32(note));
        }
#pragma unroll
        for (u32 i = 0; i < COUNT; i++) indices[i] += __shfl_sync(ALL_LANES, offset(lane()), bits[i]);
    }

    // Turns the same notes into entries.
    template <u32 COUNT, bool NANS> DEVICE void make_entries(u64* notes, u32 mine, u32 total) const {
        u32 indices[COUNT], bits[COUNT];
        read_notes(notes, mine, total, indices);
#pragma unroll
        for (u32 i = 0; i < COUNT; i++) bits[i] = scores[indices[i]];
#pragma unroll
        for (u32 i = 0; i < COUNT; i++) {
            const u64 made = entry(NANS ? key_of(bits[i]) : flip(bits[i]), indices[i]);
            if (mine + 32 * i < total) notes[mine + 32 * i] = made;
        }
    }

    // Lists what `mark` marks, and gives up once that is more than `room`. Unless NANS, it marks no NaN. Ends with a
    // barrier.
    template <bool NANS, class Mark>
    DEVICE void collect(Shared& block, const HalfTile& first, const HalfTile& second, Mark mark, u64 bar,
                        u32 room) const {
        scan(first, second, mark, [&](const Masks& masks, u32 at) {
            const Claim slots = claim(block, block.count, masks);
            if (__builtin_expect(slots.start + slots.total > room, false)) return false;
            u64* const notes = block.list() + slots.start;
            write_notes(notes, slots, masks, at);
            u32 done = 0;
#pragma unroll 1
            for (; done + 32 < slots.total; done += 64) {
                // So many in one warp suggest a sorted row, and the others may have overflowed the list by now.
                if (done == 384 && __any_sync(ALL_LANES, block.claim(block.count, 0) > room)) return false;
                make_entries<2, NANS>(notes, done + lane(), slots.total);
            }
            if (done < slots.total) make_entries<1, NANS>(notes, done + lane(), slots.total);
            return true;
        });
        for_each_edge([&](u64 entry) {
            const u32 slot = entry <= bar ? atomicAdd(&block.count, 1) : room;
            if (slot < room) block.list()[slot] = entry;
        });
        __syncthreads();
    }
};
