//! The queue layer that goes through libibverbs, and so suits every device.

mod datagrams;
pub mod receiver;
mod reliable;

pub use datagrams::VerbsDatagrams;
pub use reliable::VerbsQueues;

use super::queue::Span;
use super::sys;

impl From<Span> for sys::Sge {
    #[inline]
    fn from(span: Span) -> Self {
        Self {
            addr: span.address as u64,
            length: span.len,
            lkey: span.lkey,
        }
    }
}
