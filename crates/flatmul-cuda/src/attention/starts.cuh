
// Which packed rows each sequence owns. Only the device knows, so a warp reads all the starts at once.

// Neighbouring sequences that one lane takes.
constexpr int PER_LANE = 4;

// What the starts say as a whole.
struct Owners {
  int sequences;  // those before the first whose starts are bad. No other owns a row
  int first_token, end_token;  // the rows that they own between them
  bool bad;
};

// cache.rs explains the fields.
struct Starts {
  FIELDS_OF_Starts;

  DEVICE u32 of(int sequence) const { return load_global<4>(address + 4 * u64(least(sequence, sequences))); }

  // For a whole warp. Calls `visit` in every lane for each 32 * PER_LANE sequences, with the first of the lane's own,
  // their starts, and how many rows each owns.
  template <class Visit>
  DEVICE Owners survey(Visit visit) const {
    const int lane = thread_index() % 32u;
    Owners owners = {};
    int base = 0;
    ROLLED do {
      const int first = base + PER_LANE * lane;
      u32 starts[PER_LANE + 1], counts[PER_LANE];
      UNROLL for (int i = 0; i <= PER_LANE; i++) starts[i] = of(first + i);
      bool good = true;
      u32 good_sequences = first, end = starts[0];
      UNROLL for (int i = 0; i < PER_LANE; i++) {
        const u32 count = starts[i + 1] - starts[i];
        good &= starts[i] <= starts[i + 1] && starts[i + 1] <= tokens && count <= most_queries;
        counts[i] = good ? count : 0, good_sequences += good, end += counts[i];
      }
      const u32 bad_lanes = lanes_with(!good);
      const int last_lane = least(count_bits(~bad_lanes & (bad_lanes - 1)), 31);
      UNROLL for (int i = 0; i < PER_LANE; i++) counts[i] = lane > last_lane ? 0 : counts[i];
      const auto within = [&](u32 token) { return token < tokens ? token : tokens; };
      if (base == 0) owners.first_token = within(from_lane(starts[0], 0));
      owners.end_token = within(from_lane(end, last_lane)), owners.bad = bad_lanes;
      owners.sequences = least(from_lane(good_sequences, last_lane), sequences);
      visit(first, starts, counts);
      base += 32 * PER_LANE;
    } while (base < sequences && !owners.bad);
    return owners;
  }
};
