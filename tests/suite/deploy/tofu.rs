//! Plans the OpenTofu module against the real provider's schema, without calling AWS.

use siltlog_rig::{Siltlog, Store, Tool, heavy_test_lock, repository, skipped_without};

use crate::BINARY;

#[test]
#[ignore = "needs OpenTofu and its provider for AWS"]
fn the_module_is_valid_and_has_the_policies_that_init_prints() {
    if skipped_without(&[Tool::Tofu, Tool::Curl]) {
        return;
    }
    let _turn = heavy_test_lock();
    let (store, module, test) = (Store::directory(), repository("infra/tofu"), repository("tests/suite/deploy"));
    let script = format!(
        "cp '{module}'/*.tf '{test}/module.tftest.hcl' .
        for role in reader writer compactor; do
            siltlog init --store s3://bucket/logs/main --policy $role | jq \"{{$role: .}}\"
        done | jq --slurp add >printed.json
        siltlog init --store s3://bucket/logs/main --policy analyst >analyst.json
        tofu init -plugin-dir '{}/plugins' >&2
        tofu validate >&2
        tofu test -no-color",
        Tool::Tofu.home().display()
    );
    assert!(Siltlog::new(BINARY, &store).run_script(&script).success().contains("3 passed, 0 failed"));
}
