//! Device memory as a network card would register it.

use std::fs::{self, File};
use std::io::{Seek, SeekFrom};
use std::os::fd::AsRawFd;

use gpu_tests::{Memory, Origin, Vendor, counts, current_context, stand_in};
use ucs::Status;
use uct::{DmaBuf, MemoryDomain};

use crate::process::alone;
use crate::rig::open_for;

fn export(domain: &dyn MemoryDomain, memory: &Memory) -> ucs::Result<DmaBuf> {
    domain.export_dmabuf(memory.address() + 5000..memory.address() + memory.size())
}

fn name(buffer: &DmaBuf) -> String {
    let path = fs::read_link(format!("/proc/self/fd/{}", buffer.file.as_raw_fd()));
    path.unwrap().display().to_string()
}

#[test]
fn every_vendor_exports_the_pages_of_a_range() {
    const LEN: usize = 2 * Memory::CHUNK;
    let page = rustix::param::page_size() as u64;
    for vendor in [&[Vendor::Cuda][..], &Vendor::FORWARDED].concat() {
        let domain = open_for(vendor, "copy", &[]);
        let buffer = export(&*domain, &Memory::new(Origin::Device, LEN)).unwrap();
        assert!(name(&buffer).contains("dmabuf"), "{}", name(&buffer));
        assert_eq!(buffer.offset, 5000 % page);
        let len = File::from(buffer.file).seek(SeekFrom::End(0)).unwrap();
        assert_eq!(len, LEN as u64 - 5000 / page * page, "{vendor:?}");

        for origin in [Origin::Host, Origin::Pinned, Origin::Managed] {
            let error = export(&*domain, &Memory::new(origin, LEN)).unwrap_err();
            assert_eq!(error.status(), Status::Unsupported, "{error}");
        }
    }
    assert_eq!(current_context(), 0);
}

#[test]
fn the_pcie_mapping_is_asked_for_where_the_vendor_has_it() {
    alone(&[("FERRUX_TEST_CUDA", stand_in())], || {
        let memory = Memory::new(Origin::Device, 1 << 20);
        let over_pcie = |vendor| {
            export(
                &*open_for(vendor, "copy", &[("PCIE_MAPPING", "y")]),
                &memory,
            )
        };
        for vendor in [Vendor::Cuda, Vendor::Musa, Vendor::Hip] {
            assert!(name(&over_pcie(vendor).unwrap()).contains("over PCIe"));
        }
        let error = over_pcie(Vendor::Supa).unwrap_err().to_string();
        assert!(error.contains("UCX_SUPA_PCIE_MAPPING"), "{error}");
    });
}

#[test]
fn a_refusal_says_why_and_whether_peer_memory_may_be_tried() {
    let variables = [
        ("FERRUX_TEST_CUDA", stand_in()),
        ("STANDIN_FAULTS", "dmabuf"),
    ];
    alone(&variables, || {
        let memory = Memory::new(Origin::Device, 1 << 20);
        for (setting, required, why) in [
            ("try", false, "does not support"),
            (" Y ", true, "does not support"),
            ("n", false, "UCX_CUDA_COPY_DMABUF is off"),
        ] {
            let domain = open_for(Vendor::Cuda, "copy", &[("COPY_DMABUF", setting)]);
            let error = export(&*domain, &memory).unwrap_err();
            assert_eq!(domain.requires_dmabuf(), required);
            assert!(error.to_string().contains(why), "{error}");
        }
    });
}

#[test]
fn a_placement_covers_the_range_and_changes_when_any_of_it_is_freed() {
    const CHUNK: usize = Memory::CHUNK;
    let domain = open_for(Vendor::Cuda, "copy", &[]);
    let locate = |memory: &Memory, at, len| {
        let start = memory.address() + at;
        domain.locate(start..start + len)
    };
    let plain = Memory::new(Origin::Device, CHUNK);
    let first = locate(&plain, 9, 9).unwrap();
    assert_eq!(first.bounds, plain.address()..plain.address() + CHUNK);
    assert!(counts().is_none() || first.bus_id == Some("0000:3b:00.0"));
    assert_eq!(locate(&plain, 9, CHUNK), None);
    drop(plain);
    let second = locate(&Memory::new(Origin::Device, CHUNK), 9, 9);
    assert_ne!(second.unwrap().id, first.id);

    let chunks = Memory::new(Origin::Virtual, 3 * CHUNK);
    let both = || locate(&chunks, 2 * CHUNK - 1, 2).unwrap();
    let (before, start) = (both(), chunks.address());
    assert_eq!(before.bounds, start + CHUNK..start + 3 * CHUNK);
    chunks.replace_chunk(0);
    assert_eq!(both(), before);
    chunks.replace_chunk(2);
    assert_ne!(both().id, before.id);
    assert_eq!(locate(&Memory::new(Origin::Managed, 8), 0, 8), None);
}
