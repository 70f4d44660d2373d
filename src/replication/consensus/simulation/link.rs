//! One simulated subscription: an ordered stream each way, with heartbeats and timeouts.

use std::collections::VecDeque;

use super::node::{Node, Row};
use super::{Bug, PERIOD, Tick};
use crate::proto::{Announcement, Code, Round, Vclock};
use crate::replication::consensus::Ack;

enum Message {
    Row(Row),
    Raft(Announcement),
    Heartbeat(Round),
}

/// Each item with the time of its arrival.
struct Wire<T>(VecDeque<(Tick, T)>);

impl<T> Wire<T> {
    fn receive(&mut self, now: Tick) -> Option<T> {
        self.0.pop_front_if(|(at, _)| *at <= now).map(|(_, item)| item)
    }
}

pub enum Break {
    Lost,
    /// The follower's rows do not fit the master's.
    Diverged,
}

pub struct Link {
    down: Wire<Message>,
    up: Wire<Ack>,
    /// The master's half, which notices a failure by itself.
    pub relay: Option<Relay>,
    pub applier: Option<Applier>,
}

pub struct Relay {
    cursor: usize,
    /// What the follower had at the start.
    from: Vclock,
    announced: Option<Announcement>,
    asked: (Tick, Round),
    heard: Tick,
}

pub struct Applier {
    round: Round,
    acked: Option<(Tick, Vclock, Round)>,
    heard: Tick,
}

impl Link {
    pub fn subscribe(master: &Node, follower: &Node, now: Tick) -> Result<Self, Break> {
        for (origin, lsn) in master.logged.common(&follower.logged).components() {
            if master.row_id(origin, lsn) != follower.row_id(origin, lsn) {
                return Err(Break::Diverged);
            }
        }
        let (from, round) = (follower.logged.clone(), Round::default());
        Ok(Self {
            down: Wire(VecDeque::new()),
            up: Wire(VecDeque::new()),
            relay: Some(Relay { cursor: 0, from, announced: None, asked: (0, round), heard: now }),
            applier: Some(Applier { round, acked: None, heard: now }),
        })
    }

    /// The master's turn. What it sends arrives at `arrival`. It can read only if `is_open`.
    pub fn relay(
        &mut self,
        master: &Node,
        (now, arrival): (Tick, Tick),
        is_open: bool,
    ) -> Result<Option<Ack>, Break> {
        let Some(relay) = &mut self.relay else { return Ok(None) };
        let mut send = |message| self.down.0.push_back((arrival, message));
        let fresh = master.disk.log[relay.cursor..]
            .iter()
            .filter(|row| row.lsn > relay.from.get(row.origin));
        fresh.for_each(|row| send(Message::Row(row.clone())));
        relay.cursor = master.disk.log.len();
        if relay.announced.as_ref() != Some(&master.announcement) {
            send(Message::Raft(relay.announced.insert(master.announcement.clone()).clone()));
        }
        let round = master.consensus.round();
        if now >= relay.asked.0 + PERIOD || round != relay.asked.1 {
            relay.asked = (now, round);
            send(Message::Heartbeat(round));
        }
        let newest = std::iter::from_fn(|| is_open.then(|| self.up.receive(now))?).last();
        match newest {
            Some(ack) => {
                relay.heard = now;
                Ok(Some(ack)
                    .filter(|ack| ack.vclock.get(master.id) <= master.logged.get(master.id)))
            }
            None if now > relay.heard + 4 * PERIOD => Err(Break::Lost),
            None => Ok(None),
        }
    }

    /// The follower's turn. Returns the newest RAFT message.
    pub fn apply(
        &mut self,
        follower: &mut Node,
        (now, arrival): (Tick, Tick),
        is_open: bool,
        bug: Option<Bug>,
    ) -> Result<Option<Announcement>, Break> {
        let Some(applier) = &mut self.applier else { return Ok(None) };
        let mut newest = None;
        while is_open
            && !follower.limbo.is_undoing()
            && let Some(message) = self.down.receive(now)
        {
            applier.heard = now;
            match message {
                Message::Raft(announcement) => newest = Some(announcement),
                Message::Heartbeat(round) => applier.round = round,
                Message::Row(row) => {
                    follower.take(row).map_err(|error| match error.code {
                        Code::SPLIT_BRAIN => Break::Diverged,
                        _ => Break::Lost,
                    })?;
                }
            }
        }
        let ack = follower.ack(applier.round, bug);
        let is_known = |(at, vclock, round): &(Tick, Vclock, Round)| {
            now < at + PERIOD && *vclock == ack.vclock && *round == ack.round
        };
        if !applier.acked.as_ref().is_some_and(is_known) {
            applier.acked = Some((now, ack.vclock.clone(), ack.round));
            self.up.0.push_back((arrival, ack));
        }
        if now > applier.heard + 4 * PERIOD { Err(Break::Lost) } else { Ok(newest) }
    }
}
