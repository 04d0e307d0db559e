//! The tables of MUSA, SUPA and ROCm: loading, device choice, and the self-test.

use gpu_tests::{Memory, Origin, Vendor, counts, current_context, stand_in, use_device};
use ucs::Status;
use uct::gpu::{musa, rocm, supa};
use uct::{MemoryDomain, MemoryType};

use crate::copy::move_awkward_blocks;
use crate::process::{alone, pair_with};
use crate::rig::{Rig, open, open_for};
use crate::side::Side;

fn memory_of(domain: &dyn MemoryDomain) -> MemoryType {
    domain.device_memory().iter().next().unwrap()
}

fn with_fault(fault: &str, body: impl FnOnce()) {
    let variables = [("FERRUX_TEST_CUDA", stand_in()), ("STANDIN_FAULTS", fault)];
    alone(&variables, body);
}

fn looped(vendor: Vendor, kind: &str, more: &[(&str, &str)]) -> Rig {
    Rig::new(open_for(vendor, kind, more), <[u8]>::to_vec)
}

#[test]
fn a_missing_or_foreign_driver_is_named() {
    alone(&[("BIREN_HOME", "/no"), ("MUSA_HOME", "/no")], || {
        let foreign = Vendor::Musa.driver().1;
        for (component, vendor, library, cause) in [
            (&musa::COPY, Vendor::Musa, "auto", "libmusa.so.1"),
            (&supa::IPC, Vendor::Supa, "AUTO", "libsupa.so"),
            (&rocm::COPY, Vendor::Hip, "/no/libhip.so", "/no/libhip.so"),
            (&supa::COPY, Vendor::Supa, foreign, "no suInit or sudrvInit"),
            (&rocm::IPC, Vendor::Hip, foreign, "ROCm 6 or later"),
        ] {
            let setting = vendor.setting("DRIVER_LIBRARY");
            let error = open(component, &[(&setting, library)]).err().unwrap();
            assert_eq!(error.status(), Status::NoDevice);
            let text = error.to_string();
            assert!(text.contains(cause) && text.contains(&setting), "{text}");
        }
    });
}

#[test]
fn the_driver_is_found_in_the_sdk() {
    let root = format!("{}/musa-sdk", env!("CARGO_TARGET_TMPDIR"));
    alone(&[("MUSA_HOME", &root)], || {
        std::fs::create_dir_all(format!("{root}/lib64")).unwrap();
        std::fs::copy(Vendor::Musa.driver().1, format!("{root}/lib64/libmusa.so")).unwrap();
        let domain = open(&musa::COPY, &[]).unwrap();
        domain.allocate(MemoryType::Musa, 8).unwrap();
    });
}

#[test]
fn each_classifies_allocates_and_copies_and_keeps_the_context() {
    let kinds = [
        Origin::Host,
        Origin::Pinned,
        Origin::Device,
        Origin::Managed,
    ];
    for vendor in Vendor::FORWARDED {
        let mut rig = looped(vendor, "copy", &[]);
        let memory = memory_of(&*rig.domain);
        assert_eq!(memory.name(), vendor.name());
        for (index, origin) in kinds.into_iter().enumerate() {
            let buffer = Memory::new(origin, 99);
            let found = rig.domain.classify(buffer.address() + 98);
            assert_eq!(found, (index >= 2).then_some(memory), "{vendor:?}");
        }
        for (wanted, found) in [(memory, Some(memory)), (MemoryType::Host, None)] {
            let allocation = rig.domain.allocate(wanted, 5000).unwrap();
            assert_eq!(rig.domain.classify(allocation.address()), found);
        }
        move_awkward_blocks(&mut rig, &kinds[..3], &kinds[2..3], 0);
        assert_eq!(current_context(), 0);
    }
}

#[test]
fn a_host_only_program_initializes_no_driver() {
    with_fault("", || {
        for vendor in [Vendor::Musa, Vendor::Supa, Vendor::Sudrv] {
            let heap = String::from("host");
            let found = open_for(vendor, "copy", &[]).classify(heap.as_ptr() as usize);
            assert_eq!(found, None);
        }
        assert_eq!(counts().unwrap().initialized, 0);
    });
}

#[test]
fn a_device_is_chosen_by_index_or_bus_id() {
    with_fault("", || {
        use_device(0);
        for vendor in [&[Vendor::Cuda][..], &Vendor::FORWARDED].concat() {
            let allocate = |name| -> ucs::Result<_> {
                let domain = open_for(vendor, "copy", &[("DEVICE", name)]);
                let start = domain.allocate(memory_of(&*domain), 8)?;
                let place = domain.locate(start.address()..start.address() + 8);
                Ok(place.unwrap().bus_id.unwrap())
            };
            assert_eq!(allocate("auto").unwrap(), "0000:3b:00.0");
            for name in ["1", "0000:3C:00.0", " 3c:00.0", "00000000:3c:00.0"] {
                assert_eq!(allocate(name).unwrap(), "0000:3c:00.0", "{vendor:?}");
            }
            for name in ["2", "0000:99:00.0"] {
                let error = allocate(name).unwrap_err().to_string();
                let choices = "choose from 0 (0000:3b:00.0), 1 (0000:3c:00.0)";
                assert!(error.contains(name) && error.contains(choices), "{error}");
            }
        }
    });
}

#[test]
fn bad_settings_are_refused_with_their_grammar() {
    for (key, value, hint) in [
        ("UCX_SUPA_DEVICE", "first", "PCI bus id"),
        ("UCX_SUPA_DEVICE", "3b:00.9", "PCI bus id"),
        ("UCX_SUPA_CONSTANTS", "buffer=7", "pointer_buffer_id"),
        ("UCX_SUPA_CONSTANTS", "not_ready", "<name>=<number>"),
    ] {
        let error = open(&supa::COPY, &[(key, value)]).err().unwrap();
        assert_eq!(error.status(), Status::InvalidParam);
        assert!(error.to_string().contains(hint), "{error}");
    }
}

#[test]
fn other_memory_types_turn_the_vendor_off_until_settings_give_them() {
    with_fault("types", || {
        let memory = Memory::new(Origin::Device, 8);
        for vendor in Vendor::FORWARDED {
            let domain = open_for(vendor, "copy", &[]);
            assert_eq!(domain.classify(memory.address()), None);
            let error = domain.allocate(memory_of(&*domain), 8).err().unwrap();
            let (text, setting) = (error.to_string(), vendor.setting("CONSTANTS"));
            assert!(
                text.contains("type_device") && text.contains(&setting),
                "{text}"
            );

            let numbers = [("CONSTANTS", "Type_Device = 12, type_host=0xb")];
            let mut rig = looped(vendor, "copy", &numbers);
            assert!(rig.domain.classify(memory.address()).is_some());
            move_awkward_blocks(&mut rig, &[Origin::Pinned], &[Origin::Device], 0);
        }
    });
}

fn copies_block_but_work() {
    for vendor in Vendor::FORWARDED {
        let kinds = [Origin::Host, Origin::Device];
        move_awkward_blocks(&mut looped(vendor, "copy", &[]), &kinds, &kinds[1..], 0);
    }
}

#[test]
fn without_streams_copies_block() {
    with_fault("streams", copies_block_but_work);
}

#[test]
fn with_another_code_for_unfinished_work_copies_block() {
    with_fault("not_ready", copies_block_but_work);
}

fn exports(vendor: Vendor, settings: &[(&str, &str)]) -> Result<(), Status> {
    let (rig, memory) = (
        looped(vendor, "ipc", settings),
        Memory::new(Origin::Device, 8),
    );
    rig.export(memory.address(), 8).map(drop)
}

#[test]
fn without_buffer_ids_nothing_is_shared_or_cached_until_settings_name_them() {
    with_fault("buffer_id", || {
        for vendor in Vendor::FORWARDED {
            assert_eq!(exports(vendor, &[]), Err(Status::Unsupported));
            let memory = Memory::new(Origin::Device, 8);
            let range = memory.address()..memory.address() + 8;
            assert_eq!(
                open_for(vendor, "copy", &[]).locate(range).unwrap().id,
                None
            );
            let number = [("CONSTANTS", "pointer_buffer_id=27")];
            assert_eq!(exports(vendor, &number), Ok(()));
        }
    });
}

#[test]
fn with_longer_handles_messages_cross_through_the_host() {
    let variables = [
        ("FERRUX_TEST_CUDA", stand_in()),
        ("STANDIN_FAULTS", "long_handles"),
    ];
    pair_with(&variables, |peer| {
        let (setting, library) = Vendor::Supa.driver();
        let side = Side::new(&[("TLS", "sm,supa"), (&setting, library)], Some(peer));
        side.swap(Origin::Device, 1 << 20);
        assert_eq!(counts().unwrap().opens, 0);
        side.barrier();
    });
}
