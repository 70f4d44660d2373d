//! What a recovery leaves in the directory about rows that it could not find.

use std::path::PathBuf;

use itertools::Itertools;
use tracing::{error, warn};

use super::Recovery;
use crate::proto::{Hole, InstanceUuid, Stamps, Vclock};
use crate::storage::Visibility;
use crate::storage::files::directory::create_atomically;
use crate::storage::files::divergences::{Cause, Divergence, Divergences};
use crate::storage::files::meta::Meta;
use crate::storage::files::reader::Next;
use crate::storage::files::{Directory, FileError, FileKind, Signature, snapshot};

const REPORT: &str = "dropped.txt";

/// Proof that the log once went further than it does now.
#[derive(Debug, Clone)]
pub struct Loss {
    pub reached: Vclock,
    /// Deleting this file accepts the loss.
    pub marker: PathBuf,
}

/// Records that the log of `instance` once reached `end`.
pub(super) fn mark_loss(
    directory: &Directory,
    instance: InstanceUuid,
    end: Vclock,
) -> Result<(), FileError> {
    let marker = directory.file(FileKind::LossMarker, Signature::from(&end));
    let header = Meta::new(instance, end, Stamps::default()).encode(FileKind::LossMarker);
    create_atomically(&mut *directory.disk(), &marker, |disk, file| {
        disk.write_all(file, &header, 0)
    })
    .map(drop)
}

impl Recovery<'_> {
    /// `xlogs` come after a gap, and reach `end`. The marker is first, so that a crash in between
    /// cannot hide how far the log went.
    pub(super) fn set_aside(&self, xlogs: &[Signature], end: Vclock) -> Result<(), FileError> {
        mark_loss(self.directory, self.instance, end)?;
        for xlog in xlogs.iter().rev() {
            let mut reader = self.directory.open(FileKind::Xlog, *xlog)?;
            match reader.next()? {
                Next::Block(_) => self.directory.shelve(&reader.path, "aside")?,
                _ => self.directory.remove(FileKind::Xlog, *xlog)?,
            }
        }
        Ok(())
    }

    /// Only this node's own rows can be waited for; markers that it has passed are removed.
    pub(super) fn outstanding_loss(&self) -> Result<Option<Loss>, FileError> {
        let own = self.database.own_id(Visibility::Latest);
        let mut loss = None;
        for marker in self.directory.list(FileKind::LossMarker)? {
            let reached = self.directory.vclock_of(FileKind::LossMarker, marker)?;
            if own.is_some_and(|own| reached.get(own) > self.vclock().get(own)) {
                loss = Some(Loss {
                    reached,
                    marker: self.directory.file(FileKind::LossMarker, marker),
                });
            } else {
                self.directory.remove(FileKind::LossMarker, marker)?;
            }
        }
        Ok(loss)
    }

    /// Says what was dropped, remembers that the peers differ by it, and writes a snapshot, so that the
    /// next start needs no force.
    pub(super) fn record_salvage(&mut self) -> Result<(), FileError> {
        let (directory, findings) = (self.directory, &self.findings);
        if findings.dropped.is_empty() || !directory.is_locked() {
            return Ok(());
        }
        let mut divergences = Divergences::load(directory)?;
        let peers = self.database.membership(Visibility::Latest).others(self.instance);
        for (peer, fork) in peers.into_iter().cartesian_product(&findings.forks) {
            divergences.add(Divergence { peer, cause: Cause::Dropped, fork: *fork });
        }
        findings.forks.iter().for_each(|first| {
            divergences.holes.add(Hole { made_by: self.instance, first: *first })
        });
        divergences.store(directory)?;
        let earlier = directory.load_text(REPORT)?.unwrap_or_default();
        directory
            .store_text(REPORT, Some(&format!("{earlier}{}\n", findings.dropped.join("\n"))))?;
        warn!(
            "force_recovery has dropped data; {} lists it",
            directory.path().join(REPORT).display()
        );

        // A snapshot cannot leave them open, and their CONFIRM may be among what was dropped.
        if let count @ 1.. = self.database.accept_unconfirmed() {
            warn!(
                "{count} synchronous transactions have no verdict in the log; force_recovery lets them stand"
            );
        }
        let view = self.database.view();
        let salvaged =
            self.is_snapshot_salvaged.then(|| directory.file(FileKind::Snapshot, self.snapshot));
        if let Some(path) = &salvaged {
            // A rename would leave no snapshot for a moment, so this is a copy.
            directory.copy(path, &directory.unused_name(path, "corrupted"))?;
        }
        match snapshot::write(directory, self.instance, &view, self.cancel) {
            Ok(written) if salvaged.is_some_and(|path| path != written) => {
                directory.remove(FileKind::Snapshot, self.snapshot)?
            }
            Ok(_) => {}
            Err(failure) => {
                error!("{failure}; until a checkpoint succeeds, each start needs force_recovery")
            }
        }
        Ok(())
    }
}
