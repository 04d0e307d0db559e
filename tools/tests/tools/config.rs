//! The files in `config/`.

use std::path::{Path, PathBuf};

use ucs::config::{Settings, Source};

use crate::support::{column, info, perf};

fn file(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR"))
        .join("../config")
        .join(name)
}

#[test]
fn the_default_file_is_current() {
    assert!(
        std::fs::read_to_string(file("ferrux.toml")).unwrap()
            == info("--toml --defaults").succeeds(),
        "run: cargo run -q --bin ferrux-info -- --toml --defaults > config/ferrux.toml"
    );
}

#[test]
fn the_default_file_gives_the_defaults_with_every_key_set() {
    let text = info("--toml --defaults").succeeds().replace("\n# ", "\n");
    let uncommented = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&uncommented, text).unwrap();
    let (settings, tables) = (
        Settings::from_env([("", ""); 0], None, Some(uncommented.path())).unwrap(),
        ucp::raw::tables(),
    );
    settings.check(&tables).unwrap();
    for entry in settings.entries(&tables) {
        assert!(
            entry.source != Source::Default && entry.value == entry.default,
            "{entry:?}"
        );
    }
}

#[test]
fn every_profile_holds_only_valid_settings() {
    let tables = ucp::raw::tables();
    for name in ["container.toml", "gpu.toml", "tcp.toml"] {
        let settings = Settings::from_env([("", ""); 0], None, Some(&file(name))).unwrap();
        settings.check(&tables).unwrap();
        assert_eq!(settings.describe_unknown(&tables), None, "{name}");
        assert_eq!(settings.ignored(&tables), [""; 0], "{name}");
    }
}

#[test]
fn the_tcp_profile_keeps_local_peers_on_tcp() {
    let report = info("-e -P intra")
        .env("UCX_CONFIG_FILE", file("tcp.toml"))
        .json();
    let transports = column(&report["endpoint"]["protocols"], "transport");
    assert!(
        !transports.is_empty() && transports.iter().all(|name| name == "tcp"),
        "{transports:?}"
    );
}

#[test]
fn a_calibrated_profile_gives_the_transports_its_costs() {
    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("host.toml");
    let calibrate = || perf("calibrate --rounds 1 -o").arg(&file);
    calibrate().succeeds();
    let text = std::fs::read_to_string(&file).unwrap();
    let number = |value: &str| value.trim_end_matches(char::is_alphabetic).parse::<u64>();
    let written = Vec::from_iter(text.split('"').skip(1).step_by(2).flat_map(number));
    let costs = |transport, time: &str| {
        let report = info(transport).env("UCX_CONFIG_FILE", &file).json();
        [time, "mib_per_second"].map(|field| report["transports"][0][field].as_u64().unwrap())
    };
    let used = [
        costs("-t posix", "latency_ns"),
        costs("-t cma", "overhead_ns"),
    ];
    assert_eq!(written, used.concat());

    calibrate().fails("a new file");
    assert_eq!(std::fs::read_to_string(&file).unwrap(), text);
}

#[test]
fn costs_move_the_thresholds_and_senseless_ones_are_refused() {
    let protocols = |bandwidth| {
        let report = info("-e -P intra").env("UCX_CMA_BW", bandwidth).json();
        column(&report["endpoint"]["protocols"], "transport")
    };
    assert!(protocols("100GBps").contains(&"cma".into()));
    assert!(!protocols("1MBps").contains(&"cma".into()));
    for (key, value) in [
        ("UCX_CMA_BW", "inf"),
        ("UCX_SHM_BW", "0Bps"),
        ("UCX_SHM_LATENCY", "inf"),
    ] {
        info("-w").env(key, value).fails(key);
    }
}
