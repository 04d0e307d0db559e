//! What a worker and its endpoints say about themselves.

use std::fmt::Write;
use std::net::SocketAddr;

use ucs::Status;
use uct::{Attr, IfaceId, MemoryType};

use super::endpoint::Endpoint;
use super::select::{Line, Protocol, Table};
use super::{EndpointId, Engine};

/// An endpoint's lanes and peer.
#[derive(Clone, Debug)]
pub struct EndpointInfo {
    /// The transport and device of the message lane, then of each one-sided lane and rail.
    pub lanes: Vec<(&'static str, String)>,
    /// The local and remote addresses, for endpoints from `dial` and `accept`.
    pub sockets: Option<(SocketAddr, SocketAddr)>,
    /// The peer's identity, once it is known.
    pub peer_worker: Option<u64>,
}

/// A kind of operation with its own table.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Operation {
    /// A tagged send.
    Tag,
    /// An active message.
    Active,
    /// A stream send.
    Stream,
    /// A put to a region that is not mapped here.
    Put,
    /// A get from such a region.
    Get,
}

/// What an operation uses.
#[derive(Clone, Debug, PartialEq)]
pub struct Choice {
    /// The protocol's name.
    pub protocol: &'static str,
    /// The transport that moves the payload.
    pub transport: &'static str,
    /// The estimate of its time.
    pub seconds: f64,
}

fn size(bytes: usize) -> String {
    if bytes == usize::MAX {
        "inf".into()
    } else {
        bytes.to_string()
    }
}

impl Engine {
    /// The name and attributes of each open interface.
    pub fn interfaces(&self) -> Vec<(&'static str, Attr)> {
        self.core
            .ifaces
            .iter()
            .map(|iface| (iface.name, iface.attr))
            .collect()
    }

    fn name(&self, iface: IfaceId) -> &'static str {
        self.core.ifaces[iface.index()].name
    }

    /// An endpoint's lanes and peer.
    pub fn info(&self, endpoint: EndpointId) -> Result<EndpointInfo, Status> {
        let endpoint = self.core.endpoints.get(endpoint.0).ok_or(Status::Closed)?;
        let ifaces = endpoint
            .route
            .iter()
            .map(|route| route.iface)
            .chain(endpoint.lanes.iter().map(|lane| lane.iface))
            .chain(
                endpoint
                    .rails
                    .iter()
                    .filter(|it| it.lost.is_none())
                    .map(|it| it.iface),
            );
        let lane = |id: IfaceId| {
            (
                self.name(id),
                self.core.ifaces[id.index()].domain.devices().join(","),
            )
        };
        let peer_worker = endpoint.peer.as_ref().map(|peer| peer.worker);
        Ok(EndpointInfo {
            lanes: ifaces.map(lane).collect(),
            sockets: endpoint.sockets,
            peer_worker,
        })
    }

    fn describe(&self, endpoint: &Endpoint, line: &Line, len: usize) -> Choice {
        let lane = line
            .protocol
            .lane()
            .and_then(|lane| endpoint.lanes.get(lane))
            .map(|lane| lane.iface);
        let rail = endpoint
            .rails
            .first()
            .filter(|_| line.protocol.uses_rails());
        let transport = lane
            .or(rail.map(|rail| rail.iface))
            .or(endpoint.route.map(|route| route.iface))
            .map_or("none", |iface| self.name(iface));
        Choice {
            protocol: line.protocol.name(),
            transport,
            seconds: line.seconds(len),
        }
    }

    /// What an operation of this size uses, with the same type of memory at both ends.
    pub fn choice(
        &self,
        endpoint: EndpointId,
        operation: Operation,
        memory: MemoryType,
        len: usize,
    ) -> Result<Choice, Status> {
        let endpoint = self.core.endpoints.get(endpoint.0).ok_or(Status::Closed)?;
        let plan = &endpoint.plan;
        let line = match operation {
            Operation::Tag | Operation::Active => *plan.messages(memory).at(len),
            Operation::Stream => (plan.stream_offer(memory, len).copied())
                .unwrap_or_else(|| plan.inputs.carried(Protocol::Eager, [memory; 2], 0.0)),
            Operation::Put | Operation::Get => *plan.accesses(memory, memory).at(len),
        };
        Ok(self.describe(endpoint, &line, len))
    }

    /// An endpoint's protocol tables, and why each other transport is not used.
    pub fn explain(&self, endpoint: EndpointId) -> String {
        let Some(endpoint) = self.core.endpoints.get(endpoint.0) else {
            return "closed endpoint\n".into();
        };
        let mut text = match &endpoint.peer {
            Some(_) => format!("Ferrux endpoint to {}\n", endpoint.peer_name()),
            None => format!("Ferrux endpoint on its way to {}\n", endpoint.peer_name()),
        };
        if let Err(cause) = endpoint.status {
            return text + &format!("  failed: {}\n", endpoint.failure(cause));
        }
        let mut table = |title: String, table: &Table| {
            let _ = writeln!(text, "  {title}");
            for row in &table.0 {
                let Choice {
                    protocol,
                    transport,
                    ..
                } = self.describe(endpoint, row, 0);
                let _ = writeln!(
                    text,
                    "    {:>10} .. {:<10} {protocol:<23} {transport}",
                    row.first,
                    size(row.last)
                );
            }
        };
        for memory in self.core.context.memory_types().iter() {
            table(
                format!("tagged and active messages, {memory} memory"),
                endpoint.plan.messages(memory),
            );
            table(
                format!("put and get, {memory} memory that is not mapped here"),
                endpoint.plan.accesses(memory, memory),
            );
        }
        for rail in &endpoint.rails {
            let iface = &self.core.ifaces[rail.iface.index()];
            let _ = writeln!(
                text,
                "  rail: {} on {}, {:.1} GB/s, carried {} bytes{}",
                iface.name,
                iface.domain.devices().join(","),
                rail.attr.cost.bandwidth / 1e9,
                rail.carried,
                rail.lost
                    .map_or(String::new(), |why| format!(", lost: {why}")),
            );
        }
        let survey = endpoint
            .peer
            .as_ref()
            .and_then(|peer| self.survey(&peer.address).ok());
        for survey in survey.into_iter() {
            let current = endpoint.route.map(|route| route.iface);
            let place = survey
                .messages
                .iter()
                .position(|reach| Some(reach.iface) == current)
                .unwrap_or(0);
            let messages = survey
                .messages
                .iter()
                .enumerate()
                .filter(|(at, _)| *at != place)
                .filter(|(_, reach)| endpoint.rails.iter().all(|it| it.iface != reach.iface))
                .map(|(at, reach)| {
                    let why = if at < place {
                        "it could not connect, or the peer chose the lane"
                    } else {
                        "it is slower"
                    };
                    (self.name(reach.iface), why.to_string())
                });
            let dropped = survey
                .one_sided
                .iter()
                .filter(|reach| endpoint.lanes.iter().all(|lane| lane.iface != reach.iface));
            let dropped = dropped.map(|reach| {
                (
                    self.name(reach.iface),
                    "it was denied the peer's memory".to_string(),
                )
            });
            for (name, why) in messages
                .chain(dropped)
                .chain(survey.refused.iter().cloned())
            {
                let _ = writeln!(text, "  not used: {name}: {why}");
            }
        }
        text
    }
}
