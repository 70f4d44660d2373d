//! The threads that actors run on, and noticing when an actor dies.

use std::io;

use actix::dev::channel::{AddressReceiver, channel};
use actix::{Actor, Addr, Context};
use actix_rt::{Arbiter, ArbiterHandle};
use tokio::sync::mpsc;

/// The name of an actor that has died, which stops the whole node at once.
pub struct Death(pub &'static str);

/// An actor that the node cannot do without holds this. A panic drops the actor and nothing else, so
/// without it the node would run on, silently not writing or not replicating.
pub struct DeathGuard {
    name: &'static str,
    deaths: Option<mpsc::UnboundedSender<Death>>,
}

impl DeathGuard {
    pub fn new(name: &'static str, deaths: &mpsc::UnboundedSender<Death>) -> Self {
        Self { name, deaths: Some(deaths.clone()) }
    }

    /// The actor's work is done, so it may end.
    pub fn release(&mut self) {
        self.deaths = None;
    }
}

impl Drop for DeathGuard {
    fn drop(&mut self) {
        if let Some(deaths) = &self.deaths {
            _ = deaths.send(Death(self.name));
        }
    }
}

/// Gives an address that works before its actor exists, for actors that need each other's.
pub fn mailbox<A: Actor>() -> (Addr<A>, AddressReceiver<A>) {
    // Capacity 0 is no limit, so a `send` never waits while a later `do_send` overtakes it.
    let (sender, receiver) = channel(0);
    (Addr::new(sender), receiver)
}

/// A thread for actors. Dropping it stops them and waits for it.
pub struct Thread {
    handle: ArbiterHandle,
    /// This is `None` for a thread that belongs to someone else, and goes on.
    owned: Option<Arbiter>,
}

impl From<ArbiterHandle> for Thread {
    fn from(handle: ArbiterHandle) -> Self {
        Self { handle, owned: None }
    }
}

impl Thread {
    pub fn start(name: &'static str) -> io::Result<Self> {
        let arbiter = Arbiter::builder().name(move |_, _| name.to_owned()).try_build()?;
        Ok(Self { handle: arbiter.handle(), owned: Some(arbiter) })
    }

    pub fn start_actor<A: Actor<Context = Context<A>> + Send>(&self, actor: A) -> Addr<A> {
        let (address, mailbox) = mailbox();
        self.run_actor(actor, mailbox);
        address
    }

    pub fn run_actor<A: Actor<Context = Context<A>> + Send>(
        &self,
        actor: A,
        mailbox: AddressReceiver<A>,
    ) {
        self.run(move || _ = Context::with_receiver(mailbox).run(actor));
    }

    pub fn run(&self, start: impl FnOnce() + Send + 'static) {
        self.handle.spawn_fn(start);
    }
}

impl Drop for Thread {
    fn drop(&mut self) {
        if let Some(arbiter) = self.owned.take() {
            arbiter.stop();
            // A panic there has been reported already, by a `DeathGuard`.
            _ = arbiter.join();
        }
    }
}
