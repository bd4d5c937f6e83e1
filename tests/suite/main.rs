//! The `siltlog` binary as its users meet it. One test binary, so that it is linked once and heavy tests take turns.

mod admin_apis;
mod bills;
mod cache;
mod cluster;
mod codecs;
mod commands;
mod compaction;
mod compactors;
mod consumers;
mod copier;
mod corruption;
mod deploy;
mod differential;
mod ecosystem;
mod examples;
mod export;
mod faults;
mod fixtures;
mod flights;
mod groups;
mod http;
mod input;
mod malformed;
mod manual;
mod margins;
mod protocol;
mod rebuild;
mod requests;
mod security;
mod tools;
mod transactions;
mod transactor;
mod turmoil;
mod upkeep;
mod wire;

const BINARY: &str = env!("CARGO_BIN_EXE_siltlog");
