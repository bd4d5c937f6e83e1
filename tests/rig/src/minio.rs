//! MinIO with one drive and one bucket.

use std::fs;

use object_store::aws::{AmazonS3, AmazonS3Builder};
use object_store::{ObjectStore, RetryConfig};
use tempfile::TempDir;

use crate::port::unused_address;
use crate::tools::{installed, isolated};
use crate::{Process, RUNTIME};

/// The keys of every MinIO that the rig starts.
pub const ACCESS_KEY: &str = "siltlog-test";
pub const SECRET_KEY: &str = "siltlog-test-secret";

pub(crate) const BUCKET: &str = "bucket";
/// The store lies below a prefix, as most real ones do.
pub(crate) const PREFIX: &str = "logs/main";
pub(crate) const REGION: &str = "us-east-1";

pub(crate) struct Minio {
    process: Process,
    home: TempDir,
    pub address: String,
}

impl Minio {
    pub fn start() -> Self {
        let home = TempDir::new().expect("create MinIO's directory");
        // With one drive, a bucket is a directory at its top.
        fs::create_dir_all(home.path().join("drive").join(BUCKET)).expect("create the bucket");
        let address = unused_address();
        Self { process: launch(&home, &address), home, address }
    }

    /// Counts the unfinished multipart uploads. MinIO's API lists them only for a given key, so this looks at its
    /// drive, where each upload is a folder inside a folder for its key.
    pub fn unfinished_uploads(&self) -> usize {
        let entries = |folder| fs::read_dir(folder).into_iter().flatten().flatten();
        entries(self.home.path().join("drive/.minio.sys/multipart")).flat_map(|key| entries(key.path())).count()
    }

    pub fn delete_bucket(&self) {
        let mut curl = isolated(installed("bin/curl"));
        curl.args(["--disable", "--silent", "--fail-with-body", "-X", "DELETE", "-H", "x-minio-force-delete: true"]);
        curl.args(["-H", "x-amz-content-sha256: UNSIGNED-PAYLOAD", "--aws-sigv4", &format!("aws:amz:{REGION}:s3")]);
        curl.args(["--user", &format!("{ACCESS_KEY}:{SECRET_KEY}"), &format!("http://{}/{BUCKET}", self.address)]);
        Process::run(&mut curl, []).success();
    }

    pub fn kill(&mut self) {
        self.process.kill();
    }

    pub fn restart(&mut self) {
        self.kill();
        self.process = launch(&self.home, &self.address);
    }
}

fn launch(home: &TempDir, address: &str) -> Process {
    let mut process = Process::spawn(
        isolated(installed("bin/minio"))
            .args(["server", "drive", "--quiet", "--address", address, "--certs-dir", "certs"])
            .current_dir(home)
            .env("HOME", home.path())
            .envs([("MINIO_ROOT_USER", ACCESS_KEY), ("MINIO_ROOT_PASSWORD", SECRET_KEY)])
            .envs([("MINIO_UPDATE", "off"), ("MINIO_BROWSER", "off")]),
    );
    let bucket = connect(address);
    process.wait_for("MinIO lists its bucket", |_| RUNTIME.block_on(bucket.list_with_delimiter(None)).ok());
    process
}

/// Returns a client for the whole bucket. Its keys are explicit, because otherwise object_store would ask the instance
/// metadata service.
pub(crate) fn connect(address: &str) -> AmazonS3 {
    AmazonS3Builder::new()
        .with_endpoint(format!("http://{address}"))
        .with_allow_http(true)
        // Naming a proxy, and exempting loopback from it, overrides any proxy that the environment names.
        .with_proxy_url(format!("http://{address}"))
        .with_proxy_excludes("127.0.0.1")
        .with_region(REGION)
        .with_bucket_name(BUCKET)
        .with_access_key_id(ACCESS_KEY)
        .with_secret_access_key(SECRET_KEY)
        .with_retry(RetryConfig { max_retries: 0, ..RetryConfig::default() })
        .build()
        .expect("configure an S3 client")
}
