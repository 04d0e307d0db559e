//! The loops of the protocol-level tests.

use anyhow::{Result, ensure};
use ucp::raw::{Atomic, AtomicKind};

use crate::bench::{Bench, turns};
use crate::case::{Case, Operation, Role};
use crate::meter::Meter;
use crate::port::{Buffers, ProtocolPort};
use crate::wait::Patience;

const TAG: u64 = 0x7e57;

pub struct ProtocolBench<'a> {
    pub port: ProtocolPort,
    pub case: &'a Case,
    pub role: Role,
}

impl Bench for ProtocolBench<'_> {
    fn buffers(&self) -> &Buffers {
        self.port.buffers()
    }

    fn agree(&mut self, word: u64) -> Result<u64> {
        self.port.signal(word)?;
        // A server cannot tell how long the client has to go. A client that stalls gives up.
        let patience = match self.role {
            Role::Server => Patience::Endless,
            _ => Patience::Brief,
        };
        Ok(self.port.hear(patience)?.max(word))
    }

    fn pass(&mut self, iterations: u64, meter: &mut Meter<'_>) -> Result<()> {
        let operation = self.case.test.operation();
        self.port.tally = Default::default();
        if operation.is_atomic() {
            self.buffers()
                .recv
                .write(0, 0, &[0; 8][..self.case.size()])?;
        }
        self.agree(0)?;

        meter.start();
        // A constant operation leaves each copy of the loops with only its own calls.
        match operation {
            Operation::Tag => self.run(Operation::Tag, iterations, meter),
            Operation::Active => self.run(Operation::Active, iterations, meter),
            Operation::Put if self.case.notify => self.run(Operation::PutNotify, iterations, meter),
            Operation::Put => self.run(Operation::Put, iterations, meter),
            _ => self.run(operation, iterations, meter),
        }?;
        self.port.flush()?;
        meter.settle();

        let fetched = self.port.tally.fetched;
        self.agree(0)?;
        if operation.is_atomic() {
            self.check_atomics(iterations, fetched)?;
        }
        Ok(())
    }
}

impl ProtocolBench<'_> {
    #[inline(always)]
    fn run(&mut self, operation: Operation, iterations: u64, meter: &mut Meter<'_>) -> Result<()> {
        let (ping_pong, server) = (self.case.test.is_ping_pong(), self.role == Role::Server);
        let sends = ping_pong || !server;
        let receives = ping_pong || (operation.is_message() && self.role != Role::Client);
        if !sends && !receives {
            return Ok(());
        }
        for (turn, slot, mark) in turns(iterations, self.case) {
            if sends && !server {
                self.send(operation, turn, slot, mark)?;
            }
            if receives {
                self.recv(operation, turn, slot, mark)?;
                if ping_pong {
                    self.await_receives()?;
                }
            }
            if sends && server {
                self.send(operation, turn, slot, mark)?;
            }
            meter.tick()?;
        }
        self.await_receives()?;

        // The client's clock runs until the server has everything.
        match self.role {
            _ if ping_pong || !operation.is_message() => Ok(()),
            Role::Client => self.port.hear(Patience::Brief).map(drop),
            Role::Server => {
                self.port.signal(0)?;
                self.port.wait(|port| Ok(port.tally.sending == 0))
            }
            Role::Alone => Ok(()),
        }
    }

    #[inline(always)]
    fn await_receives(&mut self) -> Result<()> {
        self.port
            .wait(|port| Ok(port.tally.received >= port.tally.expected))
    }

    #[inline(always)]
    fn send(&mut self, operation: Operation, turn: u64, slot: usize, mark: u8) -> Result<()> {
        let window = self.case.window;
        self.port.wait(|port| Ok(port.tally.sending < window))?;
        // Each atomic takes the word from `turn` to `turn + 1`.
        let (kind, value) = match operation {
            Operation::Add | Operation::FetchAdd => (AtomicKind::Add, 1),
            Operation::Swap => (AtomicKind::Swap, turn + 1),
            Operation::CompareSwap => (AtomicKind::CompareSwap, turn + 1),
            _ => {
                if operation == Operation::Put && self.case.test.is_ping_pong() {
                    self.buffers().send.set_mark(slot, mark)?;
                }
                return self.port.send(operation, TAG, slot);
            }
        };
        self.port.atomic(Atomic {
            kind,
            width: self.case.size() as u8,
            value,
            compare: turn,
            fetch: operation != Operation::Add,
        })
    }

    #[inline(always)]
    fn recv(&mut self, operation: Operation, turn: u64, slot: usize, mark: u8) -> Result<()> {
        match operation {
            Operation::Active => {
                self.port.tally.expected += 1;
                Ok(())
            }
            Operation::Stream if self.case.take_stream => {
                self.port.wait(|port| port.stream_take(turn + 1))
            }
            Operation::Stream => {
                self.port.stream_recv(slot)?;
                self.await_receives()
            }
            // A put into shared memory wakes nobody, so this wait never sleeps.
            Operation::Put => self.port.wait_with(Patience::Brief, false, |port| {
                Ok(port.buffers().recv.mark(slot)? == mark)
            }),
            _ => {
                let mask = if self.case.wildcard { 0 } else { u64::MAX };
                let window = self.case.window;
                self.port
                    .wait(|port| Ok(port.tally.expected - port.tally.received < window))?;
                if self.case.unexpected {
                    self.port.wait(|port| Ok(port.tag_probe(TAG, mask)))?;
                }
                self.port.tag_recv(TAG, mask, slot)
            }
        }
    }

    fn check_atomics(&self, iterations: u64, fetched: u64) -> Result<()> {
        let width = self.case.size();
        let cut = |value: u64| value & u64::MAX >> (64 - 8 * width);
        if self.role != Role::Client {
            let mut bytes = [0; 8];
            self.buffers().recv.read(0, 0, &mut bytes[..width])?;
            let word = u64::from_le_bytes(bytes);
            ensure!(
                word == cut(iterations),
                "wrong data: {iterations} atomics left {word}"
            );
        }
        if self.role != Role::Server && self.case.test.operation() != Operation::Add {
            let sum = (u128::from(iterations) * u128::from(iterations - 1) / 2) as u64;
            ensure!(
                cut(fetched) == cut(sum),
                "wrong data: atomics fetched {fetched} in all, not {sum}"
            );
        }
        Ok(())
    }
}
