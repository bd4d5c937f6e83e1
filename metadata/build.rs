//! Generates the types of the stored format from every file in `proto/`, and acts on the options that
//! `proto/options.proto` declares.

use std::collections::BTreeSet;
use std::error::Error;
use std::path::PathBuf;
use std::{env, fs};

use prost_build::Config;
use protox::prost_reflect::prost_types::FileDescriptorProto;
use protox::prost_reflect::prost_types::field_descriptor_proto::Label;
use protox::prost_reflect::{DescriptorPool, DynamicMessage, FieldDescriptor, Kind, MessageDescriptor, Value};

/// The messages that `siltlog inspect` prints. They implement `Serialize`, and so does every message in them.
const PRINTED: [&str; 3] = ["siltlog.commit.Commit", "siltlog.checkpoint.Checkpoint", "siltlog.extents.Contents"];

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed=proto");
    let mut paths = fs::read_dir("proto")?.map(|entry| Ok(entry?.path())).collect::<std::io::Result<Vec<_>>>()?;
    paths.retain(|path| path.extension().is_some_and(|extension| extension == "proto"));
    paths.sort();
    let mut compiler = protox::Compiler::new(["proto"])?;
    // The debug form of this error is the one that has the file and the line.
    compiler.include_imports(true).include_source_info(true).open_files(paths).map_err(|error| format!("{error:?}"))?;
    let (pool, mut files) = (compiler.descriptor_pool(), compiler.file_descriptor_set());

    let mut config = Config::new();
    config.include_file("proto.rs");
    // A sorted map always encodes to the same bytes.
    config.btree_map(["."]);
    // Records are shared with the buffer that they arrived in, instead of being copied.
    config.bytes(["siltlog.submission.StoredSubmission.records"]);
    // Few extents have aborts, and a checkpoint has many extents.
    config.boxed("siltlog.extents.StoredExtent.aborts");
    // These are larger than any other fact, and would make every fact as large.
    config.boxed("siltlog.commit.StoredFact.fact.mirror_changed");
    config.boxed("siltlog.commit.StoredFact.fact.table_created");
    config.boxed("siltlog.commit.StoredFact.fact.claims_updated");
    config.boxed("siltlog.commit.StoredFact.fact.erasure_begun");
    configure_traits(&mut config, &pool);
    configure_json(&mut config, &pool);
    for file in &mut files.file {
        mark_required_fields(file, &pool);
        remove_unused_zeros(file, &pool);
    }
    config.compile_fds(files)?;
    Ok(fs::write(PathBuf::from(env::var("OUT_DIR")?).join("accessors.rs"), typed_accessors(&pool))?)
}

/// The value of one of the options in `options.proto`, if it is set.
fn option(options: &DynamicMessage, name: &str) -> Option<Value> {
    options.extensions().find(|(extension, _)| extension.name() == name).map(|(_, value)| value.clone())
}

fn flag(options: &DynamicMessage, name: &str) -> bool {
    option(options, name) == Some(Value::Bool(true))
}

fn text(options: &DynamicMessage, name: &str) -> Option<String> {
    option(options, name)?.as_str().map(str::to_owned)
}

/// The format has scalars that are left out when they are zero, which only proto3 can say, beside messages that are
/// always written, which only proto2 can say. So the files are proto3, and this gives proto2's label to the fields that
/// are marked `(required)`. Any proto3 decoder reads the result.
fn mark_required_fields(file: &mut FileDescriptorProto, pool: &DescriptorPool) {
    let descriptor = pool.get_file_by_name(file.name()).expect("the file came from this pool");
    for (message, descriptor) in file.message_type.iter_mut().zip(descriptor.messages()) {
        for field in &mut message.field {
            if descriptor.get_field_by_name(field.name()).is_some_and(|field| flag(&field.options(), "required")) {
                field.set_label(Label::Required);
            }
        }
    }
}

/// Removes the first value of each enum that is marked `(no_zero)`.
fn remove_unused_zeros(file: &mut FileDescriptorProto, pool: &DescriptorPool) {
    let descriptor = pool.get_file_by_name(file.name()).expect("the file came from this pool");
    for ((enumeration, descriptor), index) in file.enum_type.iter_mut().zip(descriptor.enums()).zip(0..) {
        if flag(&descriptor.options(), "no_zero") {
            enumeration.value.remove(0);
            // Comments are filed under the index of their value, so they must move up with the values.
            for location in file.source_code_info.iter_mut().flat_map(|info| &mut info.location) {
                if let [5, of_enum, 2, value, ..] = &mut location.path[..]
                    && *of_enum == index
                {
                    *value -= 1;
                }
            }
        }
    }
}

/// The source of a getter and a setter for each field that is marked `(typed)`.
fn typed_accessors(pool: &DescriptorPool) -> String {
    let mut source = String::new();
    for message in pool.all_messages() {
        for field in message.fields() {
            if let Some(newtype) = text(&field.options(), "typed") {
                let (owner, name) = (message.full_name().replace('.', "::"), field.name());
                source += &format!(
                    "impl {owner} {{
                        #[inline] pub fn {name}(&self) -> crate::{newtype} {{ crate::{newtype}(self.{name}) }}
                        #[inline] pub fn set_{name}(&mut self, value: crate::{newtype}) {{ self.{name} = value.0; }}
                    }}"
                );
            }
        }
    }
    source
}

fn configure_traits(config: &mut Config, pool: &DescriptorPool) {
    let has_custom_debug = |message: &MessageDescriptor| flag(&message.options(), "custom_debug");
    config.skip_debug(pool.all_messages().filter(has_custom_debug).map(|message| message.full_name().to_owned()));
    for message in pool.all_messages() {
        if let Some(traits) = text(&message.options(), "derive") {
            config.message_attribute(message.full_name(), format!("#[derive({traits})]"));
        }
    }
}

/// Derives `Serialize` for the [`PRINTED`] messages and all that they hold.
///
/// The paths that prost gets here have no leading dot. With one, a path would also match everything nested in it.
fn configure_json(config: &mut Config, pool: &DescriptorPool) {
    const DERIVE: &str = "#[derive(serde::Serialize)]";
    let mut pending = Vec::from(PRINTED.map(|name| pool.get_message_by_name(name).expect("the message exists")));
    let mut seen = BTreeSet::new();
    while let Some(message) = pending.pop() {
        if flag(&message.options(), "custom_json") || !seen.insert(message.full_name().to_owned()) {
            continue;
        }
        config.message_attribute(message.full_name(), DERIVE);
        if flag(&message.options(), "json_transparent") {
            config.message_attribute(message.full_name(), "#[serde(transparent)]");
        }
        for oneof in message.oneofs().filter(|oneof| !oneof.is_synthetic()) {
            config.enum_attribute(oneof.full_name(), format!("{DERIVE} #[serde(rename_all = \"snake_case\")]"));
            if flag(&oneof.options(), "json_inline") {
                config.field_attribute(oneof.full_name(), "#[serde(flatten)]");
            }
        }
        for field in message.fields() {
            let oneof = field.containing_oneof().filter(|oneof| !oneof.is_synthetic());
            let path = format!("{}.{}", oneof.as_ref().map_or(message.full_name(), |of| of.full_name()), field.name());
            for argument in serde_arguments(&field) {
                config.field_attribute(&path, format!("#[serde({argument})]"));
            }
            if let Kind::Message(inner) = field.kind() {
                pending.push(inner);
            }
        }
    }
    // A field holds an enum as a number, but reports also print the enums themselves.
    for enumeration in pool.all_enums() {
        config.enum_attribute(enumeration.full_name(), DERIVE);
        for value in enumeration.values() {
            if let Some(name) = text(&value.options(), "json_value") {
                let path = format!("{}.{}", enumeration.full_name(), value.name());
                config.field_attribute(path, format!("#[serde(rename = {name:?})]"));
            }
        }
    }
    config.enum_attribute("siltlog.outcome.Refusal", "#[serde(rename_all = \"snake_case\")]");
}

fn serde_arguments(field: &FieldDescriptor) -> impl Iterator<Item = String> {
    let options = field.options();
    let is_empty = match field.kind() {
        _ if field.is_list() => "Vec::is_empty",
        Kind::Bool if !field.supports_presence() => "std::ops::Not::not",
        _ => "Option::is_none",
    };
    let arguments = [
        text(&options, "json_key").map(|name| format!("rename = {name:?}")),
        text(&options, "json_with").map(|function| format!("serialize_with = \"crate::proto::{function}\"")),
        flag(&options, "json_omit_empty").then(|| format!("skip_serializing_if = {is_empty:?}")),
        flag(&options, "json_flatten").then(|| "flatten".to_owned()),
        flag(&options, "json_skip").then(|| "skip".to_owned()),
    ];
    arguments.into_iter().flatten()
}
