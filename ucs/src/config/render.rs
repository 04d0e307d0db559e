//! Writes settings out, in forms that can be read back.

use super::files::TOML_VERSION;
use super::{Entry, Source};

/// One `UCX_KEY=value` line for each entry. `with_help` adds titles, help and grammar as comments.
pub fn render_env(entries: &[Entry], with_help: bool) -> String {
    let line = |entry: &Entry| format!("{}={}\n", entry.key, entry.value);
    if with_help {
        annotate(entries, line).trim_start().into()
    } else {
        entries.iter().map(line).collect()
    }
}

/// An annotated TOML file. Keys that nothing sets are commented out, so that the file
/// does not pin today's defaults.
pub fn render_toml(entries: &[Entry]) -> String {
    let body = annotate(entries, |entry| {
        let mark = if entry.source == Source::Default {
            "# "
        } else {
            ""
        };
        let name = entry.key.trim_start_matches("UCX_").to_ascii_lowercase();
        format!(
            "{mark}{name} = {}\n",
            toml::Value::from(entry.value.as_str())
        )
    });
    format!(
        "## Ferrux settings. Remove the `#` before a key to set it, and name this file in\n\
         ## UCX_CONFIG_FILE. The key `log_level` is the variable UCX_LOG_LEVEL, which overrides it.\n\
         version = {TOML_VERSION}\n{body}"
    )
}

fn annotate(entries: &[Entry], line: impl Fn(&Entry) -> String) -> String {
    let mut text = String::new();
    for table in entries.chunk_by(|a, b| a.table == b.table) {
        text += &format!("\n#### {}\n", table[0].table);
        for entry in table {
            text.push('\n');
            text.extend(
                entry
                    .help
                    .lines()
                    .map(|help| format!("## {help}").trim_end().to_owned() + "\n"),
            );
            text += &format!("## Values: {}\n", entry.grammar);
            if entry.source != Source::Default {
                text += &format!(
                    "## Default: {:?}. Set by {}.\n",
                    entry.default, entry.source
                );
            }
            text += &line(entry);
        }
    }
    text
}
