//! Paths that are barred: what stands in for them, and what is said about it.

use std::{fs, process};

use rustix::process::{DumpableBehavior, set_dumpable_behavior};
use rustix::thread::{CapabilitySet, capabilities, set_capabilities};
use ucp::{Access, Address, Status, Worker};

use crate::harness::*;

between_workers!(a_restarted_peer_refuses_its_old_address_and_keys);
once!(
    the_network_stands_in_for_shared_memory_with_one_warning,
    denied_cross_memory_attach_gives_way_to_copies_with_one_warning,
    a_peer_cannot_pass_our_memory_off_as_its_own,
    a_failure_names_the_peer_and_each_route,
    another_version_names_the_peer_and_both_versions,
);

/// Takes the process's log.
struct Log(tempfile::NamedTempFile);

impl Log {
    fn new() -> Self {
        Self(tempfile::NamedTempFile::new().unwrap())
    }

    fn setting(&self) -> (&str, &str) {
        ("LOG_FILE", self.0.path().to_str().unwrap())
    }

    #[track_caller]
    fn expect_one_line_with(&self, words: &[&str]) {
        let text = fs::read_to_string(&self.0).unwrap();
        let complete = words.iter().all(|word| text.contains(word));
        assert!(text.lines().count() == 1 && complete, "{text}");
    }
}

fn this_process() -> String {
    format!(":{})", process::id())
}

/// A worker's address as it would be in another network namespace, for `shm` alone.
fn out_of_shared_memorys_reach(worker: &Worker) -> Address {
    let mut bytes = worker.address().as_bytes().to_vec();
    let entry = bytes.windows(4).position(|it| it == b"\x03shm").unwrap();
    // Past the name, the length, the version and the host.
    bytes[entry + 4 + 1 + 1 + 16] ^= 1;
    Address::from_bytes(&bytes).unwrap()
}

fn the_network_stands_in_for_shared_memory_with_one_warning() {
    alone(|| {
        let log = Log::new();
        let worker = |setting| Worker::new(&context(&[log.setting(), setting])).unwrap();
        let (plain, peer) = (worker(("TLS", "all")), worker(("TLS", "all")));
        let address = out_of_shared_memorys_reach(&peer);
        let words = ["shm", "UCX_SHM_SOCKET_DIR", &this_process()];

        let strict = worker(("FALLBACK", " Error"));
        let error = strict.connect(&address).unwrap_err();
        assert_eq!(error.status(), Status::Unreachable);
        assert!(words.iter().all(|it| error.to_string().contains(it)));
        // What either end has chosen is no fall-back.
        let by_choice = worker(("TLS", "tcp"));
        strict.connect(&by_choice.address()).unwrap();
        by_choice.connect(&address).unwrap();
        worker(("FALLBACK", "quiet")).connect(&address).unwrap();
        assert_eq!(fs::read_to_string(&log.0).unwrap(), "");

        for _ in 0..3 {
            assert_eq!(plain.connect(&address).unwrap().transports()[0], "tcp");
        }
        log.expect_one_line_with(&words);
    });
}

fn denied_cross_memory_attach_gives_way_to_copies_with_one_warning() {
    const LEN: usize = 4 << 20;
    let log = Log::new();
    let worker = |fallback| {
        let settings = [log.setting(), ("FALLBACK", fallback)];
        Worker::new(&Route::Cma.context(&settings)).unwrap()
    };
    alone(|| {
        let lenient = worker("warn");
        if let Some(parent) = parent(&lenient.address()) {
            let endpoint = lenient.connect(&parent).unwrap();
            for round in 0..4 {
                endpoint.send(1, pattern(round, LEN)).blocking().unwrap();
                set_dumpable_behavior(DumpableBehavior::NotDumpable).unwrap();
            }
            let strict = lenient.claim(2).blocking().recv(vec![0; 4096]).start();
            let strict = Address::from_bytes(strict.wait().unwrap().bytes()).unwrap();
            let endpoint = lenient.connect(&strict).unwrap();
            endpoint.send(1, pattern(0, LEN)).start().detach();
            endpoint.ended().blocking();
            return;
        }
        let child = Child::spawn(&lenient.address());
        // Root would be let in. This changes only the test's own thread.
        let mut rights = capabilities(None).unwrap();
        rights.effective.remove(CapabilitySet::SYS_PTRACE);
        set_capabilities(None, rights).unwrap();
        let endpoint = lenient.connect(&child.address).unwrap();
        for round in 0..4 {
            let got = lenient.recv(1, vec![0; LEN]).start().wait().unwrap();
            assert_same(got.bytes(), &pattern(round, LEN));
            assert!(round > 0 || endpoint.transports() == ["shm", "cma"]);
        }
        assert_eq!(endpoint.transports(), ["shm"]);
        log.expect_one_line_with(&["WARN", "cma", "denied"]);

        let strict = worker("error");
        let (refusing, address) = (strict.connect(&child.address).unwrap(), strict.address());
        endpoint.send(2, address.as_bytes()).blocking().unwrap();
        let receive = strict.recv(1, vec![0; LEN]).start().wait();
        assert_eq!(status(receive), Err(Status::Unreachable));
        assert!(refusing.explain().contains("UCX_FALLBACK=error"));
    });
}

fn a_peer_cannot_pass_our_memory_off_as_its_own() {
    const LEN: usize = 4 << 20;
    let worker = Worker::new(&Route::Cma.context(&[("FALLBACK", "quiet")])).unwrap();
    if let Some(parent) = parent(&worker.address()) {
        worker.recv(1, ()).blocking().unwrap();
        let endpoint = worker.connect(&parent).unwrap();
        endpoint.send(2, pattern(2, LEN)).blocking().unwrap();
        endpoint.ended().blocking();
        return;
    }
    let (ours, child) = (worker.address(), Child::spawn(&worker.address()));
    let entry = |address: &Address| {
        let bytes = address.as_bytes();
        let start = bytes.windows(4).position(|it| it == b"\x03cma").unwrap() + 5;
        start..start + usize::from(bytes[start - 1])
    };
    let mut forged = child.address.as_bytes().to_vec();
    forged[entry(&child.address)].copy_from_slice(&ours.as_bytes()[entry(&ours)]);
    let endpoint = worker.connect(&Address::from_bytes(&forged).unwrap());
    let endpoint = endpoint.unwrap();
    endpoint.send(1, ()).blocking().unwrap();
    let got = worker.recv(2, vec![0; LEN]).start().wait().unwrap();
    assert_same(got.bytes(), &pattern(2, LEN));
    assert_eq!(endpoint.transports(), ["shm"]);

    // The same with a key, which names one of our own regions.
    let target = Target::new(worker.context(), true, 64, Access::ReadWrite);
    let mut forged = target.region.key();
    forged[8..16].copy_from_slice(&child.address.as_bytes()[16..24]);
    assert_eq!(endpoint.unpack_key(&forged).unwrap().as_ptr(), None);
}

fn a_failure_names_the_peer_and_each_route() {
    alone(|| {
        let log = Log::new();
        let worker = || Worker::new(&context(&[log.setting(), ("TLS", "tcp")])).unwrap();
        let (gone, here) = (worker().address(), worker());
        let endpoint = here.connect(&gone).unwrap();
        let send = endpoint.send_sync(1, ()).blocking();
        assert_eq!(status(send), Err(Status::Unreachable));
        let words = [&this_process(), "127.0.0.1:", "[::1]:", "nothing listens"];
        assert!(words.iter().all(|it| endpoint.explain().contains(it)));
        log.expect_one_line_with(&words);
    });
}

fn another_version_names_the_peer_and_both_versions() {
    let address = Route::Shm.worker().address();
    let mut bytes = address.as_bytes().to_vec();
    let ours = std::mem::replace(&mut bytes[3], 200);
    let text = Address::from_bytes(&bytes).unwrap_err().to_string();
    let name = format!("{address:?}")
        .replace("Address(", "worker ")
        .replace(')', "");
    for word in [name, "version 200".into(), format!("version {ours}")] {
        assert!(text.contains(&word), "{text}");
    }
}

fn a_restarted_peer_refuses_its_old_address_and_keys(route: Route) {
    let worker = route.worker();
    if let Some(parent) = parent(&worker.address()) {
        let endpoint = worker.connect(&parent).unwrap();
        let target = Target::new(worker.context(), true, 64, Access::ReadWrite);
        endpoint.send(1, target.region.key()).blocking().unwrap();
        loop {
            worker.wait(None);
        }
    }
    let start = || {
        let child = Child::spawn(&worker.address());
        let endpoint = worker.connect(&child.address).unwrap();
        let packed = worker.recv(1, vec![0; 4096]).start().wait().unwrap();
        let key = endpoint.unpack_key(packed.bytes()).unwrap();
        (child, endpoint, packed, key)
    };
    let (mut first, _, old_packed, old_key) = start();
    first.kill();
    let (_second, endpoint, _, key) = start();

    let old = worker.connect(&first.address).map_err(|it| it.status());
    let old = old.and_then(|endpoint| status(endpoint.send_sync(1, ()).blocking()));
    assert_eq!(old, Err(Status::Unreachable));
    let unpacked = endpoint.unpack_key(old_packed.bytes());
    assert_eq!(unpacked.unwrap_err().status(), Status::InvalidKey);
    let put = endpoint.put("old", &old_key, 0).blocking();
    assert_eq!(status(put), Err(Status::InvalidKey));
    let got = endpoint.get(vec![1; 64], &key, 0).start().wait().unwrap();
    assert_eq!(got.buffer, [0; 64]);
}

#[test]
#[ignore = "needs user namespaces"]
fn containers_that_share_only_a_directory_use_shared_memory() {
    const CONTAINER: &str = "unshare --map-root-user --net --ipc --mount --pid --kill-child \
                             --mount-proc";
    const FULL: &str =
        "mount -t tmpfs -o size=4k full /dev/shm && head -c 4k /dev/zero >/dev/shm/x";
    let name = "api::detours::containers_that_share_only_a_directory_use_shared_memory";
    run(name, || {
        let directory = env!("CARGO_TARGET_TMPDIR");
        // The path of a socket is short, and may differ from one container to the next.
        let directory = fs::File::open(directory).unwrap();
        let path = format!(
            "/proc/self/fd/{}",
            std::os::fd::AsRawFd::as_raw_fd(&directory)
        );
        let settings = [("SHM_SOCKET_DIR", &path[..]), ("TLS", "sm")];
        let worker = Worker::new(&context(&settings)).unwrap();
        if let Some(parent) = parent(&worker.address()) {
            let endpoint = worker.connect(&parent).unwrap();
            for len in sizes() {
                endpoint.send(1, pattern(1, len)).blocking().unwrap();
            }
            return;
        }
        let script = format!("{FULL} && exec \"$0\" \"$@\"");
        let launcher = CONTAINER.split_whitespace().chain(["sh", "-c", &script]);
        let mut child = Child::spawn_under(&launcher.collect::<Vec<_>>(), &worker.address());
        let endpoint = worker.connect(&child.address).unwrap();
        assert_eq!(endpoint.transports(), ["shm"]);
        for len in sizes() {
            let got = worker.recv(1, vec![0; len]).start().wait().unwrap();
            assert_same(got.bytes(), &pattern(1, len));
        }
        until(|| child.passed().is_some());
        assert_eq!(child.passed(), Some(true));
    });
}
