//! perftest's flags for GPU memory.

use gpu_tests::Vendor;

use crate::support::{Tool, perf};

fn on(vendor: Vendor, flags: &str) -> Tool {
    let (setting, library) = vendor.driver();
    let flags = flags.replace("VENDOR", vendor.name());
    perf(&format!("--local --verify -n 5 -w 0 -s 70k {flags}")).env(&setting, library)
}

#[test]
fn each_vendors_memory_is_chosen_by_type_index_or_bus_id() {
    for vendor in [&[Vendor::Cuda][..], &Vendor::FORWARDED].concat() {
        for flags in [
            "-m VENDOR",
            "--use_VENDOR=1 --use_VENDOR_dmabuf -t ucp_put_lat --write_with_imm",
            "--use_VENDOR_bus_id=0000:3C:00.0 -t ucp_put_bw --write_with_imm",
        ] {
            let row = &on(vendor, flags).json()["results"][0];
            assert_eq!(row["transport"], format!("{}_ipc", vendor.name()));
        }
        on(vendor, "--use_VENDOR=2").fails("choose from 0 (0000:3b:00.0), 1");
        on(vendor, "--use_VENDOR_bus_id=0000:01:00.0").fails("there is no");
    }
}

#[test]
fn dmabuf_is_required_when_asked_for() {
    let flags = "--use_VENDOR=0 --use_VENDOR_dmabuf --use_VENDOR_pcie_mapping";
    for vendor in [Vendor::Cuda, Vendor::Musa] {
        on(vendor, flags).succeeds();
        let without = |flags| on(vendor, flags).env("STANDIN_FAULTS", "dmabuf");
        without(flags).fails("as a DMA-BUF: the GPU, or its kernel module, does not support");
        without("--use_VENDOR=0").succeeds();
    }
    on(Vendor::Cuda, "-m cuda-managed --use_cuda_dmabuf").fails("managed memory");
}

#[test]
fn polling_device_memory_is_refused_before_any_driver_is_opened() {
    for flags in [
        "-t ucp_put_lat -m cuda",
        "-t ucp_put_lat -m host,cuda-managed",
        "-t ucp_put_lat --use_musa=0",
        "-t ucp_put_lat --use_supa_bus_id=0000:3b:00.0",
        "-t put_lat -x rocm_ipc --use_rocm=0",
    ] {
        perf(&format!("--local {flags}")).fails("--write_with_imm");
    }
    perf("--local -t ucp_put_lat --write_with_imm --verify -n 20").succeeds();
}

#[test]
fn a_missing_driver_is_named() {
    for (flags, library) in [
        ("--use_cuda=0", "libabsent.so"),
        ("-m musa", "libmusa.so"),
        ("--use_supa=0", "libsupa.so"),
        ("-m host,rocm", "libamdhip64.so"),
    ] {
        perf(&format!("--local {flags}")).fails(library);
    }
}

#[test]
fn flags_that_disagree_are_refused() {
    for (flags, reason) in [
        (
            "--use_cuda=0 --use_musa=0",
            "either --use_cuda or --use_musa",
        ),
        (
            "--use_supa=0 --use_supa_bus_id=3b:00.0",
            "either --use_supa or",
        ),
        ("--use_musa_dmabuf", "needs --use_musa or --use_musa_bus_id"),
        (
            "--use_musa=0 --use_musa_pcie_mapping",
            "needs --use_musa_dmabuf",
        ),
        ("--use_rocm=0 -m cuda", "needs rocm memory"),
        ("--use_cuda=-1", "expected a whole number"),
        ("--use_cuda_bus_id=7", "expected a PCI bus id"),
        ("-t tag_lat --write_with_imm", "is for ucp_put_lat"),
    ] {
        perf(&format!("--local {flags}")).fails(reason);
    }
}
