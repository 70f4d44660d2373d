//! The state machines in the place of each node of a recorded Tarantool 3.3 conversation.

use std::time::{Duration, Instant};

use serde_json::Value;

use super::*;
use crate::proto::replication::Position;
use crate::proto::{Kind, Lsn, Row, Wait, frame};
use crate::storage::limbo::Admission;

/// A node whose log takes every row at once.
struct Player {
    name: char,
    rules: Rules,
    consensus: Consensus,
    limbo: Limbo<()>,
    vclock: Vclock,
    now: Instant,
    votes: Vec<(u64, u8)>,
    decisions: Vec<Decision>,
}

fn id(name: char) -> ReplicaId {
    ReplicaId::new(name as u64 - 'a' as u64 + 1).unwrap()
}

fn row_of(line: &Value) -> Option<Row> {
    let bytes = hex::decode(line["hex"].as_str().filter(|_| line["type"] != "GREETING")?).unwrap();
    let frame = frame::next(&mut &bytes[..], usize::MAX).unwrap().unwrap().to_vec();
    Some(Row::from_frame(frame.into()).unwrap())
}

fn lines(file: &str) -> Vec<Value> {
    let path = format!("{}/../shared/fixtures/wire/{file}.jsonl", env!("CARGO_MANIFEST_DIR"));
    std::fs::read_to_string(path).unwrap().lines().map(|line| line.parse().unwrap()).collect()
}

impl Player {
    /// `direct` carries out the recording's notes. Returns the node as the recording leaves it.
    fn replay(
        file: &str,
        name: char,
        (members, vclock): (&str, &str),
        direct: impl Fn(&mut Self, &str),
    ) -> Self {
        let mut rules =
            Rules::new(&Config::default(), Some(id(name)), members.chars().map(id).collect());
        (rules.period, rules.election_timeout) =
            (Duration::from_millis(500), Duration::from_secs(1));
        let start = Instant::now();
        let mut player = Self {
            name,
            consensus: Consensus::new(Vote::default(), &rules, start, 1),
            rules,
            limbo: Limbo::default(),
            vclock: vclock.parse().unwrap(),
            now: start,
            votes: Vec::new(),
            decisions: Vec::new(),
        };
        for line in lines(file) {
            player.now =
                line["t"].as_f64().map_or(player.now, |t| start + Duration::from_secs_f64(t));
            match line["note"].as_str() {
                Some(note) => direct(&mut player, note),
                None => player.overhear(&line),
            }
            player.step_raft();
        }
        player
    }

    fn overhear(&mut self, line: &Value) {
        let [replica, _, master] = line["link"].as_str().unwrap().chars().collect::<Vec<_>>()[..]
        else {
            panic!("{line}")
        };
        // The last to close are the subscriptions; those before them only asked for ballots.
        if line["type"] == "CLOSE" && self.limbo.ownership().term > Term(0) {
            (replica == self.name).then(|| self.consensus.heard(id(master), None));
            (master == self.name).then(|| self.consensus.acked(id(replica), None, self.now));
        }
        let Some(row) = row_of(line) else { return };
        match (line["dir"] == "m>r", row.header.kind) {
            (true, Kind::RAFT) if replica == self.name => {
                let announcement = Announcement::decode_from(id(master), &row.body).unwrap();
                self.consensus.heard(id(master), Some(announcement));
            }
            (false, Kind::OK) if master == self.name => {
                let Position { vclock, term, .. } = Position::decode(&row).unwrap();
                let ack = Ack { vclock, term, queue_term: None, round: Round(0) };
                self.consensus.acked(id(replica), Some(ack), self.now);
            }
            // Its own decisions it must reach by itself.
            (true, kind)
                if master == self.name && row.header.origin == id(master) && !kind.is_dml() => {}
            (true, _)
                if replica == self.name
                    || master == self.name && row.header.origin == id(master) =>
            {
                self.take(&row)
            }
            _ => {}
        }
    }

    fn take(&mut self, Row { header, body }: &Row) {
        let (origin, lsn) = (header.origin, header.lsn);
        if lsn <= self.vclock.get(origin) {
            return;
        }
        assert_eq!(lsn, self.vclock.get(origin).next());
        if let Some(decision) = Decision::decode(header.kind, body).map(Result::unwrap) {
            assert_eq!(
                self.limbo.admit_decision(&decision, origin, &self.vclock, None),
                Ok(Admission::Apply)
            );
            self.record(decision, origin);
        } else {
            assert_eq!(self.limbo.admit(origin, header.wait()), Ok(Admission::Apply));
            (header.wait() == Wait::Quorum).then(|| self.limbo.push(origin, (lsn, lsn), ()));
            self.vclock.advance(origin);
        }
    }

    fn record(&mut self, decision: Decision, author: ReplicaId) {
        // What only lycosa adds is left out.
        let decision = Decision { basis: None, is_imposed: false, ..decision };
        self.limbo.record(&decision, (author, self.vclock.advance(author)));
        self.limbo.apply_decision();
        self.decisions.push(decision);
    }

    fn step_raft(&mut self) {
        loop {
            let Self { rules, limbo, vclock, now, .. } = self;
            let node_state = NodeState {
                now: *now,
                rules,
                limbo,
                held: vclock,
                logged: vclock,
                may_write: true,
            };
            match self.consensus.poll(&node_state, &mut Wakeup::default()) {
                Some(Action::Store(vote)) => {
                    self.votes.extend(vote.candidate.map(|id| (vote.term.0, id.get())));
                    self.consensus.logged(vote);
                }
                Some(Action::Write(decision)) => self.record(decision, id(self.name)),
                Some(Action::Answer(outcome)) => outcome.unwrap(),
                None => return,
            }
        }
    }
}

/// Gives the decisions as they are on one link.
fn recorded_decisions(file: &str, link: &str) -> Vec<Decision> {
    let rows = lines(file)
        .into_iter()
        .filter(|line| line["link"] == link)
        .filter_map(|line| row_of(&line));
    rows.filter_map(|row| Decision::decode(row.header.kind, &row.body))
        .map(Result::unwrap)
        .collect()
}

#[test]
#[ignore = "needs the recordings in ../shared"]
fn the_owner_reaches_tarantools_decisions_and_its_follower_takes_them() {
    let (file, start) = ("sync_confirm_rollback", ("ab", "{1: 6}"));
    let owner = Player::replay(file, 'a', start, |a, note| match note {
        _ if note.contains("promote") => a.consensus.call(RoleChange::Promote, a.now).unwrap(),
        _ if note.contains("demote") => a.consensus.call(RoleChange::Demote, a.now).unwrap(),
        _ if note.contains("quorum 3") => {
            (a.rules.quorum, a.rules.queue_timeout) = (3, Duration::from_millis(500))
        }
        _ => {}
    });
    let (follower, recorded) =
        (Player::replay(file, 'b', start, |_, _| {}), recorded_decisions(file, "b<a"));
    assert_eq!((recorded.len(), &owner.decisions, &follower.decisions), (5, &recorded, &recorded));
    assert_eq!(
        (owner.vclock, owner.limbo.ownership()),
        (follower.vclock, follower.limbo.ownership())
    );
    assert!(follower.limbo.is_empty());
}

#[test]
#[ignore = "needs the recordings in ../shared"]
fn each_node_of_the_failover_does_as_tarantool_did_but_wins_a_term_sooner() {
    let (file, start) = ("election_failover", ("abc", "{1: 7}"));
    let recorded = recorded_decisions(file, "c<b");
    let first = Player::replay(file, 'a', start, |a, note| match note {
        _ if note.contains("promote") => {
            a.rules.mode = ElectionMode::Manual;
            a.consensus.call(RoleChange::Promote, a.now).unwrap()
        }
        _ if note.contains("quorum 4") => a.rules.quorum = 4,
        _ => {}
    });
    assert_eq!((&first.votes[..], &first.decisions[..]), (&[(2, 1)][..], &recorded[..2]));

    let voter = Player::replay(file, 'c', start, |c, _| c.rules.mode = ElectionMode::Voter);
    assert_eq!((&voter.votes[..], &voter.decisions), (&[(2, 1), (3, 2), (4, 2)][..], &recorded));

    let heir = Player::replay(file, 'b', start, |b, note| {
        let is_due = note.contains("killed") || b.rules.mode == ElectionMode::Candidate;
        b.rules.mode = if is_due { ElectionMode::Candidate } else { ElectionMode::Voter };
        // From here on the recording answers a term that this node has no need of.
        b.name = if note.starts_with("b:") { 'z' } else { b.name };
    });
    assert_eq!(heir.votes[..2], [(2, 1), (3, 2)]);
    assert_eq!(heir.decisions[2], Decision::new(SynchroOp::Promote(Term(3)), id('a'), Lsn(11)));
}

#[test]
#[ignore = "needs the recordings in ../shared"]
fn every_raft_message_is_encoded_as_tarantool_encodes_it() {
    let mut count = 0;
    for line in lines("election_failover").iter().filter(|line| line["type"] == "RAFT") {
        let (row, mut ours) = (row_of(line).unwrap(), Vec::new());
        let sender = id(line["link"].as_str().unwrap().chars().last().unwrap());
        Announcement::decode_from(sender, &row.body).unwrap().encode(&mut ours);
        assert_eq!(
            row_of(&serde_json::json!({"hex": hex::encode(ours)})).unwrap().body,
            row.body,
            "{line}"
        );
        count += 1;
    }
    assert!(count > 30);
}
