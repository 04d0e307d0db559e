//! `cuda_copy`: the memory domain, and transfers inside a process.

use std::thread;

use gpu_tests::{LIBRARY_SETTING, Memory, Origin, counts, current_context, stand_in, use_device};
use ucs::Status;
use uct::gpu::cuda::{COPY, IPC};
use uct::{MemoryType, Rest, Sent};

use crate::process::alone;
use crate::rig::{Op, Rig, awkward_blocks, block, open, pattern};

#[test]
fn a_missing_driver_is_the_stated_reason() {
    for component in [&COPY, &IPC] {
        for (library, cause) in [
            ("/no/libcuda.so", "/no/libcuda.so"),
            ("libm.so.6", "cuInit"),
        ] {
            let error = open(component, &[(LIBRARY_SETTING, library)])
                .err()
                .unwrap();
            assert_eq!(error.status(), Status::NoDevice);
            let text = error.to_string();
            assert!(
                text.contains(cause) && text.contains(LIBRARY_SETTING),
                "{text}"
            );
        }
    }
}

#[test]
fn a_driver_without_a_gpu_fails_allocation() {
    alone(&[("CUDA_VISIBLE_DEVICES", "")], || {
        let domain = open(&COPY, &[]).unwrap();
        let error = domain.allocate(MemoryType::Cuda, 8).err().unwrap();
        assert_eq!(error.status(), Status::NoDevice, "{error}");
    });
}

#[test]
fn a_host_only_program_never_initializes_the_driver() {
    alone(&[("FERRUX_TEST_CUDA", stand_in())], || {
        let (source, mut target) = ([7u8; 8], [0u8; 8]);
        let address = source.as_ptr() as usize;
        for component in [&COPY, &IPC] {
            let mut rig = Rig::looped(component);
            assert_eq!(rig.domain.devices(), ["cuda"]);
            assert_eq!(rig.domain.classify(address), None);
            rig.export(address, 8).ok();
            rig.finish();
            assert!(rig.worker.arm(None));
        }
        let domain = open(&COPY, &[]).unwrap();
        // SAFETY: two arrays of this length.
        unsafe { domain.copy(target.as_mut_ptr() as usize, address, 8) }.unwrap();
        assert_eq!(target, source);
        assert_eq!(counts().unwrap().initialized, 0);
    });
}

#[test]
fn classifies_every_kind_of_allocation_from_any_thread() {
    let domain = open(&COPY, &[]).unwrap();
    for origin in Origin::ALL {
        let expected = match origin {
            Origin::Host | Origin::Pinned => None,
            Origin::Managed => Some(MemoryType::CudaManaged),
            _ => Some(MemoryType::Cuda),
        };
        let memory = Memory::new(origin, 100_000);
        let classify = || {
            for offset in [0, 1, 99_999] {
                let found = domain.classify(memory.address() + offset);
                assert_eq!(found, expected, "{origin:?}");
            }
            assert_eq!(current_context(), 0);
        };
        thread::scope(|scope| drop(scope.spawn(classify)));
    }
    assert_eq!(domain.classify(0), None);
}

#[test]
fn copies_between_every_two_kinds_and_keeps_the_context() {
    let domain = open(&COPY, &[]).unwrap();
    let copy_all = |context| {
        for (from, to) in Origin::ALL
            .into_iter()
            .flat_map(|a| Origin::ALL.map(|b| (a, b)))
        {
            let bytes = pattern(from as usize, 70_000);
            let (source, target) = (Memory::holding(from, &bytes), Memory::new(to, 70_000));
            // SAFETY: both have room.
            unsafe { domain.copy(target.address() + 1, source.address() + 3, 69_000) }.unwrap();
            assert_eq!(current_context(), context);
            assert!(
                target.read(1, 69_000) == bytes[3..69_003],
                "{from:?} to {to:?}"
            );
        }
    };
    copy_all(0);
    copy_all(use_device(gpu_tests::devices() - 1));
}

#[test]
fn allocates_each_type() {
    let domain = open(&COPY, &[]).unwrap();
    for memory in [MemoryType::Cuda, MemoryType::CudaManaged] {
        assert!(domain.device_memory().contains(memory));
        for len in [0, 5000] {
            let allocation = domain.allocate(memory, len).unwrap();
            assert_eq!(domain.classify(allocation.address()), Some(memory));
        }
    }
    let pinned = domain.allocate(MemoryType::Host, 5000).unwrap();
    assert_eq!(domain.classify(pinned.address()), None);
    // SAFETY: it is host memory of this length.
    let bytes = unsafe { std::slice::from_raw_parts(pinned.address() as *const u8, 5000) };
    assert_eq!(bytes, [0; 5000]);

    let error = domain.allocate(MemoryType::Cuda, 1 << 44).err().unwrap();
    assert_eq!(error.status(), Status::NoMemory);
    assert!(error.to_string().contains("out of memory"), "{error}");
    assert_eq!(current_context(), 0);
}

#[test]
fn allocates_on_the_callers_device_and_makes_no_other_context() {
    alone(&[("FERRUX_TEST_CUDA", stand_in())], || {
        let domain = open(&COPY, &[]).unwrap();
        use_device(1);
        let allocate = || drop(domain.allocate(MemoryType::Cuda, 8).unwrap());
        allocate();
        thread::scope(|scope| drop(scope.spawn(allocate)));
        assert_eq!(counts().unwrap().contexts, 1);
    });
}

pub fn move_awkward_blocks(rig: &mut Rig, locals: &[Origin], remotes: &[Origin], device: usize) {
    let (places, len) = awkward_blocks();
    let (old, new) = (pattern(1, len), pattern(2, len));
    for (&here, &there) in locals
        .iter()
        .flat_map(|a| remotes.iter().map(move |b| (a, b)))
    {
        let (local, remote) = (Memory::on(device, here, len), Memory::new(there, len));
        let place = |&(at, far, len)| block(&local, at, remote.address() + far, len);
        let blocks: Vec<_> = places.iter().map(place).collect();
        for (op, source, target) in [(Op::Put, &local, &remote), (Op::Get, &remote, &local)] {
            let mut expected = old.clone();
            for &(at, far, len) in &places {
                let (from, to) = if op == Op::Put { (at, far) } else { (far, at) };
                expected[to..][..len].copy_from_slice(&new[from..][..len]);
            }
            source.write(0, &new);
            target.write(0, &old);
            rig.run(op, &[], &blocks);
            assert!(target.to_vec() == expected, "{op:?}, {here:?}, {there:?}");
        }
    }
    assert_eq!(current_context(), 0);
}

#[test]
fn lists_move_exactly_their_bytes_between_all_kinds() {
    move_awkward_blocks(&mut Rig::looped(&COPY), &Origin::ALL, &Origin::ALL[2..], 0);
}

#[test]
fn lists_cross_between_devices() {
    alone(&[("FERRUX_TEST_CUDA", stand_in())], || {
        let device = [Origin::Device];
        move_awkward_blocks(&mut Rig::looped(&COPY), &device, &device, 1);
    });
}

#[test]
fn lists_work_where_the_kernel_cannot_be_compiled() {
    let variables = [
        ("FERRUX_TEST_CUDA", stand_in()),
        ("STANDIN_FAULTS", "compiler"),
    ];
    alone(&variables, || {
        let device = [Origin::Device];
        move_awkward_blocks(&mut Rig::looped(&COPY), &device, &device, 0);
        assert_eq!(counts().unwrap().launches, 0);
    });
}

#[test]
fn a_lone_copy_moves_exactly_its_bytes_and_has_ended_when_it_says_so() {
    let mut rig = Rig::looped(&COPY);
    let (places, len) = awkward_blocks();
    let places = [&places[..], &[(0, 0, 4 << 20), (32, 16, (1 << 20) + 5)]].concat();
    for origin in [Origin::Device, Origin::Pinned, Origin::Virtual] {
        let (local, remote) = (Memory::new(origin, len), Memory::new(Origin::Device, len));
        for (round, &(at, far, len)) in places.iter().enumerate().filter(|(_, it)| it.2 > 0) {
            let bytes = pattern(round, len);
            remote.write(far, &bytes);
            local.write(at, &vec![0; len + 1]);
            let blocks = [block(&local, at, remote.address() + far, len)];
            rig.run(Op::Get, &[], &blocks);
            let found = match origin {
                // SAFETY: the range is host memory. The driver's own copy would wait for the kernel.
                Origin::Pinned => unsafe {
                    std::slice::from_raw_parts((local.address() + at) as *const u8, len + 1).into()
                },
                _ => local.read(at, len + 1),
            };
            assert!(found == [&bytes[..], &[0]].concat(), "{len}, {origin:?}");
        }
    }
}

#[test]
fn one_list_may_span_allocations_of_different_kinds() {
    let mut rig = Rig::looped(&COPY);
    let sources = Origin::ALL.map(|origin| Memory::holding(origin, &pattern(origin as usize, 99)));
    let target = Memory::new(Origin::Device, 99 * sources.len());
    let place = |(index, source)| block(source, 0, target.address() + 99 * index, 99);
    let blocks: Vec<_> = sources.iter().enumerate().map(place).collect();
    rig.run(Op::Put, &[], &blocks);
    assert_eq!(
        target.to_vec(),
        sources.map(|source| source.to_vec()).concat()
    );
}

#[test]
fn small_puts_between_progress_calls_share_a_launch() {
    alone(&[], || {
        let mut rig = Rig::looped(&COPY);
        let bytes = pattern(0, 1000 * 512);
        let source = Memory::holding(Origin::Device, &bytes);
        let target = Memory::new(Origin::Device, bytes.len());
        for at in (0..bytes.len()).step_by(512) {
            let blocks = [block(&source, at, target.address() + at, 512)];
            assert_eq!(rig.start(Op::Put, &[], &blocks), Ok(Sent::Queued));
        }
        assert_eq!(rig.iface().arm(), Rest::Busy);
        rig.finish();
        assert_eq!(rig.iface().arm(), Rest::Idle);
        assert!(target.to_vec() == bytes);
        // The first put finds the device idle, and starts at once.
        assert!(counts().is_none_or(|counts| counts.copies + counts.launches == 2));
    });
}

#[test]
fn polling_between_small_puts_does_not_give_each_a_launch() {
    alone(&[("FERRUX_TEST_CUDA", stand_in())], || {
        let mut rig = Rig::looped(&COPY);
        let source = Memory::holding(Origin::Device, &pattern(0, 300));
        let target = Memory::new(Origin::Device, 300);
        for at in 0..300 {
            let blocks = [block(&source, at, target.address() + at, 1)];
            rig.start(Op::Put, &[], &blocks).unwrap();
            rig.worker.progress(&mut rig.ends);
        }
        rig.finish();
        assert_eq!(target.to_vec(), pattern(0, 300));
        // The stand-in ends a launch at the third poll.
        assert!(counts().unwrap().launches <= 101);
    });
}

#[test]
fn a_flood_without_progress_loses_nothing() {
    let mut rig = Rig::looped(&COPY);
    let bytes = pattern(0, 100_000 * 16);
    let source = Memory::holding(Origin::Device, &bytes);
    let target = Memory::new(Origin::Device, bytes.len());
    for at in (0..bytes.len()).step_by(16) {
        let blocks = [block(&source, at, target.address() + at, 16)];
        assert_eq!(rig.start(Op::Put, &[], &blocks), Ok(Sent::Queued));
    }
    rig.finish();
    assert!(target.to_vec() == bytes);
}

#[test]
fn a_dropped_worker_leaves_no_copy_running() {
    let mut rig = Rig::looped(&COPY);
    let source = Memory::holding(Origin::Device, &[1; 64]);
    let target = Memory::holding(Origin::Device, &[0; 64]);
    for at in [0, 32] {
        let blocks = [block(&source, at, target.address() + at, 32)];
        rig.start(Op::Put, &[], &blocks).unwrap();
    }
    drop(rig);
    assert_eq!(target.to_vec(), [1; 64]);
}

#[test]
fn a_refused_copy_ends_with_an_error_and_the_link_lives_on() {
    alone(&[], || {
        let mut rig = Rig::looped(&COPY);
        let [source, target] = [(); 2].map(|()| Memory::holding(Origin::Device, &[5; 64]));
        let too_long = [block(&source, 0, target.address(), 1 << 30)];
        assert_eq!(rig.start(Op::Put, &[], &too_long), Ok(Sent::Queued));
        crate::process::until(|| rig.worker.progress(&mut rig.ends) > 0);
        assert_eq!(rig.ends.0, [(0, Err(Status::InvalidParam))]);
        rig.ends.0[0].1 = Ok(());
        rig.run(Op::Put, &[], &[block(&source, 0, target.address(), 64)]);
    });
}
