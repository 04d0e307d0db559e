//! One set of checks that every transport passes. A check panics if it fails.
//!
//! `uct`'s tests run them on each transport and stand-in, and `ferrux-info --self-test` on the
//! devices of a host. Either program must install [`harness::allocations::Counting`].

// A check's name is its description.
#![allow(missing_docs)]

pub mod basics;
pub mod boards;
pub mod flow;
pub mod harness;
pub mod lending;
pub mod lifetime;
pub mod listeners;
pub mod messages;
pub mod neighbours;
pub mod one_sided;
pub mod peers;
pub mod registered;
pub mod waking;

use harness::Subject;

/// The checks of each group. It hands their names to the caller's macro `checks!`.
/// [`basics::groups_for`] says which groups apply to a transport.
#[macro_export]
macro_rules! group {
    (basics $with:tt) => {
        checks!($with basics: attributes_are_coherent malformed_addresses_are_refused
            an_idle_worker_finds_nothing_and_may_sleep);
    };
    (messages $with:tt) => {
        checks!($with messages: short_messages_arrive_in_order turns_of_any_length_keep_their_order every_size_arrives_intact
            long_payloads_land_in_place uncut_messages_arrive_whole whole_messages_pass_a_cut_one a_cut_message_can_be_settled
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

#[derive(Clone, Copy)]
pub struct Check {
    pub group: &'static str,
    pub name: &'static str,
    pub run: fn(&Subject),
}

/// The checks that apply to a subject.
pub fn checks_for(subject: &Subject) -> Vec<Check> {
    let mut all = Vec::new();
    macro_rules! checks {
        ($group:ident $file:ident: $($check:ident)+) => {
            all.extend([$(Check {
                group: stringify!($group),
                name: stringify!($check),
                run: $file::$check,
            }),+]);
        };
    }
    macro_rules! groups {
        ($($group:ident)+) => { $(group!($group $group);)+ };
    }
    groups!(basics messages peers neighbours lending boards one_sided registered atomics listeners);
    all.retain(|check| check.group == "basics" || subject.groups.contains(&check.group));
    all
}
