// The kernel's parameters, and writing one row's result.

struct Params {
    const Bits* scores;
    u64 stride;
    const i32* seq_lens;
    const i32* row_k;
    i32* indices;
    Bits* values;
    u8* hubs;
    u32 first_row, columns, k, next_n, team_log2, capacity, sorted, filter;

    DEVICE u32 length_of(u32 row) const {
        if (!seq_lens) return columns;
        return min(max(i64(seq_lens[row / next_n]) - next_n + row % next_n + 1, i64(0)), i64(columns));
    }

    DEVICE u32 k_of(u32 row) const { return row_k ? min(u32(max(row_k[row], 0)), k) : k; }
    DEVICE i32* indices_of(u32 row) const { return pinned(indices + u64(row) * k); }
};

#ifndef BATCH
#define BATCH 3
#endif

// Writes the best `wanted` of `count` entries, at most MAX_CLOSE. Four lanes count the entries that beat each one.
DEVICE void write_best_of_few(i32* indices, const u64* entries, u32 count, u32 wanted) {
#pragma unroll 1
    for (u32 which = threadIdx.x / 4; which - lane() / 4 < count; which += THREADS / 4) {
        const u64 entry = which < count ? entries[which] : ~0ull;
        u32 better = 0;
#pragma unroll 1
        for (u32 first = lane() % 4; first < count; first += 16) {
#pragma unroll
            for (u32 other = first; other < first + 16; other += 4) better += other < count && entries[other] < entry;
        }
        better = warp_sum<4>(better);
        if (lane() % 4 == 0 && better < wanted) indices[better] = u32(entry);
    }
}

// Writes the best `k` candidates, given a window that holds the k-th and at most MAX_CLOSE entries, or ends with it.
DEVICE void write_best(i32* indices, const Candidates& candidates, const Window<u64>& window, u32 k) {
    Shared& block = shared();
    const bool whole = window.before + window.inside == k;
    const u64 sure_end = whole ? window.last + 1 : window.first;
    const u32 earlier_lanes = (1u << lane()) - 1;
#pragma unroll 1
    for (u32 i = candidates.begin; __any_sync(ALL_LANES, i < candidates.end); i += BATCH * candidates.step) {
        u64 entries[BATCH];
        u32 sure[BATCH], total = 0, slot = 0;
#pragma unroll
        for (u32 b = 0; b < BATCH; b++) {
            entries[b] = i + b * candidates.step < candidates.end ? list()[i + b * candidates.step] : ~0ull;
            total += __popc(sure[b] = __ballot_sync(ALL_LANES, entries[b] < sure_end));
        }
        if (lane() == 0) slot = atomicAdd(&block.written, total);
#pragma unroll
        for (u32 b = 0; b < BATCH; b++)
            if (entries[b] >= sure_end && entries[b] <= window.last) block.close[atomicAdd(&block.close_count, 1)] = entries[b];
        slot = __shfl_sync(ALL_LANES, slot, 0);
#pragma unroll
        for (u32 b = 0; b < BATCH; b++) {
            if (entries[b] < sure_end) indices[slot + __popc(sure[b] & earlier_lanes)] = u32(entries[b]);
            slot += __popc(sure[b]);
        }
    }
    if (whole) return;
    __syncthreads();
    write_best_of_few(indices + window.before, block.close, window.inside, k - window.before);
}

// Orders the `k` indices that the block has written, by a bitonic sort in the list.
DEVICE void sort(i32* indices, const Reader& reader, u32 k) {
    u64* const entries = list();
    const u32 size = 1u << bit_length(k - 1);
    __syncthreads();
    for (u32 i = threadIdx.x; i < size; i += THREADS) entries[i] = i < k ? reader.entry(indices[i]) : ~0ull;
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
DEVICE void complete_row(const Params& params, u32 row, const Reader& reader, u32 k) {
    i32* const indices = params.indices_of(row);
    if (params.sorted && k > 1) sort(indices, reader, k);
#pragma unroll 1
    for (u32 slot = k + threadIdx.x; slot < params.k; slot += THREADS) indices[slot] = -1;
    if (!params.values) return;
    __syncthreads();
    Bits* const values = params.values + u64(row) * params.k;
    for (u32 slot = threadIdx.x; slot < params.k; slot += THREADS)
        values[slot] = slot < k ? reader.scores[indices[slot]] : Bits(SIGN | INFINITY_BITS);
}
