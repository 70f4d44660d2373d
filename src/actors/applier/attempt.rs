//! One connection of a link, from the greeting to the answer to SUBSCRIBE.

use std::convert::Infallible;

use tokio::sync::watch;

use super::follow::{Phase, SubscribeStart, follow, stale_subscription};
use super::{Upstream, join};
use crate::actors::manager::{Identified, LinkSubscribed, RegisterAnswered, SubscribePermit};
use crate::actors::store::PeerHolds;
use crate::actors::{Core, stopping};
use crate::client::Remote;
use crate::config::Address;
use crate::proto::replication::{Ballot, Extras, Join, Lineage, Subscribe, Subscribed};
use crate::proto::{Code, Error, ForkPoint, ReplicaId, Vclock, Version};
use crate::replication::links::{Failure, LinkId, LinkState};
use crate::replication::probes::{self, Held, Probes};
use crate::replication::registration::Approach;
use crate::storage::Author;
use crate::storage::Dialect;
use crate::storage::files::WalPosition;
use crate::txn::Accuracy;

/// With this many doublings, a Tarantool master is waited for a thousand times as long.
const MAX_TIMEOUTS: u32 = 10;

#[derive(Clone)]
pub struct Attempt {
    pub core: Core,
    pub link: LinkId,
    pub address: Address,
    pub upstream: watch::Sender<Upstream>,
    pub retry_state: RetryState,
}

/// What earlier attempts have taught about a Tarantool master.
#[derive(Debug, Default, Clone, Copy)]
pub struct RetryState {
    has_compared: bool,
    /// In a row. A gap may lie in no rows but those that were asked for again.
    gaps: u32,
    /// Since the link last caught up.
    timeouts: u32,
}

impl RetryState {
    /// `reached` is how far the attempt came.
    pub fn learn(&mut self, failure: &LinkState, reached: Phase) {
        let code = failure.error().map(|error| error.code);
        self.has_compared =
            (self.has_compared || reached > Phase::Subscribed) && code != Some(Code::SPLIT_BRAIN);
        self.gaps =
            if code == Some(Code::XLOG_GAP) && !self.skips_probes() { self.gaps + 1 } else { 0 };
        let earlier = if reached == Phase::Follow { 0 } else { self.timeouts };
        self.timeouts = MAX_TIMEOUTS
            .min(earlier + u32::from(code == Some(Code::TIMEOUT) && reached > Phase::Connecting));
    }

    /// Not after one gap, which may come of a ballot that was out of date.
    fn skips_probes(&self) -> bool {
        self.gaps == 2
    }

    /// For how many timeouts the master may be silent though it is up and has rows to send.
    pub fn excuses(&self) -> u32 {
        (1 << self.timeouts) - 1
    }
}

impl Attempt {
    pub async fn run(self) -> Result<Infallible, Failure> {
        let Self { core, link, address, .. } = &self;
        let mut remote = Remote::greeted(address, core.config().disconnect_timeout()).await?;
        let (peer, version) = (remote.greeting.instance, remote.greeting.version);
        let ballot = remote.ballot().await?;
        let identified = Identified { link: *link, peer, version, ballot: ballot.clone() };
        let Some(permit) = core.manager.send(identified).await.map_err(|_| stopping())? else {
            // The manager is closing this link.
            return std::future::pending().await;
        };
        let permit = permit?;
        remote.log_in(address).await?;
        match permit.approach {
            Approach::Register => self.register(&mut remote).await?,
            Approach::Wait => {
                return Err(Code::LOADING
                    .error("waiting for a writable member to register this node")
                    .into());
            }
            Approach::Member | Approach::Anonymous => {}
        }

        // The peer may have been loading, and probes and rejoins go by where it really is.
        let ballot = remote.ballot().await?;
        let held = core.position();
        let (request, probes) = self.request(&held, &ballot, &permit);
        let Subscribed { master, replicaset, vclock: offered, lineage, .. } =
            Subscribed::decode(&remote.request(|out| request.encode(out)).await?)?;
        if let Some(theirs) = replicaset.filter(|theirs| *theirs != permit.replicaset) {
            return Err(Error::other_replicaset(permit.replicaset, theirs).into());
        }
        let (ours, accepted) = (&permit.holes, &permit.accepted);
        let holes = lineage.as_ref().map(|Lineage { holes: theirs, .. }| {
            (
                ours.filled_at(&offered, theirs, accepted),
                theirs.filled_at(&held.vclock, ours, accepted),
            )
        });
        let (here, there) = holes.unwrap_or_default();
        let fills_hole = here.is_some() && there.is_none();
        core.manager.do_send(LinkSubscribed {
            link: *link,
            peer_id: master,
            ballot: ballot.clone(),
            fills_hole,
        });
        if request.is_anonymous {
            check_not_ahead(&held.vclock, master, &offered, &ballot, &permit.accepted)?;
        }
        let holds = PeerHolds { peer, vclock: offered.clone(), accuracy: Accuracy::Exact };
        core.store.send(holds).await.map_err(|_| stopping())?.map_err(Error::from)?;
        let hole = there
            .map(|hole| hole.in_data_of(peer))
            .or(here.map(|hole| hole.in_data_of(core.instance)));
        hole.map_or(Ok(()), Err)?;
        let Upstream { wanted, .. } = self.upstream.send_replace(Upstream {
            offered: Some(offered.clone()),
            phase: Phase::Subscribed,
            ..Upstream::default()
        });

        let theirs = lineage.unwrap_or_default().stamps.after(&permit.accepted);
        let ours = held.stamps.after(&permit.accepted);
        probes::compare_last_rows(&ours, &theirs, &ballot.oldest_vclock).map_err(Error::from)?;
        if wanted.is_some_and(|(own, lsn)| offered.get(own) < lsn) {
            return Err(stale_subscription());
        }
        let is_author = |origin| origin == master || Some(origin) == permit.scope.own;
        let passed = theirs
            .iter()
            .filter(|stamp| is_author(stamp.origin) && stamp.lsn < held.vclock.get(stamp.origin));
        let subscribe_start = SubscribeStart {
            offered,
            oldest: ballot.oldest_vclock.clone(),
            probes,
            unchecked: passed.copied().collect(),
            unsettled: permit.unsettled,
            dialect: Dialect::new(version, Author::new(ballot.is_lycosa, ballot.is_first_lycosa())),
            is_lycosa: ballot.is_lycosa,
            own: permit.scope.own,
            master: (master, peer),
            held,
        };
        follow(&self, subscribe_start, &mut remote.connection).await
    }

    fn request(
        &self,
        WalPosition { vclock, stamps, .. }: &WalPosition,
        ballot: &Ballot,
        permit: &SubscribePermit,
    ) -> (Subscribe, Probes) {
        let (accepted, mut scope) = (&permit.accepted, permit.scope.clone());
        scope.has_others = !self.retry_state.has_compared;
        let (probes, vclock) = match ballot.is_lycosa || self.retry_state.skips_probes() {
            true => (Probes::default(), vclock.clone()),
            false => Probes::plan(&Held { vclock, stamps, accepted }, ballot, scope),
        };
        let extras = Extras {
            lineage: Lineage { stamps: stamps.after(accepted), holes: permit.holes.clone() },
            heartbeat_period: self.core.config().replication_timeout,
            run: Some(self.core.run),
            is_master_former: permit.is_master_former,
        };
        let request = Subscribe {
            replicaset: Some(permit.replicaset),
            instance: self.core.instance,
            vclock,
            version: Version::OURS,
            // This node's own id is never filtered out: whether it has lost rows, only the peer can tell.
            filter: Vec::new(),
            is_anonymous: permit.approach == Approach::Anonymous,
            extras: ballot.is_lycosa.then_some(extras),
        };
        (request, probes)
    }

    async fn register(&self, remote: &mut Remote) -> Result<(), Error> {
        let core = &self.core;
        let join = Join::by(core.instance, core.config().instance_name.clone());
        let outcome = join::register(remote, join, core.position().vclock).await;
        let has_id = match outcome.as_ref().map_err(|error| error.code) {
            Ok(()) | Err(Code::REPLICA_NOT_ANON) => true,
            Err(
                Code::READONLY
                | Code::ACCESS_DENIED
                | Code::REPLICA_MAX
                | Code::UNSUPPORTED
                | Code::INSTANCE_NAME_DUPLICATE,
            ) => false,
            Err(_) => return outcome,
        };
        core.manager.do_send(RegisterAnswered { has_id });
        outcome
    }
}

/// A member's position turns its master read-only. Nobody heeds an anonymous replica's.
fn check_not_ahead(
    held: &Vclock,
    master: ReplicaId,
    offered: &Vclock,
    ballot: &Ballot,
    accepted: &Vclock,
) -> Result<(), Error> {
    let (ours, theirs) = (held.get(master), offered.get(master));
    match ballot.is_writable() {
        _ if master == ReplicaId::LOCAL || ours <= theirs.max(accepted.get(master)) => Ok(()),
        true => Err(ForkPoint { origin: master, lsn: theirs.next() }.because("that member has lost the row, and takes writes")),
        false => Err(Code::LOADING.error(format!(
            "this replica has the master's rows up to LSN {ours}, and the master only to {theirs}; it may yet get them back"
        ))),
    }
}
