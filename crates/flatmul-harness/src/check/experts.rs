//! The suite `matmul-experts`: a row that is chosen on the device has the bits of a plain product with its expert.

use anyhow::{Context, Result, ensure};
use flatmul::{DType, Device, Weights};
use flatmul_core::Matrix;
use flatmul_core::backend::Kernel;
use flatmul_core::dtype::{FLOATS, bytes_of, to_bytes};
use flatmul_core::format::Container;
use flatmul_core::options::PRECISIONS;
use flatmul_core::packing::{Joined, Magnitudes, Part};
use flatmul_core::planner::Choice;
use flatmul_core::problem::Matmul;
use flatmul_core::random::Random;
use flatmul_runtime::inspect;

use super::Depth;
use super::cases::{Cases, Named};
use super::guarded::{Operands, Spacing, run_in};
use super::layers::sets_status;
use super::matmul::segment_counts;
use super::product::{Setup, Variant, typical_encodings};
use crate::data::{Recipe, normals};
use crate::judge::same_bits;

const SUITE: &str = "matmul-experts";

/// The distinct rows of x, and the entries along the second axis of y.
const POOL: usize = 7;
const TOP: usize = 3;

/// How a call chooses its rows.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Routing {
    /// Each token goes to [`TOP`] experts, of which one is popular.
    Ids,
    /// Ids choose the inputs as well.
    Inputs,
    /// A block-diagonal product.
    ByPlace,
    /// The device holds a count of tokens, which leaves some out.
    Counted,
    BadIds,
    BadCount,
}

#[derive(Clone, Copy, Debug)]
struct Case {
    setup: Setup,
    experts: usize,
    tokens: usize,
    routing: Routing,
    spacing: Spacing,
}

impl Case {
    fn top(&self) -> usize {
        if self.routing == Routing::ByPlace { self.experts } else { TOP }
    }

    fn matrices(&self) -> Result<Vec<Matrix<'static>>> {
        let recipe = Recipe::normal(self.setup.variant.encoding, self.setup.n, self.setup.k);
        (0..self.experts as u64).map(|seed| Ok(Recipe { seed, ..recipe }.matrix()?)).collect()
    }

    fn problem(&self, device: &Device) -> Result<Matmul> {
        let whole = Setup { n: self.experts * self.setup.n, ..self.setup };
        let magnitudes = Magnitudes::of(&Joined::new(&self.matrices()?)?);
        let plain = whole.problem(inspect::backend(device), self.tokens * self.top(), magnitudes);
        Ok(Matmul { experts: Some(self.experts), ..plain })
    }

    fn operation(&self, weights: &Weights) -> flatmul::Matmul {
        let Variant { dtype, output, precision, segments, .. } = self.setup.variant;
        let weights =
            segments.map_or_else(|| weights.clone(), |count| inspect::with_segments(weights, count));
        flatmul::Matmul::new(&weights, dtype).output(output).precision(precision)
    }

    fn run(&self, device: &Device, kernel: &dyn Kernel<Matmul>, witness: &dyn Kernel<Matmul>) -> Result<()> {
        let (Self { setup: Setup { variant, n, k, .. }, experts, tokens, routing, spacing }, top) =
            (*self, self.top());
        let (operands, mut random, row_bytes) =
            (Operands { device, spacing }, Random::new(8), n * variant.output.size());
        let stored: Vec<_> = self.matrices()?.into_iter().map(inspect::stored).collect();
        let weights = device.prepare_siblings(&Vec::from_iter(&stored))?;
        let mut pool = normals(&mut random, variant.dtype, POOL * k, 1.0);
        // Some rows have an outlier, which a back end may multiply apart.
        pool.iter_mut().step_by(2 * k + 37).for_each(|value| *value = 2048.0);
        let pool = to_bytes(variant.dtype, &pool);
        let bias = operands.input(DType::F32, &[experts * n], &random.normals(experts * n, 0.1))?;
        let alone = |expert: usize| {
            let operation = self.operation(&weights.sibling(expert)?).max_rows(POOL);
            let (x, mut y) = (
                operands.bytes(variant.dtype, &[POOL, k], &pool)?,
                operands.output(variant.output, &[POOL, n])?,
            );
            let (plan, bias) = (Named::new(device, operation, Some(witness))?.plan, bias.view()?);
            plan.call(x.view()?, y.view_mut()?).bias(bias.narrow(0, expert * n..(expert + 1) * n)?).run()?;
            y.read()
        };
        let alone = (0..experts).map(alone).collect::<Result<Vec<_>>>()?;

        let (rows, chooses) = (0..tokens * top, matches!(routing, Routing::Inputs | Routing::BadIds));
        let popular = |row| {
            if routing == Routing::ByPlace { row % top } else { random.below(2) * random.below(experts) }
        };
        let mut ids = Vec::from_iter(rows.clone().map(popular).map(|id| id as u32));
        let mut inputs = Vec::from_iter(
            rows.map(|row| if routing == Routing::Ids { row / top } else { 5 * row } % POOL)
                .map(|id| id as u32),
        );
        let x_shape = if chooses {
            vec![POOL, k]
        } else {
            vec![tokens, if routing == Routing::Ids { 1 } else { top }, k]
        };
        let input = |&id: &u32| &pool[id as usize * pool.len() / POOL..][..pool.len() / POOL];
        let x = if chooses {
            pool.clone()
        } else {
            inputs.iter().step_by(top / x_shape[1]).flat_map(input).copied().collect()
        };
        if routing == Routing::BadIds {
            (ids[0], ids[tokens * top - 1], inputs[1]) = (experts as u32, u32::MAX, POOL as u32);
        }
        let count = match routing {
            Routing::Counted => Some(tokens as u32 / 2),
            Routing::BadCount => Some(tokens as u32 + 1),
            _ => None,
        };

        let numbers = |shape: &[usize], numbers: &[u32]| operands.bytes(DType::U32, shape, bytes_of(numbers));
        let arrays = [
            numbers(&[tokens, top], &ids)?,
            numbers(&[tokens, top], &inputs)?,
            numbers(&[1], &[count.unwrap_or(0)])?,
        ];
        let (x, mut y) = (
            operands.bytes(variant.dtype, &x_shape, &x)?,
            operands.output(variant.output, &[tokens, top, n])?,
        );
        let operation = self.operation(&weights).experts(experts).max_rows(tokens * top);
        let (plan, untouched) = (Named::new(device, operation, Some(kernel))?.plan, y.read()?);
        let mut call = plan.call(x.view()?, y.view_mut()?).bias(bias.view()?);
        call = if routing == Routing::ByPlace { call } else { call.expert_ids(arrays[0].view()?) };
        call = if chooses { call.input_ids(arrays[1].view()?) } else { call };
        call = if count.is_some() { call.row_count(arrays[2].view()?) } else { call };
        run_in(call, &mut operands.scratch(&plan)?)?;

        for (row, got) in y.read()?.chunks(row_bytes).enumerate() {
            let product = alone
                .get(ids[row] as usize)
                .and_then(|rows| rows.chunks(row_bytes).nth(inputs[row] as usize));
            match product.filter(|_| routing != Routing::BadCount) {
                _ if count.is_some_and(|count| row / top >= count as usize) => {
                    ensure!(got == &untouched[..row_bytes], "row {row} is past the count, and was written")
                }
                Some(wanted) => same_bits(variant.output, got, wanted, "with its expert alone", |i| {
                    format!("y[{row}, {i}]")
                })?,
                None => ensure!(got.iter().all(|&byte| byte == 0), "the bad row {row} is not zeros"),
            }
        }
        Ok(())
    }
}

/// Each kernel with the usual format, and then every format with the planner's kernel. The other factors take turns.
pub fn add(cases: &mut Cases<'_>) -> Result<()> {
    use Routing::*;
    let (device, kernels, light) = (cases.device, cases.kernels::<Matmul>(), cases.depth == Depth::Light);
    let case = |index: usize, variant: Variant, tokens: usize| {
        let routing = [Ids, BadIds, ByPlace, Inputs, Counted, Ids, BadCount][index % 7];
        let setup = Setup::new(variant, [70, 64, 9][index % 3], 128 * variant.segments.unwrap_or(1) + 64);
        Case {
            setup,
            experts: [4, 3, 1, 9][index % 4],
            tokens,
            routing,
            spacing: Spacing::ALL[index / 2 % 4],
        }
    };
    let counts = segment_counts(cases.backend);
    let mut list = Vec::new();
    for (index, &kernel) in
        kernels.iter().enumerate().filter(|(_, kernel)| cases.wants(SUITE, &kernel.name()))
    {
        let variants = PRECISIONS.into_iter().rev().map(|precision| Variant {
            precision,
            output: DType::F32,
            segments: counts[0],
            ..Variant::usual()
        });
        let mut variants = variants.map(|variant| (variant, case(0, variant, 1).problem(device)));
        let Some((variant, problem)) =
            variants.find(|(_, problem)| problem.as_ref().is_ok_and(|p| kernel.cost(p).is_ok()))
        else {
            continue;
        };
        let height = kernel.edges(&problem?).m;
        let sizes = [height + 1, 1, 2, 3, height / 2 + 1, 5, 400];
        list.extend(
            (0..if light { 2 } else { 14 })
                .map(|turn| (Some(kernel), case(index + turn, variant, sizes[turn % 7]))),
        );
    }
    let encodings = typical_encodings()
        .filter(|encoding| encoding.container != Container::ByColumns && cases.wants(SUITE, SUITE));
    for (index, encoding) in encodings.enumerate().filter(|(_, encoding)| !light || encoding.has_global()) {
        list.push((None, case(index, Variant::affine(4, 64, FLOATS[2 - index % 5 % 3]).of(encoding), 6)));
    }
    if !light && cases.wants(SUITE, SUITE) {
        // More rows than a grid's side.
        list.push((None, Case { experts: 5, ..case(5, Variant::usual(), 65_536 / TOP + 1) }));
    }
    for (named, case) in list {
        let (problem, all) = (case.problem(device)?, cases.backend.matmul_kernels());
        let kernel =
            named.map_or_else(|| Choice::cheapest(all, problem).map(|choice| choice.kernel()), Ok)?;
        let plain = Matmul {
            weights: Part { rows: problem.n(), ..problem.weights },
            rows: POOL,
            experts: None,
            ..problem
        };
        let witness = Choice::cheapest(all, plain).context("no kernel takes one expert")?.kernel();
        let (name, sources) =
            (named.map(|kernel| kernel.name()), [kernel.sources(&problem), witness.sources(&plain)].concat());
        let description = format!("{problem}, {:?}, {:?}", case.routing, case.spacing);
        let run = move || case.run(device, kernel, witness);
        if matches!(case.routing, BadIds | BadCount) {
            cases.add_alone(SUITE, name, description, sources, move || sets_status(device, run));
        } else {
            cases.add(SUITE, name, description, sources, run);
        }
    }
    Ok(())
}
