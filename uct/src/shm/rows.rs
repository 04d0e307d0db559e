//! Keeps at hand the room for a row of brief messages on one link.
//!
//! Such a message then needs no look-up of its link and no decision.
//! The link takes no other record until the row has ended.

#![forbid(unsafe_code)]

use std::hint::cold_path;

use ucs::slab::Slab;

use super::backoff::Backoff;
use super::channel::Channel;
use super::ring::Row;
use super::segment::Ring;
use crate::{Link, Message};

/// A row of fewer messages does not repay its start and its end.
const LEAST_MESSAGES: usize = 8;

#[derive(Default)]
pub(super) struct Rows {
    open: Option<(Link, Row<Ring>)>,
    starts: Backoff,
}

impl Rows {
    #[inline(always)]
    pub fn is_open(&self) -> bool {
        self.open.is_some()
    }

    /// Whether to start one, on a link that looks as if it would fill it.
    #[inline(always)]
    pub fn is_due(&mut self) -> bool {
        self.starts.is_due()
    }

    /// Starts one if the link has room for it.
    pub fn start(&mut self, channels: &mut Slab<Channel>, link: Link) {
        self.end(channels);
        let row = channels[link].start_row();
        self.open = row.map(|row| (link, row));
    }

    /// Sends a message if there is a row that takes it, and returns whether it did.
    #[inline(always)]
    pub fn send(&mut self, channels: &mut Slab<Channel>, message: Message<'_>) -> bool {
        let Some((_, row)) = &mut self.open else {
            cold_path();
            return false;
        };
        if !row.push(message.id, message.word, message.bytes) {
            return false;
        }
        if !row.memory().reader().is_hot() {
            cold_path();
            self.end_and_announce(channels);
        }
        true
    }

    /// The convention tells its caller that it does not unwind.
    #[inline(never)]
    extern "C" fn end_and_announce(&mut self, channels: &mut Slab<Channel>) {
        if let Some(channel) = self.end(channels) {
            channel.announce();
        }
    }

    /// Gives the rest of the room back to its link, if there is a row, and returns that link.
    #[inline(never)]
    pub fn end<'a>(&mut self, channels: &'a mut Slab<Channel>) -> Option<&'a Channel> {
        let (link, row) = self.open.take()?;
        let channel = channels.get_mut(link)?;
        match channel.producer.end_row(row) {
            LEAST_MESSAGES.. => self.starts.hit(),
            _ => self.starts.miss(),
        }
        Some(channel)
    }
}
