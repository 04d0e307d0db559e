//! Ferrux protocols: fast messaging and remote memory access, for host and GPU memory.
