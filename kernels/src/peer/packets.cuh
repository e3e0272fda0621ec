// How the GPUs of a group pass words to each other, with no fence and no barrier between them.
//
// A rank stores its words into every peer's inbox, and polls only its own, so an exchange costs one trip over the
// link. A packet is 64 bits: a word, and the epoch, which counts the group's exchanges. An inbox is
// [2][RANKS][capacity] packets: a half for each parity of the epoch, and in it a slot for each sender.
//
// Why this holds under the PTX memory model (chapter 8 of the ISA):
//
// 1. A word is never torn from its epoch. Every access to an inbox is a relaxed, system-scope access to whole aligned
//    64-bit elements, so any two on one packet are morally strong: they do not race, and are single-copy atomic
//    (8.7, 8.10.3). A vector is two such accesses in no order (8.2.4), so both epochs are checked. Between GPUs,
//    CUDA promises system-scope atomicity only over links with native atomics, and start-up accepts no other.
// 2. Nothing else crosses ranks. No packet vouches for other memory, so there is nothing to release or acquire.
// 3. A packet is not replaced before it is read. A slot has one sender, whose kernels are ordered by its stream. It
//    stores epoch e + 2 only after its exchange e + 1 has ended, which took a packet from each peer, which that peer
//    stored only after its exchange e had ended, which took reading all of e. Each link is a control dependency, so
//    a read of e that saw e + 2 would have to justify itself, which "no thin air" forbids (8.10.4). Even then the
//    reader would time out rather than take a wrong word, as epochs are compared for equality.
// 4. An old packet is never taken for a new one, though epochs wrap. In each exchange a sender also rewrites one
//    packet that the message does not cover, taking all in turn, so none gets much older than 2 x capacity epochs.
//
// A wait ends early only on the host's order, which comes after the whole group has failed. The rank then halts: it
// sends nothing more, so no peer can sum its garbage. Past its deadline, a wait tells the host whom it waits for. If
// the host then gives no order, the kernel traps, which ends all of the process's work on the GPU.

constexpr u32 POLLS_PER_LOOK = 256;  // between looks at the clock and at the host's memory

// In the host's memory.
struct Signals {
    u32 give_up;  // from the host
    u32 late;     // to the host: 1 + a rank that has missed the deadline
};

struct Link {
    u64* inboxes[MOST_RANKS];
    u32* epochs;  // [copies], all equal between kernels: each block reads its own, so that none waits for another
    u32* halted;
    Signals* signals;
    u64 patience_ns, grace_ns;
    u32 rank, capacity, copies;
};

DEVICE u32 load_relaxed(const u32* from) {
    u32 value;
    asm volatile("ld.relaxed.sys.global.u32 %0, [%1];" : "=r"(value) : "l"(from) : "memory");
    return value;
}

DEVICE void store_relaxed(u32* to, u32 value) {
    asm volatile("st.relaxed.sys.global.u32 [%0], %1;" ::"l"(to), "r"(value) : "memory");
}

// One thread's wait for one set of packets.
struct Wait {
    u32 polls = 0;
    u64 since = 0;

    DEVICE bool is_called_off(const Link& link, u32 awaited) {
        if (++polls % POLLS_PER_LOOK) return false;
        if (load_relaxed(&link.signals->give_up)) {
            store_relaxed(link.halted, 1);
            return true;
        }
        u64 now;
        asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
        if (!since || now < since) since = now;
        if (now - since > link.patience_ns && awaited != link.rank) store_relaxed(&link.signals->late, awaited + 1);
        if (now - since > link.patience_ns + link.grace_ns) __trap();
        return false;
    }
};

// One thread's part in one exchange. It begins after `wait_for_inputs()`.
struct Exchange {
    const Link& link;
    u32 epoch;
    bool halted;

    DEVICE Exchange(const Link& link)
        : link(link), epoch(load_relaxed(link.epochs + blockIdx.x) + 1), halted(load_relaxed(link.halted)) {}

    DEVICE u64* place(u32 owner, u32 sender, u32 at) const {
        return link.inboxes[owner] + ((epoch % 2 * RANKS + sender) * link.capacity + at);
    }

    DEVICE u64 packet(u32 word) const { return u64(epoch) << 32 | word; }

    DEVICE void send(u32 to, u32 at, u32 word) const {
        if (!halted) asm volatile("st.relaxed.sys.global.u64 [%0], %1;" ::"l"(place(to, link.rank, at)), "l"(packet(word)) : "memory");
    }

    // `at` is even.
    DEVICE void send(u32 to, u32 at, f32 first, f32 second) const {
        if (!halted)
            asm volatile("st.relaxed.sys.global.v2.u64 [%0], {%1, %2};" ::"l"(place(to, link.rank, at)),
                         "l"(packet(__float_as_uint(first))), "l"(packet(__float_as_uint(second))) : "memory");
    }

    // Each says whether what it has read is of this exchange.
    DEVICE bool peek(u32 from, u32 at, u32& word) const {
        u64 got;
        asm volatile("ld.relaxed.sys.global.u64 %0, [%1];" : "=l"(got) : "l"(place(link.rank, from, at)) : "memory");
        word = u32(got);
        return u32(got >> 32) == epoch;
    }

    DEVICE bool peek(u32 from, u32 at, f32& first, f32& second) const {
        u64 got[2];
        asm volatile("ld.relaxed.sys.global.v2.u64 {%0, %1}, [%2];" : "=l"(got[0]), "=l"(got[1]) : "l"(place(link.rank, from, at)) : "memory");
        first = __uint_as_float(u32(got[0])), second = __uint_as_float(u32(got[1]));
        return (u32(got[0] >> 32) == epoch) & (u32(got[1] >> 32) == epoch);
    }

    // Repeats `poll` until it returns RANKS in place of a rank that it lacks, or the rank halts.
    template <class Poll> DEVICE void await(Poll poll) {
        Wait wait;
        for (u32 lacking; (lacking = poll()) != RANKS && !halted;) halted = wait.is_called_off(link, lacking);
    }

    // Waits for `has_come(peer)` of all peers. Their loads are in flight together.
    template <class Check> DEVICE void await_peers(Check has_come) {
        await([&] {
            u32 lacking = RANKS;
#pragma unroll
            for (u32 other = 0; other < RANKS - 1; other++)
                if (!has_come(other, peer(other))) lacking = peer(other);
            return lacking;
        });
    }

    // The other ranks, in order.
    DEVICE u32 peer(u32 other) const { return other + (other >= link.rank); }

    // All threads call, after sending the first `to_peers` packets of their slots and `to_self` of their own.
    DEVICE void end(u32 to_peers, u32 to_self) const {
        if (blockIdx.x == 0 && threadIdx.x < RANKS) {
            const u32 turn = epoch / 2 % link.capacity;
            if (turn >= (threadIdx.x == link.rank ? to_self : to_peers)) send(threadIdx.x, turn, 0);
        }
        __syncthreads();
        for (u32 copy = threadIdx.x * gridDim.x + blockIdx.x; copy < link.copies; copy += blockDim.x * gridDim.x)
            store_relaxed(link.epochs + copy, epoch);
    }
};
