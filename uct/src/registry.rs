//! The list of transports. A new one is a folder and a line here.

use ucs::config::{Auto, Count, TableInfo};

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
        /// `ucp_init`. All processes of a job need the same value.
        NUM_EPS => peers: Auto<Count> = "auto",
    }
}

/// The settings of every transport.
pub fn tables() -> impl Iterator<Item = &'static TableInfo> {
    COMPONENTS
        .iter()
        .flat_map(|component| component.tables.iter().copied())
}
