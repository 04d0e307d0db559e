//! Transports that write a ConnectX card's requests and read its completions themselves.
//!
//! They are queue layers under [`super::rc`] and [`super::ud`]. The provider, libmlx5, makes the
//! queues on a [`card`] and hands over their memory, which [`rings`] alone touches.

mod card;
mod config;
mod dc;
mod poller;
mod rc;
mod rings;
mod sys;
mod ud;

use std::sync::Arc;

use ucs::config::Table;
use ucs::rcache;

use self::card::Options;
use self::config::{DcMlx5Config, Mlx5Config, RcMlx5Config, UdMlx5Config};
use super::config::IbConfig;
use super::port::Port;
use super::rc::RcConfig;
use super::ud::UdConfig;
use crate::net_devices::DevicesConfig;
use crate::registry::ChoiceConfig;
use crate::{Component, Evidence};

const EVIDENCE: Evidence = Evidence::StandIn("a software model of a ConnectX card");

/// Typical seconds for posting a request on a reliable pair.
const OVERHEAD: f64 = 40e-9;

/// A queue pair for each link.
pub static RC: Component = Component {
    name: "rc_mlx5",
    aliases: &["rc_x"],
    sockets: false,
    evidence: EVIDENCE,
    tables: &[
        DevicesConfig::INFO,
        rcache::Config::INFO,
        IbConfig::INFO,
        RcConfig::INFO,
        Mlx5Config::INFO,
        RcMlx5Config::INFO,
    ],
    open: |settings| {
        let config: RcMlx5Config = settings.read()?;
        let options = Options::load(settings, config.rx_inline.bytes())?;
        let suits = |port: &Arc<Port>| options.check(port);
        let overhead = OVERHEAD + config.rc.crowding(settings)?;
        super::rc::open::<rc::RcQueues>(settings, &config.rc, options.clone(), overhead, suits)
    },
};

/// One target and a few initiators for all links.
pub static DC: Component = Component {
    name: "dc_mlx5",
    aliases: &["dc", "dc_x"],
    sockets: false,
    evidence: EVIDENCE,
    tables: &[
        DevicesConfig::INFO,
        rcache::Config::INFO,
        IbConfig::INFO,
        RcConfig::INFO,
        Mlx5Config::INFO,
        ChoiceConfig::INFO,
        DcMlx5Config::INFO,
    ],
    open: |settings| {
        let config: DcMlx5Config = settings.read()?;
        let options = Options::load(settings, config.rx_inline.bytes())?;
        // An initiator connects for each burst. But in a large job, rc pays more than that for
        // pairs that have dropped out of the card's cache.
        let is_large = settings.read::<ChoiceConfig>()?.peers.value() >= Some(config.min_eps);
        let overhead = OVERHEAD + if is_large { -5e-9 } else { 30e-9 };
        let terms = dc::Terms::new(options.clone(), config.clone());
        let suits = |port: &Arc<Port>| options.check(port).and_then(|()| terms.check(port));
        super::rc::open::<dc::DcQueues>(settings, &config.rc, terms.clone(), overhead, suits)
    },
};

/// One datagram queue pair for all links.
pub static UD: Component = Component {
    name: "ud_mlx5",
    aliases: &["ud_x"],
    sockets: false,
    evidence: EVIDENCE,
    tables: &[
        DevicesConfig::INFO,
        IbConfig::INFO,
        UdConfig::INFO,
        Mlx5Config::INFO,
        UdMlx5Config::INFO,
    ],
    open: |settings| {
        let config: UdMlx5Config = settings.read()?;
        // A card never puts a datagram into its completion.
        let options = Options::load(settings, 0)?;
        let suits = |port: &Arc<Port>| options.check(port);
        super::ud::open::<ud::UdQueue>(settings, &config.ud, options.clone(), suits)
    },
};
