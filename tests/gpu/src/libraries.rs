//! Builds the stand-in libraries. The test program carries their sources.

// Asks a stand-in for its counts.
#![allow(unsafe_code)]

use std::hash::{DefaultHasher, Hash, Hasher};
use std::process::{self, Command};
use std::sync::{LazyLock, OnceLock};
use std::{env, fs};

use libloading::Library;

const SOURCES: [(&str, &str); 4] = [
    ("cuda.c", include_str!("../driver/cuda.c")),
    ("cuda_sharing.c", include_str!("../driver/cuda_sharing.c")),
    ("forward.c", include_str!("../driver/forward.c")),
    ("gdrapi.c", include_str!("../driver/gdrapi.c")),
];

/// The CUDA driver under test.
pub fn library() -> &'static str {
    static REAL: LazyLock<Option<String>> = LazyLock::new(|| env::var("FERRUX_TEST_CUDA").ok());
    REAL.as_deref().unwrap_or_else(stand_in)
}

/// The path of the stand-in for CUDA.
pub fn stand_in() -> &'static str {
    static PATH: LazyLock<String> = LazyLock::new(|| build("cuda.c", "STAND_IN", ""));
    &PATH
}

/// The path of the stand-in for gdrcopy, which needs the one for CUDA.
pub fn gdr_stand_in() -> &'static str {
    static PATH: LazyLock<String> = LazyLock::new(|| build("gdrapi.c", "GDR", stand_in()));
    &PATH
}

/// How often the stand-in for gdrcopy has done each thing in this process.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(C)]
pub struct GdrCounts {
    /// Ranges pinned.
    pub pins: u64,
    /// How many of those still are.
    pub pinned: u64,
    /// Copies to the device.
    pub writes: u64,
    /// Copies from it.
    pub reads: u64,
}

/// The counts of the stand-in for gdrcopy.
pub fn gdr_counts() -> GdrCounts {
    let mut counts = GdrCounts::default();
    // SAFETY: the stand-in fills a struct of this layout.
    unsafe {
        let library = Library::new(gdr_stand_in()).unwrap();
        let read = library.get::<unsafe extern "C" fn(&mut GdrCounts)>("standin_counts");
        read.unwrap()(&mut counts);
    }
    counts
}

/// A driver's way of naming its calls.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Vendor {
    /// NVIDIA's.
    Cuda,
    /// Moore Threads'.
    Musa,
    /// Biren's, with the prefix `su`.
    Supa,
    /// Biren's, with the prefix `sudrv`.
    Sudrv,
    /// AMD's.
    Hip,
}

impl Vendor {
    /// Those that are forwarded to CUDA.
    pub const FORWARDED: [Self; 4] = [Self::Musa, Self::Supa, Self::Sudrv, Self::Hip];

    /// The name of its memory type, and of its transports in `UCX_TLS`.
    pub fn name(self) -> &'static str {
        ["cuda", "musa", "supa", "supa", "rocm"][self as usize]
    }

    /// The full name of one of its settings.
    pub fn setting(self, key: &str) -> String {
        format!("UCX_{}_{key}", self.name().to_uppercase())
    }

    /// The setting that loads it, and the value for that.
    pub fn driver(self) -> (String, &'static str) {
        static PATHS: [OnceLock<String>; 5] = [const { OnceLock::new() }; 5];
        let path = PATHS[self as usize].get_or_init(|| match self {
            Self::Cuda => library().into(),
            _ => build("forward.c", &format!("{self:?}").to_uppercase(), library()),
        });
        (self.setting("DRIVER_LIBRARY"), path)
    }
}

/// Compiles a source beside the test program, with the macro `variant`, unless that has been done.
fn build(source: &str, variant: &str, cuda: &str) -> String {
    let mut hasher = DefaultHasher::new();
    (SOURCES, cuda).hash(&mut hasher);
    let name = format!("lib{}-{:x}.so", variant.to_lowercase(), hasher.finish());
    let path = env::current_exe().unwrap().with_file_name(name);
    if !path.exists() {
        // Other test programs may be doing the same.
        let folder = path.with_extension(process::id().to_string());
        fs::create_dir_all(&folder).unwrap();
        for (name, text) in SOURCES {
            fs::write(folder.join(name), text).unwrap();
        }
        let status = Command::new("cc")
            .args(["-std=gnu11", "-shared", "-fPIC", "-pthread", "-O1"])
            .args(["-Wall", "-Wextra", source, "-ldl", "-o", "library"])
            .args([format!("-D{variant}"), format!("-DCUDA={cuda:?}")])
            .current_dir(&folder)
            .status();
        let status = status.expect("the GPU tests need a C compiler named `cc`");
        assert!(status.success(), "{source} did not compile");
        fs::rename(folder.join("library"), &path).unwrap();
        fs::remove_dir_all(folder).unwrap();
    }
    path.into_os_string().into_string().unwrap()
}
