
// Where the rows of one pass come from and go to, if the device chooses them.

const ROUTED_ROWS = 512u;

// In place of an expert: the row is zeros, or is left as it is.
const BAD = 0xFFFFFFFEu;
const PAST = 0xFFFFFFFFu;

struct Route {
  expert: u32,
  slot: u32,  // the row's place among the staged rows and the sums
  x: u32,
  y: u32,
}

// Up to a tile of rows that have one expert.
struct Piece {
  expert: u32,
  rows: u32,
}

// ROUTES_BYTES in gpu/mod.rs is its size.
struct Routes {
  grid: vec4u,
  rows: array<Route, ROUTED_ROWS>,
  pieces: array<Piece, ROUTED_ROWS>,
}
