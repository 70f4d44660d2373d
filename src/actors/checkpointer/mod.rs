//! The Checkpointer: writes snapshots from read views, and removes the files that nobody needs.
//!
//! A snapshot is written on a blocking thread, so that a replica that subscribes meanwhile need not
//! wait to have its files held.

mod holds;

use std::mem;
use std::time::{Duration, Instant};

use actix::prelude::*;
use tokio::sync::oneshot;
use tracing::{error, info};

use super::session::Responder;
use super::slot::Slot;
use super::{Core, DeathGuard};
use crate::proto::{Code, Error, InstanceUuid, Result, msgpack};
use crate::storage::ReadView;
use crate::storage::files::{FileError, FileKind, Signature, snapshot};
use crate::txn::Purpose;
use holds::Holds;

pub use holds::{Collect, FollowerLeft, Hold, HoldOnlyFor};

/// The node has loaded. `peers` are the other members of its replica set.
/// Answered with those that have followed this node.
#[derive(Message)]
#[rtype(result = "Vec<InstanceUuid>")]
pub struct StartCheckpoints {
    pub peers: Vec<InstanceUuid>,
    /// The directory was empty, so nobody follows it, whatever an old file says.
    pub is_new: bool,
}

/// CALL `box.snapshot`. Answered once a snapshot holds all that had been written before the call.
#[derive(Message)]
#[rtype(result = "()")]
pub struct Checkpoint(pub Responder);

/// From the WalWriter: the xlogs since the last checkpoint have reached `checkpoint_wal_threshold`.
#[derive(Message)]
#[rtype(result = "()")]
pub struct LogIsLarge;

/// Answered once no checkpoint is running. No file is touched from then until [`StartCheckpoints`].
#[derive(Message)]
#[rtype(result = "()")]
pub struct PauseCheckpoints(pub oneshot::Sender<Result<()>>);

/// The options have changed.
#[derive(Message)]
#[rtype(result = "()")]
pub struct Reschedule;

pub struct Checkpointer {
    core: Core,
    /// `None` while the node loads or rejoins, and without a disk.
    holds: Option<Holds>,
    is_paused: bool,
    awaiting_pause: Option<oneshot::Sender<Result<()>>>,
    is_log_large: bool,
    /// Who waits for the checkpoint in progress, if there is one, and who for the one after it.
    running: Option<Vec<Responder>>,
    queued: Vec<Responder>,
    last_started: Instant,
    timer: Slot,
    _death_guard: DeathGuard,
}

impl From<FileError> for Error {
    fn from(error: FileError) -> Self {
        Code::SYSTEM.error(error.to_string())
    }
}

/// Runs file work where it holds up no actor. A panic in it becomes the caller's.
pub async fn blocking<T: Send + 'static>(
    core: &Core,
    work: impl FnOnce(&Core) -> Result<T, FileError> + Send + 'static,
) -> Result<T, FileError> {
    let core = core.clone();
    match tokio::task::spawn_blocking(move || work(&core))
        .await
        .map_err(|error| error.try_into_panic())
    {
        Ok(result) => result,
        Err(Ok(panic)) => std::panic::resume_unwind(panic),
        Err(Err(_)) => Err(FileError::Cancelled),
    }
}

/// Does nothing if the newest snapshot is at the view's position already.
pub async fn write_snapshot(core: &Core, view: ReadView) -> Result<(), FileError> {
    blocking(core, move |core| {
        let directory = core.directory()?;
        if directory.list(FileKind::Snapshot)?.last() != Some(&Signature::from(&view.vclock)) {
            let started = Instant::now();
            let path = snapshot::write(directory, core.instance, &view, &core.cancel)?;
            info!(vclock = %view.vclock, "wrote {} in {:.2?}", path.display(), started.elapsed());
        }
        Ok(())
    })
    .await
}

async fn checkpoint(core: Core) -> Result<()> {
    let view = core.take_view(Purpose::Snapshot).await?;
    Ok(write_snapshot(&core, view).await?)
}

impl Checkpointer {
    pub fn new(core: Core) -> Self {
        Self {
            _death_guard: DeathGuard::new("Checkpointer", &core),
            core,
            holds: None,
            is_paused: true,
            awaiting_pause: None,
            is_log_large: false,
            running: None,
            queued: Vec::new(),
            last_started: Instant::now(),
            timer: Slot::default(),
        }
    }

    /// Begins a checkpoint if one is due, or else sets the timer for the next.
    fn schedule(&mut self, ctx: &mut Context<Self>) {
        self.timer.cancel();
        let interval = self.core.config().checkpoint_interval;
        if self.running.is_some() {
            return;
        }
        if self.is_paused {
            if let Some(reply) = self.awaiting_pause.take() {
                _ = reply.send(Ok(()));
            }
        } else if self.is_log_large || !self.queued.is_empty() {
            self.begin(ctx);
        } else if interval != Duration::ZERO && self.holds.is_some() {
            self.timer.after(
                ctx,
                interval.saturating_sub(self.last_started.elapsed()),
                Self::begin,
            );
        }
    }

    fn begin(&mut self, ctx: &mut Context<Self>) {
        self.is_log_large = false;
        (self.running, self.last_started) = (Some(mem::take(&mut self.queued)), Instant::now());
        ctx.spawn(
            checkpoint(self.core.clone())
                .into_actor(self)
                .map(|result, this, ctx| this.finish(result, ctx)),
        );
    }

    fn finish(&mut self, result: Result<()>, ctx: &mut Context<Self>) {
        self.collect(ctx);
        self.core.meters.checkpoint_failure.set(result.as_ref().err().map(ToString::to_string));
        match &result {
            Ok(()) => self.core.meters.checkpoints.add(1),
            Err(_) if self.core.cancel.load(std::sync::atomic::Ordering::Relaxed) => {}
            Err(failure) => {
                self.core.meters.checkpoint_failures.add(1);
                error!("the checkpoint failed, and the files before it are kept: {failure}")
            }
        }
        let ok = msgpack::serialize(&"ok");
        for responder in self.running.take().into_iter().flatten() {
            responder.returns(result.as_ref().map(|()| Some(&ok[..])));
        }
        self.schedule(ctx);
    }
}

impl Actor for Checkpointer {
    type Context = Context<Self>;
}

impl Handler<StartCheckpoints> for Checkpointer {
    type Result = MessageResult<StartCheckpoints>;

    fn handle(
        &mut self,
        StartCheckpoints { peers, is_new }: StartCheckpoints,
        ctx: &mut Context<Self>,
    ) -> Self::Result {
        let followers = self.recall_holds(&peers, is_new, ctx);
        (self.is_paused, self.last_started) = (false, Instant::now());
        self.schedule(ctx);
        MessageResult(followers)
    }
}

impl Handler<PauseCheckpoints> for Checkpointer {
    type Result = ();

    fn handle(&mut self, PauseCheckpoints(reply): PauseCheckpoints, ctx: &mut Context<Self>) {
        self.store_followers();
        (self.holds, self.is_paused, self.awaiting_pause) = (None, true, Some(reply));
        self.schedule(ctx);
    }
}

impl Handler<Checkpoint> for Checkpointer {
    type Result = ();

    fn handle(&mut self, Checkpoint(responder): Checkpoint, ctx: &mut Context<Self>) {
        self.queued.push(responder);
        self.schedule(ctx);
    }
}

impl Handler<LogIsLarge> for Checkpointer {
    type Result = ();

    fn handle(&mut self, _: LogIsLarge, ctx: &mut Context<Self>) {
        info!("the xlogs since the last checkpoint have reached checkpoint_wal_threshold");
        self.is_log_large = true;
        self.schedule(ctx);
    }
}

impl Handler<Reschedule> for Checkpointer {
    type Result = ();

    fn handle(&mut self, _: Reschedule, ctx: &mut Context<Self>) {
        self.collect_xlogs(ctx);
        self.schedule(ctx);
    }
}
