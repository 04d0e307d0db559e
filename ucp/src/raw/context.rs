//! What the workers of a process share: settings, opened transports and mapped regions.

use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use zerocopy::IntoBytes;

use ucs::config::{AllowList, Settings, Size};
use ucs::mpool::PoolConfig;
use ucs::{Error, Heap, KnownHost, Result, Status};
use uct::registry::{COMPONENTS, for_sockets, is_opt_in};
use uct::{Component, MemoryDomain, MemoryType, MemoryTypes, Shortcut};

use super::config::{ProtocolConfig, tables};
use super::key::KeyFields;
use super::region::{Mapping, Regions};

/// Those of this process.
static CONTEXTS: Mutex<Vec<Weak<Context>>> = Mutex::new(Vec::new());

/// A transport of this build.
pub struct Transport {
    /// Its entry in the registry.
    pub component: &'static Component,
    /// Its memory domain, or why it is unavailable or excluded.
    pub domain: Result<Arc<dyn MemoryDomain>>,
}

impl Transport {
    /// The domain of each of its devices, if it is available.
    pub fn domains(&self) -> impl Iterator<Item = Arc<dyn MemoryDomain>> {
        let first = self.domain.iter().cloned();
        first.chain(self.domain.iter().flat_map(|domain| domain.siblings()))
    }
}

/// The state that workers share.
pub struct Context {
    pub(super) id: u64,
    pub(super) config: ProtocolConfig,
    pub(super) pool: PoolConfig,
    pub(super) regions: Regions,
    /// The transports of listeners and their clients, the preferred one first.
    pub(super) socket_transports: Vec<&'static Component>,
    settings: Settings,
    transports: Vec<Transport>,
    /// The domains that serve device memory. Without any, no pointer is ever looked up.
    devices: Vec<Arc<dyn MemoryDomain>>,
    pub(super) known_host: KnownHost,
    shortcuts: Vec<(Shortcut, Arc<dyn MemoryDomain>)>,
}

impl Context {
    /// Checks the settings, starts logging, and opens the transports.
    pub fn new(settings: Settings) -> Result<Arc<Self>> {
        let tables = tables();
        settings.check(&tables)?;
        ucs::log::init(&settings.read()?);
        settings.warn_unknown(&tables);
        let (mut config, pool): (ProtocolConfig, PoolConfig) = (settings.read()?, settings.read()?);
        // Senders must be held back well before the pool refuses their messages.
        config.max_unexpected = Size(config.max_unexpected.bytes().min(pool.limit.bytes() / 4));
        let transports = open_transports(&settings, &config.transports)?;
        let domains = transports
            .iter()
            .filter_map(|transport| transport.domain.clone().ok());
        let shortcuts = (domains.clone()).filter_map(|domain| Some((domain.shortcut()?, domain)));
        let devices = domains.filter(|domain| domain.device_memory() != MemoryTypes::NONE);
        let context = Arc::new(Self {
            id: u64::from_ne_bytes(uct::Worker::random()?),
            pool,
            regions: Regions::default(),
            devices: devices.collect(),
            known_host: KnownHost::default(),
            shortcuts: shortcuts.collect(),
            socket_transports: for_sockets(&settings)?,
            config,
            settings,
            transports,
        });
        let mut all = CONTEXTS.lock();
        all.retain(|other| other.strong_count() > 0);
        all.push(Arc::downgrade(&context));
        Ok(context)
    }

    /// The region of this process that has exactly these fields.
    pub(super) fn find_region(fields: &KeyFields) -> Option<Arc<Mapping>> {
        let all = CONTEXTS.lock().clone();
        let owner = all
            .iter()
            .filter_map(Weak::upgrade)
            .find(|it| it.id == fields.context)?;
        (owner.regions.find(fields.slot)).filter(|it| it.fields.as_bytes() == fields.as_bytes())
    }

    /// The settings that it was made with.
    pub fn settings(&self) -> &Settings {
        &self.settings
    }

    /// Every transport of this build, in the registry's order.
    pub fn transports(&self) -> &[Transport] {
        &self.transports
    }

    /// The memory types that can be used here.
    pub fn memory_types(&self) -> MemoryTypes {
        let served = self
            .devices
            .iter()
            .flat_map(|domain| domain.device_memory().iter());
        served.fold(MemoryTypes::HOST, MemoryTypes::with)
    }

    /// Whether an address is in host memory, if that takes no driver to tell.
    #[inline(always)]
    pub fn is_known_host(&self, address: usize) -> bool {
        self.devices.is_empty() || self.known_host.holds(address)
    }

    /// The part of that memory which is quickest to test.
    pub fn heap(&self) -> Heap {
        self.known_host.heap()
    }

    /// The type of the memory at an address.
    #[inline]
    pub fn classify(&self, address: usize) -> MemoryType {
        match self.is_known_host(address) {
            true => MemoryType::Host,
            false => self.ask_devices(address),
        }
    }

    #[inline(never)]
    fn ask_devices(&self, address: usize) -> MemoryType {
        let mut domains = self.devices.iter();
        let found = domains.find_map(|domain| domain.classify(address));
        found.unwrap_or_else(|| {
            self.known_host.learn(address);
            MemoryType::Host
        })
    }

    /// The domain to try first for short copies of this type of device memory.
    pub(super) fn shortcut(
        &self,
        memory: MemoryType,
    ) -> Option<&(Shortcut, Arc<dyn MemoryDomain>)> {
        self.shortcuts.iter().find(|it| it.0.memory == memory)
    }

    /// The domain that copies and allocates this type of device memory.
    pub(super) fn device(&self, memory: MemoryType) -> Result<&dyn MemoryDomain, Status> {
        let mut domains = self.devices.iter();
        let found = domains.find(|domain| domain.device_memory().contains(memory));
        found.map(|domain| &**domain).ok_or(Status::Unsupported)
    }
}

fn open_transports(settings: &Settings, allowed: &AllowList) -> Result<Vec<Transport>> {
    let open = |&component: &&'static Component| {
        let is_unasked = is_opt_in(component) && !matches!(allowed, AllowList::Only(_));
        let domain = match allowed.allows_any(&component.names()) {
            true if is_unasked => Err(Error::new(Status::Unsupported, "not named in UCX_TLS")),
            true => (component.open)(settings),
            false => Err(Error::new(Status::Unsupported, "left out by UCX_TLS")),
        };
        Transport { component, domain }
    };
    let transports: Vec<_> = COMPONENTS.iter().map(open).collect();

    // A setting that a transport rejects is the user's mistake, not a missing device.
    let mut failures = transports
        .iter()
        .filter_map(|transport| transport.domain.as_ref().err());
    if let Some(error) = failures.find(|error| error.status() == Status::InvalidParam) {
        return Err(error.clone());
    }

    let usable = || {
        transports
            .iter()
            .filter(|transport| transport.domain.is_ok())
    };
    let mut missing = Vec::new();
    if let AllowList::Only(wanted) = allowed {
        for name in wanted {
            let named = |transport: &Transport| {
                transport
                    .component
                    .names()
                    .iter()
                    .any(|known| known.eq_ignore_ascii_case(name))
            };
            match transports.iter().find(|transport| named(transport)) {
                _ if usable().any(named) => {}
                Some(Transport {
                    domain: Err(why), ..
                }) => missing.push(format!("{name} ({why})")),
                _ => missing.push(format!("{name} (no such transport)")),
            }
        }
    }
    let complaint = || {
        let known: Vec<_> = COMPONENTS.iter().map(|component| component.name).collect();
        let (missing, known) = (missing.join(", "), known.join(", "));
        let missing = if missing.is_empty() {
            "none is left"
        } else {
            &missing
        };
        format!("UCX_TLS names transports that are unavailable: {missing}; choose from {known}")
    };
    if usable().next().is_none() {
        return Err(Error::new(Status::NoDevice, complaint()));
    }
    if !missing.is_empty() {
        ucs::warn_once!("{}", complaint());
    }
    Ok(transports)
}
