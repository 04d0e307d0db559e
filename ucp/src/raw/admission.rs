//! Links that have reached a listener, until they have said who they are.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use foldhash::HashMap;
use ucs::log::Level;
use ucs::{Error, Status, slab::Key};
use uct::Message;

use super::challenge::{Challenge, Role, SharedKey};
use super::engine::{Chore, Core};
use super::timers::Timer;
use super::wire::{self, id};

/// How long a link may take.
const PATIENCE: Duration = Duration::from_secs(10);
/// Beyond this many, the oldest make room once they have had [`GRACE`].
const CROWD: usize = 256;
const GRACE: Duration = Duration::from_millis(100);

enum Standing {
    /// It has yet to hail a listener with this key.
    Unknown(Box<SharedKey>),
    Challenged(Box<Challenge>),
    /// It may send `DIAL`.
    Trusted,
}

#[derive(Default)]
pub(super) struct Admission {
    /// The keys of the listeners that have one, by cookie.
    pub keys: HashMap<u64, SharedKey>,
    /// Each unanswered connection request holds a reference.
    pub waiting: Arc<()>,
    standings: HashMap<Key, Standing>,
    /// Oldest first. A sweep is due while there are any.
    arrivals: VecDeque<(Key, Instant)>,
}

impl Core {
    pub fn caller_arrived(&mut self, path: Key, listener: u64) {
        if self.admission.arrivals.is_empty() {
            self.soon(Timer::Sweep);
        }
        let admission = &mut self.admission;
        let key = admission.keys.get(&listener).cloned().map(Box::new);
        let standing = key.map_or(Standing::Trusted, Standing::Unknown);
        admission.standings.insert(path, standing);
        admission.arrivals.push_back((path, Instant::now()));
    }

    pub fn caller_spoke(&mut self, path: Key, message: Message<'_>) {
        let Some(standing) = self.admission.standings.remove(&path) else {
            return;
        };
        let denied = |text: &str| Err(Error::new(Status::AccessDenied, text));
        let next = match (message.id, standing) {
            (id::DIAL, Standing::Trusted) => self.dialed(path, message).map(|()| None),
            (id::HAIL, Standing::Unknown(key)) if let Ok(theirs) = message.bytes.try_into() => {
                uct::Worker::random().map(|ours| {
                    self.say(path, id::HAIL, 0, &ours);
                    Some(Standing::Challenged(Box::new(key.challenge(theirs, &ours))))
                })
            }
            (id::PROOF, Standing::Challenged(it)) if it.is_met(Role::Client, message.bytes) => {
                self.say(path, id::PROOF, 0, &it.proof(Role::Server));
                Ok(Some(Standing::Trusted))
            }
            (id::PROOF, Standing::Challenged(_)) => denied("its key is wrong"),
            (id::DIAL, _) => denied("it has no key"),
            (id::HAIL, Standing::Trusted) => denied("it has a key, and this listener has none"),
            _ => Err(Status::Protocol.into()),
        };
        match next {
            Ok(next) => self.admission.standings.extend(next.map(|it| (path, it))),
            Err(why) => {
                complain(format_args!("a client: {why}"));
                self.say(path, id::REJECT, wire::encode(Err(why.status())), &[]);
                self.drop_path(path);
            }
        }
    }

    fn say(&mut self, path: Key, id: u8, word: u64, bytes: &[u8]) {
        let (path, bytes) = (&self.paths[path], bytes.to_vec());
        self.chores
            .push_back(Chore::Say(path.iface, path.link, id, word, bytes));
    }

    /// Drops the links that have been silent for too long. A client that was only busy calls again.
    pub fn sweep_callers(&mut self) {
        let (now, mut arrivals) = (Instant::now(), std::mem::take(&mut self.admission.arrivals));
        let standings = &mut self.admission.standings;
        standings.retain(|&path, _| self.paths.contains(path));
        arrivals.retain(|(path, _)| standings.contains_key(path));
        while let Some(&(path, since)) = arrivals.front()
            && now - since
                >= if arrivals.len() > CROWD {
                    GRACE
                } else {
                    PATIENCE
                }
        {
            arrivals.pop_front();
            self.admission.standings.remove(&path);
            self.say(path, id::AGAIN, 0, &[]);
            self.drop_path(path);
        }
        if !arrivals.is_empty() {
            self.soon(Timer::Sweep);
        }
        self.admission.arrivals = arrivals;
    }
}

/// Anybody can make a listener turn them away, so only the first time is a warning.
pub(super) fn complain(about: std::fmt::Arguments<'_>) {
    ucs::warn_once!("a listener has turned away {about} (UCX_LOG_LEVEL=diag shows further ones)");
    ucs::log!(Level::Diag, "turning away {about}");
}
