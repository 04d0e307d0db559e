//! Receiving: dispatch of the transports' events, and payloads that arrive in pieces.

use std::hint::cold_path;

use ucs::{Status, slab::Key};
use uct::{Burst, Flow, IfaceId, Link, MemoryType, Message, Sink};

use super::engine::{Chore, Core};
use super::request::{Op, Request, Step, Verb};
use super::stage::Stage;
use super::wire::{self, id};

/// Where a payload goes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) enum Target {
    #[default]
    Nowhere,
    Request(Key),
    Held(Key),
    Stream,
}

/// The payload that an endpoint is receiving.
#[derive(Default)]
pub(super) struct Inbound {
    pub target: Target,
    pub left: usize,
    /// Gathers the pieces for device memory, where each copy is costly.
    stage: Option<Stage>,
}

impl Request {
    /// Whether its buffer may be written. If not, the payload is dropped.
    fn takes_payload(&mut self) -> bool {
        if let Op::Land(Ok(mapping), _) = &self.op
            && !mapping.is_valid()
        {
            self.note(Err(Status::InvalidKey));
        }
        self.outcome.result.is_ok()
    }
}

impl Core {
    /// Starts a payload of `len` bytes with its first piece.
    pub fn receive(
        &mut self,
        from: Key,
        target: Target,
        len: u64,
        first: &[u8],
    ) -> Result<Flow, Status> {
        let endpoint = &mut self.endpoints[from];
        if len > first.len() as u64 {
            endpoint.is_owed_reply = true;
            (self.exchange).balances(len as usize, |it| self.requests.contains(it));
        }
        let inbound = &mut endpoint.inbound;
        if inbound.left > 0 {
            return Err(Status::Protocol);
        }
        (inbound.target, inbound.left) = (target, len as usize);
        self.feed(from, first)
    }

    fn feed(&mut self, from: Key, mut bytes: &[u8]) -> Result<Flow, Status> {
        self.store_behind(from);
        let inbound = &mut self.endpoints[from].inbound;
        inbound.left = inbound
            .left
            .checked_sub(bytes.len())
            .ok_or(Status::Protocol)?;
        match inbound.target {
            Target::Request(key) => match self.requests.get_mut(key) {
                Some(request) if request.cursor.memory() != MemoryType::Host => {
                    let memory = request.cursor.memory();
                    let stage = || Stage::take(&mut self.stages, &self.context, memory);
                    let stage = inbound.stage.get_or_insert_with(stage);
                    loop {
                        let room = stage.room();
                        let (count, filled) =
                            (room.len().min(bytes.len()), room.len() <= bytes.len());
                        room[..count].copy_from_slice(&bytes[..count]);
                        stage.extend(count);
                        bytes = &bytes[count..];
                        let last = inbound.left == 0 && bytes.is_empty();
                        if !request.takes_payload() {
                            stage.clear();
                        } else if filled || last {
                            let result = stage.store(&mut request.cursor, &self.context, last);
                            request.note(result);
                        }
                        if bytes.is_empty() {
                            break;
                        }
                    }
                }
                Some(request) => store(request, &self.context, bytes),
                None => {}
            },
            Target::Held(key) => self
                .held
                .get_mut(key)
                .into_iter()
                .for_each(|it| it.fill(bytes)),
            Target::Stream => self.stream_bytes(from, bytes)?,
            Target::Nowhere => {}
        }
        Ok(self.after_piece(from))
    }

    /// Has the device empty one half of the stage while the next bytes arrive in the other.
    #[inline]
    fn store_behind(&mut self, from: Key) {
        let Inbound { target, stage, .. } = &mut self.endpoints[from].inbound;
        if let Some(stage) = stage.as_mut().filter(|stage| !stage.is_copying())
            && let Target::Request(key) = *target
            && let Some(request) = self.requests.get_mut(key)
            && request.takes_payload()
        {
            stage.store_behind(&mut request.cursor, &self.context);
            self.chores
                .extend(stage.is_copying().then_some(Chore::Store(from)));
        }
    }

    pub fn finish_store(&mut self, from: Key) {
        if let Some(Inbound {
            target,
            stage: Some(stage),
            ..
        }) = self.endpoints.get_mut(from).map(|it| &mut it.inbound)
        {
            match *target {
                Target::Request(key) if let Some(request) = self.requests.get_mut(key) => {
                    stage.finish_store(&mut request.cursor)
                }
                _ => stage.clear(),
            }
        }
    }

    fn after_piece(&mut self, from: Key) -> Flow {
        let endpoint = &self.endpoints[from];
        if endpoint.inbound.left > 0 {
            // The rest would be copied aside, though the next receive is about to be posted.
            return match endpoint.inbound.target {
                Target::Stream if endpoint.stream.is_drained() && !endpoint.left => Flow::Pause,
                _ => Flow::Continue,
            };
        }
        match self.end_payload(from) {
            Target::Request(key) => self.payload_received(from, key),
            Target::Held(key) => self.held_complete(key),
            Target::Stream if self.endpoints[from].stream.receives.is_empty() => Flow::Pause,
            _ => Flow::Continue,
        }
    }

    pub fn end_payload(&mut self, from: Key) -> Target {
        let Inbound { target, stage, .. } = std::mem::take(&mut self.endpoints[from].inbound);
        self.stages.extend(stage.map(Stage::idle));
        target
    }

    fn payload_received(&mut self, from: Key, key: Key) -> Flow {
        let Some(request) = self.requests.get_mut(key) else {
            return Flow::Continue;
        };
        match request.op {
            Op::Receive(ref receive) => {
                let ack = receive.ack;
                self.answer(from, ack, Ok(0));
                self.finish(key, Ok(()));
                return self.after_match();
            }
            Op::Land(_, header) => {
                let result = request.outcome.result;
                self.finish(key, Ok(()));
                if let Err(cause) = self.put_landed(from, &header, result) {
                    self.fail(from, cause);
                }
            }
            _ if request.cursor.left() == 0 || request.outcome.result.is_err() => {
                self.finish(key, Ok(()))
            }
            _ => {}
        }
        Flow::Continue
    }

    fn dispatch(&mut self, from: Key, message: Message<'_>) -> Result<Flow, Status> {
        let Message { id, word, bytes } = message;
        match id {
            id::TAG_OFFER => return self.tag_offered(from, word, bytes),
            id::ACTIVE_LONG => return self.long_active_arrived(from, word, bytes),
            id::DATA => return self.data_arrived(from, word, bytes),
            id::PUT => return self.put_arrived(from, word, bytes),
            id::ACTIVE_OFFER => self.active_offered(from, word, bytes)?,
            id::STREAM_OFFER => self.stream_offered(from, bytes)?,
            id::STREAM_WANT => self.stream_wanted(from, word),
            id::ACK => self.acknowledged(from, word, wire::split(bytes)?.0),
            id::PULL => self.pulled(from, word, wire::split(bytes)?.0),
            id::HELP => self.help_wanted(from, word, bytes)?,
            id::HELPED => self.helped(from, word, wire::split(bytes)?.0),
            id::RETRACT => self.retracted(from, word),
            id::RECALL => self.recalled(from, word),
            id::ABORT => self.aborted(from),
            id::THROTTLE => self.throttled(from, word != 0),
            id::GET => self.get_arrived(from, word, wire::split(bytes)?.0),
            id::ATOMIC => self.atomic_arrived(from, word, bytes)?,
            id::PING => self.answer(from, word, Ok(0)),
            id::REFUSED => self.endpoints[from].waits.refuse(wire::decode(word)),
            id::BYE => self.peer_closed(from),
            id::WELCOME => self.welcomed(from)?,
            id::INVITE => self.invited(from),
            _ => return Err(Status::Protocol),
        }
        Ok(Flow::Continue)
    }

    pub fn acknowledged(&mut self, from: Key, request: u64, ack: wire::Ack) {
        if Key::from_bits(request).is_some_and(|it| !self.requests.contains(it)) {
            self.promote_syncs();
        }
        let Some((key, request)) = self.named(from, request) else {
            return;
        };
        match wire::decode(ack.status) {
            // The peer was never told of any other kind.
            _ if !matches!(request.op, Op::Send(_) | Op::Access(_) | Op::Probe { .. }) => {}
            result if request.step == Step::Awaiting => {
                request.outcome.word = ack.value;
                match self.endpoints[from].stream.is_offering(key) {
                    true => self.stream_answered(from, key, result),
                    false => self.finish(key, result),
                }
            }
            // The receiver gave up, or the target refused, while we were still sending.
            Err(status) => self.chores.push_back(Chore::Cancel(key, status)),
            // The receiver took and dropped a synchronous message before all of it had left.
            Ok(()) => {
                if let Op::Send(send) = &mut request.op {
                    send.sync = false;
                }
            }
        }
    }

    /// A payload that we asked for, by a get or for an offer.
    fn data_arrived(&mut self, from: Key, request: u64, bytes: &[u8]) -> Result<Flow, Status> {
        let (len, first) = wire::split::<u64>(bytes)?;
        let target = match self.named(from, request) {
            Some((key, request)) => {
                match &mut request.op {
                    Op::Access(access)
                        if matches!(access.verb, Verb::Get)
                            && access.next > 0
                            && request.step != Step::Copying => {}
                    // A stream's receive has no length yet, and never asks.
                    Op::Receive(receive)
                        if request.step == Step::Awaiting
                            && len > 0
                            && len == request.outcome.len as u64 =>
                    {
                        let offer = receive.offer.take().ok_or(Status::Protocol)?;
                        request.step = Step::Landing;
                        self.discard(offer);
                    }
                    _ => return Err(Status::Protocol),
                }
                Target::Request(key)
            }
            None => Target::Nowhere,
        };
        self.receive(from, target, len, first)
    }

    /// The sender gave up on the payload under way.
    fn aborted(&mut self, from: Key) {
        match self.end_payload(from) {
            Target::Request(key) => self.unmatch(key),
            Target::Held(key) => self.lose(key, Status::Canceled),
            Target::Stream => self.fail(from, Status::Protocol),
            Target::Nowhere => {}
        }
    }

    /// The path that a token names, and its endpoint.
    #[inline]
    fn sender(&self, token: u64) -> Option<(Key, Option<Key>)> {
        let path = Key::from_bits(token)?;
        Some((path, self.paths.get(path)?.endpoint))
    }

    /// The same if the peer has said who it is. One level of `Option` stays in registers.
    #[inline(always)]
    fn known_sender(&self, token: u64) -> Option<(Key, Key)> {
        let path = Key::from_bits(token)?;
        Some((path, self.paths.get(path)?.endpoint?))
    }

    #[cold]
    #[inline(never)]
    fn stranger_spoke(&mut self, token: u64, message: &Message<'_>) -> Flow {
        match self.sender(token) {
            Some((path, _)) => self.introduced(path, *message),
            None => Flow::Pause,
        }
    }

    #[inline(never)]
    fn handle(
        &mut self,
        from: Key,
        message: &Message<'_>,
        handler: impl FnOnce(&mut Self, Key, &Message<'_>) -> Result<Flow, Status>,
    ) -> Flow {
        let result = handler(self, from, message);
        self.or_fail(from, result)
    }

    /// Each of the frequent kinds has a function of its own, which saves no more registers than it needs.
    #[inline(never)]
    fn sort(&mut self, from: Key, message: &Message<'_>) -> Flow {
        match message.id {
            id::TAG => self.handle(from, message, |core, from, it| {
                core.tag_arrived(from, it.word, it.bytes)
            }),
            id::ACTIVE => self.handle(from, message, |core, from, it| {
                core.copy_active(from, it.word, it.bytes)
            }),
            id::TAG_LONG => self.handle(from, message, |core, from, it| {
                (core.deliver_sync(from, it.word, it.bytes))
                    .map_or_else(|| core.long_tag_arrived(from, it.word, it.bytes), Ok)
            }),
            id::MATCHED => self.handle(from, message, |core, from, it| {
                core.matched(from, it.word, it.bytes);
                Ok(Flow::Continue)
            }),
            id::STREAM => self.handle(from, message, |core, from, it| {
                core.stream_arrived(from, it.word, it.bytes)
            }),
            _ => self.handle(from, message, |core, from, it| core.dispatch(from, *it)),
        }
    }

    #[inline]
    fn or_fail(&mut self, from: Key, result: Result<Flow, Status>) -> Flow {
        result.unwrap_or_else(|cause| self.drop_peer(from, cause))
    }

    #[cold]
    fn drop_peer(&mut self, from: Key, cause: Status) -> Flow {
        if let Some(endpoint) = self.endpoints.get(from) {
            ucs::warn!("dropping {}: {cause}", endpoint.peer_name());
        }
        self.fail(from, cause);
        Flow::Pause
    }
}

fn store(request: &mut Request, context: &super::Context, bytes: &[u8]) {
    if request.takes_payload() {
        let result = request.cursor.write(context, bytes);
        request.note(result);
    }
}

impl Sink for Core {
    fn accepted(&mut self, iface: IfaceId, link: Link, listener: Option<u64>) -> u64 {
        let path = self.add_path(iface, link).path;
        self.paths[path].listener = listener;
        if let Some(listener) = listener {
            self.caller_arrived(path, listener);
        }
        path.to_bits()
    }

    #[inline(always)]
    fn message(&mut self, token: u64, message: Message<'_>) -> Flow {
        let Message { id, word, bytes } = message;
        // The message is rebuilt for each call, or the other cases would have to store it.
        let Some((path, from)) = self.known_sender(token) else {
            return self.stranger_spoke(token, &Message { id, word, bytes });
        };
        match id {
            id::TAG if self.deliver_to_oldest(word, bytes) => return self.after_match(),
            id::ACTIVE if self.lend_active(path, from, word, bytes) => return Flow::Borrow,
            _ => {}
        }
        cold_path();
        self.sort(from, &Message { id, word, bytes })
    }

    #[inline(always)]
    fn may_borrow(&self, id: u8) -> bool {
        id == id::ACTIVE
    }

    fn burst(&mut self, token: u64, burst: Burst<'_>) -> (usize, Flow) {
        let (Some((path, from)), Some(first)) = (self.known_sender(token), burst.clone().next())
        else {
            return (0, Flow::Continue);
        };
        match first.id {
            id::TAG => self.tags_arrived(burst),
            id::ACTIVE => self.actives_arrived(path, from, burst),
            id::TAG_LONG => self.syncs_arrived(from, burst),
            id::MATCHED => (self.matches_arrived(from, burst), Flow::Continue),
            id::STREAM => (self.streams_arrived(from, burst), Flow::Continue),
            _ => (0, Flow::Continue),
        }
    }

    #[inline(always)]
    fn awaited(&self) -> Option<u64> {
        let only = match (self.shelf.is_empty(), self.receives.is_empty()) {
            (false, true) => self.shelf.only().map(|it| it.0),
            (true, false) => self.receives.only(),
            _ => None,
        };
        only.map(|pattern| pattern.bits)
    }

    fn body(&mut self, token: u64, bytes: &[u8]) -> Flow {
        let from = match self.sender(token) {
            Some((_, Some(from))) => from,
            Some((rail, None)) if self.paths[rail].landing.is_some() => {
                if self.stripe_bytes(rail, bytes).is_err() {
                    self.drop_path(rail);
                }
                return Flow::Continue;
            }
            _ => return Flow::Pause,
        };
        let result = self.feed(from, bytes);
        self.or_fail(from, result)
    }

    fn landing(&mut self, token: u64) -> Option<&mut [u8]> {
        let (path, from) = self.sender(token)?;
        let Some(from) = from else {
            return self.stripe_room(path);
        };
        self.store_behind(from);
        let endpoint = &mut self.endpoints[from];
        let Inbound {
            target,
            left,
            stage,
        } = &mut endpoint.inbound;
        let room = match *target {
            Target::Request(_) if stage.is_some() => stage.as_mut()?.room(),
            Target::Request(key) => {
                let request = self.requests.get_mut(key)?;
                request.takes_payload().then_some(())?;
                request.cursor.landing(*left)?
            }
            Target::Held(key) => self.held.get_mut(key)?.room(),
            Target::Stream => self
                .requests
                .get_mut(*endpoint.stream.receives.front()?)?
                .cursor
                .landing(*left)?,
            Target::Nowhere => return None,
        };
        let len = room.len().min(*left);
        (len > 0).then_some(&mut room[..len])
    }

    fn landed(&mut self, token: u64, len: usize) -> Flow {
        let from = match self.sender(token) {
            Some((_, Some(from))) => from,
            Some((rail, None)) => {
                self.stripe_landed(rail, len);
                return Flow::Continue;
            }
            None => return Flow::Pause,
        };
        let inbound = &mut self.endpoints[from].inbound;
        inbound.left -= len;
        match (inbound.target, &mut inbound.stage) {
            (Target::Request(_), Some(stage)) => {
                stage.extend(len);
                let result = self.feed(from, &[]);
                return self.or_fail(from, result);
            }
            (Target::Request(key), None) => self.requests[key].cursor.advance(len),
            (Target::Held(key), _) => self.held[key].filled(len),
            (Target::Stream, _) => self.stream_landed(from, len),
            (Target::Nowhere, _) => {}
        }
        self.after_piece(from)
    }

    fn drained(&mut self, token: u64) {
        let Some((_, from)) = self.known_sender(token) else {
            return;
        };
        let mut draining = std::mem::take(&mut self.endpoints[from].draining);
        draining
            .drain(..)
            .for_each(|key| self.left_process(from, key));
        self.endpoints[from].draining = draining;
    }

    fn completed(&mut self, cookie: u64, result: Result<(), Status>) {
        if let Some(key) = Key::from_bits(cookie) {
            self.copied(key, result);
        }
    }

    fn fetched(&mut self, cookie: u64, result: Result<u64, Status>) {
        if let Some(key) = Key::from_bits(cookie) {
            self.atomic_ended(key, result);
        }
    }

    fn remark(&mut self, token: u64, text: &str) {
        let path = Key::from_bits(token).and_then(|path| self.paths.get(path));
        if let Some(key) = path.and_then(|path| self.owner(path)) {
            self.endpoints[key].remark = Some(text.into());
        }
    }

    fn closed(&mut self, token: u64, cause: Status) {
        let Some(path) = Key::from_bits(token) else {
            return;
        };
        let Some(ended) = self.paths.remove(path) else {
            return;
        };
        if let Some(key) = ended.rail_of {
            self.rail_closed(key, path, cause);
        } else if let Some(key) = self.owner(&ended) {
            self.link_closed(key, path, cause);
        }
    }
}
