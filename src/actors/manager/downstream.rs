//! The manager's side of the followers: admitting them, and keeping a relay for each.

use actix::prelude::*;
use tokio::sync::watch;
use tracing::{debug, info, warn};

use super::{AwaitRelays, Handover, RelayEnded, ReplicasetManager};
use crate::actors::checkpointer::{HoldOnlyFor, SeeOff};
use crate::actors::relay::{self, Downstream, Relay};
use crate::actors::{Thread, stopping};
use crate::client::Connection;
use crate::proto::replication::Attach;
use crate::proto::{Code, Error, InstanceUuid, Result};
use crate::replication::admission::{self, Master};
use crate::replication::enrolment::Enrolment;

/// A peer that has joined or subscribed since this node started.
#[derive(Default)]
pub struct Follower {
    pub relay: Option<RelayHandle>,
    /// Why its last relay ended.
    pub error: Option<Error>,
}

pub struct RelayHandle {
    /// `None` while it joins.
    pub downstream: watch::Receiver<Option<Downstream>>,
    pub is_anonymous: bool,
    _thread: Thread,
}

impl ReplicasetManager {
    fn served(&self) -> Vec<InstanceUuid> {
        self.followers
            .iter()
            .filter(|(_, follower)| follower.relay.is_some())
            .map(|(peer, _)| *peer)
            .collect()
    }

    pub(super) fn anonymous_followers(&self) -> impl Iterator<Item = (&InstanceUuid, &Follower)> {
        self.followers
            .iter()
            .filter(|(_, follower)| follower.relay.as_ref().is_some_and(|relay| relay.is_anonymous))
    }

    fn admit(&self, request: &Attach) -> Result<Thread> {
        if !self.is_running() {
            return Err(stopping());
        }
        let config = self.core.config();
        let master = Master {
            instance: self.core.instance,
            membership: &self.membership,
            wal_mode: config.wal_mode,
            is_anonymous: self.enrolment != Enrolment::Member,
            is_partial: !config.replication_spaces.is_empty(),
            served: &self.served(),
            anonymous_count: self.anonymous_followers().count(),
        };
        admission::admit(&master, request)?;
        Ok(Thread::start("relay")?)
    }

    /// A peer counts for as long as it is a member or is being served.
    pub(super) fn forget_departed_followers(&mut self) {
        self.followers.retain(|peer, follower| {
            follower.relay.is_some() || self.membership.id_of(*peer).is_some()
        });
        let members = self.membership.members.values().map(|member| member.uuid);
        self.core.checkpointer.do_send(HoldOnlyFor(members.chain(self.served()).collect()));
    }

    fn report_if_relays_ended(&mut self) {
        if self.served().is_empty() {
            self.awaiting_relays.take().into_iter().for_each(|reply| _ = reply.send(()));
        }
    }
}

impl Handler<Handover> for ReplicasetManager {
    type Result = ();

    fn handle(&mut self, handover: Handover, _: &mut Context<Self>) {
        let (peer, address) = (handover.attached.request.instance(), &handover.address);
        let thread = match self.admit(&handover.attached.request) {
            Ok(thread) => thread,
            Err(error) => {
                // It will ask again and again, and its own log says why it is refused.
                debug!(%peer, %address, "refused a replica: {error}");
                let (Handover { socket, input, attached, .. }, patience) =
                    (handover, self.core.config().patience());
                let Ok(socket) = socket.attach() else { return };
                actix_rt::spawn(async move {
                    relay::refuse(Connection::new(socket, input), &attached, error, patience).await
                });
                return;
            }
        };
        self.note_request(&handover.attached.request, handover.attached.is_believed());
        let follower = self.followers.entry(peer).or_default();
        let is_retrying_gap =
            follower.error.as_ref().is_some_and(|error| error.code == Code::XLOG_GAP);
        follower.error.take_if(|_| !is_retrying_gap);
        match &handover.attached.request {
            Attach::Join(_) => info!(%peer, %address, "a replica is joining"),
            Attach::Fetch(_) => info!(%peer, %address, "an anonymous replica is fetching the data"),
            Attach::Register(..) => {}
            // They may be many, and nothing is remembered of them by which to log a failure only once.
            Attach::Subscribe(request) if request.is_anonymous => {
                debug!(%peer, %address, "an anonymous replica subscribed")
            }
            // It comes back every second until the gap is closed, and the gap is logged once.
            Attach::Subscribe(_) if is_retrying_gap => {}
            Attach::Subscribe(request) => {
                info!(%peer, %address, vclock = %request.vclock, "a replica subscribed")
            }
        }
        let (is_anonymous, (sender, downstream)) =
            (handover.attached.request.is_anonymous(), watch::channel(None));
        thread.start_actor(Relay::new(
            self.core.clone(),
            handover,
            self.membership.clone(),
            sender,
        ));
        follower.relay = Some(RelayHandle { downstream, is_anonymous, _thread: thread });
    }
}

impl Handler<RelayEnded> for ReplicasetManager {
    type Result = ();

    fn handle(&mut self, RelayEnded { peer, outcome }: RelayEnded, ctx: &mut Context<Self>) {
        let follower = self.followers.entry(peer).or_default();
        let was_anonymous = follower.relay.take().is_some_and(|relay| relay.is_anonymous);
        if was_anonymous {
            self.core.checkpointer.do_send(SeeOff(peer));
        }
        let previous = std::mem::replace(&mut follower.error, outcome.as_ref().err().cloned());
        match outcome {
            Ok(Some(handover)) => self.handle(*handover, ctx),
            Err(error) if was_anonymous => {
                debug!(%peer, "an anonymous replica's relay ended: {error}")
            }
            Err(error) if previous.as_ref() != Some(&error) => {
                warn!(%peer, "a relay ended: {error}")
            }
            _ => {}
        }
        self.forget_departed_followers();
        self.report_if_relays_ended();
    }
}

impl Handler<AwaitRelays> for ReplicasetManager {
    type Result = ();

    fn handle(&mut self, AwaitRelays(reply): AwaitRelays, _: &mut Context<Self>) {
        self.awaiting_relays = Some(reply);
        self.report_if_relays_ended();
    }
}
