// Attention for sequences that are fed one token, with the rotation and the cache write fused in.
//
// A block takes one sequence, one group of query heads and one split of the pages, so each page is read once for
// all the heads that share it; its four warps divide the keys of each page. Earlier steps wrote those pages, so
// they are fetched before the kernel waits for its queries. The last split to finish merges them all.

constexpr int GROUP = 16;       // most queries in a block
constexpr int PARTIAL = D + 4;  // one query over some keys: unnormalized outputs, highest score, total weight

struct Partial {
    float4 output;
    f32 highest, total;
};

// Four columns of `count` partial results that lie `stride` apart, merged.
DEVICE Partial merge(const f32* parts, int count, int stride, int column) {
    Partial all = {{}, NO_SCORE, 0.f};
#pragma unroll 8
    for (int i = 0; i < count; i++) {
        const float4 part = *reinterpret_cast<const float4*>(parts + i * stride + column);
        const float2 weight = *reinterpret_cast<const float2*>(parts + i * stride + D);
        const f32 highest = max(all.highest, weight.x);
        const f32 old = power_of_two(all.highest - highest), add = power_of_two(weight.x - highest);
        const float4 o = all.output;
        all = {{o.x * old + part.x * add, o.y * old + part.y * add, o.z * old + part.z * add, o.w * old + part.w * add},
               highest, all.total * old + weight.y * add};
    }
    return all;
}

KERNEL __launch_bounds__(THREADS) decode(const __grid_constant__ Attention p) {
    extern __shared__ __align__(16) u8 buffers[];
    __shared__ __align__(16) T fresh[2 + GROUP][PITCH];  // the token's key, value and queries
    let_next_kernel_start();

    const u32 group_index = blockIdx.x, token = blockIdx.y, split = blockIdx.z, warp = threadIdx.x / 32;
    const TokenRow row = p.rows[token];
    const HeadGroup group = p.groups[group_index];
    if (row.slot == NONE) return;

    const u32 first_key = p.first_visible(row.position), last_page = row.position / PAGE;
    const u32 pages = last_page + 1 - first_key / PAGE;
    const u32 each = pages <= p.unsplit_pages ? pages : max((pages + gridDim.z - 1) / gridDim.z, p.least_pages);
    const u32 splits = (pages + each - 1) / each, first = first_key / PAGE + split * each;
    if (split >= splits) return;

    PageStream stream = {p, reinterpret_cast<T*>(buffers), row.slot, group.kv_head, first, min(first + each, last_page + 1), row.position};
    stream.start();

    for (u32 round = 0; round < 2 + group.queries; round += THREADS / 8) {
        const u32 i = round + threadIdx.x / 8;
        const u32 index = i < 2 ? p.query_heads + i * p.kv_heads + group.kv_head : group.first_query + i - 2;
        const bool stores = i < 2 && group.stores && split == splits - 1;
        prepare_head(p, token, index, i < 2 + group.queries ? fresh[i] : nullptr, stores ? p.cached(row, group.kv_head, i) : nullptr);
    }
    __syncthreads();

    Queries<1> queries([&](u32 query) { return fresh[2 + min(query, group.queries - 1)]; });
    stream.for_each([&](u32 page, T* keys) {
        const u32 start = page * PAGE + 16 * warp;
        if (start > row.position) return;
        if (row.position < start + 16) {
            for (int piece = threadIdx.x % 32; piece < 2 * D / 8; piece += 32) {
                const int kind = piece / (D / 8), column = piece % (D / 8) * 8;
                *reinterpret_cast<uint4*>(keys + (kind * PAGE + row.position % PAGE) * PITCH + column) =
                    *reinterpret_cast<const uint4*>(&fresh[kind][column]);
            }
            __syncwarp();
        }
        queries.absorb<16>(keys + 16 * warp * PITCH, p.score_scale, start < first_key || start + 15 > row.position,
                           [&](u32, u32 key) { return start + key >= first_key && start + key <= row.position; });
    });

    f32* by_warp = reinterpret_cast<f32*>(buffers);  // [warp][query][PARTIAL]
    queries.finish(group.queries, [&](int query, int column, float2 output, f32 highest, f32 total) {
        f32* partial = by_warp + (warp * GROUP + query) * PARTIAL;
        *reinterpret_cast<float2*>(partial + column) = output;
        if (column == 0) *reinterpret_cast<float2*>(partial + D) = {highest, total};
    });
    __syncthreads();

    const auto merge_each = [&](const f32* parts, int count, auto store) {
        for (u32 i = threadIdx.x; i < group.queries * (D / 4); i += THREADS) {
            const int query = i / (D / 4), column = i % (D / 4) * 4;
            store(query, column, merge(parts + query * PARTIAL, count, GROUP * PARTIAL, column));
        }
    };
    const auto store_output = [&](int query, int column, Partial all) {
        const f32 scale = __frcp_rn(all.total);
        const float4 o = all.output;
        *reinterpret_cast<uint2*>(p.output + (u64(token) * p.query_heads + group.first_query + query) * D + column) =
            narrow(make_float4(o.x * scale, o.y * scale, o.z * scale, o.w * scale));
    };
    if (splits == 1) return merge_each(by_warp, THREADS / 32, store_output);

    const u32 unit = token * gridDim.x + group_index;
    f32* by_split = p.partials + u64(unit) * gridDim.z * GROUP * PARTIAL;
    merge_each(by_warp, THREADS / 32, [&](int query, int column, Partial all) {
        f32* partial = by_split + (split * GROUP + query) * PARTIAL;
        *reinterpret_cast<float4*>(partial + column) = all.output;
        if (column == 0) *reinterpret_cast<float2*>(partial + D) = {all.highest, all.total};
    });
    __syncthreads();

    // The counter wraps to zero for the next launch. Its release and acquire, between barriers, cover the block.
    u32 arrived = 0;
    if (threadIdx.x == 0)
        asm volatile("atom.acq_rel.gpu.global.inc.u32 %0, [%1], %2;" : "=r"(arrived) : "l"(p.arrivals + unit), "r"(splits - 1) : "memory");
    if (__syncthreads_or(arrived == splits - 1)) merge_each(by_split, splits, store_output);
}
