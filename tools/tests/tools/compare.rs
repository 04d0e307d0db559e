//! `ferrux-perf compare`, with scripts in the place of ucx_perftest.

use std::process::Command;

use tempfile::TempDir;

use crate::support::{PERF, Tool, column, perf};

/// Runs ferrux-perf, but always claims 4 microseconds a message.
const STEADY: &str = r#"echo "$UCX_TLS $UCX_NET_DEVICES $*" >> "$0.log"
"$PERF" --bind 127.0.0.1 "$@" > /dev/null && echo 20,1,1,4.000,1,1,1,250000"#;

/// A folder that holds the script as `ucx_perftest`.
fn installed(script: &str) -> TempDir {
    let folder = tempfile::tempdir().unwrap();
    // A file that this process wrote could still be open in another test's child, and so not run.
    let mut write = Command::new("sh");
    write.args([
        "-c",
        r#"printf '#!/bin/sh\n%s\n' "$0" > ucx_perftest; chmod +x ucx_perftest"#,
        script,
    ]);
    assert!(write.current_dir(&folder).status().unwrap().success());
    folder
}

fn compare(folder: &TempDir, flags: &str) -> Tool {
    perf(&format!("compare {flags}"))
        .env("PATH", folder.path())
        .env("PERF", PERF)
}

#[test]
fn both_sides_run_the_same_test_and_the_ratio_is_of_the_medians() {
    let folder = installed(STEADY);
    let report = compare(&folder, "-t tag_bw -s 1k -x shm,tcp -n 20 --rounds 2").json();
    assert_eq!(column(&report["comparison"], "transport"), ["shm", "tcp"]);
    for row in report["comparison"].as_array().unwrap() {
        assert_eq!(row["ucx_us"]["median"], 4.0);
        let ours = row["ferrux_us"]["median"].as_f64().unwrap();
        assert!((row["ratio"].as_f64().unwrap() * ours - 4.0).abs() < 1e-9);
    }
    let log = std::fs::read_to_string(folder.path().join("ucx_perftest.log")).unwrap();
    let clients = log
        .lines()
        .filter(|line| line.starts_with("tcp lo 127.0.0.1 -t tag_bw -s 1024 "));
    assert_eq!((clients.count(), log.lines().count()), (2, 8), "{log}");
}

#[test]
fn a_plot_has_three_lines_and_names_the_protocols() {
    let folder = installed(STEADY);
    let plots = folder.path().join("new folder");
    let report = compare(&folder, "-t tag_lat -s 0,8,4M -n 2 --rounds 1 --plot")
        .arg(&plots)
        .json();
    let svg = std::fs::read_to_string(plots.join("shm-tag_lat.svg")).unwrap();
    let rows = &report["comparison"];
    assert!(rows[1]["bare_us"]["median"].as_f64().unwrap() > 0.0);
    let protocols = [1, 2].map(|row| rows[row]["protocol"].as_str().unwrap());
    assert_eq!(protocols[0], "eager short");
    for text in ["Ferrux", "UCX", "Bare loop"].into_iter().chain(protocols) {
        assert!(svg.contains(text), "{text} is not in {svg}");
    }
}

#[test]
fn only_runs_at_the_wanted_crossing_count() {
    let folder = installed(STEADY);
    let row = "-t tag_bw -n 5 --rounds 1 --crossing";
    compare(&folder, &format!("{row} ..1ns --timeout 1ms")).fails("widen --crossing");
    assert!(!folder.path().join("ucx_perftest.log").exists());
    let report = compare(&folder, &format!("{row} 1ns..")).json();
    assert_eq!(report["comparison"][0]["ucx_us"]["median"], 4.0);
}

#[test]
fn a_preset_has_goals() {
    let folder = installed(STEADY);
    let table = compare(
        &folder,
        "--preset TAG -t tag_bw -s 8 --time 1ms --rounds 1 -- -w 1",
    )
    .succeeds();
    let row = table.lines().last().unwrap();
    assert!(
        row.starts_with("shm ") && row.contains(" 4.0000 ") && row.contains(" 2.00 "),
        "{table}"
    );
}

#[test]
fn a_preloaded_library_must_announce_itself() {
    const RUN: &str = r#"exec "$PERF" --bind 127.0.0.1 "$@""#;
    const ANNOUNCE: &str = r#"[ "$FERRUX_ANNOUNCE" = y ] && [ -n "$LD_PRELOAD" ] &&
echo "ferrux 1.0: answering UCX calls in process $$" >&2"#;
    // The loader passes over an empty file.
    let library = tempfile::NamedTempFile::new().unwrap();
    let preload =
        |folder| compare(folder, "-t tag_bw -n 5 --rounds 1 --preload").arg(library.path());
    let (silent, announcing) = (installed(RUN), installed(&format!("{ANNOUNCE}\n{RUN}")));
    preload(&silent).fails("UCX would be compared with itself");
    assert_eq!(preload(&announcing).json()["preloaded"], true);
}

#[test]
fn a_program_that_fails_or_hangs_is_an_error() {
    let row = "-t tag_lat -n 5";
    compare(&installed("echo no such device; exit 3"), row)
        .fails("UCX: the server failed (exit status: 3):\nno such device");
    compare(&installed("exit 0"), row).fails("ended without listening");
    compare(
        &installed("exec /bin/sleep 60"),
        &format!("{row} --timeout 0.2"),
    )
    .fails("no result after 200ms");
    compare(
        &installed(r#""$PERF" --bind 127.0.0.1 "$@" > /dev/null"#),
        row,
    )
    .fails("printed no figures");
}

#[test]
fn bad_input_is_refused_before_anything_runs() {
    let empty = tempfile::tempdir().unwrap();
    for (flags, reason) in [
        ("", "ucx_perftest is not in PATH"),
        ("--ucx-perftest absent", "there is no file absent"),
        ("-t ucp_put_list", "ucp_put_list is not one"),
        ("-t ucp_add -s 16", "takes -s 4 or -s 8"),
        ("--preset cuda -x tcp", "no such row"),
        ("-x pigeon", "expected shm, tcp"),
        ("--rounds 0", "1 or more"),
        ("-- -E doze", "expected one of poll, sleep"),
    ] {
        compare(&empty, flags).fails(reason);
    }
}
