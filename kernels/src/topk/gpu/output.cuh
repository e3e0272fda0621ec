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
};

// The most entries of the last bin that are ranked against each other, in place of another round.
constexpr u32 MAX_CLOSE = 128;

__shared__ u64 close_entries[MAX_CLOSE];
__shared__ u32 close_count, written_count;

struct Output {
    const Reader& reader;
    i32* indices;
    Bits* values;

    DEVICE void put(u32 slot, u32 index) const {
        indices[slot] = index;
        if (values) values[slot] = reader.scores[index];
    }

    DEVICE void pad(u32 from, u32 slots) const {
#pragma unroll 1
        for (u32 slot = from + threadIdx.x; slot < slots; slot += THREADS) {
            indices[slot] = -1;
            if (values) values[slot] = Bits(SIGN | INFINITY_BITS);
        }
    }

    // Writes the best `k` candidates, given a window that holds the k-th and at most MAX_CLOSE entries, or ends there.
    DEVICE void put_best(const Candidates& candidates, const Window<u64>& window, u32 k) const {
        constexpr u32 BATCH = 2;
        const bool whole = window.before + window.inside == k;
        const u64 sure_end = whole ? window.last + 1 : window.first;
        const u32 earlier_lanes = (1u << lane()) - 1;
#pragma unroll 1
        for (u32 i = candidates.begin; __any_sync(ALL_LANES, i < candidates.end); i += BATCH * candidates.step) {
            u64 entries[BATCH];
            u32 sure[BATCH], total = 0, slot = 0;
#pragma unroll
            for (u32 b = 0; b < BATCH; b++) {
                entries[b] = i + b * candidates.step < candidates.end ? list[i + b * candidates.step] : ~0ull;
                total += __popc(sure[b] = __ballot_sync(ALL_LANES, entries[b] < sure_end));
            }
            if (lane() == 0) slot = fetch_add_shared(&written_count, total);
            slot = __shfl_sync(ALL_LANES, slot, 0);
#pragma unroll
            for (u32 b = 0; b < BATCH; b++) {
                if (entries[b] < sure_end) put(slot + __popc(sure[b] & earlier_lanes), reader.index_of(entries[b]));
                else if (entries[b] <= window.last) close_entries[fetch_add_shared(&close_count, 1)] = entries[b];
                slot += __popc(sure[b]);
            }
        }
        if (whole) return;
        __syncthreads();

        // Four lanes count the entries that beat each close one.
#pragma unroll 1
        for (u32 first = warp() * 8; first < window.inside; first += THREADS / 4) {
            const u32 which = first + lane() / 4;
            const u64 entry = which < window.inside ? close_entries[which] : ~0ull;
            u32 better = 0;
#pragma unroll 4
            for (u32 other = lane() % 4; other < window.inside; other += 4) better += close_entries[other] < entry;
            const u32 slot = window.before + warp_sum<4>(better);
            if (lane() % 4 == 0 && slot < k) put(slot, reader.index_of(entry));
        }
    }

    // Orders the `k` slots that the block has written, by a bitonic sort in the list.
    DEVICE void sort(u32 k) const {
        const u32 size = 1u << bit_length(k - 1);
        __syncthreads();
        for (u32 i = threadIdx.x; i < size; i += THREADS) list[i] = i < k ? reader.entry(indices[i]) : ~0ull;
        __syncthreads();
        for (u32 run = 2; run <= size; run *= 2) {
            for (u32 gap = run / 2; gap > 0; gap /= 2) {
                for (u32 pair = threadIdx.x; pair < size / 2; pair += THREADS) {
                    const u32 low = 2 * pair - (pair & (gap - 1));
                    const u64 a = list[low], b = list[low + gap];
                    if ((a > b) == !(low & run)) list[low] = b, list[low + gap] = a;
                }
                __syncthreads();
            }
        }
        for (u32 i = threadIdx.x; i < k; i += THREADS) put(i, reader.index_of(list[i]));
    }
};
