//! The Checkpointer writes snapshots, and removes the files that nobody needs.

use actix::prelude::*;

use super::shell::{Pump, Shell, handles_input};
use super::store::Store;
use super::threads::DeathGuard;
use crate::durability::checkpoints::{CheckpointerCore, Input};
use crate::machine::Driver;
use crate::proto::status::Retained;
use crate::replication::replicaset;

pub struct Checkpointer {
    pub driver: Driver<CheckpointerCore>,
    pub store: Addr<Store>,
    pub manager: Recipient<replicaset::Input>,
    pub _death_guard: DeathGuard,
}

impl Actor for Checkpointer {
    type Context = Context<Self>;

    fn started(&mut self, ctx: &mut Context<Self>) {
        ctx.spawn(Pump::default());
    }
}

handles_input!(Checkpointer, Input);

impl Shell for Checkpointer {
    type Core = CheckpointerCore;

    fn parts(&mut self) -> (&mut Driver<CheckpointerCore>, &Addr<Store>) {
        (&mut self.driver, &self.store)
    }

    fn carry_out(&mut self, retained: Box<Retained>, _: &mut Context<Self>) {
        self.manager.do_send(replicaset::Input::Retained(retained));
    }
}
