//! The services, through their public interface.

mod files;
mod grammar;
mod log;
mod mpool;
mod rcache;
mod settings;
mod slab;

use proptest::test_runner::{Config, RngSeed};

fn seeded(cases: u32) -> Config {
    Config {
        cases,
        rng_seed: RngSeed::Fixed(0x5eed),
        failure_persistence: None,
        ..Config::default()
    }
}
