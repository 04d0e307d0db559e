//! A port's address, and the choice of a way from one port to another.

use std::net::{IpAddr, Ipv6Addr};

use ucs::{Error, Result, Status};
use zerocopy::little_endian::U16;
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use super::sys;

/// The most GIDs that an address lists.
pub const MAX_GIDS: usize = 6;
const FULL_MEMBER: u16 = 0x8000;

/// A global identifier. On RoCE it is an IPv6 address, or an IPv4 one mapped to that.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Gid {
    pub bytes: [u8; 16],
    /// One of `sys::GID_TYPE_`.
    pub kind: u8,
}

impl Gid {
    pub fn ip(&self) -> IpAddr {
        Ipv6Addr::from(self.bytes).to_canonical()
    }

    pub fn is_infiniband(&self) -> bool {
        u32::from(self.kind) == sys::GID_TYPE_IB
    }

    pub fn is_roce_v2(&self) -> bool {
        u32::from(self.kind) == sys::GID_TYPE_ROCE_V2
    }

    pub fn is_link_local(&self) -> bool {
        Ipv6Addr::from(self.bytes).is_unicast_link_local()
    }

    fn shared_bits(&self, other: &Self) -> u32 {
        (u128::from_be_bytes(self.bytes) ^ u128::from_be_bytes(other.bytes)).leading_zeros()
    }
}

/// An entry of a local port's GID table.
#[derive(Clone, Debug)]
pub struct LocalGid {
    pub gid: Gid,
    pub index: u8,
    /// The bits of the GID that name its subnet.
    pub prefix_len: u8,
    /// The network device that it belongs to, on RoCE.
    pub netdev: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Fixed {
    pub lid: U16,
    pub pkey: U16,
    /// Its data rate, in units of 100 Mb/s.
    pub speed: U16,
    /// An `enum ibv_mtu`.
    pub mtu: u8,
    /// Whether it needs a routing header on every packet.
    pub global: u8,
}

/// What a peer needs in order to send to a port.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct PortAddress {
    pub fixed: Fixed,
    /// From one to [`MAX_GIDS`].
    pub gids: Vec<Gid>,
}

impl PortAddress {
    /// Appends at most 111 bytes.
    pub fn pack(&self, bytes: &mut Vec<u8>) {
        bytes.extend(self.fixed.as_bytes());
        bytes.push(self.gids.len() as u8);
        bytes.extend(self.gids.as_bytes());
    }

    /// Reads an address from the start of `bytes`, and returns the rest too.
    pub fn unpack(bytes: &[u8]) -> Result<(Self, &[u8])> {
        let read = || {
            let (fixed, rest) = Fixed::read_from_prefix(bytes).ok()?;
            let (&count, rest) = rest.split_first()?;
            let (gids, rest) = <[Gid]>::ref_from_prefix_with_elems(rest, count.into()).ok()?;
            let valid = (sys::MTU_256..=sys::MTU_4096).contains(&fixed.mtu.into())
                && (1..=MAX_GIDS).contains(&gids.len());
            let gids = gids.to_vec();
            valid.then_some((Self { fixed, gids }, rest))
        };
        read().ok_or_else(|| Status::InvalidAddress.into())
    }
}

/// The way from a local port to another.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Path {
    pub local: Gid,
    pub local_index: u8,
    pub remote: Gid,
    pub lid: u16,
    pub global: bool,
    /// An `enum ibv_mtu`.
    pub mtu: u8,
    /// The slower port's data rate, in units of 100 Mb/s.
    pub speed: u16,
    pub closeness: Closeness,
}

/// How sure it is that packets arrive, the surest first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Closeness {
    Subnet,
    Routed,
    /// Only if the two ports share a cable or a switch, which their addresses do not tell.
    LinkLocal,
}

impl Path {
    /// The longest payload of a packet.
    pub fn mtu_bytes(&self) -> usize {
        128 << self.mtu
    }

    /// Picks the best pair of GIDs. `routes` says whether the system has a route from a local GID
    /// to an address outside its subnet.
    pub fn choose(
        (fixed, gids): (Fixed, &[LocalGid]),
        peer: &PortAddress,
        routes: impl Fn(&LocalGid, IpAddr) -> bool,
    ) -> Result<Self> {
        let refuse = |why: String| Err(Error::new(Status::Unreachable, why));
        let (ours, theirs) = (fixed.pkey.get(), peer.fixed.pkey.get());
        if (ours ^ theirs) & !FULL_MEMBER != 0 || (ours | theirs) & FULL_MEMBER == 0 {
            return refuse(format!(
                "partition key {ours:#x} does not reach the peer's {theirs:#x}; see UCX_IB_PKEY"
            ));
        }
        let closeness = |local: &LocalGid, remote: &Gid| {
            let gid = &local.gid;
            let near = gid.shared_bits(remote) >= local.prefix_len.into();
            if gid.kind != remote.kind {
                None
            } else if gid.is_infiniband() {
                // Another subnet would take a router's LID, which nothing here looks up. Under the
                // site-local prefix, bytes 4 and 5 are a floating LID and no part of the subnet.
                let site = |it: &Gid| {
                    it.bytes
                        .starts_with(&[0xfe, 0xc0, 0, 0])
                        .then(|| [it.bytes[6], it.bytes[7]])
                };
                (near || site(gid).is_some() && site(gid) == site(remote))
                    .then_some(Closeness::Subnet)
            } else if gid.is_link_local() || remote.is_link_local() {
                near.then_some(Closeness::LinkLocal)
            } else if near {
                Some(Closeness::Subnet)
            } else {
                let family = gid.ip().is_ipv4() == remote.ip().is_ipv4();
                (gid.is_roce_v2() && family && routes(local, remote.ip()))
                    .then_some(Closeness::Routed)
            }
        };
        let pairs = gids.iter().flat_map(|local| {
            let rated = move |remote| Some((closeness(local, remote)?, local, *remote));
            peer.gids.iter().filter_map(rated)
        });
        // Every port has link-local GIDs, so they prove nothing about ports that have others too.
        let addressed = gids.iter().any(|local| !local.gid.is_link_local())
            && peer.gids.iter().any(|gid| !gid.is_link_local());
        let best = pairs
            .filter(|(closeness, ..)| *closeness != Closeness::LinkLocal || !addressed)
            .min_by_key(|(closeness, ..)| *closeness);
        let Some((closeness, local, remote)) = best else {
            let list = |gids: Vec<Gid>| {
                let names = gids.iter().map(|gid| gid.ip().to_string());
                names.collect::<Vec<_>>().join(", ")
            };
            return refuse(format!(
                "no route leads from the port's GIDs ({}) to the peer's ({}); see UCX_IB_GID_INDEX",
                list(gids.iter().map(|local| local.gid).collect()),
                list(peer.gids.clone()),
            ));
        };
        let by_lid = remote.is_infiniband() && closeness == Closeness::Subnet;
        Ok(Self {
            local: local.gid,
            local_index: local.index,
            remote,
            lid: peer.fixed.lid.get(),
            global: !by_lid || fixed.global != 0 || peer.fixed.global != 0,
            mtu: fixed.mtu.min(peer.fixed.mtu),
            speed: fixed.speed.get().min(peer.fixed.speed.get()).max(1),
            closeness,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const IB: u32 = sys::GID_TYPE_IB;
    const V1: u32 = sys::GID_TYPE_ROCE_V1;
    const V2: u32 = sys::GID_TYPE_ROCE_V2;

    fn gid(&(text, kind): &(&str, u32)) -> Gid {
        let ip = match text.parse().unwrap() {
            IpAddr::V4(ip) => ip.to_ipv6_mapped(),
            IpAddr::V6(ip) => ip,
        };
        Gid {
            bytes: ip.octets(),
            kind: kind as u8,
        }
    }

    fn address(pkey: u16, gids: &[(&str, u32)]) -> PortAddress {
        let fixed = Fixed {
            lid: 7.into(),
            pkey: pkey.into(),
            speed: 1000.into(),
            mtu: 5,
            global: 0,
        };
        PortAddress {
            fixed,
            gids: gids.iter().map(gid).collect(),
        }
    }

    /// Only 10.2.0.0/16 has a route, and only from the second GID.
    fn choose(ours: &PortAddress, theirs: &PortAddress) -> Result<Path> {
        let local = |(&gid, index): (&Gid, u8)| LocalGid {
            gid,
            index,
            prefix_len: if gid.ip().is_ipv4() { 120 } else { 64 },
            netdev: None,
        };
        let gids: Vec<_> = ours.gids.iter().zip(0..).map(local).collect();
        let routes =
            |from: &LocalGid, to: IpAddr| from.index == 1 && to.to_string().starts_with("10.2.");
        Path::choose((ours.fixed, &gids), theirs, routes)
    }

    #[test]
    fn roce_takes_a_gid_that_leads_to_the_peer() {
        let ours = address(
            0xffff,
            &[
                ("10.0.0.1", V2),
                ("10.1.0.1", V2),
                ("10.0.0.1", V1),
                ("fe80::1", V2),
            ],
        );
        let from = |theirs| {
            choose(&ours, &address(0xffff, theirs)).map(|path| (path.local_index, path.closeness))
        };
        assert_eq!(
            from(&[("10.2.0.9", V2), ("10.0.0.9", V2)]),
            Ok((0, Closeness::Subnet))
        );
        assert_eq!(from(&[("10.1.0.9", V2)]), Ok((1, Closeness::Subnet)));
        assert_eq!(from(&[("10.0.0.9", V1)]), Ok((2, Closeness::Subnet)));
        assert_eq!(
            from(&[("10.2.0.9", V2), ("fe80::9", V2)]),
            Ok((1, Closeness::Routed))
        );
        assert_eq!(from(&[("fe80::9", V2)]), Ok((3, Closeness::LinkLocal)));
        for apart in [
            &[("10.3.0.9", V2), ("fe80::9", V2)][..],
            &[("10.2.0.9", V1)],
            &[("fe80::9", IB)],
        ] {
            assert!(from(apart).unwrap_err().to_string().contains("10.0.0.1"));
        }
    }

    #[test]
    fn infiniband_reaches_only_its_own_subnet() {
        let global = |ours, theirs| {
            choose(
                &address(0xffff, &[(ours, IB)]),
                &address(0xffff, &[(theirs, IB)]),
            )
            .map(|path| path.global)
            .ok()
        };
        assert_eq!(global("fe80::1", "fe80::2"), Some(false));
        assert_eq!(global("fec0:0:7:1::1", "fec0:0:8:1::2"), Some(false));
        assert_eq!(global("fec0:0:0:1::1", "fec0:0:0:2::2"), None);
        assert_eq!(global("fe80::1", "fec0:0:0:2::2"), None);
    }

    #[test]
    fn one_end_must_be_a_full_member_of_the_same_partition() {
        let gids = [("fe80::1", IB)];
        let reaches = |ours, theirs| choose(&address(ours, &gids), &address(theirs, &gids)).is_ok();
        assert!(reaches(0x8002, 0x8002) && reaches(0x8002, 2) && reaches(2, 0x8002));
        assert!(!reaches(2, 2) && !reaches(0x8002, 0x8003));
    }

    #[test]
    fn an_address_survives_packing_and_no_part_of_it_passes() {
        let address = address(0xffff, &[("10.0.0.1", V2); MAX_GIDS]);
        let mut bytes = Vec::new();
        address.pack(&mut bytes);
        assert_eq!(bytes.len(), 111);
        assert_eq!(PortAddress::unpack(&bytes), Ok((address, &[][..])));
        assert!((0..bytes.len()).all(|len| PortAddress::unpack(&bytes[..len]).is_err()));
    }
}
