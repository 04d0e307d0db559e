//! What happens when a much slower path has to stand in for one that both ends have.

use std::fmt::Display;

use parking_lot::Mutex;
use ucs::{Error, Result, Status, slab::Key};
use uct::{Attr, Caps, Scope};

use super::config::Fallback;
use super::engine::Core;
use super::origin;
use super::packed::{self, Kind};
use super::survey::{Survey, typical_time};

/// A message lane that takes this many times longer is much slower.
const MUCH: f64 = 3.0;

impl Core {
    /// Warns once a process for each `topic`, or gives the error that the settings ask for.
    fn judge(&self, peer: &str, topic: &'static str, reason: impl Display) -> Result<()> {
        static WARNED: Mutex<Vec<&str>> = Mutex::new(Vec::new());
        let text = format!("a much slower path to {peer}: {reason}");
        match self.context.config.fallback {
            Fallback::Error => {
                let text = format!("UCX_FALLBACK=error forbids {text}");
                return Err(Error::new(Status::Unreachable, text));
            }
            Fallback::Warn => {
                let mut warned = WARNED.lock();
                if !warned.contains(&topic) {
                    warned.push(topic);
                    drop(warned);
                    ucs::warn!("using {text} (UCX_FALLBACK=quiet hides this)");
                }
            }
            Fallback::Quiet => ucs::debug!("using {text}"),
        }
        Ok(())
    }

    /// Reports that an endpoint is about to take a much slower path. If the settings forbid that,
    /// it fails once the current step is over.
    #[cold]
    pub fn fall_back(&mut self, key: Key, topic: &'static str, reason: impl Display) {
        let Some(endpoint) = self.endpoints.get(key).filter(|it| !it.forcing) else {
            return;
        };
        if let Err(error) = self.judge(&endpoint.peer_name(), topic, reason) {
            ucs::error!("{error}");
            let endpoint = &mut self.endpoints[key];
            (endpoint.forcing, endpoint.doom) = (true, Some(error.status()));
            endpoint.remark = Some(error.to_string().into());
            self.stir(key);
        }
    }

    /// Judges the transports that would have served a peer much better than the `chosen` message
    /// lane. One that either end has left out is no fall-back.
    pub fn judge_survey(&self, survey: &Survey, chosen: &Attr) -> Result<()> {
        let address = &survey.peer.address;
        for &(name, ref why) in &survey.refused {
            let Some(iface) = self.ifaces.iter().find(|it| it.listed && it.name == name) else {
                continue;
            };
            let Attr { caps, scope, .. } = iface.attr;
            let is_faster = match caps.contains(Caps::MESSAGES) {
                true => typical_time(&iface.attr) * MUCH < typical_time(chosen),
                false => caps.contains(Caps::CPU_COPIES) && chosen.scope == Scope::Host,
            };
            let is_in_range = || match scope {
                Scope::Worker => false,
                Scope::Host => origin::is_neighbour(address),
                Scope::Network => true,
            };
            let is_offered = || {
                packed::unpack::<[u64; 2]>(Kind::Address, address)
                    .is_ok_and(|(_, entries)| entries.iter().any(|entry| entry.0 == name))
            };
            if is_faster && is_in_range() && is_offered() {
                let peer = origin::name(survey.peer.worker, address);
                self.judge(&peer, name, format_args!("{name} cannot be used: {why}"))?;
            }
        }
        Ok(())
    }
}
