//! Runs the `sh` blocks of the README and the manual. Each page's blocks run in order, in one shell, in an empty
//! directory.

use siltlog_rig::{Siltlog, Store, Tool, heavy_test_lock, repository, skipped_without, unused_host};

use crate::BINARY;

/// The setup that each page assumes. An entry has the page, the start of the heading at which the setup runs, and the
/// commands, which may call the functions in `shell.sh`.
const SETUP: &[(&str, &str, &str)] = &[
    ("README.md", "# ", "with_minio"),
    ("README.md", "## When", "grep -qx 34 printed"),
    (
        "cluster.md",
        "## Across",
        "stop_all; with_minio; with_certificate; siltlog init --store s3://my-bucket --create-bucket",
    ),
    ("commands.md", "# ", "with_minio; siltlog init --store s3://lake/other --create-bucket"),
    (
        "commands.md",
        "## produce",
        r#"with_orders; echo '{"tailnum": "N1", "time_hour": "2013-01-01T10:00:00Z"}' >flights.jsonl; printf 'id,total\no-1,5\n' >orders.csv"#,
    ),
    ("compactor.md", "# ", "with_orders"),
    ("deploy.md", "## A bucket", "stop_all; with_minio"),
    ("erase.md", "# ", "with_orders"),
    ("erase.md", END, "[[ $(siltlog consume orders | wc -l) == 8 ]]"),
    ("groups.md", "# ", "with_orders"),
    ("http.md", "# ", "siltlog serve"),
    ("mirror.md", "# ", "with_source"),
    ("mirror.md", "## Keep", "[[ $(siltlog consume orders | wc -l) == 10 ]]; rm -r siltlog-data"),
    ("operations.md", "# ", "with_minio; with_orders; siltlog compact"),
    (
        "operations.md",
        "## Recover",
        "MC_HOST_minio=http://minioadmin:minioadmin@$HOST:9000 mc rm --recursive --force minio/my-bucket/events/segments; if siltlog verify; then false; fi",
    ),
    ("operations.md", "## Replay", "siltlog verify --deep"),
    (
        "operations.md",
        END,
        "[[ $(siltlog consume orders-tuesday | wc -l) == 1 && $(siltlog consume orders | wc -l) == 10 ]]",
    ),
    ("security.md", "# ", "with_certificate"),
    ("stores.md", "# ", "with_minio"),
    ("tables.md", "## Keeping", r#"grep -qxF "[('o-1', 'placed'), ('o-2', 'placed'), ('o-1', 'paid')]" printed"#),
    ("tables.md", "## Watching", r#"grep -qxF "[('o-1', 'paid'), ('o-2', 'placed'), ('o-3', 'placed')]" printed"#),
    ("transactions.md", "# ", OPEN_A_TRANSACTION),
];
/// A heading that is appended to every page, for commands that must run after its last block.
const END: &str = "# The end";
const OPEN_A_TRANSACTION: &str = r#"siltlog serve; python -c "import os, confluent_kafka
producer = confluent_kafka.Producer({'bootstrap.servers': '$HOST', 'transactional.id': 'billing-3'})
producer.init_transactions(); producer.begin_transaction(); producer.produce('orders', b'x'); producer.flush(); os._exit(0)""#;

/// Returns a script of the page's commands, with its addresses replaced by `host`. Returns `None` if the page has no
/// commands.
fn script(name: &str, page: &str, host: &str) -> Option<String> {
    let mut setup = Vec::from_iter(SETUP.iter().filter(|(page, ..)| *page == name));
    let (mut script, mut fence, mut has_commands) = (String::new(), None, false);
    for line in page.lines().chain([END]) {
        match (fence, line.trim_start().strip_prefix("```")) {
            (None, Some(language)) => fence = Some(language),
            (Some(_), Some(_)) => fence = None,
            (Some("sh"), None) => {
                let line = line.strip_suffix(" &").unwrap_or(line).replace("infra/local-cluster", "local_cluster");
                let is_script = ["tests/", ".ci/", "infra/"].iter().any(|folder| line.starts_with(folder));
                script += &format!("{}{line}\n", if is_script { "script " } else { "" });
                has_commands = true;
            }
            (Some(language), None) => assert!(!["bash", "shell", "console"].contains(&language), "{name}: write sh"),
            (None, None) => {
                let due = setup.extract_if(.., |(_, heading, _)| line.starts_with(heading));
                due.for_each(|(.., commands)| script += &format!("{commands}\n"));
            }
        }
    }
    assert!(setup.is_empty(), "{name} lacks the headings of {setup:?}");
    let hosts = ["127.0.0.1", "localhost", "log.example.com", "writer-1.example.com", "kafka.example.com"];
    let script = script.replace("0.0.0.0:", "localhost:");
    has_commands.then(|| hosts.iter().fold(script, |script, original| script.replace(original, host)))
}

#[test]
fn every_shell_example_runs() {
    let tools = [Tool::Minio, Tool::Mc, Tool::Python, Tool::Engines, Tool::Curl, Tool::Kcat, Tool::Helm, Tool::Compose];
    if skipped_without(&tools) {
        return;
    }
    let _turn = heavy_test_lock();
    let pages = std::fs::read_dir(repository("docs")).unwrap().map(|entry| entry.unwrap().path());
    let pages = pages.filter(|path| path.extension().is_some_and(|extension| extension == "md"));
    let (mut count, mut failures) = (0, Vec::new());
    for path in pages.chain([repository("README.md").into()]) {
        let (name, host, home) = (path.file_name().unwrap().to_str().unwrap(), unused_host(), Store::directory());
        let Some(script) = script(name, &std::fs::read_to_string(&path).unwrap(), &host) else { continue };
        let siltlog = Siltlog::new(BINARY, &home).with_env("HOST", &host).with_env("REPOSITORY", &repository(""));
        let siltlog = siltlog.with_env("ENGINES", Tool::Engines.home().to_str().unwrap());
        let page = home.scratch_file("page.sh", format!("{}\nset -v\n{script}", include_str!("shell.sh")));
        let outcome = siltlog.run_script(&format!(". {page}"));
        failures.extend((!outcome.status.success()).then(|| format!("{name}: {outcome:?}")));
        count += 1;
    }
    assert!(count >= 12 && failures.is_empty(), "{}", failures.join("\n\n"));
}
