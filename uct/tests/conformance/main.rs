//! One set of checks that every transport passes. A transport joins it with a line below.

mod basics;
mod boards;
mod flow;
mod harness;
mod lending;
mod lifetime;
mod listeners;
mod local;
mod messages;
mod neighbours;
mod one_sided;
mod peers;
mod rdma;
mod registered;
mod tcp;
mod waking;

use gpu_tests::{GDR_LIBRARY_SETTING, Vendor, gdr_stand_in};
use harness::Subject;
use uct::MemoryType::{self, Cuda, CudaManaged, Host, Musa, Rocm, Supa};

/// The checks of each group. [`basics::groups_for`] says which groups a transport must name.
macro_rules! group {
    (basics $with:tt) => {
        checks!($with basics: attributes_are_coherent malformed_addresses_are_refused
            an_idle_worker_finds_nothing_and_may_sleep);
    };
    (messages $with:tt) => {
        checks!($with messages: short_messages_arrive_in_order turns_of_any_length_keep_their_order every_size_arrives_intact
            long_payloads_land_in_place whole_messages_pass_a_cut_one a_cut_message_can_be_settled
            both_ends_send_at_once links_keep_their_own_order an_overlong_header_is_refused);
        checks!($with flow: a_full_link_is_busy_and_loses_nothing queued_sends_are_drained
            push_sends_without_progress pausing_loses_nothing steady_state_allocates_nothing);
        checks!($with lifetime: close_delivers_what_was_taken close_survives_unread_messages
            a_closed_link_is_silent_and_refuses_sends a_wrong_secret_is_turned_away);
        checks!($with waking: a_message_wakes_an_armed_worker room_wakes_a_busy_sender
            a_close_wakes_an_armed_worker);
    };
    (peers $with:tt) => {
        checks!($with peers: a_killed_peer_is_reported_once a_done_send_outlives_its_sender
            a_dropped_worker_delivers_what_it_took a_connection_wakes_an_armed_worker
            sleeping_peers_lose_no_wake_up);
    };
    (neighbours $with:tt) => {
        checks!($with neighbours: the_address_of_a_dead_process_fails);
    };
    (lending $with:tt) => {
        checks!($with lending: borrowed_bytes_stay_in_place);
    };
    (boards $with:tt) => {
        checks!($with boards: both_ends_see_the_same_words);
    };
    (one_sided $with:tt) => {
        checks!($with one_sided: get_reads_every_size put_writes_every_size
            block_lists_scatter_and_gather a_closed_link_refuses_transfers);
    };
    (registered $with:tt) => {
        checks!($with registered: a_get_sees_earlier_puts rights_and_bounds_are_enforced
            a_dropped_registration_is_revoked a_refusal_spares_other_links
            read_only_memory_can_be_sent remapped_memory_is_never_stale
            transfers_end_when_their_link_is_closed transfers_to_a_killed_peer_fail);
    };
    (atomics $with:tt) => {
        checks!($with registered: atomics_return_the_old_value);
    };
    (listeners $with:tt) => {
        checks!($with listeners: a_dialed_link_carries_messages links_outlive_their_listener
            a_refused_dial_is_unreachable a_port_in_use_is_busy a_link_moves_between_workers);
    };
}

macro_rules! checks {
    ([$($attribute:meta),*] $file:ident: $($check:ident)+) => {
        checks!(@each {$(#[$attribute])*} $file $($check)+);
    };
    (@each $attributes:tt $file:ident $($check:ident)+) => {
        $(checks!(@one $attributes $file $check);)+
    };
    (@one {$($attributes:tt)*} $file:ident $check:ident) => {
        #[test]
        $($attributes)*
        fn $check() {
            crate::$file::$check(&subject());
        }
    };
}

/// Each line is `module [attributes of its tests] = subject => groups;`.
macro_rules! transports {
    ($($module:ident $with:tt = $subject:expr => $($group:ident)+;)+) => {$(
        mod $module {
            use super::*;

            fn subject() -> Subject {
                let groups = &[$(stringify!($group)),+];
                Subject { groups, ..$subject }
            }

            group!(basics $with);
            $(group!($group $with);)+
        }
    )+};
}

transports! {
    on_self [] = Subject::named("self") => messages boards one_sided;
    on_shm [] = Subject::named("shm") => messages peers neighbours lending boards;
    on_cma [] = Subject::named("cma") => neighbours one_sided;
    on_tcp_ipv4 [] = Subject::named("tcp").with("TCP_AF_PRIO", "inet") => messages peers listeners;
    on_tcp_ipv6 [] = tcp_over_ipv6() => messages peers listeners;
    on_cuda_copy [] = gpu(Vendor::Cuda, "cuda_copy", Host, Cuda) => one_sided;
    on_cuda_ipc [] = gpu(Vendor::Cuda, "cuda_ipc", Cuda, Cuda) => neighbours one_sided;
    on_cuda_ipc_managed [] = gpu(Vendor::Cuda, "cuda_ipc", CudaManaged, Cuda) => neighbours one_sided;
    on_gdr_copy [] = gpu(Vendor::Cuda, "gdr_copy", Host, Cuda).with(GDR_LIBRARY_SETTING, gdr_stand_in()) => one_sided;
    on_musa_copy [] = gpu(Vendor::Musa, "musa_copy", Host, Musa) => one_sided;
    on_musa_ipc [] = gpu(Vendor::Musa, "musa_ipc", Musa, Musa) => neighbours one_sided;
    on_supa_copy [] = gpu(Vendor::Supa, "supa_copy", Host, Supa) => one_sided;
    on_supa_ipc [] = gpu(Vendor::Supa, "supa_ipc", Supa, Supa) => neighbours one_sided;
    on_supa_sudrv_copy [] = gpu(Vendor::Sudrv, "supa_copy", Host, Supa) => one_sided;
    on_supa_sudrv_ipc [] = gpu(Vendor::Sudrv, "supa_ipc", Supa, Supa) => neighbours one_sided;
    on_rocm_copy [] = gpu(Vendor::Hip, "rocm_copy", Host, Rocm) => one_sided;
    on_rocm_ipc [] = gpu(Vendor::Hip, "rocm_ipc", Rocm, Rocm) => neighbours one_sided;
    on_rc_stand_in [ignore = "needs the headers of libibverbs-dev"] = rdma::stand_in("rc_verbs") => messages peers one_sided registered atomics;
    on_rc_guest [ignore = "needs the RDMA guest"] = rdma::guest("rc_verbs") => messages peers one_sided registered atomics;
    on_ud_stand_in [ignore = "needs the headers of libibverbs-dev"] = rdma::stand_in("ud_verbs") => messages peers;
    on_ud_guest [ignore = "needs the RDMA guest"] = rdma::guest("ud_verbs") => messages peers;
    on_rc_mlx5_stand_in [ignore = "needs the headers of libibverbs-dev"] = rdma::stand_in("rc_mlx5") => messages peers one_sided registered atomics;
    on_rc_mlx5_stand_in_roce [ignore = "needs the headers of libibverbs-dev"] = rdma::stand_in_roce("rc_mlx5") => messages peers one_sided registered atomics;
    on_dc_mlx5_stand_in [ignore = "needs the headers of libibverbs-dev"] = rdma::stand_in("dc_mlx5") => messages peers one_sided registered atomics;
    on_dc_mlx5_stand_in_roce [ignore = "needs the headers of libibverbs-dev"] = rdma::stand_in_roce("dc_mlx5") => messages peers one_sided registered atomics;
    on_ud_mlx5_stand_in [ignore = "needs the headers of libibverbs-dev"] = rdma::stand_in("ud_mlx5") => messages peers;
    on_ud_mlx5_stand_in_roce [ignore = "needs the headers of libibverbs-dev"] = rdma::stand_in_roce("ud_mlx5") => messages peers;
    on_cm_guest [ignore = "needs the RDMA guest"] = rdma::guest("cm") => messages peers listeners;
}

fn tcp_over_ipv6() -> Subject {
    Subject {
        hosts: [std::net::Ipv6Addr::LOCALHOST.into(); 2],
        ..Subject::named("tcp").with("TCP_AF_PRIO", "inet6")
    }
}

fn gpu(vendor: Vendor, name: &'static str, local: MemoryType, remote: MemoryType) -> Subject {
    let (setting, library) = vendor.driver();
    Subject {
        local_memory: local,
        remote_memory: remote,
        ..Subject::named(name).with(&setting, library)
    }
}
