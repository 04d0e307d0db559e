//! What the Ferrux tools share. Each tool is a folder in `src/bin`.

use std::io::{self, ErrorKind, Write};
use std::path::PathBuf;
use std::process::ExitCode;

use serde_json::Value;
use ucp::raw::{Context, Transport};
use uct::MemoryType;

/// The release that the tools belong to.
pub const VERSION: &str = env!("CARGO_PKG_VERSION");

/// Changes only when a field of a `--json` report is removed or changes its meaning.
const JSON_FORMAT: u32 = 1;

/// Like `println!`, but returns the error where that would panic.
#[macro_export]
macro_rules! say {
    ($($format:tt)*) => {
        $crate::print(&(format!($($format)*) + "\n"))
    };
}

/// Writes to standard output.
pub fn print(text: &str) -> anyhow::Result<()> {
    io::stdout()
        .write_all(text.as_bytes())
        .map_err(|cause| OutputError(cause).into())
}

/// Prints an object as a `--json` report, with the format's and the tool's versions.
pub fn print_json(mut report: Value) -> anyhow::Result<()> {
    report["format"] = JSON_FORMAT.into();
    report["version"] = VERSION.into();
    say!("{report:#}")
}

#[derive(Debug, thiserror::Error)]
#[error("cannot write the output")]
struct OutputError(#[source] io::Error);

/// Reports a tool's failure, unless it is only that the reader of its output has seen enough.
pub fn exit(tool: &str, result: anyhow::Result<()>) -> ExitCode {
    let Err(error) = result else {
        return ExitCode::SUCCESS;
    };
    if !matches!(error.downcast_ref(), Some(OutputError(cause)) if cause.kind() == ErrorKind::BrokenPipe)
    {
        eprintln!("{tool}: {error:#}");
    }
    ExitCode::FAILURE
}

/// The C library that belongs with this program: where cargo leaves it, or `tools/install`.
pub fn c_library() -> anyhow::Result<PathBuf> {
    let program = std::env::current_exe()?;
    let built = program.with_file_name("libferrux_capi.so");
    let installed = program.with_file_name("../lib/libucp.so.0");
    if built.is_file() {
        return Ok(built);
    }
    // Beside a program that was copied elsewhere, a library of that name may well be UCX's.
    let mark = b"ferrux_version";
    let is_ours = |bytes: Vec<u8>| bytes.windows(mark.len()).any(|window| window == mark);
    anyhow::ensure!(
        std::fs::read(&installed).is_ok_and(is_ours),
        "Ferrux's C library is at neither {} nor {}; run `cargo build -p ferrux-capi` with this \
         program's profile, or install both with `tools/install PREFIX`",
        built.display(),
        installed.display()
    );
    Ok(installed.canonicalize()?)
}

/// Parses a memory type's name on a command line.
pub fn memory_type(name: &str) -> Result<MemoryType, String> {
    let name = name.trim().to_lowercase().replace('_', "-");
    let all = MemoryType::ALL.iter().copied();
    all.clone().find(|it| it.name() == name).ok_or_else(|| {
        let names = Vec::from_iter(all.map(MemoryType::name));
        format!("expected one of {}", names.join(", "))
    })
}

/// The transport with this name, or else those that it is an alias of.
pub fn transports<'a>(context: &'a Context, name: &str) -> anyhow::Result<Vec<&'a Transport>> {
    let (wanted, all) = (name.trim().to_lowercase(), context.transports());
    let mut found = Vec::from_iter(all.iter().filter(|it| it.component.name == wanted));
    if found.is_empty() {
        found.extend(all.iter().filter(|it| it.component.answers_to(name)));
    }
    let names = Vec::from_iter(all.iter().map(|it| it.component.name)).join(", ");
    anyhow::ensure!(
        !found.is_empty(),
        "there is no transport {name:?}; there are {names}"
    );
    Ok(found)
}
