
// The product in cooperative matrices. These are opaque, so weights are decoded into the workgroup's memory. A subgroup
// takes STRIPS matrices along the weights' rows, and up to STEPS along those of x.

#write staged array<f16>
#read zeros array<f32>

// The padding spreads a matrix's rows over the banks.
const PITCH = RUN + 8;
var<workgroup> decoded: array<f16, TILE_ROWS * PITCH>;

fn decode(thread: Thread, i: u32) { decoded[thread.index * PITCH + i] = f16(weight(i)); }

@compute @workgroup_size(TILE_ROWS)
fn main(thread: Thread) {
  let task = task_of(thread);
  if !task.wanted { return; }
  // If subgroups are narrower than was planned for, the extra ones repeat the work of others.
  let strip = thread.subgroup % TEAMS * STRIPS * SIDE;
  let zero = coopLoadT<Sums>(&zeros[0], SIDE);
#for a STRIPS
#for b STEPS
  var sums_$a_$b = zero;
#end
#end
  var next = fetch(task.row, task.first_run);
  for (var number = task.first_run; number < task.end_run; number++) {
    run = next;
    next = fetch(task.row, min(number + 1, task.end_run - 1));
    workgroupBarrier();
#if SOFTWARE
    for (var i = 0u; i < unrolled(RUN); i++) { decode(thread, i); }
#else
#for i 32
    decode(thread, $iu);
#end
#end
    workgroupBarrier();
    for (var column = 0u; column < unrolled(RUN); column += SIDE) {
#for a STRIPS
      let weights_at_$a = (strip + $a * SIDE) * PITCH + column;
      let weights_$a = coopLoad<Right>(&decoded[weights_at_$a], PITCH);
#end
#for b STEPS
      if $b * SIDE < task.rows {
        let at = (number * p.slots + task.slot + $b * SIDE) * RUN + column;
        let x = coopLoadT<Left>(&staged[at], RUN);
#for a STRIPS
        sums_$a_$b = coopMultiplyAdd(x, weights_$a, sums_$a_$b);
#end
      }
#end
    }
  }
  let pitch = p.pitch;
#for b STEPS
  if $b * SIDE < task.rows {
#for a STRIPS
    let at_$a = task.sums + $b * SIDE * pitch + strip + $a * SIDE;
    coopStoreT(sums_$a_$b, &sums[at_$a], pitch);
#end
  }
#end
}
