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
    uint size9;
    uint size10;
    uint size11;
    uint size12;
    uint size13;
    uint size14;
    uint size15;
    uint size16;
    uint size30;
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
struct type_5 {
    Array inner[16];
};
struct Parameters {
    uint keys;
    uint queries;
    uint pages;
    uint slots;
    uint ring;
    uint group;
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
typedef metal::float4 type_14[1];
struct type_15 {
    metal::float4 inner[4];
};
struct type_16 {
    uint inner[32];
};
struct type_17 {
    metal::float2 inner[128];
};
struct type_18 {
    metal::uint2 inner[128];
};
struct type_19 {
    half inner[2176];
};
struct type_20 {
    metal::float2 inner[16];
};
struct type_21 {
    metal::int2 inner[32];
};
struct type_22 {
    half inner[4352];
};
typedef float type_23[1];
struct type_24 {
    float inner[2112];
};
struct type_26 {
    half inner[640];
};
constant uint SUBGROUPS = 1u;
constant uint SIDE = 8u;
constant uint TEAMS = 4u;
constant uint WIDTH_0_ = 128u;
constant uint WIDTH_1_ = 128u;
constant uint ROWS = 16u;
constant uint QUADS = 4u;
constant uint TYPE = 3u;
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
constant uint BLOCK = 32u;
constant uint PARTS = 8u;
constant uint LOADERS = 4u;
constant uint QUERY_PITCH = 136u;
constant uint PAIRS_0_ = 16u;
constant uint PAIRS_1_ = 16u;
constant uint PITCH = 136u;
constant uint RESULT_PITCH = 132u;
constant uint SHARE_PITCH = 40u;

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

uint unrolled(
    uint count
) {
    return count;
}

float from_bits(
    uint bits
) {
    return as_type<float>(bits);
}

uint magnitude(
    float value
) {
    return as_type<uint>(value) & 2147483647u;
}

bool is_minus_infinity(
    float value_1
) {
    return as_type<uint>(value_1) == 4286578688u;
}

float power_of_two(
    int exponent
) {
    float _e6 = from_bits(static_cast<uint>(as_type<int>(as_type<uint>(exponent) + as_type<uint>(127))) << 23u);
    return _e6;
}

metal::float4 times_power_of_two(
    metal::float4 value_2,
    int exponent_1
) {
    int half_ = metal::clamp(exponent_1 >> 1u, -126, 126);
    float _e7 = power_of_two(half_);
    float _e12 = power_of_two(as_type<int>(as_type<uint>(half_) + as_type<uint>(exponent_1 & 1)));
    return (value_2 * _e7) * _e12;
}

int shift_for_f16_(
    uint largest
) {
    return as_type<int>(as_type<uint>(141) - as_type<uint>(static_cast<int>(metal::max(largest >> 23u, 15u))));
}

float share(
    float value_3,
    float top_1
) {
    return (value_3 == top_1) ? 1.0 : metal::exp2(metal::max(value_3 - top_1, -200.0) * LOG2_E);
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
    float value_4
) {
    uint _e2 = magnitude(value_4);
    uint sign = (as_type<uint>(value_4) >> 16u) & 32768u;
    if (kind_1 == F32_) {
        return as_type<uint>(value_4);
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
    float value_5
) {
    uint _e2 = narrow(kind_2, value_5);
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
    uint kv_head_2 = naga_mod(plane, _e25);
    uint _e29 = p.height;
    if (in_tile < _e29) {
        uint _e35 = p.queries;
        uint _e38 = p.ratio;
        local_2 = row_2 < (_e35 * _e38);
    } else {
        local_2 = false;
    }
    bool exists = local_2;
    uint _e45 = p.kv_heads;
    uint _e49 = p.ratio;
    uint _e53 = p.ratio;
    uint _e58 = p.ratio;
    return Row {exists, {}, naga_div(plane, _e45), kv_head_2, (kv_head_2 * _e49) + naga_mod(row_2, _e53), naga_div(row_2, _e58)};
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
    uint halves = static_cast<uint>(kind_3 != F32_);
    uint _e6 = key_counts_word(at_1 >> halves, key_counts_words, _buffer_sizes);
    float _e11 = widen(kind_3, _e6 >> ((at_1 & halves) * 16u));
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
    uint halves_1 = static_cast<uint>(kind_4 != F32_);
    uint _e6 = query_counts_word(at_4 >> halves_1, query_counts_words, _buffer_sizes);
    float _e11 = widen(kind_4, _e6 >> ((at_4 & halves_1) * 16u));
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
    uint halves_2 = static_cast<uint>(kind_5 != F32_);
    uint _e6 = first_positions_word(at_7 >> halves_2, first_positions_words, _buffer_sizes);
    float _e11 = widen(kind_5, _e6 >> ((at_7 & halves_2) * 16u));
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
    uint halves_3 = static_cast<uint>(kind_6 != F32_);
    uint _e6 = page_table_word(at_10 >> halves_3, page_table_words, _buffer_sizes);
    float _e11 = widen(kind_6, _e6 >> ((at_10 & halves_3) * 16u));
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
    uint _e3 = p.keys;
    uint _e6 = p.queries;
    counts = metal::uint2(_e3, _e6);
    uint _e11 = key_counts_kind(arrays);
    if (_e11 != 0u) {
        uint _e18 = key_counts_row(0u, 0u, 0u, arrays);
        uint _e20 = key_counts_word(_e18 + index, key_counts_words, _buffer_sizes);
        counts.x = _e20;
    }
    uint _e21 = query_counts_kind(arrays);
    if (_e21 != 0u) {
        uint _e28 = query_counts_row(0u, 0u, 0u, arrays);
        uint _e30 = query_counts_word(_e28 + index, query_counts_words, _buffer_sizes);
        counts.y = _e30;
    }
    uint _e31 = first_positions_kind(arrays);
    if (_e31 != 0u) {
        uint _e37 = first_positions_row(0u, 0u, 0u, arrays);
        uint _e39 = first_positions_word(_e37 + index, first_positions_words, _buffer_sizes);
        first = as_type<int>(_e39);
    }
    uint _e43 = counts.x;
    uint _e46 = counts.y;
    int _e48 = first;
    sequence = Sequence {index, static_cast<int>(_e43), static_cast<int>(_e46), _e48};
    uint _e51 = counts.x;
    uint _e54 = p.keys;
    if (!((_e51 > _e54))) {
        uint _e60 = counts.y;
        uint _e63 = p.queries;
        local_3 = _e60 > _e63;
    } else {
        local_3 = true;
    }
    bool _e66 = local_3;
    if (!(_e66)) {
        int _e70 = first;
        local_4 = _e70 < -1073741824;
    } else {
        local_4 = true;
    }
    bool _e74 = local_4;
    if (!(_e74)) {
        int _e78 = first;
        local_5 = _e78 > MAX_EXTENT;
    } else {
        local_5 = true;
    }
    bool _e82 = local_5;
    if (_e82) {
        uint _e85 = metal::atomic_fetch_or_explicit(&status, BAD_INDEX, metal::memory_order_relaxed);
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
    uint _e3 = p.ring;
    if (_e3 == 1u) {
        uint _e8 = sequence.index;
        int _e11 = sequence.first;
        uint _e16 = p.slots;
        return Place {_e8, naga_mod(static_cast<uint>(as_type<int>(as_type<uint>(_e11) + as_type<uint>(key))), _e16), true};
    }
    uint _e20 = page_table_kind(arrays);
    if (_e20 == 0u) {
        uint _e25 = sequence.index;
        return Place {_e25, static_cast<uint>(key), true};
    }
    uint _e33 = sequence.index;
    uint _e34 = page_table_row(0u, 0u, _e33, arrays);
    uint _e38 = p.slots;
    uint _e41 = page_table_word(_e34 + naga_div(static_cast<uint>(key), _e38), page_table_words, _buffer_sizes);
    uint _e45 = p.slots;
    uint _e49 = p.pages;
    return Place {_e41, naga_mod(static_cast<uint>(key), _e45), _e41 < _e49};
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
    uint halves_4 = static_cast<uint>(kind_7 != F32_);
    uint _e6 = mask_word(at_13 >> halves_4, mask_words, _buffer_sizes);
    float _e11 = widen(kind_7, _e6 >> ((at_13 & halves_4) * 16u));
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
    int node = {};
    bool local_8 = {};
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
    uint _e28 = p.mask;
    if (_e28 == TREE) {
        depth = -1;
        node = query_1;
        while(true) {
            int _e33 = node;
            if (_e33 >= 0) {
            } else {
                break;
            }
            {
                int _e37 = depth;
                depth = as_type<int>(as_type<uint>(_e37) + as_type<uint>(1));
                int _e40 = node;
                uint _e44 = sight.path[naga_div(_e40, 32)];
                int _e45 = depth;
                int _e48 = p.window;
                int _e51 = node;
                sight.path[naga_div(_e40, 32)] = _e44 | (static_cast<uint>(_e45 < _e48) << static_cast<uint>(naga_mod(_e51, 32)));
                uint _e60 = mask_row(0u, 0u, row.sequence, arrays);
                int _e61 = node;
                uint _e64 = mask_word(_e60 + static_cast<uint>(_e61), mask_words, _buffer_sizes);
                int parent = as_type<int>(_e64);
                if (!((parent < -1))) {
                    int _e71 = node;
                    local_8 = parent >= _e71;
                } else {
                    local_8 = true;
                }
                bool _e74 = local_8;
                if (_e74) {
                    uint _e77 = metal::atomic_fetch_or_explicit(&status, BAD_INDEX, metal::memory_order_relaxed);
                    Sight _e78 = sight;
                    return _e78;
                }
                node = parent;
            }
        }
        int _e79 = depth;
        int _e82 = p.window;
        depth = metal::min(_e79, as_type<int>(as_type<uint>(_e82) - as_type<uint>(1)));
    }
    int _e86 = depth;
    metal::int2 _e87 = keys_seen(_e86, query_1, p, sequence);
    metal::uint2 _e91 = sight.path;
    uint _e93 = sight.mask;
    return Sight {_e87.x, _e87.y, _e91, _e93};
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
    bool local_9 = {};
    bool local_10 = {};
    bool local_11 = {};
    bool local_12 = {};
    float value_6 = {};
    Score hidden = Score {false, {}, -340282350000000000000000000000000000000.0};
    if (!((key_1 < sight_1.start))) {
        local_9 = key_1 >= sight_1.end;
    } else {
        local_9 = true;
    }
    bool _e14 = local_9;
    if (_e14) {
        return hidden;
    }
    uint _e17 = mask_step(arrays);
    uint at_36 = sight_1.mask + (static_cast<uint>(key_1) * _e17);
    int _e21 = key_of(0, sequence);
    int node_1 = as_type<int>(as_type<uint>(key_1) - as_type<uint>(_e21));
    uint _e25 = p.mask;
    if (_e25 == TREE) {
        local_10 = node_1 >= 0;
    } else {
        local_10 = false;
    }
    bool _e33 = local_10;
    if (_e33) {
        local_11 = ((sight_1.path[naga_div(node_1, 32)] >> static_cast<uint>(naga_mod(node_1, 32))) & 1u) == 0u;
    } else {
        local_11 = false;
    }
    bool _e49 = local_11;
    if (_e49) {
        return hidden;
    }
    uint _e52 = p.mask;
    if (_e52 == BOOLEAN) {
        uint _e59 = mask_word(naga_div(at_36, 4u), mask_words, _buffer_sizes);
        local_12 = ((_e59 >> (naga_mod(at_36, 4u) * 8u)) & 255u) == 0u;
    } else {
        local_12 = false;
    }
    bool _e70 = local_12;
    if (_e70) {
        return hidden;
    }
    float _e73 = p.scale;
    value_6 = product * _e73;
    float _e78 = p.cap;
    if (_e78 > 0.0) {
        float _e83 = p.cap;
        float _e84 = value_6;
        float _e87 = p.cap;
        float _e89 = hyperbolic_tangent(_e84 / _e87);
        value_6 = _e83 * _e89;
    }
    uint _e93 = p.mask;
    if (_e93 == ADDITIVE) {
        float _e96 = mask_load(at_36, arrays, mask_words, _buffer_sizes);
        bool _e97 = is_minus_infinity(_e96);
        if (_e97) {
            return hidden;
        }
        float _e98 = value_6;
        value_6 = _e98 + _e96;
    }
    float _e101 = value_6;
    float _e103 = value_6;
    bool _e104 = is_minus_infinity(_e103);
    return Score {true, {}, _e104 ? LOWEST : _e101};
}

uint q_word(
    uint at_15,
    device type_10 const& q_words,
    constant _mslBufferSizes& _buffer_sizes
) {
    uint _e3 = q_words[at_15];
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
    uint at_16,
    device type_10 const& q_words,
    constant _mslBufferSizes& _buffer_sizes
) {
    uint halves_5 = static_cast<uint>(kind_8 != F32_);
    uint _e6 = q_word(at_16 >> halves_5, q_words, _buffer_sizes);
    float _e11 = widen(kind_8, _e6 >> ((at_16 & halves_5) * 16u));
    return _e11;
}

float q_load(
    uint at_17,
    constant type_5& arrays,
    device type_10 const& q_words,
    constant _mslBufferSizes& _buffer_sizes
) {
    uint _e1 = q_kind(arrays);
    float _e2 = q_load_as(_e1, at_17, q_words, _buffer_sizes);
    return _e2;
}

uint elements_0_word(
    uint at_18,
    device type_10 const& elements_0_words,
    constant _mslBufferSizes& _buffer_sizes
) {
    uint _e3 = elements_0_words[at_18];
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
    uint at_19,
    device type_10 const& elements_0_words,
    constant _mslBufferSizes& _buffer_sizes
) {
    uint halves_6 = static_cast<uint>(kind_9 != F32_);
    uint _e6 = elements_0_word(at_19 >> halves_6, elements_0_words, _buffer_sizes);
    float _e11 = widen(kind_9, _e6 >> ((at_19 & halves_6) * 16u));
    return _e11;
}

float elements_0_load(
    uint at_20,
    constant type_5& arrays,
    device type_10 const& elements_0_words,
    constant _mslBufferSizes& _buffer_sizes
) {
    uint _e1 = elements_0_kind(arrays);
    float _e2 = elements_0_load_as(_e1, at_20, elements_0_words, _buffer_sizes);
    return _e2;
}

uint scales_0_word(
    uint at_21,
    device type_10 const& scales_0_words,
    constant _mslBufferSizes& _buffer_sizes
) {
    uint _e3 = scales_0_words[at_21];
    return _e3;
}

uint scales_0_kind(
    constant type_5& arrays
) {
    uint _e3 = arrays.inner[8].kind;
    return _e3;
}

uint scales_0_step(
    constant type_5& arrays
) {
    uint _e4 = arrays.inner[8].strides.w;
    return _e4;
}

uint scales_0_row(
    uint a_7,
    uint b_7,
    uint c_7,
    constant type_5& arrays
) {
    uint _e6 = arrays.inner[8].offset;
    metal::uint4 _e10 = arrays.inner[8].strides;
    return _e6 + naga_dot_uint3(_e10.xyz, metal::uint3(a_7, b_7, c_7));
}

uint scales_0_deep_row(
    metal::uint2 outer_7,
    metal::uint3 inner_7,
    constant type_5& arrays
) {
    metal::uint2 _e5 = arrays.inner[8].outer_strides;
    uint _e10 = scales_0_row(inner_7.x, inner_7.y, inner_7.z, arrays);
    return naga_dot_uint2(_e5, outer_7) + _e10;
}

float scales_0_load_as(
    uint kind_10,
    uint at_22,
    device type_10 const& scales_0_words,
    constant _mslBufferSizes& _buffer_sizes
) {
    uint halves_7 = static_cast<uint>(kind_10 != F32_);
    uint _e6 = scales_0_word(at_22 >> halves_7, scales_0_words, _buffer_sizes);
    float _e11 = widen(kind_10, _e6 >> ((at_22 & halves_7) * 16u));
    return _e11;
}

float scales_0_load(
    uint at_23,
    constant type_5& arrays,
    device type_10 const& scales_0_words,
    constant _mslBufferSizes& _buffer_sizes
) {
    uint _e1 = scales_0_kind(arrays);
    float _e2 = scales_0_load_as(_e1, at_23, scales_0_words, _buffer_sizes);
    return _e2;
}

uint biases_0_word(
    uint at_24,
    device type_10 const& biases_0_words,
    constant _mslBufferSizes& _buffer_sizes
) {
    uint _e3 = biases_0_words[at_24];
    return _e3;
}

uint biases_0_kind(
    constant type_5& arrays
) {
    uint _e3 = arrays.inner[9].kind;
    return _e3;
}

uint biases_0_step(
    constant type_5& arrays
) {
    uint _e4 = arrays.inner[9].strides.w;
    return _e4;
}

uint biases_0_row(
    uint a_8,
    uint b_8,
    uint c_8,
    constant type_5& arrays
) {
    uint _e6 = arrays.inner[9].offset;
    metal::uint4 _e10 = arrays.inner[9].strides;
    return _e6 + naga_dot_uint3(_e10.xyz, metal::uint3(a_8, b_8, c_8));
}

uint biases_0_deep_row(
    metal::uint2 outer_8,
    metal::uint3 inner_8,
    constant type_5& arrays
) {
    metal::uint2 _e5 = arrays.inner[9].outer_strides;
    uint _e10 = biases_0_row(inner_8.x, inner_8.y, inner_8.z, arrays);
    return naga_dot_uint2(_e5, outer_8) + _e10;
}

float biases_0_load_as(
    uint kind_11,
    uint at_25,
    device type_10 const& biases_0_words,
    constant _mslBufferSizes& _buffer_sizes
) {
    uint halves_8 = static_cast<uint>(kind_11 != F32_);
    uint _e6 = biases_0_word(at_25 >> halves_8, biases_0_words, _buffer_sizes);
    float _e11 = widen(kind_11, _e6 >> ((at_25 & halves_8) * 16u));
    return _e11;
}

float biases_0_load(
    uint at_26,
    constant type_5& arrays,
    device type_10 const& biases_0_words,
    constant _mslBufferSizes& _buffer_sizes
) {
    uint _e1 = biases_0_kind(arrays);
    float _e2 = biases_0_load_as(_e1, at_26, biases_0_words, _buffer_sizes);
    return _e2;
}

metal::float2 pair_0_(
    Place place_1,
    uint kv_head,
    uint column,
    constant type_5& arrays,
    constant Parameters& p,
    device type_10 const& elements_0_words,
    constant _mslBufferSizes& _buffer_sizes
) {
    bool local_13 = {};
    metal::uint2 bits_3 = {};
    bool local_14 = {};
    if (!(!(place_1.found))) {
        uint _e11 = p.widths.x;
        local_13 = column >= _e11;
    } else {
        local_13 = true;
    }
    bool _e14 = local_13;
    if (_e14) {
        return metal::float2(0.0);
    }
    uint _e19 = elements_0_row(place_1.outer, kv_head, place_1.slot, arrays);
    uint at_37 = _e19 + column;
    uint _e27 = p.widths.x;
    bool both = (column + 1u) < _e27;
    uint _e30 = elements_0_word(at_37 >> 1u, elements_0_words, _buffer_sizes);
    bits_3 = metal::uint2(_e30) >> metal::uint2((at_37 & 1u) * 16u, 16u);
    if (both) {
        local_14 = (at_37 & 1u) == 1u;
    } else {
        local_14 = false;
    }
    bool _e44 = local_14;
    if (_e44) {
        uint _e49 = elements_0_word((at_37 >> 1u) + 1u, elements_0_words, _buffer_sizes);
        bits_3.y = _e49;
    }
    uint _e52 = bits_3.x;
    float _e53 = widen(TYPE, _e52);
    uint _e57 = bits_3.y;
    float _e59 = widen(TYPE, both ? _e57 : 0u);
    return metal::float2(_e53, _e59);
}

uint elements_1_word(
    uint at_27,
    device type_10 const& elements_1_words,
    constant _mslBufferSizes& _buffer_sizes
) {
    uint _e3 = elements_1_words[at_27];
    return _e3;
}

uint elements_1_kind(
    constant type_5& arrays
) {
    uint _e3 = arrays.inner[10].kind;
    return _e3;
}

uint elements_1_step(
    constant type_5& arrays
) {
    uint _e4 = arrays.inner[10].strides.w;
    return _e4;
}

uint elements_1_row(
    uint a_9,
    uint b_9,
    uint c_9,
    constant type_5& arrays
) {
    uint _e6 = arrays.inner[10].offset;
    metal::uint4 _e10 = arrays.inner[10].strides;
    return _e6 + naga_dot_uint3(_e10.xyz, metal::uint3(a_9, b_9, c_9));
}

uint elements_1_deep_row(
    metal::uint2 outer_9,
    metal::uint3 inner_9,
    constant type_5& arrays
) {
    metal::uint2 _e5 = arrays.inner[10].outer_strides;
    uint _e10 = elements_1_row(inner_9.x, inner_9.y, inner_9.z, arrays);
    return naga_dot_uint2(_e5, outer_9) + _e10;
}

float elements_1_load_as(
    uint kind_12,
    uint at_28,
    device type_10 const& elements_1_words,
    constant _mslBufferSizes& _buffer_sizes
) {
    uint halves_9 = static_cast<uint>(kind_12 != F32_);
    uint _e6 = elements_1_word(at_28 >> halves_9, elements_1_words, _buffer_sizes);
    float _e11 = widen(kind_12, _e6 >> ((at_28 & halves_9) * 16u));
    return _e11;
}

float elements_1_load(
    uint at_29,
    constant type_5& arrays,
    device type_10 const& elements_1_words,
    constant _mslBufferSizes& _buffer_sizes
) {
    uint _e1 = elements_1_kind(arrays);
    float _e2 = elements_1_load_as(_e1, at_29, elements_1_words, _buffer_sizes);
    return _e2;
}

uint scales_1_word(
    uint at_30,
    device type_10 const& scales_1_words,
    constant _mslBufferSizes& _buffer_sizes
) {
    uint _e3 = scales_1_words[at_30];
    return _e3;
}

uint scales_1_kind(
    constant type_5& arrays
) {
    uint _e3 = arrays.inner[11].kind;
    return _e3;
}

uint scales_1_step(
    constant type_5& arrays
) {
    uint _e4 = arrays.inner[11].strides.w;
    return _e4;
}

uint scales_1_row(
    uint a_10,
    uint b_10,
    uint c_10,
    constant type_5& arrays
) {
    uint _e6 = arrays.inner[11].offset;
    metal::uint4 _e10 = arrays.inner[11].strides;
    return _e6 + naga_dot_uint3(_e10.xyz, metal::uint3(a_10, b_10, c_10));
}

uint scales_1_deep_row(
    metal::uint2 outer_10,
    metal::uint3 inner_10,
    constant type_5& arrays
) {
    metal::uint2 _e5 = arrays.inner[11].outer_strides;
    uint _e10 = scales_1_row(inner_10.x, inner_10.y, inner_10.z, arrays);
    return naga_dot_uint2(_e5, outer_10) + _e10;
}

float scales_1_load_as(
    uint kind_13,
    uint at_31,
    device type_10 const& scales_1_words,
    constant _mslBufferSizes& _buffer_sizes
) {
    uint halves_10 = static_cast<uint>(kind_13 != F32_);
    uint _e6 = scales_1_word(at_31 >> halves_10, scales_1_words, _buffer_sizes);
    float _e11 = widen(kind_13, _e6 >> ((at_31 & halves_10) * 16u));
    return _e11;
}

float scales_1_load(
    uint at_32,
    constant type_5& arrays,
    device type_10 const& scales_1_words,
    constant _mslBufferSizes& _buffer_sizes
) {
    uint _e1 = scales_1_kind(arrays);
    float _e2 = scales_1_load_as(_e1, at_32, scales_1_words, _buffer_sizes);
    return _e2;
}

uint biases_1_word(
    uint at_33,
    device type_10 const& biases_1_words,
    constant _mslBufferSizes& _buffer_sizes
) {
    uint _e3 = biases_1_words[at_33];
    return _e3;
}

uint biases_1_kind(
    constant type_5& arrays
) {
    uint _e3 = arrays.inner[12].kind;
    return _e3;
}

uint biases_1_step(
    constant type_5& arrays
) {
    uint _e4 = arrays.inner[12].strides.w;
    return _e4;
}

uint biases_1_row(
    uint a_11,
    uint b_11,
    uint c_11,
    constant type_5& arrays
) {
    uint _e6 = arrays.inner[12].offset;
    metal::uint4 _e10 = arrays.inner[12].strides;
    return _e6 + naga_dot_uint3(_e10.xyz, metal::uint3(a_11, b_11, c_11));
}

uint biases_1_deep_row(
    metal::uint2 outer_11,
    metal::uint3 inner_11,
    constant type_5& arrays
) {
    metal::uint2 _e5 = arrays.inner[12].outer_strides;
    uint _e10 = biases_1_row(inner_11.x, inner_11.y, inner_11.z, arrays);
    return naga_dot_uint2(_e5, outer_11) + _e10;
}

float biases_1_load_as(
    uint kind_14,
    uint at_34,
    device type_10 const& biases_1_words,
    constant _mslBufferSizes& _buffer_sizes
) {
    uint halves_11 = static_cast<uint>(kind_14 != F32_);
    uint _e6 = biases_1_word(at_34 >> halves_11, biases_1_words, _buffer_sizes);
    float _e11 = widen(kind_14, _e6 >> ((at_34 & halves_11) * 16u));
    return _e11;
}

float biases_1_load(
    uint at_35,
    constant type_5& arrays,
    device type_10 const& biases_1_words,
    constant _mslBufferSizes& _buffer_sizes
) {
    uint _e1 = biases_1_kind(arrays);
    float _e2 = biases_1_load_as(_e1, at_35, biases_1_words, _buffer_sizes);
    return _e2;
}

metal::float2 pair_1_(
    Place place_2,
    uint kv_head_1,
    uint column_1,
    constant type_5& arrays,
    constant Parameters& p,
    device type_10 const& elements_1_words,
    constant _mslBufferSizes& _buffer_sizes
) {
    bool local_15 = {};
    metal::uint2 bits_4 = {};
    bool local_16 = {};
    if (!(!(place_2.found))) {
        uint _e11 = p.widths.y;
        local_15 = column_1 >= _e11;
    } else {
        local_15 = true;
    }
    bool _e14 = local_15;
    if (_e14) {
        return metal::float2(0.0);
    }
    uint _e19 = elements_1_row(place_2.outer, kv_head_1, place_2.slot, arrays);
    uint at_38 = _e19 + column_1;
    uint _e27 = p.widths.y;
    bool both_1 = (column_1 + 1u) < _e27;
    uint _e30 = elements_1_word(at_38 >> 1u, elements_1_words, _buffer_sizes);
    bits_4 = metal::uint2(_e30) >> metal::uint2((at_38 & 1u) * 16u, 16u);
    if (both_1) {
        local_16 = (at_38 & 1u) == 1u;
    } else {
        local_16 = false;
    }
    bool _e44 = local_16;
    if (_e44) {
        uint _e49 = elements_1_word((at_38 >> 1u) + 1u, elements_1_words, _buffer_sizes);
        bits_4.y = _e49;
    }
    uint _e52 = bits_4.x;
    float _e53 = widen(TYPE, _e52);
    uint _e57 = bits_4.y;
    float _e59 = widen(TYPE, both_1 ? _e57 : 0u);
    return metal::float2(_e53, _e59);
}

float query_element(
    uint column_2,
    constant type_5& arrays,
    constant Parameters& p,
    device type_10 const& q_words,
    thread Row& row_1,
    constant _mslBufferSizes& _buffer_sizes
) {
    bool local_17 = {};
    bool _e3 = row_1.exists;
    if (!(!(_e3))) {
        uint _e11 = p.widths.x;
        local_17 = column_2 >= _e11;
    } else {
        local_17 = true;
    }
    bool _e14 = local_17;
    if (_e14) {
        return 0.0;
    }
    uint _e19 = row_1.sequence;
    uint _e22 = row_1.head;
    uint _e25 = row_1.query;
    uint _e26 = q_row(_e19, _e22, _e25, arrays);
    float _e28 = q_load_as(TYPE, _e26 + column_2, q_words, _buffer_sizes);
    return _e28;
}

metal::uint2 hull(
    uint tile_2,
    constant Parameters& p,
    thread Sequence& sequence
) {
    bool local_18 = {};
    Row _e2 = row_of(tile_2, 0u, p);
    uint _e7 = p.mask;
    int first_2 = (_e7 == TREE) ? 0 : static_cast<int>(_e2.query);
    uint _e14 = p.height;
    Row _e17 = row_of(tile_2, _e14 - 1u, p);
    int _e22 = sequence.queries;
    int last_1 = metal::min(static_cast<int>(_e17.query), as_type<int>(as_type<uint>(_e22) - as_type<uint>(1)));
    metal::int2 _e26 = keys_seen(first_2, last_1, p, sequence);
    int _e31 = sequence.first;
    if (first_2 <= last_1) {
        local_18 = _e26.x < _e26.y;
    } else {
        local_18 = false;
    }
    bool _e42 = local_18;
    return _e42 ? static_cast<metal::uint2>(as_type<metal::int2>(as_type<metal::uint2>(_e26) + as_type<metal::uint2>(metal::int2(_e31)))) : metal::uint2(0u);
}

metal::int2 shifts_among(
    Thread thread_3,
    uint count_1,
    metal::uint2 own,
    threadgroup type_18& largest_1
) {
    metal::uint2 all_1 = {};
    uint i_5 = 0u;
    largest_1.inner[thread_3.index] = own;
    metal::threadgroup_barrier(metal::mem_flags::mem_threadgroup);
    all_1 = own;
    bool loop_init = true;
    while(true) {
        if (!loop_init) {
            uint _e23 = i_5;
            i_5 = _e23 + 1u;
        }
        loop_init = false;
        uint _e9 = i_5;
        uint _e10 = unrolled(count_1);
        if (_e9 < _e10) {
        } else {
            break;
        }
        {
            metal::uint2 _e12 = all_1;
            uint _e17 = i_5;
            metal::uint2 _e20 = largest_1.inner[(naga_div(thread_3.index, count_1) * count_1) + _e17];
            all_1 = metal::max(_e12, _e20);
        }
    }
    uint _e26 = all_1.x;
    int _e27 = shift_for_f16_(_e26);
    uint _e29 = all_1.y;
    int _e30 = shift_for_f16_(_e29);
    return metal::int2(_e27, _e30);
}

void take_queries(
    Thread thread_4,
    constant type_5& arrays,
    constant Parameters& p,
    device type_10 const& q_words,
    thread Row& row_1,
    thread uint& in_tile_2,
    thread uint& part,
    thread int& query_shift,
    threadgroup type_18& largest_1,
    threadgroup type_19& queries,
    constant _mslBufferSizes& _buffer_sizes
) {
    uint own_1 = 0u;
    uint column_3 = {};
    uint column_4 = {};
    uint _e4 = part;
    column_3 = _e4;
    bool loop_init_1 = true;
    while(true) {
        if (!loop_init_1) {
            uint _e15 = column_3;
            column_3 = _e15 + PARTS;
        }
        loop_init_1 = false;
        uint _e6 = column_3;
        uint _e8 = unrolled(WIDTH_0_);
        if (_e6 < _e8) {
        } else {
            break;
        }
        {
            uint _e10 = own_1;
            uint _e11 = column_3;
            float _e12 = query_element(_e11, arrays, p, q_words, row_1, _buffer_sizes);
            uint _e13 = magnitude(_e12);
            own_1 = metal::max(_e10, _e13);
        }
    }
    uint _e20 = own_1;
    metal::int2 _e22 = shifts_among(thread_4, PARTS, metal::uint2(_e20), largest_1);
    query_shift = _e22.x;
    uint _e25 = part;
    column_4 = _e25;
    bool loop_init_2 = true;
    while(true) {
        if (!loop_init_2) {
            uint _e46 = column_4;
            column_4 = _e46 + PARTS;
        }
        loop_init_2 = false;
        uint _e27 = column_4;
        uint _e29 = unrolled(WIDTH_0_);
        if (_e27 < _e29) {
        } else {
            break;
        }
        {
            uint _e33 = in_tile_2;
            uint _e36 = column_4;
            uint _e39 = column_4;
            float _e40 = query_element(_e39, arrays, p, q_words, row_1, _buffer_sizes);
            int _e42 = query_shift;
            float _e43 = power_of_two(_e42);
            queries.inner[(_e33 * QUERY_PITCH) + _e36] = static_cast<half>(_e40 * _e43);
        }
    }
    metal::threadgroup_barrier(metal::mem_flags::mem_threadgroup);
    return;
}

uint hold_0_(
    Thread thread_5,
    Place place_3,
    constant type_5& arrays,
    constant Parameters& p,
    device type_10 const& elements_0_words,
    thread Row& row_1,
    thread type_20& held_0_,
    constant _mslBufferSizes& _buffer_sizes
) {
    uint most = 0u;
    uint i_6 = 0u;
    bool loop_init_3 = true;
    while(true) {
        if (!loop_init_3) {
            uint _e34 = i_6;
            i_6 = _e34 + 1u;
        }
        loop_init_3 = false;
        uint _e6 = i_6;
        uint _e8 = unrolled(PAIRS_0_);
        if (_e6 < _e8) {
        } else {
            break;
        }
        {
            uint _e12 = row_1.kv_head;
            uint _e13 = i_6;
            metal::float2 _e22 = pair_0_(place_3, _e12, 2u * ((_e13 * LOADERS) + naga_mod(thread_5.index, LOADERS)), arrays, p, elements_0_words, _buffer_sizes);
            uint _e24 = i_6;
            held_0_.inner[_e24] = _e22;
            uint _e26 = most;
            uint _e28 = magnitude(_e22.x);
            uint _e30 = magnitude(_e22.y);
            most = metal::max(_e26, metal::max(_e28, _e30));
        }
    }
    uint _e36 = most;
    return _e36;
}

uint hold_1_(
    Thread thread_6,
    Place place_4,
    constant type_5& arrays,
    constant Parameters& p,
    device type_10 const& elements_1_words,
    thread Row& row_1,
    thread type_20& held_1_,
    constant _mslBufferSizes& _buffer_sizes
) {
    uint most_1 = 0u;
    uint i_7 = 0u;
    bool loop_init_4 = true;
    while(true) {
        if (!loop_init_4) {
            uint _e34 = i_7;
            i_7 = _e34 + 1u;
        }
        loop_init_4 = false;
        uint _e6 = i_7;
        uint _e8 = unrolled(PAIRS_1_);
        if (_e6 < _e8) {
        } else {
            break;
        }
        {
            uint _e12 = row_1.kv_head;
            uint _e13 = i_7;
            metal::float2 _e22 = pair_1_(place_4, _e12, 2u * ((_e13 * LOADERS) + naga_mod(thread_6.index, LOADERS)), arrays, p, elements_1_words, _buffer_sizes);
            uint _e24 = i_7;
            held_1_.inner[_e24] = _e22;
            uint _e26 = most_1;
            uint _e28 = magnitude(_e22.x);
            uint _e30 = magnitude(_e22.y);
            most_1 = metal::max(_e26, metal::max(_e28, _e30));
        }
    }
    uint _e36 = most_1;
    return _e36;
}

void put_0_(
    Thread thread_7,
    int shift_1,
    thread type_20& held_0_,
    threadgroup type_22& cached
) {
    uint i_8 = 0u;
    bool loop_init_5 = true;
    while(true) {
        if (!loop_init_5) {
            uint _e39 = i_8;
            i_8 = _e39 + 1u;
        }
        loop_init_5 = false;
        uint _e4 = i_8;
        uint _e6 = unrolled(PAIRS_0_);
        if (_e4 < _e6) {
        } else {
            break;
        }
        {
            uint _e13 = i_8;
            uint at_39 = (naga_div(thread_7.index, LOADERS) * PITCH) + (2u * ((_e13 * LOADERS) + naga_mod(thread_7.index, LOADERS)));
            uint _e24 = i_8;
            metal::float2 _e26 = held_0_.inner[_e24];
            float _e27 = power_of_two(shift_1);
            metal::half2 pair = static_cast<metal::half2>(_e26 * _e27);
            cached.inner[at_39] = pair.x;
            cached.inner[at_39 + 1u] = pair.y;
        }
    }
    return;
}

void put_1_(
    Thread thread_8,
    int shift_2,
    thread type_20& held_1_,
    threadgroup type_22& cached
) {
    uint i_9 = 0u;
    bool loop_init_6 = true;
    while(true) {
        if (!loop_init_6) {
            uint _e39 = i_9;
            i_9 = _e39 + 1u;
        }
        loop_init_6 = false;
        uint _e4 = i_9;
        uint _e6 = unrolled(PAIRS_1_);
        if (_e4 < _e6) {
        } else {
            break;
        }
        {
            uint _e13 = i_9;
            uint at_40 = (naga_div(thread_8.index, LOADERS) * PITCH) + (2u * ((_e13 * LOADERS) + naga_mod(thread_8.index, LOADERS)));
            uint _e24 = i_9;
            metal::float2 _e26 = held_1_.inner[_e24];
            float _e27 = power_of_two(shift_2);
            metal::half2 pair_1 = static_cast<metal::half2>(_e26 * _e27);
            cached.inner[at_40] = pair_1.x;
            cached.inner[at_40 + 1u] = pair_1.y;
        }
    }
    return;
}

metal::simdgroup_float8x8 NagaCooperativeLoad(const device float* ptr, int stride, bool is_row_major) {
    metal::simdgroup_float8x8 m;
    simdgroup_load(m, ptr, stride, 0, is_row_major);
    return m;
}

metal::simdgroup_half8x8 NagaCooperativeLoad(const threadgroup half* ptr, int stride, bool is_row_major) {
    metal::simdgroup_half8x8 m;
    simdgroup_load(m, ptr, stride, 0, is_row_major);
    return m;
}

metal::simdgroup_float8x8 NagaCooperativeMultiplyAdd(const thread metal::simdgroup_half8x8& a, const thread metal::simdgroup_half8x8& b, const thread metal::simdgroup_float8x8& c) {
    metal::simdgroup_float8x8 d;
    simdgroup_multiply_accumulate(d,a,b,c);
    return d;
}

metal::float4 multiply_keys(
    Thread thread_9,
    Place place_5,
    constant type_5& arrays,
    constant Parameters& p,
    device type_10 const& elements_0_words,
    device type_10 const& elements_1_words,
    thread Row& row_1,
    thread uint& in_tile_2,
    thread uint& part,
    thread int& query_shift,
    threadgroup type_18& largest_1,
    threadgroup type_19& queries,
    thread type_20& held_0_,
    thread type_20& held_1_,
    threadgroup type_21& shifts,
    threadgroup type_22& cached,
    device type_23 const& zeros,
    threadgroup type_24& results,
    constant _mslBufferSizes& _buffer_sizes
) {
    uint tile_3 = {};
    metal::simdgroup_float8x8 sums = {};
    uint column_5 = {};
    metal::float4 products = {};
    uint i_10 = 0u;
    uint _e3 = hold_0_(thread_9, place_5, arrays, p, elements_0_words, row_1, held_0_, _buffer_sizes);
    uint _e4 = hold_1_(thread_9, place_5, arrays, p, elements_1_words, row_1, held_1_, _buffer_sizes);
    metal::int2 _e6 = shifts_among(thread_9, LOADERS, metal::uint2(_e3, _e4), largest_1);
    shifts.inner[naga_div(thread_9.index, LOADERS)] = _e6;
    put_0_(thread_9, _e6.x, held_0_, cached);
    metal::threadgroup_barrier(metal::mem_flags::mem_threadgroup);
    tile_3 = naga_mod(thread_9.subgroup, TEAMS);
    bool loop_init_7 = true;
    while(true) {
        if (!loop_init_7) {
            uint _e79 = tile_3;
            tile_3 = _e79 + TEAMS;
        }
        loop_init_7 = false;
        uint _e17 = tile_3;
        if (_e17 < 8u) {
        } else {
            break;
        }
        {
            uint _e20 = tile_3;
            uint _e23 = tile_3;
            metal::uint2 corner = metal::uint2(naga_div(_e20, 4u), naga_mod(_e23, 4u)) * SIDE;
            uint _e32 = p.height;
            if (corner.x >= _e32) {
                break;
            }
            sums = NagaCooperativeLoad(&zeros[0], SIDE, false);
            column_5 = 0u;
            bool loop_init_8 = true;
            while(true) {
                if (!loop_init_8) {
                    uint _e67 = column_5;
                    column_5 = _e67 + SIDE;
                }
                loop_init_8 = false;
                uint _e41 = column_5;
                uint _e43 = unrolled(WIDTH_0_);
                if (_e41 < _e43) {
                } else {
                    break;
                }
                {
                    uint _e52 = column_5;
                    metal::uint2 at_41 = metal::uint2(corner.x * QUERY_PITCH, corner.y * PITCH) + metal::uint2(_e52);
                    metal::simdgroup_half8x8 left = NagaCooperativeLoad(&queries.inner[at_41.x], QUERY_PITCH, false);
                    metal::simdgroup_half8x8 right = NagaCooperativeLoad(&cached.inner[at_41.y], PITCH, true);
                    metal::simdgroup_float8x8 _e65 = sums;
                    sums = NagaCooperativeMultiplyAdd(left, right, _e65);
                }
            }
            uint at_42 = (corner.x * RESULT_PITCH) + corner.y;
            metal::simdgroup_float8x8 _e75 = sums;
            simdgroup_store(_e75, &results.inner[at_42], RESULT_PITCH);
        }
    }
    metal::threadgroup_barrier(metal::mem_flags::mem_threadgroup);
    put_1_(thread_9, _e6.y, held_1_, cached);
    bool loop_init_9 = true;
    while(true) {
        if (!loop_init_9) {
            uint _e118 = i_10;
            i_10 = _e118 + 1u;
        }
        loop_init_9 = false;
        uint _e86 = i_10;
        uint _e88 = unrolled(4u);
        if (_e86 < _e88) {
        } else {
            break;
        }
        {
            uint _e91 = part;
            uint _e93 = i_10;
            uint key_4 = _e91 + (PARTS * _e93);
            uint _e96 = i_10;
            uint _e100 = in_tile_2;
            float _e105 = results.inner[(_e100 * RESULT_PITCH) + key_4];
            int _e108 = query_shift;
            int _e113 = shifts.inner[key_4].x;
            metal::float4 _e115 = times_power_of_two(metal::float4(_e105), as_type<int>(as_type<uint>(naga_neg(_e108)) - as_type<uint>(_e113)));
            products[_e96] = _e115.x;
        }
    }
    metal::float4 _e120 = products;
    return _e120;
}

int value_shift(
    uint key_2,
    threadgroup type_21& shifts
) {
    int _e4 = shifts.inner[key_2].y;
    return _e4;
}

float share_of_score(
    float score,
    float top_2
) {
    float _e2 = share(score, top_2);
    uint _e5 = magnitude(score);
    float _e9 = from_bits((_e5 >= INFINITY_) ? NAN_ : as_type<uint>(_e2));
    return _e9;
}

void add_values(
    Thread thread_10,
    Place place_6,
    metal::float4 shares_1,
    int least_shift,
    metal::float2 factors,
    constant Parameters& p,
    thread Row& row_1,
    thread uint& in_tile_2,
    thread uint& part,
    thread type_15& totals,
    threadgroup type_21& shifts,
    threadgroup type_22& cached,
    device type_23 const& zeros,
    threadgroup type_24& results,
    threadgroup type_26& shares_of_keys,
    constant _mslBufferSizes& _buffer_sizes
) {
    uint i_11 = 0u;
    uint tile_4 = {};
    metal::simdgroup_float8x8 sums_1 = {};
    uint key_3 = {};
    uint i_12 = 0u;
    bool local_19 = {};
    bool loop_init_10 = true;
    while(true) {
        if (!loop_init_10) {
            uint _e37 = i_11;
            i_11 = _e37 + 1u;
        }
        loop_init_10 = false;
        uint _e7 = i_11;
        uint _e9 = unrolled(4u);
        if (_e7 < _e9) {
        } else {
            break;
        }
        {
            uint _e12 = part;
            uint _e14 = i_11;
            uint key_5 = _e12 + (PARTS * _e14);
            int _e19 = value_shift(key_5, shifts);
            float _e24 = power_of_two(metal::clamp(as_type<int>(as_type<uint>(as_type<int>(as_type<uint>(14) + as_type<uint>(least_shift))) - as_type<uint>(_e19)), -126, 14));
            uint _e27 = in_tile_2;
            uint _e32 = i_11;
            shares_of_keys.inner[(_e27 * SHARE_PITCH) + key_5] = static_cast<half>(shares_1[_e32] * _e24);
        }
    }
    metal::threadgroup_barrier(metal::mem_flags::mem_threadgroup);
    tile_4 = naga_mod(thread_10.subgroup, TEAMS);
    bool loop_init_11 = true;
    while(true) {
        if (!loop_init_11) {
            uint _e106 = tile_4;
            tile_4 = _e106 + TEAMS;
        }
        loop_init_11 = false;
        uint _e43 = tile_4;
        if (_e43 < 32u) {
        } else {
            break;
        }
        {
            uint _e46 = tile_4;
            uint _e49 = tile_4;
            metal::uint2 corner_1 = metal::uint2(naga_div(_e46, 16u), naga_mod(_e49, 16u)) * SIDE;
            uint _e58 = p.height;
            if (corner_1.x >= _e58) {
                break;
            }
            sums_1 = NagaCooperativeLoad(&zeros[0], SIDE, false);
            key_3 = 0u;
            bool loop_init_12 = true;
            while(true) {
                if (!loop_init_12) {
                    uint _e94 = key_3;
                    key_3 = _e94 + SIDE;
                }
                loop_init_12 = false;
                uint _e67 = key_3;
                uint _e69 = unrolled(BLOCK);
                if (_e67 < _e69) {
                } else {
                    break;
                }
                {
                    uint _e74 = key_3;
                    uint _e76 = key_3;
                    metal::uint2 at_43 = metal::uint2((corner_1.x * SHARE_PITCH) + _e74, (_e76 * PITCH) + corner_1.y);
                    metal::simdgroup_half8x8 left_1 = NagaCooperativeLoad(&shares_of_keys.inner[at_43.x], SHARE_PITCH, false);
                    metal::simdgroup_half8x8 right_1 = NagaCooperativeLoad(&cached.inner[at_43.y], PITCH, false);
                    metal::simdgroup_float8x8 _e92 = sums_1;
                    sums_1 = NagaCooperativeMultiplyAdd(left_1, right_1, _e92);
                }
            }
            uint at_44 = (corner_1.x * RESULT_PITCH) + corner_1.y;
            metal::simdgroup_float8x8 _e102 = sums_1;
            simdgroup_store(_e102, &results.inner[at_44], RESULT_PITCH);
        }
    }
    metal::threadgroup_barrier(metal::mem_flags::mem_threadgroup);
    bool loop_init_13 = true;
    while(true) {
        if (!loop_init_13) {
            uint _e170 = i_12;
            i_12 = _e170 + 1u;
        }
        loop_init_13 = false;
        bool _e113 = row_1.exists;
        if (_e113) {
            uint _e116 = i_12;
            uint _e118 = unrolled(QUADS);
            local_19 = _e116 < _e118;
        } else {
            local_19 = false;
        }
        bool _e121 = local_19;
        if (_e121) {
        } else {
            break;
        }
        {
            uint _e123 = in_tile_2;
            uint _e127 = part;
            uint _e129 = i_12;
            uint at_45 = (_e123 * RESULT_PITCH) + (4u * (_e127 + (PARTS * _e129)));
            float _e137 = results.inner[at_45];
            float _e142 = results.inner[at_45 + 1u];
            float _e147 = results.inner[at_45 + 2u];
            float _e152 = results.inner[at_45 + 3u];
            metal::float4 sums_2 = metal::float4(_e137, _e142, _e147, _e152);
            uint _e155 = i_12;
            metal::float4 _e159 = times_power_of_two(sums_2, as_type<int>(as_type<uint>(-14) - as_type<uint>(least_shift)));
            uint _e163 = i_12;
            metal::float4 _e165 = totals.inner[_e163];
            totals.inner[_e155] = metal::fma(_e159, metal::float4(factors.y), _e165 * factors.x);
        }
    }
    return;
}
int naga_f2i32(float value) {
    return static_cast<int>(metal::clamp(value, -2147483600.0, 2147483500.0));
}


struct main_Input {
};
[[max_total_threads_per_threadgroup(128)]] kernel void main_(
  uint index_1 [[thread_index_in_threadgroup]]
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
, device type_10 const& elements_1_words [[user(fake0)]]
, device type_14& lanes [[user(fake0)]]
, threadgroup type_16& placed
, threadgroup type_17& peaks
, threadgroup type_18& largest_1
, threadgroup type_19& queries
, threadgroup type_21& shifts
, threadgroup type_22& cached
, device type_23 const& zeros [[user(fake0)]]
, threadgroup type_24& results
, threadgroup type_26& shares_of_keys
, constant _mslBufferSizes& _buffer_sizes [[user(fake0)]]
) {
    Sequence sequence = {};
    Row row_1 = {};
    uint in_tile_2 = {};
    uint part = {};
    type_15 totals = {};
    int query_shift = {};
    type_20 held_0_ = {};
    type_20 held_1_ = {};
    const Thread thread_ = { index_1, {}, group, groups, subgroup, subgroups };
    bool local = {};
    float top = LOWEST;
    float sum = 0.0;
    bool lost = false;
    uint position = {};
    Place place = {};
    bool local_1 = {};
    metal::float4 scores = {};
    metal::bool4 seen = {};
    metal::float2 peak = {};
    uint i = {};
    uint i_1 = {};
    metal::float4 shares = {};
    uint i_2 = {};
    uint i_3 = 0u;
    metal::float2 all = metal::float2(0.0);
    uint i_4 = 0u;
    in_tile_2 = naga_div(thread_.index, PARTS);
    part = naga_mod(thread_.index, PARTS);
    uint _e13 = in_tile_2;
    Row _e14 = row_of(thread_.group.y, _e13, p);
    row_1 = _e14;
    uint _e17 = row_1.sequence;
    open_sequence(_e17, arrays, p, key_counts_words, query_counts_words, first_positions_words, status, sequence, _buffer_sizes);
    Row _e19 = row_1;
    Sight _e20 = sight_of(_e19, arrays, p, status, sequence, mask_words, _buffer_sizes);
    metal::uint2 _e23 = hull(thread_.group.y, p, sequence);
    uint first_run = naga_div(_e23.x, RUN) + thread_.group.x;
    uint _e33 = in_tile_2;
    uint _e36 = entry(thread_.group.y, _e33, thread_.group.x, p);
    float first_lane = static_cast<float>(naga_mod(naga_div(_e23.x, RUN), LANES));
    if ((first_run * RUN) >= _e23.y) {
        bool _e49 = row_1.exists;
        if (_e49) {
            uint _e53 = part;
            local = _e53 == 0u;
        } else {
            local = false;
        }
        bool _e57 = local;
        if (_e57) {
            lanes[_e36] = metal::float4(LOWEST, 0.0, first_lane, 0.0);
        }
        return;
    }
    take_queries(thread_, arrays, p, q_words, row_1, in_tile_2, part, query_shift, largest_1, queries, _buffer_sizes);
    position = metal::max(first_run * RUN, naga_div(_e23.x, BLOCK) * BLOCK);
    while(true) {
        uint _e79 = position;
        if (_e79 < _e23.y) {
        } else {
            break;
        }
        {
            uint _e82 = position;
            int _e86 = sequence.first;
            int key_6 = as_type<int>(as_type<uint>(static_cast<int>(_e82)) - as_type<uint>(_e86));
            uint loaded = naga_div(thread_.index, LOADERS);
            place = Place {0u, 0u, false};
            uint _e96 = position;
            if ((_e96 + loaded) >= _e23.x) {
                uint _e102 = position;
                local_1 = (_e102 + loaded) < _e23.y;
            } else {
                local_1 = false;
            }
            bool _e107 = local_1;
            if (_e107) {
                Place _e110 = place_of(as_type<int>(as_type<uint>(key_6) + as_type<uint>(static_cast<int>(loaded))), arrays, p, page_table_words, sequence, _buffer_sizes);
                place = _e110;
            }
            bool _e114 = place.found;
            placed.inner[loaded] = static_cast<uint>(_e114);
            Place _e116 = place;
            metal::float4 _e117 = multiply_keys(thread_, _e116, arrays, p, elements_0_words, elements_1_words, row_1, in_tile_2, part, query_shift, largest_1, queries, held_0_, held_1_, shifts, cached, zeros, results, _buffer_sizes);
            scores = metal::float4(0.0);
            seen = metal::bool4(false);
            peak = metal::float2(-340282350000000000000000000000000000000.0, 126.0);
            i = 0u;
            bool loop_init_14 = true;
            while(true) {
                if (!loop_init_14) {
                    uint _e170 = i;
                    i = _e170 + 1u;
                }
                loop_init_14 = false;
                uint _e130 = i;
                uint _e132 = unrolled(4u);
                if (_e130 < _e132) {
                } else {
                    break;
                }
                {
                    uint _e135 = part;
                    uint _e137 = i;
                    uint own_2 = _e135 + (PARTS * _e137);
                    uint _e142 = i;
                    Score _e144 = score_of(_e20, as_type<int>(as_type<uint>(key_6) + as_type<uint>(static_cast<int>(own_2))), _e117[_e142], arrays, p, sequence, mask_words, _buffer_sizes);
                    uint _e145 = i;
                    scores[_e145] = _e144.value;
                    uint _e148 = i;
                    seen[_e148] = _e144.seen;
                    if (_e144.seen) {
                        float _e153 = peak.x;
                        float _e157 = peak.y;
                        int _e158 = value_shift(own_2, shifts);
                        peak = metal::float2(metal::max(_e153, _e144.value), metal::min(_e157, static_cast<float>(_e158)));
                        bool _e162 = lost;
                        uint _e165 = placed.inner[own_2];
                        lost = _e162 | (_e165 == 0u);
                    }
                }
            }
            metal::float2 _e175 = peak;
            peaks.inner[thread_.index] = _e175;
            metal::threadgroup_barrier(metal::mem_flags::mem_threadgroup);
            i_1 = 0u;
            bool loop_init_15 = true;
            while(true) {
                if (!loop_init_15) {
                    uint _e201 = i_1;
                    i_1 = _e201 + 1u;
                }
                loop_init_15 = false;
                uint _e178 = i_1;
                uint _e180 = unrolled(PARTS);
                if (_e178 < _e180) {
                } else {
                    break;
                }
                {
                    uint _e184 = in_tile_2;
                    uint _e187 = i_1;
                    metal::float2 other = peaks.inner[(_e184 * PARTS) + _e187];
                    float _e192 = peak.x;
                    float _e196 = peak.y;
                    peak = metal::float2(metal::max(_e192, other.x), metal::min(_e196, other.y));
                }
            }
            shares = metal::float4(0.0);
            i_2 = 0u;
            bool loop_init_16 = true;
            while(true) {
                if (!loop_init_16) {
                    uint _e226 = i_2;
                    i_2 = _e226 + 1u;
                }
                loop_init_16 = false;
                uint _e208 = i_2;
                uint _e210 = unrolled(4u);
                if (_e208 < _e210) {
                } else {
                    break;
                }
                {
                    uint _e212 = i_2;
                    uint _e214 = i_2;
                    float _e216 = scores[_e214];
                    float _e218 = peak.x;
                    float _e219 = share_of_score(_e216, _e218);
                    uint _e220 = i_2;
                    bool _e222 = seen[_e220];
                    shares[_e212] = _e222 ? _e219 : 0.0;
                }
            }
            float _e228 = top;
            float _e230 = peak.x;
            float new_top = metal::max(_e228, _e230);
            float _e232 = top;
            float _e233 = share(_e232, new_top);
            float _e235 = peak.x;
            float _e236 = share(_e235, new_top);
            metal::float2 factors_1 = metal::float2(_e233, _e236);
            top = new_top;
            float _e239 = shares.x;
            float _e241 = shares.y;
            float _e244 = shares.z;
            float _e246 = shares.w;
            float _e250 = sum;
            sum = metal::fma((_e239 + _e241) + (_e244 + _e246), factors_1.y, _e250 * factors_1.x);
            Place _e254 = place;
            metal::float4 _e255 = shares;
            float _e257 = peak.y;
            add_values(thread_, _e254, _e255, naga_f2i32(_e257), factors_1, p, row_1, in_tile_2, part, totals, shifts, cached, zeros, results, shares_of_keys, _buffer_sizes);
            uint _e259 = position;
            position = _e259 + BLOCK;
            uint _e262 = position;
            if (naga_mod(_e262, RUN) == 0u) {
                uint _e267 = position;
                position = _e267 + 8064u;
            }
        }
    }
    float _e273 = sum;
    bool _e274 = lost;
    peaks.inner[thread_.index] = metal::float2(_e273, static_cast<float>(_e274));
    metal::threadgroup_barrier(metal::mem_flags::mem_threadgroup);
    bool _e279 = row_1.exists;
    if (!(_e279)) {
        return;
    }
    bool loop_init_17 = true;
    while(true) {
        if (!loop_init_17) {
            uint _e311 = i_3;
            i_3 = _e311 + 1u;
        }
        loop_init_17 = false;
        uint _e283 = i_3;
        uint _e285 = unrolled(QUADS);
        if (_e283 < _e285) {
        } else {
            break;
        }
        {
            uint _e288 = part;
            uint _e290 = i_3;
            uint _e293 = quads(p);
            if ((_e288 + (PARTS * _e290)) < _e293) {
                uint _e299 = part;
                uint _e302 = i_3;
                uint _e307 = i_3;
                metal::float4 _e309 = totals.inner[_e307];
                lanes[((_e36 + 1u) + _e299) + (PARTS * _e302)] = _e309;
            }
        }
    }
    uint _e314 = part;
    if (_e314 == 0u) {
        bool loop_init_18 = true;
        while(true) {
            if (!loop_init_18) {
                uint _e335 = i_4;
                i_4 = _e335 + 1u;
            }
            loop_init_18 = false;
            uint _e322 = i_4;
            uint _e324 = unrolled(PARTS);
            if (_e322 < _e324) {
            } else {
                break;
            }
            {
                metal::float2 _e326 = all;
                uint _e329 = i_4;
                metal::float2 _e332 = peaks.inner[thread_.index + _e329];
                all = _e326 + _e332;
            }
        }
        float _e338 = all.y;
        if (_e338 > 0.0) {
            uint _e343 = metal::atomic_fetch_or_explicit(&status, BAD_INDEX, metal::memory_order_relaxed);
        }
        float _e346 = top;
        float _e348 = all.x;
        float _e350 = all.y;
        lanes[_e36] = metal::float4(_e346, (_e350 > 0.0) ? -1.0 : _e348, first_lane, 0.0);
        return;
    } else {
        return;
    }
}
