// The blocks that share a row: one block, a cluster, or any blocks that are resident together. Block 0 leads.
//
// A team merges histograms and gathers its blocks' lists in the leader's list. Clusters and the global form do both
// through a hub, which lies in the leader's shared memory or in global memory.

// The leader's gathered list, as one thread walks it.
struct Candidates {
    u32 begin, end, step;
    // The list has every entry of the row from the key `best` up to `bar`, unless some block ran out of room.
    u32 best;
    u64 bar;
    bool complete;

    DEVICE void count(const Window<u64>& window, u32 shift) const {
#pragma unroll 2
        for (u32 i = begin; i < end; i += step) window.count(list[i], shift);
    }
};

DEVICE Candidates own_list(u64 bar, u32 room) { return {threadIdx.x, list_count, THREADS, list_best, bar, list_count <= room}; }

struct Round {
    Window<u64> window;
    bool found;
};

#if TEAM_BLOCK

struct Team {
    static constexpr u32 rank = 0, size_log2 = 0;
    u32 capacity;

    DEVICE Team(u32, u32 capacity, u8*) : capacity(capacity) {}
    DEVICE u32 filter_room() const { return capacity; }
    DEVICE u32 fair_share() const { return capacity; }
    DEVICE void begin_filter() const {}
    DEVICE Candidates gather_filtered(u64 bar) const { return own_list(bar, capacity); }
    DEVICE bool share_verdict(bool settled) const { return settled; }
    DEVICE void begin_radix() const { __syncthreads(); }
    DEVICE Candidates gather(u64 bar) const { return own_list(bar, capacity); }

    DEVICE bool narrow(Window<u64>& window, u32 k, u32 shift) const {
        __syncthreads();
        return window.narrow(k, shift);
    }
};

#else

// All but `round` and `barrier` is zero between uses. The extremes are kept inverted for that.
struct __align__(16) Hub {
    u32 bins[BINS];
    Round round;
    u64 inverse_bar;
    u32 inverse_best, count, barrier;
};

__shared__ u32 hub_offset;

// What the cluster and the global form share. `Self` has `sync()`, `hub()` and `hub_list()`.
template <class Self> struct HubTeam {
    u32 rank, size_log2, capacity;

    DEVICE HubTeam(u32 size_log2, u32 capacity)
        : rank(blockIdx.x & ((1u << size_log2) - 1)), size_log2(size_log2), capacity(capacity) {}
    DEVICE const Self& self() const { return *static_cast<const Self*>(this); }
    DEVICE u32 fair_share() const { return capacity >> size_log2; }

    // `Window::narrow` over the sum of the blocks' bins.
    DEVICE bool narrow(Window<u64>& window, u32 k, u32 shift) const {
        Hub& hub = self().hub();
        __syncthreads();
        for (u32 bin = threadIdx.x; rank != 0 && bin < BINS; bin += THREADS)
            if (bins[bin]) atomicAdd(&hub.bins[bin], bins[bin]), bins[bin] = 0;
        self().sync();
        if (rank == 0) {
            for (u32 bin = threadIdx.x; bin < BINS; bin += THREADS) bins[bin] += hub.bins[bin], hub.bins[bin] = 0;
            __syncthreads();
            const bool found = window.narrow(k, shift);
            if (threadIdx.x == 0) hub.round = {window, found};
        }
        self().sync();
        window = hub.round.window;
        return hub.round.found;
    }

    // Joins the blocks' lists, each complete up to its own `bar`, in the hub's. Only the leader's result is of use.
    DEVICE Candidates join_lists(u64 bar, bool leader_in_place) const {
        Hub& hub = self().hub();
        const u32 count = list_count;
        const bool in_place = leader_in_place && rank == 0;
        if (in_place && threadIdx.x == 0) hub.count = count;
        if (leader_in_place) self().sync();
        if (threadIdx.x == 0) {
            atomicMax(&hub.inverse_best, ~list_best);
            if (!leader_in_place) atomicMax(&hub.inverse_bar, ~bar);
            if (!in_place) hub_offset = atomicAdd(&hub.count, count);
        }
        __syncthreads();
        if (!in_place && hub_offset + count <= capacity)
            for (u32 i = threadIdx.x; i < count; i += THREADS) self().hub_list()[hub_offset + i] = list[i];
        self().sync();
        if (rank != 0) return {};
        return {threadIdx.x, hub.count, THREADS, ~hub.inverse_best, min(bar, ~hub.inverse_bar), hub.count <= capacity};
    }
};

#endif

#if TEAM_GLOBAL

struct Team : HubTeam<Team> {
    static_assert(sizeof(Hub) <= 4 * BINS + 128, "the host sets this much aside before the list");
    u8* workspace;

    DEVICE Team(u32 size_log2, u32 capacity, u8* hubs)
        : HubTeam(size_log2, capacity), workspace(hubs + u64(blockIdx.x >> size_log2) * HUB_BYTES) {}
    DEVICE Hub& hub() const { return *reinterpret_cast<Hub*>(workspace); }
    DEVICE u64* hub_list() const { return reinterpret_cast<u64*>(workspace + sizeof(Hub)); }

    // The arrivals add up to 2^31, so the counter's top bit flips and the rest returns to zero.
    DEVICE void sync() const {
        __syncthreads();
        if (threadIdx.x == 0) {
            __threadfence();
            const u32 old = atomicAdd(&hub().barrier, rank == 0 ? 0x80000001u - (1u << size_log2) : 1);
            while (i32(old ^ load_acquire(&hub().barrier)) >= 0) {}
        }
        __syncthreads();
    }

    DEVICE Candidates gather(u64 bar) const {
        const Candidates all = join_lists(bar, false);
        if (rank != 0) return all;
#pragma unroll 4
        for (u32 i = threadIdx.x; i < (all.complete ? all.end : 0); i += THREADS) list[i] = hub_list()[i];
        __syncthreads();
        if (threadIdx.x == 0) hub().inverse_bar = hub().inverse_best = hub().count = 0;
        return all;
    }

    DEVICE bool share_verdict(bool settled) const {
        if (rank == 0 && threadIdx.x == 0) hub().round.found = settled;
        sync();
        return rank == 0 ? settled : hub().round.found;
    }

    DEVICE u32 filter_room() const { return capacity; }
    DEVICE void begin_filter() const {}
    DEVICE Candidates gather_filtered(u64 bar) const { return gather(bar); }
    DEVICE void begin_radix() const { __syncthreads(); }
};

#elif TEAM_CLUSTER

__shared__ Hub cluster_hub;
__shared__ Mailbox mailbox;
// In the leader, each block's count, best key and bar. In the others, the first holds the leader's verdict.
__shared__ uint4 letters[16];

// The filter's exchange avoids the hub and its barriers: each block has a fixed share of the leader's list, and sends
// its entries there without waiting for an answer.
struct Team : HubTeam<Team> {
    DEVICE Team(u32 size_log2, u32 capacity, u8*) : HubTeam(size_log2, capacity) {}
    DEVICE Hub& hub() const { return *in_block(&cluster_hub, 0); }
    DEVICE u64* hub_list() const { return in_block(list, 0); }
    DEVICE void sync() const { cluster_arrive(), cluster_wait(); }
    DEVICE Candidates gather(u64 bar) const { return join_lists(bar, true); }
    DEVICE u32 filter_room() const { return fair_share(); }

    DEVICE void begin_radix() const {
        for (u32 i = threadIdx.x; i < sizeof(Hub) / 4; i += THREADS) reinterpret_cast<u32*>(&cluster_hub)[i] = 0;
        sync();
    }

    DEVICE void begin_filter() const {
        if (threadIdx.x == 0) mailbox.open(rank == 0 ? (1u << size_log2) - 1 : 1);
        cluster_arrive_relaxed();
    }

    DEVICE Candidates gather_filtered(u64 bar) const {
        const u32 room = fair_share(), count = list_count;
        const uint4 letter = make_uint4(count, list_best, bar >> 32, 0);
        cluster_wait();
        if (rank != 0) {
            const u32 pairs = count <= room ? (count + 1) / 2 : 0;
            uint4* const entries = reinterpret_cast<uint4*>(list);
            for (u32 i = threadIdx.x; i < pairs; i += THREADS) mailbox.send(0, entries + rank * room / 2 + i, entries[i]);
            if (threadIdx.x == THREADS - 1) mailbox.send(0, &letters[rank], letter), mailbox.announce(0, 16 * (pairs + 1));
            return {};
        }
        mailbox.wait();
        const u32 step = THREADS >> size_log2, block = (threadIdx.x << size_log2) / THREADS;
        const u32 sender = lane() & ((1u << size_log2) - 1);
        const uint4 any = sender ? letters[sender] : letter;
        return {block * room + (threadIdx.x & (step - 1)), block * room + (block ? letters[block].x : count), step,
                __reduce_min_sync(ALL_LANES, any.y), last_with(__reduce_min_sync(ALL_LANES, any.z)),
                bool(__all_sync(ALL_LANES, any.x <= room))};
    }

    DEVICE bool share_verdict(bool settled) const {
        if (rank != 0) return mailbox.wait(), letters[0].x;
        const u32 block = THREADS - threadIdx.x;
        if (block < 1u << size_log2) mailbox.send(block, &letters[0], make_uint4(settled, 0, 0, 0)), mailbox.announce(block, 16);
        return settled;
    }
};

#endif
