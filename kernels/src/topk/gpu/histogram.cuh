// One round of radix select in a block: count a range of keys or entries into bins, and find the bin of a given rank.

constexpr u32 WARPS = THREADS / 32;
constexpr u32 BINS_PER_THREAD = BINS / THREADS;

DEVICE u32 lane() { return threadIdx.x % 32; }
DEVICE u32 warp() { return threadIdx.x / 32; }

DEVICE u32 bit_length(u32 word) { return 32 - __clz(word); }
DEVICE u32 bit_length(u64 word) { return 64 - __clzll(word); }

// Bins are zero between rounds.
__shared__ __align__(16) u32 bins[BINS];
__shared__ u32 warp_counts[WARPS];
__shared__ uint2 warp_extremes[WARPS];
__shared__ uint4 found_bin;

// The range `first..=last` of words that holds the one sought. `before` words lie before the range and `inside` in it.
template <class Word> struct Window {
    Word first, last;
    u32 before, inside;

    DEVICE u32 shift() const { return bit_length(Word((last - first) / BINS)); }

    DEVICE void count(Word word, u32 shift) const {
        const Word offset = word - first;
        if (offset <= last - first) atomicAdd(&bins[u32(offset >> shift)], 1);
    }

    // Shrinks to the counted bin that holds the word of `rank`, from 1. If that lies past the window, returns false
    // and leaves the window's count in `inside`. The block calls it after a barrier.
    DEVICE bool narrow(u32 rank, u32 shift) {
        u32 counts[BINS_PER_THREAD], mine = 0;
#pragma unroll
        for (u32 i = 0; i < BINS_PER_THREAD; i++) {
            mine += counts[i] = bins[threadIdx.x * BINS_PER_THREAD + i];
            bins[threadIdx.x * BINS_PER_THREAD + i] = 0;
        }
        const u32 through_mine = warp_prefix_sum(mine);
        if (lane() == 31) warp_counts[warp()] = through_mine;
        __syncthreads();

        const u32 of_warp = lane() < WARPS ? warp_counts[lane()] : 0;
        u32 seen = before + __reduce_add_sync(ALL_LANES, lane() < warp() ? of_warp : 0) + through_mine - mine;
#pragma unroll
        for (u32 i = 0; i < BINS_PER_THREAD; i++) {
            if (rank - 1 - seen < counts[i]) found_bin = make_uint4(threadIdx.x * BINS_PER_THREAD + i, seen, counts[i], 1);
            seen += counts[i];
        }
        if (threadIdx.x == THREADS - 1 && seen < rank) found_bin = make_uint4(0, 0, seen - before, 0);
        __syncthreads();

        const uint4 found = found_bin;
        inside = found.z;
        if (!found.w) return false;
        first += Word(found.x) << shift;
        last = first + min(Word(last - first), Word((Word(1) << shift) - 1));
        before = found.y;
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

DEVICE void clear_bins() {
#pragma unroll
    for (u32 i = 0; i < BINS_PER_THREAD; i++) bins[threadIdx.x * BINS_PER_THREAD + i] = 0;
}

// The least `low` and the greatest `high` in the block. Includes a barrier.
DEVICE uint2 block_extremes(u32 low, u32 high) {
    const uint2 mine = make_uint2(__reduce_min_sync(ALL_LANES, low), __reduce_max_sync(ALL_LANES, high));
    if (lane() == 0) warp_extremes[warp()] = mine;
    __syncthreads();
    const uint2 of_warp = warp_extremes[lane() % WARPS];
    return make_uint2(__reduce_min_sync(ALL_LANES, of_warp.x), __reduce_max_sync(ALL_LANES, of_warp.y));
}
