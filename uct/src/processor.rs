//! What differs between processors.

use std::hint::spin_loop;
use std::sync::LazyLock;
use std::time::{Duration, Instant};

/// The question is asked once, as it costs a trip to the hypervisor.
pub(crate) static IS_AMD: LazyLock<bool> = LazyLock::new(|| {
    #[cfg(target_arch = "x86_64")]
    return std::arch::x86_64::__cpuid(0).ebx == u32::from_le_bytes(*b"Auth");
    #[cfg(not(target_arch = "x86_64"))]
    false
});

/// Whether this is a Zen 4 or later, which are AMD's first with AVX-512.
#[inline(always)]
pub(crate) fn is_recent_amd() -> bool {
    Family::here() == Family::Zen5
}

/// The kinds of processor that shared memory was tuned on. Any other counts as the nearest of them.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Family {
    Xeon,
    Zen3,
    Zen5,
}

impl Family {
    #[inline(always)]
    pub fn here() -> Self {
        static HERE: LazyLock<Family> = LazyLock::new(|| match *IS_AMD {
            #[cfg(target_arch = "x86_64")]
            true if is_x86_feature_detected!("avx512f") => Family::Zen5,
            #[cfg(target_arch = "x86_64")]
            true if is_x86_feature_detected!("avx") => Family::Zen3,
            _ => Family::Xeon,
        });
        *HERE
    }
}

/// How many calls of [`spin_loop`] take about this long. One takes from 1 to 70 ns.
pub(crate) fn pauses_in(time: Duration) -> u8 {
    const SAMPLE: u32 = 64;
    static SAMPLE_TIME: LazyLock<Duration> = LazyLock::new(|| {
        let sample = |_| {
            let start = Instant::now();
            (0..SAMPLE).for_each(|_| spin_loop());
            start.elapsed()
        };
        // An interrupt can only lengthen one.
        (0..4).map(sample).min().unwrap_or_default()
    });
    (time * SAMPLE).div_duration_f64(*SAMPLE_TIME).round() as u8
}
