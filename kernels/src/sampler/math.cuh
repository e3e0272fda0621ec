// Order, noise and probability mass: the operations of math.rs in the same sequence, so the bits are the same.
// Products that feed a sum use intrinsics, which the compiler does not fuse.

// A value and its token: the greater key has the greater value, or else the lower token.
using Key = u64;

constexpr Key NO_KEY = 0;
constexpr Key FAILED_KEY = ~0ull;
constexpr Key LAST_KEY = 0x007fffffffffffffull;  // Behind all the tokens above -inf, and ahead of the others.
constexpr f32 LN_2 = 0.69314718f;
constexpr f32 LOG2_E = 1.44269504f;
constexpr f32 NOISE_CEILING = 22.25f;
constexpr u32 WEIGHT_BITS = 40;

DEVICE u32 order_of(f32 value) {
    u32 bits = __float_as_uint(__fadd_rn(value, 0.0f));
    return bits ^ (u32(i32(bits) >> 31) | 1u << 31);
}

DEVICE Key key_of_order(u32 order, u32 token) { return u64(order) << 32 | ~token; }
DEVICE Key key_of(f32 value, u32 token) { return key_of_order(order_of(value), token); }
DEVICE u32 token_of(Key key) { return ~u32(key); }

DEVICE f32 value_of(Key key) {
    u32 order = key >> 32;
    return __uint_as_float(order >> 31 ? order ^ 1u << 31 : ~order);
}

struct Parts {
    i32 exponent;
    f32 fraction;
};

DEVICE Parts split(f32 x) {
    i32 exponent = (__float_as_int(x) - 0x3f3504f3) >> 23;
    return {exponent, __uint_as_float(__float_as_uint(x) - (u32(exponent) << 23)) - 1.0f};
}

template <class... Rest> DEVICE f32 horner(f32 x, f32 sum, Rest... coefficients) {
    ((sum = fmaf(sum, x, coefficients)), ...);
    return sum;
}

DEVICE f32 ln(Parts x) {
    f32 series = horner(x.fraction, 0.087852165f, -0.1415917f, 0.14835167f, -0.16588552f, 0.1997203f, -0.25001144f,
                        0.3333367f, -0.49999997f);
    return fmaf(f32(x.exponent), LN_2, fmaf(__fmul_rn(x.fraction, x.fraction), series, x.fraction));
}

struct Noise {
    u64 stream;

    DEVICE Noise(u64 seed, u32 position) : stream(mix(mix(seed) + (u64(position) + 1) * 0x9e3779b97f4a7c15ull)) {}

    DEVICE f32 uniform(u32 token) const {
        u32 bits = scramble(scramble(token ^ u32(stream)) + u32(stream >> 32));
        return fminf(fmaf(f32(i32(bits >> 1)), 0x1p-31f, 0x1p-32f), 0x1.fffffep-1f);
    }

    DEVICE f32 bound(u32 token) const {
        return fmaf(f32(__float_as_int(uniform(token))), -LN_2 / (1 << 23), 127.001f * LN_2);
    }

    DEVICE f32 gumbel(u32 token) const {
        f32 v = uniform(token);
        Parts rest = split(1.0f - v);
        if (rest.exponent == 0) rest.fraction = -v;
        return -ln(split(-ln(rest)));
    }

    DEVICE static u64 mix(u64 x) {
        x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9ull;
        x = (x ^ x >> 27) * 0x94d049bb133111ebull;
        return x ^ x >> 31;
    }

    DEVICE static u32 scramble(u32 x) {
        x = (x ^ x >> 16) * 0x85ebca6bu;
        x = (x ^ x >> 13) * 0xc2b2ae35u;
        return x ^ x >> 16;
    }
};

DEVICE f32 below(f32 logit, f32 top) { return logit == top ? 0.0f : logit - top; }

DEVICE u64 weight(f32 logit, f32 top, f32 inverse_temperature) {
    constexpr f32 ROUNDER = 3 << 22;
    f32 power = fmaxf(__fmul_rn(__fmul_rn(below(logit, top), inverse_temperature), LOG2_E), -63.0f);
    f32 rounded = __fadd_rn(power, ROUNDER);
    u32 scaled = __float_as_uint(horner(power - __fsub_rn(rounded, ROUNDER), 0.00015453163f, 0.0013390863f,
                                        0.009618083f, 0.05550357f, 0.2402265f, LN_2, 1.0f));
    return __float2ull_rz(__uint_as_float(scaled + ((__float_as_uint(rounded) + WEIGHT_BITS) << 23)));
}

DEVICE f32 log_probability(f32 logit, f32 top, u64 mass) {
    return below(logit, top) - ln(split(__fdiv_rn(__ull2float_rn(mass), f32(1ull << WEIGHT_BITS))));
}
