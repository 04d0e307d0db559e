//! Ferrux beside UCX: the same command lines, on the same CPUs, by turns.

mod contender;
pub mod placement;
mod plot;
mod rows;

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use clap::{Args, Parser};
use ferrux_tools::{print_json, say};
use serde::Serialize;
use serde_json::{Value, json};
use ucs::config::Size;
use uct::MemoryType;

use self::contender::{Contender, Setting};
use self::rows::{Preset, Row};
use crate::args::TestArgs;
use crate::bare::Work;
use crate::case::{Memory, Test};
use crate::meter::Summary;
use crate::values::{self, List};
use crate::{peer, report};

#[derive(Debug, Args)]
#[command(args_override_self = true)]
pub struct Options {
    /// A table with goals: tag, cuda or all. -t, -s and -x then pick some of its rows
    /// [default, without those: tag]
    #[arg(long, value_parser = values::choice::<Preset>, conflicts_with = "memory")]
    preset: Option<Preset>,
    /// The tests [default: tag_lat,tag_bw]
    #[arg(short = 't', value_name = "LIST", value_parser = values::tests)]
    tests: Option<List<Test>>,
    /// The sizes: 8,4k or 8..1M, which doubles [default: 8]
    #[arg(short = 's', value_name = "LIST", value_parser = values::sizes)]
    sizes: Option<List<usize>>,
    /// The transports: shm, tcp or both [default: shm]
    #[arg(short = 'x', value_name = "LIST", value_parser = transports)]
    transports: Option<List<&'static str>>,
    /// Memory for sending[,receiving]: host, cuda or cuda-managed
    #[arg(short = 'm', value_name = "TYPE", value_parser = values::memories)]
    memory: Option<[Memory; 2]>,
    /// How many times each side runs
    #[arg(long, value_name = "COUNT", default_value = "5", value_parser = values::positive)]
    rounds: usize,
    /// About how long a run of the slower side takes
    #[arg(long, default_value = "0.25", value_parser = values::duration)]
    time: Duration,
    /// The iterations of each run, in place of --time
    #[arg(short = 'n', value_name = "COUNT", value_parser = values::positive)]
    iterations: Option<usize>,
    /// Threads on each side
    #[arg(short = 'T', value_name = "COUNT", default_value = "1", value_parser = values::positive)]
    threads: usize,
    /// The client's CPUs, then as many for the server [default: the last that are allowed]
    #[arg(short = 'c', value_name = "LIST", value_parser = values::cpus)]
    cpus: Option<List<usize>>,
    /// Count only runs before and after which a cache line takes this long between the CPUs: ..80ns
    #[arg(long, value_name = "RANGE", value_parser = placement::parse)]
    crossing: Option<placement::Crossing>,
    /// UCX's program [default: from PATH]
    #[arg(long, value_name = "FILE")]
    ucx_perftest: Option<PathBuf>,
    /// For Ferrux's side, run that same program on this libucp.so.0 [default: this build's]
    #[arg(long, value_name = "LIBRARY")]
    preload: Option<Option<PathBuf>>,
    /// Give up on a run after this long
    #[arg(long, value_name = "TIME", default_value = "60", value_parser = values::duration)]
    timeout: Duration,
    /// Print one JSON document
    #[arg(long)]
    json: bool,
    /// Also time bare loops, and write an SVG plot of each test by size into this folder
    #[arg(long, value_name = "FOLDER")]
    plot: Option<PathBuf>,
    /// More flags for both sides, such as `-- -U -O 64`
    #[arg(last = true)]
    flags: Vec<String>,
}

/// A row's times, in microseconds a message.
#[derive(Serialize)]
struct Measured {
    #[serde(flatten)]
    row: Row,
    /// What each run had.
    iterations: u64,
    ucx_us: Summary,
    ferrux_us: Summary,
    ratio: f64,
    #[serde(skip_serializing_if = "Option::is_none")]
    bare_us: Option<Summary>,
    /// Ferrux's choice.
    #[serde(skip_serializing_if = "Option::is_none")]
    protocol: Option<String>,
}

fn transports(text: &str) -> Result<List<&'static str>, &'static str> {
    let known = |name: &str| match name.trim().to_lowercase().as_str() {
        "shm" | "sm" => Ok("shm"),
        "tcp" => Ok("tcp"),
        _ => Err("expected shm, tcp or shm,tcp"),
    };
    text.split(',').map(known).collect()
}

pub fn run(options: &Options) -> Result<()> {
    let (rows, contenders) = (options.rows()?, options.contenders()?);
    if let Some(folder) = &options.plot {
        std::fs::create_dir_all(folder)
            .with_context(|| format!("cannot make {}; give --plot a folder", folder.display()))?;
    }
    let allowed = peer::allowed_cpus()?;
    let last = &allowed[allowed
        .len()
        .saturating_sub(options.threads.saturating_mul(2))..];
    let setting = Setting {
        cpus: options.cpus.as_deref().unwrap_or(last),
        threads: options.threads,
        flags: &options.flags,
        timeout: options.timeout,
    };
    if !options.json {
        let (rounds, cpus) = (options.rounds, peer::cpu_list(setting.cpus));
        say!(
            "Microseconds a message: the median of {rounds} runs and their range, on CPUs {cpus}."
        )?;
        say!("The ratio is UCX's time over Ferrux's.")?;
        say!(
            "{:16} {:12} {:>5} {:>11} {:>6} {:>11} {:>6} {:>7}  goal",
            "path",
            "test",
            "size",
            "UCX",
            "range",
            "Ferrux",
            "range",
            "ratio"
        )?;
    }

    let (mut results, mut measured) = (Vec::new(), Vec::new());
    for row in &rows {
        let label = label(row);
        match measure(row, &contenders, &setting, options) {
            Ok(it) => {
                if !options.json {
                    let (ucx, ferrux, ratio) = (cell(it.ucx_us), cell(it.ferrux_us), it.ratio);
                    let verdict = |goal| if ratio >= goal { "met" } else { "MISSED" };
                    let goal = row
                        .goal
                        .map(|goal| format!("  {goal:.2} {}", verdict(goal)));
                    say!(
                        "{label} {ucx} {ferrux} {ratio:>7.2}{}",
                        goal.unwrap_or_default()
                    )?;
                }
                results.push(json!(it));
                measured.push(it);
            }
            Err(error) => {
                let mut result = json!(row);
                result["error"] = format!("{error:#}").into();
                results.push(result);
                eprintln!("{label} {error:#}");
            }
        }
    }
    if options.json {
        print_json(json!({
            "comparison": Value::from(results),
            "rounds": options.rounds,
            "threads": options.threads,
            "cpus": setting.cpus,
            "flags": options.flags,
            "preloaded": options.preload.is_some(),
            "crossing_ns": options.crossing.as_ref().map(|range| {
                [range.start, range.end].map(|end| u64::try_from(end.as_nanos()).ok())
            }),
        }))?;
    }
    if let Some(folder) = &options.plot {
        plot::write_all(folder, &measured)?;
    }
    let failures = rows.len() - measured.len();
    ensure!(failures == 0, "{failures} of {} rows failed", rows.len());
    Ok(())
}

fn measure(
    row: &Row,
    contenders: &[Contender; 2],
    setting: &Setting<'_>,
    options: &Options,
) -> Result<Measured> {
    let bar = report::progress_bar()?.with_message(label(row));
    bar.set_length((options.rounds as u64).saturating_mul(2));
    let placed = |run: &dyn Fn() -> Result<f64>| {
        placement::within(
            options.crossing.as_ref(),
            setting.cpus,
            setting.timeout,
            run,
        )
    };
    let time = |side: usize, iterations| {
        placed(&|| {
            let time = contenders[side].time(row, iterations, setting);
            time.context(["UCX", "Ferrux"][side])
        })
    };
    let iterations = match options.iterations {
        Some(count) => count as u64,
        None => {
            let trial = ((32 << 20) / row.size.max(1)).clamp(4, 1000) as u64;
            let messages = if row.test.is_ping_pong() { 2 } else { 1 } * setting.threads;
            let slower = time(0, trial)?.max(time(1, trial)?) * messages as f64;
            ((options.time.as_secs_f64() * 1e6 / slower) as u64).max(4)
        }
    };
    let plotted = options.plot.is_some();
    let work = Work {
        size: row.size,
        ping_pong: row.test.is_ping_pong(),
        iterations,
        cpus: setting.cpus,
    };
    // A bare loop is one pair of threads that pass messages in host memory.
    let has_bare =
        plotted && row.is_on_host() && row.test.operation().is_message() && setting.threads == 1;
    let (mut samples, mut bare) = ([Vec::new(), Vec::new()], Vec::new());
    for round in 0..options.rounds {
        // Taking turns to go first evens out what one run leaves behind for the next.
        for side in [round % 2, 1 - round % 2] {
            samples[side].push(time(side, iterations)?);
            bar.inc(1);
        }
        if has_bare {
            bare.push(placed(&|| match row.transport.as_str() {
                "tcp" => work.over_tcp(),
                _ => work.over_memory(),
            })?);
        }
    }
    let [ucx_us, ferrux_us] = samples.map(Summary::of);
    Ok(Measured {
        row: row.clone(),
        iterations,
        ucx_us,
        ferrux_us,
        ratio: ucx_us.median / ferrux_us.median,
        bare_us: has_bare.then(|| Summary::of(bare)),
        protocol: plotted
            .then(|| contender::protocol(row, setting))
            .transpose()?,
    })
}

fn label(row: &Row) -> String {
    let path = match row.memory.map(|memory| memory.0) {
        [MemoryType::Host, MemoryType::Host] => row.transport.clone(),
        [send, recv] if send == recv => format!("{} {send}", row.transport),
        [send, recv] => format!("{} {send},{recv}", row.transport),
    };
    format!("{path:16} {:12} {:>5}", row.test.name(), Size(row.size))
}

fn cell(times: Summary) -> String {
    let range = (times.max - times.min) / times.median * 100.0;
    format!("{:>11.4} {range:>5.0}%", times.median)
}

impl Options {
    fn rows(&self) -> Result<Vec<Row>> {
        let chosen = self.tests.is_some() || self.sizes.is_some() || self.transports.is_some();
        let default = (!chosen && self.memory.is_none()).then_some(Preset::Tag);
        let mut rows = Vec::new();
        if let Some(preset) = self.preset.or(default) {
            fn picks<T: PartialEq>(list: &Option<List<T>>, item: T) -> bool {
                list.as_ref().is_none_or(|list| list.contains(&item))
            }
            rows.extend(preset.rows().into_iter().filter(|row| {
                picks(&self.tests, row.test)
                    && picks(&self.sizes, row.size)
                    && picks(&self.transports, &row.transport)
            }));
            ensure!(
                !rows.is_empty(),
                "the preset has no such row; leave --preset out"
            );
        } else {
            for &transport in self.transports.as_deref().unwrap_or(&["shm"]) {
                for &test in self
                    .tests
                    .as_deref()
                    .unwrap_or(&[Test::TagLat, Test::TagBw])
                {
                    rows.extend(
                        self.sizes
                            .as_deref()
                            .unwrap_or(&[8])
                            .iter()
                            .map(|&size| Row {
                                transport: transport.into(),
                                memory: self.memory.unwrap_or([Memory(MemoryType::Host); 2]),
                                test,
                                size,
                                goal: None,
                            }),
                    );
                }
            }
        }
        for row in &rows {
            let name = row.test.name();
            ensure!(
                rows::is_shared(row.test),
                "compare takes the UCP tests of ucx_perftest, and {name} is not one"
            );
            let own = format!("compare -t {name} -s {} -T {}", row.size, self.threads);
            let words = own.split(' ').chain(self.flags.iter().map(String::as_str));
            TestArgs::try_parse_from(words)?.cases(true)?;
        }
        Ok(rows)
    }

    fn contenders(&self) -> Result<[Contender; 2]> {
        let path = std::env::var_os("PATH").unwrap_or_default();
        let mut on_path = std::env::split_paths(&path).map(|folder| folder.join("ucx_perftest"));
        let ucx = self
            .ucx_perftest
            .clone()
            .or_else(|| on_path.find(|file| file.is_file()));
        let ucx =
            ucx.context("ucx_perftest is not in PATH; install UCX, or give --ucx-perftest")?;
        let ucx = existing(ucx, "give --ucx-perftest the program's file")?;
        let ferrux = match &self.preload {
            None => Contender::Ferrux,
            Some(library) => {
                let library = library.clone().map_or_else(ferrux_tools::c_library, Ok)?;
                let library = existing(library, "give --preload Ferrux's libucp.so.0")?;
                Contender::Preloaded(ucx.clone(), library)
            }
        };
        Ok([Contender::Ucx(ucx), ferrux])
    }
}

fn existing(file: PathBuf, remedy: &str) -> Result<PathBuf> {
    ensure!(
        file.is_file(),
        "there is no file {}; {remedy}",
        file.display()
    );
    Ok(std::path::absolute(file)?)
}
