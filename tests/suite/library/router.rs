//! Embedded storages, and the `Router`.

use lycosa::{BucketId, Config, Error, Router};

use super::*;
use crate::support::json;
use crate::support::server::unused_address;

type Account = (u64, BucketId, i64);
const ACCOUNTS: Space<Account> = Space::new("accounts");

#[test]
fn a_router_reaches_the_procedures_and_spaces_of_embedded_storages() {
    run(async {
        let set = |id: &str| json!({"replicas": {id: {"uri": format!("storage:secret@{}", unused_address()), "master": true}}});
        let sharding = json!({"a": set("a1"), "b": set("b1")});
        let accounts = SpaceSchema::new(ACCOUNTS)
            .field("id", Type::Unsigned)
            .field("bucket_id", Type::Unsigned)
            .field("balance", Type::Integer);
        let schema =
            Schema::new().space(accounts.primary_key(["id"]).index("bucket_id", ["bucket_id"]));
        let mut nodes = Vec::new();
        for id in ["a1", "b1"] {
            let node = Node::builder().in_memory().sharding(&sharding, id).procedure(
                "open",
                |transaction, account: Account| {
                    transaction.insert(ACCOUNTS, &account)?;
                    if account.2 < 0 { Err(Error::abort("no debts")) } else { Ok(account.0) }
                },
            );
            let node = node.start().unwrap();
            node.handle().declare(&schema).await.unwrap();
            nodes.push(node);
        }
        let mut config = Config::default();
        assert_eq!(kind(Router::new(&config)), ErrorKind::Invalid);
        config.set("sharding", &sharding.to_string()).unwrap();
        config.set("identification_mode", "name_as_key").unwrap();
        let router = Router::new(&config).unwrap().with_timeout(TIMEOUT);
        assert_eq!(
            (router.bootstrap().await.unwrap(), router.bootstrap().await.unwrap()),
            (true, false)
        );

        for id in 0..50 {
            let bucket = router.bucket_id_mpcrc32(id).unwrap();
            assert_eq!(router.write::<u64>(bucket, "open", (id, bucket, 5)).await.unwrap(), id);
            let found: Option<Account> = router
                .preferring_replicas()
                .read(bucket, "box.space.accounts:get", [id])
                .await
                .unwrap();
            assert_eq!(found, Some((id, bucket, 5)));
        }
        let bucket = router.bucket_id_mpcrc32(0).unwrap();
        assert_eq!(
            kind(router.write::<u64>(bucket, "open", (0, bucket, 5)).await),
            ErrorKind::DuplicateKey
        );
        assert_eq!(
            kind(router.write::<u64>(bucket, "open", (99, bucket, -1)).await),
            ErrorKind::Aborted
        );
        assert_eq!(
            kind(router.write::<u64>(bucket, "close", ()).await),
            ErrorKind::NoSuchProcedure
        );
        assert_eq!(kind(router.write::<u64>(BucketId(0), "open", ()).await), ErrorKind::Invalid);

        let counts = router.map::<usize>("box.space.accounts:len", ()).await.unwrap();
        let local = Vec::from_iter(nodes.iter().map(|node| node.handle().count(ACCOUNTS).unwrap()));
        assert_eq!((Vec::from_iter(counts.into_values()), local.iter().sum()), (local.clone(), 50));
        let some = router
            .map_buckets::<usize>(&[BucketId(3000)], "box.space.accounts:len", ())
            .await
            .unwrap();
        assert_eq!(some, [("b".into(), local[1])].into());

        nodes.pop().unwrap().stop().await.unwrap();
        let hasty = router.with_timeout(std::time::Duration::from_millis(200));
        assert_eq!(
            kind(hasty.read::<usize>(BucketId(3000), "box.space.accounts:len", ()).await),
            ErrorKind::Unavailable
        );
        assert!(
            router.alerts().iter().any(|alert| alert.ends_with("in replicaset b")),
            "{:?}",
            router.alerts()
        );
    });
}
