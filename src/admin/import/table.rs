//! Reading CSV and TSV. The space's field names show which line is the header, and which character separates.

use std::borrow::Cow;
use std::cmp::Reverse;

use csv::{ReaderBuilder, StringRecord};
use itertools::Itertools;

use super::columns::Columns;
use super::{Flaw, Lines};
use crate::admin::cells;

const SEPARATORS: [u8; 4] = *b",;\t|";
/// A title and notes may take up this many rows.
const MAX_ROWS_ABOVE: usize = 100;

struct Record<'a> {
    line: u64,
    /// It is as the file has it.
    text: &'a str,
    cells: StringRecord,
}

/// It leaves out the rows that have no value.
fn records(text: &str, separator: u8) -> impl Iterator<Item = Record<'_>> {
    let mut builder = ReaderBuilder::new();
    builder.has_headers(false).flexible(true).delimiter(separator);
    let (mut reader, mut lines) = (builder.from_reader(text.as_bytes()), Lines::of(text));
    let next = move || {
        let (start, mut cells) = (reader.position().byte() as usize, StringRecord::new());
        // It reads valid text from memory, and takes rows of any length, so it cannot fail.
        reader.read_record(&mut cells).ok().filter(|has_read| *has_read)?;
        let own = text[start..reader.position().byte() as usize].trim_matches(['\r', '\n']);
        Some(Record { line: lines.number_of(own), text: own, cells })
    };
    std::iter::from_fn(next).filter(|record| !cells::is_blank(&record.cells))
}

impl Record<'_> {
    /// Files that have been joined repeat their header, and their byte-order mark, which hides a quote from the parser.
    fn repeats(&self, header: &StringRecord) -> bool {
        let first = &self.cells[0];
        let first = first.strip_prefix('\u{feff}').map_or(first, |name| name.trim_matches('"'));
        [first].into_iter().chain(self.cells.iter().skip(1)).eq(header)
    }

    /// The parser lets a quote that is not closed swallow the rows after it.
    fn check_quotes(&self) -> Result<(), String> {
        let mut rest = self.text;
        for cell in &self.cells {
            let is_quoted = rest.starts_with('"');
            let written =
                if is_quoted { &format!("\"{}\"", cell.replace('"', "\"\"")) } else { cell };
            let after = rest.strip_prefix(written).ok_or(
                "a cell starts with a quote and does not end with one; close it, and double each quote inside",
            )?;
            rest = after.get(1..).unwrap_or_default();
        }
        Ok(())
    }
}

/// Takes out the spaces between a separator and an opening quote, which the parser would make a part of the cell.
fn without_padding(text: &str, separator: u8) -> String {
    let pieces = text.split('"').enumerate().map(|(count, piece)| {
        let bare = piece.trim_end_matches(' ');
        if count % 2 == 0 && bare.ends_with(char::from(separator)) { bare } else { piece }
    });
    pieces.collect::<Vec<_>>().join("\"")
}

/// Gives the separator and the row with which the most fields are named. Of equals it takes the first.
fn find_header<'a>(text: &'a str, usual: u8, columns: &Columns) -> Option<(u8, Record<'a>)> {
    let candidates = [usual].into_iter().chain(SEPARATORS).unique().flat_map(|separator| {
        records(text, separator).take(1 + MAX_ROWS_ABOVE).map(move |record| (separator, record))
    });
    let scored = candidates.map(|(separator, record)| {
        let count =
            record.cells.iter().filter_map(|name| columns.field_named(name)).unique().count();
        (count, separator, record)
    });
    let best = scored.min_by_key(|(count, _, record)| (Reverse(*count), record.line));
    best.filter(|(count, ..)| *count > 0).map(|(_, separator, record)| (separator, record))
}

/// Gives each row's line and tuple. `usual` is the separator that the file's name promises.
pub fn read(
    text: &str,
    usual: u8,
    columns: &mut Columns,
    notes: &mut Vec<String>,
) -> Result<Vec<(u64, Vec<u8>)>, Flaw> {
    if text.trim().is_empty() {
        return Ok(Vec::new());
    }
    let (separator, Record { line: top, cells: names, .. }) = find_header(text, usual, columns)
        .ok_or_else(|| {
            Flaw(
                1,
                format!(
                    "there is no header; add a line that names the fields, which are {}",
                    columns.names()
                ),
            )
        })?;
    columns.expects_point = separator == b',';
    let is_padded = |name: &str| name.starts_with(' ') || name.ends_with(' ');
    let is_padded = names.len() > 1 && names.iter().skip(1).all(is_padded);
    let text = if is_padded { without_padding(text, separator).into() } else { Cow::from(text) };

    let mut all = records(&text, separator).peekable();
    let above = all.peeking_take_while(|record| record.line < top).count();
    let header = all.next().map_or(names, |record| record.cells);
    let named = header.iter().positions(|name| !name.trim().is_empty()).collect_vec();
    let fields = columns.fields_named(&named.iter().map(|at| &header[*at]).collect_vec());
    let fields = fields.map_err(|problem| Flaw(top, problem))?;
    let used = named.iter().zip(fields).filter_map(|(at, field)| Some((*at, field?))).collect_vec();
    let body = || records(&text, separator).filter(|it| it.line > top && !it.repeats(&header));

    for Record { cells, .. } in body() {
        for (at, field) in &used {
            columns.observe(*field, cells.get(*at).unwrap_or_default());
        }
    }
    let layout = Layout { width: header.len(), named, used, is_padded };
    let row = |record: Record| match layout.tuple(&record, columns) {
        Ok(tuple) => Ok((record.line, tuple)),
        Err(problem) => Err(Flaw(record.line, problem)),
    };
    notes.extend(
        (above > 0).then(|| format!("the header is in line {top}; what is above it is left out")),
    );
    body().map(row).collect()
}

/// What the header says.
struct Layout {
    width: usize,
    /// The columns that have a name.
    named: Vec<usize>,
    /// Each column that is imported, and its field.
    used: Vec<(usize, usize)>,
    /// Its author has put spaces around the names, and so around the values.
    is_padded: bool,
}

impl Layout {
    fn tuple(&self, record: &Record, columns: &mut Columns) -> Result<Vec<u8>, String> {
        record.check_quotes()?;
        let (count, width) = (record.cells.len(), self.width);
        let mut filled = record.cells.iter().positions(|cell| !cell.trim().is_empty());
        // Some programs leave out the empty cells at the end. A lone cell is more likely a note.
        let is_needed = |(at, field): &(usize, usize)| *at >= count && !columns.may_omit(*field);
        let is_short = count == 1 && self.named.len() > 1 || self.used.iter().any(is_needed);
        match filled.find(|at| !self.named.contains(at)) {
            Some(at) if at >= width => {
                return Err(format!(
                    "it has {count} cells, and the header {width}; put quotes around a value that has the separator in it"
                ));
            }
            Some(at) if !columns.ignores_unknown() => {
                return Err(format!(
                    "column {} has a value and no name; name it, or give --ignore-unknown",
                    at + 1
                ));
            }
            _ if is_short => {
                return Err(format!(
                    "it has {count} of the header's {width} cells; complete the row, or remove it"
                ));
            }
            _ => {}
        }
        let mut values = Vec::with_capacity(self.used.len());
        for (at, field) in &self.used {
            let cell = record.cells.get(*at).unwrap_or_default();
            let cell = if self.is_padded { cell.trim_matches(' ') } else { cell };
            if !cell.is_empty() || columns.is_declared(*field) {
                values.push((*field, columns.cell(*field, cell)?));
            }
        }
        Ok(columns.tuple(values))
    }
}
