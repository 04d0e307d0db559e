//! The settings.

use ucs::config::{Count, Size};

use crate::ib::rc::RcConfig;
use crate::ib::ud::UdConfig;

ucs::config_table! {
    /// Direct access to ConnectX cards
    pub struct Mlx5Config {
        prefix: "MLX5_",
        /// The name or path of libmlx5.
        LIBRARY => library: String = "libmlx5.so.1",
        /// Whether a request is written to the card whole, instead of being fetched by it.
        BLUE_FLAME => blue_flame: bool = "y",
    }
}

ucs::config_table! {
    /// Reliable connections, directly on a ConnectX card
    pub struct RcMlx5Config {
        prefix: "RC_MLX5_",
        parent: rc: RcConfig,
        /// The longest message, with its headers, that arrives in its completion: 0, 32 or 64.
        RX_INLINE => rx_inline: Size = "64",
    }
}

ucs::config_table! {
    /// Dynamic connections on a ConnectX card
    pub struct DcMlx5Config {
        prefix: "DC_MLX5_",
        parent: rc: RcConfig,
        /// The longest message, with its headers, that arrives in its completion: 0, 32 or 64.
        RX_INLINE => rx_inline: Size = "64",
        /// The initiators that a worker has on one port, from 1 to 64. So many links send at once.
        NUM_DCI => initiators: Count = "32",
        /// The requests that a link may post in one turn while others wait for an initiator.
        QUOTA => quota: Count = "32",
        /// From this value of UCX_NUM_EPS on, dc is preferred to rc.
        MIN_EPS => min_eps: Count = "64",
    }
}

ucs::config_table! {
    /// Unreliable datagrams, directly on a ConnectX card
    pub struct UdMlx5Config {
        prefix: "UD_MLX5_",
        parent: ud: UdConfig,
    }
}

#[cfg(test)]
mod tests {
    use ucs::config::Settings;

    use super::*;

    #[test]
    fn the_most_specific_prefix_wins() {
        let mut settings = Settings::defaults();
        let mut lengths_after = |key, value| {
            settings.set(key, value);
            let tables = [
                settings.read::<RcMlx5Config>().unwrap().rc.ib,
                settings.read::<DcMlx5Config>().unwrap().rc.ib,
                settings.read::<UdMlx5Config>().unwrap().ud.ib,
            ];
            tables.map(|ib| ib.tx_queue_len.get())
        };
        assert_eq!(lengths_after("IB_TX_QUEUE_LEN", "1"), [1, 1, 1]);
        assert_eq!(lengths_after("RC_TX_QUEUE_LEN", "2"), [2, 2, 1]);
        assert_eq!(lengths_after("UD_TX_QUEUE_LEN", "3"), [2, 2, 3]);
        assert_eq!(lengths_after("RC_MLX5_TX_QUEUE_LEN", "4"), [4, 2, 3]);
        assert_eq!(lengths_after("DC_MLX5_TX_QUEUE_LEN", "5"), [4, 5, 3]);
        assert_eq!(lengths_after("UD_MLX5_TX_QUEUE_LEN", "6"), [4, 5, 6]);
    }
}
