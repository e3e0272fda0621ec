// The order of scores as unsigned integers, in which less is better.
//
// A key orders scores: +inf first, the zeros equal, NaN last. An entry is a key above an index, so no two entries of a
// row are equal and ties go to the lower index. The index is shifted up against the key, which lets the leading bits
// of a range of entries split a run of equal scores.

#if SCORE_F32
using Bits = u32;
constexpr u32 INFINITY_BITS = 0x7f800000u;
#else
using Bits = u16;
#if SCORE_F16
constexpr u32 INFINITY_BITS = 0x7c00u;
#else
constexpr u32 INFINITY_BITS = 0x7f80u;
#endif
#endif

constexpr u32 SIGN = 1u << (8 * sizeof(Bits) - 1);
constexpr u32 NAN_KEY = (SIGN | INFINITY_BITS) + 1;
constexpr u32 PER_WORD = 4 / sizeof(Bits);
constexpr u32 PER_VECTOR = 4 * PER_WORD;

// Turns a score's bits into its key, and back.
DEVICE u32 flip(u32 bits) { return bits < SIGN ? bits ^ (SIGN - 1) : bits; }

DEVICE u32 key_of(u32 bits) { return (bits & (SIGN - 1)) > INFINITY_BITS ? NAN_KEY : flip(bits == SIGN ? 0 : bits); }

DEVICE u64 join(u32 high, u32 low) { return u64(high) << 32 | low; }

// The last entry that has this key.
DEVICE u64 last_with(u32 key) { return join(key, ~0u); }
