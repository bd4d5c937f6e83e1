//! Tests `siltlog init` on a directory and on MinIO. Settings that MinIO lacks are tested on moto, a mock of S3.

use serde_json::{Value, json};
use siltlog_rig::{Faults, Process, RequestKind, Siltlog, Store, Tool, python, skipped_without};

use super::{elements, parse, text, with_mc};
use crate::BINARY;

/// The JSON output of `siltlog init`.
struct InitReport(Value);

impl InitReport {
    /// Runs `init` with these flags, and checks that its exit code agrees with its report.
    #[track_caller]
    fn run(siltlog: &Siltlog, flags: &[&str]) -> Self {
        let outcome = siltlog.run(&[&["init", "--json"], flags].concat());
        assert!(outcome.stdout.starts_with('{'), "{outcome:?}");
        let report = Self(parse(outcome.stdout));
        let is_ok = report.checks_with("danger").is_empty();
        assert_eq!((outcome.status.code(), &report.0["ok"]), (Some(i32::from(!is_ok)), &json!(is_ok)));
        report
    }

    /// Returns the names of the checks that have this status.
    fn checks_with(&self, status: &str) -> Vec<&str> {
        elements(&self.0["checks"])
            .iter()
            .filter(|entry| entry["status"] == status)
            .map(|entry| text(&entry["check"]))
            .collect()
    }

    #[track_caller]
    fn assert_check(&self, check: &str, status: &str, words: &str) {
        let is_match = |entry: &Value| {
            entry["check"] == check && entry["status"] == status && text(&entry["detail"]).contains(words)
        };
        assert!(
            elements(&self.0["checks"]).iter().any(is_match),
            "{check} {status} {words:?} in {:#}",
            self.0["checks"]
        );
    }
}

/// A moto server, and a `siltlog` that is configured to use it.
struct MockS3 {
    siltlog: Siltlog,
    _moto: Process,
    _home: Store,
}

impl MockS3 {
    fn start() -> Self {
        let (mut moto, home) = (Process::spawn(&mut python("aws_model.py")), Store::directory());
        let siltlog = Siltlog::new(BINARY, &home)
            .with_env("AWS_ENDPOINT_URL", &format!("http://{}", moto.wait_for_line(0)))
            .with_env("AWS_REGION", "eu-west-1")
            .with_env("AWS_DEFAULT_REGION", "eu-west-1")
            .with_env("SILTLOG_STORE", "s3://bucket/logs/main");
        Self { siltlog, _moto: moto, _home: home }
    }

    fn with_bucket() -> Self {
        let s3 = Self::start();
        s3.call("create_bucket", json!({"CreateBucketConfiguration": {"LocationConstraint": "eu-west-1"}}));
        s3
    }

    /// Calls a method of boto3's S3 client on the bucket.
    fn call(&self, method: &str, arguments: Value) -> Value {
        let script = "import boto3, json, sys
print(json.dumps(getattr(boto3.client('s3'), sys.argv[1])(Bucket='bucket', **json.loads(sys.argv[2])), default=str))";
        let mut command = self.siltlog.program("python", &["-c", script, method, &arguments.to_string()]);
        parse(Process::run(&mut command, []).success())
    }

    fn set_rules(&self, rules: Value) {
        self.call("put_bucket_lifecycle_configuration", json!({"LifecycleConfiguration": {"Rules": rules}}));
    }

    fn rules(&self) -> Vec<Value> {
        elements(&self.call("get_bucket_lifecycle_configuration", json!({}))["Rules"]).to_vec()
    }
}

#[test]
fn on_a_directory_init_creates_a_log_once_and_prints_no_policies() {
    let store = Store::directory();
    let siltlog = Siltlog::new(BINARY, &store);
    InitReport::run(&siltlog, &["--dry-run"]).assert_check("log", "warning", "--dry-run");
    assert_eq!(store.list(""), [""; 0]);
    assert_eq!(InitReport::run(&siltlog, &[]).checks_with("changed"), ["log"]);
    let (objects, again) = (store.list(""), InitReport::run(&siltlog, &[]));
    assert_eq!((again.checks_with("ok"), &again.0["policies"]), (vec!["put-if-absent", "log"], &json!({})));
    assert_eq!(store.list(""), objects);
    siltlog.run(&["topic", "list"]).success();
    siltlog.run(&["init", "--policy", "reader"]).assert_fails(2, "is a directory");
    siltlog.run(&["init", "--store", "bucket/log", "--create-bucket"]).assert_fails(2, "s3://bucket/prefix");
    InitReport::run(&siltlog, &["--store", "bucket/log", "--dry-run"]).assert_check("log", "warning", "there is none");
    assert!(!store.scratch().join("bucket").exists());
}

#[test]
fn on_minio_init_creates_a_bucket_if_asked_and_says_what_minio_lacks() {
    if skipped_without(&[Tool::Minio]) {
        return;
    }
    let store = Store::proxied();
    let siltlog = Siltlog::new(BINARY, &store).with_env("SILTLOG_STORE", "s3://another/log");
    siltlog.run(&["init"]).assert_fails(1, "pass --create-bucket");
    let report = InitReport::run(&siltlog, &["--create-bucket"]);
    assert_eq!(report.checks_with("changed"), ["bucket", "log"]);
    assert_eq!(report.checks_with("unsupported"), ["public-access", "unfinished-uploads"]);
    report.assert_check("unfinished-uploads", "unsupported", "MinIO");
    report.assert_check("drives", "ok", "one drive");
    let again = InitReport::run(&siltlog, &["--create-bucket"]);
    assert_eq!((again.checks_with("changed"), again.checks_with("warning")), (vec![], vec![]));

    assert_eq!(InitReport::run(&siltlog, &["--store", "s3://another/a*b"]).checks_with("warning"), ["policies"]);

    store.proxy().clear();
    assert_eq!(parse(siltlog.run(&["init", "--policy", "writer"]).success()), report.0["policies"]["writer"]);
    assert_eq!(store.proxy().requests().len(), 0);
    siltlog.with_env("AWS_SECRET_ACCESS_KEY", "wrong").run(&["init"]).assert_fails(1, "SignatureDoesNotMatch");
}

#[test]
fn no_log_is_created_where_records_would_be_lost_or_public() {
    if skipped_without(&[Tool::Minio, Tool::Mc]) {
        return;
    }
    let store = Store::proxied();
    let siltlog = with_mc(&store);
    store.proxy().inject(Faults { ignore_if_none_match: true, ..Faults::default() });
    assert_eq!(InitReport::run(&siltlog, &[]).checks_with("danger"), ["put-if-absent"]);
    assert!(store.proxy().totals(RequestKind::Put).requests > 32, "the probe was not the thorough one");
    store.proxy().clear_faults();

    let on_other_prefixes = "mc ilm rule add --prefix logs/main-2/ --expire-days 1 minio/bucket
        mc anonymous set download minio/bucket/site/";
    siltlog.run_script(on_other_prefixes).success();
    assert_eq!(InitReport::run(&siltlog, &["--dry-run"]).checks_with("danger"), [""; 0]);
    let on_the_log = "mc ilm rule add --prefix logs/ --expire-days 30 minio/bucket
        mc anonymous set download minio/bucket/logs/main/segments
        mc version enable minio/bucket";
    siltlog.run_script(on_the_log).success();
    let report = InitReport::run(&siltlog, &[]);
    report.assert_check("lifecycle", "danger", "after 30 days");
    report.assert_check("bucket-policy", "danger", "s3:GetObject");
    report.assert_check("versioning", "warning", "for ever");
    let public_except_private = json!({"Version": "2012-10-17", "Statement": [{"Effect": "Allow", "Principal": "*",
        "Action": ["s3:GetObject"], "NotResource": ["arn:aws:s3:::bucket/private/*"]}]});
    siltlog
        .run_script(&format!(
            "echo '{public_except_private}' > open.json; mc anonymous set-json open.json minio/bucket"
        ))
        .success();
    InitReport::run(&siltlog, &[]).assert_check("bucket-policy", "danger", "s3:GetObject");
    assert_eq!(store.list(""), [""; 0]);
}

#[test]
fn on_s3_init_blocks_public_access_and_adds_its_lifecycle_rule_once() {
    if skipped_without(&[Tool::Python]) {
        return;
    }
    let s3 = MockS3::start();
    let report = InitReport::run(&s3.siltlog, &["--create-bucket"]);
    assert_eq!(report.checks_with("changed"), ["bucket", "public-access", "unfinished-uploads", "log"]);
    assert_eq!(s3.call("get_bucket_location", json!({}))["LocationConstraint"], "eu-west-1");
    let block = s3.call("get_public_access_block", json!({}))["PublicAccessBlockConfiguration"].take();
    assert_eq!(Vec::from_iter(block.as_object().unwrap().values()), [true; 4].each_ref().map(|_| &Value::Bool(true)));
    let again = InitReport::run(&s3.siltlog, &["--create-bucket"]);
    assert_eq!((again.checks_with("changed"), again.checks_with("warning"), s3.rules().len()), (vec![], vec![], 1));
}

#[test]
fn existing_lifecycle_rules_are_kept_and_checked() {
    if skipped_without(&[Tool::Python]) {
        return;
    }
    let s3 = MockS3::with_bucket();
    let abort = json!({"DaysAfterInitiation": 1});
    let glacier = json!([{"Days": 90, "StorageClass": "GLACIER"}]);
    s3.set_rules(json!([
        {"ID": "exports", "Status": "Enabled", "Filter": {"Prefix": "logs/main/exports/"}, "Expiration": {"Days": 1},
            "Transitions": glacier, "AbortIncompleteMultipartUpload": abort},
        {"ID": "tagged", "Status": "Enabled", "Filter": {"And": {"Prefix": "logs", "Tags": [{"Key": "k", "Value": "<&>"}]}},
            "Expiration": {"Days": 2}},
        {"ID": "siltlog-abort-uploads-1 logs/main/", "Status": "Disabled", "Filter": {"Prefix": ""},
            "Expiration": {"Days": 3}, "AbortIncompleteMultipartUpload": abort},
        {"ID": "versions", "Status": "Enabled", "Filter": {"Prefix": ""}, "NoncurrentVersionExpiration": {"NoncurrentDays": 5}},
    ]));
    s3.call("put_bucket_versioning", json!({"VersioningConfiguration": {"Status": "Enabled"}}));
    let before = s3.rules();
    let dry_run = InitReport::run(&s3.siltlog, &["--dry-run"]);
    assert_eq!(dry_run.checks_with("warning"), ["public-access", "unfinished-uploads", "log"]);
    assert_eq!(s3.rules(), before);

    let report = InitReport::run(&s3.siltlog, &[]);
    report.assert_check("lifecycle", "ok", "no rule");
    report.assert_check("versioning", "ok", "for 5 days");
    let mut after = s3.rules();
    let added = json!({"ID": "siltlog-abort-uploads-2 logs/main/", "Status": "Enabled", "Filter": {"Prefix": "logs/main/"},
        "AbortIncompleteMultipartUpload": {"DaysAfterInitiation": 7}});
    assert_eq!((after.pop(), after), (Some(added), before));

    s3.set_rules(json!([
        {"ID": "cold", "Status": "Enabled", "Prefix": "logs/main/segments/0", "Transitions": glacier},
        {"ID": "cool", "Status": "Enabled", "Prefix": "lo", "Transitions": [{"Days": 30, "StorageClass": "STANDARD_IA"}]},
    ]));
    let kms = json!({"Rules": [{"ApplyServerSideEncryptionByDefault": {"SSEAlgorithm": "aws:kms"}}]});
    s3.call("put_bucket_encryption", json!({"ServerSideEncryptionConfiguration": kms}));
    let report = InitReport::run(&s3.siltlog, &[]);
    report.assert_check("lifecycle", "danger", r#""cold" moves the log's objects to GLACIER"#);
    report.assert_check("lifecycle", "warning", "STANDARD_IA");
    report.assert_check("encryption", "warning", "bucket key");
    assert_eq!(
        (report.checks_with("changed"), s3.rules().len()),
        (vec![], 2),
        "a bucket that is refused is left alone"
    );
    InitReport::run(&s3.siltlog, &["--store", "s3://bucket/other"]).assert_check(
        "unfinished-uploads",
        "changed",
        "7 days",
    );
    assert_eq!(s3.rules()[2]["Prefix"], "other/", "S3 refuses a mix of the old form of rule and the new");
}

#[test]
fn a_public_acl_is_left_alone_and_one_that_lets_anyone_write_is_a_danger() {
    if skipped_without(&[Tool::Python]) {
        return;
    }
    let s3 = MockS3::with_bucket();
    s3.call("put_bucket_acl", json!({"GrantWrite": "uri=http://acs.amazonaws.com/groups/global/AllUsers"}));
    InitReport::run(&s3.siltlog, &[]).assert_check("bucket-acl", "danger", "WRITE");
    s3.call("put_bucket_acl", json!({"ACL": "public-read"}));
    InitReport::run(&s3.siltlog, &[]).assert_check("public-access", "warning", "serves other objects");
}

#[test]
fn init_changes_nothing_if_the_existing_log_does_not_open() {
    if skipped_without(&[Tool::Python]) {
        return;
    }
    let s3 = MockS3::with_bucket();
    s3.call("put_object", json!({"Key": "logs/main/manifest/commits/0000000000/0000000000", "Body": "damaged"}));
    let report = InitReport::run(&s3.siltlog, &[]);
    assert_eq!((report.checks_with("danger"), report.checks_with("changed")), (vec!["log"], vec![]));
}

#[test]
fn init_does_not_block_public_access_to_a_web_site_in_the_same_bucket() {
    if skipped_without(&[Tool::Python]) {
        return;
    }
    let s3 = MockS3::with_bucket();
    let site =
        json!({"Effect": "Allow", "Principal": "*", "Action": "s3:GetObject", "Resource": "arn:aws:s3:::bucket/www/*"});
    s3.call("put_bucket_policy", json!({"Policy": json!({"Version": "2012-10-17", "Statement": [site]}).to_string()}));
    let report = InitReport::run(&s3.siltlog, &[]);
    report.assert_check("public-access", "warning", "serves other objects");
    assert_eq!(report.checks_with("changed"), ["unfinished-uploads", "log"]);

    let open_to_office = |keys: &[&str]| {
        let resources = Vec::from_iter(keys.iter().map(|keys| format!("arn:aws:s3:::bucket/{keys}")));
        let statement = json!({"Effect": "Allow", "Principal": "*", "Action": "s3:GetObject", "Resource": resources,
            "Condition": {"IpAddress": {"aws:SourceIp": "192.0.2.0/24"}}});
        let policy = json!({"Version": "2012-10-17", "Statement": [statement]});
        s3.call("put_bucket_policy", json!({"Policy": policy.to_string()}));
        InitReport::run(&s3.siltlog, &[])
    };
    for keys in [&["www/*", "logs/main/*"][..], &["*"]] {
        let report = open_to_office(keys);
        report.assert_check("bucket-policy", "warning", "under conditions");
        report.assert_check("public-access", "warning", "serves other objects");
    }
    assert_eq!(open_to_office(&["logs/main/*"]).checks_with("changed"), ["public-access"]);
}

#[test]
fn keys_that_siltlog_would_never_write_do_not_stop_a_listing() {
    if skipped_without(&[Tool::Python]) {
        return;
    }
    let s3 = MockS3::with_bucket();
    s3.siltlog.run_with_input(&["produce", "t"], "one\n").success();
    for key in ["segments//stray", "manifest/commits/x//y", "a b+c/../d"] {
        s3.call("put_object", json!({"Key": format!("logs/main/{key}"), "Body": "foreign"}));
    }
    let script = "siltlog compact --gc-grace 0s; siltlog verify >&2; siltlog cost >&2; siltlog consume t";
    assert_eq!(s3.siltlog.run_script(script).success(), "one\n");
    let left = s3.call("list_objects_v2", json!({}));
    assert_eq!(elements(&left["Contents"]).iter().filter(|object| object["Size"] == 7).count(), 3);
}
