//! Merging the streams of a cluster's replica sets into one.
//!
//! A bucket's arrival waits until its sender's stream has given the bucket's last write there, which keeps each key's
//! changes in order. A router's change of the schema waits until every stream has come to it, and is given once.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::{ChangeEvent, Commit};
use crate::proto::vshard::{Mark, Move, SchemaVersion, SetId};
use crate::storage::buckets;
use crate::typed::{ClusterPosition, Position};

pub struct Merge {
    reached: ClusterPosition,
    /// Each open stream has its next event here, once that has come.
    heads: BTreeMap<SetId, Option<ChangeEvent>>,
    /// The sets that the router has.
    pub listed: Vec<SetId>,
}

enum Wait<'a> {
    Nothing,
    Sender(&'a SetId),
    Others(SchemaVersion),
}

impl Merge {
    pub fn new(reached: ClusterPosition) -> Self {
        Self { listed: reached.sets.keys().cloned().collect(), reached, heads: BTreeMap::new() }
    }

    pub fn position(&self) -> Position {
        Position::of_cluster(self.reached.clone())
    }

    pub fn position_of(&self, set: &SetId) -> Option<&Position> {
        self.reached.sets.get(set).map(|position| &**position)
    }

    pub fn open(&mut self, set: SetId, after: Position) {
        self.reached.sets.insert(set.clone(), after.into());
        self.heads.insert(set, None);
    }

    pub fn is_open(&self, set: &SetId) -> bool {
        self.heads.contains_key(set)
    }

    pub fn wants(&self, set: &SetId) -> bool {
        matches!(self.heads.get(set), Some(None))
    }

    pub fn offer(&mut self, set: &SetId, event: ChangeEvent) {
        self.heads.insert(set.clone(), Some(event));
    }

    fn wait_of<'a>(&self, event: &'a ChangeEvent) -> Wait<'a> {
        let ChangeEvent::Commit(Commit { mark: Some(mark), .. }) = event else {
            return Wait::Nothing;
        };
        match &**mark {
            Mark::Schema(version) if *version > self.reached.schema => Wait::Others(*version),
            Mark::Move(Move { from: Some((sender, left_at)), .. }) => {
                let has_passed =
                    |goal: Position| self.position_of(sender).is_some_and(|it| it.covers(&goal));
                if left_at.parse().ok().is_none_or(has_passed) {
                    Wait::Nothing
                } else {
                    Wait::Sender(sender)
                }
            }
            _ => Wait::Nothing,
        }
    }

    fn advance(&mut self, set: &SetId) -> Option<Commit> {
        let event = self.heads.get_mut(set)?.take()?;
        self.reached.sets.insert(set.clone(), Arc::new(event.position()?.clone()));
        let ChangeEvent::Commit(mut commit) = event else { return None };
        commit.changes.retain(|change| change.space() != buckets::NAME);
        Some(commit)
    }

    fn event_of(&self, commit: Commit) -> Option<ChangeEvent> {
        let is_news = !commit.changes.is_empty();
        is_news.then(|| {
            ChangeEvent::Commit(Commit { position: self.position(), mark: None, ..commit })
        })
    }

    /// Takes the events that wait for nothing. Returns whether there was one, though it may have had nothing to give.
    pub fn take(&mut self, events: &mut Vec<ChangeEvent>) -> bool {
        let is_ready = |head: &Option<_>| {
            head.as_ref().is_some_and(|it| matches!(self.wait_of(it), Wait::Nothing))
        };
        let ready: Vec<_> = self
            .heads
            .iter()
            .filter(|(_, head)| is_ready(head))
            .map(|(set, _)| set.clone())
            .collect();
        for set in &ready {
            let commit = self.advance(set).filter(|commit| commit.mark.is_none());
            events.extend(commit.and_then(|commit| self.event_of(commit)));
        }
        !ready.is_empty()
    }

    fn waits(&self) -> impl Iterator<Item = (&SetId, Option<Wait<'_>>)> {
        self.heads.iter().map(|(set, head)| (set, head.as_ref().map(|event| self.wait_of(event))))
    }

    /// The change of the schema that no stream can have anything before any more.
    pub fn due_change(&self) -> Option<SchemaVersion> {
        let mut first = None::<SchemaVersion>;
        for (_, wait) in self.waits().filter(|(set, _)| self.listed.contains(set)) {
            match wait? {
                Wait::Others(version) => first = Some(first.map_or(version, |it| it.min(version))),
                // A bucket moves only between sets with the same schema, and the sender waits at a later one.
                Wait::Sender(sender) if self.listed.contains(sender) && self.is_open(sender) => {}
                Wait::Sender(_) | Wait::Nothing => return None,
            }
        }
        first
    }

    pub fn take_change(&mut self, version: SchemaVersion) -> Option<ChangeEvent> {
        let is_at_it =
            |wait: &Option<Wait>| matches!(wait, Some(Wait::Others(it)) if *it == version);
        let sets: Vec<_> =
            self.waits().filter(|(_, wait)| is_at_it(wait)).map(|(set, _)| set.clone()).collect();
        let commits: Vec<_> = sets.iter().filter_map(|set| self.advance(set)).collect();
        self.reached.schema = version;
        self.event_of(commits.into_iter().max_by_key(|commit| commit.changes.len())?)
    }

    /// A sender that some stream waits for, and that the router does not have.
    pub fn missing_sender(&self) -> Option<&SetId> {
        self.waits().find_map(|(_, wait)| match wait? {
            Wait::Sender(sender) if !self.listed.contains(sender) => Some(sender),
            _ => None,
        })
    }
}
