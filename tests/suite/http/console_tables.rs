//! Tests the console's Tables pages in a real browser. The scenario is in `tests/clients/python/console_tables.py`.

use std::env;

use siltlog_rig::{Process, Siltlog, Store, Tool, chromium, heavy_test_lock, python, skipped_without};

use crate::BINARY;

#[test]
fn tables_show_their_freshness_columns_problems_and_queries_to_those_who_may_see_them() {
    if skipped_without(&[Tool::Python, Tool::Chromium]) {
        return;
    }
    let (_turn, store) = (heavy_test_lock(), Store::directory());
    let siltlog = Siltlog::new(BINARY, &store);
    let script = r#"
        printf '%s\n' '{"id": 1, "total": 9.5, "<img src=x onerror=alert(1)>": true}' '{"id": 2}' 'not JSON' |
          siltlog produce orders
        echo '{"n": 1}' | siltlog produce clicks
        siltlog table create orders; siltlog table create orders --name orders.latest --upsert
        siltlog table create clicks
        siltlog topic delete clicks --yes; siltlog topic create clicks; siltlog table sync clicks || true
        printf '%s\n' '{"id": 3}' '{"id": 4}' | siltlog produce orders
        siltlog table create orders --name new --no-sync
        for user in root ann bob; do echo $user | siltlog user add $user; done
        siltlog user alter root --admin true; siltlog acl add ann --topic orders --allow describe"#;
    siltlog.run_script(script).success();
    let node = siltlog.serve(&["--roles", "writer,reader", "--auth"]);
    let mut command = python("console_tables.py");
    command.arg(chromium()).arg(node.http_address()).args(env::var_os("SILTLOG_SCREENSHOTS"));
    Process::run(&mut command, []).success();
}
