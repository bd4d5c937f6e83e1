//! Checks the manual's table of Kafka APIs against what a node advertises.

use std::collections::BTreeMap;

use kafka_protocol::messages::{ApiKey, ApiVersionsRequest};
use siltlog_rig::{Siltlog, Store};

use crate::BINARY;
use crate::wire::Wire;

/// The cells of the first table under `heading`, row after row.
fn cells<'a>(page: &'a str, heading: &str) -> Vec<&'a str> {
    let lines = page.lines().skip_while(|line| *line != heading).skip_while(|line| !line.starts_with('|'));
    let rows = lines.take_while(|line| line.starts_with('|')).skip(2);
    rows.flat_map(|row| row.split('|')).map(str::trim).filter(|cell| !cell.is_empty()).collect()
}

#[test]
fn the_table_of_apis_is_what_every_role_advertises() {
    let documented = |page, heading| {
        let cells = cells(page, heading);
        let apis = BTreeMap::from_iter(cells.chunks(2).map(|pair| (pair[0].to_owned(), pair[1].to_owned())));
        assert_eq!(apis.len() * 2, cells.len(), "an API is listed twice");
        apis
    };
    let (store, page) = (Store::directory(), include_str!("../../docs/kafka.md"));
    for flags in [&["--roles", "writer"][..], &["--roles", "reader"], &["--auth"]] {
        let node = Siltlog::new(BINARY, &store).serve(flags);
        let apis = Wire::connect(node.address()).call(&ApiVersionsRequest::default(), 0).api_keys;
        let advertised = apis.iter().map(|api| {
            let (first, last) = (api.min_version, api.max_version);
            let versions = if first == last { first.to_string() } else { format!("{first}–{last}") };
            (format!("{:?}", ApiKey::try_from(api.api_key).unwrap()), versions)
        });
        let mut expected = documented(page, "## APIs");
        expected.extend(documented(page, "### With `--auth`").into_iter().filter(|_| flags == ["--auth"]));
        assert_eq!(BTreeMap::from_iter(advertised), expected);
    }
}
