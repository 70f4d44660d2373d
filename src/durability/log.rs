//! The core of the WalWriter, which is the only writer of the xlog.
//!
//! Group commit takes whatever has arrived, and never waits for more. Under load, the batches that
//! arrive during one write make up the next.

use std::collections::VecDeque;
use std::time::{Duration, Instant};
use std::{io, mem};

use tracing::{error, info, warn};

use super::checkpoints;
use crate::config::Config;
use crate::machine::{self, ReplyToken, StateMachine};
use crate::proto::{Code, Detail, Stamps, Vclock};
use crate::storage::disk::Disk;
use crate::storage::files::{FileError, Notes, Wal, WalMode, WalPosition};
use crate::txn::{self, Append};

/// A disk that has failed is tried this often. A load balancer sends no write to find that out.
const PROBE_INTERVAL: Duration = Duration::from_secs(1);

type Context = machine::Context<LogCore>;

/// Makes the disk through which the log is written.
pub type DiskFactory = Box<dyn Fn(&Config) -> io::Result<Box<dyn Disk>> + Send>;

pub enum Input {
    /// This starts the log at a position. The answer names the way in which it is written.
    Open(Box<(Vclock, Stamps)>, ReplyToken<Result<&'static str, FileError>>),
    Append(Box<Append>),
    /// The Store has undone everything after a failed write. The batches that it sent before it knew of the
    /// failure build on the lost rows, so they are dropped until this arrives.
    RolledBack,
    /// This ends the xlog after the batches so far, so that no file has rows from both sides of a snapshot.
    Rotate,
    Close(ReplyToken<Result<(), FileError>>),
}

pub enum Effect {
    Publish(Box<WalPosition>),
    Checkpointer(checkpoints::Input),
}

pub struct LogCore {
    disks: DiskFactory,
    wal: Option<Wal>,
    /// The Store keeps the bytes of these within `wal_queue_max_size`.
    inputs: VecDeque<Input>,
    awaits_rollback: bool,
    /// The log has been reported as large since the last rotation.
    has_asked_for_checkpoint: bool,
    /// This failure was logged last, and a full disk is not logged once for each request.
    failure: Option<String>,
    /// This is when to try a write of this size, which has failed.
    probe: Option<(Instant, usize)>,
}

impl LogCore {
    pub fn new(disks: DiskFactory) -> Self {
        Self {
            disks,
            wal: None,
            inputs: VecDeque::new(),
            awaits_rollback: false,
            has_asked_for_checkpoint: false,
            failure: None,
            probe: None,
        }
    }

    fn open(
        &mut self,
        start: (Vclock, Stamps),
        cx: &mut Context,
    ) -> Result<&'static str, FileError> {
        let config = cx.config();
        let Ok(directory) = cx.env.directory().cloned() else {
            pass_over(start, cx);
            return Ok("none");
        };
        let disk = (self.disks)(&config).map_err(FileError::NoRing)?;
        let (io, mode, max_size) = (disk.name(), config.wal_mode, config.wal_max_size as u64);
        self.wal = Some(Wal::open(directory, disk, cx.env.instance(), start, mode, max_size)?);
        self.publish(cx);
        match mode {
            WalMode::None => {
                warn!(
                    "wal_mode is none: writes since the last checkpoint are lost when the node stops"
                )
            }
            _ => info!(wal_mode = %config.wal_mode_name(), wal_io = %io, "the WAL is open"),
        }
        Ok(io)
    }

    /// Writes `first` and the batches that follow it as one block.
    fn append(&mut self, first: Box<Append>, cx: &mut Context) {
        let mut group = vec![first];
        while let Some(Input::Append(next)) =
            self.inputs.pop_front_if(|input| matches!(input, Input::Append(_)))
        {
            assert!(group[group.len() - 1].batch < next.batch, "batches come in their order");
            group.push(next);
        }
        let (last, env) = (&group[group.len() - 1], cx.env.clone());
        let Ok(directory) = env.directory() else {
            pass_over((last.vclock.clone(), last.stamps.clone()), cx);
            return cx.tell_store(txn::Input::Written(last.batch));
        };
        let Some(wal) = self.wal.as_mut().filter(|_| !self.awaits_rollback) else { return };
        let (mut notes, meters) = (Notes::default(), &env.resources().meters);
        for append in &group {
            notes.extend(&append.notes);
        }
        let size: usize = group.iter().map(|append| append.rows.len()).sum();
        let busy = meters.wal_busy.enter(cx.now());
        let mut written = notes.write(directory);
        if size > 0 && written.is_ok() {
            let rows = group.iter().map(|append| &append.rows[..]);
            written = wal.append(rows, &last.vclock, &last.stamps);
        }
        drop(busy);
        if let Err(failure) = written {
            return self.fail(&failure, size, cx);
        }
        if size > 0 {
            // The position goes first, since whoever is answered may rely on it.
            self.publish(cx);
            meters.wal_writes.add(env.now() - cx.now());
            meters.wal_bytes.add(size as u64);
            self.check_size(cx);
            self.note_recovery(cx);
        }
        cx.tell_store(txn::Input::Written(last.batch));
    }

    fn fail(&mut self, failure: &FileError, size: usize, cx: &mut Context) {
        let (cause, meters) = (failure.to_string(), &cx.env.resources().meters);
        if self.failure.replace(cause.clone()).as_ref() != Some(&cause) {
            meters.wal_failure.set(Some(cause.clone()));
            error!("pending writes are undone and answered with an error: {cause}");
        }
        meters.wal_failures.add(1);
        self.probe = Some((self.probe.map_or(cx.now() + PROBE_INTERVAL, |(due, _)| due), size));
        self.awaits_rollback = true;
        self.publish(cx);
        let error = Code::WAL_IO.error(format!("Failed to write to disk: {cause}"));
        let is_in_doubt = matches!(failure, FileError::InDoubt { .. });
        cx.tell_store(txn::Input::WriteFailed(if is_in_doubt {
            error.with(Detail::InDoubt)
        } else {
            error
        }));
    }

    fn note_recovery(&mut self, cx: &Context) {
        self.probe = None;
        if self.failure.take().is_some() {
            cx.env.resources().meters.wal_failure.set(None);
            info!("the WAL takes writes again");
        }
    }

    fn probe(&mut self, cx: &mut Context) {
        while let (Some((due, size)), Some(wal)) = (self.probe, &mut self.wal)
            && cx.timer.has_come(due)
        {
            let _busy = cx.env.resources().meters.wal_busy.enter(cx.now());
            match wal.probe(size) {
                Ok(()) => self.note_recovery(cx),
                Err(_) => self.probe = Some((cx.env.now() + PROBE_INTERVAL, size)),
            }
        }
    }

    fn rotate(&mut self, cx: &mut Context) {
        self.has_asked_for_checkpoint = false;
        let busy = cx.env.resources().meters.wal_busy.enter(cx.now());
        // The old file is ended either way, and the next write tries again to start a new one.
        if let Some(Err(failure)) = self.wal.as_mut().map(Wal::rotate) {
            error!("cannot start a new xlog: {failure}");
        }
        drop(busy);
        self.publish(cx);
    }

    fn publish(&mut self, cx: &mut Context) {
        let Some(wal) = &mut self.wal else { return };
        cx.emit(Effect::Publish(wal.position().clone().into()));
        if wal.take_has_shed() {
            cx.emit(Effect::Checkpointer(checkpoints::Input::Collect));
        }
    }

    fn check_size(&mut self, cx: &mut Context) {
        let threshold = cx.config().checkpoint_wal_threshold as u64;
        let is_large = self.wal.as_ref().is_some_and(|wal| wal.unsnapshotted_size() >= threshold);
        if is_large && !mem::replace(&mut self.has_asked_for_checkpoint, true) {
            cx.emit(Effect::Checkpointer(checkpoints::Input::LogIsLarge));
        }
    }
}

/// Without a disk, there is nothing to a write but the new position.
fn pass_over((vclock, stamps): (Vclock, Stamps), cx: &mut Context) {
    cx.emit(Effect::Publish(WalPosition { vclock, stamps, ..WalPosition::default() }.into()));
}

impl StateMachine for LogCore {
    type Input = Input;
    type Effect = Effect;

    fn handle(&mut self, input: Input, _: &mut Context) {
        self.inputs.push_back(input);
    }

    /// Each call waits for the disk once, so that no answer waits behind a second write.
    fn poll(&mut self, cx: &mut Context) {
        match self.inputs.pop_front() {
            None => return self.probe(cx),
            Some(Input::Open(start, token)) => {
                let opened = self.open(*start, cx);
                cx.reply(token, opened);
            }
            Some(Input::Append(first)) => self.append(first, cx),
            Some(Input::RolledBack) => self.awaits_rollback = false,
            Some(Input::Rotate) => self.rotate(cx),
            Some(Input::Close(token)) => {
                self.has_asked_for_checkpoint = false;
                cx.reply(token, self.wal.take().map_or(Ok(()), |mut wal| wal.close()));
            }
        }
        if !self.inputs.is_empty() || self.probe.is_some() {
            cx.timer.wake_at(cx.now());
        }
    }
}
