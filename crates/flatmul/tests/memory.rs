//! Weights in memory that the caller owns: prepared ones that have been copied, and plain floats.

use flatmul::*;

const SHAPE: [usize; 2] = [40, 128];

fn floats(seed: usize) -> Vec<f32> {
    (seed..seed + SHAPE[0] * SHAPE[1]).map(|i| (i as f32).sin()).collect()
}

/// Prepares `siblings`, and returns the weights with a copy of their bytes.
fn with_copy(device: &Device, siblings: &[&Stored<'_>]) -> Result<(Weights, Buffer)> {
    let bytes = device.prepared_bytes(siblings)?;
    let mut owner = device.zeros(DType::U8, &[bytes])?;
    // SAFETY: the weights are dropped before the owner is used again.
    let lent = unsafe { Buffer::from_raw(device, owner.view_mut().address(), DType::U8, &[bytes])? };
    drop(device.prepare_in(siblings, lent)?);
    Ok((device.prepare_siblings(siblings)?, device.upload(owner.view())?))
}

#[test]
fn copied_weights_reopen_whole() -> Result<()> {
    let (device, given) = (Device::open(DeviceId::Cpu)?, floats(0));
    let (given, order) = (View::from_slice(&given, &SHAPE)?, Vec::from_iter((0..128).rev()));
    let scaled = quantize_with_global_scale(given, "nvfp4".parse()?, 3.0)?;
    let affine = quantize(given, Format::affine(3, 32)?)?.with_order(&order)?;
    for siblings in [&[&scaled, &scaled.clone().with_global_factor(0.5)?][..], &[&affine]] {
        let (weights, copy) = with_copy(&device, siblings)?;
        let description = weights.description()?;
        assert!(
            description.len() < 512 + 32 * siblings.len() + 9 * siblings[0].order().map_or(0, <[u32]>::len)
        );
        let reopened = device.reopen(&description, copy)?;
        assert_eq!(reopened.matmul(&floats(7))?, weights.matmul(&floats(7))?);
        for (index, &stored) in siblings.iter().enumerate() {
            assert_eq!(reopened.sibling(index)?.export()?, *stored);
        }
        assert!(Matmul::new(&weights, DType::F32).can_refill(&reopened));
    }
    Ok(())
}

#[test]
fn what_does_not_fit_is_refused() -> Result<()> {
    let (device, given) = (Device::open(DeviceId::Cpu)?, floats(0));
    let stored = Stored::dense(View::from_slice(&given, &SHAPE)?)?;
    let (both, one) = (device.prepare_siblings(&[&stored, &stored])?, device.prepare(&stored)?);
    assert!(both.sibling(1)?.description().is_err() && !Matmul::new(&one, DType::F32).can_refill(&both));
    for (description, words) in [
        (both.description()?, "the buffer has"),
        (one.description()?.replace("cpu", "cuda"), "for cuda"),
        (one.description()?.replace("F32", "F64"), "no description"),
    ] {
        let refusal = device.reopen(&description, with_copy(&device, &[&stored])?.1).unwrap_err();
        assert!(refusal.to_string().contains(words), "{refusal}");
    }
    Ok(())
}

#[test]
fn plain_floats_give_the_bits_of_prepared_ones_at_each_call() -> Result<()> {
    let device = Device::open(DeviceId::Cpu)?;
    let (plan, x) = (device.plan(DenseMatmul::new(SHAPE, DType::F32, DType::F32))?, floats(3));
    let mut y = vec![0f32; SHAPE[0] * SHAPE[0]];
    let mut run = |weights: View<'_>| {
        plan.call(View::from_slice(&x, &SHAPE)?, weights, ViewMut::from_slice(&mut y, &[SHAPE[0]; 2])?)
            .run()?;
        Ok::<_, Error>(y.clone())
    };
    for given in [floats(0), floats(1)] {
        let weights = View::from_slice(&given, &SHAPE)?;
        assert_eq!(run(weights)?, device.prepare(&Stored::dense(weights)?)?.matmul(&x)?);
        assert_eq!(run(weights.narrow(0, 0..39)?).unwrap_err().kind(), ErrorKind::Shape);
    }
    Ok(())
}
