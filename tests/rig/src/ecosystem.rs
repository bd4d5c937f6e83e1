//! Software that is built on Kafka's clients: Streams, Connect, MirrorMaker 2 and Spark.

use std::fs;
use std::ops::Range;
use std::process::Command;

use serde_json::Value;
use tempfile::TempDir;

use crate::client::parse_records;
use crate::port::unused_address;
use crate::tools::{SHORT_LIVED_JVM, installed, java_of, python_of};
use crate::{Http, Position, Process, Record, Tool, Usage};

/// The Streams application `tests/clients/streams/Counts.java`. Needs [`Tool::Streams`].
pub fn streams_counts(input: &str, output: &str, state: &TempDir) -> Command {
    // RocksDB unpacks its library into the temporary directory, where a killed JVM would leave it behind.
    let scratch = format!("-Djava.io.tmpdir={}", state.path().display());
    let mut counts = java_of(Tool::Streams, &[SHORT_LIVED_JVM, &[&scratch]].concat(), "Counts");
    counts.args([input, output]).arg(format!("state.dir={}", state.path().display()));
    counts
}

/// Returns what Spark's Kafka source reads between two times: first as a batch, and then as a stream, which has no end
/// time. Needs [`Tool::Spark`].
pub fn spark_replay(address: &str, topic: &str, times_ms: Range<i64>) -> [Vec<(Position, Record)>; 2] {
    ["batch", "stream"].map(|mode| {
        let home = TempDir::new().expect("create Spark's directory");
        let mut spark = spark("spark_replay.py", home.path());
        spark.arg(installed("spark/jars"));
        spark.args([mode, address, topic]).args([times_ms.start, times_ms.end].map(|time| time.to_string()));
        parse_records(Process::run(&mut spark, []))
    })
}

/// Returns a command for a PySpark script in `tests/clients/python`. Spark leaves its files in `home`. Needs
/// [`Tool::Spark`].
pub fn spark(script: &str, home: &std::path::Path) -> Command {
    spark_of(Tool::Spark, script, home)
}

/// Like [`spark`], with Iceberg's jars in the folder that `ICEBERG_JARS` names. Needs [`Tool::Iceberg`].
pub fn iceberg_spark(script: &str, home: &std::path::Path) -> Command {
    let mut spark = spark_of(Tool::Iceberg, script, home);
    spark.env("ICEBERG_JARS", installed("iceberg/jars"));
    spark
}

fn spark_of(tool: Tool, script: &str, home: &std::path::Path) -> Command {
    let venv = tool.home().join("venv");
    let mut spark = python_of(&venv, script);
    spark.current_dir(home).env("SPARK_LOCAL_IP", "127.0.0.1").env("SPARK_LOCAL_HOSTNAME", "localhost");
    // Spark's scripts find their own home by running a Python, which must be the one that has PySpark.
    spark.env("PYSPARK_PYTHON", venv.join("bin/python"));
    spark
}

/// A process of Connect's runtime, with its REST server on loopback. Needs [`Tool::Connect`].
pub struct ConnectWorker {
    process: Process,
    command: Command,
    rest_address: String,
    _home: TempDir,
}

const MIRROR_MAKER: &str = "org.apache.kafka.connect.mirror.MirrorMaker";

impl ConnectWorker {
    /// Starts what `connect-distributed.sh` runs, with these `name=value` lines as its settings.
    pub fn connect(properties: &str) -> Self {
        Self::start("org.apache.kafka.connect.cli.ConnectDistributed", SHORT_LIVED_JVM, properties)
    }

    /// Starts what `connect-mirror-maker.sh` runs, with these `name=value` lines as its settings.
    pub fn mirror_maker(properties: &str) -> Self {
        Self::start(MIRROR_MAKER, SHORT_LIVED_JVM, properties)
    }

    /// Like [`Self::mirror_maker`], in a JVM with its optimising compiler and a large heap, as a benchmark needs it.
    pub fn production_mirror_maker(properties: &str) -> Self {
        Self::start(MIRROR_MAKER, &["-Xms1G", "-Xmx2G", "-XX:+UseG1GC"], properties)
    }

    pub fn usage(&self) -> Usage {
        self.process.usage()
    }

    fn start(class: &str, jvm_options: &[&str], properties: &str) -> Self {
        let (home, rest_address) = (TempDir::new().expect("create the worker's directory"), unused_address());
        // Without `service_load`, the worker scans every jar for plugins.
        let properties = format!("{properties}\nlisteners=http://{rest_address}\nplugin.discovery=service_load\n");
        fs::write(home.path().join("worker.properties"), properties).expect("write the worker's settings");
        let mut command = java_of(Tool::Connect, jvm_options, class);
        command.arg("worker.properties").current_dir(&home);
        Self { process: Process::spawn(&mut command), command, rest_address, _home: home }
    }

    /// Creates a connector, once the worker is ready to.
    #[track_caller]
    pub fn create_connector(&mut self, name: &str, config: &Value) {
        self.wait_until_healthy();
        // The worker responds with 409 during a rebalance.
        let (path, http) = (format!("/connectors/{name}/config"), Http::new(&self.rest_address));
        let put = || Some(http.send("PUT", &path, config.to_string())).filter(|response| response.status != 409);
        self.wait_for("it takes the connector", put).expect(201);
    }

    /// Sends a GET to the worker's REST API, and returns the response's JSON.
    #[track_caller]
    pub fn get(&mut self, path: &str) -> Value {
        self.wait_until_healthy();
        Http::new(&self.rest_address).get(path).ok()
    }

    /// Polls until `attempt` returns a value, and fails as soon as the worker has exited or one of its tasks has
    /// failed.
    #[track_caller]
    pub fn wait_for<T>(&mut self, what: &str, mut attempt: impl FnMut() -> Option<T>) -> T {
        self.process.wait_for(what, |process| {
            assert!(!process.stderr().contains("unrecoverable exception"), "a task failed before {what}");
            attempt()
        })
    }

    /// Sends SIGKILL.
    pub fn kill(&mut self) {
        self.process.kill();
    }

    /// Sends SIGTERM, and waits for the worker to exit.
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
        let http = Http::new(&self.rest_address);
        self.wait_for("it is healthy", || {
            http.try_send("GET", "/health", "").ok().filter(|response| response.status == 200)
        });
    }
}
