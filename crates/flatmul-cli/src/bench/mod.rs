use crate::common::Common;

#[derive(clap::Args)]
pub struct Arguments {}

pub fn run(_arguments: &Arguments, _common: &Common) -> anyhow::Result<()> {
    anyhow::bail!("this build lacks the command")
}
