//! Timing of attention.

use anyhow::{Context, Result, ensure};
use flatmul::{Buffer, DType, Device, Mask, View};
use flatmul_core::dtype::{narrow, to_floats};
use flatmul_core::options::error_ceiling;
use flatmul_core::planner::Choice;
use flatmul_core::problem::{Attention, Problem, visible_keys};
use flatmul_core::random::Random;
use flatmul_core::reference;
use flatmul_runtime::inspect;
use rayon::prelude::*;

use super::{Rotation, Timing, check_size, copies_needed, default_budget};
use crate::judge::Tolerance;

/// The operands of one sequence with one key count, with enough copies of K and V to outrun the caches.
pub struct AttentionBench {
    /// About how long a cell is timed for. Lower it to trade steadiness for time.
    pub budget_micros: f64,
    device: Device,
    largest: Attention,
    rotation: Rotation,
    q: Buffer,
    out: Buffer,
    /// `[2 * copies, Hkv, Lk, D]`: keys and values in turn.
    caches: Buffer,
    /// One copy of keys and values on the host.
    cache: Vec<u8>,
}

fn normal_bytes(dtype: DType, count: usize, seed: u64) -> Vec<u8> {
    let mut bytes = vec![0; count * dtype.size()];
    bytes.par_chunks_mut(1 << 16).enumerate().for_each(|(index, chunk)| {
        let values = Random::new(seed << 32 | index as u64).normals(chunk.len() / dtype.size(), 1.0);
        narrow(dtype, &values, chunk);
    });
    bytes
}

impl AttentionBench {
    /// Refuses what [`Self::new`] would refuse, at once.
    pub fn check(largest: &Attention) -> Result<()> {
        let Attention { batch, queries, keys, heads, kv_heads, head_size, value_size, dtype, .. } = *largest;
        largest.validate()?;
        ensure!(batch == 1 && value_size == head_size, "a bench has one sequence and one head size");
        ensure!(queries > 0 && keys > 0, "there is nothing to time in empty attention");
        check_size("the queries", &[heads, queries, head_size, dtype.size()])?;
        check_size("the keys and values", &[2, kv_heads, keys, head_size, dtype.size()])
    }

    /// Makes operands for exactly the keys of `largest`, and for up to its queries.
    pub fn new(device: &Device, largest: Attention) -> Result<Self> {
        Self::check(&largest)?;
        let Attention { queries, keys, heads, kv_heads, head_size, dtype, .. } = largest;
        let (backend, count) = (inspect::backend(device), heads * queries * head_size);
        let cache = normal_bytes(dtype, 2 * kv_heads * keys * head_size, 1);
        let copies = copies_needed(backend, cache.len());
        let mut caches = device.zeros(dtype, &[2 * copies, kv_heads, keys, head_size])?;
        for copy in 0..copies {
            caches.view_mut().narrow(0, 2 * copy..2 * copy + 2)?.write_bytes(&cache)?;
        }
        Ok(Self {
            budget_micros: default_budget(backend),
            device: device.clone(),
            largest,
            rotation: Rotation { copies, next: 0 },
            q: device.upload(View::from_bytes(&normal_bytes(dtype, count, 2), dtype, &[count])?)?,
            out: device.zeros(dtype, &[count])?,
            caches,
            cache,
        })
    }

    /// The problem of `queries` queries.
    pub fn problem(&self, queries: usize) -> Attention {
        Attention { queries, ..self.largest }
    }

    /// Times a kernel on one of [`Self::problem`]'s problems, and checks the first and the last row. All keys but
    /// the queries' own are declared settled, as in a decoding loop.
    pub fn time(&mut self, choice: &Choice<'_, Attention>) -> Result<Timing> {
        let (problem, kernel, backend) = (*choice.problem(), choice.kernel(), inspect::backend(&self.device));
        let Attention { queries, keys, heads, head_size, dtype, .. } = problem;
        ensure!(problem == self.problem(queries), "{problem} is not of this bench's shape");
        let plan = inspect::plan_with(&self.device, inspect::attention(problem), kernel)?;
        let (shape, count) = ([1, heads, queries, head_size], heads * queries * head_size);
        let q = self.q.view().narrow(0, 0..count)?.reshape(&shape)?;
        let mut out = self.out.view_mut().narrow(0, 0..count)?.reshape(&shape)?;
        out.write_bytes(&vec![0xFF; count * dtype.size()])?;

        let (floor_micros, predicted_micros) = (backend.floor_micros(problem.work()), choice.cost().micros);
        let plane = |index: usize| self.caches.view().narrow(0, index..index + 1);
        let call = |copy: usize| {
            let call = plan.call(q, plane(2 * copy)?, plane(2 * copy + 1)?, out.view_mut());
            call.settled_keys(keys.saturating_sub(queries)).run()
        };
        let estimate = floor_micros.max(predicted_micros);
        let micros = self.rotation.median(backend, estimate, self.budget_micros, call)?;

        for [head, query] in [[0, 0], [heads - 1, queries - 1]] {
            let row = |view: View<'_>| -> Result<_> {
                Ok(view.narrow(1, head..head + 1)?.narrow(2, query..query + 1)?.bytes()?.into_owned())
            };
            judge(&problem, &self.cache, [head, query], &row(q)?, &row(out.view())?)
                .with_context(|| format!("{} gave a wrong result for {problem}", kernel.name()))?;
        }
        Ok(Timing { kernel: kernel.name(), micros, floor_micros, predicted_micros })
    }
}

fn judge(problem: &Attention, cache: &[u8], [head, query]: [usize; 2], q: &[u8], out: &[u8]) -> Result<()> {
    let Attention { queries, keys, kv_heads, head_size, dtype, mask, precision, .. } = *problem;
    let (bytes, own) = (keys * head_size * dtype.size(), head / problem.ratio());
    let [k, v] = [own, kv_heads + own].map(|plane| to_floats(dtype, &cache[plane * bytes..][..bytes]));
    let keys = visible_keys(mask, query, queries, keys);
    let single = Attention { queries: 1, keys, mask: Mask::None, ..*problem };
    let scale = (head_size as f64).sqrt().recip() as f32;
    let wanted = reference::attention(&single, &to_floats(dtype, q), &k, &v, scale);
    let tolerance = Tolerance { ceiling: error_ceiling(precision, dtype), samples: keys.min(head_size) / 2 };
    tolerance.judge(dtype, out, &wanted, |element| format!("out[0, {head}, {query}, {element}]"))
}
