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

// Up to this k the filter prefers a bar that k of the sampled scores reach, which cannot be too strict.
constexpr u32 MAX_SURE_K = 64;

// A count that `trials` independent events of this chance reach about once in 10^5 times.
DEVICE u32 unlikely_count(f32 trials, f32 chance) {
    const f32 mean = trials * chance;
    return u32(mean + 4.1f * rough_sqrt(mean * (1 - chance)) + 5 * (1 - chance) + 1);
}

// Each thread takes the best of its first 2^words_log2 words, and the bar is the one of `rank` among those maxima.
struct Sample {
    i32 words_log2;
    u32 rank;

    DEVICE Sample(const Reader& reader, u32 k, u32 room) {
        // More words sharpen the estimate, until most of the maxima are in the top k.
        const f32 share = k * rough_inverse(reader.length), pieces = reader.pieces;
        words_log2 = min(max(126 - i32(__float_as_uint(share * (PER_WORD / 1.1f)) >> 23), 0), 4);
        const f32 per_thread = fmaxf(pieces / WARPS, 1) * PER_VECTOR, group = fminf(PER_WORD << words_log2, per_thread);
        const f32 chance = 1 - rough_exp2(group * rough_log2(fmaxf(1 - share, 0)));
        const bool sure = k <= MAX_SURE_K && 2 * k * per_thread <= room * group;
        rank = sure ? k : min(k, unlikely_count(32 * fminf(pieces, WARPS), chance));
    }

    // The bar's key. NaN never passes the filter, which leaves rows that need it to the radix select.
    DEVICE u32 bar(Shared& block, HalfTile half) const {
        u32 best = half.words[0];
#pragma unroll
        for (i32 level = 0; level < 4; level++) {
#pragma unroll
            for (u32 w = 0; w < 16; w += 2 << level) half.words[w] = max_of_words(half.words[w], half.words[w + (1 << level)]);
            if (words_log2 > level) best = half.words[0];
        }
        const u32 key = key_of(PER_WORD == 2 ? max_of_words(best, best >> 16) & 0xffffu : best);
        STAMP(2);

        // The guess is the 8 octaves from 32 down to 1/8. Other scales take a round or two more.
        constexpr u32 FIRST = KEY_OF_ONE - 5 * OCTAVE + 1, SHIFT = MANTISSA_BITS + 3 - BINS_LOG2;
        Window<u32> window = {FIRST, FIRST + 8 * OCTAVE - 1, 0, 0};
        window.count_into_guess(block, key, SHIFT);
        window.narrow(block, rank, SHIFT, true, NAN_KEY - 1);
        while (__builtin_expect(window.through() > rank + rank / 8 + 8 && window.first != window.last, false))
            if (!window.narrow_by(block, key, rank)) break;
        return window.last;
    }
};

DEVICE bool filter(Shared& block, const Team& team, const Reader& reader, const HalfTile& first, i32* indices, u32 k) {
    team.begin_filter(block);
    // The barrier puts every warp's sampled half ahead of the others in the queue to memory.
    block.reset();
    const HalfTile second = reader.load(reader.second_half(reader.begin));
    if (team.params.prefetch) reader.prefetch();
    const Sample sample(reader, k, team.params.share);
    STAMP(1);
    const u32 key = sample.bar(block, first), bar = last_prefix(key);
    STAMP(4);
    const auto mark = [&](const HalfTile& half, u32) { return compare(half, key); };
    reader.collect<false>(block, first, second, mark, join(bar, ~0u), team.filter_room());
    STAMP(5);
    if (Team::IS_ONE_BLOCK && k <= block.count && block.count <= MAX_CLOSE)
        return write_best_of_few(indices, block.list(), block.count, k, reader.warp), true;

    const Candidates candidates = team.gather_filtered(block, reader.warp, bar);
    STAMP(6);
    Window<u32> window;
    if (!team.share_verdict(block, team.rank() == 0 && locate(block, candidates, k, window))) return false;
    STAMP(7);
    if (team.rank() != 0) return true;
    if (__builtin_expect(is_settled(window, k), true)) write_best(block, indices, candidates, window, k, reader.warp);
    else refine_and_write(block, indices, candidates, window, k, reader);
    return true;
}

// A range that very likely holds the k-th entry, or has few entries before it, from evenly spaced scores. Every block
// of the team finds the same one.
DEVICE Window<u64> guess_window(Shared& block, const Reader& reader, u32 k) {
    const u64 entry = reader.entry(u64(threadIdx.x) * (reader.length - 1) / (THREADS - 1));
    const u32 low = __reduce_min_sync(ALL_LANES, prefix_of(entry)), high = __reduce_max_sync(ALL_LANES, prefix_of(entry));
    if (lane() == 0) block.extremes[reader.warp] = make_uint2(low, high);
    block.reset();
    const uint2 of_warp = block.extremes[lane() % WARPS];
    const u64 first = join(__reduce_min_sync(ALL_LANES, of_warp.x), 0);
    const u32 rank = unlikely_count(THREADS, fminf(k * rough_inverse(reader.length), 1));
    if (rank >= THREADS || reader.length < THREADS) return {first, join(last_prefix(NAN_KEY), ~0u), 0, 0};
    Window<u64> window = {first, join(__reduce_max_sync(ALL_LANES, of_warp.y), reader.length), 0, 0};
    do window.narrow_by(block, entry, rank);
    while (window.through() > rank + rank / 8);
    return {first, window.last, 0, 0};
}

// Not inlined, so that it takes no registers from the filter.
__device__ __noinline__ void radix_select(const Params& params, u32 row, u32 length, u32 k) {
    Shared& block = *static_cast<Shared*>(shared_base());
    const Team team = {params};
    const Reader reader(params.scores + row * params.stride, length, team);
    team.begin_radix(block);
    Window<u64> window = guess_window(block, reader, k);
    STAMP(13);
    // `compare_entries` may pass a few entries more than were counted.
    const u32 room = params.capacity - PER_VECTOR;
    bool guess = true;
    do {
        const u32 shift = window.shift();
        const u64 floor = guess ? window.first : 0;
        reader.for_each_entry(window.last, [&](u64 entry) { window.count(block, max(entry, floor), shift); });
        team.narrow(block, window, k, shift, guess);
        guess = false;
    } while (window.through() > room);
    STAMP(14);

    const u64 bar = window.last;
    const auto mark = [&](const HalfTile& half, u32 at) { return reader.compare_entries(half, at, bar); };
    const HalfTile first = reader.load(reader.begin), second = reader.load(reader.second_half(reader.begin));
    reader.collect<true>(block, first, second, mark, bar, params.capacity);
    const Candidates candidates = team.gather(block, reader.warp, prefix_of(bar));
    STAMP(15);
    Window<u32> found;
    if (team.rank() == 0 && locate(block, candidates, k, found))
        refine_and_write(block, params.indices_of(row), candidates, found, k, reader);
    if (team.rank() == 0) complete_row(block, params, row, reader, k);
}

#ifndef MIN_BLOCKS
#define MIN_BLOCKS (1024 / THREADS)
#endif
KERNEL __launch_bounds__(THREADS, MIN_BLOCKS) top_k(const __grid_constant__ Params params) {
    STAMP(0);
    const Team team = {params};
    const u32 row = params.first_row + blockIdx.y;
    wait_for_inputs();
    const Reader reader(params.scores + row * params.stride, params.length_of(row), team);
    const HalfTile first = reader.load(reader.begin);
    STAMP(9);
    let_next_kernel_start();
    Shared& block = *static_cast<Shared*>(shared_base());
    const u32 k = min(params.k_of(row), reader.length);
    i32* const indices = params.indices_of(row);

    if (__builtin_expect(k > 0 && k < reader.length, true)) {
        if (__builtin_expect(!(params.filter && filter(block, team, reader, first, indices, k)), false))
            return radix_select(params, row, reader.length, k);
    } else if (team.rank() == 0) {
#pragma unroll 1
        for (u32 index = threadIdx.x; index < k; index += THREADS) indices[index] = index;
    }
    STAMP(8);
    if (team.rank() == 0) complete_row(block, params, row, reader, k);
}
