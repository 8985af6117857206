// language: metal3.1
#include <metal_stdlib>
#include <simd/simd.h>

using metal::uint;

struct _mslBufferSizes {
    uint size2;
    uint size3;
    uint size7;
    uint size8;
    uint size9;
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
    uint units;
    uint runs;
    uint rows;
    uint slots;
    uint pitch;
    uint routed;
    float boost;
    uint first;
    uint n;
    uint first_block;
    uint window_start;
    uint window_end;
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
typedef metal::uint4 type_10[1];
typedef uint type_11[1];
struct type_12 {
    uint inner[4];
};
struct Run {
    type_12 words;
    metal::float2 first;
    metal::float2 second;
};
struct Route {
    uint expert;
    uint slot;
    uint x;
    uint y;
};
struct Piece {
    uint expert;
    uint rows;
};
struct type_14 {
    Route inner[512];
};
struct type_15 {
    Piece inner[512];
};
struct Routes {
    metal::uint4 grid;
    type_14 rows;
    type_15 pieces;
};
typedef float type_16[1];
struct Task {
    bool wanted;
    char _pad1[3];
    uint row;
    uint slot;
    uint rows;
    uint first_run;
    uint end_run;
    uint sums;
};
typedef half type_17[1];
struct type_18 {
    half inner[5120];
};
constant uint SUBGROUPS = 1u;
constant uint SIDE = 8u;
constant uint TEAMS = 4u;
constant uint STRIPS = 4u;
constant uint STEPS = 2u;
constant uint HEIGHT = 16u;
constant uint INTEGERS = 1u;
constant uint ZERO = 0u;
constant uint FLOAT_SCALES = 3u;
constant uint BITS = 4u;
constant uint PIECE = 4u;
constant uint PIECES = 1u;
constant uint QUADS = 1u;
constant uint GROUP = 64u;
constant uint PLANES = 2u;
constant uint SCALE_SIZE = 2u;
constant uint SCALE_BYTES = 4u;
constant uint UNIT_WORDS = 2304u;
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
constant uint TILE_ROWS = 128u;
constant uint RUN = 32u;
constant uint RUNS_IN_UNIT = 4u;
constant uint CODE_WORDS = 2048u;
constant uint ROUTED_ROWS = 512u;
constant uint BAD = 4294967294u;
constant uint PAST = 4294967295u;
constant uint PITCH = 40u;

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
    float top
) {
    return (value_3 == top) ? 1.0 : metal::exp2(metal::max(value_3 - top, -200.0) * LOG2_E);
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

float small_float(
    uint code,
    uint bits_3,
    uint mantissa
) {
    uint rest = code & ((1u << (bits_3 - 1u)) - 1u);
    float _e22 = widen(F16_, (((code >> (bits_3 - 1u)) & 1u) << 15u) | (rest << (10u - mantissa)));
    float _e30 = power_of_two(as_type<int>(as_type<uint>(16) - as_type<uint>(1 << ((bits_3 - mantissa) - 2u))));
    return _e22 * _e30;
}

float e4m3_(
    uint code_1
) {
    float _e3 = small_float(code_1, 8u, 3u);
    float _e11 = from_bits(((code_1 & 127u) == 127u) ? NAN_ : as_type<uint>(_e3));
    return _e11;
}

uint naga_div(uint lhs, uint rhs) {
    return lhs / metal::select(rhs, 1u, rhs == 0u);
}

uint naga_mod(uint lhs, uint rhs) {
    return lhs % metal::select(rhs, 1u, rhs == 0u);
}

uint side_bits(
    uint at,
    uint byte,
    device type_11 const& sides,
    constant _mslBufferSizes& _buffer_sizes
) {
    uint _e9 = sides[at + (naga_div(byte, 4u) * TILE_ROWS)];
    return _e9 >> (naga_mod(byte, 4u) * 8u);
}

float side(
    uint at_1,
    uint plane,
    uint index,
    device type_11 const& sides,
    constant _mslBufferSizes& _buffer_sizes
) {
    uint byte_1 = (plane * SCALE_BYTES) + (index * SCALE_SIZE);
    uint _e9 = side_bits(at_1, byte_1, sides, _buffer_sizes);
    float _e10 = widen(FLOAT_SCALES, _e9);
    return _e10;
}

metal::float2 scale_and_bias(
    uint at_2,
    uint index_1,
    device type_11 const& sides,
    thread float& boost,
    constant _mslBufferSizes& _buffer_sizes
) {
    metal::float2 both = metal::float2(1.0, 0.0);
    float _e8 = side(at_2, 0u, index_1, sides, _buffer_sizes);
    both.x = _e8;
    float _e11 = side(at_2, 1u, index_1, sides, _buffer_sizes);
    both.y = _e11;
    metal::float2 _e12 = both;
    float _e14 = boost;
    return _e12 * _e14;
}

Run fetch(
    uint row,
    uint number_1,
    constant Parameters& p,
    device type_10 const& pieces,
    device type_11 const& sides,
    thread float& boost,
    constant _mslBufferSizes& _buffer_sizes
) {
    Run fetched = {};
    uint _e6 = p.units;
    uint unit = ((naga_div(row, TILE_ROWS) * _e6) + naga_div(number_1, RUNS_IN_UNIT)) * UNIT_WORDS;
    uint own = naga_mod(row, TILE_ROWS);
    uint column_1 = naga_mod(number_1, RUNS_IN_UNIT) * RUN;
    metal::uint4 piece_0_ = pieces[(naga_div(unit, PIECE) + (((naga_div(column_1, RUN) * PIECES) + 0u) * TILE_ROWS)) + own];
    fetched.words.inner[0] = piece_0_.x;
    fetched.words.inner[1] = piece_0_.y;
    fetched.words.inner[2] = piece_0_.z;
    fetched.words.inner[3] = piece_0_.w;
    metal::float2 _e53 = scale_and_bias((unit + CODE_WORDS) + own, naga_div(column_1, GROUP), sides, boost, _buffer_sizes);
    fetched.first = _e53;
    metal::float2 _e56 = fetched.first;
    fetched.second = _e56;
    if (false) {
        metal::float2 _e66 = scale_and_bias((unit + CODE_WORDS) + own, naga_div(column_1, GROUP) + 1u, sides, boost, _buffer_sizes);
        fetched.second = _e66;
    }
    Run _e67 = fetched;
    return _e67;
}

float element(
    uint i,
    thread Run& run
) {
    uint bits_4 = {};
    uint word = naga_div(i * BITS, 32u);
    uint place = naga_mod(i * BITS, 16u);
    uint _e12 = run.words.inner[word];
    bits_4 = _e12;
    if (naga_mod(i * BITS, 32u) >= 16u) {
        uint _e20 = bits_4;
        bits_4 = _e20 >> 16u;
        if (false) {
            uint _e24 = bits_4;
            uint _e32 = run.words.inner[metal::min(word + 1u, 3u)];
            bits_4 = _e24 | (_e32 << 16u);
        }
    }
    uint base = (150u - place) << 23u;
    uint _e40 = bits_4;
    float _e45 = from_bits(base | (_e40 & (15u << place)));
    float _e46 = from_bits(base);
    return _e45 - (_e46 + 0.0);
}

metal::float2 scale_and_bias_of(
    uint i_1,
    thread Run& run
) {
    metal::float2 _e3 = run.first;
    metal::float2 _e6 = run.second;
    return (i_1 >= 16u) ? _e6 : _e3;
}

float weight(
    uint i_2,
    thread Run& run
) {
    metal::float2 _e1 = scale_and_bias_of(i_2, run);
    float _e2 = element(i_2, run);
    return metal::fma(_e2, _e1.x, _e1.y);
}

Task task_of(
    Thread thread_3,
    constant Parameters& p,
    thread float& boost,
    device Routes const& routes
) {
    Piece piece = {};
    bool local = {};
    uint slot = thread_3.group.x * HEIGHT;
    uint _e7 = p.first_block;
    uint column_2 = (_e7 + thread_3.group.y) * TILE_ROWS;
    uint segment = thread_3.group.z;
    uint _e18 = p.rows;
    piece = Piece {0u, metal::min(HEIGHT, _e18 - slot)};
    uint _e26 = p.routed;
    if (_e26 == 1u) {
        Piece _e34 = routes.pieces.inner[thread_3.group.x];
        piece = _e34;
    }
    uint _e37 = p.first;
    uint _e39 = piece.expert;
    uint _e42 = p.n;
    uint first = _e37 + (_e39 * _e42);
    float _e48 = p.boost;
    boost = _e48;
    uint _e52 = p.window_start;
    if ((first + column_2) >= _e52) {
        uint _e59 = p.window_end;
        local = (first + column_2) < _e59;
    } else {
        local = false;
    }
    bool _e62 = local;
    uint _e67 = p.n;
    uint _e74 = p.window_start;
    uint _e77 = piece.rows;
    uint _e80 = p.runs;
    uint _e89 = p.runs;
    uint _e96 = p.slots;
    uint _e101 = p.pitch;
    return Task {_e62, {}, (first + metal::min(column_2 + thread_3.index, _e67 - 1u)) - _e74, slot, _e77, naga_div(segment * _e80, thread_3.groups[2]), naga_div((segment + 1u) * _e89, thread_3.groups[2]), (((segment * _e96) + slot) * _e101) + column_2};
}

void decode(
    Thread thread_4,
    uint i_3,
    thread Run& run,
    threadgroup type_18& decoded
) {
    float _e8 = weight(i_3, run);
    decoded.inner[(thread_4.index * PITCH) + i_3] = static_cast<half>(_e8);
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

metal::simdgroup_half8x8 NagaCooperativeLoad(const device half* ptr, int stride, bool is_row_major) {
    metal::simdgroup_half8x8 m;
    simdgroup_load(m, ptr, stride, 0, is_row_major);
    return m;
}

metal::simdgroup_float8x8 NagaCooperativeMultiplyAdd(const thread metal::simdgroup_half8x8& a, const thread metal::simdgroup_half8x8& b, const thread metal::simdgroup_float8x8& c) {
    metal::simdgroup_float8x8 d;
    simdgroup_multiply_accumulate(d,a,b,c);
    return d;
}


struct main_Input {
};
[[max_total_threads_per_threadgroup(128)]] kernel void main_(
  uint index_2 [[thread_index_in_threadgroup]]
, metal::uint3 group [[threadgroup_position_in_grid]]
, metal::uint3 groups [[threadgroups_per_grid]]
, uint subgroup [[simdgroup_index_in_threadgroup]]
, uint subgroups [[simdgroups_per_threadgroup]]
, constant Parameters& p [[user(fake0)]]
, device type_10 const& pieces [[user(fake0)]]
, device type_11 const& sides [[user(fake0)]]
, device Routes const& routes [[user(fake0)]]
, device type_16& sums [[user(fake0)]]
, device type_17 const& staged [[user(fake0)]]
, device type_16 const& zeros [[user(fake0)]]
, threadgroup type_18& decoded
, constant _mslBufferSizes& _buffer_sizes [[user(fake0)]]
) {
    Run run = {};
    float boost = 1.0;
    const Thread thread_ = { index_2, {}, group, groups, subgroup, subgroups };
    metal::simdgroup_float8x8 sums_0_0_ = {};
    metal::simdgroup_float8x8 sums_0_1_ = {};
    metal::simdgroup_float8x8 sums_1_0_ = {};
    metal::simdgroup_float8x8 sums_1_1_ = {};
    metal::simdgroup_float8x8 sums_2_0_ = {};
    metal::simdgroup_float8x8 sums_2_1_ = {};
    metal::simdgroup_float8x8 sums_3_0_ = {};
    metal::simdgroup_float8x8 sums_3_1_ = {};
    Run next = {};
    uint number = {};
    uint column = {};
    Task _e1 = task_of(thread_, p, boost, routes);
    if (!(_e1.wanted)) {
        return;
    }
    uint strip = (naga_mod(thread_.subgroup, TEAMS) * STRIPS) * SIDE;
    metal::simdgroup_float8x8 zero = NagaCooperativeLoad(&zeros[0], SIDE, false);
    sums_0_0_ = zero;
    sums_0_1_ = zero;
    sums_1_0_ = zero;
    sums_1_1_ = zero;
    sums_2_0_ = zero;
    sums_2_1_ = zero;
    sums_3_0_ = zero;
    sums_3_1_ = zero;
    Run _e25 = fetch(_e1.row, _e1.first_run, p, pieces, sides, boost, _buffer_sizes);
    next = _e25;
    number = _e1.first_run;
    bool loop_init = true;
    while(true) {
        if (!loop_init) {
            uint _e181 = number;
            number = _e181 + 1u;
        }
        loop_init = false;
        uint _e29 = number;
        if (_e29 < _e1.end_run) {
        } else {
            break;
        }
        {
            Run _e33 = next;
            run = _e33;
            uint _e35 = number;
            Run _e42 = fetch(_e1.row, metal::min(_e35 + 1u, _e1.end_run - 1u), p, pieces, sides, boost, _buffer_sizes);
            next = _e42;
            metal::threadgroup_barrier(metal::mem_flags::mem_threadgroup);
            decode(thread_, 0u, run, decoded);
            decode(thread_, 1u, run, decoded);
            decode(thread_, 2u, run, decoded);
            decode(thread_, 3u, run, decoded);
            decode(thread_, 4u, run, decoded);
            decode(thread_, 5u, run, decoded);
            decode(thread_, 6u, run, decoded);
            decode(thread_, 7u, run, decoded);
            decode(thread_, 8u, run, decoded);
            decode(thread_, 9u, run, decoded);
            decode(thread_, 10u, run, decoded);
            decode(thread_, 11u, run, decoded);
            decode(thread_, 12u, run, decoded);
            decode(thread_, 13u, run, decoded);
            decode(thread_, 14u, run, decoded);
            decode(thread_, 15u, run, decoded);
            decode(thread_, 16u, run, decoded);
            decode(thread_, 17u, run, decoded);
            decode(thread_, 18u, run, decoded);
            decode(thread_, 19u, run, decoded);
            decode(thread_, 20u, run, decoded);
            decode(thread_, 21u, run, decoded);
            decode(thread_, 22u, run, decoded);
            decode(thread_, 23u, run, decoded);
            decode(thread_, 24u, run, decoded);
            decode(thread_, 25u, run, decoded);
            decode(thread_, 26u, run, decoded);
            decode(thread_, 27u, run, decoded);
            decode(thread_, 28u, run, decoded);
            decode(thread_, 29u, run, decoded);
            decode(thread_, 30u, run, decoded);
            decode(thread_, 31u, run, decoded);
            metal::threadgroup_barrier(metal::mem_flags::mem_threadgroup);
            column = 0u;
            bool loop_init_1 = true;
            while(true) {
                if (!loop_init_1) {
                    uint _e177 = column;
                    column = _e177 + SIDE;
                }
                loop_init_1 = false;
                uint _e77 = column;
                uint _e79 = unrolled(RUN);
                if (_e77 < _e79) {
                } else {
                    break;
                }
                {
                    uint _e85 = column;
                    uint weights_at_0_ = ((strip + 0u) * PITCH) + _e85;
                    metal::simdgroup_half8x8 weights_0_ = NagaCooperativeLoad(&decoded.inner[weights_at_0_], PITCH, true);
                    uint _e95 = column;
                    uint weights_at_1_ = ((strip + 8u) * PITCH) + _e95;
                    metal::simdgroup_half8x8 weights_1_ = NagaCooperativeLoad(&decoded.inner[weights_at_1_], PITCH, true);
                    uint _e105 = column;
                    uint weights_at_2_ = ((strip + 16u) * PITCH) + _e105;
                    metal::simdgroup_half8x8 weights_2_ = NagaCooperativeLoad(&decoded.inner[weights_at_2_], PITCH, true);
                    uint _e115 = column;
                    uint weights_at_3_ = ((strip + 24u) * PITCH) + _e115;
                    metal::simdgroup_half8x8 weights_3_ = NagaCooperativeLoad(&decoded.inner[weights_at_3_], PITCH, true);
                    if (0u < _e1.rows) {
                        uint _e124 = number;
                        uint _e127 = p.slots;
                        uint _e135 = column;
                        uint at_3 = ((((_e124 * _e127) + _e1.slot) + 0u) * RUN) + _e135;
                        metal::simdgroup_half8x8 x = NagaCooperativeLoad(&staged[at_3], RUN, false);
                        metal::simdgroup_float8x8 _e141 = sums_0_0_;
                        sums_0_0_ = NagaCooperativeMultiplyAdd(x, weights_0_, _e141);
                        metal::simdgroup_float8x8 _e143 = sums_1_0_;
                        sums_1_0_ = NagaCooperativeMultiplyAdd(x, weights_1_, _e143);
                        metal::simdgroup_float8x8 _e145 = sums_2_0_;
                        sums_2_0_ = NagaCooperativeMultiplyAdd(x, weights_2_, _e145);
                        metal::simdgroup_float8x8 _e147 = sums_3_0_;
                        sums_3_0_ = NagaCooperativeMultiplyAdd(x, weights_3_, _e147);
                    }
                    if (8u < _e1.rows) {
                        uint _e152 = number;
                        uint _e155 = p.slots;
                        uint _e163 = column;
                        uint at_4 = ((((_e152 * _e155) + _e1.slot) + 8u) * RUN) + _e163;
                        metal::simdgroup_half8x8 x_1 = NagaCooperativeLoad(&staged[at_4], RUN, false);
                        metal::simdgroup_float8x8 _e169 = sums_0_1_;
                        sums_0_1_ = NagaCooperativeMultiplyAdd(x_1, weights_0_, _e169);
                        metal::simdgroup_float8x8 _e171 = sums_1_1_;
                        sums_1_1_ = NagaCooperativeMultiplyAdd(x_1, weights_1_, _e171);
                        metal::simdgroup_float8x8 _e173 = sums_2_1_;
                        sums_2_1_ = NagaCooperativeMultiplyAdd(x_1, weights_2_, _e173);
                        metal::simdgroup_float8x8 _e175 = sums_3_1_;
                        sums_3_1_ = NagaCooperativeMultiplyAdd(x_1, weights_3_, _e175);
                    }
                }
            }
        }
    }
    uint pitch = p.pitch;
    if (0u < _e1.rows) {
        uint at_0_ = ((_e1.sums + (0u * pitch)) + strip) + 0u;
        metal::simdgroup_float8x8 _e196 = sums_0_0_;
        simdgroup_store(_e196, &sums[at_0_], pitch);
        uint at_1_ = ((_e1.sums + (0u * pitch)) + strip) + 8u;
        metal::simdgroup_float8x8 _e206 = sums_1_0_;
        simdgroup_store(_e206, &sums[at_1_], pitch);
        uint at_2_ = ((_e1.sums + (0u * pitch)) + strip) + 16u;
        metal::simdgroup_float8x8 _e216 = sums_2_0_;
        simdgroup_store(_e216, &sums[at_2_], pitch);
        uint at_3_ = ((_e1.sums + (0u * pitch)) + strip) + 24u;
        metal::simdgroup_float8x8 _e226 = sums_3_0_;
        simdgroup_store(_e226, &sums[at_3_], pitch);
    }
    if (8u < _e1.rows) {
        uint at_0_1 = ((_e1.sums + (8u * pitch)) + strip) + 0u;
        metal::simdgroup_float8x8 _e239 = sums_0_1_;
        simdgroup_store(_e239, &sums[at_0_1], pitch);
        uint at_1_1 = ((_e1.sums + (8u * pitch)) + strip) + 8u;
        metal::simdgroup_float8x8 _e249 = sums_1_1_;
        simdgroup_store(_e249, &sums[at_1_1], pitch);
        uint at_2_1 = ((_e1.sums + (8u * pitch)) + strip) + 16u;
        metal::simdgroup_float8x8 _e259 = sums_2_1_;
        simdgroup_store(_e259, &sums[at_2_1], pitch);
        uint at_3_1 = ((_e1.sums + (8u * pitch)) + strip) + 24u;
        metal::simdgroup_float8x8 _e269 = sums_3_1_;
        simdgroup_store(_e269, &sums[at_3_1], pitch);
        return;
    } else {
        return;
    }
}
