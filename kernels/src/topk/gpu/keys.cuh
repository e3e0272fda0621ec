// The order of scores as unsigned integers, in which less is better.
//
// A key orders scores: +inf first, the zeros equal, NaN last. An entry is a 32-bit prefix above an index, so no two
// entries of a row are equal and ties go to the lower index. The prefix is the key, and after a 16-bit key the leading
// bits of the index, so that comparing prefixes alone also splits the many ties of the narrow types.

#if SCORE_F32
using Bits = u32;
constexpr u32 MANTISSA_BITS = 23;
#elif SCORE_F16
using Bits = u16;
constexpr u32 MANTISSA_BITS = 10;
#else
using Bits = u16;
constexpr u32 MANTISSA_BITS = 7;
#endif

constexpr u32 SPARE_BITS = 32 - 8 * sizeof(Bits);
constexpr u32 SIGN = 0x80000000u >> SPARE_BITS;
// Keys from a number to its half.
constexpr u32 OCTAVE = 1u << MANTISSA_BITS;
constexpr u32 INFINITY_BITS = SIGN - OCTAVE;
constexpr u32 KEY_OF_ONE = SIGN / 2 + OCTAVE;
constexpr u32 NAN_KEY = (SIGN | INFINITY_BITS) + 1;
constexpr u32 PER_WORD = 4 / sizeof(Bits);
constexpr u32 PER_VECTOR = 4 * PER_WORD;

// Turns the bits of a number into its key, and back.
DEVICE u32 flip(u32 bits) { return bits < SIGN ? SIGN - bits : bits; }

DEVICE u32 key_of(u32 bits) { return (bits & (SIGN - 1)) > INFINITY_BITS ? NAN_KEY : flip(bits); }

DEVICE u64 join(u32 prefix, u32 index) { return u64(prefix) << 32 | index; }
DEVICE u32 prefix_of(u64 entry) { return entry >> 32; }
DEVICE u32 key_in(u64 entry) { return prefix_of(entry) >> SPARE_BITS; }

// The last prefix that can have this key.
DEVICE u32 last_prefix(u32 key) { return ((key + 1) << SPARE_BITS) - 1; }
