// The best tokens of each row, from one read of the logits.
//
// `scan` edits the logits and keeps the maximum of each group of GROUP. Top-k then runs on those maxima, and since the
// best k tokens lie in the best k groups, `shortlist` reads only these again.

static_assert(SHORTLIST * GROUP == THREADS * 4 && GROUP == 16 && ITEMS == 16 && SHORTLIST == 64);

DEVICE f32 max_or_nan(f32 a, f32 b) {
    f32 result;
    asm("max.NaN.f32 %0, %1, %2;" : "=f"(result) : "f"(a), "f"(b));
    return result;
}

// Four lanes share a group in each of their four runs, and each stores one of the maxima.
DEVICE void store_maxima(const Call& call, u32 list, const f32 (&items)[ITEMS]) {
    u32 my_run = threadIdx.x % 4 * 4;
    f32 mine = 0.0f;
#pragma unroll
    for (u32 i = 0; i < ITEMS; i += 4) {
        f32 top = max_or_nan(max_or_nan(items[i], items[i + 1]), max_or_nan(items[i + 2], items[i + 3]));
        top = max_or_nan(top, __shfl_xor_sync(ALL_LANES, top, 1));
        top = max_or_nan(top, __shfl_xor_sync(ALL_LANES, top, 2));
        if (i == my_run) mine = top;
    }
    call.maxima[u64(list) * call.tiles * (TILE / GROUP) + column_of(my_run) / GROUP] = mine;
    if (mine != mine) call.has_nan[list] = 1;
}

// Counts a trial's path in the mentions of a thread's items.
DEVICE void follow_path(const Row& row, u64 (&runs)[ITEMS / 4]) {
    const Purpose purpose = row.purpose();
    for (u32 at = 0; at < purpose.path_len; at++) {
        u32 column = row.list(purpose.path)[at] - row.call.first_token, shift = column % 4 * 16;
        if (column >= row.call.columns) continue;
#pragma unroll
        for (u32 i = 0; i < ITEMS; i += 4) {
            u32 mention = u16(runs[i / 4] >> shift);
            if (column / 4 == column_of(i) / 4) runs[i / 4] += u64(mentioned(mention, 1) - mention) << shift;
        }
    }
}

// A NaN stays, to fail the row.
DEVICE void forbid(const Row& row, f32 (&items)[ITEMS]) {
    const u32* allowed = row.list(row.purpose().mask);
#pragma unroll
    for (u32 i = 0; i < ITEMS; i++) {
        u32 bit = row.call.first_token % 32 + column_of(i);
        if (column_of(i) >= row.call.columns || allowed[bit / 32] >> bit % 32 & 1) continue;
        if (items[i] == items[i]) row.logits()[column_of(i)] = items[i] = negative_infinity();
    }
}

// Applies the biases, the penalties and the mask to the tile, both in memory and in `items`.
DEVICE void edit(const Row& row, f32 (&items)[ITEMS]) {
    f32* logits = row.logits();
    if (row.rule.biases) {
        __syncthreads();
        for (u32 i = threadIdx.x; i < row.rule.biases; i += THREADS) {
            Bias bias = row.call.biases[row.slot * BIASES + i];
            if (bias.column / TILE != blockIdx.x) continue;
            f32 logit = logits[bias.column];
            bool is_held = row.position < bias.held_until && logit == logit;
            logits[bias.column] = is_held ? negative_infinity() : logit + bias.add;
        }
        __syncthreads();
        load_tile(items, logits, row.call.columns);
    }
    if (row.rule.has_penalties) {
        u64 runs[ITEMS / 4];
#pragma unroll
        for (u32 i = 0; i < ITEMS; i += 4) runs[i / 4] = *reinterpret_cast<const u64*>(row.mentions() + column_of(i));
        if (PICKS) follow_path(row, runs);
#pragma unroll
        for (u32 i = 0; i < ITEMS; i++) {
            u16 mention = runs[i / 4] >> i % 4 * 16;
            if (mention) logits[column_of(i)] = items[i] = row.rule.penalize(items[i], mention);
        }
    }
    if (row.purpose().mask) forbid(row, items);
}

// Grid: tiles × rows.
KERNEL __launch_bounds__(THREADS) scan(const __grid_constant__ Call call) {
    Row row(call, blockIdx.y);
    u32 raw_list = call.n_rows + row.index;
    if (blockIdx.x == 0 && threadIdx.x == 0) {
        i32 groups = call.tiles * (TILE / GROUP);
        call.lengths[row.index] = row.is_padding() ? 0 : groups;
        if (raw_list < call.n_lists) call.lengths[raw_list] = row.rule.logprobs ? groups : 0;
    }
    if (row.is_padding()) return;

    f32 items[ITEMS];
    load_tile(items, row.logits(), call.columns);
    if (row.rule.logprobs) {
        store_maxima(call, raw_list, items);
        if (row.has_edits()) {
#pragma unroll
            for (u32 i = 0; i < ITEMS; i += 4) {
                float4 run = {items[i], items[i + 1], items[i + 2], items[i + 3]};
                *reinterpret_cast<float4*>(row.raw() + column_of(i)) = run;
            }
        }
    }
    edit(row, items);
    store_maxima(call, row.index, items);
}

// The winner among a row's shortlist, which comes best first. If top-k reaches past the list, top-p cannot be applied
// yet, and this is the best score. One warp calls, and each lane takes two tokens.
DEVICE Key pick(const Row& row, const Key* best) {
    if (best[0] == NO_KEY || best[0] == FAILED_KEY) return NO_KEY;
    if (best[1] == NO_KEY) return best[0];
    f32 top = value_of(best[0]);
    Key keys[2] = {best[threadIdx.x * 2], best[threadIdx.x * 2 + 1]};
    u64 weights[2];
#pragma unroll
    for (u32 i = 0; i < 2; i++) weights[i] = keys[i] ? weight(value_of(keys[i]), top, row.rule.inverse_temperature) : 0;
    u64 through = weights[0] + weights[1];
#pragma unroll
    for (u32 step = 1; step < 32; step *= 2) {
        u64 before = __shfl_up_sync(ALL_LANES, through, step);
        if (threadIdx.x >= step) through += before;
    }
    u64 total = __shfl_sync(ALL_LANES, through, 31);
    u64 ahead[2] = {through - weights[0] - weights[1], through - weights[1]};

    Noise noise(row.rule.seed, row.position);
    Contender mine = {};
#pragma unroll
    for (u32 i = 0; i < 2; i++) {
        u32 token = token_of(keys[i]);
        Key score = key_of(row.rule.score(value_of(keys[i]), top, noise.gumbel(token)), token);
        bool is_kept = row.rule.top_k > SHORTLIST || row.rule.keeps({threadIdx.x * 2 + i, ahead[i]}, total);
        if (keys[i] && is_kept && score > mine.score) mine = {keys[i], score};
    }
    return warp_best(mine).logit;
}

// The list that a block works on.
struct List {
    Row row;
    bool is_raw;
    u32 wanted;  // 0 if the list is not in use.

    DEVICE List(const Call& call) : row(call, blockIdx.x % call.n_rows), is_raw(blockIdx.x >= call.n_rows) {
        wanted = is_raw ? row.rule.logprobs : min(row.rule.top_k, SHORTLIST);
    }

    DEVICE Key* on_rank(u32 rank) const {
        return row.call.shortlists + (u64(rank) * row.call.n_lists + blockIdx.x) * SHORTLIST;
    }

    // Takes the best tokens of all ranks: delivers the row, or readies it for the kernels that follow.
    DEVICE void settle(const Key* best) const {
        const Call& call = row.call;
        Progress& progress = row.progress();
        if (is_raw) {
            if (threadIdx.x < SHORTLIST) progress.alternatives[threadIdx.x] = best[threadIdx.x];
            return;
        }
        Key winner = threadIdx.x < 32 ? pick(row, best) : NO_KEY;
        if (row.purpose().use == Use::Score && winner) winner = key_of(0.0f, row.purpose().scored);
        if (call.ends_at_shortlist) {
            if (threadIdx.x == 0) row.deliver(winner ? token_of(winner) : NOTHING, 0);
            return;
        }
        if (threadIdx.x < CONTENDERS) progress.contenders[threadIdx.x] = threadIdx.x == 0 ? winner : NO_KEY;
        if (threadIdx.x == 0) {
            progress.best = best[0], progress.edge = best[SHORTLIST - 1];
            progress.cutoff = LAST_KEY, progress.prefix = 0, progress.place = row.rule.top_k;
        }
        call.histograms[row.on_rank(call.rank) * RADIX_BINS + threadIdx.x] = 0;
        static_assert(sizeof(Tally) <= THREADS * sizeof(u64));
        u64* tally = reinterpret_cast<u64*>(call.tallies + row.on_rank(call.rank));
        if (threadIdx.x < sizeof(Tally) / sizeof(u64)) tally[threadIdx.x] = 0;
    }
};

// Grid: lists. Four lanes read each of the best groups.
KERNEL __launch_bounds__(THREADS) shortlist(const __grid_constant__ Call call) {
    __shared__ Key leaders[SHORTLIST], pool[SHORTLIST * GROUP], best[SHORTLIST], threshold;
    __shared__ u32 pooled;
    if (threadIdx.x < SHORTLIST) best[threadIdx.x] = NO_KEY;
    if (threadIdx.x == 0) threshold = LAST_KEY, pooled = 0;
    List list(call);
    if (!list.wanted) return;

    bool has_nan = call.has_nan[blockIdx.x];
    const f32* logits = list.is_raw ? list.row.raw() : list.row.logits();
    u32 quarter = threadIdx.x % 4;
    u32 first = call.groups[blockIdx.x * SHORTLIST + threadIdx.x / 4] * GROUP + quarter * 4;
    Key keys[4], leader = NO_KEY;
#pragma unroll
    for (u32 i = 0; i < 4; i++) {
        f32 logit = first + i < call.columns ? logits[first + i] : negative_infinity();
        keys[i] = logit > negative_infinity() ? key_of(logit, call.first_token + first + i) : NO_KEY;
        leader = max(leader, keys[i]);
    }
    leader = warp_max<4>(leader);
    if (quarter == 0) leaders[threadIdx.x / 4] = leader;
    __syncthreads();

    // No token behind the leader of the k-th group is wanted.
    u32 place = 0;
#pragma unroll
    for (u32 i = 0; i < SHORTLIST; i += 4) place += leaders[i + quarter] > leader;
    if (warp_sum<4>(place) + 1 == list.wanted && leader && quarter == 0) threshold = leader;
    __syncthreads();
#pragma unroll
    for (u32 i = 0; i < 4; i++) {
        if (keys[i] >= threshold) pool[atomicAdd(&pooled, 1)] = keys[i];
    }
    __syncthreads();

    // Four lanes count the keys ahead of each. The loop's bound is the same for a whole warp.
    for (u32 start = 0; start < pooled && !has_nan; start += THREADS / 4) {
        u32 at = start + threadIdx.x / 4;
        Key key = at < pooled ? pool[at] : NO_KEY;
        place = 0;
#pragma unroll 4
        for (u32 i = quarter; i < pooled; i += 4) place += pool[i] > key;
        place = warp_sum<4>(place);
        if (place < list.wanted && key && quarter == 0) best[place] = key;
    }
    if (has_nan && threadIdx.x == 0) best[0] = FAILED_KEY, call.has_nan[blockIdx.x] = 0;
    __syncthreads();

    if (call.n_ranks == 1) {
        list.settle(best);
    } else if (threadIdx.x < SHORTLIST) {
        list.on_rank(call.rank)[threadIdx.x] = best[threadIdx.x];
    }
}

// Grid: lists. A key's place is the sum of its places in the ranks' sorted lists.
KERNEL __launch_bounds__(THREADS) merge_shortlists(const __grid_constant__ Call call) {
    __shared__ Key best[SHORTLIST];
    if (threadIdx.x < SHORTLIST) best[threadIdx.x] = NO_KEY;
    List list(call);
    if (!list.wanted) return;
    __syncthreads();
    for (u32 at = threadIdx.x; at < call.n_ranks * list.wanted; at += THREADS) {
        u32 owner = at / list.wanted;
        Key key = list.on_rank(owner)[at % list.wanted];
        if (!key) continue;
        u32 place = 0;
#pragma unroll 4
        for (u32 rank = 0; rank < call.n_ranks; rank++) {
            // Only failures can be equal, and the lower rank's goes first.
            Key bound = key - (rank < owner);
            const Key* others = list.on_rank(rank);
            u32 ahead = 0;
#pragma unroll
            for (u32 step = SHORTLIST / 2; step; step /= 2) ahead += others[ahead + step - 1] > bound ? step : 0;
            place += ahead + (others[ahead] > bound);
        }
        if (place < list.wanted) best[place] = key;
    }
    __syncthreads();
    list.settle(best);
}

struct Scatter {
    u16* row;
    const uint2* entries;  // A column and its value.
    u32 count;
};

// Grid: enough threads for the entries.
KERNEL __launch_bounds__(THREADS) set_mentions(Scatter scatter) {
    u32 at = blockIdx.x * THREADS + threadIdx.x;
    if (at < scatter.count) scatter.row[scatter.entries[at].x] = scatter.entries[at].y;
}

#if PICKS
// Grid: enough threads for the entries, which name distinct tokens and how often the answer has gained each.
KERNEL __launch_bounds__(THREADS) add_mentions(Scatter scatter) {
    u32 at = blockIdx.x * THREADS + threadIdx.x;
    if (at >= scatter.count) return;
    u16& mention = scatter.row[scatter.entries[at].x];
    mention = mentioned(mention, scatter.entries[at].y);
}
#endif
