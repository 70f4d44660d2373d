//! The state of a whole replica set and its problems, from the `box.info` of each member that has answered.

use std::collections::BTreeMap;

use itertools::Itertools;
use serde::Serialize;
use serde_json::Value as Json;

/// A replica that is further behind is reported.
const MAX_LAG_SECONDS: f64 = 10.0;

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
    /// At which it has answered.
    pub address: Option<String>,
    /// `master`, `leader`, `replica`, `follower`, `orphan`, `loading` or `anonymous`.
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

#[derive(Clone)]
pub(crate) struct Answer {
    pub address: String,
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

    fn role(&self) -> String {
        let (info, office) = (&self.info, self.info["election"]["state"].as_str());
        let has_leader = info["election"]["leader"].as_u64() > Some(0);
        match text(&info["status"]).filter(|status| status != "running") {
            Some(status) => status,
            None if info["id"] == 0 => "anonymous".into(),
            None if info["ro"] == false => {
                if office == Some("leader") { "leader" } else { "master" }.into()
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
        let (answers, strangers): (Vec<_>, Vec<_>) = answers
            .iter()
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
            format!("{} is of another replica set; take it off the others' replication, or empty its directory so that it joins", stranger.address)
        }));
        let mut newest = Vclock::new();
        for (id, lsn) in answers.iter().flat_map(|answer| vclock(&answer.info["vclock"])) {
            newest.insert(id, lsn.max(newest.get(&id).copied().unwrap_or(0)));
        }
        for member in &mut members {
            match answers.iter().find(|answer| answer.info["uuid"] == *member.uuid) {
                Some(answer) => member.describe(answer, &mut problems),
                None => member.infer(&answers, &mut problems),
            }
            member.measure_lag(&newest, &mut problems);
        }
        let is_writable =
            |member: &MemberStatus| matches!(member.role.as_deref(), Some("master" | "leader"));
        if members.iter().all(|member| member.role.is_some() && !is_writable(member)) {
            problems.push("no member takes writes; with elections bring up a quorum, and without them run `lycosa set NODE read_only=false`".into());
        }
        Self { replicaset, members, problems }
    }
}

impl MemberStatus {
    fn title(&self) -> String {
        match (&self.name, self.id, &self.address) {
            (Some(name), ..) => name.clone(),
            (None, 0, Some(address)) => address.clone(),
            (None, id, _) => format!("member {id}"),
        }
    }

    fn describe(&mut self, answer: &Answer, problems: &mut Vec<String>) {
        let (info, own) = (&answer.info, vclock(&answer.info["vclock"]));
        let oldest = Some(&info["gc"]["vclock"]).filter(|oldest| !oldest.is_null()).map(vclock);
        self.wal_rows =
            oldest.map(|oldest| own.values().sum::<u64>().saturating_sub(oldest.values().sum()));
        self.wal_held_bytes = info["gc"]["held_size"].as_u64();
        (self.address, self.role, self.vclock) =
            (Some(answer.address.clone()), Some(answer.role()), Some(own));

        let (title, mut lag) = (self.title(), Some(0.0_f64));
        let is_by_design = matches!(
            info["ro_reason"].as_str(),
            None | Some("config" | "election" | "synchro" | "anonymous")
        );
        if info["status"] != "running" || !is_by_design {
            let details = text(&info["ro_details"]).unwrap_or(
                "it waits for its peers; bring them up, or take them off its replication".into(),
            );
            problems.push(format!(
                "{title} is {}: {details}",
                text(&info["ro_reason"]).unwrap_or(answer.role())
            ));
        }
        for (id, link) in answer.upstreams() {
            let (peer, status) = (
                text(&link["peer"]).unwrap_or_default(),
                text(&link["status"]).unwrap_or_default(),
            );
            lag = lag.zip(lag_of(link)).map(|(worst, lag)| worst.max(lag));
            if !works(link) {
                let remedy = text(&link["remedy"]).unwrap_or_else(|| match &*status {
                    "stopped" => "remove the cause, then run `lycosa resume`; on Tarantool, set replication anew".into(),
                    _ => format!("start {peer}, check the network and the login, or take it off replication"),
                });
                let cause = text(&link["message"])
                    .map(|message| format!(": {message}"))
                    .unwrap_or_default();
                problems.push(format!(
                    "{title} does not follow {peer}, its link is {status}{cause}; {remedy}"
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

    /// For one that has not been asked, from what the others say of it.
    fn infer(&mut self, answers: &[&Answer], problems: &mut Vec<String>) {
        let entries = answers.iter().filter_map(|answer| {
            Some((&answer.info["id"], *by_id(&answer.info["replication"]).get(&self.id)?))
        });
        let (mut is_followed, mut cause) = (false, None);
        for (master, entry) in entries {
            let link = &entry["downstream"];
            is_followed |= works(&entry["upstream"]);
            cause = cause.or(text(&link["message"]));
            self.upstreams.extend(text(&link["status"]).map(|status| LinkStatus {
                from: master.to_string(),
                status,
                lag_seconds: lag_of(link),
            }));
            if works(link) {
                (self.vclock, self.lag_seconds) =
                    (Some(vclock(&link["vclock"])), link["lag"].as_f64());
            }
        }
        if self.vclock.is_none() && !is_followed {
            let cause = cause.map(|cause| format!(" ({cause})")).unwrap_or_default();
            let (title, id) = (self.title(), self.id);
            problems.push(format!("{title} has no working link with the nodes that were asked{cause}; start it, or if it is gone for good, run `lycosa remove-member NODE {id}`"));
        }
    }

    fn measure_lag(&mut self, newest: &Vclock, problems: &mut Vec<String>) {
        let behind = |own: &Vclock| {
            newest
                .iter()
                .map(|(id, lsn)| lsn.saturating_sub(own.get(id).copied().unwrap_or(0)))
                .sum()
        };
        self.lag_rows = self.vclock.as_ref().map(behind);
        if let Some(seconds) =
            self.lag_seconds.filter(|seconds| *seconds > MAX_LAG_SECONDS && self.lag_rows > Some(0))
        {
            problems.push(format!("{} is {seconds:.0} s behind; look at its load, its disk, the network and the clocks", self.title()));
        }
    }
}
