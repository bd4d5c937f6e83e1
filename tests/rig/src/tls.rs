//! Certificates made with `openssl`, and `curl`. Both need [`Tool::Curl`](crate::Tool::Curl).

use std::fs;
use std::process::Command;

use tempfile::TempDir;

use crate::Process;
use crate::tools::{installed, isolated};

/// An authority of its own, and a certificate from it for 127.0.0.1.
pub struct Certificates(TempDir);

const NEW_KEY: &str = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2 -config /dev/null";

impl Certificates {
    pub fn issue() -> Self {
        let home = TempDir::new().expect("create a directory for certificates");
        for rest in [
            "-subj /CN=authority -keyout authority.key -out authority.pem -addext basicConstraints=critical,CA:true \
             -addext keyUsage=keyCertSign",
            "-subj /CN=node -keyout node.key -out node.pem -CA authority.pem -CAkey authority.key \
             -addext subjectAltName=IP:127.0.0.1 -addext authorityKeyIdentifier=keyid",
        ] {
            let words = NEW_KEY.split(' ').chain(rest.split_whitespace());
            Process::run(isolated(installed("bin/openssl")).args(words).current_dir(&home), []).success();
        }
        Self(home)
    }

    /// Of `authority.pem`, `node.pem` or `node.key`.
    pub fn path(&self, name: &str) -> String {
        self.0.path().join(name).to_str().expect("a path in UTF-8").to_owned()
    }

    /// For `siltlog serve`.
    pub fn flags(&self) -> [String; 2] {
        [format!("--tls-cert={}", self.path("node.pem")), format!("--tls-key={}", self.path("node.key"))]
    }

    /// Has the node sign its own certificate, for a time that is over.
    pub fn expire(&self) {
        let words = "x509 -in node.pem -key node.key -days -1 -out node.pem".split(' ');
        Process::run(isolated(installed("bin/openssl")).args(words).current_dir(&self.0), []).success();
    }

    /// Puts the other's file of this name in the place of ours.
    pub fn replace(&self, name: &str, other: &Self) {
        let staged = self.path("staged");
        fs::copy(other.path(name), &staged).and_then(|_| fs::rename(staged, self.path(name))).expect("replace a file");
    }

    /// It trusts this authority alone, and fails on any status of 400 or more.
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
