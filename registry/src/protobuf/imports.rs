//! Compiles a file with what it imports. An import can only be one of the schema's references or a built-in file.

use std::collections::{HashMap, HashSet};

use base64::Engine;
use base64::prelude::BASE64_STANDARD_NO_PAD;
use prost_reflect::{DescriptorPool, FileDescriptor};
use prost_types::FileDescriptorProto;
use protox::file::{FileResolver, GoogleFileResolver};

use super::element::Element;
use super::{checks, print, source};
use crate::limits::{MAX_IMPORT_DEPTH, MAX_PUBLIC_IMPORT_ROUTES};
use crate::{Dependency, InvalidSchema, invalid};

/// The files that serializers expect a registry to know, apart from `google/protobuf/*`. Each begins with a line that
/// has [`FILE_MARKER`] and its name.
const BUILTIN_FILES: [&str; 2] = [include_str!("builtin/confluent.txt"), include_str!("builtin/google_type.txt")];
const FILE_MARKER: &str = "// file: ";

pub(super) struct Compiler<'a> {
    references: HashMap<&'a str, &'a str>,
    /// Every file that has been imported so far.
    pool: DescriptorPool,
    /// The files that are waiting for their imports, outermost first.
    importing: Vec<String>,
    /// By how many routes each file reaches others through `import public`. The linker follows every route.
    public_routes: HashMap<String, usize>,
}

impl<'a> Compiler<'a> {
    pub fn new(dependencies: &'a [Dependency]) -> Self {
        let references = dependencies.iter().map(|dependency| (&*dependency.name, &*dependency.text)).collect();
        Self { references, pool: DescriptorPool::new(), importing: Vec::new(), public_routes: HashMap::new() }
    }

    /// Compiles the schema itself, into a pool of its own.
    pub fn compile_root(&mut self, text: &str) -> Result<FileDescriptor, InvalidSchema> {
        // Clients know a schema's own file by this name.
        let mut name = "default".to_owned();
        while self.references.contains_key(&*name) {
            name.push('_');
        }
        let file = self.prepare(&name, text)?;
        link(&mut self.pool.clone(), file)
    }

    /// Parses either form of a file, and adds its imports to the pool.
    fn prepare(&mut self, name: &str, text: &str) -> Result<FileDescriptorProto, InvalidSchema> {
        // Any text that declares something has a character that base64 lacks.
        let Ok(descriptor) = BASE64_STANDARD_NO_PAD.decode(text.trim().trim_end_matches('=')) else {
            return self.prepare_text(name, text);
        };
        let descriptor = Element::decode_file(&descriptor)?;
        // Custom options can be printed only once they are defined, and the file may define them itself.
        let plain = self.prepare_text(name, &print::descriptor(&descriptor, &DescriptorPool::global())?)?;
        let plain = link(&mut self.pool.clone(), plain)?;
        self.prepare_text(name, &print::descriptor(&descriptor, plain.parent_pool())?)
    }

    fn prepare_text(&mut self, name: &str, text: &str) -> Result<FileDescriptorProto, InvalidSchema> {
        let file = source::parse(name, text)?;
        checks::check(&file)?;
        self.import_all(&file)?;
        Ok(file)
    }

    fn import_all(&mut self, file: &FileDescriptorProto) -> Result<(), InvalidSchema> {
        self.importing.push(file.name().to_owned());
        let mut seen = HashSet::new();
        for name in &file.dependency {
            if !seen.insert(name) {
                invalid!("{name:?} is imported twice");
            }
            self.import(name)?;
        }
        self.importing.pop();
        let public = file.public_dependency.iter().filter_map(|&index| file.dependency.get(index as usize));
        let routes = public.map(|name| 1 + self.public_routes.get(name).unwrap_or(&0)).sum();
        if routes > MAX_PUBLIC_IMPORT_ROUTES {
            invalid!("public imports reach other files by more than {MAX_PUBLIC_IMPORT_ROUTES} routes");
        }
        self.public_routes.insert(file.name().to_owned(), routes);
        Ok(())
    }

    fn import(&mut self, name: &str) -> Result<(), InvalidSchema> {
        if self.pool.get_file_by_name(name).is_some() {
            return Ok(());
        } else if self.importing.iter().any(|importer| importer == name) {
            invalid!("{name:?} imports itself");
        } else if self.importing.len() > MAX_IMPORT_DEPTH {
            invalid!("imports nest more than {MAX_IMPORT_DEPTH} files deep");
        }
        let file = if let Some(text) = self.references.get(name).copied().or_else(|| builtin(name)) {
            self.prepare(name, text).map_err(|error| error.in_reference(name))?
        } else if let Ok(file) = GoogleFileResolver::new().open_file(name) {
            let file = FileDescriptorProto { source_code_info: None, ..file.into() };
            self.import_all(&file)?;
            file
        } else {
            invalid!("the import {name:?} is not one of the schema's references");
        };
        link(&mut self.pool, file).map(drop).map_err(|error| error.in_reference(name))
    }
}

fn link(pool: &mut DescriptorPool, file: FileDescriptorProto) -> Result<FileDescriptor, InvalidSchema> {
    let name = file.name().to_owned();
    pool.add_file_descriptor_proto(file).map_err(InvalidSchema::new)?;
    Ok(pool.get_file_by_name(&name).expect("the file has just been added"))
}

fn builtin(name: &str) -> Option<&'static str> {
    builtin_files().find(|(builtin, _)| *builtin == name).map(|(_, text)| text)
}

pub(super) fn builtin_files() -> impl Iterator<Item = (&'static str, &'static str)> {
    BUILTIN_FILES.iter().flat_map(|files| files.split(FILE_MARKER).skip(1)).filter_map(|file| file.split_once('\n'))
}
