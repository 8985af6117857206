
// The sequences of a recurrent operation. The parameters are in recurrent.rs.

struct Array {
  FIELDS_OF_Array;

  DEVICE u64 row(u64 a, u64 b = 0, u64 c = 0) const { return address + a * strides[0] + b * strides[1] + c * strides[2]; }
};

struct Run {
  u32 first_row, rows, slot;
  // Of its first row.
  u32 position;
  // Whether it has a state. Otherwise its rows give zeros.
  bool is_placed;
};

struct Slots {
  FIELDS_OF_Slots;

  DEVICE void report() const {
    if (thread_index() == 0) set_bits_global(status, BAD_INDEX);
  }

  // Sequence `index`. It waits for the previous launch, unless the call is settled and the sequence has a state.
  DEVICE Run open(u64 index) const {
    if (!is_settled) wait_for_previous_launch();
    const u32 first = load_global<4>(starts + 4 * index), end = load_global<4>(starts + 4 * index + 4);
    const u32 slot = load_global<4>(slots + 4 * index), position = load_global<4>(positions + 4 * index);
    const bool has_rows = first <= end && end <= rows, is_placed = has_rows && slot < count && position < MAX_EXTENT;
    if (!is_placed) wait_for_previous_launch();
    if (!is_placed && !(has_rows && slot == ~0u)) report();
    return {first, has_rows ? end - first : 0, slot, position, is_placed};
  }
};

// An element as it is stored. Widening it later lets the load stay in flight.
DEVICE u32 load_element(u64 row, int column) { return load_global<size_of(TYPE)>(row + u64(column) * size_of(TYPE)); }
DEVICE float value_of(u32 element) { return TYPE == F32 ? as_float(element) : widen(TYPE, element); }
