//! Whether the right members take writes, and whether their rows reach the others.

use itertools::Itertools;

use super::member::{Vclock, merge};
use super::{Answer, Health, MemberStatus, Role};
use crate::proto::status::{LinkStatus, ShardingRole};

pub fn review(answers: &[&Answer], members: &mut [MemberStatus], problems: &mut Vec<String>) {
    for at in 0..members.len() {
        let (member, title) = (&members[at], members[at].title());
        let problem = if let Some(writer) = unheard_writer(member, members) {
            let otherwise =
                if writer.role == Some(Role::Leader) { "" } else { ", or make it read-only" };
            let problem = format!(
                "{title} does not get the rows of {}, which takes writes; add that to its replication{otherwise}",
                writer.title()
            );
            members[at].lag_seconds = None;
            Some(problem)
        } else {
            forsaken_rows(member, members).map(|rows| {
                let rows = if rows == 1 { "1 row".into() } else { format!("{rows} rows") };
                format!("{title} follows nobody, and lacks {rows} that other members have written; add those to its replication")
            })
        };
        members[at].blame(problem, problems);
    }
    problems.extend(unwanted_masters(answers, members));
}

/// Such a member is a problem already, and following it would only stop another link.
fn has_stopped(member: &MemberStatus) -> bool {
    member.upstreams.iter().any(|link| link.status == LinkStatus::Stopped.to_string())
}

/// How many rows a master lacks that has no link to get them by.
fn forsaken_rows(member: &MemberStatus, members: &[MemberStatus]) -> Option<u64> {
    let is_alone = member.has_answered && member.is_writable() && member.upstreams.is_empty();
    let mut newest = Vclock::new();
    let sound = members.iter().filter(|it| !has_stopped(it));
    merge(&mut newest, sound.filter_map(|member| member.vclock.clone()).flatten());
    member.rows_behind(&newest).filter(|rows| is_alone && *rows > 0)
}

/// A writable member from which no chain of links leads to `member`, whatever their states.
fn unheard_writer<'a>(
    member: &MemberStatus,
    members: &'a [MemberStatus],
) -> Option<&'a MemberStatus> {
    let (mut heard, mut next) = (vec![member.id], Vec::from_iter(&member.upstreams));
    // Otherwise its lag is unknown, and the reason has been told.
    member.lag_seconds.filter(|_| member.has_answered)?;
    while let Some(link) = next.pop() {
        // Nobody knows whom a member follows that has not answered.
        let source = members
            .iter()
            .find(|member| member.id.to_string() == link.from)
            .filter(|source| source.has_answered)?;
        if !heard.contains(&source.id) {
            heard.push(source.id);
            next.extend(&source.upstreams);
        }
    }
    members.iter().find(|it| it.is_writable() && !heard.contains(&it.id) && !has_stopped(it))
}

/// A problem for each former master that takes writes beside a member that is none, or for a storage's second master.
fn unwanted_masters(answers: &[&Answer], members: &[MemberStatus]) -> Vec<String> {
    let is_former =
        |member: &&MemberStatus| answers.iter().any(|answer| answer.is_former_master(member.uuid));
    let writers = members.iter().filter(|member| member.is_writable());
    let (former, current): (Vec<_>, Vec<_>) = writers.partition(is_former);
    if current.len() > 1
        && answers.iter().any(|answer| answer.info.sharding == Some(ShardingRole::Storage))
    {
        let titles = current.iter().map(|master| master.title()).join(" and ");
        return vec![format!(
            "{titles} take writes, but a storage has one master; give all the same sharding, and run `lycosa set NODE read_only=true` on the others"
        )];
    }
    let Some(master) = current.first().map(|master| master.title()) else { return Vec::new() };
    let problem = |former: &MemberStatus| {
        format!(
            "{} takes writes again, though it has passed them on, and {master} takes them too; run `lycosa set NODE read_only=true` on it, and put that into its configuration. For two masters, run that with false",
            former.title()
        )
    };
    former.into_iter().map(problem).collect()
}

/// The problem that no member takes writes, with the remedy that fits the set.
pub fn lack_of_one(answers: &[&Answer], members: &[MemberStatus]) -> Option<String> {
    let may_write = |member: &MemberStatus| match &member.role {
        None => member.health != Health::Down,
        // Each has a problem of its own.
        Some(Role::Loading | Role::Orphan | Role::Stuck) => true,
        // Its storages do.
        Some(role) => member.is_writable() || *role == Role::Router,
    };
    if members.iter().any(may_write) {
        return None;
    }
    let owns_queue = |it: &&MemberStatus| it.answer_in(answers).is_some_and(Answer::owns_queue);
    let has_owner = answers.iter().any(|answer| answer.queue_owner().is_some());
    let remedy = match members.iter().find(owns_queue) {
        _ if answers.iter().any(|answer| answer.has_elections()) => remedy_with_elections(answers, members),
        Some(owner) => format!("{} owns the queue, and is read-only. Run `lycosa promote` on a node that has read_only=false", owner.title()),
        None if has_owner => "bring the master back, or run `lycosa set NODE read_only=false` and then `lycosa promote NODE`".into(),
        None => "bring the master back, or run `lycosa set NODE read_only=false`".into(),
    };
    Some(format!("no member takes writes; {remedy}"))
}

fn remedy_with_elections(answers: &[&Answer], members: &[MemberStatus]) -> String {
    let quorum = answers.iter().find_map(|it| it.info.synchro.as_ref()).map_or(0, |it| it.quorum);
    let up =
        members.iter().filter(|it| it.health != Health::Down && it.role != Some(Role::Anonymous));
    let up = up.count();
    let standing = answers.iter().filter(|answer| answer.may_stand());
    let modes = standing.map(|answer| answer.election_mode()).collect_vec();
    if up < quorum {
        format!("an election needs {quorum} members, and can count on {up}. Bring the others back")
    } else if modes.is_empty() {
        format!(
            "none of those that answer may lead. {}",
            super::failover::remedy_for_unfit(answers)
        )
    } else if modes.iter().all(|mode| *mode == Some("manual")) {
        "election_mode is manual, so run `lycosa promote` on the member that is to lead".into()
    } else {
        format!("there is no leader. If that lasts, see that {quorum} members follow each other")
    }
}
