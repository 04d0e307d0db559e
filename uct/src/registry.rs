//! The list of transports. A new one is a folder and a line here.

use ucs::config::{Auto, Count, Settings, Table, TableInfo};
use ucs::{Error, Result, Status};

use crate::Component;

/// Every transport of this build. Between equal costs, the earlier one wins.
pub static COMPONENTS: &[&Component] = &[
    &crate::loopback::COMPONENT,
    &crate::shm::COMPONENT,
    &crate::cma::COMPONENT,
    &crate::ib::mlx5::RC,
    &crate::ib::mlx5::DC,
    &crate::ib::rc::COMPONENT,
    &crate::tcp::COMPONENT,
    &crate::ib::mlx5::UD,
    &crate::ib::ud::COMPONENT,
    &crate::ib::cm::COMPONENT,
    &crate::gpu::cuda::COPY,
    &crate::gpu::cuda::IPC,
    &crate::gpu::gdr::COMPONENT,
    &crate::gpu::rocm::COPY,
    &crate::gpu::rocm::IPC,
    &crate::gpu::musa::COPY,
    &crate::gpu::musa::IPC,
    &crate::gpu::supa::COPY,
    &crate::gpu::supa::IPC,
];

/// Whether workers use a transport only if `UCX_TLS` names it, and otherwise just for listeners.
/// `cm` costs every worker a thread, and hardly ever wins. The others have not run on a card yet.
pub fn is_opt_in(component: &Component) -> bool {
    use crate::ib::{cm, mlx5};

    [&cm::COMPONENT, &mlx5::RC, &mlx5::DC, &mlx5::UD]
        .into_iter()
        .any(|listed| std::ptr::eq(component, listed))
}

ucs::config_table! {
    /// The choice of transports
    pub struct ChoiceConfig {
        prefix: "",
        /// How many peers a worker is expected to have. With `auto`, what the program told
        /// `ucp_init`. See UCX_RC_MAX_NUM_EPS.
        NUM_EPS => peers: Auto<Count> = "auto",
        /// The transports that listeners accept on, and that their clients try in this order,
        /// whatever UCX_TLS says. `*` stands for all of them.
        SOCKADDR_TLS_PRIORITY => sockets: Vec<String> = "tcp,rdmacm",
    }
}

/// The transports of listeners and their clients, the preferred one first.
pub fn for_sockets(settings: &Settings) -> Result<Vec<&'static Component>> {
    let able = || COMPONENTS.iter().copied().filter(|it| it.sockets);
    let names = settings.read::<ChoiceConfig>()?.sockets;
    let mut chosen: Vec<&Component> = Vec::new();
    // A list that was written for UCX may name transports that are not here.
    for name in &names {
        for component in able().filter(|it| name == "*" || it.answers_to(name)) {
            if !chosen.iter().any(|it| it.name == component.name) {
                chosen.push(component);
            }
        }
    }
    if chosen.is_empty() {
        let known: Vec<_> = able()
            .map(|it| it.aliases.first().unwrap_or(&it.name))
            .collect();
        let message = format!(
            "UCX_SOCKADDR_TLS_PRIORITY is {names:?}, which leaves listeners no transport; \
             choose from {known:?}"
        );
        return Err(Error::new(Status::InvalidParam, message));
    }
    Ok(chosen)
}

/// The settings of every transport.
pub fn tables() -> impl Iterator<Item = &'static TableInfo> {
    let own = COMPONENTS.iter().flat_map(|it| it.tables.iter().copied());
    own.chain([ChoiceConfig::INFO])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn listeners_take_the_transports_in_the_order_given() {
        let chosen = |list| {
            let mut settings = Settings::defaults();
            settings.set("SOCKADDR_TLS_PRIORITY", list);
            for_sockets(&settings).map(|it| it.iter().map(|it| it.name).collect::<Vec<_>>())
        };
        assert_eq!(chosen("rdmacm,tcp,sockcm").unwrap(), ["cm", "tcp"]);
        assert_eq!(chosen("CM,*").unwrap(), ["cm", "tcp"]);
        assert_eq!(chosen("*").unwrap(), ["tcp", "cm"]);
        assert_eq!(chosen("tcp,tcp").unwrap(), ["tcp"]);
        for list in ["", "shm"] {
            let error = chosen(list).unwrap_err();
            assert_eq!(error.status(), Status::InvalidParam);
            assert!(
                error.to_string().contains(r#"["tcp", "rdmacm"]"#),
                "{error}"
            );
        }
    }
}
