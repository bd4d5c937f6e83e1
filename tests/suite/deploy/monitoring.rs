//! Tests the Prometheus alerts and the dashboard in `infra/monitoring/`.

use std::collections::BTreeSet;

use serde_json::json;
use siltlog_rig::{Certificates, Process, Siltlog, Store, Tool, repository, skipped_without, unused_address, wait_for};

use super::{elements, parse, text};
use crate::BINARY;

const ALERTS: &str = include_str!("../../../infra/monitoring/alerts.yaml");
const DASHBOARD: &str = include_str!("../../../infra/monitoring/dashboard.json");

#[test]
fn every_alert_fires_when_it_should_and_every_panels_query_parses() {
    if skipped_without(&[Tool::Promtool]) {
        return;
    }
    let cases = include_str!("alerts.test.yaml");
    for name in ALERTS.lines().filter_map(|line| line.trim().strip_prefix("- alert: ")) {
        assert!(cases.contains(name), "{name} has no case");
    }
    let (store, dashboard) = (Store::directory(), parse(DASHBOARD.replace("$__rate_interval", "1m")));
    let targets = elements(&dashboard["panels"]).iter().flat_map(|panel| elements(&panel["targets"]));
    let rules =
        targets.zip(0..).map(|(target, number)| json!({"record": format!("q{number}"), "expr": text(&target["expr"])}));
    let queries =
        store.scratch_file("queries", json!({"groups": [{"name": "all", "rules": Vec::from_iter(rules)}]}).to_string());
    let cases = repository("tests/suite/deploy/alerts.test.yaml");
    let script = format!("promtool test rules '{cases}'; promtool check rules {queries}");
    Siltlog::new(BINARY, &store).run_script(&script).success();
}

#[test]
fn the_alerts_and_the_dashboard_name_only_metrics_that_a_node_exports() {
    if skipped_without(&[Tool::Curl]) {
        return;
    }
    let (store, certificates) = (Store::directory(), Certificates::issue());
    let siltlog = Siltlog::new(BINARY, &store);
    let script = "siltlog topic create t -c retention.ms=86400000; echo x | siltlog produce t
        siltlog group reset g --topic t --to start --yes; siltlog table create t";
    siltlog.run_script(script).success();
    let [certificate, key] = certificates.flags();
    let node = siltlog.serve(&[&certificate, &key, "--mirror-from", &unused_address()]);
    let page = wait_for("the node reports on its groups and tables", || {
        let page = Process::run(certificates.curl().arg(format!("https://{}/metrics", node.http_address())), []);
        Some(page.success())
            .filter(|page| ["groups", "tables"].iter().all(|of| page.contains(&format!("siltlog_{of}_reported 1"))))
    });
    let shown = BTreeSet::from_iter(page.lines().filter_map(|line| line.split(['{', ' ']).next()));
    let words = [ALERTS, DASHBOARD].into_iter().flat_map(|file| file.split(|c: char| !c.is_alphanumeric() && c != '_'));
    let named = BTreeSet::from_iter(words.filter(|word| word.starts_with("siltlog_")));
    assert!(named.len() > 20);
    assert_eq!(Vec::from_iter(named.difference(&shown).copied()), [""; 0]);
}
