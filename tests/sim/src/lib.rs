//! A whole cluster on one thread, in virtual time: the real nodes of `siltlog serve`, without their sockets, over a faulty store
//! and a faulty network, with crashes, pauses and wrong clocks. One seed decides everything, down to the order in which
//! tasks run.
//!
//! A feature joins by adding a client to `clients/`, and what must hold of it to `history.rs`, `ledger.rs` or `journal.rs`.

#![cfg(test)]

mod bucket;
mod chain;
mod clients;
mod clocks;
mod executor;
mod history;
mod journal;
mod ledger;
mod nemesis;
mod network;
mod outage;
mod process;
mod run;
mod seeds;
mod specimen;
mod upgrade;
mod world;
