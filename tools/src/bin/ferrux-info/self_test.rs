//! The conformance checks on this host's devices. Each runs in a process of its own, so that a
//! crash or a hang is one line of the report.

use std::io::Read;
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};
use std::sync::mpsc;
use std::time::Duration;
use std::{env, fs, io, thread};

use anyhow::{Context as _, Result, ensure};
use conformance::harness::{Subject, allocations::Counting, repeat_command_line};
use conformance::{Check, checks_for};
use ferrux_tools::{print, print_json, say};
use rustix::process::{Pid, Signal, kill_process_group};
use serde_json::{Value, json};
use ucp::raw::Context;
use ucs::config::Settings;
use uct::Component;
use uct::registry::COMPONENTS;

use crate::{Cli, system};

#[global_allocator]
static ALLOCATOR: Counting = Counting;

/// Longer than the checks' own patience, so that they can say what they were waiting for.
const LIMIT: Duration = Duration::from_secs(150);

pub fn run(settings: &Settings, cli: &Cli) -> Result<()> {
    let context = Context::new(settings.clone())?;
    let transports = match &cli.transport {
        Some(name) => ferrux_tools::transports(&context, name)?,
        None => context.transports().iter().collect(),
    };
    let (build, host) = (system::build(true), system::system());
    let show = |text: String| if cli.json { Ok(()) } else { print(&text) };
    show(format!("{}\n{}\n", build.text, host.text))?;

    let mut reports = Vec::new();
    for component in transports.iter().map(|it| it.component) {
        let name = component.name;
        // Not through the context, which leaves out what UCX_TLS does not name.
        match devices(component, settings) {
            Err(why) => {
                show(format!("{name}: unavailable: {why}\n"))?;
                reports.push(json!({ "transport": name, "reason": why.to_string() }));
            }
            Ok(devices) => {
                for device in devices {
                    let report = test_device(name, settings, &device, cli.defaults)?;
                    show(describe(&report))?;
                    reports.push(report);
                }
            }
        }
    }

    let total = |result| reports.iter().map(|it| count(it, result)).sum::<usize>();
    let [passed, failed, skipped] = ["passed", "failed", "skipped"].map(total);
    match cli.json {
        true => {
            print_json(json!({ "build": build.json, "system": host.json, "self_test": reports }))?
        }
        false => say!("\n{passed} passed, {failed} failed, {skipped} skipped")?,
    }
    ensure!(failed == 0, "{failed} checks failed");
    ensure!(
        passed > 0,
        "no device could be tested; `ferrux-info -d` lists them"
    );
    Ok(())
}

fn devices(component: &Component, settings: &Settings) -> ucs::Result<Vec<String>> {
    let domain = (component.open)(settings)?;
    let siblings = domain.siblings().into_iter().flat_map(|it| it.devices());
    Ok(domain.devices().into_iter().chain(siblings).collect())
}

fn test_device(
    name: &'static str,
    settings: &Settings,
    device: &str,
    defaults: bool,
) -> Result<Value> {
    let mut report = json!({ "transport": name, "device": device });
    // What a card's maker would ask for first.
    let card = device.split(':').next().unwrap_or(device);
    for fact in ["hca_type", "board_id", "fw_ver"] {
        if let Ok(text) = fs::read_to_string(format!("/sys/class/infiniband/{card}/{fact}")) {
            report[fact] = text.trim().into();
        }
    }
    let outcome = |name: &str, result: &str, detail: &str| json!({ "name": name, "result": result, "detail": detail });
    let checks = match Subject::found(name, settings.clone(), device) {
        Ok(subject) => checks_for(&subject),
        Err(why) => {
            report["checks"] = json!([outcome("it_opens", "failed", &why.to_string())]);
            return Ok(report);
        }
    };
    let mut outcomes = Vec::new();
    for Check {
        group, name: check, ..
    } in checks
    {
        // They listen on loopback, which no RDMA device has.
        outcomes.push(if group == "listeners" && card != device {
            outcome(check, "skipped", "it needs the device's IP address")
        } else {
            match in_process([name, device, check], defaults).context("cannot run a check")? {
                None => outcome(check, "passed", ""),
                Some(output) => outcome(check, "failed", &output),
            }
        });
    }
    report["checks"] = outcomes.into();
    Ok(report)
}

/// Returns what a check printed, if it failed.
fn in_process(arguments: [&str; 3], defaults: bool) -> io::Result<Option<String>> {
    let mut child = Command::new(env::current_exe()?)
        .arg("--check")
        .args(arguments)
        .args(defaults.then_some("--defaults"))
        .env("UCX_WARN_UNUSED_ENV_VARS", "n")
        .process_group(0)
        .stdin(Stdio::null())
        .stdout(Stdio::null())
        .stderr(Stdio::piped())
        .spawn()?;
    let (mut pipe, group) = (
        child.stderr.take().expect("it is piped"),
        Pid::from_child(&child),
    );
    let ((ended, end), mut output) = (mpsc::channel::<()>(), Vec::new());
    let watchdog = thread::spawn(move || {
        let hangs = end.recv_timeout(LIMIT) == Err(mpsc::RecvTimeoutError::Timeout);
        hangs && kill_process_group(group, Signal::KILL).is_ok()
    });
    pipe.read_to_end(&mut output)?;
    drop(ended);
    let (hung, status) = (watchdog.join().unwrap_or_default(), child.wait()?);
    let end = if hung {
        format!("no end after {LIMIT:?}")
    } else {
        status.to_string()
    };
    let output = String::from_utf8_lossy(&output);
    Ok((!status.success()).then(|| format!("{}\n{end}", output.trim())))
}

pub fn run_check(settings: Settings, transport: &str, device: &str, check: &str) -> Result<()> {
    ucs::log::init(&settings.read()?);
    let component = COMPONENTS.iter().find(|it| it.name == transport);
    let name = component.context("there is no such transport")?.name;
    let mut subject = Subject::found(name, settings, device)?;
    if name == "cm" {
        subject.slowness = 512;
    }
    let check = checks_for(&subject).into_iter().find(|it| it.name == check);
    repeat_command_line();
    (check.context("there is no such check")?.run)(&subject);
    Ok(())
}

fn with_result<'a>(report: &'a Value, result: &'a str) -> impl Iterator<Item = &'a Value> {
    let checks = report["checks"].as_array().into_iter().flatten();
    checks.filter(move |it| it["result"] == result)
}

fn count(report: &Value, result: &str) -> usize {
    with_result(report, result).count()
}

fn describe(report: &Value) -> String {
    let plain = |value: &Value| value.as_str().unwrap_or_default().to_owned();
    let mut text = format!(
        "{} on {}",
        plain(&report["transport"]),
        plain(&report["device"])
    );
    for fact in ["hca_type", "board_id", "fw_ver"] {
        text.extend(
            report[fact]
                .as_str()
                .map(|value| format!(", {fact} {value}")),
        );
    }
    text += &format!(": {} passed\n", count(report, "passed"));
    for result in ["skipped", "failed"] {
        for check in with_result(report, result) {
            let detail = plain(&check["detail"]).replace('\n', "\n      ");
            text += &format!("  {result}: {}\n      {detail}\n", plain(&check["name"]));
        }
    }
    text
}
