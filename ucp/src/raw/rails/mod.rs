//! Rails: an endpoint's links for bulk data, one for each way to the peer.
//!
//! A request's payload is cut into stripes by [`share`], and each waits in its rail's backlog until
//! the link takes it. What a stripe becomes depends on the rail:
//!
//! | Rail | A rendezvous | A put, get or atomic |
//! |---|---|---|
//! | A card, which reaches registered memory | The receiver [`read`]s what the sender has [`lent`] | [`access`] |
//! | Any other network link | The sender sends it as [`messages`] | Uses no rail |
//!
//! A rail never carries the endpoint's own messages, so its failure is not the endpoint's. Whatever
//! a rail cannot do is done again on the message lane.

mod access;
mod atomic;
mod card;
mod exposed;
mod lent;
mod messages;
mod read;
mod share;

use std::collections::VecDeque;
use std::ops::Range;

use ucs::{Status, slab::Key};
use uct::{Attr, Caps, Card, IfaceId, Scope};

pub(super) use self::exposed::{CardKeys, Exposed};
pub(super) use self::lent::{LENT, Loans};
pub(super) use self::messages::Landing;
pub(super) use self::share::MAX_RAILS;
use self::share::Shares;
use super::config::AtomicMode;
use super::endpoint::Route;
use super::engine::{Core, Engine};
use super::select::Railway;
use super::survey::{Survey, typical_time};

/// Below this, a further request or system call costs more than a second rail saves.
const MIN_CARD_STRIPE: usize = 32 << 10;
pub(super) const MIN_MESSAGE_STRIPE: usize = 128 << 10;

/// A way to the peer. It connects when it is first used.
pub(super) struct Rail {
    pub iface: IfaceId,
    /// With the cost to this peer.
    pub attr: Attr,
    /// The [code](super::wire::device_code) and the address of the peer's interface.
    code: u32,
    address: Vec<u8>,
    route: Option<Route>,
    /// Whether its link is known to have connected.
    proven: bool,
    /// Why it is out of use.
    pub lost: Option<Status>,
    /// The bytes that this end has sent, put or read on it.
    pub carried: u64,
    backlog: VecDeque<Stripe>,
    /// Whether the link has taken part of the first stripe's message.
    begun: bool,
}

/// The part of a request that a rail has yet to take: bytes, or the places of a list's blocks.
struct Stripe {
    request: Key,
    part: Range<usize>,
}

/// What a request has on cards.
#[derive(Clone, Copy, Default)]
pub(super) struct Flight {
    /// Its stripes that wait, and its transfers under way.
    pending: u32,
    /// The rail of its first stripe.
    rail: u8,
    /// Whether a receive has its payload, and is asking whether the offer still stood.
    verifying: bool,
    /// Why cards could not do it.
    failure: Option<Status>,
    /// Why its owner no longer wants it. If cards fail at it then, it is not done again.
    abandoned: Option<Status>,
}

impl Flight {
    #[inline]
    pub fn is_under_way(&self) -> bool {
        self.pending > 0
    }
}

impl Rail {
    fn new(iface: IfaceId, attr: Attr, code: u32, address: Vec<u8>) -> Self {
        Self {
            iface,
            attr,
            code,
            address,
            route: None,
            proven: false,
            lost: None,
            carried: 0,
            backlog: VecDeque::new(),
            begun: false,
        }
    }

    fn is_card(&self) -> bool {
        self.attr.caps.contains(Caps::REGISTERED)
    }
}

/// The rails that are in use, and their places.
fn live(rails: &[Rail]) -> impl Iterator<Item = (usize, &Rail)> {
    rails.iter().enumerate().filter(|it| it.1.lost.is_none())
}

impl Engine {
    /// The rails to a peer whose messages go through `lane`, all of one transport.
    pub(super) fn lay_rails(&self, survey: &Survey, lane: IfaceId) -> Vec<Rail> {
        let (ifaces, config) = (&self.core.ifaces, &self.core.context.config);
        let (lane, name) = (&ifaces[lane.index()], |id: IfaceId| ifaces[id.index()].name);
        let is_remote = lane.attr.scope == Scope::Network;
        // The two ends agree on the message lane, so they agree on its transport's keys.
        let own = survey.cards.iter().find(|it| name(it.iface) == lane.name);
        let fastest = (survey.cards.iter())
            .min_by(|a, b| typical_time(&a.attr).total_cmp(&typical_time(&b.attr)));
        if let Some(best) = own.or(fastest)
            && (is_remote || config.atomic_mode == AtomicMode::Device)
        {
            return (survey.cards.iter())
                .filter(|it| name(it.iface) == name(best.iface))
                .map(|it| Rail::new(it.iface, it.attr, it.code, it.address.clone()))
                .collect();
        }
        let mut rails = Vec::new();
        for reach in &survey.messages {
            if is_remote && config.rails() > 1 && name(reach.iface) == lane.name {
                let ways = self.net[reach.iface].ways(&reach.address).into_iter();
                rails.extend(ways.map(|(address, cost)| {
                    Rail::new(
                        reach.iface,
                        Attr { cost, ..reach.attr },
                        reach.code,
                        address,
                    )
                }));
            }
        }
        if rails.len() < 2 { Vec::new() } else { rails }
    }

    /// A rail's link, which may have just started to connect.
    fn rail_route(&mut self, key: Key, index: usize) -> Result<Route, Status> {
        let rail = &self.core.endpoints[key].rails[index];
        if let Some(known) = rail.lost.map(Err).or(rail.route.map(Ok)) {
            return known;
        }
        let (iface, token) = (rail.iface, self.core.paths.next_key().to_bits());
        let link = self.net[iface].connect(&rail.address, token);
        let link = link.map_err(|why| why.status());
        let link = link.inspect_err(|&cause| self.core.lose_rail(key, index, cause))?;
        let route = self.core.add_path(iface, link);
        self.core.paths[route.path].rail_of = Some(key);
        Ok(*self.core.endpoints[key].rails[index].route.insert(route))
    }

    /// Hands the endpoint's stripes to its rails. Returns whether some still wait.
    #[inline]
    pub(super) fn feed_rails(&mut self, key: Key) -> bool {
        self.core.has_stripes(key) && {
            self.take_turns(key);
            self.core.has_stripes(key)
        }
    }

    /// Serves the rails in turn, so that they all work at once.
    #[inline(never)]
    fn take_turns(&mut self, key: Key) {
        let mut moved = true;
        while std::mem::take(&mut moved) {
            for index in 0..self.core.endpoints[key].rails.len() {
                let rail = &self.core.endpoints[key].rails[index];
                moved |= match rail.backlog.front() {
                    None => false,
                    Some(_) if rail.is_card() => self.post_stripe(key, index),
                    Some(_) => self.send_stripe(key, index),
                };
            }
        }
    }
}

impl Core {
    #[inline]
    pub fn has_stripes(&self, key: Key) -> bool {
        let endpoint = self.endpoints.get(key);
        endpoint.is_some_and(|it| it.rails.iter().any(|rail| !rail.backlog.is_empty()))
    }

    fn card(&self, rail: &Rail) -> Option<Card> {
        self.ifaces[rail.iface.index()].domain.card()
    }

    /// What these rails are to protocol selection.
    pub fn railway(&self, rails: &[Rail]) -> Option<Railway> {
        let weights = live(rails).map(|(index, rail)| (index, rail.attr.cost.bandwidth));
        let shares = Shares::new(weights, self.context.config.rails());
        let first = &rails[shares.rails().next()?];
        let mut attr = first.attr;
        attr.cost.bandwidth = shares.total();
        let registration = self.card(first).map(|card| card.registration);
        (first.is_card() || shares.rails().count() > 1).then_some(Railway { attr, registration })
    }

    /// Queues a request's stripes.
    fn deal(&mut self, to: Key, request: Key, parts: impl Iterator<Item = (usize, Range<usize>)>) {
        let (rails, flight) = (
            &mut self.endpoints[to].rails,
            &mut self.requests[request].flight,
        );
        for (index, part) in parts {
            if rails[index].is_card() {
                if flight.pending == 0 {
                    flight.rail = index as u8;
                }
                flight.pending += 1;
            }
            rails[index].backlog.push_back(Stripe { request, part });
        }
        self.stir(to);
    }

    /// A rail's link has ended.
    #[cold]
    pub fn rail_closed(&mut self, key: Key, path: Key, cause: Status) {
        let Some(endpoint) = self.endpoints.get_mut(key) else {
            return;
        };
        let has_path = |rail: &Rail| rail.route.is_some_and(|route| route.path == path);
        let Some(index) = endpoint.rails.iter().position(has_path) else {
            return;
        };
        let rail = &mut endpoint.rails[index];
        rail.route = None;
        // A stale key takes the link with it, but says nothing against the way.
        if cause != Status::InvalidKey {
            self.lose_rail(key, index, cause);
        }
        self.endpoints[key].rails[index].proven = false;
        self.resend_stripes(key);
    }

    /// Takes a rail out of use. Its backlog fails when it is next fed.
    #[cold]
    fn lose_rail(&mut self, key: Key, index: usize, cause: Status) {
        let endpoint = &mut self.endpoints[key];
        endpoint.rails[index].lost = Some(cause);
        let (rail, peer) = (&endpoint.rails[index], endpoint.peer_name());
        let devices = self.ifaces[rail.iface.index()].domain.devices().join(",");
        // One that has worked is most often lost with the peer, which is reported in its own right.
        if rail.proven || cause == Status::ConnectionReset {
            ucs::info!("lost the rail on {devices} to {peer}: {cause}");
        } else {
            ucs::warn_once!(
                "large transfers to {peer} do without a rail on {devices}, which did not connect \
                 ({cause}); check that network, or leave it out of UCX_NET_DEVICES"
            );
        }
        let mut inputs = endpoint.plan.inputs.clone();
        inputs.rails = self.railway(&self.endpoints[key].rails);
        self.endpoints[key].plan = self.plan(inputs);
        self.stir(key);
    }

    /// Closes the rails of an endpoint that has ended.
    pub fn close_rails(&mut self, key: Key, cause: Status) {
        for rail in std::mem::take(&mut self.endpoints[key].rails) {
            rail.route
                .into_iter()
                .for_each(|it| self.drop_path(it.path));
            for stripe in rail.backlog.iter().filter(|_| rail.is_card()) {
                self.stripe_ended(stripe.request, Err(cause));
            }
        }
    }
}
