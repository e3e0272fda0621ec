// Work on whole rows of the f32 residual stream, a block for each token.

constexpr int THREADS = 256;
constexpr int QUADS = HIDDEN / 4;

struct BeginStep {
    const TokenRow* rows;
    const u32* last_tokens;   // by slot, for rows whose token is NONE
    const T* table;           // [vocab_len][HIDDEN], the tokens from vocab_start
    float4* residual;         // [tokens][QUADS]; zero for another rank's token
    const f32* frequencies;   // [pairs]
    float2* rotations;        // [tokens][pairs]: cosine and sine
    const u32* grants;        // a count, then that many pairs of page-table index and page
    u32* page_tables;
    f32 rope_scale;
    u32 pairs, vocab_start, vocab_len;
};

// A step's first kernel: embeds the tokens, and prepares what every layer's attention reads.
KERNEL __launch_bounds__(THREADS) begin_step(const BeginStep p) {
    const TokenRow row = p.rows[blockIdx.x];
    const u32 local = (row.token == NONE ? p.last_tokens[row.slot] : row.token) - p.vocab_start;
    for (int quad = threadIdx.x; quad < QUADS; quad += THREADS) {
        const uint2 bits = local < p.vocab_len ? reinterpret_cast<const uint2*>(p.table)[u64(local) * QUADS + quad] : uint2{};
        const float2 low = widen(bits.x), high = widen(bits.y);
        p.residual[u64(blockIdx.x) * QUADS + quad] = make_float4(low.x, low.y, high.x, high.y);
    }
    if (threadIdx.x < p.pairs) {
        f32 sine, cosine;
        sincosf(f32(row.position) * p.frequencies[threadIdx.x], &sine, &cosine);
        p.rotations[blockIdx.x * p.pairs + threadIdx.x] = make_float2(cosine * p.rope_scale, sine * p.rope_scale);
    }
    for (u32 grant = blockIdx.x * THREADS + threadIdx.x; grant < p.grants[0]; grant += gridDim.x * THREADS)
        p.page_tables[p.grants[1 + 2 * grant]] = p.grants[2 + 2 * grant];
}

struct RmsNorm {
    const float4* residual;  // [tokens][QUADS]
    const float4* weight;    // [QUADS]
    uint2* normed;           // [tokens][QUADS]
    f32 epsilon;
};

KERNEL __launch_bounds__(THREADS) rms_norm(const RmsNorm p) {
    constexpr int EACH = (QUADS + THREADS - 1) / THREADS;
    __shared__ f32 parts[THREADS / 32];
    let_next_kernel_start();
    float4 values[EACH] = {}, weights[EACH] = {};
#pragma unroll
    for (int i = 0; i < EACH; i++)
        if (i * THREADS + threadIdx.x < QUADS) weights[i] = p.weight[i * THREADS + threadIdx.x];

    wait_for_inputs();
    f32 squares = 0.f;
#pragma unroll
    for (int i = 0; i < EACH; i++) {
        float4& v = values[i];
        if (i * THREADS + threadIdx.x < QUADS) v = p.residual[u64(blockIdx.x) * QUADS + i * THREADS + threadIdx.x];
        squares += v.x * v.x + v.y * v.y + v.z * v.z + v.w * v.w;
    }
    squares = warp_sum(squares);
    if (threadIdx.x % 32 == 0) parts[threadIdx.x / 32] = squares;
    __syncthreads();
    const f32 scale = rsqrtf(warp_sum<THREADS / 32>(parts[threadIdx.x % (THREADS / 32)]) / HIDDEN + p.epsilon);
#pragma unroll
    for (int i = 0; i < EACH; i++) {
        const float4 v = values[i], w = weights[i];
        if (i * THREADS + threadIdx.x < QUADS)
            p.normed[u64(blockIdx.x) * QUADS + i * THREADS + threadIdx.x] =
                narrow(make_float4(v.x * scale * w.x, v.y * scale * w.y, v.z * scale * w.z, v.w * scale * w.w));
    }
}

struct GatherRows {
    const uint4* from;
    const u32* sources;  // the row of `from` for each row of `to`
    uint4* to;
    u64 row_bytes;
};

KERNEL __launch_bounds__(THREADS) gather_rows(const GatherRows p) {
    let_next_kernel_start();
    const u64 source = p.sources[blockIdx.x], width = p.row_bytes / sizeof(uint4);
    wait_for_inputs();
    for (u32 i = threadIdx.x; i < width; i += THREADS) p.to[blockIdx.x * width + i] = p.from[source * width + i];
}
