//! A host that is made of actors.

use actix::prelude::*;
use lycosa::{
    Changed, LinkState, NodeEvent, Query, Role, Subscribe, Subscription, Transact, WaitFor, Write,
};
use tokio::sync::mpsc;

use super::*;

/// Passes what it is sent on to the test.
struct Listener<M>(mpsc::UnboundedSender<M>);

impl<M: 'static> Actor for Listener<M> {
    type Context = Context<Self>;
}

impl<M: Message<Result = ()> + 'static> Handler<M> for Listener<M> {
    type Result = ();

    fn handle(&mut self, message: M, _: &mut Context<Self>) {
        _ = self.0.send(message);
    }
}

fn listener<M: Message<Result = ()> + Send + 'static>() -> (Recipient<M>, mpsc::UnboundedReceiver<M>)
{
    let (sender, heard) = mpsc::unbounded_channel();
    (Listener(sender).start().recipient(), heard)
}

fn in_system(test: impl Future<Output = ()>) {
    System::new()
        .block_on(async { tokio::time::timeout(TIMEOUT, test).await.expect("the test hangs") });
}

#[test]
fn messages_are_carried_out_in_order_and_a_subscriber_hears_of_each_and_of_the_end() {
    in_system(async {
        let (db, (actor, mut heard)) = (Embedded::master(|node| node).await, listener());
        db.recipient()
            .send(Subscribe::Changes(Subscription::with_content(), actor))
            .await
            .unwrap()
            .unwrap();
        let writes: Recipient<Write<Spider>> = db.recipient();
        (0..6000).for_each(|legs| {
            writes.do_send(Write::replace(SPIDERS, &Spider { legs, ..spider(1) }))
        });
        let read = Transact::new(|transaction| transaction.get(SPIDERS, 1));
        let (last, position) = db.recipient().send(read).await.unwrap().unwrap();
        assert_eq!(last.as_ref().unwrap().legs, 5999);
        db.recipient().send(WaitFor(position.clone())).await.unwrap().unwrap();
        let queries: Recipient<Query<Spider>> = db.recipient();
        assert_eq!(
            queries.send(BY_GENUS.matching("genus 1")).await.unwrap().unwrap(),
            [last.unwrap()]
        );

        let mut copy = Copy::default();
        while copy.position.as_ref() != Some(&position) {
            copy.take(heard.recv().await.unwrap().0.unwrap());
        }
        assert_eq!(copy.sources.iter().sum::<usize>(), 6000);
        db.node.stop().await.unwrap();
        let Changed(last) = heard.recv().await.unwrap();
        assert_eq!(kind(last), ErrorKind::Stopped);
        assert!(heard.recv().await.is_none() && queries.send(SPIDERS.all()).await.is_err());
    });
}

#[test]
fn an_actor_hears_of_roles_links_members_and_a_failure() {
    in_system(async {
        let master = Embedded::master(|node| node).await;
        let (replica, (actor, mut heard)) =
            (Embedded::start(|node| node.replication([master.uri()])), listener());
        replica.send_events(actor).unwrap();
        let mut expect =
            async |is_it: fn(&NodeEvent) -> bool| while !is_it(&heard.recv().await.unwrap()) {};
        expect(|event| matches!(event, NodeEvent::MemberAdded(member) if member.id == 2)).await;
        expect(|event| matches!(event, NodeEvent::Role(Role::Writable))).await;
        let status = replica.status();
        assert_eq!(
            (status.links[0].state, status.links[0].peer),
            (LinkState::Follow, Some(master.instance_uuid()))
        );
        assert!(!format!("{status:?}").contains(PASSWORD));

        master.delete(Space::<()>::new("_cluster"), 2).await.unwrap();
        expect(|event| matches!(event, NodeEvent::MemberRemoved(member) if member.id == 2)).await;
        expect(|event| matches!(event, NodeEvent::Role(Role::ReadOnly { reason, .. }) if reason.contains("_cluster"))).await;
        master.node.stop().await.unwrap();
        expect(
            |event| matches!(event, NodeEvent::Link(link) if link.state == LinkState::Disconnected),
        )
        .await;
        replica.configure("replication", "").await.unwrap();
        expect(|event| matches!(event, NodeEvent::LinkClosed(_))).await;

        let broken = replica
            .restart(|node| node.option("replicaset_uuid", "aaaaaaaa-0000-4000-8000-000000000001"))
            .await;
        expect(|event| matches!(event, NodeEvent::Stopped(Ok(())))).await;
        let (actor, mut heard) = listener();
        broken.send_events(actor).unwrap();
        while !matches!(heard.recv().await.unwrap(), NodeEvent::Stopped(Err(failure)) if failure.to_string().contains("mismatch"))
        {
        }
        assert!(
            broken.ready().await.unwrap_err().to_string().contains("Replica set UUID mismatch")
        );
    });
}
