//! This program, and the host that it runs on.

use std::env::consts::{ARCH, OS};

use ferrux_tools::VERSION;
use serde_json::json;
use uct::registry::COMPONENTS;

use crate::Section;

pub fn build(in_full: bool) -> Section {
    let transports = Vec::from_iter(COMPONENTS.iter().map(|component| component.name));
    let fields = vec![
        ("Target", json!(format!("{ARCH}-{OS}"))),
        ("Debug assertions", json!(cfg!(debug_assertions))),
        ("Transports", json!(transports)),
    ];
    let title = format!("Ferrux {VERSION}");
    let mut section = Section::fields(&title, fields);
    if !in_full {
        section.text = title + "\n";
    }
    section
}

pub fn system() -> Section {
    let (names, totals) = (rustix::system::uname(), rustix::system::sysinfo());
    let cpus = std::fs::read_to_string("/proc/cpuinfo").unwrap_or_default();
    let model = cpus.lines().find(|line| line.starts_with("model name"));
    let model = model
        .and_then(|line| line.split_once(':'))
        .map_or(ARCH, |(_, it)| it.trim());
    let fields = vec![
        ("Host", json!(names.nodename().to_string_lossy())),
        ("Kernel", json!(names.release().to_string_lossy())),
        ("CPU model", json!(model)),
        (
            "Usable CPUs",
            json!(std::thread::available_parallelism().ok()),
        ),
        (
            "Memory MiB",
            json!((totals.totalram * u64::from(totals.mem_unit)) >> 20),
        ),
        ("Page bytes", json!(rustix::param::page_size())),
    ];
    Section::fields("System", fields)
}
