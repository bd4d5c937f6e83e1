//! A PostgreSQL server whose changes Debezium can read.

use std::process::Command;

use tempfile::TempDir;

use crate::port::unused_address;
use crate::tools::{installed, isolated};
use crate::{Process, TerminateOnDrop};

/// A server on loopback, in which the user `postgres` needs no password. Needs [`Tool::Postgres`](crate::Tool).
///
/// When it is dropped it waits for its clients to leave, so they must be dropped first.
pub struct Postgres {
    _server: TerminateOnDrop,
    port: String,
    _home: TempDir,
}

impl Postgres {
    /// Creates an empty cluster, and waits until its server accepts connections.
    pub fn start() -> Self {
        let (home, address) = (TempDir::new().expect("create the server's directory"), unused_address());
        let (host, port) = address.split_once(':').expect("a host and a port");
        let mut initdb = unprivileged("initdb");
        initdb.args(["--username=postgres", "--auth=trust", "--encoding=UTF8", "--no-locale", "--no-sync"]);
        Process::run(initdb.arg(home.path()), []).success();

        let mut postgres = unprivileged("postgres");
        postgres.arg("-D").arg(home.path()).args(["-h", host, "-p", port, "--unix_socket_directories="]);
        let mut server = Process::spawn(postgres.args(["--wal_level=logical", "--fsync=off", "--timezone=UTC"]));
        server.wait_for("PostgreSQL accepts connections", |server| {
            server.stderr().contains("ready to accept connections").then_some(())
        });
        Self { _server: TerminateOnDrop(server), port: port.to_owned(), _home: home }
    }

    pub fn port(&self) -> &str {
        &self.port
    }

    /// Runs statements in the database `postgres`, and returns the rows that they give, one on each line.
    #[track_caller]
    pub fn run(&self, sql: &str) -> String {
        let mut psql = isolated(installed("postgres/bin/psql"));
        psql.args(["--no-psqlrc", "--quiet", "--no-align", "--tuples-only", "--set=ON_ERROR_STOP=1"]);
        psql.arg(format!("postgresql://postgres@127.0.0.1:{}/postgres?client_encoding=UTF8", self.port));
        Process::run(&mut psql, sql).success()
    }
}

/// PostgreSQL's server refuses to run as root, so root runs it as `nobody` in a user namespace. Really changing the
/// user would not do, because the tools may be in a home directory that only root can read.
fn unprivileged(program: &str) -> Command {
    let program = installed("postgres/bin").join(program);
    if !rustix::process::geteuid().is_root() {
        return isolated(program);
    }
    let mut command = isolated("unshare");
    command.arg("--map-user=nobody").arg(program);
    command
}
