//! `siltlog init`: prepares and checks a bucket or a directory, and prints IAM policies.

use std::io::Write;

use anyhow::{Result, anyhow, bail, ensure};
use serde_json::{Map, Value, json};
use siltlog_setup::{CheckStatus, SetupOptions, policy, prepare};
use siltlog_store::{Access, AwsSettings, Host, Location};

use crate::store::StoreArgs;
use crate::terminal::{self, BadUsage};

/// Prepare a bucket or a directory, check that it is safe for a log, and print each role's IAM policy
///
/// If it finds no danger, it blocks public access to the whole bucket, unless the bucket may serve the public, and
/// adds a rule that aborts unfinished uploads. It is safe to run again, beside running nodes too.
#[derive(clap::Args)]
#[command(after_help = "Examples:
  siltlog init --store s3://my-bucket/events --create-bucket
  siltlog init --store s3://my-bucket/events --dry-run
  siltlog init --store s3://my-bucket/events --policy reader > reader.json")]
pub struct Args {
    /// Create the bucket if there is none, in AWS_REGION
    #[arg(long, conflicts_with = "dry_run")]
    create_bucket: bool,
    /// Only report: change no setting, and create no log
    #[arg(long)]
    dry_run: bool,
    /// Accept MinIO on several drives, which can lose acknowledged records while too few of them answer
    #[arg(long)]
    allow_multi_drive_minio: bool,
    /// Print only this role's policy, with no request to the bucket
    #[arg(long, value_enum, value_name = "ROLE", conflicts_with_all = ["create_bucket", "dry_run", "allow_multi_drive_minio"])]
    policy: Option<Role>,
    /// Print the checks and the policies as JSON
    #[arg(long)]
    json: bool,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Role {
    /// For query engines: it reads the tables, and not the log
    Analyst,
    /// For a reader, and for the commands that only read
    Reader,
    /// For a writer, and for the commands that produce or change topics, groups and users
    Writer,
    /// For a compactor, for `compact`, repairs and the commands that write tables, and for a node that has this role
    /// among others
    Compactor,
    /// For this command
    Init,
}

pub async fn run(store: &StoreArgs, args: Args) -> Result<()> {
    let policy_of = policies_of(store).await?;
    if let Some(role) = args.policy {
        let Some(policy) = policy_of(role) else {
            bail!(BadUsage(format!("{} is a directory; policies are for --store s3://bucket/prefix", store.store)));
        };
        return terminal::print_json(&policy);
    }
    if args.create_bucket && matches!(store.store, Location::Directory(_)) {
        bail!(BadUsage(format!("{} is a directory; a bucket is --store s3://bucket/prefix", store.store)));
    }
    let options = SetupOptions {
        creates_bucket: args.create_bucket,
        is_dry_run: args.dry_run,
        instance_credentials: store.instance_credentials,
        allows_multi_drive_minio: args.allow_multi_drive_minio,
    };
    store.restrict_permissions(if args.dry_run { Access::Write } else { Access::Create })?;
    let findings = prepare(&store.store, options, Host::system()).await?;
    let mut policies = Map::new();
    for (name, role) in [("reader", Role::Reader), ("writer", Role::Writer), ("compactor", Role::Compactor)] {
        policies.extend(policy_of(role).map(|policy| (name.to_owned(), policy)));
    }
    let dangers = findings.iter().filter(|finding| finding.status == CheckStatus::Danger).count();
    let printed = if args.json {
        let url = store.store.to_string();
        terminal::print_json(&json!({"store": url, "ok": dangers == 0, "checks": findings, "policies": policies}))
    } else {
        // The checks come last, so that they are what stays on the screen.
        let mut out = std::io::stdout();
        let rows = findings.iter().map(|finding| {
            let detail: String = finding.detail.chars().map(|c| if c.is_control() { ' ' } else { c }).collect();
            format!("{}\t{}\t{detail}", finding.check, <&str>::from(finding.status))
        });
        let shown = policies.iter().try_for_each(|(name, policy)| writeln!(out, "Policy for a {name}:\n{policy:#}\n"));
        let rows = ["CHECK\tSTATUS\tDETAIL".to_owned()].into_iter().chain(rows);
        shown.and_then(|()| terminal::table(out, rows)).map_err(Into::into)
    };
    // A danger is reported before any error from printing, because a closed pipe would end the command with success.
    ensure!(dangers == 0, "{} has {}; fix that, and run this again", store.store, terminal::count(dangers, "danger"));
    printed
}

/// Returns a function that gives each role's policy, or `None` if the store is a directory.
async fn policies_of(store: &StoreArgs) -> Result<impl Fn(Role) -> Option<Value>> {
    let bucket_settings = match &store.store {
        Location::S3 { bucket, prefix } => {
            let settings = AwsSettings::load(store.instance_credentials, &Host::system()).await;
            Some((settings.map_err(|why| anyhow!(why))?, bucket, prefix))
        }
        _ => None,
    };
    Ok(move |role| {
        let (settings, bucket, prefix) = bucket_settings.as_ref()?;
        let role = match role {
            Role::Analyst => siltlog_setup::Role::Analyst,
            Role::Reader => siltlog_setup::Role::Reader,
            Role::Writer => siltlog_setup::Role::Writer,
            Role::Compactor => siltlog_setup::Role::Compactor,
            Role::Init => siltlog_setup::Role::Init,
        };
        Some(policy(role, &settings.region, settings.endpoint.as_deref(), bucket, prefix))
    })
}
