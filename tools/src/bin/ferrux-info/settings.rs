//! The settings in force.

use anyhow::{Result, ensure};
use serde_json::json;
use ucs::config::{Entry, Settings, Source, render_env, render_toml};

use crate::{Cli, Section};

pub fn list(settings: &Settings, cli: &Cli) -> Result<Section> {
    let tables = ucp::raw::tables();
    settings.check(&tables)?;
    settings.warn_unknown(&tables);
    let mut entries = settings.entries(&tables);
    let filter = cli.filter.as_deref().unwrap_or_default();
    let wanted = filter.trim().to_uppercase();
    entries.retain(|entry| entry.key.contains(&wanted));
    ensure!(
        !entries.is_empty(),
        "no setting's name contains {filter:?}; -c lists them all"
    );

    let json = entries.iter().map(describe).collect();
    if cli.toml {
        let text = render_toml(&entries);
        return Ok(Section { text, json });
    }
    for entry in &mut entries {
        if cli.comment_defaults && entry.source == Source::Default {
            entry.key.insert_str(0, "# ");
        }
    }
    let mut text = render_env(&entries, cli.help_text);
    for key in settings
        .ignored(&tables)
        .iter()
        .filter(|key| key.contains(&wanted))
    {
        text += &format!("# {key} is set, and has no effect on Ferrux\n");
    }
    Ok(Section { text, json })
}

fn describe(entry: &Entry) -> serde_json::Value {
    json!({
        "key": entry.key,
        "value": entry.value,
        "default": entry.default,
        "source": entry.source.to_string(),
        "values": entry.grammar,
        "help": entry.help,
    })
}
