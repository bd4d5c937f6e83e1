//! `siltlog user`: adds, alters, lists and deletes users.

use std::io::{IsTerminal, Read, stdin, stdout};

use anyhow::{Context, Result, anyhow, bail, ensure};
use clap::builder::BoolishValueParser;
use siltlog_admin::{AdminError, MAX_PASSWORD_BYTES, UserEdit, UserReport, check_password, check_user_name, scram};
use siltlog_store::{Access, Host};

use crate::store::{StoreArgs, admin};
use crate::terminal::{BadUsage, count, escape_name, note, print_json, table};

#[derive(clap::Subcommand)]
pub enum Command {
    /// Add a user, with the password that is typed or comes on stdin
    #[command(after_help = "Examples:\n  siltlog user add root --admin\n  siltlog user add billing < password.txt")]
    Add {
        #[arg(value_parser = name)]
        name: String,
        /// Let the user do anything, whatever the ACLs say
        #[arg(long)]
        admin: bool,
    },
    /// Change a user's password, or whether they are an admin
    #[command(group(clap::ArgGroup::new("change").required(true).multiple(true)))]
    Alter {
        name: String,
        /// Read a new password, as `add` does. Open connections stay open
        #[arg(long, group = "change")]
        password: bool,
        #[arg(long, group = "change", value_name = "true|false", value_parser = BoolishValueParser::new())]
        admin: Option<bool>,
    },
    /// List the users
    List {
        #[arg(long)]
        json: bool,
    },
    /// Delete a user with their ACLs, and close their connections
    Delete { name: String },
}

pub async fn run(store: &StoreArgs, command: Command) -> Result<()> {
    let new_verifiers = || read_password().map(|password| scram::verifiers(&password, &Host::system()));
    match command {
        Command::Add { name, admin } => {
            let (exists, is_admin) = (Some(false), Some(admin));
            let new = UserEdit { exists, is_admin, verifiers: new_verifiers()?, dropped: Vec::new() };
            edit(store, Access::Create, &name, new).await?;
            let advice = if admin { ", an admin" } else { "; `siltlog acl add` grants permissions" };
            note(format_args!("added user {name:?}{advice}"));
            if name.trim() != name || name.contains([',', '=']) {
                note("warning: some clients cannot log in with a name that has , or = or a space at an end");
            }
        }
        Command::Alter { name, password, admin } => {
            let verifiers = if password { new_verifiers()? } else { Vec::new() };
            let change = UserEdit { exists: Some(true), is_admin: admin, verifiers, dropped: Vec::new() };
            edit(store, Access::Write, &name, change).await?;
            note(format_args!("altered user {name:?}"));
        }
        Command::List { json } => list(store, json).await?,
        Command::Delete { name } => {
            let manifest = store.manifest(Access::Write).await?;
            let acls = manifest.snapshot().access().acls_of(&name).count();
            let outcome = admin(&manifest).delete_user(&name).await;
            manifest.finish_background_writes().await;
            outcome.map_err(with_help)?;
            note(format_args!("deleted user {name:?}, and {}", count(acls, "ACL")));
        }
    }
    Ok(())
}

async fn edit(store: &StoreArgs, access: Access, name: &str, edit: UserEdit) -> Result<()> {
    let manifest = store.manifest(access).await?;
    let outcome = admin(&manifest).edit_user(name, edit).await;
    manifest.finish_background_writes().await;
    outcome.map_err(with_help)
}

async fn list(store: &StoreArgs, json: bool) -> Result<()> {
    let state = store.manifest(Access::Read).await?.snapshot();
    let reports = Vec::from_iter(state.access().users().map(|user| UserReport::new(state.access(), user)));
    if json {
        return print_json(&reports);
    }
    let rows = reports.iter().map(|user| {
        let admin = if user.admin { "yes" } else { "no" };
        format!("{}\t{admin}\t{}\t{}", escape_name(&user.name), user.acls, user.mechanisms.join(", "))
    });
    Ok(table(stdout(), ["USER\tADMIN\tACLS\tVERIFIERS".to_owned()].into_iter().chain(rows))?)
}

/// Reads a password from the terminal or from stdin. It never comes from an argument or a variable, which other
/// processes can see.
fn read_password() -> Result<Vec<u8>> {
    let mut given = Vec::new();
    if stdin().is_terminal() {
        let ask = |prompt| rpassword::prompt_password(prompt).context("cannot read the password");
        given = ask("Password: ")?.into_bytes();
        ensure!(given == ask("Again: ")?.as_bytes(), "the two passwords differ, so nothing was changed");
    } else {
        stdin().take(2 * MAX_PASSWORD_BYTES as u64).read_to_end(&mut given).context("cannot read the password")?;
    }
    let line = given.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&given);
    let line = line.strip_suffix(b"\n").map_or(line, |line| line.strip_suffix(b"\r").unwrap_or(line));
    if let Err(error) = check_password(line) {
        bail!(BadUsage(format!("{error}; type it, or give it on stdin")));
    }
    Ok(line.to_vec())
}

fn name(text: &str) -> Result<String, AdminError> {
    check_user_name(text).map(|()| text.to_owned())
}

/// Adds what the operator can do about the error.
fn with_help(error: AdminError) -> anyhow::Error {
    match error {
        AdminError::NoSuchUser(_) => anyhow!("{error}; see `siltlog user list`"),
        AdminError::UserExists(_) => anyhow!("{error}; `siltlog user alter --password` changes the password"),
        error => error.into(),
    }
}
