//! The flags of `siltlog serve` that make it safe on a shared network: logins, TLS and limits.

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
    /// Require clients to log in as a user of `siltlog user`, and allow them only what `siltlog acl` grants
    #[arg(long, env = "SILTLOG_AUTH", value_parser = BoolishValueParser::new())]
    pub auth: bool,
    /// Listen beyond loopback without --auth, so that whoever reaches this node can read and delete everything
    #[arg(long, env = "SILTLOG_ALLOW_ANONYMOUS", value_parser = BoolishValueParser::new())]
    allow_anonymous: bool,
    /// Use TLS on every port, with the certificate chain in this PEM file. If the file changes, new connections get it
    /// within seconds
    #[arg(long, env = "SILTLOG_TLS_CERT", hide_env_values = true, value_name = "FILE", requires = "tls_key")]
    tls_cert: Option<PathBuf>,
    /// The certificate's private key, in PEM with no passphrase
    #[arg(long, env = "SILTLOG_TLS_KEY", hide_env_values = true, value_name = "FILE", requires = "tls_cert")]
    tls_key: Option<PathBuf>,
    /// The most connections at each port [default: 20000, or as many as the limit on open files allows]
    #[arg(long, env = "SILTLOG_MAX_CONNECTIONS", value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    max_connections: Option<u32>,
    /// The most connections at each port from one address [default: three quarters of --max-connections]
    #[arg(long, env = "SILTLOG_MAX_CONNECTIONS_PER_HOST", value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    max_connections_per_host: Option<u32>,
    /// The size of the largest Kafka request or HTTP body. It can only be lowered, and an HTTP body of records has at
    /// most 64MiB
    #[arg(long, env = "SILTLOG_MAX_REQUEST_SIZE", default_value = "100MiB", value_name = "SIZE", value_parser = request_size)]
    max_request_size: usize,
    /// How long a connection may go without a request; an HTTP connection gets 2m at most
    #[arg(long, env = "SILTLOG_IDLE_TIMEOUT", default_value = "10m", value_name = "DURATION", value_parser = idle_timeout)]
    idle_timeout: Duration,
    /// The most idempotent producers that the store remembers. A producer counts once for each partition that it has
    /// written to
    #[arg(long, env = "SILTLOG_MAX_PRODUCERS", default_value_t = MAX_PRODUCERS, value_name = "N", value_parser = clap::value_parser!(u64).range(1..))]
    pub max_producers: u64,
    /// The most members in a consumer group that this node coordinates; Kafka's group.max.size
    #[arg(long, env = "SILTLOG_MAX_GROUP_MEMBERS", default_value_t = MAX_MEMBERS as u32, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    pub max_group_members: u32,
}

/// The certificate and the limits that the flags come to.
pub struct Safety {
    pub tls: Option<Tls>,
    pub limits: Limits,
}

/// All clients come back at once after a restart, and those beyond the default backlog of 128 would wait for seconds.
const LISTEN_BACKLOG: i32 = 4096;
/// This many file descriptors are kept for the cache and the store, so that a flood of connections cannot stop commits.
const RESERVED_FILES: u64 = 2000;

impl SafetyArgs {
    /// Raises the process's limit on open files, derives the limits on connections from it, and loads the certificate.
    pub fn prepare(&self) -> Result<Safety> {
        let conflict = "--auth lets in no anonymous client; leave out one of it and --allow-anonymous";
        ensure!(!(self.auth && self.allow_anonymous), BadUsage(conflict.into()));
        let files = rlimit::increase_nofile_limit(u64::MAX);
        let files = files.inspect_err(|error| tracing::warn!("cannot raise the limit on open files: {error}")).ok();
        let sockets = files.map_or(u64::MAX, |files| files - RESERVED_FILES.min(files / 2)) as usize;
        // By default, no one port may take all the sockets from the others.
        let default_connections = (sockets - sockets / 8).min(Limits::CONNECTIONS);
        let connections = self.max_connections.map_or(default_connections, |count| count as usize);
        let connections_per_host =
            self.max_connections_per_host.map_or(connections - connections / 4, |count| count as usize);
        let limits = Limits {
            connections,
            connections_per_host,
            sockets,
            request_bytes: self.max_request_size,
            idle_timeout: self.idle_timeout,
        };
        let files = self.tls_cert.as_ref().zip(self.tls_key.as_ref());
        Ok(Safety { tls: files.map(|(certificate, key)| Tls::load(certificate, key)).transpose()?, limits })
    }

    /// Opens a port for clients. An address beyond loopback needs `--auth` or `--allow-anonymous`. `flag` is the flag
    /// that gave the address, which errors name.
    pub async fn listen(&self, address: &str, flag: &str) -> Result<TcpListener> {
        let failure = || format!("cannot listen on {address} (choose another with {flag})");
        let resolved: Vec<SocketAddr> = tokio::net::lookup_host(address).await.with_context(failure)?.collect();
        if !resolved.iter().all(|address| address.ip().to_canonical().is_loopback()) {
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
        let listener = TcpListener::bind(&resolved[..]).await.with_context(failure)?;
        socket2::SockRef::from(&listener).listen(LISTEN_BACKLOG)?;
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
