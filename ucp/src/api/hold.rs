//! A message that the engine keeps for the user.

use super::handle::{Handle, Mode};
use crate::raw::Held;

/// Keeps a message's bytes alive. Dropping it discards the message.
pub(super) struct Hold<M: Mode> {
    pub handle: Handle<M>,
    /// `None` once a receive has taken the message over.
    pub held: Option<Held>,
}

impl<M: Mode> Hold<M> {
    #[inline]
    pub fn new(handle: &Handle<M>, held: Held) -> Self {
        let (handle, held) = (handle.clone(), Some(held));
        Self { handle, held }
    }
}

impl<M: Mode> Drop for Hold<M> {
    #[inline]
    fn drop(&mut self) {
        if let Some(held) = self.held {
            let _ = self
                .handle
                .with(|state| state.engine().map(|engine| engine.release(held, Ok(()))));
        }
    }
}
