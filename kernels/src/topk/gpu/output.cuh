// Selecting among the leader's candidates, and writing one row's result.

// Writes the best `wanted` of `count` entries, which NO_ENTRY fills up to MAX_CLOSE. Eight lanes count the entries that
// beat each one.
DEVICE void write_best_of_few(i32* indices, const u64* entries, u32 count, u32 wanted, u32 warp) {
#pragma unroll 1
    for (u32 first = 4 * warp; first < count; first += 4 * WARPS) {
        const u64 entry = entries[first + lane() / 8];
        u32 better = 0, others = 0;
#pragma unroll 1
        do {
            const ulonglong2* pairs = reinterpret_cast<const ulonglong2*>(entries + others) + lane() % 8;
            const ulonglong2 one = pairs[0], two = pairs[8];
            better += (one.x < entry) + (one.y < entry) + (two.x < entry) + (two.y < entry);
        } while ((others += 32) < count);
        better = warp_sum<8>(better);
        if (lane() % 8 == 0 && better < wanted) indices[better] = u32(entry);
    }
}

// Whether no more rounds are needed: the window holds few entries, or ends with the k-th.
template <class Word> DEVICE bool is_settled(const Window<Word>& window, u32 k) {
    return window.inside <= MAX_CLOSE || window.through() == k;
}

// Writes a batch's entries that precede a window, and keeps those in it for `write_best_of_few`.
template <class Word> struct WriteSure {
    Shared& block;
    i32* indices;
    Word first, last;

    template <u32 COUNT> DEVICE void operator()(const Batch<COUNT>& batch) const {
        bool sure[COUNT];
        u32 slots[COUNT], total = 0, close = 0;
#pragma unroll
        for (u32 i = 0; i < COUNT; i++) {
            const Word word = batch.entries[i] >> (64 - 8 * sizeof(Word));
            sure[i] = word < first;
            if (!sure[i] && word <= last) close |= 1 << i;
            const u32 lanes = __ballot_sync(ALL_LANES, sure[i]);
            slots[i] = total + __popc(lanes & ((1u << lane()) - 1));
            total += __popc(lanes);
        }
        const u32 start = __shfl_sync(ALL_LANES, block.claim(block.written, total), 0);
#pragma unroll
        for (u32 i = 0; i < COUNT; i++)
            if (sure[i]) indices[start + slots[i]] = u32(batch.entries[i]);
        for (; __any_sync(ALL_LANES, close); close &= close - 1) {
            const u32 slot = atomicAdd(close ? &block.close_count : &block.ignored[lane()], 1);
            if (close) block.close[slot] = batch.source[32 * lowest_bit(close)];
        }
    }
};

// Writes the best `k` candidates, given a settled window of prefixes or of entries.
template <class Word>
DEVICE void write_best(Shared& block, i32* indices, const Candidates& candidates, const Window<Word>& window,
                       u32 k, u32 warp) {
    const bool whole = window.through() == k;
    const Word first_unsure = whole ? window.last + 1 : window.first;
    candidates.for_each_batch(block, WriteSure<Word>{block, indices, first_unsure, window.last});
    if (whole) return;
    __syncthreads();
    write_best_of_few(indices + window.before, block.close, window.inside, k - window.before, warp);
}

// Counts a batch's prefixes into a guess, or its entries into any window.
template <class Word> struct CountBatch {
    Shared& block;
    const Window<Word>& window;
    u32 shift;

    template <u32 COUNT> DEVICE void operator()(const Batch<COUNT>& batch) const {
#pragma unroll
        for (u32 i = 0; i < COUNT; i++) {
            if constexpr (sizeof(Word) == 4) window.count_into_guess(block, prefix_of(batch.entries[i]), shift);
            else window.count(block, batch.entries[i], shift);
        }
    }
};

// The first round among the candidates guesses that the k-th is at most twice the bar. False if fewer than k pass it.
DEVICE bool locate(Shared& block, const Candidates& candidates, u32 k, Window<u32>& window) {
    constexpr u32 SPAN = OCTAVE << SPARE_BITS, SHIFT = MANTISSA_BITS + SPARE_BITS - BINS_LOG2;
    if (__builtin_expect(candidates.bar < SPAN, false)) return false;
    window = {candidates.bar - (SPAN - 1), candidates.bar, 0, 0};
    candidates.for_each_batch(block, CountBatch<u32>{block, window, SHIFT});
    return window.narrow(block, k, SHIFT, true, 0);
}

// Goes on from what `locate` found, with rounds over whole entries.
DEVICE void refine_and_write(Shared& block, i32* indices, const Candidates& candidates, const Window<u32>& found,
                             u32 k, const Reader& reader) {
    Window<u64> window = {join(found.first, 0), join(found.last, reader.length), found.before, found.inside};
    while (!is_settled(window, k)) {
        const u32 shift = window.shift();
        candidates.for_each_batch(block, CountBatch<u64>{block, window, shift});
        window.narrow(block, k, shift, false, 0);
    }
    write_best(block, indices, candidates, window, k, reader.warp);
}

// Orders the `k` indices that the block has written, by a bitonic sort in the list.
DEVICE void sort(Shared& block, i32* indices, const Reader& reader, u32 k) {
    u64* const entries = block.list();
    const u32 size = 1u << bit_length(k - 1);
    __syncthreads();
    for (u32 i = threadIdx.x; i < size; i += THREADS) entries[i] = i < k ? reader.entry(indices[i]) : NO_ENTRY;
    __syncthreads();
    for (u32 run = 2; run <= size; run *= 2) {
        for (u32 gap = run / 2; gap > 0; gap /= 2) {
#pragma unroll 1
            for (u32 pair = threadIdx.x; pair < size / 2; pair += THREADS) {
                const u32 low = 2 * pair - (pair & (gap - 1));
                const u64 a = entries[low], b = entries[low + gap];
                if ((a > b) == !(low & run)) entries[low] = b, entries[low + gap] = a;
            }
            __syncthreads();
        }
    }
    for (u32 i = threadIdx.x; i < k; i += THREADS) indices[i] = u32(entries[i]);
}

// Completes a row whose first `k` indices the block has written: the order, the padding and the values.
DEVICE void complete_row(Shared& block, const Params& params, u32 row, const Reader& reader, u32 k) {
    i32* const indices = params.indices_of(row);
    if (params.sorted && k > 1) sort(block, indices, reader, k);
#pragma unroll 1
    for (u32 slot = k + threadIdx.x; slot < params.k; slot += THREADS) indices[slot] = -1;
    if (!params.values) return;
    __syncthreads();
    Bits* const values = params.values + u64(row) * params.k;
    for (u32 slot = threadIdx.x; slot < params.k; slot += THREADS)
        values[slot] = slot < k ? reader.scores[indices[slot]] : Bits(SIGN | INFINITY_BITS);
}
