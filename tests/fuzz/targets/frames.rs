//! Lets libFuzzer drive [`ferrux_fuzz::frames`].
#![no_main]

libfuzzer_sys::fuzz_target!(|case: ferrux_fuzz::frames::Case| case.run());
