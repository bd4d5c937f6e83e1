//! Finds what `tests/install` installed, and skips the tests whose tools it could not get.

use std::env;
use std::ffi::OsStr;
use std::io::Write;
use std::panic::Location;
use std::path::{Path, PathBuf};
use std::process::Command;

/// Something that `tests/install` installs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Tool {
    Minio,
    /// MinIO's client.
    Mc,
    /// Kafka's broker, tools and client, and our programs that use them.
    Java,
    /// Kafka Streams, and our Streams application.
    Streams,
    /// confluent-kafka, kafka-python, aiokafka, DuckDB, pyarrow, Playwright, Schemathesis, moto and Prometheus's
    /// parser.
    Python,
    /// The flights from New York in 2013, which many tests use as records.
    Flights,
    Kcat,
    /// franz-go, sarama and kafka-go.
    Go,
    /// kafkajs.
    Node,
    /// The browser that Playwright drives.
    Chromium,
    /// The reverse proxy in front of the nodes' HTTP ports.
    Haproxy,
    /// curl, together with `jq` and `openssl`.
    Curl,
    Helm,
    Compose,
    Promtool,
    /// libfaketime, which gives one process a wrong clock.
    Faketime,
    /// pyiceberg, Polars, and DuckDB with its Iceberg extension.
    Engines,
    /// Kafka Connect and MirrorMaker 2. `tests/run` installs this and the rest only with `--full`.
    Connect,
    /// Debezium's connector for PostgreSQL, in a folder that serves as Connect's `plugin.path`.
    Debezium,
    Postgres,
    /// PySpark and its Kafka source.
    Spark,
    /// An older PySpark, with Iceberg's jars and the Kafka source.
    Iceberg,
    /// OpenTofu and its provider for AWS.
    Tofu,
    /// The API server, etcd and kubectl.
    Kubernetes,
    /// The last release's binary, built from this repository's history.
    Released,
}

impl Tool {
    pub fn is_installed(self) -> bool {
        installed("ready").join(self.name()).exists()
    }

    /// The folder that it was installed into.
    pub fn home(self) -> PathBuf {
        installed(&self.name())
    }

    fn name(self) -> String {
        format!("{self:?}").to_lowercase()
    }
}

/// Returns whether the calling test must return early because a tool is missing. If so it prints a notice, or with
/// `CI=true` it panics.
#[must_use]
#[track_caller]
pub fn skipped_without(tools: &[Tool]) -> bool {
    let missing: Vec<_> = tools.iter().filter(|tool| !tool.is_installed()).map(|tool| tool.name()).collect();
    if missing.is_empty() {
        return false;
    }
    let thread = std::thread::current();
    let (test, location, missing) = (thread.name().unwrap_or("a test"), Location::caller(), missing.join(" "));
    assert!(env::var("CI").as_deref() != Ok("true"), "{test} needs {missing}, and with CI=true nothing is skipped");
    // The test harness captures `eprintln!` and hides it when the test passes, but not this.
    let notice = format!("\n*** SKIPPED {test} ({location}): run `tests/install {missing}` ***\n");
    std::io::stderr().write_all(notice.as_bytes()).expect("write to stderr");
    true
}

/// The 336,776 flights as JSON Lines. Needs [`Tool::Flights`].
pub fn flights_json() -> PathBuf {
    installed("flights.jsonl")
}

/// The features in MDN's browser compatibility data, as lines of nested JSON. `tests/install mdn` installs them.
pub fn mdn_json() -> PathBuf {
    installed("mdn.jsonl")
}

/// The path of the browser. Needs [`Tool::Chromium`].
pub fn chromium() -> PathBuf {
    installed("bin/chromium")
}

/// Returns a command that runs `class`, from Kafka or from `tests/clients/java`, and logs warnings to stderr.
pub fn java(options: &[&str], class: &str) -> Command {
    java_of(Tool::Java, options, class)
}

pub(crate) fn java_of(tool: Tool, options: &[&str], class: &str) -> Command {
    let home = installed(&tool.name());
    let classpath = env::join_paths([home.join("classes"), home.join("jars/*")]).expect("a class path");
    let mut java = isolated("java");
    java.arg("-cp").arg(classpath).arg("-Dorg.slf4j.simpleLogger.defaultLogLevel=warn").args(options).arg(class);
    java
}

/// Options for a JVM that lives a few seconds, and would otherwise spend most of them in its optimising compiler.
pub(crate) const SHORT_LIVED_JVM: &[&str] = &["-XX:TieredStopAtLevel=1", "-XX:+UseSerialGC", "-Xmx512m"];

/// The benchmark's franz-go producer and consumer. Needs [`Tool::Go`].
pub fn franz_flood() -> Command {
    isolated(installed("bin/go-flood"))
}

/// A program that uses a schema registry through franz-go's `sr` client. Needs [`Tool::Go`].
pub fn franz_registry() -> Command {
    isolated(installed("bin/go-registry"))
}

/// Returns a command that runs a script in `tests/clients/python`.
pub fn python(script: &str) -> Command {
    python_of(&installed("venv"), script)
}

/// Like [`python`], for a script that reads tables with [`Tool::Engines`].
pub fn engines(script: &str) -> Command {
    python_of(&installed("engines"), script)
}

pub(crate) fn python_of(venv: &Path, script: &str) -> Command {
    let mut python = isolated(venv.join("bin/python"));
    python.arg("-B").arg(tests_directory().join("clients/python").join(script));
    python
}

/// Returns a command that inherits no setting that could point it at a real bucket, broker or proxy.
pub(crate) fn isolated(program: impl AsRef<OsStr>) -> Command {
    let mut command = Command::new(program);
    for (name, _) in env::vars_os() {
        let upper = name.to_string_lossy().to_uppercase();
        let prefixes = [
            "AWS_", "SILTLOG_", "MINIO_", "KCAT_", "KAFKA", "SPARK_", "PYSPARK_", "MC_", "KUBE", "HELM_", "TF_",
            "COMPOSE_", "DOCKER_", "PG",
        ];
        if prefixes.iter().any(|prefix| upper.starts_with(prefix)) || upper.ends_with("_PROXY") {
            command.env_remove(name);
        }
    }
    command
}

/// Resolves `path` in the tools directory.
pub(crate) fn installed(path: &str) -> PathBuf {
    env::var_os("SILTLOG_TOOLS").map_or_else(|| tests_directory().join("../.tools"), PathBuf::from).join(path)
}

/// Returns the absolute path of a file in the repository.
pub fn repository(path: &str) -> String {
    tests_directory().parent().expect("tests/ lies in the repository").join(path).display().to_string()
}

pub(crate) fn tests_directory() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().expect("the rig lies in tests/")
}
