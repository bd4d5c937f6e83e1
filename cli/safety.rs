//! A server's flags for a shared network: logins, TLS and limits.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use clap::builder::BoolishValueParser;
use siltlog_groups::MAX_MEMBERS;
use siltlog_metadata::MAX_PRODUCERS;
use siltlog_server::Limits;
use siltlog_server::auth::Tls;
use tokio::net::TcpListener;

use crate::terminal::BadUsage;
use crate::values;

#[derive(clap::Args)]
#[command(next_help_heading = "Logins, TLS and limits")]
pub struct SafetyArgs {
    /// Let in only the users of `siltlog user`, to do only what `siltlog acl` allows
    #[arg(long, env = "SILTLOG_AUTH", value_parser = BoolishValueParser::new())]
    pub auth: bool,
    /// Listen beyond loopback without --auth, so that whoever reaches this node can read and delete everything
    #[arg(long, env = "SILTLOG_ALLOW_ANONYMOUS", value_parser = BoolishValueParser::new())]
    allow_anonymous: bool,
    /// Speak TLS on every port, with this chain in PEM. New connections get a changed file within seconds
    #[arg(long, env = "SILTLOG_TLS_CERT", hide_env_values = true, value_name = "FILE", requires = "tls_key")]
    tls_cert: Option<PathBuf>,
    /// Its private key, in PEM with no passphrase
    #[arg(long, env = "SILTLOG_TLS_KEY", hide_env_values = true, value_name = "FILE", requires = "tls_cert")]
    tls_key: Option<PathBuf>,
    /// At each port [default: 20000, or as many as the limit on open files allows]
    #[arg(long, env = "SILTLOG_MAX_CONNECTIONS", value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    max_connections: Option<u32>,
    /// From one address [default: three quarters of --max-connections]
    #[arg(long, env = "SILTLOG_MAX_CONNECTIONS_PER_HOST", value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    max_connections_per_host: Option<u32>,
    /// The largest Kafka request or HTTP body
    #[arg(long, env = "SILTLOG_MAX_REQUEST_SIZE", default_value = "100MiB", value_name = "SIZE", value_parser = request_size)]
    max_request_size: usize,
    /// How long a connection may go without a request; an HTTP one gets 2m at most
    #[arg(long, env = "SILTLOG_IDLE_TIMEOUT", default_value = "10m", value_name = "DURATION", value_parser = idle_timeout)]
    idle_timeout: Duration,
    /// The idempotent producers that the store remembers, each counted once for every partition that it has written to
    #[arg(long, env = "SILTLOG_MAX_PRODUCERS", default_value_t = MAX_PRODUCERS, value_name = "N", value_parser = clap::value_parser!(u64).range(1..))]
    pub max_producers: u64,
    /// In one consumer group that this node coordinates; Kafka's group.max.size
    #[arg(long, env = "SILTLOG_MAX_GROUP_MEMBERS", default_value_t = MAX_MEMBERS as u32, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    pub max_group_members: u32,
}

pub struct Safety {
    pub tls: Option<Tls>,
    pub limits: Limits,
}

/// All clients come back at once after a restart, and those beyond the default of 128 would wait for seconds.
const ACCEPT_QUEUE: i32 = 4096;
/// For the cache and the store, so that a crowd at one port cannot stop commits.
const KEPT_FILES: u64 = 2000;

impl SafetyArgs {
    pub fn prepare(&self) -> Result<Safety> {
        let both = "--auth lets in no anonymous client; leave out one of it and --allow-anonymous";
        ensure!(!(self.auth && self.allow_anonymous), BadUsage(both.into()));
        let files = rlimit::increase_nofile_limit(u64::MAX);
        let files = files.inspect_err(|error| tracing::warn!("cannot raise the limit on open files: {error}")).ok();
        let sockets = files.map_or(u64::MAX, |files| files - KEPT_FILES.min(files / 2)) as usize;
        // One port leaves some for the others.
        let usual = (sockets - sockets / 8).min(Limits::CONNECTIONS);
        let connections = self.max_connections.map_or(usual, |count| count as usize);
        let connections_per_host =
            self.max_connections_per_host.map_or(connections - connections / 4, |count| count as usize);
        let limits = Limits {
            connections,
            connections_per_host,
            sockets,
            request_bytes: self.max_request_size,
            idle: self.idle_timeout,
        };
        let files = self.tls_cert.as_ref().zip(self.tls_key.as_ref());
        Ok(Safety { tls: files.map(|(certificate, key)| Tls::load(certificate, key)).transpose()?, limits })
    }

    pub async fn listen(&self, address: &str, flag: &str) -> Result<TcpListener> {
        let failure = || format!("cannot listen on {address} (choose another with {flag})");
        let wanted: Vec<SocketAddr> = tokio::net::lookup_host(address).await.with_context(failure)?.collect();
        if !wanted.iter().all(|address| address.ip().to_canonical().is_loopback()) {
            let danger = format!("whoever reaches {flag} {address} can read, write and delete every topic");
            ensure!(
                self.auth || self.allow_anonymous,
                BadUsage(format!("{danger}; add --auth, or else --allow-anonymous"))
            );
            if !self.auth {
                tracing::warn!("there are no logins: {danger}");
            } else if self.tls_cert.is_none() {
                tracing::warn!("without --tls-cert, passwords and records reach {flag} {address} unencrypted");
            }
        }
        let listener = TcpListener::bind(&wanted[..]).await.with_context(failure)?;
        socket2::SockRef::from(&listener).listen(ACCEPT_QUEUE)?;
        Ok(listener)
    }
}

fn request_size(text: &str) -> Result<usize, String> {
    let size = values::size_of_at_least(text, 64 << 10)?;
    usize::try_from(size).ok().filter(|size| *size <= Limits::REQUEST_BYTES).ok_or("it must be at most 100MiB".into())
}

fn idle_timeout(text: &str) -> Result<Duration, String> {
    let allowed = Duration::from_secs(1)..=Duration::from_secs(24 * 60 * 60);
    Some(values::duration(text)?).filter(|idle| allowed.contains(idle)).ok_or("it must be from 1s to 1d".into())
}
