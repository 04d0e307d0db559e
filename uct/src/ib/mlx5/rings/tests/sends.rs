use std::io::Write;
use std::process::{Command, Stdio};
use std::{array, thread};

use proptest::prelude::*;
use proptest::test_runner::TestRng;
use zerocopy::{Immutable, IntoBytes};

use super::{BLOCK, Shared, seeded};
use crate::ib::mlx5::rings::{BlueFlame, Control, SendRing, Vector};
use crate::ib::mlx5::sys::QpView;
use crate::ib::queue::{Remote, Span, Work};

const SEND: u64 = 0;
const WRITE: u64 = 1;
const READ: u64 = 2;
const FETCH_ADD: u64 = 3;
const CONNECTED: u64 = 0;
const DYNAMIC: u64 = 1;
const DATAGRAM: u64 = 2;

const NUMBER: u32 = 0xab_cdef;

/// As in `tests/mlx5/programs/setters.c`.
#[derive(Debug, IntoBytes, Immutable)]
#[repr(C)]
struct Request {
    verb: u64,
    way: u64,
    signal: u64,
    carried: u64,
    index: u64,
    qp: u64,
    immediate: u64,
    address: u64,
    len: u64,
    lkey: u64,
    remote: u64,
    rkey: u64,
    operand: u64,
    compare: u64,
    target: u64,
    key: u64,
    path: [u8; 48],
    bytes: [u8; 256],
}

impl Request {
    fn random(rng: &mut TestRng, index: u64) -> Self {
        let mut path: [u8; 48] = array::from_fn(|_| rng.next_u32() as u8);
        // The setter has no say in these reserved bytes.
        path[16..20].fill(0);
        let bytes = array::from_fn(|_| rng.next_u32() as u8);
        let mut below = |bound| rng.next_u64() % bound;
        let way = below(3);
        let verb = if way == DATAGRAM { SEND } else { below(5) };
        let carried = u64::from(verb <= WRITE && below(3) > 0);
        let longest = match (carried, below(2)) {
            (_, 0) => 48,
            (1, _) => SendRing::max_inline(way != CONNECTED) as u64,
            _ => 1 << 30,
        };
        let shortest = u64::from(way == DATAGRAM && carried == 0);
        let [address, remote, operand, compare, key] = [u64::MAX; 5].map(&mut below);
        Self {
            signal: below(2),
            qp: NUMBER.into(),
            immediate: below(1 << 32),
            len: below(longest + 1).max(shortest),
            lkey: below(1 << 32),
            rkey: below(1 << 32),
            target: below(1 << 24),
            verb,
            way,
            carried,
            index,
            address,
            remote,
            operand,
            compare,
            key,
            path,
            bytes,
        }
    }

    fn post(&self, ring: &mut SendRing, flame: &mut BlueFlame) {
        let (path, target) = (Vector::new(self.path), self.target as u32);
        let vector = match self.way {
            CONNECTED => None,
            DYNAMIC => Some(&path.to_target(target, self.key)),
            _ => Some(&path.to_datagrams(target, self.key as u32)),
        };
        let (signal, immediate) = (self.signal != 0, self.immediate as u32);
        let word = Remote {
            address: self.remote,
            rkey: self.rkey as u32,
        };
        if self.carried != 0 {
            let bytes = &self.bytes[..self.len as usize];
            let (front, back) = bytes.split_at(bytes.len() / 3);
            let message = Control::message(immediate, signal);
            return match (self.verb, self.way, bytes.split_first_chunk::<12>()) {
                (WRITE, ..) => ring.post_write(flame, vector, bytes, word, signal),
                (_, DATAGRAM, _) if let Some((&lead, rest)) = bytes.split_first_chunk::<26>() => {
                    ring.post_short(flame, Control::datagram(signal), vector, lead, rest)
                }
                (_, DATAGRAM, _) => {
                    ring.post_inline(flame, Control::datagram(signal), vector, [front, &[], back])
                }
                (_, _, Some((&head, rest))) => ring.post_short(flame, message, vector, head, rest),
                _ => ring.post_inline(flame, message, vector, [bytes]),
            };
        }
        let span = Span {
            address: self.address as usize,
            len: self.len as u32,
            lkey: self.lkey as u32,
        };
        let work = match self.verb {
            SEND => Work::Send(immediate, span),
            WRITE => Work::Write(span, word),
            READ => Work::Read(span, word),
            FETCH_ADD => Work::FetchAdd(span, word, self.operand),
            _ => Work::CompareSwap {
                result: span,
                word,
                compare: self.compare,
                swap: self.operand,
            },
        };
        // SAFETY: no card reads the ring.
        unsafe {
            match vector.filter(|_| self.way == DATAGRAM) {
                Some(vector) => ring.post_datagram(flame, vector, span, signal),
                None => ring.post(flame, work, vector, signal),
            }
        }
    }
}

/// A ring of 16 blocks.
struct Rig {
    ring: SendRing,
    flame: BlueFlame,
    blocks: Shared,
    record: Shared,
    register: Shared,
}

impl Rig {
    fn new(half: u32, blue_flame: bool) -> Self {
        let [blocks, record, register] = [16 * BLOCK, 8, 512].map(Shared::new);
        let view = QpView {
            dbrec: record.start.cast(),
            sq_buf: blocks.start,
            sq_blocks: 16,
            sq_stride: BLOCK as u32,
            bf_reg: register.start,
            bf_size: half,
            ..Default::default()
        };
        // SAFETY: the memory is new and is never freed.
        let ring = unsafe { SendRing::new(&view, NUMBER, blue_flame) }.unwrap();
        Self {
            ring,
            flame: BlueFlame::default(),
            blocks,
            record,
            register,
        }
    }

    /// Posts a request, and returns it with the blocks by which the record has advanced.
    fn post(&mut self, rng: &mut TestRng) -> (Request, Vec<u8>) {
        let before = self.record.number(4, 4);
        let request = Request::random(rng, before);
        request.post(&mut self.ring, &mut self.flame);
        let after = self.record.number(4, 4);
        assert!(after < 1 << 16 && self.record.number(0, 4) == 0);
        let count = usize::from((after as u16).wrapping_sub(before as u16));
        (
            request,
            self.blocks.read(before as usize * BLOCK, count * BLOCK),
        )
    }
}

/// There are enough requests to overflow the 16 bits of the block count.
#[test]
#[ignore = "needs the headers of libibverbs-dev"]
fn requests_match_the_setters_of_the_header() {
    let (mut rig, mut rng) = (Rig::new(256, true), seeded());
    let (requests, written): (Vec<_>, Vec<_>) = (0..40_000).map(|_| rig.post(&mut rng)).unzip();
    assert!(written.iter().map(Vec::len).sum::<usize>() > BLOCK << 16);

    let mut setters = Command::new(mlx5_tests::program("setters"));
    let mut child = setters
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .spawn()
        .unwrap();
    let (mut input, bytes) = (child.stdin.take().unwrap(), requests.as_bytes());
    let output = thread::scope(|scope| {
        scope.spawn(move || input.write_all(bytes).unwrap());
        child.wait_with_output().unwrap().stdout
    });
    let mut rest = &output[..];
    for (request, ours) in requests.iter().zip(written) {
        let len = u16::from_ne_bytes(rest.split_off(..2).unwrap().try_into().unwrap()).into();
        assert_eq!(
            ours.len(),
            usize::next_multiple_of(len, BLOCK),
            "{request:x?}"
        );
        assert_eq!(&ours[..len], rest.split_off(..len).unwrap(), "{request:x?}");
    }
    assert!(rest.is_empty());
}

#[test]
fn the_halves_of_the_register_take_turns_and_get_what_fits() {
    for (half, blue_flame) in [(256, true), (128, true), (256, false), (0, true)] {
        let (mut rig, mut rng) = (Rig::new(half as u32, blue_flame), seeded());
        for turn in 0..500 {
            let mut expected = [0x5a; 512];
            rig.register.write(0, &expected);
            let blocks = rig.post(&mut rng).1;
            let len = if blue_flame && blocks.len() <= half {
                blocks.len()
            } else {
                8
            };
            expected[turn % 2 * half..][..len].copy_from_slice(&blocks[..len]);
            assert_eq!(rig.register.read(0, 512), expected, "{half} {blue_flame}");
        }
    }
}
