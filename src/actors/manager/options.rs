//! Changing the options of a running node.

use std::sync::Arc;

use actix::{Context, Handler};
use tokio::sync::oneshot;
use tracing::{info, warn};

use super::{Reconfigure, Reload, ReplicasetManager};
use crate::actors::checkpointer::Reschedule;
use crate::actors::session::Responder;
use crate::config::{Config, Identity};
use crate::proto::Result;
use crate::replication::links::LinkState;
use crate::txn::Input;

impl Handler<Reconfigure> for ReplicasetManager {
    type Result = ();

    fn handle(
        &mut self,
        Reconfigure { form, arguments, responder }: Reconfigure,
        ctx: &mut Context<Self>,
    ) {
        let changed = self.core.config().changed_by_call(form, &arguments, &self.identity());
        // What follows from `sharding` is configured, and is given again at the next start.
        if let Ok((config, _)) = &changed
            && !config.is_given("read_only")
            && config.shard_identity().is_some()
        {
            self.role.configured = config.read_only;
        }
        self.adopt_options("box.cfg", changed, responder, ctx);
    }
}

impl Handler<Reload> for ReplicasetManager {
    type Result = ();

    fn handle(&mut self, Reload(sources, responder): Reload, ctx: &mut Context<Self>) {
        let (file, changed) =
            (sources[1].clone(), self.core.config().reloaded(*sources, &self.identity()));
        // At once, since a wait for new links would hold up the next reload.
        responder.returns(changed.as_ref().map(|_| None));
        if changed.is_err() {
            return;
        }
        let mut completed = file.clone();
        if completed.complete().is_ok() {
            self.role.configured = completed.read_only;
        }
        self.adopt_options(
            "the configuration file",
            changed,
            Responder::Host(oneshot::channel().0),
            ctx,
        );
        for name in self.core.config().overrides_of(&file) {
            warn!(
                "{name} is not as configured, since a call has changed it; undo that with 'lycosa set'"
            );
        }
    }
}

impl ReplicasetManager {
    fn identity(&self) -> Identity {
        Identity {
            instance: self.core.instance,
            name: self.membership.name_of(self.core.instance).map(str::to_owned),
            replicaset: self.membership.replicaset,
            replicaset_name: self.membership.replicaset_name.clone(),
        }
    }

    fn adopt_options(
        &mut self,
        source: &str,
        changed: Result<(Config, Vec<String>)>,
        responder: Responder,
        ctx: &mut Context<Self>,
    ) {
        let (config, names) = match changed {
            Ok(changed) => changed,
            Err(error) => return responder.returns(Err(&error)),
        };
        if !names.is_empty() {
            info!("{source} set {}", names.join(", "));
        }
        let was_read_only = self.core.config().read_only;
        // A change of `sharding` sets it without naming it.
        let is_made_writable =
            !config.read_only && (was_read_only || names.iter().any(|name| name == "read_only"));
        let wants_id = !config.replication_anon;
        let starts_registering =
            self.config.send_replace(Arc::new(config)).replication_anon && wants_id;
        self.core.checkpointer.do_send(Reschedule);
        if is_made_writable {
            self.take_over(was_read_only);
        }
        self.core.store.do_send(Input::OptionsChanged);
        self.remember_role();
        if names.iter().any(|name| name == "replication_skip_conflict") {
            self.retry_links(|link| matches!(link.state, LinkState::Stopped(_)));
        }
        if self.is_running() && starts_registering {
            self.configure_links();
            self.register(responder, ctx);
        } else if self.has_links() && names.iter().any(|name| name == "replication") {
            self.registration.answered(false);
            self.answer_when_linked(responder, ctx);
            self.configure_links();
        } else {
            self.review_links();
            responder.returns(Ok(None));
        }
    }
}
