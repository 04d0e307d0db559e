//! The things to compare, and the presets that list them.

use clap::ValueEnum;
use serde::Serialize;
use uct::MemoryType;

use crate::case::{Layer, Memory, Test};

const KIB: usize = 1 << 10;
const MIB: usize = 1 << 20;

#[derive(Clone, Debug, Serialize)]
pub struct Row {
    pub transport: String,
    pub memory: [Memory; 2],
    pub test: Test,
    pub size: usize,
    /// The ratio that the project aims for.
    pub goal: Option<f64>,
}

impl Row {
    pub fn is_on_host(&self) -> bool {
        self.memory
            .iter()
            .all(|memory| memory.0 == MemoryType::Host)
    }
}

#[derive(Clone, Copy, Debug, ValueEnum)]
pub enum Preset {
    /// Tagged messages in host memory
    Tag,
    /// Tagged messages in CUDA memory
    Cuda,
    /// Every protocol-level test of ucx_perftest at 8 B, 4 KiB and 1 MiB, on shm and tcp
    All,
}

impl Preset {
    pub fn rows(self) -> Vec<Row> {
        let row = |transport: &str, memory, test, size, goal| Row {
            transport: transport.into(),
            memory: [Memory(memory); 2],
            test,
            size,
            goal: Some(goal),
        };
        let host = |transport, test, size, goal| row(transport, MemoryType::Host, test, size, goal);
        let cuda = |test, size, goal| row("shm", MemoryType::Cuda, test, size, goal);
        match self {
            Self::Tag => vec![
                host("shm", Test::TagLat, 8, 1.1),
                host("shm", Test::TagLat, 4 * KIB, 1.1),
                host("shm", Test::TagBw, 8, 2.0),
                host("shm", Test::TagBw, MIB, 1.4),
                host("tcp", Test::TagLat, 8, 1.0),
                host("tcp", Test::TagBw, MIB, 2.0),
            ],
            Self::Cuda => vec![
                cuda(Test::TagLat, 8, 5.0),
                cuda(Test::TagLat, 4 * KIB, 5.0),
                cuda(Test::TagLat, 64 * KIB, 5.0),
                cuda(Test::TagLat, MIB, 5.0),
                cuda(Test::TagBw, 64 * MIB, 0.95),
            ],
            Self::All => {
                let mut rows = Vec::new();
                for transport in ["shm", "tcp"] {
                    for &test in Test::value_variants()
                        .iter()
                        .filter(|&&test| is_shared(test))
                    {
                        let sizes = if test.operation().is_atomic() { 1 } else { 3 };
                        rows.extend([8, 4 * KIB, MIB][..sizes].iter().map(|&size| {
                            let goal = if (test, size) == (Test::UcpAmBw, 8) {
                                2.0
                            } else {
                                1.0
                            };
                            host(transport, test, size, goal)
                        }));
                    }
                }
                rows
            }
        }
    }
}

/// Whether both tools run this test from the same command line.
pub fn is_shared(test: Test) -> bool {
    test.layer() == Layer::Ucp && !test.operation().is_list()
}
