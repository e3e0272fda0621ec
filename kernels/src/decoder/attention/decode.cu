// Attention for sequences that are fed one token, with the rotation and the cache write fused in.
//
// A block takes one sequence, one group of query heads and one part of the pages, so each page is read once for
// all the heads that share it; its four warps divide the keys of each page. Earlier steps wrote those pages, so
// they are fetched before the kernel waits for its queries. The last part to finish merges them all.

constexpr int GROUP = 16;  // most queries in a block

KERNEL __launch_bounds__(THREADS) decode(const __grid_constant__ Attention p) {
    extern __shared__ __align__(128) u8 buffers[];
    __shared__ __align__(16) T fresh[2 + GROUP][D + 8];  // the token's key, value and queries, in fragment order
    let_next_kernel_start();

    const DecodePart job = p.parts[blockIdx.y];
    const HeadGroup group = p.groups[blockIdx.x];
    if (job.slot == NONE) return;

    const u32 warp = threadIdx.x / 32, lane = threadIdx.x % 32;
    const u32 first_key = p.first_visible(job.position), last_page = job.position / PAGE;
    const u32 pages = last_page + 1 - first_key / PAGE, parts = min(u32(job.parts), pages);
    if (job.part >= parts) return;
    const auto bound = [&](u32 part) { return first_key / PAGE + part * pages / parts; };
    PageStream stream = {p, reinterpret_cast<T*>(buffers), job.slot, group.kv_head, bound(job.part), bound(job.part + 1), job.position};
    stream.start();

    if (8 * warp < 2 + group.queries) {
        const u32 i = min(threadIdx.x / 4, 1 + group.queries);
        const Rotation rotate(p, job.row, i < 2 ? p.key_norm : p.query_norm);
        T* cached = i < 2 && group.stores && job.part == parts - 1 ? p.cached(job.slot, job.position, group.kv_head) : nullptr;
        wait_for_inputs();
        Head head;
        head.load(p.head(job.row, i < 2 ? p.kv_index(group.kv_head, i) : group.first_query + i - 2));
        const Head turned = rotate(head);
        if (i != 1) head = turned;
        if (i == threadIdx.x / 4) head.scatter(fresh[i], 8);
        if (cached) head.scatter(cached + i * HALF_PAGE, TILE);
    } else {
        wait_for_inputs();
    }
    __syncthreads();

    Queries queries[1];
#pragma unroll
    for (int half = 0; half < 2; half++) {
        Head head;
#pragma unroll
        for (int i = 0; i < PAIRS; i++)
            head.pairs[i] = reinterpret_cast<const u32*>(fresh[2 + min(8 * half + lane / 4, group.queries - 1)] + 8 * i)[lane % 4];
        queries->set(half, head);
    }
    stream.for_each([&](u32 page, T* keys) {
        const u32 start = page * PAGE + 16 * warp;
        if (start > job.position) return;
        if (job.position < start + 16) {
            for (int piece = lane; piece < 2 * PAIRS; piece += 32)
                *reinterpret_cast<uint4*>(keys + piece / PAIRS * HALF_PAGE + place_of(job.position % PAGE) + piece % PAIRS * TILE) =
                    *reinterpret_cast<const uint4*>(&fresh[piece / PAIRS][piece % PAIRS * 8]);
            __syncwarp();
        }
        absorb<16>(queries, keys + place_of(16 * warp), p.score_scale, start < first_key || start + 15 > job.position,
                   [&](u32, u32 key) { return start + key >= first_key && start + key <= job.position; });
    });

    f32* by_warp = reinterpret_cast<f32*>(buffers);  // [warp][query][PARTIAL]
#pragma unroll
    for (int half = 0; half < 2; half++) {
        const f32 total = warp_sum<4>(queries->total[half]);
        if (8 * half + lane / 4 >= group.queries) continue;
        f32* partial = by_warp + (warp * GROUP + 8 * half + lane / 4) * PARTIAL;
#pragma unroll
        for (int i = 0; i < PAIRS; i++)
            *reinterpret_cast<float2*>(partial + column_of(i)) = {queries->output[i][2 * half], queries->output[i][2 * half + 1]};
        if (lane % 4 == 0) *reinterpret_cast<float2*>(partial + D) = {queries->highest[half], total};
    }
    __syncthreads();

    const auto merge_each = [&](const f32* partials, int count, auto store) {
        for (u32 i = threadIdx.x; i < group.queries * (D / 4); i += THREADS) {
            const int query = i / (D / 4), column = i % (D / 4) * 4;
            store(query, column, merge(partials + query * PARTIAL, count, GROUP * PARTIAL, column));
        }
    };
    const auto store_output = [&](int query, int column, Partial all) {
        *reinterpret_cast<uint2*>(p.result(job.row, group.first_query + query) + column) = all.result();
    };
    if (parts == 1) return merge_each(by_warp, THREADS / 32, store_output);

    // A sequence's parts are neighbours in the list.
    const u32 unit = blockIdx.x * gridDim.y + blockIdx.y - job.part;
    f32* by_part = p.partials + u64(unit) * GROUP * PARTIAL;
    merge_each(by_warp, THREADS / 32, [&](int query, int column, Partial all) {
        all.store(by_part + (job.part * GROUP + query) * PARTIAL, column);
    });
    __syncthreads();

    // The counter wraps to zero for the next launch. Its release and acquire, between barriers, cover the block.
    u32 arrived = 0;
    if (threadIdx.x == 0)
        asm volatile("atom.acq_rel.gpu.global.inc.u32 %0, [%1], %2;" : "=r"(arrived) : "l"(p.arrivals + unit), "r"(parts - 1) : "memory");
    if (__syncthreads_or(arrived == parts - 1)) merge_each(by_part, parts, store_output);
}
