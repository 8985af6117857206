//! A product on a context, a stream and buffers that cudarc made, captured in a CUDA graph.

use cudarc::driver::sys::{self, CUgraphInstantiate_flags, CUstreamCaptureMode};
use cudarc::driver::{CudaContext, DevicePtr};
use flatmul::{DType, Device, DeviceId, Matmul, View, ViewMut, quantize};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    // SAFETY: it only tries to open the driver, without which cudarc panics.
    if !unsafe { sys::is_culib_present() } {
        return Err("this example needs an NVIDIA driver".into());
    }
    let context = CudaContext::new(0)?;
    // SAFETY: one stream orders all work here, so cudarc need not record events, which a capture would take in.
    unsafe { context.disable_event_tracking() };
    let stream = context.new_stream()?;
    let builder = Device::builder(DeviceId::Cuda(0));
    // SAFETY: both are this GPU's, and are dropped after all that is declared below.
    let device =
        unsafe { builder.cuda_context(context.cu_ctx().cast()).cuda_stream(stream.cu_stream().cast()) }
            .open()?;

    let (m, k, n) = (8, 1024, 512);
    let wave = |count: usize, phase: f32| Vec::from_iter((0..count).map(|i| (i as f32 + phase).sin()));
    let weights =
        device.prepare(&quantize(View::from_slice(&wave(n * k, 0.0), &[n, k])?, "affine4-g64".parse()?)?)?;
    // Planning compiles and allocates, so it comes before the capture.
    let plan = device.plan(Matmul::new(&weights, DType::F32).max_rows(m))?;

    let (mut x, y) = (stream.alloc_zeros::<f32>(m * k)?, stream.alloc_zeros::<f32>(m * n)?);
    let [x_address, y_address] = [&x, &y].map(|buffer| buffer.device_ptr(&stream).0);
    stream.begin_capture(CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL)?;
    // SAFETY: the buffers and the plan outlive the graph, and the one stream orders every use of them.
    unsafe {
        let x = View::from_raw(&device, x_address as _, DType::F32, &[m, k], &[k, 1])?;
        let y = ViewMut::from_raw(&device, y_address as _, DType::F32, &[m, n], &[n, 1])?;
        plan.call(x, y).run_on(stream.cu_stream().cast())?;
    }
    let flags = CUgraphInstantiate_flags::CUDA_GRAPH_INSTANTIATE_FLAG_AUTO_FREE_ON_LAUNCH;
    let graph = stream.end_capture(flags)?.ok_or("nothing was captured")?;

    for step in 0..3 {
        let input = wave(m * k, step as f32);
        stream.memcpy_htod(&input, &mut x)?;
        graph.launch()?;
        let output = stream.clone_dtoh(&y)?;
        stream.synchronize()?;
        assert_eq!(output, weights.matmul(&input)?, "a replay has the bits of a plain call");
        println!("step {step}: {:.3?} ..", &output[..4]);
    }
    Ok(())
}
