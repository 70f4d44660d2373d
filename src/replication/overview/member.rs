//! One node of a replica set, by its own word or by what the others see of it.

use std::collections::BTreeMap;

use itertools::Itertools;
use serde::Serialize;

use super::{Answer, Role};
use crate::proto::status::{Link, LinkStatus as State, Text};
use crate::proto::{self, InstanceUuid, ReplicaId};

/// A replica that is further behind is reported.
const MAX_LAG_SECONDS: f64 = 10.0;

pub type Vclock = BTreeMap<ReplicaId, u64>;

/// One node of a replica set. What is not known is `None`.
#[derive(Debug, Default, Serialize)]
pub struct MemberStatus {
    /// 0 for an anonymous replica.
    pub id: ReplicaId,
    /// Its instance UUID.
    pub uuid: InstanceUuid,
    /// Its instance name.
    pub name: Option<String>,
    /// It has been asked, or has reported to a peer. Otherwise all else is what the others say of it.
    pub has_answered: bool,
    /// It was not asked, and its report is this old.
    pub report_age_seconds: Option<f64>,
    /// Whether a problem is about it.
    pub health: Health,
    /// It has answered at this address, or another member follows it there, or it listens there.
    pub address: Option<String>,
    /// What it does.
    pub role: Option<Role>,
    /// Its own word, or the last acknowledgement on a link that works.
    pub vclock: Option<Vclock>,
    /// The rows that some other member has and it lacks.
    pub lag_rows: Option<u64>,
    /// This is `None` unless all its links work.
    pub lag_seconds: Option<f64>,
    /// Whom it follows.
    pub upstreams: Vec<LinkStatus>,
    /// The rows in its xlogs, which a replica can still get.
    pub wal_rows: Option<u64>,
    /// The bytes of xlogs that it keeps for replicas alone.
    pub wal_held_bytes: Option<u64>,
    /// The part of its `memtx_memory` that is in use, where 1 is all.
    pub memory_share: Option<f64>,
}

/// How a node is.
#[derive(Debug, Default, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Health {
    /// No problem is about it.
    Good,
    /// It runs, and has a problem.
    Problem,
    /// No link to it works.
    Down,
    /// It may be linked to a member that has not answered.
    #[default]
    Unknown,
}

/// A link to a member that is followed.
#[derive(Debug, Serialize)]
pub struct LinkStatus {
    /// That member's id, or if it is not known, its address.
    pub from: String,
    /// This is a word of `upstream.status` in `box.info`, from whichever end the link is seen.
    pub status: String,
    /// This is `None` unless it works.
    pub lag_seconds: Option<f64>,
    /// The data of the two was last found to be the same at this Unix time.
    pub agreed_at: Option<f64>,
}

impl LinkStatus {
    fn seen_by(master: &Answer, downstream: &Link) -> Self {
        // As in Tarantool, a master calls any downstream that has ended `stopped`, though no operator need resume it.
        let status = match &downstream.status {
            State::Stopped => &State::Disconnected,
            status => status,
        };
        Self {
            from: master.info.id.unwrap_or_default().to_string(),
            status: status.to_string(),
            lag_seconds: downstream.working_lag(),
            agreed_at: None,
        }
    }
}

/// What the links of others show of a member that has not answered.
#[derive(PartialEq)]
pub(super) enum Sign {
    Alive,
    Broken(String),
    None,
}

pub fn vclock(vclock: &proto::Vclock) -> Vclock {
    vclock.replicated().components().map(|(id, lsn)| (id, lsn.0)).collect()
}

pub fn merge(vclock: &mut Vclock, components: impl Iterator<Item = (ReplicaId, u64)>) {
    for (id, lsn) in components {
        let known = vclock.entry(id).or_default();
        *known = lsn.max(*known);
    }
}

impl MemberStatus {
    /// Each node that has answered or is in someone's `_cluster`, by id, with nothing but its names.
    pub(super) fn listed_in(answers: &[&Answer]) -> Vec<Self> {
        let mut members = BTreeMap::new();
        for answer in answers {
            let own = (answer.info.id.unwrap_or_default(), answer.info.uuid, &answer.info.name);
            // A report may be from before a member was removed.
            let listed = answer.members().filter(|_| answer.was_asked());
            let listed = listed.map(|member| (member.id, member.uuid, &member.name));
            for (id, uuid, name) in [own].into_iter().chain(listed) {
                let name = name.as_ref().map(Text::to_string);
                members.entry(uuid).or_insert_with(|| Self { id, uuid, name, ..Self::default() });
            }
        }
        members.into_values().sorted_by_key(|member| member.id).collect()
    }

    /// The anonymous replicas that are not among `members`.
    pub(super) fn anonymous_in(answers: &[&Answer], members: &[Self]) -> Vec<Self> {
        let mut replicas = BTreeMap::new();
        for answer in answers {
            for (&uuid, link) in &answer.info.replication_anon.replicas {
                let link = link.clone().unwrap_or_default();
                let replica = replicas.entry(uuid).or_insert_with(|| {
                    let mut replica = Self {
                        uuid,
                        health: Health::Good,
                        address: link.peer.as_ref().map(Text::to_string),
                        role: Some(Role::Anonymous),
                        vclock: link.vclock.as_ref().map(vclock),
                        lag_seconds: link.working_lag(),
                        ..Self::default()
                    };
                    replica.lag_rows = replica.rows_behind(&vclock(&answer.info.vclock));
                    replica
                });
                replica.upstreams.push(LinkStatus::seen_by(answer, &link));
            }
        }
        replicas.retain(|uuid, _| members.iter().all(|member| member.uuid != *uuid));
        replicas.into_values().collect()
    }

    pub(super) fn answer_in<'a>(&self, answers: &[&'a Answer]) -> Option<&'a Answer> {
        answers.iter().copied().find(|answer| answer.info.uuid == self.uuid)
    }

    pub(super) fn is_writable(&self) -> bool {
        matches!(self.role, Some(Role::Master | Role::Leader))
    }

    pub(super) fn title(&self) -> String {
        match (&self.name, self.id, &self.address) {
            (Some(name), ..) => name.clone(),
            (None, ReplicaId::LOCAL, Some(address)) => address.clone(),
            (None, id, _) => format!("member {id}"),
        }
    }

    /// Adds the problems that are about this member to `all`.
    pub(super) fn blame(&mut self, own: impl IntoIterator<Item = String>, all: &mut Vec<String>) {
        for problem in own {
            self.health = Health::Problem;
            all.push(problem);
        }
    }

    pub(super) fn describe(&mut self, answer: &Answer, answers: &[&Answer]) {
        let (info, mut own) = (&answer.info, vclock(&answer.info.vclock));
        let oldest = info.gc.vclock.as_ref().map(vclock);
        let oldest = if answer.keeps_no_log() { Some(own.clone()) } else { oldest };
        self.wal_rows =
            oldest.map(|oldest| own.values().sum::<u64>().saturating_sub(oldest.values().sum()));
        (self.has_answered, self.health, self.role) = (true, Health::Good, Some(answer.role()));
        (self.wal_held_bytes, self.memory_share) = (info.gc.held_size, answer.memory_share());
        self.report_age_seconds = answer.age.map(|age| age.as_secs_f64());
        self.address = Some(answer.address.clone()).filter(|address| !address.is_empty());
        if !answer.was_asked() {
            let mut links = answers.iter().filter_map(|it| it.member(self.id)?.upstream.as_ref());
            self.address = links.next().map(Link::address).or(self.address.take());
            merge(&mut own, answers.iter().filter_map(|it| self.acknowledged_to(it)).flatten());
        }
        self.vclock = Some(own);
        self.upstreams = Vec::from_iter(answer.upstreams().map(|(id, link)| LinkStatus {
            from: id.map_or_else(|| link.address(), |id| id.to_string()),
            status: link.status.to_string(),
            lag_seconds: link.working_lag(),
            agreed_at: id.and_then(|id| answer.member(id)?.comparison.as_ref()?.agreed_at),
        }));
        self.lag_seconds = self.worst_lag().filter(|_| !answer.is_cut_off());
    }

    /// Describes a member that has not answered, from what the others say of it.
    pub(super) fn infer(&mut self, answers: &[&Answer]) -> Sign {
        let (mut is_reached, mut causes) = (false, Vec::new());
        for answer in answers {
            let Some(entry) = answer.member(self.id) else { continue };
            if let Some(from) = &entry.upstream {
                // A link that has stopped or is refused has at least been answered.
                is_reached |= !matches!(from.status, State::Connect | State::Disconnected);
                self.address.get_or_insert_with(|| from.address());
                if from.works() && answer.leader() == Some(self.id) {
                    self.role = Some(Role::Leader);
                }
            }
            let links = entry.upstream.iter().chain(&entry.downstream);
            causes.extend(links.filter_map(|link| link.message.as_ref()).map(Text::to_string));
            self.upstreams
                .extend(entry.downstream.iter().map(|to| LinkStatus::seen_by(answer, to)));
            if let Some(acknowledged) = self.acknowledged_to(answer) {
                merge(self.vclock.get_or_insert_default(), acknowledged.into_iter());
            }
        }
        self.lag_seconds = self.worst_lag().filter(|_| !self.upstreams.is_empty());
        if self.vclock.is_none() && !is_reached {
            return causes.into_iter().next().map_or(Sign::None, Sign::Broken);
        }
        self.health = Health::Good;
        Sign::Alive
    }

    fn worst_lag(&self) -> Option<f64> {
        self.upstreams.iter().try_fold(0.0_f64, |worst, link| Some(worst.max(link.lag_seconds?)))
    }

    /// Its position as `master` knows it, if their link works.
    fn acknowledged_to(&self, master: &Answer) -> Option<Vclock> {
        let entry = master.member(self.id)?;
        let link = entry.downstream.as_ref().filter(|link| link.works())?;
        let mut position = link.vclock.as_ref().map(vclock).unwrap_or_default();
        // It has the rows that it has sent, whether its last acknowledgement says so or not.
        merge(&mut position, (entry.lsn.0 > 0).then_some((self.id, entry.lsn.0)).into_iter());
        Some(position)
    }

    pub(super) fn rows_behind(&self, newest: &Vclock) -> Option<u64> {
        // A writer seems to lack its own rows only because the others were asked a moment later.
        let counts = |id: &ReplicaId| *id != self.id || !self.is_writable();
        let behind = |own: &Vclock| {
            let newest = newest.iter().filter(|(id, _)| counts(id));
            newest.map(|(id, lsn)| lsn.saturating_sub(own.get(id).copied().unwrap_or(0))).sum()
        };
        self.vclock.as_ref().map(behind)
    }

    /// Gives a problem if it is far behind.
    pub(super) fn measure_lag(&mut self, answers: &[&Answer], newest: &Vclock) -> Option<String> {
        let masters = || answers.iter().filter(|it| self.acknowledged_to(it).is_some());
        let is_current = self.has_answered && self.report_age_seconds.is_none()
            || masters().any(|master| master.was_asked())
            || self.upstreams.iter().all(|link| link.lag_seconds.is_none());
        // A position from a report is set against one of the same moment, or the report's age would count as lag.
        self.lag_rows = match self.rows_behind(newest) {
            Some(1..) if !is_current => (masters().find(|master| !master.info.ro))
                .and_then(|master| self.rows_behind(&vclock(&master.info.vclock))),
            rows => rows,
        };
        let seconds =
            self.lag_seconds.filter(|it| *it > MAX_LAG_SECONDS && self.lag_rows != Some(0))?;
        Some(format!(
            "{} is {seconds:.0} s behind; look at its load, its disk, the network and the clocks",
            self.title()
        ))
    }
}
