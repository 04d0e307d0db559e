//! Finds the C library, at a path that `LD_PRELOAD` can hold.

use std::hash::{DefaultHasher, Hasher};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::{env, fs, process};

use anyhow::{Context, Result, ensure};
use ferrux_tools::{VERSION, c_library};

/// Empty unless `cargo install --git` built this program; see `build.rs`.
static BUNDLED: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/libucp.so.0"));

pub fn find() -> Result<PathBuf> {
    if !BUNDLED.is_empty() {
        return cached(BUNDLED);
    }
    let library = c_library()?;
    if is_preloadable(&library) {
        return Ok(library);
    }
    cached(&fs::read(&library).with_context(|| format!("cannot read {}", library.display()))?)
}

/// The loader splits `LD_PRELOAD` at spaces and colons, and knows no quoting.
fn is_preloadable(path: &Path) -> bool {
    let bytes = path.as_os_str().as_bytes();
    !bytes.contains(&b' ') && !bytes.contains(&b':')
}

/// A file in the user's cache with these contents. Each build gets its own, so an upgrade leaves
/// running jobs alone.
fn cached(contents: &[u8]) -> Result<PathBuf> {
    const REMEDY: &str = "set XDG_CACHE_HOME to a writable directory with no space or colon";
    let cache = (env::var_os("XDG_CACHE_HOME").map(PathBuf::from))
        .filter(|path| path.is_absolute())
        .or_else(|| Some(env::home_dir()?.join(".cache")))
        .context(REMEDY)?;
    let mut hasher = DefaultHasher::new();
    hasher.write(contents);
    let directory = cache.join(format!("ferrux/{VERSION}-{:016x}", hasher.finish()));
    let library = directory.join("libucp.so.0");
    ensure!(
        is_preloadable(&library),
        "LD_PRELOAD cannot name {}; {REMEDY}",
        library.display()
    );
    if fs::read(&library).is_ok_and(|found| found == contents) {
        return Ok(library);
    }
    // Several ranks may get here at once, on several hosts, and none may load half a file.
    let host = rustix::system::uname();
    let draft = format!("{}.{}", host.nodename().to_string_lossy(), process::id());
    let draft = directory.join(draft);
    fs::create_dir_all(&directory)
        .and_then(|()| fs::write(&draft, contents))
        .and_then(|()| fs::rename(&draft, &library))
        .with_context(|| format!("cannot write {}; {REMEDY}", library.display()))?;
    Ok(library)
}
