// Results over parts of the keys, and their merging.

constexpr int PARTIAL = D + 4;  // one query over some keys: unnormalized outputs, highest score, total weight

struct Partial {
    float4 output;
    f32 highest, total;

    DEVICE void store(f32* partial, int column) const {
        *reinterpret_cast<float4*>(partial + column) = output;
        if (column == 0) *reinterpret_cast<float2*>(partial + D) = {highest, total};
    }

    DEVICE uint2 result() const {
        const f32 scale = __frcp_rn(total);
        return narrow(make_float4(output.x * scale, output.y * scale, output.z * scale, output.w * scale));
    }
};

// Four columns of `count` partial results that lie `stride` apart, merged.
DEVICE Partial merge(const f32* parts, int count, int stride, int column) {
    Partial all = {{}, NO_SCORE, 0.f};
#pragma unroll 16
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
