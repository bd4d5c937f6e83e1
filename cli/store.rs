//! The flags that name the store, and the helpers with which commands open it and find topics and groups in it.

use std::ffi::OsStr;
use std::time::Duration;

use anyhow::{Result, anyhow};
use clap::builder::{BoolishValueParser, TypedValueParser};
use clap::{Arg, Command};
use siltlog_admin::{Admin, TopicDefaults};
use siltlog_manifest::chain::keys;
use siltlog_manifest::{Manifest, ManifestOptions};
use siltlog_metadata::groups::Group;
use siltlog_metadata::{State, Topic};
use siltlog_store::{Access, Host, Location, OpenOptions, PROBES, Store};

use crate::permissions;

#[derive(clap::Args)]
#[command(next_help_heading = "Global options")]
pub struct StoreArgs {
    /// A directory, or s3://bucket/prefix. S3 settings come from the AWS_* variables and profiles
    #[arg(long, global = true, env = "SILTLOG_STORE", default_value = "./siltlog-data", value_name = "URL", value_parser = StoreUrl, hide_env_values = true)]
    pub store: Location,
    /// Allow asking the EC2 instance metadata service for credentials and the region
    #[arg(long, global = true, env = "SILTLOG_INSTANCE_CREDENTIALS", value_parser = BoolishValueParser::new())]
    pub instance_credentials: bool,
}

/// Parses a store's URL. It refuses a URL with a login itself, because clap would quote a value that it refuses, and
/// people do put keys in URLs.
#[derive(Clone)]
pub struct StoreUrl;

impl TypedValueParser for StoreUrl {
    type Value = Location;

    fn parse_ref(&self, command: &Command, arg: Option<&Arg>, value: &OsStr) -> Result<Location, clap::Error> {
        let text = value.to_string_lossy();
        let after_scheme = text.split_once("://").filter(|(scheme, _)| *scheme != "file").map_or("", |(_, rest)| rest);
        if after_scheme.split_once('@').is_some_and(|(login, _)| login.contains(':')) {
            let why = "the store's URL has a login in it; keys go in AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY\n";
            return Err(clap::Error::raw(clap::error::ErrorKind::ValueValidation, why));
        }
        str::parse::<Location>.parse_ref(command, arg, value)
    }
}

/// How long a one-off command waits for a commit, or tries a failing read, before it gives up.
pub const COMMAND_TIMEOUT: Duration = Duration::from_secs(60);
/// The most memory that a one-off command uses for records.
pub const MEMORY_BYTES: usize = 256 << 20;

impl StoreArgs {
    /// Opens the store that the flags name.
    pub async fn open(&self, access: Access) -> Result<Store> {
        self.open_on(Host::system(), access).await
    }

    pub async fn open_on(&self, host: Host, access: Access) -> Result<Store> {
        self.restrict_permissions(access)?;
        let store = self.open_at(&self.store, host, access).await?;
        store.enable_hedging();
        // A backup is about to be refused, and must not be left with a reserve.
        let is_backup = store.directory_root().is_some_and(|root| root.join(keys::BACKUP_MARKER).exists());
        if access != Access::Read && !is_backup {
            store.keep_reserve(&[keys::MANIFEST, PROBES]);
        }
        Ok(store)
    }

    /// Keeps new files in a directory store as private as the store is. A process must call this before it writes to
    /// the log.
    pub fn restrict_permissions(&self, access: Access) -> Result<()> {
        match &self.store {
            Location::Directory(root) => permissions::restrict(root, access),
            Location::S3 { .. } => Ok(()),
        }
    }

    /// Opens another location with the same credentials.
    pub async fn open_at(&self, location: &Location, host: Host, access: Access) -> Result<Store> {
        let options = OpenOptions { access, instance_credentials: self.instance_credentials };
        Ok(Store::open(location, options, host).await?)
    }

    /// Opens the store and loads its state.
    pub async fn manifest(&self, access: Access) -> Result<Manifest> {
        Ok(Manifest::open(self.open(access).await?, ManifestOptions::new(access)).await?)
    }
}

pub fn admin(manifest: &Manifest) -> Admin {
    Admin::new(manifest.clone(), TopicDefaults::default(), COMMAND_TIMEOUT)
}

/// Finds a live topic by name. The error says how to list topics, or how to restore this one.
pub fn find_topic<'a>(state: &'a State, name: &str) -> Result<&'a Topic> {
    state.topic_named(name).ok_or_else(|| {
        let is_deleted = state.last_deleted(name).is_some();
        let help = if is_deleted {
            "it was deleted, and `siltlog topic restore` brings it back"
        } else {
            "see `siltlog topic list`"
        };
        anyhow!("there is no topic {name:?}; {help}")
    })
}

pub fn find_group<'a>(state: &'a State, name: &str) -> Result<&'a Group> {
    state.group(name).ok_or_else(|| no_such_group(name))
}

pub fn no_such_group(name: &str) -> anyhow::Error {
    anyhow!("there is no group {name:?}; see `siltlog group list`")
}

/// The partition that was asked for, or all of them.
pub fn choose_partitions(topic: &Topic, requested: Option<u32>) -> Result<std::ops::Range<u32>> {
    topic.partition_range(requested).ok_or_else(|| {
        let (index, last) = (requested.unwrap_or_default(), topic.partition_count() - 1);
        anyhow!("topic {:?} has no partition {index}; its partitions are 0 to {last}", topic.name)
    })
}
