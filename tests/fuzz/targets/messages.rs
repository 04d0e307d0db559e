//! Lets libFuzzer drive [`ferrux_fuzz::messages`].
#![no_main]

libfuzzer_sys::fuzz_target!(|case: ferrux_fuzz::messages::Case| case.run());
