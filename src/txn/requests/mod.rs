//! Serving one batch of a client's requests.
//!
//! A reply is sent at once if it shows committed data only. Otherwise it is *held* until that data
//! commits: the reply to a write, even a refused one, and to a read that follows a pending write of
//! the same connection, which must see that write. A read does not wait for a quorum, though, unless it
//! is in a stream: one connection often carries many callers.

mod cost;
mod sharded;
mod tally;

use std::time::{Duration, Instant};

use arrayvec::ArrayVec;

use super::data::{Data, WriteRules};
use super::held::Held;
use super::{Attachment, Call, Caller, Effect, Environment, Execute, Executed};
use crate::proto::replication::Attach;
use crate::proto::reply::Reply;
use crate::proto::vshard;
use crate::proto::{
    Batch, Code, Command, Dml, Error, IndexId, Names, Precision, Request, Result, Select, SpaceId,
    StreamId, UserId, Write,
};
use crate::storage::schema::Privileges;
use crate::storage::{Database, Touch, Transaction, Visibility, WARM_BATCH, Writer, prefetch};
use crate::typed::Procedure;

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

struct Turn<'a> {
    env: &'a dyn Environment,
    /// An error says why requests that need the data are refused.
    data: Result<&'a mut Data>,
    caller: Caller,
    replies: Vec<u8>,
    /// How many requests are answered by `replies`, or need no answer from here.
    answered: usize,
    held: Held,
    attachment: Option<Attachment>,
    /// The calls that other actors are to answer.
    forwarded: Vec<Effect>,
    /// They are the same for every write of a turn, and are found at the first.
    rules: Option<WriteRules>,
    linearized: Option<Result<()>>,
    tally: Tally,
}

/// Returns the effects, and the replies that must wait for a commit.
pub(super) fn serve(
    env: &dyn Environment,
    data: Result<&mut Data>,
    Execute { mut caller, requests, linearized }: Execute,
    deadline: Instant,
) -> (impl Iterator<Item = Effect> + use<>, Option<Held>) {
    caller.is_suspended = false;
    let buffer = || Vec::with_capacity(requests.len() * TYPICAL_REPLY_SIZE);
    let mut turn = Turn {
        env,
        data,
        held: Held::new(caller.session, buffer(), requests.len()),
        caller,
        replies: buffer(),
        answered: 0,
        attachment: None,
        forwarded: Vec::new(),
        rules: None,
        linearized,
        tally: Tally::default(),
    };
    let served = turn.serve_all(&requests, deadline);
    let Turn { data, mut caller, replies, answered, held, attachment, forwarded, tally, .. } = turn;
    if let Some(data) = data.ok().filter(|_| !held.is_empty()) {
        caller.last_held = data.commits.next_batch();
    }
    env.resources().meters.requests.add(&tally);
    let (rest, held_size) = (requests.after(served), held.replies.len());
    let executed = Executed { caller, replies, answered, held_size, rest, attachment };
    (
        forwarded.into_iter().chain([Effect::Executed(executed.into())]),
        Some(held).filter(|held| !held.is_empty()),
    )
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

impl Turn<'_> {
    /// Returns how many of `requests` it has served: few once `deadline` has passed, and none from a suspended one on.
    fn serve_all(&mut self, requests: &Batch, deadline: Instant) -> usize {
        let (mut requests, mut served) = (requests.iter(), 0);
        let mut run = ArrayVec::<_, WARM_BATCH>::new();
        while requests.len() > 0 {
            run.clear();
            run.extend(requests.by_ref().take(WARM_BATCH));
            self.warm(&run);
            for request in &mut run {
                self.serve(request);
                if self.caller.is_suspended {
                    return served;
                }
                served += 1;
                if self.replies.len() + self.held.replies.len() >= MAX_REPLIES_PER_TURN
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

    fn warm(&self, requests: &[Request]) {
        let touches =
            requests.iter().filter_map(|request| Touch::of(request.command.as_ref().ok()?));
        if let (Ok(data), Ok(user)) = (&self.data, self.user()) {
            data.database.warm(Some(user), touches);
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
                self.tally.count(command);
                self.run(command, Context { reply, stream, names: request.names.as_deref() })
            }
            Err(error) => Err(error.clone()),
        };
        match served {
            Ok(()) => {}
            Err(error) if error.code == Code::SUSPENDED => self.caller.is_suspended = true,
            Err(error) => reply.error(&error, self.answer()),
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
        if context.names.is_some_and(|names| names.has_wide_decimal)
            && self.data()?.dialect().precision() == Precision::Narrow
        {
            return Err(Error::invalid_msgpack(
                "packet body: a decimal has over 38 digits or places, which takes a replica set with the schema of Tarantool 3.5 or later; round it",
            ));
        }
        match command {
            Command::Write(dml) => {
                let index = match &mut dml.write {
                    Write::Update { index, .. } | Write::Delete { index, .. } => Some(index),
                    _ => None,
                };
                let user = self.resolve(&context, &mut dml.space, index)?;
                self.write(dml, user, &context)?;
            }
            Command::Truncate(space) => {
                let user = self.resolve(&context, space, None)?;
                self.write(&Database::truncation(*space), user, &context)?;
            }
            Command::Select(select) => {
                let user = self.resolve(&context, &mut select.space, Some(&mut select.index))?;
                self.select(select, user, &context)?;
            }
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
            Command::Id => reply.features(self.answer()),
            Command::Vote => {
                let mut ballot = self.env.ballot();
                if let Ok(data) = &self.data {
                    let events = &data.published.events;
                    if self.user().is_ok_and(|user| user != UserId::GUEST)
                        || events.is_open_to_guest
                    {
                        ballot.leader_address = events.leader_address.as_deref().map(str::to_owned);
                    }
                    ballot.shown = Some(data.database.vclock(Visibility::Committed).clone().into());
                }
                reply.with_body(self.answer(), |out| ballot.encode_body(out));
            }
            Command::Login(login) => {
                let salt = self.caller.salt.clone();
                let data = self.data()?;
                let access = data.database.access(Visibility::Committed);
                self.caller.account =
                    access.log_in(login, &salt, data.storage_role.login.as_ref())?;
                reply.ok(self.answer());
            }
            Command::Call { function, arguments } => {
                match self.env.hooks().procedures.get(function) {
                    Some(procedure) => {
                        self.run_procedure(function, procedure, arguments, &context)?
                    }
                    None if function == vshard::CALL => {
                        self.call_for_router(arguments, &context)?
                    }
                    None if function.starts_with("vshard.") => {
                        self.pass_to_sharder(function, arguments, reply)?
                    }
                    None => self.call(function, arguments, reply)?,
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
    fn resolve(
        &mut self,
        context: &Context,
        space: &mut SpaceId,
        index: Option<&mut IndexId>,
    ) -> Result<UserId> {
        let user = self.user()?;
        let Some(names) = context.names else { return Ok(user) };
        let data = self.data.as_deref().map_err(Error::clone)?;
        let transaction = self.caller.streams.current(context.stream, data)?;
        let resolve = || match transaction {
            Some(open) => open.look(&data.database, |fork| fork.resolve(names, space, index)),
            None => data.database.resolve(names, space, index),
        };
        let Some(function) = &names.method else { return resolve().map(|()| user) };
        let user = data.database.access(Visibility::Committed).check_call(user, function)?;
        resolve().map(|()| user).map_err(|_| Error::no_such_procedure(function))
    }

    /// A connection sees its own pending writes, and with them all others.
    fn visibility(&self, context: &Context) -> Visibility {
        if context.stream.is_none()
            && self.data.as_ref().is_ok_and(|data| data.database.has_unconfirmed())
        {
            return Visibility::Committed;
        }
        let has_pending =
            self.data.as_ref().is_ok_and(|data| data.commits.is_pending(self.caller.last_held));
        if has_pending || !self.held.is_empty() {
            Visibility::Latest
        } else {
            Visibility::Committed
        }
    }

    fn write(&mut self, dml: &Dml, user: UserId, context: &Context) -> Result<()> {
        let own = self.visibility(context);
        let data = self.data.as_deref_mut().map_err(|refusal| refusal.clone())?;
        let WriteRules { origin, quota, now } =
            self.rules.get_or_insert_with(|| WriteRules::of(data));
        let writer = Writer { user, quota: *quota };
        data.check_direct_write(dml)?;
        let transaction = self.caller.streams.current(context.stream, data)?;
        let (visibility, sync) =
            (if transaction.is_some() { own } else { Visibility::Latest }, context.reply.sync);
        let stands_alone = transaction.is_none();
        let in_transaction;
        let (written, database) = match transaction {
            Some(transaction) => {
                in_transaction =
                    transaction.write(&mut data.database, own, dml, writer, origin, *now);
                let written = in_transaction.as_ref().map(Option::as_ref).map_err(Error::clone);
                (written, &data.database)
            }
            None => {
                let written = data.database.suspendable(self.caller.session.into(), |it| {
                    it.write(dml, writer, origin, *now)
                });
                if let Err(error) = &written
                    && error.code == Code::SUSPENDED
                {
                    data.run_builds();
                    return Err(error.clone());
                }
                (written.map(|answer| data.database.tuple(answer)), &data.database)
            }
        };
        let is_refused = written.as_ref().is_err_and(|error| error.code == Code::READONLY);
        let visibility = if stands_alone && data.is_misdirected(is_refused) {
            Visibility::Committed
        } else {
            visibility
        };
        let is_held = visibility == Visibility::Latest;
        let out = if is_held { &mut self.held.replies } else { &mut self.replies };
        prefetch::for_appends(out);
        let reply = Reply { sync, schema_version: database.schema_version(visibility) };
        match written {
            Ok(tuple) => reply.value(tuple.map(|tuple| tuple.bytes()), out),
            Err(error) => reply.error(&error, out),
        }
        if is_held {
            self.held.note(sync, database, None)
        } else {
            self.answered += 1
        }
        Ok(())
    }

    fn select(&mut self, select: &Select, user: UserId, context: &Context) -> Result<()> {
        let (visibility, sync) = (self.visibility(context), context.reply.sync);
        let data = self.data.as_deref_mut().map_err(|refusal| refusal.clone())?;
        let transaction = self.caller.streams.current(context.stream, data)?;
        let (database, can_run_again) = (&mut data.database, transaction.is_none());
        let is_timed = visibility == Visibility::Latest && !cost::is_quick_read(select);
        let started = is_timed.then(|| self.env.now());
        let out = if visibility == Visibility::Latest {
            &mut self.held.replies
        } else {
            &mut self.replies
        };
        Reply { sync, schema_version: database.schema_version(visibility) }.data(out, |out| {
            match transaction {
                Some(transaction) => transaction.select(database, visibility, user, select, out),
                None => database.select(user, select, visibility, out),
            }
        });
        match visibility {
            Visibility::Latest => self.held.note(
                sync,
                database,
                (can_run_again
                    && started.is_none_or(|at| self.env.now() - at <= MAX_REPEATED_READ_TIME))
                .then(|| Box::new((user, select.detached()))),
            ),
            Visibility::Committed => self.answered += 1,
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
        let result = data.transact(user, format_args!("the procedure '{name}'"), |transaction| {
            procedure(transaction, arguments)
        });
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
        let (user, is_operator) = (self.user()?, self.caller.is_operator);
        match self.data() {
            Ok(data) => {
                _ = data.database.access(Visibility::Committed).check_call(user, function)?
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
