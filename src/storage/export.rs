//! Tuples as JSON.
//!
//! What JSON has no form for is an object with one tag: `{"$dec": "1.50"}`, `{"$uuid": TEXT}`,
//! `{"$datetime": TEXT}`, `{"$bin": HEX}`, `{"$ext": [TYPE, HEX]}`, `{"$f64": "inf"}`, `{"$map": [[KEY, VALUE]]}`,
//! and `{"$raw": HEX}` for a string that is not UTF-8 or a value that is nested too deep.

use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::sync::atomic::AtomicBool;

use itertools::Itertools;

use super::files::recovery::{self, Recovered};
use super::files::{Directory, FileError};
use super::schema::system;
use super::{Database, Space};
use crate::proto::msgpack::{
    EXT_DATETIME, EXT_DECIMAL, EXT_UUID, NIL, Reader, Token, extension_text,
};

const MAX_DEPTH: usize = 100;

/// Why an export failed.
#[derive(Debug, thiserror::Error)]
pub enum ExportError {
    /// The directory cannot be recovered.
    #[error(transparent)]
    Recovery(#[from] FileError),
    /// It is most likely the wrong directory, so the advice for a start would do harm.
    #[error("{0} has no snapshot; name a backup, or the data directory of a node that has started")]
    NoSnapshot(PathBuf),
    /// A space was asked for that the directory does not have.
    #[error("there is no user space {0:?}")]
    NoSuchSpace(String),
    /// Objects and CSV do not name their space, and there are several, or none.
    #[error("this format holds one space; choose it with --space, from {0:?}")]
    NotOneSpace(Vec<String>),
    /// The lines cannot be written.
    #[error("cannot write the export: {0}")]
    Output(#[from] io::Error),
}

/// Recovers `directory` without changing it.
pub fn recover(directory: &Path, force_recovery: bool) -> Result<Database, ExportError> {
    let options = recovery::Options { force: force_recovery, ..Default::default() };
    match recovery::recover(&Directory::inspect(directory)?, options, &AtomicBool::new(false)) {
        Ok(Recovered { database, .. }) => Ok(database),
        Err(FileError::NoSnapshot { path }) => Err(ExportError::NoSnapshot(path)),
        Err(error) => Err(error.into()),
    }
}

/// Gives the committed content of each user space, in the order of their ids.
pub fn user_spaces(database: &Database) -> Vec<Space> {
    let spaces = database.spaces().filter(|space| !system::contains(space.def.id));
    let spaces = spaces.filter_map(|space| database.committed_space(&space.def.name));
    spaces.sorted_by_key(|space| space.def.id).collect()
}

/// Writes one MessagePack value.
pub fn write_json(value: &[u8], out: &mut dyn Write) -> io::Result<()> {
    write_value(value, 0, out)
}

/// The next `count` values.
fn values(mut reader: Reader<'_>, count: u64) -> impl Iterator<Item = &[u8]> + Clone {
    (0..count).map(move |_| reader.value().unwrap_or(NIL))
}

fn write_value(value: &[u8], depth: usize, out: &mut dyn Write) -> io::Result<()> {
    let mut reader = Reader::new(value);
    let raw = |out: &mut dyn Write| write!(out, "{{\"$raw\": \"{}\"}}", hex::encode(value));
    let float = |value: f64, out: &mut dyn Write| match value.is_finite() {
        true => write!(out, "{value:?}"),
        false => write!(out, "{{\"$f64\": \"{}\"}}", value.to_string().to_lowercase()),
    };
    match reader.token() {
        Ok(Token::Nil) => out.write_all(b"null"),
        Ok(Token::Bool(value)) => write!(out, "{value}"),
        Ok(Token::Uint(value)) => write!(out, "{value}"),
        Ok(Token::Int(value)) => write!(out, "{value}"),
        Ok(Token::F32(value)) => float(value.into(), out),
        Ok(Token::F64(value)) => float(value, out),
        Ok(Token::Str(bytes)) => match str::from_utf8(bytes) {
            Ok(text) => Ok(serde_json::to_writer(out, text)?),
            Err(_) => raw(out),
        },
        Ok(Token::Bin(bytes)) => write!(out, "{{\"$bin\": \"{}\"}}", hex::encode(bytes)),
        Ok(Token::Ext(kind, bytes)) => match (kind, extension_text(kind, bytes)) {
            (EXT_DECIMAL, Some(text)) => write!(out, "{{\"$dec\": \"{text}\"}}"),
            (EXT_UUID, Some(text)) => write!(out, "{{\"$uuid\": \"{text}\"}}"),
            (EXT_DATETIME, Some(text)) => write!(out, "{{\"$datetime\": \"{text}\"}}"),
            _ => write!(out, "{{\"$ext\": [{kind}, \"{}\"]}}", hex::encode(bytes)),
        },
        Ok(Token::Array(len)) if depth < MAX_DEPTH => {
            write_list(["[", "]"], values(reader, len.into()), out, |item, out| {
                write_value(item, depth + 1, out)
            })
        }
        Ok(Token::Map(len)) if depth < MAX_DEPTH => {
            let pairs = values(reader, 2 * u64::from(len)).tuples::<(_, _)>();
            let names = pairs
                .clone()
                .filter_map(|(key, _)| Reader::new(key).text().ok())
                .filter(|name| !name.starts_with('$'));
            let is_object = names.unique().count() == len as usize;
            let (brackets, [open, between, close]) = if is_object {
                (["{", "}"], ["", ": ", ""])
            } else {
                (["{\"$map\": [", "]}"], ["[", ", ", "]"])
            };
            write_list(brackets, pairs, out, |(key, value), out| {
                out.write_all(open.as_bytes())?;
                write_value(key, depth + 1, out)?;
                out.write_all(between.as_bytes())?;
                write_value(value, depth + 1, out)?;
                out.write_all(close.as_bytes())
            })
        }
        _ => raw(out),
    }
}

fn write_list<T>(
    [open, close]: [&str; 2],
    items: impl Iterator<Item = T>,
    out: &mut dyn Write,
    write_item: impl Fn(T, &mut dyn Write) -> io::Result<()>,
) -> io::Result<()> {
    out.write_all(open.as_bytes())?;
    for (position, item) in items.enumerate() {
        out.write_all(if position > 0 { b", " } else { b"" })?;
        write_item(item, out)?;
    }
    out.write_all(close.as_bytes())
}
