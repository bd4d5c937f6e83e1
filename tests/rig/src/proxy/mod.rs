//! An HTTP proxy in front of MinIO that counts requests, delays them as S3 would, and makes them fail.

mod delay;
mod fault;
mod relay;
mod request;
#[cfg(test)]
mod tests;

use std::sync::Arc;

pub use fault::{Fault, Faults};
use parking_lot::Mutex;
use rand::SeedableRng;
use rand::rngs::StdRng;
pub use request::{MultipartStep, Request, RequestKind, RequestTotals};
use tokio::net::TcpListener;
use tokio::task::JoinHandle;

use crate::RUNTIME;

/// A running proxy. Its faults and delays are seeded, so they repeat from run to run as far as the order of requests
/// does.
pub struct Proxy {
    address: String,
    state: Arc<Mutex<State>>,
    server: JoinHandle<()>,
}

struct State {
    faults: Faults,
    fault_rng: StdRng,
    /// This is `Some` while the S3 model is on.
    delay_rng: Option<StdRng>,
    /// How many times longer than the model's a request takes.
    slowness: u32,
    requests: Vec<Request>,
    history: fault::History,
}

impl Proxy {
    pub fn start(minio_address: &str) -> Self {
        let listener = RUNTIME.block_on(TcpListener::bind("127.0.0.1:0")).expect("bind the proxy");
        let address = listener.local_addr().expect("the proxy's address").to_string();
        let fault_rng = StdRng::seed_from_u64(0);
        let state = State {
            faults: Faults::default(),
            fault_rng,
            delay_rng: None,
            slowness: 1,
            requests: Vec::new(),
            history: Default::default(),
        };
        let state = Arc::new(Mutex::new(state));
        let server = RUNTIME.spawn(relay::Relay::new(minio_address, state.clone()).serve(listener));
        Self { address, state, server }
    }

    pub fn address(&self) -> &str {
        &self.address
    }

    /// From now on, requests take as long as the S3 model says.
    pub fn model_s3(&self, seed: u64) {
        self.model_slow_s3(seed, 1);
    }

    /// From now on, requests take `slowness` times as long as the S3 model says.
    pub fn model_slow_s3(&self, seed: u64, slowness: u32) {
        let mut state = self.state.lock();
        (state.delay_rng, state.slowness) = (Some(StdRng::seed_from_u64(seed)), slowness);
    }

    /// Replaces the faults in force.
    pub fn inject(&self, faults: Faults) {
        self.state.lock().faults = faults;
    }

    pub fn clear_faults(&self) {
        self.inject(Faults::default());
    }

    /// Returns the requests since the last [`Self::clear`]. Each is logged before its client gets the response.
    pub fn requests(&self) -> Vec<Request> {
        self.state.lock().requests.clone()
    }

    pub fn totals(&self, kind: RequestKind) -> RequestTotals {
        self.state.lock().requests.iter().filter(|request| request.kind == kind).collect()
    }

    /// How many of [`Self::requests`] met `fault`.
    pub fn fault_count(&self, fault: Fault) -> usize {
        self.state.lock().requests.iter().filter(|request| request.fault == Some(fault)).count()
    }

    /// Forgets the requests so far.
    pub fn clear(&self) {
        self.state.lock().requests.clear();
    }
}

impl Drop for Proxy {
    fn drop(&mut self) {
        self.server.abort();
    }
}
