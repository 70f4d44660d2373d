//! The Checkpointer: writes snapshots from read views, and removes the files that nobody needs.
//!
//! A snapshot is written on a blocking thread, so that a replica that subscribes meanwhile need not
//! wait to have its files held.

use std::mem;
use std::time::{Duration, Instant, SystemTime, UNIX_EPOCH};

use actix::prelude::*;
use tokio::sync::oneshot;
use tracing::{debug, error, info};

use super::manager::OldestXlog;
use super::session::Responder;
use super::store::TakeView;
use super::{Core, Vital, stopping};
use crate::proto::{Code, Error, InstanceUuid, Result, Vclock, msgpack};
use crate::replication::retention::Retention;
use crate::storage::ReadView;
use crate::storage::disk::Plain;
use crate::storage::files::{FileError, FileKind, Signature, followers, snapshot};

/// The node has loaded. `peers` are the other members of its replica set.
/// Answered with those that have followed this node.
#[derive(Message)]
#[rtype(result = "Result<Vec<InstanceUuid>, FileError>")]
pub struct StartCheckpoints {
    pub peers: Vec<InstanceUuid>,
    /// The directory was empty, so nobody follows it, whatever an old file says.
    pub is_new: bool,
}

/// CALL `box.snapshot`. Answered once a snapshot holds all that had been written before the call.
#[derive(Message)]
#[rtype(result = "()")]
pub struct Checkpoint(pub Responder);

/// `peer` needs every row after `vclock`. When this is answered, that is so after a restart too.
#[derive(Message)]
#[rtype(result = "()")]
pub struct Hold {
    pub peer: InstanceUuid,
    pub vclock: Vclock,
    /// Then a restart forgets it.
    pub is_anonymous: bool,
}

/// An anonymous replica has disconnected. Its files are held for `replication_anon_ttl`.
#[derive(Message)]
#[rtype(result = "()")]
pub struct SeeOff(pub InstanceUuid);

/// Of the peers that are not anonymous, nothing is held for any but these.
#[derive(Message)]
#[rtype(result = "()")]
pub struct HoldOnlyFor(pub Vec<InstanceUuid>);

/// The options have changed.
#[derive(Message)]
#[rtype(result = "()")]
pub struct Reschedule;

pub struct Checkpointer {
    core: Core,
    /// `None` while the node is loading.
    retention: Option<Retention>,
    /// The position that the followers must reach before another xlog can go.
    held_border: Option<Vclock>,
    /// Who waits for the checkpoint in progress, if there is one, and who for the one after it.
    running: Option<Vec<Responder>>,
    queued: Vec<Responder>,
    last_started: Instant,
    timer: SpawnHandle,
    _vital: Vital,
}

impl From<FileError> for Error {
    fn from(error: FileError) -> Self {
        Code::SYSTEM.error(error.to_string())
    }
}

fn unix_time() -> u64 {
    SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_secs()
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
            let path = snapshot::write(directory, &mut Plain, core.instance, &view, &core.cancel)?;
            info!(vclock = %view.vclock, "wrote {} in {:.2?}", path.display(), started.elapsed());
        }
        Ok(())
    })
    .await
}

async fn checkpoint(core: Core) -> Result<()> {
    let (reply, view) = oneshot::channel();
    core.store.do_send(TakeView { ends_xlog: true, reply });
    Ok(write_snapshot(&core, view.await.map_err(|_| stopping())??).await?)
}

impl Checkpointer {
    pub fn new(core: Core) -> Self {
        Self {
            _vital: Vital::new("Checkpointer", &core),
            core,
            retention: None,
            held_border: None,
            running: None,
            queued: Vec::new(),
            last_started: Instant::now(),
            timer: SpawnHandle::default(),
        }
    }

    fn schedule(&mut self, ctx: &mut Context<Self>) {
        ctx.cancel_future(self.timer);
        let interval = self.core.config().checkpoint_interval;
        if interval != Duration::ZERO && self.running.is_none() && self.retention.is_some() {
            self.timer =
                ctx.run_later(interval.saturating_sub(self.last_started.elapsed()), Self::begin);
        }
    }

    fn begin(&mut self, ctx: &mut Context<Self>) {
        if self.running.is_some() {
            return;
        }
        (self.running, self.last_started) = (Some(mem::take(&mut self.queued)), Instant::now());
        ctx.spawn(
            checkpoint(self.core.clone())
                .into_actor(self)
                .map(|result, this, ctx| this.finish(result, ctx)),
        );
    }

    fn finish(&mut self, result: Result<()>, ctx: &mut Context<Self>) {
        match &result {
            Ok(()) => self.collect(),
            Err(_) if self.core.cancel.load(std::sync::atomic::Ordering::Relaxed) => {}
            Err(failure) => {
                error!("the checkpoint failed, and the files before it are kept: {failure}")
            }
        }
        let ok = msgpack::serialize(&"ok");
        for responder in self.running.take().into_iter().flatten() {
            responder.returns(result.as_ref().map(|()| Some(&ok[..])));
        }
        if self.queued.is_empty() { self.schedule(ctx) } else { self.begin(ctx) }
    }

    fn collect(&mut self) {
        if let Err(failure) = self.remove_unneeded_files() {
            error!("cannot remove old files: {failure}");
        }
    }

    /// Oldest first, so that a crash in between leaves no gap.
    fn remove_unneeded_files(&mut self) -> Result<(), FileError> {
        let (Some(retention), Some(directory)) = (&self.retention, &self.core.directory) else {
            return Ok(());
        };
        let remove = |kind, signature| {
            directory
                .remove(kind, signature)
                .inspect(|()| info!("removed {}", directory.file(kind, signature).display()))
        };
        let snapshots = directory.list(FileKind::Snapshot)?;
        let (old, kept) =
            snapshots.split_at(snapshots.len().saturating_sub(self.core.config().checkpoint_count));
        old.iter().try_for_each(|snapshot| remove(FileKind::Snapshot, *snapshot))?;

        self.held_border = None;
        let xlogs = directory.list(FileKind::Xlog)?;
        for pair in xlogs.windows(2).take_while(|pair| Some(&pair[1]) <= kept.first()) {
            let border = directory.vclock_of(FileKind::Xlog, pair[1])?;
            if let Some(peer) = retention.holder(&border, unix_time()) {
                debug!(%peer, "{} is kept for a replica", directory.file(FileKind::Xlog, pair[0]).display());
                self.held_border = Some(border);
                break;
            }
            remove(FileKind::Xlog, pair[0])?;
            self.core.manager.do_send(OldestXlog(border));
        }
        Ok(())
    }

    fn store_followers(&self) {
        if let (Some(retention), Some(directory)) = (&self.retention, &self.core.directory)
            && let Err(failure) = followers::store(directory, retention.followers())
        {
            error!("after a restart, xlogs may be removed that a replica needs: {failure}");
        }
    }

    fn collect_if_released(&mut self) {
        if let (Some(retention), Some(border)) = (&self.retention, &self.held_border)
            && retention.holder(border, unix_time()).is_none()
        {
            self.collect();
        }
    }
}

impl Actor for Checkpointer {
    type Context = Context<Self>;
}

impl Handler<StartCheckpoints> for Checkpointer {
    type Result = Result<Vec<InstanceUuid>, FileError>;

    fn handle(
        &mut self,
        StartCheckpoints { peers, is_new }: StartCheckpoints,
        ctx: &mut Context<Self>,
    ) -> Self::Result {
        let Some(directory) = &self.core.directory else { return Ok(Vec::new()) };
        let known = if is_new { None } else { followers::load(directory) };
        let is_stored = known.is_some();
        let retention = self.retention.insert(match known {
            Some(followers) => Retention::new(followers),
            None if is_new => Retention::default(),
            None => Retention::presume(
                peers.iter().copied(),
                unix_time() + self.core.config().wal_cleanup_delay.as_secs(),
            ),
        });
        if retention.keep_only(&peers) || !is_stored {
            followers::store(directory, retention.followers())?;
        }
        let followers = retention.followers().keys().copied().collect();
        let oldest = directory
            .list(FileKind::Xlog)?
            .first()
            .map(|xlog| directory.vclock_of(FileKind::Xlog, *xlog));
        self.core
            .manager
            .do_send(OldestXlog(oldest.unwrap_or_else(|| Ok(self.core.position().vclock))?));
        self.last_started = Instant::now();
        self.schedule(ctx);
        Ok(followers)
    }
}

impl Handler<Checkpoint> for Checkpointer {
    type Result = ();

    fn handle(&mut self, Checkpoint(responder): Checkpoint, ctx: &mut Context<Self>) {
        self.queued.push(responder);
        self.begin(ctx);
    }
}

impl Handler<Hold> for Checkpointer {
    type Result = ();

    fn handle(&mut self, Hold { peer, vclock, is_anonymous }: Hold, _: &mut Context<Self>) {
        let Some(retention) = &mut self.retention else { return };
        if is_anonymous {
            retention.place_guest(peer, &vclock);
        } else if retention.place(peer, &vclock) {
            self.store_followers();
        }
        self.collect_if_released();
    }
}

impl Handler<SeeOff> for Checkpointer {
    type Result = ();

    fn handle(&mut self, SeeOff(peer): SeeOff, _: &mut Context<Self>) {
        let until = unix_time() + self.core.config().replication_anon_ttl.as_secs();
        self.retention.iter_mut().for_each(|retention| retention.see_off(peer, until));
        self.collect_if_released();
    }
}

impl Handler<HoldOnlyFor> for Checkpointer {
    type Result = ();

    fn handle(&mut self, HoldOnlyFor(peers): HoldOnlyFor, _: &mut Context<Self>) {
        if self.retention.as_mut().is_some_and(|retention| retention.keep_only(&peers)) {
            self.store_followers();
            self.collect_if_released();
        }
    }
}

impl Handler<Reschedule> for Checkpointer {
    type Result = ();

    fn handle(&mut self, _: Reschedule, ctx: &mut Context<Self>) {
        self.schedule(ctx);
    }
}
