//! Whether the embedding and the output layer share their weights.

use anyhow::Result;
use flatmul::View;

use super::{Checkpoint, Matrix, Tensors, widened};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Tying {
    Separate,
    /// They share the weights that are stored under the embedding's name.
    AsEmbedding,
    /// They share those under the output layer's name. A saver that drops duplicates may keep either.
    AsHead,
}

impl Checkpoint {
    /// As in transformers, a config that ties two layers is overruled if both are stored and they differ.
    pub(super) fn find_tying(&self) -> Result<Tying> {
        let layers = [self.config.embedding(), self.config.head()];
        let [embedding, head] = layers.each_ref().map(|layer| {
            let is_there = |codes| !matches!(self.tensors.get(&format!("{}.{codes}", layer.path)), Ok(None));
            ["weight", "qweight", "weight_packed"].into_iter().any(is_there)
        });
        Ok(match (self.config.tied, embedding, head) {
            (Some(false), ..) | (None, _, true) => Tying::Separate,
            (.., false) => Tying::AsEmbedding,
            (_, false, true) => Tying::AsHead,
            (_, true, true) => {
                let [embedding, head] = layers.map(|layer| self.matrix(&layer.path, layer.shape, None));
                let same = match (embedding?, head?) {
                    (Matrix::Float(embedding), Matrix::Float(head)) => same_values(embedding, head)?,
                    (Matrix::Quantized(embedding), Matrix::Quantized(head)) => embedding == head,
                    _ => false,
                };
                if same { Tying::AsEmbedding } else { Tying::Separate }
            }
        })
    }
}

/// Compares two matrices of one shape, whose types may differ.
fn same_values(a: View<'_>, b: View<'_>) -> Result<bool> {
    for row in 0..a.shape()[0] {
        let (a, b) = (a.narrow(0, row..row + 1)?, b.narrow(0, row..row + 1)?);
        if !(a.dtype() == b.dtype() && a.bytes()? == b.bytes()? || widened(a)? == widened(b)?) {
            return Ok(false);
        }
    }
    Ok(true)
}
