//! Reads settings files: Ferrux's TOML, and UCX's `ucx.conf`.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use super::names::normalize;
use super::settings::Values;
use crate::{Error, Result, Status};

/// The TOML format that this release writes, and the latest that it reads.
pub(super) const TOML_VERSION: i64 = 1;
const MAX_FILE_BYTES: u64 = 1 << 20;

/// Reads a file that the user named: as `ucx.conf` if it ends in `.conf`, otherwise as TOML.
pub(super) fn read(path: &Path) -> Result<Values> {
    let file = File::open(path)
        .map_err(|cause| Error::os(format_args!("open settings file {}", path.display()), cause))?;
    parse(path, file)
}

/// Reads a file from a search path, where one that cannot be opened counts as absent.
pub(super) fn read_if_present(path: &Path) -> Result<Values> {
    match path.is_file().then(|| File::open(path)) {
        Some(Ok(file)) => parse(path, file),
        _ => Ok(Values::new()),
    }
}

fn parse(path: &Path, file: File) -> Result<Values> {
    let values = read_text(file).and_then(|text| {
        let text = text.trim_start_matches('\u{feff}');
        let text = &text.replace("\r\n", "\n").replace('\r', "\n");
        match path.extension() {
            Some(extension) if extension.eq_ignore_ascii_case("conf") => parse_ucx_conf(text),
            _ => parse_toml(text),
        }
    });
    values.map_err(|problem| {
        let message = format!("settings file {}: {}", path.display(), problem.trim_end());
        Error::new(Status::InvalidParam, message)
    })
}

fn read_text(file: File) -> Result<String, String> {
    match io::read_to_string(file.take(MAX_FILE_BYTES + 1)) {
        Ok(text) if text.len() as u64 > MAX_FILE_BYTES => Err("it is larger than 1 MiB".into()),
        Ok(text) => Ok(text),
        Err(cause) if cause.kind() == io::ErrorKind::InvalidData => {
            Err("it is not UTF-8 text; save it as UTF-8".into())
        }
        Err(cause) => Err(cause.to_string()),
    }
}

/// In UCX's dialect of INI, a line such as `CPU model=Grace` is a condition on the rest of its
/// section. Such sections tune UCX's own estimates for one machine, so they are passed over.
fn parse_ucx_conf(text: &str) -> Result<Values, String> {
    let mut values = Values::new();
    let mut conditional = false;
    for (line, number) in text.lines().map(str::trim).zip(1..) {
        if line.is_empty() || line.starts_with(['#', ';']) {
            continue;
        }
        if line.starts_with('[') {
            conditional = false;
            continue;
        }
        let (name, value) = line
            .split_once(['=', ':'])
            .ok_or_else(|| format!("line {number}: expected UCX_NAME=value, found {line:?}"))?;
        if is_condition(name) {
            conditional = true;
        } else if !conditional {
            let value = without_comment(value).trim_matches(['"', '\'']);
            values.insert(normalize(name), value.trim().into());
        }
    }
    Ok(values)
}

fn is_condition(name: &str) -> bool {
    ["CPU_VENDOR", "CPU_MODEL", "PRODUCT_NAME"].contains(&normalize(name).as_str())
}

fn without_comment(value: &str) -> &str {
    let mut marks = value.match_indices(['#', ';']).map(|(at, _)| &value[..at]);
    let before_comment = marks.find(|before| before.ends_with(char::is_whitespace));
    before_comment.unwrap_or(value).trim()
}

fn parse_toml(text: &str) -> Result<Values, String> {
    let mut table: toml::Table = text.parse().map_err(|cause| {
        format!("{cause}write each setting as name = \"value\", with the quotes")
    })?;
    let version_key = table
        .keys()
        .find(|key| key.eq_ignore_ascii_case("version"))
        .cloned();
    if let Some(version) = version_key.and_then(|key| table.remove(&key)) {
        check_version(&version)?;
    }
    let mut values = Values::new();
    flatten("", &table, &mut values)?;
    Ok(values)
}

fn check_version(version: &toml::Value) -> Result<(), String> {
    match text_of(version).parse().ok() {
        Some(1..=TOML_VERSION) => Ok(()),
        Some(later) if later > TOML_VERSION => Err(format!(
            "it has version {later}, but this release reads up to version {TOML_VERSION}; upgrade Ferrux"
        )),
        _ => Err(format!(
            "version {version} does not exist; write version = {TOML_VERSION}"
        )),
    }
}

/// Joins table names and keys with `_`, so `nodelay` under `[tcp]` is `TCP_NODELAY`.
fn flatten(prefix: &str, table: &toml::Table, values: &mut Values) -> Result<(), String> {
    for (name, value) in table {
        let path = format!("{prefix}{name}");
        if let Some(inner) = value.as_table() {
            flatten(&format!("{path}_"), inner, values)?;
        } else if values.insert(normalize(&path), text_of(value)).is_some() {
            return Err(format!("UCX_{} is set twice; keep one", normalize(&path)));
        }
    }
    Ok(())
}

fn text_of(value: &toml::Value) -> String {
    match value {
        toml::Value::String(text) => text.trim().into(),
        toml::Value::Array(items) => items.iter().map(text_of).collect::<Vec<_>>().join(","),
        other => other.to_string(),
    }
}
