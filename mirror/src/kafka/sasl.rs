//! The client's side of SASL: PLAIN (RFC 4616) and SCRAM (RFC 5802, with no channel binding).

use anyhow::{Context, Result, bail, ensure};
use base64_simd::STANDARD;
use siltlog_admin::scram;
use siltlog_metadata::access::Mechanism;

use super::config::Properties;
use super::jaas;

/// A user's name and password, and the mechanism with which to present them.
#[derive(Clone)]
pub(super) struct Credentials {
    /// `None` means PLAIN.
    pub scram: Option<Mechanism>,
    pub user: String,
    pub password: String,
    /// Whether they are the id and the HMAC of a delegation token.
    is_token: bool,
}

/// The client's final message of a SCRAM exchange, and the answer that only a server with the user's verifier can give.
pub(super) struct ScramProof {
    pub message: String,
    pub expected_answer: String,
}

/// Fewer would make the proof cheap to crack for a server that is not the real one, and more would hang the client.
const ITERATIONS: std::ops::RangeInclusive<u32> = 4096..=1_000_000;
const MECHANISMS: &str = "use PLAIN, SCRAM-SHA-256 or SCRAM-SHA-512";

impl Credentials {
    /// Returns the SCRAM mechanism that the properties name, or `None` for PLAIN.
    pub fn check_mechanism(properties: &Properties) -> Result<Option<Mechanism>> {
        // librdkafka's spelling is read here only so that it is refused by name afterwards.
        let Some(name) = properties.get("sasl.mechanism").or(properties.get("sasl.mechanisms")) else {
            bail!("sasl.mechanism is not set, and its default, GSSAPI, is not supported; {MECHANISMS}");
        };
        let name = name.to_ascii_uppercase();
        match Mechanism::ALL.into_iter().find(|mechanism| mechanism.name() == name) {
            Some(mechanism) => Ok(Some(mechanism)),
            None if name == "PLAIN" => Ok(None),
            None if ["GSSAPI", "OAUTHBEARER", "AWS_MSK_IAM"].contains(&&*name) => {
                bail!("sasl.mechanism={name} is not supported; {MECHANISMS}")
            }
            None => bail!("the value of sasl.mechanism is not known; {MECHANISMS}"),
        }
    }

    pub fn new(scram: Option<Mechanism>, properties: &Properties) -> Result<Self> {
        let text = properties.get("sasl.jaas.config").context("sasl.jaas.config is not set, and SASL needs it")?;
        let mut options = jaas::options(text)?;
        let is_token = options.get("tokenauth").is_some_and(|value| value.eq_ignore_ascii_case("true"));
        let mut take = |name: &str| {
            let missing = || format!("sasl.jaas.config has no {name}; if it spans lines, end all but the last with \\");
            options.remove(name).filter(|value| !value.is_empty()).with_context(missing)
        };
        Ok(Self { scram, user: take("username")?, password: take("password")?, is_token })
    }

    pub fn mechanism_name(&self) -> &'static str {
        self.scram.map_or("PLAIN", |mechanism| mechanism.name())
    }

    pub fn first_message(&self, nonce: &str) -> String {
        match self.scram {
            None => format!("\0{}\0{}", self.user, self.password),
            Some(_) => format!("n,,{}", self.scram_first_bare(nonce)),
        }
    }

    fn scram_first_bare(&self, nonce: &str) -> String {
        let user = self.user.replace('=', "=3D").replace(',', "=2C");
        format!("n={user},r={nonce}{}", if self.is_token { ",tokenauth=true" } else { "" })
    }

    /// Answers the server's first message. It takes some milliseconds of CPU.
    pub fn prove(&self, mechanism: Mechanism, nonce: &str, challenge: &[u8]) -> Result<ScramProof> {
        let challenge = str::from_utf8(challenge).context("its SCRAM challenge is not text")?;
        let attribute = |prefix| challenge.split(',').find_map(|attribute: &str| attribute.strip_prefix(prefix));
        let joint_nonce = attribute("r=").filter(|joint| joint.starts_with(nonce));
        let joint_nonce = joint_nonce.context("its SCRAM challenge does not repeat our nonce")?;
        let salt = attribute("s=").and_then(|salt| STANDARD.decode_to_vec(salt).ok());
        let salt = salt.context("its SCRAM challenge has no salt")?;
        let iterations = attribute("i=").and_then(|count| count.parse().ok()).unwrap_or(0);
        ensure!(ITERATIONS.contains(&iterations), "it asks for {iterations} SCRAM iterations, outside {ITERATIONS:?}");

        let without_proof = format!("c=biws,r={joint_nonce}");
        let transcript = format!("{},{challenge},{without_proof}", self.scram_first_bare(nonce));
        let salted = scram::salted_password(mechanism, iterations, &salt, self.password.as_bytes());
        let verifier = scram::verifier_from_salted(mechanism, iterations, &salt, &salted);
        let sign = |key: &[u8]| scram::sign(mechanism, key, transcript.as_bytes());
        let client_key = scram::sign(mechanism, &salted, b"Client Key");
        let proof = Vec::from_iter(client_key.iter().zip(sign(&verifier.stored_key)).map(|(a, b)| a ^ b));
        Ok(ScramProof {
            message: format!("{without_proof},p={}", STANDARD.encode_to_string(proof)),
            expected_answer: format!("v={}", STANDARD.encode_to_string(sign(&verifier.server_key))),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The values are those of RFC 7677, section 3.
    #[test]
    fn the_standards_example_is_answered_as_it_shows() {
        let (mechanism, nonce) = (Mechanism::Sha256, "rOprNGfwEbeRWgbNEkqO");
        let credentials =
            Credentials { scram: Some(mechanism), user: "user".into(), password: "pencil".into(), is_token: false };
        let challenge = format!("r={nonce}%hvYDpWUa2RaTCAfuxFIlj)hNlF$k0,s=W22ZaJ0SNY7soEsUEjb6gQ==,i=4096");
        let proof = credentials.prove(mechanism, nonce, challenge.as_bytes()).unwrap();
        assert!(proof.message.ends_with(",p=dHzbZapWIk4jUhN+Ute9ytag9zjfMHgsqmmiz7AndVQ="));
        assert_eq!(proof.expected_answer, "v=6rriTRBi23WpRR/wtup+mMhUZUn/dB5nLTJRsjl95G4=");
        assert!(credentials.prove(mechanism, "another", challenge.as_bytes()).is_err());
        assert!(credentials.prove(mechanism, nonce, challenge.replace("i=4096", "i=1").as_bytes()).is_err());
    }
}
