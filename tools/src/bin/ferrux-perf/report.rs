//! What a client prints: a table, CSV or JSON, and a progress bar on a terminal.

use anyhow::Result;
use ferrux_tools::{print_json, say};
use indicatif::{ProgressBar, ProgressStyle};
use serde_json::{Value, json};
use ucs::config::Size;

use crate::args::{Cli, OutputArgs};
use crate::batch::Plan;
use crate::case::Case;
use crate::meter::{Figures, Observer};
use crate::session::Outcome;

/// Draws on standard error, and only if that is a terminal.
pub fn progress_bar() -> Result<ProgressBar> {
    let style = ProgressStyle::with_template("{msg} [{wide_bar}] {percent:>3}%")?;
    Ok(ProgressBar::no_length().with_style(style.progress_chars("=> ")))
}

/// A table or CSV, one line at a time.
pub struct Report<'a> {
    output: &'a OutputArgs,
    sweeps: bool,
    name_width: usize,
    results: Vec<Value>,
    /// The rate of one thread, by the first of the rows that differ only in their threads.
    unit_rate: Option<(String, f64)>,
}

/// One case while it runs.
pub struct Running<'a> {
    report: &'a Report<'a>,
    names: &'a [String],
    case: &'a Case,
    bar: ProgressBar,
}

impl<'a> Report<'a> {
    pub fn start(cli: &'a Cli, plan: &Plan) -> Result<Self> {
        let widths = plan
            .cases
            .iter()
            .map(|(names, case)| title(names, case).chars().count());
        let report = Self {
            output: &cli.output,
            sweeps: plan.sweeps,
            name_width: widths.fold(4, usize::max),
            results: Vec::new(),
            unit_rate: None,
        };
        let rank = plan.cases.first().map_or(50.0, |(_, case)| case.percentile);
        if cli.output.csv {
            let files = cli
                .batch
                .iter()
                .map(|path| path.file_name().unwrap_or_default());
            let files =
                String::from_iter(files.map(|name| csv_text(&name.to_string_lossy()) + ","));
            let sweep = if plan.sweeps {
                ",size,threads,protocol,transport"
            } else {
                ""
            };
            say!(
                "{files}iterations,{rank:.1}_percentile_lat,avg_lat,overall_lat,\
                 avg_bw,overall_bw,avg_mr,overall_mr{sweep}"
            )?;
        } else if !cli.output.json {
            let (width, rank) = (report.name_width, format!("{rank}% us"));
            say!(
                "{:width$} {:>7} {:>11} {rank:>10} {:>10} {:>11} {:>12}  protocol",
                "test",
                "size",
                "iterations",
                "mean us",
                "MiB/s",
                "messages/s"
            )?;
        }
        Ok(report)
    }

    pub fn running<'b>(&'b self, names: &'b [String], case: &'b Case) -> Result<Running<'b>> {
        let label = format!("{} {}", title(names, case), Size(case.size()));
        let bar = progress_bar()?.with_message(label);
        Ok(Running {
            report: self,
            names,
            case,
            bar,
        })
    }

    pub fn add(&mut self, names: &[String], case: &Case, outcome: &Outcome) -> Result<()> {
        let Outcome {
            figures,
            protocol,
            transport,
        } = outcome;
        let scaling = self.scaling(names, case, figures);
        if self.output.json {
            self.results.push(json!({
                "names": names,
                "test": case.test,
                "size": case.size(),
                "pieces": case.pieces.len(),
                "send": case.send,
                "recv": case.recv,
                "window": case.window,
                "threads": case.threads,
                "scaling": scaling,
                "verified": case.verify,
                "protocol": protocol,
                "transport": transport,
                "iterations": figures.iterations,
                "percentile": case.percentile,
                "percentile_latency_us": figures.percentile_latency_us,
                "latency_us": figures.overall.latency_us,
                "mib_per_second": figures.overall.mib_per_second,
                "messages_per_second": figures.overall.messages_per_second,
            }));
            return Ok(());
        }
        let mut tail = String::new();
        if !self.output.csv {
            tail = format!("  {protocol} over {transport}");
            if case.threads > 1 {
                tail += &format!(", {} threads", case.threads);
            }
            tail.extend(scaling.map(|share| format!(", {:.0}% of linear", share * 100.0)));
        } else if self.sweeps {
            tail = format!(
                ",{},{},{},{transport}",
                case.size(),
                case.threads,
                csv_text(protocol)
            );
        }
        say!("{}{tail}", self.row(names, case, figures, false))
    }

    pub fn finish(self) -> Result<()> {
        if self.output.json {
            print_json(json!({ "results": self.results }))?;
        }
        Ok(())
    }

    /// The share of linear scaling that a row reaches, if it follows one with other threads.
    fn scaling(&mut self, names: &[String], case: &Case, figures: &Figures) -> Option<f64> {
        let series = format!("{} {}", title(names, case), case.size());
        let rate = figures.overall.messages_per_second / case.threads as f64;
        match &self.unit_rate {
            Some((first, unit)) if *first == series && case.threads > 1 => Some(rate / unit),
            _ => {
                self.unit_rate = Some((series, rate));
                None
            }
        }
    }

    fn row(&self, names: &[String], case: &Case, figures: &Figures, interim: bool) -> String {
        let Figures {
            iterations,
            percentile_latency_us: percentile,
            recent,
            overall,
        } = figures;
        if self.output.csv {
            let names = String::from_iter(names.iter().map(|name| csv_text(name) + ","));
            return format!(
                "{names}{iterations},{percentile:.3},{:.3},{:.3},{:.2},{:.2},{:.0},{:.0}",
                recent.latency_us,
                overall.latency_us,
                recent.mib_per_second,
                overall.mib_per_second,
                recent.messages_per_second,
                overall.messages_per_second,
            );
        }
        let (name, speed) = match interim {
            true => ("...".into(), recent),
            false => (title(names, case), overall),
        };
        format!(
            "{name:width$} {:>7} {iterations:>11} {percentile:>10.3} {:>10.3} {:>11.2} {:>12.0}",
            Size(case.size()),
            speed.latency_us,
            speed.mib_per_second,
            speed.messages_per_second,
            width = self.name_width,
        )
    }
}

impl Observer for Running<'_> {
    fn advance(&self, done: u64, total: u64, figures: Option<Figures>) -> Result<()> {
        self.bar.set_length(total);
        self.bar.set_position(done);
        let Report { output, sweeps, .. } = self.report;
        match figures {
            Some(figures) if !(output.final_only || output.json || *sweeps) => {
                let row = self.report.row(self.names, self.case, &figures, true);
                self.bar.suspend(|| say!("{row}"))
            }
            _ => Ok(()),
        }
    }
}

fn title(names: &[String], case: &Case) -> String {
    match names {
        [] => case.test.name().into(),
        _ => names.join("/"),
    }
}

/// Keeps a name in one cell, and keeps a spreadsheet from taking it for a formula.
fn csv_text(text: &str) -> String {
    let guard = if text.starts_with(['=', '+', '-', '@', '\t', '\r']) {
        "'"
    } else {
        ""
    };
    match text.contains([',', '"', '\n', '\r']) {
        true => format!("\"{guard}{}\"", text.replace('"', "\"\"")),
        false => format!("{guard}{text}"),
    }
}
