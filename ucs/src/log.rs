//! Diagnostics. They go to the program's `tracing` subscriber if it has one,
//! and otherwise to the log file or standard error.

use std::fmt;
use std::fs::File;
use std::io::{self, Write};
use std::sync::atomic::{AtomicU8, Ordering};
use std::time::SystemTime;

use parking_lot::RwLock;

crate::config_enum! {
    /// How much is logged. Each level includes those before it.
    #[derive(PartialOrd, Ord)]
    pub enum Level {
        /// Nothing, as Ferrux never ends the process.
        Fatal = "fatal",
        /// Failures.
        Error = "error",
        /// Likely mistakes.
        Warn = "warn" | "warning",
        /// Failures that the program is told of and may well handle.
        Diag = "diag",
        /// The transports and protocols that were chosen.
        Info = "info",
        /// Objects being set up and torn down.
        Debug = "debug",
        /// Everything. UCX's finer trace levels all mean this one.
        Trace = "trace" | "req" | "data" | "async" | "func" | "poll",
    }
}

crate::config_table! {
    /// Logging
    pub struct LogConfig {
        prefix: "",
        /// The most detailed kind of message to log.
        LOG_LEVEL => level: Level = "warn",
        /// The file to append messages to, or stdout or stderr; empty means stderr.
        /// %p stands for the process id and %h for the host name.
        LOG_FILE => file: String = "",
        /// Warn of settings that neither Ferrux nor UCX knows.
        WARN_UNUSED_ENV_VARS => warn_unknown: bool = "y",
    }
}

enum Output {
    Stderr,
    Stdout,
    File(File),
}

static THRESHOLD: AtomicU8 = AtomicU8::new(Level::Warn as u8);
static OUTPUT: RwLock<Output> = RwLock::new(Output::Stderr);

/// Applies `config` to the whole process.
///
/// A log file that cannot be opened is no reason to fail a job: that gives a warning,
/// and messages go to standard error.
pub fn init(config: &LogConfig) {
    THRESHOLD.store(config.level as u8, Ordering::Relaxed);
    let path = expand(&config.file);
    match open(&path) {
        Ok(output) => *OUTPUT.write() = output,
        Err(cause) => {
            *OUTPUT.write() = Output::Stderr;
            crate::warn!("cannot open UCX_LOG_FILE {path:?}: {cause}; logging to stderr");
        }
    }
}

fn open(path: &str) -> io::Result<Output> {
    Ok(match path.to_ascii_lowercase().as_str() {
        "" | "stderr" => Output::Stderr,
        "stdout" => Output::Stdout,
        _ => Output::File(File::options().create(true).append(true).open(path)?),
    })
}

fn expand(template: &str) -> String {
    template
        .replace("%p", &std::process::id().to_string())
        .replace("%h", &host_name())
}

/// This host's name, as log lines give it.
pub fn host_name() -> String {
    let system = rustix::system::uname();
    system.nodename().to_string_lossy().into_owned()
}

/// Whether messages of `level` are logged.
#[inline]
pub fn enabled(level: Level) -> bool {
    level as u8 <= THRESHOLD.load(Ordering::Relaxed)
}

/// Logs `message` whatever the configured level. The macros check [`enabled`] first.
#[cold]
pub fn write(level: Level, message: fmt::Arguments<'_>) {
    if tracing::dispatcher::get_default(|host| !host.is::<tracing::subscriber::NoSubscriber>()) {
        // A subscriber's panic must not unwind through a transfer that is half begun.
        let outcome =
            std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| forward(level, message)));
        return outcome.unwrap_or_else(std::mem::forget);
    }
    let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
    let line = format!(
        "[{}.{:06}] [{}:{}] ferrux {:<5} {message}\n",
        now.as_secs(),
        now.subsec_micros(),
        host_name(),
        std::process::id(),
        level.name().to_ascii_uppercase(),
    );
    // One write a line keeps the ranks that share a file apart. A failure has nowhere to go.
    let _ = match &*OUTPUT.read() {
        Output::Stderr => io::stderr().write_all(line.as_bytes()),
        Output::Stdout => io::stdout().write_all(line.as_bytes()),
        Output::File(file) => (&mut &*file).write_all(line.as_bytes()),
    };
}

fn forward(level: Level, message: fmt::Arguments<'_>) {
    match level {
        Level::Fatal | Level::Error => tracing::error!(target: "ferrux", "{message}"),
        Level::Warn => tracing::warn!(target: "ferrux", "{message}"),
        Level::Diag | Level::Info => tracing::info!(target: "ferrux", "{message}"),
        Level::Debug => tracing::debug!(target: "ferrux", "{message}"),
        Level::Trace => tracing::trace!(target: "ferrux", "{message}"),
    }
}

/// Logs a formatted message at a [`Level`]. The arguments are evaluated only if it is enabled.
#[macro_export]
macro_rules! log {
    ($level:expr, $($message:tt)+) => {{
        let level = $level;
        if $crate::log::enabled(level) {
            $crate::log::write(level, format_args!($($message)+));
        }
    }};
}

/// Logs at [`Level::Error`].
#[macro_export]
macro_rules! error {
    ($($message:tt)+) => { $crate::log!($crate::log::Level::Error, $($message)+) };
}

/// Logs at [`Level::Warn`].
#[macro_export]
macro_rules! warn {
    ($($message:tt)+) => { $crate::log!($crate::log::Level::Warn, $($message)+) };
}

/// Logs at [`Level::Info`].
#[macro_export]
macro_rules! info {
    ($($message:tt)+) => { $crate::log!($crate::log::Level::Info, $($message)+) };
}

/// Logs at [`Level::Debug`].
#[macro_export]
macro_rules! debug {
    ($($message:tt)+) => { $crate::log!($crate::log::Level::Debug, $($message)+) };
}

/// Logs at [`Level::Trace`].
#[macro_export]
macro_rules! trace {
    ($($message:tt)+) => { $crate::log!($crate::log::Level::Trace, $($message)+) };
}

/// Logs at [`Level::Warn`] the first time that this line runs in the process.
#[macro_export]
macro_rules! warn_once {
    ($($message:tt)+) => {{
        static WARNED: ::std::sync::Once = ::std::sync::Once::new();
        if $crate::log::enabled($crate::log::Level::Warn) {
            WARNED.call_once(|| $crate::warn!($($message)+));
        }
    }};
}
