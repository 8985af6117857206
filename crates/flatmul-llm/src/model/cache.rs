//! One block's keys and values.

use std::ops::Range;
use std::str::FromStr;

use anyhow::{Result, ensure};
use flatmul::{Append, Attention, Buffer, CacheLayout, Call, DType, Format, Fused, Plan, View, ViewMut};

use super::setup::{PAGE_TOKENS, Setup};
use crate::checkpoint::AttentionConfig;

/// How a KV cache is quantized, as a user asks for it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum KvBits {
    /// 4 or 8.
    Affine(u32),
    /// With scales of 1, which is vLLM's default.
    Fp8,
}

impl FromStr for KvBits {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        match text.parse() {
            Ok(bits @ (4 | 8)) => Ok(Self::Affine(bits)),
            _ if text.eq_ignore_ascii_case("fp8") => Ok(Self::Fp8),
            _ => Err("a quantized KV cache has 4 or 8 bits, or is fp8"),
        }
    }
}

/// The format of a cache of `bits` bits. Groups have 64 elements as in mlx-lm, or 32 where the head needs that.
pub fn cache_format(bits: u32, head_size: usize) -> Result<Format> {
    ensure!(matches!(bits, 4 | 8), "a quantized KV cache has 4 or 8 bits, not {bits}");
    ensure!(
        head_size.is_multiple_of(32),
        "a quantized KV cache needs heads of a multiple of 32 elements, not {head_size}"
    );
    Ok(Format::affine(bits, if head_size.is_multiple_of(64) { 64 } else { 32 })?)
}

/// What a model's caches hold.
#[derive(Clone, Copy, Debug)]
pub enum Storage {
    Floats,
    Affine(Format),
    Fp8,
}

impl Storage {
    pub fn new(kv_bits: Option<KvBits>, head_size: usize) -> Result<Self> {
        Ok(match kv_bits {
            None => Self::Floats,
            Some(KvBits::Affine(bits)) => Self::Affine(cache_format(bits, head_size)?),
            Some(KvBits::Fp8) => Self::Fp8,
        })
    }

    /// The operation that writes such a cache.
    pub fn append(self, dtype: DType) -> Append {
        let append = Append::new(dtype).cache_layout(CacheLayout::Paged);
        match self {
            Self::Floats => append,
            Self::Affine(format) => append.cache_format(format),
            Self::Fp8 => append.fp8_cache(),
        }
    }

    /// Makes an attention read one.
    pub fn read_by(self, attend: Attention) -> Attention {
        let attend = attend.cache_layout(CacheLayout::Paged);
        match self {
            Self::Floats => attend,
            Self::Affine(format) => attend.cache_format(format),
            Self::Fp8 => attend.fp8_cache(),
        }
    }
}

/// The type and the count of a head's stored elements, and the count of its groups if it has any.
fn head(setup: &Setup, size: usize) -> Result<(DType, usize, Option<usize>)> {
    Ok(match Storage::new(setup.kv_bits, size)? {
        Storage::Floats => (setup.dtype, size, None),
        Storage::Affine(format) => {
            (DType::U32, size * format.bits() as usize / 32, format.group_size().map(|group| size / group))
        }
        Storage::Fp8 => (DType::U8, size, None),
    })
}

/// The bytes of one token's keys and values in one block.
pub fn token_bytes(setup: &Setup, config: &AttentionConfig) -> Result<usize> {
    let (stored, width, groups) = head(setup, config.head_size)?;
    Ok(2 * config.kv_heads * (width * stored.size() + 2 * groups.unwrap_or(0) * setup.dtype.size()))
}

/// Each array is `[2 * KV heads, pages, tokens in a page, ..]`: the heads of keys, then those of values. Heads come
/// first so that a head's neighbouring pages are one run of memory, which a CPU reads faster.
pub struct Cache {
    elements: Buffer,
    /// The scales and the biases, if it is affine.
    groups: Option<[Buffer; 2]>,
}

impl Cache {
    pub fn new(setup: &Setup, config: &AttentionConfig, pages: usize) -> Result<Self> {
        let (stored, width, groups) = head(setup, config.head_size)?;
        let array =
            |dtype, width| setup.device.zeros(dtype, &[2 * config.kv_heads, pages, PAGE_TOKENS, width]);
        let groups = match groups {
            Some(count) => Some([array(setup.dtype, count)?, array(setup.dtype, count)?]),
            None => None,
        };
        Ok(Self { elements: array(stored, width)?, groups })
    }

    /// Has a product store these heads of keys and values, at each row's slot.
    pub fn written_by<'a>(
        &'a mut self,
        call: Call<'a, Fused>,
        heads: Range<usize>,
        slots: View<'a>,
    ) -> flatmul::Result<Call<'a, Fused>> {
        let pool = |array: &'a mut Buffer| array.view_mut().narrow(0, heads.clone())?.transpose(0, 1);
        let call = call.cache(pool(&mut self.elements)?, slots);
        let Some([scales, biases]) = &mut self.groups else { return Ok(call) };
        Ok(call.groups(pool(scales)?, pool(biases)?))
    }

    /// The call that stores `x`, which has all heads of keys and values.
    pub fn appended_by<'a>(
        &'a mut self,
        plan: &'a Plan<Append>,
        x: View<'a>,
    ) -> flatmul::Result<Call<'a, Append>> {
        let call = plan.call(x, self.elements.view_mut().transpose(0, 1)?);
        let Some([scales, biases]) = &mut self.groups else { return Ok(call) };
        Ok(call.groups(scales.view_mut().transpose(0, 1)?, biases.view_mut().transpose(0, 1)?))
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
