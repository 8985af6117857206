
// Brings a block of keys and values into `cells` as f16, each times a power of two of its own. A value's is undone in its share,
// so no key that a row does not see can change its bits. Heads are padded to WIDTH_0 and WIDTH_1.
//
// Threads take the usual powers without asking each other. One that sees an unusual size tells the workgroup, which then finds
// each head's own. A head that had no need of that comes out as before.

const PITCH_0 = WIDTH_0 / 8 + 1;
const PITCH_1 = WIDTH_1 / 8 + 1;
// The keys come first.
const VALUES = BLOCK * PITCH_0;

// Of a key and of a value whose largest element is usual. A value's smallest elements show in the result, so it has more room
// below.
const USUAL_SHIFTS = vec2(5, 9);
const USUAL_LIMITS = vec2(0x1p10f, 0x1p6f);

// What undoes the power of two of each key, and that of its value but for 2^-12, if any is unusual.
var<workgroup> sizes: array<vec2f, BLOCK>;
// The end of the last block that had an unusual key or value.
var<workgroup> unusual_at: atomic<u32>;

fn are_usual(largest: vec2f) -> vec2<bool> { return (largest >= vec2(0x1p-8f)) & (largest < USUAL_LIMITS); }
fn sizes_of(shifts: vec2i) -> vec2f { return vec2(power_of_two(-shifts.x), power_of_two(12 - shifts.y)); }
fn own_column(i: u32) -> u32 { return 8 * (i * LOADERS + index % LOADERS); }

fn largest_of(eight: mat2x4f) -> f32 {
  let four = max(abs(eight[0]), abs(eight[1]));
  return max(max(four.x, four.y), max(four.z, four.w));
}

#for s 2
// The thread's share of a key or a value: as it is loaded a block ahead, and in f16.
var<private> requested_$s: array<Eight, HELD_$s>;
var<private> narrowed_$s: array<vec4u, HELD_$s>;

// Returns the thread's largest element, and the `probe` of its elements. With `only_finite`, the others count as zeros.
fn narrow_$s(shift: i32, only_finite: bool) -> vec2f {
  var found = vec2(0.0);
#each i HELD_$s
  var eight = widened(requested_$s[$i]);
  if only_finite { eight = finite_part(eight); }
  found = vec2(max(found.x, largest_of(eight)), probe(eight, found.y));
  narrowed_$s[$i] = halves_of(eight * power_of_two(shift));
#end
  return found;
}

fn put_$s() {
#each i HELD_$s
  let eighth = $i * LOADERS + index % LOADERS;
  if index < BLOCK * LOADERS && eighth < WIDTH_$s / 8 {
    put_eight($s * VALUES + index / LOADERS * PITCH_$s + eighth, narrowed_$s[$i]);
  }
#end
}
#end

// Where those lie.
var<private> place: Place;

fn request(block: u32) {
  place = place_in(block);
#for s 2
#each i HELD_$s
  requested_$s[$i] = eight_$s(place, own_column($i));
#end
#end
}

// Puts the keys in memory, and returns whether `sizes` is needed.
fn put_keys(end: u32) -> bool {
  if must_gather() {
#for s 2
#each i HELD_$s
    requested_$s[$i] = gathered_$s(place, own_column($i));
#end
#end
  }
  var most = vec2(0.0);
  var spoiled = false;
  if index < BLOCK * LOADERS {
    let values = narrow_1(USUAL_SHIFTS.y, false);
    most = vec2(narrow_0(USUAL_SHIFTS.x, false).x, values.x);
    spoiled = !is_finite(values.y);
    let usual = are_usual(most) | (vec2(own_column(0u)) >= p.widths);
    if (place.found & !all(usual)) | spoiled { atomicStore(&unusual_at, end); }
    put_0();
  }
  workgroupBarrier();
  if atomicLoad(&unusual_at) != end { return false; }
  if spoiled {
    note_spoiled(end - BLOCK);
    most.y = narrow_1(0, true).x;
  }
  most = vec2(largest_among(LOADERS, most.x), largest_among(LOADERS, most.y));
  if index < BLOCK * LOADERS {
    let shifts = select(vec2(shift_for_f16(magnitude(most.x)), shift_for_f16(magnitude(most.y))), USUAL_SHIFTS, are_usual(most));
    _ = narrow_0(shifts.x, false);
    _ = narrow_1(shifts.y, true);
    if index % LOADERS == 0 { sizes[index / LOADERS] = sizes_of(shifts); }
    put_0();
  }
  workgroupBarrier();
  return true;
}
