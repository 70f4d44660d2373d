//! The requests that a script answers, and those that wait for one.

use std::task::Poll;

use super::{BatchRun, Context};
use crate::proto::Result;
use crate::storage::schema::Account;
use crate::txn::input::Suspension;
use crate::txn::scripts::{BucketRef, Code, Recipient, ScriptCall, Task};

impl BatchRun<'_> {
    /// Suspends the batch until the `on_connect` triggers have run. If they refuse, so is every request.
    #[inline]
    pub(super) fn is_admitted(&mut self) -> bool {
        let (false, Ok(data)) = (self.caller.is_admitted, &mut self.data) else { return true };
        match data.admit(&self.caller.client) {
            Poll::Pending => self.caller.suspension = Some(Suspension::Verdict),
            Poll::Ready(Ok(())) => self.caller.is_admitted = !data.scripts.is_starting(),
            Poll::Ready(Err(refusal)) => self.data = Err(refusal),
        }
        self.caller.suspension.is_none()
    }

    /// The requests of a stream run one after the other. Returns whether this one has been suspended for that.
    #[cold]
    pub(super) fn suspend_for_stream(&mut self, context: &Context) -> bool {
        let Ok(data) = &mut self.data else { return false };
        data.scripted.reclaim(&mut self.caller);
        let awaited = context.stream.filter(|stream| self.caller.streams.is_lent(*stream));
        self.caller.suspension = awaited.map(Suspension::Stream);
        awaited.is_some()
    }

    pub(super) fn size_of_outbox(&self) -> usize {
        let scripts = self.data.as_ref().ok().and_then(|data| data.scripts.get());
        scripts.map_or(0, |scripts| scripts.outbox().borrow().size())
    }

    /// Only a routed call has a `bucket`.
    pub(super) fn call_script(
        &mut self,
        (code, arguments): (Code, &[u8]),
        effective: Account,
        bucket: Option<BucketRef>,
        context: &Context,
    ) -> Result<()> {
        let (data, caller) =
            (self.data.as_deref_mut().map_err(|refusal| refusal.clone())?, &mut self.caller);
        let scripts = data.start_scripts(code)?;
        let (session, sync, takes_errors) =
            (caller.session, context.reply.sync, caller.takes_errors);
        let recipient =
            Recipient::Client { session, sync, takes_errors, is_routed: bucket.is_some() };
        let stream = context.stream.map(|stream| data.scripted.lend(caller, stream));
        let (task, rows_len) =
            (Task::for_recipient(recipient).holding(stream, bucket), data.database.rows_len());
        let (client, caller) = (Some(&caller.client), caller.account);
        data.call_script(
            &*scripts,
            &mut self.rules_of_calls,
            ScriptCall { code, arguments, client, caller, effective, task },
        );
        self.calls += 1;
        self.has_called_write |= data.database.rows_len() > rows_len;
        Ok(())
    }
}
