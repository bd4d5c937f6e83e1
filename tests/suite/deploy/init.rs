//! `init` on a directory, on MinIO, and on moto's model of S3 for the settings that MinIO lacks.

use serde_json::{Value, json};
use siltlog_rig::{Faults, Kind, Process, Siltlog, Store, Tool, python, skipped_without};

use super::{each, parse, text, with_mc};
use crate::BINARY;

struct Report(Value);

impl Report {
    #[track_caller]
    fn of(siltlog: &Siltlog, flags: &[&str]) -> Self {
        let outcome = siltlog.run(&[&["init", "--json"], flags].concat());
        assert!(outcome.stdout.starts_with('{'), "{outcome:?}");
        let report = Self(parse(outcome.stdout));
        let is_ok = report.with("danger").is_empty();
        assert_eq!((outcome.status.code(), &report.0["ok"]), (Some(i32::from(!is_ok)), &json!(is_ok)));
        report
    }

    /// The checks that have this status.
    fn with(&self, status: &str) -> Vec<&str> {
        each(&self.0["checks"]).iter().filter(|one| one["status"] == status).map(|one| text(&one["check"])).collect()
    }

    #[track_caller]
    fn assert_says(&self, check: &str, status: &str, words: &str) {
        let fits =
            |one: &Value| one["check"] == check && one["status"] == status && text(&one["detail"]).contains(words);
        assert!(each(&self.0["checks"]).iter().any(fits), "{check} {status} {words:?} in {:#}", self.0["checks"]);
    }
}

struct Model {
    siltlog: Siltlog,
    _moto: Process,
    _home: Store,
}

impl Model {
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
        let model = Self::start();
        model.call("create_bucket", json!({"CreateBucketConfiguration": {"LocationConstraint": "eu-west-1"}}));
        model
    }

    /// Through AWS's own Python client.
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
        each(&self.call("get_bucket_lifecycle_configuration", json!({}))["Rules"]).to_vec()
    }
}

#[test]
fn on_a_directory_it_creates_a_log_once_and_has_no_policies() {
    let store = Store::directory();
    let siltlog = Siltlog::new(BINARY, &store);
    Report::of(&siltlog, &["--dry-run"]).assert_says("log", "warning", "--dry-run");
    assert_eq!(store.list(""), [""; 0]);
    assert_eq!(Report::of(&siltlog, &[]).with("changed"), ["log"]);
    let (objects, again) = (store.list(""), Report::of(&siltlog, &[]));
    assert_eq!((again.with("ok"), &again.0["policies"]), (vec!["put-if-absent", "log"], &json!({})));
    assert_eq!(store.list(""), objects);
    siltlog.run(&["topic", "list"]).success();
    siltlog.run(&["init", "--policy", "reader"]).assert_fails(2, "is a directory");
    siltlog.run(&["init", "--store", "bucket/log", "--create-bucket"]).assert_fails(2, "s3://bucket/prefix");
    Report::of(&siltlog, &["--store", "bucket/log", "--dry-run"]).assert_says("log", "warning", "there is none");
    assert!(!store.scratch().join("bucket").exists());
}

#[test]
fn on_minio_it_creates_a_bucket_if_asked_and_says_what_minio_lacks() {
    if skipped_without(&[Tool::Minio]) {
        return;
    }
    let store = Store::proxied();
    let siltlog = Siltlog::new(BINARY, &store).with_env("SILTLOG_STORE", "s3://another/log");
    siltlog.run(&["init"]).assert_fails(1, "pass --create-bucket");
    let report = Report::of(&siltlog, &["--create-bucket"]);
    assert_eq!(report.with("changed"), ["bucket", "log"]);
    assert_eq!(report.with("unsupported"), ["public-access", "unfinished-uploads"]);
    report.assert_says("unfinished-uploads", "unsupported", "MinIO");
    report.assert_says("drives", "ok", "one drive");
    let again = Report::of(&siltlog, &["--create-bucket"]);
    assert_eq!((again.with("changed"), again.with("warning")), (vec![], vec![]));

    assert_eq!(Report::of(&siltlog, &["--store", "s3://another/a*b"]).with("warning"), ["policies"]);

    store.proxy().clear();
    assert_eq!(parse(siltlog.run(&["init", "--policy", "writer"]).success()), report.0["policies"]["writer"]);
    assert_eq!(store.proxy().requests().len(), 0);
    siltlog.with_env("AWS_SECRET_ACCESS_KEY", "wrong").run(&["init"]).assert_fails(1, "SignatureDoesNotMatch");
}

#[test]
fn no_log_is_created_where_records_would_be_lost_or_laid_open() {
    if skipped_without(&[Tool::Minio, Tool::Mc]) {
        return;
    }
    let store = Store::proxied();
    let siltlog = with_mc(&store);
    store.proxy().inject(Faults { ignore_if_none_match: true, ..Faults::default() });
    assert_eq!(Report::of(&siltlog, &[]).with("danger"), ["put-if-absent"]);
    assert!(store.proxy().tally(Kind::Put).requests > 32, "the probe was not the thorough one");
    store.proxy().heal();

    let elsewhere = "mc ilm rule add --prefix logs/main-2/ --expire-days 1 minio/bucket
        mc anonymous set download minio/bucket/site/";
    siltlog.run_script(elsewhere).success();
    assert_eq!(Report::of(&siltlog, &["--dry-run"]).with("danger"), [""; 0]);
    let over_us = "mc ilm rule add --prefix logs/ --expire-days 30 minio/bucket
        mc anonymous set download minio/bucket/logs/main/segments
        mc version enable minio/bucket";
    siltlog.run_script(over_us).success();
    let report = Report::of(&siltlog, &[]);
    report.assert_says("lifecycle", "danger", "after 30 days");
    report.assert_says("bucket-policy", "danger", "s3:GetObject");
    report.assert_says("versioning", "warning", "for ever");
    let all_but = json!({"Version": "2012-10-17", "Statement": [{"Effect": "Allow", "Principal": "*",
        "Action": ["s3:GetObject"], "NotResource": ["arn:aws:s3:::bucket/private/*"]}]});
    siltlog
        .run_script(&format!("echo '{all_but}' > open.json; mc anonymous set-json open.json minio/bucket"))
        .success();
    Report::of(&siltlog, &[]).assert_says("bucket-policy", "danger", "s3:GetObject");
    assert_eq!(store.list(""), [""; 0]);
}

#[test]
fn on_s3_it_blocks_public_access_and_adds_its_rule_once() {
    if skipped_without(&[Tool::Python]) {
        return;
    }
    let model = Model::start();
    let report = Report::of(&model.siltlog, &["--create-bucket"]);
    assert_eq!(report.with("changed"), ["bucket", "public-access", "unfinished-uploads", "log"]);
    assert_eq!(model.call("get_bucket_location", json!({}))["LocationConstraint"], "eu-west-1");
    let block = model.call("get_public_access_block", json!({}))["PublicAccessBlockConfiguration"].take();
    assert_eq!(Vec::from_iter(block.as_object().unwrap().values()), [true; 4].each_ref().map(|_| &Value::Bool(true)));
    let again = Report::of(&model.siltlog, &["--create-bucket"]);
    assert_eq!((again.with("changed"), again.with("warning"), model.rules().len()), (vec![], vec![], 1));
}

#[test]
fn the_rules_that_are_there_are_kept_and_judged() {
    if skipped_without(&[Tool::Python]) {
        return;
    }
    let model = Model::with_bucket();
    let abort = json!({"DaysAfterInitiation": 1});
    let glacier = json!([{"Days": 90, "StorageClass": "GLACIER"}]);
    model.set_rules(json!([
        {"ID": "exports", "Status": "Enabled", "Filter": {"Prefix": "logs/main/exports/"}, "Expiration": {"Days": 1},
            "Transitions": glacier, "AbortIncompleteMultipartUpload": abort},
        {"ID": "tagged", "Status": "Enabled", "Filter": {"And": {"Prefix": "logs", "Tags": [{"Key": "k", "Value": "<&>"}]}},
            "Expiration": {"Days": 2}},
        {"ID": "siltlog-abort-uploads-1 logs/main/", "Status": "Disabled", "Filter": {"Prefix": ""},
            "Expiration": {"Days": 3}, "AbortIncompleteMultipartUpload": abort},
        {"ID": "versions", "Status": "Enabled", "Filter": {"Prefix": ""}, "NoncurrentVersionExpiration": {"NoncurrentDays": 5}},
    ]));
    model.call("put_bucket_versioning", json!({"VersioningConfiguration": {"Status": "Enabled"}}));
    let before = model.rules();
    let rehearsal = Report::of(&model.siltlog, &["--dry-run"]);
    assert_eq!(rehearsal.with("warning"), ["public-access", "unfinished-uploads", "log"]);
    assert_eq!(model.rules(), before);

    let report = Report::of(&model.siltlog, &[]);
    report.assert_says("lifecycle", "ok", "no rule");
    report.assert_says("versioning", "ok", "for 5 days");
    let mut after = model.rules();
    let added = json!({"ID": "siltlog-abort-uploads-2 logs/main/", "Status": "Enabled", "Filter": {"Prefix": "logs/main/"},
        "AbortIncompleteMultipartUpload": {"DaysAfterInitiation": 7}});
    assert_eq!((after.pop(), after), (Some(added), before));

    model.set_rules(json!([
        {"ID": "cold", "Status": "Enabled", "Prefix": "logs/main/segments/0", "Transitions": glacier},
        {"ID": "cool", "Status": "Enabled", "Prefix": "lo", "Transitions": [{"Days": 30, "StorageClass": "STANDARD_IA"}]},
    ]));
    let kms = json!({"Rules": [{"ApplyServerSideEncryptionByDefault": {"SSEAlgorithm": "aws:kms"}}]});
    model.call("put_bucket_encryption", json!({"ServerSideEncryptionConfiguration": kms}));
    let report = Report::of(&model.siltlog, &[]);
    report.assert_says("lifecycle", "danger", r#""cold" moves the log's objects to GLACIER"#);
    report.assert_says("lifecycle", "warning", "STANDARD_IA");
    report.assert_says("encryption", "warning", "bucket key");
    assert_eq!((report.with("changed"), model.rules().len()), (vec![], 2), "a bucket that is refused is left alone");
    Report::of(&model.siltlog, &["--store", "s3://bucket/other"]).assert_says(
        "unfinished-uploads",
        "changed",
        "7 days",
    );
    assert_eq!(model.rules()[2]["Prefix"], "other/", "S3 refuses a mix of the old form of rule and the new");
}

#[test]
fn a_public_acl_is_left_alone_and_one_that_lets_anyone_write_is_a_danger() {
    if skipped_without(&[Tool::Python]) {
        return;
    }
    let model = Model::with_bucket();
    model.call("put_bucket_acl", json!({"GrantWrite": "uri=http://acs.amazonaws.com/groups/global/AllUsers"}));
    Report::of(&model.siltlog, &[]).assert_says("bucket-acl", "danger", "WRITE");
    model.call("put_bucket_acl", json!({"ACL": "public-read"}));
    Report::of(&model.siltlog, &[]).assert_says("public-access", "warning", "serves other objects");
}

#[test]
fn nothing_is_changed_beside_a_log_that_does_not_open() {
    if skipped_without(&[Tool::Python]) {
        return;
    }
    let model = Model::with_bucket();
    model.call("put_object", json!({"Key": "logs/main/manifest/commits/0000000000/0000000000", "Body": "damaged"}));
    let report = Report::of(&model.siltlog, &[]);
    assert_eq!((report.with("danger"), report.with("changed")), (vec!["log"], vec![]));
}

#[test]
fn a_web_site_in_the_same_bucket_is_not_shut() {
    if skipped_without(&[Tool::Python]) {
        return;
    }
    let model = Model::with_bucket();
    let site =
        json!({"Effect": "Allow", "Principal": "*", "Action": "s3:GetObject", "Resource": "arn:aws:s3:::bucket/www/*"});
    model.call(
        "put_bucket_policy",
        json!({"Policy": json!({"Version": "2012-10-17", "Statement": [site]}).to_string()}),
    );
    let report = Report::of(&model.siltlog, &[]);
    report.assert_says("public-access", "warning", "serves other objects");
    assert_eq!(report.with("changed"), ["unfinished-uploads", "log"]);

    let open_to_office = |keys: &[&str]| {
        let resources = Vec::from_iter(keys.iter().map(|keys| format!("arn:aws:s3:::bucket/{keys}")));
        let statement = json!({"Effect": "Allow", "Principal": "*", "Action": "s3:GetObject", "Resource": resources,
            "Condition": {"IpAddress": {"aws:SourceIp": "192.0.2.0/24"}}});
        let policy = json!({"Version": "2012-10-17", "Statement": [statement]});
        model.call("put_bucket_policy", json!({"Policy": policy.to_string()}));
        Report::of(&model.siltlog, &[])
    };
    for keys in [&["www/*", "logs/main/*"][..], &["*"]] {
        let report = open_to_office(keys);
        report.assert_says("bucket-policy", "warning", "under conditions");
        report.assert_says("public-access", "warning", "serves other objects");
    }
    assert_eq!(open_to_office(&["logs/main/*"]).with("changed"), ["public-access"]);
}

#[test]
fn keys_that_siltlog_would_never_write_do_not_stop_a_listing() {
    if skipped_without(&[Tool::Python]) {
        return;
    }
    let model = Model::with_bucket();
    model.siltlog.run_with_input(&["produce", "t"], "one\n").success();
    for key in ["segments//stray", "manifest/commits/x//y", "a b+c/../d"] {
        model.call("put_object", json!({"Key": format!("logs/main/{key}"), "Body": "foreign"}));
    }
    let script = "siltlog compact --gc-grace 0s; siltlog verify >&2; siltlog cost >&2; siltlog consume t";
    assert_eq!(model.siltlog.run_script(script).success(), "one\n");
    let left = model.call("list_objects_v2", json!({}));
    assert_eq!(each(&left["Contents"]).iter().filter(|object| object["Size"] == 7).count(), 3);
}
