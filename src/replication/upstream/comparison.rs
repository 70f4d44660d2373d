//! Comparing the master's rows with those that this node holds under the same LSNs.

use std::collections::VecDeque;
use std::task::{Poll, ready};

use super::Context;
use super::probes::Probes;
use crate::machine::Pending;
use crate::proto::{Result, Stamp, Stamps};
use crate::storage::files::{Cursor, FileError, WalPosition};

pub struct Comparison {
    /// This node was here when it subscribed.
    pub held: WalPosition,
    pub probes: Probes,
    /// These are to be looked up in this node's log. There are at most three for each origin, and one
    /// leaves only once it has matched.
    unchecked: VecDeque<Stamp>,
    /// The search runs beside the stream, since it may outlast the master's timeout.
    search: Option<Pending<Result<Option<Stamp>, FileError>>>,
    has_news: bool,
}

impl Comparison {
    pub fn new(held: WalPosition, probes: Probes, unchecked: VecDeque<Stamp>) -> Self {
        Self { held, probes, unchecked, search: None, has_news: true }
    }

    pub fn is_idle(&self) -> bool {
        self.unchecked.is_empty()
    }

    /// A row that later ones could follow is this node's last, and so is compared at once.
    pub fn compare(&mut self, theirs: Stamp) -> Result<()> {
        match self.held.stamps.at(theirs.origin, theirs.lsn) {
            Some(ours) => ours.check(&theirs)?,
            None => self.unchecked.push_back(theirs),
        }
        self.has_news = true;
        Ok(())
    }

    /// It is ready when every row has matched, and then tells whether any has since it was last ready.
    pub fn poll(&mut self, cx: &mut Context) -> Poll<Result<bool>> {
        while let Some(&theirs) = self.unchecked.front() {
            let search = self.search.get_or_insert_with(|| {
                cx.work(move |env| match env.directory() {
                    Ok(it) => {
                        Cursor::stamp_of(it.clone(), (theirs.origin, theirs.lsn), &env.position())
                    }
                    Err(_) => Ok(None),
                })
            });
            let found = ready!(search.poll());
            self.search = None;
            match found? {
                Some(ours) => ours.check(&theirs)?,
                None => Stamps::from_iter([theirs]).check_order(&self.held.stamps)?,
            }
            self.unchecked.pop_front();
        }
        Poll::Ready(Ok(std::mem::take(&mut self.has_news)))
    }
}
