//! One block's keys and values.

use anyhow::{Result, ensure};
use flatmul::{Append, Attention, Buffer, Call, DType, Format, Plan, View, ViewMut};

use super::setup::{PAGE_TOKENS, Setup};

/// The format of a cache of `bits` bits. Groups have 64 elements as in mlx-lm, or 32 where the head needs that.
pub fn cache_format(bits: u32, head_size: usize) -> Result<Format> {
    ensure!(matches!(bits, 4 | 8), "a quantized KV cache has 4 or 8 bits, not {bits}");
    ensure!(
        head_size.is_multiple_of(32),
        "a quantized KV cache needs heads of a multiple of 32 elements, not {head_size}"
    );
    Ok(Format::affine(bits, if head_size.is_multiple_of(64) { 64 } else { 32 })?)
}

fn bits_and_group(setup: &Setup) -> Option<(usize, usize)> {
    setup.cache_format.and_then(|format| Some((format.bits() as usize, format.group_size()?)))
}

/// The bytes of one token's keys and values in one block.
pub fn token_bytes(setup: &Setup) -> usize {
    let (size, float) = (setup.config.head_size, setup.dtype.size());
    let head = bits_and_group(setup)
        .map_or(size * float, |(bits, group)| size * bits / 8 + 2 * size / group * float);
    2 * setup.config.kv_heads * head
}

/// Each array is `[2 * KV heads, pages, tokens in a page, ..]`: the heads of keys, then those of values. Heads come
/// first so that a head's neighbouring pages are one run of memory, which a CPU reads faster.
pub struct Cache {
    elements: Buffer,
    /// The scales and the biases, if it is quantized.
    groups: Option<[Buffer; 2]>,
}

impl Cache {
    pub fn new(setup: &Setup, pages: usize) -> flatmul::Result<Self> {
        let (size, dtype) = (setup.config.head_size, setup.dtype);
        let array =
            |dtype, width| setup.device.zeros(dtype, &[2 * setup.config.kv_heads, pages, PAGE_TOKENS, width]);
        Ok(match bits_and_group(setup) {
            Some((bits, group)) => Self {
                elements: array(DType::U32, size * bits / 32)?,
                groups: Some([array(dtype, size / group)?, array(dtype, size / group)?]),
            },
            None => Self { elements: array(dtype, size)?, groups: None },
        })
    }

    /// The call that stores `new`, the keys and values side by side.
    pub fn append<'a>(
        &'a mut self,
        plan: &'a Plan<Append>,
        new: View<'a>,
    ) -> flatmul::Result<Call<'a, Append>> {
        let pool = |array: &'a mut Buffer| array.view_mut().transpose(0, 1);
        let call = plan.call(new, pool(&mut self.elements)?);
        let Some([scales, biases]) = &mut self.groups else { return Ok(call) };
        Ok(call.groups(pool(scales)?, pool(biases)?))
    }

    /// The call that attends to these keys and values.
    pub fn attend<'a>(
        &'a self,
        plan: &'a Plan<Attention>,
        q: View<'a>,
        out: ViewMut<'a>,
    ) -> flatmul::Result<Call<'a, Attention>> {
        let heads = self.elements.shape()[0] / 2;
        let side = |array: &'a Buffer, side: usize| {
            array.view().narrow(0, side * heads..(side + 1) * heads)?.transpose(0, 1)
        };
        let call = plan.call(q, side(&self.elements, 0)?, side(&self.elements, 1)?, out);
        let Some([scales, biases]) = &self.groups else { return Ok(call) };
        Ok(call
            .key_groups(side(scales, 0)?, side(biases, 0)?)
            .value_groups(side(scales, 1)?, side(biases, 1)?))
    }
}
