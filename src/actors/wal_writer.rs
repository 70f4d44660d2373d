//! The WalWriter: the only writer of the xlog, on a thread of its own with the ring.
//!
//! Group commit takes whatever is in the mailbox and never waits for more. Under load the batches
//! that arrive during one write make up the next.

use std::io;
use std::mem;
use std::time::{Duration, Instant};

use actix::prelude::*;
use tokio::sync::watch;
use tracing::{error, info, warn};

use super::checkpointer::{Collect, LogIsLarge};
use super::{Core, DeathGuard};
use crate::config::WalIo;
use crate::proto::{Stamps, Vclock};
use crate::storage::disk::{Disk, Mixed, Plain, Ring};
use crate::storage::files::{FileError, Notes, Wal, WalMode, WalPosition};
use crate::txn::{Append, Input};

/// How often a disk that has failed is tried. A load balancer sends no write to find that out.
const PROBE_INTERVAL: Duration = Duration::from_secs(1);

/// Starts the log at a position. Answered with the name of the way in which it is written.
#[derive(Message)]
#[rtype(result = "Result<&'static str, FileError>")]
pub struct OpenLog(pub Vclock, pub Stamps);

/// Ends the log, for its files to be set aside. An [`OpenLog`] follows.
#[derive(Message)]
#[rtype(result = "Result<(), FileError>")]
pub struct SealLog;

impl Message for Append {
    type Result = ();
}

/// The Store has undone everything after a failed write. Batches that it sent before it knew of the
/// failure build on the lost rows, so until this arrives they are dropped.
#[derive(Message)]
#[rtype(result = "()")]
pub struct RolledBack;

/// Ends the xlog after the batches sent so far, so that no file has rows from both sides of a snapshot.
#[derive(Message)]
#[rtype(result = "()")]
pub struct Rotate;

#[derive(Message)]
#[rtype(result = "Result<(), FileError>")]
pub struct CloseLog;

/// Sent to itself, to be handled once the mailbox is empty.
#[derive(Message)]
#[rtype(result = "()")]
struct Flush;

pub struct WalWriter {
    core: Core,
    wal: Option<Wal>,
    position: Option<watch::Sender<WalPosition>>,
    group: Vec<Append>,
    awaits_rollback: bool,
    /// Since the last rotation.
    has_asked_for_checkpoint: bool,
    /// The failure last logged, so that a full disk is not logged once per request.
    failure: Option<String>,
    /// The size of the write that failed last, while a probe is due.
    probe_size: Option<usize>,
    _death_guard: DeathGuard,
}

impl WalWriter {
    pub fn new(core: Core, position: watch::Sender<WalPosition>) -> Self {
        let _death_guard = DeathGuard::new("WalWriter", &core);
        Self {
            core,
            wal: None,
            position: Some(position),
            group: Vec::new(),
            awaits_rollback: false,
            has_asked_for_checkpoint: false,
            failure: None,
            probe_size: None,
            _death_guard,
        }
    }

    fn flush(&mut self, ctx: &mut Context<Self>) {
        let group = mem::take(&mut self.group);
        let Some(last) = group.last() else { return };
        let Some(directory) = &self.core.directory else {
            self.pass_over(&last.vclock, &last.stamps);
            return self.core.store.do_send(Input::Written(last.batch));
        };
        let Some(wal) = &mut self.wal else { return };
        let mut notes = Notes::default();
        group.iter().for_each(|append| notes.extend(&append.notes));
        let size: usize = group.iter().map(|append| append.rows.len()).sum();
        let (has_rows, started) = (size > 0, Instant::now());
        let busy = self.core.meters.wal_busy.enter();
        let mut written = notes.write(directory);
        if has_rows && written.is_ok() {
            written =
                wal.append(group.iter().map(|append| &append.rows[..]), &last.vclock, &last.stamps);
        }
        drop(busy);
        match written {
            Ok(()) if !has_rows => self.core.store.do_send(Input::Written(last.batch)),
            Ok(()) => {
                self.publish();
                self.core.store.do_send(Input::Written(last.batch));
                self.core.meters.wal_writes.add(started.elapsed());
                self.core.meters.wal_bytes.add(size as u64);
                self.check_size();
                self.note_recovery();
            }
            Err(failure) => {
                let cause = failure.to_string();
                if self.failure.replace(cause.clone()).as_ref() != Some(&cause) {
                    self.core.meters.wal_failure.set(Some(cause.clone()));
                    error!("pending writes are undone and answered with an error: {cause}");
                }
                self.core.meters.wal_failures.add(1);
                self.schedule_probe(size, ctx);
                self.awaits_rollback = true;
                self.publish();
                self.core.store.do_send(Input::WriteFailed(cause));
            }
        }
    }

    fn note_recovery(&mut self) {
        if self.failure.take().is_some() {
            self.core.meters.wal_failure.set(None);
            info!("the WAL takes writes again");
        }
    }

    fn schedule_probe(&mut self, size: usize, ctx: &mut Context<Self>) {
        if self.probe_size.replace(size).is_none() {
            ctx.run_later(PROBE_INTERVAL, Self::probe);
        }
    }

    fn probe(&mut self, ctx: &mut Context<Self>) {
        let size = self.probe_size.take().filter(|_| self.failure.is_some());
        let (Some(size), Some(wal)) = (size, &mut self.wal) else { return };
        let probed = {
            let _busy = self.core.meters.wal_busy.enter();
            wal.probe(size)
        };
        match probed {
            Ok(()) => self.note_recovery(),
            Err(_) => self.schedule_probe(size, ctx),
        }
    }

    /// Without a disk, there is nothing to a write but the new position.
    fn pass_over(&self, vclock: &Vclock, stamps: &Stamps) {
        if let Some(position) = &self.position {
            position.send_modify(|at| (at.vclock, at.stamps) = (vclock.clone(), stamps.clone()));
        }
    }

    fn publish(&mut self) {
        let (Some(wal), Some(position)) = (&mut self.wal, &self.position) else { return };
        position.send_replace(wal.position().clone());
        if wal.take_has_shed() {
            self.core.checkpointer.do_send(Collect);
        }
    }

    fn check_size(&mut self) {
        let threshold = self.core.config.borrow().checkpoint_wal_threshold as u64;
        let is_large = self.wal.as_ref().is_some_and(|wal| wal.unsnapshotted_size() >= threshold);
        if is_large && !mem::replace(&mut self.has_asked_for_checkpoint, true) {
            self.core.checkpointer.do_send(LogIsLarge);
        }
    }
}

fn choose_disk(wal_io: WalIo, mode: WalMode) -> io::Result<Box<dyn Disk>> {
    match (wal_io != WalIo::Plain).then(Ring::new) {
        None => Ok(Box::new(Plain)),
        Some(Ok(ring)) if wal_io == WalIo::Ring || mode == WalMode::Fsync => Ok(Box::new(ring)),
        Some(Ok(ring)) => Ok(Box::new(Mixed(ring))),
        Some(Err(error)) if wal_io == WalIo::Ring => Err(error),
        Some(Err(error)) => {
            warn!(
                "the kernel refuses io_uring: {error}; falling back to plain system calls, which are as safe"
            );
            Ok(Box::new(Plain))
        }
    }
}

impl Actor for WalWriter {
    type Context = Context<Self>;
}

impl Handler<OpenLog> for WalWriter {
    type Result = Result<&'static str, FileError>;

    fn handle(&mut self, OpenLog(vclock, stamps): OpenLog, _: &mut Context<Self>) -> Self::Result {
        let config = self.core.config();
        let Some(directory) = self.core.directory.clone() else {
            self.pass_over(&vclock, &stamps);
            return Ok("none");
        };
        let disk = choose_disk(config.wal_io, config.wal_mode).map_err(FileError::NoRing)?;
        let io = disk.name();
        let max_size = config.wal_max_size as u64;
        self.wal = Some(Wal::open(
            directory,
            disk,
            self.core.instance,
            (vclock, stamps),
            config.wal_mode,
            max_size,
        )?);
        self.publish();
        match config.wal_mode {
            WalMode::None => warn!(
                "wal_mode is none: writes since the last checkpoint are lost when the node stops"
            ),
            _ => info!(wal_mode = %config.wal_mode_name(), wal_io = %io, "the WAL is open"),
        }
        Ok(io)
    }
}

impl Handler<Append> for WalWriter {
    type Result = ();

    fn handle(&mut self, append: Append, ctx: &mut Context<Self>) {
        if self.awaits_rollback {
            return;
        }
        if self.group.is_empty() {
            ctx.notify(Flush);
        }
        self.group.push(append);
    }
}

impl Handler<Flush> for WalWriter {
    type Result = ();

    fn handle(&mut self, _: Flush, ctx: &mut Context<Self>) {
        self.flush(ctx);
    }
}

impl Handler<RolledBack> for WalWriter {
    type Result = ();

    fn handle(&mut self, _: RolledBack, _: &mut Context<Self>) {
        self.awaits_rollback = false;
    }
}

impl Handler<Rotate> for WalWriter {
    type Result = ();

    fn handle(&mut self, _: Rotate, ctx: &mut Context<Self>) {
        self.flush(ctx);
        self.has_asked_for_checkpoint = false;
        let busy = self.core.meters.wal_busy.enter();
        // The old file is ended either way, and the next write tries again to start a new one.
        if let Some(Err(failure)) = self.wal.as_mut().map(Wal::rotate) {
            error!("cannot start a new xlog: {failure}");
        }
        drop(busy);
        self.publish();
    }
}

impl Handler<SealLog> for WalWriter {
    type Result = Result<(), FileError>;

    fn handle(&mut self, _: SealLog, ctx: &mut Context<Self>) -> Self::Result {
        self.flush(ctx);
        self.has_asked_for_checkpoint = false;
        self.wal.take().map_or(Ok(()), |mut wal| wal.close())
    }
}

impl Handler<CloseLog> for WalWriter {
    type Result = Result<(), FileError>;

    fn handle(&mut self, _: CloseLog, ctx: &mut Context<Self>) -> Self::Result {
        let sealed = self.handle(SealLog, ctx);
        self.position = None;
        sealed
    }
}
