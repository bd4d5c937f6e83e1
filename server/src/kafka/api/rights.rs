//! How handlers ask what their client may do. A denial always comes from the head: clients take it as final.

use std::sync::Arc;

use anyhow::bail;
use kafka_protocol::ResponseError as Code;
use siltlog_admin::AdminError;
use siltlog_metadata::access::{AclOperation, Authorizer, Denied, Principal, Resource};
use siltlog_metadata::{State, TopicRef};

use super::Client;
use crate::kafka::codes::{self, Failure};

impl Client {
    pub fn caller(&self) -> &Principal {
        self.caller.get().expect("only ApiVersions is answered before a login")
    }

    /// For a handler that has just read the head.
    pub(super) fn known_rights(&self) -> Authorizer {
        self.caller().authorizer(&self.node().manifest.snapshot())
    }

    /// If they are not enough and the head cannot be read, the request gets no answer: see [`Self::check_sure`].
    pub(super) async fn rights(&self, is_enough: impl FnOnce(&Authorizer) -> bool) -> Authorizer {
        self.node().authenticator.rights(self.caller(), is_enough).await.unwrap_or_else(|error| {
            let _ = self.doubt.set(error);
            self.known_rights()
        })
    }

    /// No one error code makes every client try every request again, in order. A closed connection does.
    pub(super) fn check_sure(&self) -> anyhow::Result<()> {
        self.doubt.get().map_or(Ok(()), |error| bail!("its rights cannot be confirmed: {error}"))
    }

    /// For a rare request that names many resources.
    pub(super) async fn head_rights(&self) -> Authorizer {
        self.rights(|_| false).await
    }

    pub(super) async fn check(&self, operation: AclOperation, on: Resource<'_>) -> Result<(), Denied> {
        self.rights(|rights| rights.may(operation, on)).await.check(operation, on)
    }

    pub(super) async fn allow(&self, operation: AclOperation, on: Resource<'_>) -> Result<(), Code> {
        self.check(operation, on).await.map_err(|denied| codes::of_denial(&denied))
    }

    /// The head, for a client that has this right on the cluster.
    pub(super) async fn head_for(&self, operation: AclOperation) -> Result<Arc<State>, Failure> {
        let head = self.node().manifest.sync().await.map_err(AdminError::from)?;
        self.known_rights().check(operation, Resource::Cluster)?;
        Ok(head)
    }

    /// For a frequent request. It reads nothing if all of `topics` are allowed.
    pub(super) async fn rights_on(&self, operation: AclOperation, topics: &[TopicRef]) -> Authorizer {
        let manifest = &self.node().manifest;
        let has_all = |rights: &Authorizer| {
            let state = manifest.snapshot();
            topics
                .iter()
                .all(|topic| name_of(&state, topic).is_some_and(|name| rights.may(operation, Resource::Topic(name))))
        };
        self.rights(has_all).await
    }
}

pub(super) fn allow(rights: &Authorizer, operation: AclOperation, on: Resource<'_>) -> Result<(), Code> {
    rights.check(operation, on).map_err(|denied| codes::of_denial(&denied))
}

/// An id that `state` lacks is refused too, since nobody can say whose topic it will turn out to be.
pub(super) fn check_topic(
    rights: &Authorizer,
    state: &State,
    operation: AclOperation,
    topic: &TopicRef,
) -> Result<(), Failure> {
    if rights.is_unlimited() {
        return Ok(());
    }
    let unknown = || Failure::new(Code::UnknownTopicId, format!("there is no topic {topic}"));
    let checked = rights.check(operation, Resource::Topic(name_of(state, topic).ok_or_else(unknown)?));
    checked.map_err(|denied| match topic {
        TopicRef::Name(_) => denied.into(),
        // Its name is not for this client to learn.
        TopicRef::Id(_) => Failure::new(
            codes::of_denial(&denied),
            format!("the user lacks the right {} on the topic {topic}", operation.name()),
        ),
    })
}

fn name_of<'a>(state: &'a State, topic: &'a TopicRef) -> Option<&'a str> {
    match topic {
        TopicRef::Name(name) => Some(name),
        TopicRef::Id(_) => state.find(topic).map(|found| &*found.name),
    }
}

/// Kafka's field of authorized operations.
pub(super) fn operations(asked: bool, rights: &Authorizer, on: Resource<'_>) -> i32 {
    match asked {
        true if on == Resource::Cluster && !rights.may(AclOperation::Describe, on) => 0,
        true => rights.bits(on),
        false => i32::MIN,
    }
}
