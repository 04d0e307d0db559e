//! Requests: what the program holds while an operation runs, and how they end.

use std::cell::Cell;
use std::ffi::c_int;
use std::hint::cold_path;
use std::mem::{MaybeUninit, offset_of, transmute};
use std::ptr::{self, NonNull};
use std::sync::atomic::{AtomicI8, Ordering};

use bitflags::bitflags;
use ucp::raw::{EndpointId, Iov, MemoryType, Operation, Outcome, RequestId};
use ucs::slab::Key;

use crate::abi::*;
use crate::atomic::store_word;
use crate::code::{Code, Result};
use crate::edge::{Fields, Out, answer, field, guard, status};
use crate::generic;
use crate::memory::memory_number;
use crate::pool::Header;
use crate::worker::Worker;

/// The sort of an operation, which decides its callback's type and where its results go. A tag of
/// its own makes each test of it one comparison.
#[derive(Clone, Copy, PartialEq)]
#[repr(u8)]
pub enum Kind {
    /// A send, put or get.
    Outbound(Operation),
    /// A flush, a close, or an atomic operation without a result.
    Control,
    /// An atomic operation whose old value goes to the task's range.
    Fetch,
    TagReceive,
    ActiveReceive,
    StreamReceive,
}

/// A kind and one word about it. Unlike an enum with fields, the pair stays in two registers.
#[derive(Clone, Copy)]
pub struct Role {
    pub kind: Kind,
    /// An outbound operation's endpoint, or where a stream receive puts its length.
    detail: u64,
}

impl Role {
    #[inline(always)]
    pub fn outbound(operation: Operation, to: EndpointId) -> Self {
        Self {
            kind: Kind::Outbound(operation),
            detail: to.0.to_bits(),
        }
    }

    /// With the place for the length, should the receive complete at once.
    #[inline(always)]
    pub fn stream_receive(len: *mut usize) -> Self {
        Self {
            kind: Kind::StreamReceive,
            detail: len as u64,
        }
    }

    #[inline(always)]
    pub fn length_place(self) -> Option<NonNull<usize>> {
        NonNull::new(self.detail as *mut usize).filter(|_| self.kind == Kind::StreamReceive)
    }

    fn route(self) -> Option<(Operation, EndpointId)> {
        match self.kind {
            Kind::Outbound(operation) => {
                Some((operation, EndpointId(Key::from_bits(self.detail)?)))
            }
            _ => None,
        }
    }
}

impl From<Kind> for Role {
    #[inline(always)]
    fn from(kind: Kind) -> Self {
        Self { kind, detail: 0 }
    }
}

/// How a [`generic`] datatype is applied. If there is one, the header's `packing` is in use.
#[derive(Clone, Copy, PartialEq)]
pub enum Conversion {
    None,
    /// By the engine, piece by piece.
    Direct,
    /// To or from the task's range.
    Staged,
}

/// What an operation is about.
#[derive(Clone, Copy)]
pub struct Task {
    pub role: Role,
    /// The buffer or its stage, or an empty range if there is no contiguous one.
    pub range: Iov,
    pub conversion: Conversion,
}

impl Task {
    #[inline(always)]
    pub fn bare(role: impl Into<Role>) -> Self {
        Self::plain(role.into(), Iov { address: 0, len: 0 })
    }

    #[inline(always)]
    pub fn plain(role: Role, range: Iov) -> Self {
        Self {
            role,
            range,
            conversion: Conversion::None,
        }
    }

    /// Whether [`end`](Self::end) does more than pass a success on.
    #[inline(always)]
    fn has_work_left(&self) -> bool {
        self.conversion != Conversion::None || self.role.kind == Kind::Fetch
    }

    /// The marks of a request whose header has this task.
    #[inline(always)]
    pub fn marks(&self) -> Marks {
        match self.has_work_left() {
            true => Marks::TASK | Marks::WORK,
            false => Marks::TASK,
        }
    }

    /// Does what is left once the engine is done.
    ///
    /// # Safety
    /// The task must be the one that ran in `header`, and end only once.
    #[inline(always)]
    pub unsafe fn end(&self, worker: &Worker, header: *mut Header, outcome: &Outcome) -> Code {
        let mut result = outcome.result;
        // SAFETY: the packing is valid if the task says so, and the program's buffer still is.
        unsafe {
            if self.conversion != Conversion::None {
                return generic::end(worker, self, (*header).packing, (result, outcome.len));
            } else if self.role.kind == Kind::Fetch && result.is_ok() {
                result = store_word(&worker.context, self.range, outcome.word);
            }
        }
        Code::of(result)
    }
}

bitflags! {
    /// What sets a request apart from the plainest: one in the pool's storage that the program polls.
    #[derive(Clone, Copy, PartialEq)]
    pub struct Marks: u8 {
        /// The storage is the program's.
        const EXTERNAL = 1;
        /// The program has given the request up.
        const RELEASED = 2;
        /// The header's task is valid. Without one, the buffer is a range of host memory.
        const TASK = 4;
        /// That task [has work left](Task::has_work_left).
        const WORK = 8;
        /// The request's call is valid, and is to be made.
        const CALL = 16;
        /// Its kind is a tag receive, which one comparison of the marks then tells too.
        const TAGGED = 32;
    }
}

const TAGGED_CALL: Marks = Marks::TAGGED.union(Marks::CALL);

/// A callback, and its argument.
pub type Call = (Completion, Opaque);

/// All but `status` is guarded by the worker's lock.
#[repr(C)]
pub struct Request {
    /// Stored last, with release: once another thread's acquire load sees it, that thread may read
    /// `info`, and reuse an external request's storage.
    status: AtomicI8,
    marks: Cell<Marks>,
    kind: Kind,
    worker: *const Worker,
    call: MaybeUninit<Call>,
    /// Valid once it has completed.
    info: Cell<MaybeUninit<ucp_tag_recv_info_t>>,
    id: Option<RequestId>,
}

impl Request {
    /// Makes a request in progress. Field by field, or the compiler would fill in the rest too.
    ///
    /// # Safety
    /// `header` must be unused storage for one.
    #[inline(always)]
    pub unsafe fn start(
        header: *mut Header,
        worker: &Worker,
        (kind, mut marks): (Kind, Marks),
        id: Option<RequestId>,
        call: Option<Call>,
    ) {
        marks.set(Marks::TAGGED, kind == Kind::TagReceive);
        // SAFETY: as required above. No field has a destructor, and the others need no value.
        unsafe {
            let request = &raw mut (*header).request;
            (*request).status = AtomicI8::new(UCS_INPROGRESS);
            (*request).marks = Cell::new(marks);
            ((*request).kind, (*request).worker, (*request).id) = (kind, worker, id);
            if let Some(call) = call {
                (*request).marks = Cell::new(marks | Marks::CALL);
                (*request).call = MaybeUninit::new(call);
            }
        }
    }

    #[inline(always)]
    fn is(&self, any: Marks) -> bool {
        self.marks.get().intersects(any)
    }

    fn task(&self) -> Task {
        match self.is(Marks::TASK) {
            // SAFETY: the mark says that it is valid.
            true => unsafe { (*self.header()).task },
            false => Task::bare(self.kind),
        }
    }

    /// # Safety
    /// `handle` must be a request that an operation has used, and whose worker outlives `'a`.
    #[inline(always)]
    pub unsafe fn of<'a>(handle: Opaque) -> &'a Self {
        // SAFETY: as required above.
        unsafe { &(*Header::of(handle)).request }
    }

    #[inline(always)]
    fn worker(&self) -> &Worker {
        // SAFETY: a request is used only while its worker lives.
        unsafe { &*self.worker }
    }

    /// Its header's address was exposed as the operation's cookie.
    #[inline(always)]
    fn header(&self) -> *mut Header {
        ptr::with_exposed_provenance_mut(ptr::from_ref(self).addr() - offset_of!(Header, request))
    }

    #[inline(always)]
    pub fn status(&self) -> Code {
        Code(self.status.load(Ordering::Acquire))
    }

    /// The status, and the results once it has completed.
    #[inline(always)]
    pub fn outcome(&self) -> (Code, Option<ucp_tag_recv_info_t>) {
        let code = self.status();
        // SAFETY: the results are stored before any other status.
        let info = || unsafe { self.info.get().assume_init() };
        (code, (code != Code::IN_PROGRESS).then(info))
    }

    /// Records the outcome and runs the callback.
    ///
    /// # Safety
    /// `cookie` must be the header of a request in progress, and its worker's lock must be held.
    #[inline(always)]
    pub unsafe fn complete(cookie: u64, outcome: Outcome) {
        let header = cookie as *mut Header;
        // SAFETY: as required above. Once the status is stored, the request is touched only if the
        // program had given it up; otherwise the program, or the callback, may free it.
        unsafe {
            let request = &(*header).request;
            let worker = &*request.worker;
            let Code(code) = match request.is(Marks::WORK) {
                true => request.task().end(worker, header, &outcome),
                false => Code::of(outcome.result),
            };
            let recycle = request.is(Marks::RELEASED) && !request.is(Marks::EXTERNAL);
            Self::publish(header, request.marks.get(), code, outcome);
            if recycle {
                worker.pool.put(header);
            }
        }
    }

    /// The same for a success that needs only publishing. Returns whether it was one. If it must be
    /// `quiet`, there may be no callback.
    ///
    /// # Safety
    /// As for [`complete`](Self::complete), and the outcome must be a success.
    #[inline(always)]
    pub unsafe fn complete_plainly(cookie: u64, outcome: Outcome, quiet: bool) -> bool {
        let header = cookie as *mut Header;
        // SAFETY: as required above.
        let request = unsafe { &(*header).request };
        let loud = if quiet { Marks::CALL } else { Marks::empty() };
        if request.is(Marks::RELEASED | Marks::WORK | loud) {
            return false;
        }
        // SAFETY: the same.
        unsafe { Self::publish(header, request.marks.get(), UCS_OK, outcome) };
        true
    }

    /// Whether it is a tag receive with a callback and no other mark, as `MPI_Irecv` makes.
    ///
    /// # Safety
    /// As for [`complete`](Self::complete).
    #[inline(always)]
    pub unsafe fn is_tagged_call(cookie: u64) -> bool {
        // SAFETY: as required above.
        unsafe { (*(cookie as *mut Header)).request.marks.get() == TAGGED_CALL }
    }

    /// # Safety
    /// As for [`complete_plainly`](Self::complete_plainly), and it must [be one](Self::is_tagged_call).
    #[inline(always)]
    pub unsafe fn complete_tagged_call(cookie: u64, outcome: Outcome) {
        // SAFETY: as required above.
        unsafe { Self::publish(cookie as *mut Header, TAGGED_CALL, UCS_OK, outcome) };
    }

    /// Stores the results and the status, and runs the callback.
    ///
    /// # Safety
    /// As for [`complete`](Self::complete), and `marks` must be the request's. It may be gone afterwards.
    #[inline(always)]
    unsafe fn publish(header: *mut Header, marks: Marks, code: i8, outcome: Outcome) {
        // SAFETY: as required above. The request is not touched once the status is stored.
        let request = unsafe { &(*header).request };
        let (call, kind) = (request.call, request.kind);
        let (sender_tag, length) = (outcome.word, outcome.len);
        // The callback gets this copy, as it may free the request and post another in its place.
        let info = ucp_tag_recv_info_t { sender_tag, length };
        request.info.set(MaybeUninit::new(info));
        request.status.store(code, Ordering::Release);
        if !marks.contains(Marks::CALL) {
            return;
        }
        let handle = Header::handle(header);
        // SAFETY: the mark says that the call is valid. By the contract, the kind decides its type.
        unsafe {
            let (callback, user_data) = call.assume_init();
            if marks.contains(Marks::TAGGED) {
                let callback = transmute::<Completion, TagCompletion>(callback);
                return callback(handle, code, &info, user_data);
            }
            cold_path();
            if matches!(kind, Kind::ActiveReceive | Kind::StreamReceive) {
                transmute::<Completion, LengthCompletion>(callback)(
                    handle, code, length, user_data,
                );
            } else {
                transmute::<Completion, SendCompletion>(callback)(handle, code, user_data);
            }
        }
    }

    /// Gives the request up: now if it has completed, or else when it does.
    #[inline]
    pub fn release(&self) {
        let _lock = self.worker().lock();
        self.release_locked();
    }

    #[inline(always)]
    fn release_locked(&self) {
        let (pool, header) = (&self.worker().pool, self.header());
        let is_ours = !self.is(Marks::RELEASED | Marks::EXTERNAL);
        self.marks.update(|marks| marks | Marks::RELEASED);
        if is_ours && self.status() != Code::IN_PROGRESS {
            // SAFETY: the slot is the pool's, and both the engine and the program are done with it.
            unsafe { pool.put(header) };
        }
    }

    #[inline(always)]
    fn free_locked(&self) {
        let pool = &self.worker().pool;
        if self.is(Marks::RELEASED | Marks::EXTERNAL) || self.status() == Code::IN_PROGRESS {
            cold_path();
            self.marks.update(|marks| marks - Marks::CALL);
            return self.release_locked();
        }
        self.marks.set(Marks::RELEASED);
        // SAFETY: the slot is the pool's, and both the engine and the program are done with it.
        unsafe { pool.put(self.header()) };
    }

    fn memory(&self) -> MemoryType {
        match self.task().range {
            Iov { len: 0, .. } => MemoryType::Host,
            Iov { address, .. } => self.worker().context.classify(address),
        }
    }

    fn describe(&self) -> String {
        let (memory, task) = (self.memory(), self.task());
        let len = task.range.len;
        let Some((operation, endpoint)) = task.role.route() else {
            return match self.kind {
                Kind::Control => "ferrux: flush, close or atomic operation".into(),
                Kind::Fetch => "ferrux: atomic operation".into(),
                _ => format!("ferrux: receive into {memory} memory"),
            };
        };
        let choice = (self.worker()).with(|engine| engine.choice(endpoint, operation, memory, len));
        match choice {
            Ok(choice) => format!("ferrux: {} on {}", choice.protocol, choice.transport),
            Err(cause) => format!("ferrux: {cause}"),
        }
    }
}

/// The program's pointer to a request that an operation has used.
#[derive(Clone, Copy)]
#[repr(transparent)]
struct Handle(Opaque);

impl std::ops::Deref for Handle {
    type Target = Request;

    #[inline(always)]
    fn deref(&self) -> &Request {
        // SAFETY: by the contract, it is such a request and its worker lives.
        unsafe { Request::of(self.0) }
    }
}

#[unsafe(no_mangle)]
extern "C" fn ucp_request_check_status(request: Handle) -> Code {
    request.status()
}

#[unsafe(no_mangle)]
extern "C" fn ucp_request_is_completed(request: Handle) -> c_int {
    (request.status() != Code::IN_PROGRESS).into()
}

/// The status, after giving `report` the results if there are any.
#[inline(always)]
fn test(request: Handle, report: impl FnOnce(ucp_tag_recv_info_t)) -> Code {
    let (code, info) = request.outcome();
    info.map(report);
    code
}

#[unsafe(no_mangle)]
extern "C" fn ucp_request_test(request: Handle, info: Option<Out<ucp_tag_recv_info_t>>) -> Code {
    test(request, |found| {
        if let (Kind::TagReceive, Some(info)) = (request.kind, info) {
            info.write(found);
        }
    })
}

#[unsafe(no_mangle)]
extern "C" fn ucp_tag_recv_request_test(request: Handle, info: Out<ucp_tag_recv_info_t>) -> Code {
    test(request, |found| _ = info.write(found))
}

#[unsafe(no_mangle)]
extern "C" fn ucp_stream_recv_request_test(request: Handle, len: Out<usize>) -> Code {
    test(request, |found| _ = len.write(found.length))
}

/// Unlike `ucp_request_release`, this silences the callback of a request in progress.
#[unsafe(no_mangle)]
extern "C" fn ucp_request_free(request: Handle) {
    if request.worker().is_shared() {
        return free_under_lock(request);
    }
    request.free_locked();
}

/// With the caller's convention, so that the call is a jump.
#[inline(never)]
extern "C" fn free_under_lock(request: Handle) {
    guard(|| {
        let _lock = request.worker().lock();
        request.free_locked();
    });
}

#[unsafe(no_mangle)]
extern "C" fn ucp_request_release(request: Handle) {
    guard(|| request.release());
}

#[unsafe(no_mangle)]
extern "C" fn ucp_request_cancel(worker: *const Worker, request: Handle) {
    // For some sends MPICH 5 passes a leftover pointer, which UCX reads and ignores.
    // SAFETY: even then the memory is readable, and any bits make a raw pointer.
    let owner = unsafe { (&raw const (*Header::of(request.0)).request.worker).read_unaligned() };
    if owner == worker {
        // SAFETY: so it is a request of that worker, which by the contract lives.
        let worker = unsafe { &*worker };
        guard(|| {
            let _lock = worker.lock();
            if let (Code::IN_PROGRESS, Some(id)) = (request.status(), request.id) {
                cancel(worker, request.header(), id);
            }
        });
    }
}

/// Cancels a request in progress, under its worker's lock. It takes no reference to the request,
/// as the callback may put another in its place.
pub fn cancel(worker: &Worker, header: *mut Header, id: RequestId) {
    worker.engine().recall(id);
    crate::sgl::cancel(worker, header as u64);
    // Programs expect a canceled receive to have completed when this call returns.
    worker.settle(header as u64);
}

/// Null, as in UCX, which withdrew this call and keeps only its name.
#[unsafe(no_mangle)]
extern "C" fn ucp_request_alloc(_worker: Opaque) -> Opaque {
    ptr::null_mut()
}

fn write_description(request: &Request, attr: Fields<ucp_request_attr_t>) -> Result {
    let Some(target) = field!(attr.debug_string, UCP_REQUEST_ATTR_FIELD_INFO_STRING) else {
        return Ok(());
    };
    let room = field!(
        attr.debug_string_size,
        UCP_REQUEST_ATTR_FIELD_INFO_STRING_SIZE
    )
    .ok_or(Code(UCS_ERR_INVALID_PARAM))?;
    if room != 0 {
        let text = request.describe();
        let len = text.len().min(room - 1);
        // SAFETY: by the contract, the target has `room` bytes.
        unsafe {
            ptr::copy_nonoverlapping(text.as_ptr(), target.cast(), len);
            target.add(len).write(0);
        }
    }
    Ok(())
}

#[unsafe(no_mangle)]
extern "C" fn ucp_request_query(request: Handle, attr: Fields<ucp_request_attr_t>) -> Code {
    status(|| {
        if request.is(Marks::RELEASED) {
            return Err(Code(UCS_ERR_INVALID_PARAM));
        }
        answer!(
            attr.status,
            UCP_REQUEST_ATTR_FIELD_STATUS,
            request.status().0
        );
        answer!(
            attr.mem_type,
            UCP_REQUEST_ATTR_FIELD_MEM_TYPE,
            memory_number(request.memory())
        );
        write_description(&request, attr)
    })
}
