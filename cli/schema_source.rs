//! The `--registry` flag, which says where the commands that decode records find schemas.

use std::sync::{Arc, mpsc};

use anyhow::Result;
use siltlog_records::decode::{FoundSchema, SchemaCatalog, SchemaKey};
use siltlog_tables::OpenRegistry;
use tokio::sync::mpsc::unbounded_channel;

use crate::registry_client::RegistryClient;
use crate::terminal::BadUsage;

#[derive(clap::Args)]
pub struct RegistryArg {
    /// Read schemas from this registry, and not from the built-in one. The URL may hold USER:PASSWORD@
    #[arg(long, value_name = "URL", env = REGISTRY_VARIABLE, hide_env_values = true)]
    registry: Option<String>,
}

pub const REGISTRY_VARIABLE: &str = "SILTLOG_REGISTRY";

type Answer = Result<Option<FoundSchema>, String>;

impl RegistryArg {
    /// Whether the registry was given for this command, and not by a variable that is set for all.
    pub fn is_flag(&self) -> bool {
        self.registry.is_some() && self.registry != std::env::var(REGISTRY_VARIABLE).ok()
    }

    pub fn has_login(&self) -> bool {
        self.client().is_ok_and(|client| client.is_some_and(|client| client.has_login()))
    }

    /// The other registry's URL in the form that a table stores, or `None` if the flag was not given.
    pub fn url_without_login(&self) -> Result<Option<String>> {
        Ok(self.client()?.map(|client| client.url().to_owned()))
    }

    /// The other registry's schemas, or `None` if the flag was not given.
    pub fn catalog(&self) -> Result<Option<SchemaCatalog>> {
        self.client()?.map(catalog_of).transpose()
    }

    /// As [`open_registry`], with the login of this flag first.
    pub fn opener(&self) -> Arc<OpenRegistry> {
        opener_with(self.registry.iter().cloned().chain(std::env::var(REGISTRY_VARIABLE)).collect())
    }

    fn client(&self) -> Result<Option<RegistryClient>> {
        let client = self.registry.as_deref().map(RegistryClient::new).transpose();
        Ok(client.map_err(|error| BadUsage(format!("--registry: {error:#}")))?)
    }
}

/// Opens tables' registries. A table stores no login, so that comes from the variable.
pub fn open_registry() -> Arc<OpenRegistry> {
    opener_with(std::env::var(REGISTRY_VARIABLE).into_iter().collect())
}

/// A login in `known_urls` goes only to the registry that it was given for. Otherwise whoever can define a table could
/// have it sent to a server of their own.
fn opener_with(known_urls: Vec<String>) -> Arc<OpenRegistry> {
    Arc::new(move |url| {
        let open = || {
            let anonymous = RegistryClient::new(url)?;
            let mut known = known_urls.iter().filter_map(|known| RegistryClient::new(known).ok());
            let with_login = known.find(|known| known.has_login() && known.url() == anonymous.url());
            catalog_of(with_login.unwrap_or(anonymous))
        };
        open().map_err(|error| format!("{error:#}"))
    })
}

/// Decoding is not asynchronous, and blocks its thread while a schema is fetched. So the requests have a thread of their
/// own, which nothing else can be waiting on.
fn catalog_of(client: RegistryClient) -> Result<SchemaCatalog> {
    let (requests, mut received) = unbounded_channel::<(SchemaKey, mpsc::Sender<Answer>)>();
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let serve = async move {
        while let Some((key, answer)) = received.recv().await {
            let _ = answer.send(fetch(&client, key).await);
        }
    };
    std::thread::Builder::new().name("registry".into()).spawn(move || runtime.block_on(serve))?;
    Ok(SchemaCatalog::new(move |key| {
        let (sender, answer) = mpsc::channel();
        requests.send((key, sender)).expect("the thread runs until the catalog is dropped");
        answer.recv().expect("every request is answered")
    }))
}

async fn fetch(client: &RegistryClient, key: SchemaKey) -> Answer {
    let found = match key {
        SchemaKey::Id(id) => client.schema_by_id(id).await,
        SchemaKey::Guid(guid) => client.schema_by_guid(guid).await,
    };
    found.map_err(|error| format!("{error:#}"))
}
