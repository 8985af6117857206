
// The sequences of a recurrent operation.

#write status atomic<u32>
#input starts
#input slots
#input positions

struct Run {
  first_row: u32,
  rows: u32,
  slot: u32,
  // Of its first row.
  position: u32,
  // Whether it has a state. Otherwise its rows give zeros.
  is_placed: bool,
}

fn open_run(index: u32) -> Run {
  let first = starts_word(starts_row(0, 0, 0) + index);
  let end = starts_word(starts_row(0, 0, 0) + index + 1);
  let slot = slots_word(slots_row(0, 0, 0) + index);
  let position = positions_word(positions_row(0, 0, 0) + index);
  let has_rows = first <= end && end <= p.sequences.rows;
  let is_placed = has_rows && slot < p.sequences.count && position < MAX_EXTENT;
  if !is_placed && !(has_rows && slot == 0xFFFFFFFFu) { atomicOr(&status, BAD_INDEX); }
  return Run(first, select(0u, end - first, has_rows), slot, position, is_placed);
}
