//! Lets any test use GPU memory, with or without a GPU.
//!
//! Tests run on a stand-in for NVIDIA's driver, which is compiled on first use. With
//! `FERRUX_TEST_CUDA=libcuda.so.1` they run on the real one.

mod cuda;

use std::hash::{DefaultHasher, Hash, Hasher};
use std::io::Write;
use std::path::Path;
use std::process::{self, Command, Stdio};
use std::sync::LazyLock;
use std::{env, fs};

pub use cuda::{Counts, Memory, Origin, counts, current_context, devices, use_device};

/// The setting that must be given [`library`].
pub const LIBRARY_SETTING: &str = "UCX_CUDA_DRIVER_LIBRARY";

/// The driver under test.
pub fn library() -> &'static str {
    static REAL: LazyLock<Option<String>> = LazyLock::new(|| env::var("FERRUX_TEST_CUDA").ok());
    REAL.as_deref().unwrap_or_else(stand_in)
}

/// The path of the stand-in driver.
pub fn stand_in() -> &'static str {
    static PATH: LazyLock<String> = LazyLock::new(|| {
        const SOURCE: &str = include_str!("../driver/cuda.c");
        let mut hasher = DefaultHasher::new();
        SOURCE.hash(&mut hasher);
        let name = format!("libcuda-stand-in-{:x}.so", hasher.finish());
        let path = env::current_exe().unwrap().with_file_name(name);
        if !path.exists() {
            // Other test programs may be doing the same.
            let draft = path.with_extension(process::id().to_string());
            compile(SOURCE, &draft);
            fs::rename(draft, &path).unwrap();
        }
        path.into_os_string().into_string().unwrap()
    });
    &PATH
}

fn compile(source: &str, library: &Path) {
    let mut cc = Command::new("cc")
        .args(["-shared", "-fPIC", "-pthread", "-O1", "-Wall", "-Wextra"])
        .args(["-x", "c", "-", "-o"])
        .arg(library)
        .stdin(Stdio::piped())
        .spawn()
        .expect("the GPU tests need a C compiler named `cc`");
    let mut input = cc.stdin.take().unwrap();
    input.write_all(source.as_bytes()).unwrap();
    drop(input);
    assert!(cc.wait().unwrap().success(), "the stand-in did not compile");
}
