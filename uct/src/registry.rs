//! The list of transports. A new one is a folder and a line here.

use ucs::config::TableInfo;

use crate::Component;

/// Every transport of this build. Between equal costs, the earlier one wins.
pub static COMPONENTS: &[&Component] = &[
    &crate::loopback::COMPONENT,
    &crate::shm::COMPONENT,
    &crate::cma::COMPONENT,
    &crate::ib::rc::COMPONENT,
    &crate::tcp::COMPONENT,
    &crate::ib::ud::COMPONENT,
    &crate::ib::cm::COMPONENT,
    &crate::gpu::cuda::COPY,
    &crate::gpu::cuda::IPC,
];

/// Whether workers use a transport only if `UCX_TLS` names it, and otherwise just for listeners.
/// Such a one costs every worker a thread, and hardly ever wins.
pub fn is_opt_in(component: &Component) -> bool {
    std::ptr::eq(component, &crate::ib::cm::COMPONENT)
}

/// The settings of every transport.
pub fn tables() -> impl Iterator<Item = &'static TableInfo> {
    COMPONENTS
        .iter()
        .flat_map(|component| component.tables.iter().copied())
}
