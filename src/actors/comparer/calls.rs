//! Answering those who compare their data with this node's, and carrying out their repairs.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::rc::Rc;
use std::time::Duration;

use super::Shared;
use super::local::LogTail;
use crate::actors::messages::{CompareCall, SessionAddress};
use crate::diff::Cut;
use crate::proto::comparison::{self, Array, At, Finding, Query, Repair, Repaired};
use crate::proto::{Code, Result, SpaceId};
use crate::storage::files::WalPosition;
use crate::storage::{Lease, Touched};
use crate::txn::{Answer, ComparisonCall, Environment, Question, SessionId};

/// So many connections may have a cut at a time. Each member that follows this node needs one.
const MAX_CUTS: usize = 64;
/// The cuts of closed connections are looked for this often.
const SWEEP_PERIOD: Duration = Duration::from_millis(100);
const MAX_WAIT: Duration = Duration::from_secs(86_400);

struct Held {
    cut: Cut,
    start: WalPosition,
    session: SessionAddress,
    lease: Lease,
    /// A repair follows the log for the keys that are written after the cut.
    written: Option<(LogTail, Touched)>,
}

/// A cut is not among these while a call works on it.
#[derive(Default)]
pub struct Cuts {
    by_session: RefCell<BTreeMap<SessionId, Held>>,
    is_swept: Cell<bool>,
}

impl Shared {
    pub(super) async fn serve(
        self: Rc<Self>,
        CompareCall { call, id, session, token }: CompareCall,
    ) {
        let mut held = self.cuts.by_session.borrow_mut().remove(&id);
        let finding = match call {
            ComparisonCall::Query(query) => self.answer(query, &mut held, session).await,
            ComparisonCall::Repair(repair) => self.repair(repair, &mut held).await,
        };
        self.cuts.by_session.borrow_mut().extend(held.map(|held| (id, held)));
        token.deliver(finding.map(|finding| Some(comparison::encode(&finding))));
        if !self.cuts.is_swept.replace(true) {
            self.sweep().await;
        }
    }

    /// A cut also goes when writes wait for the old data that it holds.
    async fn sweep(&self) {
        while !self.cuts.by_session.borrow().is_empty() {
            tokio::time::sleep(SWEEP_PERIOD).await;
            self.cuts
                .by_session
                .borrow_mut()
                .retain(|_, it| it.session.connected() && !it.lease.is_revoked());
        }
        self.cuts.is_swept.set(false);
    }

    async fn answer(
        &self,
        query: Query,
        held: &mut Option<Held>,
        session: Option<SessionAddress>,
    ) -> Result<Finding> {
        match query {
            Query::Close => *held = None,
            Query::Open { replicaset, covering, wait } => {
                *held = None;
                if replicaset.is_some()
                    && replicaset == self.local.node.events().membership.replicaset
                {
                    self.local.reach(&covering.0, wait.min(MAX_WAIT)).await;
                }
                if self.cuts.by_session.borrow().len() >= MAX_CUTS {
                    return Err(Code::LOADING
                        .error(format!("{MAX_CUTS} comparisons are under way; try again later")));
                }
                let (cut, start) = self.local.open_cut().await?;
                let (outline, lease) = (cut.outline(), cut.database().lease());
                *held = session.map(|session| Held { cut, start, session, lease, written: None });
                return Ok(Finding::Outline(outline));
            }
            Query::Advance { goal, wait } => {
                let Held { cut, start, .. } = opened(held)?;
                self.local.advance(cut, start, &goal.0, wait.min(MAX_WAIT)).await?;
                return Ok(Finding::Outline(cut.outline()));
            }
            Query::Written(keys) => {
                let keys = keys.iter().map(|(space, key)| (*space, key));
                return self.written_since(opened(held)?, None, keys).map(Finding::Written);
            }
            query => return opened(held)?.cut.answer(&query),
        }
        Ok(Finding::Nothing)
    }

    async fn repair(&self, repair: Repair, held: &mut Option<Held>) -> Result<Finding> {
        let carry_out =
            async |repair| match self.local.ask(Question::Repair(Box::new(repair))).await? {
                Answer::Repaired(outcomes) => Ok::<_, crate::proto::Error>(outcomes),
                _ => panic!("a repair is answered with its outcomes"),
            };
        match repair {
            Repair::Rows { differences, spares_after, replicates } => {
                let keys = differences.iter().map(|it| (it.space, &it.key));
                let is_written = self.written_since(opened(held)?, spares_after, keys)?;
                let quiet = differences
                    .into_iter()
                    .zip(&is_written)
                    .filter(|(_, is_written)| !**is_written);
                let differences = quiet.map(|(difference, _)| difference).collect();
                let outcomes =
                    carry_out(Repair::Rows { differences, spares_after: None, replicates }).await?;
                return Ok(Finding::Repaired(Repaired::among_spared(outcomes, is_written)));
            }
            Repair::Skip(goal) => {
                while !self.local.node.position().vclock.covers(&goal.0) {
                    carry_out(Repair::Skip(goal.clone())).await?;
                }
            }
            fixups => _ = carry_out(fixups).await?,
        }
        Ok(Finding::Nothing)
    }

    /// A write that leaves a key's value as it was is newer than the cut all the same.
    fn written_since<'a>(
        &self,
        held: &mut Held,
        spares_after: Option<At>,
        keys: impl Iterator<Item = (SpaceId, &'a Array)>,
    ) -> Result<Vec<bool>> {
        let after = spares_after
            .map_or_else(|| held.cut.vclock().clone(), |it| it.0.common(held.cut.vclock()));
        let (tail, touched) = match &mut held.written {
            Some(written) => written,
            None if after.covers(&held.start.vclock) => {
                held.written.insert((self.local.tail_at(&held.start)?, Touched::default()))
            }
            None => held.written.insert((self.local.tail_after(&after)?, Touched::default())),
        };
        self.local.note_touched(tail, &held.cut, &after, touched)?;
        let is_written = |(space, key): (_, &Array)| {
            held.cut.space(space).is_some_and(|space| touched.contains(space, key.bytes()))
        };
        Ok(keys.map(is_written).collect())
    }
}

fn opened(held: &mut Option<Held>) -> Result<&mut Held> {
    held.as_mut().ok_or_else(|| {
        Code::MEMORY_ISSUE.error("The comparison is not open, or held too much old data while writes waited; try again, or raise memtx_memory")
    })
}
