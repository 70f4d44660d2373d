//! Reading a running node's own snapshots and xlogs piece by piece, for a backup over a socket.

use std::collections::VecDeque;

use super::reader::FileReader;
use super::{Directory, FileError, FileKind, Signature, WalPosition};
use crate::proto::SyncId;
use crate::proto::files::FileChunk;

const CHUNK_SIZE: u64 = 1 << 20;

pub struct Transfer {
    /// The xlogs may be many, so each is opened in its turn. The caller keeps them from being removed.
    xlogs: VecDeque<Signature>,
    /// These are open from the start, since a checkpoint may remove them.
    snapshots: Vec<FileReader>,
    /// The file that is being read, and how much of it has been.
    current: Option<(FileReader, FileKind, u64)>,
    end: WalPosition,
}

impl Transfer {
    /// Takes each snapshot, and the log from the oldest of them up to `position`.
    pub fn open(
        directory: &Directory,
        position: impl FnOnce() -> WalPosition,
    ) -> Result<Self, FileError> {
        let listed = directory.list(FileKind::Snapshot)?.into_iter();
        let snapshots = listed
            .map(|signature| directory.open(FileKind::Snapshot, signature))
            .filter(|opened| !opened.as_ref().is_err_and(FileError::is_not_found))
            .collect::<Result<Vec<_>, _>>()?;
        // This comes second, so that the log reaches the newest snapshot.
        let end = position();
        let start = snapshots.first().map(|oldest| Signature::from(&oldest.meta.vclock));
        let mut xlogs = VecDeque::from(directory.list(FileKind::Xlog)?);
        xlogs.retain(|xlog| *xlog <= end.file);
        xlogs.drain(..xlogs.partition_point(|xlog| Some(*xlog) <= start).saturating_sub(1));
        Ok(Self { xlogs, snapshots, current: None, end })
    }

    /// Gives the next frame, or `None` after the last.
    pub fn next(
        &mut self,
        directory: &Directory,
        sync: SyncId,
    ) -> Result<Option<Vec<u8>>, FileError> {
        let (reader, kind, offset) = match (self.current.take(), self.xlogs.front().copied()) {
            (Some(current), _) => current,
            (None, Some(xlog)) => {
                self.xlogs.pop_front();
                let mut reader = directory.open(FileKind::Xlog, xlog)?;
                // Later bytes may be half written, or about to be cut back.
                if xlog == self.end.file {
                    reader.read_up_to(self.end.len);
                }
                (reader, FileKind::Xlog, 0)
            }
            (None, None) => match self.snapshots.pop() {
                Some(reader) => (reader, FileKind::Snapshot, 0),
                None => return Ok(None),
            },
        };
        let next = reader.end().min(offset + CHUNK_SIZE);
        let (mut bytes, mut frame) = (vec![0; (next - offset) as usize], Vec::new());
        reader.read_exact_at(&mut bytes, offset).map_err(FileError::io("read", &reader.path))?;
        let Signature(signature) = Signature::from(&reader.meta.vclock);
        FileChunk { is_snapshot: kind == FileKind::Snapshot, signature, bytes: &bytes }
            .encode(sync, &mut frame);
        self.current = (next < reader.end()).then_some((reader, kind, next));
        Ok(Some(frame))
    }
}
