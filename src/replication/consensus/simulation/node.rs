//! One simulated node: the production [`Consensus`] and [`Limbo`], driven as the Store drives them, over
//! a log of bare rows.

use std::time::Instant;

use super::Bug;
use crate::proto::{
    Announcement, Code, Decision, Lsn, ReplicaId, Result, Round, Term, Vclock, Vote, Wait,
};
use crate::replication::consensus::{Ack, Action, Consensus, NodeState, Read, Rules, Wakeup};
use crate::storage::limbo::{Admission, Limbo, Savepoint, SeqNo};

/// Tells a row from any other, also from one under the same LSN. 0 stands for none.
pub type RowId = u64;

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Item {
    Synchronous(RowId),
    Asynchronous(RowId),
    Members(Vec<ReplicaId>),
}

#[derive(Debug, Clone)]
pub enum Body {
    Write(Item, Wait),
    Decision(Decision),
    Nop,
}

#[derive(Debug, Clone)]
pub struct Row {
    pub id: RowId,
    /// Its origin's row before it. This stands in for the comparing of stamps.
    previous: RowId,
    pub origin: ReplicaId,
    pub lsn: Lsn,
    pub body: Body,
}

#[derive(Clone, Default)]
pub struct Disk {
    pub log: Vec<Row>,
    pub vote: Vote,
}

pub struct Node {
    pub id: ReplicaId,
    pub disk: Disk,
    pub rules: Rules,
    pub consensus: Consensus,
    pub limbo: Limbo<usize>,
    /// All that has been applied, pending or not.
    pub data: Vec<Item>,
    pub held: Vclock,
    pub logged: Vclock,
    pub announcement: Announcement,
    /// What a crash loses.
    unwritten: (Vec<Row>, Option<Vote>),
    /// By origin, then by LSN.
    ids: Vec<Vec<RowId>>,
    /// The limbo, and the length of `data`, as of the last written row.
    written: (Savepoint, usize),
    shown: (Vclock, usize),
    /// The clients' synchronous writes that wait for a decision.
    waiters: Vec<(SeqNo, RowId)>,
    /// Each with how many writes had been acknowledged when it began.
    pub reads: Vec<(Read, usize)>,
    /// Of its next row.
    next_id: RowId,
}

impl Node {
    /// `seed` also sets its rows apart from those of every other run of any node.
    pub fn recover(id: ReplicaId, disk: Disk, rules: Rules, now: Instant, seed: u64) -> Self {
        let mut node = Self {
            id,
            consensus: Consensus::new(disk.vote, &rules, now, seed),
            disk: Disk { log: Vec::new(), ..disk },
            rules,
            limbo: Limbo::default(),
            data: Vec::new(),
            held: Vclock::default(),
            logged: Vclock::default(),
            announcement: Announcement::follower(disk.vote),
            unwritten: Default::default(),
            ids: vec![Vec::new(); ReplicaId::COUNT],
            written: Default::default(),
            shown: Default::default(),
            waiters: Vec::new(),
            reads: Vec::new(),
            next_id: seed << 20 | 1,
        };
        for row in disk.log {
            node.append(row);
            node.undo();
        }
        node.flush();
        node
    }

    pub fn row_id(&self, origin: ReplicaId, lsn: Lsn) -> Option<RowId> {
        let ids = &self.ids[usize::from(origin.get())];
        lsn.0.checked_sub(1).map_or(Some(0), |position| ids.get(position as usize).copied())
    }

    pub fn shown(&self) -> &[Item] {
        &self.data[..self.shown.1]
    }

    pub fn queue_term(&self) -> Term {
        self.limbo.ownership().term
    }

    pub fn written_queue_term(&self) -> Term {
        self.written.0.ownership.term
    }

    /// It has these members, and no decision or crash can take that back.
    pub fn has_settled_on(&self, members: &[ReplicaId]) -> bool {
        let is_change = |item: &Item| matches!(item, Item::Members(_));
        self.rules.members == members && !self.data[self.shown.1..].iter().any(is_change)
    }

    fn node_state(&self, now: Instant) -> NodeState<'_, usize> {
        let Self { rules, limbo, held, logged, .. } = self;
        NodeState { now, rules, limbo, held, logged, may_write: rules.own.is_some() }
    }

    pub fn owns_queue(&self, now: Instant) -> bool {
        self.consensus.owns_queue(&self.node_state(now))
    }

    pub fn is_writable(&self, now: Instant) -> bool {
        self.consensus.block(&self.node_state(now)).is_none() && !self.limbo.is_undoing()
    }

    pub fn has_unwritten(&self) -> bool {
        !self.unwritten.0.is_empty() || self.unwritten.1.is_some()
    }

    fn append(&mut self, row: Row) {
        self.held.set(row.origin, row.lsn);
        self.ids[usize::from(row.origin.get())].push(row.id);
        match &row.body {
            Body::Write(item, wait) => {
                match wait {
                    Wait::Quorum => {
                        self.limbo.push(row.origin, (row.lsn, row.lsn), self.data.len())
                    }
                    Wait::Turn | Wait::Nothing => self.limbo.note(row.origin, row.lsn),
                }
                self.data.push(item.clone());
            }
            Body::Decision(decision) => self.limbo.record(decision, (row.origin, row.lsn)),
            Body::Nop => {}
        }
        self.unwritten.0.push(row);
    }

    fn revise_rules(&mut self) {
        let members = self.shown().iter().rev().find_map(|item| match item {
            Item::Members(members) => Some(members.clone()),
            _ => None,
        });
        self.rules.members = members.expect("the first row names the members");
        self.rules.own = self.rules.members.contains(&self.id).then_some(self.id);
        self.rules.quorum = self.rules.members.len() / 2 + 1;
    }

    fn append_own(&mut self, body: Body) {
        let (origin, last) = (self.id, self.held.get(self.id));
        let previous = self.row_id(origin, last).expect("it holds that row");
        self.next_id += 1;
        self.append(Row { id: self.next_id - 1, previous, origin, lsn: last.next(), body });
    }

    pub fn write(&mut self, item: impl FnOnce(RowId) -> Item) {
        let item = item(self.next_id);
        let wait = self.limbo.admit_own(self.id, matches!(item, Item::Synchronous(_))).unwrap();
        self.append_own(Body::Write(item.clone(), wait));
        if let Item::Synchronous(id) = item {
            self.waiters.push((self.limbo.end(), id));
        }
    }

    pub fn take(&mut self, mut row: Row) -> Result<()> {
        let (lsn, expected) = match row.lsn <= self.held.get(row.origin) {
            true => (row.lsn, row.id),
            false => (Lsn(row.lsn.0 - 1), row.previous),
        };
        match self.row_id(row.origin, lsn) {
            None => return Err(Code::XLOG_GAP.error("")),
            Some(id) if id != expected => return Err(Code::SPLIT_BRAIN.error("")),
            Some(_) if lsn == row.lsn => return Ok(()),
            Some(_) => {}
        }
        let admission = match &row.body {
            Body::Write(_, wait) => self.limbo.admit(row.origin, *wait)?,
            Body::Decision(decision) => {
                self.limbo.admit_decision(decision, row.origin, &self.held, None)?
            }
            Body::Nop => Admission::Apply,
        };
        if admission == Admission::Void {
            row.body = Body::Nop;
        }
        self.append(row);
        Ok(())
    }

    pub fn ack(&self, round: Round, bug: Option<Bug>) -> Ack {
        let vclock = if bug == Some(Bug::AckBeforeWriting) { &self.held } else { &self.logged };
        let term = self.consensus.term().max(self.queue_term());
        let term = if bug == Some(Bug::AckWithoutTerm) { Term(0) } else { term };
        Ack { vclock: vclock.clone(), term, queue_term: Some(self.queue_term()), round }
    }

    pub fn step_raft(&mut self, now: Instant) {
        loop {
            let Self { rules, limbo, held, logged, consensus, .. } = self;
            let node_state =
                NodeState { now, rules, limbo, held, logged, may_write: rules.own.is_some() };
            match consensus.poll(&node_state, &mut Wakeup::default()) {
                Some(Action::Store(vote)) => self.unwritten.1 = Some(vote),
                Some(Action::Write(decision)) => self.append_own(Body::Decision(decision)),
                Some(Action::Answer(_)) => {}
                None => {
                    let news = consensus.announcement(&node_state);
                    return news.into_iter().for_each(|news| self.announcement = news);
                }
            }
        }
    }

    fn undo(&mut self) {
        if let Some((kept, first)) = self.limbo.apply_decision() {
            self.waiters.retain(|(seq_no, _)| *seq_no <= kept);
            self.data.truncate(first.before);
        }
    }

    /// Writes all that is on its way to the log. Returns the last write that a client is told has succeeded.
    pub fn flush(&mut self) -> Option<RowId> {
        self.disk.log.append(&mut self.unwritten.0);
        if let Some(vote) = self.unwritten.1.take() {
            self.disk.vote = vote;
            self.consensus.logged(vote);
        }
        self.undo();
        let savepoint = self.limbo.savepoint();
        if savepoint.casts_doubt_on(&self.written.0) {
            self.waiters.clear();
        }
        (self.logged, self.shown) = (self.held.clone(), (self.held.clone(), self.data.len()));
        if let Some(hidden) = self.limbo.release(&savepoint) {
            self.shown.0.set(hidden.origin, Lsn(hidden.first_lsn.0 - 1));
            self.shown.1 = hidden.before;
        }
        self.revise_rules();
        let answered =
            self.waiters.extract_if(.., |(seq_no, _)| *seq_no <= savepoint.decided).last();
        self.written = (savepoint, self.data.len());
        answered.map(|(_, id)| id)
    }

    pub fn fail_to_write(&mut self, now: Instant) {
        let (savepoint, len) = &self.written;
        self.limbo.rewind(savepoint, &self.logged);
        self.data.truncate(*len);
        self.waiters.retain(|(seq_no, _)| *seq_no <= savepoint.end);
        for row in std::mem::take(&mut self.unwritten).0 {
            self.ids[usize::from(row.origin.get())].pop();
        }
        self.held = self.logged.clone();
        self.consensus.log_failed(&self.rules, &self.logged, now);
    }

    /// Ends the reads that may run now. Returns how many acknowledged writes they must see.
    pub fn finish_reads(&mut self, now: Instant) -> Option<usize> {
        let mut reads = std::mem::take(&mut self.reads);
        let node_state = self.node_state(now);
        let due = reads
            .extract_if(.., |(read, _)| self.consensus.may_read(read, &self.shown.0, &node_state));
        let needed = due.map(|(_, needed)| needed).max();
        self.reads = reads;
        needed
    }
}

/// The first row of every log.
pub fn founding_row(members: Vec<ReplicaId>) -> Row {
    let (origin, body) = (members[0], Body::Write(Item::Members(members), Wait::Nothing));
    Row { id: RowId::MAX, previous: 0, origin, lsn: Lsn(1), body }
}
