
// A row-wise function and the Hadamard transform of its output. Both give a thread four neighbouring columns, so the output stays in
// its registers. A block of threads takes a block of y, and so a warp takes a whole row of a function that has a sum.
//
// Settings: those of rows.cuh and of transform.cuh.

struct Rotating { FIELDS_OF_Rotating; };

// What takes a thread's four outputs.
struct Ending {
  const Row factors;
  const int first;
  Four<true> held;
  float values[4];

  // Comes after the wait, so that this load goes out with the function's own.
  DEVICE void start() { held = Four<true>(factors, first); }

  // Rounds them as a store would.
  template <class Value>
  DEVICE void take(Value value) {
    constexpr Type KIND = TYPE == F16 ? F16 : BF16;
    EACH_COLUMN values[i] = (TYPE == F32 ? value(i) : widen(KIND, round_pair<KIND>(value(i), 0))) * held.get(F32, i);
  }
};

// `function` takes a row of the function, a column, and the ending.
template <class Function>
DEVICE void rotate_output(const Rotating& p, Function function) {
  admit_next_launch();
  const u32 blocks = p.columns / BLOCK, row = block_index() / blocks, first = block_index() % blocks * BLOCK;
  const u64 element = u64(block_index()) * BLOCK + 4 * thread_index(), y = p.y + row * p.y_row_bytes;
  Ending ending = {{p.factors, 4, p.columns, F32}, int(first) + 4 * thread_index()};
  prefetch_line(p.factors + 4 * u64(ending.first));
  function(element / p.call.width, int(element % p.call.width), ending);
  transform_warps(ending.values);
  transform_across([&](int column, float value) { store_float(TYPE, y, first + column, value * p.scale); });
}
