//! ferrux-info.

use serde_json::Value;

use crate::support::{column, info};

fn transport(report: &Value, name: &str) -> Value {
    let mut transports = report["transports"].as_array().unwrap().iter();
    transports.find(|it| it["name"] == name).unwrap().clone()
}

#[test]
fn it_knows_its_version_and_its_system() {
    assert_eq!(
        info("-v").succeeds(),
        format!("Ferrux {}\n", env!("CARGO_PKG_VERSION"))
    );
    assert_eq!(
        info("-s").json()["system"]["page_bytes"],
        rustix::param::page_size()
    );
}

#[test]
fn every_transport_is_listed_with_its_evidence_or_its_reason() {
    let report = info("-d").env("UCX_TLS", "^cma").json();
    for component in uct::registry::COMPONENTS {
        assert_eq!(
            transport(&report, component.name)["has_run_on"],
            component.evidence.to_string()
        );
    }
    assert_eq!(transport(&report, "tcp")["devices"], Value::from(["lo"]));
    for (name, reason) in [("cma", "UCX_TLS"), ("cuda_ipc", "libabsent.so")] {
        let transport = transport(&report, name);
        assert_eq!(transport["available"], false);
        assert!(
            transport["reason"].as_str().unwrap().contains(reason),
            "{transport}"
        );
    }
    let text = info("-d").succeeds();
    assert!(
        text.contains("Transport shm\n") && text.contains("Transport cuda_copy (unavailable)\n")
    );
}

#[test]
fn one_transport_is_picked_by_name_or_alias() {
    assert_eq!(
        column(&info("-d -t POSIX").json()["transports"], "name"),
        ["shm"]
    );
    let cuda = info("-d -t cuda").with_gpu().json();
    assert_eq!(
        column(&cuda["transports"], "available"),
        [true, true, false]
    );
    info("-d -t cuda").fails("cuda_ipc is unavailable");
    info("-d -t pigeon").fails("there is no transport \"pigeon\"; there are self, shm");
}

#[test]
fn settings_show_their_values_and_sources() {
    let set = |flags| info(flags).env("UCX_RNDV_THRESH", "64k");
    assert_eq!(set("-c -F rndv_thresh").succeeds(), "UCX_RNDV_THRESH=64k\n");
    assert_eq!(
        set("-c -F rndv_thresh --defaults").succeeds(),
        "UCX_RNDV_THRESH=auto\n"
    );
    assert_eq!(
        set("-F RNDV_THRESH").json()["settings"][0]["source"],
        "the environment"
    );
    assert!(set("-f").succeeds().contains("Set by the environment"));
    let commented = set("-c -C").succeeds();
    assert!(
        commented.contains("\nUCX_RNDV_THRESH=64k\n") && commented.contains("\n# UCX_TLS=all\n")
    );
    let ignored = info("-c").env("UCX_MEMTYPE_CACHE", "n").succeeds();
    assert!(ignored.contains("# UCX_MEMTYPE_CACHE is set, and has no effect"));
}

#[test]
fn an_endpoint_depends_on_where_its_peer_is() {
    for (place, lane) in [("self", "self/"), ("intra", "shm/"), ("INTER", "tcp/lo")] {
        let report = info(&format!("-p -w -e -u tw -n 4 -P {place}")).json();
        assert!(
            report["endpoint"]["lanes"][0]
                .as_str()
                .unwrap()
                .starts_with(lane),
            "{report:#}"
        );
        assert_eq!(report["context"]["memory_types"], Value::from(["host"]));
        assert!(
            report["worker"]["address_bytes"].as_u64()
                > report["worker"]["network_address_bytes"].as_u64()
        );
    }
    info("-e -P inter").env("UCX_TLS", "sm").fails("-P inter");
}

#[test]
fn an_endpoints_protocols_follow_the_threshold() {
    let endpoint = |flags| info(flags).env("UCX_RNDV_THRESH", "5000");
    let report = endpoint("-e -P inter").json();
    let ranges = report["endpoint"]["protocols"].as_array().unwrap();
    let tagged = Value::from_iter(ranges.iter().filter(|it| it["operation"] == "tag").cloned());
    assert!(
        column(&tagged, "first_size").contains(&5000.into()),
        "{tagged:#}"
    );
    assert!(
        column(&tagged, "last_size").contains(&4999.into()),
        "{tagged:#}"
    );
    assert!(
        endpoint("-e -P inter")
            .succeeds()
            .contains(tagged[0]["protocol"].as_str().unwrap())
    );
}

#[test]
fn memory_is_allocated_or_refused() {
    assert_eq!(
        info("-m 1M,cuda").with_gpu().json()["memory"]["bytes"],
        1 << 20
    );
    info("-m 1M,cuda").fails("cannot get 1048576 bytes of cuda memory");
    info("-m inf").fails("cannot get");
}

#[test]
fn a_failure_has_a_reason_and_an_exit_status() {
    for (flags, reason) in [
        ("", "Usage:"),
        ("--json", "required"),
        ("-Z", "unexpected argument"),
        ("-e -u q", "no feature 'q'"),
        ("-e -P moon", "self, intra, inter"),
        ("-c -F pigeon", "no setting's name contains"),
    ] {
        info(flags).fails(reason);
    }
    for flags in ["-c", "-d"] {
        info(flags)
            .env("UCX_RNDV_THRESH", "big")
            .fails("UCX_RNDV_THRESH");
        info(flags)
            .env("UCX_CONFIG_FILE", "absent.toml")
            .fails("absent.toml");
    }
}

/// The number of checks with each result, for each device of a report.
fn tally(report: &Value) -> Vec<(String, [usize; 3])> {
    let tally = |device: &Value| {
        let results = column(&device["checks"], "result");
        let count = |result| results.iter().filter(|it| **it == result).count();
        let name = [&device["transport"], &device["device"]].map(|it| it.as_str().unwrap());
        (name.join(" "), ["passed", "failed", "skipped"].map(count))
    };
    let devices = report["self_test"].as_array().unwrap().iter();
    devices
        .filter(|it| it["reason"].is_null())
        .map(tally)
        .collect()
}

#[test]
fn the_self_test_runs_each_devices_checks() {
    assert_eq!(
        tally(&info("--self-test -t cma").json()),
        [("cma memory".into(), [8, 0, 0])]
    );
    let cuda = tally(&info("--self-test -t cuda").with_gpu().json());
    let expected = [("cuda_copy cuda", 7), ("cuda_ipc cuda", 8)];
    assert_eq!(
        cuda,
        expected.map(|(name, passed)| (name.into(), [passed, 0, 0]))
    );
    info("--self-test -t dc").fails("no device could be tested");
}

#[test]
#[ignore = "needs the headers of libibverbs-dev"]
fn stand_in_cards_pass_the_self_test_and_a_broken_one_does_not() {
    let on_cards = |arguments| {
        info(arguments)
            .with_cards()
            .env("UCX_NET_DEVICES", "mlx5_0:1")
    };
    let report = on_cards("--self-test -t dc_mlx5").json();
    assert_eq!(tally(&report), [("dc_mlx5 mlx5_0:1".into(), [43, 0, 0])]);
    let broken = on_cards("--self-test -t rc_mlx5").env("STAND_IN_CANNOT_ADD", "y");
    broken.fails("checks failed");
}
