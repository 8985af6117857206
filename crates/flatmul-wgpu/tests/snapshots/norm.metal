// language: metal3.1
#include <metal_stdlib>
#include <simd/simd.h>

using metal::uint;

struct _mslBufferSizes {
    uint size3;
    uint size4;
    uint size5;
};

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
struct type_4 {
    Array inner[16];
};
struct Parameters {
    uint rows;
    uint heads;
    uint columns;
    float epsilon;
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
struct type_9 {
    uint inner[256];
};
typedef uint type_10[1];
typedef metal::atomic_uint type_12[1];
constant uint SUBGROUPS = 1u;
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
    constant type_4& arrays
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

uint join(
    bool adding,
    uint a,
    uint b
) {
    float _e4 = from_bits(a);
    float _e5 = from_bits(b);
    return adding ? as_type<uint>(_e4 + _e5) : metal::max(a, b);
}

uint reduce(
    Thread thread_3,
    bool adding_1,
    uint own,
    threadgroup type_9& reduced
) {
    uint part = 0u;
    uint all = {};
    uint i_1 = 1u;
    metal::threadgroup_barrier(metal::mem_flags::mem_threadgroup);
    if (adding_1) {
        float _e5 = from_bits(own);
        float _e6 = metal::simd_sum(_e5);
        part = as_type<uint>(_e6);
    } else {
        uint _e8 = metal::simd_max(own);
        part = _e8;
    }
    uint _e12 = part;
    uint _e13 = metal::simd_broadcast_first(_e12);
    reduced.inner[thread_3.subgroup] = _e13;
    uint parts = thread_3.subgroups;
    metal::threadgroup_barrier(metal::mem_flags::mem_threadgroup);
    uint _e17 = reduced.inner[0];
    all = _e17;
    bool loop_init = true;
    while(true) {
        if (!loop_init) {
            uint _e30 = i_1;
            i_1 = _e30 + 1u;
        }
        loop_init = false;
        uint _e21 = i_1;
        if (_e21 < parts) {
        } else {
            break;
        }
        {
            uint _e23 = all;
            uint _e25 = i_1;
            uint _e27 = reduced.inner[_e25];
            uint _e28 = join(adding_1, _e23, _e27);
            all = _e28;
        }
    }
    uint _e32 = all;
    return _e32;
}

float sum_of_all(
    Thread thread_4,
    float own_1,
    threadgroup type_9& reduced
) {
    uint _e4 = reduce(thread_4, true, as_type<uint>(own_1), reduced);
    float _e5 = from_bits(_e4);
    return _e5;
}

uint largest_of_all(
    Thread thread_5,
    uint own_2,
    threadgroup type_9& reduced
) {
    uint _e3 = reduce(thread_5, false, own_2, reduced);
    return _e3;
}

uint x_word(
    uint at,
    device type_10 const& x_words,
    constant _mslBufferSizes& _buffer_sizes
) {
    uint _e3 = x_words[at];
    return _e3;
}

uint x_kind(
    constant type_4& arrays
) {
    uint _e3 = arrays.inner[0].kind;
    return _e3;
}

uint x_step(
    constant type_4& arrays
) {
    uint _e4 = arrays.inner[0].strides.w;
    return _e4;
}

uint naga_dot_uint3(metal::uint3 a, metal::uint3 b) {
    return ( + a.x * b.x + a.y * b.y + a.z * b.z);
}

uint x_row(
    uint a_1,
    uint b_1,
    uint c,
    constant type_4& arrays
) {
    uint _e6 = arrays.inner[0].offset;
    metal::uint4 _e10 = arrays.inner[0].strides;
    return _e6 + naga_dot_uint3(_e10.xyz, metal::uint3(a_1, b_1, c));
}

uint naga_dot_uint2(metal::uint2 a, metal::uint2 b) {
    return ( + a.x * b.x + a.y * b.y);
}

uint x_deep_row(
    metal::uint2 outer,
    metal::uint3 inner,
    constant type_4& arrays
) {
    metal::uint2 _e5 = arrays.inner[0].outer_strides;
    uint _e10 = x_row(inner.x, inner.y, inner.z, arrays);
    return naga_dot_uint2(_e5, outer) + _e10;
}

float x_load_as(
    uint kind_3,
    uint at_1,
    device type_10 const& x_words,
    constant _mslBufferSizes& _buffer_sizes
) {
    uint halves = static_cast<uint>(kind_3 != F32_);
    uint _e6 = x_word(at_1 >> halves, x_words, _buffer_sizes);
    float _e11 = widen(kind_3, _e6 >> ((at_1 & halves) * 16u));
    return _e11;
}

float x_load(
    uint at_2,
    constant type_4& arrays,
    device type_10 const& x_words,
    constant _mslBufferSizes& _buffer_sizes
) {
    uint _e1 = x_kind(arrays);
    float _e2 = x_load_as(_e1, at_2, x_words, _buffer_sizes);
    return _e2;
}

uint weight_word(
    uint at_3,
    device type_10 const& weight_words,
    constant _mslBufferSizes& _buffer_sizes
) {
    uint _e3 = weight_words[at_3];
    return _e3;
}

uint weight_kind(
    constant type_4& arrays
) {
    uint _e3 = arrays.inner[1].kind;
    return _e3;
}

uint weight_step(
    constant type_4& arrays
) {
    uint _e4 = arrays.inner[1].strides.w;
    return _e4;
}

uint weight_row(
    uint a_2,
    uint b_2,
    uint c_1,
    constant type_4& arrays
) {
    uint _e6 = arrays.inner[1].offset;
    metal::uint4 _e10 = arrays.inner[1].strides;
    return _e6 + naga_dot_uint3(_e10.xyz, metal::uint3(a_2, b_2, c_1));
}

uint weight_deep_row(
    metal::uint2 outer_1,
    metal::uint3 inner_1,
    constant type_4& arrays
) {
    metal::uint2 _e5 = arrays.inner[1].outer_strides;
    uint _e10 = weight_row(inner_1.x, inner_1.y, inner_1.z, arrays);
    return naga_dot_uint2(_e5, outer_1) + _e10;
}

float weight_load_as(
    uint kind_4,
    uint at_4,
    device type_10 const& weight_words,
    constant _mslBufferSizes& _buffer_sizes
) {
    uint halves_1 = static_cast<uint>(kind_4 != F32_);
    uint _e6 = weight_word(at_4 >> halves_1, weight_words, _buffer_sizes);
    float _e11 = widen(kind_4, _e6 >> ((at_4 & halves_1) * 16u));
    return _e11;
}

float weight_load(
    uint at_5,
    constant type_4& arrays,
    device type_10 const& weight_words,
    constant _mslBufferSizes& _buffer_sizes
) {
    uint _e1 = weight_kind(arrays);
    float _e2 = weight_load_as(_e1, at_5, weight_words, _buffer_sizes);
    return _e2;
}

uint y_word(
    uint at_6,
    device type_12 const& y_words,
    constant _mslBufferSizes& _buffer_sizes
) {
    uint _e3 = metal::atomic_load_explicit(&y_words[at_6], metal::memory_order_relaxed);
    return _e3;
}

void y_store_word(
    uint at_7,
    uint word,
    device type_12& y_words,
    constant _mslBufferSizes& _buffer_sizes
) {
    metal::atomic_store_explicit(&y_words[at_7], word, metal::memory_order_relaxed);
    return;
}

uint y_kind(
    constant type_4& arrays
) {
    uint _e3 = arrays.inner[2].kind;
    return _e3;
}

uint naga_mod(uint lhs, uint rhs) {
    return lhs % metal::select(rhs, 1u, rhs == 0u);
}

uint naga_div(uint lhs, uint rhs) {
    return lhs / metal::select(rhs, 1u, rhs == 0u);
}

void y_store(
    uint at_8,
    float value_7,
    constant type_4& arrays,
    device type_12& y_words,
    constant _mslBufferSizes& _buffer_sizes
) {
    uint _e2 = y_kind(arrays);
    uint _e3 = narrow(_e2, value_7);
    uint _e4 = y_kind(arrays);
    if (_e4 == F32_) {
        y_store_word(at_8, _e3, y_words, _buffer_sizes);
        return;
    } else {
        uint shift_1 = naga_mod(at_8, 2u) * 16u;
        uint _e17 = y_word(naga_div(at_8, 2u), y_words, _buffer_sizes);
        uint _e23 = metal::atomic_fetch_xor_explicit(&y_words[naga_div(at_8, 2u)], (((_e17 >> shift_1) ^ _e3) & 65535u) << shift_1, metal::memory_order_relaxed);
        return;
    }
}

uint y_step(
    constant type_4& arrays
) {
    uint _e4 = arrays.inner[2].strides.w;
    return _e4;
}

void y_store_pair(
    uint at_9,
    metal::float2 values,
    bool both,
    constant type_4& arrays,
    device type_12& y_words,
    constant _mslBufferSizes& _buffer_sizes
) {
    bool local = {};
    bool local_1 = {};
    bool local_2 = {};
    uint i_2 = 0u;
    if (both) {
        uint _e5 = y_kind(arrays);
        local = _e5 != F32_;
    } else {
        local = false;
    }
    bool _e9 = local;
    if (_e9) {
        local_1 = naga_mod(at_9, 2u) == 0u;
    } else {
        local_1 = false;
    }
    bool _e17 = local_1;
    if (_e17) {
        uint _e20 = y_step(arrays);
        local_2 = _e20 == 1u;
    } else {
        local_2 = false;
    }
    bool _e24 = local_2;
    if (_e24) {
        uint _e27 = y_kind(arrays);
        uint _e29 = narrow(_e27, values.x);
        uint _e30 = y_kind(arrays);
        uint _e32 = narrow(_e30, values.y);
        y_store_word(naga_div(at_9, 2u), _e29 | (_e32 << 16u), y_words, _buffer_sizes);
        return;
    }
    bool loop_init_1 = true;
    while(true) {
        if (!loop_init_1) {
            uint _e48 = i_2;
            i_2 = _e48 + 1u;
        }
        loop_init_1 = false;
        uint _e38 = i_2;
        if (_e38 <= static_cast<uint>(both)) {
        } else {
            break;
        }
        {
            uint _e41 = i_2;
            uint _e42 = y_step(arrays);
            uint _e45 = i_2;
            y_store(at_9 + (_e41 * _e42), values[_e45], arrays, y_words, _buffer_sizes);
        }
    }
    return;
}

uint y_row(
    uint a_3,
    uint b_3,
    uint c_2,
    constant type_4& arrays
) {
    uint _e6 = arrays.inner[2].offset;
    metal::uint4 _e10 = arrays.inner[2].strides;
    return _e6 + naga_dot_uint3(_e10.xyz, metal::uint3(a_3, b_3, c_2));
}

uint y_deep_row(
    metal::uint2 outer_2,
    metal::uint3 inner_2,
    constant type_4& arrays
) {
    metal::uint2 _e5 = arrays.inner[2].outer_strides;
    uint _e10 = y_row(inner_2.x, inner_2.y, inner_2.z, arrays);
    return naga_dot_uint2(_e5, outer_2) + _e10;
}

float y_load_as(
    uint kind_5,
    uint at_10,
    device type_12 const& y_words,
    constant _mslBufferSizes& _buffer_sizes
) {
    uint halves_2 = static_cast<uint>(kind_5 != F32_);
    uint _e6 = y_word(at_10 >> halves_2, y_words, _buffer_sizes);
    float _e11 = widen(kind_5, _e6 >> ((at_10 & halves_2) * 16u));
    return _e11;
}

float y_load(
    uint at_11,
    constant type_4& arrays,
    device type_12 const& y_words,
    constant _mslBufferSizes& _buffer_sizes
) {
    uint _e1 = y_kind(arrays);
    float _e2 = y_load_as(_e1, at_11, y_words, _buffer_sizes);
    return _e2;
}

float element(
    uint token,
    uint head,
    uint column_2,
    constant type_4& arrays,
    device type_10 const& x_words,
    device type_12 const& y_words,
    constant _mslBufferSizes& _buffer_sizes
) {
    uint _e3 = x_kind(arrays);
    if (_e3 == 0u) {
        uint _e7 = y_row(0u, token, head, arrays);
        float _e9 = y_load(_e7 + column_2, arrays, y_words, _buffer_sizes);
        return _e9;
    }
    uint _e11 = x_row(0u, token, head, arrays);
    float _e13 = x_load(_e11 + column_2, arrays, x_words, _buffer_sizes);
    return _e13;
}

struct main_Input {
};
[[max_total_threads_per_threadgroup(256)]] kernel void main_(
  uint index [[thread_index_in_threadgroup]]
, metal::uint3 group [[threadgroup_position_in_grid]]
, metal::uint3 groups [[threadgroups_per_grid]]
, uint subgroup [[simdgroup_index_in_threadgroup]]
, uint subgroups [[simdgroups_per_threadgroup]]
, constant type_4& arrays [[user(fake0)]]
, constant Parameters& p [[user(fake0)]]
, threadgroup type_9& reduced
, device type_10 const& x_words [[user(fake0)]]
, device type_10 const& weight_words [[user(fake0)]]
, device type_12& y_words [[user(fake0)]]
, constant _mslBufferSizes& _buffer_sizes [[user(fake0)]]
) {
    const Thread thread_ = { index, {}, group, groups, subgroup, subgroups };
    float squares = 0.0;
    uint column = {};
    uint column_1 = {};
    metal::float2 pair = {};
    uint i = {};
    uint _e1 = group_number(thread_);
    uint _e4 = p.heads;
    uint token_1 = naga_div(_e1, _e4);
    uint _e6 = group_number(thread_);
    uint _e9 = p.heads;
    uint head_1 = naga_mod(_e6, _e9);
    uint _e13 = p.rows;
    if (token_1 >= _e13) {
        return;
    }
    column = thread_.index;
    bool loop_init_2 = true;
    while(true) {
        if (!loop_init_2) {
            uint _e28 = column;
            column = _e28 + THREADS;
        }
        loop_init_2 = false;
        uint _e19 = column;
        uint _e22 = p.columns;
        if (_e19 < _e22) {
        } else {
            break;
        }
        {
            uint _e24 = column;
            float _e25 = element(token_1, head_1, _e24, arrays, x_words, y_words, _buffer_sizes);
            float _e26 = squares;
            squares = metal::fma(_e25, _e25, _e26);
        }
    }
    float _e31 = squares;
    float _e32 = sum_of_all(thread_, _e31, reduced);
    uint _e35 = p.columns;
    float _e40 = p.epsilon;
    float factor = metal::rsqrt((_e32 / static_cast<float>(_e35)) + _e40);
    metal::threadgroup_barrier(metal::mem_flags::mem_device);
    column_1 = 2u * thread_.index;
    bool loop_init_3 = true;
    while(true) {
        if (!loop_init_3) {
            uint _e92 = column_1;
            column_1 = _e92 + 512u;
        }
        loop_init_3 = false;
        uint _e47 = column_1;
        uint _e50 = p.columns;
        if (_e47 < _e50) {
        } else {
            break;
        }
        {
            pair = metal::float2(0.0);
            uint _e58 = p.columns;
            uint _e59 = column_1;
            uint count = metal::min(2u, _e58 - _e59);
            i = 0u;
            bool loop_init_4 = true;
            while(true) {
                if (!loop_init_4) {
                    uint _e83 = i;
                    i = _e83 + 1u;
                }
                loop_init_4 = false;
                uint _e64 = i;
                if (_e64 < count) {
                } else {
                    break;
                }
                {
                    uint _e66 = i;
                    uint _e68 = column_1;
                    uint _e69 = i;
                    float _e71 = element(token_1, head_1, _e68 + _e69, arrays, x_words, y_words, _buffer_sizes);
                    uint _e75 = weight_row(0u, 0u, head_1, arrays);
                    uint _e76 = column_1;
                    uint _e78 = i;
                    float _e80 = weight_load((_e75 + _e76) + _e78, arrays, weight_words, _buffer_sizes);
                    pair[_e66] = (_e71 * factor) * _e80;
                }
            }
            uint _e86 = y_row(0u, token_1, head_1, arrays);
            uint _e87 = column_1;
            metal::float2 _e89 = pair;
            y_store_pair(_e86 + _e87, _e89, count == 2u, arrays, y_words, _buffer_sizes);
        }
    }
    return;
}
