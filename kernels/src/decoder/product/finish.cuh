// What follows a product's sums: bias, gated activation, residual, and the next norm.
//
// The RMS norm between two products is folded into them: the first stores residual x weight and each block's sum
// of squares, and the second scales its results.

enum Output : u32 { VALUES, GATED, SUMS, ADDED_SUMS };

struct Product {
    const T* weights;          // [rows][columns]; when gated, 8 gate rows and 8 up rows alternate
    const f32* bias;           // [rows], or null
    const T* input;            // [tokens][columns]
    const f32* input_squares;  // [tokens][blocks of HIDDEN] if the input still lacks its norm's scale, or null
    void* output;              // T [tokens][rows], T [tokens][rows / 2], or f32 [tokens][rows]
    const f32* norm_weight;    // [rows] to start the next norm on the sums, or null
    T* normed;                 // [tokens][rows]
    f32* squares;              // [tokens][blocks of HIDDEN]
    f32 input_epsilon;
    u32 tokens, rows, columns, stages;
    Output kind;
};

// silu(g) = g / 2 (1 + tanh(g / 2)), which takes one special-function instruction.
DEVICE f32 gated_silu(f32 gate, f32 up) {
    f32 tanh;
    asm("tanh.approx.f32 %0, %1;" : "=f"(tanh) : "f"(0.5f * gate));
    return (0.5f * gate * tanh + 0.5f * gate) * up;
}

// LANES neighbouring lanes finish a block's rows for one token, N rows each.
template <int N, int LANES> struct Finisher {
    using Floats = Vector<f32, N>;
    static constexpr int PARTS = (HIDDEN + N * LANES - 1) / (N * LANES);

    const Product& p;
    u32 row;
    Floats bias = {}, norm_weight = {};

    // Reads only weights, so it can come before the wait for inputs.
    DEVICE Finisher(const Product& p, u32 first_row) : p(p), row(first_row + threadIdx.x % LANES * N) {
        if (row < p.rows && p.bias) bias = *reinterpret_cast<const Floats*>(p.bias + row);
        if (row < p.rows && p.norm_weight) norm_weight = *reinterpret_cast<const Floats*>(p.norm_weight + row);
    }

    // What the kernel before left for one token. It is loaded early, to be there when the sums are.
    struct Inputs {
        Floats residual = {};
        f32 squares = 0.f;
    };

    DEVICE Inputs load(u32 token) const {
        Inputs inputs;
        if (token >= p.tokens) return inputs;
        if (row < p.rows && p.kind == ADDED_SUMS) inputs.residual = static_cast<const Floats*>(p.output)[(token * p.rows + row) / N];
        if (p.input_squares) {
#pragma unroll
            for (int part = 0; part < PARTS; part += LANES)
                if (part + threadIdx.x % LANES < PARTS) inputs.squares += p.input_squares[token * PARTS + part + threadIdx.x % LANES];
        }
        return inputs;
    }

    // The whole warp calls.
    DEVICE void store(u32 token, Floats sums, Inputs inputs) const {
        const bool active = token < p.tokens && row < p.rows;
        const u32 at = token * p.rows + row;
        const f32 scale = p.input_squares ? rsqrtf(warp_sum<LANES>(inputs.squares) / HIDDEN + p.input_epsilon) : 1.f;
        Vector<T, N> narrowed;
        f32 squares = 0.f;
#pragma unroll
        for (int i = 0; i < N; i++) {
            f32& value = sums.at[i];
            value = active ? value * scale + bias.at[i] + inputs.residual.at[i] : 0.f;
            if (p.kind == GATED) value = gated_silu(value, __shfl_down_sync(ALL_LANES, value, 8 / N));
            narrowed.at[i] = narrow(p.norm_weight ? value * norm_weight.at[i] : value);
            squares += value * value;
        }
        if (p.norm_weight) squares = warp_sum<LANES>(squares);
        if (!active) return;

        auto* halves = static_cast<Vector<T, N>*>(p.output);
        if (p.kind == VALUES) {
            halves[at / N] = narrowed;
        } else if (p.kind == GATED) {
            if (row % 16 < 8) halves[(at + row % 16) / (2 * N)] = narrowed;
        } else {
            static_cast<Floats*>(p.output)[at / N] = sums;
            if (!p.norm_weight) return;
            *reinterpret_cast<Vector<T, N>*>(p.normed + at) = narrowed;
            if (threadIdx.x % LANES == 0) p.squares[token * PARTS + row / (N * LANES)] = squares;
        }
    }
};
