//! Lets any test use GPU memory, with or without a GPU.
//!
//! Tests run on a stand-in for NVIDIA's driver, which is compiled on first use. With
//! `FERRUX_TEST_CUDA=libcuda.so.1` they run on the real one. The other vendors' drivers are thin
//! layers over whichever that is, so a [`Memory`] belongs to all of them.

mod cuda;
mod libraries;

pub use cuda::{Counts, Memory, Origin, card_window, counts, current_context, devices, use_device};
pub use libraries::{GdrCounts, Vendor, gdr_counts, gdr_stand_in, library, stand_in};

/// The setting that must be given [`library`].
pub const LIBRARY_SETTING: &str = "UCX_CUDA_DRIVER_LIBRARY";
/// The setting that must be given [`gdr_stand_in`].
pub const GDR_LIBRARY_SETTING: &str = "UCX_GDR_COPY_LIBRARY";
