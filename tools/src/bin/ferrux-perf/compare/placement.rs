//! Runs that all see the CPUs at one distance, in a virtual machine whose host moves them about.

use std::io::{self, Write};
use std::ops::Range;
use std::process::Command;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use clap::Args;
use ucs::config::{Time, Value};

use crate::{bare, peer};

/// The times that a cache line may take from the client's CPU to the server's.
pub type Crossing = Range<Duration>;

/// `..80ns`, `120ns..` or `120ns..200ns`.
pub fn parse(text: &str) -> Result<Crossing, &'static str> {
    let end = |text: &str, open| match text.trim() {
        "" => Some(open),
        text => Time::parse(text)?.duration(),
    };
    (text.split_once(".."))
        .and_then(|(least, most)| Some(end(least, Duration::ZERO)?..end(most, Duration::MAX)?))
        .filter(|range| !range.is_empty())
        .ok_or("expected a range of times, such as ..80ns or 120ns..200ns")
}

#[derive(Debug, Args)]
pub struct Options {
    #[arg(value_parser = parse)]
    crossing: Crossing,
    #[arg(last = true, required = true)]
    command: Vec<String>,
}

/// Passes on the output of one run of a command, made with the first two CPUs at that distance.
pub fn run(Options { crossing, command }: &Options) -> Result<()> {
    let cpus = Vec::from_iter(peer::allowed_cpus()?.into_iter().take(2));
    let output = within(Some(crossing), &cpus, Duration::from_secs(60), || {
        let output = Command::new(&command[0]).args(&command[1..]).output();
        output.with_context(|| format!("cannot run {}", command[0]))
    })?;
    io::stdout().write_all(&output.stdout)?;
    io::stderr().write_all(&output.stderr)?;
    ensure!(
        output.status.success(),
        "{} failed ({})",
        command[0],
        output.status
    );
    Ok(())
}

/// Repeats `run` until the crossing is as wanted both before and after it.
pub fn within<T>(
    wanted: Option<&Crossing>,
    cpus: &[usize],
    timeout: Duration,
    run: impl Fn() -> Result<T>,
) -> Result<T> {
    let Some(wanted) = wanted else { return run() };
    let deadline = Instant::now() + timeout;
    loop {
        let attempt = awake(cpus, || {
            let before = bare::crossing(cpus)?;
            if !wanted.contains(&before) {
                return anyhow::Ok(Err(before));
            }
            let (result, after) = (run()?, bare::crossing(cpus)?);
            Ok(wanted.contains(&after).then_some(result).ok_or(after))
        })?;
        match attempt {
            Ok(result) => return Ok(result),
            Err(found) => ensure!(
                Instant::now() < deadline,
                "a cache line takes {found:?} between the CPUs; widen --crossing, or pick others with -c"
            ),
        }
        // A host places a CPU anew when it has been idle.
        thread::sleep(Duration::from_millis(20));
    }
}

/// Keeps the CPUs from going idle, with threads that give way to anything else.
fn awake<T>(cpus: &[usize], work: impl FnOnce() -> T) -> T {
    let done = &AtomicBool::new(false);
    thread::scope(|scope| {
        for &cpu in cpus {
            scope.spawn(move || {
                // The work reports a CPU that it cannot have.
                if peer::pin(&[cpu]).is_ok() && rustix::process::nice(19).is_ok() {
                    while !done.load(Relaxed) {
                        thread::yield_now();
                    }
                }
            });
        }
        let result = work();
        done.store(true, Relaxed);
        result
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn either_end_of_a_range_may_be_open() {
        let ns = Duration::from_nanos;
        assert_eq!(parse("..80ns"), Ok(ns(0)..ns(80)));
        assert_eq!(parse(" 120NS .. "), Ok(ns(120)..Duration::MAX));
        for text in ["80ns", "2us..1us", "near..far"] {
            assert!(parse(text).is_err(), "{text}");
        }
    }
}
