//! The engine's signatures, for the layers above to build on. The engine replaces this file.
#![allow(unsafe_code, unused_variables, missing_docs, clippy::missing_safety_doc, clippy::too_many_arguments, clippy::len_without_is_empty)]
use super::*;
use std::{net::SocketAddr, os::fd::BorrowedFd, ptr::NonNull, sync::Arc, time::Instant};
use ucs::{Result, Status, config::{Settings, TableInfo}};
fn later() -> ! { panic!("the engine is not in this build") }

/// Longest active-message header.
pub const MAX_ACTIVE_HEADER: usize = 8192;
/// A worker address or packed key states its own length in its first `LENGTH_PREFIX` bytes.
pub const LENGTH_PREFIX: usize = 8;
pub fn packed_len(prefix: &[u8; LENGTH_PREFIX]) -> Result<usize> { later() }
/// Every config table: ucs's, ucp's and the transports'.
pub fn tables() -> Vec<&'static TableInfo> { later() }

/// Send + Sync.
pub struct Context;
pub struct Transport { pub component: &'static uct::Component, /** Or why it is unavailable or excluded. */ pub domain: Result<Arc<dyn uct::MemoryDomain>> }
impl Context {
    /// Checks the settings, starts logging, warns of unknown names, opens the transports.
    pub fn new(settings: Settings) -> Result<Arc<Self>> { later() }
    pub fn settings(&self) -> &Settings { later() }
    pub fn transports(&self) -> &[Transport] { later() }
    /// The memory types that can be used here.
    pub fn memory_types(&self) -> uct::MemoryTypes { later() }
    pub fn classify(&self, address: usize) -> MemoryType { later() }
    /// Blocking copy between any memory types.
    pub unsafe fn copy(&self, target: usize, source: usize, len: usize) -> Result<(), Status> { later() }
    /// The range must stay valid until the region is dropped.
    pub unsafe fn map(self: &Arc<Self>, range: Iov, memory: Option<MemoryType>, access: Access) -> Result<Region> { later() }
    /// Host memory is zeroed, page-aligned, and mapped directly by local peers.
    pub fn allocate(self: &Arc<Self>, len: usize, memory: MemoryType, access: Access) -> Result<Region> { later() }
}
/// Send + Sync. Dropping it unmaps; its keys go stale.
pub struct Region;
impl Region {
    pub fn range(&self) -> Iov { later() }
    pub fn memory(&self) -> MemoryType { later() }
    pub fn pack_key(&self) -> Vec<u8> { later() }
}
/// Send + Sync, cheap to clone. Works on any endpoint to a worker of the region's context.
#[derive(Clone)]
pub struct RemoteKey(Arc<()>);
impl RemoteKey {
    /// The region's address in its owner, and its length.
    pub fn range(&self) -> (u64, usize) { later() }
    pub fn memory(&self) -> MemoryType { later() }
    /// Where a remote address is mapped here, for as long as the key lives.
    pub fn local_address(&self, remote: u64) -> Result<usize, Status> { later() }
    /// Equal for keys of the same region.
    pub fn identity(&self) -> (u64, u64) { later() }
}
/// Send. Any engine may accept it; dropping it resets the client.
#[derive(Debug)]
pub struct ConnectionRequest;
impl ConnectionRequest {
    pub fn client_address(&self) -> SocketAddr { later() }
    pub fn client_id(&self) -> Option<u64> { later() }
}
#[derive(Clone, Debug)]
pub struct EndpointInfo {
    /// (transport, device) of the message lane, then of each one-sided lane.
    pub lanes: Vec<(&'static str, String)>,
    /// Local and remote, for endpoints from `dial` and `accept`.
    pub sockets: Option<(SocketAddr, SocketAddr)>,
    pub peer_worker: Option<u64>,
}
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Operation { Tag, Active, Stream, Put, Get }
#[derive(Clone, Debug, PartialEq)]
pub struct Choice { pub protocol: &'static str, pub transport: &'static str, pub seconds: f64 }
impl Held {
    /// The handle of a held payload or stream chunk, from its address.
    pub unsafe fn from_payload(address: usize) -> Option<Held> { later() }
}

/// Send. `cookie` comes back in the completion event. Events may be queued by any `&mut` call.
/// Dropping it ends all use of callers' buffers.
pub struct Engine(std::cell::Cell<()>);
impl Engine {
    pub fn new(context: &Arc<Context>) -> Result<Self> { later() }
    pub fn context(&self) -> &Arc<Context> { later() }
    pub fn id(&self) -> u64 { later() }
    pub fn address(&self, network_only: bool) -> Vec<u8> { later() }
    /// The id of the worker that an address names.
    pub fn id_of(address: &[u8]) -> Result<u64> { later() }
    /// (transport, attributes) of each open interface.
    pub fn interfaces(&self) -> Vec<(&'static str, uct::Attr)> { later() }
    pub fn counters(&self) -> &dyn ucs::Counters { later() }
    /// Non-zero if anything happened or events wait. Take every event before calling it again;
    /// in particular do not call it, or `arm`, from inside a handler of a message that is not held.
    pub fn progress(&mut self) -> usize { later() }
    pub fn next_event(&mut self) -> Option<Event> { later() }
    /// True: sleep until `fd` is readable. False: progress first. Consumes wake-ups.
    /// If an operation is posted while armed and needs progress, the engine wakes `fd` itself.
    pub fn arm(&mut self) -> bool { later() }
    pub fn fd(&self) -> BorrowedFd<'_> { later() }
    pub fn waker(&self) -> Waker { later() }
    /// The request soon completes: with Canceled, or normally if it is too late. Waits for no peer,
    /// except for a copy that the peer has in hand.
    pub fn cancel(&mut self, request: RequestId) { later() }
    /// Cancels at that time, with TimedOut.
    pub fn set_deadline(&mut self, request: RequestId, deadline: Instant) { later() }

    /// May return an endpoint that the peer opened first, which may have a cookie already.
    pub fn connect(&mut self, address: &[u8]) -> Result<EndpointId> { later() }
    /// Operations may be posted at once; a flush completes when the server has accepted.
    pub fn dial(&mut self, to: SocketAddr, local: Option<SocketAddr>, client_id: Option<u64>) -> Result<EndpointId> { later() }
    pub fn listen(&mut self, address: SocketAddr, cookie: u64) -> Result<(ListenerId, SocketAddr)> { later() }
    pub fn unlisten(&mut self, listener: ListenerId) { later() }
    pub fn accept(&mut self, request: ConnectionRequest) -> Result<EndpointId> { later() }
    pub fn reject(&mut self, request: ConnectionRequest) { later() }
    /// 0 means none.
    pub fn cookie(&self, endpoint: EndpointId) -> u64 { later() }
    pub fn set_cookie(&mut self, endpoint: EndpointId, cookie: u64) { later() }
    pub fn status(&self, endpoint: EndpointId) -> Result<(), Status> { later() }
    pub fn info(&self, endpoint: EndpointId) -> Result<EndpointInfo, Status> { later() }
    /// The protocol tables, and why each faster lane was refused.
    pub fn explain(&self, endpoint: EndpointId) -> String { later() }
    /// What an operation of this size uses, with the same memory type at both ends.
    pub fn choice(&self, endpoint: EndpointId, operation: Operation, memory: MemoryType, len: usize) -> Result<Choice, Status> { later() }
    /// Completes when earlier messages have left, and puts, gets and atomics have taken effect.
    pub fn flush(&mut self, endpoint: EndpointId, cookie: u64) -> Posted { later() }
    /// The same for every endpoint that has not failed.
    pub fn flush_all(&mut self, cookie: u64) -> Posted { later() }
    /// On every endpoint, earlier puts, gets and atomics take effect before later ones.
    pub fn fence(&mut self) { later() }
    /// Clears the cookie. Closing a failed endpoint succeeds.
    pub fn close(&mut self, endpoint: EndpointId, how: Close, cookie: u64) -> Posted { later() }

    pub unsafe fn tag_send(&mut self, endpoint: EndpointId, tag: u64, data: Data, cookie: u64) -> Posted { later() }
    pub unsafe fn tag_send_sync(&mut self, endpoint: EndpointId, tag: u64, data: Data, cookie: u64) -> Posted { later() }
    /// Matches a message whose tag equals `tag` in the bits of `mask`.
    pub unsafe fn tag_recv(&mut self, tag: u64, mask: u64, data: Data, cookie: u64) -> Posted { later() }
    pub fn tag_probe(&mut self, tag: u64, mask: u64, remove: bool) -> Option<Probed> { later() }
    pub unsafe fn tag_recv_probed(&mut self, message: Held, data: Data, cookie: u64) -> Posted { later() }

    /// The header is copied if need be.
    pub unsafe fn active_send(&mut self, endpoint: EndpointId, id: u16, header: &[u8], data: Data, flags: ActiveFlags, cookie: u64) -> Posted { later() }
    /// Whether messages with this id always arrive held. Otherwise they may be lent, without a copy.
    pub fn active_hold(&mut self, id: u16, hold: bool) { later() }
    /// Moves a held payload, eager or rendezvous, into `data`, and releases it.
    pub unsafe fn active_recv(&mut self, message: Held, data: Data, cookie: u64) -> Posted { later() }
    /// Frees a held message or stream chunk. The sender of an unfetched rendezvous completes with `result`.
    pub fn release(&mut self, held: Held, result: Result<(), Status>) { later() }

    pub unsafe fn stream_send(&mut self, endpoint: EndpointId, data: Data, cookie: u64) -> Posted { later() }
    /// Completes with a non-zero multiple of `granule` bytes; pass the buffer's length to wait for all.
    /// After the peer has closed and its bytes are read, fails with ConnectionReset (`len` = bytes so far).
    pub unsafe fn stream_recv(&mut self, endpoint: EndpointId, data: Data, granule: usize, cookie: u64) -> Posted { later() }
    /// The next chunk that arrived, to be released.
    pub fn stream_take(&mut self, endpoint: EndpointId) -> Result<Option<(Held, Iov)>, Status> { later() }
    /// An endpoint that got stream data since it was last returned.
    pub fn stream_poll(&mut self) -> Option<EndpointId> { later() }

    pub fn unpack_key(&mut self, endpoint: EndpointId, packed: &[u8]) -> Result<RemoteKey> { later() }
    pub unsafe fn put(&mut self, endpoint: EndpointId, data: Data, remote: u64, key: &RemoteKey, options: PutOptions, cookie: u64) -> Posted { later() }
    pub unsafe fn get(&mut self, endpoint: EndpointId, data: Data, remote: u64, key: &RemoteKey, cookie: u64) -> Posted { later() }
    /// The list must live until completion. If any block is out of range, nothing is touched.
    pub unsafe fn put_list(&mut self, endpoint: EndpointId, blocks: NonNull<[Block]>, memory: Option<MemoryType>, key: &RemoteKey, options: PutOptions, cookie: u64) -> Posted { later() }
    pub unsafe fn get_list(&mut self, endpoint: EndpointId, blocks: NonNull<[Block]>, memory: Option<MemoryType>, key: &RemoteKey, cookie: u64) -> Posted { later() }
    /// The old value is the outcome's `word`.
    pub fn atomic(&mut self, endpoint: EndpointId, atomic: Atomic, remote: u64, key: &RemoteKey, cookie: u64) -> Posted { later() }
}
