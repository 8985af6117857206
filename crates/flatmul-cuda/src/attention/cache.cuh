
// Where a sequence's keys lie in a cache.

constexpr int MAX_EXTENT = 1 << 30;

struct Divisor {
  FIELDS_OF_Divisor;

  DEVICE operator int() const { return value; }
};
template <class Number>
DEVICE Number operator/(Number n, const Divisor& d) {
  return (u32(u64(u32(n)) * d.factor >> 32) + n) >> d.shift;
}
template <class Number>
DEVICE Number operator%(Number n, const Divisor& d) {
  return n - n / d * d.value;
}

struct Heads {
  FIELDS_OF_Heads;

  DEVICE u64 row(u32 outer, u32 head, u32 slot) const {
    return address + outer * strides[0] + head * strides[1] + slot * strides[2];
  }
};
struct Planes { FIELDS_OF_Planes; };
struct Batch { FIELDS_OF_Batch; };

// A key's sequence or page, and its slot there.
struct Place {
  u32 outer, slot;
  bool found;
};

// One whose numbers are out of range is `bad`, and has neither keys nor queries.
struct Sequence {
  int index, keys, queries;
  int first;  // the position of key 0
  bool bad;

  DEVICE Sequence(const Batch& batch, int index) : index(index) {
    const auto own = [&](u64 array, int otherwise) {
      return array ? int(load_global<4>(array + 4 * u64(index))) : otherwise;
    };
    keys = own(batch.key_counts, batch.keys), queries = own(batch.query_counts, batch.queries);
    first = own(batch.first_positions, 0);
    bad = u32(keys) > u32(batch.keys) || u32(queries) > u32(batch.queries) || first < -MAX_EXTENT || first > MAX_EXTENT;
    if (bad) keys = queries = first = 0;
  }

  // From the four words that `share` gave. They are the same throughout a warp, and so need no thread's registers.
  DEVICE Sequence(const u32 (&words)[4], int index)
      : index(index), keys(uniform(words[0])), queries(uniform(words[1])), first(uniform(words[2])), bad(words[3]) {}
  DEVICE void share(u32 (&words)[4]) const { words[0] = keys, words[1] = queries, words[2] = first, words[3] = bad; }

  // The key at which a query stands. It is negative where there are more queries than keys.
  DEVICE int key_of(int query) const { return keys - queries + query; }
  // The keys before this one are padding.
  DEVICE int start() const { return most(0, -first); }

  // The table's entry for a key from `start` up to `keys`, or 0 without a table.
  DEVICE u32 page(const Batch& batch, u32 key) const {
    if (!batch.page_table) return 0;
    return load_global<4>(batch.page_table + index * batch.table_stride + 4 * u64(key / batch.slots));
  }

  // Of such a key, which is not found if its page is outside the pool.
  DEVICE Place place(const Batch& batch, u32 key, u32 page) const {
    if (batch.ring) return {u32(index), (u32(first) + key) % batch.slots, true};
    if (!batch.page_table) return {u32(index), key, true};
    return {page, key % batch.slots, page < u32(batch.pages)};
  }
};
