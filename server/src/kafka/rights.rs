//! The ways in which a request's rights are checked. Each row of `apis.rs` names one, and the step before the handler
//! resolves it into the handler's last argument.
//!
//! A denial always comes from the head, because the right may just have been granted and clients take a denial as
//! final.

use std::sync::Arc;

use kafka_protocol::ResponseError as Code;
use siltlog_admin::AdminError;
use siltlog_manifest::ManifestError;
use siltlog_metadata::access::{AclOperation, Authorizer, Denied, Resource};
use siltlog_metadata::{State, TopicRef};

use super::client::Client;
use super::codes::{self, Failure};
use super::context::RequestContext;

/// The request needs no right.
pub(super) struct AnyClient;

/// The request needs this right on the cluster. The handler is told whether the client has it.
pub(super) struct OnCluster(pub AclOperation);

/// The request is frequent, and needs a right on each resource that it names. The handler gets a [`LazyAuthorizer`].
pub(super) struct PerResource;

/// The request is rare, and needs a right on each resource that it changes. The handler gets the rights as of the head.
pub(super) struct Confirmed;

/// The request reads the state, and must see everything that was committed before it. The handler gets a [`Head`].
pub(super) enum AtHead {
    /// Any read that began after the request arrived will do. Requests that queue on one connection so share a read,
    /// which matters because librdkafka sends one for each partition.
    SinceArrival,
    /// The head is read when the request's turn comes.
    Now,
}

/// The request reads the ACLs, and needs this right on the cluster. The handler gets the head, or why it is refused.
pub(super) struct AclAdmin(pub AclOperation);

/// Checks rights against the state that this node knows, and reads the head only if that would deny something.
#[derive(Clone, Copy)]
pub(super) struct LazyAuthorizer<'a>(&'a Client);

/// The head, unless it could not be read, and the client's rights as of it.
pub(super) struct Head {
    pub state: Result<Arc<State>, ManifestError>,
    pub authorizer: Authorizer,
}

impl AnyClient {
    pub async fn resolve(self, _: &RequestContext) -> Self {
        self
    }
}

impl OnCluster {
    pub async fn resolve(self, context: &RequestContext) -> Result<(), Denied> {
        LazyAuthorizer(&context.client).check(self.0, Resource::Cluster).await
    }
}

impl PerResource {
    pub async fn resolve(self, context: &RequestContext) -> LazyAuthorizer<'_> {
        LazyAuthorizer(&context.client)
    }
}

impl Confirmed {
    pub async fn resolve(self, context: &RequestContext) -> Authorizer {
        LazyAuthorizer(&context.client).confirmed().await
    }
}

impl AtHead {
    pub async fn resolve(self, context: &RequestContext) -> Head {
        let manifest = &context.node().manifest;
        let state = match self {
            Self::SinceArrival => manifest.sync_since(context.poll_mark).await,
            Self::Now => manifest.sync().await,
        };
        Head { state, authorizer: LazyAuthorizer(&context.client).known() }
    }
}

impl AclAdmin {
    pub async fn resolve(self, context: &RequestContext) -> Result<Arc<State>, Failure> {
        check_acls_enabled(context)?;
        let head = AtHead::Now.resolve(context).await;
        head.authorize_admin(self.0, Resource::Cluster)?;
        Ok(head.state.map_err(AdminError::from)?)
    }
}

/// Refuses the ACL APIs on a node without logins. No ACL binds anyone there, and whoever connects could write the ACLs
/// that will bind them once logins are on.
pub(super) fn check_acls_enabled(context: &RequestContext) -> Result<(), Failure> {
    let disabled = || Failure::new(Code::SecurityDisabled, "this node has no ACLs, because it runs without --auth");
    context.frontend().authenticator.needs_login().then_some(()).ok_or_else(disabled)
}

impl Head {
    /// The state, or the code with which this API says that the store cannot be read.
    pub fn state(&self, unavailable: Code) -> Result<&State, Code> {
        self.state.as_deref().map_err(|_| unavailable)
    }

    /// The state, if the client has this right. If the head could not be read, that error comes before a denial, since
    /// the denial would rest on rights that may be stale.
    pub fn authorize(
        &self,
        unavailable: Code,
        operation: AclOperation,
        resource: Resource<'_>,
    ) -> Result<&State, Code> {
        self.state(unavailable).and_then(|state| allow(&self.authorizer, operation, resource).map(|()| state))
    }

    /// As [`Self::authorize`], for the admin APIs, whose responses have room for a message.
    pub fn authorize_admin(&self, operation: AclOperation, resource: Resource<'_>) -> Result<&State, Failure> {
        let state = self.state.as_deref().map_err(|error| AdminError::from(error.clone()))?;
        self.authorizer.check(operation, resource)?;
        Ok(state)
    }
}

impl LazyAuthorizer<'_> {
    /// The rights in the state that this node knows. Deny nothing by them unless the head has just been read.
    pub fn known(self) -> Authorizer {
        self.0.principal().authorizer(&self.0.node().manifest.snapshot())
    }

    /// The known rights if they are enough, and otherwise those at the head. If the head cannot be read, the request
    /// gets no response: see [`RequestContext::check_rights_confirmed`].
    pub async fn unless_enough(self, is_enough: impl FnOnce(&Authorizer) -> bool) -> Authorizer {
        self.0.node().authorizer(self.0.principal(), is_enough).await.unwrap_or_else(|error| {
            let _ = self.0.authorization_error.set(error);
            self.known()
        })
    }

    /// The rights at the head. Nothing is read for a client whose rights have no limit.
    pub async fn confirmed(self) -> Authorizer {
        self.unless_enough(|_| false).await
    }

    pub async fn check(self, operation: AclOperation, resource: Resource<'_>) -> Result<(), Denied> {
        self.unless_enough(|authorizer| authorizer.may(operation, resource)).await.check(operation, resource)
    }

    /// As [`Self::check`], for a response that has no room for a message.
    pub async fn allow(self, operation: AclOperation, resource: Resource<'_>) -> Result<(), Code> {
        self.check(operation, resource).await.map_err(|denied| codes::of_denial(&denied))
    }

    /// The rights by which to check `topics`. Nothing is read if all of them are allowed.
    pub async fn for_topics(self, operation: AclOperation, topics: &[TopicRef]) -> Authorizer {
        let allows_all = |authorizer: &Authorizer| {
            let state = self.0.node().manifest.snapshot();
            let allows = |name| authorizer.may(operation, Resource::Topic(name));
            topics.iter().all(|topic| name_of(&state, topic).is_some_and(allows))
        };
        self.unless_enough(allows_all).await
    }
}

pub(super) fn allow(authorizer: &Authorizer, operation: AclOperation, resource: Resource<'_>) -> Result<(), Code> {
    authorizer.check(operation, resource).map_err(|denied| codes::of_denial(&denied))
}

/// A topic id that `state` lacks is refused too, since nobody can say whose topic it will turn out to be.
pub(super) fn check_topic(
    authorizer: &Authorizer,
    state: &State,
    operation: AclOperation,
    topic: &TopicRef,
) -> Result<(), Failure> {
    if authorizer.is_unlimited() {
        return Ok(());
    }
    let unknown = || Failure::new(Code::UnknownTopicId, format!("there is no topic {topic}"));
    let checked = authorizer.check(operation, Resource::Topic(name_of(state, topic).ok_or_else(unknown)?));
    checked.map_err(|denied| match topic {
        TopicRef::Name(_) => denied.into(),
        // The usual message would tell the topic's name to a client that may not know it.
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

/// Kafka's field of authorized operations. It holds `i32::MIN` if the client has not asked for it.
pub(super) fn authorized_operations(is_asked: bool, authorizer: &Authorizer, resource: Resource<'_>) -> i32 {
    match is_asked {
        true if resource == Resource::Cluster && !authorizer.may(AclOperation::Describe, resource) => 0,
        true => authorizer.bits(resource),
        false => i32::MIN,
    }
}
