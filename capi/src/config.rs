//! `ucp_config_t`: settings that a program reads, changes and prints.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use ucp::raw::tables;
use ucs::config::{Settings, Source, render_env};

use crate::abi::*;
use crate::code::{Code, Result, invalid};
use crate::edge::{Out, Stream, Text, guard, status};

pub struct Config {
    pub settings: Settings,
    /// UCX's keys that have no effect here. Programs expect to read back what they have set.
    ignored: BTreeMap<String, String>,
}

impl Config {
    pub fn read(prefix: Option<&str>, file: Option<&Path>) -> Result<Self> {
        let (settings, tables) = (Settings::load(prefix, file)?, tables());
        settings.check(&tables)?;
        let ignored = (settings.ignored(&tables).into_iter())
            .filter_map(|key| std::env::var(&key).ok().map(|value| (key, value)))
            .collect();
        Ok(Self { settings, ignored })
    }

    fn modify(&mut self, key: &str, value: &str) -> Result {
        let tables = tables();
        if Settings::is_known(key, &tables) {
            let mut changed = self.settings.clone();
            changed.set(key, value);
            changed.check(&tables)?;
            self.settings = changed;
        } else if Settings::is_ucx_key(key) {
            let key = key.trim().to_ascii_uppercase();
            let key = format!("UCX_{}", key.trim_start_matches("UCX_"));
            self.ignored.insert(key, value.trim().into());
        } else {
            // Not an error in the log, as programs probe for the keys of other UCX releases.
            ucs::debug!("the program set the unknown key {key}");
            return Err(Code(UCS_ERR_INVALID_PARAM));
        }
        Ok(())
    }

    fn render(&self, flags: u32) -> String {
        let entries = self.settings.entries(&tables());
        let commented = |line: &str| {
            let key = line.split_once('=').map(|(key, _)| key);
            let entry = entries.iter().find(|entry| Some(&*entry.key) == key);
            flags & UCS_CONFIG_PRINT_COMMENT_DEFAULT != 0
                && entry.is_some_and(|entry| entry.source == Source::Default)
        };
        let known = render_env(&entries, flags & UCS_CONFIG_PRINT_DOC != 0);
        let known = (known.split_inclusive('\n'))
            .map(|line| [if commented(line) { "# " } else { "" }, line].concat());
        let ignored = (self.ignored.iter()).map(|(key, value)| format!("{key}={value}\n"));
        known.chain(ignored).collect()
    }
}

#[unsafe(no_mangle)]
extern "C" fn ucp_config_read(prefix: Text, file: Text, config: Out<Box<Config>>) -> Code {
    status(|| {
        let prefix = prefix.string().filter(|prefix| !prefix.is_empty());
        let file = file.bytes().map(|name| Path::new(OsStr::from_bytes(name)));
        let file = file.filter(|file| file.exists());
        config.write(Box::new(Config::read(prefix.as_deref(), file)?));
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn ucp_config_release(config: Option<Box<Config>>) {
    guard(|| drop(config));
}

#[unsafe(no_mangle)]
extern "C" fn ucp_config_modify(config: &mut Config, key: Text, value: Text) -> Code {
    status(|| match (key.string(), value.string()) {
        (Some(key), Some(value)) => config.modify(&key, &value),
        _ => Err(invalid("ucp_config_modify needs a name and a value")),
    })
}

#[unsafe(no_mangle)]
extern "C" fn ucp_config_print(config: &Config, stream: Stream, title: Text, flags: u32) {
    guard(|| {
        if flags & UCS_CONFIG_PRINT_HEADER != 0 {
            let title = title.string().unwrap_or_default();
            stream.print(&format!("\n#\n# {title}\n#\n\n"));
        }
        if flags & UCS_CONFIG_PRINT_CONFIG != 0 {
            stream.print(&config.render(flags));
        }
    });
}
