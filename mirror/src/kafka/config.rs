//! Reads a Java client's properties file.
//! Invariant: no error quotes a password, a key or any part of `sasl.jaas.config`.

use std::collections::BTreeMap;
use std::io::Read;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use encoding_rs::{Encoding, UTF_8, WINDOWS_1252};
use java_properties::PropertiesIter;

use super::sasl::Credentials;
use super::tls::TlsClient;

/// How to reach and log in to a Kafka cluster. The default is plain TCP with no login.
#[derive(Clone)]
pub struct ClientConfig {
    pub(super) client_id: String,
    pub(super) request_timeout: Duration,
    pub(super) tls: Option<TlsClient>,
    pub(super) credentials: Option<Credentials>,
    /// The file that this was read from.
    pub(super) path: Option<PathBuf>,
}

/// A file's properties. Values are trimmed, as Kafka's clients trim them.
pub(super) struct Properties(BTreeMap<String, String>);

/// Java's own list of authorities is a twentieth of this.
const MAX_FILE_BYTES: u64 = 4 << 20;

/// The security properties that are read.
const SUPPORTED: &[&str] = &[
    "sasl.jaas.config",
    "sasl.mechanism",
    "security.protocol",
    "ssl.cipher.suites",
    "ssl.enabled.protocols",
    "ssl.endpoint.identification.algorithm",
    "ssl.key.password",
    "ssl.keystore.certificate.chain",
    "ssl.keystore.key",
    "ssl.keystore.location",
    "ssl.keystore.password",
    "ssl.keystore.type",
    "ssl.protocol",
    "ssl.truststore.certificates",
    "ssl.truststore.location",
    "ssl.truststore.password",
    "ssl.truststore.type",
];

/// The beginnings of security properties that only tune a JVM, a broker, or a mechanism that is refused by name.
const IRRELEVANT: &[&str] = &[
    "sasl.enabled.mechanisms",
    "sasl.kerberos.",
    "sasl.login.connect.",
    "sasl.login.read.",
    "sasl.login.refresh.",
    "sasl.login.retry.",
    "sasl.mechanism.",
    "sasl.oauthbearer.",
    "security.inter.broker.protocol",
    "ssl.client.auth",
    "ssl.keymanager.algorithm",
    "ssl.secure.random.implementation",
    "ssl.trustmanager.algorithm",
];

/// librdkafka's properties, and what Java has in their place.
const LIBRDKAFKA: &[(&str, &str)] = &[
    ("enable.ssl.certificate.verification", "ssl.truststore.location"),
    ("sasl.mechanisms", "sasl.mechanism"),
    ("sasl.password", "sasl.jaas.config"),
    ("sasl.username", "sasl.jaas.config"),
    ("ssl.ca.location", "ssl.truststore.location"),
    ("ssl.certificate.location", "ssl.keystore.location"),
    ("ssl.key.location", "ssl.keystore.location"),
];

impl Default for ClientConfig {
    fn default() -> Self {
        Self {
            client_id: "siltlog-mirror".into(),
            request_timeout: Duration::from_secs(30),
            tls: None,
            credentials: None,
            path: None,
        }
    }
}

impl ClientConfig {
    /// Reads the file, and the trust store and key store that it names.
    pub fn load(path: &Path) -> Result<Self> {
        // The error leaves out the path, in case the properties themselves were given instead.
        let bytes =
            read_file(path).context("cannot read the client's properties, which must be given as a file's path")?;
        let config = Self::parse(&bytes).map_err(|error| anyhow!("{}: {error:#}", path.display()))?;
        Ok(Self { path: Some(path.into()), ..config })
    }

    pub(super) fn parse(bytes: &[u8]) -> Result<Self> {
        let properties = Properties::parse(bytes)?;
        let (has_tls, has_sasl) = match properties.get("security.protocol").map(str::to_ascii_uppercase).as_deref() {
            Some("PLAINTEXT") => (false, false),
            Some("SSL") => (true, false),
            Some("SASL_PLAINTEXT") => (false, true),
            Some("SASL_SSL") => (true, true),
            Some(_) => bail!("security.protocol must be PLAINTEXT, SSL, SASL_PLAINTEXT or SASL_SSL"),
            // Java would connect in plain text, which whoever wrote these properties did not mean.
            None => match SUPPORTED.iter().find(|name| properties.get(name).is_some()) {
                Some(name) => {
                    bail!("{name} has no effect without security.protocol; set SSL, SASL_SSL or SASL_PLAINTEXT")
                }
                None => (false, false),
            },
        };
        // The mechanism is checked first, since it explains why its callback classes are not supported either.
        let credentials = has_sasl.then(|| Credentials::check_mechanism(&properties)).transpose()?;
        properties.refuse_unsupported()?;
        let credentials = credentials.map(|mechanism| Credentials::new(mechanism, &properties)).transpose()?;
        let tls = has_tls.then(|| TlsClient::new(&properties)).transpose()?;

        let mut config = Self { tls, credentials, ..Self::default() };
        if let Some(client_id) = properties.get("client.id") {
            ensure!(client_id.len() <= 255, "client.id must have at most 255 bytes");
            config.client_id = client_id.into();
        }
        if let Some(text) = properties.get("request.timeout.ms") {
            let timeout_ms = text.parse().ok().filter(|timeout_ms| (1..=3_600_000).contains(timeout_ms));
            config.request_timeout =
                Duration::from_millis(timeout_ms.context("request.timeout.ms must be a number from 1 to 3600000")?);
        }
        Ok(config)
    }
}

impl Properties {
    fn parse(bytes: &[u8]) -> Result<Self> {
        let guess = if str::from_utf8(bytes).is_ok() { UTF_8 } else { WINDOWS_1252 };
        let encoding = Encoding::for_bom(bytes).map_or(guess, |(encoding, _)| encoding);
        let (text, _) = encoding.decode_with_bom_removal(bytes);
        ensure!(!text.contains('\0') && !text.starts_with("-----BEGIN"), "this is not a properties file");
        let mut properties = BTreeMap::new();
        PropertiesIter::new_with_encoding(text.as_bytes(), UTF_8)
            .read_into(|name, value| _ = properties.insert(name, value.trim().to_owned()))
            // The parser's own message can quote the line.
            .map_err(|error| anyhow!("line {} has a malformed \\u escape", error.line_number().unwrap_or(1)))?;
        Ok(Self(properties))
    }

    /// The property's value, unless it is missing or empty.
    pub fn get(&self, name: &str) -> Option<&str> {
        self.get_even_empty(name).filter(|value| !value.is_empty())
    }

    pub fn get_even_empty(&self, name: &str) -> Option<&str> {
        self.0.get(name).map(String::as_str)
    }

    /// The items of a property whose value is a list.
    pub fn list(&self, name: &str) -> Option<Vec<&str>> {
        self.get(name).map(|list| list.split(',').map(str::trim).collect())
    }

    /// Properties of producers and consumers are ignored, since one file usually serves all of a team's clients. A
    /// security property is never ignored by accident.
    fn refuse_unsupported(&self) -> Result<()> {
        for (name, value) in self.0.iter().filter(|(_, value)| !value.is_empty()) {
            if let Some((_, java)) = LIBRDKAFKA.iter().find(|(theirs, _)| theirs == name) {
                bail!("{name} is a property of librdkafka; this file takes a Java client's, which has {java}");
            } else if SUPPORTED.contains(&name.as_str()) {
                let has_variable = self.get("config.providers").is_some() && value.contains("${");
                ensure!(!has_variable, "{name} refers to one of config.providers, which are not supported");
            } else if ["ssl.", "sasl.", "security."].iter().any(|prefix| name.starts_with(prefix)) {
                // A line that lacks its separator has the value in its name.
                let shown = name.split(|c: char| !c.is_ascii_lowercase() && c != '.').next().unwrap_or_default();
                ensure!(IRRELEVANT.iter().any(|prefix| name.starts_with(prefix)), "{shown} is not supported");
            }
        }
        Ok(())
    }
}

pub(super) fn read_file(path: &Path) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    std::fs::File::open(path)?.take(MAX_FILE_BYTES + 1).read_to_end(&mut bytes)?;
    ensure!(bytes.len() as u64 <= MAX_FILE_BYTES, "it is larger than {} MiB", MAX_FILE_BYTES >> 20);
    Ok(bytes)
}

#[cfg(test)]
mod tests {
    use super::*;

    const SCRAM: &str = "# From the provider's console\r\n\
        bootstrap.servers=kafka:9093\r\n\
        security.protocol : sasl_plaintext  \r\n\
        sasl.mechanism=SCRAM-SHA-512\r\n\
        sasl.jaas.config=org.apache.kafka.common.security.scram.ScramLoginModule required \\\r\n\
        \x20   username=\"zoë\" \\\r\n\
        \x20   password='a;b=\"c\" \\u00e9';\r\n\
        sasl.kerberos.service.name=kafka\r\n\
        acks=all\r\n\
        request.timeout.ms=2500\r\n\r\n";

    #[test]
    fn a_file_is_read_in_each_encoding_that_editors_save() {
        let utf16 = Vec::from_iter(format!("\u{feff}{SCRAM}").encode_utf16().flat_map(u16::to_le_bytes));
        for bytes in [SCRAM.into(), format!("\u{feff}{SCRAM}").into(), WINDOWS_1252.encode(SCRAM).0.into(), utf16] {
            let config = ClientConfig::parse(&bytes).unwrap();
            let credentials = config.credentials.unwrap();
            assert_eq!((&*credentials.user, &*credentials.password), ("zoë", "a;b=\"c\" é"));
            assert_eq!(config.request_timeout, Duration::from_millis(2500));
        }
    }

    #[test]
    fn a_refusal_names_the_property_and_never_the_secret() {
        let plain = "security.protocol=SASL_PLAINTEXT\nsasl.mechanism=PLAIN\n";
        let module = "sasl.jaas.config=org.apache.kafka.common.security.plain.PlainLoginModule required";
        for (text, expected) in [
            ("security.protocol=hunter2".into(), "security.protocol must be"),
            (format!("{module} username=a password=hunter2;"), "no effect without security.protocol"),
            ("security.protocol=SASL_SSL".into(), "sasl.mechanism is not set"),
            ("security.protocol=SASL_SSL\nsasl.mechanism=AWS_MSK_IAM\nsasl.login.class=X".into(), "AWS_MSK_IAM is not"),
            (plain.into(), "sasl.jaas.config is not set"),
            (format!("{plain}sasl.password=hunter2"), "sasl.password is a property of librdkafka"),
            (format!("{plain}sasl.client.callback.handler.class=X"), "sasl.client.callback.handler.class is not"),
            (format!("{plain}{module} username=a\npassword=hunter2;"), "has no password"),
            (format!("{plain}{module} username=a password=\"hunter2;"), "quote that is not closed"),
            (format!("{plain}{module} username=a password=a hunter2;"), "must have the form"),
            (format!("{plain}{module} username=a password=hunter2 tokenauth=true x;"), "must have the form"),
            (format!("{plain}config.providers=env\n{module} password=\"${{env:hunter2}}\";"), "config.providers"),
            (format!("{plain}sasl.jaas.config=\\uhunter2"), "line 3"),
            ("security.protocol=SSL\nssl.keystore.key=hunter2".into(), "ssl.keystore.key"),
            ("security.protocol=SSL\nssl.truststore.certificates=hunter2".into(), "ssl.truststore.certificates"),
            ("security.protocol=SSL\nssl.truststore.location=/no/such".into(), "ssl.truststore.location"),
            ("security.protocol=SSL\nssl.enabled.protocols=TLSv1,TLSv1.1".into(), "ssl.enabled.protocols"),
            ("request.timeout.ms=0".into(), "request.timeout.ms must be"),
        ] {
            let text: String = text;
            let error = format!("{:#}", ClientConfig::parse(text.as_bytes()).err().expect(&text));
            assert!(error.contains(expected) && !error.contains("hunter2"), "{text}\n{error}");
        }
    }
}
