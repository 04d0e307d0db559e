//! Where a device or a thread sits in the machine, and how far apart two of them are.

use std::fs;
use std::path::{Path, PathBuf};

/// What lies between two places, the nearest first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Distance {
    /// PCI switches only.
    Switch,
    /// The processor's PCI root, or nothing that is known.
    Node,
    /// The link between two NUMA nodes.
    Remote,
}

impl Distance {
    /// The seconds that it adds to an operation.
    pub fn latency(self) -> f64 {
        match self {
            Self::Switch => 0.0,
            Self::Node => 100e-9,
            Self::Remote => 400e-9,
        }
    }

    /// The share of a device's bandwidth that is left.
    pub fn efficiency(self) -> f64 {
        match self {
            Self::Switch | Self::Node => 1.0,
            Self::Remote => 0.7,
        }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Place {
    node: Option<u32>,
    /// The device's directory under `/sys/devices`, which names every bridge above it.
    pci: Option<PathBuf>,
}

impl Place {
    /// `directory` is, or links to, a device's directory in sysfs.
    pub fn of_device(directory: &Path) -> Self {
        let node = fs::read_to_string(directory.join("numa_node"));
        Self {
            node: node.ok().and_then(|text| text.trim().parse().ok()),
            pci: fs::canonicalize(directory).ok(),
        }
    }

    /// The node that the calling thread is bound to, whose memory it gets by default.
    pub fn of_thread() -> Self {
        let allowed = rustix::thread::sched_getaffinity(None).unwrap_or_default();
        let mut cpus = (0..rustix::thread::CpuSet::MAX_CPU).filter(|&cpu| allowed.is_set(cpu));
        let node = cpus.next().and_then(|first| {
            let entries = fs::read_dir(format!("/sys/devices/system/cpu/cpu{first}")).ok()?;
            let number = |entry: fs::DirEntry| -> Option<u32> {
                entry
                    .file_name()
                    .to_str()?
                    .strip_prefix("node")?
                    .parse()
                    .ok()
            };
            entries.flatten().find_map(number)
        });
        let holds =
            |node: u32, cpu| fs::exists(format!("/sys/devices/system/node/node{node}/cpu{cpu}"));
        let node = node.filter(|&node| cpus.all(|cpu| holds(node, cpu).unwrap_or(false)));
        Self { node, pci: None }
    }

    pub fn distance(&self, other: &Self) -> Distance {
        if let (Some(ours), Some(theirs)) = (&self.pci, &other.pci) {
            let shared = ours.iter().zip(theirs).take_while(|(a, b)| a == b);
            let mut bridges =
                shared.skip_while(|(part, _)| !part.as_encoded_bytes().starts_with(b"pci"));
            // The root complex, and one of its ports.
            if bridges.nth(1).is_some() {
                return Distance::Switch;
            }
        }
        match (self.node, other.node) {
            (Some(ours), Some(theirs)) if ours != theirs => Distance::Remote,
            _ => Distance::Node,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn distance_follows_bridges_then_nodes() {
        let place = |node, path: &str| Place {
            node: Some(node),
            pci: Some(Path::new("/sys/devices").join(path)),
        };
        let card = place(
            0,
            "pci0000:10/0000:10:01.0/0000:11:00.0/0000:12:00.0/0000:13:00.0",
        );
        for (other, distance) in [
            (
                place(
                    0,
                    "pci0000:10/0000:10:01.0/0000:11:00.0/0000:12:01.0/0000:14:00.0",
                ),
                Distance::Switch,
            ),
            (
                place(0, "pci0000:10/0000:10:02.0/0000:15:00.0"),
                Distance::Node,
            ),
            (
                place(0, "pci0000:20/0000:20:01.0/0000:21:00.0"),
                Distance::Node,
            ),
            (
                place(1, "pci0000:90/0000:90:01.0/0000:91:00.0"),
                Distance::Remote,
            ),
            (
                Place {
                    node: Some(1),
                    pci: None,
                },
                Distance::Remote,
            ),
            (Place::default(), Distance::Node),
        ] {
            assert_eq!(card.distance(&other), distance, "{other:?}");
            assert_eq!(other.distance(&card), distance, "{other:?}");
        }
    }
}
