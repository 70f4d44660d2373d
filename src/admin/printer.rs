//! Printing the tuples of a space, in each form that `lycosa import` reads back.

use std::io::{self, Write};

use itertools::Itertools;

use super::cells::{self, TAG_START};
use super::json::encode_json;
use super::show;
use crate::proto::msgpack::{self, EXT_DATETIME, EXT_DECIMAL, EXT_UUID, NIL, Reader, Token};
use crate::storage::FieldType;
use crate::storage::export::write_json;
use crate::storage::schema::SpaceDef;

/// How tuples are printed.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum OutputFormat {
    /// Each line has an array, and names its space.
    Tuples,
    /// Each line has the MessagePack in hex, and its space's id.
    Raw,
    /// Each line is an object with the fields' names.
    Objects,
    /// A table with a header.
    Csv,
}

impl OutputFormat {
    /// CSV must be given all the tuples at once.
    pub(super) fn print(
        self,
        space: &SpaceDef,
        tuples: &[impl AsRef<[u8]>],
        out: &mut impl Write,
    ) -> io::Result<()> {
        let (id, name) = (space.id, serde_json::Value::from(&*space.name).to_string());
        let mut each = tuples.iter().map(AsRef::as_ref);
        match self {
            Self::Tuples => each.try_for_each(|tuple| {
                write!(out, "{{\"space\": {id}, \"name\": {name}, \"tuple\": ")?;
                write_json(tuple, out)?;
                out.write_all(b"}\n")
            }),
            Self::Raw => each.try_for_each(|tuple| {
                writeln!(out, "{{\"space\": {id}, \"hex\": \"{}\"}}", hex::encode(tuple))
            }),
            Self::Objects => each.try_for_each(|tuple| print_object(space, tuple, out)),
            Self::Csv => print_table(space, each, out),
        }
    }
}

fn kind_of(space: &SpaceDef, field: usize) -> FieldType {
    space.fields.get(field).map_or(FieldType::Any, |field| field.kind.unsized_form())
}

/// A decimal, a UUID or a datetime needs no tag in a field of its own type.
fn plain_text(kind: FieldType, value: &[u8]) -> Option<String> {
    let Ok(Token::Ext(extension, payload)) = Reader::new(value).token() else { return None };
    let is_own = matches!(
        (kind, extension),
        (FieldType::Decimal, EXT_DECIMAL)
            | (FieldType::Uuid, EXT_UUID)
            | (FieldType::Datetime, EXT_DATETIME)
    );
    is_own.then(|| msgpack::extension_text(extension, payload))?
}

fn print_object(space: &SpaceDef, tuple: &[u8], out: &mut impl Write) -> io::Result<()> {
    out.write_all(b"{")?;
    for (field, value) in msgpack::items(tuple).enumerate() {
        out.write_all(if field > 0 { b", " } else { b"" })?;
        serde_json::to_writer(&mut *out, &cells::name_of(space, field))?;
        match plain_text(kind_of(space, field), value) {
            Some(text) => write!(out, ": \"{text}\"")?,
            None => out.write_all(b": ").and_then(|()| write_json(value, out))?,
        }
    }
    out.write_all(b"}\n")
}

fn cell(space: &SpaceDef, field: usize, value: &[u8]) -> String {
    let (kind, mut reader) = (kind_of(space, field), Reader::new(value));
    let is_optional = space.fields.get(field).map(|field| field.is_nullable);
    let is_string = kind == FieldType::String;
    match (reader.peek(), reader.text()) {
        _ if value == NIL && is_optional == Some(true) => String::new(),
        (_, Ok("")) if is_string && is_optional == Some(false) => String::new(),
        // Where the type is open, text that reads as JSON is written as a JSON string.
        (_, Ok(text)) if is_string || !text.is_empty() && encode_json(text).is_err() => {
            cells::guarded(text)
        }
        (Ok(Token::Bin(bytes)), _) if kind == FieldType::Varbinary => {
            format!("0x{}", hex::encode(bytes))
        }
        (Ok(Token::Int(_) | Token::F32(_) | Token::F64(_)), _) => show(value),
        _ => plain_text(kind, value).unwrap_or_else(|| {
            let json = show(value);
            // Within the strings of a tagged value, an escape keeps a separator from the spreadsheet.
            if json.starts_with(TAG_START) {
                json.replace(';', "\\u003b")
            } else {
                cells::guarded(&json)
            }
        }),
    }
}

fn print_table<'a>(
    space: &SpaceDef,
    tuples: impl Iterator<Item = &'a [u8]> + Clone,
    out: &mut impl Write,
) -> io::Result<()> {
    let lengths = tuples.clone().filter_map(|tuple| Reader::new(tuple).array().ok());
    let width = space.fields.len().max(lengths.max().unwrap_or(0) as usize).max(1);
    let header =
        (0..width).map(|field| cells::guarded(&cells::name_of(space, field))).collect_vec();
    let mut writer = csv::Writer::from_writer(out);
    let mut write = |row: &[String]| {
        // The library's own conversion would hide that the reader has gone.
        writer.write_record(row).map_err(|error| match error.into_kind() {
            csv::ErrorKind::Io(error) => error,
            other => io::Error::other(format!("{other:?}")),
        })
    };
    write(&header)?;
    for tuple in tuples {
        let values = msgpack::items(tuple).enumerate();
        let mut row = values.map(|(field, value)| cell(space, field, value)).collect_vec();
        row.resize(width, String::new());
        // The import would take these for no row at all.
        if row == header || cells::is_blank(&row) {
            let (field, value) =
                msgpack::items(tuple).find_position(|it| *it != NIL).unwrap_or((0, NIL));
            row[field] = format!("{{\"$raw\": \"{}\"}}", hex::encode(value));
        }
        write(&row)?;
    }
    writer.flush()
}
