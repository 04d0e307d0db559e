//! `gdr_copy`, which has only its stand-in to run on.

use std::thread;

use gpu_tests::{
    GDR_LIBRARY_SETTING, Memory, Origin, counts, current_context, gdr_counts, gdr_stand_in,
    stand_in,
};
use ucs::Status;
use uct::MemoryDomain;
use uct::gpu::gdr::COMPONENT;

use crate::messages::tags_cross_between_all_kinds;
use crate::process::{alone, pair_with};
use crate::rig::open;
use crate::side::Side;

const PAGE: usize = 64 << 10;

fn variables(fault: &'static str) -> [(&'static str, &'static str); 2] {
    [("FERRUX_TEST_CUDA", stand_in()), ("STANDIN_FAULTS", fault)]
}

fn with_domain(more: &[(&str, &str)], test: impl FnOnce(&dyn MemoryDomain)) {
    alone(&variables(""), || {
        let settings = [&[(GDR_LIBRARY_SETTING, gdr_stand_in())], more].concat();
        test(&*open(&COMPONENT, &settings).unwrap());
        assert_eq!(gdr_counts().pinned, 0);
    });
}

fn with_sides(more: &[(&str, &str)], test: impl FnOnce(&Side)) {
    pair_with(&variables(""), |peer| {
        let settings = [&[(GDR_LIBRARY_SETTING, gdr_stand_in())], more].concat();
        let side = Side::new(&settings, Some(peer));
        side.finish(side.endpoint.flush().start()).unwrap();
        test(&side);
        side.barrier();
    });
}

fn write(
    domain: &dyn MemoryDomain,
    memory: &Memory,
    at: usize,
    bytes: &[u8],
) -> Result<(), Status> {
    assert!(at + bytes.len() <= memory.size());
    // SAFETY: both ranges are that long.
    unsafe { domain.copy(memory.address() + at, bytes.as_ptr() as usize, bytes.len()) }
}

fn driver_copies() -> u64 {
    counts().map(|it| it.copies + it.launches).unwrap()
}

#[test]
fn a_missing_library_or_module_is_the_stated_reason() {
    alone(&variables("gdrdrv"), || {
        for (library, why) in [
            ("/no/libgdr.so", "/no/libgdr.so"),
            (gdr_stand_in(), "gdrdrv"),
        ] {
            let error = open(&COMPONENT, &[(GDR_LIBRARY_SETTING, library)])
                .err()
                .unwrap();
            assert_eq!(error.status(), Status::NoDevice);
            assert!(error.to_string().contains(why), "{error}");
        }
    });
}

#[test]
fn a_page_is_pinned_once_and_anew_for_a_new_allocation() {
    with_domain(&[], |domain| {
        for round in 1..=3 {
            let memory = Memory::new(Origin::Device, 4 * PAGE);
            for at in [PAGE, PAGE + 777, 2 * PAGE - 8] {
                write(domain, &memory, at, &[round; 8]).unwrap();
                assert_eq!(memory.read(at, 8), [round; 8]);
            }
            assert_eq!(gdr_counts().pins, u64::from(round));
        }
        assert_eq!(current_context(), 0);
    });
}

#[test]
fn threads_share_a_bounded_cache() {
    with_domain(&[("UCX_GDR_COPY_RCACHE_MAX_SIZE", "256k")], |domain| {
        let work = |seed: u8| {
            let memory = Memory::new(Origin::Device, 16 * PAGE);
            for at in (PAGE - 3..15 * PAGE).step_by(PAGE) {
                write(domain, &memory, at, &[seed; 9]).unwrap();
                assert_eq!(memory.read(at, 9), [seed; 9]);
            }
        };
        thread::scope(|scope| (1..=4).for_each(|seed| drop(scope.spawn(move || work(seed)))));
        assert!(gdr_counts().pinned <= 4);
    });
}

#[test]
fn small_messages_pass_it_and_large_ones_do_not() {
    with_sides(&[], |side| {
        for len in [1, 8, 1000] {
            side.swap(Origin::Device, len);
        }
        let small = gdr_counts();
        assert_eq!((small.reads, small.writes, driver_copies()), (3, 3, 0));
        side.barrier();
        side.swap(Origin::Device, 100_000);
        assert_eq!(gdr_counts(), small);
    });
}

#[test]
fn memory_that_it_cannot_pin_is_left_to_the_driver() {
    with_sides(&[], |side| {
        for origin in [Origin::Pool, Origin::Managed] {
            side.swap(origin, 8);
        }
        assert_eq!((gdr_counts().writes, driver_copies()), (0, 4));
    });
}

#[test]
fn without_its_cache_it_is_chosen_only_if_pinning_is_cheap() {
    let uncached = ("UCX_GDR_COPY_RCACHE", "n");
    with_domain(&[uncached], |domain| {
        assert_eq!(domain.shortcut(), None);
        let library = (GDR_LIBRARY_SETTING, gdr_stand_in());
        let cheap = open(
            &COMPONENT,
            &[library, uncached, ("UCX_GDR_COPY_MEM_REG_OVERHEAD", "1us")],
        );
        // 8 µs for the driver, less 0.4 for the write, 1 for the pin and 0.06 ns a byte of a page.
        assert_eq!(cheap.unwrap().shortcut().unwrap().longest / 1000, 25);
    });
}

#[test]
fn messages_of_every_size_and_kind_cross_beside_it() {
    with_sides(
        &[("TLS", "tcp,cuda_copy,gdr_copy")],
        tags_cross_between_all_kinds,
    );
}
