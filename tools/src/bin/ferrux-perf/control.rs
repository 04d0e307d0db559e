//! The socket over which the two processes agree on a test, and learn of each other's end.
//!
//! Each line is a frame in JSON. Empty lines are heartbeats.

use std::fs::File;
use std::io::{self, BufRead, BufReader, ErrorKind, Read, Write};
use std::os::fd::OwnedFd;
use std::sync::mpsc::{Receiver, RecvTimeoutError, SyncSender, sync_channel};
use std::sync::{Arc, OnceLock};
use std::thread;
use std::time::Duration;

use anyhow::{Error, Result, anyhow, bail, ensure};
use ferrux_tools::VERSION;
use parking_lot::Mutex;
use rustix::net::sockopt::{Timeout, set_socket_timeout};
use serde::{Deserialize, Serialize};

use crate::case::Case;

const HEARTBEAT: Duration = Duration::from_millis(250);
const MAX_FRAME: u64 = 16 << 20;
const STRANGER: &str = "the peer is not ferrux-perf; both ends must run the same tool";

/// What a peer needs to reach one worker and its receive buffer.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Contact {
    pub address: Vec<u8>,
    pub buffer: u64,
    pub key: Vec<u8>,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Frame {
    Hello(String),
    Run(Box<Case>),
    Contacts(Vec<Contact>),
    Word(u64),
    Failed(String),
    Goodbye,
}

/// Why a test must stop, once it must. Every wait looks at it.
#[derive(Debug)]
pub struct Alarm {
    reason: OnceLock<String>,
    pub timeout: Duration,
}

impl Alarm {
    pub fn new(timeout: Duration) -> Arc<Self> {
        let reason = OnceLock::new();
        Arc::new(Self { reason, timeout })
    }

    /// The first reason stands.
    pub fn raise(&self, reason: String) -> Error {
        anyhow!(self.reason.get_or_init(|| reason).clone())
    }

    pub fn check(&self) -> Result<()> {
        self.reason.get().map_or(Ok(()), |it| bail!(it.clone()))
    }
}

pub struct Control {
    socket: Arc<Mutex<File>>,
    inbox: Mutex<Receiver<Frame>>,
    /// What the peer said went wrong on its side.
    complaint: Arc<OnceLock<String>>,
    pub alarm: Arc<Alarm>,
}

impl Control {
    /// Greets the peer on a connected socket. Its threads run until the peer or this process ends.
    pub fn new(socket: OwnedFd, timeout: Duration) -> Result<Self> {
        let timeout = timeout.max(4 * HEARTBEAT);
        set_socket_timeout(&socket, Timeout::Recv, Some(timeout))?;
        set_socket_timeout(&socket, Timeout::Send, Some(timeout))?;
        let reader = BufReader::new(File::from(socket.try_clone()?));
        let (sender, inbox) = sync_channel(4);
        let control = Self {
            socket: Arc::new(Mutex::new(socket.into())),
            inbox: Mutex::new(inbox),
            complaint: Arc::default(),
            alarm: Alarm::new(timeout),
        };

        let (alarm, complaint) = (control.alarm.clone(), control.complaint.clone());
        thread::spawn(move || {
            let reason = match listen(reader, &sender) {
                Ok(said) => complaint
                    .get_or_init(|| format!("the peer failed: {said}"))
                    .clone(),
                Err(error) => match error.kind() {
                    ErrorKind::InvalidData => STRANGER.into(),
                    ErrorKind::WouldBlock => format!("the peer was silent for {timeout:?}"),
                    _ => "the peer went away before the test ended".into(),
                },
            };
            alarm.raise(reason);
        });
        let socket = control.socket.clone();
        thread::spawn(move || {
            while socket.lock().write_all(b"\n").is_ok() {
                thread::sleep(HEARTBEAT);
            }
        });

        control.send(&Frame::Hello(VERSION.into()));
        match control.recv()? {
            Frame::Hello(theirs) => ensure!(
                theirs == VERSION,
                "the peer is ferrux-perf {theirs:?} and this is {VERSION}; use one release on both ends"
            ),
            _ => bail!(STRANGER),
        }
        Ok(control)
    }

    /// A broken socket shows at the next receive, with its cause.
    pub fn send(&self, frame: &Frame) {
        if let Ok(line) = serde_json::to_string(frame) {
            _ = self.socket.lock().write_all((line + "\n").as_bytes());
        }
    }

    pub fn recv(&self) -> Result<Frame> {
        loop {
            if let Some(frame) = self.recv_within(self.alarm.timeout)? {
                return Ok(frame);
            }
        }
    }

    pub fn recv_within(&self, time: Duration) -> Result<Option<Frame>> {
        match self.inbox.lock().recv_timeout(time) {
            Ok(frame) => Ok(Some(frame)),
            Err(RecvTimeoutError::Timeout) => Ok(None),
            Err(RecvTimeoutError::Disconnected) => self.alarm.check().map(|()| None),
        }
    }

    /// Returns the peer's contacts, which are as many as ours.
    pub fn exchange(&self, ours: Vec<Contact>) -> Result<Vec<Contact>> {
        let count = ours.len();
        self.send(&Frame::Contacts(ours));
        match self.recv()? {
            Frame::Contacts(theirs) if theirs.len() == count => Ok(theirs),
            _ => bail!(STRANGER),
        }
    }

    pub fn barrier(&self) -> Result<()> {
        self.send(&Frame::Word(0));
        self.recv()?.word().map(drop)
    }

    /// Tells the peer of a failure. If the peer failed first, returns its reason instead.
    pub fn fail(&self, error: Error) -> Error {
        self.send(&Frame::Failed(format!("{error:#}")));
        // The peer's endpoints close a moment before its reason is sent.
        _ = self.recv_within(HEARTBEAT);
        let ours = format!("{error:#}");
        match self.complaint.get() {
            Some(theirs) if ours.contains(&ucs::Status::ConnectionReset.to_string()) => {
                anyhow!(theirs.clone())
            }
            _ => error,
        }
    }
}

impl Frame {
    pub fn word(self) -> Result<u64> {
        match self {
            Self::Word(word) => Ok(word),
            _ => bail!(STRANGER),
        }
    }
}

/// Passes frames on until the peer reports a failure, whose text it returns.
fn listen(mut reader: BufReader<File>, inbox: &SyncSender<Frame>) -> io::Result<String> {
    loop {
        match reader.fill_buf().map(<[u8]>::first) {
            Ok(Some(b'\n')) => reader.consume(1),
            Ok(Some(b'{' | b'"')) => {
                let mut line = Vec::new();
                (&mut reader).take(MAX_FRAME).read_until(b'\n', &mut line)?;
                match serde_json::from_slice(&line)? {
                    Frame::Failed(reason) => return Ok(reason.replace(char::is_control, " ")),
                    frame => inbox.send(frame).map_err(|_| ErrorKind::BrokenPipe)?,
                }
            }
            Ok(Some(_)) => return Err(ErrorKind::InvalidData.into()),
            Ok(None) => return Err(ErrorKind::UnexpectedEof.into()),
            // Stopping and continuing the process interrupts a read that has a time-out.
            Err(error) if error.kind() == ErrorKind::Interrupted => {}
            Err(error) => return Err(error),
        }
    }
}
