//! Ordering between this core and the card. Rust's fences order cores only: they reach neither
//! arm64's outer shareable domain nor write-combining memory.

/// Whether the barriers below are known for this processor.
pub const SUPPORTED: bool = cfg!(any(target_arch = "x86_64", target_arch = "aarch64"));

/// Each block may touch any memory as far as the compiler knows, so an empty one orders too.
macro_rules! barriers {
    ($($(#[$doc:meta])* $name:ident: $x86:literal, $arm:literal;)*) => {$(
        $(#[$doc])*
        #[inline(always)]
        pub fn $name() {
            #[cfg(target_arch = "x86_64")]
            // SAFETY: a barrier changes neither registers nor memory.
            unsafe { std::arch::asm!($x86, options(nostack, preserves_flags)) };
            #[cfg(target_arch = "aarch64")]
            // SAFETY: as above.
            unsafe { std::arch::asm!($arm, options(nostack, preserves_flags)) };
        }
    )*};
}

barriers! {
    /// The card sees earlier stores to memory before later ones.
    to_device: "", "dmb oshst";
    /// Later loads see all that the card wrote before what earlier loads saw.
    from_device: "lfence", "dmb oshld";
    /// Earlier loads and stores are over before a later store gives their memory to the card.
    hand_back: "", "dmb osh";
    /// Earlier stores, to write-combining registers too, leave the core before later ones.
    flush: "sfence", "dsb st";
}

/// The widest store that every processor of the architecture has.
#[cfg(target_arch = "x86_64")]
pub type Wide = std::arch::x86_64::__m128i;
#[cfg(target_arch = "aarch64")]
pub type Wide = std::arch::aarch64::uint64x2_t;
#[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
pub type Wide = u128;
