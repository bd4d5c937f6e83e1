//! Tests real clients and Kafka's tools over TLS, with each SASL mechanism.

use serde_json::{Value, json};
use siltlog_rig::{
    Certificates, Client, Node, Process, ProcessOutput, Record, Tool, heavy_test_lock, kafka_tool, skipped_without,
};

use super::{PASSWORD, SecuredStore};

const MECHANISMS: [&str; 3] = ["SCRAM-SHA-256", "SCRAM-SHA-512", "PLAIN"];

/// Returns the client's settings for a SASL login over TLS.
fn settings(client: Client, tls: &Certificates, mechanism: &str, user: &str, password: &str) -> Vec<String> {
    let authority = tls.path("authority.pem");
    let module = if mechanism == "PLAIN" { "plain.PlainLoginModule" } else { "scram.ScramLoginModule" };
    let client_specific = match client {
        Client::Java => [
            format!("ssl.truststore.location={authority}"),
            "ssl.truststore.type=PEM".into(),
            format!(
                r#"sasl.jaas.config=org.apache.kafka.common.security.{module} required username="{user}" password="{password}";"#
            ),
        ],
        Client::KafkaPython => [
            format!("ssl.cafile={authority}"),
            format!("sasl.plain.username={user}"),
            format!("sasl.plain.password={password}"),
        ],
        Client::Confluent | Client::Kcat => [
            format!("ssl.ca.location={authority}"),
            format!("sasl.username={user}"),
            format!("sasl.password={password}"),
        ],
        Client::Sarama => panic!("the sarama program takes no settings"),
    };
    client_specific
        .into_iter()
        .chain(["security.protocol=SASL_SSL".into(), format!("sasl.mechanism={mechanism}")])
        .collect()
}

fn serve(secured: &SecuredStore, tls: &Certificates, role: &str) -> Node {
    let [certificate, key] = tls.flags();
    secured.serve(&[&certificate, &key, "--roles", role])
}

#[test]
fn every_client_writes_and_reads_over_tls_with_each_mechanism_and_minimal_permissions() {
    if skipped_without(&[Tool::Java, Tool::Python, Tool::Kcat, Tool::Curl]) {
        return;
    }
    let (_turn, secured, tls) = (heavy_test_lock(), SecuredStore::new(), Certificates::issue());
    // The writer relays fetches to the reader, so this also tests the peer channel under TLS.
    let (writer, reader) = (serve(&secured, &tls, "writer"), serve(&secured, &tls, "reader"));
    secured.run("acl add ann --topic ann.* --group unused --allow read,write,create");
    for client in Client::ALL {
        for mechanism in MECHANISMS {
            let (topic, settings) =
                (format!("ann.{client:?}-{mechanism}"), settings(client, &tls, mechanism, "ann", PASSWORD));
            let (settings, records) = (Vec::from_iter(settings.iter().map(String::as_str)), Record::series("r", 2000));
            client.produce(writer.address(), &topic, &settings, &records);
            let read = client.consume_with(writer.address(), &topic, &settings);
            assert!(
                read.iter().map(|(_, record)| &record.value).eq(records.iter().map(|record| &record.value)),
                "{topic}"
            );
        }
    }

    let curl = |node: &Node, password: &str, path: &str, more: &[&str]| {
        let url = format!("https://{}{path}", node.http_address());
        Process::run(tls.curl().args(["--user", &format!("ann:{password}"), &url]).args(more), [])
    };
    curl(&writer, PASSWORD, "/v1/topics/ann.curl/records", &["-d", r#"{"value":"v"}"#]).success();
    assert!(
        curl(&reader, PASSWORD, "/v1/topics/ann.curl/partitions/0/records", &[]).success().contains(r#""value":"v""#)
    );
    curl(&writer, "guess", "/v1/topics", &[]).assert_fails(22, "401");
    curl(&writer, PASSWORD, "/v1/topics/t", &[]).assert_fails(22, "403");
    let metrics = Process::run(
        tls.curl().args(["--user", &format!("root:{PASSWORD}"), &format!("https://{}/metrics", reader.http_address())]),
        [],
    );
    assert!(!metrics.success().contains("siltlog_cache_misses_total{tier=\"memory\"} 0\n"), "no fetch was relayed");
    assert!(![&writer, &reader].iter().any(|node| node.log().contains("rrect")));
}

#[test]
fn kafkas_tools_manage_users_and_acls() {
    if skipped_without(&[Tool::Java, Tool::Curl]) {
        return;
    }
    let (_turn, secured, tls) = (heavy_test_lock(), SecuredStore::new(), Certificates::issue());
    let node = serve(&secured, &tls, "writer,reader");
    let run_as = |user: &str, password: &str, line: &str| -> ProcessOutput {
        // Java does not read a properties file as UTF-8, so the password's umlaut is escaped.
        let settings = settings(Client::Java, &tls, "SCRAM-SHA-512", user, password).join("\n").replace('ö', "\\u00f6");
        let (file, (tool, rest)) = (secured.store.scratch_file(user, settings), line.split_once(' ').unwrap());
        let mut command = kafka_tool(tool);
        Process::run(
            command.args(["--bootstrap-server", node.address(), "--command-config", &file]).args(rest.split(' ')),
            [],
        )
    };
    let run = |line: &str| run_as("root", PASSWORD, line).success();
    let listed = |what: &str| serde_json::from_str::<Value>(&secured.run(&format!("{what} list --json"))).unwrap();

    let bob = "configs --entity-type users --entity-name bob";
    run(&format!("{bob} --alter --add-config SCRAM-SHA-512=[iterations=8192,password=bobs]"));
    assert_eq!(listed("user")[1], json!({"name": "bob", "admin": false, "mechanisms": ["SCRAM-SHA-512"], "acls": 0}));
    let described = run("configs --entity-type users --describe");
    assert!(
        described.contains("'bob' are SCRAM-SHA-512=iterations=8192") && described.contains("'ann'"),
        "{described}"
    );
    assert_eq!(run_as("bob", "bobs", "topics --list").success().trim(), "");

    run("acls --add --allow-principal User:bob --consumer --topic t --group g --resource-pattern-type prefixed");
    assert_eq!(run_as("bob", "bobs", "topics --list").success().trim(), "t");
    assert_eq!(
        listed("acl")[0],
        json!({"user": "bob", "permission": "allow", "operation": "read", "resource": "topic", "name": "t", "pattern": "prefixed", "host": "*"})
    );
    secured.run("acl add * --topic t --deny all --host 10.0.0.0/8");
    let acls = run("acls --list --topic t --resource-pattern-type match");
    assert!(acls.contains("principal=User:bob, host=*, operation=READ, permissionType=ALLOW"), "{acls}");
    assert!(acls.contains("principal=User:*, host=10.0.0.0/8, operation=ALL, permissionType=DENY"), "{acls}");
    let refused = run_as("bob", "bobs", "acls --add --allow-principal User:bob --cluster --operation All");
    assert!(!refused.status.success() && format!("{refused:?}").contains("ClusterAuthorizationException"));

    run("acls --remove --force --topic t --resource-pattern-type prefixed");
    assert_eq!(listed("acl").as_array().unwrap().len(), 2, "the group's ACL and the deny ACL are left");
    run("configs --entity-type users --entity-name ann --alter --add-config SCRAM-SHA-512=[password=new]");
    assert_eq!(listed("user")[0]["mechanisms"], json!(["SCRAM-SHA-512"]), "the old password still has a verifier");
    run(&format!("{bob} --alter --delete-config SCRAM-SHA-512"));
    let refused = run_as("bob", "bobs", "topics --list");
    assert!(!refused.status.success() && format!("{refused:?}").contains("the password is wrong"), "{refused:?}");
}
