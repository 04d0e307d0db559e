//! Turns a socket's bytes into messages. Long payloads are read straight to where they belong.

use std::io::IoSliceMut;
use std::ops::Range;
use std::time::Instant;

use ucs::Status;

use super::connection::Shared;
use super::socket::Socket;
use super::wire::Frame;
use crate::{Flow, Message, Sink};

/// The size of the buffer that all links read into.
pub const SCRATCH: usize = 96 << 10;
/// What follows a payload is likely to be another, so only enough for its headers is read ahead.
const PEEK: usize = 512;
/// The most reads of one link in one progress call, unless long payloads pour in.
const MAX_READS: usize = 4;
/// They pour while a call's bytes are in this range. Each read then opens the window to more, so
/// a receiver that seldom calls progress would otherwise hold its sender up. Only a
/// [stay](super::stay) goes beyond these limits.
const POURING: Range<usize> = 256 << 10..16 << 20;
const MAX_POURING_READS: usize = 64;

/// The receiving half of a link.
#[derive(Default)]
pub struct Inbound {
    /// The start of a frame that has not arrived whole.
    leftover: Vec<u8>,
    /// How many bytes of the current body frame are still to come.
    body: usize,
    /// Whether the last frame was a body frame.
    streaming: bool,
}

/// Where a link's bytes go.
pub struct Delivery<'a> {
    pub sink: &'a mut dyn Sink,
    pub token: u64,
    /// How many calls the sink got.
    pub events: usize,
    /// Whether it asked for a pause. What was read already is still delivered.
    pub paused: bool,
}

impl Delivery<'_> {
    #[inline]
    fn count(&mut self, flow: Flow) {
        self.events += 1;
        self.paused |= flow == Flow::Pause;
    }
}

impl Inbound {
    /// Reads and delivers a bounded amount. Returns whether any byte arrived.
    #[inline]
    pub fn receive(
        &mut self,
        socket: &Socket,
        Shared {
            scratch,
            spares,
            stay,
            ..
        }: &mut Shared,
        to: &mut Delivery<'_>,
    ) -> Result<bool, Status> {
        let (mut total, mut dry) = (0, None);
        for reads in 1.. {
            let landing = if self.body > 0 {
                to.sink.landing(to.token)
            } else {
                None
            };
            let kept = self.leftover.len();
            let (asked, read, buffered);
            if let Some(landing) = landing.filter(|landing| !landing.is_empty()) {
                let len = landing.len().min(self.body);
                let ahead = if len == self.body { PEEK } else { 0 };
                let rooms = [&mut landing[..len], &mut scratch[..ahead]];
                (asked, read) = (
                    len + ahead,
                    socket.read_vectored(&mut rooms.map(IoSliceMut::new))?,
                );
                buffered = read.saturating_sub(len);
                if read > 0 {
                    self.body -= read - buffered;
                    let flow = to.sink.landed(to.token, read - buffered);
                    to.count(flow);
                }
            } else {
                let cautious = self.streaming && self.body == 0;
                asked = if cautious { PEEK } else { scratch.len() - kept };
                read = socket.read(&mut scratch[kept..kept + asked])?;
                buffered = read;
            }
            if read == 0 {
                match total >= POURING.start && stay.goes_on(&mut dry, Instant::now) {
                    true => continue,
                    false => break,
                }
            }
            (total, dry) = (total + read, None);
            if kept > 0 {
                scratch[..kept].copy_from_slice(&self.leftover);
                spares.reclaim(&mut self.leftover);
            }
            let rest = self.deliver(&scratch[..kept + buffered], to)?;
            if !rest.is_empty() {
                spares.provide(&mut self.leftover);
                self.leftover.extend_from_slice(rest);
            }
            // A short read has emptied the socket; asking again would only delay the answer.
            let is_enough = read < asked || reads >= MAX_READS;
            let is_pouring = self.streaming && total >= POURING.start;
            stay.has_poured |= is_pouring;
            let may_pour = || {
                total < POURING.end && reads < MAX_POURING_READS
                    || stay.goes_on(&mut None, Instant::now)
            };
            if to.paused || is_enough && !(is_pouring && may_pour()) {
                break;
            }
        }
        Ok(total > 0)
    }

    /// Delivers all that is complete, and returns the rest.
    #[inline]
    fn deliver<'a>(
        &mut self,
        mut bytes: &'a [u8],
        to: &mut Delivery<'_>,
    ) -> Result<&'a [u8], Status> {
        loop {
            if self.body > 0 && !bytes.is_empty() {
                let (part, rest) = bytes.split_at(self.body.min(bytes.len()));
                self.body -= part.len();
                let flow = to.sink.body(to.token, part);
                to.count(flow);
                bytes = rest;
            }
            let Some((header, rest)) = bytes.split_first_chunk() else {
                return Ok(bytes);
            };
            let frame = Frame::decode(*header)?;
            self.streaming = matches!(frame, Frame::Body { .. });
            match frame {
                Frame::Body { len } => (self.body, bytes) = (len, rest),
                Frame::Message { len, id, word } => {
                    let Some((whole, rest)) = rest.split_at_checked(len) else {
                        return Ok(bytes);
                    };
                    let flow = to.sink.message(
                        to.token,
                        Message {
                            id,
                            word,
                            bytes: whole,
                        },
                    );
                    to.count(flow);
                    bytes = rest;
                }
            }
        }
    }
}
