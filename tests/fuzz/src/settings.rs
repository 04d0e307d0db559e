//! Settings, from a TOML file, a `ucx.conf` or variables.

use std::fs;
use std::path::Path;
use std::sync::LazyLock;

use arbitrary::Arbitrary;
use ucs::config::{Entry, Settings, TableInfo, render_env, render_toml};

static TABLES: LazyLock<Vec<&TableInfo>> = LazyLock::new(ucp::raw::tables);
static KEYS: LazyLock<Vec<Entry>> = LazyLock::new(|| Settings::defaults().entries(&TABLES));

/// Whatever is accepted must read back the same from the file that Ferrux writes for it.
#[derive(Arbitrary, Debug)]
#[allow(missing_docs)]
pub enum Case {
    Toml(Vec<u8>),
    Conf(Vec<u8>),
    /// A key that exists, and its value.
    Known(u16, String),
    Variable(String, String),
}

fn load(name: &Path, text: &[u8]) -> ucs::Result<Settings> {
    fs::write(name, text).unwrap();
    Settings::from_env([("", ""); 0], None, Some(name))
}

fn set(key: &str, value: &str) -> ucs::Result<Settings> {
    let mut settings = Settings::defaults();
    settings.set(key, value);
    Ok(settings)
}

impl Case {
    /// Panics on any fault.
    pub fn run(self) {
        let folder = tempfile::tempdir().unwrap();
        let toml = folder.path().join("ferrux.toml");
        let settings = match self {
            Self::Toml(text) => load(&toml, &text),
            Self::Conf(text) => load(&folder.path().join("ucx.conf"), &text),
            Self::Known(key, value) => set(&KEYS[usize::from(key) % KEYS.len()].key, &value),
            Self::Variable(key, value) => set(&key, &value),
        };
        let Ok(settings) = settings else { return };
        let _ = (
            settings.describe_unknown(&TABLES),
            settings.ignored(&TABLES),
        );
        if settings.check(&TABLES).is_err() {
            return;
        }
        let mut entries = settings.entries(&TABLES);
        entries.retain(|it| it.value != it.default);
        if entries.is_empty() {
            return;
        }
        assert!(render_env(&entries, true).contains(&entries[0].key));
        let again = load(&toml, render_toml(&entries).as_bytes()).unwrap();
        let again = again.entries(&TABLES);
        for entry in entries {
            let same = again.iter().find(|it| it.key == entry.key).unwrap();
            assert_eq!(same.value, entry.value, "{}", entry.key);
        }
    }
}
