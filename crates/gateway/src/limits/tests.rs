//! Tests of how the caps are shared, with paused time.

use std::time::Duration;

use bytes::Bytes;
use serde_json::json;
use tokio::time::timeout;

use super::*;
use crate::auth::PrincipalId;
use crate::test_rig::Rig;

const MIB: usize = 1 << 20;
const LONG: Duration = Duration::from_hours(1);

fn principals() -> [PrincipalId; 3] {
    let rig = Rig::new(json!({}));
    ["first", "second", "third"].map(|key| rig.principal(key).id)
}

/// `None` if the request would wait for ever.
async fn request(buffers: &Buffers, principal: PrincipalId, bytes: usize) -> Option<BufferLease> {
    let mut lease = BufferLease::default();
    let making_room = buffers.make_room_for_request(&mut lease, principal, bytes);
    timeout(LONG, making_room).await.ok()?;
    Some(lease)
}

#[tokio::test(start_paused = true)]
async fn two_greedy_principals_leave_room_for_a_third() {
    let [first, second, third] = principals();
    let pool = Pool::new(100, Share::HalfOfTheRest);
    let take_all =
        |principal| -> Vec<Lease> { std::iter::from_fn(|| pool.try_lease(principal, 1)).collect() };
    let taken = [first, second, third].map(take_all);
    assert_eq!(taken.each_ref().map(Vec::len), [50, 25, 12]);

    drop(taken);
    assert_eq!(pool.taken(), 0);
}

#[tokio::test(start_paused = true)]
async fn a_request_waits_until_the_bytes_before_it_are_gone() {
    let [greedy, other, _] = principals();
    let buffers = Buffers::new(4 * MIB);
    let lease = request(&buffers, greedy, 2 * MIB).await.unwrap();
    let part_being_written = lease.attach_to(Bytes::from_static(b"a body")).slice(2..);

    assert!(request(&buffers, greedy, MIB).await.is_none());
    assert!(request(&buffers, greedy, 1000).await.is_some());
    assert!(request(&buffers, other, MIB).await.is_some());

    let finish_writing = async move {
        tokio::time::sleep(LONG / 2).await;
        drop(part_being_written);
    };
    let (lease, ()) = tokio::join!(request(&buffers, greedy, MIB), finish_writing);
    assert!(lease.is_some());
    assert_eq!(buffers.bytes_in_use(), MIB);
}

#[tokio::test(start_paused = true)]
async fn replies_that_fill_the_pool_half_read_all_get_through_one_at_a_time() {
    let [principal, ..] = principals();
    let buffers = Buffers::new(4 * MIB);
    let start = tokio::time::Instant::now();
    let reply = async || {
        let mut lease = BufferLease::default();
        for bytes in [MIB, 10 * MIB] {
            buffers
                .make_room_for_reply(&mut lease, principal, bytes)
                .await;
            tokio::time::sleep(Duration::from_secs(1)).await;
        }
        start.elapsed().as_secs()
    };
    let both = timeout(LONG, async { tokio::join!(reply(), reply()) });
    let (one, other) = both.await.unwrap();
    assert_eq!((one.min(other), one.max(other)), (2, 3));
}
