//! The active ports that the settings allow, with their partitions, GIDs and costs.

// Queries ports through libibverbs.
#![allow(unsafe_code)]

use std::fs;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::AsRawFd;
use std::sync::Arc;

use if_addrs::{IfAddr, Interface};
use rustix::net::{AddressFamily, SocketFlags, SocketType};
use ucs::config::{AllowList, Settings, Ternary};
use ucs::{Error, Result, Status};

use super::config::IbConfig;
use super::device::Device;
use super::path::{Closeness, Fixed, Gid, LocalGid, MAX_GIDS, Path, PortAddress};
use super::place::{Distance, Place};
use super::sys::{self, Verbs};
use crate::Cost;
use crate::net_devices::{self, DevicesConfig};

const DEFAULT_LIBRARY: &str = "libibverbs.so.1";
/// DSCP 26 with ECN, which lossless RoCE fabrics are commonly set up for.
const ROCE_V2_TRAFFIC_CLASS: u8 = 106;
/// The bytes of headers and checksums in a packet.
const PACKET_OVERHEAD: f64 = 70.0;

pub struct Port {
    pub device: Arc<Device>,
    pub number: u8,
    /// Such as `mlx5_0:1`.
    pub name: String,
    pub config: IbConfig,
    pub attr: sys::PortAttr,
    pub pkey_index: u16,
    /// The most useful first.
    pub gids: Vec<LocalGid>,
    /// From the thread that opened it.
    pub distance: Distance,
    pub fixed: Fixed,
}

fn missing(why: impl Into<String>) -> Error {
    Error::new(Status::NoDevice, why)
}

impl Port {
    /// Every active port that `UCX_NET_DEVICES` allows, the nearest first, or why there is none.
    pub fn open_all(settings: &Settings, config: &IbConfig) -> Result<Vec<Arc<Self>>> {
        // Loading the library and its providers takes milliseconds; this takes microseconds.
        let mut entries = fs::read_dir("/sys/class/infiniband").into_iter().flatten();
        if config.verbs_library == DEFAULT_LIBRARY && entries.next().is_none() {
            return Err(missing("this host has no RDMA device"));
        }
        let wanted = settings.read::<DevicesConfig>()?.net_devices;
        let verbs = Arc::new(Verbs::load(&config.verbs_library, "UCX_IB_VERBS_LIBRARY")?);
        let may_have_ports = |name: &str| {
            !matches!(wanted, AllowList::Only(_)) || net_devices::allows(&wanted, name, None)
        };
        let (mut ports, mut refusals) = (Vec::new(), Vec::new());
        let here = Place::of_thread();
        for device in Device::open_all(&verbs, may_have_ports) {
            let Ok(device) = device.map_err(|why| refusals.push(why)) else {
                continue;
            };
            let allowed = |&number: &u8| net_devices::allows(&wanted, &device.name, Some(number));
            for number in (1..=device.limits.phys_port_cnt).filter(allowed) {
                match Self::open(&device, number, config, &here) {
                    Ok(port) => ports.push(Arc::new(port)),
                    Err(why) => refusals.push(why),
                }
            }
        }
        let refusals: Vec<String> = refusals.iter().map(Error::to_string).collect();
        if ports.is_empty() {
            return Err(missing(match refusals.is_empty() {
                true => "no RDMA port is present and allowed by UCX_NET_DEVICES".into(),
                false => refusals.join("; "),
            }));
        }
        refusals.iter().for_each(|why| ucs::info!("{why}"));
        ports.sort_by(|a, b| (a.distance, &a.name).cmp(&(b.distance, &b.name)));
        Ok(ports)
    }

    /// Whether a name in `UCX_NET_DEVICES` is that of an RDMA device, even one that is down.
    pub fn is_named(settings: &Settings, pattern: &str) -> bool {
        let fits = |name: &str| net_devices::matches(pattern, name, None);
        let mut entries = fs::read_dir("/sys/class/infiniband")
            .into_iter()
            .flatten()
            .flatten();
        // Another library may have devices that the kernel does not.
        let elsewhere = || {
            let library = settings.read::<IbConfig>().ok()?.verbs_library;
            (library != DEFAULT_LIBRARY).then(|| Verbs::load(&library, "").ok())?
        };
        entries.any(|entry| fits(&entry.file_name().to_string_lossy()))
            || elsewhere().is_some_and(|verbs| !Device::open_all(&Arc::new(verbs), fits).is_empty())
    }

    /// The same as `open_all`, but only the ports that `suits` a transport.
    pub fn open_suitable(
        settings: &Settings,
        config: &IbConfig,
        suits: impl Fn(&Arc<Self>) -> Result<()>,
    ) -> Result<Vec<Arc<Self>>> {
        let mut ports = Self::open_all(settings, config)?;
        let mut refusal = Ok(());
        ports.retain(|port| suits(port).map_err(|why| refusal = Err(why)).is_ok());
        if ports.is_empty() {
            refusal?;
        }
        Ok(ports)
    }

    fn open(device: &Arc<Device>, number: u8, config: &IbConfig, here: &Place) -> Result<Self> {
        let name = format!("{}:{number}", device.name);
        let mut attr = sys::PortAttr::default();
        // SAFETY: the device is open.
        if unsafe { (device.verbs.query_port)(device.context(), number, &mut attr) } != 0 {
            return Err(device.last_error("query a port"));
        }
        if attr.state != sys::PORT_ACTIVE {
            return Err(missing(format!("{name} is not active")));
        }
        let table = Table {
            device,
            number,
            attr: &attr,
        };
        let (pkey_index, pkey) = table
            .pkey(config)
            .ok_or_else(|| missing(format!("{name} is not in the partition; see UCX_IB_PKEY")))?;
        let gids = table.gids(config);
        if gids.is_empty() {
            return Err(missing(format!(
                "{name} has no GID to use; give its network device an address, or see UCX_IB_GID_INDEX"
            )));
        }
        let mtu = attr.active_mtu.clamp(sys::MTU_256, sys::MTU_4096) as u8;
        let fixed = Fixed {
            lid: attr.lid.into(),
            pkey: pkey.into(),
            speed: speed(&attr).into(),
            mtu: mtu.min(config.path_mtu.code().unwrap_or(mtu)),
            global: (config.is_global || attr.flags & sys::QPF_GRH_REQUIRED != 0).into(),
        };
        Ok(Self {
            distance: match config.prefer_nearest {
                true => device.place.distance(here),
                false => Distance::Node,
            },
            device: Arc::clone(device),
            config: config.clone(),
            number,
            name,
            attr,
            pkey_index,
            gids,
            fixed,
        })
    }

    pub fn address(&self) -> PortAddress {
        let gids = self.gids.iter().map(|local| local.gid).collect();
        PortAddress {
            fixed: self.fixed,
            gids,
        }
    }

    /// The longest payload of a packet.
    pub fn mtu_bytes(&self) -> usize {
        128 << self.fixed.mtu
    }

    /// The best way to a port, or why there is none.
    pub fn path_to(&self, peer: &PortAddress) -> Result<Path> {
        Path::choose((self.fixed, &self.gids), peer, routes)
            .map_err(|why| Error::new(why.status(), format!("{}: {why}", self.name)))
    }

    /// The way back for a peer that chose to send to `local`, from the one GID in its address.
    pub fn path_back(&self, local: Gid, peer: &PortAddress) -> Result<Path> {
        let ours = self.gids.iter().find(|it| it.gid == local);
        let ours = std::slice::from_ref(ours.ok_or(Status::InvalidAddress)?);
        Path::choose((self.fixed, ours), peer, |_, _| true)
    }

    /// The address vector of a path.
    pub fn vector(&self, path: &Path) -> sys::AhAttr {
        let usual_class = if path.local.is_roce_v2() {
            ROCE_V2_TRAFFIC_CLASS
        } else {
            0
        };
        let config = &self.config;
        sys::AhAttr {
            dgid: zerocopy::transmute!(path.remote.bytes),
            sgid_index: path.local_index,
            hop_limit: config.hop_limit.byte(),
            traffic_class: config
                .traffic_class
                .value()
                .map_or(usual_class, |it| it.byte()),
            dlid: path.lid,
            sl: config.sl.value().map_or(0, |it| it.byte()),
            is_global: path.global.into(),
            port_num: self.number,
            ..Default::default()
        }
    }

    /// The cost of a message whose posting takes `overhead` seconds: over a path or, without one,
    /// to a port like this. The latencies are typical of cards, not measured.
    pub fn cost(&self, path: Option<&Path>, overhead: f64) -> Cost {
        let (speed, mtu) = path.map_or((self.fixed.speed.get(), self.mtu_bytes()), |path| {
            (path.speed, path.mtu_bytes())
        });
        let wire = match path.map(|path| path.closeness) {
            None | Some(Closeness::Subnet) => 1e-6,
            Some(Closeness::Routed) => 1.5e-6,
            Some(Closeness::LinkLocal) => 2e-6,
        };
        let payload_share = mtu as f64 / (mtu as f64 + PACKET_OVERHEAD);
        Cost {
            overhead,
            latency: wire + self.distance.latency(),
            bandwidth: f64::from(speed) * 100e6 / 8.0 * payload_share * self.distance.efficiency(),
        }
    }

    /// The access flag that lets the device reorder its accesses, or 0.
    pub fn ordering(&self) -> u32 {
        let relaxed = match self.config.relaxed_ordering {
            Ternary::Try => *crate::processor::IS_AMD,
            choice => choice == Ternary::Yes,
        };
        if relaxed {
            sys::ACCESS_RELAXED_ORDERING
        } else {
            0
        }
    }
}

/// The data rate in units of 100 Mb/s.
fn speed(attr: &sys::PortAttr) -> u16 {
    let lanes = match attr.active_width {
        2 => 4,
        4 => 8,
        8 => 12,
        16 => 2,
        _ => 1,
    };
    let each = match attr.active_speed {
        1 => 20,
        2 => 40,
        4 => 80,
        8 => 100,
        16 => 136,
        32 => 250,
        64 => 500,
        // NDR, and the faster rates, which this field cannot hold.
        _ => 1000,
    };
    lanes * each
}

/// Whether the kernel has a route from the GID's device. Connecting a UDP socket sends nothing.
fn routes(from: &LocalGid, to: IpAddr) -> bool {
    let family = if to.is_ipv4() {
        AddressFamily::INET
    } else {
        AddressFamily::INET6
    };
    let look_up = || {
        let socket =
            rustix::net::socket_with(family, SocketType::DGRAM, SocketFlags::CLOEXEC, None)?;
        rustix::net::bind(&socket, &SocketAddr::new(from.gid.ip(), 0))?;
        if let Some(name) = &from.netdev {
            let (fd, value, len) = (socket.as_raw_fd(), name.as_ptr().cast(), name.len() as _);
            // SAFETY: the value is `len` bytes long. Without the right to bind, any route counts.
            unsafe { libc::setsockopt(fd, libc::SOL_SOCKET, libc::SO_BINDTODEVICE, value, len) };
        }
        rustix::net::connect(&socket, &SocketAddr::new(to, 4791))
    };
    look_up().is_ok()
}

/// A port's tables of partition keys and GIDs.
struct Table<'a> {
    device: &'a Device,
    number: u8,
    attr: &'a sys::PortAttr,
}

impl Table<'_> {
    /// The index and value of the partition key to use: a full membership before a limited one.
    fn pkey(&self, config: &IbConfig) -> Option<(u16, u16)> {
        let entry = |index: u16| {
            let (device, mut key) = (self.device, 0);
            // SAFETY: the device is open.
            let code = unsafe {
                (device.verbs.query_pkey)(device.context(), self.number, index.into(), &mut key)
            };
            (code == 0).then_some((index, u16::from_be(key)))
        };
        let wanted = config.pkey.value().map(|key| key.0 & 0x7fff);
        let fits = |&(_, key): &(u16, u16)| {
            key & 0x7fff != 0 && wanted.is_none_or(|it| it == key & 0x7fff)
        };
        let entries = || (0..self.attr.pkey_tbl_len).filter_map(entry).filter(fits);
        entries()
            .find(|(_, key)| key & 0x8000 != 0)
            .or_else(|| entries().next())
    }

    fn gids(&self, config: &IbConfig) -> Vec<LocalGid> {
        let roce = self.attr.link_layer == sys::LINK_LAYER_ETHERNET;
        let indices = match config.gid_index.value() {
            Some(index) => index.byte()..=index.byte(),
            None if roce => 0..=(self.attr.gid_tbl_len - 1).clamp(0, 255) as u8,
            None => 0..=0,
        };
        let interfaces = roce
            .then(if_addrs::get_if_addrs)
            .and_then(Result::ok)
            .unwrap_or_default();
        let mut gids: Vec<_> = indices
            .filter_map(|index| self.gid(index, roce, &interfaces))
            .collect();
        gids.sort_by_key(|LocalGid { gid, .. }| {
            (gid.is_link_local(), !gid.is_roce_v2(), gid.ip().is_ipv6())
        });
        gids.truncate(MAX_GIDS);
        gids
    }

    fn gid(&self, index: u8, roce: bool, interfaces: &[Interface]) -> Option<LocalGid> {
        let (device, mut entry) = (self.device, sys::GidEntry::default());
        let (context, port, size) = (device.context(), self.number, size_of_val(&entry));
        let attribute = |name| {
            let path = device
                .directory
                .join(format!("ports/{port}/gid_attrs/{name}/{index}"));
            fs::read_to_string(path)
                .ok()
                .map(|text| text.trim().to_owned())
        };
        // SAFETY: the device is open, and `size` is that of the entry.
        let code = unsafe {
            match device.verbs.query_gid_ex {
                Some(query) => query(context, port.into(), index.into(), &mut entry, 0, size),
                None => (device.verbs.query_gid)(context, port, index.into(), &mut entry.gid),
            }
        };
        if code != 0 || entry.gid == [0; 2] {
            return None;
        }
        let kind = match device.verbs.query_gid_ex {
            _ if !roce => sys::GID_TYPE_IB,
            Some(_) => entry.gid_type,
            None if attribute("types").as_deref() == Some("RoCE v2") => sys::GID_TYPE_ROCE_V2,
            None => sys::GID_TYPE_ROCE_V1,
        };
        let gid = Gid {
            bytes: zerocopy::transmute!(entry.gid),
            kind: kind as u8,
        };
        let interface = interfaces.iter().find(|it| it.ip() == gid.ip());
        let prefix_len = match interface.map(|it| &it.addr) {
            Some(IfAddr::V4(v4)) => 96 + v4.prefixlen,
            Some(IfAddr::V6(v6)) => v6.prefixlen,
            None if gid.ip().is_ipv4() => 128,
            None => 64,
        };
        let netdev = roce.then(|| attribute("ndevs")).flatten();
        Some(LocalGid {
            gid,
            index,
            prefix_len,
            netdev,
        })
    }
}
