//! What an embedded node holds for its host counts against `memtx_memory`.

use super::*;
use crate::support::client::{BEGIN, COMMIT};
use crate::support::{Client, json};

async fn limited() -> Embedded {
    Embedded::master(|builder| {
        let builder = builder.option("memtx_memory", 8 << 20).option("wal_mode", "none");
        builder.option("change_buffer_size", 1 << 16)
    })
    .await
}

async fn write(db: &Handle, count: u64, letter: &'static str, size: usize) -> lycosa::Result<()> {
    for first in (0..count).step_by(100) {
        let mut rows = (first..first + 100).map(move |id| (id, letter.repeat(size)));
        db.transaction(move |it| rows.try_for_each(|row| it.replace(NOTES, &row).map(drop)))
            .await?;
    }
    Ok(())
}

#[test]
fn a_kept_view_stops_writes_to_its_own_node_until_it_is_dropped() {
    run(async {
        let (db, neighbour) = (limited().await, limited().await);
        write(&neighbour, 7000, "a", 1000).await.unwrap();
        let mut reader = Client::connect(&neighbour.node.addresses()[0]).unwrap();
        reader.log_in("admin", PASSWORD).unwrap();
        reader.stream = 1;
        reader.request(BEGIN, json!({})).unwrap();
        reader.tuples(280);

        write(&db, 7000, "a", 1000).await.unwrap();
        let view = db.view().unwrap();
        let refusal = write(&db, 7000, "b", 1000).await.unwrap_err();
        assert!(refusal.to_string().contains("drop them"), "{refusal}");
        assert_eq!(view.get(NOTES, 0).unwrap(), Some((0, "a".repeat(1000))));
        write(&neighbour, 100, "b", 1000).await.unwrap();
        reader.request(COMMIT, json!({})).unwrap();

        drop(view);
        write(&db, 7000, "b", 1000).await.unwrap();
        assert_eq!(db.get(NOTES, 6999).unwrap(), Some((6999, "b".repeat(1000))));
    });
}

#[test]
fn being_readable_takes_none_of_the_memory_for_rows() {
    run(async {
        let db = limited().await;
        let refusal = write(&db, 400_000, "", 0).await.unwrap_err();
        assert!(refusal.to_string().contains("memtx_memory"), "{refusal}");
        // Each row takes 16 bytes, and 22 in the index.
        let rows = db.count(NOTES).unwrap();
        assert!(((7 << 20) / 38..=(8 << 20) / 38).contains(&rows), "{rows}");
    });
}
