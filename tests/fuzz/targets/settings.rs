//! Lets libFuzzer drive [`ferrux_fuzz::settings`].
#![no_main]

libfuzzer_sys::fuzz_target!(|case: ferrux_fuzz::settings::Case| case.run());
