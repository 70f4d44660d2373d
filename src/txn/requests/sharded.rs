//! Serving CALL `vshard.*`: a router's call here and now, and all others through the Sharder.

use super::{BatchRun, Context};
use crate::proto::msgpack::NIL;
use crate::proto::reply::Reply;
use crate::proto::vshard::{self, Fault, Mode, Routed};
use crate::proto::{Code, reply};
use crate::proto::{Error, Result};
use crate::storage::Visibility;
use crate::storage::schema::Privileges;
use crate::txn::Call;
use crate::txn::data::WriteRules;
use crate::txn::routed::Invocation;
use crate::txn::routed::{Function, Rights};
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
        Ok(Rights {
            caller,
            effective: access.account(access.check_call(user, function)?)?,
            is_superuser: access.check_universe(user, Privileges::EVERYTHING).is_ok(),
        })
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
            data.check_bucket(&routed, visibility).map_err(Failure::Refused)?;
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
