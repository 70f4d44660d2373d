//! The state of a whole replica set and its problems, from the `box.info` of each member that has answered.

mod answer;
mod failover;

use std::collections::BTreeMap;

use itertools::Itertools;
use serde::Serialize;

use crate::proto::status::{LinkStatus as State, NodeState, ShardingRole, Text};
use crate::proto::{self, InstanceUuid, ReplicaId, ReplicasetUuid};
use crate::txn::gate::TWIN_REMEDY;
use failover::Finding;

pub(crate) use answer::Answer;
pub use answer::Role;

/// A replica that is further behind is reported.
const MAX_LAG_SECONDS: f64 = 10.0;
type Vclock = BTreeMap<ReplicaId, u64>;

/// What `lycosa status` and the status page show.
#[derive(Debug, Serialize)]
pub struct ReplicasetStatus {
    /// Its UUID.
    pub replicaset: Option<ReplicasetUuid>,
    /// These are by id, after any anonymous replica that has answered.
    pub members: Vec<MemberStatus>,
    /// Each with its remedy.
    pub problems: Vec<String>,
    /// What is worth knowing, and need not be wrong.
    pub notes: Vec<String>,
}

/// One node of it. What is not known is `None`.
#[derive(Debug, Default, Serialize)]
pub struct MemberStatus {
    /// 0 for an anonymous replica.
    pub id: ReplicaId,
    /// Its instance UUID.
    pub uuid: InstanceUuid,
    /// Its instance name.
    pub name: Option<String>,
    /// Otherwise all else is what the others say of it.
    pub has_answered: bool,
    /// It has answered at this address, or else another member follows it there.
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
}

/// A link to a member that is followed.
#[derive(Debug, Serialize)]
pub struct LinkStatus {
    /// That member's id, or if it is not known, its address.
    pub from: String,
    /// This has the word of `box.info`.
    pub status: String,
    /// This is `None` unless it works.
    pub lag_seconds: Option<f64>,
    /// The data of the two was last found to be the same at this Unix time.
    pub agreed_at: Option<f64>,
}

/// What the links of others show of a member that has not answered.
#[derive(PartialEq)]
enum Sign {
    Alive,
    Broken(String),
    None,
}

fn vclock(vclock: &proto::Vclock) -> Vclock {
    vclock.replicated().components().map(|(id, lsn)| (id, lsn.0)).collect()
}

fn merge(vclock: &mut Vclock, components: impl Iterator<Item = (ReplicaId, u64)>) {
    for (id, lsn) in components {
        let known = vclock.entry(id).or_default();
        *known = lsn.max(*known);
    }
}

impl ReplicasetStatus {
    pub(crate) fn new(answers: &[Answer]) -> Self {
        let replicaset = answers.iter().find_map(Answer::replicaset);
        let twins = answers
            .iter()
            .tuple_combinations()
            .filter(|(a, b)| a.info.uuid == b.info.uuid && !a.is_from_same_process(b));
        let twins = Vec::from_iter(twins.map(|(a, b)| {
            format!("{} and {} are twins, with the same UUID; {TWIN_REMEDY}", a.address, b.address)
        }));
        let (answers, strangers): (Vec<_>, Vec<_>) = answers
            .iter()
            .unique_by(|answer| answer.info.uuid)
            .partition(|answer| answer.replicaset().is_none_or(|own| Some(own) == replicaset));
        let mut members = BTreeMap::new();
        for answer in &answers {
            let own = (answer.info.id.unwrap_or_default(), answer.info.uuid, &answer.info.name);
            let listed = answer.members().map(|member| (member.id, member.uuid, &member.name));
            for (id, uuid, name) in [own].into_iter().chain(listed) {
                let name = name.as_ref().map(Text::to_string);
                members.entry(uuid).or_insert_with(|| MemberStatus {
                    id,
                    uuid,
                    name,
                    ..Default::default()
                });
            }
        }
        let mut members: Vec<_> = members.into_values().sorted_by_key(|member| member.id).collect();
        let mut problems = Vec::from_iter(strangers.iter().map(|stranger| {
            format!("{} is of another replica set than the one shown; ask for it by itself, or for a sharded cluster use `lycosa shards`. Neither set may have the other in its replication", stranger.address)
        }));
        problems.extend(twins);
        let mut newest = Vclock::new();
        merge(&mut newest, answers.iter().flat_map(|answer| vclock(&answer.info.vclock)));
        let has_answered =
            |member: &MemberStatus| answers.iter().find(|answer| answer.info.uuid == member.uuid);
        let silent = members.iter_mut().filter(|member| has_answered(member).is_none());
        let silent = Vec::from_iter(silent.map(|member| (member.infer(&answers), &*member)));
        let has_unasked = silent.iter().any(|(sign, _)| *sign == Sign::Alive);
        // These come first, so that a member that is down is one problem, and not one for each link to it.
        let (mut down, mut notes) = (Vec::new(), Vec::new());
        for (sign, member) in silent {
            let (title, id) = (member.title(), member.id);
            let cause = match sign {
                Sign::Alive => continue,
                // It may be linked to one of those.
                Sign::None if has_unasked => {
                    notes.push(format!("{title} has no link with the nodes that answer; to see it, name its address too"));
                    continue;
                }
                Sign::None => String::new(),
                Sign::Broken(cause) => format!(": {cause}"),
            };
            let place =
                member.address.as_ref().map(|address| format!(" at {address}")).unwrap_or_default();
            problems.push(format!("{title}{place} has no working link with the nodes that answer{cause}; start it and check the network, or if it is gone for good, run `lycosa remove-member NODE {id}`"));
            down.push(id);
        }
        let titles = BTreeMap::from_iter(members.iter().map(|member| (member.id, member.title())));
        let title_of = |id| titles.get(&id).cloned().unwrap_or_else(|| format!("member {id}"));
        for member in &mut members {
            if let Some(answer) = has_answered(member) {
                member.describe(answer, &down, &mut problems);
                problems.extend(answer.ailments(&member.title()));
                problems.extend(answer.disagreements(&member.title(), title_of, &mut notes));
                problems.extend(answer.alerts(&member.title()));
                if let Some(role) =
                    answer.info.sharding.as_ref().filter(|_| answer.vshard.is_null())
                {
                    notes.push(format!("{} is a {role}, whose alerts are not known here; `lycosa shards` shows them", member.title()));
                }
                if let count @ 1.. = answer.info.conflicts.count {
                    notes.push(format!("{} has met conflicts since its start ({count}); its conflicts.jsonl has each, and `lycosa diff` shows whether the nodes differ", member.title()));
                }
                if let count @ 1.. = answer.info.convergence.unordered {
                    notes.push(format!("{} has applied rows without the versions that order them ({count}); raise replication_versions_size", member.title()));
                }
            }
            member.measure_lag(&newest, &mut problems);
        }
        for at in 0..members.len() {
            if let Some(writer) = members[at].unheard_writer(&members).map(MemberStatus::title) {
                let title = members[at].title();
                problems.push(format!("{title} does not get the rows of {writer}, which takes writes; add that to its replication, or make it read-only"));
                members[at].lag_seconds = None;
            } else if let Some(rows) = members[at].forsaken_rows(&members) {
                let title = members[at].title();
                problems.push(format!("{title} follows nobody, and lacks {rows} rows that other members have written; add those to its replication"));
            }
        }
        problems.extend(unwanted_masters(&answers, &members));
        match failover::review(&answers, &members, &down) {
            Some(Finding::Problem(problem)) => problems.push(problem),
            Some(Finding::Note(note)) => notes.push(note),
            None => {}
        }
        let may_write = |member: &MemberStatus| match &member.role {
            None => !down.contains(&member.id),
            // Each has a problem of its own.
            Some(Role::Loading | Role::Orphan) => true,
            // Its storages do.
            Some(role) => member.is_writable() || *role == Role::Router,
        };
        if !members.iter().any(may_write) {
            let remedy = match answers.iter().find(|answer| answer.owns_queue()) {
                Some(owner) => format!("{} owns the queue, and is read-only. With elections, bring a quorum back; or else run `lycosa promote` on a node that has read_only=false", owner.address),
                None => "bring the master back, or with elections a quorum, or else run `lycosa set NODE read_only=false`".into(),
            };
            problems.push(format!("no member takes writes; {remedy}"));
        }
        Self { replicaset, members, problems, notes }
    }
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

impl MemberStatus {
    fn is_writable(&self) -> bool {
        matches!(self.role, Some(Role::Master | Role::Leader))
    }

    fn title(&self) -> String {
        match (&self.name, self.id, &self.address) {
            (Some(name), ..) => name.clone(),
            (None, ReplicaId::LOCAL, Some(address)) => address.clone(),
            (None, id, _) => format!("member {id}"),
        }
    }

    fn describe(&mut self, answer: &Answer, down: &[ReplicaId], problems: &mut Vec<String>) {
        let (info, own) = (&answer.info, vclock(&answer.info.vclock));
        let oldest = info.gc.vclock.as_ref().map(vclock);
        let oldest = if answer.keeps_no_log() { Some(own.clone()) } else { oldest };
        self.wal_rows =
            oldest.map(|oldest| own.values().sum::<u64>().saturating_sub(oldest.values().sum()));
        self.has_answered = true;
        self.wal_held_bytes = info.gc.held_size;
        (self.address, self.role, self.vclock) =
            (Some(answer.address.clone()), Some(answer.role()), Some(own));

        let (title, mut lag) = (self.title(), Some(0.0_f64));
        let is_by_design = !answer.is_ailing();
        if info.status != NodeState::Running || !is_by_design {
            let details = info
                .ro_details
                .as_ref()
                .filter(|_| info.ro_reason.is_none() || !is_by_design)
                .map(Text::to_string);
            let details = details.as_deref().unwrap_or(
                "it waits for its peers; bring them up, or take them off its replication",
            );
            let state =
                if info.status == NodeState::Loading { "is loading" } else { "takes no writes" };
            problems.push(format!("{title} {state}: {details}"));
        }
        for (id, link) in answer.upstreams() {
            let (peer, status) = (link.address(), &link.status);
            lag = lag.zip(link.working_lag()).map(|(worst, lag)| worst.max(lag));
            let is_told = *status == State::Disconnected && id.is_some_and(|id| down.contains(&id));
            if !link.works() && !is_told {
                let cause =
                    link.message.as_ref().map(|message| format!(": {message}")).unwrap_or_default();
                let remedy = match (&link.remedy, status) {
// The message of a fork has the remedy in it.
_ if link.position.is_some() => String::new(),
(Some(remedy), _) => format!("; {remedy}"),
(None, State::Stopped) => "; remove the cause, then run `lycosa resume`; on Tarantool, set replication anew".into(),
(None, _) => "; check that node, the network and the login, or take it off replication".into(),
};
                problems.push(format!(
                    "{title} does not follow {peer}, its link is {status}{cause}{remedy}"
                ));
            }
            self.upstreams.push(LinkStatus {
                from: id.map_or(peer, |id| id.to_string()),
                status: status.to_string(),
                lag_seconds: link.working_lag(),
                agreed_at: id.and_then(|id| answer.member(id)?.comparison.as_ref()?.agreed_at),
            });
        }
        let is_cut_off = self.upstreams.is_empty() && info.ro && answer.members().count() > 1;
        if is_cut_off {
            problems
                .push(format!("{title} follows nobody; run `lycosa set NODE replication=ADDRESS`"));
        }
        self.lag_seconds = lag.filter(|_| !is_cut_off);
    }

    /// Describes a member that has not answered, from what the others say of it.
    fn infer(&mut self, answers: &[&Answer]) -> Sign {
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
            let Some(to) = &entry.downstream else { continue };
            let from = answer.info.id.unwrap_or_default().to_string();
            self.upstreams.push(LinkStatus {
                from,
                status: to.status.to_string(),
                lag_seconds: to.working_lag(),
                agreed_at: None,
            });
            if to.works() {
                // It has the rows that it has sent, whether its last acknowledgement says so or not.
                let own = (entry.lsn.0 > 0).then_some((self.id, entry.lsn.0));
                merge(
                    self.vclock.get_or_insert_default(),
                    to.vclock.iter().flat_map(vclock).chain(own),
                );
            }
        }
        self.lag_seconds = self
            .upstreams
            .iter()
            .map(|link| link.lag_seconds)
            .reduce(|a, b| Some(a?.max(b?)))
            .flatten();
        match causes.into_iter().next() {
            _ if self.vclock.is_some() || is_reached => Sign::Alive,
            cause => cause.map_or(Sign::None, Sign::Broken),
        }
    }

    /// How many rows a master lacks that has no link to get them by.
    fn forsaken_rows(&self, members: &[Self]) -> Option<u64> {
        let is_alone = self.has_answered && self.is_writable() && self.upstreams.is_empty();
        let mut newest = Vclock::new();
        merge(&mut newest, members.iter().filter_map(|member| member.vclock.clone()).flatten());
        self.rows_behind(&newest).filter(|rows| is_alone && *rows > 0)
    }

    /// A writable member from which no chain of links leads here, whatever their states.
    fn unheard_writer<'a>(&self, members: &'a [Self]) -> Option<&'a Self> {
        let (mut heard, mut next) = (vec![self.id], Vec::from_iter(&self.upstreams));
        // Otherwise its lag is unknown, and the reason has been told.
        self.lag_seconds.filter(|_| self.has_answered)?;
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
        members.iter().find(|member| member.is_writable() && !heard.contains(&member.id))
    }

    fn rows_behind(&self, newest: &Vclock) -> Option<u64> {
        // A writer seems to lack its own rows only because the others were asked a moment later.
        let counts = |id: &ReplicaId| *id != self.id || !self.is_writable();
        let behind = |own: &Vclock| {
            let newest = newest.iter().filter(|(id, _)| counts(id));
            newest.map(|(id, lsn)| lsn.saturating_sub(own.get(id).copied().unwrap_or(0))).sum()
        };
        self.vclock.as_ref().map(behind)
    }

    fn measure_lag(&mut self, newest: &Vclock, problems: &mut Vec<String>) {
        self.lag_rows = self.rows_behind(newest);
        if let Some(seconds) =
            self.lag_seconds.filter(|seconds| *seconds > MAX_LAG_SECONDS && self.lag_rows > Some(0))
        {
            problems.push(format!("{} is {seconds:.0} s behind; look at its load, its disk, the network and the clocks", self.title()));
        }
    }
}
