//! Two processes that run as one member, from copies of one directory.

use std::time::Duration;

use actix::prelude::*;

use super::{Handover, ReplicasetManager};
use crate::client::{Remote, within};
use crate::config::Address;
use crate::proto::replication::{Attach, Ballot};
use crate::proto::{Code, Error, RunId};
use crate::replication::admission;
use crate::replication::gate::TWIN_REMEDY;
use crate::replication::links::LinkId;
use crate::txn::Claim;

/// For the node that a link leads to, which may well be dead.
const TIMEOUT: Duration = Duration::from_secs(1);

/// Whether this node must leave the writing to its twin. One that already writes goes on, unless the
/// twin writes too and was there first.
fn yields(own: RunId, is_starting: bool, twin: &Ballot) -> bool {
    twin.is_booted && (is_starting || twin.is_writable() && twin.run < Some(own))
}

impl ReplicasetManager {
    /// For a link that has reached another process with this node's UUID. Gives the link's error.
    pub(super) fn meet_twin(&mut self, link: LinkId, ballot: &Ballot) -> Error {
        let is_starting = self.awaited_quorum.is_some();
        if let Some(handle) = self.applier_handles.get_mut(&link) {
            handle.is_twin |= yields(self.core.run, is_starting, ballot);
        }
        Code::CFG.error(format!("it is a twin of this node, with the same UUID; {TWIN_REMEDY}"))
    }

    /// A twin counts even once it is down, since it may hold rows under this node's next LSNs.
    pub(super) fn review_twins(&mut self) {
        let is_twin = |id| self.applier_handles.get(id).is_some_and(|handle| handle.is_twin);
        let link = self.links.iter().find(|link| is_twin(&link.id));
        let twin = link.map(|link| link.address.endpoint.to_string());
        if self.twin != twin {
            self.twin.clone_from(&twin);
            self.core.claim(Claim::TwinFound(twin));
        }
    }

    /// Where this node follows another run of the member that subscribes, and the subscriber's own run.
    pub(super) fn other_run_of(&self, request: &Attach) -> Option<(Address, RunId)> {
        let Attach::Subscribe(subscribe) = request else { return None };
        let run = subscribe.extras.as_ref()?.run?;
        let mut working = self.links.iter().filter(|link| link.state.is_working());
        let link = working.find(|link| link.peer == Some(subscribe.instance))?;
        let followed = self.applier_handles.get(&link.id)?.ballot.as_ref()?.run;
        (followed != Some(run)).then(|| (link.address.clone(), run))
    }

    /// The member may merely have restarted, so its address is asked who runs there now.
    pub(super) fn serve_unless_twin(
        &mut self,
        handover: Handover,
        (address, run): (Address, RunId),
        ctx: &mut Context<Self>,
    ) {
        let peer = handover.attached.request.instance();
        let ask = async move {
            let mut remote = Remote::greeted(&address, TIMEOUT).await?;
            let ballot = remote.ballot().await?;
            Ok::<_, Error>(remote.greeting.instance == peer && ballot.run != Some(run))
        };
        let asked = within(TIMEOUT, "asking", ask).into_actor(self);
        ctx.spawn(asked.map(|is_twin, manager, ctx| match is_twin {
            Ok(true) => manager.refuse(handover, admission::duplicate()),
            _ => manager.serve(handover, ctx),
        }));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_running_master_yields_only_to_an_older_twin_that_writes() {
        let twin =
            |run, is_read_only| Ballot { is_booted: true, is_read_only, run, ..Ballot::default() };
        let (older, own, younger) = (Some(RunId(1)), RunId(2), Some(RunId(3)));
        assert!(yields(own, true, &twin(younger, true)));
        assert!(yields(own, false, &twin(older, false)));
        assert!(yields(own, false, &twin(None, false)));
        assert!(!yields(own, false, &twin(older, true)));
        assert!(!yields(own, false, &twin(younger, false)));
        assert!(!yields(own, true, &Ballot::default()));
    }
}
