// Rows whose winner may be any token: their contenders, and what is ahead of each.
//
// A block holds a tile of a row in registers, so one row spreads over the device, and each pass is one read.

static_assert(RADIX_BINS == THREADS);

// The contenders among a block's tokens, best score first: thread n returns the n-th. `best_ahead_of(bound)` gives
// the best score among a thread's tokens that are ahead of `bound`, which only rises.
template <class Search> DEVICE Contender peel(const Rule& rule, Search best_ahead_of) {
    __shared__ Contender of_warps[2][WARPS];
    Contender result = {};
    Key bound = NO_KEY;
    for (u32 n = 0;; n++) {
        Contender best = warp_best(best_ahead_of(bound));
        if (threadIdx.x % 32 == 0) of_warps[n % 2][threadIdx.x / 32] = best;
        __syncthreads();
        best = warp_best(of_warps[n % 2][threadIdx.x % WARPS]);
        if (!best.score) return result;
        if (n == CONTENDERS) return threadIdx.x == 0 ? Contender{FAILED_KEY, FAILED_KEY} : Contender{};
        if (threadIdx.x == n) result = best;
        if (rule.passes() == Passes::Race) return result;
        bound = best.logit;
    }
}

// Grid: tiles × rows.
KERNEL __launch_bounds__(THREADS) race(const __grid_constant__ Call call) {
    Row row(call, blockIdx.y);
    if (!row.needs(Passes::Race)) return;
    f32 items[ITEMS];
    load_tile(items, row.logits(), call.columns);
    Noise noise(row.rule.seed, row.position);
    f32 top = value_of(row.progress().best);

    // A token behind the shortlist must beat the best score on it, and few come close enough to need their exact noise.
    Key leader = row.progress().contenders[0], last = row.progress().edge;
    f32 to_beat = row.rule.score(value_of(leader), top, noise.gumbel(token_of(leader)));
    f32 edge = row.rule.passes() == Passes::Race ? top : value_of(max(last, LAST_KEY));
    auto may_contend = [&](f32 logit, f32 bound) {
        return logit >= edge || row.rule.scaled(logit, top) + bound >= to_beat;
    };
    u32 hopeful = 0;
#pragma unroll
    for (u32 run = 0; run < ITEMS; run += 4) {
        f32 highest = fmaxf(fmaxf(items[run], items[run + 1]), fmaxf(items[run + 2], items[run + 3]));
        if (!may_contend(highest, NOISE_CEILING)) continue;
#pragma unroll
        for (u32 i = run; i < run + 4; i++) {
            hopeful |= may_contend(items[i], noise.bound(call.first_token + column_of(i))) << i;
        }
    }
    // Their orders. That of a score is 0 for a token that is out.
    u32 logits[ITEMS], scores[ITEMS];
#pragma unroll
    for (u32 i = 0; i < ITEMS; i++) {
        logits[i] = scores[i] = 0;
        if (!(hopeful >> i & 1)) continue;
        f32 score = row.rule.score(items[i], top, noise.gumbel(call.first_token + column_of(i)));
        if (score > negative_infinity()) logits[i] = order_of(items[i]), scores[i] = order_of(score);
    }

    bool any_left = hopeful;
    Contender mine = {};
    Contender found = peel(row.rule, [&](Key bound) {
        if (any_left && mine.logit <= bound) {
            u32 score = 0, logit = 0, token = 0;
#pragma unroll
            for (u32 i = 0; i < ITEMS; i++) {
                u32 its_token = call.first_token + column_of(i);
                if (scores[i] > score && key_of_order(logits[i], its_token) > bound) {
                    score = scores[i], logit = logits[i], token = its_token;
                }
            }
            any_left = score;
            mine = any_left ? Contender{key_of_order(logit, token), key_of_order(score, token)} : Contender{};
        }
        return mine;
    });
    u64 tile = u64(row.index) * call.tiles + blockIdx.x;
    if (threadIdx.x < CONTENDERS) call.tile_contenders[tile * CONTENDERS + threadIdx.x] = found;
}

// The contenders among those of `parts` lists, which are `stride` lists apart.
DEVICE Contender unite(const Row& row, const Contender* lists, u32 parts, u64 stride) {
    // Most lists are short, so a thread's entries are a few from one list, and the search stops at the list's end.
    constexpr u32 SHARERS = 4;
    Contender mine = {};
    return peel(row.rule, [&](Key bound) {
        if (bound != NO_KEY && (!mine.score || mine.logit > bound)) return mine;
        mine = {};
        for (u32 part = threadIdx.x / SHARERS; part < parts; part += THREADS / SHARERS) {
            for (u32 at = threadIdx.x % SHARERS; at < CONTENDERS; at += SHARERS) {
                Contender entry = lists[part * stride * CONTENDERS + at];
                if (entry.score <= mine.score) break;
                if (entry.logit > bound) mine = entry;
            }
        }
        return mine;
    });
}

DEVICE void keep_contender(const Row& row, Contender found) {
    if (found.logit == FAILED_KEY) found.logit = NO_KEY;
    if (threadIdx.x < CONTENDERS) row.progress().contenders[threadIdx.x] = found.logit;
}

// Grid: rows.
KERNEL __launch_bounds__(THREADS) unite_tiles(const __grid_constant__ Call call) {
    Row row(call, blockIdx.x);
    if (!row.needs(Passes::Race)) return;
    Contender found = unite(row, call.tile_contenders + u64(row.index) * call.tiles * CONTENDERS, call.tiles, 1);
    if (call.n_ranks == 1) {
        keep_contender(row, found);
    } else if (threadIdx.x < CONTENDERS) {
        call.contenders[row.on_rank(call.rank) * CONTENDERS + threadIdx.x] = found;
    }
}

// Grid: rows.
KERNEL __launch_bounds__(THREADS) unite_ranks(const __grid_constant__ Call call) {
    Row row(call, blockIdx.x);
    if (!row.needs(Passes::Race)) return;
    keep_contender(row, unite(row, call.contenders + row.on_rank(0) * CONTENDERS, call.n_ranks, call.n_rows));
}

// Grid: tiles × rows. Counts the logits whose order starts with the bytes found so far, by their next byte.
KERNEL __launch_bounds__(THREADS) histogram(const __grid_constant__ Call call) {
    __shared__ u32 bins[RADIX_BINS];
    bins[threadIdx.x] = 0;
    Row row(call, blockIdx.y);
    if (!row.needs(Passes::Cutoff)) return;
    f32 items[ITEMS];
    load_tile(items, row.logits(), call.columns);
    u32 first = row.progress().prefix << 8;
    __syncthreads();
#pragma unroll
    for (u32 i = 0; i < ITEMS; i++) {
        u32 bin = (order_of(items[i]) >> (24 - 8 * call.round)) - first;
        if (bin < RADIX_BINS) atomicAdd(&bins[bin], 1);
    }
    __syncthreads();
    u32* sums = call.histograms + row.on_rank(call.rank) * RADIX_BINS;
    if (bins[threadIdx.x]) atomicAdd(&sums[threadIdx.x], bins[threadIdx.x]);
}

// Grid: rows. Finds the next byte of the k-th logit, which is 0 if the row has fewer.
KERNEL __launch_bounds__(THREADS) narrow(const __grid_constant__ Call call) {
    __shared__ u32 bins[RADIX_BINS];
    Row row(call, blockIdx.x);
    if (!row.needs(Passes::Cutoff)) return;
    Progress& progress = row.progress();
    u32 bin = threadIdx.x, place = progress.place, count = 0, above = 0;
    for (u32 rank = 0; rank < call.n_ranks; rank++) count += call.histograms[row.on_rank(rank) * RADIX_BINS + bin];
    call.histograms[row.on_rank(call.rank) * RADIX_BINS + bin] = 0;
    bins[bin] = count;
    __syncthreads();
#pragma unroll 32
    for (u32 other = 0; other < RADIX_BINS; other++) above += other > bin ? bins[other] : 0;
    if (above < place && (place <= above + count || bin == 0)) {
        progress.place = place - above;
        progress.prefix = progress.prefix << 8 | bin;
        progress.cutoff = max(key_of_order(progress.prefix, 0), LAST_KEY);
    }
}

// Sums the tile's tokens and mass that are ahead of each contender and of the cutoff.
DEVICE void tally_ahead(const Row& row, Tally& sums) {
    // A warp's mass leaves room for its count in the same integer.
    constexpr u32 COUNT_SHIFT = WEIGHT_BITS + 10;
    static_assert(32 * ITEMS < 1 << 10);
    __shared__ Key marks[CONTENDERS + 1];
    __shared__ u64 of_warps[WARPS][CONTENDERS + 1];
    const Progress& progress = row.progress();
    f32 items[ITEMS];
    load_tile(items, row.logits(), row.call.columns);
    if (threadIdx.x <= CONTENDERS) {
        marks[threadIdx.x] = threadIdx.x < CONTENDERS ? progress.contenders[threadIdx.x] : progress.cutoff;
    }
    for (u32 mark = threadIdx.x % 32; mark <= CONTENDERS; mark += 32) of_warps[threadIdx.x / 32][mark] = 0;

    Key keys[ITEMS], first = NO_KEY;
    u64 shares[ITEMS];
    f32 top = value_of(progress.best);
#pragma unroll
    for (u32 i = 0; i < ITEMS; i++) {
        keys[i] = key_of(items[i], row.call.first_token + column_of(i));
        shares[i] = weight(items[i], top, row.rule.inverse_temperature) | 1ull << COUNT_SHIFT;
        first = max(first, keys[i]);
    }
    __syncthreads();

    // Returns whether the warp has any token ahead of the mark.
    auto add_up = [&](u32 mark) {
        Key bound = marks[mark];
        if (!bound || !__any_sync(ALL_LANES, first > bound)) return false;
        u64 sum = 0;
#pragma unroll
        for (u32 i = 0; i < ITEMS; i++) sum += keys[i] > bound ? shares[i] : 0;
        sum = warp_sum(sum);
        if (threadIdx.x % 32 == 0) of_warps[threadIdx.x / 32][mark] = sum;
        return true;
    };
    add_up(CONTENDERS);
    // Each contender is ahead of the one before.
    for (u32 mark = 0; mark < CONTENDERS && add_up(mark);) mark++;
    __syncthreads();

    if (threadIdx.x > CONTENDERS) return;
    Prefix ahead = {};
    for (u32 warp = 0; warp < WARPS; warp++) {
        ahead.count += of_warps[warp][threadIdx.x] >> COUNT_SHIFT;
        ahead.mass += of_warps[warp][threadIdx.x] % (1ull << COUNT_SHIFT);
    }
    if (ahead.count) atomicAdd(&sums.ahead[threadIdx.x].count, ahead.count);
    if (ahead.mass) atomicAdd(&sums.ahead[threadIdx.x].mass, ahead.mass);
}

// Sums the tile's raw mass, and notes the raw logits of the contenders that it holds.
DEVICE void tally_raw(const Row& row, Tally& sums) {
    f32 items[ITEMS];
    load_tile(items, row.raw(), row.call.columns);
    f32 top = value_of(row.progress().alternatives[0]);
    u64 mass = 0;
#pragma unroll
    for (u32 i = 0; i < ITEMS; i++) mass += weight(items[i], top, 1.0f);
    mass = warp_sum(mass);
    if (threadIdx.x % 32 == 0 && mass) atomicAdd(&sums.raw_mass, mass);
    if (threadIdx.x < CONTENDERS) {
        u32 column = token_of(row.progress().contenders[threadIdx.x]) - row.call.first_token;
        if (column < row.call.columns && column / TILE == blockIdx.x) {
            sums.raw_logits[threadIdx.x] = __float_as_uint(row.raw()[column]);
        }
    }
}

// Grid: tiles × rows.
KERNEL __launch_bounds__(THREADS) tally(const __grid_constant__ Call call) {
    Row row(call, blockIdx.y);
    if (!row.is_alive()) return;
    Tally& sums = call.tallies[row.on_rank(call.rank)];
    if (row.rule.logprobs) tally_raw(row, sums);
    if (row.rule.passes() >= Passes::Tally) tally_ahead(row, sums);
}

// Grid: rows. Delivers each row's first contender that top-k and top-p keep, with its log-probabilities.
KERNEL __launch_bounds__(THREADS) finish(const __grid_constant__ Call call) {
    Row row(call, blockIdx.x);
    if (row.is_padding()) return;
    const Rule& rule = row.rule;
    const Progress& progress = row.progress();
    if (!row.is_alive()) {
        if (threadIdx.x == 0) row.deliver(NOTHING, 0);
        return;
    }
    // The sum over the ranks of a field of rank 0's tally.
    const Tally& sums = call.tallies[row.on_rank(0)];
    auto over_ranks = [&](const u64& field) {
        u64 sum = 0, stride = call.n_rows * sizeof(Tally) / sizeof(u64);
        for (u32 rank = 0; rank < call.n_ranks; rank++) sum += (&field)[rank * stride];
        return sum;
    };
    auto ahead_of = [&](u32 mark) {
        return Prefix{over_ranks(sums.ahead[mark].count), over_ranks(sums.ahead[mark].mass)};
    };

    bool is_dropped = false;
    if (rule.passes() >= Passes::Tally && threadIdx.x < CONTENDERS && progress.contenders[threadIdx.x]) {
        Prefix kept = ahead_of(CONTENDERS);
        u64 tied = rule.top_k - min(kept.count, u64(rule.top_k));
        kept.mass += tied * weight(value_of(progress.cutoff), value_of(progress.best), rule.inverse_temperature);
        is_dropped = !rule.keeps(ahead_of(threadIdx.x), kept.mass);
    }
    u32 winner = __syncthreads_count(is_dropped);

    u32 logprobs = 0;
    if (rule.logprobs) {
        Outcome& outcome = call.outcomes[row.outcome];
        f32 top = value_of(progress.alternatives[0]);
        u64 mass = over_ranks(sums.raw_mass);
        Key key = threadIdx.x + 1 < rule.logprobs ? progress.alternatives[threadIdx.x] : NO_KEY;
        if (key) {
            outcome.top[threadIdx.x] = token_of(key);
            outcome.top_logprobs[threadIdx.x] = log_probability(value_of(key), top, mass);
        }
        if (threadIdx.x == 0) {
            outcome.logprob = log_probability(__uint_as_float(over_ranks(sums.raw_logits[winner])), top, mass);
        }
        logprobs = 1 + __syncthreads_count(key != NO_KEY);
    }
    if (threadIdx.x == 0) row.deliver(token_of(progress.contenders[winner]), logprobs);
}
