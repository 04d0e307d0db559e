//! `ferrux-info`: shows what Ferrux finds on this host, and what it would do. See `docs/tools.md`.

mod devices;
mod objects;
mod self_test;
mod settings;
mod system;

use std::process::ExitCode;

use anyhow::Result;
use clap::{ArgGroup, Parser};
use ferrux_tools::{print, print_json};
use serde_json::{Value, json};
use ucp::raw::Context;
use ucs::config::Settings;
use uct::MemoryType;

use crate::objects::Placement;

/// Shows Ferrux's transports, settings and protocols. Takes ucx_info's flags.
#[derive(Debug, Parser)]
#[command(
    name = "ferrux-info",
    arg_required_else_help = true,
    args_override_self = true
)]
#[command(group(ArgGroup::new("report").required(true).multiple(true)))]
#[command(after_help = "Examples:
  ferrux-info -d                 The transports, and why any is unavailable
  ferrux-info -f -F rndv         The rendezvous settings, with their help
  ferrux-info -e -P intra        The protocols towards another process on this host
  ferrux-info --self-test -t dc  Whether dc_mlx5 works on this host's cards")]
struct Cli {
    /// Show the version
    #[arg(short = 'v', long, group = "report")]
    version: bool,
    /// Show how this program was built
    #[arg(short = 'b', group = "report")]
    build: bool,
    /// Show the system
    #[arg(short = 's', group = "report")]
    system: bool,
    /// Show each transport's devices and costs, or why it is unavailable
    #[arg(short = 'd', group = "report")]
    devices: bool,
    /// Show only this transport, and fail if it is unavailable
    #[arg(short = 't', value_name = "NAME", group = "report")]
    transport: Option<String>,
    /// Show the settings in force
    #[arg(short = 'c', group = "report")]
    config: bool,
    /// Show the settings with their help
    #[arg(short = 'f', group = "report")]
    help_text: bool,
    /// Show only the settings whose name contains this
    #[arg(short = 'F', value_name = "TEXT", group = "report")]
    filter: Option<String>,
    /// Comment out the settings that nothing sets
    #[arg(short = 'C', group = "report")]
    comment_defaults: bool,
    /// Show the settings as a file for UCX_CONFIG_FILE
    #[arg(long, group = "report", conflicts_with = "json")]
    toml: bool,
    /// Show a context
    #[arg(short = 'p', group = "report")]
    context: bool,
    /// Show a worker
    #[arg(short = 'w', group = "report")]
    worker: bool,
    /// Show an endpoint: its protocols by size, and why faster lanes were refused
    #[arg(short = 'e', group = "report")]
    endpoint: bool,
    /// Where that endpoint's peer is
    #[arg(
        short = 'P',
        value_name = "PLACE",
        default_value = "self",
        ignore_case = true
    )]
    placement: Placement,
    /// Allocate this much memory, of this type, and show it
    #[arg(short = 'm', value_name = "SIZE[,TYPE]", group = "report")]
    #[arg(value_parser = objects::allocation)]
    allocation: Option<(usize, MemoryType)>,
    /// Run the conformance checks on every device, or those of -t, and print a report to send us
    #[arg(long, group = "report")]
    self_test: bool,
    /// Be the process of one of those checks
    #[arg(long, hide = true, group = "report", num_args = 3)]
    check: Vec<String>,
    /// Accepted: every context has all features (a, r, t, s, m, w, e)
    #[arg(short = 'u', value_name = "FEATURES", value_parser = features)]
    _features: Option<String>,
    /// Ignore the environment and the settings files
    #[arg(long)]
    defaults: bool,
    /// Print one JSON document
    #[arg(long)]
    json: bool,
    // Ferrux has no hidden settings, and needs no estimate of the number of endpoints.
    #[arg(short = 'a', hide = true)]
    _hidden_settings: bool,
    #[arg(short = 'n', short_alias = 'N', hide = true)]
    _endpoints: Option<u64>,
}

fn features(letters: &str) -> Result<String, String> {
    let unknown = |letter: &char| !"artsmwe".contains(letter.to_ascii_lowercase());
    match letters.trim().chars().find(unknown) {
        Some(letter) => Err(format!(
            "there is no feature {letter:?}; expected some of artsmwe"
        )),
        None => Ok(letters.into()),
    }
}

/// One part of the output, in both of its forms.
struct Section {
    text: String,
    json: Value,
}

impl Section {
    /// A title over one line for each field. JSON has the names in snake case.
    fn fields(title: &str, fields: Vec<(&str, Value)>) -> Self {
        fn plain(value: &Value) -> String {
            match value {
                Value::String(text) => text.clone(),
                Value::Array(items) if items.is_empty() => "none".into(),
                Value::Array(items) => Vec::from_iter(items.iter().map(plain)).join(", "),
                other => other.to_string(),
            }
        }
        let (mut text, mut json) = (format!("{title}\n"), json!({}));
        for (name, value) in fields {
            text += &format!("  {:22} {}\n", format!("{name}:"), plain(&value));
            json[name.to_lowercase().replace([' ', '-'], "_")] = value;
        }
        Self { text, json }
    }
}

fn main() -> ExitCode {
    ferrux_tools::exit("ferrux-info", run(&Cli::parse()))
}

fn run(cli: &Cli) -> Result<()> {
    let load = || match cli.defaults {
        true => Ok(Settings::defaults()),
        false => Settings::load(None, None),
    };
    if let [transport, device, check] = &cli.check[..] {
        return self_test::run_check(load()?, transport, device, check);
    }
    if cli.self_test {
        return self_test::run(&load()?, cli);
    }
    let mut sections = Vec::new();
    if cli.version || cli.build {
        sections.push(("build", system::build(cli.build)));
    }
    if cli.system {
        sections.push(("system", system::system()));
    }
    if cli.config || cli.help_text || cli.filter.is_some() || cli.comment_defaults || cli.toml {
        sections.push(("settings", settings::list(&load()?, cli)?));
    }
    let devices = cli.devices || cli.transport.is_some();
    if devices || cli.context || cli.worker || cli.endpoint || cli.allocation.is_some() {
        let context = Context::new(load()?)?;
        if devices {
            sections.push((
                "transports",
                devices::list(&context, cli.transport.as_deref())?,
            ));
        }
        if cli.context {
            sections.push(("context", objects::context(&context)));
        }
        if cli.worker {
            sections.push(("worker", objects::worker(&context)?));
        }
        if cli.endpoint {
            sections.push(("endpoint", objects::endpoint(&context, cli.placement)?));
        }
        if let Some((len, memory)) = cli.allocation {
            sections.push(("memory", objects::memory(&context, len, memory)?));
        }
    }

    let sections = sections.into_iter();
    if cli.json {
        print_json(
            sections
                .map(|(name, section)| (name, section.json))
                .collect(),
        )
    } else {
        print(&Vec::from_iter(sections.map(|(_, section)| section.text)).join("\n"))
    }
}
