//! Lets libFuzzer drive [`ferrux_fuzz::keys`].
#![no_main]

libfuzzer_sys::fuzz_target!(|case: ferrux_fuzz::keys::Case| case.run());
