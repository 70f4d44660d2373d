//! Keeping long work off the Store's thread: index builds, format checks, and freeing a space's tuples.

use std::time::{Duration, Instant};

use super::data::Data;
use super::{Effect, SessionId, Token};
use crate::storage::{Build, Requester};

/// A build that has not caught up after so many rounds is being outrun, so writes wait for its next.
const MAX_ROUNDS: u32 = 4;
/// A build is kept this long for its statement, whose client may have gone.
const KEEP_TIME: Duration = Duration::from_secs(10);
/// The followers need no extra time for a build that was shorter.
const NOTABLE_BUILD: Duration = Duration::from_millis(100);

#[derive(Default)]
pub struct BuildProgress {
    started: Option<Instant>,
    rounds: u32,
    /// The build that is ready is given up at this time.
    pub expires: Option<Instant>,
    /// The batch of a peer that was last suspended. While it is blocked, all later rows wait.
    pub rows: Option<Token>,
}

impl From<SessionId> for Requester {
    fn from(session: SessionId) -> Self {
        Self::Connection(session.0)
    }
}

impl From<Token> for Requester {
    fn from(token: Token) -> Self {
        Self::Token(token.0)
    }
}

impl BuildProgress {
    pub fn is_outrun(&self) -> bool {
        self.rounds >= MAX_ROUNDS
    }
}

impl Data {
    /// Hands out the round that is due, if one is.
    pub(super) fn run_builds(&mut self) {
        if let Some(build) = self.database.builds.take_due() {
            self.build.started.get_or_insert(self.env.now());
            self.build.expires = None;
            self.effects.push(Effect::Build(build));
        }
    }

    pub(super) fn finish_build_round(&mut self, build: Box<Build>) {
        if let Some(useless) = self.database.finish_build_round(build) {
            self.effects.push(Effect::Free(useless));
        }
        self.build.rounds += 1;
        if self.database.builds.is_running() {
            return self.run_builds();
        }
        let now = self.env.now();
        let spent = self.build.started.map_or(Duration::ZERO, |started| now - started);
        self.allow_for_build(now, spent);
        (self.build.started, self.build.rounds) = (None, 0);
        self.build.expires = Some(now + KEEP_TIME);
    }

    /// `requester` has had its turn. A build that it has not used, as after a refusal, must not hold the others up.
    pub(super) fn release_build(&mut self, requester: impl Into<Requester>) {
        if self.database.builds.owner() == Some(requester.into())
            && let Some(build) = self.database.builds.take_ready()
        {
            self.effects.push(Effect::Free(build));
        }
    }

    pub(super) fn expire_build(&mut self, now: Instant) {
        if self.build.expires.take_if(|due| *due <= now).is_some()
            && let Some(build) = self.database.builds.take_ready()
        {
            self.effects.push(Effect::Free(build));
        }
    }

    /// Follows the builds that could not be suspended, such as those in a transaction.
    pub(super) fn allow_for_inline_builds(&mut self, now: Instant) {
        let Some(total) = self.env.resources().meters.builds.total() else { return };
        let spent = total - std::mem::replace(&mut self.raft.build_time, total);
        self.allow_for_build(now, spent);
    }

    /// The followers must repeat a build before they can acknowledge it.
    fn allow_for_build(&mut self, now: Instant, spent: Duration) {
        if spent >= NOTABLE_BUILD {
            self.raft.consensus.extend_timeouts(now, 2 * spent);
        }
    }
}
