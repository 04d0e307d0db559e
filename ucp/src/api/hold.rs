//! A message that the engine keeps for the user.

use super::handle::{Handle, Mode};
use super::state::State;
use crate::raw::Held;

/// Keeps the engine, and so the message's bytes, alive. Dropping it discards the message.
pub(super) struct Hold<M: Mode> {
    pub handle: Handle<M>,
    /// `None` once a receive has taken the message over.
    pub held: Option<Held>,
}

impl<M: Mode> Hold<M> {
    #[inline]
    pub fn new(handle: &Handle<M>, state: &mut State<M>, held: Held) -> Self {
        state.holds += 1;
        let (handle, held) = (handle.clone(), Some(held));
        Self { handle, held }
    }
}

impl<M: Mode> Drop for Hold<M> {
    #[inline]
    fn drop(&mut self) {
        let closing = self.handle.with(|state| {
            if let (Some(held), Some(engine)) = (self.held, &mut state.engine) {
                engine.release(held, Ok(()));
            }
            state.holds -= 1;
            state.closing
        });
        if closing {
            self.handle.shut_down_if_unused();
        }
    }
}
