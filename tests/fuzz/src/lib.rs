//! The fuzz targets. A target fails if its input makes Siltlog panic, or if something that was accepted does not read
//! back the same.
//!
//! The targets correct the checksums in each input, because otherwise the fuzzer would never reach the code behind
//! them.

mod batch;
mod decode;
mod json;
mod kafka;
mod key_index;
mod manifest;
mod node;
mod repack;
mod schemas;
mod segment;

/// One parser to fuzz.
pub struct Target {
    pub name: &'static str,
    /// Runs one input, and returns whether it was accepted.
    pub run: fn(&[u8]) -> bool,
    /// Returns the inputs from which the fuzzer starts.
    pub seeds: fn() -> Vec<Vec<u8>>,
}

pub const TARGETS: [Target; 11] = [
    Target { name: "kafka-frames", run: kafka::run, seeds: kafka::seeds },
    Target { name: "record-batch", run: batch::run, seeds: batch::seeds },
    Target { name: "segment", run: segment::run, seeds: segment::seeds },
    Target { name: "key-index", run: key_index::run, seeds: key_index::seeds },
    Target { name: "repacked-block", run: repack::run, seeds: repack::seeds },
    Target { name: "manifest-object", run: manifest::run, seeds: manifest::seeds },
    Target { name: "record-json", run: json::run, seeds: json::seeds },
    Target { name: "decoders", run: decode::run, seeds: decode::seeds },
    Target { name: "avro-schema", run: schemas::run_avro, seeds: schemas::avro_seeds },
    Target { name: "protobuf-schema", run: schemas::run_protobuf, seeds: schemas::protobuf_seeds },
    Target { name: "json-schema", run: schemas::run_json, seeds: schemas::json_seeds },
];

#[cfg(test)]
mod tests {
    use std::path::Path;

    use super::*;

    #[test]
    fn nearly_every_seed_is_accepted_and_nothing_that_the_fuzzer_has_found_panics() {
        let findings = Path::new(env!("CARGO_MANIFEST_DIR")).join("findings").read_dir().into_iter().flatten();
        for path in findings.map(|entry| entry.unwrap().path()) {
            let name = path.file_name().unwrap().to_str().unwrap();
            let target = TARGETS.iter().find(|target| name.starts_with(target.name)).expect("it is named for a target");
            println!("{name}");
            (target.run)(&std::fs::read(&path).unwrap());
        }
        // Most seeds must be valid, or the fuzzer would spend its time in the parsers' first checks.
        for target in TARGETS {
            let seeds = (target.seeds)();
            let accepted = seeds.iter().filter(|seed| (target.run)(seed)).count();
            assert!(accepted > seeds.len() * 3 / 4, "{} accepts {accepted} of {}", target.name, seeds.len());
        }
    }
}
