//! The `--registry` flag, which says where the commands that decode records find schemas.

use std::sync::mpsc;

use anyhow::Result;
use siltlog_records::decode::{FoundSchema, SchemaCatalog, SchemaKey};
use tokio::sync::mpsc::unbounded_channel;

use crate::registry_client::{RegistryClient, RemoteSchema};
use crate::terminal::BadUsage;

#[derive(clap::Args)]
pub struct RegistryArg {
    /// Read schemas from this registry, and not from the built-in one. The URL may hold USER:PASSWORD@
    #[arg(long, value_name = "URL", env = VARIABLE, hide_env_values = true)]
    registry: Option<String>,
}

const VARIABLE: &str = "SILTLOG_REGISTRY";

type Answer = Result<Option<FoundSchema>, String>;

impl RegistryArg {
    /// Whether the registry was given for this command, and not by a variable that is set for all.
    pub fn is_flag(&self) -> bool {
        self.registry.is_some() && self.registry != std::env::var(VARIABLE).ok()
    }

    /// The other registry's schemas, or `None` if the flag was not given.
    ///
    /// Decoding is not asynchronous, and blocks its thread while a schema is fetched. So the requests have a thread of
    /// their own, which nothing else can be waiting on.
    pub fn catalog(&self) -> Result<Option<SchemaCatalog>> {
        let Some(url) = &self.registry else { return Ok(None) };
        let client = RegistryClient::new(url).map_err(|error| BadUsage(format!("--registry: {error:#}")))?;
        let (requests, mut received) = unbounded_channel::<(SchemaKey, mpsc::Sender<Answer>)>();
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let serve = async move {
            while let Some((key, answer)) = received.recv().await {
                let _ = answer.send(fetch(&client, key).await);
            }
        };
        std::thread::Builder::new().name("registry".into()).spawn(move || runtime.block_on(serve))?;
        Ok(Some(SchemaCatalog::new(move |key| {
            let (sender, answer) = mpsc::channel();
            requests.send((key, sender)).expect("the thread runs until the catalog is dropped");
            answer.recv().expect("every request is answered")
        })))
    }
}

async fn fetch(client: &RegistryClient, key: SchemaKey) -> Answer {
    let found = match key {
        SchemaKey::Id(id) => client.schema_by_id(id).await,
        SchemaKey::Guid(guid) => client.schema_by_guid(guid).await,
    };
    let convert = |RemoteSchema { id, kind, text, dependencies }| FoundSchema { id, kind, text, dependencies };
    found.map(|found| found.map(convert)).map_err(|error| format!("{error:#}"))
}
