// language: metal3.1
#include <metal_stdlib>
#include <simd/simd.h>

using metal::uint;

struct _mslBufferSizes {
    uint size2;
    uint size3;
    uint size8;
    uint size9;
    uint size11;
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
    uint units;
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
struct Sides {
    metal::uint2 own;
    metal::uint2 outer;
};
struct type_12 {
    uint inner[4];
};
struct Run {
    type_12 words;
    uint column;
    char _pad2[4];
    Sides first;
    Sides second;
};
struct type_14 {
    metal::float2 inner[2];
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
struct type_15 {
    Route inner[512];
};
struct type_16 {
    Piece inner[512];
};
struct Routes {
    metal::uint4 grid;
    type_15 rows;
    type_16 pieces;
};
typedef float type_17[1];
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
struct type_18 {
    half inner[4736];
};
struct type_21 {
    Run inner[4];
};
struct type_22 {
    metal::uint4 inner[2];
};
struct Share {
    type_21 runs;
    type_22 x;
};
constant uint SUBGROUPS = 1u;
constant uint SIDE = 8u;
constant uint TEAMS = 4u;
constant uint STRIPS = 4u;
constant uint STEPS = 2u;
constant uint CERTAIN_STEPS = 1u;
constant uint SIDES = 4u;
constant uint DEPTH = 4u;
constant uint COPIES = 2u;
constant uint PAIRED = 1u;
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
constant uint CELLS = 8u;
constant uint PITCH = 37u;
constant uint EIGHTS = 592u;
constant uint STRIDE = 1u;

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

uint side_byte(
    uint plane,
    uint index
) {
    return (plane * SCALE_BYTES) + (index * SCALE_SIZE);
}

uint naga_div(uint lhs, uint rhs) {
    return lhs / metal::select(rhs, 1u, rhs == 0u);
}

Sides fetch_sides(
    uint at,
    uint index_1,
    device type_11 const& sides,
    constant _mslBufferSizes& _buffer_sizes
) {
    Sides words = {};
    uint _e8 = side_byte(0u, index_1);
    uint _e14 = sides[at + (naga_div(_e8, 4u) * TILE_ROWS)];
    words.own.x = _e14;
    uint _e19 = side_byte(1u, index_1);
    uint _e25 = sides[at + (naga_div(_e19, 4u) * TILE_ROWS)];
    words.own.y = _e25;
    Sides _e26 = words;
    return _e26;
}

uint naga_mod(uint lhs, uint rhs) {
    return lhs % metal::select(rhs, 1u, rhs == 0u);
}

float side(
    Sides words_1,
    uint plane_1,
    uint index_2
) {
    uint _e5 = side_byte(plane_1, index_2);
    uint bits_5 = words_1.own[plane_1] >> (naga_mod(_e5, 4u) * 8u);
    float _e12 = widen(FLOAT_SCALES, bits_5);
    return _e12;
}

metal::float2 scale_and_bias(
    Sides words_2,
    uint index_3,
    thread float& boost
) {
    metal::float2 both = metal::float2(1.0, 0.0);
    float _e8 = side(words_2, 0u, index_3);
    both.x = _e8;
    float _e11 = side(words_2, 1u, index_3);
    both.y = _e11;
    metal::float2 _e12 = both;
    float _e14 = boost;
    return _e12 * _e14;
}

Run fetch(
    uint row,
    uint in_row,
    uint within,
    constant Parameters& p,
    device type_10 const& pieces,
    device type_11 const& sides,
    constant _mslBufferSizes& _buffer_sizes
) {
    Run fetched = {};
    uint _e7 = p.units;
    uint unit = ((naga_div(row, TILE_ROWS) * _e7) + in_row) * UNIT_WORDS;
    uint own = naga_mod(row, TILE_ROWS);
    uint column = within * RUN;
    metal::uint4 piece_0_ = pieces[(naga_div(unit, PIECE) + (((within * PIECES) + 0u) * TILE_ROWS)) + own];
    fetched.words.inner[0] = piece_0_.x;
    fetched.words.inner[1] = piece_0_.y;
    fetched.words.inner[2] = piece_0_.z;
    fetched.words.inner[3] = piece_0_.w;
    fetched.column = column;
    Sides _e49 = fetch_sides((unit + CODE_WORDS) + own, naga_div(column, GROUP), sides, _buffer_sizes);
    fetched.first = _e49;
    if (false) {
        Sides _e59 = fetch_sides((unit + CODE_WORDS) + own, naga_div(column, GROUP) + 1u, sides, _buffer_sizes);
        fetched.second = _e59;
    }
    Run _e60 = fetched;
    return _e60;
}

Run fetch_run(
    uint row_1,
    uint number,
    constant Parameters& p,
    device type_10 const& pieces,
    device type_11 const& sides,
    constant _mslBufferSizes& _buffer_sizes
) {
    Run _e6 = fetch(row_1, naga_div(number, RUNS_IN_UNIT), naga_mod(number, RUNS_IN_UNIT), p, pieces, sides, _buffer_sizes);
    return _e6;
}

void take(
    Run fetched_1,
    thread Run& run,
    thread type_14& halves,
    thread float& boost
) {
    run = fetched_1;
    Sides _e6 = run.first;
    uint _e9 = run.column;
    metal::float2 _e12 = scale_and_bias(_e6, naga_div(_e9, GROUP), boost);
    halves.inner[0] = _e12;
    metal::float2 _e17 = halves.inner[0];
    halves.inner[1] = _e17;
    if (false) {
        Sides _e23 = run.second;
        uint _e26 = run.column;
        metal::float2 _e31 = scale_and_bias(_e23, naga_div(_e26, GROUP) + 1u, boost);
        halves.inner[1] = _e31;
        return;
    } else {
        return;
    }
}

float element(
    uint i,
    constant type_5& arrays,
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
    uint _e40 = opaque(base, arrays);
    uint _e41 = bits_4;
    float _e46 = from_bits(_e40 | (_e41 & (15u << place)));
    float _e47 = from_bits(base);
    return _e46 - (_e47 + 0.0);
}

metal::float2 scale_and_bias_of(
    uint i_1,
    thread type_14& halves
) {
    metal::float2 _e3 = halves.inner[0];
    metal::float2 _e6 = halves.inner[1];
    return (i_1 >= 16u) ? _e6 : _e3;
}

float weight(
    uint i_2,
    constant type_5& arrays,
    thread Run& run,
    thread type_14& halves
) {
    metal::float2 _e1 = scale_and_bias_of(i_2, halves);
    float _e2 = element(i_2, arrays, run);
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
    uint column_1 = (_e7 + thread_3.group.y) * TILE_ROWS;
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
    if ((first + column_1) >= _e52) {
        uint _e59 = p.window_end;
        local = (first + column_1) < _e59;
    } else {
        local = false;
    }
    bool _e62 = local;
    uint _e67 = p.n;
    uint _e74 = p.window_start;
    uint _e77 = piece.rows;
    uint _e80 = p.units;
    uint _e91 = p.units;
    uint _e100 = p.slots;
    uint _e105 = p.pitch;
    return Task {_e62, {}, (first + metal::min(column_1 + thread_3.index, _e67 - 1u)) - _e74, slot, _e77, naga_div(segment * _e80, thread_3.groups[2]) * RUNS_IN_UNIT, naga_div((segment + 1u) * _e91, thread_3.groups[2]) * RUNS_IN_UNIT, (((segment * _e100) + slot) * _e105) + column_1};
}

void put_eight(
    uint at_1,
    metal::uint4 words_3,
    threadgroup type_18& cells
) {
    cells.inner[(CELLS * at_1) + 0u] = as_type<metal::half2>(words_3.x).x;
    cells.inner[((CELLS * at_1) + 0u) + 1u] = as_type<metal::half2>(words_3.x).y;
    cells.inner[(CELLS * at_1) + 2u] = as_type<metal::half2>(words_3.y).x;
    cells.inner[((CELLS * at_1) + 2u) + 1u] = as_type<metal::half2>(words_3.y).y;
    cells.inner[(CELLS * at_1) + 4u] = as_type<metal::half2>(words_3.z).x;
    cells.inner[((CELLS * at_1) + 4u) + 1u] = as_type<metal::half2>(words_3.z).y;
    cells.inner[(CELLS * at_1) + 6u] = as_type<metal::half2>(words_3.w).x;
    cells.inner[((CELLS * at_1) + 6u) + 1u] = as_type<metal::half2>(words_3.w).y;
    return;
}

metal::uint4 halves_of(
    metal::float2x4 eight
) {
    return metal::uint4(as_type<metal::uint2>(static_cast<metal::half4>(eight[0])), as_type<metal::uint2>(static_cast<metal::half4>(eight[1])));
}

metal::simdgroup_half8x8 NagaCooperativeLoad(const threadgroup half* ptr, int stride, bool is_row_major) {
    metal::simdgroup_half8x8 m;
    simdgroup_load(m, ptr, stride, 0, is_row_major);
    return m;
}

Left left_at(
    uint at_2,
    uint pitch,
    threadgroup type_18& cells
) {
    uint cell = CELLS * at_2;
    return NagaCooperativeLoad(&cells.inner[cell], CELLS * pitch, false);
}

Right right_at(
    uint at_3,
    uint pitch_1,
    threadgroup type_18& cells
) {
    uint cell_1 = CELLS * at_3;
    return NagaCooperativeLoad(&cells.inner[cell_1], CELLS * pitch_1, false);
}

Right transposed_right_at(
    uint at_4,
    uint pitch_2,
    threadgroup type_18& cells
) {
    uint cell_2 = CELLS * at_4;
    return NagaCooperativeLoad(&cells.inner[cell_2], CELLS * pitch_2, true);
}

metal::simdgroup_float8x8 NagaCooperativeLoad(const device float* ptr, int stride, bool is_row_major) {
    metal::simdgroup_float8x8 m;
    simdgroup_load(m, ptr, stride, 0, is_row_major);
    return m;
}

Sums no_sums(
    device type_17 const& zeros,
    constant _mslBufferSizes& _buffer_sizes
) {
    return NagaCooperativeLoad(&zeros[0], SIDE, false);
}

uint start_of(
    uint row_2
) {
    return (naga_mod(row_2, 16u) * PITCH) + (naga_div(row_2, 16u) * 4u);
}

metal::uint3 piece_of(
    Thread thread_4,
    uint copy
) {
    uint piece_1 = naga_mod(thread_4.index, TILE_ROWS) + (copy * TILE_ROWS);
    return metal::uint3(naga_div(naga_div(piece_1, 4u), HEIGHT), naga_mod(naga_div(piece_1, 4u), HEIGHT), naga_mod(piece_1, 4u));
}

Share request(
    Thread thread_5,
    Task task,
    uint turn_1,
    constant Parameters& p,
    device type_10 const& pieces,
    device type_11 const& sides,
    device type_10 const& staged,
    constant _mslBufferSizes& _buffer_sizes
) {
    Share share_1 = {};
    metal::uint3 _e6 = piece_of(thread_5, 0u);
    uint _e15 = p.slots;
    uint row_0_ = ((((turn_1 * DEPTH) + metal::min(_e6.x, 3u)) * _e15) + task.slot) + metal::min(_e6.y, task.rows - 1u);
    metal::uint4 _e33 = staged[(row_0_ * 4u) + _e6.z];
    share_1.x.inner[0] = _e33;
    metal::uint3 _e35 = piece_of(thread_5, 1u);
    uint _e44 = p.slots;
    uint row_1_ = ((((turn_1 * DEPTH) + metal::min(_e35.x, 3u)) * _e44) + task.slot) + metal::min(_e35.y, task.rows - 1u);
    metal::uint4 _e62 = staged[(row_1_ * 4u) + _e35.z];
    share_1.x.inner[1] = _e62;
    Run _e72 = fetch(task.row, naga_div(turn_1, 1u), (naga_mod(turn_1, 1u) * DEPTH) + 0u, p, pieces, sides, _buffer_sizes);
    share_1.runs.inner[0] = _e72;
    Run _e82 = fetch(task.row, naga_div(turn_1, 1u), (naga_mod(turn_1, 1u) * DEPTH) + 1u, p, pieces, sides, _buffer_sizes);
    share_1.runs.inner[1] = _e82;
    Run _e92 = fetch(task.row, naga_div(turn_1, 1u), (naga_mod(turn_1, 1u) * DEPTH) + 2u, p, pieces, sides, _buffer_sizes);
    share_1.runs.inner[2] = _e92;
    Run _e102 = fetch(task.row, naga_div(turn_1, 1u), (naga_mod(turn_1, 1u) * DEPTH) + 3u, p, pieces, sides, _buffer_sizes);
    share_1.runs.inner[3] = _e102;
    Share _e103 = share_1;
    return _e103;
}

metal::simdgroup_float8x8 NagaCooperativeMultiplyAdd(const thread metal::simdgroup_half8x8& a, const thread metal::simdgroup_half8x8& b, const thread metal::simdgroup_float8x8& c) {
    metal::simdgroup_float8x8 d;
    simdgroup_multiply_accumulate(d,a,b,c);
    return d;
}

void multiply(
    Task task_1,
    uint strip,
    threadgroup type_18& cells,
    thread Sums& sums_0_0_,
    thread Sums& sums_0_1_,
    thread Sums& sums_1_0_,
    thread Sums& sums_1_1_,
    thread Sums& sums_2_0_,
    thread Sums& sums_2_1_,
    thread Sums& sums_3_0_,
    thread Sums& sums_3_1_
) {
    bool local_1 = {};
    bool local_2 = {};
    bool local_3 = {};
    bool local_4 = {};
    bool local_5 = {};
    bool local_6 = {};
    bool local_7 = {};
    bool local_8 = {};
    {
        uint _e4 = start_of(strip + 0u);
        Right _e8 = transposed_right_at(_e4 + 0u, PITCH, cells);
        uint _e11 = start_of(strip + 8u);
        Right _e15 = transposed_right_at(_e11 + 0u, PITCH, cells);
        uint _e18 = start_of(strip + 16u);
        Right _e22 = transposed_right_at(_e18 + 0u, PITCH, cells);
        uint _e25 = start_of(strip + 24u);
        Right _e29 = transposed_right_at(_e25 + 0u, PITCH, cells);
        if (false) {
            local_1 = 0u < task_1.rows;
        } else {
            local_1 = true;
        }
        bool _e37 = local_1;
        if (_e37) {
            uint _e39 = start_of(128u);
            Left _e43 = left_at(_e39 + 0u, PITCH, cells);
            Sums _e46 = sums_0_0_;
            sums_0_0_ = NagaCooperativeMultiplyAdd(_e43, _e8, _e46);
            Sums _e50 = sums_1_0_;
            sums_1_0_ = NagaCooperativeMultiplyAdd(_e43, _e15, _e50);
            Sums _e54 = sums_2_0_;
            sums_2_0_ = NagaCooperativeMultiplyAdd(_e43, _e22, _e54);
            Sums _e58 = sums_3_0_;
            sums_3_0_ = NagaCooperativeMultiplyAdd(_e43, _e29, _e58);
        }
        if (true) {
            local_2 = 8u < task_1.rows;
        } else {
            local_2 = true;
        }
        bool _e67 = local_2;
        if (_e67) {
            uint _e69 = start_of(136u);
            Left _e73 = left_at(_e69 + 0u, PITCH, cells);
            Sums _e76 = sums_0_1_;
            sums_0_1_ = NagaCooperativeMultiplyAdd(_e73, _e8, _e76);
            Sums _e80 = sums_1_1_;
            sums_1_1_ = NagaCooperativeMultiplyAdd(_e73, _e15, _e80);
            Sums _e84 = sums_2_1_;
            sums_2_1_ = NagaCooperativeMultiplyAdd(_e73, _e22, _e84);
            Sums _e88 = sums_3_1_;
            sums_3_1_ = NagaCooperativeMultiplyAdd(_e73, _e29, _e88);
        }
    }
    {
        uint _e92 = start_of(strip + 0u);
        Right _e96 = transposed_right_at(_e92 + 1u, PITCH, cells);
        uint _e99 = start_of(strip + 8u);
        Right _e103 = transposed_right_at(_e99 + 1u, PITCH, cells);
        uint _e106 = start_of(strip + 16u);
        Right _e110 = transposed_right_at(_e106 + 1u, PITCH, cells);
        uint _e113 = start_of(strip + 24u);
        Right _e117 = transposed_right_at(_e113 + 1u, PITCH, cells);
        if (false) {
            local_3 = 0u < task_1.rows;
        } else {
            local_3 = true;
        }
        bool _e125 = local_3;
        if (_e125) {
            uint _e127 = start_of(128u);
            Left _e131 = left_at(_e127 + 1u, PITCH, cells);
            Sums _e134 = sums_0_0_;
            sums_0_0_ = NagaCooperativeMultiplyAdd(_e131, _e96, _e134);
            Sums _e138 = sums_1_0_;
            sums_1_0_ = NagaCooperativeMultiplyAdd(_e131, _e103, _e138);
            Sums _e142 = sums_2_0_;
            sums_2_0_ = NagaCooperativeMultiplyAdd(_e131, _e110, _e142);
            Sums _e146 = sums_3_0_;
            sums_3_0_ = NagaCooperativeMultiplyAdd(_e131, _e117, _e146);
        }
        if (true) {
            local_4 = 8u < task_1.rows;
        } else {
            local_4 = true;
        }
        bool _e155 = local_4;
        if (_e155) {
            uint _e157 = start_of(136u);
            Left _e161 = left_at(_e157 + 1u, PITCH, cells);
            Sums _e164 = sums_0_1_;
            sums_0_1_ = NagaCooperativeMultiplyAdd(_e161, _e96, _e164);
            Sums _e168 = sums_1_1_;
            sums_1_1_ = NagaCooperativeMultiplyAdd(_e161, _e103, _e168);
            Sums _e172 = sums_2_1_;
            sums_2_1_ = NagaCooperativeMultiplyAdd(_e161, _e110, _e172);
            Sums _e176 = sums_3_1_;
            sums_3_1_ = NagaCooperativeMultiplyAdd(_e161, _e117, _e176);
        }
    }
    {
        uint _e180 = start_of(strip + 0u);
        Right _e184 = transposed_right_at(_e180 + 2u, PITCH, cells);
        uint _e187 = start_of(strip + 8u);
        Right _e191 = transposed_right_at(_e187 + 2u, PITCH, cells);
        uint _e194 = start_of(strip + 16u);
        Right _e198 = transposed_right_at(_e194 + 2u, PITCH, cells);
        uint _e201 = start_of(strip + 24u);
        Right _e205 = transposed_right_at(_e201 + 2u, PITCH, cells);
        if (false) {
            local_5 = 0u < task_1.rows;
        } else {
            local_5 = true;
        }
        bool _e213 = local_5;
        if (_e213) {
            uint _e215 = start_of(128u);
            Left _e219 = left_at(_e215 + 2u, PITCH, cells);
            Sums _e222 = sums_0_0_;
            sums_0_0_ = NagaCooperativeMultiplyAdd(_e219, _e184, _e222);
            Sums _e226 = sums_1_0_;
            sums_1_0_ = NagaCooperativeMultiplyAdd(_e219, _e191, _e226);
            Sums _e230 = sums_2_0_;
            sums_2_0_ = NagaCooperativeMultiplyAdd(_e219, _e198, _e230);
            Sums _e234 = sums_3_0_;
            sums_3_0_ = NagaCooperativeMultiplyAdd(_e219, _e205, _e234);
        }
        if (true) {
            local_6 = 8u < task_1.rows;
        } else {
            local_6 = true;
        }
        bool _e243 = local_6;
        if (_e243) {
            uint _e245 = start_of(136u);
            Left _e249 = left_at(_e245 + 2u, PITCH, cells);
            Sums _e252 = sums_0_1_;
            sums_0_1_ = NagaCooperativeMultiplyAdd(_e249, _e184, _e252);
            Sums _e256 = sums_1_1_;
            sums_1_1_ = NagaCooperativeMultiplyAdd(_e249, _e191, _e256);
            Sums _e260 = sums_2_1_;
            sums_2_1_ = NagaCooperativeMultiplyAdd(_e249, _e198, _e260);
            Sums _e264 = sums_3_1_;
            sums_3_1_ = NagaCooperativeMultiplyAdd(_e249, _e205, _e264);
        }
    }
    {
        uint _e268 = start_of(strip + 0u);
        Right _e272 = transposed_right_at(_e268 + 3u, PITCH, cells);
        uint _e275 = start_of(strip + 8u);
        Right _e279 = transposed_right_at(_e275 + 3u, PITCH, cells);
        uint _e282 = start_of(strip + 16u);
        Right _e286 = transposed_right_at(_e282 + 3u, PITCH, cells);
        uint _e289 = start_of(strip + 24u);
        Right _e293 = transposed_right_at(_e289 + 3u, PITCH, cells);
        if (false) {
            local_7 = 0u < task_1.rows;
        } else {
            local_7 = true;
        }
        bool _e301 = local_7;
        if (_e301) {
            uint _e303 = start_of(128u);
            Left _e307 = left_at(_e303 + 3u, PITCH, cells);
            Sums _e310 = sums_0_0_;
            sums_0_0_ = NagaCooperativeMultiplyAdd(_e307, _e272, _e310);
            Sums _e314 = sums_1_0_;
            sums_1_0_ = NagaCooperativeMultiplyAdd(_e307, _e279, _e314);
            Sums _e318 = sums_2_0_;
            sums_2_0_ = NagaCooperativeMultiplyAdd(_e307, _e286, _e318);
            Sums _e322 = sums_3_0_;
            sums_3_0_ = NagaCooperativeMultiplyAdd(_e307, _e293, _e322);
        }
        if (true) {
            local_8 = 8u < task_1.rows;
        } else {
            local_8 = true;
        }
        bool _e331 = local_8;
        if (_e331) {
            uint _e333 = start_of(136u);
            Left _e337 = left_at(_e333 + 3u, PITCH, cells);
            Sums _e340 = sums_0_1_;
            sums_0_1_ = NagaCooperativeMultiplyAdd(_e337, _e272, _e340);
            Sums _e344 = sums_1_1_;
            sums_1_1_ = NagaCooperativeMultiplyAdd(_e337, _e279, _e344);
            Sums _e348 = sums_2_1_;
            sums_2_1_ = NagaCooperativeMultiplyAdd(_e337, _e286, _e348);
            Sums _e352 = sums_3_1_;
            sums_3_1_ = NagaCooperativeMultiplyAdd(_e337, _e293, _e352);
            return;
        } else {
            return;
        }
    }
}

uint bits_from(
    uint i_3,
    thread Run& run
) {
    uint word_1 = naga_div(i_3 * BITS, 32u);
    uint shift_1 = naga_mod(i_3 * BITS, 32u);
    if ((shift_1 + 8u) <= 32u) {
        uint _e16 = run.words.inner[word_1];
        return _e16 >> shift_1;
    }
    uint _e21 = run.words.inner[word_1];
    uint _e30 = run.words.inner[metal::min(word_1 + 1u, 3u)];
    return (_e21 >> shift_1) | (_e30 << naga_mod(32u - shift_1, 32u));
}

metal::uint4 decoded(
    uint eighth,
    constant type_5& arrays,
    thread Run& run,
    thread type_14& halves
) {
    metal::uint4 pairs = {};
    uint codes = {};
    uint codes_1 = {};
    uint codes_2 = {};
    uint codes_3 = {};
    metal::float2 _e4 = scale_and_bias_of(8u * eighth, halves);
    metal::half2 both_1 = static_cast<metal::half2>(_e4);
    {
        uint first_1 = (8u * eighth) + 0u;
        uint _e10 = bits_from(first_1, run);
        uint _e15 = bits_from(first_1 + 4u, run);
        codes = (_e10 & 65535u) | (_e15 << 16u);
        if (true) {
            uint _e21 = bits_from(first_1, run);
            codes = _e21;
        }
        uint _e24 = codes;
        uint _e28 = opaque(1677747200u, arrays);
        metal::half2 raised = as_type<metal::half2>(((_e24 >> 0u) & 983055u) | _e28);
        pairs.x = as_type<uint>(metal::fma(raised - metal::half2(1024.0h), both_1.xx, both_1.yy));
    }
    {
        uint first_2 = (8u * eighth) + 0u;
        uint _e43 = bits_from(first_2, run);
        uint _e48 = bits_from(first_2 + 4u, run);
        codes_1 = (_e43 & 65535u) | (_e48 << 16u);
        if (true) {
            uint _e54 = bits_from(first_2, run);
            codes_1 = _e54;
        }
        uint _e57 = codes_1;
        uint _e61 = opaque(1409307648u, arrays);
        metal::half2 raised_1 = as_type<metal::half2>(((_e57 >> 0u) & 15728880u) | _e61);
        pairs.y = as_type<uint>(metal::fma(raised_1 - metal::half2(64.0h), both_1.xx, both_1.yy));
    }
    {
        uint first_3 = (8u * eighth) + 2u;
        uint _e76 = bits_from(first_3, run);
        uint _e81 = bits_from(first_3 + 4u, run);
        codes_2 = (_e76 & 65535u) | (_e81 << 16u);
        if (true) {
            uint _e87 = bits_from(first_3, run);
            codes_2 = _e87;
        }
        uint _e90 = codes_2;
        uint _e94 = opaque(1677747200u, arrays);
        metal::half2 raised_2 = as_type<metal::half2>(((_e90 >> 0u) & 983055u) | _e94);
        pairs.z = as_type<uint>(metal::fma(raised_2 - metal::half2(1024.0h), both_1.xx, both_1.yy));
    }
    {
        uint first_4 = (8u * eighth) + 2u;
        uint _e109 = bits_from(first_4, run);
        uint _e114 = bits_from(first_4 + 4u, run);
        codes_3 = (_e109 & 65535u) | (_e114 << 16u);
        if (true) {
            uint _e120 = bits_from(first_4, run);
            codes_3 = _e120;
        }
        uint _e123 = codes_3;
        uint _e127 = opaque(1409307648u, arrays);
        metal::half2 raised_3 = as_type<metal::half2>(((_e123 >> 0u) & 15728880u) | _e127);
        pairs.w = as_type<uint>(metal::fma(raised_3 - metal::half2(64.0h), both_1.xx, both_1.yy));
    }
    metal::uint4 _e138 = pairs;
    return _e138;
}

struct main_Input {
};
[[max_total_threads_per_threadgroup(128)]] kernel void main_(
  uint index_4 [[thread_index_in_threadgroup]]
, metal::uint3 group [[threadgroup_position_in_grid]]
, metal::uint3 groups [[threadgroups_per_grid]]
, uint subgroup [[simdgroup_index_in_threadgroup]]
, uint subgroups [[simdgroups_per_threadgroup]]
, constant type_5& arrays [[user(fake0)]]
, constant Parameters& p [[user(fake0)]]
, device type_10 const& pieces [[user(fake0)]]
, device type_11 const& sides [[user(fake0)]]
, device Routes const& routes [[user(fake0)]]
, device type_17& sums [[user(fake0)]]
, device type_10 const& staged [[user(fake0)]]
, threadgroup type_18& cells
, device type_17 const& zeros [[user(fake0)]]
, constant _mslBufferSizes& _buffer_sizes [[user(fake0)]]
) {
    Run run = {};
    type_14 halves = {};
    float boost = 1.0;
    Sums sums_0_0_ = {};
    Sums sums_0_1_ = {};
    Sums sums_1_0_ = {};
    Sums sums_1_1_ = {};
    Sums sums_2_0_ = {};
    Sums sums_2_1_ = {};
    Sums sums_3_0_ = {};
    Sums sums_3_1_ = {};
    const Thread thread_ = { index_4, {}, group, groups, subgroup, subgroups };
    Share next = {};
    uint turn = {};
    Task _e1 = task_of(thread_, p, boost, routes);
    if (!(_e1.wanted)) {
        return;
    }
    uint strip_1 = (naga_mod(thread_.subgroup, TEAMS) * STRIPS) * SIDE;
    Sums _e12 = no_sums(zeros, _buffer_sizes);
    sums_0_0_ = _e12;
    Sums _e14 = no_sums(zeros, _buffer_sizes);
    sums_0_1_ = _e14;
    Sums _e16 = no_sums(zeros, _buffer_sizes);
    sums_1_0_ = _e16;
    Sums _e18 = no_sums(zeros, _buffer_sizes);
    sums_1_1_ = _e18;
    Sums _e20 = no_sums(zeros, _buffer_sizes);
    sums_2_0_ = _e20;
    Sums _e22 = no_sums(zeros, _buffer_sizes);
    sums_2_1_ = _e22;
    Sums _e24 = no_sums(zeros, _buffer_sizes);
    sums_3_0_ = _e24;
    Sums _e26 = no_sums(zeros, _buffer_sizes);
    sums_3_1_ = _e26;
    Share _e30 = request(thread_, _e1, naga_div(_e1.first_run, DEPTH), p, pieces, sides, staged, _buffer_sizes);
    next = _e30;
    turn = naga_div(_e1.first_run, DEPTH);
    bool loop_init = true;
    while(true) {
        if (!loop_init) {
            uint _e261 = turn;
            turn = _e261 + 1u;
        }
        loop_init = false;
        uint _e36 = turn;
        if (_e36 < naga_div(_e1.end_run, DEPTH)) {
        } else {
            break;
        }
        {
            Share share_2 = next;
            uint _e42 = turn;
            Share _e51 = request(thread_, _e1, metal::min(_e42 + 1u, naga_div(_e1.end_run, DEPTH) - 1u), p, pieces, sides, staged, _buffer_sizes);
            next = _e51;
            take(share_2.runs.inner[0], run, halves, boost);
            metal::threadgroup_barrier(metal::mem_flags::mem_threadgroup);
            {
                uint _e55 = start_of(thread_.index);
                metal::uint4 _e59 = decoded(0u, arrays, run, halves);
                put_eight(_e55 + 0u, _e59, cells);
            }
            {
                uint _e61 = start_of(thread_.index);
                metal::uint4 _e65 = decoded(1u, arrays, run, halves);
                put_eight(_e61 + 1u, _e65, cells);
            }
            {
                uint _e67 = start_of(thread_.index);
                metal::uint4 _e71 = decoded(2u, arrays, run, halves);
                put_eight(_e67 + 2u, _e71, cells);
            }
            {
                uint _e73 = start_of(thread_.index);
                metal::uint4 _e77 = decoded(3u, arrays, run, halves);
                put_eight(_e73 + 3u, _e77, cells);
            }
            {
                metal::uint3 _e79 = piece_of(thread_, 0u);
                if (_e79.x == 0u) {
                    uint _e86 = start_of(TILE_ROWS + _e79.y);
                    put_eight(_e86 + _e79.z, share_2.x.inner[0], cells);
                }
            }
            {
                metal::uint3 _e92 = piece_of(thread_, 1u);
                if (_e92.x == 0u) {
                    uint _e99 = start_of(TILE_ROWS + _e92.y);
                    put_eight(_e99 + _e92.z, share_2.x.inner[1], cells);
                }
            }
            metal::threadgroup_barrier(metal::mem_flags::mem_threadgroup);
            multiply(_e1, strip_1, cells, sums_0_0_, sums_0_1_, sums_1_0_, sums_1_1_, sums_2_0_, sums_2_1_, sums_3_0_, sums_3_1_);
            take(share_2.runs.inner[1], run, halves, boost);
            metal::threadgroup_barrier(metal::mem_flags::mem_threadgroup);
            {
                uint _e107 = start_of(thread_.index);
                metal::uint4 _e111 = decoded(0u, arrays, run, halves);
                put_eight(_e107 + 0u, _e111, cells);
            }
            {
                uint _e113 = start_of(thread_.index);
                metal::uint4 _e117 = decoded(1u, arrays, run, halves);
                put_eight(_e113 + 1u, _e117, cells);
            }
            {
                uint _e119 = start_of(thread_.index);
                metal::uint4 _e123 = decoded(2u, arrays, run, halves);
                put_eight(_e119 + 2u, _e123, cells);
            }
            {
                uint _e125 = start_of(thread_.index);
                metal::uint4 _e129 = decoded(3u, arrays, run, halves);
                put_eight(_e125 + 3u, _e129, cells);
            }
            {
                metal::uint3 _e131 = piece_of(thread_, 0u);
                if (_e131.x == 1u) {
                    uint _e138 = start_of(TILE_ROWS + _e131.y);
                    put_eight(_e138 + _e131.z, share_2.x.inner[0], cells);
                }
            }
            {
                metal::uint3 _e144 = piece_of(thread_, 1u);
                if (_e144.x == 1u) {
                    uint _e151 = start_of(TILE_ROWS + _e144.y);
                    put_eight(_e151 + _e144.z, share_2.x.inner[1], cells);
                }
            }
            metal::threadgroup_barrier(metal::mem_flags::mem_threadgroup);
            multiply(_e1, strip_1, cells, sums_0_0_, sums_0_1_, sums_1_0_, sums_1_1_, sums_2_0_, sums_2_1_, sums_3_0_, sums_3_1_);
            take(share_2.runs.inner[2], run, halves, boost);
            metal::threadgroup_barrier(metal::mem_flags::mem_threadgroup);
            {
                uint _e159 = start_of(thread_.index);
                metal::uint4 _e163 = decoded(0u, arrays, run, halves);
                put_eight(_e159 + 0u, _e163, cells);
            }
            {
                uint _e165 = start_of(thread_.index);
                metal::uint4 _e169 = decoded(1u, arrays, run, halves);
                put_eight(_e165 + 1u, _e169, cells);
            }
            {
                uint _e171 = start_of(thread_.index);
                metal::uint4 _e175 = decoded(2u, arrays, run, halves);
                put_eight(_e171 + 2u, _e175, cells);
            }
            {
                uint _e177 = start_of(thread_.index);
                metal::uint4 _e181 = decoded(3u, arrays, run, halves);
                put_eight(_e177 + 3u, _e181, cells);
            }
            {
                metal::uint3 _e183 = piece_of(thread_, 0u);
                if (_e183.x == 2u) {
                    uint _e190 = start_of(TILE_ROWS + _e183.y);
                    put_eight(_e190 + _e183.z, share_2.x.inner[0], cells);
                }
            }
            {
                metal::uint3 _e196 = piece_of(thread_, 1u);
                if (_e196.x == 2u) {
                    uint _e203 = start_of(TILE_ROWS + _e196.y);
                    put_eight(_e203 + _e196.z, share_2.x.inner[1], cells);
                }
            }
            metal::threadgroup_barrier(metal::mem_flags::mem_threadgroup);
            multiply(_e1, strip_1, cells, sums_0_0_, sums_0_1_, sums_1_0_, sums_1_1_, sums_2_0_, sums_2_1_, sums_3_0_, sums_3_1_);
            take(share_2.runs.inner[3], run, halves, boost);
            metal::threadgroup_barrier(metal::mem_flags::mem_threadgroup);
            {
                uint _e211 = start_of(thread_.index);
                metal::uint4 _e215 = decoded(0u, arrays, run, halves);
                put_eight(_e211 + 0u, _e215, cells);
            }
            {
                uint _e217 = start_of(thread_.index);
                metal::uint4 _e221 = decoded(1u, arrays, run, halves);
                put_eight(_e217 + 1u, _e221, cells);
            }
            {
                uint _e223 = start_of(thread_.index);
                metal::uint4 _e227 = decoded(2u, arrays, run, halves);
                put_eight(_e223 + 2u, _e227, cells);
            }
            {
                uint _e229 = start_of(thread_.index);
                metal::uint4 _e233 = decoded(3u, arrays, run, halves);
                put_eight(_e229 + 3u, _e233, cells);
            }
            {
                metal::uint3 _e235 = piece_of(thread_, 0u);
                if (_e235.x == 3u) {
                    uint _e242 = start_of(TILE_ROWS + _e235.y);
                    put_eight(_e242 + _e235.z, share_2.x.inner[0], cells);
                }
            }
            {
                metal::uint3 _e248 = piece_of(thread_, 1u);
                if (_e248.x == 3u) {
                    uint _e255 = start_of(TILE_ROWS + _e248.y);
                    put_eight(_e255 + _e248.z, share_2.x.inner[1], cells);
                }
            }
            metal::threadgroup_barrier(metal::mem_flags::mem_threadgroup);
            multiply(_e1, strip_1, cells, sums_0_0_, sums_0_1_, sums_1_0_, sums_1_1_, sums_2_0_, sums_2_1_, sums_3_0_, sums_3_1_);
        }
    }
    uint pitch_3 = p.pitch;
    if (0u < _e1.rows) {
        uint at_0_ = ((_e1.sums + (0u * pitch_3)) + strip_1) + 0u;
        Sums _e277 = sums_0_0_;
        simdgroup_store(_e277, &sums[at_0_], pitch_3);
        uint at_1_ = ((_e1.sums + (0u * pitch_3)) + strip_1) + 8u;
        Sums _e288 = sums_1_0_;
        simdgroup_store(_e288, &sums[at_1_], pitch_3);
        uint at_2_ = ((_e1.sums + (0u * pitch_3)) + strip_1) + 16u;
        Sums _e299 = sums_2_0_;
        simdgroup_store(_e299, &sums[at_2_], pitch_3);
        uint at_3_ = ((_e1.sums + (0u * pitch_3)) + strip_1) + 24u;
        Sums _e310 = sums_3_0_;
        simdgroup_store(_e310, &sums[at_3_], pitch_3);
    }
    if (8u < _e1.rows) {
        uint at_0_1 = ((_e1.sums + (8u * pitch_3)) + strip_1) + 0u;
        Sums _e324 = sums_0_1_;
        simdgroup_store(_e324, &sums[at_0_1], pitch_3);
        uint at_1_1 = ((_e1.sums + (8u * pitch_3)) + strip_1) + 8u;
        Sums _e335 = sums_1_1_;
        simdgroup_store(_e335, &sums[at_1_1], pitch_3);
        uint at_2_1 = ((_e1.sums + (8u * pitch_3)) + strip_1) + 16u;
        Sums _e346 = sums_2_1_;
        simdgroup_store(_e346, &sums[at_2_1], pitch_3);
        uint at_3_1 = ((_e1.sums + (8u * pitch_3)) + strip_1) + 24u;
        Sums _e357 = sums_3_1_;
        simdgroup_store(_e357, &sums[at_3_1], pitch_3);
        return;
    } else {
        return;
    }
}
