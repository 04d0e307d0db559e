//! Puts the C library inside `ferrux-run` for `cargo install --git`, which installs only programs.
//!
//! Every other build leaves the bundle empty, and `ferrux-run` finds the library beside itself.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs, io};

fn main() -> io::Result<()> {
    println!("cargo::rerun-if-changed=build.rs");
    let variable = |name| env::var_os(name).expect("cargo sets it for build scripts");
    let out = PathBuf::from(variable("OUT_DIR"));
    let bundle = out.join("libucp.so.0");

    // Cargo leaves this mark in the checkouts that it makes.
    if !Path::new("../.cargo-ok").exists() {
        return fs::write(bundle, []);
    }
    let status = Command::new(variable("CARGO"))
        .args(["build", "--release", "--locked", "--package=ferrux-capi"])
        .arg("--target")
        .arg(variable("TARGET"))
        .arg("--target-dir")
        .arg(&out)
        // The outer build holds the lock of its own directory.
        .env("CARGO_BUILD_BUILD_DIR", &out)
        .status()?;
    if !status.success() {
        return Err(io::Error::other("building the C library failed"));
    }
    let built = out.join(variable("TARGET")).join("release");
    fs::copy(built.join("libferrux_capi.so"), bundle).map(drop)
}
