//! Sends requests to brokers by their addresses, over connections that are kept for the next request.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;

use kafka_protocol::protocol::Request;
use parking_lot::Mutex;
use siltlog_store::Host;

use super::ClientConfig;
use super::connection::Connection;
use crate::SourceError;

pub(super) struct Brokers {
    config: Mutex<ClientConfig>,
    host: Host,
    /// A request takes its connection out, so one that fails or is cancelled closes it.
    idle: Mutex<BTreeMap<String, Vec<Connection>>>,
}

const MAX_IDLE_PER_BROKER: usize = 8;

impl Brokers {
    pub fn new(config: ClientConfig, host: Host) -> Self {
        Self { config: Mutex::new(config), host, idle: Mutex::default() }
    }

    /// Sends the request that `build` makes for the newest of `versions` that the broker has. It may be sent twice.
    pub async fn send<R: Request + Send + Sync>(
        &self,
        address: &str,
        versions: RangeInclusive<i16>,
        build: impl Fn(i16) -> R,
    ) -> Result<R::Response, SourceError> {
        let mut reused = self.take_idle(address);
        loop {
            let is_reused = reused.is_some();
            let mut connection = match reused.take() {
                Some(connection) => connection,
                None => self.connect(address).await?,
            };
            let version = connection.version::<R>(&versions)?;
            let request = build(version);
            match connection.exchange(&request, version).await {
                Ok(response) => {
                    self.keep(address, connection);
                    return Ok(response);
                }
                // Brokers and load balancers close idle connections, which is no failure of the source.
                Err(SourceError::Unavailable(_)) if is_reused => _ = self.idle.lock().remove(address),
                Err(error) => return Err(error),
            }
        }
    }

    /// Closes the idle connections to brokers that have left the cluster.
    pub fn retain(&self, is_wanted: impl Fn(&str) -> bool) {
        self.idle.lock().retain(|address, _| is_wanted(address));
    }

    fn take_idle(&self, address: &str) -> Option<Connection> {
        let mut idle = self.idle.lock();
        let connections = idle.get_mut(address)?;
        connections.retain(|connection| !connection.is_expired());
        connections.pop()
    }

    fn keep(&self, address: &str, connection: Connection) {
        let mut idle = self.idle.lock();
        let connections = idle.entry(address.into()).or_default();
        if connections.len() < MAX_IDLE_PER_BROKER {
            connections.push(connection);
        }
    }

    async fn connect(&self, address: &str) -> Result<Connection, SourceError> {
        let config = self.config.lock().clone();
        let opened = Box::pin(Connection::open(address, &config, &self.host)).await;
        // Passwords and certificates are rotated under a mirror that runs for years. Files that are only half replaced
        // do not load, and are read again after the next failure.
        if let (Err(_), Some(path)) = (&opened, config.path)
            && let Ok(config) = self.host.offload(move || ClientConfig::load(&path)).await
        {
            *self.config.lock() = config;
        }
        opened
    }
}
