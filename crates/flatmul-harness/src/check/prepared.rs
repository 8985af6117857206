//! The suites `prepare` and `lookup`: prepared weights lose nothing, and serve their rows.

use anyhow::{Result, ensure};
use flatmul::{DType, Device, Stored};
use flatmul_core::Encoding;
use flatmul_core::backend::Kernel;
use flatmul_core::dtype::{FLOATS, bytes_of, round};
use flatmul_core::format::{Arrays, Container};
use flatmul_core::packing::Magnitudes;
use flatmul_core::problem::Lookup;
use flatmul_core::random::Random;
use flatmul_runtime::inspect;

use super::Depth;
use super::cases::{Cases, Named};
use super::cover::{Cover, Levels, Pick, level};
use super::guarded::{Operands, Spacing, run_in};
use super::layers::sets_status;
use super::product::{Setup, Variant};
use crate::data::{Recipe, Scales};
use crate::judge::{Tolerance, exactly, in_matrix};

/// The next sizes that an encoding can have.
pub fn legal(encoding: Encoding, rows: [usize; 3], columns: usize) -> ([usize; 3], usize) {
    let steps = encoding.steps();
    (rows.map(|rows| rows.next_multiple_of(steps[0])), columns.next_multiple_of(steps[1]))
}

/// Matrices of these row counts to prepare together.
pub fn siblings(recipe: Recipe, rows: [usize; 3]) -> Result<[Stored<'static>; 3]> {
    let [a, b, c] =
        [0, 1, 2].map(|index| Recipe { rows: rows[index], seed: index as u64, ..recipe }.matrix());
    Ok([a?, b?, c?].map(inspect::stored))
}

/// Weights of random bytes.
pub fn noise(encoding: Encoding, rows: usize, columns: usize) -> Result<Stored<'static>> {
    let mut random = Random::new(5);
    let arrays = encoding.arrays(rows, columns).map(|array| {
        let bytes = array.map_or(0, |(dtype, [height, width])| height * width * dtype.size());
        (0..bytes).map(|_| random.bits() as u8).collect()
    });
    Ok(inspect::stored_arrays(Arrays::new(encoding, rows, columns, arrays)?))
}

fn round_trip(device: &Device, encoding: Encoding, rows: [usize; 3], columns: usize) -> Result<()> {
    let mut stored =
        siblings(Recipe { scales: Scales::Mixed, ..Recipe::normal(encoding, 0, columns) }, rows)?;
    // Any bytes at all must come back, NaNs and subnormals among them.
    stored[2] = noise(encoding, rows[2], columns)?;
    let weights = device.prepare_siblings(&stored.each_ref())?;
    for (index, stored) in stored.iter().enumerate() {
        ensure!(weights.sibling(index)?.export()? == *stored, "sibling {index} changed");
    }
    if encoding.has_global() {
        ensure!(weights.export().is_err(), "siblings with different global scales came back as one");
        return Ok(());
    }
    let (whole, mut first) = (weights.export()?, 0);
    let whole = inspect::matrix(&whole);
    for matrix in stored.iter().map(inspect::matrix) {
        for row in 0..matrix.rows() {
            ensure!(whole.row(first + row) == matrix.row(row), "row {} changed", first + row);
        }
        first += matrix.rows();
    }
    Ok(())
}

/// At a size that leaves no tile to pad, the layout is at most 10% larger than the stored one.
fn size_bound(device: &Device, encoding: Encoding) -> Result<()> {
    let (backend, setup) =
        (inspect::backend(device), Setup::new(Variant { encoding, ..Variant::usual() }, 3072, 4096));
    let packed = backend.packed_bytes(&setup.problem(backend, 1, Magnitudes::TYPICAL).weights.packing);
    let stored = encoding.stored_bytes(setup.n, setup.k);
    ensure!(packed * 10 <= stored * 11, "{stored} stored bytes take {packed} when prepared");
    Ok(())
}

#[derive(Clone, Copy, Debug)]
struct LookupCase {
    rows: [usize; 3],
    columns: usize,
    ids: usize,
    bad_ids: bool,
    spacing: Spacing,
}

fn lookup(
    device: &Device,
    kernel: &dyn Kernel<Lookup>,
    encoding: Encoding,
    dtype: DType,
    case: LookupCase,
) -> Result<()> {
    let LookupCase { rows, columns, bad_ids, spacing, .. } = case;
    let stored = siblings(Recipe::normal(encoding, 0, columns), rows)?;
    let weights = device.prepare_siblings(&stored.each_ref())?.sibling(1)?;
    let plan = Named::new(device, flatmul::Lookup::new(&weights, dtype), Some(kernel))?.plan;
    let mut random = Random::new(columns as u64);
    let mut ids: Vec<_> = (0..case.ids).map(|_| random.below(rows[1]) as u32).collect();
    ids[case.ids - 1] = if bad_ids { u32::MAX } else { 0 };
    ids[0] = rows[1] as u32 - u32::from(!bad_ids);
    let operands = Operands { device, spacing };
    let input = operands.bytes(DType::U32, &[ids.len()], bytes_of(&ids))?;
    let mut y = operands.output(dtype, &[ids.len(), columns])?;
    run_in(plan.call(input.view()?, y.view_mut()?), &mut operands.scratch(&plan)?)?;
    let mut wanted = vec![exactly(0.0); ids.len() * columns];
    let matrix = inspect::matrix(&stored[1]);
    for (row, &id) in wanted.chunks_mut(columns).zip(&ids).filter(|&(_, &id)| (id as usize) < rows[1]) {
        let weight = |code: f32, scale: f32, bias: f32| exactly(round(dtype, code * scale + bias));
        matrix.decode_row(id as usize, row, weight);
    }
    Tolerance::NONE.judge(dtype, &y.read()?, &wanted, in_matrix(columns))
}

pub fn add(cases: &mut Cases<'_>) {
    let (device, backend, kernels) = (cases.device, cases.backend, cases.kernels::<Lookup>());
    for encoding in Encoding::all() {
        cases.add("prepare", None, format!("the size of {encoding}"), Vec::new(), move || {
            size_bound(device, encoding)
        });
        let shapes = [([0, 1, 0], 1), ([19, 130, 7], 417), ([64, 64, 128], 1024)];
        for (rows, columns) in shapes.into_iter().take(if cases.depth == Depth::Light { 2 } else { 3 }) {
            let (rows, columns) = legal(encoding, rows, columns);
            let description = format!("{rows:?} rows of {columns}, {encoding}");
            cases.add("prepare", None, description, Vec::new(), move || {
                round_trip(device, encoding, rows, columns)
            });
        }
    }

    let variants: Vec<_> = Encoding::all().into_iter().flat_map(|e| FLOATS.map(|dtype| (e, dtype))).collect();
    let mut known = <(Vec<_>, Vec<_>, Vec<_>, Vec<_>, Vec<_>)>::default();
    let levels = variants.iter().map(|&(Encoding { code, group, scale, offset, container, .. }, dtype)| {
        let (code, group) = (level(&mut known.0, (code, offset)), level(&mut known.1, group));
        vec![
            code,
            group,
            level(&mut known.2, scale),
            level(&mut known.3, dtype),
            level(&mut known.4, container == Container::Transposed),
        ]
    });
    let levels: Vec<Levels> = levels.collect();
    let accepted = |pick: Pick, [before, n, after]: [usize; 3], columns| {
        let (encoding, dtype) = variants[pick.variant];
        let setup = Setup::new(Variant::usual().of(encoding), n, columns).between([before, after]);
        let problem = Lookup { weights: setup.problem(backend, 1, Magnitudes::TYPICAL).weights, dtype };
        kernels[pick.kernel].cost(&problem).is_ok().then_some(problem)
    };
    let cover =
        Cover::new(kernels.len(), &levels, cases.depth, |pick| accepted(pick, [0, 64, 0], 1024).is_some());
    let list = cover.cases(&[3, 3, 3, 2, 3], [3, 100], |pick, free| {
        let rows = [[0, 1, 0], [0, 200, 0], [21, 77, 9]][free[0]];
        let (rows, columns) = legal(variants[pick.variant].0, rows, [1, 417, 2048][free[1]]);
        let (ids, spacing) = ([1, 5, 40][free[2]], Spacing::ROWS[free[4]]);
        Some((
            accepted(pick, rows, columns)?,
            LookupCase { rows, columns, ids, bad_ids: free[3] == 1, spacing },
        ))
    });
    for (pick, (problem, case)) in list {
        let (kernel, (encoding, dtype)) = (kernels[pick.kernel], variants[pick.variant]);
        let (name, description) = (Some(kernel.name()), format!("{problem}, {case:?}"));
        let (sources, body) =
            (kernel.sources(&problem), move || lookup(device, kernel, encoding, dtype, case));
        if case.bad_ids {
            cases.add_alone("lookup", name, description, sources, move || sets_status(device, body));
        } else {
            cases.add("lookup", name, description, sources, body);
        }
    }
}
