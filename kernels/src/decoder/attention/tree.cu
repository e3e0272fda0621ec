// Attention for trees: up to 64 rows of a sequence, each of which sees what precedes the tree and some of its rows.
//
// `store_keys` has put the rows in the cache. As in decoding, a block takes one group of query heads and one part of
// the pages, and its warps divide the keys of each page; but it serves several rows, a *branch*, with each page that
// it reads. That makes too many partial results for one block to merge quickly, so a second kernel does.

constexpr int SETS = BRANCH_QUERIES / 16;

// Consecutive rows of one tree. The tree's first row has place `root`, and earlier steps stored those below `settled`.
struct Branch {
    u32 first_row, rows, slot, settled, root, end, first_part, parts;
};

struct Trees {
    Attention attention;     // its partials are [group][split_parts][BRANCH_QUERIES][PARTIAL]
    const Branch* branches;  // those of several parts first
    const u32* branch_of;    // by part; NONE for padding
    const u32* sights;       // [tokens][2]: a bit for each row of its tree that a row sees
    u32 split_parts;
};

// One branch and one group of heads. Its queries go by row, then by head.
struct BranchJob : Branch {
    const Trees& all;
    HeadGroup group;
    u32 queries, first_page, pages;

    DEVICE BranchJob(const Trees& all, u32 index) : Branch(all.branches[index]), all(all), group(all.attention.groups[blockIdx.x]) {
        queries = rows * group.queries;
        first_page = all.attention.first_visible(root) / PAGE;
        pages = (end + PAGE - 1) / PAGE - first_page;
        parts = min(parts, pages);
    }

    DEVICE u32 row(u32 query) const { return first_row + query / group.queries; }
    DEVICE u32 head(u32 query) const { return group.first_query + query % group.queries; }
    DEVICE u32 bound(u32 part) const { return first_page + part * pages / parts; }

    DEVICE f32* partial(u32 part, u32 query) const {
        return all.attention.partials + (u64(blockIdx.x * all.split_parts + first_part + part) * BRANCH_QUERIES + query) * PARTIAL;
    }

    DEVICE void store(u32 query, u32 column, Partial whole) const {
        *reinterpret_cast<uint2*>(all.attention.result(row(query), head(query)) + column) = whole.result();
    }

    // A row's ancestors come before it, and count for the window as if they were consecutive.
    DEVICE bool sees(u64 sight, u32 key) const {
        if (key < root) return root - key + __popcll(sight) <= all.attention.window;
        return key < end && (sight >> (key - root) & 1) && __popcll(sight >> (key - root)) <= all.attention.window;
    }
};

// Grid: groups × parts.
KERNEL __launch_bounds__(THREADS) attend_trees(const __grid_constant__ Trees all) {
    extern __shared__ __align__(128) u8 buffers[];
    __shared__ __align__(16) T turned[BRANCH_QUERIES][D + 8];  // in fragment order
    __shared__ u64 sights[BRANCH_QUERIES];
    const Attention& p = all.attention;
    let_next_kernel_start();

    const u32 listed = blockIdx.z * gridDim.y + blockIdx.y, index = all.branch_of[listed];
    if (index == NONE) return;
    const BranchJob job(all, index);
    const u32 part = listed - job.first_part, warp = threadIdx.x / 32, lane = threadIdx.x % 32;
    if (part >= job.parts) return;
    PageStream stream = {p, reinterpret_cast<T*>(buffers), job.slot, job.group.kv_head, job.bound(part), job.bound(part + 1), job.end};
    const bool starts_early = min(stream.first + STAGES, stream.end) * PAGE <= job.settled;
    if (starts_early) stream.start();

    {
        const u32 i = threadIdx.x / 4, query = min(i, job.queries - 1), row = job.row(query);
        const Rotation rotate(p, row, p.query_norm);
        if (i < BRANCH_QUERIES && lane % 4 == 0) sights[i] = u64(all.sights[2 * row + 1]) << 32 | all.sights[2 * row];
        wait_for_inputs();
        Head head;
        head.load(p.head(row, job.head(query)));
        if (!starts_early) stream.start();
        head = rotate(head);
        if (i < BRANCH_QUERIES) head.scatter(turned[i], 8);
    }
    __syncthreads();

    Queries queries[SETS];
#pragma unroll
    for (int eight = 0; eight < 2 * SETS; eight++) {
        Head head;
#pragma unroll
        for (int i = 0; i < PAIRS; i++) head.pairs[i] = reinterpret_cast<const u32*>(turned[8 * eight + lane / 4] + 8 * i)[lane % 4];
        queries[eight / 2].set(eight % 2, head);
    }
    const u32 seen_by_all = p.first_visible(job.end - 1);
    stream.for_each([&](u32 page, T* keys) {
        const u32 start = page * PAGE + 16 * warp;
        if (start >= job.end) return;
        absorb<16>(queries, keys + place_of(16 * warp), p.score_scale, start < seen_by_all || start + 16 > job.root,
                   [&](u32 query, u32 key) { return job.sees(sights[query], start + key); });
    });

    f32* by_warp = reinterpret_cast<f32*>(buffers);  // [warp][query][PARTIAL]
#pragma unroll
    for (int eight = 0; eight < 2 * SETS; eight++) {
        const Queries& set = queries[eight / 2];
        const int half = eight % 2;
        const f32 total = warp_sum<4>(set.total[half]);
        f32* partial = by_warp + (warp * BRANCH_QUERIES + 8 * eight + lane / 4) * PARTIAL;
#pragma unroll
        for (int i = 0; i < PAIRS; i++) *reinterpret_cast<float2*>(partial + column_of(i)) = {set.output[i][2 * half], set.output[i][2 * half + 1]};
        if (lane % 4 == 0) *reinterpret_cast<float2*>(partial + D) = {set.highest[half], total};
    }
    __syncthreads();
    for (u32 i = threadIdx.x; i < job.queries * (D / 4); i += THREADS) {
        const u32 query = i / (D / 4), column = i % (D / 4) * 4;
        const Partial merged = merge(by_warp + query * PARTIAL, THREADS / 32, BRANCH_QUERIES * PARTIAL, column);
        if (job.parts == 1) job.store(query, column, merged);
        else merged.store(job.partial(part, query), column);
    }
}

// Grid: groups × branches × enough threads for four columns each.
KERNEL __launch_bounds__(THREADS, 4) merge_trees(const __grid_constant__ Trees all) {
    let_next_kernel_start();
    const BranchJob job(all, blockIdx.y);
    const u32 i = blockIdx.z * THREADS + threadIdx.x, query = i / (D / 4), column = i % (D / 4) * 4;
    wait_for_inputs();
    if (job.parts > 1 && query < job.queries)
        job.store(query, column, merge(job.partial(0, query), job.parts, BRANCH_QUERIES * PARTIAL, column));
}

struct MoveKeys {
    T* const* caches;  // by layer
    const u32* page_tables;
    const uint3* moves;  // a slot, and the places to copy from and to; a slot's moves are neighbours
    u32 count, table_len, kv_heads;
};

// Grid: moves × layers. The block of a slot's first move makes them all, and a thread keeps to its columns.
KERNEL __launch_bounds__(THREADS) move_keys(const MoveKeys p) {
    const u32 slot = p.moves[blockIdx.x].x;
    if (blockIdx.x > 0 && p.moves[blockIdx.x - 1].x == slot) return;
    for (u32 piece = threadIdx.x; piece < p.kv_heads * 2 * PAIRS; piece += THREADS) {
        const auto at = [&](u32 place) {
            T* page = p.caches[blockIdx.y] + u64(p.page_tables[slot * p.table_len + place / PAGE]) * p.kv_heads * 2 * HALF_PAGE;
            return reinterpret_cast<uint4*>(page + piece / PAIRS * HALF_PAGE + place_of(place % PAGE) + piece % PAIRS * TILE);
        };
        for (u32 i = blockIdx.x; i < p.count && p.moves[i].x == slot; i++) *at(p.moves[i].z) = *at(p.moves[i].y);
    }
}
