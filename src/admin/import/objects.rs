//! Reading JSON: objects, bare tuples and the lines of `lycosa export`, one after another or in an array.

use std::borrow::Cow;

use itertools::Itertools;
use serde::Deserialize;

use super::columns::Columns;
use super::writer::Place;
use super::{Flaw, Lines};
use crate::admin::cells::TAG_START;
use crate::admin::json::{
    Encoded, cause, encode_json, from_hex, members, split_value, with_exact_integers,
};
use crate::proto::SpaceId;
use crate::proto::msgpack::{self, Encode, Reader};
use crate::storage::FieldType;

const EXPORT_KEYS: [&str; 4] = ["space", "name", "tuple", "hex"];
/// An error quotes this many bytes around a mistake.
const EXCERPT: usize = 30;

/// The space that a row names, and its tuple; or what is wrong with it.
type Row = Result<(Option<Place>, Vec<u8>), String>;

#[derive(Deserialize)]
struct Exported {
    space: Option<SpaceId>,
    name: Option<String>,
    tuple: Option<Encoded>,
    hex: Option<String>,
}

/// A tuple has some plain value for its key.
fn is_array_of_rows(value: &str) -> bool {
    let is_row = |item: &str| item.starts_with(['[', '{']) && !item.starts_with(TAG_START);
    value.starts_with('[') && members(value).all(is_row)
}

/// Gives the only list of objects in such as `{"orders": [...], "count": 2}`, unless that may be a row itself.
fn wrapped_rows<'a>(value: &'a str, columns: Option<&Columns>) -> Option<&'a str> {
    let columns = columns.filter(|_| value.starts_with('{'))?;
    let (names, values) = entries(value);
    let is_list = |it: &&str| {
        is_array_of_rows(it) && members(it).next().is_some_and(|row| row.starts_with('{'))
    };
    let is_row = names.iter().any(|name| name == "tuple" || columns.field_named(name).is_some());
    values.into_iter().filter(is_list).exactly_one().ok().filter(|_| !is_row)
}

/// Gives the array of rows that a JSON text is, or holds.
fn array_of_rows<'a>(value: &'a str, columns: Option<&Columns>) -> Option<&'a str> {
    if is_array_of_rows(value) { Some(value) } else { wrapped_rows(value, columns) }
}

/// Whether a file that starts with this line is one JSON text, and not a row on each line.
pub fn starts_document(line: &str, columns: Option<&Columns>) -> bool {
    split_value(line)
        .map_or_else(|error| error.is_eof(), |(value, _)| array_of_rows(value, columns).is_some())
}

/// Gives each value of `text` with its line, counted from 1.
fn values(text: &str) -> Result<Vec<(u64, &str)>, Flaw> {
    let (mut values, mut lines, mut rest) = (Vec::new(), Lines::of(text), text.trim());
    while !rest.is_empty() {
        let line = lines.number_of(rest);
        let (value, after) = split_value(rest).map_err(|error| {
            let bad = rest.split('\n').nth(error.line().saturating_sub(1)).unwrap_or_default();
            let start = bad.floor_char_boundary(error.column().saturating_sub(EXCERPT / 2));
            let near = bad[start..bad.floor_char_boundary(start + EXCERPT)].trim();
            let or = if rest.starts_with(['[', '{']) {
                ""
            } else {
                ", or for a table give --format csv"
            };
            let problem =
                format!("it is not JSON: {} near {near:?}; correct it{or}", cause(&error));
            Flaw(line + error.line().max(1) as u64 - 1, problem)
        })?;
        values.push((line, value));
        rest = after.trim_start();
    }
    Ok(values)
}

/// This is like [`values`], but gives the items of a lone array of rows.
pub fn rows<'a>(text: &'a str, columns: Option<&Columns>) -> Result<Vec<(u64, &'a str)>, Flaw> {
    let (values, mut lines) = (values(text)?, Lines::of(text));
    let lone = values.iter().exactly_one().ok();
    Ok(match lone.and_then(|(_, value)| array_of_rows(value, columns)) {
        Some(array) => members(array).map(|row| (lines.number_of(row), row)).collect(),
        None => values,
    })
}

fn string(json: &str) -> Option<Cow<'_, str>> {
    let borrowed = serde_json::from_str::<&str>(json).map(Cow::from);
    borrowed.or_else(|_| serde_json::from_str::<String>(json).map(Cow::from)).ok()
}

fn entries(object: &str) -> (Vec<Cow<'_, str>>, Vec<&str>) {
    let entries = members(object).tuples();
    entries.map(|(name, value)| (string(name).unwrap_or(name.into()), value)).unzip()
}

pub fn observe(row: &str, columns: &mut Columns) {
    let (names, values) = if row.starts_with('{') { entries(row) } else { return };
    for (name, value) in names.iter().zip(values) {
        if let Some((field, text)) = columns.field_named(name).zip(string(value)) {
            columns.observe(field, &text);
        }
    }
}

/// Reads one of JSON lines.
pub fn line(text: &str, mut columns: Option<&mut Columns>) -> Vec<Row> {
    // Converting these checks them too, so the lines of a large export are parsed once.
    if text.starts_with(if columns.is_some() { '[' } else { '{' })
        && let row @ Ok(_) = tuple(text, columns.as_deref_mut())
    {
        return vec![row];
    }
    match values(text) {
        Ok(rows) => rows.into_iter().map(|(_, row)| tuple(row, columns.as_deref_mut())).collect(),
        Err(Flaw(_, problem)) => vec![Err(problem)],
    }
}

/// `columns` are those of the space that all rows go into. Without them, the row must name its own.
pub fn tuple(row: &str, columns: Option<&mut Columns>) -> Row {
    let tuple = match (row.as_bytes()[0], columns) {
        (b'{', None) => return exported(row),
        (b'[', None) => return Err("it names no space; give --space".into()),
        (b'[', Some(columns)) => bare(row, columns)?,
        (b'{', Some(columns)) => {
            let (names, values) = entries(row);
            let is_own = |name: &Cow<str>| EXPORT_KEYS.contains(&&**name);
            let has = |key: &str| names.iter().any(|name| name == key);
            let is_exported = has("tuple") && columns.field_named("tuple").is_none()
                || (has("tuple") || has("hex")) && names.iter().all(is_own);
            if is_exported && names.iter().any(|name| columns.field_named(name).is_none()) {
                return exported(row).map(|(_, tuple)| (None, tuple));
            }
            let fields = columns.fields_named(&names)?.into_iter().zip(values);
            let values = fields
                .filter_map(|(field, value)| Some((field?, value)))
                .map(|(field, value)| Ok((field, columns.json(field, value)?)))
                .collect::<Result<Vec<_>, String>>()?;
            // With --ignore-unknown, any object at all would be a row of nulls.
            if values.is_empty() && !names.is_empty() {
                let known = columns.names();
                return Err(format!(
                    "it has none of the fields, which are {known}; rename its keys"
                ));
            }
            columns.tuple(values)
        }
        _ => {
            return Err(
                "a row must be an object or an array; for a table, give --format csv".into()
            );
        }
    };
    Ok((None, tuple))
}

/// A tuple's values stay as they are, except in the fields of a type that JSON lacks.
fn bare(row: &str, columns: &mut Columns) -> Result<Vec<u8>, String> {
    let tuple = encode_json(row).map_err(|error| cause(&error))?;
    let is_plain = |columns: &Columns, (field, value): (usize, &[u8])| {
        let kind = columns.kind(field).unsized_form();
        matches!(kind, FieldType::Decimal | FieldType::Uuid | FieldType::Datetime)
            && Reader::new(value).token().is_ok_and(|token| !kind.accepts(&token))
    };
    if !msgpack::items(&tuple).enumerate().any(|item| is_plain(columns, item)) {
        return Ok(tuple);
    }
    let mut typed = Vec::new();
    typed.array(msgpack::items(&tuple).count());
    for (item @ (field, value), json) in msgpack::items(&tuple).enumerate().zip(members(row)) {
        match is_plain(columns, item) {
            true => typed.raw(&columns.json(field, json)?),
            false => typed.raw(value),
        };
    }
    Ok(typed)
}

fn exported(row: &str) -> Row {
    let Exported { space, name, tuple, hex } = serde_json::from_str(&with_exact_integers(row))
        .map_err(|error| {
            format!("{}; unless it is a line of `lycosa export`, give --space", cause(&error))
        })?;
    let tuple = tuple.map(|tuple| tuple.0).or_else(|| from_hex(&hex?));
    let tuple = tuple.filter(|tuple| Reader::new(tuple).array().is_ok()).ok_or(
        "it has no \"tuple\" that is an array, nor its \"hex\"; for objects with the fields of a space, give --space",
    )?;
    // The name comes first, since a space that has been made anew has another id.
    Ok((name.map(Place::Name).or(space.map(Place::Id)), tuple))
}
