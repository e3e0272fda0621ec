// The blocks that share a row: one block, a cluster, or any blocks that are resident together. Block 0 leads.
//
// A team merges its blocks' histograms, and gathers their lists in the leader's list.

// The leader's gathered list, as one thread walks it.
struct Candidates {
    u32 begin, end, step;
    // The list has every entry of the row up to the prefix `bar`, unless some block ran out of room.
    u32 best, bar;
    bool complete;

    template <class Word> DEVICE void count(const Window<Word>& window, u32 shift) const {
        const Word* words = reinterpret_cast<const Word*>(list() + 1) - 1;
#pragma unroll 1
        for (u32 i = begin; i < end; i += 2 * step) {
            const Word one = words[i * (8 / sizeof(Word))];
            const Word other = i + step < end ? words[(i + step) * (8 / sizeof(Word))] : ~Word(0);
            window.count(one, shift), window.count(other, shift);
        }
    }
};

#if TEAM_BLOCK

struct Team {
    static constexpr u32 rank = 0, size_log2 = 0;
    static constexpr bool GATHERS_WITHOUT_GAPS = true;
    u32 capacity;

    DEVICE Team(u32, u32 capacity, u8*) : capacity(capacity) {}
    DEVICE u32 filter_room() const { return capacity; }
    DEVICE void begin_filter() const {}
    DEVICE Candidates gather_filtered(u64 bar) const { return gather(bar); }
    DEVICE bool share_verdict(bool settled) const { return settled; }
    DEVICE void begin_radix() const { __syncthreads(); }

    DEVICE Candidates gather(u64 bar) const {
        return {threadIdx.x, shared().count, THREADS, shared().best, prefix_of(bar), shared().count <= capacity};
    }

    DEVICE bool narrow(Window<u64>& window, u32 k, u32 shift) const {
        __syncthreads();
        return window.narrow(k, shift);
    }
};

#else

// What the cluster and the global form share. `Self` has `sync()`, `hub()` and `hub_list()`.
template <class Self> struct HubTeam {
    u32 rank, size_log2, capacity;

    DEVICE HubTeam(u32 size_log2, u32 capacity)
        : rank(blockIdx.x & ((1u << size_log2) - 1)), size_log2(size_log2), capacity(capacity) {}
    DEVICE const Self& self() const { return *static_cast<const Self*>(this); }

    // `Window::narrow` over the sum of the blocks' bins.
    DEVICE bool narrow(Window<u64>& window, u32 k, u32 shift) const {
        Hub& hub = self().hub();
        u32* const bins = shared().bins;
        __syncthreads();
        for (u32 bin = threadIdx.x; rank != 0 && bin < BINS; bin += THREADS)
            if (bins[bin]) atomicAdd(&hub.bins[bin], bins[bin]), bins[bin] = 0;
        self().sync();
        if (rank == 0) {
            for (u32 bin = threadIdx.x; bin < BINS; bin += THREADS) bins[bin] += hub.bins[bin], hub.bins[bin] = 0;
            __syncthreads();
            const bool found = window.narrow(k, shift);
            if (threadIdx.x == 0) {
                hub.first = window.first, hub.last = window.last;
                hub.before = window.before, hub.inside = window.inside, hub.found = found;
            }
        }
        self().sync();
        window = {hub.first, hub.last, hub.before, hub.inside};
        return hub.found;
    }

    // Appends this block's first `count` entries to the hub's list. Only the leader's result is of use.
    DEVICE Candidates join_lists(u32 count, u64 bar) const {
        Hub& hub = self().hub();
        if (threadIdx.x == 0) {
            atomicMax(&hub.inverse_best, ~shared().best);
            atomicMax(&hub.inverse_bar, ~prefix_of(bar));
            shared().hub_offset = atomicAdd(&hub.count, count);
        }
        __syncthreads();
        const u32 offset = shared().hub_offset;
        for (u32 i = threadIdx.x; offset + count <= capacity && i < count; i += THREADS)
            self().hub_list()[offset + i] = list()[i];
        self().sync();
        if (rank != 0) return {};
        return {threadIdx.x, hub.count, THREADS, ~hub.inverse_best, ~hub.inverse_bar, hub.count <= capacity};
    }
};

#endif

#if TEAM_GLOBAL

struct Team : HubTeam<Team> {
    static constexpr bool GATHERS_WITHOUT_GAPS = false;
    u8* workspace;

    DEVICE Team(u32 size_log2, u32 capacity, u8* hubs)
        : HubTeam(size_log2, capacity), workspace(hubs + u64(blockIdx.x >> size_log2) * HUB_BYTES) {}
    DEVICE Hub& hub() const { return *reinterpret_cast<Hub*>(workspace); }
    DEVICE u64* hub_list() const { return reinterpret_cast<u64*>(workspace + LIST_OFFSET); }
    DEVICE u32 filter_room() const { return capacity; }
    DEVICE void begin_filter() const {}
    DEVICE Candidates gather_filtered(u64 bar) const { return gather(bar); }
    DEVICE void begin_radix() const { __syncthreads(); }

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
        const Candidates all = join_lists(shared().count, bar);
        if (rank != 0) return all;
#pragma unroll 4
        for (u32 i = threadIdx.x; i < (all.complete ? all.end : 0); i += THREADS) list()[i] = hub_list()[i];
        __syncthreads();
        if (threadIdx.x == 0) hub().inverse_bar = hub().inverse_best = hub().count = 0;
        return all;
    }

    DEVICE bool share_verdict(bool settled) const {
        if (rank == 0 && threadIdx.x == 0) hub().found = settled;
        sync();
        return rank == 0 ? settled : hub().found;
    }
};

#elif TEAM_CLUSTER

// The filter's exchange avoids the hub and its barriers: each block has a fixed share of the leader's list, and sends
// its entries there without waiting for an answer.
struct Team : HubTeam<Team> {
    static constexpr bool GATHERS_WITHOUT_GAPS = false;

    DEVICE Team(u32 size_log2, u32 capacity, u8*) : HubTeam(size_log2, capacity) {}
    DEVICE Hub& hub() const { return *in_block(&shared().hub, 0); }
    DEVICE u64* hub_list() const { return in_block(list(), 0); }
    DEVICE void sync() const { __syncwarp(), cluster_arrive(), cluster_wait(); }
    DEVICE u32 filter_room() const { return capacity >> size_log2; }

    DEVICE void begin_radix() const {
        for (u32 i = threadIdx.x; i < sizeof(Hub) / 4; i += THREADS) reinterpret_cast<u32*>(&shared().hub)[i] = 0;
        sync();
    }

    // The hub's list is the leader's own, so the leader's entries stay where they are.
    DEVICE Candidates gather(u64 bar) const {
        if (rank == 0 && threadIdx.x == 0) shared().hub.count = shared().count;
        sync();
        return join_lists(rank == 0 ? 0 : shared().count, bar);
    }

    DEVICE void begin_filter() const {
        if (threadIdx.x == 0) shared().mailbox.open(rank == 0 ? (1u << size_log2) - 1 : 1);
        __syncwarp();
        cluster_arrive_relaxed();
    }

    DEVICE Candidates gather_filtered(u64 bar) const {
        Mailbox& mailbox = shared().mailbox;
        uint4* const letters = shared().letters;
        const u32 room = filter_room(), count = shared().count;
        const uint4 letter = make_uint4(count, shared().best, prefix_of(bar), 0);
        cluster_wait();
        if (rank != 0) {
            const u32 pairs = count <= room ? (count + 1) / 2 : 0;
            uint4* const entries = reinterpret_cast<uint4*>(list());
#pragma unroll 1
            for (u32 i = threadIdx.x; i < pairs; i += THREADS) mailbox.send(0, entries + rank * room / 2 + i, entries[i]);
            if (threadIdx.x == THREADS - 1) mailbox.send(0, &letters[rank], letter), mailbox.announce(0, 16 * (pairs + 1));
            return {};
        }
        const u32 step = THREADS >> size_log2, block = (threadIdx.x << size_log2) / THREADS;
        const u32 sender = lane() & ((1u << size_log2) - 1);
        mailbox.wait();
        const uint4 any = sender ? letters[sender] : letter;
        return {block * room + (threadIdx.x & (step - 1)), block * room + __shfl_sync(ALL_LANES, any.x, block), step,
                __reduce_min_sync(ALL_LANES, any.y), __reduce_min_sync(ALL_LANES, any.z),
                bool(__all_sync(ALL_LANES, any.x <= room))};
    }

    DEVICE bool share_verdict(bool settled) const {
        Mailbox& mailbox = shared().mailbox;
        if (rank != 0) return mailbox.wait(), shared().letters[0].x;
        const u32 block = THREADS - threadIdx.x;
        if (block < 1u << size_log2)
            mailbox.send(block, shared().letters, make_uint4(settled, 0, 0, 0)), mailbox.announce(block, 16);
        return settled;
    }
};

#endif
