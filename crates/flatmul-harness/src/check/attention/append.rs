//! The suite `append`: new rows land in every storage as the bytes that the host gives, and nothing else changes.

use anyhow::{Context, Result, ensure};
use flatmul::{Append, DType, Device, DeviceId, Format, View, quantize};
use flatmul_core::dtype::{FLOATS, bytes_of, to_bytes, to_floats};
use flatmul_core::format::Small;
use flatmul_core::problem::{Attention, Cache, CacheFormat};
use flatmul_core::random::Random;

use super::packing::{Margins, Packing};
use super::runs::RunConfig;
use super::scene::{ORIGINS, Scene, Twists};
use super::storage::Placement;
use super::{affine, causal};
use crate::check::Depth;
use crate::check::cases::Cases;
use crate::check::guarded::run_in;
use crate::data::non_finite_rows;

/// How a call is given its rows.
#[derive(Clone, Copy)]
pub enum Rows<'a> {
    Padded,
    ByStarts(&'a Packing),
    BySlots(&'a Packing, &'a [i32]),
}

/// The slot of each packed token.
pub fn slots(placement: &Placement, packing: &Packing) -> Vec<i32> {
    packing.tokens.iter().map(|token| token.map_or(-1, |[own, query]| placement.slot(own, query))).collect()
}

/// Appends each sequence's last keys to a cache that has the others, and returns its planes.
pub fn run(
    scene: &Scene,
    config: RunConfig<'_>,
    placement: &Placement,
    before: &[Vec<u8>],
    given: Rows<'_>,
) -> Result<Vec<Vec<u8>>> {
    let (Attention { batch, queries, keys, kv_heads, head_size, dtype, cache, .. }, operands) =
        (scene.problem, config.operands);
    let (bytes, mut rows) = (head_size * dtype.size(), Vec::new());
    for plane in 0..batch * kv_heads {
        let [end, count] = scene.counts(plane / kv_heads);
        rows.extend(&scene.k.given[(plane * keys + end - count) * bytes..][..count * bytes]);
        rows.resize((plane + 1) * queries * bytes, 0xFF);
    }
    let operation = Append::new(dtype).cache_layout(config.storage.layout());
    let plan = operands.device.plan(match cache.format {
        Some(CacheFormat::Affine(format)) => operation.cache_format(format),
        Some(CacheFormat::Fp8) => operation.fp8_cache(),
        None => operation,
    })?;
    let x = match given {
        Rows::Padded => operands.bytes(dtype, &[batch, kv_heads, queries, head_size], &rows)?,
        Rows::ByStarts(packing) | Rows::BySlots(packing, _) => {
            let rows = packing.gather(&rows, [kv_heads, queries], &vec![0; bytes]);
            operands.bytes(dtype, &[packing.tokens.len(), kv_heads, head_size], &rows)?
        }
    };
    // Slots are a column of a matrix, so the spacing gives them a stride.
    let (arrays, slots) = match given {
        Rows::BySlots(_, slots) => {
            (None, Some(operands.bytes(DType::I32, &[slots.len(), 1], bytes_of(slots))?))
        }
        _ => (Some(placement.arrays(operands)?), None),
    };
    let mut planes = placement.upload(operands, &scene.problem, &scene.k, before)?;
    let (elements, groups) = planes.split_at_mut(1);
    let mut call = plan.call(x.view()?, elements[0].view_mut()?).cache_scale(scene.k.scale);
    if let Some(arrays) = &arrays {
        call = call.sequences(arrays.sequences()?);
    }
    if let Some(slots) = &slots {
        call = call.slots(slots.view()?.reshape(&x.view()?.shape()[..1])?);
    }
    if let [scales, biases] = groups {
        call = call.groups(scales.view_mut()?, biases.view_mut()?);
    }
    run_in(call, &mut operands.scratch(&plan)?)?;
    planes.iter().map(|plane| plane.read()).collect()
}

/// With padded rows, and with packed ones by their starts and by their slots.
fn check(scene: &Scene, config: RunConfig<'_>) -> Result<()> {
    let [placement, mut packed] = [(); 2].map(|()| Placement::new(scene, &scene.whole(), config.storage));
    let packing = Packing::new(scene, &mut packed, Margins { unowned: [1, 2], idle: 50 });
    let before = placement.images(&scene.problem, &scene.k, |sequence| scene.counts(sequence)[1]);
    let (wanted, slots) = (placement.images(&scene.problem, &scene.k, |_| 0), slots(&placement, &packing));
    for (way, placement, rows) in [
        ("padded", &placement, Rows::Padded),
        ("by starts", &packed, Rows::ByStarts(&packing)),
        ("by slots", &placement, Rows::BySlots(&packing, &slots)),
    ] {
        let got = run(scene, config, placement, &before, rows).context(way)?;
        for ((got, wanted), name) in got.iter().zip(&wanted).zip(["elements", "scales", "biases"]) {
            let equal = got.iter().zip(wanted).take_while(|(a, b)| a == b).count();
            ensure!(equal == wanted.len(), "{way}, the {name} differ at byte {equal}");
        }
    }
    Ok(())
}

/// Fills a quantized cache with rows that hold NaN and infinities.
fn non_finite(device: &Device, dtype: DType, format: Format) -> Result<()> {
    let floats = non_finite_rows(&mut Random::new(9), dtype, 128);
    let (rows, bytes) = (floats.len() / 128, to_bytes(dtype, &floats));
    let stored = quantize(View::from_bytes(&bytes, dtype, &[rows, 128])?, format)?;
    let wanted =
        Vec::from_iter([Some(stored.codes()), stored.scales(), stored.biases()].into_iter().flatten());
    let [codes, scales, biases] =
        [0, 1, 2].map(|i| device.zeros(wanted[i].dtype(), &[1, 1, rows, wanted[i].shape()[1]]));
    let (mut codes, mut scales, mut biases) = (codes?, scales?, biases?);
    let x = device.upload(View::from_bytes(&bytes, dtype, &[1, 1, rows, 128])?)?;
    let plan = device.plan(Append::new(dtype).cache_format(format))?;
    plan.call(x.view(), codes.view_mut()).groups(scales.view_mut(), biases.view_mut()).run()?;
    for ((got, wanted), name) in [codes, scales, biases].iter().zip(wanted).zip(["codes", "scales", "biases"])
    {
        ensure!(got.view().bytes()? == wanted.bytes()?, "the {name} are not those of `quantize`");
    }
    Ok(())
}

/// Fills an FP8 cache with each of its numbers, each tie between two and its neighbours, and numbers out of its range.
fn fp8_rounding(device: &Device, dtype: DType) -> Result<()> {
    let plan = device.plan(Append::new(dtype).fp8_cache())?;
    for scale in [1.0, 0.3, f32::MIN_POSITIVE] {
        let mut floats = vec![0.0, 1e-40, 464.0, 465.0, 6e4, f32::MAX, f32::INFINITY, f32::NAN];
        for code in 0..0x7E {
            let [low, high] = [code, code + 1].map(|code| Small::E4M3.decode(code) * scale);
            let tie = (low + high) / 2.0;
            floats.extend([tie.next_down(), tie, tie.next_up(), high]);
        }
        let bytes = to_bytes(dtype, &Vec::from_iter(floats.iter().flat_map(|&value| [value, -value])));
        let (floats, shape) = (to_floats(dtype, &bytes), [1, 1, floats.len() / 8, 16]);
        let (x, mut cache) =
            (device.upload(View::from_bytes(&bytes, dtype, &shape)?)?, device.zeros(DType::U8, &shape)?);
        plan.call(x.view(), cache.view_mut()).cache_scale(scale).run()?;
        for (value, &got) in floats.into_iter().zip(&*cache.view().bytes()?) {
            let wanted = CacheFormat::fp8_code(value, scale);
            ensure!(got == wanted, "{value:e} over {scale:e} became {got:#x}, not {wanted:#x}");
        }
    }
    Ok(())
}

pub fn add(cases: &mut Cases<'_>) -> Result<()> {
    let (device, light) = (cases.device, cases.depth == Depth::Light);
    let mut kinds = vec![(None, 64), (None, 33)];
    for (bits, group, size) in
        [(8, 64, 128), (4, 32, 96), (4, 64, 64), (8, 32, 32), (8, 128, 256), (4, 128, 128)]
    {
        kinds.push((affine(bits, group), size));
    }
    kinds.push((Some(CacheFormat::Fp8), 144));
    let dtypes: &[DType] = if light { &[DType::BF16] } else { &FLOATS };
    for (&dtype, (bits, group)) in dtypes.iter().flat_map(|d| [(4, 32), (8, 64)].map(|kind| (d, kind))) {
        let format = Format::affine(bits, group)?;
        let description = format!("NaN and infinities of {dtype} into {format}");
        cases.add("append", None, description, Vec::new(), move || non_finite(device, dtype, format));
    }
    for &dtype in dtypes {
        let description = format!("ties and extremes of {dtype} into fp8");
        cases.add("append", None, description, Vec::new(), move || fp8_rounding(device, dtype));
    }
    for (index, (&dtype, &(format, size))) in
        dtypes.iter().flat_map(|d| kinds.iter().map(move |k| (d, k))).enumerate()
    {
        for number in (0..8).filter(|&number| !light || number == index % 8) {
            let (config, turn) = (RunConfig::number(device, None, number + 8 * index), index + number);
            // A CPU's threads share out the heads of a prompt.
            let is_prompt = device.id() == DeviceId::Cpu && turn % 5 == 0;
            let (queries, keys) = if is_prompt { (40, 150) } else { ([9, 1, 4][turn % 3], 70) };
            let base = causal(dtype, [2, 2], size, queries, keys);
            let problem = Attention { batch: 3, cache: Cache { format, ..base.cache }, ..base };
            let twists = Twists { ragged: turn % 4 != 0, origin: ORIGINS[turn / 2 % 3], ..Twists::default() };
            let description = format!("{problem}, {:?}, {:?}", config.storage, config.operands.spacing);
            cases.add("append", None, description, Vec::new(), move || {
                check(&Scene::new(problem, twists)?, config)
            });
        }
    }
    Ok(())
}
