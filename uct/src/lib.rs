//! Ferrux transports: memory domains and interfaces.
