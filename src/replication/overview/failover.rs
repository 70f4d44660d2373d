//! Whether a replica set with elections could replace its leader.

use itertools::Itertools;

use super::{Answer, MemberStatus};
use crate::proto::ReplicaId;

/// What keeps members out of an election, and what that does to the set.
pub enum Finding {
    /// The others could not elect a successor, or are not known to be able to.
    Problem(String),
    Note(String),
}

struct Electorate<'a> {
    answers: &'a [&'a Answer],
    /// This leaves out those that are down, each of which is a problem already.
    members: Vec<&'a MemberStatus>,
    leader: ReplicaId,
    quorum: usize,
}

impl Electorate<'_> {
    fn answer(&self, id: ReplicaId) -> Option<&Answer> {
        self.answers.iter().copied().find(|answer| answer.info.id == Some(id))
    }

    /// Whether one has the other in its `replication`. `None` if neither has answered.
    fn follows(&self, follower: ReplicaId, master: ReplicaId) -> Option<bool> {
        if let Some(answer) = self.answer(follower) {
            // A link that has not been answered yet may lead there.
            return Some(answer.upstreams().any(|(id, _)| id.is_none_or(|id| id == master)));
        }
        // A report lists only the members that have a link.
        let master = self.answer(master)?;
        Some(master.member(follower).map_or(master.was_asked(), |it| it.downstream.is_some()))
    }

    fn mode(&self, id: ReplicaId) -> Option<&str> {
        self.answer(id)?.election_mode()
    }

    fn may_stand(&self, id: ReplicaId) -> bool {
        self.answer(id).is_none_or(Answer::may_stand)
    }

    /// `assume` says whether a member has the links that nobody has shown.
    fn survives(&self, assume: impl Fn(ReplicaId) -> bool) -> bool {
        let voters = self.members.iter().map(|member| member.id);
        let voters = voters.filter(|id| *id != self.leader && self.mode(*id) != Some("off"));
        let follows = |a, b| self.follows(a, b).unwrap_or(assume(a) && assume(b));
        voters.clone().filter(|id| self.may_stand(*id)).any(|candidate| {
            let is_linked = |voter: &ReplicaId| {
                *voter == candidate || follows(*voter, candidate) && follows(candidate, *voter)
            };
            voters.clone().filter(is_linked).count() >= self.quorum
        })
    }
}

/// None of these members may lead.
pub fn remedy_for_unfit(answers: &[&Answer]) -> &'static str {
    let is_read_only = |it: &&Answer| matches!(it.election_mode(), Some("candidate" | "manual"));
    match answers.iter().any(is_read_only) {
        true => "Take the option read_only off a candidate, since elections decide who writes",
        false => "Give one election_mode=candidate",
    }
}

/// `None` without a leader, and where every member follows every other and votes, and one can stand.
pub fn review(
    answers: &[&Answer],
    members: &[MemberStatus],
    down: &[ReplicaId],
) -> Option<Finding> {
    let answer = answers.iter().find(|answer| answer.leader().is_some())?;
    let electorate = Electorate {
        answers,
        members: members
            .iter()
            .filter(|member| member.id != ReplicaId::LOCAL && !down.contains(&member.id))
            .collect(),
        leader: answer.leader()?,
        quorum: answer.info.synchro.as_ref()?.quorum,
    };
    let (mut flaws, mut unlinked) = (Vec::new(), Vec::new());
    for member in &electorate.members {
        let is_missed = |other: &&&MemberStatus| {
            other.id != member.id && electorate.follows(member.id, other.id) == Some(false)
        };
        let missed = Vec::from_iter(electorate.members.iter().filter(is_missed));
        if !missed.is_empty() {
            let titles = missed.iter().map(|other| other.title()).join(" or ");
            flaws.push(format!("{} does not follow {titles}", member.title()));
            unlinked.extend(missed.iter().map(|other| other.id).chain([member.id]));
        }
        if electorate.mode(member.id) == Some("off") {
            flaws.push(format!("{} has election_mode off", member.title()));
        }
    }
    if flaws.is_empty() {
        let followers = electorate.members.iter().filter(|member| member.id != electorate.leader);
        let unfit = followers.clone().map(|member| member.title()).join(", ");
        let has_successor = followers.clone().any(|member| electorate.may_stand(member.id));
        return (!has_successor && !unfit.is_empty()).then(|| {
            let answers = followers.filter_map(|member| electorate.answer(member.id)).collect_vec();
            Finding::Problem(format!(
                "the replica set would not survive its leader, since each of {unfit} is read_only or a voter. {}", remedy_for_unfit(&answers)
            ))
        });
    }
    let flaws = format!(
        "{}; give each member the addresses of all in its replication, and an election_mode",
        flaws.join(", ")
    );
    let quorum = electorate.quorum;
    Some(if electorate.survives(|id| !unlinked.contains(&id)) {
        Finding::Note(format!("some members cannot vote for each other: {flaws}"))
    } else {
        let verb = if electorate.survives(|_| true) { "may not" } else { "would not" };
        Finding::Problem(format!(
            "the replica set {verb} survive its leader, since an election needs {quorum} other members that follow each other and vote: {flaws}"
        ))
    })
}
