//! The spelling of keys, and the keys that UCX has.

use super::{FieldInfo, TableInfo};

/// Paragraphs of `PREFIX_ PREFIX_ ...: NAME NAME ...`. UCX knows each name under each of the
/// prefixes, and alone. The last paragraph holds what environment modules export beside them.
const UCX_NAMES: &str = include_str!("ucx_names.txt");

/// The key in upper case, with `_` between its words and without `UCX_`.
pub(super) fn normalize(key: &str) -> String {
    let key = key
        .trim()
        .to_ascii_uppercase()
        .replace(['-', '.', ' '], "_");
    key.strip_prefix("UCX_").unwrap_or(&key).into()
}

pub(super) fn belongs_to_ucx(key: &str) -> bool {
    let mut families = UCX_NAMES
        .split("\n\n")
        .filter_map(|family| family.split_once(':'));
    families.any(|(prefixes, names)| {
        let prefixes = prefixes.split_ascii_whitespace().chain([""]);
        let mut rests = prefixes.filter_map(|prefix| key.strip_prefix(prefix));
        rests.any(|rest| names.split_ascii_whitespace().any(|name| name == rest))
    })
}

/// The key of `tables` that `key` is likeliest to be a misspelling of, if any is close.
pub(super) fn nearest(key: &str, tables: &[&'static TableInfo]) -> Option<String> {
    let known = tables.iter().flat_map(|table| {
        let keys = |field: &'static FieldInfo| {
            table.prefixes().map(|prefix| [prefix, field.name].concat())
        };
        table.all_fields().flat_map(keys)
    });
    let tolerance = |name: &str| name.len().div_ceil(3);
    known
        .filter(|name| name.len().abs_diff(key.len()) <= tolerance(name))
        .map(|name| (strsim::osa_distance(key, &name), name))
        .filter(|(distance, name)| *distance <= tolerance(name))
        .min_by_key(|(distance, name)| (*distance, name.len().abs_diff(key.len())))
        .map(|(_, name)| name)
}
