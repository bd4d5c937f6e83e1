//! A mirror reaches Kafka by TLS and SASL, with the files that Java's and OpenSSL's tools write.

use std::fs;
use std::time::{Duration, Instant};

use siltlog_rig::{
    Certificates, Client, Kafka, KafkaListener, Process, Record, Siltlog, Store, Tool, heavy_test_lock,
    skipped_without, unused_address,
};

use super::{KAFKA_SETTINGS, offsets, on_kafka};
use crate::BINARY;

/// Every password contains this, and no message may.
const SECRET: &str = "hunter2";
const LOGIN_LIFETIME: Duration = Duration::from_secs(2);
const MAKE_STORES: &str = "
    cat node.key node.pem >both.pem
    for type in jks pkcs12; do
      keytool -importcert -noprompt -file authority.pem -keystore trust.$type -storetype $type -storepass hunter2-trust
    done
    openssl pkcs12 -export -in node.pem -inkey node.key -certfile authority.pem -name me \
      -passout pass:hunter2-p12 -out key.p12
    openssl pkcs12 -export -in node.pem -inkey node.key -certpbe PBE-SHA1-3DES -passout pass:hunter2-p12 -out old.p12
    keytool -importkeystore -srckeystore key.p12 -srcstorepass hunter2-p12 -srcalias me \
      -destkeystore key.jks -deststoretype jks -deststorepass hunter2-jks -destkeypass hunter2-key
    openssl pkcs8 -topk8 -in node.key -passout pass:hunter2-key -out encrypted.key";

#[test]
#[ignore = "slow: tests/run --full"]
fn every_kind_of_store_and_login_works_and_each_mistake_is_named() {
    if skipped_without(&[Tool::Java, Tool::Python, Tool::Curl]) {
        return;
    }
    let (_turn, store, certificates) = (heavy_test_lock(), Store::directory(), Certificates::issue());
    let (siltlog, path) = (Siltlog::new(BINARY, &store), |name: &str| certificates.path(name));
    siltlog.run_script(&format!("cd {}{MAKE_STORES}", path(""))).success();
    let listeners = ["SSL", "SASL_SSL", "SASL_PLAINTEXT"].map(|protocol| KafkaListener {
        protocol,
        address: unused_address(),
        advertised: None,
    });
    let jaas = |module: &str, options: &str| {
        format!("sasl.jaas.config=org.apache.kafka.common.security.{module} required {options};")
    };
    let mut settings = vec![
        format!("ssl.keystore.type=PEM\nssl.keystore.location={}", path("both.pem")),
        format!("ssl.truststore.type=PEM\nssl.truststore.location={}", path("authority.pem")),
        "listener.name.extra0.ssl.client.auth=required\nsasl.enabled.mechanisms=PLAIN,SCRAM-SHA-256,SCRAM-SHA-512"
            .into(),
        format!("connections.max.reauth.ms={}", LOGIN_LIFETIME.as_millis()),
    ];
    for name in ["listener.name.extra1", "listener.name.extra2"] {
        settings.push(format!("{name}.plain.{}", jaas("plain.PlainLoginModule", "user_ann=\"hunter2 plain\"")));
        settings
            .extend([256, 512].map(|bits| format!("{name}.scram-sha-{bits}.{}", jaas("scram.ScramLoginModule", ""))));
    }
    let settings = Vec::from_iter(settings.iter().map(String::as_str).chain(KAFKA_SETTINGS));
    let kafka = Kafka::start_with_listeners(&listeners, &settings);
    for bits in [256, 512] {
        on_kafka(
            &kafka,
            &format!("configs --alter --user ann --add-config SCRAM-SHA-{bits}=[password=hunter2-{bits}]"),
        );
    }
    let mut producer = Client::Confluent.producer(kafka.address(), "t", &[]);
    producer.send(&Record::series("first", 100));
    producer.flush();

    let [tls, sasl_tls, sasl] = listeners.each_ref().map(|listener| listener.address.as_str());
    let file = |store: &str, name: &str, password: &str| {
        format!("ssl.{store}.location={}\nssl.{store}.password={password}\n", path(name))
    };
    let inline = |property: &str, name: &str| {
        format!("{property}={}\n", fs::read_to_string(path(name)).unwrap().trim().replace('\n', " \\\n  "))
    };
    let login = |protocol: &str, mechanism: &str, password: &str| {
        let jaas = jaas("scram.ScramLoginModule", &format!("\\\n  username=\"ann\" password=\"{password}\""));
        format!("security.protocol={protocol}\nsasl.mechanism={mechanism}\n{jaas}\n")
    };
    let (ssl, trust, key) =
        ("security.protocol=SSL\n", file("truststore", "authority.pem", ""), file("keystore", "both.pem", ""));
    let (jks_key, key_password) = (file("keystore", "key.jks", "hunter2-jks"), "ssl.key.password=hunter2-key\n");
    let inline_key =
        inline("ssl.keystore.key", "encrypted.key") + &inline("ssl.keystore.certificate.chain", "node.pem");
    let (by_name, any_name) = (tls.replace("127.0.0.1", "localhost"), "ssl.endpoint.identification.algorithm=\n");
    let stranger = Certificates::issue();
    let wrong_trust = format!("ssl.truststore.location={}\n", stranger.path("authority.pem"));
    let scram = login("SASL_SSL", "SCRAM-SHA-512", "hunter2-512") + &trust;
    #[rustfmt::skip]
    let cases: &[(&str, &[&str], Option<&str>)] = &[
        (tls, &[ssl, &trust, &key, "ssl.protocol=TLSv1.2"], None),
        (tls, &[ssl, &file("truststore", "trust.jks", "hunter2-trust"), &jks_key, key_password], None),
        (tls, &[ssl, &file("truststore", "trust.jks", ""), &key], None),
        (tls, &[ssl, &file("truststore", "trust.pkcs12", "hunter2-trust"), &file("keystore", "key.p12", "hunter2-p12")], None),
        (tls, &[ssl, &inline("ssl.truststore.certificates", "authority.pem"), &inline_key, key_password], None),
        (tls, &[ssl, &file("truststore", "node.pem", ""), &key], None),
        (&by_name, &[ssl, &trust, &key, any_name], None),
        (sasl_tls, &[&login("SASL_SSL", "PLAIN", "hunter2 plain"), &trust], None),
        (sasl_tls, &[&scram], None),
        (sasl, &[&login("SASL_PLAINTEXT", "SCRAM-SHA-256", "hunter2-256")], None),
        (tls, &[], Some("security.protocol")),
        (sasl, &[], Some("security.protocol")),
        (kafka.address(), &[ssl, &trust], Some("security.protocol")),
        (kafka.address(), &[&login("SASL_PLAINTEXT", "PLAIN", "hunter2")], Some("takes no logins")),
        (tls, &[ssl, &trust], Some("ssl.keystore.location")),
        (tls, &[ssl, &key], Some("ssl.truststore.location")),
        (tls, &[ssl, &wrong_trust, &key, any_name], Some("ssl.truststore.location")),
        (&by_name, &[ssl, &trust, &key], Some("ssl.endpoint.identification.algorithm")),
        (tls, &[ssl, &file("truststore", "trust.jks", "hunter2")], Some("password is wrong")),
        (tls, &[ssl, &file("truststore", "trust.pkcs12", "hunter2")], Some("password is wrong")),
        (tls, &[ssl, &trust, &jks_key], Some("ssl.key.password")),
        (tls, &[ssl, &trust, &file("keystore", "old.p12", "hunter2-p12")], Some("keytool -importkeystore")),
        (sasl, &[&login("SASL_PLAINTEXT", "PLAIN", "hunter2")], Some("password in sasl.jaas.config")),
        (sasl, &[&login("SASL_PLAINTEXT", "SCRAM-SHA-256", "hunter2")], Some("password in sasl.jaas.config")),
    ];
    for (address, properties, error) in cases {
        let config = store.scratch_file("client.properties", properties.concat());
        let output =
            siltlog.run(&["mirror", "--from", address, "--client-config", &config, "--dry-run", "--log", "debug"]);
        assert!(!output.stderr.contains(SECRET), "{output:?}");
        let is_as_expected = error.map_or(output.stdout.contains("100"), |error| output.stderr.contains(error));
        assert!(is_as_expected && output.status.success() == error.is_none(), "{properties:?}\n{output:?}");
    }

    // The system's roots serve where no trust store is named. The mirror then outlives several of its logins.
    let config = store.scratch_file("client.properties", login("SASL_SSL", "SCRAM-SHA-512", "hunter2-512"));
    let with_roots = siltlog.clone().with_env("SSL_CERT_FILE", &path("authority.pem"));
    let follow = ["mirror", "--from", sasl_tls, "--client-config", &config, "--follow", "--interval", "50ms"];
    let (mut mirror, began_at) = (Process::spawn(&mut with_roots.command(&follow)), Instant::now());
    while began_at.elapsed() < 3 * LOGIN_LIFETIME {
        producer.send(&Record::series("more", 10));
        producer.flush();
        let end = [producer.acknowledged() as i64];
        mirror.wait_for("it has caught up", |_| (offsets(&siltlog, "t", "end_offset") == end).then_some(()));
    }
    assert!(mirror.terminate().success());
    with_roots.run(&["topic", "promote", "t", "--client-config", &config, "--yes"]).success();
    assert!(store.list("").iter().all(|key| !String::from_utf8_lossy(&store.read(key)).contains(SECRET)));
}
