//! `UCX_NET_DEVICES`, which names the devices of every network transport.

use ucs::config::AllowList;

ucs::config_table! {
    /// Network devices
    pub struct DevicesConfig {
        prefix: "",
        /// The network devices to use, such as `eth0,mlx5_0:1`, `eth[0-3]` or `^docker0`.
        NET_DEVICES => net_devices: AllowList = "all",
    }
}

/// Whether the list allows this port of a device. Without a port, those in the list are ignored.
pub fn allows(list: &AllowList, name: &str, port: Option<u8>) -> bool {
    let selects = |patterns: &[String]| patterns.iter().any(|it| matches(it, name, port));
    match list {
        AllowList::All => true,
        AllowList::Only(patterns) => selects(patterns),
        AllowList::Except(patterns) => !selects(patterns),
    }
}

/// Whether a device fits `eth0`, `mlx5_0:1` or `eth[0-3]`, in any case.
pub fn matches(pattern: &str, name: &str, port: Option<u8>) -> bool {
    let (pattern, name) = (pattern.to_lowercase(), name.to_lowercase());
    let fits = |pattern: &str| pattern == name || in_range(pattern, &name) == Some(true);
    let same_port = |number: &str| port.is_none_or(|port| number.trim().parse() == Ok(port));
    fits(&pattern)
        || (pattern.rsplit_once(':'))
            .is_some_and(|(device, number)| fits(device) && same_port(number))
}

fn in_range(pattern: &str, name: &str) -> Option<bool> {
    let (prefix, rest) = pattern.split_once('[')?;
    let (range, suffix) = rest.split_once(']')?;
    let (first, last) = range.split_once('-')?;
    let number: u32 = name
        .strip_prefix(prefix)?
        .strip_suffix(suffix)?
        .parse()
        .ok()?;
    Some((first.parse().ok()?..=last.parse().ok()?).contains(&number))
}

#[cfg(test)]
mod tests {
    use super::matches;

    #[test]
    fn names_take_ports_ranges_and_any_case() {
        for pattern in ["eth2", "ETH2", "eth2:1", "eth[0-3]", "eth[2-2]:1"] {
            assert!(matches(pattern, "eth2", None), "{pattern}");
            assert!(matches(pattern, "eth2", Some(1)), "{pattern}");
        }
        for pattern in ["eth", "eth22", "eth[3-9]", "eth[0-3]x", "eth[", "eth[a-b]"] {
            assert!(!matches(pattern, "eth2", None), "{pattern}");
        }
        assert!(!matches("mlx4_0:1", "mlx4_0", Some(2)));
    }
}
