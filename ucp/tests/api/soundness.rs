//! Safe code stays safe when it drops, forgets, panics or comes back in.

use std::cell::{Cell, RefCell};
use std::mem;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::rc::Rc;
use std::sync::Arc;

use ucp::{Access, Datatype, Packed, Status, Worker};

use crate::harness::*;

on_every_route!(
    a_dropped_request_frees_its_buffer_when_it_is_over,
    a_forgotten_request_keeps_its_buffer,
    a_handlers_panic_ends_a_borrow_and_nothing_else,
    everything_outlives_the_worker,
    a_buffers_destructor_may_use_the_worker,
);
once!(
    a_handler_drops_its_own_worker,
    a_datatype_that_uses_the_worker_fails,
    a_datatypes_panic_is_contained_even_if_its_payload_panics,
    a_forged_key_reaches_nothing_in_this_process,
);

const LEN: usize = 4 << 20;

fn a_dropped_request_frees_its_buffer_when_it_is_over(route: Route) {
    let pair = Pair::new(route);
    let bytes: Arc<[u8]> = pattern(1, LEN).into();
    for steps in 0..12 {
        let receive = pair.b.recv(steps, vec![0; LEN]).start();
        let send = pair.ab.send(steps, bytes.clone()).start();
        (0..steps / 2).for_each(|_| _ = pair.progress());
        if steps % 2 == 0 {
            drop((send, receive));
        } else {
            drop((receive, send));
        }
        // These are likely to take the freed buffer's place.
        let bystanders = [0; 2].map(|_| vec![0; LEN]);
        pair.until(|| Arc::strong_count(&bytes) == 1);
        pair.exchange(LEN);
        bystanders
            .iter()
            .for_each(|bytes| assert_same(bytes, &vec![0; LEN]));
    }
}

fn a_forgotten_request_keeps_its_buffer(route: Route) {
    let pair = Pair::new(route);
    let (region, _) = pair.region(LEN, Access::ReadWrite);
    mem::forget(pair.b.recv(1, region.slice(..).unwrap()).start());
    mem::forget(pair.ab.send(1, pattern(1, LEN)).start());
    pair.until(|| contents(&region) == pattern(1, LEN));
    pair.exchange(LEN);
}

fn a_handlers_panic_ends_a_borrow_and_nothing_else(route: Route) {
    let pair = Pair::new(route);
    let calls = Rc::new(Cell::new(0));
    let count = calls.clone();
    pair.b.on_active(1, move |_, _| {
        assert_ne!(count.replace(count.get() + 1), 0, "a handler's fault")
    });
    for _ in 0..2 {
        pair.ab.send_active(1, &[], ()).blocking().unwrap();
    }
    let mut borrowed = [0; 8];
    catch_unwind(AssertUnwindSafe(|| {
        pair.b.recv(5, &mut borrowed).blocking()
    }))
    .unwrap_err();

    // The receive is gone, and the handler is not.
    pair.ab.send(5, "intruder").blocking().unwrap();
    pair.until(|| pair.b.probe(5).now().is_some() && calls.get() == 2);
    assert_eq!(borrowed, [0; 8]);
}

fn everything_outlives_the_worker(route: Route) {
    let pair = Pair::new(route);
    let (region, key) = pair.region(8, Access::ReadWrite);
    let requests = [
        pair.ab.send_sync(1, vec![1; 8]).start(),
        pair.a.recv(2, vec![2; 8]).start(),
    ];
    let signal = pair.a.signal();
    let Pair { ab, a, b, .. } = pair;
    drop((a, b));
    for (fill, request) in (1..).zip(requests) {
        let failed = request.wait().unwrap_err();
        assert_eq!(
            (failed.status, failed.buffer),
            (Status::Canceled, vec![fill; 8])
        );
    }
    assert_eq!(
        status(ab.clone().put("late", &key, 0).blocking()),
        Err(Status::Closed)
    );
    assert_eq!(ab.ended().blocking(), Status::Closed);
    assert_eq!(contents(&region), [0; 8]);
    signal.send();
}

/// Runs a closure when it is converted or dropped.
struct Meddler<F: FnMut() + Send>(F, bool);

impl<F: FnMut() + Send> Datatype for Meddler<F> {
    fn packed_len(&self) -> usize {
        8
    }

    fn pack(&mut self, _: usize, into: &mut [u8]) {
        into.fill(0);
        if self.1 {
            self.0();
        }
    }

    fn unpack(&mut self, _: usize, _: &[u8]) -> Result<(), Status> {
        Ok(())
    }
}

impl<F: FnMut() + Send> Drop for Meddler<F> {
    fn drop(&mut self) {
        self.0();
    }
}

fn a_buffers_destructor_may_use_the_worker(route: Route) {
    let pair = Pair::multi(route, &[]);
    let endpoint = pair.ab.clone();
    let farewell = Meddler(move || endpoint.send(2, "freed").start().detach(), false);
    pair.ab.send_sync(1, Packed::new(farewell)).start().detach();
    pair.finish(pair.b.recv(1, vec![0; 8]).start()).unwrap();
    assert_eq!(
        pair.finish(pair.b.recv(2, vec![0; 8]).start())
            .unwrap()
            .bytes(),
        b"freed"
    );
}

fn a_datatype_that_uses_the_worker_fails() {
    let pair = Pair::multi(Route::Shm, &[]);
    let meddler = Meddler(|| _ = pair.a.progress(), true);
    assert_eq!(
        status(pair.ab.send(1, Packed::new(meddler)).blocking()),
        Err(Status::InvalidParam)
    );
    pair.exchange(8);
}

fn a_handler_drops_its_own_worker() {
    let worker = Route::ToSelf.worker();
    let endpoint = worker.connect(&worker.address()).unwrap();
    let never = worker.recv(1, ()).start();
    let owner = Rc::new(RefCell::new(None::<Worker>));
    let captive = owner.clone();
    worker.on_active(1, move |worker, message| {
        drop(captive.take());
        worker.progress();
        assert_eq!(message.payload(), Some(&b"last"[..]));
    });
    owner.replace(Some(worker));
    (0..2).for_each(|_| endpoint.send_active(1, &[], "last").start().detach());
    assert_eq!(status(never.wait()), Err(Status::Canceled));
    assert_eq!(Rc::strong_count(&owner), 1);
}

/// A region stands in for the ledger, with a record of memory that was never offered.
fn a_forged_key_reaches_nothing_in_this_process() {
    let pair = Pair::new(Route::ToSelf);
    let (region, _) = pair.region(4096, Access::ReadWrite);
    let victim = vec![0_u8; 64 << 10];
    let record = [7, victim.as_ptr() as u64, victim.len() as u64, 3].map(u64::to_ne_bytes);
    region.write(0, record.as_flattened()).unwrap();

    let real = region.key();
    let handle = real.windows(7).position(|it| it == b".memory").unwrap() + 7;
    let handle = &real[handle..][..1 + usize::from(real[handle])];
    let rest = [0, 0, 0, 0, 0, 0, 3, 0];
    let fields = [&real[..16], record[..3].as_flattened(), &rest].concat();
    let mut forged = [&fields[..], b"\x07.ledger", handle, b"\x04self\0"].concat();
    forged[4] = forged.len() as u8;

    let key = pair.ab.unpack_key(&forged).unwrap();
    let put = pair.ab.put(vec![1; victim.len()], &key, 0).start();
    let verdict = status(pair.finish(put)).and(status(pair.finish(pair.ab.flush().start())));
    assert_eq!(verdict, Err(Status::InvalidKey));
    assert!(std::hint::black_box(victim).iter().all(|&byte| byte == 0));
}

fn a_datatypes_panic_is_contained_even_if_its_payload_panics() {
    struct Bomb;

    impl Drop for Bomb {
        fn drop(&mut self) {
            panic!("the payload was dropped");
        }
    }

    let (pair, mut armed) = (Pair::new(Route::Shm), true);
    let once = move || {
        if mem::take(&mut armed) {
            std::panic::panic_any(Bomb);
        }
    };
    let sent = pair.ab.send(1, Packed::new(Meddler(once, true))).blocking();
    assert_eq!(status(sent), Err(Status::InvalidParam));
    pair.exchange(8);
}
