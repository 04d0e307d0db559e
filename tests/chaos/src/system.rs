//! What the system says of this process.

use std::fs;
use std::time::Duration;

use rustix::process::{Resource, getrlimit, setrlimit};
use rustix::time::{ClockId, clock_gettime};
use ucp::{Config, Context, Worker};

/// What takes longer than this hangs.
pub const PATIENCE: Duration = Duration::from_secs(60);

/// A time that all processes agree on.
pub fn now() -> Duration {
    let time = clock_gettime(ClockId::Monotonic);
    time.try_into().expect("it starts at zero")
}

pub fn allow_all_descriptors() {
    let mut limit = getrlimit(Resource::Nofile);
    limit.current = limit.maximum;
    setrlimit(Resource::Nofile, limit).unwrap();
}

/// Open descriptors, and mappings of shared memory.
pub fn holdings() -> (usize, usize) {
    let maps = fs::read_to_string("/proc/self/maps").unwrap();
    let descriptors = fs::read_dir("/proc/self/fd").unwrap().count();
    (descriptors, maps.matches("/memfd:").count())
}

/// A line of `smaps_rollup`, in MiB.
pub fn memory(field: &str) -> f64 {
    let text = fs::read_to_string("/proc/self/smaps_rollup").unwrap();
    let line = text.lines().find_map(|line| line.strip_prefix(field));
    let kib = line
        .expect("Linux 5.3 or later")
        .trim_matches([':', ' ', 'k', 'B']);
    kib.parse::<f64>().unwrap() / 1024.0
}

/// A worker with the environment's settings, on loopback unless they name other devices.
pub fn worker() -> Worker {
    let mut config = Config::from_env().unwrap();
    if std::env::var_os("UCX_NET_DEVICES").is_none() {
        config = config.set("NET_DEVICES", "lo").unwrap();
    }
    Worker::new(&Context::with_config(config).unwrap()).unwrap()
}
