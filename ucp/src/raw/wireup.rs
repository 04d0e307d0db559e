//! Worker addresses, and endpoints made from them.
//!
//! A worker's nth endpoint to a peer pairs with the peer's nth endpoint back. Whichever end speaks
//! first says `HELLO` on its link, and the other takes that link over. If both speak at once, each
//! keeps sending on its own until `merge` joins them. Network links cannot be joined, so there the
//! end with the higher identity only knocks, and can still give way.

use std::sync::Arc;

use ucs::{Error, Result, Status, slab::Key};
use uct::{Attr, Flow, IfaceId, MemoryType, Message, Scope};

use super::EndpointId;
use super::config::ProtoInfo;
use super::endpoint::{Endpoint, Lane, Links, Path, Phase, Route};
use super::engine::{Chore, Core, Engine, Opened};
use super::origin;
use super::packed::{self, Entries, Kind};
use super::select::{Inputs, Plan, by_type};
use super::survey::{Reach, Survey};
use super::wire::id;

impl Engine {
    /// What a peer needs in order to connect.
    pub fn address(&self, network_only: bool) -> Vec<u8> {
        self.address_of(|it| !network_only || it.attr.scope == Scope::Network)
    }

    /// The same, with only the interfaces that are `wanted`.
    pub(super) fn address_of(&self, wanted: impl Fn(&Opened) -> bool) -> Vec<u8> {
        let ifaces = self.core.ifaces.iter().filter(|it| it.listed && wanted(it));
        let mut parts: Vec<(&str, Vec<u8>)> = Vec::new();
        for iface in ifaces {
            // An entry's place says which device it is, so one that failed to open leaves a gap.
            let before = parts.iter().filter(|part| part.0 == iface.name).count();
            parts.extend((before..iface.device).map(|_| (iface.name, Vec::new())));
            parts.push((iface.name, self.net[iface.id].address()));
        }
        parts.push((origin::ENTRY, origin::here()));
        let entries: Entries = parts
            .iter()
            .map(|(name, bytes)| (*name, &bytes[..]))
            .collect();
        packed::pack(Kind::Address, &[self.id(), self.core.context.id], &entries)
    }

    /// The identity of the worker that an address names.
    pub fn id_of(address: &[u8]) -> Result<u64> {
        Ok(packed::unpack::<[u64; 2]>(Kind::Address, address)?.0[0])
    }

    /// Opens a link on the best `wanted` lane that takes one, noting why the better ones did not.
    pub(super) fn open_route(
        &mut self,
        survey: &mut Survey,
        wanted: impl Fn(&Reach) -> bool,
    ) -> Option<Route> {
        for reach in survey.messages.iter().filter(|reach| wanted(reach)) {
            let iface = reach.iface;
            match self.net[iface].connect(&reach.address, self.core.paths.next_key().to_bits()) {
                Ok(link) => return Some(self.core.add_path(iface, link)),
                Err(why) => survey
                    .refused
                    .push((self.core.ifaces[iface.index()].name, why.to_string())),
            }
        }
        None
    }

    /// Makes an endpoint to the worker with this address. It may be one that the peer opened
    /// first, and so may have a cookie already.
    pub fn connect(&mut self, address: &[u8]) -> Result<EndpointId> {
        let mut survey = self.survey(address)?;
        let worker = survey.peer.worker;
        let pair = (
            worker,
            self.core.connects.get(&worker).copied().unwrap_or(0),
        );
        let waiting = self.core.pairs.get(&pair).copied();
        let key = match waiting {
            Some(key) => key,
            None => {
                let route = self
                    .open_route(&mut survey, |_| true)
                    .ok_or_else(|| unreachable(&survey))?;
                let key = self.core.add_endpoint(route, Phase::Silent);
                self.core.pair(key, pair);
                self.acquaint_new(key, survey)?;
                key
            }
        };
        self.core.connects.insert(worker, pair.1 + 1);
        let endpoint = &mut self.core.endpoints[key];
        (endpoint.owned, endpoint.retiring) = (true, false);
        self.core.report_readable(key);
        self.rouse();
        Ok(EndpointId(key))
    }

    /// Learns about the peer of an endpoint that it opened.
    pub(super) fn meet(&mut self, key: Key, address: &[u8]) {
        let survey = self.survey(address);
        if let Err(error) = survey.and_then(|survey| self.acquaint(key, survey)) {
            ucs::error!("{error}");
            self.core.give_up(key, &error);
        }
    }

    /// The same for an endpoint that the caller has yet to get. On failure it is gone.
    pub(super) fn acquaint_new(&mut self, key: Key, survey: Survey) -> Result<()> {
        self.acquaint(key, survey).inspect_err(|error| {
            self.core.end(key, error.status());
            self.settle();
        })
    }

    /// Gives an endpoint its lanes and its tables.
    pub(super) fn acquaint(&mut self, key: Key, survey: Survey) -> Result<()> {
        let Some(route) = self
            .core
            .endpoints
            .get(key)
            .and_then(|endpoint| endpoint.route)
        else {
            return Ok(());
        };
        let reached = survey
            .messages
            .iter()
            .find(|reach| reach.iface == route.iface);
        let messages = reached.map_or(self.core.ifaces[route.iface.index()].attr, |reach| {
            reach.attr
        });
        self.core.judge_survey(&survey, &messages)?;
        // Accesses may have started before the peer's link took the place of ours.
        if self.core.endpoints[key].rails.is_empty() && !self.core.paths[route.path].dialed {
            self.core.endpoints[key].rails = self.lay_rails(&survey, route.iface);
        }
        let lanes = survey.one_sided.iter().map(|reach| reach.attr).collect();
        let inputs = Inputs {
            rails: self.core.railway(&self.core.endpoints[key].rails),
            ..self.core.inputs(messages, lanes)
        };
        let known = self.core.plans.len();
        let plan = self.core.plan(inputs);
        let lane = |Reach {
                        iface,
                        code,
                        address,
                        ..
                    }| Lane {
            iface,
            code,
            address,
            link: None,
            vouched_by: None,
        };
        let lanes = survey.one_sided.into_iter().map(lane).collect();
        let endpoint = &mut self.core.endpoints[key];
        (endpoint.plan, endpoint.lanes, endpoint.peer) = (plan, lanes, Some(survey.peer));
        self.core.stir(key);
        let first_use = self.core.plans.len() > known || self.core.endpoints.len() == 1;
        if first_use && self.core.context.config.print_tables == ProtoInfo::Yes {
            let _ = std::io::Write::write_all(
                &mut std::io::stdout(),
                self.explain(EndpointId(key)).as_bytes(),
            );
        }
        Ok(())
    }
}

fn unreachable(survey: &Survey) -> Error {
    let reasons: Vec<_> = survey
        .refused
        .iter()
        .map(|(name, why)| format!("{name}: {why}"))
        .collect();
    let text = format!(
        "no transport carries messages to {} ({}); check UCX_TLS and UCX_NET_DEVICES at both ends",
        origin::name(survey.peer.worker, &survey.peer.address),
        reasons.join("; ")
    );
    Error::new(Status::Unreachable, text)
}

impl Core {
    fn inputs(&self, messages: Attr, lanes: Vec<Attr>) -> Inputs {
        let staging = by_type(|memory| {
            self.context
                .device(memory)
                .ok()
                .filter(|_| memory != MemoryType::Host)?
                .copy_cost()
        });
        Inputs {
            messages,
            lanes,
            rails: None,
            staging,
            shortcuts: by_type(|memory| Some(self.context.shortcut(memory)?.0.out_and_in)),
        }
    }

    /// The plan for these inputs, shared with the endpoints that have the same.
    pub fn plan(&mut self, inputs: Inputs) -> Arc<Plan> {
        let known = self
            .plans
            .iter()
            .position(|plan| plan.inputs == inputs)
            .unwrap_or_else(|| {
                self.plans
                    .push(Arc::new(Plan::new(inputs, &self.context.config)));
                self.plans.len() - 1
            });
        Arc::clone(&self.plans[known])
    }

    /// Records a link that was opened with the next path's key as its token.
    pub fn add_path(&mut self, iface: IfaceId, link: uct::Link) -> Route {
        Route {
            path: self.paths.insert(Path {
                iface,
                link,
                endpoint: None,
                listener: None,
                ticket: None,
                dialed: false,
                rail_of: None,
                landing: None,
            }),
            iface,
            link,
        }
    }

    pub fn add_endpoint(&mut self, route: Route, phase: Phase) -> Key {
        let plan = self.plan(self.inputs(self.ifaces[route.iface.index()].attr, Vec::new()));
        let key = self.endpoints.insert(Endpoint::new(route, plan, phase));
        self.paths[route.path].endpoint = Some(key);
        key
    }

    fn pair(&mut self, key: Key, pair: (u64, u64)) {
        self.endpoints[key].pair = Some(pair);
        self.pairs.insert(pair, key);
    }

    /// Makes a link that the peer opened the endpoint's only one.
    pub fn take_over(&mut self, key: Key, route: Route, address: &[u8]) {
        let endpoint = &mut self.endpoints[key];
        endpoint.phase = Phase::Open;
        self.paths[route.path].endpoint = Some(key);
        if let Some(old) = endpoint.route.replace(route) {
            self.drop_path(old.path);
        }
        self.chores.push_back(Chore::Meet(key, address.to_vec()));
    }

    /// The first message on a link that a peer opened.
    #[cold]
    pub fn introduced(&mut self, path: Key, message: Message<'_>) -> Flow {
        let Path {
            iface,
            link,
            listener,
            ticket,
            ..
        } = self.paths[path];
        let route = Route { path, iface, link };
        let mut result = Ok(());
        match (message.id, listener, ticket) {
            (_, Some(_), _) => self.caller_spoke(path, message),
            (_, _, Some(ticket)) => self.server_answered(path, ticket, message),
            (id::HELLO | id::KNOCK, ..) => result = self.greeted(route, message),
            (id::STRIPE, ..) => result = self.stripe_arrived(path, message).map_err(Into::into),
            (id::JOIN, ..) => result = self.joined(route, message),
            _ => result = Err(Status::Protocol.into()),
        }
        if let Err(why) = result {
            ucs::warn!("dropping a connection: {why}");
            self.drop_path(path);
        }
        Flow::Continue
    }

    fn greeted(&mut self, route: Route, message: Message<'_>) -> Result<()> {
        let address = message.bytes.to_vec();
        let pair = (Engine::id_of(&address)?, message.word);
        let partner = self
            .pairs
            .get(&pair)
            .map(|&key| (key, &mut self.endpoints[key]));
        let knocked = message.id == id::KNOCK;
        let key = match partner.filter(|(_, it)| it.usable().is_ok() && it.spare.is_none()) {
            Some((key, endpoint)) if endpoint.phase == Phase::Open => {
                endpoint.spare = Some(route);
                if knocked {
                    endpoint.links = Links::Knocked;
                } else if !endpoint.left {
                    self.chores.push_back(Chore::Invite(key));
                }
                self.paths[route.path].endpoint = Some(key);
                return Ok(());
            }
            Some((key, _)) => {
                self.take_over(key, route, &address);
                key
            }
            None => {
                let key = self.add_endpoint(route, Phase::Open);
                self.pair(key, pair);
                self.chores.push_back(Chore::Meet(key, address));
                key
            }
        };
        if knocked {
            self.tell(key, id::WELCOME, 0, &[]);
        }
        Ok(())
    }

    pub fn welcomed(&mut self, key: Key) -> Result<(), Status> {
        let phase = &mut self.endpoints[key].phase;
        if *phase != Phase::Knocking {
            return Err(Status::Protocol);
        }
        *phase = Phase::Open;
        self.stir(key);
        Ok(())
    }

    /// One of an endpoint's links has ended.
    pub fn link_closed(&mut self, key: Key, path: Key, cause: Status) {
        match self.endpoints[key].phase {
            Phase::Joining => return self.join_failed(key, cause),
            Phase::Dialing(ticket) if cause == Status::Unreachable => {
                return self.nobody_answered(ticket);
            }
            _ => {}
        }
        let endpoint = &mut self.endpoints[key];
        let links = std::mem::replace(&mut endpoint.links, Links::Crossed);
        if endpoint.spare.take_if(|route| route.path == path).is_some() {
            match links {
                Links::Knocked => {}
                // The peer's last messages may be on the other link.
                Links::Merged if cause != Status::Protocol => self.doom(key, cause),
                _ => self.end(key, cause),
            }
            return;
        }
        endpoint.route = None;
        endpoint.stop_inline(&mut self.row_owner);
        if endpoint.spare.is_none() {
            self.end(key, cause);
        } else if endpoint.left && endpoint.requests == 0 {
            // The peer may have let our closed end go, and then connected back.
            (endpoint.route, endpoint.doom) = (endpoint.spare.take(), None);
            (endpoint.claims, endpoint.their_board) = Default::default();
            self.stir(key);
            if links == Links::Knocked {
                self.tell(key, id::WELCOME, 0, &[]);
            }
        } else {
            // The peer's last messages may be on the other link.
            self.doom(key, cause);
        }
    }
}
