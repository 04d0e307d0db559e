//! The settings that every transport on verbs inherits.

use ucs::config::{Auto, Count, Ternary, Value};

/// A whole number up to `MAX`, in decimal or hexadecimal.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct UpTo<const MAX: u16>(pub u16);

impl<const MAX: u16> UpTo<MAX> {
    pub fn byte(self) -> u8 {
        const { assert!(MAX <= 255) };
        self.0 as u8
    }
}

impl<const MAX: u16> Value for UpTo<MAX> {
    fn parse(text: &str) -> Option<Self> {
        let text = text.trim().to_ascii_lowercase();
        let number = match text.strip_prefix("0x") {
            Some(digits) => u16::from_str_radix(digits, 16),
            None => text.parse(),
        };
        number.ok().filter(|&number| number <= MAX).map(Self)
    }

    fn grammar() -> String {
        format!("<whole number up to {MAX}>")
    }
}

ucs::config_enum! {
    /// The longest payload of a packet.
    pub enum Mtu {
        /// The smaller of the two ports' own.
        Default = "default" | "auto",
        /// 256 bytes.
        B256 = "256",
        /// 512 bytes.
        B512 = "512",
        /// 1024 bytes.
        B1024 = "1024" | "1k",
        /// 2048 bytes.
        B2048 = "2048" | "2k",
        /// 4096 bytes.
        B4096 = "4096" | "4k",
    }
}

impl Mtu {
    /// Its `enum ibv_mtu`, if it is a size.
    pub fn code(self) -> Option<u8> {
        (self != Self::Default).then_some(self as u8)
    }
}

ucs::config_table! {
    /// InfiniBand and RoCE
    pub struct IbConfig {
        prefix: "IB_",
        /// The name or path of libibverbs.
        VERBS_LIBRARY => verbs_library: String = "libibverbs.so.1",
        /// The entry of a port's GID table to send from. With `auto`, RoCE uses one that has a
        /// route to the peer, and InfiniBand the first.
        GID_INDEX => gid_index: Auto<UpTo<255>> = "auto",
        /// Whether InfiniBand packets carry a routing header even within one subnet.
        IS_GLOBAL => is_global: bool = "n",
        /// The partition. With `auto`, the first that the port is a full member of.
        PKEY => pkey: Auto<UpTo<0xffff>> = "auto",
        /// The service level; `auto` is 0.
        SL => sl: Auto<UpTo<15>> = "auto",
        /// The traffic class: on RoCE v2, the DSCP times 4, plus the ECN bits. With `auto` it is
        /// 106 there (DSCP 26), and 0 elsewhere.
        TRAFFIC_CLASS => traffic_class: Auto<UpTo<255>> = "auto",
        /// The most routers that a packet may pass.
        HOP_LIMIT => hop_limit: UpTo<255> = "255",
        /// An upper bound on the payload of a packet.
        PATH_MTU => path_mtu: Mtu = "default",
        /// Whether the device may reorder its accesses to callers' memory. With `auto` it does on
        /// AMD processors, where strict order costs bandwidth.
        PCI_RELAXED_ORDERING => relaxed_ordering: Ternary = "auto",
        /// Whether a device far from the calling thread's NUMA node counts as slower.
        PREFER_NEAREST_DEVICE => prefer_nearest: bool = "y",
        /// Whether cards register GPU memory. What they cannot is staged through the host, with one
        /// warning for `try`, and an error message for each allocation for `yes`.
        GPU_DIRECT_RDMA => gpu_direct: Ternary = "try",
        /// The most receive buffers that a worker posts on one port.
        RX_QUEUE_LEN => rx_queue_len: Count = "2048",
        /// How many used receive buffers are posted again together.
        RX_MAX_BATCH => rx_max_batch: Count = "16",
        /// The requests that one send queue holds.
        TX_QUEUE_LEN => tx_queue_len: Count = "256",
        /// The bytes that a request should be able to carry in itself.
        TX_MIN_INLINE => tx_min_inline: ucs::config::Size = "128",
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn numbers_are_decimal_or_hexadecimal_and_bounded() {
        assert_eq!(UpTo::<0xffff>::parse(" 0X8001 "), Some(UpTo(0x8001)));
        assert_eq!(UpTo::<15>::parse("15"), Some(UpTo(15)));
        for wrong in ["16", "0x10", "-1", "", "0x"] {
            assert_eq!(UpTo::<15>::parse(wrong), None, "{wrong}");
        }
    }

    #[test]
    fn sizes_of_packets_have_their_codes() {
        let code = |text| Mtu::parse(text).unwrap().code();
        assert_eq!(["default", "256", "4K"].map(code), [None, Some(1), Some(5)]);
    }
}
