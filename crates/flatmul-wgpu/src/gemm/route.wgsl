
// Gathers each expert's rows into pieces, and writes the product's grid. It is one workgroup.

#input x
#input y
#input expert_ids
#input input_ids
#input row_count
#write routes Routes
#write status atomic<u32>

var<workgroup> experts: array<u32, ROUTED_ROWS>;
// Each row's place among those of its expert, and the row that starts its piece.
var<workgroup> places: array<vec2u, ROUTED_ROWS>;
var<workgroup> pieces_led: array<u32, ROUTED_ROWS>;
var<workgroup> piece_count: atomic<u32>;

fn route(row: u32) -> Route {
  let sizes = p.inner_shape;
  let inner = vec3(row / sizes.z / sizes.y % sizes.x, row / sizes.z % sizes.y, row % sizes.z);
  let rest = row / (sizes.x * sizes.y * sizes.z);
  let outer = vec2(rest / p.outer_shape.y, rest % p.outer_shape.y);
  var count = p.tokens;
  var expert = inner.z % p.experts;
  var input = 0u;
  if row_count_kind() != 0 { count = row_count_word(row_count_row(0, 0, 0)); }
  if row / p.in_token >= count { return Route(PAST, 0, 0, 0); }
  if expert_ids_kind() != 0 { expert = expert_ids_word(expert_ids_deep_row(outer, inner)); }
  if input_ids_kind() != 0 { input = input_ids_word(input_ids_deep_row(outer, inner)); }
  if count > p.tokens || expert >= p.experts || input >= p.inputs {
    atomicOr(&status, BAD_INDEX);
    expert = BAD;
  }
  return Route(expert, 0, x_deep_row(outer, inner) + input * p.input_stride, y_deep_row(outer, inner));
}

@compute @workgroup_size(THREADS)
fn main(thread: Thread) {
  if thread.index == 0 { atomicStore(&piece_count, 0u); }
  for (var row = thread.index; row < p.rows; row += THREADS) {
    let found = route(p.first_row + row);
    routes.rows[row] = found;
    experts[row] = found.expert;
  }
  workgroupBarrier();
  for (var row = thread.index; row < p.rows; row += THREADS) {
    let expert = experts[row];
    if expert >= BAD { continue; }
    var equal = 0u;
    var place = vec2(0u);
    for (var other = 0u; other < p.rows; other++) {
      if experts[other] != expert { continue; }
      if other <= row { place = vec2(equal, select(place.y, other, equal % p.tile == 0)); }
      equal++;
    }
    places[row] = place;
    if place.y == row {
      // The order of the pieces changes no result.
      pieces_led[row] = atomicAdd(&piece_count, 1u);
      routes.pieces[pieces_led[row]] = Piece(expert, min(p.tile, equal - place.x));
    }
  }
  workgroupBarrier();
  for (var row = thread.index; row < p.rows; row += THREADS) {
    if experts[row] < BAD { routes.rows[row].slot = pieces_led[places[row].y] * p.tile + places[row].x % p.tile; }
  }
  if thread.index == 0 { routes.grid = vec4(atomicLoad(&piece_count), p.blocks, p.segments, 0); }
}
