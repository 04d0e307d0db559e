//! Measures the costs that protocols within a host are chosen by, and writes them as settings.

use std::fs::File;
use std::io::Write;
use std::path::PathBuf;

use anyhow::{Context, Result};
use clap::Args;
use ferrux_tools::{print, say};

use crate::meter::Summary;
use crate::values::{self, List};
use crate::{peer, report};

/// The second lies near the thresholds that the costs decide, as caches bend every line.
const SIZES: [usize; 2] = [8, 64 << 10];
const MIB: f64 = (1 << 20) as f64;

#[derive(Debug, Args)]
pub struct Options {
    /// Write this file, which must be new [default: standard output]
    #[arg(short = 'o', value_name = "FILE")]
    output: Option<PathBuf>,
    /// The two CPUs to measure between [default: the last that are allowed]
    #[arg(short = 'c', value_name = "LIST", value_parser = values::cpus)]
    cpus: Option<List<usize>>,
    /// How many runs to take the median of
    #[arg(long, value_name = "COUNT", default_value = "7", value_parser = values::positive)]
    rounds: usize,
}

/// A protocol's one-way time, as `fixed + size / bandwidth`.
#[derive(Clone, Copy, Debug, PartialEq)]
struct Line {
    fixed: f64,
    bandwidth: f64,
}

impl Line {
    /// Through the seconds at [`SIZES`].
    fn through([short, long]: [f64; 2]) -> Self {
        // On a machine that is too busy to measure, the long one may have been the faster.
        let extra = (long - short).max(long / 2.0);
        let bandwidth = (SIZES[1] - SIZES[0]) as f64 / extra;
        Self {
            fixed: short,
            bandwidth,
        }
    }
}

pub fn run(options: &Options) -> Result<()> {
    crate::settings()?;
    let allowed = peer::allowed_cpus()?;
    let cpus = (options.cpus.as_deref()).unwrap_or(&allowed[allowed.len().saturating_sub(2)..]);
    let cpus = peer::cpu_list(cpus);
    let forced = [["inf", "am"], ["0", "am"], ["0", "get_zcopy"]];
    let bar = report::progress_bar()?.with_message("Measuring");
    bar.set_length((options.rounds as u64).saturating_mul(3));
    let mut samples = forced.map(|_| Vec::new());
    for _ in 0..options.rounds {
        for (samples, protocol) in samples.iter_mut().zip(forced) {
            samples.push(measure(protocol, &cpus)?);
            bar.inc(1);
        }
    }
    bar.finish_and_clear();
    let lines = samples.map(|runs| {
        Line::through([0, 1].map(|size| Summary::of(runs.iter().map(|run| run[size])).median))
    });
    let text = profile(lines, &cpus);
    let Some(path) = &options.output else {
        return print(&text);
    };
    let written = File::create_new(path).and_then(|mut file| file.write_all(text.as_bytes()));
    let path = path.display();
    written.with_context(|| format!("cannot make {path}; give -o the name of a new file"))?;
    say!("Wrote {path}. Name it in UCX_CONFIG_FILE.")
}

/// The seconds of a message at each size. Its bytes are fresh, and lie in ordinary memory.
fn measure([threshold, scheme]: [&str; 2], cpus: &str) -> Result<[f64; 2]> {
    let mut command = peer::this_program()?;
    command
        .args([
            "-t", "tag_lat", "--verify", "--heap", "--time", "0.05", "-c", cpus,
        ])
        .arg(format!("--sweep={},{}", SIZES[0], SIZES[1]))
        .env("UCX_TLS", "shm")
        .env("UCX_FALLBACK", "error")
        .env("UCX_RNDV_THRESH", threshold)
        .env("UCX_RNDV_SCHEME", scheme);
    let rows = peer::run_locally(command)?;
    let seconds = |row: usize| Some(rows[row]["percentile_latency_us"].as_f64()? / 1e6);
    let both = seconds(0).zip(seconds(1)).map(Into::into);
    both.context("a run gave no figures")
}

fn profile([eager, streamed, copied]: [Line; 3], cpus: &str) -> String {
    // Both rendezvous have the same handshake. One ends with a message, and one with a copy.
    let overhead = (copied.fixed - streamed.fixed + eager.fixed).max(0.0);
    format!(
        "## This host's costs between CPUs {cpus}, from `ferrux-perf calibrate`.
## Name this file in UCX_CONFIG_FILE.
version = 1

shm_latency = \"{:.0}ns\"
shm_bw = \"{:.0}MBps\"
cma_overhead = \"{:.0}ns\"
cma_bw = \"{:.0}MBps\"
",
        eager.fixed * 1e9,
        (eager.bandwidth / MIB).ceil(),
        overhead * 1e9,
        (copied.bandwidth / MIB).ceil(),
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_profile_holds_the_costs_behind_the_times() {
        let line = |fixed: f64, mib: f64| {
            Line::through(SIZES.map(|size| fixed + (size - SIZES[0]) as f64 / (mib * MIB)))
        };
        let text = profile(
            [line(2e-7, 4999.5), line(9e-7, 4000.0), line(2e-6, 2999.5)],
            "0,1",
        );
        let values = Vec::from_iter(text.split('"').skip(1).step_by(2));
        assert_eq!(values, ["200ns", "5000MBps", "1300ns", "3000MBps"]);
    }
}
