//! The settings.

use crate::config::{Count, Size, Ternary, Time};

crate::config_table! {
    /// Registration cache
    pub struct Config {
        prefix: "",
        /// Whether to keep registrations for reuse. With `yes`, a device is unavailable where the
        /// system cannot report unmapped memory; with `try`, only regions are cached there.
        RCACHE => mode: Ternary = "try",
        /// Whether to learn of unmapped memory through userfaultfd. Turn it off in a program that
        /// uses userfaultfd on its own buffers.
        RCACHE_USERFAULTFD => userfaultfd: bool = "y",
        /// Registrations start and end at multiples of this power of two, or of the page size.
        RCACHE_ADDR_ALIGN => align: Size = "4k",
        /// The most registrations that one device keeps. The least recently used goes first.
        RCACHE_MAX_REGIONS => max_entries: Count = "4096",
        /// The most memory that one device keeps registered.
        RCACHE_MAX_SIZE => max_bytes: Size = "inf",
        /// The time of a registration, for protocol selection.
        MEM_REG_OVERHEAD => overhead: Time = "16us",
        /// The time that each byte adds to that.
        MEM_REG_GROWTH => growth: Time = "0.06ns",
    }
}
