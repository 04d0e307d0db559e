//! Runs Ferrux under kills, stops and link cuts, and at scale. Any fault ends it with a panic.

mod conductor;
mod hosts;
mod member;
mod noise;
mod peer;
mod process;
mod scale;
mod system;
mod window;

use clap::Parser;

#[derive(Parser)]
#[command(about)]
enum Command {
    /// Processes exchange checked traffic while they are killed, stopped and restarted
    Storm(conductor::Plan),
    /// Processes on this host exchange messages all-to-all, in under 1 GiB of shared memory
    Ranks {
        #[arg(default_value_t = 128)]
        count: u32,
    },
    /// One worker accepts clients, and echoes on each endpoint
    Endpoints {
        #[arg(default_value_t = 5000)]
        count: usize,
    },
    /// Compares a pair's latency with and without idle endpoints beside it
    Idle {
        #[arg(default_value_t = 1000)]
        count: usize,
    },
    /// A sender runs far ahead of its receiver, which takes the last message first
    Flood {
        /// Messages of 3,222 bytes
        #[arg(default_value_t = 500_000)]
        count: u64,
    },
    #[command(hide = true)]
    Member { id: u32, seed: u64 },
    #[command(hide = true)]
    Rank { id: u32, count: u32 },
    #[command(hide = true)]
    Flooder { count: u64 },
}

fn main() {
    system::allow_all_descriptors();
    match Command::parse() {
        Command::Storm(plan) => conductor::run(plan),
        Command::Ranks { count } => scale::ranks(count),
        Command::Endpoints { count } => scale::endpoints(count),
        Command::Idle { count } => scale::idle(count),
        Command::Flood { count } => scale::flood(count),
        Command::Member { id, seed } => member::run(id, seed),
        Command::Rank { id, count } => scale::rank(id, count),
        Command::Flooder { count } => scale::flooder(count),
    }
}
