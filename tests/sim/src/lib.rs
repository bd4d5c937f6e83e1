//! The deterministic simulation. It runs a whole cluster on one thread in virtual time, injects faults, and checks the
//! log's guarantees. The nodes are those of `siltlog serve`, without their sockets.
//!
//! One seed decides everything, down to the order in which tasks run, so `tests/simulate SEED` replays a failure
//! exactly.
//!
//! # How a run goes
//!
//! `run.rs` has these steps, and `seeds.rs` has the tests that call it.
//!
//! 1. **Setup.** The seed draws a `RunConfig` (`world.rs`): the nodes, their settings, and the rate of each kind of
//!    fault. A command creates the topics in `topics.rs`.
//! 2. **The fault phase.** For 20 s the clients in `clients/` use the cluster while faults are injected into the store
//!    (`bucket.rs`), the peer channel (`network.rs`), the clocks (`clocks.rs`) and whole processes (`nemesis.rs`). The
//!    models in `checkers/` see every commit and what the clients are told, and panic as soon as a guarantee is broken.
//! 3. **Liveness.** The faults stop. Every batch must get a response, and every writer must accept new records.
//! 4. **The audit.** A new process, which has only the bucket, must find every record and no damage.
//! 5. **Quiescence.** The cluster must stop writing to the store, and its nodes must agree on which nodes there are.
//!
//! `outage.rs` is a second kind of run, whose only fault is a long outage of the store. `tables/` is a third, which has
//! the same faults as the first but other clients. `sample_stores.rs` is a fixed script that writes the stores in
//! `tests/fixtures/`. `mirror.rs` is a run with the same faults, in which mirrors copy a model of a Kafka cluster.
//!
//! # How a feature joins
//!
//! 1. If it needs a topic of its own, name that in `topics.rs` and create it in `clients::operator::create_topics`.
//! 2. Add a client to `clients/`, and start it in `run::fault_phase`. It should start new work only while
//!    `World::faults_enabled` is true. It calls a node with `process.pid.run(...)`, so that the call is paused and
//!    killed with that node.
//! 3. Add a model to `checkers/` that asserts what must hold. The client tells it what it asked for and was told, and
//!    `TrueChain::on_put` gives it each fact as that is committed.
//! 4. Put what must eventually happen in `run::check_liveness`, and what must be true at the end in `run::audit`.
//! 5. If the feature has a check that prevents loss or corruption, make that a `Guard`, and add a row to the tables in
//!    `seeds.rs` and `docs/testing.md`. A test then proves that the simulation fails without the check.
//! 6. If it stores a new kind of fact or object, make `sample_stores.rs` write one.
//!
//! To keep runs repeatable, take random numbers only from the `World` and time only from tokio, spawn tasks only
//! through a `Pid`, and never iterate over a hash map.

#![cfg(test)]

mod bucket;
mod checkers;
mod clients;
mod clocks;
mod executor;
mod mirror;
mod nemesis;
mod network;
mod outage;
mod process;
mod run;
mod sample_stores;
mod seeds;
mod tables;
mod topics;
mod upgrade;
mod world;
