// A team of one block, which has nothing to exchange.

struct Team {
    static constexpr bool IS_ONE_BLOCK = true;
    const Params& params;

    DEVICE u32 rank() const { return 0; }
    DEVICE u32 size() const { return 1; }
    DEVICE u32 share_of(u32 whole) const { return whole; }
    DEVICE void begin_filter(Shared&) const {}
    DEVICE void skip_filter(Shared&) const {}
    DEVICE u32 filter_room() const { return params.capacity; }
    DEVICE Candidates gather_filtered(Shared& block, u32 warp, u32 bar) const { return gather(block, warp, bar); }
    DEVICE bool share_verdict(Shared&, bool content) const { return content; }
    DEVICE void begin_radix(bool) const {}

    DEVICE void narrow(Shared& block, Window<u64>& window, u32 k, u32 shift, bool guess) const {
        window.narrow(block, k, shift, guess, LAST_ENTRY);
    }

    DEVICE Candidates gather(Shared& block, u32 warp, u32 bar) const {
        return {0, block.count, warp, WARPS_LOG2, block.count <= params.capacity ? bar : 0};
    }
};
