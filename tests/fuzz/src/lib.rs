//! What the fuzzer runs. A target panics if its input does, or if what was accepted does not read back the same.
//!
//! Checksums are made to fit, since nothing behind them would be reached otherwise.

mod batch;
mod json;
mod kafka;
mod manifest;
mod node;
mod segment;

pub struct Target {
    pub name: &'static str,
    /// Returns whether the input was accepted.
    pub run: fn(&[u8]) -> bool,
    pub seeds: fn() -> Vec<Vec<u8>>,
}

pub const TARGETS: [Target; 5] = [
    Target { name: "kafka-frames", run: kafka::run, seeds: kafka::seeds },
    Target { name: "record-batch", run: batch::run, seeds: batch::seeds },
    Target { name: "segment", run: segment::run, seeds: segment::seeds },
    Target { name: "manifest-object", run: manifest::run, seeds: manifest::seeds },
    Target { name: "record-json", run: json::run, seeds: json::seeds },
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
        // Otherwise the fuzzer would not start behind the parsers.
        for target in TARGETS {
            let seeds = (target.seeds)();
            let accepted = seeds.iter().filter(|seed| (target.run)(seed)).count();
            assert!(accepted > seeds.len() * 3 / 4, "{} accepts {accepted} of {}", target.name, seeds.len());
        }
    }
}
