//! The results: tables on standard output, and JSON and a plot in files.

use std::fs;
use std::num::NonZero;
use std::path::Path;

use oncevm_test_support::samples::{Row, Samples, rounded};
use serde_json::{Value, json};

use crate::targets::TARGETS;
use crate::{Bench, Outcome, plot};

pub(crate) fn publish(bench: &Bench, samples: &Samples, directory: &Path) -> Outcome<()> {
    let (kind, cores) =
        (bench.kind.name(), std::thread::available_parallelism().map(NonZero::get)?);
    let host = format!("{kind}, {cores} cores: {}", bench.host.fingerprint());
    println!("\nHost: {host}");
    samples.print();

    let mut targets = Vec::new();
    for target in TARGETS {
        let (value, goal) = (target.value(samples), target.goal(bench.kind));
        let is_met = goal.zip(value).map(|(goal, value)| goal.is_met_by(value));
        let goal = goal.map(|goal| goal.to_string());
        println!(
            "{:<60} {:>12}  {:<14} {}",
            target.name,
            value.map_or("not measured".into(), rounded),
            goal.as_deref().unwrap_or_default(),
            is_met.map_or("", |is_met| if is_met { "met" } else { "MISSED" }),
        );
        targets.push(json!({"name": target.name, "value": value, "goal": goal, "met": is_met}));
    }

    let measures: Vec<Value> = samples.0.iter().map(describe).collect();
    let all = json!({
        "host": {"kind": kind, "cores": cores, "description": bench.host.fingerprint()},
        "targets": targets,
        "measures": measures,
    });
    fs::create_dir_all(directory)?;
    println!();
    for (extension, text) in [("json", format!("{all:#}\n")), ("svg", plot::svg(&host, samples))] {
        let path = directory.join(format!("{kind}.{extension}"));
        fs::write(&path, text)?;
        println!("Wrote {}", path.display());
    }
    Ok(())
}

fn describe(row: &Row) -> Value {
    json!({
        "name": row.name,
        "unit": row.unit,
        "p50": row.percentile(50),
        "p99": row.percentile(99),
        "samples": row.values,
    })
}
