//! Turns messages into frames: short ones are gathered, long ones leave from the caller's memory.

use std::io::IoSlice;

use ucs::Status;

use super::socket::Socket;
use super::spares::{GATHER, Spares};
use super::wire::{Frame, MAX_BODY};
use crate::Sent;

/// The sending half of a link.
#[derive(Default)]
pub struct Outbound {
    /// Bytes that were taken. Those from `written` on have not reached the socket.
    queue: Vec<u8>,
    written: usize,
    /// How many bytes of the current body frame the caller has yet to hand over.
    owed: usize,
    /// Whether a sender is waiting for room in the socket.
    pub blocked: bool,
    /// How many writes have moved bytes. It wraps.
    pub writes: u32,
}

impl Outbound {
    /// How many bytes were taken and have not reached the socket.
    #[inline]
    pub fn queued(&self) -> usize {
        self.queue.len() - self.written
    }

    /// Takes a message that needs no cutting, and writes it now if it is `urgent`.
    #[inline]
    pub fn whole(
        &mut self,
        socket: &Socket,
        spares: &mut Spares,
        frame: Frame,
        [header, payload]: [&[u8]; 2],
        urgent: bool,
    ) -> Result<Sent, Status> {
        if self.queue.len() >= GATHER && !self.blocked {
            self.flush(socket, spares)?;
        }
        if self.queue.len() >= GATHER || self.owed > 0 {
            return Ok(Sent::Busy);
        }
        spares.provide(&mut self.queue);
        self.queue.extend_from_slice(&frame.encode());
        if !header.is_empty() {
            self.queue.extend_from_slice(header);
        }
        self.queue.extend_from_slice(payload);
        if (urgent || self.queue.len() >= GATHER) && !self.blocked {
            self.flush(socket, spares)?;
        }
        Ok(self.outcome())
    }

    /// Starts a cut message: its header in one frame, and payload in the next.
    pub fn cut(
        &mut self,
        socket: &Socket,
        spares: &mut Spares,
        frame: Frame,
        [header, payload]: [&[u8]; 2],
    ) -> Result<(Sent, usize), Status> {
        if self.owed > 0 {
            return Ok((Sent::Busy, 0));
        }
        self.stream(socket, spares, [&frame.encode(), header], payload)
    }

    /// Continues the payload of a cut message.
    pub fn body(
        &mut self,
        socket: &Socket,
        spares: &mut Spares,
        payload: &[u8],
    ) -> Result<(Sent, usize), Status> {
        if payload.is_empty() {
            return Ok((self.outcome(), 0));
        }
        self.stream(socket, spares, [&[], &[]], payload)
    }

    /// Writes the queue, `lead` and at most one frame of `payload` with one system call.
    fn stream(
        &mut self,
        socket: &Socket,
        spares: &mut Spares,
        lead: [&[u8]; 2],
        payload: &[u8],
    ) -> Result<(Sent, usize), Status> {
        if self.blocked {
            return Ok((Sent::Busy, 0));
        }
        let opens = self.owed == 0;
        let len = if opens {
            payload.len().min(MAX_BODY)
        } else {
            self.owed
        };
        let frame = Frame::Body { len }.encode();
        let framing = [lead[0], lead[1], if opens { &frame } else { &[] }];
        let queue = &self.queue[self.written..];
        let chunk = &payload[..len.min(payload.len())];
        let parts = [queue, framing[0], framing[1], framing[2], chunk];
        let written = socket.write_vectored(&parts.map(IoSlice::new))?;

        let mut fresh = written.saturating_sub(queue.len());
        self.advance(spares, written - fresh);
        if fresh == 0 {
            self.blocked = true;
            return Ok((Sent::Busy, 0));
        }
        self.writes = self.writes.wrapping_add(1);
        for part in framing {
            let gone = fresh.min(part.len());
            self.enqueue(spares, &part[gone..]);
            fresh -= gone;
        }
        self.owed = len - fresh;
        self.blocked = fresh < payload.len();
        Ok((self.outcome(), fresh))
    }

    /// Copies the part of `rest` that the current frame has promised, and returns its length.
    pub fn settle(&mut self, spares: &mut Spares, rest: &[u8]) -> usize {
        let len = self.owed.min(rest.len());
        self.enqueue(spares, &rest[..len]);
        self.owed -= len;
        len
    }

    /// Writes as much of the queue as the socket takes.
    #[inline]
    pub fn flush(&mut self, socket: &Socket, spares: &mut Spares) -> Result<(), Status> {
        if self.queued() > 0 {
            let written = socket.write(&self.queue[self.written..])?;
            self.advance(spares, written);
            self.blocked = self.queued() > 0;
        }
        Ok(())
    }

    fn enqueue(&mut self, spares: &mut Spares, bytes: &[u8]) {
        if !bytes.is_empty() {
            spares.provide(&mut self.queue);
            self.queue.extend_from_slice(bytes);
        }
    }

    #[inline]
    fn advance(&mut self, spares: &mut Spares, len: usize) {
        if len > 0 {
            self.writes = self.writes.wrapping_add(1);
            self.written += len;
            if self.queued() == 0 {
                self.written = 0;
                spares.reclaim(&mut self.queue);
            }
        }
    }

    #[inline]
    fn outcome(&self) -> Sent {
        if self.queue.is_empty() {
            Sent::Done
        } else {
            Sent::Queued
        }
    }
}
