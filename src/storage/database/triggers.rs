//! Running a script's triggers around a write, and telling it how a transaction has ended.
//!
//! The log holds what the triggers have made of a write, so recovery and followers need none.

use super::crossing::carrier;
use super::replay::transactions;
use super::{Arrival, Atomic, Database, FunctionCall, Progress, Visibility};
use crate::proto::reply::Data;
use crate::proto::{
    Dml, IndexId, Kind, ReplicaId, Result, RowMeta, RowRef, RowRole, Rows, Select, SpaceId,
    Statement, Timestamp, UserId, Wait,
};
use crate::storage::dml::{self, Source, Writer};
use crate::storage::pending::{Change, ChangeCount};
use crate::storage::schema::system;
use crate::storage::tuple::Tuple;

pub trait Triggers {
    fn watch(&self, space: SpaceId) -> Watch;

    /// An error of either refuses the write.
    fn before_replace(&self, atomic: Atomic, change: &RowChange) -> Result<Verdict>;

    fn on_replace(&self, atomic: Atomic, change: &RowChange) -> Result<()>;

    /// Gives the first value that a stored function returns, encoded.
    fn call(&self, atomic: Atomic, call: FunctionCall) -> Result<Vec<u8>>;
}

/// Which kinds of trigger a space has.
#[derive(Debug, Default, Clone, Copy)]
pub struct Watch {
    pub before: bool,
    pub after: bool,
}

impl Watch {
    #[inline]
    pub fn is_any(self) -> bool {
        self.before || self.after
    }
}

#[derive(Clone)]
pub struct RowChange {
    pub space: SpaceId,
    /// This is the kind of the request.
    pub kind: Kind,
    pub old: Option<Tuple>,
    pub new: Option<Tuple>,
}

/// What the `before_replace` triggers have decided.
pub enum Verdict {
    Proceed,
    Skip,
    /// The key is to get this tuple, or with `None` is to be deleted.
    Instead(Option<Vec<u8>>),
}

/// Waits for the end of a transaction. If it is dropped, that has been undone.
pub struct Observer {
    pub id: u64,
    changes: Vec<RowChange>,
    tell: Option<Box<dyn FnOnce(Ending) + Send + Sync>>,
}

pub struct Ending {
    pub is_committed: bool,
    pub changes: Vec<RowChange>,
}

impl Observer {
    pub fn new(id: u64, tell: impl FnOnce(Ending) + Send + Sync + 'static) -> Self {
        Self { id, changes: Vec::new(), tell: Some(Box::new(tell)) }
    }

    pub fn end(&mut self, is_committed: bool) {
        if let Some(tell) = self.tell.take() {
            tell(Ending { is_committed, changes: std::mem::take(&mut self.changes) });
        }
    }
}

impl Drop for Observer {
    fn drop(&mut self) {
        self.end(false);
    }
}

impl Atomic<'_> {
    /// If a trigger fails, the statement is undone with all that its triggers have written.
    #[cold]
    pub(super) fn write_with(
        &mut self,
        triggers: &dyn Triggers,
        dml: &Dml,
    ) -> Result<Option<Tuple>> {
        let savepoint = self.savepoint()?;
        self.run_statement(triggers, dml).inspect_err(|_| self.roll_back_to(&savepoint))
    }

    fn run_statement(&mut self, triggers: &dyn Triggers, request: &Dml) -> Result<Option<Tuple>> {
        let (space, kind, watch) = (request.space, request.kind(), triggers.watch(request.space));
        let (mut dml, calls_functions) = (request.clone(), self.data().calls_functions(request));
        if watch.before || calls_functions || self.fork.is_some() {
            self.data().admit(request, self.writer.user, self.origin)?;
            dml = self.fill_in(triggers, request)?.unwrap_or(dml);
            let completed = match &mut self.fork {
                Some(fork) => fork.complete(self.database, &dml, self.writer.user)?,
                None => self.database.complete(&dml, self.writer.user)?,
            };
            dml = completed.unwrap_or(dml);
            if let Some(change) = self.data().preview(&dml, Source::Client(self.writer))? {
                let change = RowChange { kind, ..change };
                self.depend_on(&change)?;
                let verdict = match watch.before {
                    true => triggers.before_replace(self.reborrow(), &change)?,
                    false => Verdict::Proceed,
                };
                match self.data().follow_verdict(verdict, &change, dml.clone())? {
                    // A Tarantool follower would fill in what a trigger has left out.
                    Some(decided) if decided != dml => {
                        dml = self.fill_in(triggers, &decided)?.unwrap_or(decided)
                    }
                    Some(_) => {}
                    None => return Ok(None),
                }
            }
        }
        self.check_constraints(triggers, &dml)?;
        let added = (space == system::SPACE).then(|| self.data().new_constraints(&dml));
        let (old, new) = self.write_plainly(&dml, |old, new| (old.cloned(), new.cloned()))?;
        self.check_space(triggers, &dml, &added.unwrap_or_default())?;
        let change = RowChange { space, kind, old, new };
        if watch.after && (change.old.is_some() || change.new.is_some()) {
            triggers.on_replace(self.reborrow(), &change)?;
        }
        Ok(dml.write.answer(change.old, change.new))
    }

    /// A trigger sees the old tuple, so a client's transaction conflicts with any later write to that.
    fn depend_on(&mut self, RowChange { space, old, new, .. }: &RowChange) -> Result<()> {
        let (Some(fork), Some(tuple)) = (&mut self.fork, old.as_ref().or(new.as_ref())) else {
            return Ok(());
        };
        let key = fork.database.catalog.space(*space)?.key_of(tuple).unwrap_or_default();
        let select = Select::by_key(*space, IndexId::PRIMARY, key.into());
        Data::collect(|out| fork.select(self.database, UserId::ADMIN, &select, out)).map(drop)
    }
}

impl Database {
    /// Takes the open transaction's observer, and gives it the changes from `first` on.
    #[inline]
    pub(super) fn take_observer(&mut self, first: ChangeCount) -> Option<Box<Observer>> {
        let mut observer = Box::new(self.observer.take()?);
        observer.changes = self.row_changes(first);
        Some(observer)
    }

    /// A transaction without rows is over at once. Its observer need not wait for those of others.
    pub fn release_observer(&mut self, start: &super::Savepoint) {
        if self.journal.len() == start.rows_len
            && let Some(mut observer) = self.take_observer(start.changes)
        {
            observer.end(true);
        }
    }

    fn row_changes(&self, first: ChangeCount) -> Vec<RowChange> {
        let changes = self.pending.since(first).filter_map(|change| {
            let Change::Tuple { space, old, new } = change else { return None };
            let kind = if new.is_some() { Kind::REPLACE } else { Kind::DELETE };
            Some(RowChange { space: *space, kind, old: old.clone(), new: new.clone() })
        });
        changes.collect()
    }

    /// What `dml` would do if no key were taken, or `None` if it finds no tuple.
    pub(super) fn preview(&self, dml: &Dml, source: Source) -> Result<Option<RowChange>> {
        let (old, new) = dml::preview(self.catalog.space(dml.space)?, &dml.write, source)?;
        let is_miss = old.is_none() && new.is_none();
        Ok((!is_miss).then(|| RowChange { space: dml.space, kind: dml.kind(), old, new }))
    }

    /// Gives the write that follows from `verdict`, if there is one.
    fn follow_verdict<'a>(
        &self,
        verdict: Verdict,
        RowChange { old, .. }: &RowChange,
        dml: Dml<'a>,
    ) -> Result<Option<Dml<'a>>> {
        let space = self.catalog.space(dml.space)?;
        let key = old.as_ref().and_then(|old| space.key_of(old));
        match (verdict, key) {
            (Verdict::Proceed, _) => Ok(Some(dml)),
            (Verdict::Skip, _) | (Verdict::Instead(None), None) => Ok(None),
            (Verdict::Instead(tuple), key) => {
                if let Some((old, tuple)) = old.as_ref().zip(tuple.as_ref()) {
                    space.format.check(tuple)?;
                    if !space.primary()?.have_same_key(old, &Tuple::new(tuple)) {
                        return Err(dml::key_is_changed(space));
                    }
                }
                Ok(Some(Dml::set(dml.space, &key.unwrap_or_default(), tuple.as_deref())))
            }
        }
    }
}

/// Who runs the triggers of a peer's rows, and under which terms those may write.
pub struct TriggerTerms<'a> {
    pub triggers: &'a dyn Triggers,
    pub writer: Writer,
    pub origin: &'a Result<ReplicaId>,
    pub now: Timestamp,
}

impl Database {
    /// This is like [`replicate`](Self::replicate). The triggers' own writes make a transaction before or after the
    /// peer's, in the same batch. If a trigger fails, all three are undone.
    pub fn replicate_with(
        &mut self,
        terms: &TriggerTerms,
        rows: &Rows,
        arrival: Arrival,
    ) -> Result<Progress> {
        let statements = rows.statements();
        let is_watched = |statement: &Statement| {
            request_of(statement).is_some_and(|dml| terms.triggers.watch(dml.space).is_any())
        };
        if !statements.iter().any(is_watched) {
            return self.replicate(rows, arrival);
        }
        let (requester, first_row) = (self.builds.requester, self.journal.len());
        for transaction in transactions(&statements) {
            if self.limbo.is_undoing() || self.has_logged_much_since(first_row) {
                return Ok(Progress::Paused);
            }
            let (start, limbo, met) =
                (self.savepoint(), self.limbo.savepoint(), self.incidents.len());
            self.builds.requester = None;
            let outcome = self.decide_on(terms, transaction, arrival).and_then(|rows| {
                let first = self.pending.count();
                self.suspendable(requester, |it| it.replicate(&rows, arrival))?;
                self.report(terms, transaction, first)
            });
            if let Err(error) = outcome {
                self.limbo.rewind(&limbo, &start.vclock);
                self.incidents.extract_if(met.., |incident| !incident.is_stop()).for_each(drop);
                self.abort(&start);
                return Err(error);
            }
        }
        Ok(Progress::Done)
    }

    /// Runs the `before_replace` triggers, and gives the rows as they want them.
    fn decide_on(
        &mut self,
        terms: &TriggerTerms,
        transaction: &[Statement],
        Arrival { dialect, .. }: Arrival,
    ) -> Result<Rows> {
        let TriggerTerms { triggers, writer, origin, now } = *terms;
        let (mut rows, start) = (Rows::default(), self.savepoint());
        let is_asked = |dml: &Dml| triggers.watch(dml.space).before;
        // A later statement must find what an earlier one has written.
        let has_sequel = transaction[1..].iter().filter_map(request_of).any(|dml| is_asked(&dml));
        let mut copy = has_sequel.then(|| self.fork(Visibility::Latest));
        for statement in transaction {
            let header = statement.row.header;
            let is_new = header.lsn > start.vclock.get(header.origin);
            let Some(request) = request_of(statement).filter(|_| is_new) else {
                rows.push(statement.row);
                continue;
            };
            let data = copy.as_ref().unwrap_or(self);
            // A row that cannot run here fails or converges in its turn.
            let change = is_asked(&request).then(|| data.preview(&request, Source::Log(dialect)));
            let mut decided = Some(request.clone());
            if let Some(Ok(Some(change))) = change.filter(|_| !self.is_left_out(request.space)) {
                let atomic = self.resume(&start, writer, origin, now).with_triggers(Some(triggers));
                let verdict = triggers.before_replace(atomic, &change)?;
                decided = copy.as_ref().unwrap_or(self).follow_verdict(
                    verdict,
                    &change,
                    request.clone(),
                )?;
            }
            if let Some((copy, dml)) = copy.as_mut().zip(decided.as_ref()) {
                _ = copy.execute_logged(dml, dialect, false);
            }
            match decided.as_ref() == Some(&request) {
                true => rows.push(statement.row),
                false => push_rewritten(statement, decided, &mut rows),
            }
        }
        // The observer waits for the peer's rows too.
        let observer = self.observer.take();
        self.end(start, Wait::Nothing);
        self.observer = observer;
        Ok(rows)
    }

    /// Runs the `on_replace` triggers for the changes from `first` on.
    fn report(
        &mut self,
        terms: &TriggerTerms,
        transaction: &[Statement],
        first: ChangeCount,
    ) -> Result<()> {
        let TriggerTerms { triggers, writer, origin, now } = *terms;
        let (start, mut requests) = (self.savepoint(), transaction.iter().filter_map(request_of));
        for mut change in self.row_changes(first) {
            let is_cause = |dml: &Dml| {
                dml.space == change.space && (dml.kind() == Kind::DELETE) == change.new.is_none()
            };
            change.kind = requests.find(is_cause).map_or(change.kind, |dml| dml.kind());
            if triggers.watch(change.space).after {
                let atomic = self.resume(&start, writer, origin, now).with_triggers(Some(triggers));
                triggers.on_replace(atomic, &change)?;
            }
        }
        if let Some(observer) = self.take_observer(first) {
            self.pending.push(Change::Observed(observer));
        }
        self.end(start, Wait::Nothing);
        Ok(())
    }
}

/// Gives what the row's author has asked for. A fixup asks for nothing.
fn request_of<'a>(statement: &Statement<'a>) -> Option<Dml<'a>> {
    let meta = statement.meta.map(RowMeta::decode).unwrap_or_default();
    let effect = statement.write().filter(|_| meta.role != RowRole::Fixup)?;
    Some(
        meta.original
            .filter(|it| it.space == effect.space || *effect == carrier())
            .unwrap_or_else(|| effect.clone()),
    )
}

/// The row keeps its place in its author's order.
fn push_rewritten(statement: &Statement, dml: Option<Dml>, rows: &mut Rows) {
    let RowMeta { context, timestamp, .. } =
        statement.meta.map(RowMeta::decode).unwrap_or_default();
    let meta = RowMeta { context, timestamp, ..RowMeta::default() };
    let (mut header, mut body) = (statement.row.header.rewritten().to_nop(), Vec::new());
    if let Some(dml) = dml.or_else(|| (!meta.is_empty()).then(carrier)) {
        header.kind = dml.kind();
        dml.encode_body(&mut body);
        if !meta.is_empty() {
            meta.attach(0, &mut body);
        }
    }
    rows.push(RowRef { header: &header, body: &body });
}
