//! What a member tells its peers of itself, so that each can show the whole replica set with no right to ask.
//!
//! A report is a shortened [`Status`]. It stays compressed until somebody looks at it.

use std::time::Duration;

use bytes::Bytes;
use serde_json::Value as Json;

use super::{Link, LinkStatus, Status, Text};
use crate::proto::msgpack::{self, Encode, Malformed, Reader};
use crate::proto::{MemberSet, ReplicaId};

/// A larger status is neither sent nor kept nor decompressed.
const MAX_SIZE: usize = 64 << 10;
/// A text is cut to the first of these lengths with which the status fits. Any name fits the last.
const TEXT_LIMITS: [usize; 2] = [1024, 80];
/// A list, or a table by member, keeps so many entries.
const MAX_ENTRIES: usize = ReplicaId::COUNT;

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct StatusReport {
    pub member: ReplicaId,
    /// It has a working link with these, and so hears from them without help.
    linked: MemberSet,
    /// These have passed the report on.
    via: MemberSet,
    /// The time for which members have held it, which needs no common clock.
    pub age: Duration,
    /// The entries of a mesh repeat each other, and so take a fraction of their size.
    compressed: Bytes,
}

impl StatusReport {
    const FIELDS: u32 = 5;

    /// An anonymous replica makes no report.
    pub fn of(mut status: Status) -> Option<Self> {
        let member = status.id.filter(|id| *id != ReplicaId::LOCAL)?;
        let members = &mut status.replication.0;
        members.retain(|_, it| it.upstream.is_some() || it.downstream.is_some());
        let linked =
            members.values().filter(|it| it.upstream.iter().chain(&it.downstream).any(Link::works));
        let linked = linked.map(|it| it.id).collect();
        status.hide_tuples();
        (status.gc.consumers, status.gc.held_for) = Default::default();
        let stat = &mut status.stat;
        (stat.requests, stat.request_times, stat.wal_writes) = Default::default();
        let anonymous = &mut status.replication_anon.replicas;
        *anonymous = std::mem::take(anonymous).into_iter().take(MAX_ENTRIES).collect();

        let mut status = serde_json::to_value(status).expect("a status has a JSON form");
        let status = TEXT_LIMITS.into_iter().find_map(|limit| {
            shorten(&mut status, limit);
            Some(msgpack::serialize(&status)).filter(|status| status.len() <= MAX_SIZE)
        })?;
        let (compressed, (via, age)) = (zstd::bulk::compress(&status, 1).ok()?, Default::default());
        Some(Self { member, linked, via, age, compressed: compressed.into() })
    }

    /// Gives `None` for one that is damaged, or is not of its member.
    #[cfg(feature = "http")]
    pub fn status(&self) -> Option<Status> {
        let status = zstd::bulk::decompress(&self.compressed, MAX_SIZE).ok()?;
        Some(Status::of_reply(crate::proto::loosely(&status)))
            .filter(|status| status.id == Some(self.member))
    }

    /// Whether the author of `theirs` gets this report only from the node that holds it. Otherwise it has a link with
    /// a member that had the report earlier, and copies would go round a mesh for long after their author has died.
    pub fn is_lacked_by(&self, theirs: &Self) -> bool {
        let mut holders = self.via.iter().chain([self.member]);
        !holders.any(|holder| holder == theirs.member || theirs.linked.contains(holder))
    }

    /// Gives the copy that `holder` sends on.
    pub fn passed_on_by(&self, holder: ReplicaId) -> Self {
        Self { via: self.via.iter().chain([holder]).collect(), ..self.clone() }
    }

    pub fn older_by(&self, time: Duration) -> Self {
        Self { age: self.age + time, ..self.clone() }
    }

    pub fn encode_all(reports: &[Self], out: &mut Vec<u8>) {
        out.array(reports.len());
        for Self { member, linked, via, age, compressed } in reports {
            out.array(Self::FIELDS as usize).uint(member.get());
            for set in [linked, via] {
                out.array(set.iter().count());
                set.iter().for_each(|id| _ = out.uint(id.get()));
            }
            out.uint(u32::try_from(age.as_millis()).unwrap_or(u32::MAX)).bin(compressed);
        }
    }

    /// Leaves out whatever it cannot use, since no link is to fail for a report.
    pub fn decode_all(value: &[u8]) -> Vec<Self> {
        let mut reader = Reader::new(value);
        let count = reader.array().unwrap_or(0).min(ReplicaId::COUNT as u32);
        (0..count).filter_map(|_| Self::decode(reader.value().ok()?).ok()).collect()
    }

    /// A later release may add fields.
    fn decode(value: &[u8]) -> Result<Self, Malformed> {
        let reader = &mut Reader::new(value);
        let set = |reader: &mut Reader| -> Result<MemberSet, Malformed> {
            (0..reader.array()?).map(|_| ReplicaId::decode(reader)).collect()
        };
        reader.array()?;
        let (member, linked, via) = (ReplicaId::decode(reader)?, set(reader)?, set(reader)?);
        let age = Duration::from_millis(reader.uint::<u32>()?.into());
        let status = Some(reader.blob()?).filter(|it| it.len() <= MAX_SIZE).ok_or(Malformed)?;
        Ok(Self { member, linked, via, age, compressed: Bytes::copy_from_slice(status) })
    }
}

/// An absent field reads as its default, so the null ones are left out too.
fn shorten(value: &mut Json, max_text: usize) {
    match value {
        Json::String(text) if text.len() > max_text => {
            text.truncate(text.floor_char_boundary(max_text - "...".len()));
            text.push_str("...");
        }
        Json::Array(items) => {
            items.truncate(MAX_ENTRIES);
            items.iter_mut().for_each(|item| shorten(item, max_text));
        }
        Json::Object(fields) => {
            fields.retain(|_, field| !field.is_null());
            fields.values_mut().for_each(|field| shorten(field, max_text));
        }
        _ => {}
    }
}

impl Status {
    /// For a reader who may not see the data. The message of a link that a row has stopped may quote tuples.
    pub fn hide_tuples(&mut self) {
        let members = &mut self.replication.0;
        for comparison in members.values_mut().filter_map(|it| it.comparison.as_mut()) {
            comparison.key = None;
        }
        let links =
            members.values_mut().flat_map(|it| it.upstream.iter_mut().chain(&mut it.downstream));
        let links = links.chain(&mut self.replication_unidentified);
        for link in links.filter(|link| link.status == LinkStatus::Stopped) {
            let message = link.summary.take().or(link.message.take());
            link.message = message.map(|message| Text(cut_tuples(&message.0)));
        }
    }
}

/// A text may have come from Tarantool, an application or another storage. In those, a tuple starts with `[`.
pub fn cut_tuples(text: &str) -> String {
    text.split_once('[')
        .map_or(text.into(), |(start, _)| format!("{start}(tuples are hidden here)"))
}

#[cfg(all(test, feature = "http"))]
mod tests {
    use super::*;
    use crate::proto::status::{ById, Member};

    /// It has a stopped link with each of 31 members, in both directions.
    fn status_with(message: &str) -> Status {
        let text = Some(Text::of(message));
        let link = Link {
            status: LinkStatus::Stopped,
            remedy: text.clone(),
            message: text,
            ..Link::default()
        };
        let member = |id| {
            let (upstream, downstream) = (Some(link.clone()), Some(link.clone()));
            (id, Member { id, upstream, downstream, ..Member::default() })
        };
        let replication = ById(ReplicaId::members().map(member).collect());
        Status { id: ReplicaId::new(2), replication, ..Status::default() }
    }

    fn sent(reports: &[StatusReport]) -> Vec<StatusReport> {
        let mut out = Vec::new();
        StatusReport::encode_all(reports, &mut out);
        StatusReport::decode_all(&out)
    }

    #[test]
    fn a_report_is_cut_to_its_limit_and_keeps_every_link() {
        let report = StatusReport::of(status_with(&"ü".repeat(50_000))).unwrap();
        assert!(report.compressed.len() < 1024);
        let status = report.status().unwrap();
        let messages = status.replication.0.into_values().map(|it| it.upstream?.message);
        assert_eq!(Vec::from_iter(messages), vec![Some(Text("ü".repeat(38) + "...")); 31]);
    }

    #[test]
    fn a_report_that_is_too_large_too_many_or_malformed_is_passed_over() {
        let good = StatusReport::of(status_with("refused")).unwrap();
        let good = StatusReport { age: Duration::from_millis(1500), ..good };
        let holding = |bytes: Vec<u8>| StatusReport { compressed: bytes.into(), ..good.clone() };
        let large = holding(vec![0; MAX_SIZE + 1]);
        let swelling = msgpack::serialize(&status_with(&"x".repeat(MAX_SIZE)));
        let swelling = holding(zstd::bulk::compress(&swelling, 1).unwrap());
        let misnamed = StatusReport { member: ReplicaId::new(3).unwrap(), ..good.clone() };
        for report in [swelling, misnamed, holding(b"damaged".into())] {
            assert_eq!(sent(&[report])[0].status(), None);
        }
        assert_eq!(sent(&vec![good.clone(); 100]).len(), ReplicaId::COUNT);
        assert_eq!(sent(&[large, good.clone()]), [good]);
        for value in [msgpack::serialize(&"text"), msgpack::serialize(&[[1, 2]])] {
            assert_eq!(StatusReport::decode_all(&value), []);
        }
    }

    #[test]
    fn a_report_goes_down_a_cascade_but_neither_back_nor_round_a_mesh() {
        let id = |id| ReplicaId::new(id).unwrap();
        let report = |member, linked: &[u64]| StatusReport {
            member: id(member),
            linked: linked.iter().copied().map(id).collect(),
            ..StatusReport::of(status_with("")).unwrap()
        };
        // 1, 2 and 3 are a mesh. 4 follows only 1, and 5 only 3.
        let (first, second) = (report(1, &[2, 3, 4]), report(2, &[1, 3]));
        let (leaf, far_leaf) = (report(4, &[1]), report(5, &[3]));
        assert!(leaf.is_lacked_by(&second) && !first.is_lacked_by(&second));
        let at_third = leaf.passed_on_by(id(1));
        let lacks = [&first, &second, &leaf, &far_leaf].map(|it| at_third.is_lacked_by(it));
        assert_eq!(lacks, [false, false, false, true]);
    }
}
