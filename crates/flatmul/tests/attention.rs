//! What attention and its cache refuse, and what a plan may cost. The harness checks their results.

use flatmul::*;

/// Two sequences of 3 queries in 4 heads, over 10 keys in 2 heads of 64.
struct Fixture {
    device: Device,
    operation: Attention,
}

/// An array's type and shape.
type Array<'a> = (DType, &'a [usize]);

const Q: Array<'_> = (DType::F16, &[2, 4, 3, 64]);
const KV: Array<'_> = (DType::F16, &[2, 2, 10, 64]);

impl Fixture {
    fn new(change: impl FnOnce(Attention) -> Attention) -> Self {
        let operation = Attention::new(DType::F16, 4, 2, 64).max_batch(2).max_queries(3).max_keys(40);
        Self { device: Device::open(DeviceId::Cpu).unwrap(), operation: change(operation) }
    }

    /// Runs with this cache, and one more array, which `option` passes.
    fn run(
        &self,
        kv: Array<'_>,
        extra: Array<'_>,
        option: impl for<'a> FnOnce(Call<'a, Attention>, View<'a>) -> Call<'a, Attention>,
    ) -> Result<()> {
        let [q, kv, extra, mut out] =
            [Q, kv, extra, Q].map(|(dtype, shape)| self.device.zeros(dtype, shape).unwrap());
        let plan = self.device.plan(self.operation)?;
        option(plan.call(q.view(), kv.view(), kv.view(), out.view_mut()), extra.view()).run()
    }

    fn plain(&self) -> Result<()> {
        self.run(KV, Q, |call, _| call)
    }

    fn masked(mask: Mask, array: Array<'_>) -> Result<()> {
        Self::new(|operation| operation.mask(mask)).run(KV, array, |call, array| call.mask(array))
    }
}

#[track_caller]
fn refuses(result: Result<()>, kind: ErrorKind, words: &str) {
    let error = result.unwrap_err();
    assert!(error.kind() == kind && error.to_string().contains(words), "{:?}: {error}", error.kind());
}

#[test]
fn a_mask_broadcasts_from_the_right() {
    for shape in [&[][..], &[10], &[3, 1], &[4, 1, 10], &[2, 1, 3, 10], &[2, 4, 3, 10]] {
        Fixture::masked(Mask::Boolean, (DType::U8, shape)).unwrap();
    }
    for shape in [&[3][..], &[2, 3, 10], &[1, 2, 4, 3, 10], &[3, 11]] {
        refuses(Fixture::masked(Mask::Additive, (DType::F16, shape)), ErrorKind::Shape, "does not broadcast");
    }
}

#[test]
fn a_mask_must_suit_the_plan() {
    refuses(Fixture::masked(Mask::Additive, (DType::F32, &[10])), ErrorKind::DType, "that f16 holds");
    refuses(Fixture::masked(Mask::Boolean, (DType::F16, &[10])), ErrorKind::DType, "must be u8");
    refuses(Fixture::masked(Mask::Causal, (DType::U8, &[10])), ErrorKind::Argument, "takes no array");
    refuses(Fixture::masked(Mask::Tree, (DType::I32, &[2, 4])), ErrorKind::Shape, "the parents");
    refuses(Fixture::new(|a| a.mask(Mask::Boolean)).plain(), ErrorKind::Argument, "has no array");
    refuses(
        Fixture::new(|a| a.mask(Mask::Tree).max_queries(65)).plain(),
        ErrorKind::Unsupported,
        "at most 64",
    );
}

#[test]
fn options_out_of_range_are_named() {
    refuses(Fixture::new(|a| a.window(0)).plain(), ErrorKind::Argument, "window");
    for cap in [0.0, -1.0, f32::INFINITY, f32::NAN] {
        refuses(Fixture::new(|a| a.soft_cap(cap)).plain(), ErrorKind::Argument, "soft cap");
    }
    refuses(Fixture::new(|a| a.value_size(577)).plain(), ErrorKind::Unsupported, "576");
    refuses(
        Fixture::new(|a| a).run(KV, (DType::F16, &[2]), |call, sinks| call.sinks(sinks)),
        ErrorKind::Shape,
        "the sinks",
    );
    let counts = Fixture::new(|a| a)
        .run(KV, (DType::U32, &[3]), |call, counts| call.sequences(Sequences::new().key_counts(counts)));
    refuses(counts, ErrorKind::Shape, "are for 3 sequences");
}

#[test]
fn a_paged_cache_needs_a_table_within_the_plans_bound() {
    let paged = Fixture::new(|a| a.cache_layout(CacheLayout::Paged));
    let with = |fixture: &Fixture, pages| {
        fixture.run(KV, (DType::I32, &[2, pages]), |call, table| {
            call.sequences(Sequences::new().page_table(table))
        })
    };
    with(&paged, 4).unwrap();
    refuses(with(&paged, 5), ErrorKind::Shape, "there are 50 keys");
    refuses(paged.plain(), ErrorKind::Argument, "needs a page table");
    refuses(with(&Fixture::new(|a| a), 4), ErrorKind::Argument, "has no page table");
}

#[test]
fn a_quantized_cache_needs_its_groups() {
    let of = |format: &str| Fixture::new(|a| a.cache_format(format.parse().unwrap()));
    let codes = (DType::U32, &[2, 2, 10, 8][..]);
    let with = |groups| {
        of("affine4-g32")
            .run(codes, (DType::F16, &[2, 2, 10, groups]), |call, g| call.key_groups(g, g).value_groups(g, g))
    };
    with(2).unwrap();
    refuses(with(1), ErrorKind::Shape, "the scales");
    refuses(of("affine4-g32").run(codes, Q, |call, _| call), ErrorKind::Argument, "lacks its scales");
    refuses(of("affine3-g64").plain(), ErrorKind::Unsupported, "4 or 8 bits");
    refuses(of("affine8-g128").plain(), ErrorKind::Shape, "do not divide");
}

#[test]
fn an_fp8_cache_needs_bytes_in_aligned_heads_and_positive_scales() -> Result<()> {
    let (fp8, bytes) = (Fixture::new(Attention::fp8_cache), (DType::U8, KV.1));
    fp8.run(bytes, Q, |call, _| call)?;
    refuses(fp8.plain(), ErrorKind::DType, "must be u8");
    refuses(fp8.run(bytes, Q, |call, g| call.key_groups(g, g)), ErrorKind::Argument, "with groups");
    for scale in [0.0, -1.0, 1e-40, f32::INFINITY, f32::NAN] {
        refuses(fp8.run(bytes, Q, |call, _| call.value_scale(scale)), ErrorKind::Argument, "the scale of v");
    }
    refuses(fp8.run(bytes, Q, |call, _| call.key_scale(1e30).scale(1e30)), ErrorKind::Argument, "overflows");
    refuses(Fixture::new(|a| a).run(KV, Q, |call, _| call.key_scale(2.0)), ErrorKind::Argument, "not FP8");
    refuses(Fixture::new(|a| a.fp8_cache().value_size(72)).plain(), ErrorKind::Shape, "a multiple of 16");

    let append = fp8.device.plan(Append::new(DType::F16).fp8_cache())?;
    let (x, mut cache) = (fp8.device.zeros(DType::F16, &[1, 1, 2, 16])?, fp8.device.zeros(DType::U8, &[64])?);
    for (offset, stride) in [(2, 16), (0, 18)] {
        let rows = cache.view_mut().strided(offset, &[1, 1, 2, 16], &[0, 0, stride, 1])?;
        refuses(append.run(x.view(), rows), ErrorKind::Shape, "multiples of 4 bytes");
    }
    Ok(())
}

#[test]
fn an_fp8_cache_holds_the_published_codes_and_gives_them_back_scaled() -> Result<()> {
    let (device, shape) = (Device::open(DeviceId::Cpu)?, [1, 1, 1, 16]);
    let (mut x, mut out) = ([0f32; 16], [0f32; 16]);
    x[..6].copy_from_slice(&[2.0, -2.125, 2.375, 1.0 / 256.0, f32::NEG_INFINITY, -f32::NAN]);
    let (x, [k, v]) = (View::from_slice(&x, &shape)?, [(); 2].map(|()| device.zeros(DType::U8, &shape)));
    let (k, mut v) = (k?, v?);
    device.plan(Append::new(DType::F32).fp8_cache())?.call(x, v.view_mut()).cache_scale(2.0).run()?;
    assert_eq!(v.view().bytes()?[..7], [0x38, 0xB8, 0x3A, 0x01, 0xFE, 0x7F, 0]);

    let (plan, q) =
        (device.plan(Attention::new(DType::F32, 1, 1, 16).fp8_cache())?, device.zeros(DType::F32, &shape)?);
    plan.call(q.view(), k.view(), v.view(), ViewMut::from_slice(&mut out, &shape)?).value_scale(2.0).run()?;
    assert!(out[..5] == [2.0, -2.0, 2.5, 1.0 / 256.0, -896.0] && out[5].is_nan(), "{out:?}");
    Ok(())
}

#[test]
fn the_lowest_finite_mask_hides_a_key_beside_a_visible_one() -> Result<()> {
    let (device, mut out) = (Device::open(DeviceId::Cpu)?, [0.0; 2]);
    let plan = device.plan(Attention::new(DType::F32, 1, 1, 1).mask(Mask::Additive).max_keys(2))?;
    let (values, mask) =
        (View::from_slice(&[1f32, 3.0], &[1, 1, 2, 1])?, [0.0, f32::MIN, f32::MIN, f32::MIN]);
    let call = plan.call(values, values, values, ViewMut::from_slice(&mut out, &[1, 1, 2, 1])?);
    call.mask(View::from_slice(&mask, &[2, 2])?).run()?;
    assert_eq!(out, [1.0, 2.0]);
    Ok(())
}

#[test]
fn scratch_does_not_grow_with_queries_times_keys() -> Result<()> {
    let operation = Attention::new(DType::BF16, 24, 4, 128).mask(Mask::Causal);
    let device = Device::builder(DeviceId::Cpu).threads(2).open()?;
    let bytes = |queries, keys| {
        device.plan(operation.max_queries(queries).max_keys(keys)).map(|plan| plan.scratch_bytes())
    };
    assert_eq!(bytes(1 << 16, 1 << 24)?, bytes(64, 4096)?);
    Ok(())
}

/// Runs `tokens` packed rows over two sequences with these starts. Returns whether the status stayed clear.
fn run_packed(operation: Attention, tokens: usize, starts: Option<&[i32]>) -> Result<bool> {
    let device = Device::open(DeviceId::Cpu)?;
    let rows = || device.zeros(DType::F16, &[tokens, 4, 64]);
    let (q, kv, mut out) = (rows()?, device.zeros(KV.0, KV.1)?, rows()?);
    let mut sequences = Sequences::new();
    if let Some(starts) = starts {
        sequences = sequences.query_starts(View::from_slice(starts, &[starts.len()])?);
    }
    let plan = device.plan(operation.max_batch(2).max_keys(10))?;
    plan.call(q.view(), kv.view(), kv.view(), out.view_mut()).sequences(sequences).run()?;
    Ok(device.take_status()?.is_ok())
}

#[test]
fn a_packed_plan_bounds_its_tokens_and_only_the_queries_that_were_asked_for() -> Result<()> {
    let (plain, starts) = (Attention::new(DType::F16, 4, 2, 64), Some(&[0, 69, 70][..]));
    assert!(run_packed(plain.packed(70), 70, starts)?);
    assert!(run_packed(plain.packed(70).max_queries(69), 70, starts)?);
    assert!(!run_packed(plain.packed(70).max_queries(68), 70, starts)?);
    assert!(!run_packed(plain.max_queries(68).packed(70), 70, starts)?);
    Device::open(DeviceId::Cpu)?.plan(plain.packed(70).mask(Mask::Tree).max_keys(10))?;
    refuses(run_packed(plain.packed(69), 70, starts).map(drop), ErrorKind::Shape, "there are 70 tokens");
    refuses(run_packed(plain.packed(70), 70, None).map(drop), ErrorKind::Argument, "need the query starts");
    refuses(run_packed(plain, 70, starts).map(drop), ErrorKind::Argument, "is not packed");
    refuses(run_packed(plain.packed(70), 70, Some(&[])).map(drop), ErrorKind::Shape, "one more than");
    Ok(())
}

#[test]
fn slots_may_be_the_low_words_of_64_bit_integers() -> Result<()> {
    let (device, mut cache) = (Device::open(DeviceId::Cpu)?, [0f32; 4]);
    let plan = device.plan(Append::new(DType::F32).cache_layout(CacheLayout::Paged))?;
    let words = View::from_slice(&[3, 0, -1, -1, 0, 0], &[6])?;
    let (x, slots) = (View::from_slice(&[1f32, 2.0, 3.0], &[3, 1, 1])?, words.strided(0, &[3], &[2])?);
    let mut pool = ViewMut::from_slice(&mut cache, &[2, 1, 2, 1])?;
    refuses(plan.run(x, pool.view_mut()), ErrorKind::Shape, "needs slots or query starts");
    refuses(plan.call(x, pool.view_mut()).slots(words).run(), ErrorKind::Shape, "must have shape [3]");
    let both = plan.call(x, pool.view_mut()).slots(slots).sequences(Sequences::new().key_counts(slots));
    refuses(both.run(), ErrorKind::Argument, "not both");
    plan.call(x, pool).slots(slots).run()?;
    assert_eq!(cache, [3.0, 0.0, 0.0, 1.0]);
    assert!(device.take_status()?.is_ok());
    Ok(())
}

#[test]
fn the_cpu_records_nothing() -> Result<()> {
    refuses(Device::open(DeviceId::Cpu)?.recorder().map(drop), ErrorKind::Unsupported, "at once");
    Ok(())
}

/// Ordinary scales take a shorter way of rounding than huge ones.
#[test]
fn a_quantized_cache_gives_the_bits_of_its_rounded_values_at_any_magnitude() -> Result<()> {
    let (device, shape) = (Device::open(DeviceId::Cpu)?, |width| [1, 1, 70, width]);
    let in_bf16 = |floats: &[f32], shape: &[usize]| {
        Stored::dense(View::from_slice(floats, shape)?)?.dequantize_to(DType::BF16)
    };
    let waves = |count: usize, size: f32| Vec::from_iter((0..count).map(|i| size * (i as f32).sin()));
    for (format, size) in ["affine4-g32", "affine8-g64"]
        .into_iter()
        .flat_map(|format| [1.0, 1e29, 1e36].map(|size| (format, size)))
    {
        let stored = quantize(in_bf16(&waves(70 * 64, size), &[70, 64])?.codes(), format.parse()?)?;
        let (words, bits) = (stored.codes().to_vec::<u32>()?, stored.format().bits() as usize);
        let [scales, biases] =
            [stored.scales(), stored.biases()].map(|plane| plane.unwrap().to_vec::<bf16>().unwrap());
        let value = |i: usize| {
            let (code, group) =
                (words[i * bits / 32] >> (i * bits % 32) & ((1 << bits) - 1), i * scales.len() / (70 * 64));
            scales[group].to_f32().mul_add(code as f32, biases[group].to_f32())
        };
        let rounded = in_bf16(&Vec::from_iter((0..70 * 64).map(value)), &[70, 64])?;
        let [codes, scales, biases, rounded] =
            [stored.codes(), stored.scales().unwrap(), stored.biases().unwrap(), rounded.codes()]
                .map(|plane| plane.reshape(&shape(plane.shape()[1])).unwrap());
        let q = in_bf16(&waves(64, size.recip()), &[1, 64])?;
        let (q, plain) =
            (q.codes().reshape(&[1, 1, 1, 64])?, Attention::new(DType::BF16, 1, 1, 64).max_keys(70));
        let [mut ours, mut truth] = [(); 2].map(|()| device.zeros(DType::BF16, q.shape()).unwrap());
        device.plan(plain)?.call(q, rounded, rounded, truth.view_mut()).run()?;
        let plan = device.plan(plain.cache_format(stored.format()))?;
        plan.call(q, codes, codes, ours.view_mut())
            .key_groups(scales, biases)
            .value_groups(scales, biases)
            .run()?;
        assert_eq!(ours.view().to_vec::<bf16>()?, truth.view().to_vec::<bf16>()?, "{format} at {size}");
    }
    Ok(())
}
