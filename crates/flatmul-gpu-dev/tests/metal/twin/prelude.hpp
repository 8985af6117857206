// What the fibers, which follow, expect to find.

#include <cmath>
#include <cstdint>

typedef uint32_t u32;
typedef uint64_t u64;

static float as_float(u32 bits) { return __builtin_bit_cast(float, bits); }
static u32 as_bits(float value) { return __builtin_bit_cast(u32, value); }
