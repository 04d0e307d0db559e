//! Runs the crate `conformance` on every transport, which joins it with a line below. The modules
//! test what is particular to one.

mod local;
mod rdma;
mod tcp;

use conformance::group;
use conformance::harness::{Subject, allocations};
use gpu_tests::{GDR_LIBRARY_SETTING, Vendor, gdr_stand_in};
use uct::MemoryType::{self, Cuda, CudaManaged, Host, Musa, Rocm, Supa};

#[global_allocator]
static ALLOCATOR: allocations::Counting = allocations::Counting;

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
            conformance::$file::$check(&subject());
        }
    };
}

/// Each line is `module [attributes of its tests] = subject => groups;`.
macro_rules! transports {
    ($($module:ident $with:tt = $subject:expr => $($group:ident)+;)+) => {$(
        mod $module {
            use super::*;

            fn subject() -> Subject {
                let groups = vec![$(stringify!($group)),+];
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
