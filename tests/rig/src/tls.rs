//! Certificates made with `openssl`, and a `curl` that trusts them. Both need [`Tool::Curl`](crate::Tool::Curl).

use std::fs;
use std::process::Command;

use tempfile::TempDir;

use crate::Process;
use crate::tools::{installed, isolated};

/// A new certificate authority, and a certificate from it for 127.0.0.1.
pub struct Certificates(TempDir);

const NEW_KEY: &str = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2 -config /dev/null";

impl Certificates {
    pub fn issue() -> Self {
        let home = TempDir::new().expect("create a directory for certificates");
        for arguments in [
            "-subj /CN=authority -keyout authority.key -out authority.pem -addext basicConstraints=critical,CA:true \
             -addext keyUsage=keyCertSign",
            "-subj /CN=node -keyout node.key -out node.pem -CA authority.pem -CAkey authority.key \
             -addext subjectAltName=IP:127.0.0.1 -addext authorityKeyIdentifier=keyid",
        ] {
            let words = NEW_KEY.split(' ').chain(arguments.split_whitespace());
            Process::run(isolated(installed("bin/openssl")).args(words).current_dir(&home), []).success();
        }
        Self(home)
    }

    /// Returns the path of `authority.pem`, `node.pem` or `node.key`.
    pub fn path(&self, name: &str) -> String {
        self.0.path().join(name).to_str().expect("a path in UTF-8").to_owned()
    }

    /// Returns the flags with which `siltlog serve` uses the certificate.
    pub fn flags(&self) -> [String; 2] {
        [format!("--tls-cert={}", self.path("node.pem")), format!("--tls-key={}", self.path("node.key"))]
    }

    /// Replaces the node's certificate with a self-signed one that has expired.
    pub fn expire(&self) {
        let words = "x509 -in node.pem -key node.key -days -1 -out node.pem".split(' ');
        Process::run(isolated(installed("bin/openssl")).args(words).current_dir(&self.0), []).success();
    }

    /// Atomically replaces the file `name` with the one from `other`.
    pub fn replace(&self, name: &str, other: &Self) {
        let staged = self.path("staged");
        fs::copy(other.path(name), &staged).and_then(|_| fs::rename(staged, self.path(name))).expect("replace a file");
    }

    /// Returns a curl command that trusts only this authority, and fails on any status of 400 or more.
    pub fn curl(&self) -> Command {
        let mut curl = isolated(installed("bin/curl"));
        curl.args([
            "--disable",
            "--silent",
            "--show-error",
            "--fail-with-body",
            "--cacert",
            &self.path("authority.pem"),
        ]);
        curl
    }
}
