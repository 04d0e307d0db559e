//! Lets libFuzzer drive [`ferrux_fuzz::addresses`].
#![no_main]

libfuzzer_sys::fuzz_target!(|case: ferrux_fuzz::addresses::Case| case.run());
