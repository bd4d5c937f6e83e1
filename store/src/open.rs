//! Opens a [`Store`] at a [`Location`].

use std::sync::Arc;

use object_store::local::LocalFileSystem;

use crate::directory::{Directory, DirectoryClock};
use crate::error::describe_error;
use crate::s3::{AwsSettings, S3};
use crate::{Host, Location, OpenError, Store};

/// How [`Store::open`] opens a store.
#[derive(Debug, Clone, Copy)]
pub struct OpenOptions {
    pub access: Access,
    /// Whether the instance metadata service may be asked for credentials and the region.
    pub instance_credentials: bool,
}

/// What a process means to do with a store.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Access {
    /// The process only reads.
    Read,
    /// The process changes a store that exists.
    Write,
    /// The process changes the store, and creates it if there is none.
    Create,
}

impl Store {
    /// Opens the store, and attaches its clock to `host`. It makes no request to a bucket, so a missing bucket shows
    /// only later.
    pub async fn open(location: &Location, options: OpenOptions, host: Host) -> Result<Self, OpenError> {
        let url = location.to_string();
        let unusable = |error: &(dyn std::error::Error + 'static)| OpenError::Unusable {
            url: url.clone(),
            cause: describe_error(error),
        };
        match location {
            Location::Directory(path) => {
                match std::fs::metadata(path) {
                    Ok(found) if found.is_dir() => {}
                    Ok(_) => return Err(OpenError::Unusable { url, cause: "it is not a directory".into() }),
                    Err(error) if error.kind() != std::io::ErrorKind::NotFound => return Err(unusable(&error)),
                    Err(_) if options.access == Access::Create => {
                        Directory::create(path).map_err(|error| unusable(&error))?
                    }
                    Err(_) => return Err(OpenError::NoStore(url)),
                }
                let directory = Directory::open(path).map_err(|error| unusable(&error))?;
                let files = LocalFileSystem::new_with_prefix(directory.root())
                    .map_err(|error| unusable(&error))?
                    .with_fsync(true);
                // Reading the directory's clock changes its modification time. A process that only reads neither stamps
                // nor removes anything, so it does without that clock.
                let clock = Arc::new(DirectoryClock::open(directory.root()).map_err(|error| unusable(&error))?);
                let host = if options.access == Access::Read { host } else { host.with_store_clock(clock) };
                Ok(Self::assemble(Arc::new(files), None, url, Some(directory), host))
            }
            Location::S3 { bucket, prefix } => {
                let settings = AwsSettings::load(options.instance_credentials, &host).await;
                let settings = settings.map_err(|cause| OpenError::Unusable { url: url.clone(), cause })?;
                let s3 = S3::new(settings, bucket, prefix, host.clone()).map_err(|error| unusable(&error))?;
                let host = host.with_store_clock(s3.clock());
                Ok(Self::assemble(s3.objects.clone(), Some(s3), url, None, host))
            }
        }
    }
}
