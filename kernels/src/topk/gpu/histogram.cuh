// One round of radix select in a block: count a range of words into bins, and find the bin of a given rank.

constexpr u32 BINS_PER_THREAD = BINS / THREADS;

DEVICE u32 bit_length(u32 word) { return highest_bit(word) + 1; }
DEVICE u32 bit_length(u64 word) { return 64 - __clzll(word); }

struct __align__(4 * BINS_PER_THREAD) ThreadBins {
    u32 counts[BINS_PER_THREAD];
};

// The range `first..=last` of words that holds the one sought. `before` words lie before the range and `inside` in it.
//
// A search starts from a guess, and counts whatever precedes that into the first bin.
template <class Word> struct Window {
    Word first, last;
    u32 before, inside;

    DEVICE u32 shift() const { return bit_length(Word((last - first) / BINS)); }
    DEVICE u32 through() const { return before + inside; }

    DEVICE void count(Shared& block, Word word, u32 shift) const {
        const Word offset = word - first;
        atomicAdd(&block.bins[offset <= last - first ? u32(offset >> shift) : BINS], 1);
    }

    // For a guess that spans exactly all bins.
    DEVICE void count_into_guess(Shared& block, u32 word, u32 shift) const {
        atomicAdd(&block.bins[min((max(word, first) - first) >> shift, BINS)], 1);
    }

    // Shrinks to the counted bin that holds the word of `rank`, from 1. If that lies past the window, returns false
    // and moves on to the words from there up to `end`. Begins with a barrier, and leaves the bins empty.
    DEVICE bool narrow(Shared& block, u32 rank, u32 shift, bool guess, Word end) {
        __syncthreads();
        ThreadBins& my_bins = reinterpret_cast<ThreadBins*>(block.bins)[threadIdx.x];
        const ThreadBins bins = my_bins;
        my_bins = {};
        u32 mine = 0;
#pragma unroll
        for (u32 i = 0; i < BINS_PER_THREAD; i++) mine += bins.counts[i];
        const u32 warp = threadIdx.x / 32, of_warp = __reduce_add_sync(ALL_LANES, mine);
        if (lane() == 0) block.warp_counts[warp] = of_warp;
        __syncthreads();

        const u32 earlier_warp = lane() < warp ? block.warp_counts[lane()] : 0;
        const u32 seen = before + warp_prefix_sum(mine) - mine + __reduce_add_sync(ALL_LANES, earlier_warp);
        uint4 found = make_uint4(threadIdx.x * BINS_PER_THREAD, seen, bins.counts[0], seen + mine);
#pragma unroll
        for (u32 i = 1; i < BINS_PER_THREAD; i++)
            if (found.y + found.z < rank) found.x++, found.y += found.z, found.z = bins.counts[i];
        if (seen < rank && (found.w >= rank || threadIdx.x == THREADS - 1)) block.found_bin = found;
        __syncthreads();

        found = block.found_bin;
        if (__builtin_expect(found.w < rank, false)) {
            *this = {Word(last + 1), end, found.w, ~0u - found.w};
            return false;
        }
        const Word start = first + (Word(found.x) << shift);
        last = start + min(Word(last - start), Word((Word(1) << shift) - 1));
        first = guess && found.x == 0 ? 0 : start;
        before = found.y, inside = found.z;
        return true;
    }

    // A round that is no guess, in which each thread counts one word.
    DEVICE bool narrow_by(Shared& block, Word word, u32 rank) {
        const u32 by = shift();
        count(block, word, by);
        return narrow(block, rank, by, false, last);
    }
};
