//! The libFuzzer binary. It writes the seeds of the target that `SILTLOG_FUZZ_TARGET` names into the folder
//! `SILTLOG_FUZZ_CORPUS`, and then runs that target.
#![no_main]

use std::path::PathBuf;
use std::sync::LazyLock;

use siltlog_fuzz::{TARGETS, Target};

static TARGET: LazyLock<&Target> = LazyLock::new(|| {
    let name = std::env::var("SILTLOG_FUZZ_TARGET").unwrap_or_default();
    TARGETS.iter().find(|target| target.name == name).expect("SILTLOG_FUZZ_TARGET names a target")
});

fn write_seeds() {
    let Some(corpus) = std::env::var_os("SILTLOG_FUZZ_CORPUS").map(PathBuf::from) else { return };
    for (number, seed) in (TARGET.seeds)().iter().enumerate() {
        std::fs::write(corpus.join(format!("seed-{number}")), seed).expect("write a seed");
    }
}

libfuzzer_sys::fuzz_target!(init: write_seeds(), |input: &[u8]| {
    (TARGET.run)(input);
});
