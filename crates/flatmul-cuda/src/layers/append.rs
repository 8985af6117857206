//! The host's side of append.cu.

use flatmul_core::backend::Source;
use flatmul_core::problem::AppendOperands;
use flatmul_core::{DType, declare};

use super::THREADS;
use crate::attention::cache::{Batch, CACHE, Heads, Planes};
use crate::settings::{NUMBERS, PTX, Settings};
use crate::weights::RULES;

static FILES: [&str; 5] = [PTX, NUMBERS, RULES, CACHE, include_str!("append.cu")];

pub fn source(dtype: DType) -> Source {
    Settings::default().declare::<Append>().set_type("TYPE", dtype).set("THREADS", THREADS).over(&FILES)
}

declare! {
    pub struct Append {
        batch: Batch,
        x: Heads,
        cache: Planes,
        /// Of eight elements, in all of x.
        pub pieces: usize,
        heads: i32,
        width: i32,
        /// 0 for a cache of floats.
        bits: i32,
        group: i32,
    }
}

impl Append {
    pub fn new(AppendOperands { x, cache, planes, sequences, .. }: &AppendOperands, status: usize) -> Self {
        let ([batch, heads, rows, width], (bits, group)) =
            (x.shape(), cache.bits_and_group().unwrap_or((0, 0)));
        Self {
            batch: Batch::new(sequences, cache.layout, planes, rows, status),
            x: Heads::of(x),
            cache: Planes::of(planes),
            pieces: batch * heads * rows * width.div_ceil(8),
            heads: heads as i32,
            width: width as i32,
            bits: bits as i32,
            group: group as i32,
        }
    }
}
