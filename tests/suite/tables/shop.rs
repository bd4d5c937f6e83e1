//! A store with the topic `orders`, whose records are numbered, so that a test can say exactly which a table has.

use std::ops::Range;

use serde_json::Value;
use siltlog_rig::{Process, ProcessOutput, Siltlog, Store, Tool, skipped_without};

use crate::BINARY;

pub struct Shop {
    pub siltlog: Siltlog,
    pub store: Store,
}

impl Shop {
    /// Stores the records `numbers` in a topic of one partition. Returns `None` if no engine is there to read tables.
    pub fn with_orders(numbers: Range<i64>) -> Option<Self> {
        if skipped_without(&[Tool::Engines]) {
            return None;
        }
        let store = Store::directory();
        let shop = Self { siltlog: Siltlog::new(BINARY, &store), store };
        shop.siltlog.create_topic("orders", 1);
        shop.produce("orders", numbers);
        Some(shop)
    }

    /// Runs a command whose arguments are separated by spaces.
    pub fn run(&self, line: &str) -> ProcessOutput {
        self.siltlog.run(&Vec::from_iter(line.split(' ')))
    }

    /// Runs a command that must succeed, and returns what it told its user on stderr.
    #[track_caller]
    pub fn told(&self, line: &str) -> String {
        let output = self.run(line);
        assert!(output.status.success(), "{output:?}");
        output.stderr
    }

    #[track_caller]
    pub fn json(&self, line: &str) -> Value {
        serde_json::from_str(&self.run(&format!("{line} --json")).success()).unwrap()
    }

    #[track_caller]
    pub fn script(&self, script: &str) {
        self.siltlog.run_script(script).success();
    }

    /// Produces `{"n": N}` for each of `numbers`. `target` is a topic, with any flags.
    #[track_caller]
    pub fn produce(&self, target: &str, numbers: Range<i64>) {
        let lines = String::from_iter(numbers.map(|number| format!("{{\"n\": {number}}}\n")));
        self.siltlog.run_with_input(&Vec::from_iter(["produce"].into_iter().chain(target.split(' '))), lines).success();
    }

    /// The numbers in the table at `path`, sorted, as pyiceberg reads them.
    #[track_caller]
    pub fn numbers_at(&self, path: &str) -> Vec<i64> {
        const READ: &str = "import sys; from pyiceberg.table import StaticTable
print(sorted(row.get('n') for row in StaticTable.from_metadata(sys.argv[1]).scan().to_arrow().to_pylist()))";
        let (python, path) = (Tool::Engines.home().join("bin/python"), self.store.scratch().join(path));
        let mut command = self.siltlog.program(python.to_str().unwrap(), &["-c", READ, path.to_str().unwrap()]);
        serde_json::from_str(&Process::run(&mut command, []).success()).unwrap()
    }

    /// Asserts that the table at `path` has each of `numbers` once, and no other row.
    #[track_caller]
    pub fn assert_has(&self, path: &str, numbers: impl IntoIterator<Item = i64>) {
        assert_eq!(self.numbers_at(path), Vec::from_iter(numbers), "{path}");
    }

    /// The name and the checksum of every file under `path`.
    #[track_caller]
    pub fn files_at(&self, path: &str) -> String {
        self.siltlog.run_script(&format!("find '{path}' -type f -exec cksum {{}} + | sort")).success()
    }
}

/// Where the table `orders` lies by default.
pub const ORDERS: &str = "store/tables/orders";

/// Asserts that `actual` has the members of `expected`.
#[track_caller]
pub fn assert_includes(actual: &Value, expected: Value) {
    for (name, value) in expected.as_object().unwrap() {
        assert_eq!(actual.get(name), Some(value), "{name} in {actual:#}");
    }
}

#[track_caller]
pub fn assert_says(text: &str, words: &str) {
    assert!(text.contains(words), "{words:?} is not in:\n{text}");
}
