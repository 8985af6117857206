//! The smallest use of flatmul: quantize a matrix, and multiply two rows by it.

use flatmul::{Device, DeviceId, View, quantize};

fn main() -> flatmul::Result<()> {
    let (outputs, inputs) = (4, 64);
    let floats: Vec<f32> = (0..outputs * inputs).map(|i| (i as f32).sin()).collect();
    let stored = quantize(View::from_slice(&floats, &[outputs, inputs])?, "affine4-g64".parse()?)?;
    let weights = Device::open(DeviceId::Auto)?.prepare(&stored)?;
    for row in weights.matmul(&floats[..2 * inputs])?.chunks(outputs) {
        println!("{row:6.2?}");
    }
    Ok(())
}
