//! How a script reaches the data, and the state of its transaction.

use std::cell::RefCell;

use super::habits::Lesson;
use super::outbox::{Outbox, Round, withheld};
use super::{BucketRef, Cause, FiberId, Recipient, Scripts, TriggersOf};
use crate::proto::vshard::{BucketId, Mode};
use crate::proto::{
    Code, Dml, Error, IndexId, Result, Select, SpaceId, StreamId, UserId, Wait, Write, reply,
};
use crate::sharding::reach;
use crate::storage::schema::Account;
use crate::storage::{
    Atomic, Database, Observer, Requester, Savepoint, Triggers, Tuple, Visibility, Writer,
};
use crate::txn::data::{Data, WriteRules};
use crate::txn::executor::Executor;
use crate::txn::streams::Stream;
use crate::txn::{RouterCall, RouterRequest, StoreStatus};
use crate::typed::{self, Hooks};

const MAX_SAVEPOINTS: usize = 100_000;

/// The Store, for as long as it runs fibers.
pub struct Turn<'a> {
    data: &'a mut Data,
    scripts: &'a dyn Scripts,
    /// These are found at the first statement.
    rules: &'a mut Option<WriteRules>,
}

/// What the Store needs to know of one fiber.
#[derive(Default)]
pub struct Task {
    recipient: Option<Recipient>,
    /// The call has come on this stream, which may have a transaction open.
    stream: Option<(StreamId, Option<Stream>)>,
    bucket: Option<BucketRef>,
    pub(super) lesson: Option<Box<Lesson>>,
    transaction: Option<Box<Transaction>>,
    savepoints: Savepoints,
    /// It has seen pending changes since it last yielded.
    is_reading: bool,
    /// Its pushes wait for this round.
    pushed: Round,
    has_committed: bool,
    /// Changes that it has seen have been undone for this reason.
    undone: Option<Error>,
    change: Option<Box<RouterCall>>,
}

struct Transaction {
    is_synchronous: bool,
    /// This is `None` before the first statement, until which the fiber may yield. An error has aborted it.
    start: Option<Result<Savepoint>>,
}

/// Each has its number and perhaps a name. The oldest is first.
type Savepoints = Vec<(u64, Option<String>, Savepoint)>;

/// What a fiber must do before its statement is over.
#[must_use]
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Progress {
    Done,
    /// It waits for [`Notice::Committed`](super::Notice::Committed).
    Logging,
    /// It is on a router, and must have the cluster make the change that [`Access::take_change`] gives.
    Changing,
}

pub enum Access<'a> {
    Fiber {
        id: FiberId,
        data: &'a mut Data,
        scripts: &'a dyn Scripts,
        rules: &'a mut Option<WriteRules>,
        task: &'a mut Task,
    },
    /// A trigger is a part of its statement, and can neither end that nor yield.
    Trigger(Atomic<'a>, Savepoints),
}

impl<'a> Turn<'a> {
    pub(in crate::txn) fn new(
        data: &'a mut Data,
        scripts: &'a dyn Scripts,
        rules: &'a mut Option<WriteRules>,
    ) -> Self {
        Self { data, scripts, rules }
    }

    #[inline]
    pub fn access<'b>(&'b mut self, id: FiberId, task: &'b mut Task) -> Access<'b> {
        Access::Fiber { id, data: self.data, scripts: self.scripts, rules: self.rules, task }
    }

    /// The fiber has yielded.
    #[inline]
    pub fn pause(&mut self, id: FiberId, task: &mut Task) {
        if let Some(start @ Some(Ok(_))) = task.transaction.as_mut().map(|open| &mut open.start) {
            let aborted =
                Code::TRANSACTION_YIELD.error("Transaction has been aborted by a fiber yield");
            if let Some(Ok(start)) = start.replace(Err(aborted)) {
                self.data.database.abort(&start);
            }
            task.savepoints.clear();
        }
        task.push_for_triggers(self.scripts);
        if std::mem::take(&mut task.is_reading) {
            self.scripts.outbox().borrow_mut().note_reader(id);
        }
    }

    /// The fiber has ended, with an array of values or an error.
    pub fn finish(&mut self, id: FiberId, mut task: Task, mut values: Result<Vec<u8>>) {
        if let Some(open) = task.transaction.take() {
            if let Some(Ok(start)) = &open.start {
                self.data.database.abort(start);
            }
            let active =
                || Code::FUNCTION_TX_ACTIVE.error("Transaction is active at return from function");
            values = values.and_then(|_| Err(active()));
        }
        task.push_for_triggers(self.scripts);
        if let Some(lesson) = task.lesson.take() {
            self.data.habits.learn(*lesson);
        }
        self.data.release_build(Requester::Fiber(id.0));
        let Some(recipient) = task.recipient else { return };
        if let (Recipient::Client { session, .. }, Some(stream)) = (recipient, task.stream) {
            self.data.scripted.give_back(session, stream);
        }
        let mut outbox = self.scripts.outbox().borrow_mut();
        let undone =
            task.undone.map(|cause| if task.has_committed { withheld(&cause) } else { cause });
        outbox.answer(recipient, undone.map_or(values, Err), task.has_committed, task.pushed);
    }
}

impl Task {
    pub(in crate::txn) fn for_recipient(recipient: Recipient) -> Self {
        Self { recipient: Some(recipient), ..Self::default() }
    }

    pub(in crate::txn) fn holding(
        self,
        stream: Option<(StreamId, Option<Stream>)>,
        bucket: Option<BucketRef>,
    ) -> Self {
        Self { stream, bucket, ..self }
    }

    pub fn recipient(&self) -> Option<Recipient> {
        self.recipient
    }

    /// A fiber that is told of its own failure may go on, and say so.
    pub fn note_commit(&mut self, outcome: &Result<()>) {
        match outcome {
            Ok(()) => self.has_committed = true,
            Err(_) => self.undone = None,
        }
    }

    pub fn note_undone(&mut self, error: Error) {
        self.undone = Some(error);
    }
}

impl<'a> Access<'a> {
    pub fn of_trigger(atomic: Atomic<'a>) -> Self {
        Self::Trigger(atomic, Savepoints::new())
    }

    /// Gives the data for its definitions. No tuple of it may be shown.
    #[inline]
    pub fn look<T>(&self, look: impl FnOnce(&Database) -> T) -> T {
        match self {
            Self::Trigger(atomic, _) => look(atomic.data()),
            Self::Fiber { data, task, .. } => match &task.stream {
                Some((_, Some(stream))) => stream.look(&data.database, look),
                _ => look(&data.database),
            },
        }
    }

    /// Gives `None` in a trigger.
    pub fn status(&self) -> Option<StoreStatus> {
        if let Self::Fiber { data, .. } = self { Some(data.status()) } else { None }
    }

    /// The script has been shown something that may still be pending.
    #[inline]
    pub fn note_seen(&mut self) {
        if let Self::Fiber { data, scripts, task, .. } = self
            && data.database.has_pending()
        {
            scripts.outbox().borrow_mut().note_seen();
            task.is_reading = true;
        }
    }

    /// The script has been shown something of this space. A quorum may take long, so that of other spaces is not waited for.
    #[inline]
    pub fn note_seen_in(&mut self, space: SpaceId) {
        let is_unaffected = match self {
            Self::Fiber { data, task: Task { stream: None, .. }, .. } => {
                data.database.has_unconfirmed() && !data.database.has_pending_for(space)
            }
            _ => false,
        };
        if !is_unaffected {
            self.note_seen();
        }
    }

    /// Runs `work` in the open transaction. Without one, it may only read.
    #[inline]
    fn within<T>(
        &mut self,
        account: Account,
        work: impl FnOnce(&mut Atomic) -> Result<T>,
    ) -> Result<T> {
        let outcome = self.unnoticed(account, work);
        self.note_seen();
        outcome
    }

    #[inline]
    fn unnoticed<T>(
        &mut self,
        account: Account,
        work: impl FnOnce(&mut Atomic) -> Result<T>,
    ) -> Result<T> {
        let user = self.user(account)?;
        let (data, scripts, rules, task) = match self {
            Self::Trigger(atomic, _) => {
                let mut atomic = atomic.reborrow();
                atomic.writer.user = user;
                return work(&mut atomic);
            }
            Self::Fiber { data, scripts, rules, task, .. } => (data, *scripts, rules, task),
        };
        let WriteRules { origin, quota, now } = rules.get_or_insert_with(|| WriteRules::of(data));
        let mut writer = Writer { user, quota: *quota };
        writer.quota.held_bucket = task.check_bucket(data)?;
        let refusal = task.refusal();
        let triggers = Some(&TriggersOf(scripts, Cause::Local) as &dyn Triggers);
        match (task.stream.as_mut().and_then(|it| it.1.as_mut()), &mut task.transaction) {
            (Some(stream), _) => {
                let open = stream.open(data)?;
                let mut atomic = data.database.atomic(writer, origin, *now).with_triggers(triggers);
                atomic.refusal = refusal;
                open.enter(atomic, Visibility::Latest, work)
            }
            (None, open) => {
                let start = open
                    .as_mut()
                    .map(|it| it.start.get_or_insert_with(|| Ok(data.database.savepoint())));
                let atomic = match start {
                    Some(Ok(start)) => data.database.resume(start, writer, origin, *now),
                    Some(Err(aborted)) => return Err(aborted.clone()),
                    None => data.database.atomic(writer, origin, *now),
                };
                let mut atomic = atomic.with_triggers(triggers);
                atomic.refusal = refusal;
                work(&mut atomic)
            }
        }
    }

    #[inline]
    pub fn user(&self, account: Account) -> Result<UserId> {
        let database = match self {
            Self::Trigger(atomic, _) => atomic.data(),
            Self::Fiber { data, .. } => &data.database,
        };
        database.access(Visibility::Latest).user_of(account)
    }

    #[inline]
    fn note_lookup(&mut self, space: SpaceId, index: IndexId, key: &[u8]) {
        if let Self::Fiber { task: Task { lesson: Some(lesson), .. }, .. } = self {
            lesson.note(space, index, key);
        }
    }

    /// Appends the array of what it finds, and gives the position if that was asked for.
    #[inline]
    pub fn select(
        &mut self,
        account: Account,
        select: &Select,
        out: &mut Vec<u8>,
    ) -> Result<Option<String>> {
        if let Self::Fiber { data, .. } = self {
            data.check_unrouted(select.space)?;
        }
        self.note_lookup(select.space, select.index, &select.key);
        let outcome =
            self.unnoticed(account, |it| reply::Data::append(out, |data| it.select(select, data)));
        self.note_seen_in(select.space);
        outcome
    }

    /// Outside a transaction, it may fail with [`Code::SUSPENDED`]. It is then to be made again once
    /// [`is_building`](Self::is_building) is false.
    #[inline]
    pub fn write(&mut self, account: Account, dml: &Dml) -> Result<(Option<Tuple>, Progress)> {
        if let Self::Fiber { data, .. } = self {
            data.check_direct_write(dml).and_then(|()| data.check_unrouted(dml.space))?;
        }
        match &dml.write {
            Write::Update { index, key, .. } | Write::Delete { index, key } => {
                self.note_lookup(dml.space, *index, key)
            }
            // A tuple's key is mostly its first field.
            write => self.note_lookup(
                dml.space,
                IndexId::PRIMARY,
                write.offered_tuple().unwrap_or_default(),
            ),
        }
        let (is_alone, user) = (!self.is_in_transaction(), self.user(account)?);
        let (Self::Fiber { id, data, rules, task, .. }, true) = (&mut *self, is_alone) else {
            return self
                .within(account, |atomic| atomic.write(dml))
                .map(|tuple| (tuple, Progress::Done));
        };
        task.refusal().map_or(Ok(()), Err)?;
        if data.is_cluster_schema(dml.space) {
            let call = task.change.insert(data.try_definition(user, dml)?.into());
            let RouterRequest::Change { tuple, .. } = &call.request else {
                unreachable!("it is a definition")
            };
            return Ok((tuple.clone(), Progress::Changing));
        }
        let rules = rules.get_or_insert_with(|| WriteRules::of(data));
        rules.quota.held_bucket = task.check_bucket(data)?;
        let (rows_len, requester) = (data.database.rows_len(), Some(Requester::Fiber(id.0)));
        let (visibility, cause) = (Visibility::Latest, Cause::Local);
        let written = Executor { data, user, visibility, transaction: None, requester, cause }
            .write(dml, rules);
        let tuple = written.map(|written| written.into_tuple(&data.database));
        let progress = if tuple.is_ok() { self.await_rows(rows_len) } else { Progress::Done };
        // A fiber that waits for its write learns nothing before that has committed.
        if progress == Progress::Done && !tuple.as_ref().is_err_and(|it| it.code == Code::READONLY)
        {
            self.note_seen();
        }
        Ok((tuple?, progress))
    }

    pub fn take_change(&mut self) -> Option<RouterCall> {
        if let Self::Fiber { task, .. } = self {
            task.change.take().map(|call| *call)
        } else {
            None
        }
    }

    pub fn is_building(&self) -> bool {
        matches!(self, Self::Fiber { id, data, .. } if data.database.builds.blocks(Requester::Fiber(id.0)))
    }

    /// Runs a procedure of the host as one statement.
    pub fn run_procedure(
        &mut self,
        account: Account,
        name: &str,
        arguments: &[u8],
        hooks: &Hooks,
    ) -> Result<(Vec<u8>, Progress)> {
        let procedure = hooks.procedures.get(name).ok_or_else(|| Error::no_such_procedure(name))?;
        let is_alone = !self.is_in_transaction();
        if is_alone {
            self.begin(false)?;
        }
        let outcome = self.within(account, |atomic| {
            if atomic.is_on_fork() {
                return Err(Error::unsupported(
                    "calling a procedure within a client's transaction",
                ));
            }
            let savepoint = atomic.savepoint()?;
            let outcome =
                atomic.catching_panics(|it| procedure(&mut typed::Transaction::new(it), arguments));
            let panicked = |panic: Box<_>| {
                Err(typed::Error::panicked(format_args!("the procedure '{name}'"), &*panic))
            };
            outcome.unwrap_or_else(panicked).map_err(|error| {
                atomic.roll_back_to(&savepoint);
                error.into_wire()
            })
        });
        let progress = if is_alone { self.commit(false)? } else { Progress::Done };
        Ok((outcome?, progress))
    }

    /// The fiber waits if rows have been logged since there were `rows_len` bytes of them.
    #[inline]
    fn await_rows(&mut self, rows_len: usize) -> Progress {
        match self {
            Self::Fiber { data, .. } if data.database.rows_len() > rows_len => self.await_pending(),
            _ => Progress::Done,
        }
    }

    /// The fiber waits for all that is pending.
    pub fn await_pending(&mut self) -> Progress {
        let Self::Fiber { id, data, scripts, task, .. } = self else { return Progress::Done };
        task.is_reading = false;
        scripts.outbox().borrow_mut().await_commit(*id, data.database.limbo().end());
        Progress::Logging
    }

    #[inline]
    pub fn is_in_transaction(&self) -> bool {
        match self {
            Self::Trigger(..) => true,
            Self::Fiber { task, .. } => {
                task.transaction.is_some() || matches!(task.stream, Some((_, Some(_))))
            }
        }
    }

    pub fn begin(&mut self, is_synchronous: bool) -> Result<()> {
        let (false, Self::Fiber { task, .. }) = (self.is_in_transaction(), self) else {
            return Err(Code::ACTIVE_TRANSACTION
                .error("Operation is not permitted when there is an active transaction "));
        };
        task.transaction = Some(Transaction { is_synchronous, start: None }.into());
        Ok(())
    }

    pub fn commit(&mut self, is_synchronous: bool) -> Result<Progress> {
        let Self::Fiber { data, rules, task, .. } = self else {
            return Err(
                Code::COMMIT_IN_SUB_STMT.error("Can not commit transaction in a nested statement")
            );
        };
        task.savepoints.clear();
        let WriteRules { origin, now, .. } = rules.get_or_insert_with(|| WriteRules::of(data));
        if let Some(stream) = task.stream.as_mut().and_then(|(_, stream)| stream.take()) {
            let (mut transaction, rows_len) = (stream.end(data)?, data.database.rows_len());
            transaction.is_synchronous |= is_synchronous;
            if data.router_role.is_on {
                return Err(Error::unsupported(
                    "a script's commit of a client's transaction on a router",
                ));
            }
            let committed = transaction.commit(&mut data.database, origin, *now);
            self.note_seen();
            return committed.map(|()| self.await_rows(rows_len));
        }
        let Some(open) = task.transaction.take() else { return Ok(Progress::Done) };
        let Some(start) = open.start.transpose()? else { return Ok(Progress::Done) };
        if let Some(change) = data.take_change_since(&start) {
            task.change = Some(change?.into());
            return Ok(Progress::Changing);
        }
        let (database, rows_len) = (&mut data.database, start.rows_len());
        let least = match (is_synchronous || open.is_synchronous) && database.rows_len() > rows_len
        {
            true => origin.clone().and_then(|own| database.limbo().admit_own(own, true)),
            false => Ok(Wait::Nothing),
        };
        let least = least.inspect_err(|_| database.abort(&start))?;
        database.release_observer(&start);
        database.end(start, least);
        Ok(self.await_rows(rows_len))
    }

    pub fn roll_back(&mut self) -> Result<()> {
        let Self::Fiber { data, task, .. } = self else {
            return Err(Code::ROLLBACK_IN_SUB_STMT.error("Rollback called in a nested statement"));
        };
        task.savepoints.clear();
        if let Some((_, stream)) = &mut task.stream {
            *stream = None;
        }
        if let Some(Ok(start)) = task.transaction.take().and_then(|open| open.start) {
            data.database.abort(&start);
        }
        Ok(())
    }

    fn savepoints(&mut self) -> Result<&mut Savepoints> {
        match (self.is_in_transaction(), self) {
            (false, _) => Err(Code::NO_TRANSACTION.error("No active transaction")),
            (true, Self::Trigger(_, savepoints)) => Ok(savepoints),
            (true, Self::Fiber { task, .. }) => Ok(&mut task.savepoints),
        }
    }

    /// `number` is never given twice. A name passes to its latest savepoint.
    pub fn savepoint(&mut self, number: u64, name: Option<String>) -> Result<()> {
        if self.savepoints()?.len() >= MAX_SAVEPOINTS {
            return Err(Code::MEMORY_ISSUE.error(format!(
                "A transaction may have {MAX_SAVEPOINTS} savepoints; split it into several"
            )));
        }
        let savepoint = self.within(Account::ADMIN, |atomic| atomic.savepoint())?;
        self.savepoints()?.push((number, name, savepoint));
        Ok(())
    }

    /// Goes back to the latest savepoint whose number and name `is_it` accepts.
    pub fn roll_back_to(&mut self, is_it: impl Fn(u64, Option<&str>) -> bool) -> Result<()> {
        let mut savepoints = std::mem::take(self.savepoints()?);
        let found =
            savepoints.iter().rposition(|(number, name, _)| is_it(*number, name.as_deref()));
        let outcome = self.within(Account::ADMIN, |atomic| {
            let missing = || {
                Code::NO_SUCH_SAVEPOINT
                    .error("Can not rollback to savepoint: the savepoint does not exist")
            };
            let position = found.ok_or_else(missing)?;
            let target = &savepoints[position].2;
            let later = savepoints[position + 1..].iter();
            let kept = later.take_while(|(.., later)| later.is_as_early_as(target)).count();
            savepoints.truncate(position + 1 + kept);
            atomic.roll_back_to(&savepoints[position].2);
            Ok(())
        });
        *self.savepoints()? = savepoints;
        outcome
    }

    /// Gives the id of the open transaction's observer. If that has none yet, it gets this one.
    pub fn observe(&mut self, observer: impl FnOnce() -> Observer) -> Result<u64> {
        self.savepoints()?;
        self.within(Account::ADMIN, |atomic| Ok(atomic.observe(observer).id))
    }

    /// Sends `value` to the caller, ahead of the reply.
    pub fn push(&mut self, outbox: &RefCell<Outbox>, value: Vec<u8>) -> Result<()> {
        let Self::Fiber { scripts, task, .. } = self else {
            return outbox.borrow_mut().push_from_trigger(value);
        };
        task.push_for_triggers(*scripts);
        task.push(*scripts, value)
    }
}

impl Task {
    fn push(&mut self, scripts: &dyn Scripts, value: Vec<u8>) -> Result<()> {
        self.undone.clone().map_or(Ok(()), Err)?;
        let round = scripts.outbox().borrow_mut().push(self.recipient, value, self.pushed)?;
        self.pushed = round.unwrap_or(self.pushed);
        Ok(())
    }

    /// The triggers that this fiber's writes have fired are over, so nobody is left to hear of a refusal.
    #[inline]
    fn push_for_triggers(&mut self, scripts: &dyn Scripts) {
        let values = scripts.outbox().borrow_mut().take_trigger_pushes();
        values.into_iter().for_each(|value| _ = self.push(scripts, value));
    }

    fn refusal(&self) -> Option<Error> {
        self.bucket
            .as_ref()
            .filter(|held| held.mode == Mode::Read)
            .map(|_| reach::write_in_read_mode())
    }

    /// A transfer waits for a routed call. But the bucket may go all the same, as after a change of the master.
    #[inline]
    fn check_bucket(&self, data: &Data) -> Result<Option<BucketId>> {
        let Some(BucketRef { bucket, mode, .. }) = &self.bucket else { return Ok(None) };
        data.check_held_bucket(*bucket, *mode).map_err(|fault| fault.raised())?;
        Ok(Some(*bucket))
    }
}
