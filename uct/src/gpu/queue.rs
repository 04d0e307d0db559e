//! One worker's copies on one device, in batches that each end with an event or a beacon.

// Calls the driver.
#![allow(unsafe_code)]

use std::collections::VecDeque;
use std::mem;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::device::Device;
use super::driver::{Code, Handle};
use super::gather::{Beacon, Kernel, Piece, Table};
use super::ipc::Mapping;
use super::memory::copy_failed;
use crate::Sink;

/// With fewer bytes, a launch costs more than the GPU loses by waiting for it.
const WORTH_A_LAUNCH: usize = 8 << 20;
/// A kernel that fails lights no beacon, so after this long the driver is asked too.
const BEACON_PATIENCE: Duration = Duration::from_micros(50);

/// How the end of a batch shows.
#[derive(Clone, Copy, Default)]
enum End {
    #[default]
    Event,
    /// Its one copy was started on the beacon at this time.
    Beacon(Instant),
    /// Nothing of it is left on the stream.
    Passed,
}

/// Transfers that end together.
#[derive(Default)]
struct Batch {
    event: Handle,
    cookies: Vec<u64>,
    gathered_bytes: usize,
    failure: Option<Code>,
    end: End,
    /// What its copies use, and so must outlive them.
    mappings: Vec<Arc<Mapping>>,
    full_tables: Vec<Table>,
}

impl Batch {
    fn note(&mut self, result: Result<(), Code>) {
        self.failure = self.failure.or(result.err());
    }
}

/// A stream, and the work on it. A failure ends the transfers of its batch with an error.
///
/// It is never busy: the caller's other way, through the host, is a hundred times slower than
/// waiting for room in the driver's own queue.
pub struct Queue {
    device: &'static Device,
    stream: Handle,
    /// The batch that transfers join.
    open: Batch,
    running: VecDeque<Batch>,
    table: Option<Table>,
    beacon: Option<Beacon>,
    spare_batches: Vec<Batch>,
    spare_tables: Vec<Table>,
}

impl Queue {
    pub fn take(device: &'static Device) -> Result<Self, Code> {
        if let Some(queue) = device.spare_queues.lock().pop() {
            return Ok(queue);
        }
        Ok(Self {
            device,
            stream: device.stream()?,
            open: Batch::default(),
            running: VecDeque::new(),
            table: None,
            beacon: None,
            spare_batches: Vec::new(),
            spare_tables: Vec::new(),
        })
    }

    /// Waits for the copies, reports none, and leaves the queue to the next worker.
    pub fn give_back(mut self) {
        self.seal();
        if !self.running.is_empty() {
            // This fails only if the context is lost, and its work with it.
            let _ = self.device.wait(self.stream);
        }
        while let Some(batch) = self.running.pop_front() {
            self.recycle(batch, |_| ());
        }
        self.device.spare_queues.lock().push(self);
    }

    pub fn device(&self) -> &'static Device {
        self.device
    }

    pub fn is_idle(&self) -> bool {
        self.running.is_empty() && self.open.cookies.is_empty()
    }

    /// Starts one copy, as part of the next transfer to be [added](Self::add).
    ///
    /// # Safety
    /// The device must be current, and the piece's memory usable until that transfer ends.
    pub unsafe fn copy(&mut self, piece: Piece) {
        let (device, stream) = (self.device, self.stream);
        // SAFETY: the caller's promise.
        (self.open).note(unsafe { device.copy(piece.target, piece.source, piece.len, stream) });
    }

    /// Like [`copy`](Self::copy), but its end shows sooner.
    ///
    /// # Safety
    /// As for [`gather`](Self::gather). The queue must be idle, and be sealed with nothing more.
    pub unsafe fn copy_alone(&mut self, piece: Piece) {
        if self.beacon.is_none() && Beacon::suits(piece) {
            self.beacon = Beacon::new(self.device);
        }
        // SAFETY: the caller's promise.
        unsafe {
            match self.beacon.as_mut().filter(|_| Beacon::suits(piece)) {
                Some(beacon) => {
                    let launched = beacon.launch(self.device, self.stream, piece);
                    self.open.end = launched.map_or(End::Passed, |()| End::Beacon(Instant::now()));
                    self.open.note(launched);
                }
                None => self.copy(piece),
            }
        }
    }

    /// Like [`copy`](Self::copy), but waits for more pieces to share a launch with.
    ///
    /// # Safety
    /// As for `copy`, and the device's kernels must see the memory.
    #[inline]
    pub unsafe fn gather(&mut self, piece: Piece) {
        self.open.gathered_bytes += piece.len;
        for share in piece.shares() {
            if self.table.as_ref().is_none_or(Table::is_full) {
                self.next_table();
            }
            match &mut self.table {
                Some(table) => table.push(share),
                // SAFETY: the caller's promise.
                None => return unsafe { self.copy(piece.skip(share.source - piece.source)) },
            }
        }
    }

    #[cold]
    fn next_table(&mut self) {
        self.launch();
        self.open.full_tables.extend(self.table.take());
        let fresh = || Table::new(self.device, Kernel::of(self.device)?).ok();
        self.table = self.spare_tables.pop().or_else(fresh);
    }

    /// The device must be current.
    fn launch(&mut self) {
        if let Some(table) = &mut self.table {
            // SAFETY: `gather` was promised this for every piece, until the open batch ends.
            let launched = unsafe { table.launch(self.device, self.stream) };
            self.open.note(launched);
        }
    }

    /// Makes a transfer of the pieces since the last one.
    pub fn add(&mut self, cookie: u64, mapping: Option<Arc<Mapping>>) {
        self.open.cookies.push(cookie);
        let held = self.open.mappings.last().map(Arc::as_ptr);
        let new = mapping.filter(|mapping| Some(Arc::as_ptr(mapping)) != held);
        self.open.mappings.extend(new);
    }

    /// Starts all that waits, and closes the open batch.
    pub fn seal(&mut self) {
        if self.open.cookies.is_empty() {
            return;
        }
        if self.stream == Handle::NULL {
            self.open.end = End::Passed;
        } else if let End::Event = self.open.end
            && let Err(code) = self.record()
        {
            self.open.note(Err(code));
            self.open.end = End::Passed;
            let _ = self.device.wait(self.stream);
            // Its pieces must not be launched with a later batch.
            self.table.iter_mut().for_each(Table::clear);
        }
        let next = self.spare_batches.pop().unwrap_or_default();
        self.running.push_back(mem::replace(&mut self.open, next));
    }

    fn record(&mut self) -> Result<(), Code> {
        let (driver, _entered) = (self.device.driver(), self.device.enter()?);
        self.launch();
        // SAFETY: the stream and the event are this queue's, and are never destroyed.
        unsafe {
            if self.open.event == Handle::NULL {
                driver.event_create(&mut self.open.event, self.device.gpu.constants.event_flags)?;
            }
            driver.event_record(self.open.event, self.stream)
        }
    }

    /// How the oldest batch ended, if it has.
    fn outcome(&mut self) -> Option<Result<(), Code>> {
        let (batch, device) = (self.running.front()?, self.device);
        match batch.end {
            End::Passed => return Some(Ok(())),
            End::Beacon(_) if self.beacon.as_mut()?.has_ended() => return Some(Ok(())),
            End::Beacon(start) if start.elapsed() < BEACON_PATIENCE => return None,
            _ => {}
        }
        // SAFETY: neither the stream nor the event is ever destroyed.
        let queried = device.enter().and_then(|_entered| unsafe {
            match batch.end {
                End::Event => device.driver().event_query(batch.event),
                _ => device.driver().stream_query(self.stream),
            }
        });
        match queried {
            Ok(()) => Some(Ok(())),
            Err(Code(code)) if code as u32 == device.gpu.constants.not_ready => None,
            // The copies must be over before their buffers are handed back.
            Err(_) => Some(device.wait(self.stream)),
        }
    }

    /// Reports the transfers that have ended, and returns their number. Starts those that wait,
    /// unless the GPU is still at work: a thread that polls while another posts would otherwise
    /// give each small transfer a launch of its own.
    pub fn progress(&mut self, sink: &mut dyn Sink) -> usize {
        let (device, mut count) = (self.device, 0);
        while let Some(outcome) = self.outcome()
            && let Some(mut batch) = self.running.pop_front()
        {
            batch.note(outcome);
            let result = (batch.failure).map_or(Ok(()), |code| Err(copy_failed(device.gpu, code)));
            count += batch.cookies.len();
            self.recycle(batch, |cookie| sink.completed(cookie, result));
        }
        if self.running.is_empty() || self.open.gathered_bytes >= WORTH_A_LAUNCH {
            self.seal();
        }
        count
    }

    fn recycle(&mut self, mut batch: Batch, report: impl FnMut(u64)) {
        // Before the reports: once the peer hears of the end, it may free the memory.
        batch.mappings.clear();
        batch.cookies.drain(..).for_each(report);
        batch.full_tables.iter_mut().for_each(Table::clear);
        self.spare_tables.append(&mut batch.full_tables);
        (batch.failure, batch.end, batch.gathered_bytes) = (None, End::Event, 0);
        self.spare_batches.push(batch);
    }
}
