//! The WalWriter is the only writer of the xlog. It has a thread of its own, with the ring.

use std::io;
use std::sync::Arc;

use actix::prelude::*;
use tokio::sync::watch;
use tracing::warn;

use super::published::Published;
use super::shell::{Pump, Shell, handles_input};
use super::store::Store;
use super::threads::DeathGuard;
use crate::config::{Config, WalIo};
use crate::durability::checkpoints;
use crate::durability::log::{Effect, Input, LogCore};
use crate::machine::Driver;
use crate::storage::disk::{Disk, Mixed, Plain, Ring};
use crate::storage::files::{WalMode, WalPosition};

pub struct WalWriter {
    pub driver: Driver<LogCore>,
    pub store: Addr<Store>,
    pub checkpointer: Recipient<checkpoints::Input>,
    pub node: Arc<Published>,
    pub position: watch::Sender<WalPosition>,
    pub _death_guard: DeathGuard,
}

pub fn choose_disk(&Config { wal_io, wal_mode, .. }: &Config) -> io::Result<Box<dyn Disk>> {
    match (wal_io != WalIo::Plain).then(Ring::new) {
        None => Ok(Box::new(Plain)),
        Some(Ok(ring)) if wal_io == WalIo::Ring || wal_mode == WalMode::Fsync => Ok(Box::new(ring)),
        Some(Ok(ring)) => Ok(Box::new(Mixed(ring))),
        Some(Err(error)) if wal_io == WalIo::Ring => Err(error),
        Some(Err(error)) => {
            warn!(
                "the kernel refuses io_uring: {error}; falling back to plain system calls, which are as safe"
            );
            Ok(Box::new(Plain))
        }
    }
}

impl Actor for WalWriter {
    type Context = Context<Self>;

    fn started(&mut self, ctx: &mut Context<Self>) {
        ctx.spawn(Pump::default());
    }
}

handles_input!(WalWriter, Input);

impl Shell for WalWriter {
    type Core = LogCore;

    fn parts(&mut self) -> (&mut Driver<LogCore>, &Addr<Store>) {
        (&mut self.driver, &self.store)
    }

    fn carry_out(&mut self, effect: Effect, _: &mut Context<Self>) {
        match effect {
            Effect::Publish(position) => {
                let after = position.vclock.clone();
                self.node.growth.announce(&self.position.send_replace(*position).vclock, &after);
            }
            Effect::Checkpointer(input) => self.checkpointer.do_send(input),
        }
    }
}
