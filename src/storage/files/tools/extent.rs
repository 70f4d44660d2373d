//! How far a node's files reach: to which position, and up to which time they have every row.

use std::collections::BTreeMap;
use std::time::SystemTime;

use crate::proto::msgpack::{self, Token};
use crate::proto::{Dml, InstanceUuid, ReplicaId, Stamps, Statement, Vclock, Write};
use crate::storage::files::backup_mark::BackupMark;
use crate::storage::schema::system;

/// What a running node and those that it follows have said of themselves.
#[derive(Debug, Clone)]
pub struct Survey {
    /// This was the time before any of them was asked.
    pub time: SystemTime,
    /// The rows that they held between them.
    pub newest: Vclock,
    /// No other row can have been on its way to the node.
    pub is_complete: bool,
    /// The node gets all rows from one writer, and so in the order of their times.
    pub is_in_order: bool,
}

pub struct Extent {
    instance: InstanceUuid,
    pub vclock: Vclock,
    /// This has the time of each origin's latest row.
    times: BTreeMap<ReplicaId, SystemTime>,
    members: BTreeMap<ReplicaId, InstanceUuid>,
}

impl Extent {
    pub fn new(instance: InstanceUuid) -> Self {
        let (vclock, times, members) = Default::default();
        Self { instance, vclock, times, members }
    }

    /// Notes the rows before a file.
    pub fn note_start(&mut self, vclock: &Vclock, stamps: &Stamps) {
        self.vclock.merge(vclock);
        for stamp in stamps.iter() {
            if let Some(time) = stamp.time() {
                self.note_time(stamp.origin, time.into());
            }
        }
    }

    /// Notes a transaction of an xlog.
    pub fn note(&mut self, statements: &[Statement]) {
        for statement in statements {
            let header = statement.row.header;
            self.vclock.set(header.origin, header.lsn.max(self.vclock.get(header.origin)));
            if let Some(time) = header.timestamp {
                self.note_time(header.origin, time.into());
            }
            if let Some(dml) = statement.write() {
                self.note_member(dml);
            }
        }
    }

    fn note_time(&mut self, origin: ReplicaId, time: SystemTime) {
        let latest = self.times.entry(origin).or_insert(time);
        *latest = time.max(*latest);
    }

    pub fn note_member(&mut self, dml: &Dml) {
        let id = |tuple: &[u8]| match msgpack::item(tuple, 0)? {
            Token::Uint(id) => ReplicaId::new(id),
            _ => None,
        };
        let uuid = |tuple: &[u8]| match msgpack::item(tuple, 1)? {
            Token::Str(text) => str::from_utf8(text).ok()?.parse::<InstanceUuid>().ok(),
            _ => None,
        };
        match &dml.write {
            _ if dml.space != system::CLUSTER => {}
            Write::Insert { tuple } | Write::Replace { tuple } => {
                self.members.extend(id(tuple).zip(uuid(tuple)))
            }
            Write::Delete { key, .. } => self.members.retain(|member, _| Some(*member) != id(key)),
            _ => {}
        }
    }

    pub fn has_other_members(&self) -> bool {
        self.members.values().any(|member| *member != self.instance)
    }

    fn is_own(&self, origin: ReplicaId) -> bool {
        origin == ReplicaId::LOCAL || self.members.get(&origin) == Some(&self.instance)
    }

    /// A replica writes local rows however far behind it is, so they count only on the last writer.
    fn last_row(&self) -> Option<SystemTime> {
        let shared = self.times.iter().filter(|(origin, _)| **origin != ReplicaId::LOCAL);
        let last = shared.max_by_key(|(_, time)| **time);
        match !self.has_other_members() || last.is_some_and(|(origin, _)| self.is_own(*origin)) {
            true => self.times.values().max().copied(),
            false => last.map(|(_, time)| *time),
        }
    }

    /// The last time up to which the files are known to have every row.
    pub fn time(&self, mark: Option<&BackupMark>, survey: Option<&Survey>) -> Option<SystemTime> {
        let found = survey.map_or_else(|| self.last_row(), |survey| self.time_by(survey));
        match mark {
            None => found,
            Some(mark) if !self.vclock.reaches(&mark.end) => found.min(mark.time),
            Some(mark) if self.vclock == mark.end && survey.is_none() => mark.time,
            Some(mark) => found.max(mark.time),
        }
    }

    fn time_by(&self, survey: &Survey) -> Option<SystemTime> {
        if self.vclock.reaches(&survey.newest) {
            return self.last_row().max(survey.is_complete.then_some(survey.time));
        }
        if survey.is_in_order {
            return self.last_row();
        }
        // One writer's later rows do not vouch for those that are lacking of another.
        let received = self.times.iter().filter(|(origin, _)| !self.is_own(**origin));
        let last_received = received.map(|(_, time)| time).max();
        let lacking =
            survey.newest.components().filter(|(origin, lsn)| *lsn > self.vclock.get(*origin));
        lacking.map(|(origin, _)| self.times.get(&origin).or(last_received).copied()).min()?
    }
}

#[cfg(test)]
mod tests {
    use std::time::{Duration, UNIX_EPOCH};

    use super::*;

    fn at(second: u64) -> SystemTime {
        UNIX_EPOCH + Duration::from_secs(second)
    }

    /// Gives the extent of member 1 of two, with one row of each of these origins, at these times.
    fn extent(rows: &[(u64, u64)]) -> Extent {
        let mut extent = Extent::new(InstanceUuid::random());
        extent.members.extend(ReplicaId::members().zip([extent.instance, InstanceUuid::random()]));
        for (origin, second) in rows {
            let origin = ReplicaId::new(*origin).unwrap();
            extent.vclock.advance(origin);
            extent.note_time(origin, at(*second));
        }
        extent
    }

    fn survey(newest: &str, is_complete: bool, is_in_order: bool) -> Survey {
        Survey { time: at(100), newest: newest.parse().unwrap(), is_complete, is_in_order }
    }

    #[test]
    fn a_local_row_counts_only_on_the_node_that_wrote_last() {
        assert_eq!(extent(&[(2, 10), (1, 20), (0, 30)]).time(None, None), Some(at(30)));
        assert_eq!(extent(&[(1, 10), (2, 20), (0, 30)]).time(None, None), Some(at(20)));
    }

    #[test]
    fn files_reach_the_time_of_a_survey_only_if_it_is_complete_and_they_have_its_rows() {
        let time = |survey| extent(&[(2, 10), (1, 20)]).time(None, Some(&survey));
        assert_eq!(time(survey("{1: 1, 2: 1}", true, false)), Some(at(100)));
        assert_eq!(time(survey("{1: 1, 2: 1}", false, false)), Some(at(20)));
        assert_eq!(time(survey("{1: 1, 2: 2}", true, true)), Some(at(20)));
        assert_eq!(time(survey("{1: 1, 2: 2}", true, false)), Some(at(10)));
        assert_eq!(extent(&[(1, 20)]).time(None, Some(&survey("{2: 1}", true, false))), None);
    }

    #[test]
    fn a_backups_time_holds_only_while_all_its_rows_are_there() {
        let time = |end: &str, second| {
            let end = end.parse().unwrap();
            let mark = BackupMark { file_count: 1, end, time: Some(at(second)) };
            extent(&[(1, 10), (1, 20)]).time(Some(&mark), None)
        };
        assert_eq!(time("{1: 2}", 30), Some(at(30)));
        assert_eq!(time("{1: 2}", 5), Some(at(5)));
        assert_eq!(time("{1: 3}", 30), Some(at(20)));
        assert_eq!(time("{1: 1}", 15), Some(at(20)));
    }
}
