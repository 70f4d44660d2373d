//! What each member has seen, and which of them take writes.

use std::collections::VecDeque;
use std::sync::Arc;

use crate::proto::{CausalContext, Lsn, MemberSet, ReplicaId, Report, Vclock};

#[derive(Clone, Copy, PartialEq, Eq)]
pub struct RowAuthor {
    pub origin: ReplicaId,
    /// Its last context tells all that it had seen. That is not so for a Tarantool.
    pub has_context: bool,
}

#[derive(Default, Clone)]
struct Member {
    /// This holds for its last row here.
    context: Option<Arc<CausalContext>>,
    /// Each of its rows that is not in this node's log has seen these.
    seen: Vclock,
    /// It has been here. That counts for `seen` once its own rows up to here have come.
    reached: Option<Box<Vclock>>,
    report: Option<Report>,
}

/// A context that has come with a row which is not written yet.
struct Unwritten {
    origin: ReplicaId,
    lsn: Lsn,
    context: Arc<CausalContext>,
    earlier: Option<Arc<CausalContext>>,
}

#[derive(Default)]
pub struct Members {
    /// These are by id.
    all: Vec<Member>,
    unwritten: VecDeque<Unwritten>,
}

impl Members {
    #[inline]
    fn get(&self, id: ReplicaId) -> Option<&Member> {
        self.all.get(usize::from(id.get()))
    }

    fn entry(&mut self, id: ReplicaId) -> &mut Member {
        let position = usize::from(id.get());
        self.all.resize_with(self.all.len().max(position + 1), Member::default);
        &mut self.all[position]
    }

    #[inline]
    pub fn context(&self, id: ReplicaId) -> Option<&Arc<CausalContext>> {
        self.get(id)?.context.as_ref()
    }

    pub fn contexts(&self) -> impl Iterator<Item = (ReplicaId, &Arc<CausalContext>)> {
        ReplicaId::members().filter_map(|id| Some((id, self.context(id)?)))
    }

    pub fn set_context(&mut self, origin: ReplicaId, lsn: Lsn, context: Arc<CausalContext>) {
        let earlier = self.entry(origin).context.replace(context.clone());
        self.unwritten.push_back(Unwritten { origin, lsn, context, earlier });
    }

    /// Gives the rows that the next one of an author has seen, its own included.
    ///
    /// A context outranks the positions that the member has told of, since it may have lost rows after that.
    pub fn seen_by(&self, RowAuthor { origin, has_context }: RowAuthor) -> Vclock {
        let told = self.get(origin).filter(|_| !has_context);
        let mut seen = told.map(|member| member.seen.clone()).unwrap_or_default();
        if let Some(context) = self.context(origin) {
            seen.merge(&context.seen);
        }
        seen.set(origin, Lsn::MAX);
        seen
    }

    /// Gives the rows that no row still to come from `members` can cross, as far as they are `written`.
    pub fn seen_by_all(&self, members: MemberSet, written: &Vclock) -> Vclock {
        members.iter().fold(written.clone(), |common, id| {
            let mut seen = self.get(id).map(|member| member.seen.clone()).unwrap_or_default();
            seen.set(id, Lsn::MAX);
            common.common(&seen)
        })
    }

    /// The log of `id` has been at `vclock`.
    pub fn note_position(&mut self, id: ReplicaId, vclock: &Vclock) {
        let member = self.entry(id);
        if !member.seen.covers(vclock) {
            member.reached = Some(vclock.clone().into());
        }
    }

    /// A report that another member has passed on may be older than the one here.
    pub fn hear(&mut self, report: Report, is_first_hand: bool) {
        let known = &self.entry(report.member).report;
        if is_first_hand || known.as_ref().is_none_or(|known| known.time < report.time) {
            self.note_position(report.member, &report.vclock);
            let member = self.entry(report.member);
            member.report = Some(report);
        }
    }

    pub fn reports(&self) -> impl Iterator<Item = &Report> {
        self.all.iter().filter_map(|member| member.report.as_ref())
    }

    /// A member that has not been heard since the start counts if the last row of some author says so.
    pub fn writers(&self, members: MemberSet) -> MemberSet {
        let is_named = |id| self.contexts().any(|(_, context)| context.writers.contains(id));
        let report = |id| self.get(id)?.report.as_ref();
        members
            .iter()
            .filter(|id| report(*id).map_or_else(|| is_named(*id), |it| it.is_writer))
            .collect()
    }

    /// The rows up to `written` are in the log.
    pub fn commit(&mut self, written: &Vclock) {
        while let Some(Unwritten { origin, context, .. }) =
            self.unwritten.pop_front_if(|it| it.lsn <= written.get(it.origin))
        {
            self.entry(origin).seen.merge(&context.seen);
        }
        for (id, member) in ReplicaId::members().zip(self.all.iter_mut().skip(1)) {
            if let Some(reached) = member.reached.take_if(|it| it.get(id) <= written.get(id)) {
                member.seen.merge(&reached);
            }
        }
    }

    /// The rows past `position` are undone.
    pub fn rewind(&mut self, position: &Vclock) {
        while let Some(Unwritten { origin, earlier, .. }) =
            self.unwritten.pop_back_if(|it| it.lsn > position.get(it.origin))
        {
            self.entry(origin).context = earlier;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::proto::HybridTime;

    fn vclock(text: &str) -> Vclock {
        text.parse().unwrap()
    }

    #[test]
    fn a_position_counts_only_once_the_rows_that_its_member_wrote_before_it_are_here() {
        let (mut members, id) = (Members::default(), ReplicaId::new(2).unwrap());
        members.note_position(id, &vclock("{1: 9, 2: 4}"));
        let mut stable_at = |written| {
            members.commit(&vclock(written));
            members.seen_by_all([id].into_iter().collect(), &vclock(written)).to_string()
        };
        assert_eq!(stable_at("{1: 12, 2: 3}"), "{2: 3}");
        assert_eq!(stable_at("{1: 12, 2: 4}"), "{1: 9, 2: 4}");
    }

    #[test]
    fn a_report_that_comes_round_late_does_not_undo_a_newer_one() {
        let (mut members, member) = (Members::default(), ReplicaId::new(2).unwrap());
        let all = ReplicaId::members().collect();
        let report = |time, is_writer| Report {
            member,
            time: HybridTime(time),
            is_writer,
            ..Report::default()
        };
        members.hear(report(2, true), true);
        members.hear(report(1, false), false);
        assert!(members.writers(all).contains(member));
        members.hear(report(1, false), true);
        assert!(members.writers(all).is_empty());
    }
}
