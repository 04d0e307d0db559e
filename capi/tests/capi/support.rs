//! Builds the library and C programs, and runs them.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;
use std::{env, fs};

pub const ANNOUNCEMENT: &str = concat!(
    "ferrux ",
    env!("CARGO_PKG_VERSION"),
    ": answering UCX calls in process "
);

pub fn source(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join(path)
}

pub fn scratch(name: &str) -> PathBuf {
    let directory = Path::new(env!("CARGO_TARGET_TMPDIR")).join("capi");
    fs::create_dir_all(&directory).unwrap();
    directory.join(name)
}

/// An installation: a folder with `include` and `lib`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Library {
    Ferrux,
    Ucx,
}

impl Library {
    pub fn prefix(self) -> PathBuf {
        static FERRUX: LazyLock<PathBuf> = LazyLock::new(stage);
        match self {
            Self::Ferrux => FERRUX.clone(),
            Self::Ucx => env::var_os("FERRUX_TEST_UCX")
                .expect("FERRUX_TEST_UCX is set")
                .into(),
        }
    }

    pub fn file(self) -> PathBuf {
        self.prefix().join("lib/libucp.so.0")
    }

    pub fn compiler(self) -> Command {
        let mut compiler = Command::new("cc");
        compiler.arg("-I").arg(self.prefix().join("include"));
        compiler
    }

    /// Compiles a program against this library's header, and links it with this library.
    pub fn build(self, program: &Path) -> PathBuf {
        let name = program.file_stem().unwrap().to_str().unwrap();
        let (binary, libraries) = (
            scratch(&format!("{name}-{self:?}")),
            self.prefix().join("lib"),
        );
        let mut compiler = self.compiler();
        compiler.args([
            "-g",
            "-Wall",
            "-Werror",
            "-Wno-deprecated-declarations",
            "-pthread",
        ]);
        compiler
            .arg(program)
            .arg("-o")
            .arg(&binary)
            .arg("-L")
            .arg(&libraries);
        compiler
            .arg(format!("-Wl,-rpath,{}", libraries.display()))
            .arg("-lucp");
        if self == Self::Ucx {
            // UCX's libraries may want a newer C library than the compiler's; the loader finds it.
            compiler.args(["-lucs", "-Wl,--allow-shlib-undefined"]);
        }
        run(&mut compiler);
        binary
    }
}

/// Lays Ferrux out as an installation. `cargo test` builds no cdylib, so this asks for one.
fn stage() -> PathBuf {
    let test = env::current_exe().unwrap();
    let output = test.ancestors().nth(2).unwrap();
    let profile = output.file_name().unwrap().to_str().unwrap();
    let mut cargo = Command::new(env!("CARGO"));
    cargo.args([
        "build",
        "--quiet",
        "--package",
        env!("CARGO_PKG_NAME"),
        "--profile",
    ]);
    cargo.arg(if profile == "debug" { "dev" } else { profile });
    run(cargo.arg("--target-dir").arg(output.parent().unwrap()));

    let prefix = scratch("prefix");
    let _ = fs::remove_dir_all(&prefix);
    fs::create_dir_all(prefix.join("lib")).unwrap();
    // A copy, as another test binary may rebuild the original meanwhile.
    fs::copy(
        output.join("libferrux_capi.so"),
        prefix.join("lib/libucp.so.0"),
    )
    .unwrap();
    std::os::unix::fs::symlink("libucp.so.0", prefix.join("lib/libucp.so")).unwrap();
    std::os::unix::fs::symlink(source("include"), prefix.join("include")).unwrap();
    prefix
}

/// A command with a deadline, whose traffic stays on this host. It runs under the checker in
/// `FERRUX_TEST_UNDER`, if any.
pub fn bounded(program: impl AsRef<std::ffi::OsStr>, transports: &str) -> Command {
    let mut command = Command::new("timeout");
    command.args(["--kill-after=5", "120"]);
    let checker = env::var("FERRUX_TEST_UNDER").unwrap_or_default();
    command.args(checker.split_whitespace()).arg(program);
    command.envs([("UCX_TLS", transports), ("UCX_NET_DEVICES", "lo")]);
    command.envs([("FERRUX_ANNOUNCE", "y"), ("UCX_LOG_FILE", "stderr")]);
    command
}

pub struct Printed {
    pub out: String,
    pub err: String,
}

impl Printed {
    /// How many processes said that Ferrux answers them.
    pub fn announcements(&self) -> usize {
        self.err.matches(ANNOUNCEMENT).count()
    }
}

/// Runs a command that must succeed.
pub fn run(command: &mut Command) -> Printed {
    let output = command
        .output()
        .unwrap_or_else(|cause| panic!("{command:?}: {cause}"));
    let [out, err] =
        [output.stdout, output.stderr].map(|bytes| String::from_utf8_lossy(&bytes).into());
    assert!(
        output.status.success(),
        "{command:?}: {}\n{out}\n{err}",
        output.status
    );
    Printed { out, err }
}
