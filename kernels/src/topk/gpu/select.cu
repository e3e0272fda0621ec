// Exact top-k of each row, by a team of blocks, in one launch.
//
// The filter and the radix select both find a bar that a little over k entries pass, list those entries in the leader's
// shared memory, and select among them there.
//
// The filter reads the row once. Each block takes its bar from the scores that it loads first, while they are still in
// registers. The result stands if the lists had room and k entries pass the strictest of the bars.
//
// Otherwise the radix select runs: the team counts the row into bins and narrows to the bin of the k-th entry, until
// the entries up to that bin fit the list. It is exact on any input, and usually needs one round.
//
// A small call's time is the latency of its instructions, about 8 cycles each with 16 warps. So the filter has few
// barriers and branches, and starts each search from a guessed range instead of reducing to find one.

// Whether the row lies in one block's first half tile, and so much of it is selected that a sample would save little.
DEVICE bool is_short(const Reader& reader, u32 k) { return reader.pieces <= 4 * WARPS && reader.length <= 16 * k; }

// One round of radix select over all of a short row, straight from the registers. False if that does not settle it.
DEVICE bool select_from_registers(Shared& block, const Reader& reader, const HalfTile& half, i32* indices, u32 k) {
    // Clamped as numbers, the scores are positive and their bits give the bin. BOTTOM's is the one that is ignored.
    constexpr u32 EACH = PER_WORD == 2 ? 0x10001u : 1;
    constexpr u32 TOP = (SIGN - USUAL_FIRST) * EACH, BOTTOM = (SIGN - USUAL_LAST - 1) * EACH;
    Window<u32> window = {USUAL_FIRST, USUAL_LAST, 0, 0};
#pragma unroll
    for (u32 w = 0; w < 16; w++) {
        if (w % 4 == 0 && reader.begin + w / 4 * reader.step >= reader.end) break;
        const u32 offsets = TOP - min_of_words(max_of_words(half.words[w], BOTTOM), TOP);
        atomicAdd(&block.bins[u32(Bits(offsets)) >> USUAL_SHIFT], 1);
        if (PER_WORD == 2) atomicAdd(&block.bins[offsets >> 16 >> USUAL_SHIFT], 1);
    }
    reader.for_each_edge([&](u64 entry) { window.count_into_guess(block, key_in(entry), USUAL_SHIFT); });
    if (!window.narrow(block, k, USUAL_SHIFT, true, 0) || window.first == 0 || window.inside > MAX_CLOSE) return false;

    const Masks sure(compare(half, window.first - 1), 0);
    const Reader::Claim slots = reader.claim(block, block.written, sure);
    const auto keep_close = [&](u64 entry) { block.close[atomicAdd(&block.close_count, 1)] = entry; };
    for (u32 close = compare(half, window.last) ^ sure.bits[0]; close; close &= close - 1)
        keep_close(reader.entry(reader.origin(reader.begin) + reader.offset(lowest_bit(close))));
    reader.for_each_edge([&](u64 entry) {
        if (key_in(entry) < window.first) indices[atomicAdd(&block.written, 1)] = u32(entry);
        else if (key_in(entry) <= window.last) keep_close(entry);
    });
    u64* const notes = block.list() + slots.start;
    reader.write_notes(notes, slots, sure, reader.begin);
    // A warp has 128 notes on average when a quarter of 8,192 scores is selected, so 5 for each lane is one turn.
#pragma unroll 1
    for (u32 mine = lane(); mine - lane() < slots.total; mine += 32 * 5) {
        u32 noted[5];
        reader.read_notes(notes, mine, slots.total, noted);
#pragma unroll
        for (u32 i = 0; i < 5; i++)
            if (mine + 32 * i < slots.total) indices[slots.start + mine + 32 * i] = noted[i];
    }
    __syncthreads();
    write_best_of_few(indices + window.before, block.close, window.inside, k - window.before, reader.warp);
    return true;
}

// False if the radix select must run. Every block of the team gets the same answer.
DEVICE bool filter(Shared& block, Team& team, const Reader& reader, const Sample& sample, const HalfTile& first,
                   i32* indices, u32 k) {
    team.begin_filter(block);
    // The barrier puts every warp's sampled half ahead of the others in the queue to memory.
    block.reset();
    if (Team::IS_ONE_BLOCK && is_short(reader, k) && select_from_registers(block, reader, first, indices, k))
        return true;
    const HalfTile second = reader.load(reader.second_half(reader.begin));
    if (reader.pieces > TILE_PIECES * WARPS && team.params.prefetch) reader.prefetch();
    const u32 key = sample.bar(block, first), bar = last_prefix(key);
    const auto mark = [&](const HalfTile& half, u32) { return compare(half, key); };
    reader.collect<false>(block, first, second, mark, join(bar, ~0u), team.filter_room());
    if (Team::IS_ONE_BLOCK && k <= block.count && block.count <= MAX_CLOSE)
        return write_best_of_few(indices, block.list(), block.count, k, reader.warp), true;

    const Candidates candidates = team.gather_filtered(block, reader.warp, bar);
    Window<u32> window;
    if (!team.share_verdict(block, team.rank() == 0 && locate(block, candidates, k, window))) return false;
    if (team.rank() != 0) return true;
    if (__builtin_expect(is_settled(window, k), true)) write_best(block, indices, candidates, window, k, reader.warp);
    else refine_and_write(block, indices, candidates, window, k, reader);
    return true;
}

// Not inlined, so that it takes no registers from the filter.
__device__ __noinline__ void radix_select(const Params& params, u32 row, u32 length, u32 k, bool filtered) {
    Shared& block = *static_cast<Shared*>(shared_base());
    Team team = {params};
    const Reader reader(params.scores + row * params.stride, length, team, Layout::INTERLEAVED);
    if (!filtered) team.skip_filter(block);
    team.begin_radix(filtered);
    __syncthreads();
    Window<u64> window = guess_window(block, reader, k);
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

    const u64 bar = window.last;
    const auto mark = [&](const HalfTile& half, u32 at) { return reader.compare_entries(half, at, bar); };
    const HalfTile first = reader.load(reader.begin), second = reader.load(reader.second_half(reader.begin));
    reader.collect<true>(block, first, second, mark, bar, params.capacity);
    const Candidates candidates = team.gather(block, reader.warp, prefix_of(bar));
    Window<u32> found;
    if (team.rank() == 0 && locate(block, candidates, k, found))
        refine_and_write(block, params.indices_of(row), candidates, found, k, reader);
    if (team.rank() == 0) complete_row(block, params, row, reader, k);
}

KERNEL __launch_bounds__(THREADS, 2) top_k(const __grid_constant__ Params params) {
    Team team = {params};
    const u32 row = params.first_row + blockIdx.y;
    wait_for_inputs();
    const Reader reader(params.scores + row * params.stride, params.length_of(row), team, Layout::RUNS);
    const HalfTile first = reader.load(reader.begin);
    let_next_kernel_start();
    Shared& block = *static_cast<Shared*>(shared_base());
    const u32 k = min(params.k_of(row), reader.length);
    i32* const indices = params.indices_of(row);

    if (__builtin_expect(k > 0 && k < reader.length, true)) {
        const Sample sample(reader, k, params.share);
        const bool filtered = params.filter && sample.fits;
        if (__builtin_expect(!(filtered && filter(block, team, reader, sample, first, indices, k)), false))
            return radix_select(params, row, reader.length, k, filtered);
    } else if (team.rank() == 0) {
#pragma unroll 1
        for (u32 index = threadIdx.x; index < k; index += THREADS) indices[index] = index;
    }
    if (team.rank() == 0) complete_row(block, params, row, reader, k);
}
