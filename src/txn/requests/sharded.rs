//! The requests of a sharded cluster. A storage runs a router's call here and now, and all others go to the Sharder.

use super::{BatchRun, Context};
use crate::proto::msgpack::NIL;
use crate::proto::reply::Reply;
use crate::proto::vshard::{self, Action, Fault, Mode, Routed, RowsCall, Values};
use crate::proto::{Code, Command, Dml, Error, Result, Select, UserId, reply};
use crate::storage::{Database, Visibility};
use crate::txn::Call;
use crate::txn::data::WriteRules;
use crate::txn::routed::Invocation;
use crate::txn::routed::{Function, Rights};
use crate::txn::router_role::{RouterCall, RouterRequest, router_user};
use crate::txn::rows::RowsContext;
use crate::txn::scripts::{self, Cause};

const TRUE: &[u8] = &[0xc3];
const FALSE: &[u8] = &[0xc2];

pub enum Failure {
    /// The call is not for this storage.
    Refused(Fault),
    Threw(Error),
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self::Threw(error)
    }
}

/// The results are true and then those that `function` pushes, or they are a [`Failure`].
pub fn put_routed_results(
    results: &mut reply::Data,
    function: impl FnOnce(&mut reply::Data) -> Result<(), Failure>,
) -> Result<()> {
    results.push(TRUE);
    let (status, fault) = match function(results) {
        Ok(()) => return Ok(()),
        Err(Failure::Threw(error)) if error.code == Code::SUSPENDED => return Err(error),
        Err(Failure::Threw(error)) => (FALSE, Fault::thrown(error)),
        Err(Failure::Refused(fault)) => (NIL, fault),
    };
    results.clear();
    results.push(status);
    results.push(&fault.encode());
    Ok(())
}

impl BatchRun<'_> {
    fn check_shard_call(&mut self, function: &str) -> Result<Rights> {
        let (user, caller) = (self.user()?, self.caller.account);
        // After this error a router tries another member.
        let data =
            self.data().map_err(|refusal| Fault::storage_disabled(&refusal.message).raised())?;
        let access = data.database.access(Visibility::Committed);
        Ok(Rights { caller, effective: access.account(access.check_call(user, function)?)? })
    }

    pub(super) fn pass_to_sharder(
        &mut self,
        function: &str,
        arguments: &[u8],
        reply: Reply,
    ) -> Result<()> {
        // A replica that waits for its master has no users yet.
        let is_steering = self.caller.client.is_operator && function == "vshard.storage.cfg";
        let rights = if is_steering { Rights::ADMIN } else { self.check_shard_call(function)? };
        let (function, arguments) = (function.to_owned(), arguments.to_vec());
        self.forward(reply, Call::Vshard { function, arguments, rights });
        Ok(())
    }

    pub(super) fn pass_to_router(
        &mut self,
        function: &str,
        arguments: &[u8],
        reply: Reply,
    ) -> Result<()> {
        let user = self.user()?;
        let database = &self.data()?.database;
        let effective = router_user(database, user, function, arguments)?;
        // The owner of a setuid function lends its name to crud, but not the router's reach.
        let user = if function.starts_with("crud.") { effective } else { user };
        let (name, arguments) = (function.to_owned(), Values(arguments.to_vec()));
        let call = RouterCall::new(database, user, RouterRequest::Function { name, arguments })?;
        self.forward(reply, Call::Router(call));
        Ok(())
    }

    /// Passes a router's statement on if it is for the storages. Returns whether it has.
    #[cold]
    pub(super) fn route(
        &mut self,
        command: &Command,
        user: UserId,
        context: &Context,
    ) -> Result<bool> {
        let data = self.data.as_deref_mut().map_err(|refusal| refusal.clone())?;
        let is_alone = self.caller.streams.current(context.stream, data)?.is_none();
        let call = match command {
            Command::Select(Select { space, .. }) | Command::Write(Dml { space, .. })
                if !is_alone =>
            {
                return data.check_unrouted(*space).map(|()| false);
            }
            Command::Select(select) if data.is_routed(select.space) => {
                data.routed_select(user, select)?
            }
            Command::Write(dml) if data.is_routed(dml.space) => data.routed_write(user, dml)?,
            Command::Write(dml) if data.is_cluster_schema(dml.space) => {
                data.try_definition(user, dml)?
            }
            Command::Truncate(space) if is_alone => {
                data.try_definition(user, &Database::truncation(*space))?
            }
            Command::Commit { .. } if !is_alone => {
                let transaction = self.caller.streams.end(context.stream_for("COMMIT")?, data)?;
                data.try_change(user, |copy, rules| {
                    transaction
                        .map_or(Ok(()), |it| it.commit(copy, &rules.origin, rules.now))
                        .map(|()| None)
                })?
            }
            _ => return Ok(false),
        };
        self.forward(context.reply, Call::Router(call));
        Ok(true)
    }

    pub(super) fn call_for_rows(&mut self, arguments: &[u8], context: &Context) -> Result<()> {
        let call = RowsCall::decode(arguments)?;
        if call.only_reads() && self.suspend_for_own_writes(context) {
            return Ok(());
        }
        self.check_shard_call(vshard::SERVICE)?;
        let visibility = match call.action {
            Action::Get { .. } => self.visibility(context),
            Action::Scan { .. } => Visibility::Committed,
            Action::Write { .. } | Action::Keys { .. } => Visibility::Latest,
        };
        let requester = self.reader(context);
        let data = self.data.as_deref_mut().map_err(|refusal| refusal.clone())?;
        data.check_enabled().map_err(|fault| fault.raised())?;
        if self.caller.streams.current(context.stream, data)?.is_some() {
            return Err(Error::unsupported("vshard.storage._call within a transaction"));
        }
        let rules = &*self.rules.get_or_insert_with(|| WriteRules::of(data));
        // A node that cannot write refuses at once, and shows nothing.
        let is_held =
            visibility == Visibility::Latest && (call.only_reads() || rules.origin.is_ok());
        let out = if is_held { &mut self.held.replies } else { &mut self.replies };
        let how =
            RowsContext { rules, visibility, requester, cause: Cause::Client(&self.caller.client) };
        context.reply.try_data(out, |results| {
            put_routed_results(results, |results| data.serve_rows(&call, how, results))
        })?;
        match is_held {
            true => self.held.note(context.reply.sync, &data.database, None),
            false => self.answered += 1,
        }
        Ok(())
    }

    pub(super) fn call_for_router(&mut self, arguments: &[u8], context: &Context) -> Result<()> {
        if self.suspend_for_own_writes(context) {
            return Ok(());
        }
        let requester = self.reader(context);
        let (rights, own) = (self.check_shard_call(vshard::CALL)?, self.visibility(context));
        let data = self.data.as_deref_mut().map_err(|refusal| refusal.clone())?;
        data.check_enabled().map_err(|fault| fault.raised())?;
        if self.caller.streams.current(context.stream, data)?.is_some() {
            return Err(Error::unsupported("vshard.storage.call within a transaction"));
        }
        let routed = Routed::decode(arguments)?;
        let function = Function::named(routed.function, routed.arguments, self.env.hooks());
        let only_reads = function.as_ref().map_or(true, Function::only_reads);
        let visibility = if only_reads { own } else { Visibility::Latest };
        let rules = &*self.rules.get_or_insert_with(|| WriteRules::of(data));
        let admit = || {
            data.check_bucket(routed.bucket, routed.mode, visibility).map_err(Failure::Refused)?;
            match &rules.origin {
                Err(read_only) if routed.mode == Mode::Write => {
                    Err(Failure::Threw(read_only.clone()))
                }
                _ => function.map_err(Failure::Threw),
            }
        };
        let admitted = match admit() {
            Ok(Function::Script(name, arguments)) => {
                let bucket = self.env.resources().bucket_refs.take(routed.bucket, routed.mode);
                let started = data.account_for_routed(rights, name).and_then(|effective| {
                    self.call_script(
                        (scripts::Code::Function(name), arguments),
                        effective,
                        Some(bucket),
                        context,
                    )
                });
                let Err(error) = started else { return Ok(()) };
                context.reply.data(self.answer(), |results| {
                    put_routed_results(results, |_| Err(error.into()))
                });
                return Ok(());
            }
            admitted => admitted,
        };
        let is_held = visibility == Visibility::Latest && admitted.is_ok();
        let out = if is_held { &mut self.held.replies } else { &mut self.replies };
        let cause = Cause::Client(&self.caller.client);
        let call = Invocation { rights, mode: routed.mode, rules, visibility, requester, cause };
        context.reply.try_data(out, |results| {
            put_routed_results(results, |results| Ok(data.invoke(admitted?, call, results)?))
        })?;
        match is_held {
            true => self.held.note(context.reply.sync, &data.database, None),
            false => self.answered += 1,
        }
        Ok(())
    }
}
