//! The situations in `tests/programs/faults.c`, and what the log says of each.

use std::path::PathBuf;
use std::sync::LazyLock;

use crate::support::{Library, bounded, run, source};

const LOCAL: &str = "self,sm,tcp";
const BOTH: [&str; 2] = [LOCAL, "tcp"];

static PROGRAM: LazyLock<PathBuf> =
    LazyLock::new(|| Library::Ferrux.build(&source("tests/programs/faults.c")));

/// Returns the log. `launcher` is what `env` gets ahead of the program.
fn meet(situation: &str, transports: &str, launcher: &str) -> String {
    let mut command = bounded("env", transports);
    command.args(launcher.split_whitespace()).arg(&*PROGRAM);
    command.current_dir(PROGRAM.parent().unwrap());
    let printed = run(command.arg(situation).env_remove("FERRUX_ANNOUNCE"));
    assert!(printed.out.ends_with("done\n"));
    printed.err
}

#[track_caller]
fn assert_lines(log: &str, expected: &[&[&str]]) {
    assert_eq!(log.lines().count(), expected.len(), "{log}");
    for (line, words) in log.lines().zip(expected) {
        assert!(words.iter().all(|word| line.contains(word)), "{line}");
    }
}

#[test]
fn a_death_ends_each_request_once() {
    for transports in BOTH {
        assert_lines(&meet("death", transports, ""), &[]);
    }
}

#[test]
fn a_restarted_peer_refuses_its_old_address_and_keys() {
    for transports in BOTH {
        assert!(meet("restart", transports, "").contains("this key is not"));
    }
}

#[test]
fn a_flood_is_held_back_and_its_last_message_comes_first() {
    for transports in BOTH {
        assert_lines(&meet("flood", transports, "UCX_MAX_UNEXPECTED=4m"), &[]);
    }
}

#[test]
fn denied_cross_memory_attach_gives_way_to_copies_with_one_warning() {
    // Between some cores, messages are faster and would be chosen anyway.
    let lines = meet("denial", LOCAL, "UCX_RNDV_SCHEME=put_zcopy");
    assert_lines(&lines, &[&["WARN", "cma", "denied"]]);
}

#[test]
fn a_slower_path_is_one_warning_or_an_error() {
    let expected: [&[&str]; 2] = [&["WARN", "UCX_SHM_SOCKET_DIR"], &["UCX_FALLBACK=error"]];
    assert_lines(&meet("detour", LOCAL, ""), &expected);
}

#[test]
fn a_peer_that_does_not_fit_is_named_with_the_reasons() {
    let expected: [&[&str]; 2] = [
        &["worker ", "shm: ", "tcp: ", "UCX_TLS"],
        &["worker ", "version 99", "version 1"],
    ];
    assert_lines(&meet("mismatch", LOCAL, ""), &expected);
}

#[test]
fn a_forked_child_tidies_up_and_opens_its_own_context() {
    for transports in BOTH {
        assert_lines(&meet("forking", transports, ""), &[]);
    }
}

#[test]
fn signals_and_the_c_library_are_left_alone() {
    assert_lines(&meet("habits", LOCAL, ""), &[]);
}

#[test]
fn running_out_of_descriptors_or_memory_is_an_error_and_no_more() {
    for transports in BOTH {
        assert!(meet("scarcity", transports, "").contains("ulimit -n"));
    }
}

#[test]
#[ignore = "needs user namespaces"]
fn containers_that_share_only_a_directory_use_shared_memory() {
    // The path of a socket must be short.
    let launcher = "UCX_SHM_SOCKET_DIR=/proc/self/cwd unshare --map-root-user";
    meet("container", "sm", launcher);
}

#[test]
#[ignore = "needs user namespaces and iproute2"]
fn hosts_find_the_working_path_and_notice_a_cut_link() {
    let launcher = "UCX_TCP_USER_TIMEOUT=2s unshare --map-root-user --net sh -c";
    let mut command = bounded("env", "tcp");
    command.args(launcher.split(' '));
    command.arg(r#"ip link set lo up && exec "$0" hosts"#);
    let log = run(command.arg(&*PROGRAM).env_remove("FERRUX_ANNOUNCE")).err;
    assert_lines(&log, &[&["WARN", "lost worker"]]);
}
