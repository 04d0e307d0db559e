//! Which of a worker's interfaces lead to which of a peer's.
//!
//! An address has one entry for each device of a transport. Each becomes at most one lane, and
//! lanes use different local devices for as long as there are any.

use ucs::{Error, Result, Status};
use uct::{Attr, Caps, IfaceId};

use super::endpoint::Peer;
use super::engine::Engine;
use super::packed::{self, Entries, Kind};
use super::wire;

/// Message lanes are compared at this size.
const TYPICAL_MESSAGE: f64 = 1024.0;

pub(super) fn typical_time(lane: &Attr) -> f64 {
    lane.cost.overhead + lane.cost.latency + TYPICAL_MESSAGE / lane.cost.bandwidth
}

/// A local interface that reaches one of a peer's.
#[derive(Clone)]
pub(super) struct Reach {
    pub iface: IfaceId,
    /// With the cost to this peer.
    pub attr: Attr,
    /// The [code](wire::device_code) and the address of the peer's interface.
    pub code: u32,
    pub address: Vec<u8>,
}

/// What a peer's address offers to this worker.
pub(super) struct Survey {
    pub peer: Peer,
    /// The message lanes, best first.
    pub messages: Vec<Reach>,
    /// The one-sided lanes within a host, and those through network cards.
    pub one_sided: Vec<Reach>,
    pub cards: Vec<Reach>,
    /// Each other transport, and why it is of no use.
    pub refused: Vec<(&'static str, String)>,
}

impl Engine {
    pub(super) fn survey(&self, address: &[u8]) -> Result<Survey> {
        let ([worker, context], entries) = packed::unpack::<[u64; 2]>(Kind::Address, address)?;
        let (mut found, mut refused) = (Vec::new(), Vec::new());
        for transport in self.core.context.transports() {
            let name = transport.component.name;
            match (transport.domain.clone()).and_then(|_| self.reaches(name, &entries)) {
                Ok(reaches) => found.extend(reaches),
                Err(why) => refused.push((name, why.to_string())),
            }
        }
        let with = |caps| -> Vec<Reach> {
            let able = found.iter().filter(|it| it.attr.caps.contains(caps));
            able.cloned().collect()
        };
        let mut messages = with(Caps::MESSAGES);
        sort_by_time(&mut messages);
        let is_card = |reach: &Reach| reach.attr.caps.contains(Caps::REGISTERED);
        let (cards, one_sided) = with(Caps::ONE_SIDED).into_iter().partition(is_card);
        Ok(Survey {
            peer: Peer {
                worker,
                context,
                address: address.to_vec(),
            },
            messages,
            one_sided,
            cards,
            refused,
        })
    }

    /// The lanes of one transport, or why there are none.
    fn reaches(&self, name: &str, entries: &Entries) -> Result<Vec<Reach>> {
        let ours = || self.core.ifaces.iter().filter(|iface| iface.name == name);
        ours().next().ok_or(Status::NoDevice)?;
        let (mut pairs, mut refusal) = (Vec::new(), None);
        let theirs = entries.iter().filter(|entry| entry.0 == name);
        for (device, &(_, address)) in theirs.enumerate() {
            for iface in ours() {
                match self.net[iface.id].reach(address) {
                    Ok(cost) => pairs.push(Reach {
                        iface: iface.id,
                        attr: Attr { cost, ..iface.attr },
                        code: wire::device_code(name, device),
                        address: address.to_vec(),
                    }),
                    Err(why) => _ = refusal.get_or_insert(why),
                }
            }
        }
        if pairs.is_empty() {
            let absent = || Error::new(Status::Unreachable, "the peer's address does not offer it");
            return Err(refusal.unwrap_or_else(absent));
        }
        sort_by_time(&mut pairs);
        Ok(assign(pairs, |pair| (pair.iface, pair.code)))
    }
}

fn sort_by_time(reaches: &mut [Reach]) {
    reaches.sort_by(|a, b| typical_time(&a.attr).total_cmp(&typical_time(&b.attr)));
}

/// Keeps one of the pairs, which are best first, for each remote end.
fn assign<T, L: PartialEq, R: PartialEq>(mut pairs: Vec<T>, ends: impl Fn(&T) -> (L, R)) -> Vec<T> {
    let mut chosen: Vec<T> = Vec::new();
    while !pairs.is_empty() {
        let is_fresh = |pair: &T| chosen.iter().all(|other| ends(other).0 != ends(pair).0);
        let best = pairs.remove(pairs.iter().position(is_fresh).unwrap_or(0));
        pairs.retain(|pair| ends(pair).1 != ends(&best).1);
        chosen.push(best);
    }
    chosen
}

#[cfg(test)]
mod tests {
    #[test]
    fn lanes_share_a_local_device_only_when_they_must() {
        let assign = |pairs: &[(char, u8)]| super::assign(pairs.to_vec(), |&pair| pair);
        let square = [('a', 0), ('b', 0), ('a', 1), ('b', 1)];
        assert_eq!(assign(&square), [('a', 0), ('b', 1)]);
        assert_eq!(assign(&[('a', 0), ('a', 1)]), [('a', 0), ('a', 1)]);
        assert_eq!(assign(&[('b', 0), ('a', 0)]), [('b', 0)]);
    }
}
