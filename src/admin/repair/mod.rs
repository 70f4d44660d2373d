//! `lycosa repair`: making one node's rows equal to another's, while both serve.
//!
//! Each round compares the two at one position, and changes the target's rows that differ. A row that has been written
//! since is left for the next round. The rounds end with one that finds no difference.

mod divergence;
mod node;

use std::fs::OpenOptions;
use std::io::Write as _;
use std::path::PathBuf;
use std::time::{Duration, SystemTime};

use super::{Target, invalid};
use crate::diff::{self, Comparison, Side, SpacePair};
use crate::proto::Code;
use crate::proto::comparison::{self, At, Difference, Finding, Query, REPAIR, Repaired};
use crate::storage::files::conflicts;
use crate::storage::schema::system;
use crate::storage::{Incident, Replacement};
use crate::typed::{Error, ErrorKind, Result};
use node::Node;

/// A space that the target lacks takes three rounds: for its definition, for its rows, and to see that all is done.
const MAX_ROUNDS: usize = 10;
/// The rounds end after so many in a row that change nothing.
const MAX_IDLE_ROUNDS: usize = 3;
/// One request changes at most so many rows.
const BATCH_LEN: usize = 1024;

/// What to repair.
pub struct Repair {
    /// This node's rows are right.
    pub source: Target,
    /// This node's rows are changed.
    pub target: Target,
    /// An empty list means all spaces.
    pub spaces: Vec<String>,
    /// A node that lacks rows of the other is waited for until it has got none for this long.
    pub wait: Duration,
    /// Nothing is changed.
    pub is_dry_run: bool,
    /// The rows that a Tarantool loses are appended to this file. A lycosa node has its own journal.
    pub journal: PathBuf,
}

/// What a repair has done.
#[derive(Debug, Default)]
pub struct RepairReport {
    /// So many rows have been changed, or in a dry run would be.
    pub changed: u64,
    /// So many still differed in the last round, and this is why one of them did.
    pub remaining: Option<(u64, String)>,
    /// The link between the two had diverged.
    pub was_diverged: bool,
    /// The rows that the target has lost are in this file.
    pub journal: Option<String>,
}

/// How the target's rows are changed.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Way {
    /// A lycosa node changes them itself. The changes go to its peers only if the source is of another replica set.
    Call { replicates: bool },
    /// A Tarantool master runs a script.
    Script,
    /// A Tarantool replica gets them as the source's fixups.
    Fixups,
}

struct Run<'a, F> {
    repair: &'a Repair,
    source: Node,
    target: Node,
    /// The source is a Tarantool, and will get the target's side of a fork.
    source_takes_fork: bool,
    report: RepairReport,
    show: F,
}

impl Repair {
    /// `show` is given each row that is changed.
    pub async fn run(&self, show: impl FnMut(&SpacePair, &Difference)) -> Result<RepairReport> {
        let (source, target) =
            tokio::try_join!(Node::open(&self.source), Node::open(&self.target))?;
        if source.status.uuid == target.status.uuid && source.status.run == target.status.run {
            return Err(invalid("the source and the target are the same node"));
        }
        if target.status.sharding.is_some()
            && source.status.cluster.uuid != target.status.cluster.uuid
        {
            return Err(invalid(
                "the target is of a sharded cluster, and the source of another replica set, which has other buckets; name two members of one set",
            ));
        }
        let forks = Vec::from_iter(source.forks_with(&target).chain(target.forks_with(&source)));
        let report = RepairReport { was_diverged: !forks.is_empty(), ..RepairReport::default() };
        let mut run = Run { repair: self, source, target, source_takes_fork: false, report, show };
        if !forks.is_empty() {
            run.end_divergence(forks).await?;
            if self.is_dry_run {
                return Ok(run.report);
            }
        }
        let mut idle_rounds = 0;
        for _ in 0..MAX_ROUNDS {
            let (mut comparison, before) = (self.compare(self.wait).await?, run.report.changed);
            if let [ours, theirs] = comparison.positions()
                && ours != theirs
                && comparison.is_one_replicaset()
            {
                return Err(Error::new(
                    ErrorKind::Unavailable,
                    format!(
                        "the source is at {ours} and the target at {theirs}, and replication does not bring them level, so \
                     newer writes cannot be told from wrong ones; mend the links that `lycosa status` reports, or use `lycosa rejoin`"
                    ),
                ));
            }
            let has_found = run.round(&mut comparison, None).await?;
            idle_rounds = if run.report.changed == before { idle_rounds + 1 } else { 0 };
            if !has_found && self.spaces.is_empty() && run.report.changed > 0 {
                run.source.wait_until_cleared(run.target.status.uuid).await;
                run.target.wait_until_cleared(run.source.status.uuid).await;
            }
            if !has_found || self.is_dry_run || idle_rounds == MAX_IDLE_ROUNDS {
                return Ok(run.report);
            }
        }
        run.report
            .remaining
            .get_or_insert((1, "rows go on differing after they are changed".into()));
        Ok(run.report)
    }

    async fn compare(&self, wait: Duration) -> Result<Comparison> {
        Comparison::of([&self.source.address, &self.target.address], wait).await
    }
}

impl<F: FnMut(&SpacePair, &Difference)> Run<'_, F> {
    /// Returns whether it has found a difference.
    async fn round(
        &mut self,
        comparison: &mut Comparison,
        spares_after: Option<At>,
    ) -> Result<bool> {
        let (way, mut has_found) = (self.way(comparison), false);
        self.report.remaining = None;
        for space in comparison.spaces(&self.repair.spaces)? {
            if !space.is_comparable() || !space.has_one_name() {
                // In one replica set, the rows of the system spaces have just mended that.
                let is_empty = space.presence() == [true; 2] || comparison.is_one_replicaset();
                let lacker = if space.presence()[0] { "target" } else { "source" };
                let problem = if is_empty {
                    "has another name or key on each node".into()
                } else {
                    format!("is not on the {lacker}")
                };
                self.leave(1, format!("space {:?} {problem}", space.name()));
                has_found = true;
                continue;
            }
            let mut search = space.differences();
            while let Some(differences) = comparison.next(&mut search).await? {
                has_found = true;
                for batch in differences.chunks(BATCH_LEN) {
                    let outcomes = match self.repair.is_dry_run {
                        true => vec![Repaired::Done; batch.len()],
                        false => {
                            self.change(
                                way.clone()?,
                                &space,
                                batch,
                                (&mut comparison.sides, spares_after.clone()),
                            )
                            .await?
                        }
                    };
                    self.count(&space, batch, outcomes);
                }
            }
        }
        Ok(has_found)
    }

    fn way(&self, comparison: &Comparison) -> Result<Way> {
        let (source, is_one_replicaset) = (&self.source, comparison.is_one_replicaset());
        match () {
            () if self.target.is_lycosa() => Ok(Way::Call { replicates: !is_one_replicaset }),
            () if !self.target.status.ro => Ok(Way::Script),
            () if source.is_lycosa() && !source.status.ro && is_one_replicaset => Ok(Way::Fixups),
            () => Err(Error::new(
                ErrorKind::ReadOnly,
                "the target is a read-only Tarantool; name a lycosa master of its replica set as the source, or make it writable",
            )),
        }
    }

    fn leave(&mut self, count: u64, reason: String) {
        self.report.remaining.get_or_insert((0, reason)).0 += count;
    }

    fn count(&mut self, space: &SpacePair, batch: &[Difference], outcomes: Vec<Repaired>) {
        for (difference, outcome) in batch.iter().zip(outcomes) {
            match outcome {
                Repaired::Done => {
                    self.report.changed += 1;
                    (self.show)(space, difference);
                }
                Repaired::Spared => self.leave(
                    1,
                    "it is written too often; run this again when the load is lower".into(),
                ),
                Repaired::Refused(reason) => self.leave(
                    1,
                    format!("the target refuses a row of space {:?}: {reason}", space.name()),
                ),
            }
        }
    }

    async fn change(
        &mut self,
        way: Way,
        space: &SpacePair,
        batch: &[Difference],
        ([source, side], spares_after): (&mut [Side; 2], Option<At>),
    ) -> Result<Vec<Repaired>> {
        let fixups = |outcomes: &[Repaired]| {
            let done = batch.iter().zip(outcomes).filter(|(_, it)| matches!(it, Repaired::Done));
            comparison::Repair::Fixups(done.map(|(it, _)| (it.space, it.key.clone())).collect())
        };
        let label = &self.repair.target.label;
        let remote = match (way, side) {
            (Way::Call { .. }, Side::Remote(remote)) => remote,
            (Way::Call { .. }, Side::Local(_)) => {
                return Err(Error::new(
                    ErrorKind::Unavailable,
                    format!("{label} waits for a quorum, or is of lycosa's first release"),
                ));
            }
            _ if system::contains(space.id()) => {
                return Ok(vec![
                    Repaired::Refused(
                        "the definitions of a Tarantool are not changed".into()
                    );
                    batch.len()
                ]);
            }
            (Way::Fixups, _) => {
                self.write_journal(space, batch)?;
                let outcomes = vec![Repaired::Done; batch.len()];
                self.source.repair(fixups(&outcomes)).await?;
                return Ok(outcomes);
            }
            (Way::Script, _) => return self.change_by_script(source, space, batch).await,
        };
        let (is_level, replicates) =
            (spares_after.is_none(), way == Way::Call { replicates: true });
        let rows =
            comparison::Repair::Rows { differences: batch.to_vec(), spares_after, replicates };
        let outcomes = match diff::call(remote, REPAIR, &rows)
            .await
            .map_err(|it| Error::from(it).within(label))?
        {
            Finding::Repaired(outcomes) => outcomes,
            other => return Err(other.unexpected().into()),
        };
        self.report.journal =
            self.target.status.conflicts.journal.as_ref().map(ToString::to_string);
        // The changes have no place in the replicated log, so those who read that get them from a master's fixups.
        // On a Tarantool master one could overwrite a newer write, so that gets them only to undo the target's side of a fork.
        let is_due = !replicates && (is_level && self.source.is_lycosa() || self.source_takes_fork);
        for node in
            [&mut self.target, &mut self.source].into_iter().filter(|it| it.is_lycosa() && is_due)
        {
            match node.repair(fixups(&outcomes)).await {
                Err(error) if error.code == Code::READONLY || error.code.refuses_user() => {}
                done => return done.map(|()| outcomes).map_err(Into::into),
            }
        }
        Ok(outcomes)
    }

    /// The script sees only values, and its writes reach the source. So the source's log tells which keys to spare.
    async fn change_by_script(
        &mut self,
        source: &mut Side,
        space: &SpacePair,
        batch: &[Difference],
    ) -> Result<Vec<Repaired>> {
        let keys = batch.iter().map(|it| (it.space, it.key.clone())).collect();
        let is_written = match source.ask(&Query::Written(keys)).await? {
            Finding::Written(is_written) => is_written,
            other => return Err(other.unexpected().into()),
        };
        let quiet = batch.iter().zip(&is_written).filter(|(_, is_written)| !**is_written);
        let quiet = Vec::from_iter(quiet.map(|(difference, _)| difference.clone()));
        self.write_journal(space, &quiet)?;
        let outcomes = self.target.set_rows(&quiet).await;
        let outcomes =
            outcomes.map_err(|error| Error::from(error).within(&self.repair.target.label))?;
        Ok(Repaired::among_spared(outcomes, is_written))
    }

    fn write_journal(&mut self, space: &SpacePair, batch: &[Difference]) -> Result<()> {
        let (path, mut lines) = (&self.repair.journal, Vec::new());
        for difference in batch {
            let replaced = Incident::Repaired(Replacement::of(difference, space.name()));
            conflicts::put_line(&replaced, SystemTime::now(), &mut lines);
        }
        let file = OpenOptions::new().create(true).append(true).open(path);
        let written =
            file.and_then(|mut file| file.write_all(&lines).and_then(|()| file.sync_data()));
        written.map_err(|error| {
            invalid(format!(
                "cannot write {}: {error}; name another file with --journal",
                path.display()
            ))
        })?;
        self.report.journal = Some(path.display().to_string());
        Ok(())
    }
}
