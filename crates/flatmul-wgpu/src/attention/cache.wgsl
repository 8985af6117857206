
// Where a sequence's keys lie in a cache.

const MAX_EXTENT = 0x40000000i;

#input key_counts
// For packed rows this has their starts, or their slots. A program has no binding to spare.
#input query_counts
#input first_positions
#input page_table
#write status atomic<u32>

struct Sequence {
  index: u32,
  keys: i32,
  queries: i32,
  first: i32,  // the position of key 0
}

// A key's sequence or page, and its slot there.
struct Place {
  outer: u32,
  slot: u32,
  found: bool,
}

var<private> sequence: Sequence;

fn query_number(index: u32) -> u32 { return query_counts_word(query_counts_row(0, 0, 0) + index * query_counts_step()); }

// Of a sequence whose rows are not packed.
fn padded_queries(index: u32) -> u32 {
  if query_counts_kind() == 0 { return p.cache.queries; }
  return query_number(index);
}

// Whether a packed sequence may own the rows between these two starts. If not, it is reported.
fn are_good_starts(start: u32, end: u32) -> bool {
  let good = start <= end && end <= p.cache.tokens && end - start <= p.cache.queries;
  if !good { atomicOr(&status, BAD_INDEX); }
  return good;
}

// One whose numbers are out of range is reported, and has neither keys nor queries.
fn open_sequence(index: u32, queries: u32) {
  var counts = vec2(p.cache.keys, queries);
  var first = 0;
  if key_counts_kind() != 0 { counts.x = key_counts_word(key_counts_row(0, 0, 0) + index); }
  if first_positions_kind() != 0 { first = bitcast<i32>(first_positions_word(first_positions_row(0, 0, 0) + index)); }
  sequence = Sequence(index, i32(counts.x), i32(counts.y), first);
  if counts.x > p.cache.keys || counts.y > p.cache.queries || first < -MAX_EXTENT || first > MAX_EXTENT {
    atomicOr(&status, BAD_INDEX);
    sequence = Sequence(index, 0, 0, 0);
  }
}

// The key at which a query stands. It is negative where there are more queries than keys.
fn key_of(query: i32) -> i32 { return sequence.keys - sequence.queries + query; }

// The keys before this one are padding.
fn first_key() -> i32 { return max(0, -sequence.first); }

// Of a key from `first_key` up to the last. It is not found if its page is outside the pool.
fn place_of(key: i32) -> Place {
  if p.cache.ring == 1 { return Place(sequence.index, u32(sequence.first + key) % p.cache.slots, true); }
  if page_table_kind() == 0 { return Place(sequence.index, u32(key), true); }
  let page = page_table_word(page_table_row(0, 0, sequence.index) + u32(key) / p.cache.slots);
  return Place(page, u32(key) % p.cache.slots, page < p.cache.pages);
}
