//! Lets any test use RDMA without a card.
//!
//! One library stands in for libibverbs, libmlx5 and two ConnectX cards: `mlx5_0` on InfiniBand and
//! `mlx5_1` on RoCE. It is compiled on first use, which needs the headers of libibverbs-dev. All
//! processes of one user that load it share a fabric.

// Calls the stand-in's controls.
#![allow(unsafe_code)]

use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::{Path, PathBuf};
use std::process::{self, Command};
use std::sync::LazyLock;
use std::{env, fs};

use libloading::{Library, Symbol};

/// The settings that must be given [`library`].
pub const LIBRARY_SETTINGS: [&str; 2] = ["UCX_IB_VERBS_LIBRARY", "UCX_MLX5_LIBRARY"];

/// The path of the stand-in.
pub fn library() -> &'static str {
    static PATH: LazyLock<String> = LazyLock::new(|| {
        let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("device");
        let files = fs::read_dir(folder).unwrap().map(|it| it.unwrap().path());
        let flags = ["-shared", "-fPIC", "-Wl,-Bsymbolic,-z,nodelete,-z,defs"];
        let path = compile("libmlx5-stand-in.so", files.collect(), &flags);
        path.into_os_string().into_string().unwrap()
    });
    &PATH
}

/// The path of a program from the folder `programs`, linked with the stand-in.
pub fn program(name: &str) -> PathBuf {
    let source = format!("{}/programs/{name}.c", env!("CARGO_MANIFEST_DIR"));
    compile(name, vec![source.into()], &[library()])
}

/// Builds beside the test program, unless the same files have been built there before.
fn compile(name: &str, mut files: Vec<PathBuf>, flags: &[&str]) -> PathBuf {
    files.sort();
    let mut hasher = DefaultHasher::new();
    let sources: Vec<_> = files.iter().map(|file| fs::read(file).unwrap()).collect();
    (sources, flags).hash(&mut hasher);
    let name = format!("{:x}-{name}", hasher.finish());
    let path = env::current_exe().unwrap().with_file_name(name);
    if !path.exists() {
        // Other test programs may be doing the same.
        let draft = path.with_extension(process::id().to_string());
        let status = Command::new("cc")
            .args([
                "-pthread",
                "-O1",
                "-g",
                "-fno-strict-aliasing",
                "-Wall",
                "-Wextra",
                "-o",
            ])
            .arg(&draft)
            .args(files.iter().filter(|file| file.extension().unwrap() == "c"))
            .args(flags)
            .status();
        let built = status.is_ok_and(|status| status.success());
        assert!(built, "the stand-in needs `cc` and libibverbs-dev");
        fs::rename(draft, &path).unwrap();
    }
    path
}

/// What the cards of this process have and have done.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub struct Counts {
    /// The queue pairs that exist now.
    pub queue_pairs: u64,
    /// The DC initiators that were ever made.
    pub initiators_made: u64,
    /// The work requests that were read.
    pub requests: u64,
    /// How often a send ring's end was passed.
    pub wraps: u64,
    /// Messages that were put into a completion.
    pub inline_32: u64,
    /// Messages that were put in front of one.
    pub inline_64: u64,
    /// Error completions, apart from flushes.
    pub failures: u64,
    /// The memory regions that were ever registered.
    pub regions: u64,
    /// The work requests that carried their bytes in themselves.
    pub inline_requests: u64,
}

/// # Safety
/// `T` must be the function's type.
unsafe fn control<T>(name: &str) -> Symbol<'static, T> {
    // SAFETY: the stand-in has no initializers.
    static LIBRARY: LazyLock<Library> =
        LazyLock::new(|| unsafe { Library::new(library()) }.unwrap());
    // SAFETY: the caller's promise.
    unsafe { LIBRARY.get(name) }.unwrap()
}

/// The counts so far. Like the faults below, they are the whole process's.
pub fn counts() -> Counts {
    let mut counts = Counts::default();
    // SAFETY: as declared in `context.c`.
    unsafe { control::<extern "C" fn(&mut Counts)>("stand_in_counts")(&mut counts) };
    counts
}

/// Fails the `nth` request from now, counting from 1, with this syndrome. Datagrams through plain
/// verbs, which the handshakes use, do not count.
pub fn fail(nth: u64, syndrome: u8) {
    // SAFETY: as declared in `requester.c`.
    unsafe { control::<extern "C" fn(u64, u8)>("stand_in_fail")(nth, syndrome) };
}

/// Lets memory regions lock only this many bytes more than they do now.
pub fn limit_locking(bytes: usize) {
    // SAFETY: as declared in `context.c`.
    unsafe { control::<extern "C" fn(u64)>("stand_in_limit_locking")(bytes as u64) };
}

/// Loses this share of the datagrams that are sent from now on.
pub fn lose(percent: u32) {
    // SAFETY: as declared in `requester.c`.
    unsafe { control::<extern "C" fn(u32)>("stand_in_lose")(percent) };
}

/// Maps whole pages of a stand-in GPU's memory, given their address and length, or returns 0.
pub type GpuWindow = unsafe extern "C" fn(usize, usize) -> usize;

/// Lets the cards register that GPU's memory in either way. Until then they refuse both.
pub fn attach_gpu(window: GpuWindow, dmabuf: bool, peer_memory: bool) {
    // SAFETY: as declared in `gpu.c`.
    unsafe {
        control::<extern "C" fn(GpuWindow, bool, bool)>("stand_in_attach_gpu")(
            window,
            dmabuf,
            peer_memory,
        )
    };
}
