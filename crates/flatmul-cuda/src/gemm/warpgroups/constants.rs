//! The fitted numbers of cost.rs. flatmul-gpu-dev's `fit` prints them; docs/cuda.md has the method.

use super::FORMS;

type ByForm = [f64; FORMS.len()];

/// Times are in microseconds, unless they are said to be clocks.
#[derive(Clone, Debug)]
pub struct Constants {
    /// The factor of the clocks.
    pub clock_factor: ByForm,
    /// The fixed time of a launch that overlaps the last, and what one that cannot adds to it.
    pub start: ByForm,
    pub late_start: ByForm,
    /// What an overlap adds for each sum past 32 tokens. It hides the first loads, but not the end of a tall tile.
    pub overlapped_sums: f64,
    /// The share of the time that each such token adds, where blocks of large clusters share a multiprocessor.
    pub crowding: f64,
    /// The share of the time to read the weights that shows, without and with that overlap.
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
        clock_factor: [0.9268, 1.057, 0.9602, 1.041, 0.9771, 0.9931, 1.029],
        start: [1.23, 0.957, 1.09, 1.575, 1.148, 0.9479, 1.507],
        late_start: [0.6882, 0.5279, 1.363, 0.5745, 0.257, 1.561, 0.5726],
        overlapped_sums: 0.008,
        crowding: 0.002,
        reading: 0.9498,
        overlapped_reading: 0.9884,
        loading: 0.01053,
        sending: 0.002083,
        hop: 0.04529,
        hop_sums: 0.001927,
        restart: 2.648,
        rereading: 0.1914,
        lone_step: 40.74,
        lone_token: 0.2415,
        shared_step: 24.44,
        shared_token: 0.124,
        tensor_token: 0.4782,
        chain: 20.19,
        latency: [1389.0, 1225.0],
        corner: 10.16,
        step_corner: 2.659,
    };

    pub fn values_mut(&mut self) -> Vec<&mut f64> {
        let mut all = vec![&mut self.reading, &mut self.overlapped_reading, &mut self.loading];
        all.extend([&mut self.sending, &mut self.hop, &mut self.hop_sums, &mut self.restart]);
        all.extend([&mut self.rereading, &mut self.lone_step, &mut self.lone_token, &mut self.shared_step]);
        all.extend([&mut self.shared_token, &mut self.tensor_token, &mut self.chain]);
        all.extend([&mut self.corner, &mut self.step_corner, &mut self.overlapped_sums, &mut self.crowding]);
        all.extend(self.clock_factor.iter_mut().chain(&mut self.start).chain(&mut self.late_start));
        all.extend(&mut self.latency);
        all
    }
}
