//! This node's own data and log, as a comparison reads them.

use std::sync::Arc;
use std::time::Duration;

use actix::Addr;

use crate::actors::messages::{Ask, ask};
use crate::actors::published::Published;
use crate::actors::store::Store;
use crate::diff::Cut;
use crate::proto::{Error, Result, SpaceId, Statement, Vclock};
use crate::storage::files::{Cursor, Step, WalPosition};
use crate::storage::{Dialect, Touched};
use crate::txn::{Answer, Environment, Question};

pub struct Local {
    pub node: Arc<Published>,
    pub store: Addr<Store>,
}

/// Reads the log on from some position.
pub struct LogTail {
    cursor: Cursor,
    reached: Vclock,
}

impl Local {
    pub async fn ask(&self, question: Question) -> Result<Answer> {
        ask(|token| self.store.do_send(Ask(question, token))).await
    }

    /// Also gives a position of the log that is not past the cut.
    pub async fn open_cut(&self) -> Result<(Cut, WalPosition)> {
        let start = self.node.position();
        Ok((Cut::new(*self.ask(Question::Copy).await?.into_database()), start))
    }

    pub async fn name_of(&self, space: SpaceId) -> Result<Option<String>> {
        Ok(self.open_cut().await?.0.space(space).map(|space| space.def.name.clone()))
    }

    /// Waits until the log has the rows of `goal`, or has got no nearer for as long as `wait`. Returns whether it has them.
    pub async fn reach(&self, goal: &Vclock, wait: Duration) -> bool {
        let mut position = self.node.position.clone();
        loop {
            let held = position.borrow().vclock.common(goal);
            if held.covers(goal) {
                return true;
            }
            let nearer = position.wait_for(|now| now.vclock.common(goal) != held);
            if !matches!(tokio::time::timeout(wait, nearer).await, Ok(Ok(_))) {
                return false;
            }
        }
    }

    pub fn tail_at(&self, start: &WalPosition) -> Result<LogTail> {
        let cursor = Cursor::at(self.node.directory()?.clone(), start)?;
        Ok(LogTail { cursor, reached: start.vclock.replicated() })
    }

    /// This is like [`tail_at`](Self::tail_at), but may have to search a whole xlog.
    pub fn tail_after(&self, start: &Vclock) -> Result<LogTail> {
        let cursor = Cursor::open(self.node.directory()?.clone(), start, &self.node.position())?;
        Ok(LogTail { cursor, reached: start.replicated() })
    }

    /// Brings the cut to `goal`, or as near as the log gets.
    pub async fn advance(
        &self,
        cut: &mut Cut,
        start: &WalPosition,
        goal: &Vclock,
        wait: Duration,
    ) -> Result<()> {
        if cut.vclock().covers(goal) {
            return Ok(());
        }
        self.reach(goal, wait).await;
        let read = self.tail_at(start)?.read(&self.node.position(), |statements, dialect| {
            cut.advance(statements, goal, dialect);
            !cut.vclock().covers(goal)
        });
        cut.finish_advance();
        read
    }

    /// Notes what the rows past `after` have written, up to the log's end.
    pub fn note_touched(
        &self,
        tail: &mut LogTail,
        cut: &Cut,
        after: &Vclock,
        touched: &mut Touched,
    ) -> Result<()> {
        tail.read(&self.node.position(), |statements, _| {
            let is_new = |it: &&Statement| {
                !it.row.header.is_local && it.row.header.lsn > after.get(it.row.header.origin)
            };
            statements
                .iter()
                .filter(is_new)
                .for_each(|it| cut.database().note_touched(it, touched));
            true
        })
    }
}

impl LogTail {
    /// Shows `visit` the rows up to `end`, for as long as it returns true.
    fn read(
        &mut self,
        end: &WalPosition,
        mut visit: impl FnMut(&[Statement], Dialect) -> bool,
    ) -> Result<()> {
        let check = |reached: &Vclock, due: &Vclock| match reached.covers(due) {
            true => Ok(()),
            false => Err(Error::gap(reached, &due.replicated())),
        };
        loop {
            match self.cursor.step(end)? {
                Step::Start(position) => check(&self.reached, &position)?,
                Step::End => return check(&self.reached, &end.vclock),
                Step::Rows(rows) => {
                    for header in rows.iter().map(|row| row.header) {
                        self.reached
                            .set(header.origin, header.lsn.max(self.reached.get(header.origin)));
                    }
                    if !visit(&rows.statements(), self.cursor.dialect()) {
                        return Ok(());
                    }
                }
            }
        }
    }
}
