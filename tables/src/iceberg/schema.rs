//! A table's columns, with the ids by which engines find them in data files.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;

use arrow_schema::{DataType, Field as ArrowField, Fields, Schema as ArrowSchema};
use parquet::arrow::PARQUET_FIELD_ID_META_KEY;
use serde::{Deserialize, Serialize};

/// The columns of a table. It is serialized as an Iceberg struct type.
#[derive(Debug, Default, Clone, PartialEq, Serialize, Deserialize)]
#[serde(tag = "type", rename = "struct")]
pub struct Schema {
    fields: Vec<Field>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
struct Field {
    id: i32,
    name: String,
    required: bool,
    #[serde(rename = "type")]
    kind: Type,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "lowercase", rename_all_fields = "kebab-case")]
enum Type {
    Struct {
        fields: Vec<Field>,
    },
    List {
        element_id: i32,
        element_required: bool,
        element: Box<Type>,
    },
    Map {
        key_id: i32,
        key: Box<Type>,
        value_id: i32,
        value_required: bool,
        value: Box<Type>,
    },
    /// Iceberg's name of the type, such as `long` or `decimal(9, 2)`.
    #[serde(untagged)]
    Primitive(String),
}

/// A primitive column that has one value in each row, so it is in no list or map.
pub(super) struct ScalarColumn<'a> {
    pub id: i32,
    /// The name of the top-level column that it is, or is part of.
    pub root: &'a str,
    pub kind: &'a str,
}

impl Schema {
    /// Returns the schema of `columns`. A column keeps its id if its name and type are as before, and a struct's fields
    /// are compared one by one. Any other column gets an id after `last_column_id`.
    pub fn evolve(&self, columns: &ArrowSchema, last_column_id: &mut i32) -> Self {
        Self { fields: evolve_fields(&self.fields, columns.fields(), last_column_id) }
    }

    /// Returns `columns` with the ids that Parquet stores. This schema must have every one of them.
    pub fn add_ids_to(&self, columns: &ArrowSchema) -> ArrowSchema {
        ArrowSchema::new_with_metadata(fields_with_ids(&self.fields, columns.fields()), columns.metadata().clone())
    }

    pub fn without(&self, names: &[&str]) -> Self {
        Self { fields: self.fields.iter().filter(|field| !names.contains(&field.name.as_str())).cloned().collect() }
    }

    /// Returns the id of a top-level column.
    pub fn id_of(&self, name: &str) -> Option<i32> {
        self.fields.iter().find(|field| field.name == name).map(|field| field.id)
    }

    /// Returns each column's name, and its type as text.
    pub fn columns(&self) -> Vec<(String, String)> {
        self.fields.iter().map(|field| (field.name.clone(), field.kind.to_string())).collect()
    }

    pub(super) fn scalar_columns(&self) -> Vec<ScalarColumn<'_>> {
        fn visit<'a>(field: &'a Field, root: &'a str, found: &mut Vec<ScalarColumn<'a>>) {
            match &field.kind {
                Type::Primitive(kind) => found.push(ScalarColumn { id: field.id, root, kind }),
                Type::Struct { fields } => fields.iter().for_each(|field| visit(field, root, found)),
                Type::List { .. } | Type::Map { .. } => {}
            }
        }
        let mut found = Vec::new();
        self.fields.iter().for_each(|field| visit(field, &field.name, &mut found));
        found
    }
}

fn by_name(fields: &[Field]) -> BTreeMap<&str, &Field> {
    fields.iter().map(|field| (field.name.as_str(), field)).collect()
}

fn next_id(last_id: &mut i32) -> i32 {
    *last_id += 1;
    *last_id
}

fn evolve_fields(earlier: &[Field], columns: &Fields, last_id: &mut i32) -> Vec<Field> {
    let earlier = by_name(earlier);
    let evolve = |column: &Arc<ArrowField>| {
        let same = earlier.get(column.name().as_str()).filter(|field| field.kind.is_alike(column.data_type()));
        Field {
            id: same.map_or_else(|| next_id(last_id), |field| field.id),
            name: column.name().clone(),
            required: !column.is_nullable(),
            kind: Type::evolve(same.map(|field| &field.kind), column.data_type(), last_id),
        }
    };
    columns.iter().map(evolve).collect()
}

fn fields_with_ids(fields: &[Field], columns: &Fields) -> Fields {
    let fields = by_name(fields);
    let add_id = |column: &Arc<ArrowField>| {
        let field = fields.get(column.name().as_str()).expect("the schema has every column of a file");
        field.kind.column_with_ids(field.id, column)
    };
    columns.iter().map(add_id).collect()
}

impl Type {
    /// Whether `other` is this type, if the fields of structs are ignored.
    fn is_alike(&self, other: &DataType) -> bool {
        match (self, other) {
            (Self::Struct { .. }, DataType::Struct(_)) => true,
            (Self::List { element, .. }, DataType::List(other)) => element.is_alike(other.data_type()),
            (Self::Map { key, value, .. }, DataType::Map(entries, _)) => {
                let [other_key, other_value] = key_and_value(entries);
                key.is_alike(other_key.data_type()) && value.is_alike(other_value.data_type())
            }
            (Self::Primitive(name), other) => primitive_name(other).as_ref() == Some(name),
            _ => false,
        }
    }

    /// Converts `kind`, taking the ids inside it from `earlier`, which is alike.
    fn evolve(earlier: Option<&Self>, kind: &DataType, last_id: &mut i32) -> Self {
        let mut inner = |earlier: Option<(i32, &Self)>, column: &ArrowField| {
            let id = earlier.map_or_else(|| next_id(last_id), |(id, _)| id);
            (id, Box::new(Self::evolve(earlier.map(|(_, kind)| kind), column.data_type(), last_id)))
        };
        match kind {
            DataType::Struct(columns) => {
                let earlier = if let Some(Self::Struct { fields }) = earlier { &fields[..] } else { &[] };
                Self::Struct { fields: evolve_fields(earlier, columns, last_id) }
            }
            DataType::List(column) => {
                let (element_id, element) = match earlier {
                    Some(Self::List { element_id, element, .. }) => inner(Some((*element_id, element)), column),
                    _ => inner(None, column),
                };
                Self::List { element_id, element_required: !column.is_nullable(), element }
            }
            DataType::Map(entries, _) => {
                let [key_column, value_column] = key_and_value(entries);
                let ((key_id, key), (value_id, value)) = match earlier {
                    Some(Self::Map { key_id, key, value_id, value, .. }) => {
                        (inner(Some((*key_id, key)), key_column), inner(Some((*value_id, value)), value_column))
                    }
                    _ => (inner(None, key_column), inner(None, value_column)),
                };
                Self::Map { key_id, key, value_id, value_required: !value_column.is_nullable(), value }
            }
            primitive => Self::Primitive(primitive_name(primitive).expect("Iceberg has every type that export writes")),
        }
    }

    /// Gives `column`, which has this type, the id `id`, and everything inside it the ids of this type.
    fn column_with_ids(&self, id: i32, column: &ArrowField) -> ArrowField {
        assert!(self.is_alike(column.data_type()), "about to give a column the id of one of another type");
        let kind = match (self, column.data_type()) {
            (Self::Struct { fields }, DataType::Struct(columns)) => DataType::Struct(fields_with_ids(fields, columns)),
            (Self::List { element_id, element, .. }, DataType::List(column)) => {
                DataType::List(element.column_with_ids(*element_id, column).into())
            }
            (Self::Map { key_id, key, value_id, value, .. }, DataType::Map(entries, is_sorted)) => {
                let [key_column, value_column] = key_and_value(entries);
                let pair =
                    vec![key.column_with_ids(*key_id, key_column), value.column_with_ids(*value_id, value_column)];
                DataType::Map(entries.as_ref().clone().with_data_type(DataType::Struct(pair.into())).into(), *is_sorted)
            }
            (_, primitive) => primitive.clone(),
        };
        let mut column = column.clone().with_data_type(kind);
        column.metadata_mut().insert(PARQUET_FIELD_ID_META_KEY.into(), id.to_string());
        column
    }
}

fn key_and_value(entries: &ArrowField) -> [&ArrowField; 2] {
    let DataType::Struct(pair) = entries.data_type() else { unreachable!("a map's entries are structs") };
    [&pair[0], &pair[1]]
}

fn primitive_name(kind: &DataType) -> Option<String> {
    let name = match kind {
        DataType::Boolean => "boolean",
        DataType::Int32 => "int",
        DataType::Int64 => "long",
        DataType::Float32 => "float",
        DataType::Float64 => "double",
        DataType::Decimal128(precision, scale) => return Some(format!("decimal({precision}, {scale})")),
        DataType::Utf8 => "string",
        DataType::Binary => "binary",
        DataType::Date32 => "date",
        DataType::Timestamp(arrow_schema::TimeUnit::Microsecond, None) => "timestamp",
        DataType::Timestamp(arrow_schema::TimeUnit::Microsecond, Some(_)) => "timestamptz",
        _ => return None,
    };
    Some(name.into())
}

impl fmt::Display for Type {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Struct { fields } => {
                let fields = Vec::from_iter(fields.iter().map(|field| format!("{}: {}", field.name, field.kind)));
                write!(out, "struct<{}>", fields.join(", "))
            }
            Self::List { element, .. } => write!(out, "list<{element}>"),
            Self::Map { key, value, .. } => write!(out, "map<{key}, {value}>"),
            Self::Primitive(name) => out.write_str(name),
        }
    }
}
