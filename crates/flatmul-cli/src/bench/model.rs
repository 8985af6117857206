use flatmul::{DType, Device};

use crate::common::Common;

#[derive(clap::Args)]
pub struct Arguments {}

/// `dtype` is `--dtype`, where it was given.
pub fn run(
    _arguments: &Arguments,
    _device: &Device,
    _dtype: Option<DType>,
    _common: &Common,
) -> anyhow::Result<()> {
    anyhow::bail!("this build lacks the command")
}
