// Exact top-k of each row, by a team of blocks, in one launch.
//
// Both methods find a bar that a little over k entries pass, list those entries in the leader's shared memory, and
// select among them there.
//
// The filter reads the row once. Each block takes its bar from the scores that it loads first, while they are still in
// registers. The result stands if the lists had room and k entries pass the strictest of the bars.
//
// Otherwise the radix select runs: the team counts the row into bins and narrows to the bin of the k-th entry, until
// the entries up to that bin fit the list. It is exact on any input, and usually needs one round.

#ifndef STAMP
#define STAMP(n)
#endif

// Up to this k the filter prefers a bar that k of the sampled scores reach, which cannot be too strict.
constexpr u32 MAX_SURE_K = 64;

// A count that `trials` independent events of this chance reach about once in 10^5 times.
DEVICE u32 unlikely_count(f32 trials, f32 chance) {
    const f32 mean = trials * chance, variance = mean * (1 - chance) + 0.01f;
    return u32(mean + 4.1f * variance * rsqrtf(variance) + 5 * (1 - chance) + 1);
}

// Each thread takes the best of its first `words` words, and the bar is the one of `rank` among those maxima.
struct Sample {
    u32 words, rank;
    // Whether the entries that pass such a bar are expected to fit.
    bool fits;

    DEVICE Sample(const Reader& reader, u32 k, u32 room) {
        // More words sharpen the estimate, until most of the maxima are in the top k.
        const f32 share = __fdividef(k, reader.length);
        words = 1u << bit_length(min(u32(__fdividef(1.1f / PER_WORD, share)), 16u) / 2);
        const u32 pieces = min(reader.pieces, WARPS * ((words + 3) / 4));
        const f32 sampled = pieces * 32 * min(words, 4u) * PER_WORD, maxima = min(reader.pieces, WARPS) * 32;
        const f32 scale = __fdividef(reader.pieces * 32 * PER_VECTOR, sampled);
        const f32 chance = 1 - __powf(1 - share, __fdividef(sampled, maxima));
        rank = k <= MAX_SURE_K && 2 * k * scale <= room ? k : min(k, unlikely_count(maxima, chance));
        fits = reader.pieces == 0 || rank * scale <= room;
    }

    // The bar's key. NaN never passes the filter, which leaves rows that need it to the radix select.
    DEVICE u32 bar(const Tile& tile) const {
        const u32(&all)[16] = tile.words[0];
        u32 maxima[16];
#pragma unroll
        for (u32 w = 0; w < 16; w++) maxima[w] = all[w];
        u32 best = all[0];
#pragma unroll
        for (u32 width = 1; width < 16; width *= 2) {
#pragma unroll
            for (u32 w = 0; w < 16; w += 2 * width) maxima[w] = max_of_words(maxima[w], maxima[w + width]);
            if (words > width) best = maxima[0];
        }
        const u32 key = key_of(PER_WORD == 2 ? max_of_words(best, best >> 16) & 0xffffu : best);
        STAMP(2);
        const uint2 extremes = block_extremes(key, key == NAN_KEY ? 0 : key);
        STAMP(3);
        if (extremes.x == NAN_KEY) return NAN_KEY - 1;
        if (rank == 1) return extremes.x;
        Window<u32> window = {extremes.x, extremes.y, 0, 0};
        do {
            if (!window.round(rank, [&](u32 shift) { window.count(key, shift); })) return NAN_KEY - 1;
        } while (window.before + window.inside > rank + rank / 8 + 4 && window.first != window.last);
        return window.last;
    }
};

// Narrows `window` until the k-th candidate is settled, if there are k up to the bar. Prefixes nearly always suffice.
DEVICE bool locate(const Candidates& candidates, u32 k, Window<u64>& window) {
    Window<u32> prefixes = {candidates.best, candidates.bar, 0, 0};
    if (!candidates.complete || prefixes.first > prefixes.last) return false;
    if (!prefixes.round(k, [&](u32 shift) { candidates.count(prefixes, shift); })) return false;
    window = {join(prefixes.first, 0), join(prefixes.last, ~0u), prefixes.before, prefixes.inside};
    while (__builtin_expect(window.inside > MAX_CLOSE && window.before + window.inside > k, false))
        window.round(k, [&](u32 shift) { candidates.count(window, shift); });
    return true;
}

DEVICE void reset_block() {
    my_bins() = {};
    if (threadIdx.x == 0) shared().count = 0, shared().best = ~0u, shared().close_count = 0, shared().written = 0;
}

DEVICE bool filter(const Team& team, const Reader& reader, const Tile& tile, i32* indices, u32 k) {
    const Sample sample(reader, k, team.capacity >> team.size_log2);
    if (!sample.fits) return false;
    if (PREFETCH) reader.prefetch_after(reader.begin);
    team.begin_filter();
    reset_block();
    STAMP(1);
    const u64 bar = last_with(sample.bar(tile));
    STAMP(4);
    reader.collect<true>(tile, bar, team.filter_room());
    STAMP(5);
    const Candidates candidates = team.gather_filtered(bar);
    STAMP(6);
    if (Team::GATHERS_WITHOUT_GAPS && k <= candidates.end && candidates.end <= MAX_CLOSE)
        return write_best_of_few(indices, list(), candidates.end, k), true;
    Window<u64> window;
    if (!team.share_verdict(team.rank == 0 && locate(candidates, k, window))) return false;
    STAMP(7);
    if (team.rank == 0) write_best(indices, candidates, window, k);
    return true;
}

// A range that very likely holds the k-th entry, or has few entries before it, from evenly spaced scores. Every block
// of the team finds the same one.
DEVICE Window<u64> guess_window(const Reader& reader, u32 k) {
    const u64 entry = reader.entry(u64(threadIdx.x) * (reader.length - 1) / (THREADS - 1));
    const uint2 extremes = block_extremes(prefix_of(entry), prefix_of(entry));
    const u32 rank = unlikely_count(THREADS, __fdividef(k, reader.length));
    if (rank >= THREADS || reader.length < THREADS) return {join(extremes.x, 0), last_with(NAN_KEY), 0, 0};
    Window<u64> window = {join(extremes.x, 0), join(extremes.y, reader.length), 0, 0};
    do window.round(rank, [&](u32 shift) { window.count(entry, shift); });
    while (window.before + window.inside > rank + rank / 8);
    return {join(extremes.x, 0), window.last, 0, 0};
}

// Not inlined, so that it takes no registers from the filter.
__device__ __noinline__ void radix_select(Team team, const Bits* scores, u32 length, i32* indices, u32 k) {
    const Reader reader(scores, length, team.rank, team.size_log2);
    team.begin_radix();
    reset_block();
    Window<u64> window = guess_window(reader, k);
    // The first round counts whatever precedes its window into the first bin.
    for (u64 floor = window.first;; floor = 0) {
        const u32 shift = window.shift();
        reader.for_each_entry(window.last, [&](u64 entry) { window.count(max(entry, floor), shift); });
        if (!team.narrow(window, k, shift)) window = {window.last + 1, last_with(NAN_KEY), window.inside, 0};
        else if (window.before + window.inside <= team.capacity) break;
        else if (window.first == floor) window.first = 0;
    }
    reader.collect<false>(reader.load(reader.begin), window.last, team.capacity);
    const Candidates candidates = team.gather(window.last);
    if (team.rank == 0 && locate(candidates, k, window)) write_best(pinned(indices), candidates, window, k);
}

#ifndef MIN_BLOCKS
#define MIN_BLOCKS (1024 / THREADS)
#endif
KERNEL __launch_bounds__(THREADS, MIN_BLOCKS) top_k(const Params params) {
    STAMP(0);
    const Team team(params.team_log2, params.capacity, params.hubs);
    const u32 row = params.first_row + (blockIdx.x >> team.size_log2);
    wait_for_inputs();
    const Reader reader(params.scores + row * params.stride, params.length_of(row), team.rank, team.size_log2);
    const Tile tile = reader.load(reader.begin);
    STAMP(9);
    let_next_kernel_start();
    const u32 k = min(params.k_of(row), reader.length);
    i32* const indices = params.indices_of(row);

    if (__builtin_expect(k > 0 && k < reader.length, true)) {
        if (__builtin_expect(!(params.filter && filter(team, reader, tile, indices, k)), false))
            radix_select(team, reader.scores, reader.length, indices, k);
    } else if (team.rank == 0) {
#pragma unroll 1
        for (u32 index = threadIdx.x; index < k; index += THREADS) indices[index] = index;
    }
    STAMP(8);
    if (team.rank == 0) complete_row(params, row, reader, k);
}
