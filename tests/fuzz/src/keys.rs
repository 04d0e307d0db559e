//! Remote keys. A damaged one may reach its own region, and nothing else.

// Maps part of a vector.
#![allow(unsafe_code)]

use arbitrary::Arbitrary;
use ucp::{Access, Atomic, Endpoint, MemoryType, Region, Worker};

use crate::damage::Damage;
use crate::subject::context;

const LEN: usize = 64 << 10;
const GUARD: usize = 4096;

#[derive(Arbitrary, Debug)]
enum Verb {
    Put(u16),
    Get(u16),
    Add,
}

/// A key to damage, and what to try with it.
#[derive(Arbitrary, Debug)]
pub struct Case {
    region: u8,
    accesses: [(Verb, i32); 2],
    damage: Damage,
}

struct Rig {
    endpoint: Endpoint,
    _worker: Worker,
    /// Two writable regions, then two that must stay zero; the caller's memory comes first.
    regions: [Region; 4],
    /// All of the caller's memory, with guards around each region.
    whole: Region,
}

impl Rig {
    fn new() -> Self {
        let context = context("TLS=sm");
        let worker = Worker::new(&context).unwrap();
        let len = 2 * LEN + 3 * GUARD;
        let start = Vec::leak(vec![0_u64; len / 8]).as_mut_ptr().cast::<u8>();
        // SAFETY: each range is inside the vector, which is never freed or used otherwise.
        let map = |at, len, access| unsafe { context.map(start.add(at), len, access) }.unwrap();
        let allocate = |access| context.allocate(LEN, MemoryType::Host, access).unwrap();
        Self {
            endpoint: worker.connect(&worker.address()).unwrap(),
            regions: [
                map(GUARD, LEN, Access::ReadWrite),
                allocate(Access::ReadWrite),
                map(2 * GUARD + LEN, LEN, Access::Read),
                allocate(Access::Read),
            ],
            whole: map(0, len, Access::Read),
            _worker: worker,
        }
    }
}

/// Makes each handle of shared memory name this process.
fn confine(key: &mut [u8]) {
    for at in 0..key.len() {
        if let Some(b".ledger\x20" | b".memory\x20") = key[at..].first_chunk()
            && let Some(process) = key.get_mut(at + 8..at + 12)
        {
            process.copy_from_slice(&std::process::id().to_ne_bytes());
        }
    }
}

fn assert_zero(region: &Region, at: usize, len: usize) {
    let mut bytes = vec![1; len];
    region.read(at, &mut bytes).unwrap();
    assert!(bytes == vec![0; len], "a key has reached too far");
}

impl Case {
    /// Panics on any fault.
    pub fn run(self) {
        thread_local!(static RIG: &'static Rig = Box::leak(Box::new(Rig::new())));
        let rig = RIG.with(|it| *it);
        let region = &rig.regions[usize::from(self.region) % rig.regions.len()];
        let mut bytes = self.damage.to_packed(&region.key());
        confine(&mut bytes);
        let Ok(key) = rig.endpoint.unpack_key(&bytes) else {
            return;
        };
        for (verb, offset) in self.accesses {
            let (to, offset) = (&rig.endpoint, i64::from(offset >> 12) as u64);
            let _ = match verb {
                Verb::Put(len) => to.put(vec![1; len.into()], &key, offset).blocking(),
                Verb::Get(len) => to.get(vec![0; len.into()], &key, offset).blocking(),
                Verb::Add => to.atomic_fetch(Atomic::Add(1_u64), &key, offset).blocking(),
            };
        }
        assert_eq!(rig.endpoint.ended().now(), None);
        assert_zero(&rig.whole, 0, GUARD);
        assert_zero(&rig.whole, GUARD + LEN, LEN + 2 * GUARD);
        assert_zero(&rig.regions[3], 0, LEN);
    }
}
