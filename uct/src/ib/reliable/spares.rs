//! Buffers that a link borrows only while it has traffic, so that an idle one is small.

pub struct Spares<T> {
    stack: Vec<Box<T>>,
    /// How many at the bottom nobody has needed since the last trim.
    unused: usize,
}

impl<T: Default> Spares<T> {
    pub fn new() -> Self {
        let stack = Vec::new();
        Self { stack, unused: 0 }
    }

    #[inline]
    pub fn take(&mut self) -> Box<T> {
        self.try_take().unwrap_or_default()
    }

    #[inline(always)]
    pub fn try_take(&mut self) -> Option<Box<T>> {
        let spare = self.stack.pop();
        self.unused = self.unused.min(self.stack.len());
        spare
    }

    #[inline]
    pub fn give(&mut self, spare: Box<T>) {
        self.stack.push(spare);
    }

    /// Frees those that were not needed since the last call.
    pub fn trim(&mut self) {
        self.stack.drain(..self.unused);
        self.unused = self.stack.len();
    }
}
