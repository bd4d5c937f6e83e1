//! Reads how long Kafka's log cleaner worked from its own reports, which leave out the time it slept.

/// One pass over a partition. A pass ends early when the cleaner's map of keys is full.
#[derive(Debug, PartialEq)]
pub struct Pass {
    /// The log is clean up to here.
    pub end_offset: i64,
    pub seconds: f64,
}

/// Returns the passes over partition 0 of `topic` that Kafka's `log` reports.
pub fn passes(log: &str, topic: &str) -> Vec<Pass> {
    let parse = |report: &str| {
        let between = |before, after| Some(report.split_once(before)?.1.split_once(after)?.0);
        let end_offset = between(", ", "]")?.parse().ok()?;
        let seconds = between("processed in ", " seconds")?.replace(',', "").parse().ok()?;
        Some(Pass { end_offset, seconds })
    };
    log.split(&format!("cleaned log {topic}-0 (dirty section = [")).skip(1).filter_map(parse).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_topics_whole_reports_count() {
        let log = "\tLog cleaner thread 0 cleaned log a-0 (dirty section = [0, 70])\n\
                   \t9.0 MB of log processed in 0.5 seconds (18.0 MB/sec).\n\
                   \tLog cleaner thread 0 cleaned log b-0 (dirty section = [0, 500])\n\
                   \t2,404.0 MB of log processed in 1,202.5 seconds (2.0 MB/sec).\n\
                   \tLog cleaner thread 0 cleaned log b-0 (dirty section = [500, 900])\n";
        assert_eq!(passes(log, "b"), [Pass { end_offset: 500, seconds: 1202.5 }]);
    }
}
