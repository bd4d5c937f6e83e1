//! `siltlog acl`.

use std::io::stdout;

use anyhow::{Result, bail, ensure};
use siltlog_admin::{AclReport, check_acl, check_topic_name};
use siltlog_metadata::access::{ANY, Acl, AclOperation, CLUSTER_NAME, ResourceType};
use siltlog_store::Access;

use crate::store::{StoreArgs, admin};
use crate::terminal::{BadUsage, count, note, note_table, plain, print_json, table};

#[derive(clap::Subcommand)]
pub enum Command {
    /// Allow or deny a user operations on resources
    #[command(after_help = "Examples:
  siltlog acl add shop --topic orders --allow write
  siltlog acl add billing --topic orders --group 'billing-*' --allow read
  siltlog acl add '*' --topic 'audit.*' --deny delete,alter-configs
  siltlog acl add prometheus --cluster --topic '*' --group '*' --allow describe")]
    Add {
        /// Or * for every user
        user: String,
        #[command(flatten)]
        terms: Terms,
    },
    /// List the ACLs, or those that were added with these terms
    List {
        user: Option<String>,
        #[command(flatten)]
        terms: Terms,
        #[arg(long)]
        json: bool,
    },
    /// Delete a user's ACLs, or those of them that were added with these terms
    Delete {
        user: String,
        #[command(flatten)]
        terms: Terms,
    },
}

#[derive(clap::Args)]
pub struct Terms {
    /// A name, a prefix followed by *, or * for all. May be repeated, like the next two
    #[arg(long, value_name = "PATTERN")]
    topic: Vec<String>,
    #[arg(long, value_name = "PATTERN")]
    group: Vec<String>,
    #[arg(long, value_name = "PATTERN")]
    transactional_id: Vec<String>,
    /// The cluster itself: its nodes, metrics, users and ACLs
    #[arg(long)]
    cluster: bool,
    /// Take a final * in a pattern as part of the name
    #[arg(long)]
    literal: bool,
    /// all, read, write, create, delete, alter, describe, describe-configs, alter-configs, idempotent-write or cluster-action
    #[arg(long, value_delimiter = ',', value_name = "OP,…", value_parser = operation)]
    allow: Vec<AclOperation>,
    /// The same. A denial beats any allowance
    #[arg(long, value_delimiter = ',', value_name = "OP,…", value_parser = operation)]
    deny: Vec<AclOperation>,
    /// Only from this address, or a block such as 10.0.0.0/8 [default: any]
    #[arg(long, value_name = "ADDRESS")]
    host: Option<String>,
}

pub async fn run(store: &StoreArgs, command: Command) -> Result<()> {
    match command {
        Command::Add { user, terms } => add(store, &user, terms.acls(&user).map_err(BadUsage)?).await,
        Command::List { user, terms, json } => {
            let state = store.manifest(Access::Read).await?.snapshot();
            let is_wanted = |acl: &&Acl| user.as_ref().is_none_or(|user| acl.user == *user) && terms.cover(acl);
            let acls = state.access().acls().filter(is_wanted);
            if json { print_json(&Vec::from_iter(acls.map(AclReport::from))) } else { Ok(table(stdout(), rows(acls))?) }
        }
        Command::Delete { user, terms } => delete(store, &user, &terms).await,
    }
}

async fn add(store: &StoreArgs, user: &str, acls: Vec<Acl>) -> Result<()> {
    let manifest = store.manifest(Access::Write).await?;
    let outcome = admin(&manifest).add_acls(acls.clone()).await;
    manifest.close().await;
    outcome?;
    note_table(rows(acls.iter()));
    match manifest.snapshot().access().user(user) {
        None if user != ANY => note(format_args!("warning: there is no user {user:?} yet; see `siltlog user list`")),
        Some(found) if found.is_admin => note(format_args!("warning: {user:?} is an admin, whom no ACL binds")),
        _ => {}
    }
    Ok(())
}

async fn delete(store: &StoreArgs, user: &str, terms: &Terms) -> Result<()> {
    let manifest = store.manifest(Access::Write).await?;
    let acls = Vec::from_iter(manifest.snapshot().access().acls_of(user).filter(|acl| terms.cover(acl)).cloned());
    // A right that is thought to be gone and is not would be a hole.
    ensure!(!acls.is_empty(), "no ACL of {user:?} has these terms, so nothing was deleted; see `siltlog acl list`");
    let outcome = admin(&manifest).remove_acls(acls.clone()).await;
    manifest.close().await;
    outcome?;
    note_table(rows(acls.iter()));
    note(format_args!("deleted {}", count(acls.len(), "ACL")));
    Ok(())
}

fn rows<'a>(acls: impl Iterator<Item = &'a Acl>) -> impl Iterator<Item = String> {
    let rows = acls.map(AclReport::from).map(|acl| {
        let AclReport { user, permission, operation, resource, name, pattern, host } = acl;
        format!("{}\t{permission}\t{operation}\t{resource}\t{}\t{pattern}\t{host}", plain(&user), plain(&name))
    });
    let header = "USER\tPERMISSION\tOPERATION\tRESOURCE\tNAME\tPATTERN\tHOST".to_owned();
    [header].into_iter().chain(rows)
}

impl Terms {
    /// Each with its name, and whether that is a prefix.
    fn resources(&self) -> Vec<(ResourceType, &str, bool)> {
        let named = [
            (ResourceType::Topic, &self.topic),
            (ResourceType::Group, &self.group),
            (ResourceType::TransactionalId, &self.transactional_id),
        ];
        let named = named.into_iter().flat_map(|(kind, patterns)| {
            patterns.iter().map(move |pattern| {
                let prefix = pattern.strip_suffix('*').filter(|prefix| !prefix.is_empty() && !self.literal);
                (kind, prefix.unwrap_or(pattern), prefix.is_some())
            })
        });
        named.chain(self.cluster.then_some((ResourceType::Cluster, CLUSTER_NAME, false))).collect()
    }

    /// Each with whether it is denied.
    fn operations(&self) -> Vec<(AclOperation, bool)> {
        self.allow.iter().map(|one| (*one, false)).chain(self.deny.iter().map(|one| (*one, true))).collect()
    }

    /// What is not given does not narrow them.
    fn cover(&self, acl: &Acl) -> bool {
        let (resources, operations) = (self.resources(), self.operations());
        (resources.is_empty() || resources.contains(&(acl.kind(), &acl.name, acl.is_prefixed)))
            && (operations.is_empty() || operations.contains(&(acl.operation(), acl.denies)))
            && self.host.as_ref().is_none_or(|host| *host == acl.host)
    }

    /// Each operation, on each of the resources for which it means something.
    fn acls(&self, user: &str) -> Result<Vec<Acl>, String> {
        let (resources, operations) = (self.resources(), self.operations());
        if resources.is_empty() || operations.is_empty() {
            return Err("give --topic, --group, --transactional-id or --cluster, and --allow or --deny".into());
        }
        let fits =
            |kind: ResourceType, operation| operation == AclOperation::All || kind.operations().contains(&operation);
        if let Some((idle, _)) =
            operations.iter().find(|(one, _)| !resources.iter().any(|(kind, ..)| fits(*kind, *one)))
        {
            return Err(format!("{} means nothing there; {}", idle.name(), meanings(resources[0].0)));
        }
        let mut acls = Vec::new();
        for (kind, name, is_prefixed) in resources {
            if kind == ResourceType::Topic && name != ANY && check_topic_name(name).is_err() {
                return Err(format!(
                    "no topic could match {name:?}; a pattern is a name, a prefix followed by *, or *"
                ));
            }
            let fitting = Vec::from_iter(operations.iter().filter(|(operation, _)| fits(kind, *operation)));
            if fitting.is_empty() {
                return Err(format!("none of the operations means anything there; {}", meanings(kind)));
            }
            acls.extend(fitting.into_iter().map(|&(operation, denies)| Acl {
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

fn meanings(kind: ResourceType) -> String {
    let names = Vec::from_iter(kind.operations().iter().map(|operation| operation.name()));
    format!("a {} has {}", kind.name(), names.join(", "))
}

/// Also as Kafka spells them, such as `DescribeConfigs` and `DESCRIBE_CONFIGS`.
fn operation(text: &str) -> Result<AclOperation> {
    let bare = |name: &str| name.replace(['-', '_'], "").to_ascii_lowercase();
    let known = Vec::from_iter((0..32).filter_map(|number| AclOperation::try_from(number).ok()));
    match known.iter().find(|operation| bare(operation.name()) == bare(text)) {
        Some(operation) => Ok(*operation),
        None => bail!("the operations are {}", Vec::from_iter(known.iter().map(|one| one.name())).join(", ")),
    }
}
