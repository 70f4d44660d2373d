//! The manager's side of a divergence: remembering what would not be found again, and `box.ctl.resume`.

use actix::prelude::*;
use serde::Deserialize;
use tracing::{error, info, warn};

use super::{PeerJoined, ReplicasetManager};
use crate::actors::session::Responder;
use crate::proto::{Code, Error, ForkPoint, InstanceUuid, Result, msgpack};
use crate::replication::links::LinkState;
use crate::storage::files::divergences::{Cause, Divergence, Divergences};
use crate::txn::Claim;

/// CALL `box.ctl.resume`: tries each link that has failed again, now.
#[derive(Message)]
#[rtype(result = "()")]
pub struct Resume {
    /// The rows that the peers hold so far are compared no more.
    pub accepts_divergence: bool,
    pub responder: Responder,
}

impl Resume {
    pub fn of_call(arguments: &[u8], responder: Responder) -> Result<Self> {
        #[derive(Default, Deserialize)]
        #[serde(default, deny_unknown_fields)]
        struct Options {
            accept_divergence: bool,
        }
        let options = msgpack::items(arguments).next().filter(|first| *first != msgpack::NIL);
        let options =
            options.map_or(Ok(Options::default()), msgpack::deserialize).map_err(|_| {
                Code::ILLEGAL_PARAMS
                    .error("box.ctl.resume takes nothing, or {accept_divergence = true}")
            })?;
        Ok(Self { accepts_divergence: options.accept_divergence, responder })
    }
}

impl ReplicasetManager {
    pub(super) fn change_divergences(&mut self, change: impl FnOnce(&mut Divergences)) {
        let before = self.divergences.clone();
        change(&mut self.divergences);
        if let Some(directory) = self.core.directory.as_ref().filter(|_| self.divergences != before)
            && let Err(failure) = self.divergences.store(directory)
        {
            error!("a restart will forget what is known of divergence: {failure}");
        }
    }

    /// Tarantool takes this node's next rows unchecked, and its last row then matches.
    pub(super) fn note_fork_with_tarantool(&mut self, peer: InstanceUuid, error: &Error) {
        let held = self.core.position().vclock;
        let has_sequel = |fork: &ForkPoint| {
            Some(fork.origin) == self.own_id() || fork.lsn < held.get(fork.origin)
        };
        let is_news = self.membership.id_of(peer).is_some()
            && self.divergences.from(peer, &held, false).is_none();
        if let Some(fork) = ForkPoint::named_by(error).filter(|fork| is_news && has_sequel(fork)) {
            self.change_divergences(|known| {
                known.add(Divergence { peer, cause: Cause::Reused, fork })
            });
            self.dismiss(peer, error.clone());
        }
    }

    fn accept_divergence(&mut self) {
        let mut reached = self.core.position().vclock.replicated();
        let ballots = self.applier_handles.values().filter_map(|handle| handle.ballot.as_ref());
        ballots.for_each(|ballot| reached.merge(&ballot.vclock));
        self.followers.values().for_each(|follower| reached.merge(&follower.subscribed_at));
        warn!("the operator has accepted that rows up to {reached} may differ from the peers'");
        self.change_divergences(|known| known.accept(&reached));
        self.links.forget_divergences();
        self.core.claim(Claim::AcceptDivergence);
    }
}

impl Handler<Resume> for ReplicasetManager {
    type Result = ();

    fn handle(&mut self, Resume { accepts_divergence, responder }: Resume, _: &mut Context<Self>) {
        if accepts_divergence {
            self.accept_divergence();
        }
        for link in self.links.iter().filter(|link| matches!(link.state, LinkState::Stopped(_))) {
            info!("resuming the link to {}", link.address);
        }
        self.retry_links(|link| link.state.error().is_some());
        responder.returns(Ok(None));
    }
}

impl Handler<PeerJoined> for ReplicasetManager {
    type Result = ();

    fn handle(&mut self, PeerJoined(peer): PeerJoined, _: &mut Context<Self>) {
        self.change_divergences(|known| known.forget(|other| other == peer));
        self.unchecked.remove(&peer);
    }
}
