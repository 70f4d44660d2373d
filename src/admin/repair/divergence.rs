//! Ending a divergence without a rejoin.

use std::time::Duration;

use super::{Node, Run};
use crate::admin::invalid;
use crate::diff::SpacePair;
use crate::proto::ForkPoint;
use crate::proto::comparison::{At, Difference};
use crate::typed::Result;

impl<F: FnMut(&SpacePair, &Difference)> Run<'_, F> {
    /// Gives the target the source's side of the fork, and lets the two go on from one position.
    pub(super) async fn end_divergence(&mut self, forks: Vec<Option<ForkPoint>>) -> Result<()> {
        let has_queue =
            |node: &Node| node.status.synchro.as_ref().is_some_and(|it| it.queue.owner.get() != 0);
        let forks = Option::<Vec<_>>::from_iter(forks)
            .filter(|_| !has_queue(&self.source) && !has_queue(&self.target));
        let forks = forks.ok_or_else(|| {
            invalid("the two have diverged in a set with synchronous writes or elections; run `lycosa rejoin` on the target")
        })?;
        if !self.repair.spaces.is_empty() {
            return Err(invalid(
                "the two have diverged, which only a repair of all spaces can end; leave --space out",
            ));
        }
        let mut comparison = self.repair.compare(Duration::ZERO).await?;
        let [ours, theirs] = comparison.positions().map(|position| position.vclock);
        // The target's rows of the forked member go. Its other rows that the source lacks are newer writes.
        let mut discarded = ours.clone();
        for ForkPoint { origin, .. } in forks {
            discarded.set(origin, ours.get(origin).max(theirs.get(origin)));
            let can_pass = |node: &Node| node.status.id == Some(origin) && !node.status.ro;
            if discarded.get(origin) > ours.get(origin)
                && !(self.source.is_lycosa() || can_pass(&self.source) || can_pass(&self.target))
            {
                return Err(invalid(format!(
                    "the source is a Tarantool, which cannot skip the target's further rows of member {origin}; run `lycosa rejoin` on the target"
                )));
            }
        }
        self.source_takes_fork = !self.source.is_lycosa() && discarded != ours;
        // A Tarantool target is repaired once the two are level.
        if self.target.is_lycosa() || self.repair.is_dry_run {
            self.round(&mut comparison, Some(At::from(&discarded))).await?;
        }
        if self.repair.is_dry_run {
            return Ok(());
        }
        self.target.skip_to(&ours).await?;
        self.source.skip_to(&discarded).await?;
        self.source_takes_fork = false;
        let mut nodes = [&mut self.source, &mut self.target];
        // A Tarantool tries its link only once.
        nodes.sort_by_key(|node| !node.is_lycosa());
        for node in nodes {
            node.resume().await?;
        }
        Ok(())
    }
}
