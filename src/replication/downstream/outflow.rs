//! Which rows of the log a follower is sent, and noticing when some are missing or differ from its own.

use crate::planted::Bug;
use crate::proto::replication::Subscribe;
use crate::proto::{
    Announcement, Decision, Error, Header, Kind, Lsn, Recorded, ReplicaId, Result, RowRef, Rows,
    Stamp, Stamps, SyncId, Term, Vclock, Vote, frame,
};

pub struct Outflow {
    /// The rows that the follower holds or has been offered.
    vclock: Vclock,
    /// The follower is sent no LSN past these.
    limits: Vclock,
    /// The follower has been sent the LSNs up to these.
    sent: Vclock,
    /// These are the stamps of the follower's last rows. No later row is sent unless the one here matches.
    expected: Stamps,
    is_for_lycosa: bool,
    wants_effects: bool,
    /// A CONFIRM of no more than this is sent as a NOP.
    confirmed: Vclock,
    /// The last RAFT message, if the follower takes any.
    announced: Option<Announcement>,
    sync: SyncId,
}

impl Outflow {
    /// Every row after `from`.
    pub fn after(from: &Vclock, is_for_lycosa: bool, sync: SyncId) -> Self {
        let mut limits = Vclock::default();
        ReplicaId::members().for_each(|id| limits.set(id, Lsn::MAX));
        let (sent, expected, confirmed) = Default::default();
        Self {
            vclock: from.replicated(),
            limits,
            sent,
            expected,
            is_for_lycosa,
            wants_effects: false,
            confirmed,
            announced: None,
            sync,
        }
    }

    /// Serves the member `follower`, which subscribes while this node is at `held`.
    ///
    /// It gets its own rows up to there, since it may have lost them. Any later ones come from it
    /// by replication, and sending them back would only be an echo. Rows up to `accepted` may differ.
    pub fn subscribed(
        request: &Subscribe,
        follower: ReplicaId,
        held: &Vclock,
        accepted: &Vclock,
        sync: SyncId,
    ) -> Self {
        let mut outflow = Self::after(&request.vclock, request.extras.is_some(), sync);
        outflow.wants_effects = request.wants_effects;
        if let Some(extras) = &request.extras {
            outflow.expected = extras.lineage.stamps.ending(&request.vclock).after(accepted);
        }
        if !request.is_anonymous && request.version.has_elections() {
            outflow.announced = Some(Announcement::follower(Vote::uncast(Term(0))));
        }
        let own_rows = if Bug::WithholdOwnRows.is_planted() { Lsn(0) } else { held.get(follower) };
        outflow.limits.set(follower, own_rows);
        request.filter.iter().for_each(|id| outflow.limits.set(*id, Lsn(0)));
        outflow
    }

    /// The follower has been given these transactions as confirmed, ahead of the rows that say so. Tarantool would take
    /// those for a split brain.
    pub fn omit_confirmations(&mut self, confirmed: &Vclock) {
        if !self.is_for_lycosa {
            self.confirmed = confirmed.clone();
        }
    }

    #[inline]
    fn is_omitted(&self, row: &RowRef) -> bool {
        row.header.kind == Kind::SYNC_CONFIRM
            && Decision::decode(row.header.kind, row.body)
                .and_then(Result::ok)
                .is_some_and(|decision| decision.lsn <= self.confirmed.get(decision.owner))
    }

    pub fn vclock(&self) -> &Vclock {
        &self.vclock
    }

    pub fn sent(&self) -> &Vclock {
        &self.sent
    }

    /// Appends a RAFT message, if it is news.
    pub fn announce(&mut self, announcement: &Announcement, out: &mut Vec<u8>) {
        let is_news = |last: &&mut Announcement| {
            **last != *announcement && last.vote.term <= announcement.vote.term
        };
        if let Some(last) = self.announced.as_mut().filter(is_news) {
            last.clone_from(announcement);
            announcement.encode(out);
        }
    }

    /// Tarantool must hear of a term before it gets the row that starts it.
    #[inline]
    fn announce_term_of(&mut self, row: &RowRef, out: &mut Vec<u8>) {
        if let Some(Ok(decision)) = Decision::decode(row.header.kind, row.body)
            && let Some(term) = decision.op.term()
            && self.announced.as_ref().is_some_and(|last| last.vote.term < term)
        {
            self.announce(&Announcement::follower(Vote::uncast(term)), out);
        }
    }

    /// Compares the follower's last rows with those of `stamps` that have the same LSNs.
    pub fn compare(&self, stamps: &Stamps) -> Result<()> {
        Ok(self.expected.check_all(stamps)?)
    }

    /// Checks that nothing before `position` has been passed over.
    pub fn arrive_at(&self, position: &Vclock) -> Result<()> {
        if self.vclock.covers(position) {
            Ok(())
        } else {
            Err(Error::gap(&self.vclock, &position.replicated()))
        }
    }

    /// Appends a frame for each row of these whole transactions that the follower needs.
    pub fn forward(&mut self, rows: &Rows, out: &mut Vec<u8>) -> Result<()> {
        let rows: Vec<_> = rows.iter().collect();
        rows.split_inclusive(|row| row.header.ends_transaction())
            .try_for_each(|rows| self.forward_transaction(rows, out))
    }

    fn forward_transaction(&mut self, rows: &[RowRef], out: &mut Vec<u8>) -> Result<()> {
        let shared = rows.iter().filter(|row| row.header.origin != ReplicaId::LOCAL);
        let (Some(first), Some(last), Some(closing)) =
            (shared.clone().next(), shared.clone().next_back(), rows.last())
        else {
            return Ok(());
        };
        let (origin, first, last) = (first.header.origin, first.header.lsn, last.header.lsn);
        let held = self.vclock.get(origin);
        if first <= held {
            let mut met = shared.clone().filter(|row| row.header.lsn == held);
            met.try_for_each(|row| self.expected.check(&Stamp::of(*row)))?;
        }
        if last <= held {
            return Ok(());
        }
        if first > held.next() {
            return Err(Error::hole(&self.vclock, origin, first));
        }
        self.vclock.set(origin, last);
        if last > self.limits.get(origin) {
            return Ok(());
        }
        self.sent.set(origin, last);
        self.announce_term_of(closing, out);
        for row in shared {
            // Old files count local rows in the node's own component, where they must leave no hole.
            let (header, body) = match row.header.is_local || self.is_omitted(row) {
                true => (row.header.to_nop(), &[][..]),
                false => (*row.header, row.body),
            };
            let row = RowRef { header: &header, body };
            let header = match (self.wants_effects, self.is_for_lycosa) {
                (true, _) => header,
                (false, true) => header.recording(Recorded::Nothing),
                (false, false) => header.unmarked(),
            };
            let mut header = Header { sync: self.sync, ..header };
            header.place_in_transaction(first, last, closing.header);
            frame::put(out, &header, |out| match self.wants_effects {
                true => out.extend_from_slice(body),
                false => row.put_request(out),
            });
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use bytes::BytesMut;

    use super::*;
    use crate::proto::{InstanceUuid, Row, Version};

    fn row(origin: u64, lsn: u64) -> Header {
        let origin = ReplicaId::new(origin).unwrap();
        Header {
            origin,
            lsn: Lsn(lsn),
            is_local: origin == ReplicaId::LOCAL,
            ..Header::of(Kind::NOP)
        }
    }

    /// The follower has the id 2.
    fn outflow(from: &str, held: &str, filter: &[u64]) -> Outflow {
        let filter = filter.iter().filter_map(|id| ReplicaId::new(*id)).collect();
        let (instance, vclock) = (InstanceUuid::random(), from.parse().unwrap());
        let request = Subscribe {
            replicaset: None,
            instance,
            vclock,
            version: Version::OURS,
            filter,
            is_anonymous: false,
            wants_effects: false,
            extras: None,
            reports: None,
        };
        Outflow::subscribed(
            &request,
            ReplicaId::new(2).unwrap(),
            &held.parse().unwrap(),
            &Vclock::default(),
            SyncId(0),
        )
    }

    fn sent(outflow: &mut Outflow, headers: &[Header]) -> Result<Vec<Header>> {
        let (mut rows, mut out) = (Rows::default(), Vec::new());
        headers.iter().for_each(|header| rows.push(RowRef { header, body: &[] }));
        outflow.forward(&rows, &mut out)?;
        let mut frames = BytesMut::from(&out[..]);
        std::iter::from_fn(|| frame::take(&mut frames, usize::MAX).unwrap())
            .map(|frame| Ok(Row::from_frame(frame)?.header))
            .collect()
    }

    #[test]
    fn a_follower_gets_its_own_rows_up_to_the_subscription_and_none_later() {
        let log = [row(2, 1), row(2, 2), row(1, 1), row(2, 3), row(2, 4), row(1, 2)];
        let headers = sent(&mut outflow("{2: 1}", "{1: 1, 2: 3}", &[]), &log).unwrap();
        assert_eq!(headers, [log[1], log[2], log[3], log[5]]);
    }

    #[test]
    fn filtered_origins_are_left_out_without_making_a_gap() {
        let mut outflow = outflow("{}", "{1: 1, 2: 1}", &[2]);
        assert_eq!(sent(&mut outflow, &[row(2, 1), row(1, 1)]), Ok(vec![row(1, 1)]));
        assert_eq!(outflow.arrive_at(&"{0: 7, 1: 1, 2: 1}".parse().unwrap()), Ok(()));
    }

    #[test]
    fn a_transaction_that_ends_in_a_local_row_still_ends() {
        let mut rows = [row(0, 9), row(1, 1), row(1, 2), row(0, 10)];
        rows.iter_mut().for_each(|row| row.tsn_offset = Some(row.lsn.0 - 1));
        rows[3].flags = 1;
        let headers = sent(&mut outflow("{}", "{}", &[]), &rows).unwrap();
        let framing: Vec<_> =
            headers.iter().map(|header| (header.tsn_offset, header.ends_transaction())).collect();
        assert_eq!(framing, [(Some(0), false), (Some(1), true)]);
    }

    #[test]
    fn nothing_follows_a_row_that_differs_from_the_followers() {
        let at = |second| {
            let time = std::time::UNIX_EPOCH + std::time::Duration::from_secs(second);
            Header { timestamp: Some(time.into()), ..row(1, 3) }.by_author()
        };
        let outcome = |ours| {
            let mut outflow = outflow("{1: 3}", "{1: 4}", &[]);
            outflow.expected = Stamps::from_iter([Stamp::of(RowRef { header: &at(1), body: &[] })]);
            sent(&mut outflow, &[row(1, 2), ours, row(1, 4)]).map_err(|error| error.code)
        };
        assert_eq!(outcome(at(1)), Ok(vec![row(1, 4)]));
        assert_eq!(outcome(at(2)), Err(crate::proto::Code::SPLIT_BRAIN));
    }

    #[test]
    fn a_gap_is_reported_at_a_file_border_and_inside_a_file() {
        let text = "Missing .xlog file between LSN 3 {1: 3} and 4 {1: 4}";
        let mut outflow = outflow("{1: 3}", "{1: 5}", &[]);
        assert_eq!(outflow.arrive_at(&"{1: 4}".parse().unwrap()).unwrap_err().to_string(), text);
        assert_eq!(sent(&mut outflow, &[row(1, 5)]).unwrap_err().to_string(), text);
    }
}
