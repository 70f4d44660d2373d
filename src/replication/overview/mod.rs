//! The state of a whole replica set and its problems, from the `box.info` of the nodes that were asked and from the
//! reports that those have heard.

mod answer;
mod failover;
mod member;
#[cfg(test)]
mod tests;
mod writers;

use std::collections::BTreeMap;

use itertools::Itertools;
use serde::Serialize;

use crate::proto::{ReplicaId, ReplicasetUuid};
use crate::txn::gate::TWIN_REMEDY;
use failover::Finding;
use member::{Sign, Vclock, merge};

pub(crate) use answer::Answer;
pub use answer::Role;
pub use member::{Health, LinkStatus, MemberStatus};

/// What `lycosa status` and the status page show.
#[derive(Debug, Serialize)]
pub struct ReplicasetStatus {
    /// Its UUID.
    pub replicaset: Option<ReplicasetUuid>,
    /// These are by id, after any anonymous replica that has answered.
    pub members: Vec<MemberStatus>,
    /// The other anonymous replicas, as the nodes that serve them see them.
    pub anonymous: Vec<MemberStatus>,
    /// Each with its remedy.
    pub problems: Vec<String>,
    /// What is worth knowing, and need not be wrong.
    pub notes: Vec<String>,
}

impl ReplicasetStatus {
    /// Of several answers of one node, one that was asked for counts, or else the youngest report.
    pub(crate) fn new(answers: &[Answer]) -> Self {
        let answers = answers.iter().sorted_by_key(|answer| answer.age).collect_vec();
        let replicaset = answers.iter().find_map(|answer| answer.replicaset());
        let twins = (answers.iter().filter(|answer| answer.was_asked()).tuple_combinations())
            .filter(|(a, b)| a.info.uuid == b.info.uuid && !a.is_from_same_process(b));
        let twins = Vec::from_iter(twins.map(|(a, b)| {
            format!("{} and {} are twins, with the same UUID; {TWIN_REMEDY}", a.address, b.address)
        }));
        let (answers, strangers): (Vec<_>, Vec<_>) = answers
            .into_iter()
            .unique_by(|answer| answer.info.uuid)
            .partition(|answer| answer.replicaset().is_none_or(|own| Some(own) == replicaset));
        let mut problems = Vec::from_iter(strangers.iter().filter(|it| it.was_asked()).map(|stranger| {
            format!("{} is of another replica set than the one shown; ask for it by itself, or for a sharded cluster use `lycosa shards`. Neither set may have the other in its replication", stranger.address)
        }));
        problems.extend(twins);
        let members = MemberStatus::listed_in(&answers);
        let anonymous = MemberStatus::anonymous_in(&answers, &members);
        let mut status = Self { replicaset, members, anonymous, problems, notes: Vec::new() };
        // These come first, so that a member that is down is one problem, and not one for each link to it.
        let down = status.review_silent(&answers);
        status.review_answers(&answers, &down);
        writers::review(&answers, &mut status.members, &mut status.problems);
        match failover::review(&answers, &status.members, &down) {
            Some(Finding::Problem(problem)) => status.problems.push(problem),
            Some(Finding::Note(note)) => status.notes.push(note),
            None => {}
        }
        // It matters most, and the page shows only the first few.
        status.problems.splice(..0, writers::lack_of_one(&answers, &status.members));
        status
    }

    /// Describes the members that have not answered, and gives those that are down.
    fn review_silent(&mut self, answers: &[&Answer]) -> Vec<ReplicaId> {
        let silent = self.members.iter_mut().filter(|member| member.answer_in(answers).is_none());
        let silent = Vec::from_iter(silent.map(|member| (member.infer(answers), member)));
        let has_unasked = silent.iter().any(|(sign, _)| *sign == Sign::Alive);
        let mut down = Vec::new();
        for (sign, member) in silent {
            let (title, id) = (member.title(), member.id);
            let cause = match sign {
                Sign::Alive => continue,
                // It may be linked to one of those.
                Sign::None if has_unasked => {
                    self.notes.push(format!("{title} has no link with the nodes that answer; to see it, name its address too"));
                    continue;
                }
                Sign::None => String::new(),
                Sign::Broken(cause) => format!(": {cause}"),
            };
            let place =
                member.address.as_ref().map(|address| format!(" at {address}")).unwrap_or_default();
            self.problems.push(format!("{title}{place} has no working link with the nodes that answer{cause}; start it, or if it runs, ask it for its own status. If it is gone for good, run `lycosa remove-member NODE {id}`"));
            member.health = Health::Down;
            down.push(id);
        }
        down
    }

    fn review_answers(&mut self, answers: &[&Answer], down: &[ReplicaId]) {
        let Self { members, problems, notes, .. } = self;
        let mut newest = Vclock::new();
        merge(&mut newest, answers.iter().flat_map(|answer| answer.rows_to_get()));
        let titles = BTreeMap::from_iter(members.iter().map(|member| (member.id, member.title())));
        let title_of = |id| titles.get(&id).cloned().unwrap_or_else(|| format!("member {id}"));
        for member in members {
            let mut own = Vec::new();
            if let Some(answer) = member.answer_in(answers) {
                member.describe(answer, answers);
                let title = member.title();
                own.extend(answer.link_problems(&title, title_of, down));
                own.extend(answer.ailments(&title));
                own.extend(answer.disagreements(&title, title_of, notes));
                own.extend(answer.alerts(&title));
                notes.extend(answer.notes(&title));
            }
            own.extend(member.measure_lag(answers, &newest));
            member.blame(own, problems);
        }
    }
}
