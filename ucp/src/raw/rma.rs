//! Puts, gets and atomics: by loads and stores on a mapped region, over a one-sided lane or a card, or
//! carried out by the target's worker.

use std::sync::Arc;

use ucs::{Status, slab::Key};
use uct::{Block, Flow, Sent};
use zerocopy::IntoBytes;

use super::cursor::{Cursor, Spot};
use super::direct::Direction;
use super::engine::{Core, Engine};
use super::flush::Duty;
use super::inbound::Target;
use super::region::Mapping;
use super::request::{Access, Op, Outbound, Request, Step, Verb};
use super::select::Protocol;
use super::wire::{self, id};
use super::{
    Access as Rights, Atomic, AtomicKind, Context, EndpointId, Outcome, Posted, PutOptions,
    RemoteKey,
};

const ATOMIC_KINDS: [AtomicKind; 6] = {
    use AtomicKind::*;
    [Add, And, Or, Xor, Swap, CompareSwap]
};

impl Verb {
    /// Whether the initiator waits for the target's answer.
    fn is_answered(self) -> bool {
        match self {
            Self::Put(options) => options.confirm,
            Self::Get => true,
            Self::Atomic(atomic) => atomic.fetch,
        }
    }

    pub(super) fn insist_on_answer(&mut self) {
        match self {
            Self::Put(options) => options.confirm = true,
            Self::Get => {}
            Self::Atomic(atomic) => atomic.fetch = true,
        }
    }

    /// Whether it is done by loads and stores.
    #[inline]
    fn is_local(self, key: &RemoteKey) -> bool {
        key.is_mapped() && !(matches!(self, Self::Atomic(_)) && key.cards().owns_atomics())
    }

    #[inline]
    fn direction(self) -> Direction {
        if matches!(self, Self::Get) {
            Direction::Get
        } else {
            Direction::Put
        }
    }

    #[inline]
    fn notifies(self) -> Option<u64> {
        if let Self::Put(PutOptions { notify, .. }) = self {
            notify
        } else {
            None
        }
    }
}

/// The remote address and length of one block of an access.
#[inline]
fn block(cursor: &Cursor, remote: u64, index: usize) -> Option<(u64, usize)> {
    match cursor.blocks() {
        Some(blocks) => blocks.get(index).map(|block| (block.remote, block.len)),
        None => (index == 0).then_some((remote, cursor.len())),
    }
}

/// Checks every block before any is touched.
fn permit(key: &RemoteKey, cursor: &Cursor, remote: u64, verb: Verb) -> Result<(), Status> {
    let need = match verb {
        Verb::Atomic(atomic) => return key.fields().permit_atomic(remote, atomic).map(drop),
        Verb::Put(_) => Rights::WRITE,
        Verb::Get => Rights::READ,
    };
    let mut blocks = (0..)
        .map_while(|index| block(cursor, remote, index))
        .filter(|block| block.1 > 0);
    blocks.try_for_each(|(address, len)| key.fields().permit(address, len as u64, need).map(drop))
}

/// Carries out an access on a mapped region.
#[inline]
fn on_mapped(
    context: &Context,
    key: &RemoteKey,
    cursor: &mut Cursor,
    remote: u64,
    verb: Verb,
) -> Result<u64, Status> {
    if let Verb::Atomic(atomic) = verb {
        return key.apply(remote, atomic);
    }
    if cursor.blocks().is_some() {
        permit(key, cursor, remote, verb)?;
    }
    let mut index = 0;
    while let Some((address, len)) = block(cursor, remote, index) {
        if len > 0 {
            key.copy(context, cursor, verb.direction(), address, len)?;
        }
        index += 1;
    }
    Ok(0)
}

impl Access {
    /// The next block with any bytes, from `next` on.
    fn upcoming(&mut self, cursor: &Cursor) -> Option<(u64, usize)> {
        loop {
            match block(cursor, self.remote, self.next)? {
                (_, 0) => self.next += 1,
                found => return Some(found),
            }
        }
    }

    /// What the access waits for once one of its messages has gone.
    pub fn step_after(&mut self, cursor: &Cursor) -> Step {
        match self.upcoming(cursor) {
            Some(_) => Step::Queued,
            None if self.verb.is_answered() => Step::Awaiting,
            None => Step::Draining,
        }
    }
}

impl Engine {
    /// Starts an atomic operation. The word's old value is the outcome's `word`.
    #[inline(always)]
    pub fn atomic(
        &mut self,
        to: EndpointId,
        atomic: Atomic,
        remote: u64,
        key: &RemoteKey,
        cookie: u64,
    ) -> Posted {
        if self.reaches_at_once(to.0, key) && !key.cards().owns_atomics() {
            let found = key.apply(remote, atomic);
            return Posted::Done(Outcome {
                result: found.map(drop),
                len: 0,
                word: found.unwrap_or(0),
            });
        }
        self.access(
            to.0,
            Verb::Atomic(atomic),
            Cursor::EMPTY,
            remote,
            key,
            cookie,
        )
    }

    /// Whether nothing stands between an access and the mapped region of its key. If in doubt,
    /// [`access`](Self::access) works out what does.
    #[inline(always)]
    fn reaches_at_once(&self, to: Key, key: &RemoteKey) -> bool {
        key.is_mapped()
            && self.core.endpoints.get(to).is_some_and(|endpoint| {
                let owner = key.fields().context;
                endpoint.usable().is_ok()
                    && (endpoint.peer.as_ref()).is_some_and(|peer| peer.context == owner)
                    && self.core.is_past_fences(&endpoint.waits)
            })
            && key.check().is_ok()
    }

    #[inline(always)]
    pub(super) fn copy_at_once(
        &self,
        to: Key,
        direction: Direction,
        spot: Spot,
        remote: u64,
        key: &RemoteKey,
    ) -> bool {
        let (context, len) = (&self.core.context, spot.len());
        len > 0
            && self.reaches_at_once(to, key)
            && (key.copy(context, &mut spot.into(), direction, remote, len)).is_ok()
    }

    /// A put or get of one buffer.
    #[inline(always)]
    pub(super) fn transfer(
        &mut self,
        to: Key,
        verb: Verb,
        mut cursor: Cursor,
        remote: u64,
        key: &RemoteKey,
        cookie: u64,
    ) -> Posted {
        let len = cursor.len();
        if cursor.whole().is_some()
            && len > 0
            && verb.notifies().is_none()
            && self.reaches_at_once(to, key)
        {
            let result = key.copy(
                &self.core.context,
                &mut cursor,
                verb.direction(),
                remote,
                len,
            );
            return Posted::Done(Outcome {
                result,
                len: cursor.offset(),
                word: 0,
            });
        }
        self.access(to, verb, cursor.moved(), remote, key, cookie)
    }

    #[inline(never)]
    pub(super) fn access(
        &mut self,
        to: Key,
        verb: Verb,
        mut cursor: Cursor,
        remote: u64,
        key: &RemoteKey,
        cookie: u64,
    ) -> Posted {
        let checked = self
            .core
            .usable(to)
            .and_then(|endpoint| match &endpoint.peer {
                Some(peer) if peer.context != key.fields().context => Err(Status::InvalidKey),
                _ => key.check(),
            });
        if checked.is_err() {
            return checked.into();
        }
        let fenced = self.core.is_fenced(to);
        if verb.is_local(key) && !fenced && verb.notifies().is_none() {
            let result = on_mapped(&self.core.context, key, &mut cursor, remote, verb);
            return Posted::Done(Outcome {
                result: result.map(drop),
                len: cursor.offset(),
                word: result.unwrap_or(0),
            });
        }
        self.post_access(
            to,
            Access {
                key: key.clone(),
                remote,
                verb,
                next: 0,
            },
            cursor,
            fenced,
            cookie,
        )
    }

    fn post_access(
        &mut self,
        to: Key,
        mut access: Access,
        cursor: Cursor,
        fenced: bool,
        cookie: u64,
    ) -> Posted {
        if let Err(status) = permit(&access.key, &cursor, access.remote, access.verb) {
            return Err(status).into();
        }
        // It is likely to go by card, and a later flush should not have to ask the target.
        if fenced && !access.key.cards().is_empty() && !self.core.endpoints[to].rails.is_empty() {
            access.verb.insist_on_answer();
        }
        let answered = access.verb.is_answered();
        let mut request = Request::new(Some(cookie), Op::Access(access), Step::Queued, cursor);
        request.outcome.len = request.cursor.len();
        let key = self.core.enlist(to, request, Duty::all());
        self.launch(key, |engine| {
            // Direct access does not wait behind messages, whose receiver may be busy.
            if fenced || !engine.access_directly(to, key) {
                engine.core.endpoints[to].waits.unconfirmed |= !answered;
                engine.core.enqueue(to, key);
            }
        })
    }

    /// Starts an access without the target's help, if that is possible and cheapest.
    fn access_directly(&mut self, to: Key, key: Key) -> bool {
        let Request {
            op: Op::Access(access),
            cursor,
            outcome,
            ..
        } = &mut self.core.requests[key]
        else {
            return false;
        };
        let (remote, verb) = (access.remote, access.verb);
        let empty = cursor.len() == 0 && !matches!(verb, Verb::Atomic(_));
        let stale = access.key.check().is_err();
        if verb.is_local(&access.key) || stale || empty && verb.notifies().is_none() {
            let result = access
                .key
                .check()
                .and_then(|()| on_mapped(&self.core.context, &access.key, cursor, remote, verb));
            outcome.word = result.unwrap_or(0);
            self.core.accessed(to, key, result.map(drop));
            return true;
        }
        if let Verb::Atomic(_) = verb {
            return self.core.atomic_by_card(to, key);
        }
        let endpoint = &self.core.endpoints[to];
        let table = endpoint.plan.accesses(cursor.memory(), access.key.memory());
        let lane = match table.at(cursor.len()).protocol {
            Protocol::Card => return self.transfer_by_card(to, key),
            protocol => protocol.lane(),
        };
        let block = cursor.address().map(|local| Block {
            local,
            remote,
            len: cursor.len(),
        });
        let plain = cursor.len() > 0 && (block.is_some() || cursor.blocks().is_some());
        let remote_key = access.key.clone();
        let lane = lane.filter(|_| plain).and_then(|lane| {
            Some((
                lane,
                remote_key.for_transport(endpoint.lanes.get(lane)?.code)?,
            ))
        });
        let Some((lane, lane_key)) = lane else {
            return false;
        };
        // A key names its own ledger, so for our own memory that proves nothing.
        if !remote_key.is_of_this_process() && self.check_neighbour(to, self.net.process()).is_ok()
        {
            return false;
        }
        match self.copy_blocks(to, lane, key, verb.direction(), block, lane_key) {
            Ok(Sent::Queued) => self.core.requests[key].step = Step::Copying,
            Ok(_) => self.core.accessed(to, key, Ok(())),
            Err(_) => return false,
        }
        true
    }

    /// Starts the next message of the access at the head of the queue.
    pub(super) fn begin_access(&mut self, to: Key, key: Key) {
        let untouched = matches!(
            &self.core.requests[key].op,
            Op::Access(Access { next: 0, .. })
        );
        let endpoint = &self.core.endpoints[to];
        if untouched && endpoint.waits.has_fenced() && self.access_directly(to, key) {
            return;
        }
        let Request {
            op: Op::Access(access),
            cursor,
            ..
        } = &mut self.core.requests[key]
        else {
            return;
        };
        self.core.counters.emulated_accesses += u64::from(untouched);
        let fields = *access.key.fields();
        let (address, len) = match access.verb {
            Verb::Atomic(_) => (access.remote, 0),
            _ => access.upcoming(cursor).unwrap_or((fields.address, 0)),
        };
        access.next += 1;
        let last = access.upcoming(cursor).is_none();
        let mut header = wire::Rma {
            secret: fields.secret,
            slot: fields.slot,
            len: len as u64,
            ..Default::default()
        };
        if access.verb.is_answered() {
            header.request = key.to_bits();
        }
        let endpoint = &mut self.core.endpoints[to];
        match access.verb {
            Verb::Get => endpoint.start(key, id::GET, address, &[header.as_bytes()], 0),
            Verb::Put(options) => {
                header.value = options.notify.unwrap_or(0);
                header.option = if last {
                    wire::PUT_LAST
                        | if options.notify.is_some() {
                            wire::PUT_NOTIFY
                        } else {
                            0
                        }
                } else {
                    0
                };
                endpoint.start(key, id::PUT, address, &[header.as_bytes()], len);
            }
            Verb::Atomic(atomic) => {
                (header.len, header.value, header.option) =
                    (atomic.width.into(), atomic.value, atomic.kind as u32);
                endpoint.start(
                    key,
                    id::ATOMIC,
                    address,
                    &[header.as_bytes(), &atomic.compare.to_le_bytes()],
                    0,
                );
            }
        }
    }
}

impl Core {
    /// A device has ended an access's copy.
    pub fn access_copied(&mut self, key: Key, result: Result<(), Status>) {
        if let Some(to) = self.requests[key].endpoint {
            self.accessed(to, key, result);
        }
    }

    /// A direct access is over. What is left is its notification, as an empty tagged message.
    fn accessed(&mut self, to: Key, key: Key, result: Result<(), Status>) {
        let request = &mut self.requests[key];
        match (&request.op, result) {
            (Op::Access(Access { verb, .. }), Ok(())) if let Some(tag) = verb.notifies() => {
                let notice = Outbound {
                    forced_eager: true,
                    ..Outbound::new(tag, None, false)
                };
                (request.op, request.step, request.cursor) =
                    (Op::Send(notice), Step::Queued, Cursor::EMPTY);
                // A fence may be waiting for this request, so it cannot queue behind one.
                self.endpoints[to].replies.push_back(key);
                self.stir(to);
            }
            _ => self.finish(key, result),
        }
    }

    /// The region that a peer names.
    fn region(&mut self, header: &wire::Rma) -> Result<Arc<Mapping>, Status> {
        let current = |it: &Arc<Mapping>| it.fields.secret == header.secret && it.is_mapped();
        let recent = self.recent_region.upgrade().filter(current);
        recent.map_or_else(
            || {
                let found = self
                    .context
                    .regions
                    .find(header.slot)
                    .filter(current)
                    .ok_or(Status::InvalidKey)?;
                self.recent_region = Arc::downgrade(&found);
                Ok(found)
            },
            Ok,
        )
    }

    /// Answers an access, or reports its failure for the peer's next flush.
    fn verdict(&mut self, to: Key, request: u64, result: Result<u64, Status>) {
        match result {
            Err(status) if request == 0 => {
                self.tell(to, id::REFUSED, wire::encode(Err(status)), &[])
            }
            _ => self.answer(to, request, result),
        }
    }

    pub fn put_arrived(&mut self, from: Key, address: u64, bytes: &[u8]) -> Result<Flow, Status> {
        let (header, first) = wire::split::<wire::Rma>(bytes)?;
        let found = self.region(&header).and_then(|mapping| {
            Ok((
                mapping.cursor(&self.context, address, header.len, Rights::WRITE)?,
                mapping,
            ))
        });
        if first.len() as u64 == header.len {
            let result =
                found.and_then(|(mut cursor, _mapping)| cursor.write(&self.context, first));
            return self
                .put_landed(from, &header, result)
                .map(|()| Flow::Continue);
        }
        let (cursor, mapping) = found.map_or_else(
            |status| (Cursor::EMPTY, Err(status)),
            |(cursor, mapping)| (cursor, Ok(mapping)),
        );
        let result = mapping.as_ref().map(drop).map_err(|&status| status);
        let mut request = Request::new(None, Op::Land(mapping, header), Step::Landing, cursor);
        request.note(result);
        let key = self.enlist(from, request, Duty::empty());
        self.receive(from, Target::Request(key), header.len, first)
    }

    pub fn put_landed(
        &mut self,
        from: Key,
        header: &wire::Rma,
        result: Result<(), Status>,
    ) -> Result<(), Status> {
        if result.is_err() || header.option & wire::PUT_LAST != 0 {
            self.verdict(from, header.request, result.map(|()| 0));
        }
        if result.is_ok() && header.option & wire::PUT_NOTIFY != 0 {
            self.tag_arrived(from, header.value, &[])?;
        }
        Ok(())
    }

    pub fn get_arrived(&mut self, from: Key, address: u64, header: wire::Rma) {
        let served = self.region(&header).and_then(|mapping| {
            let cursor = mapping.cursor(&self.context, address, header.len, Rights::READ)?;
            Ok(Request::new(
                None,
                Op::Serve(mapping, header.request),
                Step::Queued,
                cursor,
            ))
        });
        match served {
            Ok(request) => {
                let key = self.enlist(from, request, Duty::empty());
                self.endpoints[from].replies.push_back(key);
                self.stir(from);
            }
            Err(status) => self.verdict(from, header.request, Err(status)),
        }
    }

    pub fn atomic_arrived(&mut self, from: Key, address: u64, bytes: &[u8]) -> Result<(), Status> {
        let (header, rest) = wire::split::<wire::Rma>(bytes)?;
        let kind = *ATOMIC_KINDS
            .get(header.option as usize)
            .ok_or(Status::Protocol)?;
        let atomic = Atomic {
            kind,
            width: header.len as u8,
            value: header.value,
            compare: wire::split(rest)?.0,
            fetch: true,
        };
        let result = self
            .region(&header)
            .and_then(|mapping| mapping.apply(address, atomic));
        self.verdict(from, header.request, result);
        Ok(())
    }
}
