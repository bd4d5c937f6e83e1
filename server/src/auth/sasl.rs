//! The server's side of SASL: PLAIN (RFC 4616) and SCRAM (RFC 5802, with no channel binding).

use std::net::IpAddr;
use std::sync::Arc;

use base64_simd::STANDARD;
use siltlog_admin::scram;
use siltlog_metadata::access::{Login, Mechanism, Verifier};
use tokio::time::Instant;

use super::audit;
use super::authenticator::Authenticator;
use super::authenticator::LoginError::{self, Malformed};
use super::throttle::Attempt;

/// A SASL exchange in progress. Each variant is the message that the client must send next.
pub(crate) enum SaslExchange {
    Plain,
    ScramFirst(Mechanism),
    /// The error is the one to report if the proof is wrong.
    ScramFinal(ScramChallenge, LoginError),
}

/// What the server remembers between a SCRAM client's two messages.
pub(crate) struct ScramChallenge {
    user: String,
    verifier: Verifier,
    /// The GS2 header, which begins the client's first message and is repeated in its final one.
    header: String,
    nonce: String,
    /// The rest of the client's first message, and the server's answer. The proof signs them both.
    transcript: String,
}

/// Where an exchange stands after a message that was accepted.
pub(crate) enum SaslProgress {
    Continue(SaslExchange),
    Done(Login),
}

pub(crate) const MECHANISMS: [&str; 3] = ["SCRAM-SHA-256", "SCRAM-SHA-512", "PLAIN"];
const OTHER_USER: LoginError = Malformed("a user cannot log in as another");

impl SaslExchange {
    /// Returns `None` if `name` is not one of [`MECHANISMS`].
    pub fn begin(name: &str) -> Option<Self> {
        let scram = Mechanism::ALL.into_iter().find(|mechanism| mechanism.name() == name);
        scram.map(Self::ScramFirst).or((name == "PLAIN").then_some(Self::Plain))
    }

    /// Takes the client's next message. Returns how far the login has come, and the message to send back.
    pub async fn step(
        self,
        authenticator: &Arc<Authenticator>,
        from: IpAddr,
        client_id: &str,
        token: &[u8],
    ) -> Result<(SaslProgress, String), LoginError> {
        let (began_at, text) = (Instant::now(), str::from_utf8(token).map_err(|_| Malformed("it is not UTF-8"))?);
        match self {
            Self::Plain => match Vec::from_iter(text.split('\0'))[..] {
                [authorization_id, user, _] if !["", user].contains(&authorization_id) => Err(OTHER_USER),
                [_, user, password] => Ok((
                    SaslProgress::Done(authenticator.check_password(from, user, password.as_bytes()).await?),
                    String::new(),
                )),
                _ => Err(Malformed("it does not have PLAIN's three parts")),
            },
            Self::ScramFirst(mechanism) => {
                let failure = authenticator.read_head(authenticator.manifest.poll_mark(), began_at).await;
                let (head, nonce) =
                    (authenticator.manifest.snapshot(), format!("{:032x}", authenticator.manifest.host().random()));
                let (challenge, answer) = ScramChallenge::new(text, &nonce, |user| {
                    let verifier = head.access().user(user).and_then(|user| user.verifier(mechanism));
                    verifier.cloned().unwrap_or(scram::decoy_verifier(mechanism, user, head.access().pepper()))
                })?;
                Ok((SaslProgress::Continue(Self::ScramFinal(challenge, failure)), answer))
            }
            Self::ScramFinal(challenge, failure) => {
                let (answer, state) = (challenge.verify(text)?, authenticator.manifest.snapshot());
                let user =
                    state.access().user(&challenge.user).filter(|user| user.verifiers.contains(&challenge.verifier));
                let (name, mechanism) = (&challenge.user, challenge.verifier.mechanism());
                if state.access().user(name).is_some_and(|user| user.verifier(mechanism).is_none()) {
                    audit::warn(format!("{name:?} tried {}, and has no verifier for it", mechanism.name()));
                }
                let login = user.filter(|_| answer.is_some()).map(Login::of);
                let result = authenticator.record_attempt(
                    from,
                    name,
                    Attempt::Scram { client_id },
                    login.ok_or(failure),
                    began_at,
                );
                let login = result.deliver().await?;
                Ok((SaslProgress::Done(login), answer.unwrap_or_default()))
            }
        }
    }
}

impl ScramChallenge {
    /// Parses the client's first message. Returns the challenge, and the server's first message.
    fn new(
        client_first: &str,
        our_nonce: &str,
        verifier_of: impl Fn(&str) -> Verifier,
    ) -> Result<(Self, String), LoginError> {
        let [binding, authorization_id, user, their_nonce, ref extensions @ ..] =
            Vec::from_iter(client_first.split(','))[..]
        else {
            return Err(Malformed("it is not SCRAM's first message"));
        };
        let named = user.strip_prefix("n=").zip(their_nonce.strip_prefix("r="));
        let (user, their_nonce) = named.ok_or(Malformed("it lacks a user's name or a nonce"))?;
        if !["n", "y"].contains(&binding) {
            return Err(Malformed("channel binding is not supported"));
        } else if !authorization_id.is_empty() && authorization_id.strip_prefix("a=") != Some(user) {
            return Err(OTHER_USER);
        } else if extensions.contains(&"tokenauth=true") {
            return Err(Malformed("delegation tokens are not supported"));
        }
        let (user, header) = (user.replace("=2C", ",").replace("=3D", "="), format!("{binding},{authorization_id},"));
        let (verifier, nonce) = (verifier_of(&user), format!("{their_nonce}{our_nonce}"));
        let answer = format!("r={nonce},s={},i={}", STANDARD.encode_to_string(&verifier.salt), verifier.iterations);
        let transcript = format!("{},{answer}", &client_first[header.len()..]);
        Ok((Self { user, verifier, header, nonce, transcript }, answer))
    }

    /// Checks the client's final message. Returns the server's final message, or `None` if the proof is wrong.
    fn verify(&self, client_final: &str) -> Result<Option<String>, LoginError> {
        let (without_proof, proof) = client_final.rsplit_once(",p=").ok_or(Malformed("it has no proof"))?;
        let proof = STANDARD.decode_to_vec(proof).map_err(|_| Malformed("its proof is not base64"))?;
        let mut attributes = without_proof.split(',');
        let has_header = attributes.next() == Some(&format!("c={}", STANDARD.encode_to_string(&self.header)));
        // librdkafka before 2.6.1 sends its own part of the nonce twice.
        if !has_header
            || !attributes
                .next()
                .is_some_and(|attribute| attribute.starts_with("r=") && attribute.ends_with(&self.nonce))
        {
            return Err(Malformed("it does not repeat the header and the nonce"));
        }
        let signature =
            scram::verify_proof(&self.verifier, format!("{},{without_proof}", self.transcript).as_bytes(), &proof);
        Ok(signature.map(|signature| format!("v={}", STANDARD.encode_to_string(signature))))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The values are those of RFC 7677, section 3.
    #[test]
    fn the_standards_example_is_answered_as_it_shows() {
        let (salt, mechanism) = (STANDARD.decode_to_vec("W22ZaJ0SNY7soEsUEjb6gQ==").unwrap(), Mechanism::Sha256);
        let verifier = scram::verifier_from_salted(
            mechanism,
            4096,
            &salt,
            &scram::salted_password(mechanism, 4096, &salt, b"pencil"),
        );
        let ours = "%hvYDpWUa2RaTCAfuxFIlj)hNlF$k0";
        let (challenge, _) =
            ScramChallenge::new("n,,n=user,r=rOprNGfwEbeRWgbNEkqO", ours, |_| verifier.clone()).unwrap();
        let client_final =
            format!("c=biws,r=rOprNGfwEbeRWgbNEkqO{ours},p=dHzbZapWIk4jUhN+Ute9ytag9zjfMHgsqmmiz7AndVQ=");
        assert_eq!(challenge.verify(&client_final), Ok(Some("v=6rriTRBi23WpRR/wtup+mMhUZUn/dB5nLTJRsjl95G4=".into())));
        assert_eq!(challenge.verify(&client_final.replace("dHz", "eHz")), Ok(None));
        assert!(challenge.verify(&client_final.replace("k0,", "k1,")).is_err());
    }
}
