//! A recording that another thread replays in the middle of a call.

use std::sync::{Arc, Mutex, mpsc};
use std::time::Duration;

use anyhow::{Result, ensure};
use flatmul_core::DType;
use flatmul_runtime::{Buffer, DeviceId, Matmul, Stored, View, inspect};

use crate::twin::Twin;

/// A product with experts sorts its rows in one launch, and leaves their addresses in its scratch for the next. A
/// recording that holds the same buffer must not run in between.
pub fn waits_for_a_call_of_several_launches(mut twin: Twin) -> Result<()> {
    let (launched, told) = mpsc::channel();
    let (replayed, heard) = mpsc::channel();
    let heard = Mutex::new(heard);
    twin.after_launch = Some(Arc::new(move || {
        // This gives the replay its chance. One that is rightly kept waiting does not answer.
        if launched.send(()).is_ok() {
            let _ = heard.lock().unwrap().recv_timeout(Duration::from_millis(50));
        }
    }));
    let device = inspect::device(DeviceId::Cuda(0), flatmul_cuda::backend(Arc::new(twin))?);

    let ones = [1f32; 8 * 64];
    let weights = device.prepare(&Stored::dense(View::from_slice(&ones, &[8, 64])?)?)?;
    let plan = device.plan(Matmul::new(&weights, DType::F32).experts(1).max_rows(1))?;
    let x = device.upload(View::from_slice(&ones[..64], &[1, 64])?)?;
    let mut scratch = device.zeros(DType::U8, &[plan.scratch_bytes()])?;
    let output = || -> Result<Buffer> { Ok(device.zeros(DType::F32, &[1, 8])?) };
    let (mut y, mut recorded_y) = (output()?, output()?);

    let mut recorder = device.recorder()?;
    plan.call(x.view(), recorded_y.view_mut()).scratch(scratch.view_mut()).record(&mut recorder)?;
    let recording = recorder.finish()?;
    let other = std::thread::spawn(move || {
        told.recv()?;
        drop(told);
        recording.run()?;
        anyhow::Ok(replayed.send(())?)
    });
    plan.call(x.view(), y.view_mut()).scratch(scratch.view_mut()).run()?;
    other.join().expect("the replay does not panic")?;
    for output in [y, recorded_y] {
        ensure!(output.view().to_vec::<f32>()? == [64.0; 8], "a product went to the other's addresses");
    }
    Ok(())
}
