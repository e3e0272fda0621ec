// Estimating the k-th score from a few scores.

// Up to this k the filter prefers a bar that k of the sampled scores reach, which cannot be too strict.
constexpr u32 MAX_SURE_K = 64;

// A count that `trials` independent events of this chance reach about once in 10^5 times.
DEVICE u32 unlikely_count(f32 trials, f32 chance) {
    const f32 mean = trials * chance;
    return u32(mean + 4.1f * rough_sqrt(mean * (1 - chance)) + 5 * (1 - chance) + 1);
}

// The first guess among keys is the 8 octaves from 32 down to 1/8. Other scales take a round or two more. Taking it
// from the scores costs the usual scales about as much as it saves the others.
constexpr u32 USUAL_FIRST = KEY_OF_ONE - 5 * OCTAVE + 1, USUAL_LAST = KEY_OF_ONE + 3 * OCTAVE;
constexpr u32 USUAL_SHIFT = MANTISSA_BITS + 3 - BINS_LOG2;

// Each thread takes the best of its first 2^words_log2 words, and the bar is the one of `rank` among those maxima.
struct Sample {
    i32 words_log2;
    u32 rank;
    // Whether the entries that pass such a bar are expected to fit. A long row's sample is too small a part of it.
    bool fits;

    DEVICE Sample(const Reader& reader, u32 k, u32 room) {
        // More words sharpen the estimate, until most of the maxima are in the top k.
        const f32 share = k * rough_inverse(reader.length), pieces = reader.pieces;
        words_log2 = min(max(126 - i32(__float_as_uint(share * (PER_WORD / 1.1f)) >> 23), 0), 4);
        const f32 per_thread = fmaxf(pieces / WARPS, 1) * PER_VECTOR, group = fminf(PER_WORD << words_log2, per_thread);
        const f32 chance = 1 - rough_exp2(group * rough_log2(fmaxf(1 - share, 0)));
        const bool sure = (k <= MAX_SURE_K) & (2 * k * per_thread <= room * group);
        rank = min(k, unlikely_count(32 * fminf(pieces, WARPS), chance) + (sure ? k : 0));
        fits = 1.3f * rank * per_thread <= room * group;
    }

    // The bar's key. NaN never passes the filter, which leaves rows that need it to the radix select.
    DEVICE u32 bar(Shared& block, HalfTile half) const {
        u32 best = half.words[0];
#pragma unroll
        for (i32 level = 0; level < 4; level++) {
#pragma unroll
            for (u32 w = 0; w < 16; w += 2 << level)
                half.words[w] = max_of_words(half.words[w], half.words[w + (1 << level)]);
            if (words_log2 > level) best = half.words[0];
        }
        const u32 key = key_of(PER_WORD == 2 ? max_of_words(best, best >> 16) & 0xffffu : best);

        Window<u32> window = {USUAL_FIRST, USUAL_LAST, 0, 0};
        window.count_into_guess(block, key, USUAL_SHIFT);
        window.narrow(block, rank, USUAL_SHIFT, true, NAN_KEY - 1);
        while (__builtin_expect(window.through() > rank + rank / 8 + 8 && window.first != window.last, false))
            if (!window.narrow_by(block, key, rank)) break;
        // When all the maxima tie there is no use in trying, and the key before +inf's passes nothing.
        return window.inside == THREADS ? OCTAVE - 1 : window.last;
    }
};

// A range that very likely holds the k-th entry, or has few entries before it, from evenly spaced scores. Every block
// of the team finds the same one.
DEVICE Window<u64> guess_window(Shared& block, const Reader& reader, u32 k) {
    const u64 entry = reader.entry(u64(threadIdx.x) * (reader.length - 1) / (THREADS - 1));
    const u32 low = __reduce_min_sync(ALL_LANES, prefix_of(entry));
    const u32 high = __reduce_max_sync(ALL_LANES, prefix_of(entry));
    if (lane() == 0) block.extremes[reader.warp] = make_uint2(low, high);
    block.reset();
    const uint2 of_warp = block.extremes[lane() % WARPS];
    const u64 first = join(__reduce_min_sync(ALL_LANES, of_warp.x), 0);
    const u32 rank = unlikely_count(THREADS, fminf(k * rough_inverse(reader.length), 1));
    if (rank >= THREADS || reader.length < THREADS) return {first, LAST_ENTRY, 0, 0};
    Window<u64> window = {first, join(__reduce_max_sync(ALL_LANES, of_warp.y), reader.length), 0, 0};
    do window.narrow_by(block, entry, rank);
    while (window.through() > rank + rank / 8);
    // In a long row, too many scores beat the whole sample for one bin. The closer its best are, the less far the
    // others are likely to be, and the more bins are needed to divide their ties.
    const u32 spread = min(prefix_of(window.last) - prefix_of(first), OCTAVE / 8 << SPARE_BITS);
    return {first - (reader.length > 1 << 19 ? join(8 * spread, 0) : 0), window.last, 0, 0};
}
