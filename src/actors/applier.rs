//! An Applier is one upstream link. All appliers share one thread.

use actix::prelude::*;

use super::shell::{Pump, Shell, handles_input};
use super::store::Store;
use super::threads::DeathGuard;
use crate::machine::Driver;
use crate::replication::replicaset;
use crate::replication::upstream::{Effect, Input, Upstream};

pub struct Applier {
    pub driver: Driver<Upstream>,
    pub store: Addr<Store>,
    pub manager: Recipient<replicaset::Input>,
    pub death_guard: DeathGuard,
}

impl Actor for Applier {
    type Context = Context<Self>;

    fn started(&mut self, ctx: &mut Context<Self>) {
        ctx.spawn(Pump::default());
    }
}

handles_input!(Applier, Input);

impl Shell for Applier {
    type Core = Upstream;

    fn parts(&mut self) -> (&mut Driver<Upstream>, &Addr<Store>) {
        (&mut self.driver, &self.store)
    }

    fn carry_out(&mut self, effect: Effect, ctx: &mut Context<Self>) {
        match effect {
            Effect::Report(link, event) => {
                self.manager.do_send(replicaset::Input::Upstream(link, event))
            }
            Effect::Closed => {
                self.death_guard.release();
                ctx.stop();
            }
        }
    }
}
