// What follows a product's sums: bias, gated activation, residual, and the next norm.
//
// The RMS norm between two products is folded into them: the first stores residual x weight and a sum of squares
// for every 16 rows, and the second scales its results.

constexpr int SQUARED_ROWS = 16;
constexpr int SQUARE_QUADS = (HIDDEN + 4 * SQUARED_ROWS - 1) / (4 * SQUARED_ROWS);  // a token's sums, padded with zeros

enum Output : u32 { VALUES, GATED, SUMS, ADDED_SUMS };

// How two kernels that read the same input run side by side. The one that LEADS lets later kernels start only once
// that input is complete. So one that FOLLOWS reads it at once, and calls `wait_for_inputs` only before it touches
// what the kernels between have written, or else before it ends.
enum Order : u32 { ALONE, LEADS, FOLLOWS };

struct Product {
    const T* weights;          // [rows][columns]; when gated, 8 gate rows and 8 up rows alternate
    const f32* bias;           // [rows], or null
    const T* input;            // [tokens][columns]
    const f32* input_squares;  // [tokens][4 SQUARE_QUADS] if the input still lacks its norm's scale, or null
    void* output;              // T [tokens][rows], T [tokens][rows / 2], or f32 [tokens][rows]
    const f32* norm_weight;    // [rows] to start the next norm on the sums, or null
    T* normed;                 // [tokens][rows]
    f32* squares;              // [tokens][4 SQUARE_QUADS]
    f32 input_epsilon;
    u32 tokens, rows, columns, stages;
    Output kind;
    Order order;
};

// A kernel calls these two in place of `let_next_kernel_start` and `wait_for_inputs`.
DEVICE void announce_start(Order order) {
    if (order != LEADS) let_next_kernel_start();
}

DEVICE void await_input(Order order) {
    if (order != FOLLOWS) wait_for_inputs();
    if (order == LEADS) let_next_kernel_start();
}

// This lane's share of a token's sum of squares, among LANES neighbours.
template <int LANES> DEVICE f32 load_squares(const f32* squares, u32 token) {
    const float4* quads = reinterpret_cast<const float4*>(squares) + token * SQUARE_QUADS + threadIdx.x % LANES;
    f32 sum = 0.f;
#pragma unroll 16
    for (int quad = 0; quad < SQUARE_QUADS; quad += LANES) {
        const float4 four = quad + threadIdx.x % LANES < SQUARE_QUADS ? quads[quad] : float4{};
        sum += four.x + four.y + (four.z + four.w);
    }
    return sum;
}

// The norm's scale, from the lanes' shares. The whole warp calls.
template <int LANES> DEVICE f32 norm_scale(f32 squares, f32 epsilon) { return rsqrtf(warp_sum<LANES>(squares) / HIDDEN + epsilon); }

// LANES neighbours note the scale of a token's sums, which is 1 unless the input lacks its norm's. The whole warp calls.
template <int LANES> DEVICE void note_scale(const Product& p, u32 token, f32* scales) {
    f32 scale = 1.f;
    if (p.input_squares) scale = norm_scale<LANES>(load_squares<LANES>(p.input_squares, min(token, p.tokens - 1)), p.input_epsilon);
    if (threadIdx.x % LANES == 0) scales[token] = scale;
}

// silu(g) = g / 2 (1 + tanh(g / 2)), which takes one special-function instruction.
DEVICE f32 gated_silu(f32 gate, f32 up) {
    f32 tanh;
    asm("tanh.approx.f32 %0, %1;" : "=f"(tanh) : "f"(0.5f * gate));
    return (0.5f * gate * tanh + 0.5f * gate) * up;
}

// A lane's sums of a tile of 16 rows by 8 tokens, as `multiply_add` leaves them: two tokens of a row, then of the row
// 8 further on.
using TileSums = Vector<f32, 4>;

DEVICE TileSums tile_sums(const f32 (&sums)[4]) { return {sums[0], sums[1], sums[2], sums[3]}; }

DEVICE void add_to(TileSums& total, TileSums part) {
#pragma unroll
    for (int i = 0; i < 4; i++) total.at[i] += part.at[i];
}

// Stores that never become branches.
DEVICE void store_if(bool wanted, f32* to, f32 value) {
    asm volatile("{ .reg .pred p; setp.ne.u32 p, %0, 0; @p st.global.f32 [%1], %2; }" ::"r"(u32(wanted)), "l"(to), "f"(value));
}

DEVICE void store_if(bool wanted, T* to, T value) {
    asm volatile("{ .reg .pred p; setp.ne.u32 p, %0, 0; @p st.global.u16 [%1], %2; }" ::"r"(u32(wanted)), "l"(to), "h"(value.bits));
}

template <Output KIND> struct Kind {};

// A warp finishes 16 rows, a tile at a time. The next kernel waits for this, and its time is the latency of its
// instructions, so each kind of output has code of its own with few branches.
struct Finisher {
    const Product& p;
    u32 row;
    f32 bias[2] = {}, norm_weight[2] = {};

    // Reads only weights, so it can come before the wait for inputs.
    DEVICE Finisher(const Product& p, u32 first_row) : p(p), row(first_row + threadIdx.x % 32 / 4) {
#pragma unroll
        for (int half = 0; half < 2; half++) {
            if (row + 8 * half < p.rows && p.bias) bias[half] = p.bias[row + 8 * half];
            if (row + 8 * half < p.rows && p.norm_weight) norm_weight[half] = p.norm_weight[row + 8 * half];
        }
    }

    DEVICE u32 token(u32 tile, int i) const { return 8 * tile + threadIdx.x % 4 * 2 + i % 2; }
    DEVICE bool holds(u32 tile, int i) const { return (token(tile, i) < p.tokens) & (row + i / 2 * 8 < p.rows); }
    DEVICE u32 place(u32 tile, int i) const { return token(tile, i) * p.rows + row + i / 2 * 8; }

    // What a tile's sums are added to. It is loaded early, to be there when they are.
    DEVICE TileSums residual(u32 tile) const {
        TileSums old = {};
#pragma unroll
        for (int i = 0; i < 4; i++)
            if ((p.kind == ADDED_SUMS) & holds(tile, i)) old.at[i] = static_cast<const f32*>(p.output)[place(tile, i)];
        return old;
    }

    // Calls `finish` with what `store` takes first.
    template <class Finish> DEVICE void by_kind(Finish finish) const {
        if (p.kind == VALUES) finish(Kind<VALUES>{});
        else if (p.kind == GATED) finish(Kind<GATED>{});
        else finish(Kind<SUMS>{});
    }

    // The whole warp calls, with the norm's scales of the tile's tokens.
    template <Output KIND> DEVICE void store(Kind<KIND>, u32 tile, TileSums sums, const f32* scales, TileSums old) const {
        f32 values[4];
#pragma unroll
        for (int i = 0; i < 4; i++) values[i] = sums.at[i] * scales[token(0, i)] + bias[i / 2];
        T* halves = static_cast<T*>(p.output);
#pragma unroll
        for (int i = 0; i < 4; i++) {
            if constexpr (KIND == VALUES) {
                store_if(holds(tile, i), halves + place(tile, i), narrow(values[i]));
            } else if constexpr (KIND == GATED) {
                if (i < 2) store_if(holds(tile, i), halves + (place(tile, i) + row % 8) / 2, narrow(gated_silu(values[i], values[i + 2])));
            } else {
                values[i] = holds(tile, i) ? values[i] + old.at[i] : 0.f;
                store_if(holds(tile, i), static_cast<f32*>(p.output) + place(tile, i), values[i]);
                store_if(holds(tile, i) & bool(p.normed), p.normed + place(tile, i), narrow(values[i] * norm_weight[i / 2]));
            }
        }
        if constexpr (KIND == SUMS) {
#pragma unroll
            for (int i = 0; i < 2; i++) {
                f32 squares = values[i] * values[i] + values[i + 2] * values[i + 2];
#pragma unroll
                for (int step = 4; step < 32; step *= 2) squares += __shfl_xor_sync(ALL_LANES, squares, step);
                store_if(holds(tile, i) & bool(p.normed) & (row % 8 == 0), p.squares + token(tile, i) * 4 * SQUARE_QUADS + row / SQUARED_ROWS, squares);
            }
        }
    }
};
