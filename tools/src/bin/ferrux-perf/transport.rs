//! The loops of the transport-level tests.

use std::time::Duration;

use anyhow::Result;

use crate::bench::{Bench, turns};
use crate::case::{Case, Operation, Role};
use crate::control::{Control, Frame};
use crate::meter::Meter;
use crate::port::{Buffers, TransportPort};

pub struct TransportBench<'a> {
    pub port: TransportPort,
    pub case: &'a Case,
    pub role: Role,
    pub control: Option<&'a Control>,
}

impl Bench for TransportBench<'_> {
    fn buffers(&self) -> &Buffers {
        self.port.buffers()
    }

    /// Some transports carry no messages, so this takes the control socket.
    fn agree(&mut self, word: u64) -> Result<u64> {
        let Some(control) = self.control else {
            return Ok(word);
        };
        control.send(&Frame::Word(word));
        loop {
            if let Some(frame) = control.recv_within(Duration::ZERO)? {
                return Ok(frame.word()?.max(word));
            }
            self.port.progress()?;
            std::thread::yield_now();
        }
    }

    fn pass(&mut self, iterations: u64, meter: &mut Meter<'_>) -> Result<()> {
        self.port.load()?;
        self.port.events.received = 0;
        self.agree(0)?;
        meter.start();
        self.run(iterations, meter)?;
        self.port
            .wait(|port| Ok(port.events.moving == 0 && !port.events.queued))?;
        meter.settle();
        self.agree(0)?;
        self.port.unload()
    }
}

impl TransportBench<'_> {
    fn run(&mut self, iterations: u64, meter: &mut Meter<'_>) -> Result<()> {
        let (ping_pong, server) = (self.case.test.is_ping_pong(), self.role == Role::Server);
        let messages = self.case.test.operation() == Operation::Active;
        let sends = ping_pong || !server;
        let receives = ping_pong || (messages && self.role != Role::Client);
        if !sends && !receives {
            return Ok(());
        }
        for (turn, slot, mark) in turns(iterations, self.case) {
            if sends && !server {
                self.send(slot, mark)?;
            }
            if receives && messages {
                self.port.wait(|port| Ok(port.events.received > turn))?;
            } else if receives {
                self.port
                    .wait(|port| Ok(port.buffers().recv.mark(slot)? == mark))?;
            }
            if sends && server {
                self.send(slot, mark)?;
            }
            meter.tick()?;
        }

        // The client's clock runs until the server has everything.
        match self.role {
            _ if ping_pong || !messages => Ok(()),
            Role::Client => self.port.wait(|port| Ok(port.events.received > 0)),
            Role::Server => self.port.send(0),
            Role::Alone => Ok(()),
        }
    }

    #[inline(always)]
    fn send(&mut self, slot: usize, mark: u8) -> Result<()> {
        let (operation, window) = (self.case.test.operation(), self.case.window);
        if operation == Operation::Active {
            return self.port.send(slot);
        }
        self.port.wait(|port| Ok(port.events.moving < window))?;
        if self.case.test.is_ping_pong() {
            self.buffers().send.set_mark(slot, mark)?;
        }
        self.port.transfer(operation, slot)
    }
}
