//! Turns the engine's events into callbacks, and sleeps until there may be more.

use std::ffi::c_int;
use std::hint::cold_path;
use std::os::fd::BorrowedFd;

use rustix::event::{PollFd, PollFlags, poll};
use ucp::raw::{Engine, Event, Outcome};
use ucs::Error;

use crate::abi::*;
use crate::code::{Code, Reply, Result};
use crate::edge::{Out, guard_or, status};
use crate::request::Request;
use crate::worker::Worker;
use crate::{active, endpoint, listener, sgl};

/// Idle polls after which a blocking call lets other threads have the core.
const POLLS_BEFORE_YIELD: u32 = 1024;

impl Worker {
    #[inline(never)]
    fn progress(&self) -> usize {
        let _lock = self.lock();
        self.progress_locked()
    }

    #[inline(always)]
    fn progress_locked(&self) -> usize {
        if self.lending.get() | self.watched.get() | self.backlogged.get() {
            cold_path();
            return self.progress_with_care();
        }
        let mut engine = self.engine();
        let polled = engine.progress();
        if polled != 0 {
            // The first event is often the only one, and then the program is waiting for it.
            if let Some((cookie, outcome)) = engine.next_success() {
                let is_last = !engine.has_events();
                drop(engine);
                // SAFETY: it is the engine's success.
                if is_last && unsafe { end_plainly(cookie, outcome, true) } {
                    return polled;
                }
                // SAFETY: the same, and it was not ended.
                unsafe { self.succeed(cookie, outcome) };
            } else {
                let message = engine.next_lent();
                drop(engine);
                if let Some(message) = message {
                    active::arrived(self, &message);
                    if self.engine().has_events() {
                        cold_path();
                        self.dispatch_lent();
                    }
                }
            }
            if self.has_events() {
                cold_path();
                self.dispatch_all();
            }
        }
        polled
    }

    #[inline(never)]
    fn progress_with_care(&self) -> usize {
        // The backlog may hold lent messages too, so it goes before the engine is polled.
        let earlier = usize::from(self.has_events());
        self.dispatch_all();
        if self.lending.get() {
            return earlier;
        }
        let polled = self.engine().progress();
        if self.watched.get() {
            self.keep_watch(polled != 0);
        }
        if polled != 0 {
            self.dispatch_all();
        }
        earlier + polled
    }

    /// Runs the handlers of the oldest events, for as long as they are lent messages.
    #[inline(never)]
    fn dispatch_lent(&self) {
        while !self.backlogged.get() {
            let message = self.engine().next_lent();
            let Some(message) = message else { return };
            active::arrived(self, &message);
        }
    }

    #[inline(never)]
    fn dispatch_all(&self) {
        if !self.backlogged.get() {
            // SAFETY: they are the engine's successes.
            let end = |cookie, outcome| unsafe { end_plainly(cookie, outcome, true) };
            self.engine().take_successes(end);
        }
        if self.has_events() {
            self.dispatch_tagged_calls();
        }
        if self.has_events() {
            self.dispatch_successes();
        }
        if self.has_events() {
            self.dispatch_the_rest();
        }
    }

    #[inline(always)]
    fn has_events(&self) -> bool {
        self.engine().has_events() || self.backlogged.get()
    }

    #[inline(never)]
    fn dispatch_the_rest(&self) {
        loop {
            self.dispatch_lent();
            self.dispatch_successes();
            if self.backlogged.get() {
                self.dispatch_backlogged(0);
            } else {
                let event = self.engine().next_event();
                let Some(event) = event else { return };
                self.dispatch(event);
            }
        }
    }

    /// Dispatches the oldest events for as long as they are successes.
    #[inline(never)]
    fn dispatch_successes(&self) {
        assert!(self.idle_engine().is_some());
        // Any callback may have started a backlog, whose events are the older ones.
        while !self.backlogged.get()
            // SAFETY: the engine was idle, and callbacks leave it so. This only takes from a queue.
            && let Some((cookie, outcome)) = unsafe { self.while_idle(Engine::next_success) }
        {
            // SAFETY: it is the engine's success.
            unsafe { self.succeed(cookie, outcome) };
        }
    }

    /// The same, in fewer steps, for as long as they are [tagged calls](Request::is_tagged_call).
    #[inline(never)]
    fn dispatch_tagged_calls(&self) {
        // SAFETY: every other cookie is a pending request.
        let is_one = |cookie| !sgl::is_part(cookie) && unsafe { Request::is_tagged_call(cookie) };
        assert!(self.idle_engine().is_some());
        while !self.backlogged.get()
            // SAFETY: the engine was idle, and callbacks leave it so. This only takes from a queue.
            && let Some((cookie, outcome)) = unsafe { self.while_idle(|it| it.next_success_if(is_one)) }
        {
            // SAFETY: it is the engine's success, and of that sort.
            unsafe { Request::complete_tagged_call(cookie, outcome) };
        }
    }

    #[cold]
    #[inline(never)]
    fn dispatch_backlogged(&self, position: usize) {
        let event = self.backlog.borrow_mut().remove(position);
        self.backlogged.set(!self.backlog.borrow().is_empty());
        if let Some(event) = event {
            self.dispatch(event);
        }
    }

    /// # Safety
    /// It must be a success that the engine has raised, and that is dispatched only here.
    #[inline(always)]
    unsafe fn succeed(&self, cookie: u64, outcome: Outcome) {
        // SAFETY: as required above.
        if !unsafe { end_plainly(cookie, outcome, false) } {
            cold_path();
            self.succeed_with_care(cookie, outcome.word, outcome.len);
        }
    }

    /// With plain arguments, so that its callers keep the outcome in registers.
    #[inline(never)]
    fn succeed_with_care(&self, cookie: u64, word: u64, len: usize) {
        let result = Ok(());
        self.dispatch(Event::Completed(cookie, Outcome { result, len, word }));
    }

    #[inline(always)]
    fn dispatch(&self, event: Event) {
        match event {
            Event::Completed(cookie, outcome) if sgl::is_part(cookie) => {
                sgl::part_completed(self, cookie, outcome);
            }
            // SAFETY: every other cookie is a pending request, and it completes once.
            Event::Completed(cookie, outcome) => unsafe { Request::complete(cookie, outcome) },
            Event::Active(message) => active::arrived(self, &message),
            Event::Failed {
                endpoint, cause, ..
            } => endpoint::failed(self, endpoint, cause),
            Event::Connection(cookie, request) => listener::reached(self, cookie, request),
        }
    }

    /// Completes one request if the engine is done with it. No other callback runs, as the
    /// program expects those only from `ucp_worker_progress`.
    pub fn settle(&self, cookie: u64) {
        let mut backlog = self.backlog.borrow_mut();
        backlog.extend(std::iter::from_fn(|| self.engine().next_event()));
        self.backlogged.set(!backlog.is_empty());
        drop(backlog);
        let find = |wanted: u64| {
            let is_wanted =
                |event: &Event| matches!(event, Event::Completed(found, _) if *found == wanted);
            self.backlog.borrow().iter().rposition(is_wanted)
        };
        // Once the request has completed, its callback may have reused the cookie.
        let parts = self
            .batches
            .borrow()
            .get(&sgl::part_of(cookie))
            .map(sgl::Batch::pending);
        let wanted = parts.map_or(cookie, |_| sgl::part_of(cookie));
        for position in (0..parts.unwrap_or(1)).map_while(|_| find(wanted)) {
            self.dispatch_backlogged(position);
        }
    }

    /// Whether this thread may wait for an operation. Inside a handler of a lent message it would
    /// wait forever.
    pub fn can_block(&self) -> bool {
        let _lock = self.lock();
        !self.lending.get()
    }

    /// Makes progress until `request` has completed.
    pub fn wait_for(&self, request: &Request) -> (Code, ucp_tag_recv_info_t) {
        let mut idle = 0;
        loop {
            if let (code, Some(info)) = request.outcome() {
                return (code, info);
            }
            idle = if self.progress() == 0 { idle + 1 } else { 0 };
            if idle == POLLS_BEFORE_YIELD {
                std::thread::yield_now();
                idle = 0;
            }
        }
    }

    /// The blocking form of an operation that uses no external request.
    #[inline]
    pub fn block_on(&self, start: impl FnOnce() -> Result<Reply>) -> Result {
        if !self.can_block() {
            ucs::error!("an active-message handler made a blocking call; use the _nbx form");
            return Err(Code(UCS_ERR_NO_PROGRESS));
        }
        match start()?.pointer() {
            Err(code) => code.result(),
            Ok(pointer) => {
                // SAFETY: the operation has just returned this request, and only we know of it.
                let request = unsafe { Request::of(pointer) };
                let (code, _) = self.wait_for(request);
                request.release();
                code.result()
            }
        }
    }

    /// The same for an operation that needs nothing of the caller's once it is posted, and so
    /// can go on by itself where blocking is impossible.
    #[inline]
    pub fn block_if_possible(&self, start: impl FnOnce() -> Result<Reply>) -> Result {
        if self.can_block() {
            self.block_on(start)
        } else {
            detach(start()?).result()
        }
    }

    fn arm(&self) -> bool {
        let _lock = self.lock();
        let armed = !self.lending.get() && !self.backlogged.get() && self.engine().arm();
        self.watched.set(armed);
        armed
    }

    /// Polling consumes what made the descriptor readable, but programs expect it to stay so
    /// until they arm again: another thread may be asleep on it, and UCXX arms only once. A poll
    /// that found nothing has undone the arming, so that is renewed.
    #[cold]
    fn keep_watch(&self, found: bool) {
        if found || !self.engine().arm() {
            self.watched.set(false);
            self.waker.wake();
        }
    }
}

/// [`Request::complete_plainly`] for any cookie.
///
/// # Safety
/// It must be a success from the engine, under the worker's lock, and not be dispatched again if this
/// returns true.
#[inline(always)]
unsafe fn end_plainly(cookie: u64, outcome: Outcome, quiet: bool) -> bool {
    // SAFETY: every other cookie is a pending request.
    !sgl::is_part(cookie) && unsafe { Request::complete_plainly(cookie, outcome, quiet) }
}

/// Lets an operation that has just been started, with no external request, go on unwatched.
#[inline]
pub fn detach(reply: Reply) -> Code {
    reply.pointer().map_or_else(
        |code| code,
        |pointer| {
            // SAFETY: the operation has just returned this request, and only we know of it.
            unsafe { Request::of(pointer) }.release();
            Code::IN_PROGRESS
        },
    )
}

#[unsafe(no_mangle)]
extern "C" fn ucp_worker_progress(worker: &Worker) -> u32 {
    let polled = guard_or(
        0,
        #[inline(always)]
        || match worker.is_shared() {
            true => worker.progress(),
            false => worker.progress_locked(),
        },
    );
    // The work of one call is bounded.
    polled as u32
}

#[unsafe(no_mangle)]
extern "C" fn ucp_worker_get_efd(worker: &Worker, fd: Out<c_int>) -> Code {
    if worker.program_epoll.is_some() {
        return Code(UCS_ERR_UNSUPPORTED);
    }
    fd.write(worker.fd);
    Code::OK
}

#[unsafe(no_mangle)]
extern "C" fn ucp_worker_arm(worker: &Worker) -> Code {
    status(|| worker.arm().then_some(()).ok_or(Code(UCS_ERR_BUSY)))
}

#[unsafe(no_mangle)]
extern "C" fn ucp_worker_wait(worker: &Worker) -> Code {
    status(|| {
        if worker.arm() {
            // SAFETY: the engine keeps its descriptor open.
            let fd = unsafe { BorrowedFd::borrow_raw(worker.fd) };
            rustix::io::retry_on_intr(|| poll(&mut [PollFd::new(&fd, PollFlags::IN)], None))
                .map_err(|cause| Error::os("wait for the worker", cause))?;
            let _lock = worker.lock();
            worker.watched.set(false);
        }
        Ok(())
    })
}

/// The call may return before the memory changes, so its callers loop.
#[unsafe(no_mangle)]
extern "C" fn ucp_worker_wait_mem(_worker: Opaque, _address: Opaque) {
    std::hint::spin_loop();
}

#[unsafe(no_mangle)]
extern "C" fn ucp_worker_signal(worker: &Worker) -> Code {
    worker.waker.wake();
    Code::OK
}
