//! Serving CALL `vshard.*`: a router's call here and now, and all others through the Sharder.

use super::{Context, Turn};
use crate::actors::sharder::{Client, ShardCall};
use crate::actors::store::WriteRules;
use crate::actors::store::routed::Function;
use crate::proto::msgpack::NIL;
use crate::proto::reply::Reply;
use crate::proto::vshard::{self, Fault, Mode, Routed, Values};
use crate::proto::{Error, Result, UserId};
use crate::storage::Visibility;

const TRUE: &[u8] = &[0xc3];
const FALSE: &[u8] = &[0xc2];

enum Failure {
    /// The call is not for this storage.
    Refused(Fault),
    Threw(Error),
}

impl Turn<'_> {
    /// Returns the user whose rights the function runs with.
    fn check_shard_call(&mut self, function: &str) -> Result<UserId> {
        let user = self.caller.user;
        // After this error a router tries another member.
        let data =
            self.data().map_err(|refusal| Fault::storage_disabled(&refusal.message).raised())?;
        data.database.access(Visibility::Committed).check_call(user, function)
    }

    pub(super) fn pass_to_sharder(
        &mut self,
        function: &str,
        arguments: &[u8],
        reply: Reply,
    ) -> Result<()> {
        // A replica that waits for its master has no users yet.
        let is_steering = self.caller.is_operator && function == "vshard.storage.cfg";
        let user = if is_steering { UserId::ADMIN } else { self.check_shard_call(function)? };
        let (caller, arguments) =
            (Client { session: self.held.session.clone(), user }, Values(arguments.to_vec()));
        self.core.sharder.do_send(ShardCall {
            function: function.to_owned(),
            arguments,
            caller,
            reply,
        });
        Ok(())
    }

    /// The results are true and then the function's, or a [`Failure`].
    pub(super) fn call_for_router(&mut self, arguments: &[u8], context: &Context) -> Result<()> {
        let (user, own) = (self.check_shard_call(vshard::CALL)?, self.visibility(context));
        let data = self.data.as_deref_mut().map_err(|refusal| refusal.clone())?;
        data.check_enabled().map_err(|fault| fault.raised())?;
        if self.caller.streams.current(context.stream, data.setbacks)?.is_some() {
            return Err(Error::unsupported("vshard.storage.call within a transaction"));
        }
        let routed = Routed::decode(arguments)?;
        let function = Function::named(routed.function, routed.arguments, &self.core.hooks);
        let only_reads = function.as_ref().map_or(true, Function::only_reads);
        let visibility = if only_reads { own } else { Visibility::Latest };
        let rules = &*self.rules.get_or_insert_with(|| WriteRules::of(data));
        let admit = || {
            let may_write = data.check_bucket(&routed, visibility).map_err(Failure::Refused)?;
            match &rules.origin {
                Err(read_only) if routed.mode == Mode::Write => {
                    Err(Failure::Threw(read_only.clone()))
                }
                _ => Ok((function.map_err(Failure::Threw)?, may_write)),
            }
        };
        let admitted = admit();
        let is_held = visibility == Visibility::Latest && admitted.is_ok();
        context.reply.data(
            if is_held { &mut self.held.replies } else { &mut self.replies },
            |results| {
                results.push(TRUE);
                let outcome = admitted.and_then(|(function, may_write)| {
                    let rules = if may_write { rules } else { &rules.without_writes() };
                    data.invoke(function, (user, rules), visibility, results)
                        .map_err(Failure::Threw)
                });
                if let Err(failure) = outcome {
                    let (status, fault) = match failure {
                        Failure::Refused(fault) => (NIL, fault),
                        Failure::Threw(error) => (FALSE, Fault::thrown(error)),
                    };
                    results.clear();
                    [status, &fault.encode()].into_iter().for_each(|value| results.push(value));
                }
                Ok(())
            },
        );
        match is_held {
            true => self.held.note(context.reply.sync, &data.database, None),
            false => self.answered += 1,
        }
        Ok(())
    }
}
