// A team of blocks that meet in global memory. The launch is cooperative, so they are all resident.

// One for each row of a launch, followed by a list. `bins`, `count` and `inverse_bar` are zero between uses.
struct Hub {
    u32 bins[BINS];
    Window<u64> window;
    u32 verdict, count, inverse_bar, barrier;

    DEVICE u64* list() { return reinterpret_cast<u64*>(this) + LIST_OFFSET / 8; }
};

static_assert(sizeof(Hub) <= LIST_OFFSET, "the host sets this much aside");

struct Team : Blocks {
    DEVICE Hub& hub() const { return *reinterpret_cast<Hub*>(params.hubs + blockIdx.y * HUB_BYTES); }
    DEVICE void begin_filter(Shared&) const {}
    DEVICE void skip_filter(Shared&) const {}
    DEVICE u32 filter_room() const { return params.capacity; }
    DEVICE Candidates gather_filtered(Shared& block, u32 warp, u32 bar) const { return gather(block, warp, bar); }
    DEVICE void begin_radix(bool) const {}

    // The arrivals add up to 2^31, so the counter's top bit flips and the rest returns to zero.
    DEVICE void sync() const {
        __syncthreads();
        if (threadIdx.x == 0) {
            __threadfence();
            const u32 old = atomicAdd(&hub().barrier, rank() == 0 ? 0x80000001u - size() : 1);
            while (i32(old ^ load_acquire(&hub().barrier)) >= 0) {}
        }
        __syncthreads();
    }

    DEVICE bool share_verdict(Shared&, bool content) const {
        if (rank() == 0 && threadIdx.x == 0) hub().verdict = content;
        sync();
        return rank() == 0 ? content : hub().verdict;
    }

    DEVICE void narrow(Shared& block, Window<u64>& window, u32 k, u32 shift, bool guess) const {
        __syncthreads();
        for (u32 bin = threadIdx.x; rank() != 0 && bin < BINS; bin += THREADS)
            if (block.bins[bin]) atomicAdd(&hub().bins[bin], block.bins[bin]), block.bins[bin] = 0;
        sync();
        if (rank() == 0) {
            narrow_merged(block, hub().bins, window, k, shift, guess);
            if (threadIdx.x == 0) hub().window = window;
        }
        sync();
        window = hub().window;
    }

    DEVICE Candidates gather(Shared& block, u32 warp, u32 bar) const {
        const u32 mine = block.count;
        if (threadIdx.x == 0) atomicMax(&hub().inverse_bar, ~bar), block.team_offset = atomicAdd(&hub().count, mine);
        __syncthreads();
        const u32 start = block.team_offset;
        for (u32 i = threadIdx.x; start + mine <= params.capacity && i < mine; i += THREADS)
            hub().list()[start + i] = block.list()[i];
        sync();
        if (rank() != 0) return {};

        const bool fits = hub().count <= params.capacity;
        const u32 count = fits ? hub().count : 0;
        bar = fits ? ~hub().inverse_bar : 0;
#pragma unroll 4
        for (u32 i = threadIdx.x; i < count; i += THREADS) block.list()[i] = hub().list()[i];
        __syncthreads();
        if (threadIdx.x == 0) hub().inverse_bar = hub().count = 0;
        return {0, count, warp, WARPS_LOG2, bar};
    }
};
