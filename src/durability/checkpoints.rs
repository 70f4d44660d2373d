//! The core of the Checkpointer, which writes snapshots and removes the files that nobody needs.
//!
//! A snapshot is written on another thread, so that a replica that subscribes meanwhile need not wait
//! to have its files held.

use std::mem;
use std::sync::atomic::Ordering;
use std::task::{Poll, ready};
use std::time::{Duration, Instant};

use tracing::{error, info};

use super::holds::Holds;
use crate::machine::{self, CallToken, Pending, ReplyToken, StateMachine};
use crate::proto::status::Retained;
use crate::proto::{InstanceUuid, Result, Vclock, msgpack};
use crate::storage::ReadView;
use crate::storage::files::{FileError, FileKind, Signature, snapshot};
use crate::txn::{Answer, Environment, Purpose, Question};

pub(super) type Context = machine::Context<CheckpointerCore>;

pub enum Input {
    /// The node has loaded, and `peers` are the other members. The answer has those that have followed this node.
    /// Nobody follows a directory that `is_new`, whatever an old file says.
    Start { peers: Vec<InstanceUuid>, is_new: bool, token: ReplyToken<Vec<InstanceUuid>> },
    /// This is answered once no checkpoint is running. No file is touched from then until the next `Start`.
    Pause(ReplyToken<()>),
    /// This is `box.snapshot`. It is answered once a snapshot holds all that had been written before the call.
    Checkpoint(CallToken),
    /// The xlogs since the last checkpoint have reached `checkpoint_wal_threshold`.
    LogIsLarge,
    /// Once this is answered for a member, the hold outlasts a restart.
    Hold(Box<Hold>, Option<ReplyToken<()>>),
    /// An anonymous replica has disconnected. Its files are held for `replication_anon_ttl`.
    FollowerLeft(InstanceUuid),
    /// Nothing is held for this follower, until its next hold.
    Forget(InstanceUuid),
    /// Of the peers that are not anonymous, only these have files held for them.
    HoldOnlyFor(Vec<InstanceUuid>),
    /// The options have changed, or some xlogs may have been removed by another hand.
    Collect,
}

/// `peer` needs every row after `vclock`.
pub struct Hold {
    pub peer: InstanceUuid,
    pub vclock: Vclock,
    pub is_anonymous: bool,
}

enum Stage {
    AwaitingView(Pending<Result<Answer>>),
    Writing(Pending<Result<(), FileError>>),
}

#[derive(Default)]
pub struct CheckpointerCore {
    /// This is `None` while the node loads or rejoins, and without a disk.
    holds: Option<Holds>,
    /// This is when the last checkpoint or the node started. It is `None` during a pause.
    last_started: Option<Instant>,
    awaiting_pause: Vec<ReplyToken<()>>,
    is_log_large: bool,
    /// This is the checkpoint in progress, with the calls that wait for it.
    running: Option<(Stage, Vec<CallToken>)>,
    queued: Vec<CallToken>,
}

/// Does nothing if the newest snapshot is at the view's position already.
pub fn write_snapshot(env: &dyn Environment, view: &ReadView) -> Result<(), FileError> {
    let (directory, started) = (env.directory()?, env.now());
    if directory.list(FileKind::Snapshot)?.last() != Some(&Signature::from(&view.vclock)) {
        let path = snapshot::write(directory, env.instance(), view, &env.resources().cancel)?;
        info!(vclock = %view.vclock, "wrote {} in {:.2?}", path.display(), env.now() - started);
    }
    Ok(())
}

impl Stage {
    fn poll(&mut self, cx: &mut Context) -> Poll<Result<()>> {
        loop {
            match self {
                Self::AwaitingView(answer) => {
                    let view = ready!(answer.poll())?.into_view();
                    *self = Self::Writing(cx.work(move |env| write_snapshot(env, &view)));
                }
                Self::Writing(written) => return written.poll().map_err(Into::into),
            }
        }
    }
}

impl CheckpointerCore {
    fn is_due(&self, last_started: Instant, cx: &mut Context) -> bool {
        let interval = cx.config().checkpoint_interval;
        self.is_log_large
            || !self.queued.is_empty()
            || interval != Duration::ZERO
                && self.holds.is_some()
                && cx.timer.has_passed(last_started, interval)
    }

    fn finish(&mut self, outcome: Result<()>, cx: &mut Context) {
        if let Some(holds) = &mut self.holds {
            holds.collect_after_checkpoint(cx);
        }
        let resources = cx.env.resources();
        resources.meters.checkpoint_failure.set(outcome.as_ref().err().map(ToString::to_string));
        match &outcome {
            Ok(()) => resources.meters.checkpoints.add(1),
            Err(_) if resources.cancel.load(Ordering::Relaxed) => {}
            Err(failure) => {
                resources.meters.checkpoint_failures.add(1);
                error!("the checkpoint failed, and the files before it are kept: {failure}")
            }
        }
        for token in self.running.take().into_iter().flat_map(|(_, calls)| calls) {
            cx.reply(token, outcome.clone().map(|()| Some(msgpack::serialize(&"ok"))));
        }
    }
}

impl StateMachine for CheckpointerCore {
    type Input = Input;
    /// The ReplicasetManager is told which xlogs there are.
    type Effect = Box<Retained>;

    fn handle(&mut self, input: Input, cx: &mut Context) {
        match (input, &mut self.holds) {
            (Input::Start { peers, is_new, token }, _) => {
                self.holds = Holds::recall(&peers, is_new, cx);
                self.last_started = Some(cx.now());
                cx.reply(token, self.holds.iter().flat_map(Holds::members).collect());
            }
            (Input::Pause(token), _) => {
                if let Some(mut holds) = self.holds.take() {
                    holds.store();
                }
                self.last_started = None;
                self.awaiting_pause.push(token);
            }
            // Without files nothing has failed, and no later checkpoint could end the alarm.
            (Input::Checkpoint(token), _) => match cx.env.directory() {
                Ok(_) => self.queued.push(token),
                Err(refusal) => cx.reply(token, Err(refusal.into())),
            },
            (Input::LogIsLarge, _) => {
                info!("the xlogs since the last checkpoint have reached checkpoint_wal_threshold");
                self.is_log_large = true;
            }
            (Input::Hold(hold, token), holds) => {
                if let Some(holds) = holds {
                    holds.place(&hold, cx);
                }
                if let Some(token) = token {
                    cx.reply(token, ());
                }
            }
            (Input::FollowerLeft(peer), Some(holds)) => holds.see_off(peer, cx),
            (Input::Forget(peer), Some(holds)) => holds.forget(peer, cx),
            (Input::HoldOnlyFor(peers), Some(holds)) => holds.keep_only(&peers, cx),
            (Input::Collect, Some(holds)) => holds.collect(cx),
            (_, None) => {}
        }
    }

    fn poll(&mut self, cx: &mut Context) {
        if let Some((stage, _)) = &mut self.running
            && let Poll::Ready(outcome) = stage.poll(cx)
        {
            self.finish(outcome, cx);
        }
        if let Some(holds) = &mut self.holds {
            holds.poll(cx);
        }
        if self.running.is_some() {
            return;
        }
        for token in mem::take(&mut self.awaiting_pause) {
            cx.reply(token, ());
        }
        if self.last_started.is_some_and(|last_started| self.is_due(last_started, cx)) {
            let view = cx.ask_store(Question::TakeView(Purpose::Snapshot));
            self.running = Some((Stage::AwaitingView(view), mem::take(&mut self.queued)));
            (self.is_log_large, self.last_started) = (false, Some(cx.now()));
        }
    }
}
