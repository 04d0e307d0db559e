//! Where bytes live.

use std::fmt;

/// The kind of memory behind a pointer.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
#[non_exhaustive]
#[repr(u8)]
pub enum MemoryType {
    /// Ordinary memory.
    #[default]
    Host = 0,
    /// An NVIDIA GPU's memory.
    Cuda = 1,
    /// Memory that CUDA migrates between the host and a GPU.
    CudaManaged = 2,
    /// An AMD GPU's memory.
    Rocm = 3,
    /// A Moore Threads GPU's memory.
    Musa = 4,
    /// A Biren GPU's memory.
    Supa = 5,
}

impl MemoryType {
    /// Every type, in the order of their wire numbers.
    pub const ALL: &'static [Self] = &[
        Self::Host,
        Self::Cuda,
        Self::CudaManaged,
        Self::Rocm,
        Self::Musa,
        Self::Supa,
    ];

    /// The name that settings and tools use.
    pub fn name(self) -> &'static str {
        match self {
            Self::Host => "host",
            Self::Cuda => "cuda",
            Self::CudaManaged => "cuda-managed",
            Self::Rocm => "rocm",
            Self::Musa => "musa",
            Self::Supa => "supa",
        }
    }

    /// The type with this wire number.
    #[doc(hidden)]
    pub fn from_wire(number: u8) -> Option<Self> {
        Self::ALL.get(usize::from(number)).copied()
    }
}

impl fmt::Display for MemoryType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

/// A set of memory types.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct MemoryTypes(u16);

impl MemoryTypes {
    /// The empty set.
    pub const NONE: Self = Self(0);
    /// Host memory alone.
    pub const HOST: Self = Self::NONE.with(MemoryType::Host);

    /// This set and one more type.
    #[must_use]
    pub const fn with(self, memory: MemoryType) -> Self {
        Self(self.0 | 1 << memory as u8)
    }

    /// Whether the set holds `memory`.
    #[inline]
    pub const fn contains(self, memory: MemoryType) -> bool {
        self.0 & 1 << memory as u8 != 0
    }

    /// The members.
    pub fn iter(self) -> impl Iterator<Item = MemoryType> {
        let all = MemoryType::ALL.iter().copied();
        all.filter(move |&memory| self.contains(memory))
    }
}
