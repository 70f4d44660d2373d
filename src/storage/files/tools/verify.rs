//! Checking every block of a data directory, and that its files continue each other.

use std::path::Path;

use serde::Serialize;

use super::source::{NO_XLOG, is_torn};
use super::{Ending, ToolError, read_transactions, time_text};
use crate::proto::{InstanceUuid, ReplicaId, Vclock};
use crate::storage::files::{Directory, FileError, FileKind, Signature, backup_mark, manifest};

const RESTORE: &str = "put back a good copy of the file, or let the node rejoin";

/// What [`verify`] has found.
#[derive(Debug, Default, Serialize)]
pub struct Verification {
    /// Snapshots, then xlogs, each oldest first.
    pub files: Vec<VerifiedFile>,
    /// Each with its remedy.
    pub problems: Vec<String>,
    /// What is unusual, and does no harm.
    pub notes: Vec<String>,
}

/// One file of a [`Verification`].
#[derive(Debug, Serialize)]
pub struct VerifiedFile {
    /// The name has no directory in it.
    pub name: String,
    /// Those that could be read.
    pub rows: u64,
    /// The vclock at which it starts.
    pub from: String,
    /// And ends.
    pub to: String,
    /// It has no problem.
    pub is_good: bool,
}

impl Verification {
    /// Adds what was found in a directory within the one that this is about.
    pub fn add(&mut self, directory: &str, Self { files, problems, notes }: Self) {
        let file = |file: VerifiedFile| VerifiedFile {
            name: format!("{directory}/{}", file.name),
            ..file
        };
        self.files.extend(files.into_iter().map(file));
        self.problems.extend(problems.into_iter().map(|text| format!("{directory}: {text}")));
        self.notes.extend(notes.into_iter().map(|text| format!("{directory}: {text}")));
    }
}

struct Verifier {
    directory: Directory,
    owner: Option<InstanceUuid>,
    found: Verification,
}

/// The directory's node may be running.
pub fn verify(path: &Path) -> Result<Verification, ToolError> {
    let directory = Directory::inspect(path)?;
    let [snapshots, xlogs, losses] =
        [FileKind::Snapshot, FileKind::Xlog, FileKind::LossMarker].map(|kind| directory.list(kind));
    let (snapshots, mut xlogs) = (snapshots?, xlogs?);
    if snapshots.is_empty() && xlogs.is_empty() {
        return Err(ToolError::Impossible(format!(
            "{} has no snapshot and no xlog; name a data directory",
            path.display()
        )));
    }
    let mut verifier = Verifier {
        owner: directory.owner().ok().flatten(),
        directory,
        found: Verification::default(),
    };
    let is_backup = match manifest::check(&verifier.directory) {
        Ok(false) => backup_mark::count_files(&verifier.directory),
        listed => listed,
    };
    verifier.found.problems.extend(is_backup.as_ref().err().map(ToString::to_string));
    if let Some(torn) = xlogs.pop_if(|last| is_torn(&verifier.directory, *last)) {
        verifier
            .found
            .notes
            .push(format!("{torn}.xlog has no header yet, as after a crash; a start removes it"));
    }
    verifier.found.notes.extend(xlogs.is_empty().then(|| format!("{} {NO_XLOG}", path.display())));
    let newest = snapshots
        .iter()
        .filter_map(|snapshot| verifier.check(FileKind::Snapshot, *snapshot, false))
        .last();
    if snapshots.is_empty() {
        verifier.found.problems.push(FileError::NoSnapshot { path: path.to_owned() }.to_string());
    }
    // What a start needs is the log from the newest snapshot on. Replicas and `restore` may want more.
    let (mut recovered, mut logged) = (newest.map(|(start, _)| start), None::<Vclock>);
    for xlog in &xlogs {
        let Some((start, end)) = verifier.check(FileKind::Xlog, *xlog, xlogs.last() == Some(xlog))
        else {
            (recovered, logged) =
                (recovered.filter(|reached| Signature::from(reached) > *xlog), None);
            continue;
        };
        if let Some(reached) = recovered.as_ref().filter(|reached| !reached.reaches(&start)) {
            verifier
                .found
                .problems
                .push(format!("the rows from {reached} to {start} are in no file; {RESTORE}"));
        } else if let Some(reached) = logged.as_ref().filter(|reached| !reached.reaches(&start)) {
            verifier
                .found
                .notes
                .push(format!("the rows from {reached} to {start} are only in a snapshot"));
        }
        if let Some(reached) = &mut recovered {
            reached.merge(&end);
        }
        logged = Some(end);
    }
    for loss in losses? {
        let marker = verifier.directory.file(FileKind::LossMarker, loss);
        verifier.found.problems.push(format!(
            "{} says that the log once went further; see docs/alarms.md",
            marker.display()
        ));
    }
    let newest =
        snapshots.last().map(|newest| verifier.directory.meta(FileKind::Snapshot, *newest));
    let mark = newest.and_then(|meta| meta.ok()?.backup);
    if let Some((mark, reached)) = mark.as_ref().zip(recovered)
        && let Err(flaw) = mark.check_end(path, &reached)
    {
        verifier.found.problems.push(flaw.to_string());
    }
    if matches!(is_backup, Ok(true)) && verifier.found.problems.is_empty() {
        let time = mark.and_then(|mark| time_text::format(mark.time?));
        let time =
            time.map(|time| format!(", which is every row up to {time}")).unwrap_or_default();
        verifier
            .found
            .notes
            .push(format!("this is a backup, and has all that was backed up{time}"));
    }
    Ok(verifier.found)
}

impl Verifier {
    /// Gives the positions at which a good file starts and ends.
    fn check(
        &mut self,
        kind: FileKind,
        signature: Signature,
        is_last: bool,
    ) -> Option<(Vclock, Vclock)> {
        let path = self.directory.file(kind, signature);
        let (mut rows, mut start, mut end) = (0, Vclock::default(), Vclock::default());
        let mut read = || {
            let mut reader = self.directory.open(kind, signature)?;
            (start, end) = (reader.meta.vclock.clone(), reader.meta.vclock.clone());
            if let Some(expected) = self.owner.filter(|owner| *owner != reader.meta.instance) {
                return Err(FileError::ForeignFile {
                    path: path.clone(),
                    found: reader.meta.instance,
                    expected,
                }
                .into());
            }
            let ending = read_transactions(&mut reader, kind, |statements, offset| {
                for statement in statements {
                    let (origin, lsn) = (statement.row.header.origin, statement.row.header.lsn);
                    let expected = end.get(origin).next();
                    if kind == FileKind::Xlog && origin != ReplicaId::LOCAL && lsn != expected {
                        let problem = format!(
                            "{} has row {lsn} of member {origin} at byte {offset}, where {expected} is due",
                            path.display()
                        );
                        return Err(ToolError::Impossible(problem));
                    }
                    statement.dml.as_ref().map_err(|source| FileError::Row {
                        path: path.clone(),
                        offset,
                        source: source.clone(),
                    })?;
                    rows += 1;
                    (kind == FileKind::Xlog).then(|| end.set(origin, lsn));
                }
                Ok(())
            })?;
            Ok::<_, ToolError>((ending, reader.offset()))
        };
        let problem = match read() {
            // A running node has just collected it.
            Err(ToolError::File(error)) if error.is_not_found() => return None,
            Err(error) => Some(error.to_string()),
            Ok((Ending::Sealed, _)) => None,
            Ok(_) if kind == FileKind::Snapshot => Some(format!("{} has no end", path.display())),
            Ok((Ending::Cut, offset)) => {
                let cause = if is_last { "a crash, or a write in progress" } else { "a crash" };
                self.found.notes.push(format!(
                    "{} ends within the block at byte {offset}, as after {cause}",
                    path.display()
                ));
                None
            }
            Ok((Ending::Open, _)) => None,
        };
        let (name, is_good) = (path.file_name()?.to_string_lossy().into(), problem.is_none());
        self.found.problems.extend(problem.map(|problem| format!("{problem}; {RESTORE}")));
        self.found.files.push(VerifiedFile {
            name,
            rows,
            from: start.to_string(),
            to: end.to_string(),
            is_good,
        });
        is_good.then_some((start, end))
    }
}
