//! One measurement: the test and its parameters, as the client sends them to the server.

use std::time::Duration;

use anyhow::{Result, bail, ensure};
use clap::ValueEnum;
use serde::{Deserialize, Serialize};
use ucp::raw::MAX_ACTIVE_HEADER;
use uct::MemoryType;

use crate::gpu::Gpu;

pub const MAX_PIECES: usize = 1 << 20;
pub const MAX_THREADS: usize = 256;
const MAX_WINDOW: u64 = 1 << 20;
const MAX_SPAN: usize = 1 << 38;
/// How much memory `--verify` spends on giving each message of a round its own buffer.
const VERIFY_BYTES: usize = 64 << 20;

/// What a test does in each iteration.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Operation {
    Tag,
    TagSync,
    Active,
    Stream,
    Put,
    /// What a put test does under `--write_with_imm`.
    PutNotify,
    Get,
    PutList,
    GetList,
    Add,
    FetchAdd,
    Swap,
    CompareSwap,
}

impl Operation {
    pub fn is_atomic(self) -> bool {
        use Operation::*;
        matches!(self, Add | FetchAdd | Swap | CompareSwap)
    }

    pub fn is_list(self) -> bool {
        matches!(self, Self::PutList | Self::GetList)
    }

    pub fn is_get(self) -> bool {
        matches!(self, Self::Get | Self::GetList)
    }

    /// Whether the peer's program takes part in it.
    pub fn is_message(self) -> bool {
        use Operation::*;
        matches!(self, Tag | TagSync | Active | Stream | PutNotify)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Layer {
    Ucp,
    Uct,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pattern {
    /// Both sides take turns. An iteration is a round trip, and times are halved.
    PingPong,
    /// The client issues, with at most this many operations outstanding unless `-O` is given.
    OneWay(u64),
}

macro_rules! tests {
    ($($test:ident $name:literal $layer:ident $operation:ident $pattern:expr, $help:literal;)*) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum, Serialize, Deserialize)]
        pub enum Test {
            $(#[value(name = $name, help = $help)] #[serde(rename = $name)] $test,)*
        }

        impl Test {
            fn row(self) -> (&'static str, Layer, Operation, Pattern) {
                use Pattern::*;
                match self {
                    $(Self::$test => ($name, Layer::$layer, Operation::$operation, $pattern),)*
                }
            }
        }
    };
}

// Names and windows are ucx_perftest's, apart from the list tests.
tests! {
    TagLat "tag_lat" Ucp Tag PingPong, "Tagged messages: latency";
    TagBw "tag_bw" Ucp Tag OneWay(32), "Tagged messages: bandwidth and rate";
    TagSyncLat "tag_sync_lat" Ucp TagSync PingPong, "Synchronous sends: latency";
    TagSyncBw "tag_sync_bw" Ucp TagSync OneWay(32), "Synchronous sends: bandwidth and rate";
    UcpAmLat "ucp_am_lat" Ucp Active PingPong, "Active messages: latency";
    UcpAmBw "ucp_am_bw" Ucp Active OneWay(32), "Active messages: bandwidth and rate";
    StreamLat "stream_lat" Ucp Stream PingPong, "Streams: latency";
    StreamBw "stream_bw" Ucp Stream OneWay(1), "Streams: bandwidth and rate";
    UcpPutLat "ucp_put_lat" Ucp Put PingPong, "Put: latency";
    UcpPutBw "ucp_put_bw" Ucp Put OneWay(32), "Put: bandwidth and rate";
    UcpGet "ucp_get" Ucp Get OneWay(1), "Get";
    UcpPutList "ucp_put_list" Ucp PutList OneWay(1), "Put of scattered blocks: -s SIZE:COUNT";
    UcpGetList "ucp_get_list" Ucp GetList OneWay(1), "Get of scattered blocks: -s SIZE:COUNT";
    UcpAdd "ucp_add" Ucp Add OneWay(1), "Atomic add";
    UcpFadd "ucp_fadd" Ucp FetchAdd OneWay(1), "Atomic fetch-and-add";
    UcpSwap "ucp_swap" Ucp Swap OneWay(1), "Atomic swap";
    UcpCswap "ucp_cswap" Ucp CompareSwap OneWay(1), "Atomic compare-and-swap";
    AmLat "am_lat" Uct Active PingPong, "One transport's messages: latency";
    AmBw "am_bw" Uct Active OneWay(1), "One transport's messages: bandwidth and rate";
    PutLat "put_lat" Uct Put PingPong, "One transport's put: latency";
    PutBw "put_bw" Uct Put OneWay(32), "One transport's put: bandwidth and rate";
    Get "get" Uct Get OneWay(1), "One transport's get: latency";
    GetBw "get_bw" Uct Get OneWay(32), "One transport's get: bandwidth and rate";
}

impl Test {
    pub fn name(self) -> &'static str {
        self.row().0
    }

    pub fn layer(self) -> Layer {
        self.row().1
    }

    pub fn operation(self) -> Operation {
        self.row().2
    }

    pub fn is_ping_pong(self) -> bool {
        self.row().3 == Pattern::PingPong
    }

    pub fn window(self) -> u64 {
        match self.row().3 {
            Pattern::PingPong => 1,
            Pattern::OneWay(window) => window,
        }
    }
}

/// A process's part in a test.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    Client,
    Server,
    /// Both, over an endpoint to itself.
    Alone,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Layout {
    Contig,
    Iov,
    Short,
    Bcopy,
    Zcopy,
}

/// A memory type under its name.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "&str")]
pub struct Memory(pub MemoryType);

impl TryFrom<String> for Memory {
    type Error = String;

    fn try_from(name: String) -> Result<Self, String> {
        ferrux_tools::memory_type(&name).map(Self)
    }
}

impl From<Memory> for &str {
    fn from(memory: Memory) -> Self {
        memory.0.name()
    }
}

/// The send or the receive buffer.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Side {
    pub memory: Memory,
    pub layout: Layout,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum Length {
    Iterations(u64),
    /// As many iterations as the warm-up suggests will fit.
    About(Duration),
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Case {
    pub test: Test,
    /// The lengths of a message's pieces.
    pub pieces: Vec<usize>,
    /// The distance between scattered pieces, or 0 if each follows the last.
    pub stride: usize,
    pub send: Side,
    pub recv: Side,
    pub length: Length,
    pub warm_up: u64,
    pub window: u64,
    pub percentile: f64,
    pub threads: usize,
    pub header: usize,
    pub transport: Option<String>,
    pub device: Option<String>,
    pub locked: bool,
    pub sleep: bool,
    pub wildcard: bool,
    pub unexpected: bool,
    pub take_stream: bool,
    pub copy_active: bool,
    pub known_memory: bool,
    pub heap: bool,
    pub verify: bool,
    pub notify: bool,
    pub gpu: Option<Gpu>,
}

impl Case {
    /// Moves this side's device buffers to a GPU, or all its buffers if none is on a device.
    pub fn use_gpu(&mut self, gpu: Gpu) {
        let all = self.is_on_host();
        for side in [&mut self.send, &mut self.recv] {
            let vendor = crate::gpu::vendor(side.memory.0);
            if all || ![gpu.memory.0.name(), MemoryType::Host.name()].contains(&vendor) {
                side.memory = gpu.memory;
            }
        }
        self.gpu = Some(gpu);
    }

    fn is_on_host(&self) -> bool {
        [self.send, self.recv].map(|side| side.memory.0) == [MemoryType::Host; 2]
    }

    /// Whether each side polls the last byte of its buffer, to see a put arrive.
    pub fn is_marked(&self) -> bool {
        self.test.is_ping_pong() && self.test.operation() == Operation::Put && !self.notify
    }

    /// The length of one message.
    pub fn size(&self) -> usize {
        self.pieces.iter().copied().fold(0, usize::saturating_add)
    }

    /// The most memory that one message covers.
    pub fn span(&self) -> usize {
        self.size()
            .max(self.stride.saturating_mul(self.pieces.len()))
    }

    /// How many messages a buffer holds. Unless they are verified, all use the same bytes.
    pub fn slots(&self) -> usize {
        if self.verify {
            (VERIFY_BYTES / self.span().max(1)).clamp(1, 256)
        } else {
            1
        }
    }

    /// Refuses what cannot be run. The server calls it too, as it does not trust the client.
    pub fn check(&self) -> Result<()> {
        self.check_limits()?;
        let (name, operation) = (self.test.name(), self.test.operation());
        let layouts = [self.send.layout, self.recv.layout];
        let layouts_in = |allowed: &[Layout]| layouts.iter().all(|it| allowed.contains(it));
        let on_host = self.is_on_host();
        let least = usize::from(operation == Operation::Stream || !operation.is_message());
        ensure!(self.size() >= least, "{name} needs a size of 1 or more");
        ensure!(
            on_host || !self.is_marked(),
            "{name} would poll device memory from the CPU; use -t ucp_put_lat --write_with_imm"
        );
        ensure!(
            !self.notify || matches!(self.test, Test::UcpPutLat | Test::UcpPutBw),
            "--write_with_imm is for ucp_put_lat and ucp_put_bw"
        );

        if self.test.layer() == Layer::Uct {
            ensure!(
                self.transport.is_some(),
                "{name} needs a transport, such as `-x shm`; `ferrux-info -d` lists them"
            );
            ensure!(
                layouts_in(&[Layout::Short, Layout::Bcopy, Layout::Zcopy]),
                "{name} takes -D short, bcopy or zcopy"
            );
            ensure!(
                self.threads == 1 && !self.sleep,
                "-T and -E are for the protocol-level tests"
            );
            if operation == Operation::Active {
                ensure!(on_host, "{name} takes host memory; try ucp_{name}");
                ensure!(
                    self.size() >= 8,
                    "{name} needs a size of 8 or more, as its header counts"
                );
            }
            return Ok(());
        }

        ensure!(
            self.transport.is_none() && self.device.is_none(),
            "-x and -d are for the transport-level tests; for {name} set UCX_TLS and UCX_NET_DEVICES"
        );
        ensure!(
            layouts_in(&[Layout::Contig, Layout::Iov]),
            "{name} takes -D contig or iov"
        );
        if operation.is_atomic() {
            ensure!(matches!(self.size(), 4 | 8), "{name} takes -s 4 or -s 8");
            ensure!(on_host, "{name} takes host memory");
        }
        let contiguous_target = match operation {
            Operation::Stream => self.take_stream,
            _ => !operation.is_message() && !operation.is_list(),
        };
        if contiguous_target && self.recv.layout == Layout::Iov {
            bail!("here {name} has no scattered target; use -D iov,contig");
        }
        Ok(())
    }

    fn check_limits(&self) -> Result<()> {
        ensure!(
            (1..=MAX_PIECES).contains(&self.pieces.len()),
            "-s takes from 1 to {MAX_PIECES} pieces"
        );
        ensure!(
            self.span() <= MAX_SPAN,
            "a message may cover at most {} GiB; lower -s or -i",
            MAX_SPAN >> 30
        );
        ensure!(
            self.stride == 0 || self.pieces.iter().all(|&piece| piece <= self.stride),
            "-i {} is shorter than a piece of -s",
            self.stride
        );
        ensure!(
            (1..=MAX_THREADS).contains(&self.threads),
            "-T takes from 1 to {MAX_THREADS} threads"
        );
        ensure!(
            (1..=MAX_WINDOW).contains(&self.window),
            "-O takes at most {MAX_WINDOW}"
        );
        ensure!(
            self.header <= MAX_ACTIVE_HEADER,
            "-H takes at most {MAX_ACTIVE_HEADER} bytes"
        );
        ensure!(
            (0.0..=100.0).contains(&self.percentile),
            "-R takes a rank from 0 to 100"
        );
        Ok(())
    }
}
