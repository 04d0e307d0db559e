//! Listens, and turns away callers that lack the secret.

use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use rustix::io::Errno;
use rustix::net::{self, SocketAddrUnix};
use ucs::log::Level;
use ucs::{Error, Result, Status};

use super::doorbell::Doorbell;
use super::segment::Segment;
use super::socket::{self, Address, Files, Packet};
use crate::{Interest, Private, Registrar};

/// The source of every descriptor here. Links use their slots.
pub(super) const SOURCE: u32 = u32::MAX;
/// A hello follows its connection at once, so few callers are ever silent for a good reason.
const MAX_SILENT: usize = 256;
const SILENCE: Duration = Duration::from_secs(10);
/// How long to stop accepting when descriptors or memory have run out.
const PAUSE: Duration = Duration::from_millis(50);
/// Connections taken from a listener in one go.
const BATCH: usize = 32;

/// A peer that has proved itself.
pub(super) struct Caller {
    pub socket: Private,
    pub segment: Segment,
    pub doorbell: Doorbell,
    pub slot: u32,
}

pub(super) struct Acceptor {
    registrar: Registrar,
    secret: [u8; 16],
    listeners: Vec<Private>,
    file: Option<PathBuf>,
    /// Connections without a hello, each with its deadline, oldest first.
    silent: Vec<(Private, Instant)>,
    paused_until: Option<Instant>,
    warned: bool,
}

impl Acceptor {
    pub fn new(address: &Address, directory: Option<&Path>, registrar: Registrar) -> Result<Self> {
        let listen = |at: &SocketAddrUnix| {
            let listener = socket::open()?;
            net::bind(&listener, at)?;
            // The system lowers this to its own limit.
            net::listen(&listener, i32::MAX)?;
            Ok::<_, Errno>(listener)
        };
        let listener = listen(&address.abstract_socket()?)
            .map_err(|cause| Error::os("listen on a Unix socket", cause))?;
        let mut this = Self {
            registrar,
            secret: address.secret,
            listeners: vec![listener],
            file: None,
            silent: Vec::new(),
            paused_until: None,
            warned: false,
        };
        if let Some(directory) = directory {
            let (at, path) = address.socket_file(directory)?;
            this.listeners.push(listen(&at).map_err(|cause| {
                Error::os(format!("listen in UCX_SHM_SOCKET_DIR {directory:?}"), cause)
            })?);
            this.file = Some(path);
        }
        for listener in &this.listeners {
            this.registrar.add(listener, SOURCE, Interest::Read)?;
        }
        Ok(this)
    }

    /// Takes the callers that are ready.
    pub fn accept(&mut self) -> Vec<Caller> {
        let mut callers = Vec::new();
        for (socket, deadline) in std::mem::take(&mut self.silent) {
            self.registrar.remove(&socket);
            callers.extend(self.hear(socket, deadline));
        }
        let deadline = Instant::now() + SILENCE;
        for index in 0..self.listeners.len() {
            for _ in 0..BATCH {
                match Private::open(|| net::accept_with(&self.listeners[index], socket::FLAGS)) {
                    Ok(socket) => callers.extend(self.hear(socket, deadline)),
                    Err(Errno::AGAIN | Errno::INTR | Errno::CONNABORTED) => break,
                    Err(cause) => {
                        self.warn(&Error::os("accept a connection", cause));
                        self.pause();
                        return callers;
                    }
                }
            }
        }
        callers
    }

    fn hear(&mut self, socket: Private, deadline: Instant) -> Option<Caller> {
        let Some((hello, files)) = Packet::receive(&socket).ok()? else {
            if self.silent.len() == MAX_SILENT {
                self.registrar.remove(self.silent.remove(0).0);
            }
            self.registrar.add(&socket, SOURCE, Interest::Read).ok()?;
            self.silent.push((socket, deadline));
            return None;
        };
        // As one number, so that the time taken tells nothing.
        let difference = u128::from_ne_bytes(hello.secret) ^ u128::from_ne_bytes(self.secret);
        if hello.kind == Packet::HELLO && difference == 0 {
            match map(files) {
                Ok((segment, doorbell)) => {
                    return Some(Caller {
                        socket,
                        segment,
                        doorbell,
                        slot: hello.slot,
                    });
                }
                Err(error) => self.warn(&error),
            }
        }
        // Without it, the caller sees a plain hang-up.
        let _ = Packet::new(Packet::REFUSAL, 0).send(&socket, &[]);
        None
    }

    fn warn(&mut self, error: &Error) {
        if !std::mem::replace(&mut self.warned, true) {
            ucs::log!(Level::Warn, "shm could not take a new peer: {error}");
        }
    }

    /// Stops watching the listeners, which would otherwise stay ready and keep the worker awake.
    fn pause(&mut self) {
        for listener in &self.listeners {
            self.registrar.remove(listener);
        }
        self.paused_until = Some(Instant::now() + PAUSE);
    }

    /// When [`tick`](Self::tick) next has work.
    pub fn deadline(&self) -> Option<Instant> {
        let silence = self.silent.first().map(|&(_, deadline)| deadline);
        silence.into_iter().chain(self.paused_until).min()
    }

    pub fn tick(&mut self, now: Instant) {
        for (socket, _) in self.silent.extract_if(.., |(_, deadline)| *deadline <= now) {
            self.registrar.remove(socket);
        }
        if self.paused_until.take_if(|until| *until <= now).is_some() {
            let watch = |listener| self.registrar.add(listener, SOURCE, Interest::Read);
            if self.listeners.iter().try_for_each(watch).is_err() {
                self.pause();
            }
        }
    }
}

fn map(files: Files) -> Result<(Segment, Doorbell)> {
    let [Some(segment), Some(doorbell)] = files else {
        let message = "its descriptors did not arrive; raise the limit with `ulimit -n`";
        return Err(Error::new(Status::ExceedsLimit, message));
    };
    Ok((Segment::open(segment)?, Doorbell::open(doorbell)?))
}

impl Drop for Acceptor {
    fn drop(&mut self) {
        if let Some(path) = &self.file {
            let _ = std::fs::remove_file(path);
        }
    }
}
