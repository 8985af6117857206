//! Layers that share an input, with their outputs side by side.

use std::ops::Range;

use anyhow::Result;
use flatmul::{Buffer, Device, Matmul, Plan, View, ViewMut, Weights};

use super::calls::Sink;

/// Neighbouring layers of one format are one part, and so one launch. Most checkpoints give a single part.
pub struct Linear {
    pub parts: Vec<Weights>,
    /// For all outputs, with zeros for a layer that has none.
    pub bias: Option<Buffer>,
    /// How many matrices each part is a stack of, if it is one.
    pub experts: Option<usize>,
    /// Of all parts, as a checkpoint stores them.
    pub bytes: usize,
}

impl Linear {
    pub fn plan(&self, device: &Device, describe: impl Fn(&Weights) -> Matmul) -> Result<Product<'_>> {
        let mut end = 0;
        let parts = self.parts.iter().map(|weights| {
            let (start, matmul) = (end, describe(weights));
            end += weights.rows() / self.experts.unwrap_or(1);
            Ok((
                device.plan(if let Some(count) = self.experts { matmul.experts(count) } else { matmul })?,
                start..end,
            ))
        });
        Ok(Product { parts: parts.collect::<Result<_>>()?, bias: self.bias.as_ref() })
    }
}

/// A [`Linear`] that is ready to run.
pub struct Product<'m> {
    /// Each part's plan, and its columns of the output.
    parts: Vec<(Plan<Matmul>, Range<usize>)>,
    bias: Option<&'m Buffer>,
}

impl Product<'_> {
    pub fn run(&self, x: View<'_>, mut y: ViewMut<'_>, sink: &mut Sink<'_>) -> flatmul::Result<()> {
        for (plan, columns) in &self.parts {
            let call = plan.call(x, y.view_mut().narrow(1, columns.clone())?);
            match self.bias {
                Some(bias) => sink.take(call.bias(bias.view().narrow(0, columns.clone())?))?,
                None => sink.take(call)?,
            }
        }
        Ok(())
    }

    /// The product with the experts that `ids` `[tokens, top]` name, to `y` `[tokens, top, outputs]`.
    pub fn run_chosen(
        &self,
        x: View<'_>,
        ids: View<'_>,
        mut y: ViewMut<'_>,
        sink: &mut Sink<'_>,
    ) -> flatmul::Result<()> {
        self.parts.iter().try_for_each(|(plan, columns)| {
            sink.take(plan.call(x, y.view_mut().narrow(2, columns.clone())?).expert_ids(ids))
        })
    }
}
