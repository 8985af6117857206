//! `flatmul bench matmul`.

use std::fs::File;
use std::io::Write;
use std::path::PathBuf;

use anyhow::{Context, Result};
use flatmul::{DType, Device};
use flatmul_harness::time::MatmulBench;
use serde_json::json;

use super::plot::{Curve, Point, svg};
use crate::common::{Common, List, note};
use crate::problems::Products;

#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    products: Products,
    /// Row counts, like 1,8,16 or 1..128
    #[arg(long, value_name = "LIST", default_value = "1,2,4,8,16,32,64,128")]
    rows: List,
    /// Give the weights' columns a random order, as GPTQ's act-order does, so that x is gathered first
    #[arg(long, conflicts_with = "transposed")]
    act_order: bool,
    /// Draw time against rows, with the floor
    #[arg(long, value_name = "FILE.svg")]
    plot: Option<PathBuf>,
    /// Time every kernel that accepts a product, not only the planner's
    #[arg(long)]
    all_kernels: bool,
}

pub fn run(arguments: &Arguments, device: &Device, dtype: DType, common: &Common) -> Result<()> {
    let (mut shapes, rows) = (arguments.products.shapes(dtype, common), &arguments.rows);
    shapes.iter_mut().for_each(|shape| shape.act_order = arguments.act_order);
    shapes.iter().try_for_each(|shape| shape.check(device, rows.largest()))?;
    let cannot_write = |path: &PathBuf| format!("cannot write the plot to {}", path.display());
    let create = |path| File::create(path).map(|file| (file, path)).with_context(|| cannot_write(path));
    let plot = arguments.plot.as_ref().map(create).transpose()?;
    let (format, all) = (shapes[0].format, arguments.all_kernels);
    let order = if arguments.act_order { " with act-order" } else { "" };
    let title =
        format!("{format}{order}, {dtype} activations, {}, on {}", shapes[0].precision, device.name());
    note(&title);

    let mut curves = Vec::new();
    for shape in shapes {
        let (k, n, mut bench) = (shape.k, shape.n, MatmulBench::new(device, shape, rows.largest())?);
        let mut points = Vec::new();
        for entry in super::entries(device, rows.0.iter().map(|&m| bench.problem(m, None)), all)? {
            let (m, timing) = (entry.choice.problem().rows / shape.top(), bench.time(&entry.choice)?);
            let object = json!({
                "device": device.id().to_string(), "format": format.to_string(), "k": k, "n": n, "m": m,
            });
            let text = format!("K={k:<6} N={n:<6} M={m:<5}");
            super::print(common, object, &text, &timing, all.then_some(entry.picked))?;
            if entry.picked {
                points.push(Point { rows: m, micros: timing.micros, floor_micros: timing.floor_micros });
            }
        }
        points.sort_by_key(|point| point.rows);
        curves.push(Curve { name: format!("K = {k}, N = {n}"), points });
    }
    plot.map_or(Ok(()), |(mut file, path)| {
        file.write_all(svg(&title, &curves).as_bytes()).with_context(|| cannot_write(path))
    })
}
