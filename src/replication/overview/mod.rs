//! The state of a whole replica set and its problems, from the `box.info` of each member that has answered.

mod failover;

use std::collections::BTreeMap;

use itertools::Itertools;
use serde::Serialize;
use serde_json::Value as Json;

use super::gate::TWIN_REMEDY;
use failover::Finding;

/// A replica that is further behind is reported.
const MAX_LAG_SECONDS: f64 = 10.0;
/// So is a node that uses this much of its `memtx_memory`.
const MAX_MEMORY_SHARE: f64 = 0.9;

pub(crate) type Vclock = BTreeMap<u64, u64>;

/// What `lycosa status` and the status page show.
#[derive(Debug, Serialize)]
pub struct ReplicasetStatus {
    /// Its UUID.
    pub replicaset: Option<String>,
    /// By id, after any anonymous replica that has answered.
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
    pub id: u64,
    /// Its instance UUID.
    pub uuid: String,
    /// Its instance name.
    pub name: Option<String>,
    /// Otherwise all else is what the others say of it.
    pub has_answered: bool,
    /// At which it has answered, or else at which another member follows it.
    pub address: Option<String>,
    /// `master`, `leader`, `replica`, `follower`, `orphan`, `loading`, `anonymous` or `router`.
    pub role: Option<String>,
    /// Its own word, or the last acknowledgement on a link that works.
    pub vclock: Option<Vclock>,
    /// The rows that some other member has and it lacks.
    pub lag_rows: Option<u64>,
    /// `None` unless all its links work.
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
    /// As in `box.info`.
    pub status: String,
    /// `None` unless it works.
    pub lag_seconds: Option<f64>,
}

/// What the links of others show of a member that has not answered.
#[derive(PartialEq)]
enum Sign {
    Alive,
    Broken(String),
    None,
}

#[derive(Clone)]
pub(crate) struct Answer {
    pub address: String,
    /// `box.info`. For a router or a storage, `vshard` is added, with the `info` of that role.
    pub info: Json,
}

/// Lua gives a table whose keys run from 1 as an array.
pub(crate) fn by_id(table: &Json) -> BTreeMap<u64, &Json> {
    let listed = (1..).zip(table.as_array().into_iter().flatten());
    let keyed = table
        .as_object()
        .into_iter()
        .flatten()
        .filter_map(|(id, value)| Some((id.parse().ok()?, value)));
    listed.chain(keyed).filter(|(_, value)| !value.is_null()).collect()
}

pub(crate) fn vclock(table: &Json) -> Vclock {
    by_id(table)
        .into_iter()
        .filter_map(|(id, lsn)| Some((id, lsn.as_u64().filter(|_| id > 0)?)))
        .collect()
}

fn merge(vclock: &mut Vclock, components: impl Iterator<Item = (u64, u64)>) {
    for (id, lsn) in components {
        let known = vclock.entry(id).or_default();
        *known = lsn.max(*known);
    }
}

/// A node's words, made safe for a terminal.
fn text(value: &Json) -> Option<String> {
    Some(
        value
            .as_str()?
            .chars()
            .map(|c| if c.is_control() { c.escape_default().to_string() } else { c.into() })
            .collect(),
    )
}

pub(crate) fn works(link: &Json) -> bool {
    link["status"] == "follow" || link["status"] == "sync"
}

/// Whether the node with this `box.info` is read-only for another reason than its role.
pub(crate) fn is_ailing(info: &Json) -> bool {
    !matches!(
        info["ro_reason"].as_str(),
        None | Some("config" | "election" | "synchro" | "anonymous")
    )
}

/// Tarantool keeps showing the last lag of a link that has failed.
fn lag_of(link: &Json) -> Option<f64> {
    link["lag"].as_f64().filter(|_| works(link))
}

impl Answer {
    /// With the id of the member that each leads to.
    pub fn upstreams(&self) -> impl Iterator<Item = (Option<u64>, &Json)> {
        let known = by_id(&self.info["replication"])
            .into_iter()
            .map(|(id, member)| (Some(id), &member["upstream"]));
        let unknown = self.info["replication_unidentified"]
            .as_array()
            .into_iter()
            .flatten()
            .map(|link| (None, link));
        known.chain(unknown).filter(|(_, link)| link.is_object())
    }

    pub fn replicaset(&self) -> Option<String> {
        text(&self.info["replicaset"]["uuid"]).or_else(|| text(&self.info["cluster"]["uuid"]))
    }

    /// Two answers with one UUID may come from twins.
    pub fn is_from_same_process(&self, other: &Self) -> bool {
        ["uuid", "pid", "run"].iter().all(|key| self.info[key] == other.info[key])
    }

    #[cfg(feature = "cli")]
    pub fn is_lycosa(&self) -> bool {
        self.info["package"] == "lycosa"
    }

    /// Elections or the owner of the queue decide who writes.
    #[cfg(feature = "cli")]
    pub fn is_governed(&self) -> bool {
        self.info["election"]["leader"].as_u64() > Some(0)
            || self.info["synchro"]["queue"]["owner"].as_u64() > Some(0)
            || self.info["ro_reason"] == "election"
    }

    /// Whether this node's data says that another member has taken over the writes of `uuid`.
    pub fn is_former_master(&self, uuid: &Json) -> bool {
        self.info["former_masters"].as_array().is_some_and(|former| former.contains(uuid))
    }

    /// The problems of the node itself, apart from its role and its links.
    fn ailments(&self, title: &str) -> impl Iterator<Item = String> {
        let info = &self.info;
        let wal = text(&info["stat"]["wal_failure"]).map(|cause| {
            format!(
                "{title} has failed to write its log: {cause}; make room on its disk, or check that"
            )
        });
        let stall =
            info["wal"]["stalled"].as_f64().filter(|seconds| *seconds > 0.0).map(|seconds| {
                format!("{title} has waited {seconds:.0} s for a write to its log; check its disk")
            });
        let folders = info["set_aside"]["folders"]
            .as_array()
            .into_iter()
            .flatten()
            .filter_map(text)
            .join(", ");
        let set_aside = (!folders.is_empty()).then(|| {
            format!("{title} has rejoined, and has set its earlier data aside in {folders}; save the rows that only `lycosa export` of that has, then run `lycosa acknowledge NODE`")
        });
        let checkpoint = text(&info["stat"]["checkpoint_failure"])
            .map(|cause| format!("{title} has failed to write a snapshot: {cause}; mend that, then run `lycosa checkpoint`"));
        let share = info["memtx"]["used"]
            .as_f64()
            .zip(info["memtx"]["limit"].as_f64().filter(|limit| *limit > 0.0));
        let memory = share.map(|(used, limit)| used / limit).filter(|share| *share >= MAX_MEMORY_SHARE).map(|share| {
            format!("{title} uses {:.0}% of its memtx_memory, past which writes are refused; raise that, or delete tuples", 100.0 * share)
        });
        let (queue, quorum) =
            (&info["synchro"]["queue"], info["synchro"]["quorum"].as_u64().unwrap_or(0));
        let has_queue = info["id"].as_u64() > Some(0)
            && (queue["owner"] == info["id"]
                || info["ro"] == false && queue["len"].as_u64() > Some(0));
        let voices = 1 + by_id(&info["replication"])
            .values()
            .filter(|member| works(&member["downstream"]))
            .count() as u64;
        let synchro = (has_queue && voices < quorum).then(|| {
            format!("{title} cannot confirm synchronous writes, with {voices} of a quorum of {quorum}; bring replicas back, or lower replication_synchro_quorum")
        });
        let unclaimed = (info["ro"] == false && queue["unclaimed"] == true).then(|| {
            format!("{title} refuses writes to synchronous spaces, since nobody owns their queue; run `lycosa promote`, or set election_mode")
        });
        [wal, stall, set_aside, checkpoint, memory, synchro, unclaimed].into_iter().flatten()
    }

    /// The alerts of a router or a storage.
    fn alerts(&self, title: &str) -> impl Iterator<Item = String> {
        let is_router = self.info["sharding"] == "router";
        self.info["vshard"]["alerts"].as_array().into_iter().flatten().filter_map(move |alert| {
            let remedy = match alert[0].as_str()? {
                // Its link has said so.
                "UNREACHABLE_MASTER" if !is_router => return None,
                "UNREACHABLE_MASTER" | "UNREACHABLE_REPLICASET" => {
                    "start that set's master or switch to another, and check the addresses and logins in sharding"
                }
                "UNKNOWN_BUCKETS" => "a new cluster needs `lycosa shards --bootstrap`, and otherwise `lycosa shards` says why",
                _ => "`lycosa shards` shows the whole cluster",
            };
            Some(format!("{title} has an alert: {}; {remedy}", text(&alert[1])?))
        })
    }

    fn role(&self) -> String {
        let (info, role) = (&self.info, self.info["election"]["state"].as_str());
        let has_leader = info["election"]["leader"].as_u64() > Some(0);
        match text(&info["status"]).filter(|status| status != "running") {
            Some(status) => status,
            None if info["sharding"] == "router" => "router".into(),
            None if info["id"] == 0 => "anonymous".into(),
            None if info["ro"] == false => {
                if role == Some("leader") { "leader" } else { "master" }.into()
            }
            None => {
                if has_leader || info["ro_reason"] == "election" { "follower" } else { "replica" }
                    .into()
            }
        }
    }
}

impl ReplicasetStatus {
    pub(crate) fn new(answers: &[Answer]) -> Self {
        let replicaset = answers.iter().find_map(Answer::replicaset);
        let twins = answers
            .iter()
            .tuple_combinations()
            .filter(|(a, b)| a.info["uuid"] == b.info["uuid"] && !a.is_from_same_process(b));
        let twins = Vec::from_iter(twins.map(|(a, b)| {
            format!("{} and {} are twins, with the same UUID; {TWIN_REMEDY}", a.address, b.address)
        }));
        let (answers, strangers): (Vec<_>, Vec<_>) = answers
            .iter()
            .unique_by(|answer| answer.info["uuid"].as_str())
            .partition(|answer| answer.replicaset().is_none_or(|own| Some(own) == replicaset));
        let mut members = BTreeMap::new();
        for answer in &answers {
            let listed = by_id(&answer.info["replication"]).into_values();
            for entry in [&answer.info].into_iter().chain(listed) {
                let (id, uuid) =
                    (entry["id"].as_u64().unwrap_or(0), text(&entry["uuid"]).unwrap_or_default());
                members.entry(uuid.clone()).or_insert_with(|| MemberStatus {
                    id,
                    uuid,
                    name: text(&entry["name"]),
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
        merge(&mut newest, answers.iter().flat_map(|answer| vclock(&answer.info["vclock"])));
        let has_answered = |member: &MemberStatus| {
            answers.iter().find(|answer| answer.info["uuid"] == *member.uuid)
        };
        let silent = members.iter_mut().filter(|member| has_answered(member).is_none());
        let silent = Vec::from_iter(silent.map(|member| (member.infer(&answers), &*member)));
        let has_unasked = silent.iter().any(|(sign, _)| *sign == Sign::Alive);
        // First, so that a member that is down is one problem, and not one for each link to it.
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
        for member in &mut members {
            if let Some(answer) = has_answered(member) {
                member.describe(answer, &down, &mut problems);
                problems.extend(answer.ailments(&member.title()));
                problems.extend(answer.alerts(&member.title()));
                if let Some(role) =
                    text(&answer.info["sharding"]).filter(|_| answer.info["vshard"].is_null())
                {
                    notes.push(format!("{} is a {role}, whose alerts are not known here; `lycosa shards` shows them", member.title()));
                }
                if let Some(count) =
                    answer.info["conflicts"]["count"].as_u64().filter(|count| *count > 0)
                {
                    notes.push(format!("{} has met conflicts since its start ({count}); `lycosa diff` shows whether the nodes differ", member.title()));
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
        let may_write = |member: &MemberStatus| match member.role.as_deref() {
            None => !down.contains(&member.id),
            // Each has a problem of its own.
            Some("loading" | "orphan") => true,
            // Its storages do.
            Some(role) => member.is_writable() || role == "router",
        };
        if !members.iter().any(may_write) {
            let is_owner = |answer: &&&Answer| {
                let id = &answer.info["id"];
                id != 0 && answer.info["synchro"]["queue"]["owner"] == *id
            };
            let remedy = match answers.iter().find(is_owner) {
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
    let is_former = |member: &&MemberStatus| {
        answers.iter().any(|answer| answer.is_former_master(&member.uuid.as_str().into()))
    };
    let writers = members.iter().filter(|member| member.is_writable());
    let (former, current): (Vec<_>, Vec<_>) = writers.partition(is_former);
    if current.len() > 1 && answers.iter().any(|answer| answer.info["sharding"] == "storage") {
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
        matches!(self.role.as_deref(), Some("master" | "leader"))
    }

    fn title(&self) -> String {
        match (&self.name, self.id, &self.address) {
            (Some(name), ..) => name.clone(),
            (None, 0, Some(address)) => address.clone(),
            (None, id, _) => format!("member {id}"),
        }
    }

    fn describe(&mut self, answer: &Answer, down: &[u64], problems: &mut Vec<String>) {
        let (info, own) = (&answer.info, vclock(&answer.info["vclock"]));
        let oldest = Some(&info["gc"]["vclock"]).filter(|oldest| !oldest.is_null()).map(vclock);
        let oldest = if info["wal"]["mode"] == "none" { Some(own.clone()) } else { oldest };
        self.wal_rows =
            oldest.map(|oldest| own.values().sum::<u64>().saturating_sub(oldest.values().sum()));
        self.has_answered = true;
        self.wal_held_bytes = info["gc"]["held_size"].as_u64();
        (self.address, self.role, self.vclock) =
            (Some(answer.address.clone()), Some(answer.role()), Some(own));

        let (title, mut lag) = (self.title(), Some(0.0_f64));
        let is_by_design = !is_ailing(info);
        if info["status"] != "running" || !is_by_design {
            let details =
                text(&info["ro_details"]).filter(|_| info["ro_reason"].is_null() || !is_by_design);
            let details = details.as_deref().unwrap_or(
                "it waits for its peers; bring them up, or take them off its replication",
            );
            let state = if info["status"] == "loading" { "is loading" } else { "takes no writes" };
            problems.push(format!("{title} {state}: {details}"));
        }
        for (id, link) in answer.upstreams() {
            let (peer, status) = (
                text(&link["peer"]).unwrap_or_default(),
                text(&link["status"]).unwrap_or_default(),
            );
            lag = lag.zip(lag_of(link)).map(|(worst, lag)| worst.max(lag));
            let is_told = status == "disconnected" && id.is_some_and(|id| down.contains(&id));
            if !works(link) && !is_told {
                let cause = text(&link["message"])
                    .map(|message| format!(": {message}"))
                    .unwrap_or_default();
                let usual = match &*status {
                    "stopped" => Some(
                        "remove the cause, then run `lycosa resume`; on Tarantool, set replication anew",
                    ),
                    // The message has one of its own.
                    _ if cause.contains("; ") => None,
                    _ => Some(
                        "start that node, check the network and the login, or take it off replication",
                    ),
                };
                let remedy = text(&link["remedy"])
                    .or(usual.map(Into::into))
                    .filter(|remedy| !cause.contains(remedy))
                    .map(|remedy| format!("; {remedy}"));
                problems.push(format!(
                    "{title} does not follow {peer}, its link is {status}{cause}{}",
                    remedy.unwrap_or_default()
                ));
            }
            self.upstreams.push(LinkStatus {
                from: id.map_or(peer, |id| id.to_string()),
                status,
                lag_seconds: lag_of(link),
            });
        }
        let is_cut_off = self.upstreams.is_empty()
            && info["ro"] == true
            && by_id(&info["replication"]).len() > 1;
        if is_cut_off {
            problems
                .push(format!("{title} follows nobody; run `lycosa set NODE replication=ADDRESS`"));
        }
        self.lag_seconds = lag.filter(|_| !is_cut_off);
    }

    /// For one that has not answered, from what the others say of it.
    fn infer(&mut self, answers: &[&Answer]) -> Sign {
        let (mut is_reached, mut causes) = (false, Vec::new());
        for info in answers.iter().map(|answer| &answer.info) {
            let Some(entry) = by_id(&info["replication"]).remove(&self.id) else { continue };
            let (from, to) = (&entry["upstream"], &entry["downstream"]);
            // A link that has stopped or is refused has at least been answered.
            is_reached |= from["status"]
                .as_str()
                .is_some_and(|status| !matches!(status, "connect" | "disconnected"));
            causes.extend([from, to].into_iter().filter_map(|link| text(&link["message"])));
            self.address = self.address.take().or(text(&from["peer"]));
            if works(from) && info["election"]["leader"] == self.id {
                self.role = Some("leader".into());
            }
            self.upstreams.extend(text(&to["status"]).map(|status| LinkStatus {
                from: info["id"].to_string(),
                status,
                lag_seconds: lag_of(to),
            }));
            if works(to) {
                // It has the rows that it has sent, whether its last acknowledgement says so or not.
                let known = self.vclock.get_or_insert_default();
                merge(
                    known,
                    vclock(&to["vclock"]).into_iter().chain(
                        entry["lsn"].as_u64().filter(|lsn| *lsn > 0).map(|lsn| (self.id, lsn)),
                    ),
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
        let counts = |id: &u64| *id != self.id || !self.is_writable();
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
