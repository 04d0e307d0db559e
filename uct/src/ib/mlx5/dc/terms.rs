//! Makes targets and initiators, and says which ports and peers they suit.
//!
//! Both kinds are made before any peer is known, so they have the port's own packet size and its
//! first GID.

use std::sync::Arc;

use ucs::{Error, Result, Status};

use super::pool::{DEPTH, MAX_INITIATORS, Pool};
use crate::ib::mlx5::card::{Card, DirectQp, Kind, Options};
use crate::ib::mlx5::config::DcMlx5Config;
use crate::ib::mlx5::poller::Poller;
use crate::ib::mlx5::rings::SendRing;
use crate::ib::path::{Path, PortAddress};
use crate::ib::port::Port;
use crate::ib::queue::{Peer, Remote, Shape};
use crate::ib::sys;

/// The part numbers of Connect-IB and ConnectX-4, whose dc does not reach that of later cards.
const FIRST_GENERATION: std::ops::RangeInclusive<u32> = 4113..=4118;

#[derive(Clone)]
pub struct Terms {
    pub options: Options,
    config: DcMlx5Config,
}

impl Terms {
    pub fn new(options: Options, config: DcMlx5Config) -> Self {
        Self { options, config }
    }

    pub fn initiators(&self) -> usize {
        self.config.initiators.get().clamp(1, MAX_INITIATORS)
    }

    pub fn pool(&self) -> Pool {
        Pool::new(self.initiators(), self.config.quota.get().max(1))
    }

    /// Only making them tells whether a card, or a virtual function of one, has dynamic connections.
    pub fn check(&self, port: &Arc<Port>) -> Result<()> {
        if FIRST_GENERATION.contains(&port.device.limits.vendor_part_id) {
            let message = format!(
                "{} has only the first version of dc; use rc_mlx5",
                port.name
            );
            return Err(Error::new(Status::Unsupported, message));
        }
        let least = Shape {
            receives: 1,
            completions: 1,
            ..self.config.rc.shape()
        };
        let card = Poller::open(port, least, &self.options)?.card;
        let made = self.target(&card).and_then(|_| self.initiator(&card));
        made.map(drop).map_err(|why| {
            let message = format!(
                "{} offers no dynamic connections ({why}); use rc_mlx5",
                port.name
            );
            Error::new(Status::Unsupported, message)
        })
    }

    /// The attributes of a connection from the port to itself.
    fn attributes(&self, direct: &DirectQp, port: &Port) -> Result<sys::QpAttr> {
        let mut own = port.address();
        own.gids.truncate(1);
        Ok(direct.qp.attributes(&Peer {
            path: port.path_back(own.gids[0], &own)?,
            reads: self.config.rc.reads(&port.device.limits),
            timers: self.config.rc.timers(),
            beacon: Remote::default(),
            number: 0,
            send_psn: 0,
            receive_psn: 0,
        }))
    }

    /// A target that is ready to receive. Only then does it have a number.
    pub fn target(&self, card: &Card) -> Result<DirectQp> {
        let direct = card.queue_pair(Kind::Target, 0)?;
        let attr = self.attributes(&direct, &card.port)?;
        let init = sys::QP_PKEY_INDEX | sys::QP_PORT | sys::QP_ACCESS_FLAGS;
        direct.qp.modify(sys::QPS_INIT, attr, init)?;
        let receiving = sys::QP_AV | sys::QP_PATH_MTU | sys::QP_MIN_RNR_TIMER;
        direct.qp.modify(sys::QPS_RTR, attr, receiving)?;
        Ok(direct)
    }

    /// An initiator that is ready to send.
    pub fn initiator(&self, card: &Card) -> Result<(SendRing, DirectQp)> {
        let (ring, direct) = card.sender(Kind::Initiator, DEPTH)?;
        let (attr, qp) = (self.attributes(&direct, &card.port)?, &direct.qp);
        qp.modify(sys::QPS_INIT, attr, sys::QP_PKEY_INDEX | sys::QP_PORT)?;
        qp.modify(sys::QPS_RTR, attr, sys::QP_AV | sys::QP_PATH_MTU)?;
        qp.start_sending(attr)?;
        Ok((ring, direct))
    }
}

/// Whether the port's initiators and the peer's target understand each other.
pub fn check_path(port: &Port, peer: &PortAddress, path: &Path) -> Result<()> {
    let why = if port.fixed.mtu != peer.fixed.mtu {
        "the same packet size at both ends; set UCX_IB_PATH_MTU"
    } else if path.local != port.gids[0].gid || path.remote != peer.gids[0] {
        "a route between the two ports' first GIDs; set UCX_IB_GID_INDEX"
    } else {
        return Ok(());
    };
    Err(Error::new(
        Status::Unreachable,
        format!("{}: dynamic connections need {why}", port.name),
    ))
}
