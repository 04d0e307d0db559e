//! The time and the resident memory that a context and a worker take, each time in a new process.

use std::process::Stdio;
use std::time::Instant;

use anyhow::{Context as _, Result, ensure};
use clap::Args;
use ferrux_tools::{print_json, say};
use serde::{Deserialize, Serialize};
use serde_json::json;
use ucp::raw::{Context, Engine};
use ucs::config::Settings;

use crate::meter::Summary;
use crate::{peer, values};

#[derive(Debug, Args)]
pub struct Options {
    /// How many processes to take the median of
    #[arg(short = 'n', value_name = "COUNT", default_value = "21", value_parser = values::positive)]
    runs: usize,
    /// Print one JSON document
    #[arg(long)]
    json: bool,
    /// Be one of those processes
    #[arg(long, hide = true)]
    once: bool,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
struct Cost {
    ms: f64,
    resident_kib: f64,
}

pub fn run(options: &Options) -> Result<()> {
    if options.once {
        let (context, first) = measure(|| Context::new(Settings::load(None, None)?))?;
        let (_worker, second) = measure(|| Engine::new(&context))?;
        return say!("{}", json!([first, second]));
    }
    crate::settings()?;
    let mut runs = Vec::new();
    for run in 0..options.runs {
        let mut command = peer::this_program()?;
        if run > 0 {
            command.env("UCX_WARN_UNUSED_ENV_VARS", "n");
        }
        let output = command
            .args(["startup", "--once"])
            .stderr(Stdio::inherit())
            .output()?;
        ensure!(output.status.success(), "a run failed ({})", output.status);
        let [context, worker]: [Cost; 2] = serde_json::from_slice(&output.stdout)?;
        let total = Cost {
            ms: context.ms + worker.ms,
            resident_kib: context.resident_kib + worker.resident_kib,
        };
        runs.push([context, worker, total]);
    }

    let mut report = json!({ "runs": options.runs });
    let mut table = format!(
        "{:8} {:>10} {:>10} {:>10} {:>13}",
        "", "median ms", "min ms", "max ms", "resident KiB"
    );
    for (index, name) in ["context", "worker", "total"].into_iter().enumerate() {
        let ms = Summary::of(runs.iter().map(|run| run[index].ms));
        let kib = Summary::of(runs.iter().map(|run| run[index].resident_kib));
        report[name] = json!({ "ms": ms, "resident_kib": kib });
        table += &format!(
            "\n{name:8} {:>10.3} {:>10.3} {:>10.3} {:>13.0}",
            ms.median, ms.min, ms.max, kib.median
        );
    }
    match options.json {
        true => print_json(json!({ "startup": report })),
        false => say!("{table}"),
    }
}

fn measure<T>(create: impl FnOnce() -> ucs::Result<T>) -> Result<(T, Cost)> {
    let (before, start) = (resident_kib()?, Instant::now());
    let created = create()?;
    let ms = start.elapsed().as_secs_f64() * 1e3;
    let resident_kib = resident_kib()? - before;
    Ok((created, Cost { ms, resident_kib }))
}

/// This file counts pages when it is read. `/proc/self/status` lags behind.
fn resident_kib() -> Result<f64> {
    const FILE: &str = "/proc/self/smaps_rollup";
    let text = std::fs::read_to_string(FILE).context(FILE)?;
    let mut words = text.split_whitespace().skip_while(|&word| word != "Rss:");
    Ok(words.nth(1).context(FILE)?.parse()?)
}
