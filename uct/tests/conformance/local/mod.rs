//! What is particular to the transports within one host.

mod cma;
mod shared_memory;
mod shm;
