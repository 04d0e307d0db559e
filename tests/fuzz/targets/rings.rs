//! Lets libFuzzer drive [`ferrux_fuzz::rings`].
#![no_main]

libfuzzer_sys::fuzz_target!(|case: ferrux_fuzz::rings::Case| case.run());
