//! Starts a tool with a clean environment and a deadline.

use std::fs::File;
use std::io::{Read, Seek};
use std::process::{Child, Command, ExitStatus, Stdio};
use std::time::{Duration, Instant};

use serde_json::Value;

pub const PERF: &str = env!("CARGO_BIN_EXE_ferrux-perf");
const INFO: &str = env!("CARGO_BIN_EXE_ferrux-info");

pub struct Tool(Command);

pub fn perf(arguments: &str) -> Tool {
    Tool::new(PERF, arguments)
}

pub fn info(arguments: &str) -> Tool {
    Tool::new(INFO, arguments)
}

impl Tool {
    fn new(program: &str, arguments: &str) -> Self {
        let mut command = Command::new(program);
        command.args(arguments.split_whitespace()).env_clear();
        Self(command)
            .env("UCX_NET_DEVICES", "lo")
            .env(gpu_tests::LIBRARY_SETTING, "libabsent.so")
    }

    pub fn env(mut self, key: &str, value: impl AsRef<std::ffi::OsStr>) -> Self {
        self.0.env(key, value);
        self
    }

    pub fn arg(mut self, argument: impl AsRef<std::ffi::OsStr>) -> Self {
        self.0.arg(argument);
        self
    }

    pub fn with_gpu(self) -> Self {
        let inherited = std::env::var_os("LD_LIBRARY_PATH").unwrap_or_default();
        self.env(gpu_tests::LIBRARY_SETTING, gpu_tests::library())
            .env("LD_LIBRARY_PATH", inherited)
    }

    pub fn with_cards(self) -> Self {
        let library = |tool: Self, key| tool.env(key, mlx5_tests::library());
        mlx5_tests::LIBRARY_SETTINGS.into_iter().fold(self, library)
    }

    pub fn start(mut self) -> Running {
        let [stdout, stderr] = [(); 2].map(|()| tempfile::NamedTempFile::new().unwrap());
        let child = self.0.stdin(Stdio::null());
        let child = child
            .stdout(stdout.reopen().unwrap())
            .stderr(stderr.reopen().unwrap());
        Running {
            child: child.spawn().unwrap(),
            name: format!("{:?}", self.0),
            stdout: stdout.into_file(),
            stderr: stderr.into_file(),
        }
    }

    #[track_caller]
    pub fn succeeds(self) -> String {
        self.start().succeeds()
    }

    #[track_caller]
    pub fn json(self) -> Value {
        let report: Value = serde_json::from_str(&self.arg("--json").succeeds()).unwrap();
        assert_eq!(report["format"], 1);
        report
    }

    #[track_caller]
    pub fn fails(self, reason: &str) {
        self.start().fails(reason);
    }
}

pub struct Running {
    pub child: Child,
    name: String,
    stdout: File,
    stderr: File,
}

fn text(mut file: &File) -> String {
    let mut text = String::new();
    file.rewind().unwrap();
    file.read_to_string(&mut text).unwrap();
    text
}

impl Running {
    #[track_caller]
    fn until<T>(&mut self, mut found: impl FnMut(&mut Self) -> Option<T>) -> T {
        let deadline = Instant::now() + Duration::from_secs(180);
        while Instant::now() < deadline {
            if let Some(found) = found(self) {
                return found;
            }
            std::thread::sleep(Duration::from_millis(5));
        }
        panic!("{} hangs:\n{}", self.name, text(&self.stderr));
    }

    #[track_caller]
    fn end(&mut self) -> ExitStatus {
        self.until(|tool| tool.child.try_wait().unwrap())
    }

    /// Waits for a line of output with this start, and returns the rest of it.
    #[track_caller]
    pub fn line(&mut self, start: &str) -> String {
        self.until(|tool| {
            let output = text(&tool.stdout);
            let mut lines = output.split_inclusive('\n');
            lines.find_map(|line| Some(line.strip_prefix(start)?.strip_suffix('\n')?.into()))
        })
    }

    /// Returns the standard output.
    #[track_caller]
    pub fn succeeds(mut self) -> String {
        let status = self.end();
        assert!(
            status.success(),
            "{}: {status}\n{}",
            self.name,
            text(&self.stderr)
        );
        text(&self.stdout)
    }

    /// Expects an orderly failure, not a panic or a signal.
    #[track_caller]
    pub fn fails(mut self, reason: &str) {
        let (status, errors) = (self.end(), text(&self.stderr));
        let orderly = matches!(status.code(), Some(1 | 2));
        assert!(
            orderly && errors.contains(reason),
            "{}: {status}, expected {reason:?}\n{errors}",
            self.name
        );
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        _ = self.child.kill();
        _ = self.child.wait();
    }
}

/// One field of each object in a list.
pub fn column(rows: &Value, field: &str) -> Vec<Value> {
    rows.as_array()
        .unwrap()
        .iter()
        .map(|row| row[field].clone())
        .collect()
}
