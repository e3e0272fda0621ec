// The online softmax of 16 queries in one warp. A lane holds parts of queries lane / 4 and lane / 4 + 8, its two
// halves. Scores and outputs are accumulators of 8 columns each; queries and weights are fragments of 16.

constexpr f32 NO_SCORE = -1e30f;  // finite, so that a query that has seen no key yet computes no NaN

DEVICE f32 power_of_two(f32 exponent) {
    f32 result;
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(exponent));
    return result;
}

// Hides the scores that fail `sees(query, key)`.
template <int N, class Sees> DEVICE void mask(f32 (&scores)[N][4], Sees sees) {
    const int lane = threadIdx.x % 32;
#pragma unroll
    for (int i = 0; i < 4 * N; i++)
        if (!sees(i % 4 / 2 * 8 + lane / 4, i / 4 * 8 + lane % 4 * 2 + i % 2)) scores[i / 4][i % 4] = negative_infinity();
}

template <int N> DEVICE void to_fragments(const f32 (&weights)[N][4], u32 (&fragments)[N / 2][4]) {
#pragma unroll
    for (int i = 0; i < 2 * N; i++) fragments[i / 4][i % 4] = T::pair(weights[i / 2][i % 2 * 2], weights[i / 2][i % 2 * 2 + 1]);
}

struct Queries {
    u32 q[D / 16][4];
    f32 output[PAIRS][4] = {};
    f32 highest[2] = {NO_SCORE, NO_SCORE};
    f32 total[2] = {};  // this lane's share
    f32 fade[2];        // what the outputs are yet to be scaled by

    DEVICE void set(int half, const Head& head) {
#pragma unroll
        for (int i = 0; i < PAIRS; i++) q[i / 2][i % 2 * 2 + half] = head.pairs[i];
    }

    // Turns scores into weights. `fade_outputs` must follow before their values are added.
    template <int N> DEVICE void weigh(f32 (&scores)[N][4], f32 scale) {
#pragma unroll
        for (int half = 0; half < 2; half++) {
            f32 best = max(scores[0][2 * half], scores[0][2 * half + 1]);
#pragma unroll
            for (int k = 1; k < N; k++) best = max(best, max(scores[k][2 * half], scores[k][2 * half + 1]));
            best = max(warp_max<4>(best) * scale, highest[half]);
            fade[half] = power_of_two(highest[half] - best);
            highest[half] = best;
            total[half] *= fade[half];
        }
#pragma unroll
        for (int i = 0; i < 4 * N; i++) {
            f32& score = scores[i / 4][i % 4];
            score = power_of_two(score * scale - highest[i % 4 / 2]);
            total[i % 4 / 2] += score;
        }
    }

    DEVICE void fade_outputs() {
        if (!__any_sync(ALL_LANES, fade[0] < 1.f || fade[1] < 1.f)) return;
#pragma unroll
        for (int i = 0; i < 4 * PAIRS; i++) output[i / 4][i % 4] *= fade[i % 4 / 2];
    }
};
