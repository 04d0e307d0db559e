use std::fs;
use std::path::Path;

use ucs::config::{Settings, render_env, render_toml};

use crate::settings::{TABLES, from_env, service_level};

fn load(name: &str, contents: impl AsRef<[u8]>) -> ucs::Result<Settings> {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join(name);
    fs::write(&path, contents).unwrap();
    Settings::from_env([("", ""); 0], None, Some(&path))
}

fn listing(settings: &Settings) -> String {
    assert_eq!(settings.describe_unknown(TABLES), None);
    render_env(&settings.entries(TABLES), false)
}

#[test]
fn each_source_overrides_those_before_it() {
    let root = tempfile::tempdir().unwrap();
    let at = |name: &str| root.path().join(name).to_str().unwrap().to_owned();
    for (name, text) in [
        ("home/ucx.conf", "UCX_SL=2"),
        ("site/ucx.conf", "UCX_SL=3"),
        ("all.toml", "sl = 4"),
        ("app.toml", "sl = 5"),
        ("named.toml", "sl = 8"),
    ] {
        fs::create_dir_all(Path::new(&at(name)).parent().unwrap()).unwrap();
        fs::write(at(name), text).unwrap();
    }
    let variables = [
        ("HOME", &*at("home")),
        ("UCX_CONFIG_DIR", &at("site")),
        ("UCX_CONFIG_FILE", &at("all.toml")),
        ("APP_UCX_CONFIG_FILE", &at("app.toml")),
        ("UCX_SL", "6"),
        ("APP_UCX_SL", "7"),
    ];
    let levels = [0, 1, 2, 3, 4, 5, 6].map(|count| service_level(&from_env(&variables[..count])));
    assert_eq!(levels, [1, 2, 3, 4, 5, 6, 7]);
    assert_eq!(from_env(&variables).describe_unknown(TABLES), None);

    let named = Settings::from_env(
        variables[..4].to_vec(),
        None,
        Some(at("named.toml").as_ref()),
    );
    assert_eq!(service_level(&named.unwrap()), 8);
}

#[test]
fn files_mean_the_same_however_they_are_typed() {
    let expected = listing(&from_env(&[("UCX_TLS", "tcp,sm"), ("UCX_RC_MLX5_SL", "3")]));
    for (name, text) in [
        ("a.toml", "version = 1\ntls = 'tcp,sm'\nrc_mlx5_sl = 3"),
        (
            "a.toml",
            "\u{feff}UCX_TLS = \"tcp,sm\"\r\n\r\n[RC.mlx5]\r\nSL = '3' # why\r\n",
        ),
        ("a.toml", "[ucx]\ntls = ['tcp', 'sm']\nrc-mlx5.sl = 3"),
        ("a.toml", "Version = '1'\rtls = 'tcp,sm'\rsl = 3"),
        ("ucx.conf", "# why\rUCX_TLS=tcp,sm\rUCX_RC_MLX5_SL=3"),
        (
            "ucx.conf",
            "\u{feff}# why\r\n  ucx_tls = \"tcp,sm\" ; why\r\n[Site]\r\nUCX_SL: 3 # why\r\n",
        ),
        (
            "ucx.conf",
            "[A]\nCPU model=Grace\nUCX_NAME=a\n[B]\nProduct name=x\nUCX_NAME=b\n[C]\nUCX_TLS=tcp,sm\nUCX_SL=3",
        ),
    ] {
        assert_eq!(listing(&load(name, text).unwrap()), expected, "{text}");
    }
}

#[test]
fn a_bad_file_is_named_with_its_problem() {
    let cases: [(_, &[u8], _); 8] = [
        ("a.toml", b"version = 2", "upgrade Ferrux"),
        ("a.toml", b"version = 'one'", "write version = 1"),
        ("a.toml", b"\ntls = tcp", "line 2"),
        (
            "a.toml",
            b"rc_sl = 1\n[rc]\nsl = 2",
            "UCX_RC_SL is set twice",
        ),
        ("a.toml", b"sl = 1.5", "invalid value \"1.5\" for UCX_SL"),
        ("a.toml", b"\xff\xfes\0l\0", "save it as UTF-8"),
        ("a.toml", &vec![b'\n'; (1 << 20) + 1], "larger than 1 MiB"),
        (
            "ucx.conf",
            b"\n\nUCX_TLS",
            "line 3: expected UCX_NAME=value",
        ),
    ];
    for (name, contents, problem) in cases {
        let error = load(name, contents)
            .and_then(|settings| settings.check(TABLES))
            .unwrap_err();
        let message = error.to_string();
        assert!(
            message.contains(name) && message.contains(problem),
            "{message}"
        );
    }
}

#[test]
fn only_a_named_file_must_exist() {
    let directory = tempfile::tempdir().unwrap();
    fs::create_dir(directory.path().join("ucx.conf")).unwrap();
    let missing = directory.path().join("missing.toml");
    let load = |name, path: &Path| Settings::from_env([(name, path)], None, None);
    assert!(load("UCX_CONFIG_DIR", directory.path()).is_ok());
    assert!(load("UCX_CONFIG_FILE", Path::new("")).is_ok());
    assert!(
        load("UCX_CONFIG_FILE", &missing)
            .unwrap_err()
            .to_string()
            .contains("missing.toml")
    );
}

#[test]
fn listings_read_back() {
    let settings = from_env(&[("UCX_NAME", r#"a "b" \c#d'e"#), ("UCX_IB_SL", "0x3")]);
    let entries = settings.entries(TABLES);
    let toml = render_toml(&entries);
    assert!(toml.contains("\n# tls = \"all\"\n"), "{toml}");
    for (name, text) in [
        ("a.toml", toml.replace("\n# ", "\n")),
        ("a.toml", toml),
        ("ucx.conf", render_env(&entries, true)),
    ] {
        assert_eq!(listing(&load(name, text).unwrap()), listing(&settings));
    }
}
