//! `lycosa import`: from the files that people have, and those of `lycosa export`, to tuples.
//!
//! JSON lines are written as they come. Any other file is converted as a whole first, since a later value may show how
//! an earlier one is meant.

mod columns;
mod dates;
mod given;
mod numbers;
mod objects;
mod table;
mod writer;

use std::borrow::Cow;
use std::io::{BufRead, BufReader, Read};
use std::path::Path;

use encoding_rs::{Encoding, UTF_8};

use super::{Session, invalid};
use crate::storage::progress::{Progress, Unit};
use crate::typed::{Error, Result};
use columns::Columns;
use writer::{Place, Writer};

pub use dates::{DateOrder, Zone};
pub use given::Given;
pub use numbers::DecimalMark;

/// This limits a line of JSON lines, and any other file.
const MAX_SIZE: u64 = 1 << 30;
/// This much of a file of JSON lines is searched for values that show how the ambiguous ones are meant.
const LOOK_AHEAD: u64 = 1 << 20;
/// This is as much as a pipe holds.
const BUFFER_SIZE: usize = 1 << 16;

/// What kind of file is imported.
#[derive(Debug, Default, Clone, Copy, PartialEq, Eq)]
pub enum InputFormat {
    /// An array of rows, or one row after another.
    #[default]
    Json,
    /// A table with a header.
    Csv,
    /// The same, with tabs.
    Tsv,
}

impl InputFormat {
    /// Each is a file's extension too. The last two are the names that `lycosa export` has for its lines.
    pub const NAMES: [(&str, Self); 8] = [
        ("csv", Self::Csv),
        ("tsv", Self::Tsv),
        ("tab", Self::Tsv),
        ("json", Self::Json),
        ("jsonl", Self::Json),
        ("ndjson", Self::Json),
        ("objects", Self::Json),
        ("tuples", Self::Json),
    ];

    /// Goes by the extension.
    pub fn of_file(path: &Path) -> Option<Self> {
        let extension = path.extension()?;
        Self::NAMES
            .into_iter()
            .find(|(name, _)| extension.eq_ignore_ascii_case(name))
            .map(|it| it.1)
    }
}

/// How a file is imported.
#[derive(Debug, Default)]
pub struct Import {
    /// Every tuple goes into this space. Only the lines of `lycosa export` do without it.
    pub space: Option<String>,
    /// If this is false, a key that is taken is an error.
    pub replaces: bool,
    /// What the file is.
    pub format: InputFormat,
    /// A byte-order mark overrides this. It is UTF-8 if there is neither.
    pub encoding: Option<&'static Encoding>,
    /// A column or a key that names no field is left out, even if it could be a misspelling.
    pub ignores_unknown: bool,
    /// Without this, the values must show it.
    pub decimal_mark: Option<DecimalMark>,
    /// Without this, the values must show it.
    pub date_order: Option<DateOrder>,
    /// Without this, it is UTC.
    pub zone: Option<Zone>,
}

/// What an import reports.
#[derive(Debug)]
pub struct Imported {
    /// How many have been written.
    pub tuples: u64,
    /// What has been assumed or left out.
    pub notes: Vec<String>,
}

/// A line's number, the space that it names, and its tuple.
type Converted = (u64, Option<Place>, Vec<u8>);

/// A line's number, and what is wrong there.
struct Flaw(u64, String);

impl From<Flaw> for Error {
    fn from(Flaw(line, problem): Flaw) -> Self {
        invalid(format!("line {line}, with 0 tuples imported: {problem}"))
    }
}

/// Tells the lines on which parts of a text start. They must be asked for in order.
struct Lines<'a> {
    rest: &'a str,
    number: u64,
}

impl<'a> Lines<'a> {
    fn of(text: &'a str) -> Self {
        Self { rest: text, number: 1 }
    }

    fn number_of(&mut self, part: &'a str) -> u64 {
        let passed;
        (passed, self.rest) = self.rest.split_at(part.as_ptr().addr() - self.rest.as_ptr().addr());
        let ends = passed.matches(['\r', '\n']).count() - passed.matches("\r\n").count();
        self.number += ends as u64;
        self.number
    }
}

/// Appends the next line, or all that is left, to `bytes`. Gives its length.
fn read(input: &mut impl BufRead, is_one_line: bool, bytes: &mut Vec<u8>) -> Result<usize, String> {
    let mut input = input.take(MAX_SIZE.saturating_sub(bytes.len() as u64));
    let len = if is_one_line { input.read_until(b'\n', bytes) } else { input.read_to_end(bytes) };
    match len {
        Ok(_) if input.limit() == 0 => Err("it is over 1 GiB; split it, or use JSON lines".into()),
        len => len.map_err(|error| format!("cannot read it: {error}")),
    }
}

impl Import {
    fn decode<'a>(&self, bytes: &'a [u8]) -> Result<Cow<'a, str>, Flaw> {
        let (text, encoding, has_errors) = self.encoding.unwrap_or(UTF_8).decode(bytes);
        if !has_errors {
            return Ok(text);
        }
        let bad = &text[text.find(char::REPLACEMENT_CHARACTER).unwrap_or_default()..];
        Err(Flaw(
            Lines::of(&text).number_of(bad),
            format!(
                "it is not text in {}; save it as CSV or JSON in UTF-8, or give its encoding, as in --encoding windows-1252",
                encoding.name()
            ),
        ))
    }

    fn place(&self, own: Option<Place>) -> Result<Place, String> {
        let given = self.space.clone().map(Place::Name);
        given.or(own).ok_or_else(|| "it names no space; give --space".into())
    }

    /// Converts a whole file. `notes` gets what the user should know.
    fn convert(
        &self,
        bytes: &[u8],
        mut columns: Option<&mut Columns>,
        notes: &mut Vec<String>,
    ) -> Result<Vec<Converted>, Flaw> {
        let text = self.decode(bytes)?;
        // A file that has been saved twice may have a second byte-order mark.
        let text = text.trim_start_matches('\u{feff}');
        if let Some(columns) = columns.as_mut().filter(|_| self.format != InputFormat::Json) {
            let separator = if self.format == InputFormat::Tsv { b'\t' } else { b',' };
            let rows = table::read(text, separator, columns, notes)?;
            return Ok(rows.into_iter().map(|(line, tuple)| (line, None, tuple)).collect());
        }
        let rows = objects::rows(text, columns.as_deref())?;
        if let Some(columns) = &mut columns {
            rows.iter().for_each(|(_, row)| objects::observe(row, columns));
        }
        let convert = |(line, row)| match objects::tuple(row, columns.as_deref_mut()) {
            Ok((place, tuple)) => Ok((line, place, tuple)),
            Err(problem) => Err(Flaw(line, problem)),
        };
        rows.into_iter().map(convert).collect()
    }
}

impl Session {
    /// Stops at the first line that fails. None after it is written, except through a router.
    /// `size` is that of the input.
    pub async fn import(
        &mut self,
        mut input: impl BufRead,
        options: &Import,
        size: Option<u64>,
    ) -> Result<Imported> {
        let space = match &options.space {
            Some(name) => Some(self.definition(name).await?),
            None if options.format == InputFormat::Json => None,
            None => return Err(invalid("a table names no space; give --space")),
        };
        let mut columns = space.as_ref().map(|space| Columns::new(space, options));
        let (mut writer, mut notes) = (Writer::new(self, options.replaces).await?, Vec::new());

        let mut start = Vec::new();
        let unreadable = |problem| Flaw(1, problem);
        while start.trim_ascii().is_empty()
            && read(&mut input, true, &mut start).map_err(unreadable)? > 0
        {}
        let is_lines = options.format == InputFormat::Json
            && options.encoding.is_none()
            && str::from_utf8(&start).is_ok_and(|line| {
                !objects::starts_document(line.trim_start_matches('\u{feff}'), columns.as_ref())
            });
        if is_lines {
            // A pipe is not read ahead, since its writer may be slow.
            if let Some(columns) = columns.as_mut().filter(|_| size.is_some()) {
                let ahead = input.by_ref().take(LOOK_AHEAD).read_to_end(&mut start);
                ahead.map_err(|error| invalid(format!("cannot read it: {error}")))?;
                for line in String::from_utf8_lossy(&start).lines() {
                    objects::observe(line.trim_start_matches('\u{feff}').trim(), columns);
                }
            }
            let input = BufReader::with_capacity(BUFFER_SIZE, start.as_slice().chain(input));
            import_lines(input, size, options, columns.as_mut(), &mut writer).await?;
        } else {
            read(&mut input, false, &mut start).map_err(unreadable)?;
            let rows = options.convert(&start, columns.as_mut(), &mut notes)?;
            drop(start);
            let mut progress = Progress::new("importing", Unit::Rows, Some(rows.len() as u64));
            for (line, place, tuple) in rows {
                let row = options.place(place).map(|place| (place, tuple));
                if writer.push(line, row).await? {
                    progress.reach(writer.count());
                }
            }
        }
        writer.send().await?;
        notes.extend(columns.iter().flat_map(Columns::notes));
        Ok(Imported { tuples: writer.count(), notes })
    }
}

async fn import_lines(
    mut input: BufReader<impl Read>,
    size: Option<u64>,
    options: &Import,
    mut columns: Option<&mut Columns<'_>>,
    writer: &mut Writer<'_>,
) -> Result<()> {
    let unit = if size.is_some() { Unit::Bytes } else { Unit::Rows };
    let (mut progress, mut bytes, mut done) = (Progress::new("importing", unit, size), vec![], 0);
    for line in 1.. {
        bytes.clear();
        let text = match read(&mut input, true, &mut bytes) {
            Ok(0) => break,
            Ok(_) => options.decode(&bytes),
            Err(problem) => Err(Flaw(line, problem)),
        };
        done += bytes.len() as u64;
        let rows = match text {
            Ok(text) => objects::line(text.trim_start_matches('\u{feff}'), columns.as_deref_mut()),
            Err(Flaw(_, problem)) => vec![Err(problem)],
        };
        for row in rows {
            let row = row.and_then(|(place, tuple)| Ok((options.place(place)?, tuple)));
            if writer.push(line, row).await? {
                progress.reach(size.map_or(writer.count(), |_| done));
            }
        }
        // The next line of a pipe may be long in coming.
        if size.is_none() && input.buffer().is_empty() {
            writer.send().await?;
        }
    }
    Ok(())
}
