//! MLX's `quantized_matmul`, `gather_qmm` and `qqmm`, through the public API.

use anyhow::Result;
use flatmul::{Buffer, Device, Layers, Stored, View};
use flatmul_core::options::default_precision;
use flatmul_core::packing::{Joined, Magnitudes};
use flatmul_core::planner::Choice;
use flatmul_core::problem::Matmul;
use flatmul_runtime::inspect;

use super::files::{Operation, Vector};
use super::{SUITE, judge, upload};
use crate::check::cases::Cases;
use crate::check::product::{Setup, Variant};

/// The axes ahead of the last two.
fn batch<'v>(view: &'v View<'_>) -> &'v [usize] {
    &view.shape()[..view.shape().len().saturating_sub(2)]
}

/// The matrices that its weights are a stack of, as `[N, K]`.
fn matrices(vector: &Vector) -> Result<Vec<Stored<'static>>> {
    let (format, count) = (vector.format()?, batch(&vector.view("wq")?).iter().product());
    let matrix = |index: usize| {
        let array = |role| {
            let view = vector.view(role)?;
            let [height, width] = view.shape()[batch(&view).len()..].try_into()?;
            anyhow::Ok(
                view.reshape(&[count * height, width])?.narrow(0, index * height..(index + 1) * height)?,
            )
        };
        let (codes, scales) = (array("wq")?, array("scales")?);
        Ok(match vector.scalar("global_scale")?.or(vector.scalar("global_scale_w")?) {
            _ if format.is_affine() => Stored::affine(format, codes, scales, array("biases")?)?,
            Some(largest) => Stored::scaled(format, codes, scales)?.with_global_scale(largest)?,
            None => Stored::scaled(format, codes, scales)?,
        })
    };
    (0..count).map(matrix).collect()
}

/// The ids of a role, or those that count through an operand's matrices. Each serves all M rows of a matrix.
fn ids(device: &Device, vector: &Vector, role: &str, operand: &str) -> Result<Buffer> {
    let (shape, ids) = match vector.view(role) {
        Ok(view) => (view.shape().to_vec(), view.to_vec::<u32>()?),
        Err(_) => {
            let shape = batch(&vector.view(operand)?).to_vec();
            let count: usize = shape.iter().product();
            (shape, (0..count as u32).collect())
        }
    };
    Ok(device.upload(View::from_slice(&ids, &[&shape[..], &[1]].concat())?)?)
}

pub fn add(cases: &mut Cases<'_>, vector: Vector) -> Result<()> {
    let (device, x, y) = (cases.device, vector.view("x")?, vector.view("y")?);
    let lies = vector.operation != Operation::Qqmm && !vector.parameters.transpose;
    let stored =
        matrices(&vector)?.into_iter().map(|stored| if lies { stored.transposed() } else { Ok(stored) });
    let stored = stored.collect::<Result<Vec<_>, _>>()?;
    let (dtype, n, k) = (x.dtype(), stored[0].rows(), stored[0].columns());
    let rows = y.shape().iter().product::<usize>() / n;
    let experts = (vector.view("wq")?.shape().len() > 2).then_some(stored.len());

    let matrices: Vec<_> = stored.iter().map(inspect::matrix).collect();
    let (encoding, precision) = (matrices[0].encoding(), default_precision(dtype));
    let setup = Setup::new(
        Variant { encoding, dtype, output: dtype, precision, ..Variant::usual() },
        stored.len() * n,
        k,
    );
    let problem =
        Matmul { experts, ..setup.problem(cases.backend, rows, Magnitudes::of(&Joined::new(&matrices)?)) };
    let kernel = Choice::cheapest(cases.backend.matmul_kernels(), problem)?.kernel();
    cases.add(SUITE, None, vector.name.clone(), kernel.sources(&problem), move || {
        let operation =
            flatmul::Matmul::new(&device.prepare_siblings(&Vec::from_iter(&stored))?, dtype).max_rows(rows);
        let plan = inspect::plan_with(
            device,
            experts.into_iter().fold(operation, flatmul::Matmul::experts),
            kernel,
        )?;
        let (mut input, mut output) = (device.upload(x)?, device.zeros(dtype, y.shape())?);
        if vector.operation == Operation::Qqmm {
            let global = vector
                .has("global_scale_x")
                .then(|| upload(device, &vector, "global_scale_x"))
                .transpose()?;
            let (layers, x) = (device.plan(Layers::new(dtype))?, device.upload(x)?);
            layers
                .requantize(x.view(), vector.format()?, global.as_ref().map(Buffer::view), input.view_mut())
                .run()?;
        }
        if experts.is_none() {
            plan.run(input.view().reshape(&[rows, k])?, output.view_mut().reshape(&[rows, n])?)?;
            return judge(&vector, &output);
        }
        let (left, right) =
            (ids(device, &vector, "lhs_indices", "x")?, ids(device, &vector, "rhs_indices", "wq")?);
        let call = if vector.has("lhs_indices") {
            let matrices =
                input.view().reshape(&[batch(&x).iter().product(), x.shape()[batch(&x).len()], k])?;
            plan.call(matrices, output.view_mut()).input_ids(left.view())
        } else {
            plan.call(input.view(), output.view_mut())
        };
        call.expert_ids(right.view()).run()?;
        judge(&vector, &output)
    });
    Ok(())
}
