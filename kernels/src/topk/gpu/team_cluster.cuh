// A team that is a thread-block cluster, and meets in distributed shared memory.
//
// A cluster barrier's fence is slow, so blocks send each other counted messages instead. They take
// turns: every other block sends to the leader, then the leader answers each.

struct Team : Blocks {
    // How many times this block's mailbox has filled.
    u32 deliveries;

    DEVICE void receive(Shared& block) { block.mailbox.wait(deliveries++); }
    DEVICE u32 filter_room() const { return params.share; }
    DEVICE void begin_radix(bool filtered) { deliveries = rank() != 0 || filtered; }

    DEVICE void begin_filter(Shared& block) {
        if (threadIdx.x == 0) block.mailbox.init(rank() == 0 ? size() - 1 : 1);
        __syncwarp();
        cluster_arrive_relaxed();
    }

    DEVICE void skip_filter(Shared& block) {
        begin_filter(block);
        cluster_wait();
        share_verdict(block, false);
    }

    // In the leader's last warp, each lane sends its words to the block of that rank.
    template <class... Words> DEVICE void answer(Shared& block, Words... words) const {
        const u32 other = threadIdx.x - (THREADS - 32);
        if (other - 1 < size() - 1) {
            uint4* letter = block.letters;
            (block.mailbox.send(other, letter++, words), ...);
            block.mailbox.announce(other, 16 * sizeof...(words));
        }
        __syncwarp();
    }

    // Each block has a fixed share of the leader's list, so it can send without asking where to.
    DEVICE Candidates gather_filtered(Shared& block, u32 warp, u32 bar) {
        const u32 room = filter_room(), count = block.count;
        const uint4 letter = count <= room ? make_uint4(count, bar, 0, 0) : uint4{};
        cluster_wait();
        if (rank() != 0) {
            const u32 pairs = (letter.x + 1) / 2;
            uint4* const mine = reinterpret_cast<uint4*>(block.list());
#pragma unroll 1
            for (u32 i = threadIdx.x; i < pairs; i += THREADS)
                block.mailbox.send(0, mine + rank() * room / 2 + i, mine[i]);
            if (threadIdx.x == THREADS - 1) {
                block.mailbox.send(0, &block.letters[rank()], letter);
                block.mailbox.announce(0, 16 * (pairs + 1));
            }
            __syncwarp();
            return {};
        }
        const u32 parts_log2 = WARPS_LOG2 - bit_length(size() - 1), sender = warp >> parts_log2;
        Candidates part(sender * room, sender ? 0 : letter.x, warp - (sender << parts_log2), parts_log2, 0);
        receive(block);
        if (sender - 1 < size() - 1) part.end += block.letters[sender].x;
        part.bar = __reduce_min_sync(ALL_LANES, lane() - 1 < size() - 1 ? block.letters[lane()].y : letter.y);
        return part;
    }

    // A leader that is not content first clears what the radix select will add to.
    DEVICE bool share_verdict(Shared& block, bool content) {
        if (rank() != 0) return receive(block), block.letters[0].x;
        if (__builtin_expect(!content, false)) {
            for (u32 bin = threadIdx.x; bin < BINS; bin += THREADS) block.merged[bin] = 0;
            __syncthreads();
        }
        answer(block, make_uint4(content, 0, 0, 0));
        return content;
    }

    DEVICE void narrow(Shared& block, Window<u64>& window, u32 k, u32 shift, bool guess) {
        __syncthreads();
        if (rank() == 0) {
            receive(block);
            narrow_merged(block, block.merged, window, k, shift, guess);
            answer(block, make_uint4(prefix_of(window.first), window.first, prefix_of(window.last), window.last),
                   make_uint4(window.before, window.inside, 0, 0));
            return;
        }
        u32 sent = 0;
#pragma unroll
        for (u32 i = 0; i < BINS_PER_THREAD; i++) {
            const u32 bin = i * THREADS + threadIdx.x, count = block.bins[bin];
            block.bins[bin] = 0;
            if (count) block.mailbox.add(0, &block.merged[bin], count);
            sent += __syncthreads_count(count);
        }
        if (threadIdx.x == 0) block.mailbox.announce(0, 4 * sent);
        receive(block);
        const uint4 ends = block.letters[0], counts = block.letters[1];
        window = {join(ends.x, ends.y), join(ends.z, ends.w), counts.x, counts.y};
    }

    // Any one block may hold all the entries, so each first asks the leader where its own go.
    DEVICE Candidates gather(Shared& block, u32 warp, u32 bar) {
        const u32 mine = block.count;
        if (rank() != 0) {
            if (threadIdx.x == 0) {
                block.mailbox.send(0, &block.letters[rank()], make_uint4(mine, 0, 0, 0));
                block.mailbox.announce(0, 16);
            }
            receive(block);
            u64* const place = block.list() + block.letters[0].x;
            for (u32 i = threadIdx.x; i < mine; i += THREADS) block.mailbox.send(0, place + i, block.list()[i]);
            if (threadIdx.x == 0) block.mailbox.announce(0, 8 * mine);
            return {};
        }
        receive(block);
        const u32 count = lane() == 0 ? mine : lane() < size() ? block.letters[lane()].x : 0;
        // No thread may still wait for this delivery when the next one comes.
        __syncthreads();
        answer(block, make_uint4(warp_prefix_sum(count) - count, 0, 0, 0));
        receive(block);
        return {0, __reduce_add_sync(ALL_LANES, count), warp, WARPS_LOG2, bar};
    }
};
