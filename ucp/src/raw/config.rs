//! The protocols' settings.

use ucs::Result;
use ucs::config::{AllowList, Count, Settings, Size, Table, TableInfo, Threshold};
use uct::registry::ChoiceConfig;

ucs::config_enum! {
    /// How a rendezvous moves its payload.
    pub enum Scheme {
        /// Whatever is cheapest.
        Auto = "auto" | "rkey_ptr",
        /// The receiver reads it, where a lane allows.
        Get = "get_zcopy" | "get_ppln",
        /// The sender writes a share of it, where a lane allows.
        Put = "put_zcopy" | "put_ppln",
        /// It travels as messages.
        Messages = "am",
    }
}

ucs::config_enum! {
    /// Whether endpoints print their protocol tables.
    pub enum ProtoInfo {
        /// They do not.
        No = "n" | "no" | "off" | "0" | "false" | "auto",
        /// They do.
        Yes = "y" | "yes" | "on" | "1" | "true" | "used" | "*",
    }
}

ucs::config_enum! {
    /// What to do about a much slower path.
    pub enum Fallback {
        /// Take it, and warn once.
        Warn = "warn" | "warning",
        /// Fail the endpoint.
        Error = "error" | "strict",
        /// Take it.
        Quiet = "quiet",
    }
}

ucs::config_enum! {
    /// Who carries out atomic operations from other hosts.
    pub enum AtomicMode {
        /// A card whose atomics are atomic against the CPU's, or else the CPU.
        Guess = "guess" | "auto",
        /// The target's CPU.
        Cpu = "cpu",
        /// One card, for every peer.
        Device = "device",
    }
}

ucs::config_table! {
    /// Protocols
    pub struct ProtocolConfig {
        prefix: "",
        /// The transports to use, by name or alias; a leading ^ lists the ones to leave out.
        TLS => transports: AllowList = "all",
        /// The size from which messages wait for their receive instead of being sent at once.
        RNDV_THRESH => rendezvous_from: Threshold = "auto",
        /// How such a message moves: the receiver reads it (get_zcopy), both ends copy a share
        /// (put_zcopy), or it travels through the message lane (am).
        RNDV_SCHEME => scheme: Scheme = "auto",
        /// The most network devices or sockets that one large message, put or get is striped over,
        /// up to 8.
        MAX_RNDV_RAILS => max_rails: Count = "2",
        /// Who carries out atomics from other hosts: the target's worker (cpu); a network card if
        /// it is atomic against the CPU too (guess); or one card, for local peers as well (device).
        /// With `device`, which every process must then have, the owner's own instructions on a word
        /// are not atomic against its peers'.
        ATOMIC_MODE => atomic_mode: AtomicMode = "guess",
        /// The payload that a worker holds for messages that nobody has received yet. Past it,
        /// senders keep their payloads until the receives are posted.
        MAX_UNEXPECTED => max_unexpected: Size = "128M",
        /// What to do when a path that both ends have cannot be used, and the next one is much
        /// slower: take it and warn once, fail the endpoint, or take it quietly.
        FALLBACK => fallback: Fallback = "warn",
        /// A file with a key of 16 to 4096 bytes. Listeners and their clients then accept only each
        /// other's proof that they have the same one.
        LISTENER_KEY_FILE => listener_key_file: String = "",
        /// The most clients of a worker's listeners that wait to be accepted. Further ones are rejected.
        LISTENER_MAX_WAITING => max_waiting_clients: Count = "4096",
        /// Print each distinct protocol table when an endpoint first uses it.
        PROTO_INFO => print_tables: ProtoInfo = "n",
    }
}

impl ProtocolConfig {
    /// The most rails of one transfer.
    pub(super) fn rails(&self) -> usize {
        self.max_rails.get().clamp(1, super::rails::MAX_RAILS)
    }
}

/// Takes a program's own estimate of its peers, unless `UCX_NUM_EPS` gives one.
pub fn expect_peers(settings: &mut Settings, peers: usize) -> Result<()> {
    if settings.read::<ChoiceConfig>()?.peers.value().is_none() {
        settings.set("NUM_EPS", &peers.to_string());
    }
    Ok(())
}

/// Every table of settings: the services', the protocols' and the transports'.
pub fn tables() -> Vec<&'static TableInfo> {
    let own = [
        ucs::log::LogConfig::INFO,
        ProtocolConfig::INFO,
        ucs::mpool::PoolConfig::INFO,
    ];
    let mut tables = Vec::from(own);
    for table in uct::registry::tables() {
        if !tables.iter().any(|known| std::ptr::eq(*known, table)) {
            tables.push(table);
        }
    }
    tables
}
