// language: metal3.1
#include <metal_stdlib>
#include <simd/simd.h>

using metal::uint;

struct _mslBufferSizes {
    uint size2;
    uint size3;
    uint size4;
    uint size5;
    uint size8;
    uint size10;
    uint size11;
    uint size12;
    uint size13;
    uint size14;
    uint size15;
    uint size41;
};

typedef metal::simdgroup_half8x8 Left;
typedef metal::simdgroup_half8x8 Right;
typedef metal::simdgroup_float8x8 Sums;
struct Array {
    metal::uint4 strides;
    metal::uint2 outer_strides;
    uint offset;
    uint kind;
};
struct Cache {
    uint keys;
    uint queries;
    uint pages;
    uint slots;
    uint ring;
    uint group;
};
struct type_5 {
    Array inner[16];
};
struct Parameters {
    Cache cache;
    char _pad1[8];
    metal::uint2 widths;
    uint kv_heads;
    uint ratio;
    uint height;
    uint tiles;
    uint first_tile;
    uint turns;
    uint mask;
    int window;
    float scale;
    float cap;
    uint aligned;
    char _pad13[4];
};
struct Thread {
    uint index;
    char _pad1[12];
    metal::uint3 group;
    metal::packed_uint3 groups;
    uint subgroup;
    uint subgroups;
    char _pad5[12];
};
struct Row {
    bool exists;
    char _pad1[3];
    uint sequence;
    uint kv_head;
    uint head;
    uint query;
};
typedef uint type_10[1];
struct Sequence {
    uint index;
    int keys;
    int queries;
    int first;
};
struct Place {
    uint outer;
    uint slot;
    bool found;
    char _pad3[3];
};
struct Sight {
    int start;
    int end;
    metal::uint2 path;
    uint mask;
    char _pad4[4];
};
struct Score {
    bool seen;
    char _pad1[3];
    float value;
};
struct Eight {
    metal::uint4 words;
    metal::uint4 more;
};
typedef metal::uint4 type_14[1];
typedef metal::float4 type_15[1];
struct type_16 {
    float inner[8];
};
struct type_17 {
    float inner[128];
};
struct type_18 {
    Eight inner[4];
};
struct type_19 {
    half inner[9344];
};
struct type_21 {
    Left inner[16];
};
struct type_22 {
    Sums inner[8];
};
typedef float type_23[1];
struct type_24 {
    metal::uint4 inner[4];
};
struct type_27 {
    metal::float2 inner[32];
};
struct type_28 {
    float inner[576];
};
constant uint SUBGROUPS = 1u;
constant uint SIDE = 8u;
constant uint TEAMS = 4u;
constant uint WIDTH_0_ = 128u;
constant uint WIDTH_1_ = 128u;
constant uint HELD_0_ = 4u;
constant uint HELD_1_ = 4u;
constant uint QUERY_EIGHTS = 4u;
constant uint SIDES = 16u;
constant uint KEY_SIDES = 4u;
constant uint CHUNKS = 4u;
constant uint SHARERS = 2u;
constant uint TILES = 2u;
constant uint ROWS = 16u;
constant uint CREW = 128u;
constant uint PARTS = 4u;
constant uint OWN = 8u;
constant uint LOADERS = 4u;
constant uint TYPE = 3u;
constant uint INTRICATE = 0u;
constant uint SCATTERED = 0u;
constant uint BITS = 0u;
constant uint F32_ = 1u;
constant uint F16_ = 2u;
constant uint BF16_ = 3u;
constant uint U8_ = 4u;
constant uint THREADS = 256u;
constant uint BAD_INDEX = 1u;
constant uint SIGN = 2147483648u;
constant uint INFINITY_ = 2139095040u;
constant uint NAN_ = 2143289344u;
constant float LOWEST = -340282350000000000000000000000000000000.0;
constant float LOG2_E = 1.442695;
constant float LN_2_ = 0.6931472;
constant uint LANES = 64u;
constant uint RUN = 128u;
constant int MAX_EXTENT = 1073741824;
constant uint CAUSAL = 1u;
constant uint BOOLEAN = 2u;
constant uint ADDITIVE = 3u;
constant uint TREE = 4u;
constant uint HALVES = 1u;
constant uint BLOCK = 32u;
constant uint CELLS = 8u;
constant uint PITCH_0_ = 17u;
constant uint VALUES = 544u;
constant uint PITCH_1_ = 17u;
constant uint SHARES = 1088u;
constant uint SHARE_PITCH = 5u;
constant uint EIGHTS = 1168u;
constant uint STRIDE = 1u;
constant metal::float2 USUAL_LIMITS = metal::float2(1024.0, 64.0);
constant uint TABLE_PITCH = 9u;
constant uint IN_QUAD = 4u;
constant float LEAST_UNIT = 0.000000000000000000000000000000000770372;

uint group_number(
    Thread thread_1
) {
    return (thread_1.group.y * thread_1.groups[0]) + thread_1.group.x;
}

uint thread_number(
    Thread thread_2
) {
    uint _e1 = group_number(thread_2);
    return (_e1 * THREADS) + thread_2.index;
}

uint opaque(
    uint value,
    constant type_5& arrays
) {
    uint _e4 = arrays.inner[15].kind;
    return value + _e4;
}

float from_bits(
    uint bits
) {
    return as_type<float>(bits);
}

uint magnitude(
    float value_1
) {
    return as_type<uint>(value_1) & 2147483647u;
}

bool is_minus_infinity(
    float value_2
) {
    return as_type<uint>(value_2) == 4286578688u;
}

float power_of_two(
    int exponent
) {
    float _e6 = from_bits(static_cast<uint>(as_type<int>(as_type<uint>(exponent) + as_type<uint>(127))) << 23u);
    return _e6;
}

metal::float4 times_power_of_two(
    metal::float4 value_3,
    int exponent_1
) {
    int half_ = metal::clamp(exponent_1 >> 1u, -126, 126);
    float _e7 = power_of_two(half_);
    float _e12 = power_of_two(as_type<int>(as_type<uint>(half_) + as_type<uint>(exponent_1 & 1)));
    return (value_3 * _e7) * _e12;
}

int shift_for_f16_(
    uint largest
) {
    return as_type<int>(as_type<uint>(141) - as_type<uint>(static_cast<int>(metal::max(largest >> 23u, 15u))));
}

float share(
    float value_4,
    float top
) {
    return (value_4 == top) ? 1.0 : metal::exp2(metal::max(value_4 - top, -200.0) * LOG2_E);
}

uint shift_to_even(
    uint bits_1,
    uint shift
) {
    return (((bits_1 + (1u << (shift - 1u))) - 1u) + ((bits_1 >> shift) & 1u)) >> shift;
}

float widen(
    uint kind,
    uint bits_2
) {
    if (kind == F16_) {
        return float2(as_type<half2>(bits_2)).x;
    }
    float _e11 = from_bits((kind == BF16_) ? (bits_2 << 16u) : bits_2);
    return _e11;
}

uint narrow(
    uint kind_1,
    float value_5
) {
    uint _e2 = magnitude(value_5);
    uint sign = (as_type<uint>(value_5) >> 16u) & 32768u;
    if (kind_1 == F32_) {
        return as_type<uint>(value_5);
    }
    if (_e2 > INFINITY_) {
        return 32767u;
    }
    if (kind_1 == BF16_) {
        uint _e17 = shift_to_even(_e2, 16u);
        return sign | _e17;
    }
    uint exponent_2 = _e2 >> 23u;
    uint _e31 = shift_to_even((_e2 & 8388607u) | 8388608u, metal::min(126u - metal::min(exponent_2, 113u), 31u));
    return sign | metal::min(((metal::max(exponent_2, 113u) - 113u) << 10u) + _e31, 31744u);
}

float rounded(
    uint kind_2,
    float value_6
) {
    uint _e2 = narrow(kind_2, value_6);
    float _e3 = widen(kind_2, _e2);
    return _e3;
}

uint naga_div(uint lhs, uint rhs) {
    return lhs / metal::select(rhs, 1u, rhs == 0u);
}

uint naga_mod(uint lhs, uint rhs) {
    return lhs % metal::select(rhs, 1u, rhs == 0u);
}

Row row_of(
    uint tile,
    uint in_tile,
    constant Parameters& p
) {
    bool local_2 = {};
    uint _e4 = p.first_tile;
    uint _e8 = p.tiles;
    uint plane = naga_div(_e4 + tile, _e8);
    uint _e12 = p.first_tile;
    uint _e16 = p.tiles;
    uint _e20 = p.height;
    uint row_2 = (naga_mod(_e12 + tile, _e16) * _e20) + in_tile;
    uint _e25 = p.kv_heads;
    uint kv_head = naga_mod(plane, _e25);
    uint _e29 = p.height;
    if (in_tile < _e29) {
        uint _e36 = p.cache.queries;
        uint _e39 = p.ratio;
        local_2 = row_2 < (_e36 * _e39);
    } else {
        local_2 = false;
    }
    bool exists = local_2;
    uint _e46 = p.kv_heads;
    uint _e50 = p.ratio;
    uint _e54 = p.ratio;
    uint _e59 = p.ratio;
    return Row {exists, {}, naga_div(plane, _e46), kv_head, (kv_head * _e50) + naga_mod(row_2, _e54), naga_div(row_2, _e59)};
}

uint quads(
    constant Parameters& p
) {
    uint _e3 = p.widths.y;
    return naga_div(_e3 + 3u, 4u);
}

uint entry(
    uint tile_1,
    uint in_tile_1,
    uint turn,
    constant Parameters& p
) {
    uint _e5 = p.height;
    uint _e10 = p.turns;
    uint _e13 = quads(p);
    return ((((tile_1 * _e5) + in_tile_1) * _e10) + turn) * (1u + _e13);
}

uint key_counts_word(
    uint at,
    device type_10 const& key_counts_words,
    constant _mslBufferSizes& _buffer_sizes
) {
    uint _e3 = key_counts_words[at];
    return _e3;
}

uint key_counts_kind(
    constant type_5& arrays
) {
    uint _e3 = arrays.inner[0].kind;
    return _e3;
}

uint key_counts_step(
    constant type_5& arrays
) {
    uint _e4 = arrays.inner[0].strides.w;
    return _e4;
}

uint naga_dot_uint3(metal::uint3 a, metal::uint3 b) {
    return ( + a.x * b.x + a.y * b.y + a.z * b.z);
}

uint key_counts_row(
    uint a,
    uint b,
    uint c,
    constant type_5& arrays
) {
    uint _e6 = arrays.inner[0].offset;
    metal::uint4 _e10 = arrays.inner[0].strides;
    return _e6 + naga_dot_uint3(_e10.xyz, metal::uint3(a, b, c));
}

uint naga_dot_uint2(metal::uint2 a, metal::uint2 b) {
    return ( + a.x * b.x + a.y * b.y);
}

uint key_counts_deep_row(
    metal::uint2 outer,
    metal::uint3 inner,
    constant type_5& arrays
) {
    metal::uint2 _e5 = arrays.inner[0].outer_strides;
    uint _e10 = key_counts_row(inner.x, inner.y, inner.z, arrays);
    return naga_dot_uint2(_e5, outer) + _e10;
}

float key_counts_load_as(
    uint kind_3,
    uint at_1,
    device type_10 const& key_counts_words,
    constant _mslBufferSizes& _buffer_sizes
) {
    uint halves_1 = static_cast<uint>(kind_3 != F32_);
    uint _e6 = key_counts_word(at_1 >> halves_1, key_counts_words, _buffer_sizes);
    float _e11 = widen(kind_3, _e6 >> ((at_1 & halves_1) * 16u));
    return _e11;
}

float key_counts_load(
    uint at_2,
    constant type_5& arrays,
    device type_10 const& key_counts_words,
    constant _mslBufferSizes& _buffer_sizes
) {
    uint _e1 = key_counts_kind(arrays);
    float _e2 = key_counts_load_as(_e1, at_2, key_counts_words, _buffer_sizes);
    return _e2;
}

uint query_counts_word(
    uint at_3,
    device type_10 const& query_counts_words,
    constant _mslBufferSizes& _buffer_sizes
) {
    uint _e3 = query_counts_words[at_3];
    return _e3;
}

uint query_counts_kind(
    constant type_5& arrays
) {
    uint _e3 = arrays.inner[1].kind;
    return _e3;
}

uint query_counts_step(
    constant type_5& arrays
) {
    uint _e4 = arrays.inner[1].strides.w;
    return _e4;
}

uint query_counts_row(
    uint a_1,
    uint b_1,
    uint c_1,
    constant type_5& arrays
) {
    uint _e6 = arrays.inner[1].offset;
    metal::uint4 _e10 = arrays.inner[1].strides;
    return _e6 + naga_dot_uint3(_e10.xyz, metal::uint3(a_1, b_1, c_1));
}

uint query_counts_deep_row(
    metal::uint2 outer_1,
    metal::uint3 inner_1,
    constant type_5& arrays
) {
    metal::uint2 _e5 = arrays.inner[1].outer_strides;
    uint _e10 = query_counts_row(inner_1.x, inner_1.y, inner_1.z, arrays);
    return naga_dot_uint2(_e5, outer_1) + _e10;
}

float query_counts_load_as(
    uint kind_4,
    uint at_4,
    device type_10 const& query_counts_words,
    constant _mslBufferSizes& _buffer_sizes
) {
    uint halves_2 = static_cast<uint>(kind_4 != F32_);
    uint _e6 = query_counts_word(at_4 >> halves_2, query_counts_words, _buffer_sizes);
    float _e11 = widen(kind_4, _e6 >> ((at_4 & halves_2) * 16u));
    return _e11;
}

float query_counts_load(
    uint at_5,
    constant type_5& arrays,
    device type_10 const& query_counts_words,
    constant _mslBufferSizes& _buffer_sizes
) {
    uint _e1 = query_counts_kind(arrays);
    float _e2 = query_counts_load_as(_e1, at_5, query_counts_words, _buffer_sizes);
    return _e2;
}

uint first_positions_word(
    uint at_6,
    device type_10 const& first_positions_words,
    constant _mslBufferSizes& _buffer_sizes
) {
    uint _e3 = first_positions_words[at_6];
    return _e3;
}

uint first_positions_kind(
    constant type_5& arrays
) {
    uint _e3 = arrays.inner[2].kind;
    return _e3;
}

uint first_positions_step(
    constant type_5& arrays
) {
    uint _e4 = arrays.inner[2].strides.w;
    return _e4;
}

uint first_positions_row(
    uint a_2,
    uint b_2,
    uint c_2,
    constant type_5& arrays
) {
    uint _e6 = arrays.inner[2].offset;
    metal::uint4 _e10 = arrays.inner[2].strides;
    return _e6 + naga_dot_uint3(_e10.xyz, metal::uint3(a_2, b_2, c_2));
}

uint first_positions_deep_row(
    metal::uint2 outer_2,
    metal::uint3 inner_2,
    constant type_5& arrays
) {
    metal::uint2 _e5 = arrays.inner[2].outer_strides;
    uint _e10 = first_positions_row(inner_2.x, inner_2.y, inner_2.z, arrays);
    return naga_dot_uint2(_e5, outer_2) + _e10;
}

float first_positions_load_as(
    uint kind_5,
    uint at_7,
    device type_10 const& first_positions_words,
    constant _mslBufferSizes& _buffer_sizes
) {
    uint halves_3 = static_cast<uint>(kind_5 != F32_);
    uint _e6 = first_positions_word(at_7 >> halves_3, first_positions_words, _buffer_sizes);
    float _e11 = widen(kind_5, _e6 >> ((at_7 & halves_3) * 16u));
    return _e11;
}

float first_positions_load(
    uint at_8,
    constant type_5& arrays,
    device type_10 const& first_positions_words,
    constant _mslBufferSizes& _buffer_sizes
) {
    uint _e1 = first_positions_kind(arrays);
    float _e2 = first_positions_load_as(_e1, at_8, first_positions_words, _buffer_sizes);
    return _e2;
}

uint page_table_word(
    uint at_9,
    device type_10 const& page_table_words,
    constant _mslBufferSizes& _buffer_sizes
) {
    uint _e3 = page_table_words[at_9];
    return _e3;
}

uint page_table_kind(
    constant type_5& arrays
) {
    uint _e3 = arrays.inner[3].kind;
    return _e3;
}

uint page_table_step(
    constant type_5& arrays
) {
    uint _e4 = arrays.inner[3].strides.w;
    return _e4;
}

uint page_table_row(
    uint a_3,
    uint b_3,
    uint c_3,
    constant type_5& arrays
) {
    uint _e6 = arrays.inner[3].offset;
    metal::uint4 _e10 = arrays.inner[3].strides;
    return _e6 + naga_dot_uint3(_e10.xyz, metal::uint3(a_3, b_3, c_3));
}

uint page_table_deep_row(
    metal::uint2 outer_3,
    metal::uint3 inner_3,
    constant type_5& arrays
) {
    metal::uint2 _e5 = arrays.inner[3].outer_strides;
    uint _e10 = page_table_row(inner_3.x, inner_3.y, inner_3.z, arrays);
    return naga_dot_uint2(_e5, outer_3) + _e10;
}

float page_table_load_as(
    uint kind_6,
    uint at_10,
    device type_10 const& page_table_words,
    constant _mslBufferSizes& _buffer_sizes
) {
    uint halves_4 = static_cast<uint>(kind_6 != F32_);
    uint _e6 = page_table_word(at_10 >> halves_4, page_table_words, _buffer_sizes);
    float _e11 = widen(kind_6, _e6 >> ((at_10 & halves_4) * 16u));
    return _e11;
}

float page_table_load(
    uint at_11,
    constant type_5& arrays,
    device type_10 const& page_table_words,
    constant _mslBufferSizes& _buffer_sizes
) {
    uint _e1 = page_table_kind(arrays);
    float _e2 = page_table_load_as(_e1, at_11, page_table_words, _buffer_sizes);
    return _e2;
}

void open_sequence(
    uint index,
    constant type_5& arrays,
    constant Parameters& p,
    device type_10 const& key_counts_words,
    device type_10 const& query_counts_words,
    device type_10 const& first_positions_words,
    device metal::atomic_uint& status,
    thread Sequence& sequence,
    constant _mslBufferSizes& _buffer_sizes
) {
    metal::uint2 counts = {};
    int first = 0;
    bool local_3 = {};
    bool local_4 = {};
    bool local_5 = {};
    uint _e4 = p.cache.keys;
    uint _e8 = p.cache.queries;
    counts = metal::uint2(_e4, _e8);
    uint _e13 = key_counts_kind(arrays);
    if (_e13 != 0u) {
        uint _e20 = key_counts_row(0u, 0u, 0u, arrays);
        uint _e22 = key_counts_word(_e20 + index, key_counts_words, _buffer_sizes);
        counts.x = _e22;
    }
    uint _e23 = query_counts_kind(arrays);
    if (_e23 != 0u) {
        uint _e30 = query_counts_row(0u, 0u, 0u, arrays);
        uint _e32 = query_counts_word(_e30 + index, query_counts_words, _buffer_sizes);
        counts.y = _e32;
    }
    uint _e33 = first_positions_kind(arrays);
    if (_e33 != 0u) {
        uint _e39 = first_positions_row(0u, 0u, 0u, arrays);
        uint _e41 = first_positions_word(_e39 + index, first_positions_words, _buffer_sizes);
        first = as_type<int>(_e41);
    }
    uint _e45 = counts.x;
    uint _e48 = counts.y;
    int _e50 = first;
    sequence = Sequence {index, static_cast<int>(_e45), static_cast<int>(_e48), _e50};
    uint _e53 = counts.x;
    uint _e57 = p.cache.keys;
    if (!((_e53 > _e57))) {
        uint _e63 = counts.y;
        uint _e67 = p.cache.queries;
        local_3 = _e63 > _e67;
    } else {
        local_3 = true;
    }
    bool _e70 = local_3;
    if (!(_e70)) {
        int _e74 = first;
        local_4 = _e74 < -1073741824;
    } else {
        local_4 = true;
    }
    bool _e78 = local_4;
    if (!(_e78)) {
        int _e82 = first;
        local_5 = _e82 > MAX_EXTENT;
    } else {
        local_5 = true;
    }
    bool _e86 = local_5;
    if (_e86) {
        uint _e89 = metal::atomic_fetch_or_explicit(&status, BAD_INDEX, metal::memory_order_relaxed);
        sequence = Sequence {index, 0, 0, 0};
        return;
    } else {
        return;
    }
}

int key_of(
    int query,
    thread Sequence& sequence
) {
    int _e3 = sequence.keys;
    int _e6 = sequence.queries;
    return as_type<int>(as_type<uint>(as_type<int>(as_type<uint>(_e3) - as_type<uint>(_e6))) + as_type<uint>(query));
}

int naga_neg(int val) {
    return as_type<int>(-as_type<uint>(val));
}

int first_key(
    thread Sequence& sequence
) {
    int _e2 = sequence.first;
    return metal::max(0, naga_neg(_e2));
}

Place place_of(
    int key,
    constant type_5& arrays,
    constant Parameters& p,
    device type_10 const& page_table_words,
    thread Sequence& sequence,
    constant _mslBufferSizes& _buffer_sizes
) {
    uint _e4 = p.cache.ring;
    if (_e4 == 1u) {
        uint _e9 = sequence.index;
        int _e12 = sequence.first;
        uint _e18 = p.cache.slots;
        return Place {_e9, naga_mod(static_cast<uint>(as_type<int>(as_type<uint>(_e12) + as_type<uint>(key))), _e18), true};
    }
    uint _e22 = page_table_kind(arrays);
    if (_e22 == 0u) {
        uint _e27 = sequence.index;
        return Place {_e27, static_cast<uint>(key), true};
    }
    uint _e35 = sequence.index;
    uint _e36 = page_table_row(0u, 0u, _e35, arrays);
    uint _e41 = p.cache.slots;
    uint _e44 = page_table_word(_e36 + naga_div(static_cast<uint>(key), _e41), page_table_words, _buffer_sizes);
    uint _e49 = p.cache.slots;
    uint _e54 = p.cache.pages;
    return Place {_e44, naga_mod(static_cast<uint>(key), _e49), _e44 < _e54};
}

uint mask_word(
    uint at_12,
    device type_10 const& mask_words,
    constant _mslBufferSizes& _buffer_sizes
) {
    uint _e3 = mask_words[at_12];
    return _e3;
}

uint mask_kind(
    constant type_5& arrays
) {
    uint _e3 = arrays.inner[5].kind;
    return _e3;
}

uint mask_step(
    constant type_5& arrays
) {
    uint _e4 = arrays.inner[5].strides.w;
    return _e4;
}

uint mask_row(
    uint a_4,
    uint b_4,
    uint c_4,
    constant type_5& arrays
) {
    uint _e6 = arrays.inner[5].offset;
    metal::uint4 _e10 = arrays.inner[5].strides;
    return _e6 + naga_dot_uint3(_e10.xyz, metal::uint3(a_4, b_4, c_4));
}

uint mask_deep_row(
    metal::uint2 outer_4,
    metal::uint3 inner_4,
    constant type_5& arrays
) {
    metal::uint2 _e5 = arrays.inner[5].outer_strides;
    uint _e10 = mask_row(inner_4.x, inner_4.y, inner_4.z, arrays);
    return naga_dot_uint2(_e5, outer_4) + _e10;
}

float mask_load_as(
    uint kind_7,
    uint at_13,
    device type_10 const& mask_words,
    constant _mslBufferSizes& _buffer_sizes
) {
    uint halves_5 = static_cast<uint>(kind_7 != F32_);
    uint _e6 = mask_word(at_13 >> halves_5, mask_words, _buffer_sizes);
    float _e11 = widen(kind_7, _e6 >> ((at_13 & halves_5) * 16u));
    return _e11;
}

float mask_load(
    uint at_14,
    constant type_5& arrays,
    device type_10 const& mask_words,
    constant _mslBufferSizes& _buffer_sizes
) {
    uint _e1 = mask_kind(arrays);
    float _e2 = mask_load_as(_e1, at_14, mask_words, _buffer_sizes);
    return _e2;
}

metal::int2 keys_seen(
    int first_1,
    int last,
    constant Parameters& p,
    thread Sequence& sequence
) {
    bool local_6 = {};
    int _e4 = p.window;
    uint _e7 = p.mask;
    if (!((_e7 == CAUSAL))) {
        uint _e15 = p.mask;
        local_6 = _e15 == TREE;
    } else {
        local_6 = true;
    }
    bool _e19 = local_6;
    int ahead = _e19 ? 1 : _e4;
    int _e22 = key_of(first_1, sequence);
    int _e25 = p.window;
    int _e29 = first_key(sequence);
    int _e31 = key_of(last, sequence);
    int _e35 = sequence.keys;
    return metal::int2(metal::max(as_type<int>(as_type<uint>(as_type<int>(as_type<uint>(_e22) - as_type<uint>(_e25))) + as_type<uint>(1)), _e29), metal::min(as_type<int>(as_type<uint>(_e31) + as_type<uint>(ahead)), _e35));
}

int naga_div(int lhs, int rhs) {
    return lhs / metal::select(rhs, 1, (lhs == (-2147483647 - 1) & rhs == -1) | (rhs == 0));
}

int naga_mod(int lhs, int rhs) {
    int divisor = metal::select(rhs, 1, (lhs == (-2147483647 - 1) & rhs == -1) | (rhs == 0));
    return lhs - (lhs / divisor) * divisor;
}

Sight sight_of(
    Row row,
    constant type_5& arrays,
    constant Parameters& p,
    device metal::atomic_uint& status,
    thread Sequence& sequence,
    device type_10 const& mask_words,
    constant _mslBufferSizes& _buffer_sizes
) {
    Sight sight = {};
    bool local_7 = {};
    int depth = {};
    bool local_8 = {};
    int node = {};
    bool local_9 = {};
    int query_1 = static_cast<int>(row.query);
    uint _e8 = mask_row(row.sequence, row.head, row.query, arrays);
    sight = Sight {0, 0, metal::uint2(0u), _e8};
    if (!(!(row.exists))) {
        int _e20 = sequence.queries;
        local_7 = query_1 >= _e20;
    } else {
        local_7 = true;
    }
    bool _e23 = local_7;
    if (_e23) {
        Sight _e24 = sight;
        return _e24;
    }
    depth = query_1;
    if (false) {
        uint _e31 = p.mask;
        local_8 = _e31 == TREE;
    } else {
        local_8 = false;
    }
    bool _e35 = local_8;
    if (_e35) {
        depth = -1;
        node = query_1;
        while(true) {
            int _e38 = node;
            if (_e38 >= 0) {
            } else {
                break;
            }
            {
                int _e42 = depth;
                depth = as_type<int>(as_type<uint>(_e42) + as_type<uint>(1));
                int _e45 = node;
                uint _e49 = sight.path[naga_div(_e45, 32)];
                int _e50 = depth;
                int _e53 = p.window;
                int _e56 = node;
                sight.path[naga_div(_e45, 32)] = _e49 | (static_cast<uint>(_e50 < _e53) << static_cast<uint>(naga_mod(_e56, 32)));
                uint _e65 = mask_row(0u, 0u, row.sequence, arrays);
                int _e66 = node;
                uint _e69 = mask_word(_e65 + static_cast<uint>(_e66), mask_words, _buffer_sizes);
                int parent = as_type<int>(_e69);
                if (!((parent < -1))) {
                    int _e76 = node;
                    local_9 = parent >= _e76;
                } else {
                    local_9 = true;
                }
                bool _e79 = local_9;
                if (_e79) {
                    uint _e82 = metal::atomic_fetch_or_explicit(&status, BAD_INDEX, metal::memory_order_relaxed);
                    Sight _e83 = sight;
                    return _e83;
                }
                node = parent;
            }
        }
        int _e84 = depth;
        int _e87 = p.window;
        depth = metal::min(_e84, as_type<int>(as_type<uint>(_e87) - as_type<uint>(1)));
    }
    int _e91 = depth;
    metal::int2 _e92 = keys_seen(_e91, query_1, p, sequence);
    metal::uint2 _e96 = sight.path;
    uint _e98 = sight.mask;
    return Sight {_e92.x, _e92.y, _e96, _e98};
}

float hyperbolic_tangent(
    float x
) {
    float square = x * x;
    if (square >= 0.0625) {
        return 1.0 - (2.0 / (1.0 + metal::exp2(metal::clamp(x, -20.0, 20.0) * 2.88539)));
    }
    return x * metal::fma(metal::fma(metal::fma(metal::fma(0.021869488, square, -0.053968254), square, 0.13333334), square, -0.33333334), square, 1.0);
}

Score score_of(
    Sight sight_1,
    int key_1,
    float product,
    constant type_5& arrays,
    constant Parameters& p,
    thread Sequence& sequence,
    device type_10 const& mask_words,
    constant _mslBufferSizes& _buffer_sizes
) {
    bool local_10 = {};
    bool local_11 = {};
    bool local_12 = {};
    bool local_13 = {};
    float value_7 = {};
    Score hidden_1 = Score {false, {}, -340282350000000000000000000000000000000.0};
    if (!((key_1 < sight_1.start))) {
        local_10 = key_1 >= sight_1.end;
    } else {
        local_10 = true;
    }
    bool _e14 = local_10;
    if (_e14) {
        return hidden_1;
    }
    if (true) {
        return Score {true, {}, product};
    }
    uint _e20 = mask_step(arrays);
    uint at_32 = sight_1.mask + (static_cast<uint>(key_1) * _e20);
    int _e24 = key_of(0, sequence);
    int node_1 = as_type<int>(as_type<uint>(key_1) - as_type<uint>(_e24));
    uint _e28 = p.mask;
    if (_e28 == TREE) {
        local_11 = node_1 >= 0;
    } else {
        local_11 = false;
    }
    bool _e36 = local_11;
    if (_e36) {
        local_12 = ((sight_1.path[naga_div(node_1, 32)] >> static_cast<uint>(naga_mod(node_1, 32))) & 1u) == 0u;
    } else {
        local_12 = false;
    }
    bool _e52 = local_12;
    if (_e52) {
        return hidden_1;
    }
    uint _e55 = p.mask;
    if (_e55 == BOOLEAN) {
        uint _e62 = mask_word(naga_div(at_32, 4u), mask_words, _buffer_sizes);
        local_13 = ((_e62 >> (naga_mod(at_32, 4u) * 8u)) & 255u) == 0u;
    } else {
        local_13 = false;
    }
    bool _e73 = local_13;
    if (_e73) {
        return hidden_1;
    }
    value_7 = product;
    float _e77 = p.cap;
    if (_e77 > 0.0) {
        float _e82 = p.cap;
        float _e83 = value_7;
        float _e86 = p.cap;
        float _e88 = hyperbolic_tangent(_e83 / _e86);
        value_7 = _e82 * _e88;
    }
    uint _e92 = p.mask;
    if (_e92 == ADDITIVE) {
        float _e95 = mask_load(at_32, arrays, mask_words, _buffer_sizes);
        bool _e96 = is_minus_infinity(_e95);
        if (_e96) {
            return hidden_1;
        }
        float _e97 = value_7;
        value_7 = _e97 + _e95;
        float _e99 = value_7;
        float _e101 = value_7;
        bool _e102 = is_minus_infinity(_e101);
        value_7 = _e102 ? LOWEST : _e99;
    }
    float _e105 = value_7;
    return Score {true, {}, _e105};
}

Eight with_element(
    Eight eight,
    uint i_1,
    uint at_15,
    uint word
) {
    metal::uint4 bits_3 = metal::uint4(false ? word : (((word >> (naga_mod(at_15, 2u) * 16u)) & 65535u) << (naga_mod(i_1, 2u) * 16u)));
    metal::uint4 place_5 = metal::uint4(i_1 >> HALVES);
    metal::uint4 words_1 = metal::select(metal::uint4(0u), bits_3, place_5 == metal::uint4(0u, 1u, 2u, 3u));
    return Eight {eight.words | words_1, eight.more | metal::select(metal::uint4(0u), bits_3, place_5 == metal::uint4(4u, 5u, 6u, 7u))};
}

metal::float2x4 floats_of(
    Eight eight_1
) {
    metal::float2x4 values = {};
    if (false) {
        return metal::float2x4(as_type<metal::float4>(eight_1.words), as_type<metal::float4>(eight_1.more));
    }
    float _e15 = widen(TYPE, eight_1.words.x >> 0u);
    values[0].x = _e15;
    float _e23 = widen(TYPE, eight_1.words.x >> 16u);
    values[0].y = _e23;
    float _e31 = widen(TYPE, eight_1.words.y >> 0u);
    values[0].z = _e31;
    float _e39 = widen(TYPE, eight_1.words.y >> 16u);
    values[0].w = _e39;
    float _e47 = widen(TYPE, eight_1.words.z >> 0u);
    values[1].x = _e47;
    float _e55 = widen(TYPE, eight_1.words.z >> 16u);
    values[1].y = _e55;
    float _e63 = widen(TYPE, eight_1.words.w >> 0u);
    values[1].z = _e63;
    float _e71 = widen(TYPE, eight_1.words.w >> 16u);
    values[1].w = _e71;
    metal::float2x4 _e72 = values;
    return _e72;
}

uint q_word(
    uint at_16,
    device type_10 const& q_words,
    constant _mslBufferSizes& _buffer_sizes
) {
    uint _e3 = q_words[at_16];
    return _e3;
}

uint q_kind(
    constant type_5& arrays
) {
    uint _e3 = arrays.inner[6].kind;
    return _e3;
}

uint q_step(
    constant type_5& arrays
) {
    uint _e4 = arrays.inner[6].strides.w;
    return _e4;
}

uint q_row(
    uint a_5,
    uint b_5,
    uint c_5,
    constant type_5& arrays
) {
    uint _e6 = arrays.inner[6].offset;
    metal::uint4 _e10 = arrays.inner[6].strides;
    return _e6 + naga_dot_uint3(_e10.xyz, metal::uint3(a_5, b_5, c_5));
}

uint q_deep_row(
    metal::uint2 outer_5,
    metal::uint3 inner_5,
    constant type_5& arrays
) {
    metal::uint2 _e5 = arrays.inner[6].outer_strides;
    uint _e10 = q_row(inner_5.x, inner_5.y, inner_5.z, arrays);
    return naga_dot_uint2(_e5, outer_5) + _e10;
}

float q_load_as(
    uint kind_8,
    uint at_17,
    device type_10 const& q_words,
    constant _mslBufferSizes& _buffer_sizes
) {
    uint halves_6 = static_cast<uint>(kind_8 != F32_);
    uint _e6 = q_word(at_17 >> halves_6, q_words, _buffer_sizes);
    float _e11 = widen(kind_8, _e6 >> ((at_17 & halves_6) * 16u));
    return _e11;
}

float q_load(
    uint at_18,
    constant type_5& arrays,
    device type_10 const& q_words,
    constant _mslBufferSizes& _buffer_sizes
) {
    uint _e1 = q_kind(arrays);
    float _e2 = q_load_as(_e1, at_18, q_words, _buffer_sizes);
    return _e2;
}

Eight queries_at(
    uint column,
    constant type_5& arrays,
    constant Parameters& p,
    thread Row& row_1,
    device type_10 const& q_words,
    constant _mslBufferSizes& _buffer_sizes
) {
    Eight eight_2 = {};
    bool local_14 = {};
    bool local_15 = {};
    uint i_2 = 0u;
    bool local_16 = {};
    bool local_17 = {};
    uint _e4 = row_1.sequence;
    uint _e7 = row_1.head;
    uint _e10 = row_1.query;
    uint _e11 = q_row(_e4, _e7, _e10, arrays);
    uint start = _e11 + column;
    bool _e15 = row_1.exists;
    if (_e15) {
        local_14 = (start & HALVES) == 0u;
    } else {
        local_14 = false;
    }
    bool _e23 = local_14;
    if (_e23) {
        uint _e31 = p.widths.x;
        local_15 = (column + 8u) <= _e31;
    } else {
        local_15 = false;
    }
    bool _e34 = local_15;
    if (_e34) {
        uint _e41 = q_word((start >> HALVES) + 0u, q_words, _buffer_sizes);
        eight_2.words.x = _e41;
        if (false) {
            uint _e49 = q_word((start + 4u) + 0u, q_words, _buffer_sizes);
            eight_2.more.x = _e49;
        }
        uint _e56 = q_word((start >> HALVES) + 1u, q_words, _buffer_sizes);
        eight_2.words.y = _e56;
        if (false) {
            uint _e64 = q_word((start + 4u) + 1u, q_words, _buffer_sizes);
            eight_2.more.y = _e64;
        }
        uint _e71 = q_word((start >> HALVES) + 2u, q_words, _buffer_sizes);
        eight_2.words.z = _e71;
        if (false) {
            uint _e79 = q_word((start + 4u) + 2u, q_words, _buffer_sizes);
            eight_2.more.z = _e79;
        }
        uint _e86 = q_word((start >> HALVES) + 3u, q_words, _buffer_sizes);
        eight_2.words.w = _e86;
        if (false) {
            uint _e94 = q_word((start + 4u) + 3u, q_words, _buffer_sizes);
            eight_2.more.w = _e94;
        }
        Eight _e95 = eight_2;
        return _e95;
    }
    bool loop_init = true;
    while(true) {
        if (!loop_init) {
            uint _e131 = i_2;
            i_2 = _e131 + 1u;
        }
        loop_init = false;
        bool _e100 = row_1.exists;
        if (_e100) {
            uint _e103 = i_2;
            uint _e105 = opaque(8u, arrays);
            local_16 = _e103 < _e105;
        } else {
            local_16 = false;
        }
        bool _e108 = local_16;
        if (_e108) {
            uint _e111 = i_2;
            uint _e116 = p.widths.x;
            local_17 = (column + _e111) < _e116;
        } else {
            local_17 = false;
        }
        bool _e119 = local_17;
        if (_e119) {
        } else {
            break;
        }
        {
            Eight _e120 = eight_2;
            uint _e121 = i_2;
            uint _e122 = i_2;
            uint _e124 = i_2;
            uint _e128 = q_word((start + _e124) >> HALVES, q_words, _buffer_sizes);
            Eight _e129 = with_element(_e120, _e121, start + _e122, _e128);
            eight_2 = _e129;
        }
    }
    Eight _e133 = eight_2;
    return _e133;
}

bool must_gather(
    constant Parameters& p
) {
    bool local_18 = {};
    if (true) {
        uint _e5 = p.aligned;
        local_18 = _e5 == 0u;
    } else {
        local_18 = false;
    }
    bool _e9 = local_18;
    return _e9;
}

uint elements_0_word(
    uint at_19,
    device type_10 const& elements_0_words,
    constant _mslBufferSizes& _buffer_sizes
) {
    uint _e3 = elements_0_words[at_19];
    return _e3;
}

uint elements_0_kind(
    constant type_5& arrays
) {
    uint _e3 = arrays.inner[7].kind;
    return _e3;
}

uint elements_0_step(
    constant type_5& arrays
) {
    uint _e4 = arrays.inner[7].strides.w;
    return _e4;
}

uint elements_0_row(
    uint a_6,
    uint b_6,
    uint c_6,
    constant type_5& arrays
) {
    uint _e6 = arrays.inner[7].offset;
    metal::uint4 _e10 = arrays.inner[7].strides;
    return _e6 + naga_dot_uint3(_e10.xyz, metal::uint3(a_6, b_6, c_6));
}

uint elements_0_deep_row(
    metal::uint2 outer_6,
    metal::uint3 inner_6,
    constant type_5& arrays
) {
    metal::uint2 _e5 = arrays.inner[7].outer_strides;
    uint _e10 = elements_0_row(inner_6.x, inner_6.y, inner_6.z, arrays);
    return naga_dot_uint2(_e5, outer_6) + _e10;
}

float elements_0_load_as(
    uint kind_9,
    uint at_20,
    device type_10 const& elements_0_words,
    constant _mslBufferSizes& _buffer_sizes
) {
    uint halves_7 = static_cast<uint>(kind_9 != F32_);
    uint _e6 = elements_0_word(at_20 >> halves_7, elements_0_words, _buffer_sizes);
    float _e11 = widen(kind_9, _e6 >> ((at_20 & halves_7) * 16u));
    return _e11;
}

float elements_0_load(
    uint at_21,
    constant type_5& arrays,
    device type_10 const& elements_0_words,
    constant _mslBufferSizes& _buffer_sizes
) {
    uint _e1 = elements_0_kind(arrays);
    float _e2 = elements_0_load_as(_e1, at_21, elements_0_words, _buffer_sizes);
    return _e2;
}

Eight eight_0_(
    Place place,
    uint column_1,
    constant type_5& arrays,
    constant Parameters& p,
    thread Row& row_1,
    device type_14 const& pieces_0_,
    constant _mslBufferSizes& _buffer_sizes
) {
    Eight eight_3 = {};
    bool local_19 = {};
    bool local_20 = {};
    uint _e6 = row_1.kv_head;
    uint _e8 = elements_0_row(place.outer, _e6, place.slot, arrays);
    if (!(!(place.found))) {
        uint _e17 = p.widths.x;
        local_19 = column_1 >= _e17;
    } else {
        local_19 = true;
    }
    bool _e20 = local_19;
    if (!(_e20)) {
        bool _e24 = must_gather(p);
        local_20 = _e24;
    } else {
        local_20 = true;
    }
    bool _e26 = local_20;
    if (_e26) {
        Eight _e27 = eight_3;
        return _e27;
    }
    uint at_33 = (_e8 >> 3u) + (column_1 >> 3u);
    metal::uint4 _e36 = pieces_0_[at_33];
    eight_3.words = _e36;
    if (false) {
        metal::uint4 _e43 = pieces_0_[at_33 + 1u];
        eight_3.more = _e43;
    }
    Eight _e44 = eight_3;
    return _e44;
}

Eight gathered_0_(
    Place place_1,
    uint column_2,
    constant type_5& arrays,
    constant Parameters& p,
    thread Row& row_1,
    device type_10 const& elements_0_words,
    constant _mslBufferSizes& _buffer_sizes
) {
    Eight eight_4 = {};
    uint i_3 = 0u;
    bool local_21 = {};
    bool local_22 = {};
    uint _e6 = row_1.kv_head;
    uint _e8 = elements_0_row(place_1.outer, _e6, place_1.slot, arrays);
    uint start_1 = _e8 + column_2;
    bool loop_init_1 = true;
    while(true) {
        if (!loop_init_1) {
            uint _e43 = i_3;
            i_3 = _e43 + 1u;
        }
        loop_init_1 = false;
        if (place_1.found) {
            uint _e15 = i_3;
            uint _e17 = opaque(8u, arrays);
            local_21 = _e15 < _e17;
        } else {
            local_21 = false;
        }
        bool _e20 = local_21;
        if (_e20) {
            uint _e23 = i_3;
            uint _e28 = p.widths.x;
            local_22 = (column_2 + _e23) < _e28;
        } else {
            local_22 = false;
        }
        bool _e31 = local_22;
        if (_e31) {
        } else {
            break;
        }
        {
            Eight _e32 = eight_4;
            uint _e33 = i_3;
            uint _e34 = i_3;
            uint _e36 = i_3;
            uint _e40 = elements_0_word((start_1 + _e36) >> HALVES, elements_0_words, _buffer_sizes);
            Eight _e41 = with_element(_e32, _e33, start_1 + _e34, _e40);
            eight_4 = _e41;
        }
    }
    Eight _e45 = eight_4;
    return _e45;
}

uint elements_1_word(
    uint at_22,
    device type_10 const& elements_1_words,
    constant _mslBufferSizes& _buffer_sizes
) {
    uint _e3 = elements_1_words[at_22];
    return _e3;
}

uint elements_1_kind(
    constant type_5& arrays
) {
    uint _e3 = arrays.inner[9].kind;
    return _e3;
}

uint elements_1_step(
    constant type_5& arrays
) {
    uint _e4 = arrays.inner[9].strides.w;
    return _e4;
}

uint elements_1_row(
    uint a_7,
    uint b_7,
    uint c_7,
    constant type_5& arrays
) {
    uint _e6 = arrays.inner[9].offset;
    metal::uint4 _e10 = arrays.inner[9].strides;
    return _e6 + naga_dot_uint3(_e10.xyz, metal::uint3(a_7, b_7, c_7));
}

uint elements_1_deep_row(
    metal::uint2 outer_7,
    metal::uint3 inner_7,
    constant type_5& arrays
) {
    metal::uint2 _e5 = arrays.inner[9].outer_strides;
    uint _e10 = elements_1_row(inner_7.x, inner_7.y, inner_7.z, arrays);
    return naga_dot_uint2(_e5, outer_7) + _e10;
}

float elements_1_load_as(
    uint kind_10,
    uint at_23,
    device type_10 const& elements_1_words,
    constant _mslBufferSizes& _buffer_sizes
) {
    uint halves_8 = static_cast<uint>(kind_10 != F32_);
    uint _e6 = elements_1_word(at_23 >> halves_8, elements_1_words, _buffer_sizes);
    float _e11 = widen(kind_10, _e6 >> ((at_23 & halves_8) * 16u));
    return _e11;
}

float elements_1_load(
    uint at_24,
    constant type_5& arrays,
    device type_10 const& elements_1_words,
    constant _mslBufferSizes& _buffer_sizes
) {
    uint _e1 = elements_1_kind(arrays);
    float _e2 = elements_1_load_as(_e1, at_24, elements_1_words, _buffer_sizes);
    return _e2;
}

Eight eight_1_(
    Place place_2,
    uint column_3,
    constant type_5& arrays,
    constant Parameters& p,
    thread Row& row_1,
    device type_14 const& pieces_1_,
    constant _mslBufferSizes& _buffer_sizes
) {
    Eight eight_5 = {};
    bool local_23 = {};
    bool local_24 = {};
    uint _e6 = row_1.kv_head;
    uint _e8 = elements_1_row(place_2.outer, _e6, place_2.slot, arrays);
    if (!(!(place_2.found))) {
        uint _e17 = p.widths.y;
        local_23 = column_3 >= _e17;
    } else {
        local_23 = true;
    }
    bool _e20 = local_23;
    if (!(_e20)) {
        bool _e24 = must_gather(p);
        local_24 = _e24;
    } else {
        local_24 = true;
    }
    bool _e26 = local_24;
    if (_e26) {
        Eight _e27 = eight_5;
        return _e27;
    }
    uint at_34 = (_e8 >> 3u) + (column_3 >> 3u);
    metal::uint4 _e36 = pieces_1_[at_34];
    eight_5.words = _e36;
    if (false) {
        metal::uint4 _e43 = pieces_1_[at_34 + 1u];
        eight_5.more = _e43;
    }
    Eight _e44 = eight_5;
    return _e44;
}

Eight gathered_1_(
    Place place_3,
    uint column_4,
    constant type_5& arrays,
    constant Parameters& p,
    thread Row& row_1,
    device type_10 const& elements_1_words,
    constant _mslBufferSizes& _buffer_sizes
) {
    Eight eight_6 = {};
    uint i_4 = 0u;
    bool local_25 = {};
    bool local_26 = {};
    uint _e6 = row_1.kv_head;
    uint _e8 = elements_1_row(place_3.outer, _e6, place_3.slot, arrays);
    uint start_2 = _e8 + column_4;
    bool loop_init_2 = true;
    while(true) {
        if (!loop_init_2) {
            uint _e43 = i_4;
            i_4 = _e43 + 1u;
        }
        loop_init_2 = false;
        if (place_3.found) {
            uint _e15 = i_4;
            uint _e17 = opaque(8u, arrays);
            local_25 = _e15 < _e17;
        } else {
            local_25 = false;
        }
        bool _e20 = local_25;
        if (_e20) {
            uint _e23 = i_4;
            uint _e28 = p.widths.y;
            local_26 = (column_4 + _e23) < _e28;
        } else {
            local_26 = false;
        }
        bool _e31 = local_26;
        if (_e31) {
        } else {
            break;
        }
        {
            Eight _e32 = eight_6;
            uint _e33 = i_4;
            uint _e34 = i_4;
            uint _e36 = i_4;
            uint _e40 = elements_1_word((start_2 + _e36) >> HALVES, elements_1_words, _buffer_sizes);
            Eight _e41 = with_element(_e32, _e33, start_2 + _e34, _e40);
            eight_6 = _e41;
        }
    }
    Eight _e45 = eight_6;
    return _e45;
}

metal::float2x4 widened(
    Eight eight_7
) {
    metal::float2x4 _e1 = floats_of(eight_7);
    return _e1;
}

float largest_among(
    uint count,
    float own,
    thread uint& index_1,
    threadgroup type_17& exchanged
) {
    float all_1 = {};
    uint i_5 = 0u;
    metal::threadgroup_barrier(metal::mem_flags::mem_threadgroup);
    uint _e4 = index_1;
    exchanged.inner[_e4] = own;
    metal::threadgroup_barrier(metal::mem_flags::mem_threadgroup);
    all_1 = own;
    bool loop_init_3 = true;
    while(true) {
        if (!loop_init_3) {
            uint _e23 = i_5;
            i_5 = _e23 + 1u;
        }
        loop_init_3 = false;
        uint _e9 = i_5;
        if (_e9 < count) {
        } else {
            break;
        }
        {
            float _e11 = all_1;
            uint _e14 = index_1;
            uint _e17 = i_5;
            float _e20 = exchanged.inner[(naga_div(_e14, count) * count) + _e17];
            all_1 = metal::max(_e11, _e20);
        }
    }
    float _e25 = all_1;
    return _e25;
}

metal::uint2 hull(
    uint tile_2,
    constant Parameters& p,
    thread Sequence& sequence
) {
    bool local_27 = {};
    Row _e2 = row_of(tile_2, 0u, p);
    uint _e7 = p.mask;
    int first_3 = (_e7 == TREE) ? 0 : static_cast<int>(_e2.query);
    uint _e14 = p.height;
    Row _e17 = row_of(tile_2, _e14 - 1u, p);
    int _e22 = sequence.queries;
    int last_1 = metal::min(static_cast<int>(_e17.query), as_type<int>(as_type<uint>(_e22) - as_type<uint>(1)));
    metal::int2 _e26 = keys_seen(first_3, last_1, p, sequence);
    int _e31 = sequence.first;
    if (first_3 <= last_1) {
        local_27 = _e26.x < _e26.y;
    } else {
        local_27 = false;
    }
    bool _e42 = local_27;
    return _e42 ? static_cast<metal::uint2>(as_type<metal::int2>(as_type<metal::uint2>(_e26) + as_type<metal::uint2>(metal::int2(_e31)))) : metal::uint2(0u);
}

Place place_in(
    uint block_1,
    constant type_5& arrays,
    constant Parameters& p,
    device type_10 const& page_table_words,
    thread Sequence& sequence,
    thread uint& index_1,
    thread metal::uint2& span,
    threadgroup metal::atomic_uint& lost_page,
    constant _mslBufferSizes& _buffer_sizes
) {
    bool local_28 = {};
    bool local_29 = {};
    uint _e2 = index_1;
    uint position = block_1 + naga_div(_e2, LOADERS);
    uint _e7 = index_1;
    if (!((_e7 >= 128u))) {
        uint _e15 = span.x;
        local_28 = position < _e15;
    } else {
        local_28 = true;
    }
    bool _e18 = local_28;
    if (!(_e18)) {
        uint _e24 = span.y;
        local_29 = position >= _e24;
    } else {
        local_29 = true;
    }
    bool _e27 = local_29;
    if (_e27) {
        return Place {0u, 0u, false};
    }
    if (true) {
        uint _e35 = sequence.index;
        int _e38 = sequence.first;
        return Place {_e35, position - static_cast<uint>(_e38), true};
    }
    int _e46 = sequence.first;
    Place _e48 = place_of(as_type<int>(as_type<uint>(static_cast<int>(position)) - as_type<uint>(_e46)), arrays, p, page_table_words, sequence, _buffer_sizes);
    if (!(_e48.found)) {
        metal::atomic_store_explicit(&lost_page, 1u, metal::memory_order_relaxed);
    }
    return _e48;
}

uint after(
    uint block_2
) {
    return (block_2 + BLOCK) + ((naga_mod(block_2 + BLOCK, RUN) == 0u) ? 8064u : 0u);
}

bool sees_all(
    uint block_3,
    thread Sequence& sequence,
    thread Sight& sight_2
) {
    int _e4 = sequence.first;
    int key_2 = as_type<int>(as_type<uint>(static_cast<int>(block_3)) - as_type<uint>(_e4));
    int _e8 = sight_2.start;
    int _e14 = sight_2.end;
    return (key_2 >= _e8) & (as_type<int>(as_type<uint>(key_2) + as_type<uint>(32)) <= _e14);
}

uint own_key(
    uint i_6,
    thread uint& part
) {
    uint _e2 = part;
    return (_e2 * OWN) + i_6;
}

void mask_scores(
    uint block_4,
    constant type_5& arrays,
    constant Parameters& p,
    thread Sequence& sequence,
    device type_10 const& mask_words,
    thread uint& part,
    thread Sight& sight_2,
    thread type_16& scores,
    thread uint& hidden,
    constant _mslBufferSizes& _buffer_sizes
) {
    bool local_30 = {};
    hidden = 0u;
    if (true) {
        bool _e6 = sees_all(block_4, sequence, sight_2);
        local_30 = !(_e6);
    } else {
        local_30 = true;
    }
    bool _e9 = local_30;
    if (_e9) {
        {
            Sight _e11 = sight_2;
            uint _e13 = own_key(0u, part);
            int _e18 = sequence.first;
            float _e22 = scores.inner[0];
            Score _e23 = score_of(_e11, as_type<int>(as_type<uint>(static_cast<int>(block_4 + _e13)) - as_type<uint>(_e18)), _e22, arrays, p, sequence, mask_words, _buffer_sizes);
            scores.inner[0] = _e23.value;
            uint _e28 = hidden;
            hidden = _e28 | (static_cast<uint>(!(_e23.seen)) << 0u);
        }
        {
            Sight _e36 = sight_2;
            uint _e38 = own_key(1u, part);
            int _e43 = sequence.first;
            float _e47 = scores.inner[1];
            Score _e48 = score_of(_e36, as_type<int>(as_type<uint>(static_cast<int>(block_4 + _e38)) - as_type<uint>(_e43)), _e47, arrays, p, sequence, mask_words, _buffer_sizes);
            scores.inner[1] = _e48.value;
            uint _e53 = hidden;
            hidden = _e53 | (static_cast<uint>(!(_e48.seen)) << 1u);
        }
        {
            Sight _e61 = sight_2;
            uint _e63 = own_key(2u, part);
            int _e68 = sequence.first;
            float _e72 = scores.inner[2];
            Score _e73 = score_of(_e61, as_type<int>(as_type<uint>(static_cast<int>(block_4 + _e63)) - as_type<uint>(_e68)), _e72, arrays, p, sequence, mask_words, _buffer_sizes);
            scores.inner[2] = _e73.value;
            uint _e78 = hidden;
            hidden = _e78 | (static_cast<uint>(!(_e73.seen)) << 2u);
        }
        {
            Sight _e86 = sight_2;
            uint _e88 = own_key(3u, part);
            int _e93 = sequence.first;
            float _e97 = scores.inner[3];
            Score _e98 = score_of(_e86, as_type<int>(as_type<uint>(static_cast<int>(block_4 + _e88)) - as_type<uint>(_e93)), _e97, arrays, p, sequence, mask_words, _buffer_sizes);
            scores.inner[3] = _e98.value;
            uint _e103 = hidden;
            hidden = _e103 | (static_cast<uint>(!(_e98.seen)) << 3u);
        }
        {
            Sight _e111 = sight_2;
            uint _e113 = own_key(4u, part);
            int _e118 = sequence.first;
            float _e122 = scores.inner[4];
            Score _e123 = score_of(_e111, as_type<int>(as_type<uint>(static_cast<int>(block_4 + _e113)) - as_type<uint>(_e118)), _e122, arrays, p, sequence, mask_words, _buffer_sizes);
            scores.inner[4] = _e123.value;
            uint _e128 = hidden;
            hidden = _e128 | (static_cast<uint>(!(_e123.seen)) << 4u);
        }
        {
            Sight _e136 = sight_2;
            uint _e138 = own_key(5u, part);
            int _e143 = sequence.first;
            float _e147 = scores.inner[5];
            Score _e148 = score_of(_e136, as_type<int>(as_type<uint>(static_cast<int>(block_4 + _e138)) - as_type<uint>(_e143)), _e147, arrays, p, sequence, mask_words, _buffer_sizes);
            scores.inner[5] = _e148.value;
            uint _e153 = hidden;
            hidden = _e153 | (static_cast<uint>(!(_e148.seen)) << 5u);
        }
        {
            Sight _e161 = sight_2;
            uint _e163 = own_key(6u, part);
            int _e168 = sequence.first;
            float _e172 = scores.inner[6];
            Score _e173 = score_of(_e161, as_type<int>(as_type<uint>(static_cast<int>(block_4 + _e163)) - as_type<uint>(_e168)), _e172, arrays, p, sequence, mask_words, _buffer_sizes);
            scores.inner[6] = _e173.value;
            uint _e178 = hidden;
            hidden = _e178 | (static_cast<uint>(!(_e173.seen)) << 6u);
        }
        {
            Sight _e186 = sight_2;
            uint _e188 = own_key(7u, part);
            int _e193 = sequence.first;
            float _e197 = scores.inner[7];
            Score _e198 = score_of(_e186, as_type<int>(as_type<uint>(static_cast<int>(block_4 + _e188)) - as_type<uint>(_e193)), _e197, arrays, p, sequence, mask_words, _buffer_sizes);
            scores.inner[7] = _e198.value;
            uint _e203 = hidden;
            hidden = _e203 | (static_cast<uint>(!(_e198.seen)) << 7u);
            return;
        }
    } else {
        return;
    }
}

float own_peak(
    thread type_16& scores
) {
    float peak = LOWEST;
    {
        float _e2 = peak;
        float _e5 = scores.inner[0];
        peak = metal::max(_e2, _e5);
    }
    {
        float _e7 = peak;
        float _e10 = scores.inner[1];
        peak = metal::max(_e7, _e10);
    }
    {
        float _e12 = peak;
        float _e15 = scores.inner[2];
        peak = metal::max(_e12, _e15);
    }
    {
        float _e17 = peak;
        float _e20 = scores.inner[3];
        peak = metal::max(_e17, _e20);
    }
    {
        float _e22 = peak;
        float _e25 = scores.inner[4];
        peak = metal::max(_e22, _e25);
    }
    {
        float _e27 = peak;
        float _e30 = scores.inner[5];
        peak = metal::max(_e27, _e30);
    }
    {
        float _e32 = peak;
        float _e35 = scores.inner[6];
        peak = metal::max(_e32, _e35);
    }
    {
        float _e37 = peak;
        float _e40 = scores.inner[7];
        peak = metal::max(_e37, _e40);
    }
    float _e42 = peak;
    return _e42;
}

float raise_top(
    float peak_1,
    thread float& top_1
) {
    float _e2 = top_1;
    float _e4 = top_1;
    float _e6 = share(_e2, metal::max(_e4, peak_1));
    float _e9 = top_1;
    top_1 = metal::max(_e9, peak_1);
    return _e6;
}

float weigh(
    constant Parameters& p,
    thread type_16& scores,
    thread type_16& shares,
    thread uint& hidden,
    thread float& top_1
) {
    bool local_31 = {};
    float own_1 = 0.0;
    if (false) {
        uint _e5 = p.mask;
        local_31 = _e5 == ADDITIVE;
    } else {
        local_31 = false;
    }
    bool _e9 = local_31;
    if (_e9) {
        {
            float _e14 = scores.inner[0];
            float _e16 = top_1;
            float _e17 = share(_e14, _e16);
            float _e22 = scores.inner[0];
            uint _e23 = magnitude(_e22);
            float _e27 = from_bits((_e23 >= INFINITY_) ? NAN_ : as_type<uint>(_e17));
            shares.inner[0] = _e27;
        }
        {
            float _e32 = scores.inner[1];
            float _e34 = top_1;
            float _e35 = share(_e32, _e34);
            float _e40 = scores.inner[1];
            uint _e41 = magnitude(_e40);
            float _e45 = from_bits((_e41 >= INFINITY_) ? NAN_ : as_type<uint>(_e35));
            shares.inner[1] = _e45;
        }
        {
            float _e50 = scores.inner[2];
            float _e52 = top_1;
            float _e53 = share(_e50, _e52);
            float _e58 = scores.inner[2];
            uint _e59 = magnitude(_e58);
            float _e63 = from_bits((_e59 >= INFINITY_) ? NAN_ : as_type<uint>(_e53));
            shares.inner[2] = _e63;
        }
        {
            float _e68 = scores.inner[3];
            float _e70 = top_1;
            float _e71 = share(_e68, _e70);
            float _e76 = scores.inner[3];
            uint _e77 = magnitude(_e76);
            float _e81 = from_bits((_e77 >= INFINITY_) ? NAN_ : as_type<uint>(_e71));
            shares.inner[3] = _e81;
        }
        {
            float _e86 = scores.inner[4];
            float _e88 = top_1;
            float _e89 = share(_e86, _e88);
            float _e94 = scores.inner[4];
            uint _e95 = magnitude(_e94);
            float _e99 = from_bits((_e95 >= INFINITY_) ? NAN_ : as_type<uint>(_e89));
            shares.inner[4] = _e99;
        }
        {
            float _e104 = scores.inner[5];
            float _e106 = top_1;
            float _e107 = share(_e104, _e106);
            float _e112 = scores.inner[5];
            uint _e113 = magnitude(_e112);
            float _e117 = from_bits((_e113 >= INFINITY_) ? NAN_ : as_type<uint>(_e107));
            shares.inner[5] = _e117;
        }
        {
            float _e122 = scores.inner[6];
            float _e124 = top_1;
            float _e125 = share(_e122, _e124);
            float _e130 = scores.inner[6];
            uint _e131 = magnitude(_e130);
            float _e135 = from_bits((_e131 >= INFINITY_) ? NAN_ : as_type<uint>(_e125));
            shares.inner[6] = _e135;
        }
        {
            float _e140 = scores.inner[7];
            float _e142 = top_1;
            float _e143 = share(_e140, _e142);
            float _e148 = scores.inner[7];
            uint _e149 = magnitude(_e148);
            float _e153 = from_bits((_e149 >= INFINITY_) ? NAN_ : as_type<uint>(_e143));
            shares.inner[7] = _e153;
        }
    } else {
        {
            float _e158 = scores.inner[0];
            float _e160 = top_1;
            shares.inner[0] = metal::exp2((_e158 - _e160) * LOG2_E);
        }
        {
            float _e169 = scores.inner[1];
            float _e171 = top_1;
            shares.inner[1] = metal::exp2((_e169 - _e171) * LOG2_E);
        }
        {
            float _e180 = scores.inner[2];
            float _e182 = top_1;
            shares.inner[2] = metal::exp2((_e180 - _e182) * LOG2_E);
        }
        {
            float _e191 = scores.inner[3];
            float _e193 = top_1;
            shares.inner[3] = metal::exp2((_e191 - _e193) * LOG2_E);
        }
        {
            float _e202 = scores.inner[4];
            float _e204 = top_1;
            shares.inner[4] = metal::exp2((_e202 - _e204) * LOG2_E);
        }
        {
            float _e213 = scores.inner[5];
            float _e215 = top_1;
            shares.inner[5] = metal::exp2((_e213 - _e215) * LOG2_E);
        }
        {
            float _e224 = scores.inner[6];
            float _e226 = top_1;
            shares.inner[6] = metal::exp2((_e224 - _e226) * LOG2_E);
        }
        {
            float _e235 = scores.inner[7];
            float _e237 = top_1;
            shares.inner[7] = metal::exp2((_e235 - _e237) * LOG2_E);
        }
    }
    uint _e243 = hidden;
    if (_e243 != 0u) {
        {
            float _e250 = shares.inner[0];
            uint _e252 = hidden;
            shares.inner[0] = (((_e252 >> 0u) & 1u) == 0u) ? _e250 : 0.0;
        }
        {
            float _e265 = shares.inner[1];
            uint _e267 = hidden;
            shares.inner[1] = (((_e267 >> 1u) & 1u) == 0u) ? _e265 : 0.0;
        }
        {
            float _e280 = shares.inner[2];
            uint _e282 = hidden;
            shares.inner[2] = (((_e282 >> 2u) & 1u) == 0u) ? _e280 : 0.0;
        }
        {
            float _e295 = shares.inner[3];
            uint _e297 = hidden;
            shares.inner[3] = (((_e297 >> 3u) & 1u) == 0u) ? _e295 : 0.0;
        }
        {
            float _e310 = shares.inner[4];
            uint _e312 = hidden;
            shares.inner[4] = (((_e312 >> 4u) & 1u) == 0u) ? _e310 : 0.0;
        }
        {
            float _e325 = shares.inner[5];
            uint _e327 = hidden;
            shares.inner[5] = (((_e327 >> 5u) & 1u) == 0u) ? _e325 : 0.0;
        }
        {
            float _e340 = shares.inner[6];
            uint _e342 = hidden;
            shares.inner[6] = (((_e342 >> 6u) & 1u) == 0u) ? _e340 : 0.0;
        }
        {
            float _e355 = shares.inner[7];
            uint _e357 = hidden;
            shares.inner[7] = (((_e357 >> 7u) & 1u) == 0u) ? _e355 : 0.0;
        }
    }
    {
        float _e368 = own_1;
        float _e371 = shares.inner[0];
        own_1 = _e368 + _e371;
    }
    {
        float _e373 = own_1;
        float _e376 = shares.inner[1];
        own_1 = _e373 + _e376;
    }
    {
        float _e378 = own_1;
        float _e381 = shares.inner[2];
        own_1 = _e378 + _e381;
    }
    {
        float _e383 = own_1;
        float _e386 = shares.inner[3];
        own_1 = _e383 + _e386;
    }
    {
        float _e388 = own_1;
        float _e391 = shares.inner[4];
        own_1 = _e388 + _e391;
    }
    {
        float _e393 = own_1;
        float _e396 = shares.inner[5];
        own_1 = _e393 + _e396;
    }
    {
        float _e398 = own_1;
        float _e401 = shares.inner[6];
        own_1 = _e398 + _e401;
    }
    {
        float _e403 = own_1;
        float _e406 = shares.inner[7];
        own_1 = _e403 + _e406;
    }
    float _e408 = own_1;
    return _e408;
}

uint own_column(
    uint i_7,
    thread uint& index_1
) {
    uint _e4 = index_1;
    return 8u * ((i_7 * LOADERS) + naga_mod(_e4, LOADERS));
}

void request(
    uint block_5,
    constant type_5& arrays,
    constant Parameters& p,
    device type_10 const& page_table_words,
    thread Sequence& sequence,
    thread Row& row_1,
    device type_14 const& pieces_0_,
    device type_14 const& pieces_1_,
    thread uint& index_1,
    thread metal::uint2& span,
    threadgroup metal::atomic_uint& lost_page,
    thread Place& place_4,
    thread type_18& requested_0_,
    thread type_18& requested_1_,
    constant _mslBufferSizes& _buffer_sizes
) {
    Place _e2 = place_in(block_5, arrays, p, page_table_words, sequence, index_1, span, lost_page, _buffer_sizes);
    place_4 = _e2;
    {
        Place _e6 = place_4;
        uint _e8 = own_column(0u, index_1);
        Eight _e9 = eight_0_(_e6, _e8, arrays, p, row_1, pieces_0_, _buffer_sizes);
        requested_0_.inner[0] = _e9;
    }
    {
        Place _e13 = place_4;
        uint _e15 = own_column(1u, index_1);
        Eight _e16 = eight_0_(_e13, _e15, arrays, p, row_1, pieces_0_, _buffer_sizes);
        requested_0_.inner[1] = _e16;
    }
    {
        Place _e20 = place_4;
        uint _e22 = own_column(2u, index_1);
        Eight _e23 = eight_0_(_e20, _e22, arrays, p, row_1, pieces_0_, _buffer_sizes);
        requested_0_.inner[2] = _e23;
    }
    {
        Place _e27 = place_4;
        uint _e29 = own_column(3u, index_1);
        Eight _e30 = eight_0_(_e27, _e29, arrays, p, row_1, pieces_0_, _buffer_sizes);
        requested_0_.inner[3] = _e30;
    }
    {
        Place _e34 = place_4;
        uint _e36 = own_column(0u, index_1);
        Eight _e37 = eight_1_(_e34, _e36, arrays, p, row_1, pieces_1_, _buffer_sizes);
        requested_1_.inner[0] = _e37;
    }
    {
        Place _e41 = place_4;
        uint _e43 = own_column(1u, index_1);
        Eight _e44 = eight_1_(_e41, _e43, arrays, p, row_1, pieces_1_, _buffer_sizes);
        requested_1_.inner[1] = _e44;
    }
    {
        Place _e48 = place_4;
        uint _e50 = own_column(2u, index_1);
        Eight _e51 = eight_1_(_e48, _e50, arrays, p, row_1, pieces_1_, _buffer_sizes);
        requested_1_.inner[2] = _e51;
    }
    {
        Place _e55 = place_4;
        uint _e57 = own_column(3u, index_1);
        Eight _e58 = eight_1_(_e55, _e57, arrays, p, row_1, pieces_1_, _buffer_sizes);
        requested_1_.inner[3] = _e58;
        return;
    }
}

float largest_of(
    metal::float2x4 eight_8
) {
    metal::float4 four = metal::max(metal::abs(eight_8[0]), metal::abs(eight_8[1]));
    return metal::max(metal::max(four.x, four.y), metal::max(four.z, four.w));
}

metal::uint4 halves_of(
    metal::float2x4 eight_9
) {
    return metal::uint4(as_type<metal::uint2>(static_cast<metal::half4>(eight_9[0])), as_type<metal::uint2>(static_cast<metal::half4>(eight_9[1])));
}

void put_eight(
    uint at_25,
    metal::uint4 words,
    threadgroup type_19& cells
) {
    cells.inner[(CELLS * at_25) + 0u] = as_type<metal::half2>(words.x).x;
    cells.inner[((CELLS * at_25) + 0u) + 1u] = as_type<metal::half2>(words.x).y;
    cells.inner[(CELLS * at_25) + 2u] = as_type<metal::half2>(words.y).x;
    cells.inner[((CELLS * at_25) + 2u) + 1u] = as_type<metal::half2>(words.y).y;
    cells.inner[(CELLS * at_25) + 4u] = as_type<metal::half2>(words.z).x;
    cells.inner[((CELLS * at_25) + 4u) + 1u] = as_type<metal::half2>(words.z).y;
    cells.inner[(CELLS * at_25) + 6u] = as_type<metal::half2>(words.w).x;
    cells.inner[((CELLS * at_25) + 6u) + 1u] = as_type<metal::half2>(words.w).y;
    return;
}

metal::simdgroup_half8x8 NagaCooperativeLoad(const threadgroup half* ptr, int stride, bool is_row_major) {
    metal::simdgroup_half8x8 m;
    simdgroup_load(m, ptr, stride, 0, is_row_major);
    return m;
}

Left left_at(
    uint at_26,
    uint pitch,
    threadgroup type_19& cells
) {
    uint cell = CELLS * at_26;
    return NagaCooperativeLoad(&cells.inner[cell], CELLS * pitch, false);
}

metal::simdgroup_float8x8 NagaCooperativeLoad(const device float* ptr, int stride, bool is_row_major) {
    metal::simdgroup_float8x8 m;
    simdgroup_load(m, ptr, stride, 0, is_row_major);
    return m;
}

Sums no_sums(
    device type_23 const& zeros,
    constant _mslBufferSizes& _buffer_sizes
) {
    return NagaCooperativeLoad(&zeros[0], SIDE, false);
}

void begin(
    Thread thread_3,
    uint block_6,
    constant type_5& arrays,
    constant Parameters& p,
    device type_10 const& page_table_words,
    thread Sequence& sequence,
    thread Row& row_1,
    device type_10 const& q_words,
    device type_14 const& pieces_0_,
    device type_14 const& pieces_1_,
    thread uint& index_1,
    thread uint& in_tile_2,
    thread uint& part,
    thread metal::uint2& span,
    threadgroup metal::atomic_uint& lost_page,
    threadgroup type_17& exchanged,
    thread Place& place_4,
    thread type_18& requested_0_,
    thread type_18& requested_1_,
    thread uint& strip,
    thread uint& first_column,
    thread bool& multiplies,
    thread uint& first_block,
    threadgroup metal::atomic_uint& unusual_at,
    threadgroup metal::atomic_uint& doubted_at,
    thread float& query_size,
    threadgroup type_19& cells,
    thread type_21& queries,
    thread type_22& totals,
    device type_23 const& zeros,
    constant _mslBufferSizes& _buffer_sizes
) {
    bool local_32 = {};
    bool local_33 = {};
    type_18 eights = {};
    float most = 0.0;
    type_24 halves = {};
    uint turn_1 = 0u;
    request(block_6, arrays, p, page_table_words, sequence, row_1, pieces_0_, pieces_1_, index_1, span, lost_page, place_4, requested_0_, requested_1_, _buffer_sizes);
    strip = naga_div(naga_mod(thread_3.subgroup, TEAMS), SHARERS) * SIDE;
    first_column = (naga_mod(thread_3.subgroup, SHARERS) * TILES) * SIDE;
    if (false) {
        local_32 = true;
    } else {
        local_32 = false;
    }
    bool _e24 = local_32;
    if (!(_e24)) {
        uint _e29 = strip;
        uint _e32 = p.height;
        local_33 = _e29 < _e32;
    } else {
        local_33 = true;
    }
    bool _e35 = local_33;
    multiplies = _e35;
    first_block = block_6;
    uint _e38 = index_1;
    if (_e38 == 0u) {
        metal::atomic_store_explicit(&unusual_at, 0u, metal::memory_order_relaxed);
        metal::atomic_store_explicit(&doubted_at, 0u, metal::memory_order_relaxed);
    }
    {
        uint _e49 = part;
        Eight _e53 = queries_at(8u * (0u + _e49), arrays, p, row_1, q_words, _buffer_sizes);
        eights.inner[0] = _e53;
    }
    {
        uint _e57 = part;
        Eight _e61 = queries_at(8u * (4u + _e57), arrays, p, row_1, q_words, _buffer_sizes);
        eights.inner[1] = _e61;
    }
    {
        uint _e65 = part;
        Eight _e69 = queries_at(8u * (8u + _e65), arrays, p, row_1, q_words, _buffer_sizes);
        eights.inner[2] = _e69;
    }
    {
        uint _e73 = part;
        Eight _e77 = queries_at(8u * (12u + _e73), arrays, p, row_1, q_words, _buffer_sizes);
        eights.inner[3] = _e77;
    }
    {
        float _e80 = most;
        Eight _e82 = eights.inner[0];
        metal::float2x4 _e83 = floats_of(_e82);
        float _e84 = largest_of(_e83);
        most = metal::max(_e80, _e84);
    }
    {
        float _e86 = most;
        Eight _e88 = eights.inner[1];
        metal::float2x4 _e89 = floats_of(_e88);
        float _e90 = largest_of(_e89);
        most = metal::max(_e86, _e90);
    }
    {
        float _e92 = most;
        Eight _e94 = eights.inner[2];
        metal::float2x4 _e95 = floats_of(_e94);
        float _e96 = largest_of(_e95);
        most = metal::max(_e92, _e96);
    }
    {
        float _e98 = most;
        Eight _e100 = eights.inner[3];
        metal::float2x4 _e101 = floats_of(_e100);
        float _e102 = largest_of(_e101);
        most = metal::max(_e98, _e102);
    }
    float _e105 = most;
    float _e106 = largest_among(PARTS, _e105, index_1, exchanged);
    int _e108 = shift_for_f16_(as_type<uint>(_e106));
    float _e111 = power_of_two(naga_neg(_e108));
    float _e114 = p.scale;
    query_size = _e111 * _e114;
    {
        Eight _e119 = eights.inner[0];
        metal::float2x4 _e120 = floats_of(_e119);
        float _e121 = power_of_two(_e108);
        metal::uint4 _e123 = halves_of(_e120 * _e121);
        halves.inner[0] = _e123;
    }
    {
        Eight _e126 = eights.inner[1];
        metal::float2x4 _e127 = floats_of(_e126);
        float _e128 = power_of_two(_e108);
        metal::uint4 _e130 = halves_of(_e127 * _e128);
        halves.inner[1] = _e130;
    }
    {
        Eight _e133 = eights.inner[2];
        metal::float2x4 _e134 = floats_of(_e133);
        float _e135 = power_of_two(_e108);
        metal::uint4 _e137 = halves_of(_e134 * _e135);
        halves.inner[2] = _e137;
    }
    {
        Eight _e140 = eights.inner[3];
        metal::float2x4 _e141 = floats_of(_e140);
        float _e142 = power_of_two(_e108);
        metal::uint4 _e144 = halves_of(_e141 * _e142);
        halves.inner[3] = _e144;
    }
    bool loop_init_4 = true;
    while(true) {
        if (!loop_init_4) {
            uint _e411 = turn_1;
            turn_1 = _e411 + 1u;
        }
        loop_init_4 = false;
        uint _e147 = turn_1;
        uint _e152 = p.height;
        if ((_e147 * BLOCK) < _e152) {
        } else {
            break;
        }
        {
            uint _e155 = in_tile_2;
            uint _e158 = turn_1;
            if (naga_div(_e155, BLOCK) == _e158) {
                {
                    uint _e161 = in_tile_2;
                    uint _e169 = part;
                    metal::uint4 _e172 = halves.inner[0];
                    put_eight(((naga_mod(_e161, BLOCK) * PITCH_0_) + 0u) + _e169, _e172, cells);
                }
                {
                    uint _e174 = in_tile_2;
                    uint _e182 = part;
                    metal::uint4 _e185 = halves.inner[1];
                    put_eight(((naga_mod(_e174, BLOCK) * PITCH_0_) + 4u) + _e182, _e185, cells);
                }
                {
                    uint _e187 = in_tile_2;
                    uint _e195 = part;
                    metal::uint4 _e198 = halves.inner[2];
                    put_eight(((naga_mod(_e187, BLOCK) * PITCH_0_) + 8u) + _e195, _e198, cells);
                }
                {
                    uint _e200 = in_tile_2;
                    uint _e208 = part;
                    metal::uint4 _e211 = halves.inner[3];
                    put_eight(((naga_mod(_e200, BLOCK) * PITCH_0_) + 12u) + _e208, _e211, cells);
                }
            }
            metal::threadgroup_barrier(metal::mem_flags::mem_threadgroup);
            uint _e213 = strip;
            uint _e216 = turn_1;
            if (naga_div(_e213, BLOCK) == _e216) {
                {
                    uint _e221 = strip;
                    Left _e229 = left_at((naga_mod(_e221, BLOCK) * PITCH_0_) + 0u, PITCH_0_, cells);
                    queries.inner[0] = _e229;
                }
                {
                    uint _e233 = strip;
                    Left _e241 = left_at((naga_mod(_e233, BLOCK) * PITCH_0_) + 1u, PITCH_0_, cells);
                    queries.inner[1] = _e241;
                }
                {
                    uint _e245 = strip;
                    Left _e253 = left_at((naga_mod(_e245, BLOCK) * PITCH_0_) + 2u, PITCH_0_, cells);
                    queries.inner[2] = _e253;
                }
                {
                    uint _e257 = strip;
                    Left _e265 = left_at((naga_mod(_e257, BLOCK) * PITCH_0_) + 3u, PITCH_0_, cells);
                    queries.inner[3] = _e265;
                }
                {
                    uint _e269 = strip;
                    Left _e277 = left_at((naga_mod(_e269, BLOCK) * PITCH_0_) + 4u, PITCH_0_, cells);
                    queries.inner[4] = _e277;
                }
                {
                    uint _e281 = strip;
                    Left _e289 = left_at((naga_mod(_e281, BLOCK) * PITCH_0_) + 5u, PITCH_0_, cells);
                    queries.inner[5] = _e289;
                }
                {
                    uint _e293 = strip;
                    Left _e301 = left_at((naga_mod(_e293, BLOCK) * PITCH_0_) + 6u, PITCH_0_, cells);
                    queries.inner[6] = _e301;
                }
                {
                    uint _e305 = strip;
                    Left _e313 = left_at((naga_mod(_e305, BLOCK) * PITCH_0_) + 7u, PITCH_0_, cells);
                    queries.inner[7] = _e313;
                }
                {
                    uint _e317 = strip;
                    Left _e325 = left_at((naga_mod(_e317, BLOCK) * PITCH_0_) + 8u, PITCH_0_, cells);
                    queries.inner[8] = _e325;
                }
                {
                    uint _e329 = strip;
                    Left _e337 = left_at((naga_mod(_e329, BLOCK) * PITCH_0_) + 9u, PITCH_0_, cells);
                    queries.inner[9] = _e337;
                }
                {
                    uint _e341 = strip;
                    Left _e349 = left_at((naga_mod(_e341, BLOCK) * PITCH_0_) + 10u, PITCH_0_, cells);
                    queries.inner[10] = _e349;
                }
                {
                    uint _e353 = strip;
                    Left _e361 = left_at((naga_mod(_e353, BLOCK) * PITCH_0_) + 11u, PITCH_0_, cells);
                    queries.inner[11] = _e361;
                }
                {
                    uint _e365 = strip;
                    Left _e373 = left_at((naga_mod(_e365, BLOCK) * PITCH_0_) + 12u, PITCH_0_, cells);
                    queries.inner[12] = _e373;
                }
                {
                    uint _e377 = strip;
                    Left _e385 = left_at((naga_mod(_e377, BLOCK) * PITCH_0_) + 13u, PITCH_0_, cells);
                    queries.inner[13] = _e385;
                }
                {
                    uint _e389 = strip;
                    Left _e397 = left_at((naga_mod(_e389, BLOCK) * PITCH_0_) + 14u, PITCH_0_, cells);
                    queries.inner[14] = _e397;
                }
                {
                    uint _e401 = strip;
                    Left _e409 = left_at((naga_mod(_e401, BLOCK) * PITCH_0_) + 15u, PITCH_0_, cells);
                    queries.inner[15] = _e409;
                }
            }
            metal::threadgroup_barrier(metal::mem_flags::mem_threadgroup);
        }
    }
    {
        {
            Sums _e415 = no_sums(zeros, _buffer_sizes);
            totals.inner[0] = _e415;
        }
        {
            Sums _e418 = no_sums(zeros, _buffer_sizes);
            totals.inner[1] = _e418;
        }
    }
    {
        {
            Sums _e421 = no_sums(zeros, _buffer_sizes);
            totals.inner[2] = _e421;
        }
        {
            Sums _e424 = no_sums(zeros, _buffer_sizes);
            totals.inner[3] = _e424;
        }
    }
    {
        {
            Sums _e427 = no_sums(zeros, _buffer_sizes);
            totals.inner[4] = _e427;
        }
        {
            Sums _e430 = no_sums(zeros, _buffer_sizes);
            totals.inner[5] = _e430;
        }
    }
    {
        {
            Sums _e433 = no_sums(zeros, _buffer_sizes);
            totals.inner[6] = _e433;
        }
        {
            Sums _e436 = no_sums(zeros, _buffer_sizes);
            totals.inner[7] = _e436;
            return;
        }
    }
}

float narrow_0_(
    int shift_1,
    thread type_18& requested_0_,
    thread type_24& narrowed_0_
) {
    float most_1 = 0.0;
    {
        Eight _e5 = requested_0_.inner[0];
        metal::float2x4 _e6 = widened(_e5);
        float _e7 = most_1;
        float _e8 = largest_of(_e6);
        most_1 = metal::max(_e7, _e8);
        float _e12 = power_of_two(shift_1);
        metal::uint4 _e14 = halves_of(_e6 * _e12);
        narrowed_0_.inner[0] = _e14;
    }
    {
        Eight _e17 = requested_0_.inner[1];
        metal::float2x4 _e18 = widened(_e17);
        float _e19 = most_1;
        float _e20 = largest_of(_e18);
        most_1 = metal::max(_e19, _e20);
        float _e24 = power_of_two(shift_1);
        metal::uint4 _e26 = halves_of(_e18 * _e24);
        narrowed_0_.inner[1] = _e26;
    }
    {
        Eight _e29 = requested_0_.inner[2];
        metal::float2x4 _e30 = widened(_e29);
        float _e31 = most_1;
        float _e32 = largest_of(_e30);
        most_1 = metal::max(_e31, _e32);
        float _e36 = power_of_two(shift_1);
        metal::uint4 _e38 = halves_of(_e30 * _e36);
        narrowed_0_.inner[2] = _e38;
    }
    {
        Eight _e41 = requested_0_.inner[3];
        metal::float2x4 _e42 = widened(_e41);
        float _e43 = most_1;
        float _e44 = largest_of(_e42);
        most_1 = metal::max(_e43, _e44);
        float _e48 = power_of_two(shift_1);
        metal::uint4 _e50 = halves_of(_e42 * _e48);
        narrowed_0_.inner[3] = _e50;
    }
    float _e51 = most_1;
    return _e51;
}

float narrow_1_(
    int shift_2,
    thread type_18& requested_1_,
    thread type_24& narrowed_1_
) {
    float most_2 = 0.0;
    {
        Eight _e5 = requested_1_.inner[0];
        metal::float2x4 _e6 = widened(_e5);
        float _e7 = most_2;
        float _e8 = largest_of(_e6);
        most_2 = metal::max(_e7, _e8);
        float _e12 = power_of_two(shift_2);
        metal::uint4 _e14 = halves_of(_e6 * _e12);
        narrowed_1_.inner[0] = _e14;
    }
    {
        Eight _e17 = requested_1_.inner[1];
        metal::float2x4 _e18 = widened(_e17);
        float _e19 = most_2;
        float _e20 = largest_of(_e18);
        most_2 = metal::max(_e19, _e20);
        float _e24 = power_of_two(shift_2);
        metal::uint4 _e26 = halves_of(_e18 * _e24);
        narrowed_1_.inner[1] = _e26;
    }
    {
        Eight _e29 = requested_1_.inner[2];
        metal::float2x4 _e30 = widened(_e29);
        float _e31 = most_2;
        float _e32 = largest_of(_e30);
        most_2 = metal::max(_e31, _e32);
        float _e36 = power_of_two(shift_2);
        metal::uint4 _e38 = halves_of(_e30 * _e36);
        narrowed_1_.inner[2] = _e38;
    }
    {
        Eight _e41 = requested_1_.inner[3];
        metal::float2x4 _e42 = widened(_e41);
        float _e43 = most_2;
        float _e44 = largest_of(_e42);
        most_2 = metal::max(_e43, _e44);
        float _e48 = power_of_two(shift_2);
        metal::uint4 _e50 = halves_of(_e42 * _e48);
        narrowed_1_.inner[3] = _e50;
    }
    float _e51 = most_2;
    return _e51;
}

metal::bool2 are_usual(
    metal::float2 largest_1
) {
    return (largest_1 >= metal::float2(0.00390625)) & (largest_1 < USUAL_LIMITS);
}

void put_0_(
    thread uint& index_1,
    threadgroup type_19& cells,
    thread type_24& narrowed_0_
) {
    bool local_34 = {};
    bool local_35 = {};
    bool local_36 = {};
    bool local_37 = {};
    {
        uint _e2 = index_1;
        uint eighth = 0u + naga_mod(_e2, LOADERS);
        uint _e7 = index_1;
        if (_e7 < 128u) {
            local_34 = eighth < 16u;
        } else {
            local_34 = false;
        }
        bool _e15 = local_34;
        if (_e15) {
            uint _e18 = index_1;
            metal::uint4 _e27 = narrowed_0_.inner[0];
            put_eight((0u + (naga_div(_e18, LOADERS) * PITCH_0_)) + eighth, _e27, cells);
        }
    }
    {
        uint _e30 = index_1;
        uint eighth_1 = 4u + naga_mod(_e30, LOADERS);
        uint _e35 = index_1;
        if (_e35 < 128u) {
            local_35 = eighth_1 < 16u;
        } else {
            local_35 = false;
        }
        bool _e43 = local_35;
        if (_e43) {
            uint _e46 = index_1;
            metal::uint4 _e55 = narrowed_0_.inner[1];
            put_eight((0u + (naga_div(_e46, LOADERS) * PITCH_0_)) + eighth_1, _e55, cells);
        }
    }
    {
        uint _e58 = index_1;
        uint eighth_2 = 8u + naga_mod(_e58, LOADERS);
        uint _e63 = index_1;
        if (_e63 < 128u) {
            local_36 = eighth_2 < 16u;
        } else {
            local_36 = false;
        }
        bool _e71 = local_36;
        if (_e71) {
            uint _e74 = index_1;
            metal::uint4 _e83 = narrowed_0_.inner[2];
            put_eight((0u + (naga_div(_e74, LOADERS) * PITCH_0_)) + eighth_2, _e83, cells);
        }
    }
    {
        uint _e86 = index_1;
        uint eighth_3 = 12u + naga_mod(_e86, LOADERS);
        uint _e91 = index_1;
        if (_e91 < 128u) {
            local_37 = eighth_3 < 16u;
        } else {
            local_37 = false;
        }
        bool _e99 = local_37;
        if (_e99) {
            uint _e102 = index_1;
            metal::uint4 _e111 = narrowed_0_.inner[3];
            put_eight((0u + (naga_div(_e102, LOADERS) * PITCH_0_)) + eighth_3, _e111, cells);
            return;
        } else {
            return;
        }
    }
}

metal::float2 sizes_of(
    metal::int2 shifts
) {
    float _e3 = power_of_two(naga_neg(shifts.x));
    float _e7 = power_of_two(as_type<int>(as_type<uint>(12) - as_type<uint>(shifts.y)));
    return metal::float2(_e3, _e7);
}

bool put_keys(
    uint end,
    constant type_5& arrays,
    constant Parameters& p,
    thread Row& row_1,
    device type_10 const& elements_0_words,
    device type_10 const& elements_1_words,
    thread uint& index_1,
    threadgroup type_17& exchanged,
    thread Place& place_4,
    thread type_18& requested_0_,
    thread type_18& requested_1_,
    threadgroup metal::atomic_uint& unusual_at,
    threadgroup type_19& cells,
    thread type_24& narrowed_0_,
    thread type_24& narrowed_1_,
    threadgroup type_27& sizes,
    constant _mslBufferSizes& _buffer_sizes
) {
    metal::float2 most_3 = metal::float2(0.0);
    bool _e1 = must_gather(p);
    if (_e1) {
        {
            Place _e5 = place_4;
            uint _e7 = own_column(0u, index_1);
            Eight _e8 = gathered_0_(_e5, _e7, arrays, p, row_1, elements_0_words, _buffer_sizes);
            requested_0_.inner[0] = _e8;
        }
        {
            Place _e12 = place_4;
            uint _e14 = own_column(1u, index_1);
            Eight _e15 = gathered_0_(_e12, _e14, arrays, p, row_1, elements_0_words, _buffer_sizes);
            requested_0_.inner[1] = _e15;
        }
        {
            Place _e19 = place_4;
            uint _e21 = own_column(2u, index_1);
            Eight _e22 = gathered_0_(_e19, _e21, arrays, p, row_1, elements_0_words, _buffer_sizes);
            requested_0_.inner[2] = _e22;
        }
        {
            Place _e26 = place_4;
            uint _e28 = own_column(3u, index_1);
            Eight _e29 = gathered_0_(_e26, _e28, arrays, p, row_1, elements_0_words, _buffer_sizes);
            requested_0_.inner[3] = _e29;
        }
        {
            Place _e33 = place_4;
            uint _e35 = own_column(0u, index_1);
            Eight _e36 = gathered_1_(_e33, _e35, arrays, p, row_1, elements_1_words, _buffer_sizes);
            requested_1_.inner[0] = _e36;
        }
        {
            Place _e40 = place_4;
            uint _e42 = own_column(1u, index_1);
            Eight _e43 = gathered_1_(_e40, _e42, arrays, p, row_1, elements_1_words, _buffer_sizes);
            requested_1_.inner[1] = _e43;
        }
        {
            Place _e47 = place_4;
            uint _e49 = own_column(2u, index_1);
            Eight _e50 = gathered_1_(_e47, _e49, arrays, p, row_1, elements_1_words, _buffer_sizes);
            requested_1_.inner[2] = _e50;
        }
        {
            Place _e54 = place_4;
            uint _e56 = own_column(3u, index_1);
            Eight _e57 = gathered_1_(_e54, _e56, arrays, p, row_1, elements_1_words, _buffer_sizes);
            requested_1_.inner[3] = _e57;
        }
    }
    uint _e62 = index_1;
    if (_e62 < 128u) {
        float _e66 = narrow_0_(5, requested_0_, narrowed_0_);
        float _e68 = narrow_1_(9, requested_1_, narrowed_1_);
        most_3 = metal::float2(_e66, _e68);
        metal::float2 _e70 = most_3;
        metal::bool2 _e71 = are_usual(_e70);
        uint _e73 = own_column(0u, index_1);
        metal::uint2 _e77 = p.widths;
        metal::bool2 usual = _e71 | (metal::uint2(_e73) >= _e77);
        bool _e82 = place_4.found;
        if (_e82 & !(metal::all(usual))) {
            metal::atomic_store_explicit(&unusual_at, end, metal::memory_order_relaxed);
        }
        put_0_(index_1, cells, narrowed_0_);
    }
    metal::threadgroup_barrier(metal::mem_flags::mem_threadgroup);
    uint _e88 = metal::atomic_load_explicit(&unusual_at, metal::memory_order_relaxed);
    if (_e88 != end) {
        return false;
    }
    float _e93 = most_3.x;
    float _e94 = largest_among(LOADERS, _e93, index_1, exchanged);
    float _e97 = most_3.y;
    float _e98 = largest_among(LOADERS, _e97, index_1, exchanged);
    most_3 = metal::float2(_e94, _e98);
    uint _e101 = index_1;
    if (_e101 < 128u) {
        float _e105 = most_3.x;
        uint _e106 = magnitude(_e105);
        int _e107 = shift_for_f16_(_e106);
        float _e109 = most_3.y;
        uint _e110 = magnitude(_e109);
        int _e111 = shift_for_f16_(_e110);
        metal::float2 _e113 = most_3;
        metal::bool2 _e114 = are_usual(_e113);
        metal::int2 shifts_1 = metal::select(metal::int2(_e107, _e111), metal::int2(5, 9), _e114);
        float _e120 = narrow_0_(shifts_1.x, requested_0_, narrowed_0_);
        float _e122 = narrow_1_(shifts_1.y, requested_1_, narrowed_1_);
        metal::float2 phony = metal::float2(_e120, _e122);
        uint _e125 = index_1;
        if (naga_mod(_e125, LOADERS) == 0u) {
            uint _e132 = index_1;
            metal::float2 _e136 = sizes_of(shifts_1);
            sizes.inner[naga_div(_e132, LOADERS)] = _e136;
        }
        put_0_(index_1, cells, narrowed_0_);
    }
    metal::threadgroup_barrier(metal::mem_flags::mem_threadgroup);
    return true;
}

Right transposed_right_at(
    uint at_27,
    uint pitch_1,
    threadgroup type_19& cells
) {
    uint cell_1 = CELLS * at_27;
    return NagaCooperativeLoad(&cells.inner[cell_1], CELLS * pitch_1, true);
}

uint corner(
    uint tile_3,
    thread uint& strip,
    thread uint& first_column
) {
    uint _e2 = strip;
    uint _e6 = first_column;
    return ((_e2 * TABLE_PITCH) + naga_div(_e6 + (tile_3 * SIDE), 4u)) * IN_QUAD;
}

metal::simdgroup_float8x8 NagaCooperativeMultiplyAdd(const thread metal::simdgroup_half8x8& a, const thread metal::simdgroup_half8x8& b, const thread metal::simdgroup_float8x8& c) {
    metal::simdgroup_float8x8 d;
    simdgroup_multiply_accumulate(d,a,b,c);
    return d;
}

void multiply_keys(
    thread uint& strip,
    thread uint& first_column,
    threadgroup type_19& cells,
    thread type_21& queries,
    device type_23 const& zeros,
    threadgroup type_28& table,
    constant _mslBufferSizes& _buffer_sizes
) {
    Sums sums = {};
    Sums sums_1 = {};
    {
        Sums _e0 = no_sums(zeros, _buffer_sizes);
        sums = _e0;
        {
            Left _e4 = queries.inner[0];
            uint _e6 = first_column;
            Right _e14 = transposed_right_at(((_e6 + 0u) * PITCH_0_) + 0u, PITCH_0_, cells);
            Sums _e15 = sums;
            sums = NagaCooperativeMultiplyAdd(_e4, _e14, _e15);
        }
        {
            Left _e19 = queries.inner[1];
            uint _e21 = first_column;
            Right _e29 = transposed_right_at(((_e21 + 0u) * PITCH_0_) + 1u, PITCH_0_, cells);
            Sums _e30 = sums;
            sums = NagaCooperativeMultiplyAdd(_e19, _e29, _e30);
        }
        {
            Left _e34 = queries.inner[2];
            uint _e36 = first_column;
            Right _e44 = transposed_right_at(((_e36 + 0u) * PITCH_0_) + 2u, PITCH_0_, cells);
            Sums _e45 = sums;
            sums = NagaCooperativeMultiplyAdd(_e34, _e44, _e45);
        }
        {
            Left _e49 = queries.inner[3];
            uint _e51 = first_column;
            Right _e59 = transposed_right_at(((_e51 + 0u) * PITCH_0_) + 3u, PITCH_0_, cells);
            Sums _e60 = sums;
            sums = NagaCooperativeMultiplyAdd(_e49, _e59, _e60);
        }
        {
            Left _e64 = queries.inner[4];
            uint _e66 = first_column;
            Right _e74 = transposed_right_at(((_e66 + 0u) * PITCH_0_) + 4u, PITCH_0_, cells);
            Sums _e75 = sums;
            sums = NagaCooperativeMultiplyAdd(_e64, _e74, _e75);
        }
        {
            Left _e79 = queries.inner[5];
            uint _e81 = first_column;
            Right _e89 = transposed_right_at(((_e81 + 0u) * PITCH_0_) + 5u, PITCH_0_, cells);
            Sums _e90 = sums;
            sums = NagaCooperativeMultiplyAdd(_e79, _e89, _e90);
        }
        {
            Left _e94 = queries.inner[6];
            uint _e96 = first_column;
            Right _e104 = transposed_right_at(((_e96 + 0u) * PITCH_0_) + 6u, PITCH_0_, cells);
            Sums _e105 = sums;
            sums = NagaCooperativeMultiplyAdd(_e94, _e104, _e105);
        }
        {
            Left _e109 = queries.inner[7];
            uint _e111 = first_column;
            Right _e119 = transposed_right_at(((_e111 + 0u) * PITCH_0_) + 7u, PITCH_0_, cells);
            Sums _e120 = sums;
            sums = NagaCooperativeMultiplyAdd(_e109, _e119, _e120);
        }
        {
            Left _e124 = queries.inner[8];
            uint _e126 = first_column;
            Right _e134 = transposed_right_at(((_e126 + 0u) * PITCH_0_) + 8u, PITCH_0_, cells);
            Sums _e135 = sums;
            sums = NagaCooperativeMultiplyAdd(_e124, _e134, _e135);
        }
        {
            Left _e139 = queries.inner[9];
            uint _e141 = first_column;
            Right _e149 = transposed_right_at(((_e141 + 0u) * PITCH_0_) + 9u, PITCH_0_, cells);
            Sums _e150 = sums;
            sums = NagaCooperativeMultiplyAdd(_e139, _e149, _e150);
        }
        {
            Left _e154 = queries.inner[10];
            uint _e156 = first_column;
            Right _e164 = transposed_right_at(((_e156 + 0u) * PITCH_0_) + 10u, PITCH_0_, cells);
            Sums _e165 = sums;
            sums = NagaCooperativeMultiplyAdd(_e154, _e164, _e165);
        }
        {
            Left _e169 = queries.inner[11];
            uint _e171 = first_column;
            Right _e179 = transposed_right_at(((_e171 + 0u) * PITCH_0_) + 11u, PITCH_0_, cells);
            Sums _e180 = sums;
            sums = NagaCooperativeMultiplyAdd(_e169, _e179, _e180);
        }
        {
            Left _e184 = queries.inner[12];
            uint _e186 = first_column;
            Right _e194 = transposed_right_at(((_e186 + 0u) * PITCH_0_) + 12u, PITCH_0_, cells);
            Sums _e195 = sums;
            sums = NagaCooperativeMultiplyAdd(_e184, _e194, _e195);
        }
        {
            Left _e199 = queries.inner[13];
            uint _e201 = first_column;
            Right _e209 = transposed_right_at(((_e201 + 0u) * PITCH_0_) + 13u, PITCH_0_, cells);
            Sums _e210 = sums;
            sums = NagaCooperativeMultiplyAdd(_e199, _e209, _e210);
        }
        {
            Left _e214 = queries.inner[14];
            uint _e216 = first_column;
            Right _e224 = transposed_right_at(((_e216 + 0u) * PITCH_0_) + 14u, PITCH_0_, cells);
            Sums _e225 = sums;
            sums = NagaCooperativeMultiplyAdd(_e214, _e224, _e225);
        }
        {
            Left _e229 = queries.inner[15];
            uint _e231 = first_column;
            Right _e239 = transposed_right_at(((_e231 + 0u) * PITCH_0_) + 15u, PITCH_0_, cells);
            Sums _e240 = sums;
            sums = NagaCooperativeMultiplyAdd(_e229, _e239, _e240);
        }
        uint _e243 = corner(0u, strip, first_column);
        Sums _e244 = sums;
        simdgroup_store(_e244, &table.inner[_e243], 36u);
    }
    {
        Sums _e248 = no_sums(zeros, _buffer_sizes);
        sums_1 = _e248;
        {
            Left _e252 = queries.inner[0];
            uint _e254 = first_column;
            Right _e262 = transposed_right_at(((_e254 + 8u) * PITCH_0_) + 0u, PITCH_0_, cells);
            Sums _e263 = sums_1;
            sums_1 = NagaCooperativeMultiplyAdd(_e252, _e262, _e263);
        }
        {
            Left _e267 = queries.inner[1];
            uint _e269 = first_column;
            Right _e277 = transposed_right_at(((_e269 + 8u) * PITCH_0_) + 1u, PITCH_0_, cells);
            Sums _e278 = sums_1;
            sums_1 = NagaCooperativeMultiplyAdd(_e267, _e277, _e278);
        }
        {
            Left _e282 = queries.inner[2];
            uint _e284 = first_column;
            Right _e292 = transposed_right_at(((_e284 + 8u) * PITCH_0_) + 2u, PITCH_0_, cells);
            Sums _e293 = sums_1;
            sums_1 = NagaCooperativeMultiplyAdd(_e282, _e292, _e293);
        }
        {
            Left _e297 = queries.inner[3];
            uint _e299 = first_column;
            Right _e307 = transposed_right_at(((_e299 + 8u) * PITCH_0_) + 3u, PITCH_0_, cells);
            Sums _e308 = sums_1;
            sums_1 = NagaCooperativeMultiplyAdd(_e297, _e307, _e308);
        }
        {
            Left _e312 = queries.inner[4];
            uint _e314 = first_column;
            Right _e322 = transposed_right_at(((_e314 + 8u) * PITCH_0_) + 4u, PITCH_0_, cells);
            Sums _e323 = sums_1;
            sums_1 = NagaCooperativeMultiplyAdd(_e312, _e322, _e323);
        }
        {
            Left _e327 = queries.inner[5];
            uint _e329 = first_column;
            Right _e337 = transposed_right_at(((_e329 + 8u) * PITCH_0_) + 5u, PITCH_0_, cells);
            Sums _e338 = sums_1;
            sums_1 = NagaCooperativeMultiplyAdd(_e327, _e337, _e338);
        }
        {
            Left _e342 = queries.inner[6];
            uint _e344 = first_column;
            Right _e352 = transposed_right_at(((_e344 + 8u) * PITCH_0_) + 6u, PITCH_0_, cells);
            Sums _e353 = sums_1;
            sums_1 = NagaCooperativeMultiplyAdd(_e342, _e352, _e353);
        }
        {
            Left _e357 = queries.inner[7];
            uint _e359 = first_column;
            Right _e367 = transposed_right_at(((_e359 + 8u) * PITCH_0_) + 7u, PITCH_0_, cells);
            Sums _e368 = sums_1;
            sums_1 = NagaCooperativeMultiplyAdd(_e357, _e367, _e368);
        }
        {
            Left _e372 = queries.inner[8];
            uint _e374 = first_column;
            Right _e382 = transposed_right_at(((_e374 + 8u) * PITCH_0_) + 8u, PITCH_0_, cells);
            Sums _e383 = sums_1;
            sums_1 = NagaCooperativeMultiplyAdd(_e372, _e382, _e383);
        }
        {
            Left _e387 = queries.inner[9];
            uint _e389 = first_column;
            Right _e397 = transposed_right_at(((_e389 + 8u) * PITCH_0_) + 9u, PITCH_0_, cells);
            Sums _e398 = sums_1;
            sums_1 = NagaCooperativeMultiplyAdd(_e387, _e397, _e398);
        }
        {
            Left _e402 = queries.inner[10];
            uint _e404 = first_column;
            Right _e412 = transposed_right_at(((_e404 + 8u) * PITCH_0_) + 10u, PITCH_0_, cells);
            Sums _e413 = sums_1;
            sums_1 = NagaCooperativeMultiplyAdd(_e402, _e412, _e413);
        }
        {
            Left _e417 = queries.inner[11];
            uint _e419 = first_column;
            Right _e427 = transposed_right_at(((_e419 + 8u) * PITCH_0_) + 11u, PITCH_0_, cells);
            Sums _e428 = sums_1;
            sums_1 = NagaCooperativeMultiplyAdd(_e417, _e427, _e428);
        }
        {
            Left _e432 = queries.inner[12];
            uint _e434 = first_column;
            Right _e442 = transposed_right_at(((_e434 + 8u) * PITCH_0_) + 12u, PITCH_0_, cells);
            Sums _e443 = sums_1;
            sums_1 = NagaCooperativeMultiplyAdd(_e432, _e442, _e443);
        }
        {
            Left _e447 = queries.inner[13];
            uint _e449 = first_column;
            Right _e457 = transposed_right_at(((_e449 + 8u) * PITCH_0_) + 13u, PITCH_0_, cells);
            Sums _e458 = sums_1;
            sums_1 = NagaCooperativeMultiplyAdd(_e447, _e457, _e458);
        }
        {
            Left _e462 = queries.inner[14];
            uint _e464 = first_column;
            Right _e472 = transposed_right_at(((_e464 + 8u) * PITCH_0_) + 14u, PITCH_0_, cells);
            Sums _e473 = sums_1;
            sums_1 = NagaCooperativeMultiplyAdd(_e462, _e472, _e473);
        }
        {
            Left _e477 = queries.inner[15];
            uint _e479 = first_column;
            Right _e487 = transposed_right_at(((_e479 + 8u) * PITCH_0_) + 15u, PITCH_0_, cells);
            Sums _e488 = sums_1;
            sums_1 = NagaCooperativeMultiplyAdd(_e477, _e487, _e488);
        }
        uint _e491 = corner(1u, strip, first_column);
        Sums _e492 = sums_1;
        simdgroup_store(_e492, &table.inner[_e491], 36u);
        return;
    }
}

void put_1_(
    thread uint& index_1,
    threadgroup type_19& cells,
    thread type_24& narrowed_1_
) {
    bool local_38 = {};
    bool local_39 = {};
    bool local_40 = {};
    bool local_41 = {};
    {
        uint _e2 = index_1;
        uint eighth_4 = 0u + naga_mod(_e2, LOADERS);
        uint _e7 = index_1;
        if (_e7 < 128u) {
            local_38 = eighth_4 < 16u;
        } else {
            local_38 = false;
        }
        bool _e15 = local_38;
        if (_e15) {
            uint _e18 = index_1;
            metal::uint4 _e27 = narrowed_1_.inner[0];
            put_eight((544u + (naga_div(_e18, LOADERS) * PITCH_1_)) + eighth_4, _e27, cells);
        }
    }
    {
        uint _e30 = index_1;
        uint eighth_5 = 4u + naga_mod(_e30, LOADERS);
        uint _e35 = index_1;
        if (_e35 < 128u) {
            local_39 = eighth_5 < 16u;
        } else {
            local_39 = false;
        }
        bool _e43 = local_39;
        if (_e43) {
            uint _e46 = index_1;
            metal::uint4 _e55 = narrowed_1_.inner[1];
            put_eight((544u + (naga_div(_e46, LOADERS) * PITCH_1_)) + eighth_5, _e55, cells);
        }
    }
    {
        uint _e58 = index_1;
        uint eighth_6 = 8u + naga_mod(_e58, LOADERS);
        uint _e63 = index_1;
        if (_e63 < 128u) {
            local_40 = eighth_6 < 16u;
        } else {
            local_40 = false;
        }
        bool _e71 = local_40;
        if (_e71) {
            uint _e74 = index_1;
            metal::uint4 _e83 = narrowed_1_.inner[2];
            put_eight((544u + (naga_div(_e74, LOADERS) * PITCH_1_)) + eighth_6, _e83, cells);
        }
    }
    {
        uint _e86 = index_1;
        uint eighth_7 = 12u + naga_mod(_e86, LOADERS);
        uint _e91 = index_1;
        if (_e91 < 128u) {
            local_41 = eighth_7 < 16u;
        } else {
            local_41 = false;
        }
        bool _e99 = local_41;
        if (_e99) {
            uint _e102 = index_1;
            metal::uint4 _e111 = narrowed_1_.inner[3];
            put_eight((544u + (naga_div(_e102, LOADERS) * PITCH_1_)) + eighth_7, _e111, cells);
            return;
        } else {
            return;
        }
    }
}

metal::float4 quad_at(
    uint at_28,
    threadgroup type_28& table
) {
    float _e5 = table.inner[4u * at_28];
    float _e12 = table.inner[(4u * at_28) + 1u];
    float _e19 = table.inner[(4u * at_28) + 2u];
    float _e26 = table.inner[(4u * at_28) + 3u];
    return metal::float4(_e5, _e12, _e19, _e26);
}

uint own_quad(
    uint i_8,
    thread uint& in_tile_2,
    thread uint& part
) {
    uint _e2 = in_tile_2;
    uint _e6 = part;
    return ((_e2 * TABLE_PITCH) + (2u * _e6)) + i_8;
}

void read_scores(
    bool unusual,
    constant type_5& arrays,
    thread uint& in_tile_2,
    thread uint& part,
    thread type_16& scores,
    thread float& query_size,
    threadgroup type_27& sizes,
    threadgroup type_28& table
) {
    {
        uint _e2 = own_quad(0u, in_tile_2, part);
        metal::float4 _e3 = quad_at(_e2, table);
        scores.inner[0] = _e3.x;
        scores.inner[1] = _e3.y;
        scores.inner[2] = _e3.z;
        scores.inner[3] = _e3.w;
    }
    {
        uint _e17 = own_quad(1u, in_tile_2, part);
        metal::float4 _e18 = quad_at(_e17, table);
        scores.inner[4] = _e18.x;
        scores.inner[5] = _e18.y;
        scores.inner[6] = _e18.z;
        scores.inner[7] = _e18.w;
    }
    uint _e32 = opaque(0u, arrays);
    float _e33 = from_bits(_e32);
    if (unusual) {
        {
            float _e38 = scores.inner[0];
            uint _e41 = own_key(0u, part);
            float _e44 = sizes.inner[_e41].x;
            float _e46 = query_size;
            scores.inner[0] = metal::fma(_e38, _e44 * _e46, _e33);
        }
        {
            float _e53 = scores.inner[1];
            uint _e56 = own_key(1u, part);
            float _e59 = sizes.inner[_e56].x;
            float _e61 = query_size;
            scores.inner[1] = metal::fma(_e53, _e59 * _e61, _e33);
        }
        {
            float _e68 = scores.inner[2];
            uint _e71 = own_key(2u, part);
            float _e74 = sizes.inner[_e71].x;
            float _e76 = query_size;
            scores.inner[2] = metal::fma(_e68, _e74 * _e76, _e33);
        }
        {
            float _e83 = scores.inner[3];
            uint _e86 = own_key(3u, part);
            float _e89 = sizes.inner[_e86].x;
            float _e91 = query_size;
            scores.inner[3] = metal::fma(_e83, _e89 * _e91, _e33);
        }
        {
            float _e98 = scores.inner[4];
            uint _e101 = own_key(4u, part);
            float _e104 = sizes.inner[_e101].x;
            float _e106 = query_size;
            scores.inner[4] = metal::fma(_e98, _e104 * _e106, _e33);
        }
        {
            float _e113 = scores.inner[5];
            uint _e116 = own_key(5u, part);
            float _e119 = sizes.inner[_e116].x;
            float _e121 = query_size;
            scores.inner[5] = metal::fma(_e113, _e119 * _e121, _e33);
        }
        {
            float _e128 = scores.inner[6];
            uint _e131 = own_key(6u, part);
            float _e134 = sizes.inner[_e131].x;
            float _e136 = query_size;
            scores.inner[6] = metal::fma(_e128, _e134 * _e136, _e33);
        }
        {
            float _e143 = scores.inner[7];
            uint _e146 = own_key(7u, part);
            float _e149 = sizes.inner[_e146].x;
            float _e151 = query_size;
            scores.inner[7] = metal::fma(_e143, _e149 * _e151, _e33);
            return;
        }
    } else {
        {
            float _e158 = scores.inner[0];
            metal::float2 _e162 = sizes_of(metal::int2(5, 9));
            float _e165 = query_size;
            scores.inner[0] = metal::fma(_e158, _e162.x * _e165, _e33);
        }
        {
            float _e172 = scores.inner[1];
            metal::float2 _e176 = sizes_of(metal::int2(5, 9));
            float _e179 = query_size;
            scores.inner[1] = metal::fma(_e172, _e176.x * _e179, _e33);
        }
        {
            float _e186 = scores.inner[2];
            metal::float2 _e190 = sizes_of(metal::int2(5, 9));
            float _e193 = query_size;
            scores.inner[2] = metal::fma(_e186, _e190.x * _e193, _e33);
        }
        {
            float _e200 = scores.inner[3];
            metal::float2 _e204 = sizes_of(metal::int2(5, 9));
            float _e207 = query_size;
            scores.inner[3] = metal::fma(_e200, _e204.x * _e207, _e33);
        }
        {
            float _e214 = scores.inner[4];
            metal::float2 _e218 = sizes_of(metal::int2(5, 9));
            float _e221 = query_size;
            scores.inner[4] = metal::fma(_e214, _e218.x * _e221, _e33);
        }
        {
            float _e228 = scores.inner[5];
            metal::float2 _e232 = sizes_of(metal::int2(5, 9));
            float _e235 = query_size;
            scores.inner[5] = metal::fma(_e228, _e232.x * _e235, _e33);
        }
        {
            float _e242 = scores.inner[6];
            metal::float2 _e246 = sizes_of(metal::int2(5, 9));
            float _e249 = query_size;
            scores.inner[6] = metal::fma(_e242, _e246.x * _e249, _e33);
        }
        {
            float _e256 = scores.inner[7];
            metal::float2 _e260 = sizes_of(metal::int2(5, 9));
            float _e263 = query_size;
            scores.inner[7] = metal::fma(_e256, _e260.x * _e263, _e33);
            return;
        }
    }
}

metal::float2 weigh_values(
    bool unusual_1,
    constant Parameters& p,
    thread uint& part,
    thread type_16& scores,
    thread type_16& shares,
    thread uint& hidden,
    thread float& top_1,
    threadgroup type_27& sizes
) {
    float most_4 = 0.0;
    float _e1 = weigh(p, scores, shares, hidden, top_1);
    if (unusual_1) {
        {
            float _e4 = shares.inner[0];
            uint _e7 = own_key(0u, part);
            float _e10 = sizes.inner[_e7].y;
            shares.inner[0] = _e4 * _e10;
        }
        {
            float _e14 = shares.inner[1];
            uint _e17 = own_key(1u, part);
            float _e20 = sizes.inner[_e17].y;
            shares.inner[1] = _e14 * _e20;
        }
        {
            float _e24 = shares.inner[2];
            uint _e27 = own_key(2u, part);
            float _e30 = sizes.inner[_e27].y;
            shares.inner[2] = _e24 * _e30;
        }
        {
            float _e34 = shares.inner[3];
            uint _e37 = own_key(3u, part);
            float _e40 = sizes.inner[_e37].y;
            shares.inner[3] = _e34 * _e40;
        }
        {
            float _e44 = shares.inner[4];
            uint _e47 = own_key(4u, part);
            float _e50 = sizes.inner[_e47].y;
            shares.inner[4] = _e44 * _e50;
        }
        {
            float _e54 = shares.inner[5];
            uint _e57 = own_key(5u, part);
            float _e60 = sizes.inner[_e57].y;
            shares.inner[5] = _e54 * _e60;
        }
        {
            float _e64 = shares.inner[6];
            uint _e67 = own_key(6u, part);
            float _e70 = sizes.inner[_e67].y;
            shares.inner[6] = _e64 * _e70;
        }
        {
            float _e74 = shares.inner[7];
            uint _e77 = own_key(7u, part);
            float _e80 = sizes.inner[_e77].y;
            shares.inner[7] = _e74 * _e80;
        }
    } else {
        {
            float _e84 = shares.inner[0];
            metal::float2 _e88 = sizes_of(metal::int2(5, 9));
            shares.inner[0] = _e84 * _e88.y;
        }
        {
            float _e93 = shares.inner[1];
            metal::float2 _e97 = sizes_of(metal::int2(5, 9));
            shares.inner[1] = _e93 * _e97.y;
        }
        {
            float _e102 = shares.inner[2];
            metal::float2 _e106 = sizes_of(metal::int2(5, 9));
            shares.inner[2] = _e102 * _e106.y;
        }
        {
            float _e111 = shares.inner[3];
            metal::float2 _e115 = sizes_of(metal::int2(5, 9));
            shares.inner[3] = _e111 * _e115.y;
        }
        {
            float _e120 = shares.inner[4];
            metal::float2 _e124 = sizes_of(metal::int2(5, 9));
            shares.inner[4] = _e120 * _e124.y;
        }
        {
            float _e129 = shares.inner[5];
            metal::float2 _e133 = sizes_of(metal::int2(5, 9));
            shares.inner[5] = _e129 * _e133.y;
        }
        {
            float _e138 = shares.inner[6];
            metal::float2 _e142 = sizes_of(metal::int2(5, 9));
            shares.inner[6] = _e138 * _e142.y;
        }
        {
            float _e147 = shares.inner[7];
            metal::float2 _e151 = sizes_of(metal::int2(5, 9));
            shares.inner[7] = _e147 * _e151.y;
        }
    }
    {
        float _e156 = most_4;
        float _e159 = shares.inner[0];
        most_4 = metal::max(_e156, _e159);
    }
    {
        float _e161 = most_4;
        float _e164 = shares.inner[1];
        most_4 = metal::max(_e161, _e164);
    }
    {
        float _e166 = most_4;
        float _e169 = shares.inner[2];
        most_4 = metal::max(_e166, _e169);
    }
    {
        float _e171 = most_4;
        float _e174 = shares.inner[3];
        most_4 = metal::max(_e171, _e174);
    }
    {
        float _e176 = most_4;
        float _e179 = shares.inner[4];
        most_4 = metal::max(_e176, _e179);
    }
    {
        float _e181 = most_4;
        float _e184 = shares.inner[5];
        most_4 = metal::max(_e181, _e184);
    }
    {
        float _e186 = most_4;
        float _e189 = shares.inner[6];
        most_4 = metal::max(_e186, _e189);
    }
    {
        float _e191 = most_4;
        float _e194 = shares.inner[7];
        most_4 = metal::max(_e191, _e194);
    }
    float _e196 = most_4;
    return metal::float2(_e1, _e196);
}

bool has_outgrown(
    metal::float2 weighed,
    thread float& unit
) {
    float _e8 = unit;
    return (weighed.x > 256.0) | ((weighed.y * 0.0078125) > _e8);
}

void put_shares(
    thread uint& in_tile_2,
    thread uint& part,
    thread type_16& shares,
    threadgroup type_19& cells,
    thread float& boost
) {
    metal::float2x4 eight_10 = {};
    float _e5 = shares.inner[0];
    float _e7 = boost;
    eight_10[0].x = _e5 * _e7;
    float _e13 = shares.inner[1];
    float _e15 = boost;
    eight_10[0].y = _e13 * _e15;
    float _e21 = shares.inner[2];
    float _e23 = boost;
    eight_10[0].z = _e21 * _e23;
    float _e29 = shares.inner[3];
    float _e31 = boost;
    eight_10[0].w = _e29 * _e31;
    float _e37 = shares.inner[4];
    float _e39 = boost;
    eight_10[1].x = _e37 * _e39;
    float _e45 = shares.inner[5];
    float _e47 = boost;
    eight_10[1].y = _e45 * _e47;
    float _e53 = shares.inner[6];
    float _e55 = boost;
    eight_10[1].z = _e53 * _e55;
    float _e61 = shares.inner[7];
    float _e63 = boost;
    eight_10[1].w = _e61 * _e63;
    uint _e67 = in_tile_2;
    uint _e72 = part;
    metal::float2x4 _e74 = eight_10;
    metal::uint4 _e75 = halves_of(_e74);
    put_eight((SHARES + (_e67 * SHARE_PITCH)) + _e72, _e75, cells);
    return;
}

float weigh_first(
    uint block_7,
    constant type_5& arrays,
    constant Parameters& p,
    thread Sequence& sequence,
    device type_10 const& mask_words,
    thread uint& in_tile_2,
    thread uint& part,
    thread Sight& sight_2,
    thread type_16& scores,
    thread type_16& shares,
    thread uint& hidden,
    thread float& top_1,
    threadgroup metal::atomic_uint& doubted_at,
    thread float& query_size,
    threadgroup type_19& cells,
    threadgroup type_27& sizes,
    threadgroup type_28& table,
    thread float& unit,
    thread float& boost,
    constant _mslBufferSizes& _buffer_sizes
) {
    bool local_42 = {};
    int _e3 = sight_2.start;
    int _e6 = sight_2.end;
    if (_e3 >= _e6) {
        return 0.0;
    }
    read_scores(false, arrays, in_tile_2, part, scores, query_size, sizes, table);
    hidden = 0u;
    if (false) {
        mask_scores(block_7, arrays, p, sequence, mask_words, part, sight_2, scores, hidden, _buffer_sizes);
    }
    metal::float2 _e14 = weigh_values(false, p, part, scores, shares, hidden, top_1, sizes);
    bool _e15 = has_outgrown(_e14, unit);
    if (true) {
        bool _e19 = sees_all(block_7, sequence, sight_2);
        local_42 = !(_e19);
    } else {
        local_42 = false;
    }
    bool _e22 = local_42;
    if (_e15 | _e22) {
        metal::atomic_store_explicit(&doubted_at, block_7 + BLOCK, metal::memory_order_relaxed);
    }
    put_shares(in_tile_2, part, shares, cells, boost);
    return _e14.x;
}

Right right_at(
    uint at_29,
    uint pitch_2,
    threadgroup type_19& cells
) {
    uint cell_2 = CELLS * at_29;
    return NagaCooperativeLoad(&cells.inner[cell_2], CELLS * pitch_2, false);
}

void add_values(
    thread uint& strip,
    thread uint& first_column,
    threadgroup type_19& cells,
    thread type_22& totals
) {
    {
        uint _e2 = strip;
        Left _e9 = left_at((SHARES + (_e2 * SHARE_PITCH)) + 0u, SHARE_PITCH, cells);
        uint _e12 = first_column;
        uint at_35 = 544u + naga_div(_e12, 8u);
        {
            {
                Right _e23 = right_at((at_35 + 0u) + 0u, PITCH_1_, cells);
                Sums _e26 = totals.inner[0];
                totals.inner[0] = NagaCooperativeMultiplyAdd(_e9, _e23, _e26);
            }
            {
                Right _e35 = right_at((at_35 + 0u) + 1u, PITCH_1_, cells);
                Sums _e38 = totals.inner[1];
                totals.inner[1] = NagaCooperativeMultiplyAdd(_e9, _e35, _e38);
            }
        }
        {
            {
                Right _e47 = right_at((at_35 + 4u) + 0u, PITCH_1_, cells);
                Sums _e50 = totals.inner[2];
                totals.inner[2] = NagaCooperativeMultiplyAdd(_e9, _e47, _e50);
            }
            {
                Right _e59 = right_at((at_35 + 4u) + 1u, PITCH_1_, cells);
                Sums _e62 = totals.inner[3];
                totals.inner[3] = NagaCooperativeMultiplyAdd(_e9, _e59, _e62);
            }
        }
        {
            {
                Right _e71 = right_at((at_35 + 8u) + 0u, PITCH_1_, cells);
                Sums _e74 = totals.inner[4];
                totals.inner[4] = NagaCooperativeMultiplyAdd(_e9, _e71, _e74);
            }
            {
                Right _e83 = right_at((at_35 + 8u) + 1u, PITCH_1_, cells);
                Sums _e86 = totals.inner[5];
                totals.inner[5] = NagaCooperativeMultiplyAdd(_e9, _e83, _e86);
            }
        }
        {
            {
                Right _e95 = right_at((at_35 + 12u) + 0u, PITCH_1_, cells);
                Sums _e98 = totals.inner[6];
                totals.inner[6] = NagaCooperativeMultiplyAdd(_e9, _e95, _e98);
            }
            {
                Right _e107 = right_at((at_35 + 12u) + 1u, PITCH_1_, cells);
                Sums _e110 = totals.inner[7];
                totals.inner[7] = NagaCooperativeMultiplyAdd(_e9, _e107, _e110);
            }
        }
    }
    {
        uint _e114 = strip;
        Left _e121 = left_at((SHARES + (_e114 * SHARE_PITCH)) + 1u, SHARE_PITCH, cells);
        uint _e124 = first_column;
        uint at_36 = 680u + naga_div(_e124, 8u);
        {
            {
                Right _e135 = right_at((at_36 + 0u) + 0u, PITCH_1_, cells);
                Sums _e138 = totals.inner[0];
                totals.inner[0] = NagaCooperativeMultiplyAdd(_e121, _e135, _e138);
            }
            {
                Right _e147 = right_at((at_36 + 0u) + 1u, PITCH_1_, cells);
                Sums _e150 = totals.inner[1];
                totals.inner[1] = NagaCooperativeMultiplyAdd(_e121, _e147, _e150);
            }
        }
        {
            {
                Right _e159 = right_at((at_36 + 4u) + 0u, PITCH_1_, cells);
                Sums _e162 = totals.inner[2];
                totals.inner[2] = NagaCooperativeMultiplyAdd(_e121, _e159, _e162);
            }
            {
                Right _e171 = right_at((at_36 + 4u) + 1u, PITCH_1_, cells);
                Sums _e174 = totals.inner[3];
                totals.inner[3] = NagaCooperativeMultiplyAdd(_e121, _e171, _e174);
            }
        }
        {
            {
                Right _e183 = right_at((at_36 + 8u) + 0u, PITCH_1_, cells);
                Sums _e186 = totals.inner[4];
                totals.inner[4] = NagaCooperativeMultiplyAdd(_e121, _e183, _e186);
            }
            {
                Right _e195 = right_at((at_36 + 8u) + 1u, PITCH_1_, cells);
                Sums _e198 = totals.inner[5];
                totals.inner[5] = NagaCooperativeMultiplyAdd(_e121, _e195, _e198);
            }
        }
        {
            {
                Right _e207 = right_at((at_36 + 12u) + 0u, PITCH_1_, cells);
                Sums _e210 = totals.inner[6];
                totals.inner[6] = NagaCooperativeMultiplyAdd(_e121, _e207, _e210);
            }
            {
                Right _e219 = right_at((at_36 + 12u) + 1u, PITCH_1_, cells);
                Sums _e222 = totals.inner[7];
                totals.inner[7] = NagaCooperativeMultiplyAdd(_e121, _e219, _e222);
            }
        }
    }
    {
        uint _e226 = strip;
        Left _e233 = left_at((SHARES + (_e226 * SHARE_PITCH)) + 2u, SHARE_PITCH, cells);
        uint _e236 = first_column;
        uint at_37 = 816u + naga_div(_e236, 8u);
        {
            {
                Right _e247 = right_at((at_37 + 0u) + 0u, PITCH_1_, cells);
                Sums _e250 = totals.inner[0];
                totals.inner[0] = NagaCooperativeMultiplyAdd(_e233, _e247, _e250);
            }
            {
                Right _e259 = right_at((at_37 + 0u) + 1u, PITCH_1_, cells);
                Sums _e262 = totals.inner[1];
                totals.inner[1] = NagaCooperativeMultiplyAdd(_e233, _e259, _e262);
            }
        }
        {
            {
                Right _e271 = right_at((at_37 + 4u) + 0u, PITCH_1_, cells);
                Sums _e274 = totals.inner[2];
                totals.inner[2] = NagaCooperativeMultiplyAdd(_e233, _e271, _e274);
            }
            {
                Right _e283 = right_at((at_37 + 4u) + 1u, PITCH_1_, cells);
                Sums _e286 = totals.inner[3];
                totals.inner[3] = NagaCooperativeMultiplyAdd(_e233, _e283, _e286);
            }
        }
        {
            {
                Right _e295 = right_at((at_37 + 8u) + 0u, PITCH_1_, cells);
                Sums _e298 = totals.inner[4];
                totals.inner[4] = NagaCooperativeMultiplyAdd(_e233, _e295, _e298);
            }
            {
                Right _e307 = right_at((at_37 + 8u) + 1u, PITCH_1_, cells);
                Sums _e310 = totals.inner[5];
                totals.inner[5] = NagaCooperativeMultiplyAdd(_e233, _e307, _e310);
            }
        }
        {
            {
                Right _e319 = right_at((at_37 + 12u) + 0u, PITCH_1_, cells);
                Sums _e322 = totals.inner[6];
                totals.inner[6] = NagaCooperativeMultiplyAdd(_e233, _e319, _e322);
            }
            {
                Right _e331 = right_at((at_37 + 12u) + 1u, PITCH_1_, cells);
                Sums _e334 = totals.inner[7];
                totals.inner[7] = NagaCooperativeMultiplyAdd(_e233, _e331, _e334);
            }
        }
    }
    {
        uint _e338 = strip;
        Left _e345 = left_at((SHARES + (_e338 * SHARE_PITCH)) + 3u, SHARE_PITCH, cells);
        uint _e348 = first_column;
        uint at_38 = 952u + naga_div(_e348, 8u);
        {
            {
                Right _e359 = right_at((at_38 + 0u) + 0u, PITCH_1_, cells);
                Sums _e362 = totals.inner[0];
                totals.inner[0] = NagaCooperativeMultiplyAdd(_e345, _e359, _e362);
            }
            {
                Right _e371 = right_at((at_38 + 0u) + 1u, PITCH_1_, cells);
                Sums _e374 = totals.inner[1];
                totals.inner[1] = NagaCooperativeMultiplyAdd(_e345, _e371, _e374);
            }
        }
        {
            {
                Right _e383 = right_at((at_38 + 4u) + 0u, PITCH_1_, cells);
                Sums _e386 = totals.inner[2];
                totals.inner[2] = NagaCooperativeMultiplyAdd(_e345, _e383, _e386);
            }
            {
                Right _e395 = right_at((at_38 + 4u) + 1u, PITCH_1_, cells);
                Sums _e398 = totals.inner[3];
                totals.inner[3] = NagaCooperativeMultiplyAdd(_e345, _e395, _e398);
            }
        }
        {
            {
                Right _e407 = right_at((at_38 + 8u) + 0u, PITCH_1_, cells);
                Sums _e410 = totals.inner[4];
                totals.inner[4] = NagaCooperativeMultiplyAdd(_e345, _e407, _e410);
            }
            {
                Right _e419 = right_at((at_38 + 8u) + 1u, PITCH_1_, cells);
                Sums _e422 = totals.inner[5];
                totals.inner[5] = NagaCooperativeMultiplyAdd(_e345, _e419, _e422);
            }
        }
        {
            {
                Right _e431 = right_at((at_38 + 12u) + 0u, PITCH_1_, cells);
                Sums _e434 = totals.inner[6];
                totals.inner[6] = NagaCooperativeMultiplyAdd(_e345, _e431, _e434);
            }
            {
                Right _e443 = right_at((at_38 + 12u) + 1u, PITCH_1_, cells);
                Sums _e446 = totals.inner[7];
                totals.inner[7] = NagaCooperativeMultiplyAdd(_e345, _e443, _e446);
                return;
            }
        }
    }
}

void show(
    uint chunk,
    thread uint& strip,
    thread uint& first_column,
    thread bool& multiplies,
    thread type_22& totals,
    threadgroup type_28& table
) {
    metal::threadgroup_barrier(metal::mem_flags::mem_threadgroup);
    bool _e2 = multiplies;
    if (_e2) {
        {
            uint _e4 = corner(0u, strip, first_column);
            Sums _e11 = totals.inner[(chunk * TILES) + 0u];
            simdgroup_store(_e11, &table.inner[_e4], 36u);
        }
        {
            uint _e16 = corner(1u, strip, first_column);
            Sums _e23 = totals.inner[(chunk * TILES) + 1u];
            simdgroup_store(_e23, &table.inner[_e16], 36u);
        }
    }
    metal::threadgroup_barrier(metal::mem_flags::mem_threadgroup);
    return;
}

void put_quad(
    uint at_30,
    metal::float4 quad_,
    threadgroup type_28& table
) {
    uint i_9 = 0u;
    bool loop_init_5 = true;
    while(true) {
        if (!loop_init_5) {
            uint _e16 = i_9;
            i_9 = _e16 + 1u;
        }
        loop_init_5 = false;
        uint _e4 = i_9;
        if (_e4 < 4u) {
        } else {
            break;
        }
        {
            uint _e10 = i_9;
            uint _e13 = i_9;
            table.inner[(4u * at_30) + _e10] = quad_[_e13];
        }
    }
    return;
}

metal::simdgroup_float8x8 NagaCooperativeLoad(const threadgroup float* ptr, int stride, bool is_row_major) {
    metal::simdgroup_float8x8 m;
    simdgroup_load(m, ptr, stride, 0, is_row_major);
    return m;
}

void rescale(
    float factor,
    thread Row& row_1,
    thread uint& in_tile_2,
    thread uint& part,
    thread uint& strip,
    thread uint& first_column,
    thread bool& multiplies,
    thread type_22& totals,
    threadgroup type_28& table
) {
    {
        show(0u, strip, first_column, multiplies, totals, table);
        bool _e4 = row_1.exists;
        if (_e4) {
            {
                uint _e6 = own_quad(0u, in_tile_2, part);
                uint _e8 = own_quad(0u, in_tile_2, part);
                metal::float4 _e9 = quad_at(_e8, table);
                put_quad(_e6, _e9 * factor, table);
            }
            {
                uint _e12 = own_quad(1u, in_tile_2, part);
                uint _e14 = own_quad(1u, in_tile_2, part);
                metal::float4 _e15 = quad_at(_e14, table);
                put_quad(_e12, _e15 * factor, table);
            }
        }
        metal::threadgroup_barrier(metal::mem_flags::mem_threadgroup);
        bool _e18 = multiplies;
        if (_e18) {
            {
                uint _e20 = corner(0u, strip, first_column);
                totals.inner[0] = NagaCooperativeLoad(&table.inner[_e20], 36u, false);
            }
            {
                uint _e28 = corner(1u, strip, first_column);
                totals.inner[1] = NagaCooperativeLoad(&table.inner[_e28], 36u, false);
            }
        }
    }
    {
        show(1u, strip, first_column, multiplies, totals, table);
        bool _e38 = row_1.exists;
        if (_e38) {
            {
                uint _e40 = own_quad(0u, in_tile_2, part);
                uint _e42 = own_quad(0u, in_tile_2, part);
                metal::float4 _e43 = quad_at(_e42, table);
                put_quad(_e40, _e43 * factor, table);
            }
            {
                uint _e46 = own_quad(1u, in_tile_2, part);
                uint _e48 = own_quad(1u, in_tile_2, part);
                metal::float4 _e49 = quad_at(_e48, table);
                put_quad(_e46, _e49 * factor, table);
            }
        }
        metal::threadgroup_barrier(metal::mem_flags::mem_threadgroup);
        bool _e52 = multiplies;
        if (_e52) {
            {
                uint _e54 = corner(0u, strip, first_column);
                totals.inner[2] = NagaCooperativeLoad(&table.inner[_e54], 36u, false);
            }
            {
                uint _e62 = corner(1u, strip, first_column);
                totals.inner[3] = NagaCooperativeLoad(&table.inner[_e62], 36u, false);
            }
        }
    }
    {
        show(2u, strip, first_column, multiplies, totals, table);
        bool _e72 = row_1.exists;
        if (_e72) {
            {
                uint _e74 = own_quad(0u, in_tile_2, part);
                uint _e76 = own_quad(0u, in_tile_2, part);
                metal::float4 _e77 = quad_at(_e76, table);
                put_quad(_e74, _e77 * factor, table);
            }
            {
                uint _e80 = own_quad(1u, in_tile_2, part);
                uint _e82 = own_quad(1u, in_tile_2, part);
                metal::float4 _e83 = quad_at(_e82, table);
                put_quad(_e80, _e83 * factor, table);
            }
        }
        metal::threadgroup_barrier(metal::mem_flags::mem_threadgroup);
        bool _e86 = multiplies;
        if (_e86) {
            {
                uint _e88 = corner(0u, strip, first_column);
                totals.inner[4] = NagaCooperativeLoad(&table.inner[_e88], 36u, false);
            }
            {
                uint _e96 = corner(1u, strip, first_column);
                totals.inner[5] = NagaCooperativeLoad(&table.inner[_e96], 36u, false);
            }
        }
    }
    {
        show(3u, strip, first_column, multiplies, totals, table);
        bool _e106 = row_1.exists;
        if (_e106) {
            {
                uint _e108 = own_quad(0u, in_tile_2, part);
                uint _e110 = own_quad(0u, in_tile_2, part);
                metal::float4 _e111 = quad_at(_e110, table);
                put_quad(_e108, _e111 * factor, table);
            }
            {
                uint _e114 = own_quad(1u, in_tile_2, part);
                uint _e116 = own_quad(1u, in_tile_2, part);
                metal::float4 _e117 = quad_at(_e116, table);
                put_quad(_e114, _e117 * factor, table);
            }
        }
        metal::threadgroup_barrier(metal::mem_flags::mem_threadgroup);
        bool _e120 = multiplies;
        if (_e120) {
            {
                uint _e122 = corner(0u, strip, first_column);
                totals.inner[6] = NagaCooperativeLoad(&table.inner[_e122], 36u, false);
            }
            {
                uint _e130 = corner(1u, strip, first_column);
                totals.inner[7] = NagaCooperativeLoad(&table.inner[_e130], 36u, false);
                return;
            }
        } else {
            return;
        }
    }
}

void weigh_again(
    uint block_8,
    bool unusual_2,
    constant type_5& arrays,
    constant Parameters& p,
    thread Sequence& sequence,
    device type_10 const& mask_words,
    thread Row& row_1,
    thread uint& index_1,
    thread uint& in_tile_2,
    thread uint& part,
    thread Sight& sight_2,
    thread type_16& scores,
    thread type_16& shares,
    thread uint& hidden,
    thread float& top_1,
    thread float& sum,
    threadgroup type_17& exchanged,
    thread uint& strip,
    thread uint& first_column,
    thread bool& multiplies,
    thread uint& first_block,
    thread float& query_size,
    threadgroup type_19& cells,
    thread type_22& totals,
    threadgroup type_27& sizes,
    threadgroup type_28& table,
    thread float& unit,
    thread float& boost,
    constant _mslBufferSizes& _buffer_sizes
) {
    bool local_43 = {};
    float factor_1 = 1.0;
    bool _e4 = row_1.exists;
    if (_e4) {
        read_scores(unusual_2, arrays, in_tile_2, part, scores, query_size, sizes, table);
    }
    mask_scores(block_8, arrays, p, sequence, mask_words, part, sight_2, scores, hidden, _buffer_sizes);
    metal::float2 _e6 = weigh_values(unusual_2, p, part, scores, shares, hidden, top_1, sizes);
    bool _e7 = has_outgrown(_e6, unit);
    if (_e7) {
        bool _e12 = row_1.exists;
        local_43 = _e12;
    } else {
        local_43 = false;
    }
    bool _e14 = local_43;
    float _e16 = largest_among(PARTS, static_cast<float>(_e14), index_1, exchanged);
    bool outgrown = _e16 > 0.0;
    float _e20 = top_1;
    float _e22 = own_peak(scores);
    float _e23 = largest_among(PARTS, _e22, index_1, exchanged);
    float _e25 = raise_top(outgrown ? _e23 : _e20, top_1);
    metal::float2 _e26 = weigh_values(unusual_2, p, part, scores, shares, hidden, top_1, sizes);
    float _e29 = sum;
    sum = metal::fma(_e29, _e25, _e26.x);
    float _e34 = largest_among(PARTS, _e26.y, index_1, exchanged);
    float heaviest = metal::max(_e34, LEAST_UNIT);
    if (outgrown) {
        float _e40 = unit;
        float kept = _e40 * _e25;
        unit = metal::max(kept, heaviest);
        float _e46 = unit;
        boost = 256.0 / _e46;
        float _e50 = unit;
        factor_1 = kept / _e50;
    }
    bool _e54 = row_1.exists;
    if (_e54) {
        put_shares(in_tile_2, part, shares, cells, boost);
    }
    uint _e56 = first_block;
    if (block_8 != _e56) {
        float _e58 = factor_1;
        rescale(_e58, row_1, in_tile_2, part, strip, first_column, multiplies, totals, table);
    }
    metal::threadgroup_barrier(metal::mem_flags::mem_threadgroup);
    return;
}

uint take_blocks(
    uint first_2,
    constant type_5& arrays,
    constant Parameters& p,
    device type_10 const& page_table_words,
    thread Sequence& sequence,
    device type_10 const& mask_words,
    thread Row& row_1,
    device type_10 const& elements_0_words,
    device type_14 const& pieces_0_,
    device type_10 const& elements_1_words,
    device type_14 const& pieces_1_,
    thread uint& index_1,
    thread uint& in_tile_2,
    thread uint& part,
    thread Sight& sight_2,
    thread metal::uint2& span,
    thread type_16& scores,
    thread type_16& shares,
    thread uint& hidden,
    thread float& top_1,
    thread float& sum,
    threadgroup metal::atomic_uint& lost_page,
    threadgroup type_17& exchanged,
    thread Place& place_4,
    thread type_18& requested_0_,
    thread type_18& requested_1_,
    thread uint& strip,
    thread uint& first_column,
    thread bool& multiplies,
    thread uint& first_block,
    threadgroup metal::atomic_uint& unusual_at,
    threadgroup metal::atomic_uint& doubted_at,
    thread float& query_size,
    threadgroup type_19& cells,
    thread type_21& queries,
    thread type_22& totals,
    device type_23 const& zeros,
    thread type_24& narrowed_0_,
    thread type_24& narrowed_1_,
    threadgroup type_27& sizes,
    threadgroup type_28& table,
    thread float& unit,
    thread float& boost,
    constant _mslBufferSizes& _buffer_sizes
) {
    uint block_9 = {};
    bool unusual_3 = {};
    bool again = {};
    block_9 = first_2;
    while(true) {
        uint _e4 = block_9;
        uint _e5 = after(_e4);
        uint _e6 = block_9;
        bool _e9 = put_keys(_e6 + BLOCK, arrays, p, row_1, elements_0_words, elements_1_words, index_1, exchanged, place_4, requested_0_, requested_1_, unusual_at, cells, narrowed_0_, narrowed_1_, sizes, _buffer_sizes);
        unusual_3 = _e9;
        request(_e5, arrays, p, page_table_words, sequence, row_1, pieces_0_, pieces_1_, index_1, span, lost_page, place_4, requested_0_, requested_1_, _buffer_sizes);
        bool _e11 = multiplies;
        if (_e11) {
            multiply_keys(strip, first_column, cells, queries, zeros, table, _buffer_sizes);
        }
        metal::threadgroup_barrier(metal::mem_flags::mem_threadgroup);
        put_1_(index_1, cells, narrowed_1_);
        uint _e12 = block_9;
        float _e13 = weigh_first(_e12, arrays, p, sequence, mask_words, in_tile_2, part, sight_2, scores, shares, hidden, top_1, doubted_at, query_size, cells, sizes, table, unit, boost, _buffer_sizes);
        metal::threadgroup_barrier(metal::mem_flags::mem_threadgroup);
        bool _e14 = unusual_3;
        uint _e16 = metal::atomic_load_explicit(&doubted_at, metal::memory_order_relaxed);
        uint _e17 = block_9;
        again = _e14 | (_e16 == (_e17 + BLOCK));
        bool _e22 = again;
        if (!(_e22)) {
            float _e25 = sum;
            sum = _e25 + _e13;
        }
        bool _e27 = again;
        uint _e30 = span.y;
        if (_e27 | (_e5 >= _e30)) {
            break;
        }
        bool _e34 = multiplies;
        if (_e34) {
            add_values(strip, first_column, cells, totals);
        }
        block_9 = _e5;
    }
    bool _e35 = again;
    if (_e35) {
        uint _e36 = block_9;
        bool _e37 = unusual_3;
        weigh_again(_e36, _e37, arrays, p, sequence, mask_words, row_1, index_1, in_tile_2, part, sight_2, scores, shares, hidden, top_1, sum, exchanged, strip, first_column, multiplies, first_block, query_size, cells, totals, sizes, table, unit, boost, _buffer_sizes);
    }
    bool _e39 = multiplies;
    if (_e39) {
        add_values(strip, first_column, cells, totals);
    }
    uint _e40 = block_9;
    return _e40;
}

void leave_totals(
    uint at_31,
    constant Parameters& p,
    thread Row& row_1,
    device type_15& lanes,
    thread uint& in_tile_2,
    thread uint& part,
    thread uint& strip,
    thread uint& first_column,
    thread bool& multiplies,
    thread type_22& totals,
    threadgroup type_28& table,
    thread float& unit,
    constant _mslBufferSizes& _buffer_sizes
) {
    bool local_44 = {};
    bool local_45 = {};
    bool local_46 = {};
    bool local_47 = {};
    bool local_48 = {};
    bool local_49 = {};
    bool local_50 = {};
    bool local_51 = {};
    {
        show(0u, strip, first_column, multiplies, totals, table);
        {
            uint _e4 = part;
            uint quad_1 = (0u + (2u * _e4)) + 0u;
            bool _e12 = row_1.exists;
            if (_e12) {
                uint _e15 = quads(p);
                local_44 = quad_1 < _e15;
            } else {
                local_44 = false;
            }
            bool _e18 = local_44;
            if (_e18) {
                uint _e23 = own_quad(0u, in_tile_2, part);
                metal::float4 _e24 = quad_at(_e23, table);
                float _e28 = unit;
                lanes[at_31 + quad_1] = (_e24 * 0.0000009536743) * _e28;
            }
        }
        {
            uint _e32 = part;
            uint quad_2 = (0u + (2u * _e32)) + 1u;
            bool _e40 = row_1.exists;
            if (_e40) {
                uint _e43 = quads(p);
                local_45 = quad_2 < _e43;
            } else {
                local_45 = false;
            }
            bool _e46 = local_45;
            if (_e46) {
                uint _e51 = own_quad(1u, in_tile_2, part);
                metal::float4 _e52 = quad_at(_e51, table);
                float _e56 = unit;
                lanes[at_31 + quad_2] = (_e52 * 0.0000009536743) * _e56;
            }
        }
    }
    {
        show(1u, strip, first_column, multiplies, totals, table);
        {
            uint _e61 = part;
            uint quad_3 = (8u + (2u * _e61)) + 0u;
            bool _e69 = row_1.exists;
            if (_e69) {
                uint _e72 = quads(p);
                local_46 = quad_3 < _e72;
            } else {
                local_46 = false;
            }
            bool _e75 = local_46;
            if (_e75) {
                uint _e80 = own_quad(0u, in_tile_2, part);
                metal::float4 _e81 = quad_at(_e80, table);
                float _e85 = unit;
                lanes[at_31 + quad_3] = (_e81 * 0.0000009536743) * _e85;
            }
        }
        {
            uint _e89 = part;
            uint quad_4 = (8u + (2u * _e89)) + 1u;
            bool _e97 = row_1.exists;
            if (_e97) {
                uint _e100 = quads(p);
                local_47 = quad_4 < _e100;
            } else {
                local_47 = false;
            }
            bool _e103 = local_47;
            if (_e103) {
                uint _e108 = own_quad(1u, in_tile_2, part);
                metal::float4 _e109 = quad_at(_e108, table);
                float _e113 = unit;
                lanes[at_31 + quad_4] = (_e109 * 0.0000009536743) * _e113;
            }
        }
    }
    {
        show(2u, strip, first_column, multiplies, totals, table);
        {
            uint _e118 = part;
            uint quad_5 = (16u + (2u * _e118)) + 0u;
            bool _e126 = row_1.exists;
            if (_e126) {
                uint _e129 = quads(p);
                local_48 = quad_5 < _e129;
            } else {
                local_48 = false;
            }
            bool _e132 = local_48;
            if (_e132) {
                uint _e137 = own_quad(0u, in_tile_2, part);
                metal::float4 _e138 = quad_at(_e137, table);
                float _e142 = unit;
                lanes[at_31 + quad_5] = (_e138 * 0.0000009536743) * _e142;
            }
        }
        {
            uint _e146 = part;
            uint quad_6 = (16u + (2u * _e146)) + 1u;
            bool _e154 = row_1.exists;
            if (_e154) {
                uint _e157 = quads(p);
                local_49 = quad_6 < _e157;
            } else {
                local_49 = false;
            }
            bool _e160 = local_49;
            if (_e160) {
                uint _e165 = own_quad(1u, in_tile_2, part);
                metal::float4 _e166 = quad_at(_e165, table);
                float _e170 = unit;
                lanes[at_31 + quad_6] = (_e166 * 0.0000009536743) * _e170;
            }
        }
    }
    {
        show(3u, strip, first_column, multiplies, totals, table);
        {
            uint _e175 = part;
            uint quad_7 = (24u + (2u * _e175)) + 0u;
            bool _e183 = row_1.exists;
            if (_e183) {
                uint _e186 = quads(p);
                local_50 = quad_7 < _e186;
            } else {
                local_50 = false;
            }
            bool _e189 = local_50;
            if (_e189) {
                uint _e194 = own_quad(0u, in_tile_2, part);
                metal::float4 _e195 = quad_at(_e194, table);
                float _e199 = unit;
                lanes[at_31 + quad_7] = (_e195 * 0.0000009536743) * _e199;
            }
        }
        {
            uint _e203 = part;
            uint quad_8 = (24u + (2u * _e203)) + 1u;
            bool _e211 = row_1.exists;
            if (_e211) {
                uint _e214 = quads(p);
                local_51 = quad_8 < _e214;
            } else {
                local_51 = false;
            }
            bool _e217 = local_51;
            if (_e217) {
                uint _e222 = own_quad(1u, in_tile_2, part);
                metal::float4 _e223 = quad_at(_e222, table);
                float _e227 = unit;
                lanes[at_31 + quad_8] = (_e223 * 0.0000009536743) * _e227;
                return;
            } else {
                return;
            }
        }
    }
}

struct main_Input {
};
[[max_total_threads_per_threadgroup(128)]] kernel void main_(
  uint index_2 [[thread_index_in_threadgroup]]
, metal::uint3 group [[threadgroup_position_in_grid]]
, metal::uint3 groups [[threadgroups_per_grid]]
, uint subgroup [[simdgroup_index_in_threadgroup]]
, uint subgroups [[simdgroups_per_threadgroup]]
, constant type_5& arrays [[user(fake0)]]
, constant Parameters& p [[user(fake0)]]
, device type_10 const& key_counts_words [[user(fake0)]]
, device type_10 const& query_counts_words [[user(fake0)]]
, device type_10 const& first_positions_words [[user(fake0)]]
, device type_10 const& page_table_words [[user(fake0)]]
, device metal::atomic_uint& status [[user(fake0)]]
, device type_10 const& mask_words [[user(fake0)]]
, device type_10 const& q_words [[user(fake0)]]
, device type_10 const& elements_0_words [[user(fake0)]]
, device type_14 const& pieces_0_ [[user(fake0)]]
, device type_10 const& elements_1_words [[user(fake0)]]
, device type_14 const& pieces_1_ [[user(fake0)]]
, device type_15& lanes [[user(fake0)]]
, threadgroup metal::atomic_uint& lost_page
, threadgroup type_17& exchanged
, threadgroup metal::atomic_uint& unusual_at
, threadgroup metal::atomic_uint& doubted_at
, threadgroup type_19& cells
, device type_23 const& zeros [[user(fake0)]]
, threadgroup type_27& sizes
, threadgroup type_28& table
, constant _mslBufferSizes& _buffer_sizes [[user(fake0)]]
) {
    Sequence sequence = {};
    Row row_1 = {};
    uint index_1 = {};
    uint in_tile_2 = {};
    uint part = {};
    Sight sight_2 = {};
    metal::uint2 span = {};
    type_16 scores = {};
    type_16 shares = {};
    uint hidden = {};
    float top_1 = -340282350000000000000000000000000000000.0;
    float sum = {};
    Place place_4 = {};
    type_18 requested_0_ = {};
    type_18 requested_1_ = {};
    uint strip = {};
    uint first_column = {};
    bool multiplies = {};
    uint first_block = {};
    float query_size = {};
    type_21 queries = {};
    type_22 totals = {};
    type_24 narrowed_0_ = {};
    type_24 narrowed_1_ = {};
    float unit = 0.000000000000000000000000000000000770372;
    float boost = 332307000000000000000000000000000000.0;
    const Thread thread_ = { index_2, {}, group, groups, subgroup, subgroups };
    bool local = {};
    uint block = {};
    bool local_1 = {};
    float all = 0.0;
    uint i = 0u;
    index_1 = thread_.index;
    uint _e5 = index_1;
    in_tile_2 = naga_div(_e5, PARTS);
    uint _e10 = index_1;
    part = naga_mod(_e10, PARTS);
    uint _e17 = in_tile_2;
    Row _e18 = row_of(thread_.group.y, _e17, p);
    row_1 = _e18;
    uint _e21 = row_1.sequence;
    open_sequence(_e21, arrays, p, key_counts_words, query_counts_words, first_positions_words, status, sequence, _buffer_sizes);
    Row _e24 = row_1;
    Sight _e25 = sight_of(_e24, arrays, p, status, sequence, mask_words, _buffer_sizes);
    sight_2 = _e25;
    metal::uint2 _e29 = hull(thread_.group.y, p, sequence);
    span = _e29;
    uint _e32 = span.x;
    uint first_run = naga_div(_e32, RUN) + thread_.group.x;
    uint _e41 = in_tile_2;
    uint _e44 = entry(thread_.group.y, _e41, thread_.group.x, p);
    uint _e47 = span.x;
    float first_lane = static_cast<float>(naga_mod(naga_div(_e47, RUN), LANES));
    uint _e57 = span.y;
    if ((first_run * RUN) >= _e57) {
        bool _e61 = row_1.exists;
        if (_e61) {
            uint _e65 = part;
            local = _e65 == 0u;
        } else {
            local = false;
        }
        bool _e69 = local;
        if (_e69) {
            lanes[_e44] = metal::float4(LOWEST, 0.0, first_lane, 0.0);
        }
        return;
    }
    uint _e77 = index_1;
    if (_e77 == 0u) {
        metal::atomic_store_explicit(&lost_page, 0u, metal::memory_order_relaxed);
    }
    metal::threadgroup_barrier(metal::mem_flags::mem_threadgroup);
    uint _e86 = span.x;
    block = metal::max(first_run * RUN, naga_div(_e86, BLOCK) * BLOCK);
    uint _e93 = block;
    begin(thread_, _e93, arrays, p, page_table_words, sequence, row_1, q_words, pieces_0_, pieces_1_, index_1, in_tile_2, part, span, lost_page, exchanged, place_4, requested_0_, requested_1_, strip, first_column, multiplies, first_block, unusual_at, doubted_at, query_size, cells, queries, totals, zeros, _buffer_sizes);
    while(true) {
        uint _e94 = block;
        uint _e97 = span.y;
        if (_e94 < _e97) {
        } else {
            break;
        }
        {
            uint _e99 = block;
            uint _e100 = take_blocks(_e99, arrays, p, page_table_words, sequence, mask_words, row_1, elements_0_words, pieces_0_, elements_1_words, pieces_1_, index_1, in_tile_2, part, sight_2, span, scores, shares, hidden, top_1, sum, lost_page, exchanged, place_4, requested_0_, requested_1_, strip, first_column, multiplies, first_block, unusual_at, doubted_at, query_size, cells, queries, totals, zeros, narrowed_0_, narrowed_1_, sizes, table, unit, boost, _buffer_sizes);
            uint _e101 = after(_e100);
            block = _e101;
        }
    }
    leave_totals(_e44 + 1u, p, row_1, lanes, in_tile_2, part, strip, first_column, multiplies, totals, table, unit, _buffer_sizes);
    metal::threadgroup_barrier(metal::mem_flags::mem_threadgroup);
    uint _e106 = index_1;
    float _e109 = sum;
    exchanged.inner[_e106] = _e109;
    metal::threadgroup_barrier(metal::mem_flags::mem_threadgroup);
    bool _e112 = row_1.exists;
    if (_e112) {
        uint _e116 = part;
        local_1 = _e116 == 0u;
    } else {
        local_1 = false;
    }
    bool _e120 = local_1;
    if (_e120) {
        bool loop_init_6 = true;
        while(true) {
            if (!loop_init_6) {
                uint _e138 = i;
                i = _e138 + 1u;
            }
            loop_init_6 = false;
            uint _e125 = i;
            if (_e125 < PARTS) {
            } else {
                break;
            }
            {
                float _e128 = all;
                uint _e131 = index_1;
                uint _e132 = i;
                float _e135 = exchanged.inner[_e131 + _e132];
                all = _e128 + _e135;
            }
        }
        uint _e141 = metal::atomic_load_explicit(&lost_page, metal::memory_order_relaxed);
        bool lost = _e141 != 0u;
        if (lost) {
            uint _e146 = metal::atomic_fetch_or_explicit(&status, BAD_INDEX, metal::memory_order_relaxed);
        }
        float _e150 = top_1;
        float _e151 = all;
        lanes[_e44] = metal::float4(_e150, lost ? -1.0 : _e151, first_lane, 0.0);
        return;
    } else {
        return;
    }
}
