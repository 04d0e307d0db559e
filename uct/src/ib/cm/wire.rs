//! SIDR requests as a station's wire.

use std::net::{IpAddr, Ipv6Addr, SocketAddr};
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;

use parking_lot::Mutex;
use ucs::{Error, Result, Status, slab::Key};
use zerocopy::little_endian::U16;
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use super::Domain;
use super::config::AsyncMode;
use super::exchange::{Exchange, MTU, Route};
use super::ids::Channel;
use crate::ib::background::{Background, Bell};
use crate::ib::reliable::{Arrival, Desk, Place, Post, Wire, finite};
use crate::{Cost, Interest, Registrar, Rest};

/// Estimates: a datagram takes some ten system calls, and passes through the kernel at both ends.
const COST: Cost = Cost {
    overhead: 50e-6,
    latency: 500e-6,
    bandwidth: 2e6,
};
const MAX_ARRIVALS: usize = 64;

/// A socket address, with IPv4 mapped to IPv6.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
struct Packed([u8; 16], U16);

impl From<SocketAddr> for Packed {
    fn from(address: SocketAddr) -> Self {
        let ip = match address.ip() {
            IpAddr::V4(ip) => ip.to_ipv6_mapped(),
            IpAddr::V6(ip) => ip,
        };
        Self(ip.octets(), address.port().into())
    }
}

impl From<Packed> for SocketAddr {
    fn from(Packed(ip, port): Packed) -> Self {
        Self::new(Ipv6Addr::from(ip).to_canonical(), port.get())
    }
}

/// A [`Place`] is a station's socket address, and then that of its peer.
fn place(station: SocketAddr, peer: SocketAddr) -> Place {
    let (mut place, both) = ([0; _], [station, peer].map(Packed::from));
    place[..size_of_val(&both)].copy_from_slice(both.as_bytes());
    place
}

/// Who takes the channel's events.
enum Server {
    Worker(Arc<Channel>),
    /// It rings when there are arrivals.
    Thread(
        Arc<Bell>,
        #[expect(dead_code, reason = "dropping it ends the thread")] Background,
    ),
}

impl AsFd for Server {
    fn as_fd(&self) -> BorrowedFd<'_> {
        match self {
            Self::Worker(channel) => channel.as_fd(),
            Self::Thread(bell, _) => bell.as_fd(),
        }
    }
}

pub struct CmWire {
    server: Server,
    exchange: Arc<Mutex<Exchange>>,
    domain: Arc<Domain>,
    /// Where the station receives: at each of the domain's addresses.
    own: Vec<SocketAddr>,
    /// Whether the inbox may hold something.
    has_mail: bool,
    registrar: Registrar,
}

impl CmWire {
    pub fn open(domain: Arc<Domain>, station: u64, registrar: &Registrar) -> Result<Self> {
        let (config, channel) = (&domain.config, Channel::new(&domain.calls)?);
        let mut exchange = Exchange::new(
            &channel,
            station,
            config.max_op.get(),
            finite(config.timeout),
        );
        let listen = |ip| Ok(exchange.listen(SocketAddr::new(ip, 0), None)?.1);
        let own = domain.addresses.ips().map(listen).collect::<Result<_>>()?;
        let exchange = Arc::new(Mutex::new(exchange));
        let server = match config.async_mode {
            AsyncMode::Poll => Server::Worker(channel),
            AsyncMode::Thread => {
                let bell = Arc::new(Bell::new()?);
                let (exchange, ringer) = (Arc::clone(&exchange), Arc::clone(&bell));
                let thread = Background::spawn("ferrux-cm", move |sleeper| {
                    while sleeper.sleep([channel.as_fd()], None) {
                        let mut exchange = exchange.lock();
                        exchange.serve();
                        if !exchange.inbox.is_empty() {
                            ringer.ring();
                        }
                    }
                })?;
                Server::Thread(bell, thread)
            }
        };
        registrar.add(&server, 0, Interest::Read)?;
        Ok(Self {
            server,
            exchange,
            domain,
            own,
            has_mail: false,
            registrar: registrar.clone(),
        })
    }

    /// The station's address on a route, which may have been made by another station.
    fn own_on(&self, route: Route) -> SocketAddr {
        let own = self.own.iter().copied();
        let fit = |own: &SocketAddr| {
            (
                own.ip() != route.local,
                own.is_ipv4() != route.remote.is_ipv4(),
            )
        };
        own.min_by_key(fit).expect("a domain has an address")
    }

    /// The way to `remote`: from `local` if that is one of ours.
    fn route_to(&self, remote: SocketAddr, local: Option<IpAddr>) -> Result<Route> {
        let given = local.filter(|&ip| self.own.iter().any(|own| own.ip() == ip));
        let local = given.map_or_else(
            || Ok::<_, Error>(self.domain.addresses.pair(&[remote])?.0),
            Ok,
        )?;
        Ok(Route { local, remote })
    }
}

impl Post for CmWire {
    type Route = Route;

    fn route(&mut self, place: &Place) -> Result<Route> {
        let (both, _) = <[Packed; 2]>::read_from_prefix(place).expect("both fit a place");
        let [remote, local] = both.map(SocketAddr::from);
        self.route_to(remote, Some(local.ip()))
    }

    fn return_place(&self, route: Route) -> Place {
        place(self.own_on(route), route.remote)
    }

    fn mtu(&self, _: Route) -> usize {
        MTU
    }

    fn send(&mut self, route: Route, desk: Desk, link: u64, parts: [&[u8]; 3]) -> bool {
        // There is no sentinel: the reply to each request says whether the station exists.
        desk == Desk::Sentinel
            || self
                .exchange
                .lock()
                .send(self.own_on(route).ip(), route, link, parts)
    }

    fn sockets(&self, route: Route) -> Option<(SocketAddr, SocketAddr)> {
        Some((self.own_on(route), route.remote))
    }
}

impl Wire for CmWire {
    const SOCKETS: bool = true;

    fn cost(&self) -> Cost {
        COST
    }

    fn address(&self) -> Vec<u8> {
        let own: Vec<Packed> = self.own.iter().map(|&own| own.into()).collect();
        own.as_bytes().to_vec()
    }

    fn locate(&self, address: &[u8]) -> Result<(Place, Cost)> {
        let packed = <[Packed]>::ref_from_bytes(address).map_err(|_| Status::InvalidAddress)?;
        let theirs: Vec<SocketAddr> = packed.iter().map(|&it| it.into()).collect();
        let (local, remote) = self.domain.addresses.pair(&theirs)?;
        Ok((place(remote, SocketAddr::new(local, 0)), COST))
    }

    fn receive(&mut self, mut report: impl FnMut(Arrival<'_, Route>)) -> Result<usize, Status> {
        for count in 0..MAX_ARRIVALS {
            let letter = self
                .has_mail
                .then(|| self.exchange.lock().inbox.pop_front());
            let Some(letter) = letter.flatten() else {
                self.has_mail = false;
                return Ok(count);
            };
            report(letter.arrival());
        }
        Ok(MAX_ARRIVALS)
    }

    fn ready(&mut self) {
        match &self.server {
            Server::Worker(_) => self.exchange.lock().serve(),
            Server::Thread(bell, _) => bell.silence(),
        }
        self.has_mail = true;
    }

    fn arm(&mut self) -> Rest {
        if self.has_mail {
            Rest::Busy
        } else {
            Rest::Idle
        }
    }

    fn is_flushed(&mut self) -> bool {
        self.exchange.lock().is_flushed()
    }

    fn listen(&mut self, address: SocketAddr, token: u64) -> Result<(Key, SocketAddr)> {
        // The kernel would take this for every address, and open the listener to the fabric.
        if address.ip().to_canonical().is_loopback() {
            let message = format!("rdma_cm cannot listen on {address}; use an RDMA port's address");
            return Err(Error::new(Status::InvalidAddress, message));
        }
        self.exchange.lock().listen(address, Some(token))
    }

    fn unlisten(&mut self, listener: Key) -> Option<u64> {
        self.exchange.lock().unlisten(listener)
    }

    fn dial(&mut self, to: SocketAddr, local: Option<SocketAddr>) -> Result<Route> {
        let local = local
            .map(|it| it.ip().to_canonical())
            .filter(|ip| !ip.is_unspecified());
        let route = self.route_to(Packed::from(to).into(), local)?;
        if let Some(local) = local.filter(|&ip| ip != route.local) {
            let message = format!("{local} is not the address of an RDMA port that is in use");
            return Err(Error::new(Status::InvalidAddress, message));
        }
        Ok(route)
    }
}

impl Drop for CmWire {
    fn drop(&mut self) {
        self.registrar.remove(&self.server);
    }
}
