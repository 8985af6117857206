//! The time that a tile takes.

use flatmul_core::planner::{Cost, Declined};

use super::Tile;
use crate::Hardware;
use crate::gemm::launch::Task;

impl Tile {
    pub fn cost(&self, task: &Task, hardware: &Hardware) -> Result<Cost, Declined> {
        let fitted = self.fit(task, hardware)?;
        let bytes = (task.tiles * task.layout.tile_bytes()) as f64;
        let clocks = (fitted.load * fitted.units * 8 * self.workers()) as f64 * (26.0 + self.tokens as f64 / 3.0);
        Ok(Cost { bytes, operations: 0.0, fill: 1.0, micros: hardware.read_micros(bytes).hypot(clocks / 1980.0) })
    }
}
