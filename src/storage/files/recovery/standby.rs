//! `hot_standby`: following the files of a running node, to take over when it dies.
//!
//! What has been followed is only a head start. If the files stop continuing it, for whatever reason,
//! it is dropped and the directory is recovered from the start.

use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::{Duration, Instant};

use tracing::{info, warn};

use super::{Options, Recovered, Recovery, recover};
use crate::storage::files::{Directory, FileError, FileKind, Signature};

/// A wait for the lock could not be cancelled, so it is tried this often.
const POLL_INTERVAL: Duration = Duration::from_millis(100);
/// Files that cannot be followed are loaded again no sooner than this, or than they took.
const MIN_RELOAD_INTERVAL: Duration = Duration::from_secs(1);

/// Returns once `directory` is locked and recovered.
pub fn stand_by(
    directory: &Directory,
    options: Options,
    cancel: &AtomicBool,
) -> Result<Recovered, FileError> {
    let (mut head_start, mut next_load, mut trouble) =
        (None::<Recovery>, Instant::now(), String::new());
    while !try_lock(directory)? {
        let started = Instant::now();
        let recovery = match head_start.take() {
            None if started < next_load || directory.list(FileKind::Snapshot)?.is_empty() => None,
            None => Some(Recovery::load(directory, Options::default(), cancel)),
            Some(recovery) => Some(Ok(recovery)),
        };
        match recovery
            .map(|recovery| recovery.and_then(|recovery| recovery.advance(true)))
            .transpose()
        {
            Ok(recovery) => head_start = recovery,
            Err(failure) => {
                next_load = Instant::now() + started.elapsed().max(MIN_RELOAD_INTERVAL);
                if std::mem::replace(&mut trouble, failure.cause()) != trouble {
                    warn!("the standby cannot follow, and will load the files anew: {trouble}");
                }
            }
        }
        if cancel.load(Ordering::Relaxed) {
            return Err(FileError::Cancelled);
        }
        thread::sleep(POLL_INTERVAL);
    }
    info!("the owner of {} is gone; taking over", directory.path().display());
    match head_start.map(|recovery| recovery.advance(false)) {
        Some(Ok(recovery)) => recovery.conclude(),
        _ => recover(directory, options, cancel),
    }
}

fn try_lock(directory: &Directory) -> Result<bool, FileError> {
    match directory.take_lock() {
        Err(FileError::Locked { .. }) => Ok(false),
        taken => taken.map(|()| true),
    }
}

impl Recovery<'_> {
    /// Applies what has been written since the last call.
    fn advance(mut self, is_live: bool) -> Result<Self, FileError> {
        // The order matters, since a file is finished before a snapshot or an xlog after it is begun.
        let snapshot = self.directory.list(FileKind::Snapshot)?.pop();
        let mut xlogs =
            if is_live { self.directory.list(FileKind::Xlog)? } else { self.usable_xlogs()? };
        let directory = self.directory;
        let replaced = || FileError::Replaced { path: directory.path().to_owned() };
        let Some(mut reader) = self.last_xlog.take() else {
            self.replay_from_snapshot(&xlogs, is_live)?;
            return if snapshot > Some(self.vclock().into()) { Err(replaced()) } else { Ok(self) };
        };
        let (current, is_in_place) =
            (Signature::from(&reader.meta.vclock), reader.is_in_place(&*directory.disk()));
        xlogs.retain(|xlog| *xlog > current || *xlog == current && !is_in_place);
        if xlogs.is_empty() && !is_in_place {
            return Err(replaced());
        }
        self.sorts_runs = false;
        match reader.refresh()?.ok_or_else(replaced)? {
            false if is_live => self.last_xlog = Some(reader),
            _ => self.replay(reader, is_live, drop)?,
        }
        for xlog in xlogs {
            let reader = self.directory.open(FileKind::Xlog, xlog)?;
            if reader.meta.vclock != *self.vclock()
                || self.trail.stamps.check_all(&reader.meta.stamps).is_err()
            {
                return Err(replaced());
            }
            self.replay(reader, is_live, drop)?;
        }
        if snapshot > Some(self.vclock().into()) { Err(replaced()) } else { Ok(self) }
    }
}
