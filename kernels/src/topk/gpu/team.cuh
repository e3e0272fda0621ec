// The blocks that share a row: one block, a cluster, or any blocks that are resident together. Block 0 leads.
//
// A team merges its blocks' histograms, and gathers their lists in the leader's list.

#ifndef BATCH
#define BATCH 4
#endif

// A warp's part of the leader's gathered list.
struct Candidates {
    u32 first;
    i32 count;
    // The list has every entry of the row up to the prefix `bar`, unless some block ran out of room.
    u32 bar;
    bool complete;

    // Part `part` of 2^parts_log2, in whole batches, so that short lists keep few warps busy.
    DEVICE Candidates(u32 start, u32 length, u32 part, u32 parts_log2, u32 bar, bool complete)
        : bar(bar), complete(complete) {
        const u32 each = ((length >> parts_log2) / (32 * BATCH) + 1) * (32 * BATCH);
        first = start + part * each;
        count = min(i32(length - part * each), i32(each));
    }

    // Hands `visit` a batch of entries for each lane at a time, filled up with NO_ENTRY, and where the first
    // came from. The others lie 32 apart.
    template <class Visit> DEVICE void for_each_batch(Shared& block, Visit visit) const {
#pragma unroll 1
        for (i32 done = 0; done < count; done += 32 * BATCH) {
            const u64* const source = block.list() + first + done + lane();
            u64 batch[BATCH];
#pragma unroll
            for (i32 b = 0; b < BATCH; b++) batch[b] = i32(lane()) + 32 * b < count - done ? source[32 * b] : NO_ENTRY;
            visit(batch, source);
        }
    }
};

constexpr u32 WARPS_LOG2 = WARPS == 8 ? 3 : WARPS == 16 ? 4 : 5;

#if TEAM_BLOCK

struct Team {
    static constexpr bool IS_ONE_BLOCK = true;
    const Params& params;

    DEVICE u32 rank() const { return 0; }
    DEVICE u32 size() const { return 1; }
    DEVICE u32 share_of(u32 whole) const { return whole; }
    DEVICE u32 filter_room() const { return params.capacity; }
    DEVICE void begin_filter(Shared&) const {}
    DEVICE Candidates gather_filtered(Shared& block, u32 warp, u32 bar) const { return gather(block, warp, bar); }
    DEVICE bool share_verdict(Shared&, bool settled) const { return settled; }
    DEVICE void begin_radix(Shared&) const { __syncthreads(); }

    DEVICE Candidates gather(Shared& block, u32 warp, u32 bar) const {
        return {0, block.count, warp, WARPS_LOG2, bar, block.count <= params.capacity};
    }

    DEVICE void narrow(Shared& block, Window<u64>& window, u32 k, u32 shift, bool guess) const {
        window.narrow(block, k, shift, guess, join(last_prefix(NAN_KEY), ~0u));
    }
};

#else

// What the cluster and the global form share. `Self` has `sync()`, `hub()` and `hub_list()`.
template <class Self> struct HubTeam {
    static constexpr bool IS_ONE_BLOCK = false;
    const Params& params;

    DEVICE const Self& self() const { return *static_cast<const Self*>(this); }
    DEVICE u32 rank() const { return blockIdx.x; }
    DEVICE u32 size() const { return params.team_size; }
    DEVICE u32 share_of(u32 whole) const { return __umulhi(whole + size() - 1, params.team_inverse); }

    // `Window::narrow` over the sum of the blocks' bins.
    DEVICE void narrow(Shared& block, Window<u64>& window, u32 k, u32 shift, bool guess) const {
        Hub& hub = self().hub(block);
        __syncthreads();
        for (u32 bin = threadIdx.x; rank() != 0 && bin < BINS; bin += THREADS)
            if (block.bins[bin]) atomicAdd(&hub.bins[bin], block.bins[bin]), block.bins[bin] = 0;
        self().sync(block);
        if (rank() == 0) {
            for (u32 bin = threadIdx.x; bin < BINS; bin += THREADS) block.bins[bin] += hub.bins[bin], hub.bins[bin] = 0;
            window.narrow(block, k, shift, guess, join(last_prefix(NAN_KEY), ~0u));
            if (threadIdx.x == 0)
                hub.first = window.first, hub.last = window.last, hub.before = window.before, hub.inside = window.inside;
        }
        self().sync(block);
        window = {hub.first, hub.last, hub.before, hub.inside};
    }

    // Appends this block's list to the hub's, if it fits.
    DEVICE void append_list(Shared& block) const {
        Hub& hub = self().hub(block);
        const u32 count = block.count;
        if (threadIdx.x == 0) block.hub_offset = atomicAdd(&hub.count, count);
        __syncthreads();
        const u32 offset = block.hub_offset;
        for (u32 i = threadIdx.x; offset + count <= params.capacity && i < count; i += THREADS)
            self().hub_list(block)[offset + i] = block.list()[i];
    }
};

#endif

#if TEAM_GLOBAL

struct Team : HubTeam<Team> {
    DEVICE u8* workspace() const { return params.hubs + blockIdx.y * HUB_BYTES; }
    DEVICE Hub& hub(Shared&) const { return *reinterpret_cast<Hub*>(workspace()); }
    DEVICE u64* hub_list(Shared&) const { return reinterpret_cast<u64*>(workspace() + LIST_OFFSET); }
    DEVICE u32 filter_room() const { return params.capacity; }
    DEVICE void begin_filter(Shared&) const {}
    DEVICE Candidates gather_filtered(Shared& block, u32 warp, u32 bar) const { return gather(block, warp, bar); }
    DEVICE void begin_radix(Shared&) const { __syncthreads(); }

    // The arrivals add up to 2^31, so the counter's top bit flips and the rest returns to zero.
    DEVICE void sync(Shared& block) const {
        __syncthreads();
        if (threadIdx.x == 0) {
            __threadfence();
            const u32 old = atomicAdd(&hub(block).barrier, rank() == 0 ? 0x80000001u - size() : 1);
            while (i32(old ^ load_acquire(&hub(block).barrier)) >= 0) {}
        }
        __syncthreads();
    }

    // Only the leader's result is of use.
    DEVICE Candidates gather(Shared& block, u32 warp, u32 bar) const {
        Hub& hub = this->hub(block);
        if (threadIdx.x == 0) atomicMax(&hub.inverse_bar, ~bar);
        append_list(block);
        sync(block);
        if (rank() != 0) return {0, 0, 0, 0, 0, false};
        const u32 count = hub.count;
        const Candidates all(0, count, warp, WARPS_LOG2, ~hub.inverse_bar, count <= params.capacity);
#pragma unroll 4
        for (u32 i = threadIdx.x; i < (all.complete ? count : 0); i += THREADS) block.list()[i] = hub_list(block)[i];
        __syncthreads();
        if (threadIdx.x == 0) hub.inverse_bar = hub.count = 0;
        return all;
    }

    DEVICE bool share_verdict(Shared& block, bool settled) const {
        if (rank() == 0 && threadIdx.x == 0) hub(block).verdict = settled;
        sync(block);
        return rank() == 0 ? settled : hub(block).verdict;
    }
};

#elif TEAM_CLUSTER

// The filter's exchange avoids the hub and its barriers: each block has a fixed share of the leader's list, and sends
// its entries there without waiting for an answer.
struct Team : HubTeam<Team> {
    DEVICE Hub& hub(Shared& block) const { return *in_block(&block.hub, 0); }
    DEVICE u64* hub_list(Shared& block) const { return in_block(block.list(), 0); }
    DEVICE void sync(Shared&) const { __syncwarp(), cluster_arrive(), cluster_wait(); }
    DEVICE u32 filter_room() const { return params.share; }

    DEVICE void begin_radix(Shared& block) const {
        for (u32 i = threadIdx.x; i < sizeof(Hub) / 4; i += THREADS) reinterpret_cast<u32*>(&block.hub)[i] = 0;
        sync(block);
    }

    // The hub's list is the leader's own, so the leader's entries stay where they are.
    DEVICE Candidates gather(Shared& block, u32 warp, u32 bar) const {
        if (rank() == 0 && threadIdx.x == 0) block.hub.count = block.count;
        sync(block);
        if (rank() != 0) append_list(block);
        sync(block);
        return {0, block.hub.count, warp, WARPS_LOG2, bar, true};
    }

    DEVICE void begin_filter(Shared& block) const {
        if (threadIdx.x == 0) block.mailbox.open(rank() == 0 ? size() - 1 : 1);
        __syncwarp();
        cluster_arrive_relaxed();
    }

    // Only the leader's result is of use.
    DEVICE Candidates gather_filtered(Shared& block, u32 warp, u32 bar) const {
        const u32 room = filter_room(), count = block.count;
        const uint4 letter = make_uint4(count, bar, 0, 0);
        cluster_wait();
        if (rank() != 0) {
            const u32 pairs = count <= room ? (count + 1) / 2 : 0;
            uint4* const entries = reinterpret_cast<uint4*>(block.list());
            if (threadIdx.x == THREADS - 1)
                block.mailbox.send(0, &block.letters[rank()], letter), block.mailbox.announce(0, 16 * (pairs + 1));
#pragma unroll 1
            for (u32 i = threadIdx.x; i < pairs; i += THREADS) block.mailbox.send(0, entries + rank() * room / 2 + i, entries[i]);
            return {0, 0, 0, 0, 0, false};
        }
        const u32 parts_log2 = WARPS_LOG2 - bit_length(size() - 1), sender = warp >> parts_log2;
        block.mailbox.wait();
        const uint4 any = lane() - 1 < size() - 1 ? block.letters[lane()] : letter;
        const u32 sent = __shfl_sync(ALL_LANES, any.x, sender);
        return {sender * room, sender < size() ? sent : 0, warp - (sender << parts_log2), parts_log2,
                __reduce_min_sync(ALL_LANES, any.y), bool(__all_sync(ALL_LANES, any.x <= room))};
    }

    DEVICE bool share_verdict(Shared& block, bool settled) const {
        if (rank() != 0) return block.mailbox.wait(), block.letters[0].x;
        const u32 other = THREADS - threadIdx.x;
        if (other < size())
            block.mailbox.send(other, block.letters, make_uint4(settled, 0, 0, 0)), block.mailbox.announce(other, 16);
        __syncwarp();
        return settled;
    }
};

#endif
