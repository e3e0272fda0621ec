// One round of radix select in a block: count a range of words into bins, and find the bin of a given rank.

constexpr u32 BINS_PER_THREAD = BINS / THREADS;

DEVICE u32 bit_length(u32 word) { return highest_bit(word) + 1; }
DEVICE u32 bit_length(u64 word) { return 64 - __clzll(word); }

struct __align__(4 * BINS_PER_THREAD) ThreadBins {
    u32 counts[BINS_PER_THREAD];
};

DEVICE ThreadBins& my_bins() { return reinterpret_cast<ThreadBins*>(shared().bins)[threadIdx.x]; }

// The range `first..=last` of words that holds the one sought. `before` words lie before the range and `inside` in it.
template <class Word> struct Window {
    Word first, last;
    u32 before, inside;

    DEVICE u32 shift() const { return bit_length(Word((last - first) / BINS)); }

    DEVICE void count(Word word, u32 shift) const {
        const Word offset = word - first;
        if (offset <= last - first) atomicAdd(&shared().bins[u32(offset >> shift)], 1);
    }

    // Shrinks to the counted bin that holds the word of `rank`, from 1. If that lies past the window, returns false
    // and leaves the window's count in `inside`. The block calls it after a barrier.
    DEVICE bool narrow(u32 rank, u32 shift) {
        Shared& block = shared();
        const ThreadBins bins = my_bins();
        my_bins() = {};
        u32 mine = 0;
#pragma unroll
        for (u32 i = 0; i < BINS_PER_THREAD; i++) mine += bins.counts[i];
        const u32 through_mine = warp_prefix_sum(mine);
        if (lane() == 31) block.warp_counts[warp()] = through_mine;
        __syncthreads();

        u32 seen = before + through_mine - mine;
        seen += __reduce_add_sync(ALL_LANES, lane() < warp() ? block.warp_counts[lane()] : 0);
        if (seen < rank && (seen + mine >= rank || threadIdx.x == THREADS - 1)) {
            uint4 found = make_uint4(threadIdx.x * BINS_PER_THREAD, seen, bins.counts[0], seen + mine);
#pragma unroll
            for (u32 i = 1; i < BINS_PER_THREAD; i++)
                if (found.y + found.z < rank) found.x++, found.y += found.z, found.z = bins.counts[i];
            block.found_bin = found;
        }
        __syncthreads();

        const uint4 found = block.found_bin;
        if (found.w < rank) return inside = found.w - before, false;
        first += Word(found.x) << shift;
        last = first + min(Word(last - first), Word((Word(1) << shift) - 1));
        before = found.y, inside = found.z;
        return true;
    }

    // A whole round, in which each thread counts its words by `count_mine(shift)`.
    template <class Count> DEVICE bool round(u32 rank, Count count_mine) {
        const u32 by = shift();
        count_mine(by);
        __syncthreads();
        return narrow(rank, by);
    }
};

// The least `low` and the greatest `high` in the block. Includes a barrier.
DEVICE uint2 block_extremes(u32 low, u32 high) {
    const uint2 mine = make_uint2(__reduce_min_sync(ALL_LANES, low), __reduce_max_sync(ALL_LANES, high));
    if (lane() == 0) shared().warp_extremes[warp()] = mine;
    __syncthreads();
    const uint2 of_warp = shared().warp_extremes[lane() % WARPS];
    return make_uint2(__reduce_min_sync(ALL_LANES, of_warp.x), __reduce_max_sync(ALL_LANES, of_warp.y));
}
