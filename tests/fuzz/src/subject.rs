//! The contexts under test, and how to drive their workers.

use std::collections::BTreeMap;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use ucp::{Config, Context, Worker};
use ucs::config::Settings;

/// What takes longer than this hangs.
const PATIENCE: Duration = Duration::from_secs(20);
const COMMON: &str = "NET_DEVICES=lo TCP_AF_PRIO=inet LOG_LEVEL=fatal MPOOL_LIMIT=64m";

fn pairs(text: &str) -> impl Iterator<Item = (&str, &str)> {
    let words = COMMON.split(' ').chain(text.split_whitespace());
    words.map(|word| word.split_once('=').unwrap())
}

/// From words such as `TLS=tcp`.
pub fn settings(text: &str) -> Settings {
    let mut settings = Settings::defaults();
    pairs(text).for_each(|(key, value)| settings.set(key, value));
    settings
}

/// Cases with the same settings share one.
pub fn context(text: &str) -> Context {
    static MADE: Mutex<BTreeMap<String, Context>> = Mutex::new(BTreeMap::new());
    let make = || {
        let set = |config: Config, (key, value)| config.set(key, value).unwrap();
        Context::with_config(pairs(text).fold(Config::default(), set)).unwrap()
    };
    let mut made = MADE.lock().unwrap();
    made.entry(text.into()).or_insert_with(make).clone()
}

/// Makes progress, and looks at the descriptors whatever the clock says.
pub fn poll(worker: &Worker) -> usize {
    let _ = worker.arm();
    worker.progress()
}

#[track_caller]
pub fn until(what: &str, mut done: impl FnMut() -> bool) {
    let start = Instant::now();
    while !done() {
        assert!(start.elapsed() < PATIENCE, "{what} hangs");
    }
}
