//! Joining again while the node runs. Its links are closed meanwhile, and it is read until the very end.

use std::time::{Duration, Instant};

use tracing::{info, warn};

use super::join::{JoinFailure, Joined, join};
use crate::actors::checkpointer::{PauseCheckpoints, StartCheckpoints, blocking};
use crate::actors::manager::DismissRelays;
use crate::actors::wal_writer::{OpenLog, SealLog};
use crate::actors::{Core, Death, ask, stopping};
use crate::client::Remote;
use crate::config::Address;
use crate::proto::{Code, Error, Result, Vclock};
use crate::storage::files::divergences::Divergences;
use crate::storage::files::{FileError, rejoin};
use crate::storage::{Database, Visibility};
use crate::txn::{Input, Question, Replacement};

const POLL_INTERVAL: Duration = Duration::from_millis(50);

pub struct Order {
    pub source: Address,
    pub is_anonymous: bool,
    pub ground: RejoinReason,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum RejoinReason {
    Behind,
    Operator,
    /// The source has the PROMOTE of a later term.
    Outdated,
}

impl RejoinReason {
    /// The rows that the source lacks are given up.
    pub fn drops_rows(self) -> bool {
        self != Self::Behind
    }
}

/// After an error the node goes on with its old data, or is stopping.
pub async fn rejoin(core: &Core, order: &Order) -> Result<Divergences> {
    let outcome = async {
        let mut config = core.config.clone();
        let Joined { database, lineage, .. } = tokio::select! {
            fetched = fetch(core, order) => fetched?,
            _ = config.wait_for(|config| !config.replication.contains(&order.source)) => {
                return Err(Code::CFG.error("it has been taken off 'replication'"));
            }
        };
        let (mut database, inherited) = (Box::new(database), Divergences::inherited(lineage.holes));
        ask(|reply| core.manager.do_send(DismissRelays(reply))).await?;
        ask(|reply| core.checkpointer.do_send(PauseCheckpoints(reply))).await?;
        let exchanged =
            exchange(core, &mut database, inherited.clone(), order.ground.drops_rows()).await;
        let current = match &exchanged {
            Ok(_) => database.membership(Visibility::Committed).clone(),
            Err(_) => core.events.borrow().membership.clone(),
        };
        _ = core
            .checkpointer
            .send(StartCheckpoints { peers: current.others(core.instance), is_new: false })
            .await;
        exchanged.map(|old| (database, (old, inherited)))
    };
    let (replacement, outcome) = match outcome.await {
        Ok((database, old)) => {
            (Some(Replacement { database, is_forced: order.ground.drops_rows() }), Ok(old))
        }
        Err(failure) => (None, Err(failure)),
    };
    core.store.send(Input::Thaw(replacement)).await.map_err(|_| stopping())?;
    // The old data is freed here, and not on the Store's thread.
    outcome.map(|(_, inherited)| inherited)
}

async fn fetch(core: &Core, Order { source, is_anonymous, ground }: &Order) -> Result<Joined> {
    let is_forced = ground.drops_rows();
    core.ask_store(Question::Freeze, drop).await?;
    let held = core.position();
    if !is_forced {
        await_cover(core, source, &held.vclock).await?;
    }
    let joined = join(core, source, *is_anonymous).await.map_err(JoinFailure::into_error)?;
    let Joined { database, lineage, .. } = &joined;
    let ours = core.events.borrow().membership.replicaset;
    if let Some((ours, theirs)) = ours.zip(database.membership(Visibility::Latest).replicaset)
        && ours != theirs
    {
        return Err(Error::other_replicaset(ours, theirs));
    }
    let (ownership, own) = (database.limbo().ownership(), core.raft_state.borrow().queue_term);
    if *ground == RejoinReason::Outdated && (ownership.is_imposed || ownership.term <= own) {
        return Err(
            Code::LOADING.error("its data is not of a leader who was elected after this node's")
        );
    }
    if !is_forced {
        held.stamps.check_all(&lineage.stamps)?;
        check_cover(database.vclock(Visibility::Latest), &held.vclock)?;
    }
    Ok(joined)
}

/// This node's last rows may still be on their way there.
async fn await_cover(core: &Core, source: &Address, held: &Vclock) -> Result<()> {
    let (time_limit, started) = (core.config().disconnect_timeout(), Instant::now());
    let mut remote = Remote::greeted(source, time_limit).await?;
    loop {
        match check_cover(&remote.ballot().await?.vclock, held) {
            Err(_) if started.elapsed() < time_limit => tokio::time::sleep(POLL_INTERVAL).await,
            outcome => return outcome,
        }
    }
}

fn check_cover(theirs: &Vclock, ours: &Vclock) -> Result<()> {
    match theirs.covers(ours) {
        true => Ok(()),
        false => Err(Code::LOADING.error(format!(
            "it is at {theirs}, and lacks rows of this node at {}",
            ours.replicated()
        ))),
    }
}

/// Puts `database` in the place of the old data on the disk, and returns that.
async fn exchange(
    core: &Core,
    database: &mut Database,
    inherited: Divergences,
    is_forced: bool,
) -> Result<Box<Database>> {
    let old = core.suspend_store().await?;
    for (space, count) in database.take_over_from(&old) {
        warn!(
            "{count} tuples of the local space {space:?} do not fit the new schema, and are only in the old files"
        );
    }
    let view = database.view();
    let open = OpenLog(view.vclock.clone(), view.stamps.clone());
    let staged = blocking(core, move |core| {
        let Some(directory) = &core.directory else { return Ok(Ok(())) };
        match rejoin::stage(directory, core.instance, &view, &inherited, &core.cancel) {
            Err(failure) if !rejoin::is_decided(directory)? => Ok(Err(failure)),
            _ => Ok(Ok(())),
        }
    });
    let switch = async {
        if let Err(undecided) = staged.await? {
            return Ok(Err(undecided));
        }
        // The old log is to be set aside, so it matters little whether it ends well.
        _ = core.wal.send(SealLog).await;
        let finish = move |core: &Core| {
            core.directory.iter().try_for_each(|directory| {
                rejoin::finish(directory)?;
                if is_forced { rejoin::accept_losses(directory) } else { Ok(()) }
            })
        };
        blocking(core, finish).await?;
        core.wal.send(open).await.map_err(|_| FileError::Cancelled)?.map(Ok)
    };
    match switch.await {
        Ok(outcome) => outcome.map(drop)?,
        Err(failure) => {
            _ = core.deaths.send(Death::Rejoin(failure));
            return std::future::pending().await;
        }
    }
    info!(vclock = %database.vclock(Visibility::Committed), "this node has joined again");
    Ok(old)
}
