// What a block keeps in shared memory.

constexpr u32 WARPS = THREADS / 32;
// The most entries that are ranked against each other, in place of another round of counting.
constexpr u32 MAX_CLOSE = 128;

DEVICE u32 lane() { return threadIdx.x % 32; }
DEVICE u32 warp() { return threadIdx.x / 32; }

// Where the blocks of a team meet: in the leader's shared memory for a cluster, or else in global memory. The bins
// and the three totals are zero between uses, for which the extremes are kept inverted.
struct __align__(16) Hub {
    u32 bins[BINS];
    u64 first, last;
    u32 before, inside, found;
    u32 barrier;
    u32 inverse_bar, inverse_best, count;
};

struct __align__(16) Shared {
    // Zero between rounds.
    u32 bins[BINS];
    // `count` entries passed the bar, which is more than were listed if they did not fit. `best` is their best prefix.
    u32 count, best, close_count, written;
    uint4 found_bin;
    uint2 warp_extremes[WARPS];
    u32 warp_counts[WARPS];
    u64 close[MAX_CLOSE];
    u32 hub_offset;
#if TEAM_CLUSTER
    Mailbox mailbox;
    // In the leader, each block's count, best prefix and bar. In the others, the first holds the leader's verdict.
    uint4 letters[16];
    Hub hub;
#endif
};

static_assert(sizeof(Shared) <= LIST_OFFSET && sizeof(Hub) <= LIST_OFFSET, "the host sets this much aside");

DEVICE Shared& shared() { return *static_cast<Shared*>(shared_base()); }

// The entries that passed the bar.
DEVICE u64* list() { return static_cast<u64*>(shared_base()) + LIST_OFFSET / 8; }
