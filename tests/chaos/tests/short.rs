//! Short runs. Each checks itself, and fails by its exit status.

use std::process::Command;

fn run(transports: &str, arguments: &str) {
    let status = Command::new(env!("CARGO_BIN_EXE_ferrux-chaos"))
        .args(arguments.split(' '))
        .envs([("UCX_TLS", transports), ("UCX_NET_DEVICES", "lo")])
        .status();
    assert!(status.unwrap().success());
}

#[test]
fn a_storm_on_one_host() {
    run("all", "storm --kills 100");
}

#[test]
#[ignore = "needs user namespaces and iproute2"]
fn a_storm_with_link_cuts() {
    run("all", "storm --kills 120 --hosts 3 --members 7");
}

#[test]
fn local_ranks_fit_in_a_gibibyte() {
    run("self,sm", "ranks 128");
}

#[test]
fn one_worker_has_five_thousand_tcp_endpoints() {
    run("tcp", "endpoints 5000");
}

#[test]
fn the_last_message_of_a_flood_comes_first() {
    run("sm", "flood 100000");
}
