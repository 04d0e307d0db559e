//! Settings, and the transports that a process's workers share.

use std::fmt;
use std::path::Path;
use std::sync::Arc;

use ucs::config::Settings;
use ucs::{Error, Result, Status};

use crate::raw::{self, MemoryType};

/// Settings for a [`Context`], with UCX's names and values. The default sets nothing.
///
/// ```
/// let config = ucp::Config::from_env()?.set("TLS", "sm,self")?.set("RNDV_THRESH", "64k")?;
/// let context = ucp::Context::with_config(config)?;
/// # Ok::<(), ucp::Error>(())
/// ```
#[derive(Clone, Debug, Default)]
pub struct Config(Settings);

impl Config {
    /// What `ucx.conf`, the file in `UCX_CONFIG_FILE` and the `UCX_*` variables set.
    pub fn from_env() -> Result<Self> {
        Settings::load(None, None).map(Self)
    }

    /// Like [`from_env`](Self::from_env), with this TOML file in place of `UCX_CONFIG_FILE`.
    pub fn from_file(path: impl AsRef<Path>) -> Result<Self> {
        Settings::load(None, Some(path.as_ref())).map(Self)
    }

    /// Overrides a key, in any case and with or without `UCX_`.
    ///
    /// # Errors
    /// If neither Ferrux nor UCX has the key, or the value does not suit it.
    pub fn set(mut self, key: &str, value: &str) -> Result<Self> {
        let (tables, mut alone) = (raw::tables(), Settings::defaults());
        alone.set(key, value);
        if let Some(unknown) = alone.describe_unknown(&tables) {
            return Err(Error::new(Status::InvalidParam, unknown));
        }
        alone.check(&tables)?;
        self.0.set(key, value);
        Ok(self)
    }
}

/// The transports and the memory regions that workers share. A process usually has one.
///
/// Clones are cheap and name the same context, which lasts while anything uses it.
#[derive(Clone)]
pub struct Context(pub(super) Arc<raw::Context>);

impl Context {
    /// Opens the transports, as [`Config::from_env`] sets them.
    pub fn new() -> Result<Self> {
        Self::with_config(Config::from_env()?)
    }

    /// Opens the transports, as `config` sets them.
    pub fn with_config(config: Config) -> Result<Self> {
        raw::Context::new(config.0).map(Self)
    }

    /// Whether buffers of this type can be used here.
    pub fn supports(&self, memory: MemoryType) -> bool {
        self.0.memory_types().contains(memory)
    }

    /// The type of the memory that `pointer` points into.
    pub fn memory_type(&self, pointer: *const u8) -> MemoryType {
        self.0.classify(pointer.addr())
    }
}

impl fmt::Debug for Context {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Context").finish_non_exhaustive()
    }
}
