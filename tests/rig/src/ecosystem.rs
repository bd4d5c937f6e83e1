//! What is built on Kafka's clients: Streams, Connect, MirrorMaker 2 and Spark.

use std::fs;
use std::io::{self, Read, Write};
use std::net::TcpStream;
use std::ops::Range;
use std::process::Command;

use serde_json::Value;
use tempfile::TempDir;

use crate::client::parse_records;
use crate::port::unused_address;
use crate::tools::{BRIEF_JVM, installed, java_of, python_of};
use crate::wait::PATIENCE;
use crate::{Position, Process, Record, Tool};

/// The Streams application `tests/clients/streams/Counts.java`. Needs [`Tool::Streams`].
pub fn streams_counts(input: &str, output: &str, state: &TempDir) -> Command {
    // RocksDB unpacks its library, which a killed JVM leaves behind.
    let scratch = format!("-Djava.io.tmpdir={}", state.path().display());
    let mut counts = java_of(Tool::Streams, &[BRIEF_JVM, &[&scratch]].concat(), "Counts");
    counts.args([input, output]).arg(format!("state.dir={}", state.path().display()));
    counts
}

/// What Spark's Kafka source reads between two times: first as a batch, then as a stream, which has no end time.
/// Needs [`Tool::Spark`].
pub fn spark_replay(address: &str, topic: &str, times_ms: Range<i64>) -> [Vec<(Position, Record)>; 2] {
    ["batch", "stream"].map(|how| {
        let home = TempDir::new().expect("create Spark's directory");
        let mut spark = python_of(&installed("spark/venv"), "spark_replay.py");
        spark.current_dir(&home).env("SPARK_LOCAL_IP", "127.0.0.1").env("SPARK_LOCAL_HOSTNAME", "localhost");
        // Spark's scripts find their own home by running a Python, which must be the one that has PySpark.
        spark.env("PYSPARK_PYTHON", installed("spark/venv/bin/python")).arg(installed("spark/jars"));
        spark.args([how, address, topic]).args([times_ms.start, times_ms.end].map(|time| time.to_string()));
        parse_records(Process::run(&mut spark, []))
    })
}

/// A process of Connect's runtime, with its REST server on loopback. Needs [`Tool::Connect`].
pub struct Worker {
    process: Process,
    command: Command,
    rest_address: String,
    _home: TempDir,
}

impl Worker {
    /// What `connect-distributed.sh` runs, on these `name=value` lines.
    pub fn connect(properties: &str) -> Self {
        Self::start("org.apache.kafka.connect.cli.ConnectDistributed", properties)
    }

    /// What `connect-mirror-maker.sh` runs, on these `name=value` lines.
    pub fn mirror_maker(properties: &str) -> Self {
        Self::start("org.apache.kafka.connect.mirror.MirrorMaker", properties)
    }

    fn start(class: &str, properties: &str) -> Self {
        let (home, rest_address) = (TempDir::new().expect("create the worker's directory"), unused_address());
        // Otherwise it scans every jar for plugins.
        let properties = format!("{properties}\nlisteners=http://{rest_address}\nplugin.discovery=service_load\n");
        fs::write(home.path().join("worker.properties"), properties).expect("write the worker's settings");
        let mut command = java_of(Tool::Connect, BRIEF_JVM, class);
        command.arg("worker.properties").current_dir(&home);
        Self { process: Process::spawn(&mut command), command, rest_address, _home: home }
    }

    /// Creates a connector, once the worker is ready to.
    #[track_caller]
    pub fn create_connector(&mut self, name: &str, config: &Value) {
        self.wait_until_healthy();
        // It refuses with 409 during a rebalance.
        let (path, address) = (format!("/connectors/{name}/config"), self.rest_address.clone());
        let (status, body) = self.wait_for("it takes the connector", || {
            Some(request(&address, "PUT", &path, &config.to_string()).expect("an answer")).filter(|got| got.0 != 409)
        });
        assert_eq!(status, 201, "{body}");
    }

    /// The answer of its REST API.
    #[track_caller]
    pub fn get(&mut self, path: &str) -> Value {
        self.wait_until_healthy();
        let (status, body) = request(&self.rest_address, "GET", path, "").expect("an answer");
        assert_eq!(status, 200, "{body}");
        serde_json::from_str(&body).expect("an answer in JSON")
    }

    /// Polls until `attempt` gives a value, and fails as soon as the worker has exited or one of its tasks has failed.
    #[track_caller]
    pub fn wait_for<T>(&mut self, what: &str, mut attempt: impl FnMut() -> Option<T>) -> T {
        self.process.wait_for(what, |process| {
            assert!(!process.stderr().contains("unrecoverable exception"), "a task failed before {what}");
            attempt()
        })
    }

    /// SIGKILL.
    pub fn kill(&mut self) {
        self.process.kill();
    }

    /// SIGTERM, and the wait for its exit.
    pub fn terminate(&mut self) {
        self.process.terminate();
    }

    /// Starts a stopped worker again, with the same settings.
    pub fn restart(&mut self) {
        assert!(!self.process.is_running(), "kill or terminate the worker first");
        self.process = Process::spawn(&mut self.command);
    }

    #[track_caller]
    fn wait_until_healthy(&mut self) {
        let address = self.rest_address.clone();
        self.wait_for("it is healthy", || request(&address, "GET", "/health", "").ok().filter(|got| got.0 == 200));
    }
}

/// Gives the status and the body. In HTTP/1.0 the body is all that follows the headers.
fn request(address: &str, method: &str, path: &str, body: &str) -> io::Result<(u16, String)> {
    let mut socket = TcpStream::connect(address)?;
    socket.set_read_timeout(Some(PATIENCE))?;
    let headers = format!("Host: {address}\r\nContent-Type: application/json\r\nContent-Length: {}", body.len());
    socket.write_all(format!("{method} {path} HTTP/1.0\r\n{headers}\r\n\r\n{body}").as_bytes())?;
    let mut answer = String::new();
    socket.read_to_string(&mut answer)?;
    let parse = || Some((answer.split(' ').nth(1)?.parse().ok()?, answer.split_once("\r\n\r\n")?.1.to_owned()));
    parse().ok_or_else(|| io::Error::other(format!("not HTTP: {answer:?}")))
}
