//! Serving one batch of a client's requests.
//!
//! A reply is sent at once if it shows committed data only. Otherwise it is *held* until that data
//! commits: the reply to a write, even a refused one, and to a read that follows a pending write of
//! the same connection, which must see that write. A read does not wait for a quorum, though, unless it
//! is in a stream: one connection often carries many callers.

mod committed;
mod cost;
mod lookups;
mod peers;
mod scripted;
mod sharded;
mod tally;

use std::task::Poll;
use std::time::{Duration, Instant};

use arrayvec::ArrayVec;

use super::data::{Data, WriteRules};
use super::executor::{self, Executor};
use super::held::Held;
use super::input::Suspension;
use super::scans::Scan;
use super::scripts::{self, Cause};
use super::{Attachment, Call, Caller, Effect, Environment, Execute, Executed};
use crate::client::crud;
use crate::proto::comparison::{COMPARE, REPAIR};
use crate::proto::replication::Attach;
use crate::proto::reply::Reply;
use crate::proto::vshard::{self, RowsCall};
use crate::proto::{
    AUTHENTICATE_PEER, Batch, Code, Command, Dml, Error, Names, Precision, Request, Result, Select,
    StreamId, UserId,
};
use crate::storage::Requester;
use crate::storage::schema::{Privileges, system};
use crate::storage::{Database, Touch, Transaction, Visibility, WARM_BATCH, prefetch};
use crate::typed::Procedure;

pub use committed::{Reads, read_committed};
pub(super) use sharded::{Failure, put_routed_results};
pub use tally::{REQUEST_KINDS, Tally};

/// A batch is cut short once its replies reach this size, and the rest goes back to the session. So
/// a client that asks for much delays the others by little, and one that does not read costs little.
const MAX_REPLIES_PER_TURN: usize = 1 << 20;
/// A held read that took longer fails with the write before it. All of a batch's are run again in one go.
const MAX_REPEATED_READ_TIME: Duration = Duration::from_micros(250);
/// Room for a batch's replies is made at once, which spares them being copied as they grow.
const TYPICAL_REPLY_SIZE: usize = 160;
/// Open transactions may hold this fraction of `memtx_memory` between them, on top of it.
const TRANSACTION_SHARE: usize = 4;

struct BatchRun<'a> {
    env: &'a dyn Environment,
    /// An error says why requests that need the data are refused.
    data: Result<&'a mut Data>,
    caller: Caller,
    replies: Vec<u8>,
    /// How many requests are answered by `replies`, or need no answer from here.
    answered: usize,
    held: Held,
    /// So many requests have started a fiber, and whether any of those has written.
    calls: usize,
    has_called_write: bool,
    attachment: Option<Attachment>,
    /// The calls that other actors are to answer.
    forwarded: Vec<Effect>,
    /// They are the same for every write of a batch, and are found at the first.
    rules: Option<WriteRules>,
    /// A call may note its bucket in these.
    rules_of_calls: Option<WriteRules>,
    linearized: Option<Result<()>>,
    tally: Tally,
    /// The batch ends in this, and goes back to its session when this has run.
    scan: Option<Box<Scan>>,
}

/// Returns the effects, and the replies that must wait for a commit.
pub(super) fn serve(
    env: &dyn Environment,
    data: Result<&mut Data>,
    Execute { mut caller, requests, linearized }: Execute,
    deadline: Instant,
) -> (impl Iterator<Item = Effect> + use<>, Option<Held>) {
    caller.suspension = None;
    let buffer = || Vec::with_capacity(requests.len() * TYPICAL_REPLY_SIZE);
    let mut run = BatchRun {
        env,
        data,
        held: Held::new(caller.session, buffer(), requests.len()),
        caller,
        replies: buffer(),
        answered: 0,
        calls: 0,
        has_called_write: false,
        attachment: None,
        forwarded: Vec::new(),
        rules: None,
        rules_of_calls: None,
        linearized,
        tally: Tally::default(),
        scan: None,
    };
    run.review_peer();
    let served = if run.is_admitted() { run.serve_all(&requests, deadline) } else { 0 };
    let BatchRun {
        data,
        mut caller,
        replies,
        answered,
        held,
        calls,
        has_called_write,
        attachment,
        forwarded,
        tally,
        scan,
        ..
    } = run;
    if let Some(data) = data.ok().filter(|_| !held.is_empty() || has_called_write) {
        caller.last_held = data.commits.next_batch();
        if held.starts_unqueued(&data.database) {
            caller.last_unqueued = caller.last_held;
        }
    }
    env.resources().meters.traffic().requests.add(&tally);
    let (rest, held_size) = (requests.after(served), held.replies.len());
    let executed =
        Box::new(Executed { caller, replies, answered, calls, held_size, rest, attachment });
    let last = match scan {
        Some(scan) => Effect::Scan(scan, executed),
        None => Effect::Executed(executed),
    };
    (forwarded.into_iter().chain([last]), Some(held).filter(|held| !held.is_empty()))
}

/// One request's envelope.
struct Context<'a> {
    reply: Reply,
    stream: Option<StreamId>,
    names: Option<&'a Names>,
}

impl Context<'_> {
    fn stream_for(&self, request: &str) -> Result<StreamId> {
        self.stream.ok_or_else(|| {
            Code::UNABLE_TO_PROCESS_OUT_OF_STREAM
                .error(format!("Unable to process {request} request out of stream"))
        })
    }
}

impl BatchRun<'_> {
    /// Returns how many of `requests` it has served: few once `deadline` has passed, and none from a suspended one on.
    fn serve_all(&mut self, requests: &Batch, deadline: Instant) -> usize {
        let (mut requests, mut served) = (requests.iter(), 0);
        let mut run = ArrayVec::<_, WARM_BATCH>::new();
        while requests.len() > 0 {
            run.clear();
            run.extend(requests.by_ref().take(WARM_BATCH));
            let found = self.look_up(&run);
            served += found;
            if self.replies.len() >= MAX_REPLIES_PER_TURN {
                return served;
            }
            self.warm(&run[found..]);
            for request in &mut run[found..] {
                self.serve(request);
                if self.caller.suspension.is_some() {
                    return served;
                }
                served += 1;
                if self.scan.is_some()
                    || self.replies.len() + self.held.replies.len() >= MAX_REPLIES_PER_TURN
                    || self.calls > 0 && self.size_of_outbox() >= MAX_REPLIES_PER_TURN
                    || !cost::is_quick(request) && self.env.now() >= deadline
                {
                    return served;
                }
            }
            if requests.len() > 0 && self.env.now() >= deadline {
                break;
            }
        }
        served
    }

    /// The user of this connection, unless it has been dropped. Even a drop that is pending counts,
    /// since writes are held to the latest rights.
    #[inline]
    fn user(&self) -> Result<UserId> {
        match &self.data {
            Ok(data) => data.database.access(Visibility::Latest).user_of(self.caller.account),
            Err(_) => Ok(self.caller.account.unchecked_id()),
        }
    }

    /// Answers the first of `requests`, as far as they are [`lookups`]. Returns how many.
    #[inline]
    fn look_up(&mut self, requests: &[Request]) -> usize {
        let (Ok(user), Ok(data)) = (self.user(), &mut self.data) else { return 0 };
        let has_own_writes = !self.held.is_empty()
            || self.has_called_write
            || data.commits.is_pending(self.caller.last_held);
        let version = data.database.schema_version(Visibility::Committed);
        let mut selects = lookups::of(requests, version).peekable();
        if has_own_writes || data.router_role.is_on || selects.peek().is_none() {
            return 0;
        }
        let found = data.database.get_each(user, selects);
        let count = lookups::answer(requests, found, version, &mut self.replies);
        self.answered += count;
        self.tally.count_selects(count);
        count
    }

    fn warm(&self, requests: &[Request]) {
        if requests.is_empty() {
            return;
        }
        let touches =
            requests.iter().filter_map(|request| Touch::of(request.command.as_ref().ok()?));
        if let (Ok(data), Ok(user)) = (&self.data, self.user()) {
            data.database.warm(Some(user), touches);
            if !data.habits.is_empty() {
                let calls = requests.iter().filter_map(|request| match &request.command {
                    Ok(Command::Call { function, arguments }) => Some((&**function, *arguments)),
                    _ => None,
                });
                data.habits.warm(&data.database, user, calls);
            }
        }
    }

    fn serve(&mut self, request: &mut Request) {
        let Request { sync, schema_version: expected, stream, .. } = *request;
        let schema_version = self
            .data
            .as_ref()
            .map_or(0, |data| data.database.schema_version(Visibility::Committed));
        let reply = Reply { sync, schema_version };
        let served = match &mut request.command {
            Ok(_) if expected != 0 && expected != schema_version => Err(Code::WRONG_SCHEMA_VERSION
                .error(format!(
                    "Wrong schema version, current: {schema_version}, in request: {expected}"
                ))),
            Ok(command) => {
                let served = match self
                    .run(command, Context { reply, stream, names: request.names.as_deref() })
                {
                    Err(error) if error.code == Code::SUSPENDED => {
                        self.suspend(reply, matches!(command, Command::Call { .. }));
                        Ok(())
                    }
                    served => served,
                };
                if self.caller.suspension.is_none() {
                    self.tally.count(command);
                }
                served
            }
            Err(error) => Err(error.clone()),
        };
        if let Err(error) = served {
            reply.error(&error, self.answer());
        }
    }

    /// A long read goes to a worker now if it can. Any other statement is run again later.
    #[cold]
    fn suspend(&mut self, reply: Reply, is_routed: bool) {
        let Ok(data) = &mut self.data else { return };
        match data.scans.wanted.take() {
            Some(read) if self.held.is_empty() && data.may_scan(&self.caller) => {
                self.scan = Some(data.begin_scan(read, reply, is_routed))
            }
            Some(_) => self.caller.suspension = Some(Suspension::Scan),
            None => self.caller.suspension = Some(Suspension::Build),
        }
    }

    /// The buffer for the current request's immediate reply.
    fn answer(&mut self) -> &mut Vec<u8> {
        self.answered += 1;
        &mut self.replies
    }

    fn data(&mut self) -> Result<&mut Data> {
        self.data.as_deref_mut().map_err(|refusal| refusal.clone())
    }

    /// Leaves the reply to another actor.
    fn forward(&mut self, reply: Reply, call: Call) {
        self.forwarded.push(Effect::Forward(self.caller.session, reply, call.into()));
    }

    fn run(&mut self, command: &mut Command, context: Context) -> Result<()> {
        let reply = context.reply;
        if self.caller.streams.has_lent() && self.suspend_for_stream(&context) {
            return Ok(());
        }
        if context.names.is_some_and(|names| names.has_wide_decimal)
            && self.data()?.dialect().precision() == Precision::Narrow
        {
            return Err(Error::invalid_msgpack(
                "packet body: a decimal has over 38 digits or places, which takes a replica set with the schema of Tarantool 3.5 or later; round it",
            ));
        }
        if context.names.is_some_and(|names| names.needs_writable) {
            self.check_writable()?;
        }
        // Only a statement is refused for having no user.
        let user = self.resolve(command, &context);
        if let (Ok(data), Ok(user)) = (&self.data, &user)
            && data.router_role.is_on
            && !matches!(command, Command::Call { .. })
            && self.route(command, *user, &context)?
        {
            return Ok(());
        }
        match command {
            Command::Write(dml) => self.write(dml, user?, &context)?,
            Command::Truncate(space) => {
                self.write(&Database::truncation(*space), user?, &context)?
            }
            Command::Select(select) => self.select(select, user?, &context)?,
            Command::Begin { timeout, is_synchronous, is_linearizable } => {
                self.linearized.clone().filter(|_| *is_linearizable).unwrap_or(Ok(()))?;
                self.begin(*timeout, *is_synchronous, &context)?
            }
            Command::Commit { is_synchronous } => self.commit(*is_synchronous, &context)?,
            Command::Rollback => {
                self.caller.streams.discard(context.stream_for("ROLLBACK")?);
                reply.ok(self.answer());
            }
            Command::Watch(..) => unreachable!("a session answers these itself"),
            Command::Ping => reply.ok(self.answer()),
            Command::Id { takes_errors } => {
                self.caller.takes_errors = *takes_errors;
                reply.features(self.answer())
            }
            Command::Eval { code, arguments } => {
                let (user, account) = (user?, self.caller.account);
                self.data()?.database.access(Visibility::Committed).check_eval(user)?;
                self.call_script((scripts::Code::Text(code), arguments), account, None, &context)?
            }
            Command::Vote => {
                let mut ballot = self.env.ballot();
                ballot.token_digest = self.env.hooks().peer_token.map(|token| token.digest());
                if let Ok(data) = &self.data {
                    let events = &data.published.events;
                    if self.user().is_ok_and(|user| user != UserId::GUEST)
                        || events.is_open_to_guest
                    {
                        ballot.leader_address = events.leader_address.as_deref().map(str::to_owned);
                    }
                    ballot.is_bare_router = self.env.config().is_router
                        && ballot.shard_index.is_none()
                        && data.database.spaces().all(|space| system::contains(space.def.id));
                    ballot.shown = Some(data.database.vclock(Visibility::Committed).clone().into());
                }
                reply.with_body(self.answer(), |out| ballot.encode_body(out));
            }
            Command::Login(login) => {
                let data = self.data.as_deref_mut().map_err(|refusal| refusal.clone())?;
                let access = data.database.access(Visibility::Committed);
                let account =
                    access.log_in(login, &self.caller.salt, data.storage_role.login.as_ref());
                let account = account.map_err(|refusal| data.explain_refused_login(refusal));
                match data.review_login(&self.caller, &login.user, &account) {
                    Poll::Pending => self.caller.suspension = Some(Suspension::Verdict),
                    Poll::Ready(verdict) => {
                        (self.caller.account, self.caller.peer) = (verdict.and(account)?, None);
                        reply.ok(self.answer());
                    }
                }
            }
            Command::Call { function, arguments } => {
                match self.env.hooks().procedures.get(function) {
                    Some(procedure) => {
                        self.run_procedure(function, procedure, arguments, &context)?
                    }
                    None if function == AUTHENTICATE_PEER => {
                        self.authenticate_peer(arguments, reply)?
                    }
                    None if function == vshard::CALL => {
                        self.call_for_router(arguments, &context)?
                    }
                    None if function == vshard::SERVICE && RowsCall::is_in(arguments) => {
                        self.call_for_rows(arguments, &context)?
                    }
                    None if function.starts_with("vshard.router.")
                        || crud::has(function) && !self.env.config().sharding.sets.is_empty() =>
                    {
                        self.pass_to_router(function, arguments, reply)?
                    }
                    None if function.starts_with("vshard.") => {
                        self.pass_to_sharder(function, arguments, reply)?
                    }
                    None if Call::is_built_in(function) => self.call(function, arguments, reply)?,
                    None => {
                        let access = self.data()?.database.access(Visibility::Committed);
                        let effective = access.account(access.check_call(user?, function)?)?;
                        let code = scripts::Code::Function(function);
                        self.call_script((code, arguments), effective, None, &context)?
                    }
                }
            }
            Command::Attach(request) => {
                let is_trusted = self.authorize(request)?;
                let mut request = Attach::clone(request);
                if let Attach::Join(join) | Attach::Register(join, _) = &mut request {
                    // Naming a member is a write to `_cluster`.
                    join.name.take_if(|_| !is_trusted);
                }
                let (account, sync, request) = (self.caller.account, reply.sync, request.into());
                let authorization = self.data()?.authorizations.issue(account);
                self.attachment =
                    Some(Attachment { sync, request, is_trusted, authorization, confirmed: None });
                self.answered += 1;
            }
        }
        Ok(())
    }

    /// Looks up the request's names, and returns the user whose rights it runs with.
    fn resolve(&mut self, command: &mut Command, context: &Context) -> Result<UserId> {
        let user = self.user()?;
        let Some(names) = context.names else { return Ok(user) };
        let data = self.data.as_deref().map_err(Error::clone)?;
        let transaction = self.caller.streams.current(context.stream, data)?;
        let resolve = || match transaction {
            Some(open) => open.look(&data.database, |fork| executor::resolve(fork, command, names)),
            None => executor::resolve(&data.database, command, names),
        };
        let Some(function) = &names.method else { return resolve().map(|()| user) };
        let user = data.database.access(Visibility::Committed).check_call(user, function)?;
        resolve().map(|()| user).map_err(|_| Error::no_such_procedure(function))
    }

    /// While the synchronous queue is in use, a read sees committed data only. So it must first let the connection's
    /// asynchronous writes commit. Returns whether it has been suspended for that.
    #[inline]
    fn suspend_for_own_writes(&mut self, context: &Context) -> bool {
        let Ok(data) = &self.data else { return false };
        let is_due = data.database.has_unconfirmed()
            && context.stream.is_none()
            && !data.raft.is_log_stalled
            && (self.held.starts_unqueued(&data.database)
                || data.commits.is_unwritten(self.caller.last_unqueued));
        if is_due {
            self.caller.suspension = Some(Suspension::OwnWrite);
        }
        is_due
    }

    /// A connection with a pending write sees all pending writes. But outside a stream, it never sees any while some
    /// wait for a quorum, since its reply would have to wait for that too.
    fn visibility(&self, context: &Context) -> Visibility {
        if context.stream.is_none()
            && self.data.as_ref().is_ok_and(|data| data.database.has_unconfirmed())
        {
            return Visibility::Committed;
        }
        let has_pending =
            self.data.as_ref().is_ok_and(|data| data.commits.is_pending(self.caller.last_held));
        if has_pending || !self.held.is_empty() || self.has_called_write {
            Visibility::Latest
        } else {
            Visibility::Committed
        }
    }

    /// A read on a stream must see writes that wait for a quorum, which no scan's copy has.
    fn reader(&self, context: &Context) -> Option<Requester> {
        context.stream.is_none().then(|| self.caller.session.into())
    }

    fn write(&mut self, dml: &Dml, user: UserId, context: &Context) -> Result<()> {
        let (own, sync) = (self.visibility(context), context.reply.sync);
        let data = self.data.as_deref_mut().map_err(|refusal| refusal.clone())?;
        let rules = self.rules.get_or_insert_with(|| WriteRules::of(data));
        data.check_direct_write(dml)?;
        let transaction = self.caller.streams.current(context.stream, data)?;
        let (stands_alone, requester) = (transaction.is_none(), Some(self.caller.session.into()));
        let cause = Cause::Client(&self.caller.client);
        data.scripts.take_trigger_pushes();
        let written = Executor { data, user, visibility: own, transaction, requester, cause }
            .write(dml, rules);
        let pushes = data.scripts.take_trigger_pushes();
        let visibility = match &written {
            Err(error) if error.code == Code::SUSPENDED => return Err(error.clone()),
            _ if !pushes.is_empty() => Visibility::Latest,
            _ if !stands_alone => own,
            Err(error) if data.is_misdirected(error.code == Code::READONLY) => {
                Visibility::Committed
            }
            _ => Visibility::Latest,
        };
        let (is_held, database) = (visibility == Visibility::Latest, &data.database);
        let out = if is_held { &mut self.held.replies } else { &mut self.replies };
        prefetch::for_appends(out);
        let reply = Reply { sync, schema_version: database.schema_version(visibility) };
        pushes.iter().for_each(|value| reply.push(value, out));
        match &written {
            Ok(written) => reply.value(written.tuple(database), out),
            Err(error) => reply.error(error, out),
        }
        if is_held {
            self.held.note(sync, database, None)
        } else {
            self.answered += 1
        }
        Ok(())
    }

    fn select(&mut self, select: &Select, user: UserId, context: &Context) -> Result<()> {
        if self.suspend_for_own_writes(context) {
            return Ok(());
        }
        let (visibility, requester) = (self.visibility(context), self.reader(context));
        let data = self.data.as_deref_mut().map_err(|refusal| refusal.clone())?;
        let transaction = self.caller.streams.current(context.stream, data)?;
        let (is_held, can_run_again) = (visibility == Visibility::Latest, transaction.is_none());
        let started = (is_held && !cost::is_quick_read(select)).then(|| self.env.now());
        let out = if is_held { &mut self.held.replies } else { &mut self.replies };
        let reply =
            Reply { schema_version: data.database.schema_version(visibility), ..context.reply };
        let executor =
            Executor { data, user, visibility, transaction, requester, cause: Cause::Local };
        match reply.try_data(out, |out| executor.select(select, out)) {
            Ok(()) => {}
            Err(error) if error.code == Code::SUSPENDED => return Err(error),
            Err(error) => reply.error(&error, out),
        }
        if is_held {
            let is_quick = started.is_none_or(|at| self.env.now() - at <= MAX_REPEATED_READ_TIME);
            let repeat = (can_run_again && is_quick).then(|| Box::new((user, select.detached())));
            self.held.note(reply.sync, &data.database, repeat);
        } else {
            self.answered += 1;
        }
        Ok(())
    }

    fn begin(
        &mut self,
        timeout: Option<Duration>,
        is_synchronous: bool,
        context: &Context,
    ) -> Result<()> {
        let deadline = self.env.now() + timeout.unwrap_or(self.env.config().txn_timeout);
        let (stream, data) =
            (context.stream_for("BEGIN")?, self.data.as_deref().map_err(Error::clone)?);
        // An open transaction keeps old data alive, which is not for a stranger to do.
        if self.user()? == UserId::GUEST && !data.published.events.is_open_to_guest {
            return Err(Code::ACCESS_DENIED.error(
                "A transaction is denied for user 'guest', who may write nothing; log in first",
            ));
        }
        let mut transaction = Transaction::new(
            data.transaction_memory.clone(),
            data.memory_limit() / TRANSACTION_SHARE,
        );
        transaction.is_synchronous = is_synchronous;
        self.caller.streams.begin(stream, transaction, deadline, data.rollbacks)?;
        context.reply.ok(self.answer());
        Ok(())
    }

    fn commit(&mut self, is_synchronous: bool, context: &Context) -> Result<()> {
        let is_settled = self.visibility(context) == Visibility::Committed;
        let data = self.data.as_deref_mut().map_err(|refusal| refusal.clone())?;
        let transaction = self.caller.streams.end(context.stream_for("COMMIT")?, data)?;
        if is_settled && !transaction.as_ref().is_some_and(Transaction::has_writes) {
            context.reply.ok(self.answer());
            return Ok(());
        }
        let WriteRules { origin, now, .. } = self.rules.get_or_insert_with(|| WriteRules::of(data));
        let committed = transaction.map_or(Ok(()), |mut transaction| {
            transaction.is_synchronous |= is_synchronous;
            transaction.commit(&mut data.database, origin, *now)
        });
        if data.is_misdirected(committed.as_ref().is_err_and(|error| error.code == Code::READONLY))
        {
            return committed;
        }
        let schema_version = data.database.schema_version(Visibility::Latest);
        let (reply, out) = (Reply { schema_version, ..context.reply }, &mut self.held.replies);
        match committed {
            Ok(()) => reply.ok(out),
            Err(error) => reply.error(&error, out),
        }
        self.held.note(reply.sync, &data.database, None);
        Ok(())
    }

    /// Its reply is held even if it only reads or fails, since it sees pending writes.
    fn run_procedure(
        &mut self,
        name: &str,
        procedure: &Procedure,
        arguments: &[u8],
        context: &Context,
    ) -> Result<()> {
        let caller = self.user()?;
        let data = self.data.as_deref_mut().map_err(|refusal| refusal.clone())?;
        let user = data.database.access(Visibility::Committed).check_call(caller, name)?;
        if self.caller.streams.current(context.stream, data)?.is_some() {
            return Err(Error::unsupported(
                "calling a procedure within a transaction: it is one itself",
            ));
        }
        let (rules, cause) = (WriteRules::of(data), Cause::Client(&self.caller.client));
        let result = data.transact_under(
            &rules,
            (user, cause),
            format_args!("the procedure '{name}'"),
            |transaction| procedure(transaction, arguments),
        );
        let reply = Reply {
            schema_version: data.database.schema_version(Visibility::Latest),
            ..context.reply
        };
        match result {
            Ok(value) => reply.value(Some(&value), &mut self.held.replies),
            Err(error) => reply.error(&error.into_wire(), &mut self.held.replies),
        }
        self.held.note(reply.sync, &data.database, None);
        Ok(())
    }

    fn call(&mut self, function: &str, arguments: &[u8], reply: Reply) -> Result<()> {
        // While the node loads there are no users yet, and its operator most needs to look and to steer.
        let (user, is_operator) = (self.user()?, self.caller.client.is_operator);
        match self.data() {
            Ok(data) => {
                let access = data.database.access(Visibility::Committed);
                match function {
                    // A replica's user may fetch all the data, and so may compare it.
                    COMPARE => access.check_universe(user, Privileges::READ)?,
                    REPAIR => access.check_universe(user, Privileges::EVERYTHING)?,
                    _ => _ = access.check_call(user, function)?,
                }
            }
            Err(_) if is_operator && matches!(function, "box.info" | "box.cfg") => {}
            Err(refusal) => return Err(refusal),
        }
        let call = Call::of(function, arguments, || self.data.as_deref().ok().map(Data::status))?;
        self.forward(reply, call);
        Ok(())
    }

    /// A JOIN that would end in a refusal to register is refused before any data is sent.
    /// Returns whether the user may register members, and so is believed when it speaks for one.
    fn authorize(&mut self, request: &Attach) -> Result<bool> {
        let user = self.user()?;
        let data = self.data()?;
        data.database.access(Visibility::Committed).check_universe(user, Privileges::READ)?;
        let membership = data.database.membership(Visibility::Committed);
        if let Attach::Join(join) | Attach::Register(join, _) = request
            && membership.id_of(request.instance()).is_none()
        {
            data.database.check_may_register(user)?;
            membership.id_for(join, data.database.vclock(Visibility::Committed))?;
            data.origin()?;
        }
        Ok(data.database.check_may_register(user).is_ok())
    }
}
