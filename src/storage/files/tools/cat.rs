//! The rows of xlogs and snapshots as JSON lines.

use std::collections::HashMap;
use std::io::{self, Write as _};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use serde_json::Value as Json;

use super::{Ending, ToolError, read_system_spaces, read_transactions};
use crate::proto::msgpack::{self, Token};
use crate::proto::{Dml, Kind, RowMeta, RowRole, SpaceId, Statement, Write};
use crate::storage::export::write_json;
use crate::storage::files::reader::FileReader;
use crate::storage::files::{Directory, FileKind};
use crate::storage::schema::system;

/// This says which rows are printed. An empty list allows all.
#[derive(Debug, Default)]
pub struct Filter {
    /// Names or ids.
    pub spaces: Vec<String>,
    /// The ids of the members that wrote them.
    pub origins: Vec<u8>,
    /// The least LSN.
    pub from: Option<u64>,
    /// The greatest.
    pub to: Option<u64>,
    /// Leave out the rows of system spaces.
    pub hides_system: bool,
}

/// A name goes with its space from the row that defines it on.
struct Printer<'a> {
    filter: &'a Filter,
    names: HashMap<SpaceId, String>,
    out: &'a mut dyn io::Write,
}

/// Returns the files that end within a block.
pub fn cat(
    paths: &[PathBuf],
    filter: &Filter,
    out: &mut dyn io::Write,
) -> Result<Vec<PathBuf>, ToolError> {
    let (mut printer, mut cut) = (Printer { filter, names: HashMap::new(), out }, Vec::new());
    // Names are a convenience, and the files beside these may be missing or damaged.
    _ = paths.first().map(|path| printer.learn_names_before(path));
    for path in paths {
        let (mut reader, kind) = FileReader::open_any(path.clone())?;
        let print = |statements: &[Statement], _| {
            Ok(statements.iter().try_for_each(|statement| printer.print(statement, kind))?)
        };
        cut.extend(
            (read_transactions(&mut reader, kind, print)? == Ending::Cut).then(|| path.clone()),
        );
    }
    printer.out.flush()?;
    let is_known = |space: &&String| {
        space.parse::<u32>().is_ok() || printer.names.values().any(|name| name == *space)
    };
    match filter.spaces.iter().find(|space| !is_known(space)) {
        Some(space) => Err(ToolError::Impossible(format!(
            "these files do not define a space {space:?}; give its id"
        ))),
        None => Ok(cut),
    }
}

impl Printer<'_> {
    /// Reads the last snapshot before an xlog, and the xlogs in between.
    fn learn_names_before(&mut self, path: &Path) -> Result<(), ToolError> {
        let (own, FileKind::Xlog) = FileReader::open_any(path.to_owned())? else { return Ok(()) };
        let directory = Directory::peek(
            path.parent().filter(|parent| parent.is_dir()).unwrap_or(".".as_ref()),
        )?;
        let (start, snapshots) = ((&own.meta.vclock).into(), directory.list(FileKind::Snapshot)?);
        let Some(&base) =
            snapshots.iter().rfind(|snapshot| **snapshot <= start).or(snapshots.first())
        else {
            return Ok(());
        };
        let xlogs =
            directory.list(FileKind::Xlog)?.into_iter().filter(|xlog| (base..start).contains(xlog));
        let mut snapshot = directory.open(FileKind::Snapshot, base)?;
        read_system_spaces(&mut snapshot, system::SPACE, |dml| self.learn_name(dml))?;
        for xlog in xlogs {
            let mut reader = directory.open(FileKind::Xlog, xlog)?;
            _ = read_transactions(&mut reader, FileKind::Xlog, |statements, _| {
                statements.iter().filter_map(Statement::write).for_each(|dml| self.learn_name(dml));
                Ok(())
            });
        }
        Ok(())
    }

    fn learn_name(&mut self, dml: &Dml) {
        if let (system::SPACE, Write::Insert { tuple } | Write::Replace { tuple }) =
            (dml.space, &dml.write)
            && let (Some(Token::Uint(id)), Some(Token::Str(name))) =
                (msgpack::item(tuple, 0), msgpack::item(tuple, 2))
        {
            self.names.insert(SpaceId(id as u32), String::from_utf8_lossy(name).into());
        }
    }

    fn wants(&self, statement: &Statement, meta: &RowMeta) -> bool {
        let (Filter { spaces, origins, from, to, hides_system }, header) =
            (self.filter, statement.row.header);
        let space = meta.original.as_ref().or(statement.write()).map(|dml| dml.space);
        let is_named = |given: &String| {
            space.is_some_and(|id| given.parse() == Ok(id.0) || self.names.get(&id) == Some(given))
        };
        (spaces.is_empty() || spaces.iter().any(is_named))
            && !(*hides_system && space.is_some_and(system::contains))
            && (origins.is_empty() || origins.contains(&header.origin.get()))
            && (from.unwrap_or(0)..=to.unwrap_or(u64::MAX)).contains(&header.lsn.0)
    }

    fn print(&mut self, statement: &Statement, file: FileKind) -> io::Result<()> {
        if let Some(dml) = statement.write() {
            self.learn_name(dml);
        }
        let meta = statement.meta.map(RowMeta::decode).unwrap_or_default();
        if !self.wants(statement, &meta) {
            return Ok(());
        }
        let (header, mut line) = (statement.row.header, Vec::new());
        write!(line, "{{\"type\": {}", name_of(header.kind))?;
        if file == FileKind::Xlog {
            write!(line, ", \"origin\": {}, \"lsn\": {}", header.origin, header.lsn)?;
            if let Some(time) =
                header.timestamp.and_then(|time| super::time_text::format(SystemTime::from(time)))
            {
                write!(line, ", \"time\": \"{time}\"")?;
            }
            if let Some(offset) = header.tsn_offset {
                // A local row's LSN is of another counter than its transaction's.
                if !header.is_local {
                    write!(line, ", \"tsn\": {}", header.lsn.0.saturating_sub(offset))?;
                }
                write!(line, ", \"commit\": {}", header.ends_transaction())?;
            }
        }
        match statement.write() {
            Some(dml) => self.describe(dml, &mut line)?,
            None if statement.row.body.is_empty() => {}
            None => put("body", statement.row.body, &mut line)?,
        }
        if meta.role == RowRole::Fixup {
            line.extend(b", \"fixup\": true");
        }
        if let Some(original) = &meta.original {
            self.put_request(", \"original\": ", original, &mut line)?;
        }
        for (number, effect) in meta.also.iter().enumerate() {
            self.put_request(if number == 0 { ", \"also\": [" } else { ", " }, effect, &mut line)?;
        }
        line.extend(if meta.also.is_empty() { &b"}\n"[..] } else { b"]}\n" });
        self.out.write_all(&line)
    }

    fn put_request(&self, before: &str, dml: &Dml, line: &mut Vec<u8>) -> io::Result<()> {
        write!(line, "{before}{{\"type\": {}", name_of(dml.kind()))?;
        self.describe(dml, line).map(|()| line.push(b'}'))
    }

    fn describe(&self, Dml { space, write }: &Dml, line: &mut Vec<u8>) -> io::Result<()> {
        write!(line, ", \"space\": {space}")?;
        self.names
            .get(space)
            .map_or(Ok(()), |name| write!(line, ", \"name\": {}", Json::from(&**name)))?;
        match write {
            // They hold password hashes, and the output gets pasted into chats.
            _ if *space == system::USER => write!(line, ", \"hidden\": true"),
            Write::Insert { tuple } | Write::Replace { tuple } => put("tuple", tuple, line),
            Write::DeleteRange { begin, end } => {
                put("begin", begin, line).and_then(|()| put("end", end, line))
            }
            Write::DeleteIf { key, field, value } => {
                write!(line, ", \"if_field\": {field}")?;
                put("equals", value, line).and_then(|()| put("key", key, line))
            }
            Write::Delete { index, key } => {
                write!(line, ", \"index\": {index}").and_then(|()| put("key", key, line))
            }
            Write::Update { index, key, operations } => {
                write!(line, ", \"index\": {index}, \"index_base\": {}", operations.index_base)?;
                put("key", key, line).and_then(|()| put("operations", &operations.list, line))
            }
            Write::Upsert { tuple, operations } => {
                write!(line, ", \"index_base\": {}", operations.index_base)?;
                put("tuple", tuple, line).and_then(|()| put("operations", &operations.list, line))
            }
        }
    }
}

fn put(name: &str, value: &[u8], line: &mut Vec<u8>) -> io::Result<()> {
    write!(line, ", \"{name}\": ").and_then(|()| write_json(value, line))
}

/// A kind that no log is known to have is given by its number.
fn name_of(kind: Kind) -> Json {
    Json::from(match kind {
        Kind::INSERT => "insert",
        Kind::REPLACE => "replace",
        Kind::UPDATE => "update",
        Kind::DELETE => "delete",
        Kind::UPSERT => "upsert",
        Kind::DELETE_RANGE => "delete_range",
        Kind::NOP => "nop",
        Kind::RAFT => "raft",
        Kind::PROMOTE => "promote",
        Kind::DEMOTE => "demote",
        Kind::SYNC_CONFIRM => "confirm",
        Kind::SYNC_ROLLBACK => "rollback",
        Kind(number) => return number.into(),
    })
}
