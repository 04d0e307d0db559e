//! Gives the library the name that UCX's programs ask the loader for.

fn main() {
    println!("cargo::rustc-cdylib-link-arg=-Wl,-soname,libucp.so.0");

    // Only a compile-time condition can mark the tests that need UCX as ignored.
    println!("cargo::rerun-if-env-changed=FERRUX_TEST_UCX");
    println!("cargo::rustc-check-cfg=cfg(ucx_installed)");
    if std::env::var_os("FERRUX_TEST_UCX").is_some_and(|prefix| !prefix.is_empty()) {
        println!("cargo::rustc-cfg=ucx_installed");
    }
}
