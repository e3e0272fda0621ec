// The blocks that share a row: one block, a cluster, or any blocks that are resident together. Block 0 leads.
//
// Each of `team_*.cuh` defines a `Team` with the same methods, which all of its threads call:
//
//   rank, size, share_of   the block's place, and its share of a count, rounded up
//   begin_filter           comes first, unless `skip_filter` does
//   filter_room            how many entries a block may list for the filter
//   gather_filtered        brings those lists to the leader, each complete up to its own bar
//   share_verdict          tells every block whether the leader is content with them
//   begin_radix            comes before the last two
//   narrow                 `Window::narrow` over the sum of the blocks' bins
//   gather                 brings lists to the leader that are known to fit
//
// What is gathered is of use to the leader only.

constexpr u32 BATCH = 4;

// One entry for each lane, COUNT times over, filled up with NO_ENTRY.
template <u32 COUNT> struct Batch {
    const u64* source;
    u64 entries[COUNT];

    DEVICE Batch(const u64* warp_source, i32 count) : source(warp_source + lane()) {
#pragma unroll
        for (u32 i = 0; i < COUNT; i++) entries[i] = i32(lane() + 32 * i) < count ? source[32 * i] : NO_ENTRY;
    }
};

// A warp's part of the leader's gathered list.
struct Candidates {
    u32 first, end, stride;
    // The list has every entry of the row up to this prefix. It is zero if some block ran out of room.
    u32 bar;

    Candidates() = default;

    // Part `part` of 2^parts_log2, which take batches in turn, so that short lists keep few warps busy.
    DEVICE Candidates(u32 start, u32 length, u32 part, u32 parts_log2, u32 bar)
        : first(start + 32 * BATCH * part), end(start + length), stride(32 * BATCH << parts_log2), bar(bar) {}

    template <class Visit> DEVICE void for_each_batch(Shared& block, const Visit& visit) const {
        u32 at = first;
#pragma unroll 1
        for (; at + 64 < end; at += stride) visit(Batch<BATCH>(block.list() + at, end - at));
        if (at < end) visit(Batch<2>(block.list() + at, end - at));
    }
};

constexpr u64 LAST_ENTRY = u64(((NAN_KEY + 1) << SPARE_BITS) - 1) << 32 | ~0u;

// What teams of several blocks have in common.
struct Blocks {
    static constexpr bool IS_ONE_BLOCK = false;
    const Params& params;

    DEVICE u32 rank() const { return blockIdx.x; }
    DEVICE u32 size() const { return params.team_size; }
    DEVICE u32 share_of(u32 whole) const { return __umulhi(whole + size() - 1, params.team_inverse); }

    // The leader's part of `narrow`, once the other blocks have added their bins to `merged`.
    DEVICE static void narrow_merged(Shared& block, u32* merged, Window<u64>& window, u32 k, u32 shift, bool guess) {
        for (u32 bin = threadIdx.x; bin < BINS; bin += THREADS) block.bins[bin] += merged[bin], merged[bin] = 0;
        window.narrow(block, k, shift, guess, LAST_ENTRY);
    }
};
