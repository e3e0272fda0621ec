// The kernel's parameters, and what a block keeps in shared memory.

// Those that the first load needs come first, in one line of the constant cache.
struct Params {
    const Bits* scores;
    u64 stride;
    const i32* seq_lens;
    u32 first_row, columns;
    // Blocks for each row, and 2^32 divided by that, rounded up.
    u32 team_size, team_inverse;
    u32 k, next_n;
    const i32* row_k;
    i32* indices;
    Bits* values;
    u8* hubs;
    // Entries in a list, and each block's even share of them.
    u32 capacity, share;
    u32 sorted, filter, prefetch;

    DEVICE u32 length_of(u32 row) const {
        if (!seq_lens) return columns;
        return min(max(i64(seq_lens[row / next_n]) - next_n + row % next_n + 1, i64(0)), i64(columns));
    }

    DEVICE u32 k_of(u32 row) const { return row_k ? min(u32(max(row_k[row], 0)), k) : k; }
    DEVICE i32* indices_of(u32 row) const { return pinned(indices + u64(row) * k); }
};

constexpr u32 WARPS_LOG2 = 4, WARPS = 1 << WARPS_LOG2;
static_assert(THREADS == 32 * WARPS, "the host launches this many");
constexpr u32 BINS_LOG2 = 10, BINS = 1 << BINS_LOG2;
// The most entries that are ranked against each other, in place of another round of counting.
constexpr u32 MAX_CLOSE = 128;
constexpr u64 NO_ENTRY = ~0ull;

DEVICE u32 lane() { return threadIdx.x % 32; }

struct __align__(16) Shared {
    // Zero between rounds, but for the last, which takes whatever is not to be counted.
    u32 bins[BINS + 4];
    // `count` entries passed the bar, which is more than were listed if they did not fit.
    u32 count, close_count, written, team_offset;
    uint4 found_bin;
    u32 ignored[32];
    u32 warp_counts[WARPS];
    uint2 extremes[WARPS];
    u64 close[MAX_CLOSE];
#if TEAM_CLUSTER
    // In the leader, each block's count and bar. In the others, the leader's answer.
    uint4 letters[16];
    Mailbox mailbox;
    // In the leader, the sum of the other blocks' bins.
    u32 merged[BINS];
#endif

    // The entries that passed the bar.
    DEVICE u64* list() { return reinterpret_cast<u64*>(this) + LIST_OFFSET / 8; }

    // Advances `counter` for the whole warp, and returns its old value to lane 0 and zero to the rest. They add to
    // words of their own, because an atomic that only some lanes run costs a branch.
    DEVICE u32 claim(u32& counter, u32 amount) {
        const u32 old = atomicAdd(lane() == 0 ? &counter : &ignored[lane()], amount);
        return lane() == 0 ? old : 0;
    }

    // Includes a barrier.
    DEVICE void reset() {
        if (threadIdx.x < BINS / 4) reinterpret_cast<uint4*>(bins)[threadIdx.x] = {};
        if (threadIdx.x < MAX_CLOSE) close[threadIdx.x] = list()[threadIdx.x] = NO_ENTRY;
        if (threadIdx.x == 0) count = close_count = written = 0;
        __syncthreads();
    }
};

static_assert(sizeof(Shared) <= LIST_OFFSET, "the host sets this much aside");
