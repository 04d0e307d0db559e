//! Batch files: named variations of the command line.

use std::ffi::OsString;
use std::fs::File;
use std::io::Read;
use std::path::Path;

use anyhow::{Context, Result, anyhow, ensure};
use clap::Parser;

use crate::args::{Cli, TestArgs};
use crate::case::Case;

const MAX_FILE: u64 = 1 << 20;
const MAX_LINES: usize = 10_000;

/// Everything that a client runs.
pub struct Plan {
    /// Each case, after the name of its line in each batch file.
    pub cases: Vec<(Vec<String>, Case)>,
    /// Whether the sizes or the numbers of threads are swept.
    pub sweeps: bool,
}

/// A choice of one line from each file.
#[derive(Clone, Default)]
struct Variation {
    names: Vec<String>,
    flags: Vec<String>,
}

pub fn plan(cli: &Cli) -> Result<Plan> {
    let mut variations = vec![Variation::default()];
    for path in &cli.batch {
        let lines = read(path).with_context(|| format!("batch file {}", path.display()))?;
        ensure!(
            variations.len() * lines.len() <= MAX_LINES,
            "batch files may make at most {MAX_LINES} tests"
        );
        let joined = variations.iter().flat_map(|outer| {
            lines.iter().map(|line| Variation {
                names: [&outer.names[..], &line.names].concat(),
                flags: [&outer.flags[..], &line.flags].concat(),
            })
        });
        variations = joined.collect();
    }

    let (mut cases, mut sweeps) = (Vec::new(), false);
    for Variation { names, flags } in variations {
        // Later flags override earlier ones.
        let words = std::env::args_os().chain(flags.into_iter().map(OsString::from));
        let test = Cli::try_parse_from(words)?.test;
        let mut found = test.cases(cli.peer.local);
        if !names.is_empty() {
            found = found.with_context(|| format!("batch test {}", names.join("/")));
        }
        cases.extend(found?.into_iter().map(|case| (names.clone(), case)));
        sweeps |= test.sweep.is_some() || test.threads.len() > 1;
    }
    Ok(Plan { cases, sweeps })
}

fn read(path: &Path) -> Result<Vec<Variation>> {
    let mut text = String::new();
    let len = File::open(path)?
        .take(MAX_FILE + 1)
        .read_to_string(&mut text)?;
    ensure!(len as u64 <= MAX_FILE, "it is longer than 1 MiB");

    let mut lines = Vec::new();
    for (number, line) in (1..).zip(text.trim_start_matches('\u{feff}').lines()) {
        let words = line.split_whitespace();
        let mut names = Vec::from_iter(
            words
                .take_while(|it| !it.starts_with('#'))
                .map(String::from),
        );
        if names.is_empty() {
            continue;
        }
        // The name stands where a program's would.
        TestArgs::try_parse_from(&names).map_err(|error| {
            let text = error.to_string();
            let cause = text.lines().next().unwrap_or_default();
            anyhow!("line {number}: {}", cause.trim_start_matches("error: "))
        })?;
        let flags = names.split_off(1);
        lines.push(Variation { names, flags });
    }
    ensure!(
        !lines.is_empty(),
        "it has no tests; each line is a name and flags, such as `small -t tag_lat -s 8`"
    );
    Ok(lines)
}
