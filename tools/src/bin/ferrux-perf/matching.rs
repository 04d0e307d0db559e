//! What matching a tag costs as the queues grow.
//!
//! One worker sends to itself. Each step matches a random one of the queue's entries and replaces
//! it, so the depth stays the same and no order of search is favoured.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use clap::{Args, Parser};
use ferrux_tools::{print_json, say};
use serde_json::json;
use ucp::raw::Context;

use crate::args::TestArgs;
use crate::case::Operation;
use crate::control::Alarm;
use crate::meter::Summary;
use crate::port::ProtocolPort;
use crate::values::{self, List};

const MAX_DEPTH: usize = 10_000_000;
const ROUNDS: usize = 5;
/// Leaves out the upper half of the tag, as an MPI receive from any source does.
const ANY_SOURCE: u64 = u32::MAX as u64;

#[derive(Debug, Args)]
pub struct Options {
    /// The numbers of entries in the queue
    #[arg(long, value_name = "LIST", default_value = "10,100,1000,10000,100000")]
    #[arg(value_parser = values::positives)]
    depths: List<usize>,
    /// Matches in each of the five rounds whose median is printed
    #[arg(short = 'n', value_name = "COUNT", default_value = "100000", value_parser = values::positive)]
    iterations: usize,
    /// Print one JSON document
    #[arg(long)]
    json: bool,
}

pub fn run(options: &Options) -> Result<()> {
    ensure!(
        options.depths.iter().all(|&depth| depth <= MAX_DEPTH),
        "--depths takes at most {MAX_DEPTH}"
    );
    let mut settings = crate::settings()?;
    settings.set("TLS", "self");
    let context = Context::new(settings)?;
    if !options.json {
        say!("Nanoseconds for one send and its receive, of 8 bytes")?;
        say!(
            "{:>9} {:>10} {:>10} {:>12} {:>10}",
            "depth",
            "posted",
            "masked",
            "unexpected",
            "masked"
        )?;
    }
    let mut results = Vec::new();
    for &depth in &options.depths {
        let time = |unexpected, mask| {
            Queue::new(&context, depth as u64, unexpected, mask)?.time(options.iterations)
        };
        let (posted, posted_masked) = (time(false, u64::MAX)?, time(false, ANY_SOURCE)?);
        let (unexpected, unexpected_masked) = (time(true, u64::MAX)?, time(true, ANY_SOURCE)?);
        results.push(json!({
            "depth": depth,
            "posted_ns": posted,
            "posted_masked_ns": posted_masked,
            "unexpected_ns": unexpected,
            "unexpected_masked_ns": unexpected_masked,
        }));
        if !options.json {
            say!(
                "{depth:>9} {posted:>10.0} {posted_masked:>10.0} {unexpected:>12.0} {unexpected_masked:>10.0}"
            )?;
        }
    }
    if options.json {
        print_json(json!({ "matching": results }))?;
    }
    Ok(())
}

/// Posted receives, or unexpected messages, with the tags from 0 up to `depth`.
struct Queue {
    port: ProtocolPort,
    depth: u64,
    unexpected: bool,
    mask: u64,
}

impl Queue {
    fn new(context: &Arc<Context>, depth: u64, unexpected: bool, mask: u64) -> Result<Self> {
        let case = TestArgs::parse_from(["", "-s", "8"]).cases(true)?.remove(0);
        let mut port = ProtocolPort::new(context, &case, &Alarm::new(Duration::from_secs(30)))?;
        port.connect(&port.contact())?;
        let mut queue = Self {
            port,
            depth,
            unexpected,
            mask,
        };
        (0..depth).try_for_each(|tag| queue.add(tag))?;
        Ok(queue)
    }

    fn add(&mut self, tag: u64) -> Result<()> {
        if !self.unexpected {
            return self.port.tag_recv(tag, self.mask, 0);
        }
        self.port.send(Operation::Tag, tag, 0)?;
        self.port.wait(|port| Ok(port.tag_probe(tag, self.mask)))
    }

    fn take(&mut self, tag: u64) -> Result<()> {
        let before = self.port.tally.received;
        match self.unexpected {
            true => self.port.tag_recv(tag, self.mask, 0)?,
            false => self.port.send(Operation::Tag, tag, 0)?,
        }
        self.port.wait(|port| Ok(port.tally.received > before))?;
        let found = self.port.tally.last_tag;
        ensure!(found == tag, "wrong data: tag {found} matched, not {tag}");
        Ok(())
    }

    fn time(mut self, iterations: usize) -> Result<f64> {
        let (mut random, mut rounds) = (1_u64, Vec::new());
        for _ in 0..ROUNDS {
            let start = Instant::now();
            for _ in 0..iterations {
                random = random
                    .wrapping_mul(6_364_136_223_846_793_005)
                    .wrapping_add(1);
                let tag = ((random >> 32) * self.depth) >> 32;
                self.take(tag)?;
                self.add(tag)?;
            }
            rounds.push(start.elapsed().as_secs_f64() * 1e9 / iterations as f64);
        }
        Ok(Summary::of(rounds).median)
    }
}
