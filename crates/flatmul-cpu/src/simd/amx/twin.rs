//! The matrix unit in plain Rust, for tests on any machine. It panics where the instructions would fault.

use std::cell::RefCell;

use super::{MatrixUnit, ROWS, Shapes};
use crate::memory::bytes_mut;
use crate::simd::portable::Portable;
use crate::simd::{LANES, LINE, Line, Simd};

thread_local! {
    static STATE: RefCell<Option<(Shapes, [[Line; ROWS]; 8])>> = const { RefCell::new(None) };
}

/// Lends the registers, and a function that gives the rows of one and the words in each.
fn with(work: impl FnOnce(&mut [[Line; ROWS]; 8], &dyn Fn(u8) -> (usize, usize))) {
    STATE.with_borrow_mut(|state| {
        let (shapes, registers) = state.as_mut().expect("the registers are configured");
        work(registers, &|i| {
            (shapes.rows[usize::from(i)].into(), usize::from(shapes.row_bytes[usize::from(i)]) / 4)
        })
    })
}

#[derive(Clone, Copy)]
pub struct Twin;

impl MatrixUnit for Twin {
    type S = Portable;

    fn simd(self) -> Portable {
        Portable
    }

    fn configure(self, shapes: &Shapes) {
        STATE.set(Some((*shapes, [[[0; LANES]; ROWS]; 8])));
    }

    fn release(self) {
        STATE.set(None);
    }

    fn zero<const TO: u8>(self) {
        with(|registers, _| registers[usize::from(TO)] = [[0; LANES]; ROWS]);
    }

    unsafe fn load<const TO: u8>(self, from: &[u8], stride: usize) {
        self.zero::<TO>();
        with(|registers, shape| {
            let (rows, words) = shape(TO);
            for (row, to) in bytes_mut(&mut registers[usize::from(TO)][..rows]).chunks_mut(LINE).enumerate() {
                to[..4 * words].copy_from_slice(&from[row * stride..][..4 * words]);
            }
        });
    }

    fn store<const FROM: u8>(self, to: &mut [Line; ROWS]) {
        with(|registers, shape| {
            let (rows, words) = shape(FROM);
            for (to, from) in to.iter_mut().zip(&registers[usize::from(FROM)][..rows]) {
                to[..words].copy_from_slice(&from[..words]);
            }
        });
    }

    fn dot<const SUMS: u8, const X: u8, const CODES: u8>(self) {
        with(|registers, shape| {
            let ((rows, lanes), depth) = (shape(SUMS), shape(CODES).0);
            assert_eq!([shape(X), shape(CODES)], [(rows, depth), (depth, lanes)]);
            let [sums, x, codes] =
                registers.get_disjoint_mut([SUMS, X, CODES].map(usize::from)).expect("three registers");
            for (sums, x) in sums[..rows].iter_mut().zip(x) {
                for (&codes, &x) in codes[..depth].iter().zip(&*x) {
                    *sums = Portable.dot::<8>(*sums, codes, x);
                }
            }
        });
    }
}
