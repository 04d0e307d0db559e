//! The files in `config/`.

use std::path::{Path, PathBuf};

use ucs::config::{Settings, Source};

use crate::support::{column, info};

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
