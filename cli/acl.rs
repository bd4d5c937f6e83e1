//! `siltlog acl`: adds, lists and deletes ACLs.

use std::io::stdout;

use anyhow::{Result, bail, ensure};
use siltlog_admin::{AclReport, check_acl, check_topic_name};
use siltlog_metadata::access::{ANY, Acl, AclOperation, CLUSTER_NAME, ResourceType};
use siltlog_store::Access;

use crate::store::{StoreArgs, admin};
use crate::terminal::{BadUsage, count, escape_name, note, note_table, print_json, table};

#[derive(clap::Subcommand)]
pub enum Command {
    /// Allow or deny a user operations on resources
    #[command(after_help = "Examples:
  siltlog acl add shop --topic orders --allow write
  siltlog acl add shop --topic orders --subject 'orders-*' --allow write
  siltlog acl add billing --topic orders --group 'billing-*' --allow read
  siltlog acl add '*' --topic 'audit.*' --deny delete,alter-configs
  siltlog acl add prometheus --cluster --topic '*' --group '*' --allow describe")]
    Add {
        /// A user's name, or * for every user
        user: String,
        #[command(flatten)]
        args: AclArgs,
    },
    /// List the ACLs, or only those that were added with these flags
    List {
        user: Option<String>,
        #[command(flatten)]
        args: AclArgs,
        #[arg(long)]
        json: bool,
    },
    /// Delete a user's ACLs, or only those that were added with these flags
    Delete {
        user: String,
        #[command(flatten)]
        args: AclArgs,
    },
}

#[derive(clap::Args)]
pub struct AclArgs {
    /// A topic's name, a prefix followed by *, or * for all. May be repeated, like the next three flags
    #[arg(long, value_name = "PATTERN")]
    topic: Vec<String>,
    #[arg(long, value_name = "PATTERN")]
    group: Vec<String>,
    #[arg(long, value_name = "PATTERN")]
    transactional_id: Vec<String>,
    /// A subject of the schema registry, such as orders-value
    #[arg(long, value_name = "PATTERN")]
    subject: Vec<String>,
    /// The cluster itself: its nodes, metrics, users and ACLs
    #[arg(long)]
    cluster: bool,
    /// Take a final * in a pattern as part of the name
    #[arg(long)]
    literal: bool,
    /// all, read, write, create, delete, alter, describe, describe-configs, alter-configs, idempotent-write or
    /// cluster-action
    #[arg(long, value_delimiter = ',', value_name = "OP,…", value_parser = operation)]
    allow: Vec<AclOperation>,
    /// Takes the same operations as --allow. A denial overrides any ACL that allows
    #[arg(long, value_delimiter = ',', value_name = "OP,…", value_parser = operation)]
    deny: Vec<AclOperation>,
    /// Apply only to clients from this address, or from a block such as 10.0.0.0/8 [default: any]
    #[arg(long, value_name = "ADDRESS")]
    host: Option<String>,
}

pub async fn run(store: &StoreArgs, command: Command) -> Result<()> {
    match command {
        Command::Add { user, args } => add(store, &user, args.acls(&user).map_err(BadUsage)?).await,
        Command::List { user, args, json } => {
            let state = store.manifest(Access::Read).await?.snapshot();
            let is_wanted = |acl: &&Acl| user.as_ref().is_none_or(|user| acl.user == *user) && args.matches(acl);
            let acls = state.access().acls().filter(is_wanted);
            if json { print_json(&Vec::from_iter(acls.map(AclReport::from))) } else { Ok(table(stdout(), rows(acls))?) }
        }
        Command::Delete { user, args } => delete(store, &user, &args).await,
    }
}

async fn add(store: &StoreArgs, user: &str, acls: Vec<Acl>) -> Result<()> {
    let manifest = store.manifest(Access::Write).await?;
    let outcome = admin(&manifest).add_acls(acls.clone()).await;
    manifest.finish_background_writes().await;
    outcome?;
    note_table(rows(acls.iter()));
    match manifest.snapshot().access().user(user) {
        None if user != ANY => note(format_args!("warning: there is no user {user:?} yet; see `siltlog user list`")),
        Some(found) if found.is_admin => note(format_args!("warning: {user:?} is an admin, whom no ACL binds")),
        _ => {}
    }
    Ok(())
}

async fn delete(store: &StoreArgs, user: &str, args: &AclArgs) -> Result<()> {
    let manifest = store.manifest(Access::Write).await?;
    let acls = Vec::from_iter(manifest.snapshot().access().acls_of(user).filter(|acl| args.matches(acl)).cloned());
    // Succeeding here would let the operator believe that a permission is gone when it is not.
    ensure!(!acls.is_empty(), "no ACL of {user:?} has these terms, so nothing was deleted; see `siltlog acl list`");
    let outcome = admin(&manifest).remove_acls(acls.clone()).await;
    manifest.finish_background_writes().await;
    outcome?;
    note_table(rows(acls.iter()));
    note(format_args!("deleted {}", count(acls.len(), "ACL")));
    Ok(())
}

fn rows<'a>(acls: impl Iterator<Item = &'a Acl>) -> impl Iterator<Item = String> {
    let rows = acls.map(AclReport::from).map(|acl| {
        let AclReport { user, permission, operation, resource, name, pattern, host } = acl;
        format!(
            "{}\t{permission}\t{operation}\t{resource}\t{}\t{pattern}\t{host}",
            escape_name(&user),
            escape_name(&name)
        )
    });
    let header = "USER\tPERMISSION\tOPERATION\tRESOURCE\tNAME\tPATTERN\tHOST".to_owned();
    [header].into_iter().chain(rows)
}

impl AclArgs {
    /// The resources that the flags name: each one's type, its name, and whether that name is a prefix.
    fn resources(&self) -> Vec<(ResourceType, &str, bool)> {
        let named = [
            (ResourceType::Topic, &self.topic),
            (ResourceType::Group, &self.group),
            (ResourceType::TransactionalId, &self.transactional_id),
            (ResourceType::Subject, &self.subject),
        ];
        let named = named.into_iter().flat_map(|(kind, patterns)| {
            patterns.iter().map(move |pattern| {
                let prefix = pattern.strip_suffix('*').filter(|prefix| !prefix.is_empty() && !self.literal);
                (kind, prefix.unwrap_or(pattern), prefix.is_some())
            })
        });
        named.chain(self.cluster.then_some((ResourceType::Cluster, CLUSTER_NAME, false))).collect()
    }

    /// The operations that the flags name, each with whether it is denied.
    fn operations(&self) -> Vec<(AclOperation, bool)> {
        self.allow
            .iter()
            .map(|operation| (*operation, false))
            .chain(self.deny.iter().map(|operation| (*operation, true)))
            .collect()
    }

    /// Whether `acl` matches the flags. A flag that is not given matches every ACL.
    fn matches(&self, acl: &Acl) -> bool {
        let (resources, operations) = (self.resources(), self.operations());
        (resources.is_empty() || resources.contains(&(acl.kind(), &acl.name, acl.is_prefixed)))
            && (operations.is_empty() || operations.contains(&(acl.operation(), acl.denies)))
            && self.host.as_ref().is_none_or(|host| *host == acl.host)
    }

    /// The ACLs to add: one for each operation on each of the resources that it applies to.
    fn acls(&self, user: &str) -> Result<Vec<Acl>, String> {
        let (resources, operations) = (self.resources(), self.operations());
        if resources.is_empty() || operations.is_empty() {
            return Err(
                "give --topic, --group, --transactional-id, --subject or --cluster, and --allow or --deny".into()
            );
        }
        let applies =
            |kind: ResourceType, operation| operation == AclOperation::All || kind.operations().contains(&operation);
        if let Some((inapplicable, _)) =
            operations.iter().find(|(operation, _)| !resources.iter().any(|(kind, ..)| applies(*kind, *operation)))
        {
            return Err(format!("{} means nothing there; {}", inapplicable.name(), operations_help(resources[0].0)));
        }
        let mut acls = Vec::new();
        for (kind, name, is_prefixed) in resources {
            if kind == ResourceType::Topic && name != ANY && check_topic_name(name).is_err() {
                return Err(format!(
                    "no topic could match {name:?}; a pattern is a name, a prefix followed by *, or *"
                ));
            }
            let applicable = Vec::from_iter(operations.iter().filter(|(operation, _)| applies(kind, *operation)));
            if applicable.is_empty() {
                return Err(format!("none of the operations means anything there; {}", operations_help(kind)));
            }
            acls.extend(applicable.into_iter().map(|&(operation, denies)| Acl {
                user: user.into(),
                kind: kind.into(),
                name: name.into(),
                is_prefixed,
                operation: operation.into(),
                denies,
                host: self.host.clone().unwrap_or(ANY.into()),
            }));
        }
        acls.iter().try_for_each(check_acl).map_err(|error| error.to_string())?;
        Ok(acls)
    }
}

fn operations_help(kind: ResourceType) -> String {
    let names = Vec::from_iter(kind.operations().iter().map(|operation| operation.name()));
    format!("a {} has {}", kind.name(), names.join(", "))
}

/// Parses an operation's name, also as Kafka spells it, such as `DescribeConfigs` or `DESCRIBE_CONFIGS`.
fn operation(text: &str) -> Result<AclOperation> {
    let bare = |name: &str| name.replace(['-', '_'], "").to_ascii_lowercase();
    let known = Vec::from_iter((0..32).filter_map(|number| AclOperation::try_from(number).ok()));
    match known.iter().find(|operation| bare(operation.name()) == bare(text)) {
        Some(operation) => Ok(*operation),
        None => {
            bail!("the operations are {}", Vec::from_iter(known.iter().map(|operation| operation.name())).join(", "))
        }
    }
}
