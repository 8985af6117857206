
// Over all the threads of a workgroup, in one fixed order. Every thread gets the result.

var<workgroup> reduced: array<u32, THREADS>;

fn join(adding: bool, a: u32, b: u32) -> u32 {
  return select(max(a, b), bitcast<u32>(from_bits(a) + from_bits(b)), adding);
}

fn reduce(thread: Thread, adding: bool, own: u32) -> u32 {
  workgroupBarrier();
#if SUBGROUPS
  var part = 0u;
  if adding { part = bitcast<u32>(subgroupAdd(from_bits(own))); } else { part = subgroupMax(own); }
  // Threads may have added in different orders, so all write the first one's sum.
  reduced[thread.subgroup] = subgroupBroadcastFirst(part);
  let parts = thread.subgroups;
#else
  let parts = 16u;
  reduced[thread.index] = own;
  workgroupBarrier();
  if thread.index < parts {
    var part = own;
    for (var i = thread.index + parts; i < THREADS; i += parts) { part = join(adding, part, reduced[i]); }
    reduced[thread.index] = part;
  }
#end
  workgroupBarrier();
  var all = reduced[0];
  for (var i = 1u; i < parts; i++) { all = join(adding, all, reduced[i]); }
  return all;
}

fn sum_of_all(thread: Thread, own: f32) -> f32 { return from_bits(reduce(thread, true, bitcast<u32>(own))); }
fn largest_of_all(thread: Thread, own: u32) -> u32 { return reduce(thread, false, own); }
