//! Where values come from, and which one wins.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsStr;
use std::fmt;
use std::path::{Path, PathBuf};

use parking_lot::Mutex;

use super::{FieldInfo, Reader, Table, TableInfo, files, names};
use crate::Result;
use crate::log::LogConfig;

/// Where a setting's value comes from.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Source {
    /// Nothing sets it.
    Default,
    /// A `ucx.conf` or TOML file.
    File(PathBuf),
    /// An environment variable.
    Environment,
    /// [`Settings::set`].
    Api,
}

impl fmt::Display for Source {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Default => f.write_str("the defaults"),
            Self::File(path) => path.display().fmt(f),
            Self::Environment => f.write_str("the environment"),
            Self::Api => f.write_str("the program"),
        }
    }
}

/// One key, as a listing shows it.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Entry {
    /// The title of the key's table.
    pub table: &'static str,
    /// The full name, such as `UCX_TCP_NODELAY`.
    pub key: String,
    /// The value in force, as it was written.
    pub value: String,
    /// The value when nothing sets one.
    pub default: &'static str,
    /// What the key does, in one or more lines.
    pub help: String,
    /// The values that the key takes.
    pub grammar: String,
    /// Where `value` comes from.
    pub source: Source,
}

/// Values by normalized key.
pub(super) type Values = BTreeMap<String, String>;

#[derive(Clone, Debug)]
struct Layer {
    source: Source,
    values: Values,
}

/// The value that wins for a field, and the prefix that it was given under.
pub(super) struct Found<'a> {
    pub prefix: &'static str,
    pub value: &'a str,
    pub source: &'a Source,
}

/// The text of every setting that was supplied. Tables give it meaning when they are read.
///
/// A later source wins over an earlier one. Within a source, the most specific key wins.
#[derive(Clone, Debug, Default)]
pub struct Settings {
    /// Lowest precedence first.
    layers: Vec<Layer>,
}

impl Settings {
    /// No setting at all: files and the environment are not consulted.
    pub fn defaults() -> Self {
        Self::default()
    }

    /// Gathers, from lowest precedence to highest: each `ucx.conf`, the TOML `file` or else
    /// `UCX_CONFIG_FILE`, `UCX_*` variables, and `<env_prefix>_UCX_*` variables.
    ///
    /// # Errors
    /// If the TOML file is missing, or a file is malformed. Values are checked when they are read.
    pub fn load(env_prefix: Option<&str>, file: Option<&Path>) -> Result<Self> {
        Self::gather(std::env::vars_os(), env_prefix, file, true)
    }

    /// Like [`load`](Self::load), with `variables` as the whole environment.
    /// It reads only the files that `file` and those variables lead to.
    pub fn from_env(
        variables: impl IntoIterator<Item = (impl AsRef<OsStr>, impl AsRef<OsStr>)>,
        env_prefix: Option<&str>,
        file: Option<&Path>,
    ) -> Result<Self> {
        Self::gather(variables, env_prefix, file, false)
    }

    fn gather(
        variables: impl IntoIterator<Item = (impl AsRef<OsStr>, impl AsRef<OsStr>)>,
        env_prefix: Option<&str>,
        file: Option<&Path>,
        with_fixed_places: bool,
    ) -> Result<Self> {
        let own_prefix = env_prefix.map(|prefix| format!("{}_UCX_", prefix.trim_end_matches('_')));
        let (mut general, mut own) = (Values::new(), Values::new());
        let (mut home, mut config_dir, mut general_file, mut own_file) = (None, None, None, None);
        for (name, value) in variables {
            let (name, value) = (name.as_ref().to_string_lossy(), value.as_ref());
            let path = || (!value.is_empty()).then(|| PathBuf::from(value));
            let text = || value.to_string_lossy().trim().to_owned();
            let own_key = own_prefix
                .as_deref()
                .and_then(|prefix| name.strip_prefix(prefix));
            match (&*name, own_key) {
                (_, Some("CONFIG_FILE")) => own_file = path(),
                (_, Some(key)) => _ = own.insert(names::normalize(key), text()),
                ("HOME", _) => home = path(),
                ("UCX_CONFIG_DIR", _) => config_dir = path(),
                ("UCX_CONFIG_FILE", _) => general_file = path(),
                (key, _) if key.starts_with("UCX_") => {
                    _ = general.insert(names::normalize(key), text())
                }
                _ => {}
            }
        }

        let mut settings = Self::defaults();
        let fixed = |place: &str| with_fixed_places.then(|| PathBuf::from(place));
        for directory in [fixed("/etc/ucx"), home, config_dir, fixed(".")]
            .into_iter()
            .flatten()
        {
            let path = directory.join("ucx.conf");
            let values = files::read_if_present(&path)?;
            settings.push(Source::File(path), values);
        }
        if let Some(path) = file.map(PathBuf::from).or(own_file).or(general_file) {
            let values = files::read(&path)?;
            settings.push(Source::File(path), values);
        }
        settings.push(Source::Environment, general);
        settings.push(Source::Environment, own);
        Ok(settings)
    }

    fn push(&mut self, source: Source, values: Values) {
        if !values.is_empty() {
            self.layers.push(Layer { source, values });
        }
    }

    /// Sets `key`, in any case and with or without `UCX_`, above every other source.
    /// The value is checked when it is read, or by [`check`](Self::check).
    pub fn set(&mut self, key: &str, value: &str) {
        let (key, value) = (names::normalize(key), value.trim().to_owned());
        match self.layers.last_mut() {
            Some(layer) if layer.source == Source::Api => _ = layer.values.insert(key, value),
            _ => self.push(Source::Api, Values::from([(key, value)])),
        }
    }

    /// Reads a table.
    ///
    /// # Errors
    /// If a value breaks its key's grammar. The message names the key, the value and the grammar.
    pub fn read<T: Table>(&self) -> Result<T> {
        T::read_fields(&Reader {
            settings: self,
            table: T::INFO,
        })
    }

    /// Fails as reading each of `tables` would.
    pub fn check(&self, tables: &[&'static TableInfo]) -> Result<()> {
        for &table in tables {
            let reader = Reader {
                settings: self,
                table,
            };
            for field in table.all_fields() {
                reader.parse(field, |text| (field.accepts)(text).then_some(()))?;
            }
        }
        Ok(())
    }

    pub(super) fn find(&self, table: &TableInfo, field: &FieldInfo) -> Found<'_> {
        let supplied = self
            .layers
            .iter()
            .rev()
            .find_map(|Layer { source, values }| {
                table.prefixes().find_map(|prefix| {
                    let value = values.get(&[prefix, field.name].concat())?;
                    Some(Found {
                        prefix,
                        value,
                        source,
                    })
                })
            });
        supplied.unwrap_or_else(|| Found {
            prefix: table.prefix,
            value: table.default_of(field),
            source: &Source::Default,
        })
    }

    /// Whether `key` sets a field of one of `tables`.
    pub fn is_known(key: &str, tables: &[&'static TableInfo]) -> bool {
        let key = names::normalize(key);
        tables.iter().any(|table| table.has_key(&key))
    }

    /// Whether UCX has a setting named `key`, whether or not Ferrux has.
    pub fn is_ucx_key(key: &str) -> bool {
        names::belongs_to_ucx(&names::normalize(key))
    }

    /// The supplied keys that set no field of `tables`.
    fn unused(&self, tables: &[&'static TableInfo]) -> BTreeSet<&str> {
        let keys = self.layers.iter().flat_map(|layer| layer.values.keys());
        keys.map(String::as_str)
            .filter(|key| !Self::is_known(key, tables))
            .collect()
    }

    /// The full names of supplied keys that UCX knows and that have no effect on `tables`.
    pub fn ignored(&self, tables: &[&'static TableInfo]) -> Vec<String> {
        let ignored = self
            .unused(tables)
            .into_iter()
            .filter(|key| names::belongs_to_ucx(key));
        ignored.map(|key| format!("UCX_{key}")).collect()
    }

    /// Names the supplied keys that neither `tables` nor UCX know, each with the nearest known one.
    pub fn describe_unknown(&self, tables: &[&'static TableInfo]) -> Option<String> {
        let unknown: Vec<String> = (self.unused(tables).into_iter())
            .filter(|key| !names::belongs_to_ucx(key))
            .map(|key| match names::nearest(key, tables) {
                Some(known) => format!("UCX_{key} (did you mean UCX_{known}?)"),
                None => format!("UCX_{key}"),
            })
            .collect();
        let plural = if unknown.len() > 1 { "s" } else { "" };
        (!unknown.is_empty()).then(|| format!("unknown setting{plural}: {}", unknown.join(", ")))
    }

    /// Logs [`describe_unknown`](Self::describe_unknown) as a warning, unless this process has
    /// just given the same one or `UCX_WARN_UNUSED_ENV_VARS` is off.
    pub fn warn_unknown(&self, tables: &[&'static TableInfo]) {
        static LAST_WARNING: Mutex<Option<String>> = Mutex::new(None);
        let wanted = self
            .read::<LogConfig>()
            .map_or(true, |log| log.warn_unknown);
        if let Some(warning) = self.describe_unknown(tables).filter(|_| wanted) {
            let previous = LAST_WARNING.lock().replace(warning.clone());
            if previous.as_ref() != Some(&warning) {
                crate::warn!("{warning}; `ferrux-info -f` lists the known ones");
            }
        }
    }

    /// Every key of `tables`, once each. An inherited key is listed under its heir's prefix.
    pub fn entries(&self, tables: &[&'static TableInfo]) -> Vec<Entry> {
        let mut listed = BTreeSet::new();
        let fields = tables
            .iter()
            .flat_map(|&table| table.all_fields().map(move |field| (table, field)));
        fields
            .map(|(table, field)| {
                let found = self.find(table, field);
                let help: Vec<&str> = field.help.trim().lines().map(str::trim).collect();
                Entry {
                    table: table.title,
                    key: format!("UCX_{}{}", table.prefix, field.name),
                    value: found.value.to_owned(),
                    default: table.default_of(field),
                    help: help.join("\n"),
                    grammar: (field.grammar)(),
                    source: found.source.clone(),
                }
            })
            .filter(|entry| listed.insert(entry.key.clone()))
            .collect()
    }
}
