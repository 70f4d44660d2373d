//! What an operator does with a node's files from outside it. None of this changes or locks its source.

pub mod backup;
pub mod cat;
pub mod extent;
pub mod goal;
pub mod restore;
mod source;
pub mod time_text;
pub mod verify;

use std::io;
use std::path::{Path, PathBuf};

use super::numbering::{Flaw, Numbering, Span};
use super::reader::{Beyond, FileReader, Next};
use super::{Directory, FileError, FileKind};
use crate::proto::{Dml, SpaceId, Statement};

/// Why one of the file commands failed.
#[derive(Debug, thiserror::Error)]
pub enum ToolError {
    /// A file cannot be used.
    #[error("{}", .0.cause())]
    File(#[from] FileError),
    /// The lines cannot be written.
    #[error("cannot write the output: {0}")]
    Output(#[from] io::Error),
    /// The directory to be made has files already.
    #[error("{0} is not empty; name a new directory")]
    NotEmpty(PathBuf),
    /// The files do not allow what was asked for.
    #[error("{0}")]
    Impossible(String),
}

/// How a file ends that is whole up to there.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Ending {
    Sealed,
    Open,
    /// The file ends within a block, as after a crash or during a write.
    Cut,
}

/// Shows `visit` each transaction, with the offset of its block. Fails where a snapshot shows that it is not whole.
fn read_transactions(
    reader: &mut FileReader,
    kind: FileKind,
    mut visit: impl FnMut(&[Statement], u64) -> Result<(), ToolError>,
) -> Result<Ending, ToolError> {
    let (path, mut numbering) = (reader.path.clone(), Numbering::new(&reader.meta));
    loop {
        let offset = reader.offset();
        let damaged = |problem| FileError::Damaged { path: path.clone(), offset, problem };
        let flawed = |flaw: Flaw| damaged(flaw.problem());
        let (is_cut, problem) = match reader.next()? {
            Next::Block(rows) => {
                if kind == FileKind::Snapshot {
                    numbering.follow(Span::of(&rows)).map_err(flawed)?;
                }
                let statements = rows.statements();
                let mut transactions =
                    statements.split_inclusive(|statement| statement.row.header.ends_transaction());
                transactions.try_for_each(|transaction| visit(transaction, offset))?;
                continue;
            }
            Next::Sealed => {
                return Ok(numbering.finish().map(|()| Ending::Sealed).map_err(flawed)?);
            }
            Next::End => return Ok(Ending::Open),
            Next::Cut => (true, "a block's length runs past the end of the file"),
            Next::Damaged(problem) => (false, problem),
        };
        // As in recovery: it is a torn write only if nothing whole comes after it.
        return match reader.skip_bad_block()? {
            Beyond::Zeros => Ok(Ending::Cut),
            Beyond::Nothing if is_cut => Ok(Ending::Cut),
            _ => Err(damaged(problem).into()),
        };
    }
}

/// Converts an error whose remedy suits the file commands too.
fn with_remedy(error: FileError) -> ToolError {
    ToolError::Impossible(error.to_string())
}

/// Shows `visit` the tuples of a snapshot's spaces up to `last`, and reads no further.
fn read_system_spaces(
    snapshot: &mut FileReader,
    last: SpaceId,
    mut visit: impl FnMut(&Dml),
) -> Result<(), FileError> {
    while let Next::Block(rows) = snapshot.next()? {
        for dml in rows.statements().iter().filter_map(Statement::write) {
            if dml.space > last {
                return Ok(());
            }
            visit(dml);
        }
    }
    Ok(())
}

pub fn check_unused(path: &Path) -> Result<(), ToolError> {
    match path.read_dir().is_ok_and(|mut entries| entries.next().is_some()) {
        true => Err(ToolError::NotEmpty(path.to_owned())),
        false => Ok(()),
    }
}

fn create_directory(path: &Path) -> Result<Directory, ToolError> {
    check_unused(path)?;
    Ok(Directory::lock(path)?)
}
