//! Tests `siltlog init` and the deployment files in `infra/`.

mod backup;
mod containers;
mod init;
mod local;
mod monitoring;
mod roles;
mod tofu;

use serde_json::Value;
use siltlog_rig::{ACCESS_KEY, SECRET_KEY, Siltlog, Store};

use crate::BINARY;

/// Returns a `siltlog` in whose scripts `mc` knows the store's MinIO by the alias `minio`.
fn with_mc(store: &Store) -> Siltlog {
    let alias = format!("http://{ACCESS_KEY}:{SECRET_KEY}@{}", store.s3_address().unwrap());
    Siltlog::new(BINARY, store).with_env("MC_HOST_minio", &alias)
}

fn parse(text: String) -> Value {
    serde_json::from_str(&text).unwrap_or_else(|error| panic!("{error} in {text}"))
}

/// Returns the elements of a JSON array, or nothing if the value is not an array.
fn elements(list: &Value) -> &[Value] {
    list.as_array().map_or(&[], Vec::as_slice)
}

fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_else(|| panic!("{value} is not text"))
}

/// Runs `script`, and returns the YAML documents that it prints.
fn yaml(siltlog: &Siltlog, script: &str) -> Vec<Value> {
    let convert =
        "import json, sys, yaml; json.dump([one for one in yaml.safe_load_all(sys.stdin) if one], sys.stdout)";
    elements(&parse(siltlog.run_script(&format!("{script} | python -c '{convert}'")).success())).to_vec()
}
