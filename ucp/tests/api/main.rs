//! The public API, on every route between two workers.

#[macro_use]
mod harness;

mod active;
mod admission;
mod cancel;
mod cards;
mod datatypes;
mod death;
mod detours;
mod examples;
mod exchanges;
mod fabrics;
mod flood;
mod futures;
mod keys;
mod listeners;
mod matching;
mod memory;
mod pairing;
mod process;
mod rails;
mod rma;
mod rows;
mod setup;
mod sleep;
mod soundness;
mod streams;
mod synchronous;
mod tags;
mod threads;
