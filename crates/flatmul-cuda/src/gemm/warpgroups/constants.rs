//! The fitted numbers of cost.rs. `examples/fit.rs` prints them; docs/cuda.md has the method.

use super::FORMS;

type ByForm = [f64; FORMS.len()];

/// Times are in microseconds, unless they are said to be clocks.
#[derive(Clone, Debug)]
pub struct Constants {
    /// The factor of the clocks.
    pub pace: ByForm,
    /// The fixed time of a launch that has the multiprocessors to itself, and of one that overlaps the last.
    pub start: ByForm,
    pub overlapped_start: ByForm,
    /// The share of the time to read the weights that shows, in those two cases.
    pub reading: f64,
    pub overlapped_reading: f64,
    /// For each megabyte that enters shared memory.
    pub loading: f64,
    /// A merge: for each sum that is sent, and for each doubling of a cluster, alone and for each sum.
    pub sending: f64,
    pub hop: f64,
    pub hop_sums: f64,
    /// For each further wave of blocks.
    pub restart: f64,
    /// For weights that more than one tile of x needs.
    pub rereading: f64,
    /// Clocks of a step of 16 columns, alone and for each token: of a lone warpgroup, and of one among several.
    pub lone_step: f64,
    pub lone_token: f64,
    pub shared_step: f64,
    pub shared_token: f64,
    /// Clocks of a step: of the tensor cores for each token, and those that warpgroups cannot share.
    pub tensor_token: f64,
    pub chain: f64,
    /// Clocks from a copy's start to its stage's release, without and with prefetches.
    pub latency: [f64; 2],
    /// The sharpness of the maxima: of reading and working, and of issue and latency.
    pub corner: f64,
    pub step_corner: f64,
}

impl Constants {
    pub const H100: Self = Self {
        pace: [1.0, 1.06, 0.965, 1.04, 0.943, 1.02, 1.04],
        start: [1.32, 1.32, 1.32, 1.32, 1.32, 1.32, 1.32],
        overlapped_start: [1.15, 1.09, 1.07, 1.07, 1.25, 0.84, 0.84],
        reading: 0.905,
        overlapped_reading: 0.964,
        loading: 0.0138,
        sending: 0.00144,
        hop: 0.0635,
        hop_sums: 0.00241,
        restart: 1.81,
        rereading: 0.138,
        lone_step: 36.3,
        lone_token: 0.269,
        shared_step: 21.4,
        shared_token: 0.288,
        tensor_token: 0.557,
        chain: 9.78,
        latency: [1580.0, 1420.0],
        corner: 4.12,
        step_corner: 3.37,
    };

    pub fn values_mut(&mut self) -> Vec<&mut f64> {
        let mut all = vec![&mut self.reading, &mut self.overlapped_reading, &mut self.loading];
        all.extend([&mut self.sending, &mut self.hop, &mut self.hop_sums, &mut self.restart]);
        all.extend([&mut self.rereading, &mut self.lone_step, &mut self.lone_token, &mut self.shared_step]);
        all.extend([&mut self.shared_token, &mut self.tensor_token, &mut self.chain]);
        all.extend([&mut self.corner, &mut self.step_corner]);
        all.extend(self.pace.iter_mut().chain(&mut self.start).chain(&mut self.overlapped_start));
        all.extend(&mut self.latency);
        all
    }
}
