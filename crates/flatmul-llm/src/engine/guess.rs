//! What every source of draft tokens answers with.

pub struct Guess {
    pub token: u32,
    /// From 0 to 1: a first estimate of the chance that the token is right.
    pub confidence: f64,
}
