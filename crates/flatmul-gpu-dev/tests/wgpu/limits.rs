//! An adapter's limits and failures.

use flatmul::{
    Attention, Buffer, CacheLayout, DType, Device, DeviceId, ErrorKind, Layers, Lookup, Mask, Matmul,
    Sequences, View, quantize,
};
use flatmul_core::random::Random;
use flatmul_runtime::inspect;
use flatmul_wgpu::{Adapter, Hardware};

use crate::Outcome;
use crate::adapter::open;

const SMALL_BINDING: usize = 256 << 10;

fn small() -> Result<Device, libtest_mimic::Failed> {
    open(|hardware| Hardware { binding_bytes: SMALL_BINDING, ..hardware })
}

fn floats(device: &Device, shape: &[usize]) -> flatmul::Result<Buffer> {
    device.upload(View::from_slice(&Random::new(2).normals(shape.iter().product(), 1.0), shape)?)
}

/// The results of a product, a product with experts and a lookup, on 2.1 MB of weights that start within a tile.
fn wide_results(device: &Device) -> flatmul::Result<[Vec<f32>; 3]> {
    let ([m, n, k], experts) = ([70, 3500, 1024], 7);
    let values = Random::new(1).normals(n * k, 0.02);
    let stored = quantize(View::from_slice(&values, &[n, k])?, "nvfp4".parse()?)?;
    let before = quantize(View::from_slice(&values[..77 * k], &[77, k])?, "nvfp4".parse()?)?;
    let (x, mut y) = (floats(device, &[m, k])?, device.zeros(DType::F32, &[m, n])?);
    let ids = device.upload(View::from_slice(&[6u32, 0, 3, 6, 1, 2, 5, 4], &[8])?)?;
    let mut chosen = device.zeros(DType::F32, &[8, n / experts])?;

    let weights = device.prepare_siblings(&[&before, &stored])?.sibling(1)?;
    // The sums of one tile must fit a binding too.
    let weights = inspect::with_segments(&weights, 1);
    device.plan(Matmul::new(&weights, DType::F32).max_rows(m))?.run(x.view(), y.view_mut())?;
    let gather = device.plan(Matmul::new(&weights, DType::F32).experts(experts))?;
    gather.call(x.view().narrow(0, 0..8)?, chosen.view_mut()).expert_ids(ids.view()).run()?;
    let tokens = Vec::from_iter((0..n as u32).rev().step_by(61));
    let (ids, mut rows) = (
        device.upload(View::from_slice(&tokens, &[tokens.len()])?)?,
        device.zeros(DType::F32, &[tokens.len(), k])?,
    );
    device.plan(Lookup::new(&weights, DType::F32))?.run(ids.view(), rows.view_mut())?;
    assert!(weights.export()? == stored);
    Ok([y.view().to_vec()?, chosen.view().to_vec()?, rows.view().to_vec()?])
}

pub fn weights_and_rows_may_exceed_a_binding() -> Outcome {
    let (pieces, host) = (wide_results(&small()?)?, wide_results(&Device::open(DeviceId::Cpu)?)?);
    assert!(pieces == wide_results(&Device::open(DeviceId::Wgpu)?)?, "the size of a binding changes bits");
    assert!(pieces.concat().iter().zip(host.concat()).all(|(ours, host)| (ours - host).abs() < 2e-5));
    Ok(())
}

/// Both parts take the same programs.
pub fn attention_takes_several_passes_but_no_pool_past_a_binding() -> Outcome {
    let device = small()?;
    passes_may_end_within_a_packed_sequence(&device)?;
    a_page_pool_past_a_binding_is_refused(device)
}

fn passes_may_end_within_a_packed_sequence(device: &Device) -> Outcome {
    let (starts, tokens) = ([1u32, 2, 90, 90, 95], 100);
    let operation = Attention::new(DType::F32, 4, 2, 64).mask(Mask::Causal).max_keys(120);
    let (packed, padded) =
        (device.plan(operation.max_batch(4).packed(tokens))?, device.plan(operation.max_queries(88))?);
    assert!(packed.scratch_bytes() < tokens * 4 * 2 * 64 * size_of::<f32>(), "one pass would do");
    let (q, cache) = (floats(device, &[tokens, 4, 64])?, floats(device, &[4, 2, 120, 64])?);
    let (mut got, mut wanted) = (floats(device, q.shape())?, device.zeros(DType::F32, q.shape())?);
    let on_device = device.upload(View::from_slice(&starts, &[5])?)?;
    let call = packed.call(q.view(), cache.view(), cache.view(), got.view_mut());
    call.sequences(Sequences::new().query_starts(on_device.view())).run()?;
    for (sequence, ends) in starts.windows(2).enumerate() {
        let (rows, own) =
            (ends[0] as usize..ends[1] as usize, cache.view().narrow(0, sequence..sequence + 1)?);
        let shape = [1, rows.len(), 4, 64];
        let q = q.view().narrow(0, rows.clone())?.reshape(&shape)?.transpose(1, 2)?;
        padded.run(q, own, own, wanted.view_mut().narrow(0, rows)?.reshape(&shape)?.transpose(1, 2)?)?;
    }
    assert!(got.view().bytes()? == wanted.view().bytes()?, "packed rows differ from padded ones");
    Ok(())
}

fn a_page_pool_past_a_binding_is_refused(device: Device) -> Outcome {
    let plan =
        device.plan(Attention::new(DType::F32, 1, 1, 64).cache_layout(CacheLayout::Paged).max_keys(16))?;
    let (q, pool, table) = (
        floats(&device, &[1, 1, 1, 64])?,
        floats(&device, &[64, 1, 16, 64])?,
        device.zeros(DType::U32, &[1, 1])?,
    );
    let mut out = device.zeros(DType::F32, q.shape())?;
    let mut attend = |pages| {
        let pool = pool.view().narrow(0, 0..pages)?;
        plan.call(q.view(), pool, pool, out.view_mut())
            .sequences(Sequences::new().page_table(table.view()))
            .run()
    };
    attend(63)?;
    let error = attend(64).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Unsupported);
    assert!(
        ["attention: k", "262144", "261888"].iter().all(|part| error.to_string().contains(part)),
        "{error}"
    );
    Ok(device.synchronize()?)
}

pub fn a_failed_allocation_is_an_error() -> Outcome {
    let device = Device::open(DeviceId::Wgpu)?;
    let error = device.zeros(DType::U8, &[1 << 44]).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::OutOfMemory, "{error}");
    assert_eq!(device.zeros(DType::U32, &[2])?.view().to_vec::<u32>()?, [0, 0]);
    Ok(())
}

pub fn a_lost_device_is_an_error() -> Outcome {
    let gpu = Adapter::best()?.open()?;
    let device = inspect::device(DeviceId::Wgpu, flatmul_wgpu::backend(gpu.clone()));
    let (plan, x, mut y) =
        (device.plan(Layers::new(DType::F32))?, floats(&device, &[1, 9])?, floats(&device, &[1, 9])?);
    plan.add(x.view(), y.view_mut()).run()?;
    gpu.lose();
    for outcome in [
        device.synchronize(),
        y.view().to_vec::<f32>().map(drop),
        plan.add(x.view(), y.view_mut()).run(),
        y.view_mut().write(&[0f32; 9]),
        device.zeros(DType::F32, &[1]).map(drop),
        device.plan(Attention::new(DType::F32, 1, 1, 8)).map(drop),
        device.take_status().map(drop),
    ] {
        let error = outcome.unwrap_err();
        assert!(error.kind() == ErrorKind::Device && error.to_string().contains("lost"), "{error}");
    }
    Ok(())
}

pub fn foreign_streams_and_addresses_are_refused() -> Outcome {
    let device = Device::open(DeviceId::Wgpu)?;
    let (plan, x, mut y) =
        (device.plan(Layers::new(DType::F32))?, floats(&device, &[1, 4])?, floats(&device, &[1, 4])?);
    // SAFETY: this device looks streams and addresses up, and follows none.
    let (streamed, past, within) = unsafe {
        let raw = |address, columns| View::from_raw(&device, address, DType::F32, &[1, columns], &[1, 1]);
        let (past, within) = (raw(x.view().address(), 5)?, raw(y.view().address(), 4)?);
        (plan.add(x.view(), y.view_mut()).run_on(std::ptr::null_mut()), past.to_vec::<f32>(), within)
    };
    assert_eq!(streamed.unwrap_err().kind(), ErrorKind::Argument);
    assert_eq!(past.unwrap_err().kind(), ErrorKind::Placement);
    assert_eq!(plan.add(within, y.view_mut()).run().unwrap_err().kind(), ErrorKind::Placement);
    Ok(device.synchronize()?)
}

pub fn copies_may_start_and_end_within_a_word() -> Outcome {
    let (mut buffer, mut wanted) = (Device::open(DeviceId::Wgpu)?.zeros(DType::U8, &[13])?, [0u8; 13]);
    for (turn, range) in (0..6).flat_map(|start| (start..=13).map(move |end| start..end)).enumerate() {
        wanted[range.clone()].iter_mut().zip(turn..).for_each(|(byte, value)| *byte = value as u8);
        buffer.view_mut().narrow(0, range.clone())?.write(&wanted[range.clone()])?;
        assert_eq!(buffer.view().narrow(0, range.clone())?.to_vec::<u8>()?, wanted[range]);
        assert_eq!(buffer.view().to_vec::<u8>()?, wanted);
    }
    Ok(())
}
