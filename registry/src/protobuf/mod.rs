//! Protobuf schemas, given as text or as a descriptor.
//!
//! A descriptor is printed as text and then compiled like any other text. So both forms pass the same checks, and get
//! the same canonical text.

mod checks;
mod compatibility;
mod element;
mod imports;
mod names;
mod options;
mod print;
mod source;
#[cfg(test)]
mod tests;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use prost_reflect::FileDescriptor;

pub(crate) use compatibility::incompatibilities;

use crate::{Dependency, InvalidSchema, check_size};
use imports::Compiler;
use print::Order;

#[derive(Debug)]
pub struct Schema {
    file: FileDescriptor,
    canonical: String,
}

impl Schema {
    pub(crate) fn parse(text: &str, dependencies: &[Dependency]) -> Result<Self, InvalidSchema> {
        let mut compiler = Compiler::new(dependencies);
        let mut file = compiler.compile_root(text)?;
        let canonical = print::compiled(&file, Order::AsDeclared)?;
        // The canonical text is what will be stored, so it must be known to compile too.
        if canonical != text {
            check_size(&canonical)?;
            file = compiler.compile_root(&canonical)?;
        }
        Ok(Self { file, canonical })
    }

    /// The schema's own file, in a pool with everything that it imports.
    pub fn file(&self) -> FileDescriptor {
        self.file.clone()
    }

    pub(crate) fn canonical_text(&self) -> String {
        self.canonical.clone()
    }

    pub(crate) fn normalized_text(&self) -> String {
        // Sorting the fields can put groups in an order that has no text.
        print::compiled(&self.file, Order::Sorted).unwrap_or_else(|_| self.canonical_text())
    }

    pub(crate) fn serialized(&self) -> String {
        BASE64_STANDARD.encode(self.file.encode_to_vec())
    }
}

/// The full name of `name` in `scope`, which is empty for a file without a package.
fn join(scope: &str, name: &str) -> String {
    if scope.is_empty() { name.to_owned() } else { format!("{scope}.{name}") }
}

const EDITIONS_REFUSED: &str = "Protobuf editions are not supported; use syntax \"proto2\" or \"proto3\"";
