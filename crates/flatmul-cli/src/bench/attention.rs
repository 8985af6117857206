//! `flatmul bench attention`.

use anyhow::Result;
use flatmul::{DType, Device};
use flatmul_harness::time::AttentionBench;
use serde_json::json;

use crate::common::{Common, List, note};
use crate::problems::Heads;

#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    heads: Heads,
    /// Key counts, like 1024,4096
    #[arg(long, value_name = "LIST", default_value = "1024,4096,16384")]
    keys: List,
    /// Query counts, like 1,9,16 or 1..64
    #[arg(long, value_name = "LIST", default_value = "1,9,16")]
    queries: List,
    /// Time every kernel that accepts a problem, not only the planner's
    #[arg(long)]
    all_kernels: bool,
}

pub fn run(arguments: &Arguments, device: &Device, dtype: DType, common: &Common) -> Result<()> {
    let Arguments { heads, keys, queries, all_kernels } = arguments;
    let problem = |keys| heads.problem(queries.largest(), keys, dtype, common);
    let largest = problem(keys.largest())?;
    keys.0.iter().try_for_each(|&keys| AttentionBench::check(&problem(keys)?, heads.page_size))?;
    let (mask, size, precision) = (largest.mask, largest.head_size, largest.precision);
    let cache = largest.cache.format.map_or(String::new(), |format| format!(", {format} cache"));
    note(format_args!(
        "{}/{} heads of {size}, {dtype}{cache}, {precision}, on {}",
        largest.heads,
        largest.kv_heads,
        device.name()
    ));
    for &kl in &keys.0 {
        let mut bench = AttentionBench::new(device, problem(kl)?, heads.page_size)?;
        for entry in super::entries(device, queries.0.iter().map(|&ql| bench.problem(ql)), *all_kernels)? {
            let (ql, timing) = (entry.choice.problem().queries, bench.time(&entry.choice)?);
            let object =
                json!({ "device": device.id().to_string(), "mask": mask.to_string(), "kl": kl, "ql": ql });
            let text = format!("{mask:<8} keys={kl:<7} queries={ql:<5}");
            super::print(common, object, &text, &timing, all_kernels.then_some(entry.picked))?;
        }
    }
    Ok(())
}
