//! Tests of `libucp.so.0` from the outside, with a C compiler.
//!
//! Those that need UCX run when `FERRUX_TEST_UCX` names the prefix of an installed UCX 1.22.

/// Declares tests that are ignored without UCX.
macro_rules! with_ucx {
    ($($test:item)*) => {$(
        #[test]
        #[cfg_attr(not(ucx_installed), ignore = "needs UCX's prefix in FERRUX_TEST_UCX")]
        $test
    )*};
}

#[path = "../../src/abi/mod.rs"]
mod abi;
mod declarations;
mod faults;
mod interface;
mod programs;
mod support;
mod ucx_programs;
