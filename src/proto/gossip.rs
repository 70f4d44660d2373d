//! What lycosa nodes tell each other of every member, in heartbeats and acknowledgements.
//!
//! A node may drop a write's version only once no member can cross that write any more. The members of a
//! cascade or a ring have no links to each other, so each node passes on what it has heard.

use super::msgpack::{Encode, Malformed, Reader, Token};
use super::{HybridTime, ReplicaId, Timestamp, Vclock};

/// What one member has said of itself.
#[derive(Debug, Default, Clone, PartialEq, Eq)]
pub struct Report {
    pub member: ReplicaId,
    /// Of two reports, the one with the later time counts.
    pub time: HybridTime,
    /// Its log was here, so each of its later rows has seen all of these.
    pub vclock: Vclock,
    pub is_writer: bool,
    /// A Tarantool is among its peers.
    pub has_tarantool: bool,
}

#[derive(Debug, Default, Clone, PartialEq)]
pub struct Gossip {
    /// This is by the sender's wall clock.
    pub sent_at: Timestamp,
    pub reports: Vec<Report>,
}

impl Gossip {
    const REPORT_FIELDS: u32 = 5;

    pub(super) fn encode(&self, out: &mut Vec<u8>) {
        out.array(2).f64(self.sent_at.0).array(self.reports.len());
        for Report { member, time, vclock, is_writer, has_tarantool } in &self.reports {
            vclock.encode(out.array(Self::REPORT_FIELDS as usize).uint(member.get()).uint(time.0));
            out.bool(*is_writer).bool(*has_tarantool);
        }
    }

    pub(super) fn decode(reader: &mut Reader) -> Result<Self, Malformed> {
        let (2, Token::F64(seconds)) = (reader.array()?, reader.token()?) else {
            return Err(Malformed);
        };
        let count = Some(reader.array()?).filter(|count| *count as usize <= ReplicaId::COUNT);
        let report = |_| {
            let later_fields = reader.array()?.checked_sub(Self::REPORT_FIELDS).ok_or(Malformed)?;
            let report = Report {
                member: ReplicaId::decode(reader)?,
                time: HybridTime(reader.uint()?),
                vclock: Vclock::decode(reader)?,
                is_writer: reader.bool()?,
                has_tarantool: reader.bool()?,
            };
            reader.skip(later_fields.into()).map(|()| report)
        };
        let reports = (0..count.ok_or(Malformed)?).map(report).collect::<Result<_, _>>()?;
        Ok(Self { sent_at: Timestamp(seconds), reports })
    }
}
