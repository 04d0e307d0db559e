//! The command line, and the cases that it asks for.

use std::net::IpAddr;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result};
use clap::{Args, Parser, Subcommand, ValueEnum};
use uct::MemoryType;

use crate::case::{Case, Layer, Layout, Length, Memory, Side, Test};
use crate::gpu::{Gpu, GpuArgs};
use crate::values::{self, List};
use crate::{calibrate, compare, matching, startup};

const DEFAULT_ITERATIONS: u64 = 1_000_000;
const SWEEP_STEP_TIME: Duration = Duration::from_millis(100);

/// Measures Ferrux between two processes. Takes ucx_perftest's command line.
///
/// Without a server's address it waits for one client, and runs what the client asks for.
#[derive(Debug, Parser)]
#[command(name = "ferrux-perf", version, disable_version_flag = true)]
#[command(args_override_self = true, args_conflicts_with_subcommands = true)]
#[command(disable_help_subcommand = true, after_help = examples_and_tests())]
pub struct Cli {
    #[command(subcommand)]
    pub command: Option<Command>,
    /// Print the version
    #[arg(long, action = clap::ArgAction::Version)]
    version: (),
    #[command(flatten)]
    pub peer: PeerArgs,
    #[command(flatten)]
    pub test: TestArgs,
    /// Run each line of this file: a name, then flags. Several files multiply
    #[arg(short = 'b', value_name = "FILE")]
    pub batch: Vec<PathBuf>,
    #[command(flatten)]
    pub output: OutputArgs,
}

#[derive(Debug, Subcommand)]
pub enum Command {
    /// Measure this host's costs, and write them as a settings file
    Calibrate(calibrate::Options),
    /// Run an installed ucx_perftest and Ferrux by turns, and print the ratios
    Compare(Box<compare::Options>),
    /// Measure tag matching as the queues grow
    Matching(matching::Options),
    /// For bench/compare.py
    #[command(hide = true)]
    Placed(compare::placement::Options),
    /// Measure the time and memory that a context and a worker take to start
    Startup(startup::Options),
}

#[derive(Debug, Args)]
#[command(next_help_heading = "The peer")]
pub struct PeerArgs {
    /// The server's host name or address
    #[arg(conflicts_with_all = ["local", "loopback"])]
    pub server: Option<String>,
    /// Start a peer on this host; only the loopback network is used
    #[arg(long, conflicts_with = "loopback")]
    pub local: bool,
    /// Have no peer: talk to an endpoint in this process
    #[arg(short = 'l')]
    pub loopback: bool,
    /// The server's TCP port; with 0 the server picks one
    #[arg(short = 'p', default_value_t = 13337)]
    pub port: u16,
    /// Use IPv6 to reach the server
    #[arg(short = '6')]
    pub ipv6: bool,
    /// As the server, listen on this address alone
    #[arg(long, value_name = "IP")]
    pub bind: Option<IpAddr>,
    /// Run on these CPUs, one a thread; with --local the peer gets the second half
    #[arg(short = 'c', value_name = "LIST", value_parser = values::cpus)]
    pub cpus: Option<List<usize>>,
    /// Give up on a peer that is silent for this long
    #[arg(long, value_name = "TIME", default_value = "30", value_parser = values::duration)]
    pub timeout: Duration,
    /// Be the peer of --local, whose socket is standard input
    #[arg(long, hide = true)]
    pub local_peer: bool,
}

#[derive(Debug, Args)]
#[command(next_help_heading = "Output")]
pub struct OutputArgs {
    /// Print only final figures
    #[arg(short = 'f')]
    pub final_only: bool,
    /// Print CSV
    #[arg(short = 'v', conflicts_with = "json")]
    pub csv: bool,
    /// Print one JSON document
    #[arg(long)]
    pub json: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
enum Threading {
    Single,
    Serialized,
    Multi,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
enum Waiting {
    Poll,
    Sleep,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
#[value(rename_all = "snake_case")]
enum Receiving {
    Recv,
    RecvData,
}

/// The flags that a line of a batch file may hold too.
#[derive(Debug, Parser)]
#[command(next_help_heading = "The test", about = None, long_about = None)]
#[command(args_override_self = true)]
pub struct TestArgs {
    /// The test, from the list below [default with --local or --sweep: tag_lat]
    #[arg(short = 't', value_parser = values::test)]
    test: Option<Test>,
    /// The message's size, or those of its pieces: 4k, or 16,48,1k:8
    #[arg(short = 's', value_name = "SIZE", default_value = "8", value_parser = values::pieces)]
    pieces: List<usize>,
    /// Repeat for each size: 8,4k or 8..1M, which doubles [default: 8..4M]
    #[arg(long, value_name = "SIZES", num_args = 0..=1, default_missing_value = "8..4M")]
    #[arg(value_parser = values::sizes)]
    pub sweep: Option<List<usize>>,
    /// Iterations; 0 is no end [default: 1000000, or --time 0.1 in a sweep]
    #[arg(short = 'n', value_name = "COUNT", value_parser = values::count)]
    #[arg(overrides_with = "time")]
    iterations: Option<usize>,
    /// Pick the iterations so that the test takes about this long
    #[arg(long, value_parser = values::duration)]
    time: Option<Duration>,
    /// Warm-up iterations, cut short after 0.1 s
    #[arg(short = 'w', value_name = "COUNT", default_value = "10000", value_parser = values::count)]
    warm_up: usize,
    /// The most operations outstanding; 0 is the test's default
    #[arg(short = 'O', value_name = "COUNT", default_value = "0", value_parser = values::count)]
    window: usize,
    /// Memory for sending[,receiving]: host, cuda, cuda-managed, musa, supa or rocm
    #[arg(short = 'm', value_name = "TYPE", value_parser = values::memories)]
    memory: Option<[Memory; 2]>,
    /// Take host buffers from the heap, as most programs do, and not from the library
    #[arg(long)]
    heap: bool,
    /// Check every byte of every message, and not just those of the last
    #[arg(long, short = 'V')]
    verify: bool,
    /// The percentile of the latency to print
    #[arg(short = 'R', value_name = "RANK", default_value_t = 50.0)]
    percentile: f64,
    /// Layout for sending[,receiving]: contig or iov. For a transport: short, bcopy or zcopy
    #[arg(short = 'D', value_name = "LAYOUT", value_parser = values::layouts)]
    layout: Option<[Layout; 2]>,
    /// The distance between scattered pieces [default: none; for lists, twice a piece]
    #[arg(short = 'i', value_name = "SIZE", value_parser = values::size)]
    stride: Option<usize>,
    /// Threads, each with its own worker. A list, such as 1,2,4, shows the scaling
    #[arg(short = 'T', value_name = "COUNT", default_value = "1", value_parser = values::positives)]
    pub threads: List<usize>,
    /// The workers' thread mode: single, serialized, or multi, which locks on every call
    #[arg(short = 'M', value_name = "MODE", value_parser = values::choice::<Threading>)]
    threading: Option<Threading>,
    /// How to wait: poll or sleep
    #[arg(short = 'E', value_name = "MODE", value_parser = values::choice::<Waiting>)]
    waiting: Option<Waiting>,
    /// Receive with a wildcard tag
    #[arg(short = 'C')]
    wildcard: bool,
    /// Probe before each receive, so that every message is unexpected
    #[arg(short = 'U')]
    unexpected: bool,
    /// How to read a stream: recv, or recv_data, which makes no copy
    #[arg(short = 'r', value_name = "MODE", value_parser = values::choice::<Receiving>)]
    receiving: Option<Receiving>,
    /// The size of an active message's header
    #[arg(short = 'H', value_name = "SIZE", default_value = "0", value_parser = values::size)]
    header: usize,
    /// Copy each active message into the receive buffer
    #[arg(short = 'y')]
    copy_active: bool,
    /// Tell the library the buffers' memory type, so that it need not look
    #[arg(short = 'z')]
    known_memory: bool,
    /// Follow each put with a notice to its target, which then need not poll its memory
    #[arg(long = "write_with_imm")]
    notify: bool,
    /// The transport, for a transport-level test
    #[arg(short = 'x', value_name = "NAME")]
    transport: Option<String>,
    /// Its device
    #[arg(short = 'd', value_name = "NAME")]
    device: Option<String>,
    /// Accepted: workers can always sleep
    #[arg(short = 'I')]
    _wake_up: bool,
    /// Accepted: endpoints always handle errors
    #[arg(short = 'e')]
    _error_handling: bool,
    // These tune parts of UCX, or of its output, that Ferrux has no counterpart of.
    #[arg(short = 'A', hide = true)]
    _async_mode: Option<String>,
    #[arg(short = 'W', hide = true)]
    _flow_window: Option<u32>,
    #[arg(short = 'B', short_aliases = ['N', 'X', 'q'], hide = true)]
    _other: bool,
    #[command(flatten)]
    gpu: GpuArgs,
}

impl TestArgs {
    pub fn gpu(&self) -> Result<Option<Gpu>> {
        self.gpu.choice(self.memory)
    }

    /// One checked case for each size and number of threads.
    pub fn cases(&self, local: bool) -> Result<Vec<Case>> {
        let default = (local || self.sweep.is_some()).then_some(Test::TagLat);
        let test = self.test.or(default);
        let test = test.context("name a test, such as `-t tag_lat`; --help lists them")?;
        let shapes = match &self.sweep {
            Some(sizes) => Vec::from_iter(sizes.iter().map(|&size| vec![size; self.pieces.len()])),
            None => vec![self.pieces.to_vec()],
        };
        let mut cases = Vec::new();
        for pieces in shapes {
            for &threads in &self.threads {
                let case = self.case(test, pieces.clone(), threads, self.gpu()?);
                case.check()?;
                cases.push(case);
            }
        }
        Ok(cases)
    }

    fn case(&self, test: Test, pieces: Vec<usize>, threads: usize, gpu: Option<Gpu>) -> Case {
        let list = test.operation().is_list();
        let layouts = match (self.layout, test.layer()) {
            (Some(layouts), _) if !list => layouts,
            (_, Layer::Uct) => [Layout::Short; 2],
            _ if list => [Layout::Iov; 2],
            _ => [Layout::Contig; 2],
        };
        let usual = (gpu.as_ref()).map_or(Memory(MemoryType::Host), |gpu| gpu.memory);
        let memories = self.memory.unwrap_or([usual; 2]);
        let side = |index: usize| Side {
            memory: memories[index],
            layout: layouts[index],
        };
        let longest = pieces.iter().copied().fold(0, usize::max);
        let apart = if list { longest.saturating_mul(2) } else { 0 };
        let name = |name: &String| name.trim().to_lowercase();
        Case {
            test,
            pieces,
            stride: self.stride.unwrap_or(apart),
            send: side(0),
            recv: side(1),
            length: match (self.iterations, self.time) {
                (Some(0), _) => Length::Iterations(u64::MAX),
                (Some(count), _) => Length::Iterations(count as u64),
                (None, Some(time)) => Length::About(time),
                (None, None) if self.sweep.is_some() => Length::About(SWEEP_STEP_TIME),
                (None, None) => Length::Iterations(DEFAULT_ITERATIONS),
            },
            warm_up: self.warm_up as u64,
            window: match self.window {
                0 => test.window(),
                window => window as u64,
            },
            percentile: self.percentile,
            threads,
            header: self.header,
            transport: self.transport.as_ref().map(name),
            device: self.device.as_ref().map(|device| device.trim().into()),
            locked: self.threading == Some(Threading::Multi),
            sleep: self.waiting == Some(Waiting::Sleep),
            wildcard: self.wildcard,
            unexpected: self.unexpected,
            take_stream: self.receiving == Some(Receiving::RecvData),
            copy_active: self.copy_active || self.verify,
            known_memory: self.known_memory,
            heap: self.heap,
            verify: self.verify,
            notify: self.notify,
            gpu,
        }
    }
}

fn examples_and_tests() -> String {
    let mut text = String::from("Tests:\n");
    for test in Test::value_variants()
        .iter()
        .filter_map(Test::to_possible_value)
    {
        let help = test.get_help().cloned().unwrap_or_default();
        text += &format!("  {:14}{help}\n", test.get_name());
    }
    text + "\nExamples:
  ferrux-perf --local --sweep             Latency and protocol at each size, on this host
  ferrux-perf                             A server, and on another host its client:
  ferrux-perf HOST -t tag_bw -s 1M -n 1000
  ferrux-perf compare -t tag_lat -s 8,4k  Side by side with UCX"
}
