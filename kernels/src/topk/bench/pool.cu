// The benchmark's input: filling its pool with rows, and reading other memory to push the pool out of L2.

struct Fill {
    void* pool;
    u64 count;
    u32 length, dtype, distribution;
};

enum Dtype : u32 { BF16, F16, F32 };
enum Distribution : u32 {
    NORMAL, UNIFORM, ASCENDING, DESCENDING, CLUSTERED, EQUAL, RAGGED, LOGPROBS, SOFTMAX, TINY, OFFSET
};

// In (0, 1), by the SplitMix64 mixer.
DEVICE f32 uniform(u64 counter) {
    u64 bits = (counter + 1) * 0x9e3779b97f4a7c15ull;
    bits = (bits ^ bits >> 30) * 0xbf58476d1ce4e5b9ull;
    bits = (bits ^ bits >> 27) * 0x94d049bb133111ebull;
    return (f32(u32(bits >> 41)) + 0.5f) * 0x1p-23f;
}

DEVICE f32 normal(u64 counter) { return normcdfinvf(uniform(counter)); }

// The expected sum of e^x over a normal row is its length times e^0.5.
DEVICE f32 log_probability(const Fill& fill, u64 at) { return normal(at) - logf(fill.length) - 0.5f; }

DEVICE f32 score(const Fill& fill, u64 at) {
    switch (fill.distribution) {
        case UNIFORM: return uniform(at);
        case ASCENDING:
        case DESCENDING: {
            const f32 quantile = normcdfinvf((f32(u32(at) % fill.length) + 0.5f) / (f32(fill.length) + 2));
            return fill.distribution == ASCENDING ? quantile : -quantile;
        }
        case CLUSTERED: return 1 + 0.2f * uniform(at);
        case EQUAL: return 1;
        case LOGPROBS: return log_probability(fill, at);
        case SOFTMAX: return expf(log_probability(fill, at));
        case TINY: return 0.01f * normal(at);
        case OFFSET: return 100 + normal(at);
        default: return normal(at);
    }
}

KERNEL fill(const Fill fill) {
    for (u64 at = blockIdx.x * blockDim.x + threadIdx.x; at < fill.count; at += gridDim.x * blockDim.x) {
        const f32 value = score(fill, at);
        if (fill.dtype == F32) static_cast<f32*>(fill.pool)[at] = value;
        else static_cast<u16*>(fill.pool)[at] = fill.dtype == F16 ? f16::pair(value, 0) : bf16::pair(value, 0);
    }
}

struct Evict {
    u32* zeros;
    u64 count;
};

KERNEL evict(const Evict evict) {
    u32 any = 0;
    for (u64 at = blockIdx.x * blockDim.x + threadIdx.x; at < evict.count; at += gridDim.x * blockDim.x)
        any |= evict.zeros[at];
    // Never taken, but keeps the reads.
    if (any) evict.zeros[0] = 0;
}
