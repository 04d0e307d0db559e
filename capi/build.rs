//! Gives the library the name that UCX's programs ask the loader for.

fn main() {
    println!("cargo::rustc-cdylib-link-arg=-Wl,-soname,libucp.so.0");
    println!("cargo::rerun-if-changed=build.rs");
}
