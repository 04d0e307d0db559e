//! Which object each watched socket belongs to.

use std::os::fd::{AsFd, AsRawFd};

use ucs::{Result, slab::Key};

use super::socket::Socket;
use crate::{IfaceId, Interest, Link, Registrar};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Owner {
    Listener(Key),
    Arrival(Key),
    Link(Link),
}

/// Uses descriptor numbers as event sources. A stale event then costs one fruitless read.
pub struct Watcher {
    registrar: Registrar,
    watched: Vec<Option<(Owner, Interest)>>,
}

impl Watcher {
    pub fn new(registrar: Registrar) -> Self {
        let watched = Vec::new();
        Self { registrar, watched }
    }

    pub fn iface(&self) -> IfaceId {
        self.registrar.iface()
    }

    pub fn owner(&self, source: u32) -> Option<Owner> {
        Some((*self.watched.get(source as usize)?)?.0)
    }

    /// Watches `socket` for `owner`, with a system call only if the kernel must know.
    pub fn watch(&mut self, socket: &Socket, owner: Owner, interest: Interest) -> Result<()> {
        let index = index(socket);
        if index >= self.watched.len() {
            self.watched.resize(index + 1, None);
        }
        match self.watched[index] {
            None => self.registrar.add(socket, index as u32, interest)?,
            Some((_, old)) if old == interest => {}
            Some(_) => self.registrar.modify(socket, index as u32, interest)?,
        }
        self.watched[index] = Some((owner, interest));
        Ok(())
    }

    /// Must come before a socket is closed.
    pub fn forget(&mut self, socket: &Socket) {
        if self
            .watched
            .get_mut(index(socket))
            .and_then(Option::take)
            .is_some()
        {
            self.registrar.remove(socket);
        }
    }
}

fn index(socket: &Socket) -> usize {
    socket.as_fd().as_raw_fd() as usize
}
