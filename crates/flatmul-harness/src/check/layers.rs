//! The suite `layers`: norms, rope, gate, add, weighted sum and copy.

use std::ops::Range;

use anyhow::{Context, Result, ensure};
use flatmul::{Activation, DType, Device, Pairing, Precision};
use flatmul_core::backend::Kernel;
use flatmul_core::dtype::{FLOATS, bytes_of, round};
use flatmul_core::options::error_ceiling;
use flatmul_core::problem::Layers;
use flatmul_core::random::Random;
use flatmul_core::reference::{self, Sum};
use flatmul_runtime::inspect;

use super::Depth;
use super::cases::{Cases, Named, sources_of, with_witness};
use super::guarded::{Operands, Spacing, run_in};
use crate::data::normals;
use crate::judge::{Tolerance, exactly, in_matrix, same_bits};

/// The rows of a rope table.
const POSITIONS: usize = 37;

#[derive(Clone, Copy, Debug)]
enum Layer {
    Norm {
        weight: DType,
        /// Whether it has no epsilon, and rows whose squares overflow or vanish in f32.
        extreme: bool,
    },
    HeadNorm {
        weight: DType,
        size: usize,
    },
    WeightedSum {
        terms: usize,
    },
    Rope {
        pairing: Pairing,
        size: usize,
        rotated: usize,
        bad_position: bool,
    },
    Gate(Activation),
    Add,
    /// Of a row as `[2, 3, C/6]`, with the last two axes exchanged in the output if `transposed`.
    Copy {
        to: DType,
        transposed: bool,
    },
}

/// A layer with its inputs. It works row by row, so any rows of them can be run alone.
struct Sample {
    layer: Layer,
    dtype: DType,
    columns: usize,
    x: Vec<f32>,
    /// The weights, the rope's table, or the second input.
    other: Vec<f32>,
    positions: Vec<u32>,
}

impl Sample {
    fn new(layer: Layer, dtype: DType, rows: usize, columns: usize) -> Self {
        let mut random = Random::new((rows * columns) as u64);
        // Rows differ in size, so that a norm meets its epsilon and a gate both its tails.
        let sizes = match layer {
            Layer::Norm { extreme: true, .. } if dtype == DType::F16 => [1e4, 1e-2, 1.0, 1e2, 1e-1],
            Layer::Norm { extreme: true, .. } => [1e37, 1e-32, 1.0, 1e17, 1e-20],
            _ => [2.0, 1e-3, 1e3, 0.0, 1.0],
        };
        let mut x: Vec<_> =
            (0..rows).flat_map(|row| normals(&mut random, dtype, columns, sizes[row % 5])).collect();
        let mut positions: Vec<_> = (0..rows).map(|_| random.below(POSITIONS) as u32).collect();
        let other = match layer {
            Layer::Norm { weight, .. } | Layer::HeadNorm { weight, .. } => {
                normals(&mut random, weight, columns, 1.0)
            }
            Layer::WeightedSum { terms } => normals(&mut random, DType::F32, rows * terms, 1.0),
            Layer::Rope { rotated, bad_position, .. } => {
                if bad_position {
                    (positions[0], positions[rows - 1]) = (u32::MAX, POSITIONS as u32);
                }
                normals(&mut random, DType::F32, POSITIONS * rotated, 0.5)
            }
            _ => normals(&mut random, dtype, rows * columns, 1.0),
        };
        if let Layer::Gate(_) = layer {
            // Between these tails the result is too small for f32 to hold it to a relative bound.
            x.iter_mut().filter(|gate| (-200.0..-7.0).contains(*gate)).for_each(|gate| *gate = -200.0);
        }
        Self { layer, dtype, columns, x, other, positions }
    }

    fn epsilon(&self) -> f32 {
        if let Layer::Norm { extreme: true, .. } = self.layer { 0.0 } else { 1e-5 }
    }

    fn output(&self) -> DType {
        if let Layer::Copy { to, .. } = self.layer { to } else { self.dtype }
    }

    fn run(
        &self,
        operands: Operands<'_>,
        plan: &Named<flatmul::Layers>,
        rows: Range<usize>,
    ) -> Result<Vec<u8>> {
        let (dtype, columns, m, plan) = (self.dtype, self.columns, rows.len(), &plan.plan);
        let (part, shape) = (rows.start * columns..rows.end * columns, [m, columns]);
        let (values, scratch) = (&self.x[part.clone()], &mut operands.scratch(plan)?);
        let (x, mut y) = (operands.input(dtype, &shape, values)?, operands.output(dtype, &shape)?);
        match self.layer {
            Layer::Norm { weight, .. } => {
                let weight = operands.input(weight, &[columns], &self.other)?;
                run_in(plan.rms_norm(x.view()?, weight.view()?, self.epsilon(), y.view_mut()?), scratch)?;
            }
            Layer::HeadNorm { weight, size } => {
                y = operands.in_place(dtype, &[m, columns / size, size], values)?;
                let weight = operands.input(weight, &[columns / size, size], &self.other)?;
                run_in(plan.head_norm(y.view_mut()?, weight.view()?, 1e-5), scratch)?;
            }
            Layer::WeightedSum { terms } => {
                let x = operands.input(dtype, &[m, terms, columns / terms], values)?;
                let weights = operands.input(
                    DType::F32,
                    &[m, terms],
                    &self.other[rows.start * terms..][..m * terms],
                )?;
                y = operands.output(dtype, &[m, columns / terms])?;
                run_in(plan.weighted_sum(x.view()?, weights.view()?, y.view_mut()?), scratch)?;
            }
            Layer::Rope { pairing, size, rotated, .. } => {
                y = operands.in_place(dtype, &[m, columns / size, size], values)?;
                let positions = operands.bytes(DType::U32, &[m], bytes_of(&self.positions[rows]))?;
                let table = operands.input(DType::F32, &[POSITIONS, rotated], &self.other)?;
                run_in(plan.rope(y.view_mut()?, positions.view()?, table.view()?, pairing), scratch)?;
            }
            Layer::Gate(activation) => {
                let up = operands.input(dtype, &shape, &self.other[part])?;
                run_in(plan.gate(x.view()?, up.view()?, activation, y.view_mut()?), scratch)?;
            }
            Layer::Add => {
                y = operands.in_place(dtype, &shape, &self.other[part])?;
                run_in(plan.add(x.view()?, y.view_mut()?), scratch)?;
            }
            Layer::Copy { to, transposed } => {
                let (x, last) = (operands.input(dtype, &[m, 2, 3, columns / 6], values)?, columns / 6);
                let exchanged = Operands { spacing: Spacing::ALL[3 - operands.spacing as usize], ..operands };
                y = exchanged.output(to, &if transposed { [m, 2, last, 3] } else { [m, 2, 3, last] })?;
                let out = y.view_mut()?.transpose(2, 2 + usize::from(transposed))?;
                run_in(plan.copy(x.view()?, out), scratch)?;
            }
        }
        y.read()
    }

    fn reference(&self) -> (Vec<Sum>, Tolerance) {
        let (pairs, close) = (self.x.iter().zip(&self.other), error_ceiling(Precision::Exact, self.dtype));
        let sums = match self.layer {
            Layer::Norm { .. } => reference::rms_norm(&self.x, &self.other, self.epsilon()),
            Layer::HeadNorm { size, .. } => {
                let heads = self.x.chunks(size).zip(self.other.chunks(size).cycle());
                heads.flat_map(|(head, weight)| reference::rms_norm(head, weight, 1e-5)).collect()
            }
            Layer::WeightedSum { terms } => {
                let rows = self.x.chunks(self.columns).zip(self.other.chunks(terms));
                rows.flat_map(|(x, weights)| reference::weighted_sum(x, weights)).collect()
            }
            Layer::Rope { pairing, size, rotated, .. } => {
                let zeros = vec![0.0; rotated];
                let head = |(index, head)| {
                    let position = self.positions[index * size / self.columns] as usize;
                    reference::rope(head, self.other.chunks(rotated).nth(position).unwrap_or(&zeros), pairing)
                };
                self.x.chunks(size).enumerate().flat_map(head).collect()
            }
            Layer::Gate(activation) => {
                let values = pairs.map(|(&gate, &up)| reference::gate(gate, up, activation));
                values.map(|value| Sum { value, norm: value.abs() }).collect()
            }
            Layer::Add => {
                return (pairs.map(|(x, y)| exactly(round(self.dtype, x + y))).collect(), Tolerance::NONE);
            }
            Layer::Copy { to, transposed } => {
                let last = self.columns / 6;
                let source =
                    |i: usize| if transposed { i - i % (3 * last) + i % 3 * last + i / 3 % last } else { i };
                return (
                    (0..self.x.len()).map(|i| exactly(round(to, self.x[source(i)]))).collect(),
                    Tolerance::NONE,
                );
            }
        };
        (sums, Tolerance::new(close))
    }

    fn check(&self, device: &Device, kernels: &[&dyn Kernel<Layers>], spacing: Spacing) -> Result<()> {
        let (rows, dtype, place) = (self.positions.len(), self.output(), in_matrix(self.columns));
        let plan = |kernel| Named::new(device, flatmul::Layers::new(self.dtype), Some(kernel));
        let (operands, own) = (Operands { device, spacing }, plan(kernels[0])?);
        let (got, (wanted, tolerance)) = (self.run(operands, &own, 0..rows)?, self.reference());
        tolerance.judge(dtype, &got, &wanted, &place)?;
        let last = self.run(Operands { device, spacing: spacing.next() }, &own, rows - 1..rows)?;
        same_bits(dtype, &last, &got[got.len() - last.len()..], "in the batch", &place)
            .context("the last row alone")?;
        kernels[1..].iter().try_for_each(|&other| {
            let witness = self.run(operands, &plan(other)?, 0..rows)?;
            same_bits(dtype, &got, &witness, &format!("under {}", other.name()), &place)
        })
    }
}

/// Runs `body`, which uses a bad index, and requires that it sets the status word, once.
pub fn sets_status(device: &Device, body: impl FnOnce() -> Result<()>) -> Result<()> {
    device.take_status()?;
    body()?;
    ensure!(device.take_status()?.bad_index(), "a bad index did not set the status word");
    ensure!(device.take_status()?.is_ok(), "reading the status word did not clear it");
    Ok(())
}

pub fn add(cases: &mut Cases<'_>) {
    let (device, kernels, light) = (cases.device, cases.kernels::<Layers>(), cases.depth == Depth::Light);
    let rope = |pairing, size, rotated, bad_position| Layer::Rope { pairing, size, rotated, bad_position };
    let mut layers = vec![Layer::Gate(Activation::Silu), Layer::Gate(Activation::GeluTanh), Layer::Add];
    layers.push(Layer::Norm { weight: DType::F32, extreme: true });
    layers.extend([1, 8].map(|terms| Layer::WeightedSum { terms }));
    layers
        .extend(FLOATS.into_iter().zip([128, 7, 80]).map(|(weight, size)| Layer::HeadNorm { weight, size }));
    for pairing in [Pairing::Halves, Pairing::Adjacent] {
        layers.extend(
            [(128, 128, false), (80, 20, true), (7, 2, false)].map(|(d, r, bad)| rope(pairing, d, r, bad)),
        );
    }
    for to in FLOATS {
        layers.push(Layer::Norm { weight: to, extreme: false });
        layers.extend([false, true].map(|transposed| Layer::Copy { to, transposed }));
    }
    let shapes: &[[usize; 2]] = if light {
        &[[5, 70], [2, 264]]
    } else {
        &[[1, 1], [5, 7], [5, 64], [70, 257], [6, 960], [5, 4096], [3, 8200]]
    };
    let mut turn = 0;
    for (index, problem) in
        (0..kernels.len()).flat_map(|index| FLOATS.map(|dtype| (index, inspect::layers(dtype))))
    {
        if kernels[index].cost(&problem).is_err() {
            continue;
        }
        let used = with_witness(&kernels, index, &problem);
        for (&layer, &[rows, columns]) in
            layers.iter().flat_map(|layer| shapes.iter().map(move |s| (layer, s)))
        {
            let (unit, alone) = match layer {
                Layer::Rope { size, bad_position, .. } => (size, bad_position),
                Layer::HeadNorm { size, .. } | Layer::WeightedSum { terms: size } => (size, false),
                Layer::Copy { .. } => (6, false),
                _ => (1, false),
            };
            let (columns, dtype) = (columns.next_multiple_of(unit), problem.dtype);
            turn += 1;
            for spacing in Spacing::ROWS.into_iter().filter(|&spacing| !light || spacing as usize == turn % 3)
            {
                let (name, sources, used) = (Some(used[0].name()), sources_of(&used, &problem), used.clone());
                let description = format!("{layer:?}, [{rows}, {columns}] of {dtype}, {spacing:?}");
                let body = move || Sample::new(layer, dtype, rows, columns).check(device, &used, spacing);
                if alone {
                    cases.add_alone("layers", name, description, sources, move || sets_status(device, body));
                } else {
                    cases.add("layers", name, description, sources, body);
                }
            }
        }
    }
}
