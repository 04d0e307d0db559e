//! Scatter-gather lists, and values that pack themselves.

use std::cell::RefCell;
use std::rc::Rc;

use fastrand::Rng;
use ucp::{Access, Datatype, Packed, Status};

use crate::harness::*;

on_every_route!(
    lists_are_cut_differently_at_each_end,
    a_strided_value_packs_and_unpacks,
    short_messages_in_pieces_wait_for_a_full_link,
    puts_gets_and_streams_take_every_datatype,
    a_datatypes_error_or_panic_fails_only_its_operation,
);

fn cut(rng: &mut Rng, mut bytes: &[u8]) -> Vec<Vec<u8>> {
    let mut parts = vec![Vec::new()];
    let max_shift = bytes.len().max(4).ilog2() - 1;
    while !bytes.is_empty() {
        let len = random_size(rng, max_shift).min(bytes.len());
        parts.push(bytes.split_off(..len).unwrap().to_vec());
    }
    parts
}

fn lists_are_cut_differently_at_each_end(route: Route) {
    let (pair, mut rng) = (Pair::new(route), Rng::with_seed(1));
    for len in sizes() {
        let (bytes, zeros) = (pattern(1, len), vec![0; len]);
        let sends = [0; 2].map(|_| pair.ab.send(1, cut(&mut rng, &bytes)).start());
        let plain = pair.ab.send(1, bytes.clone()).start();
        let flat = pair.b.recv(1, zeros.clone()).start();
        for receive in [0; 2].map(|_| pair.b.recv(1, cut(&mut rng, &zeros)).start()) {
            let got = pair.finish(receive).unwrap();
            assert_eq!(got.len, len);
            assert_same(&got.buffer.concat(), &bytes);
        }
        assert_same(pair.finish(flat).unwrap().bytes(), &bytes);
        sends
            .into_iter()
            .for_each(|send| drop(pair.finish(send).unwrap()));
        pair.finish(plain).unwrap();
    }
    let (mut head, mut tail) = ([0; 2], [0; 4]);
    pair.ab.send(1, ["abc", "", "def"]).blocking().unwrap();
    pair.finish(pair.ab.flush().start()).unwrap();
    pair.b
        .recv(1, [&mut head[..], &mut tail[..]])
        .blocking()
        .unwrap();
    assert_eq!((&head, &tail), (b"ab", b"cdef"));
}

/// Rows of which only the first `WIDTH` bytes travel.
struct Rows {
    storage: Vec<u8>,
    len: usize,
    /// What happens once the offset reaches this.
    fault: Option<(usize, Fault)>,
}

#[derive(Clone, Copy)]
enum Fault {
    Error,
    Panic,
}

impl Rows {
    const WIDTH: usize = 1000;
    const STRIDE: usize = 1024;

    fn holding(bytes: &[u8]) -> Packed<Self> {
        let storage = vec![0; bytes.len().div_ceil(Self::WIDTH) * Self::STRIDE];
        let (len, fault) = (bytes.len(), None);
        let mut rows = Self {
            storage,
            len,
            fault,
        };
        rows.unpack(0, bytes).unwrap();
        Packed::new(rows)
    }

    fn faulty(len: usize, fault: Fault) -> Packed<Self> {
        let mut rows = Self::holding(&pattern(1, len));
        rows.fault = Some((len / 2, fault));
        rows
    }

    fn bytes(&mut self) -> Vec<u8> {
        let mut bytes = vec![0; self.len];
        self.pack(0, &mut bytes);
        bytes
    }

    /// The storage from packed `offset` to the end of its row, or to `end`.
    fn run(&mut self, offset: usize, end: usize) -> Result<&mut [u8], Status> {
        match self.fault {
            Some((at, Fault::Error)) if end > at => return Err(Status::OutOfRange),
            Some((at, Fault::Panic)) if end > at => panic!("a datatype's fault"),
            _ => assert!(end <= self.len),
        }
        let (row, column) = (offset / Self::WIDTH, offset % Self::WIDTH);
        let len = (Self::WIDTH - column).min(end - offset);
        Ok(&mut self.storage[row * Self::STRIDE + column..][..len])
    }
}

impl Datatype for Rows {
    fn packed_len(&self) -> usize {
        self.len
    }

    fn pack(&mut self, offset: usize, mut into: &mut [u8]) {
        let end = offset + into.len();
        while !into.is_empty() {
            let run = self.run(end - into.len(), end).unwrap();
            into.split_off_mut(..run.len())
                .unwrap()
                .copy_from_slice(run);
        }
    }

    fn unpack(&mut self, offset: usize, mut bytes: &[u8]) -> Result<(), Status> {
        let end = offset + bytes.len();
        while !bytes.is_empty() {
            let run = self.run(end - bytes.len(), end)?;
            run.copy_from_slice(bytes.split_off(..run.len()).unwrap());
        }
        Ok(())
    }
}

fn a_strided_value_packs_and_unpacks(route: Route) {
    let pair = Pair::new(route);
    for len in sizes() {
        let (bytes, zeros) = (pattern(1, len), vec![0; len]);
        let sends = [0; 2].map(|_| pair.ab.send(1, Rows::holding(&bytes)).start());
        let plain = pair.ab.send(1, bytes.clone()).start();
        assert_same(
            pair.finish(pair.b.recv(1, zeros.clone()).start())
                .unwrap()
                .bytes(),
            &bytes,
        );
        for receive in [0; 2].map(|_| pair.b.recv(1, Rows::holding(&zeros)).start()) {
            assert_same(&pair.finish(receive).unwrap().buffer.bytes(), &bytes);
        }
        sends
            .into_iter()
            .for_each(|send| drop(pair.finish(send).unwrap()));
        pair.finish(plain).unwrap();
    }
}

fn short_messages_in_pieces_wait_for_a_full_link(route: Route) {
    let (pair, mut rng) = (Pair::new(route), Rng::with_seed(1));
    let actives = Rc::new(RefCell::new(Vec::new()));
    let kept = actives.clone();
    pair.b
        .on_active(1, move |_, message| kept.borrow_mut().push(message));
    let messages: Vec<_> = (0..scaled(2000u64))
        .map(|seed| pattern(seed, rng.usize(..6000)))
        .collect();

    // The first that finds no room is a tagged message in one round, and an active one in the other.
    pair.exchange(8);
    for bytes in &messages {
        pair.ab.send(2, Rows::holding(bytes)).start().detach();
    }
    for bytes in &messages {
        let got = pair.finish(pair.b.recv(2, vec![0; 6000]).start()).unwrap();
        assert_same(got.bytes(), bytes);
    }
    pair.exchange(8);
    for bytes in &messages {
        let send = pair.ab.send_active(1, b"head", cut(&mut rng, bytes));
        send.start().detach();
    }
    pair.until(|| actives.borrow().len() == messages.len());
    for (message, bytes) in actives.take().into_iter().zip(&messages) {
        assert_eq!(message.header(), b"head");
        let got = pair.finish(message.recv(vec![0; 6000]).start()).unwrap();
        assert_same(got.bytes(), bytes);
    }
}

fn puts_gets_and_streams_take_every_datatype(route: Route) {
    let (pair, mut rng) = (Pair::new(route), Rng::with_seed(1));
    for (mapped, len) in [false, true]
        .into_iter()
        .flat_map(|m| [(m, 100), (m, 300_000)])
    {
        let (target, key) = pair.target(mapped, len, Access::ReadWrite);
        let (first, second, zeros) = (pattern(1, len), pattern(2, len), vec![0; len]);
        pair.finish(pair.ab.put(cut(&mut rng, &first), &key, 0).start())
            .unwrap();
        pair.finish(pair.ab.flush().start()).unwrap();
        let got = pair.finish(pair.ab.get(Rows::holding(&zeros), &key, 0).start());
        assert_same(&got.unwrap().buffer.into_inner().bytes(), &first);

        pair.finish(pair.ab.put(Rows::holding(&second), &key, 0).start())
            .unwrap();
        pair.finish(pair.ab.flush().start()).unwrap();
        let got = pair.finish(pair.ab.get(cut(&mut rng, &zeros), &key, 0).start());
        assert_same(&got.unwrap().buffer.concat(), &second);
        assert_same(&contents(&target.region), &second);

        pair.ab.stream_send(cut(&mut rng, &first)).start().detach();
        pair.ab.stream_send(Rows::holding(&second)).start().detach();
        let got = pair.finish(pair.ba.stream_recv_exact(Rows::holding(&zeros)).start());
        assert_same(&got.unwrap().buffer.bytes(), &first);
        let got = pair.finish(pair.ba.stream_recv_exact(cut(&mut rng, &zeros)).start());
        assert_same(&got.unwrap().buffer.concat(), &second);
    }
}

fn a_datatypes_error_or_panic_fails_only_its_operation(route: Route) {
    let pair = Pair::new(route);
    for len in [100, 30_000, 3 << 20] {
        for (fault, cause) in [
            (Fault::Error, Status::OutOfRange),
            (Fault::Panic, Status::InvalidParam),
        ] {
            let send = pair.ab.send(1, pattern(1, len)).start();
            let receive = pair.b.recv(1, Rows::faulty(len, fault)).start();
            assert_eq!(status(pair.finish(receive)), Err(cause));
            pair.until(|| send.is_done());
        }
        let receive = pair.b.recv(1, vec![0; len]).start();
        let send = pair.ab.send(1, Rows::faulty(len, Fault::Panic)).start();
        assert_eq!(status(pair.finish(send)), Err(Status::InvalidParam));
        pair.exchange(len);
        receive.cancel();
        assert_eq!(status(pair.finish(receive)), Err(Status::Canceled));
    }
}
