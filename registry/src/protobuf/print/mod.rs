//! Prints a file's descriptor as Protobuf text, without comments. The text prints as itself once it is compiled.

mod message;

use prost_reflect::{DescriptorPool, FileDescriptor, Value};

use super::element::Element;
use super::names::Symbols;
use super::options::{self, quoted};
use super::{EDITIONS_REFUSED, join};
use crate::limits::MAX_SCHEMA_BYTES;
use crate::{InvalidSchema, invalid};

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Order {
    AsDeclared,
    /// Imports, fields and reservations are sorted. Messages never are, because records name them by their position.
    Sorted,
}

pub(super) fn compiled(file: &FileDescriptor, order: Order) -> Result<String, InvalidSchema> {
    let pool = file.parent_pool();
    Printer::new(pool, Symbols::of(pool), order).file(&Element::decode_file(&file.encode_to_vec())?)
}

/// Prints a descriptor that nothing has checked yet, with the custom options that `pool` defines.
pub(super) fn descriptor(file: &Element, pool: &DescriptorPool) -> Result<String, InvalidSchema> {
    Printer::new(pool, Symbols::default(), Order::AsDeclared).file(file)
}

type Printed = Result<(), InvalidSchema>;

struct Printer<'a> {
    pool: &'a DescriptorPool,
    symbols: Symbols,
    order: Order,
    is_proto3: bool,
    text: String,
    depth: usize,
}

impl<'a> Printer<'a> {
    fn new(pool: &'a DescriptorPool, symbols: Symbols, order: Order) -> Self {
        Self { pool, symbols, order, is_proto3: false, text: String::new(), depth: 0 }
    }

    fn file(mut self, file: &Element) -> Result<String, InvalidSchema> {
        let syntax = match file.text("syntax").as_deref() {
            None | Some("" | "proto2") => "proto2",
            Some("proto3") => "proto3",
            Some("editions") => invalid!("{EDITIONS_REFUSED}"),
            Some(other) => invalid!("the syntax {other:?} is not known"),
        };
        self.is_proto3 = syntax == "proto3";
        self.line(&format!("syntax = \"{syntax}\";"))?;
        let package = file.dotted_name("package")?;
        if !package.is_empty() {
            self.line(&format!("package {package};"))?;
        }
        self.gap();
        self.imports(file)?;
        self.gap();
        self.option_statements(file, &package)?;
        self.gap();
        self.declarations(file, &package, "message_type")?;
        for service in file.children("service") {
            self.service(&service, &package)?;
        }
        self.end_gap();
        Ok(self.text)
    }

    fn imports(&mut self, file: &Element) -> Printed {
        let names = file.list("dependency", |name| name.as_str().map(str::to_owned));
        let mut imports: Vec<(String, &str)> = names.into_iter().map(|name| (name, "")).collect();
        for (list, modifier) in [("weak_dependency", "weak "), ("public_dependency", "public ")] {
            for index in file.list(list, Value::as_i32) {
                let Some(import) = imports.get_mut(index as usize) else { invalid!("there is no import {index}") };
                import.1 = modifier;
            }
        }
        self.sort(&mut imports, Clone::clone);
        imports
            .iter()
            .try_for_each(|(name, modifier)| self.line(&format!("import {modifier}{};", quoted(name.as_bytes()))))
    }

    fn enumeration(&mut self, enumeration: &Element, scope: &str) -> Printed {
        let name = enumeration.name()?;
        let scope = join(scope, &name);
        self.gap();
        self.open(&format!("enum {name}"))?;
        self.option_statements(enumeration, &scope)?;
        self.reservations(enumeration, 0, i32::MAX)?;
        for value in enumeration.children("value") {
            let options = bracketed(&self.options(&value, &scope)?);
            self.line(&format!("{} = {}{options};", value.name()?, value.number("number").unwrap_or(0)))?;
        }
        self.close()
    }

    fn service(&mut self, service: &Element, package: &str) -> Printed {
        let name = service.name()?;
        let scope = join(package, &name);
        self.gap();
        self.open(&format!("service {name}"))?;
        self.option_statements(service, &scope)?;
        for method in service.children("method") {
            let argument = |name, streaming| -> Result<String, InvalidSchema> {
                let stream = if method.is_set(streaming) { "stream " } else { "" };
                Ok(format!("({stream}{})", self.symbols.shorten(&method.dotted_name(name)?, &scope)))
            };
            let (input, output) =
                (argument("input_type", "client_streaming")?, argument("output_type", "server_streaming")?);
            let signature = format!("rpc {}{input} returns {output}", method.name()?);
            if self.options(&method, &scope)?.is_empty() {
                self.line(&format!("{signature};"))?;
            } else {
                self.open(&signature)?;
                self.option_statements(&method, &scope)?;
                self.close()?;
            }
        }
        self.close()
    }

    /// A message's ranges end one past their last number, which `past_end` says, and an enum's end at it.
    fn reservations(&mut self, element: &Element, past_end: i32, max: i32) -> Printed {
        let mut ranges = element.children("reserved_range");
        self.sort(&mut ranges, |range| range.number("start"));
        let ranges: Vec<String> = ranges.iter().map(|range| number_range(range, past_end, max)).collect();
        let mut names = element.list("reserved_name", |name| Some(quoted(name.as_str()?.as_bytes())));
        self.sort(&mut names, Clone::clone);
        let mut lists = [ranges, names].into_iter().filter(|list| !list.is_empty());
        lists.try_for_each(|list| self.line(&format!("reserved {};", list.join(", "))))
    }

    fn options(&self, element: &Element, scope: &str) -> Result<Vec<String>, InvalidSchema> {
        options::assignments(element, self.pool, &self.symbols, scope)
    }

    fn option_statements(&mut self, element: &Element, scope: &str) -> Printed {
        self.options(element, scope)?.iter().try_for_each(|option| self.line(&format!("option {option};")))
    }

    fn sort<T, K: Ord>(&self, items: &mut [T], key: impl FnMut(&T) -> K) {
        if self.order == Order::Sorted {
            items.sort_by_cached_key(key);
        }
    }

    fn line(&mut self, line: &str) -> Printed {
        self.text.extend(std::iter::repeat_n("  ", self.depth).chain([line, "\n"]));
        // A descriptor's full names are shortened only later, so there is room for them.
        if self.text.len() > 4 * MAX_SCHEMA_BYTES {
            invalid!("the schema takes more than {MAX_SCHEMA_BYTES} bytes as text");
        }
        Ok(())
    }

    fn open(&mut self, head: &str) -> Printed {
        self.line(&format!("{head} {{"))?;
        self.depth += 1;
        Ok(())
    }

    fn close(&mut self) -> Printed {
        self.end_gap();
        self.depth -= 1;
        self.line("}")
    }

    /// Leaves one empty line, except at the start of a block.
    fn gap(&mut self) {
        if !self.text.ends_with("\n\n") && !self.text.ends_with("{\n") {
            self.text.push('\n');
        }
    }

    fn end_gap(&mut self) {
        if self.text.ends_with("\n\n") {
            self.text.pop();
        }
    }
}

fn number_range(range: &Element, past_end: i32, max: i32) -> String {
    let (first, last) = (range.number("start").unwrap_or(0), range.number("end").unwrap_or(0).saturating_sub(past_end));
    match last {
        _ if last == first => first.to_string(),
        _ if last >= max => format!("{first} to max"),
        _ => format!("{first} to {last}"),
    }
}

fn bracketed(options: &[String]) -> String {
    if options.is_empty() { String::new() } else { format!(" [{}]", options.join(", ")) }
}
