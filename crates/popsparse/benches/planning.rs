//! Times the dynamic planner on large layers. Started by `cargo xtask bench`.
#![expect(clippy::print_stdout, reason = "a benchmark reports its times")]

use std::time::Instant;

use poplar_sim::DType::{F16, F32};
use poplar_sim::{Graph, Result, Target};
use popsparse::{DynamicParams, DynamicPlan};

fn main() -> Result<()> {
    let small = Graph::new(Target::ipu2().with_tiles_per_ipu(64))?;
    let full = Graph::new(Target::built_in("ipu1")?)?;
    let grouped = DynamicParams::new(F16, 256, 4096, 128, 0.1).groups(2);
    let mut layers = vec![
        ("2 groups 4096→256 batch 128 f16".to_string(), &small, grouped),
        ("the same with the input gradient".to_string(), &small, grouped.gradients(true, false)),
    ];
    for (inputs, batch) in [(1024, 4), (1024, 8), (32768, 4), (32768, 8)] {
        for dtype in [F16, F32] {
            let params = DynamicParams::new(dtype, 32768, inputs, batch, 0.01).gradients(true, true);
            layers.push((format!("{inputs}→32768 batch {batch} {dtype} training"), &full, params));
        }
    }
    for (dtype, batch, side) in [(F32, 1, 4), (F32, 512, 4), (F16, 1, 16)] {
        let params = DynamicParams::new(dtype, 32768, 32768, batch, 0.01).block([side; 2]);
        layers.push((format!("32768→32768 batch {batch} {dtype} block {side}"), &full, params));
    }
    println!("{:<40}{:>12}", "dynamic sparse layer", "planning");
    for (name, graph, params) in layers {
        let start = Instant::now();
        std::hint::black_box(DynamicPlan::new(graph, params)?);
        println!("{name:<40}{:>9.1} ms", start.elapsed().as_secs_f64() * 1e3);
    }
    Ok(())
}
