// What the sampler's kernels share. The layouts are those of rule.rs, gpu.rs and gpu/kernels.rs, which sets the sizes.
//
// The kernels are compiled twice. With PICKS, each row also has a `Purpose`: it may be a trial, a score or masked.

constexpr u32 WARPS = THREADS / 32;
constexpr u32 ITEMS = TILE / THREADS;  // Logits that a thread holds, in runs of 4.
constexpr u32 NOTHING = ~0u;           // The slot of a padding row, and the token of a row that failed.

enum class Passes { Shortlist, Race, Tally, Cutoff };

struct Prefix {
    u64 count, mass;
};

struct Rule {
    u64 seed;
    f32 inverse_temperature;
    u32 top_k;
    f32 top_p, floor, repetition_penalty, presence_penalty, frequency_penalty;
    u32 has_penalties, biases, logprobs;

    DEVICE Passes passes() const {
        if (top_k <= SHORTLIST) return Passes::Shortlist;
        if (top_k == ~0u) return top_p < 1.0f ? Passes::Tally : Passes::Race;
        return top_p < 1.0f ? Passes::Cutoff : Passes::Tally;
    }

    DEVICE bool has_edits() const { return has_penalties | biases; }

    DEVICE f32 scaled(f32 logit, f32 top) const { return __fmul_rn(below(logit, top), inverse_temperature); }

    DEVICE f32 score(f32 logit, f32 top, f32 gumbel) const {
        if (top == -negative_infinity()) gumbel = 0.0f;
        return scaled(logit, top) >= floor ? scaled(logit, top) + gumbel : negative_infinity();
    }

    DEVICE bool keeps(Prefix ahead, u64 total) const {
        return ahead.count < top_k && (top_p >= 1.0f || double(ahead.mass) < double(top_p) * double(total));
    }

    DEVICE f32 penalize(f32 logit, u32 mention) const {
        logit = logit > 0.0f ? __fdiv_rn(logit, repetition_penalty) : __fmul_rn(logit, repetition_penalty);
        return mention == 1 ? logit : logit - fmaf(frequency_penalty, f32(mention - 1), presence_penalty);
    }
};

struct Bias {
    u32 column;
    f32 add;
    u32 held_until;
};

struct alignas(16) Contender {
    Key logit, score;
};

struct SampleRow {
    u32 slot, position, outcome;
};

enum class Use : u32 { Next, Trial, Score };

// The lists that it points to follow the purposes, and are counted in words from the first of those.
struct Purpose {
    Use use;
    u32 scored;
    u32 path, path_len;  // The tokens that a trial's penalties count.
    u32 mask;            // Its words from the one with this rank's first token, or 0.
};

// A row between kernels. It is the same on every rank.
struct Progress {
    Key best;                     // The best edited logit.
    Key edge;                     // The last of the shortlist, if that is full.
    Key cutoff;                   // Top-k keeps the tokens ahead of this, and perhaps some with its logit.
    u32 prefix, place;            // The cutoff's bytes so far, and its place among the logits that start with them.
    Key contenders[CONTENDERS];   // The tokens that may still win, best score first. A row that fails has none.
    Key alternatives[SHORTLIST];  // The best raw logits.
};

// One rank's sums for a row.
struct Tally {
    Prefix ahead[CONTENDERS + 1];  // Of each contender, then of the cutoff.
    u64 raw_mass;
    u64 raw_logits[CONTENDERS];    // The bits of each contender's, or 0 if another rank has it.
};

struct Outcome {
    u32 token;
    u32 logprobs;  // 0, or 1 more than the length of `top`.
    f32 logprob;
    u32 top[SHORTLIST];
    f32 top_logprobs[SHORTLIST];
};

// A *list* is a row's edited logits or, from `n_rows` on, its raw ones. Exchanged arrays are [rank][row or list].
struct Call {
    const SampleRow* rows;
    f32* logits;
    u64 stride;
    const Rule* rules;           // [slot]
    const Bias* biases;          // [slot][BIASES]
    u16* mentions;               // [slot][tiles × TILE]
    u32* last_tokens;            // [slot]
    Outcome* outcomes;
    f32* raw;                    // [row][tiles × TILE], for rows with both edits and log-probabilities
    f32* maxima;                 // [list][group]
    i32* lengths;                // [list]: its groups, or 0 if it is not in use
    const i32* groups;           // [list][SHORTLIST]: those with the best maxima
    u32* has_nan;                // [list]; 0 between calls
    Progress* progress;          // [row]
    Contender* tile_contenders;  // [row][tile][CONTENDERS]
    Key* shortlists;             // Exchanged, SHORTLIST each.
    Contender* contenders;       // Exchanged, CONTENDERS each.
    u32* histograms;             // Exchanged, RADIX_BINS each.
    Tally* tallies;              // Exchanged.
    u32 n_rows, n_lists, columns, first_token, tiles, rank, n_ranks;
    u32 round;                   // Of the radix select.
    u32 ends_at_shortlist;
#if PICKS
    const Purpose* purposes;     // [row]
#endif
};

static_assert(sizeof(Rule) == RULE_BYTES && sizeof(Progress) == PROGRESS_BYTES && sizeof(Tally) == TALLY_BYTES);
static_assert(sizeof(Outcome) == OUTCOME_BYTES && sizeof(Call) == CALL_BYTES);

// A token's mention once the answer has it `times` more.
DEVICE u32 mentioned(u32 mention, u32 times) { return min(max(mention, 1u) + times, 0xffffu); }

// The row that a block works on. Making one waits for the kernels before, but reads the rule meanwhile.
struct Row : SampleRow {
    const Call& call;
    u32 index;
    Rule rule;

    DEVICE Row(const Call& call, u32 index) : SampleRow(call.rows[index]), call(call), index(index) {
        let_next_kernel_start();
        rule = is_padding() ? Rule{} : call.rules[slot];
        if (PICKS && purpose().use == Use::Score) rule = {0, 1.0f, 1, 1.0f, negative_infinity(), 1.0f, 0.0f, 0.0f, 0, 0, rule.logprobs};
        wait_for_inputs();
    }

#if PICKS
    DEVICE Purpose purpose() const { return call.purposes[index]; }
    DEVICE const u32* list(u32 start) const { return reinterpret_cast<const u32*>(call.purposes) + start; }
#else
    DEVICE Purpose purpose() const { return {}; }
    DEVICE const u32* list(u32) const { return nullptr; }
#endif

    DEVICE bool has_edits() const { return rule.has_edits() || purpose().mask; }
    DEVICE bool is_padding() const { return slot == NOTHING; }
    DEVICE Progress& progress() const { return call.progress[index]; }
    DEVICE bool is_alive() const { return !is_padding() && progress().contenders[0] != NO_KEY; }
    DEVICE bool needs(Passes passes) const { return rule.passes() >= passes && is_alive(); }

    DEVICE f32* logits() const { return call.logits + index * call.stride; }
    DEVICE f32* raw() const { return has_edits() ? call.raw + u64(index) * call.tiles * TILE : logits(); }
    DEVICE u16* mentions() const { return call.mentions + u64(slot) * call.tiles * TILE; }

    // Its place in an exchanged array.
    DEVICE u64 on_rank(u32 rank) const { return u64(rank) * call.n_rows + index; }

    // Hands out the token, or NOTHING, and counts it. One thread calls.
    DEVICE void deliver(u32 token, u32 logprobs) const {
        call.outcomes[outcome].token = token;
        call.outcomes[outcome].logprobs = logprobs;
        if (PICKS && purpose().use != Use::Next) return;
        call.last_tokens[slot] = token == NOTHING ? 0 : token;
        u32 column = token - call.first_token;
        if (rule.has_penalties && column < call.columns) {
            mentions()[column] = min(max(u32(mentions()[column]), 1u) + 1, 0xffffu);
        }
    }
};

// The column of a thread's item in its block's tile. Columns rise with `item`.
DEVICE u32 column_of(u32 item) { return blockIdx.x * TILE + (item / 4 * THREADS + threadIdx.x) * 4 + item % 4; }

// Reads the block's tile of a row, padded with -inf.
DEVICE void load_tile(f32 (&items)[ITEMS], const f32* row, u32 columns) {
    if ((blockIdx.x + 1) * TILE <= columns && u64(row) % 16 == 0) {
#pragma unroll
        for (u32 i = 0; i < ITEMS; i += 4) {
            float4 run = *reinterpret_cast<const float4*>(row + column_of(i));
            items[i] = run.x, items[i + 1] = run.y, items[i + 2] = run.z, items[i + 3] = run.w;
        }
    } else {
#pragma unroll
        for (u32 i = 0; i < ITEMS; i++) items[i] = column_of(i) < columns ? row[column_of(i)] : negative_infinity();
    }
}

// The warp's contender with the best score, in every lane.
DEVICE Contender warp_best(Contender mine) {
    u32 score = __reduce_max_sync(ALL_LANES, u32(mine.score >> 32));
    u32 low = __reduce_max_sync(ALL_LANES, mine.score >> 32 == score ? u32(mine.score) : 0);
    Key best = u64(score) << 32 | low;
    u32 logit = __reduce_max_sync(ALL_LANES, mine.score == best ? u32(mine.logit >> 32) : 0);
    return {u64(logit) << 32 | low, best};
}
