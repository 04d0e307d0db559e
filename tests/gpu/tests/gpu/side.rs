//! One end of a `ucp` connection. Both ends run the same test, so each does both halves of it.

use std::sync::Arc;

use gpu_tests::{LIBRARY_SETTING, Memory, Origin, Vendor};
use ucp::{Address, Completion, Config, Context, Endpoint, External, Request, Worker};

use crate::process::{Peer, alone, pair, until};
use crate::rig::pattern;

/// Makes `name::shm` and so on from each `fn name(side: &Side)`.
macro_rules! on_every_route {
    (@vendor $(#[$attribute:meta])* $name:ident $route:ident $vendor:ident $messages:literal) => {
        #[test]
        $(#[$attribute])*
        fn $route() {
            Side::through(gpu_tests::Vendor::$vendor, $messages, super::$name);
        }
    };
    ($(#[$attribute:meta])* $name:ident) => {
        mod $name {
            use crate::side::Side;

            #[test]
            $(#[$attribute])*
            fn to_self() {
                Side::to_self(super::$name);
            }

            #[test]
            $(#[$attribute])*
            fn shm() {
                Side::between_processes(&[("TLS", "sm,cuda")], super::$name);
            }

            #[test]
            $(#[$attribute])*
            fn shm_without_ipc() {
                Side::between_processes(&[("TLS", "sm,cuda_copy")], super::$name);
            }

            #[test]
            $(#[$attribute])*
            fn tcp() {
                Side::between_processes(&[("TLS", "tcp,cuda_copy")], super::$name);
            }

            #[test]
            $(#[$attribute])*
            fn tcp_with_ipc() {
                Side::between_processes(&[("TLS", "tcp,cuda")], super::$name);
            }

            on_every_route!(@vendor $(#[$attribute])* $name musa Musa "sm");
            on_every_route!(@vendor $(#[$attribute])* $name supa Supa "sm");
            on_every_route!(@vendor $(#[$attribute])* $name supa_sudrv_tcp Sudrv "tcp");
            on_every_route!(@vendor $(#[$attribute])* $name rocm Hip "sm");
        }
    };
    ($($name:ident),+ $(,)?) => {$(on_every_route!($name);)+};
}

/// One kind of memory for each way that the protocols treat it.
pub const KINDS: [Origin; 4] = [Origin::Host, Origin::Device, Origin::Managed, Origin::Pool];

pub fn pairs_of_kinds() -> impl Iterator<Item = (Origin, Origin)> {
    KINDS.into_iter().flat_map(|a| KINDS.map(|b| (a, b)))
}

pub struct Side<'a> {
    pub endpoint: Endpoint,
    pub worker: Worker,
    pub peer: Option<&'a Peer>,
    /// Seeds for the bytes that this end sends, and for those that it should get.
    pub ours: usize,
    pub theirs: usize,
}

impl<'a> Side<'a> {
    pub fn to_self(test: impl FnOnce(&Side)) {
        alone(&[], || test(&Side::new(&[], None)));
    }

    pub fn between_processes(settings: &[(&str, &str)], test: impl FnOnce(&Side)) {
        pair(|peer| {
            let side = Side::new(settings, Some(peer));
            test(&side);
            side.barrier();
        });
    }

    /// Between processes that know only this vendor's GPUs.
    pub fn through(vendor: Vendor, messages: &str, test: impl FnOnce(&Side)) {
        let (transports, (setting, library)) = ([messages, vendor.name()], vendor.driver());
        let settings = [("TLS", &*transports.join(",")), (&setting, library)];
        Self::between_processes(&settings, test);
    }

    pub fn new(settings: &[(&str, &str)], peer: Option<&'a Peer>) -> Self {
        let common = [
            ("NET_DEVICES", "lo"),
            (LIBRARY_SETTING, gpu_tests::library()),
        ];
        let set = |config: Config, (key, value): &(&str, &str)| config.set(key, value).unwrap();
        let config = common.iter().chain(settings).fold(Config::default(), set);
        let worker = Worker::new(&Context::with_config(config).unwrap()).unwrap();
        let own = worker.address();
        let other = peer.map(|peer| Address::from_bytes(&peer.exchange(own.as_bytes())).unwrap());
        Self {
            endpoint: worker.connect(&other.unwrap_or(own)).unwrap(),
            worker,
            peer,
            ours: peer.map_or(0, |peer| peer.first.into()),
            theirs: peer.map_or(0, |peer| (!peer.first).into()),
        }
    }

    pub fn exchange(&self, bytes: &[u8]) -> Vec<u8> {
        self.peer.map_or(bytes.to_vec(), |peer| {
            peer.send(bytes);
            peer.receive_while(|| _ = self.worker.progress())
        })
    }

    pub fn barrier(&self) {
        self.exchange(&[]);
    }

    pub fn until(&self, mut done: impl FnMut() -> bool) {
        until(|| (0..32).any(|_| (self.worker.progress(), done()).1));
    }

    pub fn finish<B: Send>(&self, request: Request<B>) -> Completion<B> {
        self.until(|| request.is_done());
        request.wait()
    }

    /// Exchanges a checked message, between fresh buffers.
    pub fn swap(&self, origin: Origin, len: usize) {
        self.swap_between(
            &Arc::new(Memory::new(origin, len)),
            &holding(origin, &vec![0; len]),
            0,
        );
    }

    pub fn swap_between(&self, source: &Arc<Memory>, target: &Arc<Memory>, seed: usize) {
        let len = source.size();
        source.write(0, &pattern(self.ours + 2 * seed, len));
        let receiving = self.worker.recv(1, self.part(target, 0, len)).start();
        let sending = self.endpoint.send(1, self.part(source, 0, len)).start();
        self.finish(receiving).unwrap();
        self.finish(sending).unwrap();
        assert!(target.to_vec() == pattern(self.theirs + 2 * seed, len));
    }

    /// A part of `memory` as a buffer.
    pub fn part(&self, memory: &Arc<Memory>, offset: usize, len: usize) -> External<Arc<Memory>> {
        let start = (memory.address() + offset) as *mut u8;
        let memory_type = self.worker.context().memory_type(start);
        // SAFETY: the buffer keeps the memory alive, and tests touch it only between operations.
        unsafe { External::new(Arc::clone(memory), start, len, memory_type) }
    }
}

pub fn holding(origin: Origin, bytes: &[u8]) -> Arc<Memory> {
    Arc::new(Memory::holding(origin, bytes))
}
